"""Reading `input_sd`, `error_corr`, `below` and `above`: errors in the inputs, and measurements that are limits."""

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
ERROR_CORR = Argument("error_corr")
_SIDES = {"below": -1, "above": 1}
"""The code in `StatedNoise.limits` of a row that each argument marks."""


def imperfections(input_sd: Any, error_corr: Any, below: Any, above: Any) -> dict[str, Any]:
    """Those of the arguments that were given, by name."""
    arguments = {"input_sd": input_sd, "error_corr": error_corr, "below": below, "above": above}
    return {name: value for name, value in arguments.items() if value is not None}


def require_perfect(arguments: Mapping[str, Any]) -> None:
    """Refuse errors in x and limits, for rows that are to become summaries."""
    for name in ("above", "below", "input_sd", "error_corr"):
        if name in arguments:
            fault = " needs the rows, and summaries do not keep them."
            raise InputError(Argument(name), fault, cure="Fit all the rows in memory.")


class GivenImperfections:
    """The arguments for all the rows given, before any is dropped.

    Attributes:
        sides: The mask of the rows that each of `below` and `above` marks, if it was given.
        sds: Each row's error in each input that has errors.
        corrs: The correlation of each row's errors in an input and in y, for each input that states any.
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

        error_corr = arguments.get("error_corr", {})
        if not isinstance(error_corr, Mapping):
            fault = " must be a dict from the name of each input to the correlation of its errors with those of y."
            raise InputError(ERROR_CORR, fault, cure='Write it as error_corr={"x": 0.9}.')
        if without_errors := [name for name in error_corr if name not in self.sds]:
            cure = ("Give that input's errors with ", INPUT_SD, ".", near_miss(without_errors[0], self.sds))
            raise InputError(ERROR_CORR, f" names {listed(without_errors)}, which has no errors.", cure=cure)
        self.corrs = {name: self._per_row(_corr_of(name), corr, may_be_one=True) for name, corr in error_corr.items()}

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
        data = replace(data, noise=replace(data.noise, limits=self._limits(data), input_errors=self._errors(data)))
        if not (self.sds and hasattr(data.design, "has_noisy_inputs")):
            return data
        design = replace(data.design, has_noisy_inputs=True)  # type: ignore[type-var]
        return replace(data, design=design, X=design.matrix(data.inputs), y=data.response)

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
        is_equation = hasattr(data.design, "has_noisy_inputs")
        measured = data.inputs[list(names)].to_numpy(np.float64) if is_equation else data.dense_X[:, columns]
        return InputErrors(names, columns, sds, measured.std(axis=0), self._correlations(data, names, sds))

    def _correlations(self, data: Observations, names: tuple[str, ...], sds: Array) -> Array | None:
        if not self.corrs:
            return None
        corr = np.column_stack([self.corrs.get(name, np.zeros(data.n_given))[data.rows] for name in names])
        for name, is_outside in zip(names, np.abs(corr.T) >= 1, strict=True):
            if is_outside.any():
                fault = (" lies outside (−1, 1) in ", Rows(data.rows[is_outside]), ".")
                raise InputError(
                    _corr_of(name), *fault, cure="Give a correlation, and not a covariance or a percentage."
                )

        corr = np.where(sds > 0, corr, 0.0)  # An exact input has no error to correlate.
        if (is_impossible := np.sum(corr**2, axis=1) >= 1).any():
            fault = (
                " is impossible in ",
                Rows(data.rows[is_impossible]),
                ", since the inputs' errors are independent.",
            )
            raise InputError(ERROR_CORR, *fault, cure="The squares of a row's correlations must add up to less than 1.")
        if corr.any() and not data.noise.row_variance.any():
            raise InputError(ERROR_CORR, " refers to the stated errors of y, and there are none.", cure="State them.")
        return corr


def _corr_of(name: str) -> Argument:
    return Argument("error_corr", f"error_corr of {name!r}")


def _sd_of(name: str) -> Argument:
    return Argument("input_sd", f"input_sd of {name!r}")


def _refuse(name: str, rows: Array, fault: str, cure: Pieces) -> None:
    if len(rows):
        raise InputError(_sd_of(name), f" {fault} in ", Rows(rows), ".", cure=cure)


def plain_column(design: Any, name: str) -> int:
    """See `InputErrors.columns`. Raises unless the model is an equation, or a straight line in the input `name`."""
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
