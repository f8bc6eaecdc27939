"""The design of an equation: its columns at any rows and at any values of its parameters."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._data.formula.evaluate import Evaluation
from bayes_wreg._data.formula.expression import Call, Column, Expression, calls, is_call_of, names_in
from bayes_wreg._data.formula.factors import values_at
from bayes_wreg._data.formula.functions import FUNCTIONS, SUMS
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.linearity import ZERO, linear_parts
from bayes_wreg._data.formula.parse import RIGHT, Formula, parse
from bayes_wreg._data.formula.symmetry import Exchange, exchanges


@dataclass(frozen=True, eq=False)
class EquationDesign(FormulaDesign):
    """An equation's mean as Σ wⱼ · columnⱼ(θ) + rest(θ), for coefficients w and parameters θ.

    While any parameter is learned, `matrix` and `offset` are zero. The mean is then had in two steps: `known` reads the
    table once, and `at` computes the `parts` from that for each θ.

    Attributes:
        coefficients: The names in which the equation is linear, and which are neither columns nor parameters.
        learned: The names of the parameters that have priors.
        fixed: The values of the other parameters.
    """

    coefficients: tuple[str, ...] = ()
    learned: tuple[str, ...] = ()
    fixed: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, formula: str, parameters: Mapping[str, Any], columns: Collection[str]) -> EquationDesign:
        """The design for a table with `columns`, before it has seen any rows. `parameters` holds numbers and priors."""
        names = names_in(parse(formula).factors[RIGHT])
        coefficients = tuple(name for name in names if name not in parameters and name not in columns)
        fixed = {name: value for name, value in parameters.items() if isinstance(value, float)}
        learned = tuple(name for name in parameters if name not in fixed)
        return cls(formula, (), (), {}, {}, coefficients=coefficients, learned=learned, fixed=fixed)

    @cached_property
    def right(self) -> Expression:
        """The right side, without its group terms."""
        return parse(self.formula).factors[RIGHT]

    @property
    def unknowns(self) -> set[str]:
        """The names on the right that are not columns."""
        return {*self.coefficients, *self.learned, *self.fixed}

    @cached_property
    def _known_parts(self) -> list[Expression]:
        return list(dict.fromkeys(_parts_without(self.unknowns, self.right)))

    @cached_property
    def parsed(self) -> Formula:
        """What this design reads of a table: the parts of the right side that hold no unknown stand as offsets."""
        whole = super().parsed
        # A plus sign asks that a lone column hold numbers.
        parts = {f"{RIGHT}{index}": Call("UAdd", (part,), {}, "") for index, part in enumerate(self._known_parts)}
        return replace(whole, offsets=tuple(parts), factors={**whole.factors, **parts})

    @cached_property
    def parts(self) -> tuple[Expression, ...]:
        """Each coefficient's column, and then the rest."""
        parts = linear_parts(self.right, self.coefficients)
        if parts is None:
            raise ValueError("its equation is not linear in its coefficients")
        return (*(parts[name] for name in self.coefficients), parts.get(None, ZERO))

    @property
    def population(self) -> FormulaDesign:
        return super().population if self.parsed.groups else self

    @property
    def coef_names(self) -> tuple[str, ...]:
        return self.coefficients

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        return {name: (column,) for column, name in enumerate(self.coefficients)}

    @property
    def signature(self) -> str:
        return json.dumps([self.formula, self.coefficients, dict(self.fixed), self._shaping_state], sort_keys=True)

    @property
    def roles(self) -> str:
        """What each name of the right side was taken for."""
        names = dict.fromkeys([*names_in(self.right), *self.parsed.group_columns])
        roles = {
            "columns": [name for name in names if name not in self.unknowns],
            "coefficients": self.coefficients,
            "parameters": [*self.learned, *(f"{name} = {value:g}" for name, value in self.fixed.items())],
        }
        return "; ".join(f"{role}: {', '.join(members)}" for role, members in roles.items() if members)

    def known(self, inputs: Any, rows: Array | None = None) -> Array:
        """All that the equation reads of some rows, (N, 1 + Q): their positions, then each part without unknowns."""
        at = Inputs(inputs, rows, self.state)
        positions = np.arange(len(inputs)) if rows is None else rows
        return np.array([positions, *(values_at(part, at) for part in self._known_parts)], float).T

    def at(self, known: Array, values: Mapping[str, Any], functions: Mapping[str, Any] | None = None) -> Evaluation:
        """The equation at the rows `known`, for `values` of the unknowns that broadcast against them."""
        leaves: dict[Expression, Any] = dict(zip(self._known_parts, known.T[1:], strict=True))
        leaves |= {Column(name): np.float64(value) for name, value in self.fixed.items()}
        leaves |= {Column(name): value for name, value in values.items()}
        return Evaluation(leaves, functions)

    def matrix(self, inputs: Any, rows: Array | None = None) -> Array:
        if self.learned:
            return np.zeros((len(inputs), len(self.parts) - 1))
        return self._at_fixed_parameters(self.parts[:-1], inputs, rows)

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        if self.learned or self.parts[-1] == ZERO:
            return 0.0
        return self._at_fixed_parameters(self.parts[-1:], inputs, rows)[:, 0]

    def _at_fixed_parameters(self, parts: tuple[Expression, ...], inputs: Any, rows: Array | None) -> Array:
        evaluation = self.at(self.known(inputs, rows), {})
        matrix = np.zeros((len(inputs), len(parts)))
        for column, part in zip(matrix.T, parts, strict=True):
            with np.errstate(all="ignore"):
                column[:] = evaluation.value(part)
            Inputs(inputs, rows, self.state).require_finite("The equation", column)
        return matrix

    def _learned_in(self, expression: Expression) -> list[str]:
        return [name for name in names_in(expression) if name in self.learned]

    @cached_property
    def inside_jumps(self) -> list[str]:
        """The parameters inside a comparison, a remainder or the like, by which the equation may be discontinuous."""
        jumps = [
            call for call in calls(self.right) if call.function in FUNCTIONS and FUNCTIONS[call.function].has_jumps
        ]
        return [name for name in self.learned if any(name in names_in(call) for call in jumps)]

    def phases_beside(self, name: str) -> list[str]:
        """The parameters that are added, inside a sine or a cosine, to something that depends on `name`."""
        angles = [call.arguments[0] for call in calls(self.right) if is_call_of(call, "sin", "cos")]
        sums = [call for angle in angles if name in names_in(angle) for call in calls(angle) if is_call_of(call, *SUMS)]
        added = [part for call in sums for part in call.arguments]
        return [other for other in self.learned if other != name and Column(other) in added]

    @cached_property
    def summands(self) -> list[tuple[list[int], list[str]]]:
        """Each set of columns that depend on the same parameters, with those of them that nothing else depends on."""
        by_parameters: dict[tuple[str, ...], list[int]] = {}
        for column, part in enumerate(self.parts[:-1]):
            by_parameters.setdefault(tuple(self._learned_in(part)), []).append(column)

        summands = []
        for names, columns in by_parameters.items():
            other_parts = [part for column, part in enumerate(self.parts) if column not in columns]
            exclusive = [name for name in names if not any(name in names_in(part) for part in other_parts)]
            if exclusive:
                summands.append((columns, exclusive))
        return summands

    def trades(self) -> Iterator[Exchange]:
        """The learned parameters of two summands, wherever exchanging them only reorders the columns."""
        return exchanges(self.right, self.parts, self.learned)


def _parts_without(unknowns: Collection[str], expression: Expression) -> Iterator[Expression]:
    """The largest parts of the expression that read some column and no unknown."""
    names = names_in(expression)
    if names and not any(name in unknowns for name in names):
        yield expression
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from _parts_without(unknowns, argument)
