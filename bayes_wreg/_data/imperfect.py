"""Reading `input_sd`, `below` and `above`: errors in the inputs, and measurements that are only limits."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import pandas_index
from bayes_wreg._data.records import InputErrors, Observations, Source, StatedNoise
from bayes_wreg._errors import Argument, InputError, Pieces, Rows, listed, near_miss
from bayes_wreg._numbers import floats

INPUT_SD = Argument("input_sd")
_SIDES = {"below": -1, "above": 1}


def imperfections(input_sd: Any, below: Any, above: Any) -> dict[str, Any]:
    """Those of the three arguments that were given, by name."""
    given = {"input_sd": input_sd, "below": below, "above": above}
    return {name: value for name, value in given.items() if value is not None}


def require_perfect(arguments: Mapping[str, Any]) -> None:
    """Refuse any of the three, where rows become summaries."""
    for name in sorted(arguments.keys() & {"input_sd", *_SIDES}):
        fault = " needs the rows, and summaries do not keep them."
        raise InputError(Argument(name), fault, cure="Fit all the rows in memory.")


class GivenImperfections:
    """The three arguments for all the rows given, before any is dropped."""

    def __init__(self, source: Source, arguments: Mapping[str, Any]) -> None:
        self.source = source
        self.indexes: dict[str, Any] = {}
        self.missing: dict[Any, Array] = {}
        self.sides = {name: self._flags(name, arguments[name]) for name in _SIDES if name in arguments}
        given = arguments.get("input_sd", {})
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            fault = " must be a dict from the name of each input to its errors."
            raise InputError(INPUT_SD, fault, cure='Write it as input_sd={"x": "x_err"}.')
        self.sds = {name: self._per_row(_sd_of(name), value, may_be_one=True) for name, value in given.items()}

    def _per_row(self, argument: Argument, given: Any, may_be_one: bool) -> Array:
        count = self.source.n_rows
        values = self.source.numbers(given, argument.name) if isinstance(given, str) else floats(given, argument)
        if (index := pandas_index(given)) is not None:
            self.indexes[str(argument)] = index
        if values.shape not in ((count,), (count, 1), *[()] * may_be_one):
            what = "one number, or one" if may_be_one else "True or False"
            fault = f" must be {what} for each of the {count} rows, but has shape {values.shape}."
            raise InputError(argument, fault, cure="Give a value per row, or the name of a column.")
        values = np.broadcast_to(values.ravel(), count)
        self.missing[argument] = np.isnan(values)
        return values

    def _flags(self, name: str, given: Any) -> Array:
        values = self._per_row(Argument(name), given, may_be_one=False)
        if (other := ~(np.isin(values, (0, 1)) | np.isnan(values))).any():
            fault = (f" must be True or False, but has {listed(np.unique(values[other]), 3)} in ", Rows(other), ".")
            raise InputError(Argument(name), *fault, cure="Mark the rows that are limits, and put each limit in y.")
        return values == 1

    def require_errors_of_limits(self, gaps: Mapping[Any, Array], noise_gaps: Collection[Any], counted: Array) -> None:
        """Refuse to drop limits that lack nothing but a noise argument: tables often give a limit no error bar.

        `gaps` are the masks of all that is missing, and `noise_gaps` the keys of those of the noise arguments.
        """
        if not self.sides:
            return
        complete_limits = counted & np.any(list(self.sides.values()), axis=0)
        for name in gaps.keys() - noise_gaps:
            complete_limits &= ~gaps[name]

        for name in noise_gaps:
            if (lost := complete_limits & gaps[name]).any():
                named = Argument(name) if isinstance(name, str) else name
                fault = ("The limits in ", Rows(lost), " have no ", named, ", and dropping them would bias the fit.")
                raise InputError(*fault, cure="Give each what a measurement near its limit would have.")

    def added_to(self, data: Observations) -> Observations:
        """The rows, with what these arguments say of them in their `noise`."""
        if not (self.sides or self.sds):
            return data
        return replace(data, noise=replace(data.noise, limits=self._limits(data), input_errors=self._errors(data)))

    def _limits(self, data: Observations) -> Array | None:
        flags = {name: each[data.rows] for name, each in self.sides.items()}
        if len(flags) == 2 and (both := flags["below"] & flags["above"]).any():
            fault = (" and ", Argument("above"), " are both true in ", Rows(data.rows[both]), ".")
            raise InputError(Argument("below"), *fault, cure="A row is one kind of limit, or a measurement.")
        limits = np.zeros(data.n_rows, np.int8)
        for name, each in flags.items():
            limits[each] = _SIDES[name]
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
        found = sorted((plain_column(data.design, name), name) for name in self.sds)
        columns, names = tuple(column for column, _ in found), tuple(name for _, name in found)
        sd = np.column_stack([self.sds[name][data.rows] for name in names])
        for name, each in zip(names, sd.T, strict=True):
            _refuse(name, data.rows[each < 0], "is negative", "Check the sign, or for a missing-value code.")
            _refuse(name, data.rows[each > 1e150], "is infinite", "Give a finite error, or remove the row.")
        return InputErrors(names, columns, sd, data.dense_X[:, columns].std(axis=0))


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


def joined(stated: StatedNoise, first: StatedNoise, second: StatedNoise) -> StatedNoise:
    """`stated`, which is `first` followed by `second`, with the limits and input errors of both."""
    old, new = first.input_errors, second.input_errors
    had, has = (() if each is None else each.names for each in (old, new))
    if had != has:
        fault = f" covers {listed(has) or 'no input'} in the new rows, but {listed(had) or 'none'} in the fit."
        raise InputError(INPUT_SD, fault, cure="Name the same inputs in both, with 0 where one is exact.")
    if old is not None and new is not None:
        stated = replace(stated, input_errors=replace(old, sd=np.vstack([old.sd, new.sd])))
    if first.limits is None and second.limits is None:
        return stated
    limits = [
        np.zeros(len(each.row_variance), np.int8) if each.limits is None else each.limits for each in (first, second)
    ]
    return replace(stated, limits=np.concatenate(limits))
