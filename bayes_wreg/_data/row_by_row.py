"""Whether a user's basis gives each row a result that depends on that row alone, as `x - x.mean()` does not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array

_MOST_PROBED_ROWS = 64
_SHARE_OF_RANGE = 1e-4
"""A smaller change than this share of a column's range may be rounding, as in a float32 product of another shape."""
_ROUNDINGS = 64
"""So may this many roundings of its largest value."""

Columns = tuple[Array, tuple[str, ...] | None]
"""A basis's result, and the names of its columns if it gave any."""


def depends_on_other_rows(basis: Callable[[Array], Columns], inputs: Any, whole: Columns) -> bool:
    """Whether some rows get another result among a few rows than they had in `whole`, the result for all `inputs`."""
    matrix, names = whole
    if not np.isfinite(matrix).all():  # That is refused with its own message.
        return False
    top = matrix.max(axis=0).astype(np.float64)
    bottom = matrix.min(axis=0).astype(np.float64)
    eps = np.finfo(matrix.dtype).eps if matrix.dtype.kind == "f" else EPS
    tolerance = _SHARE_OF_RANGE * (top - bottom) + _ROUNDINGS * eps * np.maximum(np.abs(top), np.abs(bottom))

    for rows, probe in _probes(inputs):
        try:
            result, result_names = basis(probe)
        except Exception:  # A basis may refuse these rows, and will then refuse such a prediction too.
            continue

        if names and result_names:  # Columns are matched by name, and indicators of absent levels may be lacking.
            shared = [name for name in names if name in result_names]
            columns = [names.index(name) for name in shared]
            result = result[:, [result_names.index(name) for name in shared]]
        else:
            columns = list(range(matrix.shape[1]))
        if result.shape != (len(probe), len(columns)):
            return True

        change = result[: len(rows)].astype(np.float64) - matrix[rows][:, columns]
        if not (np.abs(change) <= tolerance[columns]).all():
            return True
    return False


def _probes(inputs: Any) -> Iterator[tuple[Array, Array]]:
    """Positions of some rows, and inputs that start with those rows but differ from the whole in mean and range."""
    rows = np.unique(np.linspace(0, len(inputs) - 1, _MOST_PROBED_ROWS).astype(int))
    sample = np.asarray(inputs[rows], dtype=np.float64)

    order = np.lexsort(sample.T)
    for half in np.array_split(order, 2):
        if len(half) > 1:  # A sound basis may squeeze a single row.
            yield rows[half], sample[half]
    for extreme in (order[[0, 0]], order[[-1, -1]]):
        yield rows[extreme], sample[extreme]

    # No choice of rows varies an input that is constant, as it may be in one piece of the data.
    is_constant = np.ptp(sample, axis=0) == 0
    if is_constant.any():
        moved = np.where(is_constant, np.where(sample == 0, 1.0, sample / 2), sample)
        yield rows, np.vstack([sample, moved])
