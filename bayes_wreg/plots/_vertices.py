"""Where to put the vertices of a drawn curve, so that straight lines between them follow it.

They are chosen on the curve at the hyperparameters' mode, which costs one solve. The whole posterior, which may cost a
thousand, is then asked only once.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._view import View
from bayes_wreg.plots._axis import Axis

BLOCK_NUMBERS = 2**22
"""A curve is evaluated in blocks of rows whose design matrix holds about this many numbers."""

_MOST_VERTICES = 50_000
_FIRST_VERTICES = 160
"""The curves start with about this many evenly spaced vertices among them, and each with a number in this range."""
_FIRST_VERTICES_EACH = (30, 80)
_GOLDEN = 0.381966
"""Where a segment is probed. A period that divides the segment could also divide half of it."""
_NARROWEST = 1e-7
"""A segment below this share of the range is left whole: it holds a step or a pole, which no vertices resolve."""
_MEAN_TOLERANCE = 0.003
"""The drawn curve may miss by this share of its range, which is half the width of the line."""
_BAND_TOLERANCE = 0.005
_FEW_ROWS = 500
"""Up to this many rows, the band may pinch at each one, so it is checked there."""


def curve_vertices(
    fit: View, axis: Axis, along: Callable[[Array], Distribution], n_curves: int, through_rows: bool
) -> tuple[Array, bool]:
    """The vertices that the curves and their bands share over the rows' x, and whether they resolve them in full.

    `along` gives the posterior at some x, for each curve in turn. With `through_rows`, the rows' own x are among the
    vertices, or an even choice of them.
    """
    n_columns = max(1, len(fit.design.input_names), len(fit.design.coef_names))

    def in_blocks(values: Callable[[Distribution], Array]) -> Callable[[Array], Array]:
        def at(x: Array) -> Array:
            blocks = slices(len(x), BLOCK_NUMBERS // (n_curves * n_columns))
            return np.hstack([values(along(x[block])).reshape(-1, len(x[block])) for block in blocks])

        return at

    def band_at_mode(curve: Distribution) -> Array:
        return fit.mean_at_mode(curve) + np.outer([-2, 2], fit.sd_at_mode(curve))

    fitted_x = np.unique(axis.position)
    vertices = axis.even_steps(int(np.clip(_FIRST_VERTICES // n_curves, *_FIRST_VERTICES_EACH)))
    if through_rows:
        vertices = np.union1d(vertices, fitted_x[:: 1 + len(fitted_x) // _FEW_ROWS])

    # The mean is cheap enough to try at every row, and so finds the narrow features.
    vertices, is_resolved = refined(axis, vertices, in_blocks(fit.mean_at_mode), fitted_x, _MEAN_TOLERANCE)
    if not is_resolved:
        return vertices, False
    few_x = fitted_x if len(fitted_x) <= _FEW_ROWS else np.empty(0)
    return refined(axis, vertices, in_blocks(band_at_mode), few_x, _BAND_TOLERANCE)


def refined(
    axis: Axis, vertices: Array, curves: Callable[[Array], Array], checkpoints: Array, tolerance: float
) -> tuple[Array, bool]:
    """Add vertices until straight lines between them follow some curves. Returns them, and whether that succeeded.

    `curves` gives the values (K, M) of K curves at M points. The lines are tested inside each segment, and at all
    `checkpoints`. They may miss by `tolerance` times the curves' range.
    """
    narrowest = _NARROWEST * np.ptp(axis.to_screen(vertices))
    x = np.unique(np.concatenate([vertices, checkpoints, _probes(axis, vertices)]))
    values = curves(x)
    allowed = tolerance * np.ptp(values) + 1e-9 * np.abs(values).max()

    while True:
        screen_x = axis.to_screen(x)
        is_vertex = np.searchsorted(x, vertices)
        lines = np.array([np.interp(screen_x, screen_x[is_vertex], curve[is_vertex]) for curve in values])
        miss = np.abs(values - lines).max(axis=0)
        segment = np.searchsorted(vertices, x).clip(1) - 1
        missed = np.flatnonzero((miss > allowed) & (np.diff(screen_x[is_vertex])[segment] > narrowest))
        if not len(missed) or len(vertices) >= _MOST_VERTICES:
            return vertices, not len(missed)

        # Each segment gains the point that it misses most.
        worst_first = missed[np.argsort(-miss[missed])]
        worst = np.sort(np.unique(segment[worst_first], return_index=True)[1])
        vertices = np.union1d(vertices, x[worst_first[worst[: _MOST_VERTICES - len(vertices)]]])

        probes = np.setdiff1d(_probes(axis, vertices), x)
        if len(probes):
            x, order = np.unique(np.r_[x, probes], return_index=True)
            values = np.hstack([values, curves(probes)])[:, order]


def _probes(axis: Axis, vertices: Array) -> Array:
    """The points at which lines are tested: two in each segment, since a fast curve may cross at one by chance."""
    on_screen = axis.to_screen(vertices)
    probes = (on_screen[:-1, None] + np.outer(np.diff(on_screen), [_GOLDEN, 2 * _GOLDEN])).ravel()
    return axis.from_screen(probes).clip(vertices[0], vertices[-1])
