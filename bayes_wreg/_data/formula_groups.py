"""lme4's `(x | g)`: taking it out of a formula."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from bayes_wreg._data.formula_algebra import expand
from bayes_wreg._data.formula_library import Term
from bayes_wreg._data.formula_safety import Doubt, formula_error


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
