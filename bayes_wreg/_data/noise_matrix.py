"""Checking noise that is stated as a matrix. A sparse one gets the checks of a dense one, and is never made dense."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.matrices import ASYMMETRY, NEGATIVITY, require_positive_definite, require_semidefinite, symmetric
from bayes_wreg._errors import Argument, InputError, Rows
from bayes_wreg._linalg.blocks import Layout

_NOISE_COV = Argument("noise_cov")
_NEARLY_SINGULAR = 1e3 * EPS
"""A block of correlations whose least eigenvalue is below this, for each of its rows, gets the full check."""


def missing_in_dense(matrix: Array) -> Array:
    """The mask of rows that have a NaN.

    A NaN on the diagonal marks its row. One elsewhere marks both its rows, unless either is marked already.
    """
    is_nan = np.isnan(matrix)
    on_diagonal = np.diagonal(is_nan)
    return on_diagonal | (is_nan | is_nan.T)[:, ~on_diagonal].any(axis=1)


def checked_dense(matrix: Array, rows: Array, name: Argument, singular_allowed: bool) -> Array:
    """The `rows` of a matrix and their columns, which must be symmetric and positive definite."""
    kept = matrix[np.ix_(rows, rows)]
    is_finite = np.isfinite(kept).all(axis=1)
    if not is_finite.all():
        raise InputError(name, " has infinite entries in ", Rows(rows[~is_finite]), ".", cure="Give finite numbers.")

    kept = symmetric(kept, str(name))
    if singular_allowed:
        require_semidefinite(kept, str(name))
    else:
        require_positive_definite(kept, str(name), rows)
    return kept


def dropped_precision(precision: Array, rows: Array, dropped: Array, name: Argument) -> Array:
    """What must be taken from the precision of `rows` when others are `dropped`.

    Dropping a row deletes it from the covariance. For a precision [[A, Bᵀ], [B, D]] that leaves the Schur complement
    A − BᵀD⁻¹B, of which this is the second term.
    """
    if not np.isfinite(precision).all():
        raise InputError(
            name,
            " has NaN in ",
            Rows(dropped),
            ", and a row cannot be dropped from a precision matrix without its entries.",
            cure="Give noise_cov instead.",
        )
    both = np.concatenate([rows, dropped])
    require_positive_definite(symmetric(precision[np.ix_(both, both)], name.name), name.name, both)

    B = precision[np.ix_(dropped, rows)]
    D = precision[np.ix_(dropped, dropped)]
    return B.T @ np.linalg.solve(D, B)


def read_sparse(matrix: Any, argument: str, n_rows: int) -> Any:
    """A float64 copy of a user's `scipy.sparse` matrix."""
    if argument != "noise_cov":
        cure = ("Give the sparse covariance as ", _NOISE_COV, ", or call .toarray().")
        raise InputError(Argument(argument), " cannot be a sparse matrix.", cure=cure)
    if matrix.shape != (n_rows, n_rows) or matrix.dtype.kind not in "iuf":
        raise InputError(
            _NOISE_COV,
            f" must be a {n_rows}×{n_rows} matrix of real numbers, but has shape {matrix.shape} and type "
            f"{matrix.dtype}.",
            cure="Give a row and a column for each measurement.",
        )
    return sparse.csr_array(matrix, dtype=np.float64, copy=True)


def missing_in_sparse(matrix: Any) -> Array:
    """The mask of rows that have a NaN, by the rule of `missing_in_dense`."""
    entries = matrix.tocoo()
    missing = np.isnan(matrix.diagonal())
    marks_both = np.isnan(entries.data) & ~missing[entries.row] & ~missing[entries.col]
    missing[entries.row[marks_both]] = True
    missing[entries.col[marks_both]] = True
    return missing


def checked_sparse(matrix: Any, rows: Array, singular_allowed: bool) -> Any:
    """The `rows` of a sparse covariance and their columns; or just their variances, if they do not correlate."""
    matrix = matrix[rows][:, rows]
    entries = matrix.tocoo()
    infinite = np.unique(entries.row[np.isinf(entries.data)])
    if len(infinite):
        raise InputError(
            _NOISE_COV, " has infinite entries in ", Rows(rows[infinite]), ".", cure="Give finite numbers."
        )

    sd = np.sqrt(np.abs(matrix.diagonal()))
    skew = (matrix - matrix.T).tocoo()
    asymmetric = np.unique(skew.row[np.abs(skew.data) > ASYMMETRY * sd[skew.row] * sd[skew.col]])
    if len(asymmetric):
        cure = "Give the whole matrix, not a triangle or a factor of it."
        raise InputError(_NOISE_COV, " is not symmetric in ", Rows(rows[asymmetric]), ".", cure=cure)

    matrix = sparse.csr_array((matrix + matrix.T) / 2)
    layout = Layout.of(matrix)
    if len(rows):
        _require_definite_blocks(matrix, layout, sd, rows, singular_allowed)
    has_correlations = layout.pairs.shape[1] > len(rows)
    return matrix if has_correlations else matrix.diagonal()


def _require_definite_blocks(matrix: Any, layout: Layout, sd: Array, rows: Array, singular_allowed: bool) -> None:
    """Check each block of rows that correlate, by the least eigenvalue of its correlation matrix."""
    scale = np.where(sd > 0, sd, sd.max() or 1)
    # The blocks of one size come as one stack, with their rows in `members`.
    for members, stack in zip(layout.members, layout.stacks(layout.entries(matrix)), strict=True):
        correlations = stack / scale[members][:, None] / scale[members][..., None]
        least = np.linalg.eigvalsh(correlations)[:, 0]
        if not singular_allowed:
            for block in np.flatnonzero(least < _NEARLY_SINGULAR * members.shape[1]):
                require_positive_definite(stack[block], "noise_cov", rows[members[block]])
        elif (least < -NEGATIVITY).any():
            indefinite = Rows(rows[members[least < -NEGATIVITY].ravel()])
            cure = "It cannot be a covariance; check its formula."
            raise InputError(_NOISE_COV, " is not positive semi-definite in ", indefinite, ".", cure=cure)
