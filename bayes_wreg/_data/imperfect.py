"""Reading `input_sd`, `below` and `above`: errors in the inputs, and measurements that are only limits."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import pandas_index
from bayes_wreg._data.records import LARGEST_SD, InputErrors, Observations, Source
from bayes_wreg._errors import Argument, InputError, Pieces, Rows, listed, near_miss
from bayes_wreg._numbers import floats

INPUT_SD = Argument("input_sd")
_SIDES = {"below": -1, "above": 1}
"""The code in `StatedNoise.limits` of a row that each argument marks."""


def imperfections(input_sd: Any, below: Any, above: Any) -> dict[str, Any]:
    """Those of the three arguments that were given, by name."""
    arguments = {"input_sd": input_sd, "below": below, "above": above}
    return {name: value for name, value in arguments.items() if value is not None}


def require_perfect(arguments: Mapping[str, Any]) -> None:
    """Refuse errors in x and limits, for rows that are to become summaries."""
    for name in ("above", "below", "input_sd"):
        if name in arguments:
            fault = " needs the rows, and summaries do not keep them."
            raise InputError(Argument(name), fault, cure="Fit all the rows in memory.")


class GivenImperfections:
    """The three arguments for all the rows given, before any is dropped.

    Attributes:
        sides: The mask of the rows that each of `below` and `above` marks, if it was given.
        sds: Each row's error in each input that has errors.
        indexes: The pandas index of each argument that has one.
        missing: Masks of the rows that have no value, by how a message names the argument.
    """

    def __init__(self, source: Source, arguments: Mapping[str, Any]) -> None:
        self.source = source
        self.indexes: dict[str, Any] = {}
        self.missing: dict[Any, Array] = {}
        self.sides = {name: self._flags(name, arguments[name]) for name in _SIDES if name in arguments}

        input_sd = arguments.get("input_sd", {})
        if not isinstance(input_sd, Mapping) or not all(isinstance(name, str) for name in input_sd):
            fault = " must be a dict from the name of each input to its errors."
            raise InputError(INPUT_SD, fault, cure='Write it as input_sd={"x": "x_err"}.')
        self.sds = {name: self._per_row(_sd_of(name), sd, may_be_one=True) for name, sd in input_sd.items()}

    def _per_row(self, argument: Argument, value: Any, may_be_one: bool) -> Array:
        """One number for each row, from a column's name, an array, or if `may_be_one` a single number."""
        n_rows = self.source.n_rows
        values = self.source.numbers(value, argument.name) if isinstance(value, str) else floats(value, argument)
        index = pandas_index(value)
        if index is not None:
            self.indexes[str(argument)] = index

        if values.shape not in ((n_rows,), (n_rows, 1)) and not (may_be_one and values.ndim == 0):
            what = "one number, or one" if may_be_one else "True or False"
            fault = f" must be {what} for each of the {n_rows} rows, but has shape {values.shape}."
            raise InputError(argument, fault, cure="Give a value per row, or the name of a column.")
        values = np.broadcast_to(values.ravel(), n_rows)
        self.missing[argument] = np.isnan(values)
        return values

    def _flags(self, name: str, value: Any) -> Array:
        values = self._per_row(Argument(name), value, may_be_one=False)
        is_other = ~(np.isin(values, (0, 1)) | np.isnan(values))
        if is_other.any():
            fault = f" must be True or False, but has {listed(np.unique(values[is_other]), 3)} in "
            cure = "Mark the rows that are limits, and put each limit in y."
            raise InputError(Argument(name), fault, Rows(is_other), ".", cure=cure)
        return values == 1

    def require_errors_of_limits(self, missing: Mapping[Any, Array], of_noise: Collection[Any], counted: Array) -> None:
        """Refuse to drop limits that lack nothing but a noise argument: tables often give a limit no error bar.

        `missing` holds the masks of all that is missing, and `of_noise` the keys of those of the noise arguments.
        """
        if not self.sides:
            return
        complete_limits = counted & np.any(list(self.sides.values()), axis=0)
        for name in missing.keys() - of_noise:
            complete_limits &= ~missing[name]

        for name in of_noise:
            lost = complete_limits & missing[name]
            if lost.any():
                named = Argument(name) if isinstance(name, str) else name
                fault = ("The limits in ", Rows(lost), " have no ", named, ", and dropping them would bias the fit.")
                raise InputError(*fault, cure="Give each what a measurement near its limit would have.")

    def added_to(self, data: Observations) -> Observations:
        """The rows, with what these arguments say of them in their `noise`."""
        if not (self.sides or self.sds):
            return data
        return replace(data, noise=replace(data.noise, limits=self._limits(data), input_errors=self._errors(data)))

    def _limits(self, data: Observations) -> Array | None:
        flags = {name: mask[data.rows] for name, mask in self.sides.items()}
        if len(flags) == 2:
            both = data.rows[flags["below"] & flags["above"]]
            if len(both):
                fault = (" and ", Argument("above"), " are both true in ", Rows(both), ".")
                raise InputError(Argument("below"), *fault, cure="A row is one kind of limit, or a measurement.")

        limits = np.zeros(data.n_rows, np.int8)
        for name, mask in flags.items():
            limits[mask] = _SIDES[name]
        if not limits.any():
            return None

        design: Any = data.design
        if hasattr(design, "formula"):
            from bayes_wreg._data.formula.imperfect import require_rising

            require_rising(design, self.source, data.rows[limits != 0], next(iter(flags)))
        return limits

    def _errors(self, data: Observations) -> InputErrors | None:
        if not self.sds:
            return None
        column_of = {name: plain_column(data.design, name) for name in self.sds}
        names = tuple(sorted(column_of, key=column_of.__getitem__))
        columns = tuple(column_of[name] for name in names)

        sds = np.column_stack([self.sds[name][data.rows] for name in names])
        for name, sd in zip(names, sds.T, strict=True):
            _refuse(name, data.rows[sd < 0], "is negative", "Check the sign, or for a missing-value code.")
            _refuse(name, data.rows[sd > LARGEST_SD], "is infinite", "Give a finite error, or remove the row.")
        return InputErrors(names, columns, sds, data.dense_X[:, columns].std(axis=0))


def _sd_of(name: str) -> Argument:
    return Argument("input_sd", f"input_sd of {name!r}")


def _refuse(name: str, rows: Array, fault: str, cure: Pieces) -> None:
    if len(rows):
        raise InputError(_sd_of(name), f" {fault} in ", Rows(rows), ".", cure=cure)


def plain_column(design: Any, name: str) -> int:
    """The column of the design matrix that is the input `name`. Raises unless the model is a straight line in it."""
    if name not in design.input_names:
        fault = f" names {name!r}, which is not an input of the model. Its inputs are {listed(design.input_names)}."
        raise InputError(INPUT_SD, fault, cure=near_miss(name, design.input_names).strip() or "Name one of them.")
    if hasattr(design, "formula"):
        from bayes_wreg._data.formula.imperfect import plain_term

        return plain_term(design, name)
    if design.basis is not None or not design.linear:
        fault = f" needs {name!r} to be a column of the linear part, so it cannot go through a basis or a kernel."
        raise InputError(INPUT_SD, fault, cure='For a line, give X a column of ones, or use the formula "y ~ x".')
    return design.input_names.index(name)
