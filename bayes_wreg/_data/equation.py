"""Models with an equation: what each name in it is, and its columns at any values of its parameters."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.equation_algebra import ZERO, Evaluation, calls, canonical, known_parts, linear_parts
from bayes_wreg._data.expressions import names_in
from bayes_wreg._data.formula import FormulaDesign, TableSource, _kind
from bayes_wreg._data.formula_groups import misplaced_group_error
from bayes_wreg._data.formula_safety import (
    TESTS,
    TRANSFORMS,
    Call,
    Column,
    Constant,
    Expression,
    compares_labels,
    formula_error,
)
from bayes_wreg._data.formula_syntax import RIGHT, Formula, parse
from bayes_wreg._data.formula_values import Evaluator
from bayes_wreg._data.tables import Table, brief
from bayes_wreg._errors import Argument, InputError, listed, near_miss

_PARAMETERS = Argument("parameters")
_CONSTANTS = {"pi": "For the constant, write np.pi.", "e": "For the constant, write exp(…) or np.e."}


def check_equation(formula: str, parameters: Collection[str]) -> None:
    """Raise for the faults that show without a table."""
    parsed = parse(formula)
    left, right = names_in(parsed.factors[parsed.response]), names_in(parsed.factors[RIGHT])
    _require_known_slopes(parsed, parameters)
    for name in parameters:
        if name in left:
            fault = f" has {name!r}, which is on the left of the equation. That side is made of columns alone."
            raise InputError(_PARAMETERS, fault, cure="Move it to the right.")
        if name not in right:
            fault = f" has {name!r}, which the equation does not use."
            raise InputError(_PARAMETERS, fault, cure=near_miss(name, right).strip() or "Remove it.")
    if {*left} <= {*right, *parsed.group_columns}:
        raise formula_error(f"The equation has {listed(left)} on both sides.", cure="Solve it for the measurement.")


@dataclass(frozen=True, eq=False)
class EquationDesign(FormulaDesign):
    """The mean is Σ wⱼ · columnⱼ + rest. While some parameter is learned, `matrix` and `offset` are zero, and the
    whole mean is left to the term that knows the parameters.

    Attributes
    ----------
    coefficients, learned, fixed
        The names of the coefficients and of the learned parameters, and the values of the other parameters.
    """

    coefficients: tuple[str, ...] = ()
    learned: tuple[str, ...] = ()
    fixed: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, formula: str, parameters: Mapping[str, Any], columns: Collection[str]) -> EquationDesign:
        """Before it has seen any rows. `parameters` holds numbers and priors."""
        names = names_in(parse(formula).factors[RIGHT])
        fixed = {name: value for name, value in parameters.items() if isinstance(value, float)}
        coefficients = tuple(name for name in names if name not in parameters and name not in columns)
        learned = tuple(name for name in parameters if name not in fixed)
        return cls(formula, (), (), {}, {}, coefficients=coefficients, learned=learned, fixed=fixed)

    @cached_property
    def right(self) -> Expression:
        return parse(self.formula).factors[RIGHT]

    @property
    def unknowns(self) -> set[str]:
        return {*self.coefficients, *self.learned, *self.fixed}

    @cached_property
    def _known(self) -> list[Expression]:
        return list(dict.fromkeys(known_parts(self.right, self.unknowns)))

    @cached_property
    def _parsed(self) -> Formula:
        """With the parts that read columns in place of the right side. The sign asks that each be a number."""
        whole = super()._parsed
        parts = {f"{RIGHT}{at}": Call("UAdd", (each,), {}, "") for at, each in enumerate(self._known)}
        return replace(whole, offsets=tuple(parts), factors={**whole.factors, **parts})

    @cached_property
    def parts(self) -> tuple[Expression, ...]:
        """Each coefficient's column, and then the rest."""
        found = linear_parts(self.right, self.coefficients)
        if found is None:
            raise ValueError("its equation is not linear in its coefficients")
        return (*(found[name] for name in self.coefficients), found.get(None, ZERO))

    @property
    def population(self) -> FormulaDesign:
        return super().population if self._parsed.groups else self

    @property
    def coef_names(self) -> tuple[str, ...]:
        return self.coefficients

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        return {name: (at,) for at, name in enumerate(self.coefficients)}

    @property
    def signature(self) -> str:
        return json.dumps([self.formula, self.coefficients, dict(self.fixed), self._shaping_state], sort_keys=True)

    @property
    def roles(self) -> str:
        """What each name of the right side was taken for."""
        fixed = [f"{name} = {value:g}" for name, value in self.fixed.items()]
        names = dict.fromkeys([*names_in(self.right), *self._parsed.group_columns])
        columns = [name for name in names if name not in self.unknowns]
        roles = {"columns": columns, "coefficients": self.coefficients, "parameters": [*self.learned, *fixed]}
        return "; ".join(f"{role}: {', '.join(names)}" for role, names in roles.items() if names)

    def known(self, inputs: Any, rows: Array | None = None) -> Array:
        """All that the equation reads of some rows, (N, 1 + Q): their positions, then each part without unknowns."""
        evaluator = Evaluator(inputs, rows, self.state)
        return np.array(
            [np.arange(len(inputs)) if rows is None else rows, *map(evaluator.floats, self._known)], float
        ).T

    def at(self, known: Array, values: Mapping[str, Any], functions: Mapping[str, Any] | None = None) -> Evaluation:
        """At the rows `known`, for `values` of the unknowns that broadcast against them."""
        named: dict[Expression, Any] = {Column(name): np.float64(value) for name, value in self.fixed.items()}
        named |= {Column(name): value for name, value in values.items()}
        return Evaluation({**dict(zip(self._known, known.T[1:], strict=True)), **named}, functions)

    def _table(self, inputs: Any, rows: Array | None, parts: tuple[Expression, ...]) -> Array:
        table = np.zeros((len(inputs), len(parts)))
        if not self.learned:
            evaluation, evaluator = self.at(self.known(inputs, rows), {}), Evaluator(inputs, rows, self.state)
            for column, part in zip(table.T, parts, strict=True):
                with np.errstate(all="ignore"):
                    column[:] = evaluation.value(part)
                evaluator.require_finite("The equation", column)
        return table

    def matrix(self, inputs: Any, rows: Array | None = None) -> Array:
        return self._table(inputs, rows, self.parts[:-1])

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        return 0.0 if self.learned or self.parts[-1] == ZERO else self._table(inputs, rows, self.parts[-1:])[:, 0]

    def trades(self) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], list[int]]]:
        """Two terms' own parameters, where swapping them only reorders the columns; and that order."""
        sums = [call for call in calls(self.right) if call.function in ("Add", "Sub")]
        terms = [*self.parts[:-1], *(argument for call in sums for argument in call.arguments)]
        held = dict.fromkeys(tuple(name for name in names_in(term) if name in self.learned) for term in terms)
        before = [canonical(part, {}) for part in self.parts]
        for one, other in combinations(sorted(held, key=lambda names: [*map(self.learned.index, names)]), 2):
            first, second = (tuple(name for name in a if name not in b) for a, b in ((one, other), (other, one)))
            if first and len(first) == len(second):
                renamed = dict(zip(first + second, second + first, strict=True))
                after = [canonical(part, renamed) for part in self.parts]
                if after[-1] == before[-1] and sorted(after) == sorted(before):
                    yield first, second, [before.index(each) for each in after[:-1]]


def _lookalike(name: str, columns: Collection[str]) -> str | None:
    folded = {column.strip().casefold(): column for column in columns}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.8 if len(name) > 2 else 1)
    return folded[close[0]] if close else None


def _require_linear(design: EquationDesign, columns: Collection[str]) -> None:
    if linear_parts(design.right, design.coefficients) is not None:
        return
    linear: list[str] = []
    for name in design.coefficients:
        linear += [name] * (linear_parts(design.right, [*linear, name]) is not None)
    others = [name for name in design.coefficients if name not in linear]
    hints = [f" {_CONSTANTS[name]}" for name in others if name in _CONSTANTS]
    hints += [f" Or did you mean the column {like!r}?" for name in others if (like := _lookalike(name, columns))]
    example = ", ".join(f"{name!r}: bw.Uniform(lower, upper)" for name in others)
    raise formula_error(
        f"The equation is not linear in {listed(others)}, which the table has no column for.",
        f" It has {listed(list(columns), 20) or 'none'}.",
        cure=(
            f"Give {'each' if others[1:] else 'it'} a range with ",
            Argument("parameters", f"parameters={{{example}}}"),
            ".",
            *hints,
        ),
    )


def _require_no_misplaced_group_term(right: Expression, table: Table) -> None:
    """Refuse a group term that is not a summand, as in `c * (1 | g)`: arithmetic would take it for a logical or."""
    summands = [right, *(part for call in calls(right) if call.function in ("Add", "Sub") for part in call.arguments)]
    for call in (call for call in calls(right) if call.function == "BitOr"):
        effects, grouping = call.arguments
        if isinstance(grouping, Constant) or any(getattr(part, "function", None) in TESTS for part in call.arguments):
            continue
        has_levels = isinstance(grouping, Column) and _has_levels(table, grouping.name)
        if isinstance(effects, Constant) or call in summands or has_levels:
            raise misplaced_group_error(f"({call.text})")


def _has_levels(table: Table, name: str) -> bool:
    """Whether a column holds anything but true and false."""
    return table.has(name) and not {*table.column(name, "formula").dropna().unique()} <= {0, 1}


def _require_known_slopes(parsed: Formula, unknowns: Collection[str]) -> None:
    if named := [name for name in parsed.group_columns if name in unknowns]:
        raise formula_error(
            f"A group term is made of columns, but {named[0]!r} is an unknown of the equation.",
            cure="Name the column that it multiplies: the slope of b * x varies by group with (x | g).",
        )


def _require_distinct_coefficients(design: EquationDesign, columns: list[str]) -> None:
    """Refuse a coefficient that is likely a mistyped column or constant."""
    used = [*names_in(design.right), *design._parsed.group_columns]
    for name in design.coefficients:
        # Beside a column that the equation uses, a name such as dose0 is a usual one for an unknown.
        recased = [column for column in columns if column.casefold() == name.casefold()]
        column = _lookalike(name, [*recased, *(column for column in columns if column not in used)])
        if column or name == "pi":
            question = f"Did you mean the column {column!r}?" if column else _CONSTANTS[name]
            fault = f"{name!r} is no column, so it would be fitted as a coefficient."
            raise formula_error(fault, cure=f"{question} If a coefficient is meant, give it another name.")


class EquationSource(TableSource):
    """A table as given for a first fit. Its columns settle which names are coefficients."""

    def __init__(
        self, formula: str, table: Any, parameters: Mapping[str, Any], kernel_columns: Collection[str], in_pieces: bool
    ) -> None:
        parsed = parse(formula)
        left = names_in(parsed.factors[parsed.response])
        columns = Table(table, left)
        _require_no_misplaced_group_term(parsed.factors[RIGHT], columns)
        self._present = columns.names
        if both := [name for name in parameters if name in self._present]:
            fault = f" has {listed(both)}, which is also a column of the table."
            raise InputError(_PARAMETERS, fault, cure="Rename the parameter, or drop the column.")
        self._design = design = EquationDesign.of(formula, parameters, self._present)
        _require_known_slopes(parsed, design.unknowns)
        for call in calls(design.right):
            unknown = [name for name in names_in(call) if name in design.unknowns]
            if unknown and (call.function in TRANSFORMS or compares_labels(call)):
                fault = f"{brief(call.text)} takes columns, but the table has no {listed(unknown)}."
                raise formula_error(fault, cure=near_miss(unknown[0], self._present).strip() or "Use arithmetic on it.")
        _require_linear(design, self._present)
        if not (design.coefficients or design.learned or kernel_columns or parsed.groups):
            cure = "A name that is a column of the table is no coefficient: rename one of them."
            raise formula_error("The equation has nothing to fit.", cure=cure)
        _require_distinct_coefficients(design, [name for name in self._present if name not in left])
        super().__init__(formula, table, kernel_columns=kernel_columns, in_pieces=in_pieces)

    def _parse(self, formula: str) -> Formula:
        return self._design._parsed

    def _learn(self, used: pd.DataFrame, rows: Array | None) -> EquationDesign:
        kinds = {name: _kind(used[name]) for name in self.input_names}
        design = replace(self._design, kernel_names=self.blank.kernel_names, kinds=kinds, state={})
        evaluator = self._first_evaluator(used, rows, design)
        for name in self.parsed.offsets:
            evaluator.floats(self.parsed.factors[name])
        self._learn_factors(evaluator, kinds)
        self._require_meant_operators(used)
        self._require_more_than_rounding(design, used)
        self._require_separable_effects(design)
        return design
