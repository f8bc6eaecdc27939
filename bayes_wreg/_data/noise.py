"""Reading the noise arguments: the stated errors, the groups and the covariates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from bayes_wreg._common import Array
from bayes_wreg._data import noise_matrix
from bayes_wreg._data.arrays import column_labels, pandas_index
from bayes_wreg._data.noise_groups import NoiseGroups
from bayes_wreg._data.records import LARGEST_SD, Source, StatedNoise
from bayes_wreg._errors import Argument, InputError, Pieces, Rows, listed
from bayes_wreg._numbers import as_columns, floats

SPELLINGS = ("noise_sd", "noise_var", "noise_precision", "noise_cov")
"""The ways to state the errors, of which a fit takes at most one."""

# How cures mention a learned noise.
EXTRA_SD = Argument("extra_sd", "bw.Noise(extra_sd=bw.Auto())")
SCALE = Argument("scale", "bw.Noise(scale=bw.Auto())")

_COVARIATES = Argument("noise_covariates")
_LARGEST_VARIANCE = 1e300


def noise_arguments(*values: Any) -> dict[str, Any]:
    """The six noise arguments by name, from their values in the order of `fit`'s signature."""
    return dict(zip((*SPELLINGS, "noise_group", "noise_covariates"), values, strict=True))


class GivenNoise:
    """The noise arguments of all the rows given, before any is dropped.

    Attributes:
        argument: Which of `SPELLINGS` states the errors, if any does.
        values: Those errors: (N,), or (N, N) and perhaps sparse. All ones if none is stated.
        columns: For each argument that was given as column names or as an expression of columns, that text.
        indexes: The pandas index of each argument that has one.
        missing, infinite: Masks of the rows that have such values, by how a message names the argument.
    """

    def __init__(self, source: Source, arguments: Mapping[str, Any]) -> None:
        self.source = source
        self.n_rows = source.n_rows
        self.columns: dict[str, Any] = {}
        self.indexes: dict[str, Any] = {}
        self.missing: dict[Any, Array] = {}
        self.infinite: dict[str, Array] = {}

        spelled = [name for name in SPELLINGS if arguments.get(name) is not None]
        if len(spelled) > 1:
            fault = f"{' and '.join(spelled)} were given together."
            raise InputError(fault, cure="State the noise in just one way.", argument=spelled[0])
        self.argument = spelled[0] if spelled else None
        self.values = self._read_errors(spelled[0], arguments[spelled[0]]) if spelled else np.ones(self.n_rows)

        self._groups: NoiseGroups | None = None
        if arguments.get("noise_group") is not None:
            self._read_groups(arguments["noise_group"])

        self.covariates: Array | None = None
        self.covariate_names: tuple[str, ...] = ()
        if arguments.get("noise_covariates") is not None:
            self._read_covariates(arguments["noise_covariates"])

    @property
    def codes(self) -> Array | None:
        """Each row's noise group, or None if there are no groups."""
        return None if self._groups is None else self._groups.codes

    def _note_origin(self, argument: str, value: Any) -> Argument:
        """Record where an argument came from, and return how messages name it."""
        if isinstance(value, str):
            self.columns[argument] = value
            origin = "expression" if self.source.is_expression(value) else "column"
            return Argument(argument, f"{argument} ({origin} {value!r})")
        index = pandas_index(value)
        if index is not None:
            self.indexes[argument] = index
        return Argument(argument)

    def _read_errors(self, argument: str, errors: Any) -> Array:
        n = self.n_rows
        self.name = self._note_origin(argument, errors)
        if issparse(errors):
            matrix = noise_matrix.read_sparse(errors, argument, n)
            self.missing[self.name] = noise_matrix.missing_in_sparse(matrix)
            return matrix

        values = self.source.numbers(errors, argument) if isinstance(errors, str) else floats(errors, argument)
        if values.shape == (n, n) and argument in ("noise_cov", "noise_precision"):
            index = self.indexes.get(argument)
            if index is not None and set(index) == set(errors.columns) and not index.equals(errors.columns):
                fault = " has its columns in another order than its rows."
                raise InputError(Argument(argument), fault, cure="Order them alike.")
            self.missing[self.name] = noise_matrix.missing_in_dense(values)
            return values

        if argument == "noise_cov":
            fault = f" must be a {n}×{n} matrix, but has shape {values.shape}."
            raise InputError(Argument(argument), fault, cure="For one variance per row, use noise_var.")
        if values.shape not in ((), (n,), (n, 1)):
            hint = " For a full matrix, use noise_cov or noise_precision." if values.shape == (n, n) else ""
            fault = f" must be one number, or one for each of the {n} rows, but has shape {values.shape}.{hint}"
            raise InputError(Argument(argument), fault)

        values = np.full(n, values) if values.ndim == 0 else values.reshape(n)
        if n and np.isnan(values.min()):
            self.missing[self.name] = np.isnan(values)
        return values

    def _read_groups(self, labels: Any) -> None:
        name = self._note_origin("noise_group", labels)
        column = self.source.labels(labels, "noise_group") if isinstance(labels, str) else labels
        self._groups = NoiseGroups.read(column, self.n_rows)
        self.missing[name] = self._groups.codes < 0

    def _read_covariates(self, covariates: Any) -> None:
        names = [covariates] if isinstance(covariates, str) else covariates
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            self.columns["noise_covariates"] = list(names)
            values = np.column_stack([self.source.numbers(name, "noise_covariates") for name in names])
        else:
            self._note_origin("noise_covariates", covariates)
            values = as_columns(floats(covariates, "noise_covariates"), "noise_covariates")
            names = column_labels(covariates, "noise_covariates") or range(values.shape[1])
        if len(values) != self.n_rows or not values.shape[1]:
            fault = f" must have a row for each of the {self.n_rows} rows, but has shape {values.shape}."
            raise InputError(_COVARIATES, fault)

        self.covariates = values
        self.covariate_names = tuple(map(str, names))
        self.missing["noise_covariates"] = np.isnan(values).any(axis=1)
        self.infinite["noise_covariates"] = np.isinf(values).any(axis=1)

    def weightless(self) -> Array:
        """The mask of rows with zero precision, which count for nothing."""
        if self.values.ndim == 1:
            return self.values == (0 if self.argument == "noise_precision" else np.inf)
        if self.argument == "noise_precision":
            return np.count_nonzero(self.values, axis=0) + np.count_nonzero(self.values, axis=1) == 0
        return self.values.diagonal() == np.inf

    def take(self, rows: Array | None, *, zero_allowed: bool, training: StatedNoise | None = None) -> StatedNoise:
        """The checked noise of `rows`, or of all. With `training`, groups are matched to the fit's."""
        kept: Any = slice(None) if rows is None else rows
        argument = self.argument
        if issparse(self.values):
            values = noise_matrix.checked_sparse(self.values, np.arange(self.n_rows)[kept], zero_allowed)
            if values.ndim == 1:
                argument = "noise_var"
        elif self.values.ndim == 2:
            values = self._checked_dense(np.arange(self.n_rows)[kept], zero_allowed)
        else:
            values = self.values[kept]
            if self.argument is not None and len(values):
                self._check_vector(values, rows, zero_allowed)

        covariates = None if self.covariates is None else self.covariates[kept]
        stated = StatedNoise(
            argument, values, covariates=covariates, covariate_names=self.covariate_names, columns=self.columns
        )
        if self._groups is None:
            return stated
        groups, labels = self._groups.take(rows, () if training is None else training.labels)
        return replace(stated, groups=groups, labels=labels, labels_declared=self._groups.are_declared)

    def _check_vector(self, values: Array, rows: Array | None, zero_allowed: bool) -> None:
        limit = LARGEST_SD if self.argument == "noise_sd" else _LARGEST_VARIANCE
        if 1 / limit < values.min() and values.max() < limit:
            return

        def refuse(mask: Array, fault: str, cure: Pieces) -> None:
            if mask.any():
                raise InputError(self.name, f" {fault} in ", Rows(mask if rows is None else rows[mask]), ".", cure=cure)

        # A fit has already left out its rows of zero precision, so only a prediction can have one here.
        refuse(values < 0, "is negative", "It must be positive: check the sign, or for a missing-value code.")
        if self.argument == "noise_precision":
            refuse(np.isinf(values), "is infinite", "Give a finite precision, or state noise_sd.")
            refuse(values == 0, "is zero", "A new measurement needs a finite error.")
        else:
            refuse(np.isinf(values), "is infinite", "A new measurement needs a finite error.")
            if not zero_allowed:
                cure = ("No measurement is exact: give its real error, remove the row, or add ", EXTRA_SD, ".")
                refuse(values == 0, "is zero", cure)
        is_extreme = (values != 0) & ((values <= 1 / limit) | (values >= limit))
        refuse(is_extreme, "is too extreme for float64", "Change the units of y.")

    def _checked_dense(self, rows: Array, zero_allowed: bool) -> Array:
        if self.argument == "noise_cov":
            return noise_matrix.checked_dense(self.values, rows, self.name, singular_allowed=zero_allowed)

        precision = noise_matrix.checked_dense(self.values, rows, self.name, singular_allowed=False)
        dropped = np.setdiff1d(np.flatnonzero(~self.weightless()), rows)
        if len(dropped):
            return precision - noise_matrix.dropped_precision(self.values, rows, dropped, self.name)
        return precision


def matched_noise(new: StatedNoise, training: StatedNoise) -> StatedNoise:
    """The noise of new rows with its covariates in the fit's order. Raises unless it states what the fit stated."""
    if training.argument is not None and new.argument is None:
        raise InputError(
            "The new rows need their own noise, as the fit had:",
            cure="give noise_sd, noise_var, noise_precision or noise_cov. For the curve without measurement noise, "
            "use predict.",
            argument=training.argument,
        )
    scale_has_units = training.argument is None and training.values.all()
    if scale_has_units and new.argument is not None and new.row_variance.any():
        raise InputError(
            "The fit stated no errors, so its scale is the noise of a row, in the units of y. It cannot multiply ",
            Argument(new.argument),
            ".",
            cure="Leave that out, or fit again with the errors of the fitted rows.",
        )
    _require_in_both_or_neither("noise_group", training.groups, new.groups)
    _require_in_both_or_neither("noise_covariates", training.covariates, new.covariates)
    return _with_covariates_as(new, training.covariate_names)


def _require_in_both_or_neither(argument: str, fitted: Array | None, new: Array | None) -> None:
    if fitted is not None and new is None:
        raise InputError(f"The fit had {argument}, so the new rows need {argument} too.", argument=argument)
    if fitted is None and new is not None:
        fault = f"The fit had no {argument}, so nothing was learned for it."
        raise InputError(fault, cure="Leave it out.", argument=argument)


def _with_covariates_as(new: StatedNoise, fitted_names: tuple[str, ...]) -> StatedNoise:
    """Covariates are matched by name, unless there is only one, or either side has no names."""
    names = new.covariate_names
    if len(names) != len(fitted_names):
        raise InputError(_COVARIATES, f" has {len(names)} columns, but the fit had {len(fitted_names)}.")

    unnamed = tuple(map(str, range(len(names))))
    if new.covariates is None or len(names) == 1 or names == fitted_names or unnamed in (names, fitted_names):
        return new
    if sorted(names) != sorted(fitted_names):
        fault = f" has the columns {listed(names)}, but the fit had {listed(fitted_names)}."
        raise InputError(_COVARIATES, fault, cure="Rename them.")
    order = [names.index(name) for name in fitted_names]
    return replace(new, covariates=new.covariates[:, order], covariate_names=fitted_names)
