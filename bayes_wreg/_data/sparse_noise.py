"""Reading a `scipy.sparse` matrix as `noise_cov`, with the checks of a dense one and never its memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.matrices import require_positive_definite
from bayes_wreg._errors import Argument, InputError, Rows
from bayes_wreg._linalg.blocks import Layout

_NAME = Argument("noise_cov")


def read_sparse(given: Any, argument: str, n_rows: int) -> tuple[Any, Array]:
    """A float64 copy, and the mask of the rows that have a NaN."""
    if argument != "noise_cov":
        cure = ("Give the sparse covariance as ", _NAME, ", or call .toarray().")
        raise InputError(Argument(argument), " cannot be a sparse matrix.", cure=cure)
    if given.shape != (n_rows, n_rows) or given.dtype.kind not in "iuf":
        fault = (
            f" must be a {n_rows}×{n_rows} matrix of real numbers, but has shape {given.shape} and type {given.dtype}."
        )
        raise InputError(_NAME, fault, cure="Give a row and a column for each measurement.")
    matrix = sparse.csr_array(given, dtype=np.float64, copy=True)
    entries, missing = matrix.tocoo(), np.isnan(matrix.diagonal())
    # A NaN on the diagonal marks its row; one elsewhere marks both rows, unless either is marked already.
    gaps = np.isnan(entries.data) & ~missing[entries.row] & ~missing[entries.col]
    missing[entries.row[gaps]] = missing[entries.col[gaps]] = True
    return matrix, missing


def checked_sparse(matrix: Any, rows: Array, zero_allowed: bool) -> Any:
    """Its `rows` and their columns; or just their variances, if they do not correlate."""
    matrix = matrix[rows][:, rows]
    entries = matrix.tocoo()
    if len(bad := np.unique(entries.row[np.isinf(entries.data)])):
        raise InputError(_NAME, " has infinite entries in ", Rows(rows[bad]), ".", cure="Give finite numbers.")
    size, skew = np.sqrt(np.abs(matrix.diagonal())), (matrix - matrix.T).tocoo()
    if len(bad := np.unique(skew.row[np.abs(skew.data) > 1e-8 * size[skew.row] * size[skew.col]])):
        cure = "Give the whole matrix, not a triangle or a factor of it."
        raise InputError(_NAME, " is not symmetric in ", Rows(rows[bad]), ".", cure=cure)
    matrix = sparse.csr_array((matrix + matrix.T) / 2)
    layout, size = Layout(matrix), np.where(size > 0, size, size.max(initial=0) or 1)
    for members, stack in zip(layout.members, layout.stacks(layout.entries(matrix)) if len(rows) else (), strict=True):
        least = np.linalg.eigvalsh(stack / size[members][:, None] / size[members][..., None])[:, 0]
        if not zero_allowed:
            for block in np.flatnonzero(least < 1e3 * EPS * members.shape[1]):
                require_positive_definite(stack[block], "noise_cov", rows[members[block]])
        elif (least < -1e-10).any():
            where, cure = Rows(rows[members[least < -1e-10].ravel()]), "It cannot be a covariance; check its formula."
            raise InputError(_NAME, " is not positive semi-definite in ", where, ".", cure=cure)
    return matrix if layout.pairs.shape[1] > len(rows) else matrix.diagonal()
