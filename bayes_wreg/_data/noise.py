"""Reading the noise arguments: the stated errors, the groups and the covariates."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import column_labels, pandas_index
from bayes_wreg._data.labels import is_declared, require_unambiguous, respelled
from bayes_wreg._data.matrices import require_positive_definite, require_semidefinite, symmetric
from bayes_wreg._data.records import Source, StatedNoise
from bayes_wreg._data.sparse_noise import checked_sparse, read_sparse
from bayes_wreg._errors import Argument, InputError, Pieces, Rows, listed
from bayes_wreg._numbers import as_columns, floats, foreign, is_missing, native_order

SPELLINGS = ("noise_sd", "noise_var", "noise_precision", "noise_cov")
EXTRA_SD = Argument("extra_sd", "bw.Noise(extra_sd=bw.Auto())")
SCALE = Argument("scale", "bw.Noise(scale=bw.Auto())")
"""How cures mention a learned noise."""


def noise_arguments(*values: Any) -> dict[str, Any]:
    """The six noise arguments by name, from their values in the order of `fit`'s signature."""
    return dict(zip((*SPELLINGS, "noise_group", "noise_covariates"), values, strict=True))


def require_clear_groups(
    labels: Iterable[Any], known: tuple[Any, ...] = (), rows_with: Callable[[list[Any]], Array] | None = None
) -> None:
    """Refuse noise groups whose labels are ambiguous, by themselves or beside those `known`."""
    require_unambiguous(labels, Argument("noise_group"), known=known, rows_with=rows_with, argument="noise_group")


def joined_labels(first: StatedNoise, second: StatedNoise) -> tuple[tuple[Any, ...], list[Any]]:
    """The noise groups of two sets of rows together, and those of the second as they are spelled there."""
    second_labels = respelled(list(second.labels), first.labels)
    if not second.labels_declared:
        require_clear_groups(second_labels, first.labels)
    return sorted_labels([*first.labels, *second_labels]), second_labels


def _encode(values: Any) -> tuple[Array, list[Any]]:
    """Each row's position among the distinct labels (−1 where missing), and those labels in no set order."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    cells = np.asarray(values, dtype=object) if isinstance(values, list | tuple) else values
    if "pandas" in sys.modules:
        column = native_order(cells if hasattr(cells, "iloc") else np.asarray(cells))
        codes, labels = sys.modules["pandas"].factorize(column)
        return codes, labels.tolist()
    seen: dict[Any, int] = {}
    codes = [-1 if is_missing(cell) else seen.setdefault(cell, len(seen)) for cell in np.asarray(cells).tolist()]
    return np.array(codes, dtype=np.intp), list(seen)


def sorted_labels(labels: Iterable[Any]) -> tuple[Any, ...]:
    """The distinct labels in order, as plain Python values."""
    distinct = {label.item() if isinstance(label, np.generic) else label for label in labels}
    try:
        return tuple(sorted(distinct))
    except TypeError:
        raise InputError(
            Argument("noise_group"),
            f" mixes kinds of label that cannot be sorted: {listed(sorted(distinct, key=str))}.",
            cure="Make them all text or all numbers.",
        ) from None


class GivenNoise:
    """The noise arguments of all the rows given, before any is dropped."""

    def __init__(self, source: Source, arguments: Mapping[str, Any]) -> None:
        self.source, self.n_rows = source, source.n_rows
        self.indexes: dict[str, Any] = {}
        self.columns: dict[str, Any] = {}
        self.missing: dict[Any, Array] = {}
        self.infinite: dict[str, Array] = {}
        self.codes: Array | None = None
        self.labels_declared = False
        self.covariates: Array | None = None
        self.covariate_names: tuple[str, ...] = ()

        spelled = [name for name in SPELLINGS if arguments.get(name) is not None]
        if len(spelled) > 1:
            raise InputError(
                f"{' and '.join(spelled)} were given together.",
                cure="State the noise in just one way.",
                argument=spelled[0],
            )
        self.argument = spelled[0] if spelled else None
        self.values = self._stated(spelled[0], arguments[spelled[0]]) if spelled else np.ones(self.n_rows)
        if arguments.get("noise_group") is not None:
            self._read_groups(arguments["noise_group"])
        if arguments.get("noise_covariates") is not None:
            self._read_covariates(arguments["noise_covariates"])

    def _note(self, argument: str, value: Any) -> Argument:
        """Record where an argument came from, and return how messages name it."""
        if isinstance(value, str):
            self.columns[argument] = value
            is_expression = hasattr(self.source, "table") and not self.source.table.has(value)
            return Argument(argument, f"{argument} ({'expression' if is_expression else 'column'} {value!r})")
        if (index := pandas_index(value)) is not None:
            self.indexes[argument] = index
        return Argument(argument)

    def _stated(self, argument: str, given: Any) -> Array:
        n = self.n_rows
        self.name = self._note(argument, given)
        if issparse(given):
            matrix, self.missing[self.name] = read_sparse(given, argument, n)
            return matrix
        values = self.source.numbers(given, argument) if isinstance(given, str) else floats(given, argument)
        if values.shape == (n, n) and argument in ("noise_cov", "noise_precision"):
            index = self.indexes.get(argument)
            if index is not None and set(index) == set(given.columns) and not index.equals(given.columns):
                raise InputError(
                    Argument(argument), " has its columns in another order than its rows.", cure="Order them alike."
                )
            # A NaN on the diagonal marks its row; one elsewhere marks both rows, unless either is marked already.
            gaps, own = np.isnan(values), np.isnan(np.diagonal(values))
            self.missing[self.name] = own | (gaps | gaps.T)[:, ~own].any(axis=1)
            return values
        if argument == "noise_cov":
            raise InputError(
                Argument("noise_cov"),
                f" must be a {n}×{n} matrix, but has shape {values.shape}.",
                cure="For one variance per row, use noise_var.",
            )
        if values.shape not in ((), (n,), (n, 1)):
            hint = " For a full matrix, use noise_cov or noise_precision." if values.shape == (n, n) else ""
            raise InputError(
                Argument(argument),
                f" must be one number, or one for each of the {n} rows, but has shape {values.shape}.{hint}",
            )
        values = np.full(n, values) if values.ndim == 0 else values.reshape(n)
        if n and np.isnan(values.min()):
            self.missing[self.name] = np.isnan(values)
        return values

    def _read_groups(self, given: Any) -> None:
        name = self._note("noise_group", given)
        labels = self.source.labels(given, "noise_group") if isinstance(given, str) else given
        self.labels_declared = is_declared(labels)
        if foreign(labels, "noise_group") is not None:
            from bayes_wreg._data.tables import as_series

            labels = as_series(labels, "noise_group")
        if np.shape(labels) != (self.n_rows,):
            raise InputError(
                Argument("noise_group"),
                f" must hold one label for each of the {self.n_rows} rows, but has shape {np.shape(labels)}.",
            )
        self.codes, self.labels = _encode(labels)
        self.missing[name] = self.codes < 0

    def _read_covariates(self, given: Any) -> None:
        names = [given] if isinstance(given, str) else given
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            self.columns["noise_covariates"] = list(names)
            values = np.column_stack([self.source.numbers(name, "noise_covariates") for name in names])
        else:
            self._note("noise_covariates", given)
            values = as_columns(floats(given, "noise_covariates"), "noise_covariates")
            names = column_labels(given, "noise_covariates") or range(values.shape[1])
        if len(values) != self.n_rows or not values.shape[1]:
            raise InputError(
                Argument("noise_covariates"),
                f" must have a row for each of the {self.n_rows} rows, but has shape {values.shape}.",
            )
        self.covariates, self.covariate_names = values, tuple(map(str, names))
        self.missing["noise_covariates"] = np.isnan(values).any(axis=1)
        self.infinite["noise_covariates"] = np.isinf(values).any(axis=1)

    def weightless(self) -> Array:
        """The mask of rows with zero precision."""
        if self.values.ndim == 1:
            return self.values == (0 if self.argument == "noise_precision" else np.inf)
        if self.argument == "noise_precision":
            return np.count_nonzero(self.values, axis=0) + np.count_nonzero(self.values, axis=1) == 0
        return self.values.diagonal() == np.inf

    def take(self, rows: Array | None, *, zero_allowed: bool, training: StatedNoise | None = None) -> StatedNoise:
        """The checked noise of `rows`. With `training`, groups are matched to the fit's."""
        keep: Any = slice(None) if rows is None else rows
        argument = self.argument
        if issparse(self.values):
            values = checked_sparse(self.values, np.arange(self.n_rows)[keep], zero_allowed)
            argument = "noise_var" if values.ndim == 1 else argument
        elif self.values.ndim == 2:
            values = self._checked_matrix(np.arange(self.n_rows)[keep], zero_allowed)
        else:
            values = self.values[keep]
            if self.argument is not None and len(values):
                self._check_vector(values, rows, zero_allowed)
        groups, labels = (None, ()) if self.codes is None else self._groups(self.codes[keep], rows, training)
        covariates = None if self.covariates is None else self.covariates[keep]
        stated = StatedNoise(argument, values, groups, labels, covariates, self.covariate_names, self.columns)
        return replace(stated, labels_declared=self.labels_declared)

    def _check_vector(self, values: Array, rows: Array | None, zero_allowed: bool) -> None:
        def refuse(mask: Array, fault: str, cure: Pieces) -> None:
            if mask.any():
                raise InputError(self.name, f" {fault} in ", Rows(mask if rows is None else rows[mask]), ".", cure=cure)

        limit = 1e150 if self.argument == "noise_sd" else 1e300
        if 1 / limit < values.min() and values.max() < limit:
            return
        exact = ("No measurement is exact: give its real error, remove the row, or add ", EXTRA_SD, ".")
        refuse(values < 0, "is negative", "It must be positive: check the sign, or for a missing-value code.")
        if self.argument == "noise_precision":
            refuse(np.isinf(values), "is infinite", "Give a finite precision, or state noise_sd.")
            refuse(values == 0, "is zero", "A new measurement needs a finite error.")
        else:
            refuse(np.isinf(values), "is infinite", "A new measurement needs a finite error.")
            if not zero_allowed:
                refuse(values == 0, "is zero", exact)
        extreme = (values != 0) & ((values <= 1 / limit) | (values >= limit))
        refuse(extreme, "is too extreme for float64", "Change the units of y.")

    def _checked_matrix(self, rows: Array, zero_allowed: bool) -> Array:
        values = self.values[np.ix_(rows, rows)]
        if not np.isfinite(values).all():
            bad = rows[~np.isfinite(values).all(axis=1)]
            raise InputError(self.name, " has infinite entries in ", Rows(bad), ".", cure="Give finite numbers.")
        values = symmetric(values, str(self.name))
        if zero_allowed and self.argument == "noise_cov":
            require_semidefinite(values, str(self.name))
            return values
        require_positive_definite(values, str(self.name), rows)
        dropped = np.setdiff1d(np.flatnonzero(~self.weightless()), rows)
        if self.argument == "noise_precision" and len(dropped):
            # Dropping a row deletes it from the covariance, which for the precision is a Schur complement.
            if not np.isfinite(self.values).all():
                raise InputError(
                    self.name,
                    " has NaN in ",
                    Rows(dropped),
                    ", and a row cannot be dropped from a precision matrix without its entries.",
                    cure="Give noise_cov instead.",
                )
            both = np.concatenate([rows, dropped])
            require_positive_definite(symmetric(self.values[np.ix_(both, both)], self.argument), self.argument, both)
            cross = self.values[np.ix_(dropped, rows)]
            values = values - cross.T @ np.linalg.solve(self.values[np.ix_(dropped, dropped)], cross)
        return values

    def _groups(self, codes: Array, rows: Array | None, training: StatedNoise | None) -> tuple[Array, tuple[Any, ...]]:
        """Each row's position among the sorted labels, which with `training` are the fit's; and those labels."""
        known = () if training is None else training.labels
        spellings = respelled(self.labels, known)
        present = [spellings[code] for code in np.flatnonzero(np.bincount(codes, minlength=len(spellings)))]
        labels = known or sorted_labels(present)
        position = {label: index for index, label in enumerate(labels)}

        if unseen := [label for label in present if label not in position]:
            raise InputError(
                Argument("noise_group"),
                f" has {listed(unseen)}, which the fit never saw, so the noise there is unknown. Its groups are "
                f"{listed(labels)}.",
            )
        groups = np.array([position.get(label, -1) for label in spellings], dtype=np.intp)[codes]

        def rows_with(culprits: list[Any]) -> Array:
            mask = np.isin(groups, [position[label] for label in culprits])
            return mask if rows is None else rows[mask]

        if not known and not self.labels_declared:
            require_clear_groups(labels, rows_with=rows_with)
        return groups, labels
