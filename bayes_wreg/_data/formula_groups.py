"""lme4's `(x | g)`: taking it out of a formula."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

from bayes_wreg._data.formula_algebra import expand
from bayes_wreg._data.formula_library import Term
from bayes_wreg._data.formula_safety import Doubt, formula_error
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError


@dataclass(frozen=True)
class GroupTerm:
    """Effects that correlate with each other: the columns of `terms`, for each level of the crossed factors `by`.

    `is_split` says that `||` made it.
    """

    by: Term
    terms: tuple[Term, ...]
    is_split: bool = False


def _brackets(text: str) -> list[tuple[int, int]]:
    """Where each outermost pair of brackets starts and ends."""
    found, depth, start = [], 0, 0
    for position, sign in enumerate(text):
        start = position if sign == "(" and not depth else start
        depth += (sign == "(") - (sign == ")")
        if sign == ")" and not depth:
            found.append((start, position + 1))
    return found


def take_groups(text: str, spell: Callable[[str], str]) -> tuple[str, list[GroupTerm], list[Doubt]]:
    """The right side of a formula, made of stand-ins, without its group terms; those terms; and what is doubtful."""
    groups: list[GroupTerm] = []
    doubts: list[Doubt] = []
    for start, end in reversed(_brackets(text)):
        before, after = text[:start].rstrip(), text[end:].lstrip()
        left, *rest = re.split(r"(\|\|?)", text[start + 1 : end - 1])
        is_added = (not before or re.search(r"(^|[^-+*/:^])\+$", before)) and after[:1] in ("", "+", "-")
        if len(rest) != 2 or not is_added or left.count("(") != left.count(")"):
            continue
        written = spell(text[start:end].replace("( ", "(").replace(" )", ")"))
        terms, more = expand(left, spell) if left.strip() else ([], [])
        groupings = expand(f"0 + {rest[1]}", spell)[0] if rest[1].strip() else []
        if not terms or not groupings or not all(groupings):
            fault = f"{written} needs at least one effect before the bar, and a column of labels after it."
            raise formula_error(fault, cure="Write it like (1 | lab) or (x | lab).")
        parts = [(term,) for term in terms] if rest[0] == "||" else [tuple(terms)]
        groups[:0] = [GroupTerm(by, part, rest[0] == "||") for by in groupings for part in parts]
        doubts += more
        text = f"{before[:-1] if before[:-1].strip() else '1'} {after}"
    if "|" in text:
        raise formula_error(
            "In a formula, '|' belongs in a group term, which has brackets of its own and is added with +.",
            cure="Write it like 'y ~ x + (1 | lab)'. For the logical or, write I((a > 0) | (b > 0)).",
        )
    return text, groups, doubts


def misplaced_group_error(written: str) -> InputError:
    return formula_error(
        f"In an equation, the group term {brief(written)} can only be added, in brackets of its own.",
        cure="Write it like 'y = a * exp(-t / tau) + (1 | g)'. For the logical or, write (a > 0) | (b > 0).",
    )


def _is_test(node: ast.expr) -> bool:
    is_logic = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
    return is_logic or isinstance(node, ast.Compare)


def _reads_as_group_term(bracket: str) -> bool:
    """Whether a bracket with a bar directly inside it is a group term, and not the logical or of comparisons."""
    try:
        node = ast.parse(bracket, mode="eval").body
    except SyntaxError:  # Such as (x || g) and (1 | a:b), which only a formula can read.
        return True
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr)):
        return False
    return not (_is_test(node.left) or _is_test(node.right) or isinstance(node.right, ast.Constant))


def _group_brackets(text: str) -> list[tuple[int, int]]:
    """Where each bracket that reads as a group term starts and ends. A function's brackets are never one."""
    spans: list[tuple[int, int]] = []
    open_brackets: list[int] = []
    with_bar = set()
    for position, sign in enumerate(text):
        if sign == "(":
            open_brackets.append(position)
        elif sign == "|" and open_brackets:
            with_bar.add(open_brackets[-1])
        elif sign == ")" and open_brackets:
            start = open_brackets.pop()
            end = position + 1
            if start in with_bar and not re.search(r"\w\s*$", text[:start]) and _reads_as_group_term(text[start:end]):
                spans = [*(span for span in spans if span[1] <= start), (start, end)]
    return spans


def _added_offsets(node: ast.expr) -> set[int]:
    """Where each name starts that is added to the whole expression: not subtracted, multiplied or in a function."""
    offsets = set()
    waiting = [node]
    while waiting:
        match waiting.pop():
            case ast.BinOp(left, ast.Add(), right):
                waiting += [left, right]
            case ast.BinOp(added, ast.Sub(), _) | ast.UnaryOp(ast.UAdd(), added):
                waiting.append(added)
            case ast.Name() as name:
                offsets.add(name.col_offset)
    return offsets


def added_group_terms(text: str, spell: Callable[[str], str]) -> list[tuple[int, int]]:
    """Where each group term starts and ends that is a summand of the right side of an equation, which is masked.

    A group term in any other place is refused: here if it cannot be read as a logical or, and otherwise by the fit,
    since a saved fit may hold it with that meaning.
    """
    spans = _group_brackets(text)
    if not spans:
        return []

    # With a name of the same length in the place of each, Python can tell which of them are summands.
    with_names = text
    for start, end in spans:
        with_names = with_names[:start] + "g" * (end - start) + with_names[end:]
    with_names = with_names.encode("ascii", "replace").decode()
    offsets = _added_offsets(ast.parse(with_names, mode="eval").body)

    for start, end in spans:
        if start not in offsets and re.search(r"\|\||:", text[start:end]):
            raise misplaced_group_error(spell(text[start:end]))
    return [(start, end) for start, end in spans if start in offsets]
