"""Learning a formula's design from its first table, and refusing what the user can hardly have meant.

These checks hold a new fit only. A saved fit is rebuilt from its design, and never comes here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.design import FormulaDesign, sum_of_offsets
from bayes_wreg._data.formula.expression import (
    Call,
    Column,
    Expression,
    as_written,
    formula_error,
    is_call_of,
    is_test,
    names_in,
)
from bayes_wreg._data.formula.factors import factor_at
from bayes_wreg._data.formula.functions import SEVERAL_COLUMNS
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._data.formula.rounding import is_rounding
from bayes_wreg._data.formula.smooths import learn_smooths
from bayes_wreg._data.formula.table_reader import TableReader, require_clear_labels, with_one_spelling
from bayes_wreg._data.formula.terms import find_term, term_name
from bayes_wreg._data.tables import as_labels, as_numbers, column_error, holds_labels, looks_numeric
from bayes_wreg._errors import listed, warn


class FirstTable(TableReader):
    """The table of a first fit, for a formula or an equation. Its columns decide for themselves what they hold.

    Args:
        untrained: The design before it has seen any rows.
        in_pieces: Whether this is one piece of the data, from whose rows nothing may be learned.
    """

    def __init__(self, untrained: FormulaDesign, table: Any, in_pieces: bool) -> None:
        self.untrained = untrained
        self.in_pieces = in_pieces
        super().__init__(untrained.parsed, table, untrained.kernel_names, response=True)

    def _typed(self, column: pd.Series, name: str, uses: set[str]) -> pd.Series:
        if column.dtype == "category" and {"number", "any"} <= uses:
            cure = f"Make it numeric, and write C({name}) where its levels are meant."
            raise column_error(name, self._needed_by(name), "is categorical, but is also used as a number.", cure=cure)
        if "number" in uses or not holds_labels(column):
            return as_numbers(column, name)
        if "any" in uses and looks_numeric(column):
            return as_numbers(column, name, cure=f" If its values are categories, write C({as_written(name)}).")

        labels = with_one_spelling(as_labels(column, name))
        if pd.api.types.infer_dtype(column) == "string":  # An outer space must not decide which level comes first.
            return labels.cat.reorder_categories(labels.cat.categories.sort_values())
        return labels

    def build(self, rows: Array | None) -> tuple[FormulaDesign, pd.DataFrame, Array | None]:
        table = self._copy_of(rows)
        for name in self.undeclared:
            require_clear_labels(table[name], rows)

        kinds = {name: _kind(table[name]) for name in self.input_names}
        design = replace(self.untrained, kinds=kinds, state={})
        unlisted = {name for name, kind in kinds.items() if kind != "number" and not self.table.has_levels(name)}
        inputs = Inputs(table, rows, design.state, self.in_pieces, unlisted, is_first_fit=True)
        self._learn_state(inputs)
        self._check(design, table)
        return design, self._inputs_of(table), self._y(replace(inputs, unlisted=()))

    def _learn_state(self, inputs: Inputs) -> None:
        """Compute each factor that may have levels, knots or a centre, which puts those in `inputs.state`."""
        for name in self.parsed.predictors:
            factor = self.parsed.factors[name]
            if not isinstance(factor, Column) or inputs.table[factor.name].dtype == "category":
                factor_at(name, factor, inputs)
        for name in self.parsed.grouping_factors:
            factor = self.parsed.factors[name]
            if isinstance(factor, Call) and factor.options:  # A grouping that lists its levels may have no others.
                factor_at(name, factor, inputs)
        learn_smooths(self.parsed, inputs)

    def _check(self, design: FormulaDesign, table: pd.DataFrame) -> None:
        self._require_meant_operators(table)
        if not self.in_pieces:  # A term may vary in another piece.
            self._require_more_than_rounding(design, table)
        self._require_separable_effects(design)

    def _require_meant_operators(self, table: pd.DataFrame) -> None:
        """Refuse an operator that was likely meant as arithmetic."""
        numeric = {name for name in self.parsed.predictors if _is_one_number(self.parsed.factors[name], table)}
        for ambiguity in self.parsed.ambiguities:
            if ambiguity.if_numbers <= numeric:
                place = "equation" if parse(self.untrained.formula).is_equation else "formula"
                raise formula_error(f"In the {place}, {ambiguity.fault}", cure=ambiguity.cure)

    def _require_more_than_rounding(self, design: FormulaDesign, table: pd.DataFrame) -> None:
        for name in self.parsed.predictors:
            factor = self.parsed.factors[name]
            if isinstance(factor, Call) and factor.function != "C" and is_rounding(factor, table, design.state):
                fault = f"{name} is only rounding error: with exact numbers, it would be the same on every row."
                raise formula_error(fault, cure="Remove the term, or add rows on which it varies.")

    def _require_separable_effects(self, design: FormulaDesign) -> None:
        """Refuse `(f || g)` of a category, whose effects would correlate in spite of the double bar."""
        for term in (group.terms[0] for group in self.parsed.groups if group.is_split):
            if any(len(_levels(design, name)) > 1 for name in term):
                raise formula_error(
                    f"|| separates terms and not columns: {term_name(term)} would get an effect for each of its "
                    "categories, and these would still correlate.",
                    cure="For independent effects, write an indicator for each, such as I(f == 'b'). For what lme4 "
                    f"fits, give it a group term of its own, as in (1 | g) + (0 + {term_name(term)} | g).",
                )


class TableSource(FirstTable):
    """The table of a first fit of a formula.

    Args:
        every_level: Keys of the terms that have a learned prior, and so get a column for every level.
        fixed_keys: Keys of the terms whose columns all have one fixed, proper prior.
    """

    def __init__(
        self,
        formula: str,
        table: Any,
        *,
        every_level: Collection[str] = frozenset(),
        kernel_columns: Collection[str] = (),
        kernel_levels: tuple[str, ...] = (),
        in_pieces: bool = False,
        fixed_keys: Collection[str] = (),
    ) -> None:
        self.fixed_keys = fixed_keys
        untrained = FormulaDesign(formula, tuple(sorted(every_level)), tuple(kernel_columns), {}, {})
        untrained = replace(untrained, kernel_levels=kernel_levels)
        super().__init__(untrained, table, in_pieces)

    def _learn_state(self, inputs: Inputs) -> None:
        sum_of_offsets(self.parsed, inputs)
        super()._learn_state(inputs)

    def _check(self, design: FormulaDesign, table: pd.DataFrame) -> None:
        repeated = [name for name, times in Counter(design.coef_names).items() if times > 1]
        if repeated:
            fault = f"The formula makes two coefficients called {listed(repeated)}."
            raise formula_error(fault, cure="Rename the column.")
        if not (design.coef_names or design.kernel_names or self.parsed.groups):
            raise formula_error("The formula has no coefficients.", cure="For a plain average, write 'y ~ 1'.")
        super()._check(design, table)

        for key in (*design.every_level, *self.fixed_keys):
            term = find_term(self.parsed, key)
            if term is not None and len(term) == 1:
                self._check_prior_on_labels(key, term[0], design, table)

    def _check_prior_on_labels(self, key: str, name: str, design: FormulaDesign, table: pd.DataFrame) -> None:
        """Tell of a prior on the factor `name` that was likely meant to give each label an effect, and does not."""
        factor = self.parsed.factors[name]
        levels = _levels(design, name)
        column = as_written(names_in(factor)[0])
        cure = f"For an effect of each label, write (1 | {column}), or C({column}) with a learned prior."

        if key in self.fixed_keys:
            states_coding = isinstance(factor, Call) and "contrasts" in factor.options
            if not states_coding and 1 < len(design.terms[key]) < len(levels):
                fault = (
                    f"The prior on {key!r} is on differences from the baseline {levels[0]!r}, which has no effect "
                    "of its own, so the answer depends on which label comes first."
                )
                warn(fault, cure=f"{cure} If it is meant, write C({column}, Treatment({levels[0]!r})).")
        elif factor == Column(name) and not levels and not self.in_pieces and _are_codes(table[name]):
            fault = f"{key!r} has a learned prior, but holds numbers, so it would get just one slope."
            raise formula_error(fault, cure=f"{cure} If a slope is meant, write I({column}).")


def _kind(column: pd.Series) -> str:
    """What a column holds, in the words of `FormulaDesign.kinds`. Its labels are all text or all numbers."""
    if column.dtype != "category":
        return "number"
    return "text" if all(isinstance(label, str) for label in column.cat.categories[:1]) else "code"


def _levels(design: FormulaDesign, name: str) -> list[Any]:
    """The levels of the factor `name`, which has none unless it is categorical."""
    state = design.state.get(name) or {}  # That of a transform that learns nothing is an empty list.
    return state.get("levels", [])


def _is_one_number(factor: Expression, table: pd.DataFrame) -> bool:
    """Whether a factor is a single column of numbers, and not categories, a test or a basis."""
    if isinstance(factor, Column):
        return table[factor.name].dtype.kind in "iuf"
    return not (is_call_of(factor, *SEVERAL_COLUMNS) or is_test(factor))


def _are_codes(column: pd.Series) -> bool:
    """Whether numbers look like labels: whole, of more than two values, and each on two rows or more on average."""
    values = column.unique()
    return bool(2 < len(values) <= len(column) / 2 and (values % 1 == 0).all())
