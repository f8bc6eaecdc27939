"""From the text of a formula to its terms.

formulaic's parser sees only stand-in names: every expression is vetted and taken out first.
"""

from __future__ import annotations

import ast
import keyword
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from bayes_wreg._data.formula_algebra import expand
from bayes_wreg._data.formula_groups import GroupTerm, added_group_terms, take_groups
from bayes_wreg._data.formula_library import UNREADABLE, Term, tokens
from bayes_wreg._data.formula_safety import (
    BASES,
    Call,
    Column,
    Constant,
    Doubt,
    Expression,
    Translator,
    column_uses,
    formula_error,
    is_offset,
)
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError

_QUOTED_OR_WORD = re.compile(r"""`[^`]+`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w[\w.]*""")
_RESERVED = frozenset(keyword.kwlist) - {"True", "False", "None", "in"}
_BACKTICKS = "Put a column's name in backticks if it has spaces or signs, as in `mass (kg)`."
_LIKE_EQUATION = "Write it like 'y = a * exp(-x / tau)', with one = and every *."
_DEEPEST = 400
_STAND_IN = re.compile(r"\bf\d+\b")
_MARKS = re.compile(_QUOTED_OR_WORD.pattern + r"|[<>=!]=|[=~()\[\]{}]")
RIGHT = "="
"""The key in `factors` of an equation's right side."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula. `factors` holds the expression behind each name in the other fields."""

    response: str
    terms: tuple[Term, ...]
    offsets: tuple[str, ...]
    factors: Mapping[str, Expression]
    doubts: tuple[Doubt, ...]
    groups: tuple[GroupTerm, ...] = ()

    @property
    def is_equation(self) -> bool:
        """An equation has no terms. Its whole right side stands as one offset, and any name in it may be a column."""
        return RIGHT in self.offsets

    @property
    def predictors(self) -> list[str]:
        terms = (*self.terms, *(term for group in self.groups for term in group.terms))
        return list(dict.fromkeys(name for term in terms for name in term))

    @property
    def groupings(self) -> dict[str, list[GroupTerm]]:
        """The group terms of each grouping, under its name as first written."""
        found = defaultdict(list)
        for group in self.groups:
            found[frozenset(map(self.label_column, group.by))].append(group)
        return {":".join(groups[0].by): groups for groups in found.values()}

    @property
    def group_columns(self) -> list[str]:
        """The columns that the group terms read, for their slopes or their levels."""
        return list(replace(self, terms=(), offsets=()).uses(response=False))

    def label_column(self, name: str) -> str:
        """The column that a factor of a grouping reads."""
        factor = self.factors[name]
        if isinstance(factor, Call) and factor.function == "C" and "contrasts" not in factor.options:
            factor = factor.arguments[0]
        if not isinstance(factor, Column):
            fault = f"A grouping is made of columns, but {brief(name)} is an expression."
            raise formula_error(fault, cure="Compute it as a column of the table.")
        return factor.name

    def uses(self, *, response: bool) -> dict[str, set[str]]:
        """What each column must hold: "number", "label", or "any" where its own type decides."""
        found = defaultdict(set)
        wanted = [(self.response, "number")] * response + [(name, "any") for name in (*self.predictors, *self.offsets)]
        for name, alone in wanted:
            for column, use in column_uses(self.factors[name], alone):
                found[column].add(use)
        for name in (name for group in self.groups for name in group.by):
            found[self.label_column(name)].add("label")
        return dict(found)


class _Mask:
    """Stand-ins for strings, and for the names that Python's or formulaic's tokenizer would alter or split."""

    def __init__(self, text: str) -> None:
        self.prefix = "_q"
        while self.prefix in text:
            self.prefix += "q"
        self.meanings: dict[str, Column | Constant] = {}
        self.spellings: dict[str, str] = {}
        self.text = _QUOTED_OR_WORD.sub(self._hide, unicodedata.normalize("NFC", text))

    def _hide(self, match: re.Match[str]) -> str:
        written, stand_in = match[0], f"{self.prefix}{len(self.meanings)}_"
        if written[0] in "'\"":
            value = ast.literal_eval(written)
            self.meanings[stand_in], self.spellings[stand_in] = Constant(value), repr(value)
        elif written[0] == "`" or not written.isascii() or written in _RESERVED:
            self.meanings[stand_in], self.spellings[stand_in] = Column(written.strip("`")), written
        else:
            return written
        return f" {stand_in} "

    def spell(self, text: str) -> str:
        return re.sub(rf"{self.prefix}\d+_", lambda match: self.spellings[match[0]], text)


def _require_shallow(node: ast.AST) -> None:
    """Python's own limit on recursion cannot serve, since importing PyMC raises it fiftyfold."""
    level = [node]
    for _ in range(_DEEPEST):
        if not (level := [child for parent in level for child in ast.iter_child_nodes(parent)]):
            return
    raise formula_error(f"An expression nests over {_DEEPEST} operations.", cure="Compute it as a column instead.")


class _Skeleton:
    """The stand-ins `f0`, `f1`, … for a formula's factors, with the name of each and its spelling as an operand."""

    def __init__(self) -> None:
        self.factors: dict[str, Expression] = {}
        self.names: dict[str, str] = {}
        self.operands: dict[str, str] = {}

    def read(self, text: str) -> tuple[str, list[Doubt]]:
        """The formula with its stand-ins, and what is doubtful inside the factors."""
        mask = _Mask(text)
        translator = Translator(mask.meanings, mask.spell)
        words, stand_ins = [], dict[str, str]()
        for word, kind in tokens(mask.text):
            if kind in ("name", "python"):
                node = ast.Name(word) if kind == "name" else ast.parse(word.strip(), mode="eval").body
                _require_shallow(node)
                expression, written = translator.factor(node), translator.text(node)
                name = expression.name if kind == "name" and isinstance(expression, Column) else written
                if isinstance(self.factors.setdefault(name, expression), Column) != isinstance(expression, Column):
                    fault = f"The formula has both a column and an expression called {name}."
                    raise formula_error(fault, cure="Rename the column.")
                word = stand_ins.setdefault(name, f"f{len(stand_ins)}")
                self.names[word] = name
                self.operands[word] = written if isinstance(node, ast.Name | ast.Call) else f"({written})"
            elif word == ".":
                fault = "A formula cannot use '.', which would make the errors an input too."
                raise formula_error(fault, cure="Name the columns.")
            words.append("%in%" if word == "in" else word)
        return " ".join(words), translator.doubts

    def spell(self, text: str) -> str:
        """A text about the stand-ins, in the formula's own words."""
        return brief(_STAND_IN.sub(lambda match: self.operands.get(match[0], match[0]), text), 200)

    def has_offset(self, text: str) -> bool:
        return any(is_offset(self.factors[self.names[word]]) for word in _STAND_IN.findall(text))


def _terms(text: str, skeleton: _Skeleton) -> tuple[list[Term], list[GroupTerm], list[Doubt]]:
    """The terms and group terms, made of stand-ins and numbers, and the doubts. The response is `f0`."""
    try:
        bare, doubts = skeleton.read(text)
        left, _, right = bare.partition("~")
        if not left.strip() or not right.strip() or "~" in right:
            fault = f"The formula {brief(text)!r} needs one response, a ~, and then the terms."
            raise formula_error(fault, cure="Write it like 'y ~ x'.")
        if skeleton.has_offset(left):
            raise formula_error("An offset cannot stand before the ~.", cure="Add it after, as in 'y ~ x + offset(z)'.")
        if not re.fullmatch(r"[( ]*f0[) ]*", left):
            arithmetic = re.sub(r"(?<![-+]) (?![-+])", "", left.strip()).replace("^", "**")
            cure = f"Fit one at a time, or for arithmetic write I({skeleton.spell(arithmetic)}). {_BACKTICKS}"
            raise formula_error(f"The formula {brief(text)!r} must have one response before the ~.", cure=cure)
        if power := re.search(r"(f\d+) (\^|\*\*)(-?) ([\w.]+)?", right):
            cure = skeleton.spell(f"For a power, write I({power[1]}**{power[3]}{power[4] or '(…)'}).")
            raise formula_error(f"In a formula, {power[2]} crosses terms, and takes no power.", cure=cure)
        right, groups, of_groups = take_groups(right, skeleton.spell)
        terms, more = expand(right, skeleton.spell)
        more += of_groups
    except InputError:
        raise
    except UNREADABLE as error:
        why = str(getattr(error, "msg", error)).partition("\n")[0].rstrip(".")
        why = brief(re.sub(r"`(f\d+)`", lambda match: repr(skeleton.names.get(match[1], match[1])), why), 200)
        cure = f"Put arithmetic inside I(…). {_BACKTICKS}"
        raise formula_error(f"The formula {brief(text)!r} cannot be read: {why}.", cure=cure) from None
    inner = [*(term for term in terms if term[1:]), *(term for group in groups for term in (group.by, *group.terms))]
    repeated = [word for word, times in Counter(_STAND_IN.findall(right)).items() if times > 1]
    if any(map(skeleton.has_offset, [*map(" ".join, inner), *repeated, *(one.fault for one in more)])):
        cure = "Add each offset once, with its arithmetic inside, as in 'y ~ x + offset(-2 * z)'."
        raise formula_error("An offset has no coefficient, so it can only be added as a term of its own.", cure=cure)
    for fault, cure, words in more:
        doubts.append(
            Doubt(skeleton.spell(fault), skeleton.spell(cure), frozenset(map(skeleton.names.__getitem__, words)))
        )
    return terms, groups, doubts


def _equals_sign(text: str) -> int | None:
    """Where a lone = stands outside brackets and quotes, unless a ~ comes first."""
    depth = 0
    for mark in _MARKS.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if not depth and mark[0] in ("=", "~"):
            return mark.start() if mark[0] == "=" else None
    return None


def _unreadable(equation: str) -> InputError:
    return formula_error(f"The equation {brief(equation)!r} cannot be read.", cure=f"{_LIKE_EQUATION} {_BACKTICKS}")


def _replace_group_terms(right: str, equation: str, template: str) -> tuple[str, list[str]]:
    """The right side of an equation with `template` in the place of each group term, and those terms as written."""
    try:
        mask = _Mask(" ".join(right.splitlines()))
        masked = mask.text.strip()
        spans = added_group_terms(masked, mask.spell)
    except InputError:
        raise
    except UNREADABLE:
        raise _unreadable(equation) from None
    if not spans:
        return right, []

    written = [mask.spell(masked[start:end]) for start, end in spans]
    for start, end in reversed(spans):
        masked = masked[:start] + template.format(masked[start:end]) + masked[end:]
    return mask.spell(masked), written


def with_bars_as_logic(equation: str) -> str:
    """The equation with `I(a | b)` for each `(a | b)` that would be a group term, so that it is a logical or."""
    sign = _equals_sign(equation)
    if sign is None:
        return equation
    right, group_terms = _replace_group_terms(equation[sign + 1 :], equation, "I{}")
    return f"{equation[:sign]}= {right}" if group_terms else equation


def _equation(text: str, sign: int) -> Formula:
    """The equation whose = is at `sign`. Its group terms are read as those of a formula, and are 0 on its right."""
    response, left, left_doubts = _side(text[:sign], text)
    arithmetic, group_terms = _replace_group_terms(text[sign + 1 :], text, "(0)")
    _, right, right_doubts = _side(arithmetic, text, needs_name=not group_terms)
    equation = Formula(response, (), (RIGHT,), {response: left, RIGHT: right}, (*left_doubts, *right_doubts))
    if not group_terms:
        return equation

    written = text[:sign].strip() if isinstance(left, Column) else f"I({response})"
    effects = parse(f"{written} ~ 0 + {' + '.join(group_terms)}")
    factors = {**effects.factors, **equation.factors}
    return replace(equation, factors=factors, groups=effects.groups, doubts=(*equation.doubts, *effects.doubts))


def _side(text: str, equation: str, needs_name: bool = True) -> tuple[str, Expression, list[Doubt]]:
    """One side of an equation: its name, its expression, and what is doubtful in it."""
    try:
        mask = _Mask(" ".join(text.splitlines()))
        node, translator = ast.parse(mask.text.strip(), mode="eval").body, Translator(mask.meanings, mask.spell)
        _require_shallow(node)
        expression = translator.expression(node)
        if needs_name and not any(column_uses(expression, "any")):
            raise formula_error(f"A side of the equation {brief(equation)!r} has no name in it.", cure=_LIKE_EQUATION)
    except InputError:
        raise
    except UNREADABLE:
        raise _unreadable(equation) from None
    return expression.name if isinstance(expression, Column) else translator.text(node), expression, translator.doubts


@lru_cache(maxsize=256)
def parse(text: str) -> Formula:
    """The formula or equation that `text` states. Nothing in it is evaluated."""
    if (sign := _equals_sign(text)) is not None:
        return _equation(text, sign)
    skeleton = _Skeleton()
    expanded, groups, doubts = _terms(text, skeleton)
    response, factors = skeleton.names["f0"], skeleton.factors
    words = [word for term in (*expanded, *(term for one in groups for term in (one.by, *one.terms))) for word in term]
    numbers = [word for word in words if word not in skeleton.names]
    if numbers or len(set(map(frozenset, expanded))) < len(expanded):  # x*1 is x and x:1.
        cure = next((one.cure for one in doubts if "a number" in one.fault), "Put arithmetic inside I(…) or offset(…).")
        raise formula_error(f"The formula has the number {brief([*numbers, '1'][0])} in a term.", cure=cure)

    def named(term: Term) -> Term:
        return tuple(skeleton.names[word] for word in term)

    terms = list(map(named, expanded))
    if getattr(factors[response], "function", None) in ("C", *BASES):
        raise formula_error(f"The response must be one column of numbers, but {response} is not.", cure="Name one.")
    if "f0" in words:
        fault = f"The formula {brief(text)!r} has {response} on both sides of the ~."
        raise formula_error(fault, cure="Remove it from the right.")
    offsets = tuple(name for term in terms for name in term if is_offset(factors[name]))
    groups = [GroupTerm(named(one.by), tuple(map(named, one.terms)), one.is_split) for one in groups]
    terms = [term for term in terms if {*term}.isdisjoint(offsets)]
    formula = Formula(response, tuple(terms), offsets, factors, tuple(doubts), tuple(groups))
    for name, parts in formula.groupings.items():
        own = [term for part in parts for term in part.terms]
        if twice := [term for at, term in enumerate(own) if {*term} in map(set, own[:at])]:
            fault = f"The grouping {name!r} has an effect of {':'.join(twice[0]) or 'the intercept'} twice."
            raise formula_error(fault, cure="Keep one. (x | g) includes an intercept, and (0 + x | g) has none.")
    return formula
