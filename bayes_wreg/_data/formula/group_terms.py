"""lme4's group terms, such as `(x | g)`: finding them in a formula, and among the summands of an equation."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bayes_wreg._data.formula.expression import Ambiguity, formula_error
from bayes_wreg._data.formula.formulaic_calls import Term
from bayes_wreg._data.formula.functions import SMOOTH
from bayes_wreg._data.formula.term_algebra import expand
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError

_BAR = re.compile(r"(\|\|?)")
_ENDS_IN_PLUS = re.compile(r"(^|[^-+*/:^])\+$")
"""A + that adds, and is not a sign after another operator."""


@dataclass(frozen=True)
class GroupTerm:
    """Random effects that correlate with each other: the columns of `terms`, for each level of the factors `by`.

    `is_split` says that it is one of the independent parts into which `||` splits a term.
    """

    by: Term
    terms: tuple[Term, ...]
    is_split: bool = False
    written: str = ""


class SeparatedTerms(NamedTuple):
    """The right side of a formula, as the text of its fixed terms and its group terms."""

    fixed: str
    groups: list[GroupTerm]
    ambiguities: list[Ambiguity]


def separate_group_terms(text: str, spell: Callable[[str], str]) -> SeparatedTerms:
    """Take the group terms out of the right side of a formula, which is made of stand-ins."""
    groups: list[GroupTerm] = []
    ambiguities: list[Ambiguity] = []
    for start, end in reversed(_outer_brackets(text)):
        before = text[:start].rstrip()
        after = text[end:].lstrip()
        effects, *bar_and_grouping = _BAR.split(text[start + 1 : end - 1])
        has_one_bar = len(bar_and_grouping) == 2 and effects.count("(") == effects.count(")")
        is_added = (not before or _ENDS_IN_PLUS.search(before)) and after[:1] in ("", "+", "-")
        if not (has_one_bar and is_added):
            continue

        bar, grouping = bar_and_grouping
        terms, in_effects = expand(effects, spell) if effects.strip() else ([], [])
        terms.sort(key=len)
        groupings = sorted(expand(f"0 + {grouping}", spell)[0], key=len) if grouping.strip() else []
        written = spell(re.sub(r"(?<=[(:/]) | (?=[):/])", "", text[start:end]))
        if not terms or not groupings or not all(groupings):
            fault = f"{written} needs at least one effect before the bar, and a column of labels after it."
            raise formula_error(fault, cure="Write it like (1 | lab) or (x | lab).")

        is_split = bar == "||"
        correlated = [(term,) for term in terms] if is_split else [tuple(terms)]
        groups = [GroupTerm(by, part, is_split, written) for by in groupings for part in correlated] + groups
        ambiguities += in_effects
        without_plus = before[:-1]
        text = f"{without_plus if without_plus.strip() else '1'} {after}"

    if "|" in text:
        raise formula_error(
            "In a formula, '|' belongs in a group term, which has brackets of its own and is added with +.",
            cure="Write it like 'y ~ x + (1 | lab)'. For the logical or, write I((a > 0) | (b > 0)).",
        )
    return SeparatedTerms(text, groups, ambiguities)


def _outer_brackets(text: str) -> list[tuple[int, int]]:
    """Where each outermost pair of brackets starts and ends."""
    spans = []
    depth = 0
    start = 0
    for position, sign in enumerate(text):
        if sign == "(":
            if depth == 0:
                start = position
            depth += 1
        elif sign == ")":
            depth -= 1
            if depth == 0:
                spans.append((start, position + 1))
    return spans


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


def _summand_starts(node: ast.expr) -> set[int]:
    """Where each name or call starts that is added to the whole: not subtracted, multiplied or in a function."""
    starts = set()
    waiting = [node]
    while waiting:
        match waiting.pop():
            case ast.BinOp(left, ast.Add(), right):
                waiting += [left, right]
            case ast.BinOp(added, ast.Sub(), _) | ast.UnaryOp(ast.UAdd(), added):
                waiting.append(added)
            case ast.Name() | ast.Call() as summand:
                starts.add(summand.col_offset)
    return starts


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
    with_names = with_names.encode("ascii", "replace").decode()  # Its positions count bytes.
    summand_starts = _summand_starts(ast.parse(with_names, mode="eval").body)

    for start, end in spans:
        if start not in summand_starts and re.search(r"\|\||:", text[start:end]):
            raise misplaced_group_error(spell(text[start:end]))
    return [(start, end) for start, end in spans if start in summand_starts]


def added_smooths(text: str, spell: Callable[[str], str]) -> list[tuple[int, int]]:
    """As `added_group_terms`, for each summand `s(…)`."""
    tree = ast.parse(re.sub(r"[^\x00-\x7f]", "u", text), mode="eval").body  # Its positions count bytes.
    starts = _summand_starts(tree)
    smooths = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == SMOOTH]
    return sorted((node.col_offset, node.end_col_offset or 0) for node in smooths if node.col_offset in starts)
