"""The design of a formula: its matrix, its offset and its groupings, at any rows."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, require_memory
from bayes_wreg._data.formula.categories import ALIKE, LABEL_FOUND, absent_label_error
from bayes_wreg._data.formula.expression import formula_error
from bayes_wreg._data.formula.factors import Coded, factor_at, values_at
from bayes_wreg._data.formula.formulaic_calls import Term
from bayes_wreg._data.formula.group_terms import GroupTerm
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.parse import Formula, parse
from bayes_wreg._data.formula.smooths import fill_smooths, smooths_of
from bayes_wreg._data.formula.table_reader import NewTableSource, with_one_spelling
from bayes_wreg._data.formula.terms import TermColumns, blocks, find_term, term_name
from bayes_wreg._data.groupings import Grouping, levels_of
from bayes_wreg._data.records import Smooth
from bayes_wreg._errors import InputError

CodedBlock = list[Coded]
"""Some factors. The block has a column for every way to multiply one column of each."""


@dataclass(frozen=True, eq=False)
class FormulaDesign:
    """The `Design` of a model with a formula. Its fields are small, and of JSON's types.

    Attributes:
        every_level: Keys of the terms that have a column for every level.
        kinds: What each input holds: "number", "text" (labels), or "code" (labels that are numbers).
        state: The levels, knots and centres of the first fit, by the text of the factor or call that they belong to.
        has_effects: False where the formula's group terms are left out.
        kernel_levels: The columns of the kernel's `by`.
    """

    formula: str
    every_level: tuple[str, ...]
    kernel_names: tuple[str, ...]
    kinds: Mapping[str, str]
    state: dict[str, Any]
    has_effects: bool = True
    kernel_levels: tuple[str, ...] = ()

    @property
    def parsed(self) -> Formula:
        """What this design reads of a table."""
        whole = parse(self.formula)
        if self.kernel_levels:
            whole = replace(whole, kernel_levels=self.kernel_levels)
        return whole if self.has_effects else whole.without_effects

    @property
    def roles(self) -> str:
        return ""

    @property
    def grouping_columns(self) -> set[str]:
        parsed = self.parsed
        return {*map(parsed.label_column, parsed.grouping_factors), *parsed.pooled, *parsed.kernel_levels}

    @property
    def pooled(self) -> Mapping[str, list[str]]:
        return self.parsed.pooled

    @property
    def has_fixed_columns(self) -> bool:
        return True

    @property
    def n_shown(self) -> int:
        return len(self._names_before_smooths)

    @property
    def population(self) -> FormulaDesign:
        """Without the group terms, and without the inputs that only they read."""
        design = replace(self, has_effects=False)
        needed = {*design.parsed.uses(response=False), *self.kernel_names}
        return replace(design, kinds={name: kind for name, kind in self.kinds.items() if name in needed})

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.kinds)

    @property
    def response_name(self) -> str:
        return self.parsed.response

    @cached_property
    def _names_by_term(self) -> dict[Term, list[str]]:
        """Each term's coefficients. The state settles them, so a table without rows shows them."""
        fixed_terms = self._fixed_terms(Inputs(_table_without_rows(tuple(self.kinds.items())), None, self.state))
        return {term: _column_names(term_blocks) for term, term_blocks in fixed_terms.items()}

    @cached_property
    def _names_before_smooths(self) -> tuple[str, ...]:
        return tuple(name for names in self._names_by_term.values() for name in names)

    @cached_property
    def smooths(self) -> tuple[Smooth, ...]:
        return tuple(smooths_of(self.parsed, self.state, len(self._names_before_smooths)))

    @cached_property
    def _smooth_names(self) -> tuple[str, ...]:
        return tuple(name for smooth in self.smooths for name in smooth.entry_names)

    @cached_property
    def coef_names(self) -> tuple[str, ...]:
        return self._names_before_smooths + self._smooth_names

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        position = itertools.count()
        columns = {term: tuple(next(position) for _ in names) for term, names in self._names_by_term.items()}
        return TermColumns(self.parsed, columns)

    @property
    def intercept(self) -> int | None:
        return 0 if () in self.parsed.terms else None

    @property
    def _comparisons(self) -> dict[str, dict[str, Any]]:
        """The state of each comparison of labels, which only decides what is refused."""
        return {text: state for text, state in self.state.items() if ALIKE in state}

    @property
    def _shaping_state(self) -> dict[str, Any]:
        """The rest of the state, which shapes the columns."""
        return {text: state for text, state in self.state.items() if ALIKE not in state}

    @property
    def signature(self) -> str:
        """Equal for two designs exactly when they make the same response and the same columns."""
        parts = [self.response_name, self.coef_names, self.parsed.offsets, self.kernel_names, self._shaping_state]
        return json.dumps(parts, sort_keys=True)

    def with_labels_of(self, other: Any) -> FormulaDesign:
        """The design of two pieces together, in which a comparison has found its label if it has in either."""
        met = {text: state for text, state in other._comparisons.items() if state[LABEL_FOUND] and text in self.state}
        return replace(self, state=self.state | met) if met else self

    def with_levels_in(self, inputs: Any) -> FormulaDesign:
        return self

    def require_compared_labels(self) -> None:
        """Refuse a comparison whose label is in no piece of the data."""
        for text, state in self._comparisons.items():
            if not state[LABEL_FOUND]:
                raise absent_label_error(text)

    def source(self, X: Any, y: Any = None, *, response: bool, may_lack_levels: bool = False) -> NewTableSource:
        if y is not None:
            raise InputError("A model with a formula takes y from the table.", cure="Pass it alone.", argument="y")
        of_levels = self.grouping_columns - set(self.population.input_names) if self.grouping_columns else set()
        return NewTableSource(self, self.parsed, X, response, of_levels, may_lack_levels)

    def matrix(self, inputs: Any, rows: Array | None = None) -> Array:
        at = Inputs(inputs, rows, self.state)
        matrix = _matrix(_all_blocks(self._fixed_terms(at)), at, len(self._smooth_names))
        fill_smooths(self.parsed, at, matrix[:, self.n_shown :])
        return matrix

    def smooth_columns(self, inputs: Any, rows: Array | None = None) -> Array:
        shape = (len(inputs), len(self._smooth_names))
        require_memory(float(np.prod(shape)), f"Smooths of {shape[1]:,} columns on {shape[0]:,} rows", "Lower k.")
        columns = np.empty(shape)
        fill_smooths(self.parsed, Inputs(inputs, rows, self.state), columns)
        return columns

    def component_columns(self, inputs: Any, rows: Array, X: Any) -> Iterator[tuple[str, Array, Array | float]]:
        positions = np.arange(len(self.coef_names))
        columns: dict[str, Any] = {**self.terms, **{smooth.name: positions[smooth.entries] for smooth in self.smooths}}
        for name, of_term in columns.items():
            yield name, np.where(np.isin(positions, of_term), X, 0.0), 0.0
        for name in self.parsed.offsets:
            yield (
                name,
                np.broadcast_to(0.0, X.shape),
                values_at(self.parsed.factors[name], Inputs(inputs, rows, self.state)),
            )

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        return sum_of_offsets(self.parsed, Inputs(inputs, rows, self.state))

    def groupings(self, inputs: Any, rows: Array | None = None) -> tuple[Grouping, ...]:
        """Each grouping, with the levels that occur in these rows."""
        at = Inputs(inputs, rows, self.state)
        return tuple(self._grouping(name, groups, at) for name, groups in self.parsed.groupings.items())

    def kernel_inputs(self, inputs: Any) -> Array:
        return np.ascontiguousarray(inputs[list(self.kernel_names)].to_numpy(dtype=np.float64))

    def stack(self, old: Any, new: Any) -> pd.DataFrame:
        labels = [name for name, kind in self.kinds.items() if kind != "number"]
        new = new.assign(**{name: with_one_spelling(new[name], old[name].unique().tolist()) for name in labels})
        return pd.concat([old, new], ignore_index=True).astype(dict.fromkeys(labels, "category"))

    def _fixed_terms(self, inputs: Inputs) -> dict[Term, list[CodedBlock]]:
        with_every_level = [term for key in self.every_level if (term := find_term(self.parsed, key))]
        return self._coded(self.parsed.terms, inputs, with_every_level)

    def _coded(
        self, terms: tuple[Term, ...], inputs: Inputs, with_every_level: list[Term]
    ) -> dict[Term, list[CodedBlock]]:
        """Each term as blocks of factors, with any baseline left out that would make a column redundant."""
        expressions = self.parsed.factors
        names = dict.fromkeys(name for term in terms for name in term)
        factors = {name: factor_at(name, expressions[name], inputs) for name in names}
        summing_to_one = frozenset(name for name, factor in factors.items() if factor.sums_to_one)
        return {
            term: [[factors[name].coded(without_baseline) for name, without_baseline in block] for block in term_blocks]
            for term, term_blocks in blocks(terms, summing_to_one, with_every_level).items()
        }

    def _grouping(self, name: str, groups: list[GroupTerm], inputs: Inputs) -> Grouping:
        """The columns of all the group terms of one grouping, side by side. Those of each term correlate."""
        coded_blocks: list[CodedBlock] = []
        names: list[str] = []
        correlated: list[range] = []
        for group in groups:
            new_blocks = _all_blocks(self._coded(group.terms, inputs, []))
            start = len(names)
            coded_blocks += new_blocks
            names += _column_names(new_blocks)
            correlated.append(range(start, len(names)))
        if not all(correlated) or len(set(names)) < len(names):
            fault = f"A term of the grouping {name!r} makes no column, or one that another makes too."
            raise formula_error(fault, cure="Remove it.")

        codes, labels = levels_of([inputs.table[self.parsed.label_column(factor)] for factor in groups[0].by])
        written = tuple(group.written for group in groups)
        return Grouping(name, codes, labels, tuple(names), _matrix(coded_blocks, inputs), tuple(correlated), written)


@lru_cache
def _table_without_rows(kinds: tuple[tuple[str, str], ...]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=float if kind == "number" else "category") for name, kind in kinds})


def sum_of_offsets(formula: Formula, inputs: Inputs) -> Array | float:
    """One finite number for each row, or 0.0 if the formula has no offset."""
    if not formula.offsets:
        return 0.0
    total = np.zeros(inputs.n_rows)
    for name in formula.offsets:
        with np.errstate(over="ignore"):
            total += values_at(formula.factors[name], inputs)
        inputs.require_finite(name, total)
    return total


def _all_blocks(terms: Mapping[Term, list[CodedBlock]]) -> list[CodedBlock]:
    return [block for term_blocks in terms.values() for block in term_blocks]


def _combinations(block: CodedBlock) -> list[tuple[int, ...]]:
    """Which column of each factor goes into each column of a block. The first factor varies fastest, as in R."""
    ranges = [range(len(factor.names)) for factor in block]
    return [picks[::-1] for picks in itertools.product(*reversed(ranges))]


def _column_names(coded_blocks: list[CodedBlock]) -> list[str]:
    return [
        term_name(tuple(factor.names[pick] for factor, pick in zip(block, picks, strict=True)))
        for block in coded_blocks
        for picks in _combinations(block)
    ]


def _matrix(coded_blocks: list[CodedBlock], inputs: Inputs, n_further: int = 0) -> Array:
    """The columns of the blocks, and room for more. They are made one at a time, so that only the result is large."""
    names = _column_names(coded_blocks)
    width = len(names) + n_further
    require_memory(
        float(inputs.n_rows) * width,
        f"The formula's matrix of {inputs.n_rows:,} rows by {width:,} columns",
        "Check for a category with very many levels, which (1 | g) takes, or fit in pieces with Model.summarize.",
    )
    matrix = np.empty((inputs.n_rows, width), order="F")
    recipes = ((block, picks) for block in coded_blocks for picks in _combinations(block))
    for name, column, (block, picks) in zip(names, matrix.T[: len(names)], recipes, strict=True):
        column[:] = block[0].column(picks[0]) if block else 1.0
        for factor, pick in zip(block[1:], picks[1:], strict=True):
            with np.errstate(over="ignore"):
                column *= factor.column(pick)
            inputs.require_finite(name, column)
    return matrix
