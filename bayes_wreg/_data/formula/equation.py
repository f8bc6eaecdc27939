"""The design of an equation: its columns at any rows and at any values of its parameters."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._data.formula.evaluate import Evaluation
from bayes_wreg._data.formula.expression import Call, Column, Expression, Index, calls, is_call_of, names_in
from bayes_wreg._data.formula.factors import values_at
from bayes_wreg._data.formula.functions import FUNCTIONS, PI, SUMS
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.linearity import ZERO, linear_parts
from bayes_wreg._data.formula.parse import RIGHT, Formula, parse
from bayes_wreg._data.formula.slots import Slot, slots_of
from bayes_wreg._data.formula.symmetry import Exchange, exchanges
from bayes_wreg._data.groupings import Grouping, UnseenLevelError, levels_of
from bayes_wreg._errors import listed

_MOST_LEVELS_SHOWN = 20


@dataclass(frozen=True, eq=False)
class EquationDesign(FormulaDesign):
    """An equation's mean as Σ wⱼ · columnⱼ(θ) + rest(θ), for coefficients w and parameters θ.

    Unless it `has_fixed_columns`, `matrix` and `offset` are zero. The mean is then had in two steps: `known` reads the
    table once, and `at` computes the `parts` from that for each θ.

    Attributes:
        coefficients: The names in which the equation is linear, and which are neither columns nor parameters.
        learned: The names of the parameters that have priors.
        fixed: The values of the other parameters, and of pi.
        has_noisy_inputs: Whether some inputs have errors, so that the equation is needed at other values of them.
        tied: Unknowns by level that are given one value for all their levels, as in the steps of a search.
    """

    coefficients: tuple[str, ...] = ()
    learned: tuple[str, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    has_noisy_inputs: bool = False
    tied: frozenset[str] = frozenset()

    @classmethod
    def of(cls, formula: str, parameters: Mapping[str, Any], columns: Collection[str]) -> EquationDesign:
        """The design for a table with `columns`, before it has seen any rows. `parameters` holds numbers and priors."""
        parsed = parse(formula)
        names = [name for name in names_in(parsed.factors[RIGHT]) if name not in parameters and name not in columns]
        fixed = {name: value for name, value in parameters.items() if isinstance(value, float)}
        learned = tuple(name for name in parameters if name not in fixed)
        if PI in names and PI not in parsed.indexes:
            names.remove(PI)
            fixed[PI] = np.pi
        return cls(formula, (), (), {}, {}, coefficients=tuple(names), learned=learned, fixed=fixed)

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
        """Each coefficient's column, those of any smooths, and then the rest."""
        return self._parts_of(self.right, self._smooth_names)

    def _parts_of(self, expression: Expression, smooth_names: Collection[str] = ()) -> tuple[Expression, ...]:
        """As `parts`, for an expression plus some of the smooths' columns."""
        parts = linear_parts(expression, self.coefficients)
        if parts is None:
            raise ValueError("its equation is not linear in its coefficients")
        of_smooths = (Column(name) if name in smooth_names else ZERO for name in self._smooth_names)
        return (*(parts.get(name, ZERO) for name in self.coefficients), *of_smooths, parts.get(None, ZERO))

    @cached_property
    def components(self) -> dict[str, tuple[Expression, ...]]:
        """The `parts` of each summand of the right side, under its text, and then those of each smooth."""
        summands = {text: self._parts_of(summand) for text, summand in parse(self.formula).summands.items()}
        return summands | {smooth.name: self._parts_of(ZERO, smooth.entry_names) for smooth in self.smooths}

    @property
    def population(self) -> FormulaDesign:
        return super().population if self.grouping_columns else self

    # The unknowns, entry by entry.

    @cached_property
    def indexes(self) -> Mapping[str, Index]:
        """That of each unknown by level."""
        return parse(self.formula).indexes

    @property
    def has_fixed_columns(self) -> bool:
        """Whether it is no more than a design matrix and an offset."""
        return not (self.learned or self.indexes or self.has_noisy_inputs)

    @property
    def levels(self) -> dict[str, list[Any]]:
        """Of each column that indexes an unknown."""
        return {index.column: self.state[_levels_key(index.column)]["levels"] for index in self.indexes.values()}

    def levels_state(self, inputs: Any) -> dict[str, Any]:
        """The entries of `state` that hold the `levels` of these rows."""
        columns = (index.column for index in self.indexes.values())
        return {_levels_key(column): {"levels": levels_of([inputs[column]])[1][0]} for column in columns}

    def with_levels_in(self, inputs: Any) -> EquationDesign:
        return replace(self, state=self.state | self.levels_state(inputs)) if self.indexes else self

    def _slots(self, names: tuple[str, ...]) -> list[Slot]:
        return slots_of(names, {name: i for name, i in self.indexes.items() if name not in self.tied}, self.levels)

    @cached_property
    def coefficient_slots(self) -> list[Slot]:
        first = len(self._names_before_smooths)
        of_smooths = [
            Slot(name, len(self.coefficients) + place, first + place, of_smooth=True)
            for place, name in enumerate(self._smooth_names)
        ]
        return self._slots(self.coefficients) + of_smooths

    @cached_property
    def parameter_slots(self) -> list[Slot]:
        return self._slots(self.learned)

    @cached_property
    def _names_before_smooths(self) -> tuple[str, ...]:
        return tuple(name for slot in self._slots(self.coefficients) for name in slot.entry_names)

    def with_columns(self, names: Sequence[str]) -> EquationDesign:
        """For a linear model that has these further columns."""
        wider = replace(self)
        vars(wider)["coef_names"] = (*self.coef_names, *names)
        return wider

    def without_smooths(self) -> EquationDesign:
        """For a step of a search that has taken them out of y."""
        narrower = replace(self)
        vars(narrower)["smooths"] = ()
        vars(narrower)["parsed"] = replace(self.parsed, smooths=())
        return narrower

    @property
    def n_shown(self) -> int:
        return sum(slot.size for slot in self.coefficient_slots if slot.is_shown)

    @cached_property
    def n_theta(self) -> int:
        """K, the number of entries of θ."""
        return sum(slot.size for slot in self.parameter_slots)

    @property
    def has_parameters_by_level(self) -> bool:
        return any(name in self.indexes and name not in self.tied for name in self.learned)

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        shown = (slot for slot in self.coefficient_slots if slot.is_shown)
        return {slot.name: tuple(range(slot.first, slot.entries.stop)) for slot in shown}

    @property
    def signature(self) -> str:
        return json.dumps([self.formula, self.coefficients, dict(self.fixed), self._shaping_state], sort_keys=True)

    @property
    def roles(self) -> str:
        """What each name of the right side was taken for."""
        names = dict.fromkeys([*names_in(self.right), *self.parsed.group_columns])
        fixed = [f"{name} = {value:g}" for name, value in self.fixed.items() if (name, value) != (PI, np.pi)]
        roles = {
            "columns": [name for name in names if name not in self.unknowns],
            "coefficients": [f"{name}{self.indexes.get(name, '')}" for name in self.coefficients],
            "parameters": [*(f"{name}{self.indexes.get(name, '')}" for name in self.learned), *fixed],
        }
        return "; ".join(f"{role}: {', '.join(members)}" for role, members in roles.items() if members)

    # The equation at some rows.

    @cached_property
    def _distinct_indexes(self) -> list[Index]:
        return list(dict.fromkeys(self.indexes.values()))

    def known(self, inputs: Any, rows: Array | None = None, new_levels: bool = False) -> Array:
        """All that the equation reads of some rows, side by side.

        That is their positions, each part without unknowns, their `codes`, the columns of any smooths, and last a 0.
        In its place, `for_component` puts the number of one of the `components`.
        """
        at = Inputs(inputs, rows, self.state)
        positions = np.arange(len(inputs)) if rows is None else rows
        codes = [self._codes_in(index, inputs, positions, new_levels) for index in self._distinct_indexes]
        parts = [values_at(part, at) for part in self._known_parts]
        return np.array([positions, *parts, *codes, *self.smooth_columns(inputs, rows).T, 0 * positions], float).T

    def for_component(self, known: Array, name: str) -> Array:
        """The same rows, at which only one of the `components` is asked for."""
        return np.column_stack([known[:, :-1], np.full(len(known), 1 + list(self.components).index(name))])

    def parts_asked(self, known: Array) -> tuple[Expression, ...]:
        """`parts`, or those of the one component that these rows ask for."""
        number = int(known[0, -1]) if len(known) else 0
        return list(self.components.values())[number - 1] if number else self.parts

    def _codes_in(self, index: Index, inputs: Any, rows: Array, new_levels: bool) -> Array:
        if index.is_pooled and not self.has_effects:
            return np.full(len(rows), -1)
        fitted = Grouping.of_labels(index.column, np.empty(0, np.int64), (self.levels[index.column],))
        here = Grouping.of_labels(index.column, *levels_of([inputs[index.column]]))
        try:
            return fitted.locate(here, rows, new_levels and index.is_pooled)
        except UnseenLevelError as error:
            if index.is_pooled:
                raise
            names = [name for name, other in self.indexes.items() if other == index]
            pooled = " and ".join(f"{name}{Index(index.column, True)}" for name in names)
            cure = (
                f"{names[0]}{index} exists only in {listed(fitted.levels, _MOST_LEVELS_SHOWN)}. To predict in new "
                f"levels, pool {'it' if len(names) == 1 else 'each'}, as {pooled}."
            )
            raise UnseenLevelError(*error._fault, cure=cure, argument="X") from None

    def codes(self, known: Array) -> dict[Index, Array]:
        """Each row's position among the levels. If pooled, −1 is the population, and new levels follow the others."""
        first = 1 + len(self._known_parts)
        return {index: known[:, first + place].astype(np.intp) for place, index in enumerate(self._distinct_indexes)}

    def with_pooled_codes(self, known: Array, recoded: Callable[[Array, int], Any]) -> Array:
        """A copy in which pooled unknowns have other codes: a function of the old ones and of the number of levels."""
        known = known.copy()
        for column, index in enumerate(self._distinct_indexes, 1 + len(self._known_parts)):
            if index.is_pooled:
                known[:, column] = recoded(known[:, column], len(self.levels[index.column]))
        return known

    def at(self, known: Array, values: Mapping[str, Any], functions: Mapping[str, Any] | None = None) -> Evaluation:
        """The equation at the rows `known`, for `values` of the unknowns that broadcast against them."""
        columns = np.moveaxis(known, -1, 0)
        leaves: dict[Expression, Any] = dict(zip(self._known_parts, columns[1:], strict=False))
        leaves |= zip(map(Column, self._smooth_names), columns[-1 - len(self._smooth_names) :], strict=False)
        leaves |= {Column(name): np.float64(value) for name, value in self.fixed.items()}
        leaves |= {Column(name): value for name, value in values.items()}
        return Evaluation(leaves, functions, unknowns=self.unknowns, row_sets=partial(self._rows_by_level, known))

    def _rows_by_level(self, known: Array) -> list[Array]:
        """The sets of rows that have the same level in every index."""
        codes = known[(0,) * (known.ndim - 2)][:, 1 + len(self._known_parts) :][:, : len(self._distinct_indexes)]
        labels = np.unique(codes, axis=0, return_inverse=True)[1].ravel()
        return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])

    def matrix(self, inputs: Any, rows: Array | None = None) -> Array:
        if self.has_fixed_columns:
            return self._at_fixed_parameters(self.parts[:-1], inputs, rows)
        return np.broadcast_to(0.0, (len(inputs), len(self.coef_names)))

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        if not self.has_fixed_columns or self.parts[-1] == ZERO:
            return 0.0
        return self._at_fixed_parameters(self.parts[-1:], inputs, rows)[:, 0]

    def component_columns(self, inputs: Any, rows: Array, X: Any) -> Iterator[tuple[str, Array, Array | float]]:
        for name, parts in self.components.items():
            table = self._at_fixed_parameters(parts, inputs, rows)
            yield name, table[:, :-1], table[:, -1]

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
        """Each set of parts that depend on the same parameters, with those of them that nothing else depends on."""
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
        """The learned parameters of two summands, wherever exchanging them only reorders the `parts`."""
        for exchange in exchanges(self.right, self.parts, self.learned):
            reordered = [self.coefficients[part] for part in exchange.column_order[: len(self.coefficients)]]
            pairs = zip([*exchange.first, *self.coefficients], [*exchange.second, *reordered], strict=True)
            if all(self.indexes.get(one) == self.indexes.get(other) for one, other in pairs):
                yield exchange


def _levels_key(column: str) -> str:
    return f"[{column}]"


def _parts_without(unknowns: Collection[str], expression: Expression) -> Iterator[Expression]:
    """The largest parts of the expression that read some column and no unknown."""
    names = names_in(expression)
    if names and not any(name in unknowns for name in names):
        yield expression
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from _parts_without(unknowns, argument)
