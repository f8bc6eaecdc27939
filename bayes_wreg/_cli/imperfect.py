"""The options for errors in x and for detection limits: `--input-sd`, `--error-corr`, `--limits`, `--limit-column`."""

from __future__ import annotations

import argparse
from typing import Any

import pandas as pd

from bayes_wreg._cli.cells import EMPTY, SIDES, numbers_in, typed
from bayes_wreg._cli.names import column_key
from bayes_wreg._data.formula.expression import column_uses
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import InputError, Rows, listed

_SIGNS = {"below": ("<", "<=", "≤"), "above": (">", ">=", "≥")}


class Imperfect:
    """Turns these options into arguments of `Model.fit`.

    Making one adds the columns that the options name to `uses`, and any sd that is written as a number to `numbers`.

    Attributes:
        sds: For each input with errors, its column of sds or a number, as text.
        correlations: The same for the correlations of those errors with the response's.
        limit_flag: The option that asks for limits, as messages cite it. It is empty if none does.
    """

    def __init__(self, options: argparse.Namespace, uses: dict[str, set[str]], numbers: dict[str, float]) -> None:
        self.options = options
        self.numbers = numbers
        self.sds = _by_input("--input-sd", options.input_sd)
        self.correlations = _by_input("--error-corr", options.error_corr)
        self.limit_column = None if options.limit_column is None else column_key(options.limit_column)
        if self.limit_column is not None:
            self.limit_flag = "--limit-column"
        else:
            self.limit_flag = "--limits" if options.limits else ""

        if self.correlations and not self.sds:
            raise InputError("--error-corr needs the errors of that input.", cure="Give them with --input-sd.")
        if options.reml and self.are_asked_for:
            flag = "--input-sd" if self.sds else self.limit_flag
            raise InputError(f"A fit with {flag} is sampled, so it has no --reml estimate.", cure="Leave --reml out.")

        columns = dict.fromkeys([*self.sds.values(), *self.correlations.values()])
        numbers |= numbers_in([column for column in columns if column not in uses], options.decimal)
        for sd in self.sds.values():
            uses.setdefault(sd, {"error"}).add("number")
        for correlation in self.correlations.values():
            uses.setdefault(correlation, set()).add("number")

        if self.limit_flag:
            self.response = self._response_column()
            uses[self.response].add("limit")
        if self.limit_column in uses:
            fault = f"--limit-column names {self.limit_column!r}, which the fit also reads for something else."
            raise InputError(fault, cure="Name a column that holds only < and >. For cells such as <0.5, use --limits.")
        if self.limit_column is not None:
            uses[self.limit_column] = {"text"}

    @property
    def are_asked_for(self) -> bool:
        return bool(self.sds or self.limit_flag)

    def _response_column(self) -> str:
        """The one column that the left side of the formula reads, which is where the limits' values are."""
        formula = parse(self.options.formula)
        names = list(dict(column_uses(formula.factors[formula.response], "number")))
        if len(names) != 1:
            fault = f"{self.limit_flag} needs a response of one column, but it reads {listed(names)}."
            raise InputError(fault, cure="Compute the response as a column of the file.")
        return names[0]

    def with_sides(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with the columns of `SIDES`, which mark the limits. Raises if limits are asked for and absent."""
        if not self.limit_flag:
            return table
        if SIDES["below"] not in table:  # Parquet, whose response is read as a text file's is.
            table = table.assign(**self._typed_response(table))
        if self.limit_column is not None:
            table = table.assign(**self._sides_from_column(table))

        self._require_sound_limits(table)
        return table

    def _require_sound_limits(self, table: pd.DataFrame) -> None:
        """Raise unless there are limits, each with one side and a value."""
        sides = table[list(SIDES.values())]
        is_limit = sides.any(axis=1)
        if not is_limit.any():
            raise InputError(
                f"{self.limit_flag} found no < or > in column {self.limit_column or self.response!r}.",
                cure="Write each limit as in <0.5, or name the column that holds the signs with --limit-column. "
                f"If no row is a limit, leave {self.limit_flag} out.",
            )

        is_both = sides.all(axis=1)
        if is_both.any():
            raise InputError("A limit is marked both < and > in ", Rows(is_both), ".", cure="Keep one sign.")

        has_no_value = is_limit & table[self.response].isna()
        if has_no_value.any():
            cure = f"Write each limit's value in column {self.response!r}. Leaving those rows out would bias the fit."
            raise InputError("There is a limit without a value in ", Rows(has_no_value), ".", cure=cure)

    def _typed_response(self, table: pd.DataFrame) -> dict[str, Any]:
        """The columns of `SIDES` for a Parquet table, and its response as numbers if that was stored as text."""
        if table[self.response].dtype.kind in "iuf":
            return dict.fromkeys(SIDES.values(), False)
        cells = _as_text(table[self.response]).to_frame()
        return dict(typed(cells, {self.response: {"number", "limit"}}, self.options))

    def _sides_from_column(self, table: pd.DataFrame) -> dict[str, pd.Series]:
        """The columns of `SIDES`, with the limits that `--limit-column` marks added to them."""
        signs = _as_text(table[self.limit_column])
        is_unknown = ~signs.isin([*_SIGNS["below"], *_SIGNS["above"], "=", *EMPTY])
        if is_unknown.any():
            raise InputError(
                f"--limit-column {self.limit_column!r} has {listed(list(signs[is_unknown].unique()), 4)} in ",
                Rows(is_unknown),
                ".",
                cure="Write < or > for a limit, and = or nothing for a measurement.",
            )
        return {column: table[column] | signs.isin(_SIGNS[side]) for side, column in SIDES.items()}

    def arguments(self, table: pd.DataFrame) -> dict[str, Any]:
        """Those of the arguments `below`, `above`, `input_sd` and `error_corr` of `Model.fit` that apply."""
        arguments: dict[str, Any] = {side: column for side, column in SIDES.items() if column in table}
        for argument, by_input in (("input_sd", self.sds), ("error_corr", self.correlations)):
            if by_input:
                arguments[argument] = {x: text if text in table else self.numbers[text] for x, text in by_input.items()}
        return arguments


def _by_input(flag: str, pairs: list[tuple[str, str]]) -> dict[str, str]:
    by_input = {column_key(name): column_key(column) for name, column in pairs}
    if len(by_input) < len(pairs):
        raise InputError(f"{flag} names one input twice.", cure="Give each input one column.")
    return by_input


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype("string").fillna("").astype(str).str.strip()
