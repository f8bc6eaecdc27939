"""The triangles of points that were solved before. A quadrature meets each θ again at every scale of the noise."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayes_wreg._common import Array

_MOST_ENTRIES = 2**21
"""Once the triangles hold more numbers than this, all are forgotten."""


class RememberedTriangles:
    """The triangles (B, width, width) at values of θ, each of which is solved once."""

    def __init__(self, width: int) -> None:
        self._positions: dict[bytes, int] = {}
        self._triangles = np.empty((0, width, width))

    def at(self, thetas: Array, solve: Callable[[Array], Array]) -> Array:
        """Those at `thetas` (B, K). `solve` gives them for the ones that are new."""
        if self._triangles.size > _MOST_ENTRIES:
            self._positions = {}
            self._triangles = self._triangles[:0]

        keys = np.ascontiguousarray(thetas).view(f"V{thetas.itemsize * thetas.shape[1]}").ravel().tolist()
        new_rows = {key: row for row, key in enumerate(keys) if key not in self._positions}
        if new_rows:
            first = len(self._triangles)
            self._triangles = np.concatenate([self._triangles, solve(thetas[list(new_rows.values())])])
            self._positions.update(zip(new_rows, range(first, len(self._triangles)), strict=True))
        return self._triangles[[self._positions[key] for key in keys]]
