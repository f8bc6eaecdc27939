"""Reading the columns that a formula needs from a user's table, each as numbers or as labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import as_written, calls, names_in
from bayes_wreg._data.formula.factors import finite_values
from bayes_wreg._data.formula.functions import FUNCTIONS, PI
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.parse import Formula
from bayes_wreg._data.groupings import NEW_LEVEL
from bayes_wreg._data.labels import DECLARE, require_unambiguous, respelled
from bayes_wreg._data.stated_errors import TAKE_EXPRESSIONS, stated_error
from bayes_wreg._data.tables import Table, as_decimals, as_labels, as_numbers, holds_labels
from bayes_wreg._errors import Argument, InputError, near_miss

_PLAIN_DTYPES = {"i": np.int64, "u": np.uint64, "b": np.bool_}
"""Whole numbers and booleans stay so, since they may serve as labels. Other numbers become float64."""


class TableReader(ABC):
    """A table as given, with the columns that a formula and its kernel read. Each subclass is a `Source`.

    If it lacks one of the columns `may_lack`, and has none of nearly that name, all its rows have a new label there.
    """

    def __init__(
        self,
        parsed: Formula,
        table: Any,
        kernel_columns: Collection[str],
        response: bool,
        may_lack: Collection[str] = (),
    ) -> None:
        self.parsed = parsed
        self.kernel_columns = tuple(kernel_columns)
        self.response = response

        uses = parsed.uses(response=response)
        for name in kernel_columns:
            uses.setdefault(name, set()).add("number")
        self.table = Table(table, uses.keys() - set(may_lack) if may_lack else uses)
        unused = [name for name in self.table.names if name not in uses]
        lacking = [name for name in may_lack if not (self.table.has(name) or near_miss(name, unused))]
        if uses.get(PI) == {"number"} and PI not in kernel_columns and not self._has_column_pi():
            del uses[PI]
        inputs = dict.fromkeys([*parsed.uses(response=False), *kernel_columns])
        self.input_names = [name for name in inputs if name in uses]
        self.n_rows = self.table.n_rows
        self.indexes = self.table.indexes

        self.columns = {name: self._typed(self._column(name, name in lacking), name, uses[name]) for name in uses}
        for name in _read_exactly(parsed, uses):
            self.columns[name] = as_decimals(self.columns[name])
        self.undeclared = tuple(
            name for name in self.input_names if name not in lacking and self._is_undeclared(name, uses[name])
        )

    @abstractmethod
    def _typed(self, column: pd.Series, name: str, uses: set[str]) -> pd.Series:
        """A column as numbers, or as a categorical. `uses` are those of `Formula.uses`."""

    def _column(self, name: str, is_lacking: bool) -> pd.Series:
        return (
            pd.Series([NEW_LEVEL] * self.n_rows, dtype=str)
            if is_lacking
            else self.table.column(name, self._needed_by(name))
        )

    def _has_column_pi(self) -> bool:
        return self.table.has(PI)

    def _needed_by(self, name: str) -> str:
        return "kernel" if name in self.kernel_columns else "formula"

    def _is_undeclared(self, name: str, uses: set[str]) -> bool:
        """Whether a column holds labels, and neither its type nor the formula says that they are meant as written."""
        is_labels = "label" in uses or self.columns[name].dtype == "category"
        return is_labels and not self.table.declares_labels(name) and name not in self.parsed.columns_with_listed_levels

    def is_expression(self, text: str) -> bool:
        return not self.table.has(text)

    def numbers(self, name: str, argument: str) -> Array:
        if argument not in TAKE_EXPRESSIONS or self.table.has(name):
            return self.table.floats(name, argument)

        incomplete = np.zeros(self.n_rows, bool)
        for column in self.columns.values():
            incomplete |= column.isna().to_numpy()
        return stated_error(self.table, name, argument, incomplete)

    def labels(self, name: str, argument: str) -> Any:
        return self.table.column(name, argument)

    def faults(self, thorough: bool) -> tuple[dict[str, Array], dict[str, Array]]:
        missing = {}
        infinite = {}
        for name, column in self.columns.items():
            subject = f"Column {name!r}"
            if column.dtype.kind != "f":
                missing[subject] = column.isna().to_numpy()
                continue
            values = column.to_numpy(dtype=np.float64, na_value=np.nan)
            if not np.isfinite(values).all():
                missing[subject] = np.isnan(values)
                infinite[subject] = np.isinf(values)
        return missing, infinite

    def _copy_of(self, rows: Array | None) -> pd.DataFrame:
        """Some rows, none of which is missing a value, in columns that are categoricals or NumPy arrays."""
        columns = {}
        for name, column in self.columns.items():
            values = column.array.copy() if rows is None else column.array.take(rows)
            if column.dtype != "category":
                values = np.asarray(values, dtype=_PLAIN_DTYPES.get(column.dtype.kind, np.float64))
            columns[name] = values
        return pd.DataFrame(columns, pd.RangeIndex(self.n_rows if rows is None else len(rows)), copy=False)

    def _inputs_of(self, table: pd.DataFrame) -> pd.DataFrame:
        """The inputs among the columns of `_copy_of`. By position it takes a fifth of the time that it does by name."""
        positions = {name: position for position, name in enumerate(self.columns)}
        return table.take([positions[name] for name in self.input_names], axis=1)

    def _y(self, inputs: Inputs) -> Array:
        name = self.parsed.response
        return np.array(finite_values(name, self.parsed.factors[name], inputs))


class NewTableSource(TableReader):
    """A table for a prediction or an update. Each column is read as the fit of `design` read it.

    The columns `of_levels` serve only to label the levels of effects.
    """

    def __init__(
        self,
        design: Any,
        parsed: Formula,
        table: Any,
        response: bool,
        of_levels: Collection[str],
        may_lack_levels: bool,
    ) -> None:
        self.design = design
        if not (response or may_lack_levels):
            _require_levels(Table(table, ()), of_levels)
        super().__init__(parsed, table, design.kernel_names, response, of_levels if may_lack_levels else ())

    def _typed(self, column: pd.Series, name: str, uses: set[str]) -> pd.Series:
        if not self.response and uses == {"label"} and self._only_names_levels(name):
            is_labels = holds_labels(column)  # A new level may be called "new" among numbers.
        else:
            is_labels = self.design.kinds.get(name, "number") != "number"
        # Each use of the labels matches them to those of the fit.
        return as_labels(column, name) if is_labels else as_numbers(column, name)

    def _has_column_pi(self) -> bool:
        is_in_response_alone = PI not in self.parsed.uses(response=False)
        return PI in self.design.kinds or (is_in_response_alone and self.table.has(PI))

    def _only_names_levels(self, name: str) -> bool:
        """Whether a column labels a grouping, and no term reads it."""
        in_term = any(
            name in names_in(self.parsed.factors[factor]) for factor in (*self.parsed.predictors, *self.parsed.smooths)
        )
        return name in self.design.grouping_columns and not in_term

    def build(self, rows: Array | None) -> tuple[Any, pd.DataFrame, Array | None]:
        table = self._copy_of(rows)
        y = self._y(Inputs(table, rows, self.design.state)) if self.response else None
        return self.design, self._inputs_of(table), y


def _require_levels(table: Table, names: Collection[str]) -> None:
    """Refuse rows to predict at that lack a grouping's column, and have none of nearly that name."""
    for name in sorted(names):
        if not (table.has(name) or near_miss(name, table.names)):
            cure = (
                "Add it. Or pass ",
                Argument("effects", "effects=False"),
                " to predict for the population, or ",
                Argument("new_levels", "new_levels=True"),
                " for a new level.",
            )
            fault = f"The formula needs the column {name!r}, which the table lacks. It has {table.listing}."
            raise InputError(fault, cure=cure, argument="formula")


def _read_exactly(parsed: Formula, uses: dict[str, set[str]]) -> list[str]:
    """The columns in which the last digit can matter: labels, and those that a step such as `k <= 0.2` reads."""
    every_call = [call for factor in parsed.factors.values() for call in calls(factor)]
    steps = [call for call in every_call if call.function in FUNCTIONS and FUNCTIONS[call.function].has_jumps]
    in_steps = {name for step in steps for name in names_in(step)}
    return [name for name in uses if name in in_steps or "label" in uses[name]]


def with_one_spelling(column: pd.Series, known: Collection[Any] = ()) -> pd.Series:
    """A categorical in which labels that are the same are one category, spelled as in `known` if it is there."""
    categories = column.cat.categories.tolist()
    spellings = respelled(categories, known)
    if spellings == categories:
        return column

    new_codes, merged = pd.factorize(pd.Index(spellings))
    codes = np.append(new_codes, -1)[column.cat.codes]  # A missing label has the code −1, and keeps it.
    return pd.Series(pd.Categorical.from_codes(codes, merged), column.index)


def require_clear_labels(column: pd.Series, rows: Array | None, known: Collection[Any] = ()) -> None:
    """Refuse a column whose labels are ambiguous, by themselves or beside those `known`. Messages name `rows`."""
    if column.dtype.kind in "iub":
        return
    name = str(column.name)

    def rows_with(labels: list[Any]) -> Array:
        mask = column.isin(labels).to_numpy()
        return mask if rows is None else rows[mask]

    declare = f"{DECLARE}, or write C({as_written(name)}, levels=[…])"
    require_unambiguous(column.unique().tolist(), f"Column {name!r}", known=known, rows_with=rows_with, declare=declare)
