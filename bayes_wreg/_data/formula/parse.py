"""From the text of a formula or an equation to a `Formula`. No data are needed, and nothing is evaluated.

A formula is read in two layers. Each factor, such as `log(x)`, is translated into an expression and replaced by a
stand-in. What is left is a skeleton such as `f0 ~ f1 * f2`, which is all that formulaic's parser sees.

Each side of an equation is one expression. Its group terms are taken out first, and are read as a formula's are.
"""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from bayes_wreg._data.formula.expression import (
    OWN,
    Ambiguity,
    Call,
    Column,
    Constant,
    Expression,
    Index,
    as_written,
    calls,
    column_uses,
    formula_error,
    is_call_of,
    is_offset,
    names_in,
    signed_summands,
)
from bayes_wreg._data.formula.formulaic_calls import FORMULAIC_ERRORS, Term, tokens
from bayes_wreg._data.formula.functions import SEVERAL_COLUMNS, SMOOTH
from bayes_wreg._data.formula.group_terms import GroupTerm, added_group_terms, added_smooths, separate_group_terms
from bayes_wreg._data.formula.own_functions import WithFunctions
from bayes_wreg._data.formula.term_algebra import expand
from bayes_wreg._data.formula.translate import (
    QUOTED_OR_WORD,
    UNREADABLE,
    Functions,
    Mask,
    RightSideTranslator,
    Translator,
    syntax_tree,
)
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import Argument, InputError

RIGHT = "="
"""The key in `Formula.factors` of an equation's right side."""

_STAND_IN = re.compile(r"\bf\d+\b")
_RESPONSE = "f0"
_SIGN_OR_BRACKET = re.compile(QUOTED_OR_WORD.pattern + r"|[<>=!]=|[=~()\[\]{}]")
"""It also matches quoted text and comparisons, so that an = inside them is passed over."""

_MAX_QUOTED = 200
"""A message quotes at most this many characters about a formula."""
_BACKTICKS = "Put a column's name in backticks if it has spaces or signs, as in `mass (kg)`."
_LIKE_EQUATION = "Write it like 'y = a * exp(-x / tau)', with one = and every *."


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula or equation. `factors` holds the expression behind each name in the other fields.

    An equation has no `terms`. Its right side, less any group terms, stands as the one offset `RIGHT`. Its unknowns by
    level stand there as plain names, and have their `indexes` here. `smooths` are not among the terms. A design adds
    `kernel_levels`: the columns of a kernel's `by`.
    """

    response: str
    terms: tuple[Term, ...]
    offsets: tuple[str, ...]
    factors: Mapping[str, Expression]
    ambiguities: tuple[Ambiguity, ...]
    groups: tuple[GroupTerm, ...] = ()
    indexes: Mapping[str, Index] = field(default_factory=dict)
    smooths: tuple[str, ...] = ()
    kernel_levels: tuple[str, ...] = ()
    terms_as_written: tuple[Term, ...] = ()
    """The `terms` go by degree, as the coefficients do. These are in the order of the text."""

    @property
    def is_equation(self) -> bool:
        return RIGHT in self.offsets

    @property
    def predictors(self) -> list[str]:
        """The factors that have coefficients or random slopes."""
        terms = (*self.terms, *(term for group in self.groups for term in group.terms))
        return list(dict.fromkeys(name for term in terms for name in term))

    @property
    def grouping_factors(self) -> list[str]:
        """The factors after the bars of the group terms."""
        return list(dict.fromkeys(name for group in self.groups for name in group.by))

    @property
    def groupings(self) -> dict[str, list[GroupTerm]]:
        """The group terms of each grouping, under its name as first written."""
        by_columns = defaultdict(list)
        for group in self.groups:
            by_columns[frozenset(map(self.label_column, group.by))].append(group)
        return {":".join(groups[0].by): groups for groups in by_columns.values()}

    @property
    def pooled(self) -> dict[str, list[str]]:
        """The pooled unknowns, under the column of their levels."""
        by_column = defaultdict(list)
        for name, index in self.indexes.items():
            if index.is_pooled:
                by_column[index.column].append(name)
        return dict(by_column)

    @property
    def own_functions(self) -> list[str]:
        """The names of those of the user's own functions that it calls."""
        every_call = (call for factor in self.factors.values() for call in calls(factor))
        return list(dict.fromkeys(call.options[OWN].name for call in every_call if call.function == OWN))

    @cached_property
    def summands(self) -> dict[str, Expression]:
        """Those of an equation's right side, by their text. One that is subtracted has its sign."""
        summands: dict[str, Expression] = {}
        for is_negative, summand in signed_summands(self.factors[RIGHT]):
            text = ("-" if is_negative else "") + self._written(summand)
            signed = Call("USub", (summand,), {}, text) if is_negative else summand
            if summand != Constant(0):
                summands[text] = Call("Add", (summands[text], signed), {}, text) if text in summands else signed
        return summands

    def _written(self, expression: Expression) -> str:
        if isinstance(expression, Column):
            return f"{expression.name}{self.indexes.get(expression.name, '')}"
        return expression.text if isinstance(expression, Call) else f"{expression.value:g}"

    @property
    def without_effects(self) -> Formula:
        """The population's formula: without group terms, and with each pooled unknown as a plain one."""
        indexes = {name: index for name, index in self.indexes.items() if not index.is_pooled}
        return replace(self, groups=(), indexes=indexes, kernel_levels=())

    @property
    def group_columns(self) -> list[str]:
        """The columns that the group terms, the smooths and the indexes read."""
        return list(replace(self, terms=(), offsets=()).uses(response=False))

    @property
    def columns_with_listed_levels(self) -> set[str]:
        """The columns whose levels the formula lists, as in `C(x, levels=[…])`."""
        calls = [factor for factor in self.factors.values() if isinstance(factor, Call)]
        arguments = [call.arguments[0] for call in calls if call.options.get("levels")]
        return {argument.name for argument in arguments if isinstance(argument, Column)}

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
        """What each column must hold: "number", "label", or "any" where its own type decides.

        For an equation this lists every name on the right, since only a table can tell which of them are columns.
        """
        uses = defaultdict(set)
        if response:
            for column, use in column_uses(self.factors[self.response], "number"):
                uses[column].add(use)
        for name in (*self.predictors, *self.smooths, *self.offsets):
            for column, use in column_uses(self.factors[name], "any"):
                uses[column].add(use)
        for name in self.grouping_factors:
            uses[self.label_column(name)].add("label")
        for column in (*(index.column for index in self.indexes.values()), *self.kernel_levels):
            uses[column].add("label")
        return dict(uses)


def parse(text: str) -> Formula:
    """The formula or equation that `text` states. It may call the user's own functions, if it is `WithFunctions`."""
    return text.parsed(_parsed) if isinstance(text, WithFunctions) else _parsed_plain(text)


def _parsed(text: str, functions: Functions = ()) -> Formula:
    sign = _equals_sign(text)
    return _formula(text, functions) if sign is None else _equation(text, sign, functions)


_parsed_plain = lru_cache(maxsize=256)(_parsed)


def check_formula(formula: Any) -> None:
    """Raise unless `formula` has one response, and only the documented syntax and functions."""
    if not isinstance(formula, str):
        raise InputError(
            Argument("formula"),
            f" must be text such as 'y ~ x', not {type(formula).__name__}.",
            cure="Give Model's other arguments by name, and the data to fit.",
        )
    parse(formula)


def _equals_sign(text: str) -> int | None:
    """Where a lone = stands outside brackets and quotes, unless a ~ comes first."""
    depth = 0
    for mark in _SIGN_OR_BRACKET.finditer(text):
        if mark[0] in ("(", "[", "{"):
            depth += 1
        elif mark[0] in (")", "]", "}"):
            depth -= 1
        elif depth == 0 and mark[0] in ("=", "~"):
            return mark.start() if mark[0] == "=" else None
    return None


class _Skeleton:
    """The stand-ins `f0`, `f1`, … for a formula's factors.

    Attributes:
        factors: Each factor's expression, by its name.
        names: The name of the factor behind each stand-in.
        ambiguities: What is ambiguous inside the factors.
    """

    def __init__(self) -> None:
        self.factors: dict[str, Expression] = {}
        self.names: dict[str, str] = {}
        self.ambiguities: list[Ambiguity] = []
        self._stand_ins: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    def read(self, text: str, functions: Functions) -> str:
        """The formula with a stand-in for each factor."""
        mask = Mask(text)
        translator = Translator(mask, functions)
        words = []
        for word, kind in tokens(mask.text):
            if kind in ("name", "python"):
                words.append(self._stand_in(word, kind, translator))
            elif word == ".":
                fault = "A formula cannot use '.', which would make the errors an input too."
                raise formula_error(fault, cure="Name the columns.")
            else:
                words.append("%in%" if word == "in" else word)
        self.ambiguities = translator.ambiguities
        return " ".join(words)

    def _stand_in(self, token: str, kind: str, translator: Translator) -> str:
        node = ast.Name(token) if kind == "name" else syntax_tree(token)
        expression = translator.factor(node)
        written = translator.text(node)
        name = expression.name if kind == "name" and isinstance(expression, Column) else written

        earlier = self.factors.setdefault(name, expression)
        if isinstance(earlier, Column) != isinstance(expression, Column):
            fault = f"The formula has both a column and an expression called {name}."
            raise formula_error(fault, cure="Rename the column.")

        stand_in = self._stand_ins.setdefault(name, f"f{len(self._stand_ins)}")
        self.names[stand_in] = name
        self._spellings[stand_in] = written if isinstance(node, ast.Name | ast.Call) else f"({written})"
        return stand_in

    def spell(self, text: str) -> str:
        """A text about the stand-ins, in the formula's own words."""
        return brief(_STAND_IN.sub(lambda match: self._spellings.get(match[0], match[0]), text), _MAX_QUOTED)

    def named(self, term: Term) -> Term:
        return tuple(self.names[word] for word in term)

    def spelled(self, ambiguity: Ambiguity) -> Ambiguity:
        if_numbers = frozenset(self.names[word] for word in ambiguity.if_numbers)
        return Ambiguity(self.spell(ambiguity.fault), self.spell(ambiguity.cure), if_numbers)

    def has_offset(self, text: str) -> bool:
        return any(is_offset(self.factors[self.names[word]]) for word in _STAND_IN.findall(text))


def _formula(text: str, functions: Functions) -> Formula:
    """The formula, with a ~, that `text` states."""
    skeleton = _Skeleton()
    try:
        right = _right_side(skeleton, text, functions)
        fixed, groups, in_groups = separate_group_terms(right, skeleton.spell)
        terms, in_terms = expand(fixed, skeleton.spell)
    except InputError:
        raise
    except (*UNREADABLE, *FORMULAIC_ERRORS) as error:
        raise _unreadable_formula(text, error, skeleton) from None

    in_groups_and_bars = [term for group in groups for term in (group.by, *group.terms)]
    _require_plain_offsets(skeleton, fixed, terms, in_groups_and_bars, in_terms + in_groups)
    ambiguities = (*skeleton.ambiguities, *map(skeleton.spelled, in_terms + in_groups))

    words = [word for term in (*terms, *in_groups_and_bars) for word in term]
    numbers = [word for word in words if word not in skeleton.names]
    _require_no_numbers(numbers, terms, ambiguities)

    response = skeleton.names[_RESPONSE]
    if is_call_of(skeleton.factors[response], *SEVERAL_COLUMNS):
        raise formula_error(f"The response must be one column of numbers, but {response} is not.", cure="Name one.")
    if _RESPONSE in words:
        fault = f"The formula {brief(text)!r} has {response} on both sides of the ~."
        raise formula_error(fault, cure="Remove it from the right.")

    terms = [skeleton.named(term) for term in terms]
    offsets = tuple(name for term in terms for name in term if is_offset(skeleton.factors[name]))
    smooths = _smooths_among(terms, map(skeleton.named, in_groups_and_bars), skeleton.factors)
    terms = [term for term in terms if set(term).isdisjoint(offsets + smooths)]
    groups = [
        replace(group, by=skeleton.named(group.by), terms=tuple(map(skeleton.named, group.terms))) for group in groups
    ]
    by_degree = tuple(sorted(terms, key=len))
    formula = Formula(response, by_degree, offsets, skeleton.factors, ambiguities, tuple(groups), {}, smooths)
    formula = replace(formula, terms_as_written=tuple(terms))
    _require_distinct_effects(formula)
    return formula


def _smooths_among(terms: list[Term], in_groups: Iterable[Term], factors: Mapping[str, Expression]) -> tuple[str, ...]:
    """Their names. Each must be a term by itself."""
    smooths = [name for name, factor in factors.items() if is_call_of(factor, SMOOTH)]
    for term in (*(term for term in terms if len(term) > 1), *in_groups):
        if misplaced := set(term).intersection(smooths):
            cure = "For a curve in each level of g, write g + s(x, by=g)."
            raise formula_error(f"{misplaced.pop()} can only be added as a term of its own.", cure=cure)
    return tuple(name for name in smooths if (name,) in terms)


def _right_side(skeleton: _Skeleton, text: str, functions: Functions) -> str:
    """The skeleton after the ~. Raises unless there is just one response before it."""
    left, _, right = skeleton.read(text, functions).partition("~")
    if not left.strip() or not right.strip() or "~" in right:
        fault = f"The formula {brief(text)!r} needs one response, a ~, and then the terms."
        raise formula_error(fault, cure="Write it like 'y ~ x'.")
    if skeleton.has_offset(left):
        raise formula_error("An offset cannot stand before the ~.", cure="Add it after, as in 'y ~ x + offset(z)'.")
    if not re.fullmatch(rf"[( ]*{_RESPONSE}[) ]*", left):
        arithmetic = re.sub(r"(?<![-+]) (?![-+])", "", left.strip()).replace("^", "**")
        cure = f"Fit one at a time, or for arithmetic write I({skeleton.spell(arithmetic)}). {_BACKTICKS}"
        raise formula_error(f"The formula {brief(text)!r} must have one response before the ~.", cure=cure)

    if power := re.search(r"(f\d+) (\^|\*\*)(-?) ([\w.]+)?", right):
        base, symbol, sign, exponent = power.groups()
        cure = skeleton.spell(f"For a power, write I({base}**{sign}{exponent or '(…)'}).")
        raise formula_error(f"In a formula, {symbol} crosses terms, and takes no power.", cure=cure)
    return right


def _unreadable_formula(text: str, error: Exception, skeleton: _Skeleton) -> InputError:
    """A parser's complaint, with the names of the factors in place of their stand-ins."""
    why = str(getattr(error, "msg", error)).partition("\n")[0].rstrip(".")
    why = re.sub(r"`(f\d+)`", lambda match: repr(skeleton.names.get(match[1], match[1])), why)
    fault = f"The formula {brief(text)!r} cannot be read: {brief(why, _MAX_QUOTED)}."
    return formula_error(fault, cure=f"Put arithmetic inside I(…). {_BACKTICKS}")


def _require_plain_offsets(
    skeleton: _Skeleton, fixed: str, terms: list[Term], in_groups: list[Term], ambiguities: list[Ambiguity]
) -> None:
    """Refuse an offset in an interaction, in a group term, under an ambiguous operator, or added twice."""
    interactions = [term for term in terms if len(term) > 1]
    places = [" ".join(term) for term in (*interactions, *in_groups)]
    places += [word for word, times in Counter(_STAND_IN.findall(fixed)).items() if times > 1]
    places += [ambiguity.fault for ambiguity in ambiguities]
    if any(map(skeleton.has_offset, places)):
        cure = "Add each offset once, with its arithmetic inside, as in 'y ~ x + offset(-2 * z)'."
        raise formula_error("An offset has no coefficient, so it can only be added as a term of its own.", cure=cure)


def _require_no_numbers(numbers: list[str], terms: list[Term], ambiguities: tuple[Ambiguity, ...]) -> None:
    """Refuse a number inside a term. A 1 there shows as a repeated term, since x*1 is x + x:1."""
    has_repeated_term = len(set(map(frozenset, terms))) < len(terms)
    if numbers or has_repeated_term:
        cures = [ambiguity.cure for ambiguity in ambiguities if "a number" in ambiguity.fault]
        cure = cures[0] if cures else "Put arithmetic inside I(…) or offset(…)."
        raise formula_error(f"The formula has the number {brief(numbers[0]) if numbers else 1} in a term.", cure=cure)


def _require_distinct_effects(formula: Formula) -> None:
    for name, groups in formula.groupings.items():
        seen = set()
        for term in (term for group in groups for term in group.terms):
            if frozenset(term) in seen:
                fault = f"The grouping {name!r} has an effect of {':'.join(term) or 'the intercept'} twice."
                raise formula_error(fault, cure="Keep one. (x | g) includes an intercept, and (0 + x | g) has none.")
            seen.add(frozenset(term))


class _Side(NamedTuple):
    """One side of an equation."""

    name: str
    expression: Expression
    translator: Any


def _equation(text: str, sign: int, functions: Functions) -> Formula:
    """The equation whose = is at `sign`. On its right side, a 0 stands for each group term and smooth."""
    with _reading_equation(text):
        left = _side(text[:sign], Translator, functions)
        _require_name(left, text)
        arithmetic, added_terms = _replace_summands(text[sign + 1 :], "(0)", added_group_terms)
        if SMOOTH not in dict(functions):
            arithmetic, smooths = _replace_summands(arithmetic, "(0)", added_smooths)
            added_terms += smooths
        right = _side(arithmetic, RightSideTranslator, functions)

    factors = {left.name: left.expression, RIGHT: right.expression}
    ambiguities = (*left.translator.ambiguities, *right.translator.ambiguities)
    indexes = _one_index_each(right.translator.indexes)
    if not added_terms:
        _require_name(right, text)
        return Formula(left.name, (), (RIGHT,), factors, ambiguities, (), indexes)

    response = text[:sign].strip() if isinstance(left.expression, Column) else f"I({left.name})"
    effects = _formula(f"{response} ~ 0 + {' + '.join(added_terms)}", functions)
    factors = {**effects.factors, **factors}
    ambiguities += effects.ambiguities
    return Formula(left.name, (), (RIGHT,), factors, ambiguities, effects.groups, indexes, effects.smooths)


def _one_index_each(uses: Mapping[str, Collection[Index | None]]) -> dict[str, Index]:
    """The index of each unknown by level, which must be the same wherever its name stands."""
    for name, indexes in uses.items():
        if len(indexes) > 1:
            spellings = " and as ".join(f"{as_written(name)}{index or ''}" for index in indexes)
            cure = "Write it the same way everywhere, or give different unknowns different names."
            raise formula_error(f"The equation has {name!r} as {spellings}.", cure=cure)
    return {name: index for name, indexes in uses.items() for index in indexes if index is not None}


def with_bars_as_logic(equation: str) -> str:
    """The equation with `I(a | b)` for each `(a | b)` that would be a group term, so that it is a logical or."""
    sign = _equals_sign(equation)
    if sign is None:
        return equation
    with _reading_equation(equation):
        right, group_terms = _replace_summands(equation[sign + 1 :], "I{}", added_group_terms)
    return f"{equation[:sign]}= {right}" if group_terms else equation


@contextmanager
def _reading_equation(equation: str) -> Iterator[None]:
    """Turn any complaint of Python's parser into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except UNREADABLE:
        cure = f"{_LIKE_EQUATION} {_BACKTICKS}"
        raise formula_error(f"The equation {brief(equation)!r} cannot be read.", cure=cure) from None


def _side(text: str, kind: type[Translator], functions: Functions) -> _Side:
    mask = Mask(" ".join(text.splitlines()))
    node = syntax_tree(mask.text)
    translator = kind(mask, functions)
    expression = translator.expression(node)
    name = expression.name if isinstance(expression, Column) else translator.text(node)
    return _Side(name, expression, translator)


def _require_name(side: _Side, equation: str) -> None:
    if not names_in(side.expression):
        raise formula_error(f"A side of the equation {brief(equation)!r} has no name in it.", cure=_LIKE_EQUATION)


def _replace_summands(right: str, template: str, find: Callable[..., list[tuple[int, int]]]) -> tuple[str, list[str]]:
    """The right side of an equation with `template` for each summand that is found; and those, as written."""
    mask = Mask(" ".join(right.splitlines()))
    masked = mask.text.strip()
    spans = find(masked, mask.spell)
    if not spans:
        return right, []

    summands = [mask.spell(masked[start:end]) for start, end in spans]
    for start, end in reversed(spans):
        masked = masked[:start] + template.format(masked[start:end]) + masked[end:]
    return mask.spell(masked), summands
