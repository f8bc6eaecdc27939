"""Where to put the vertices of a drawn curve, so that straight lines between them follow it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._posterior import Posterior
from bayes_wreg._view import view
from bayes_wreg.plots._drawing import MOST_POINTS

BLOCK_NUMBERS = 2**22
"""A curve is evaluated in blocks of rows whose design matrix holds about this many numbers."""

_MOST_VERTICES = 50_000
_EVEN = 250
_QUANTILES = 150
"""The first vertices are `_EVEN` evenly spaced points, and this many quantiles of the rows' x."""
_GOLDEN = 0.381966
"""Where a segment is probed. A period that divides the segment could also divide half of it."""
_NARROWEST = 1e-7
"""A segment below this share of the range is left whole: it holds a step or a pole, which no vertices resolve."""
_FINE = 0.005
"""The drawn curve may miss by this share of its range, which is about the width of the line."""
_COARSE = 0.02
"""The tolerance for what the mixture adds to its mode, since each round then solves every component again."""
_FEW_ROWS = 500
"""Up to this many rows, the band may pinch at each one, so it is checked there."""


def curve_vertices(
    post: Posterior[Any], x: Array, table: Callable[[Array], Any], n_curves: int, effects: bool, through_rows: bool
) -> tuple[Array, bool]:
    """The vertices that the curves and their bands share over the rows' `x`, and whether they resolve them in full.

    `table` gives all the inputs at some x, for each curve in turn. With `through_rows`, the rows' own x are among the
    vertices.
    """
    fit = view(post)

    def mean_at_mode(at: Array) -> Array:
        n_columns = max(1, len(fit.design.input_names), len(fit.design.coef_names))
        blocks = slices(len(at), BLOCK_NUMBERS // (n_curves * n_columns))
        return np.hstack([fit.curve_at_mode(table(at[block]), effects).reshape(n_curves, -1) for block in blocks])

    def band(mean: Array, sd: Array) -> Array:
        return np.vstack([np.reshape(mean.ravel() + side * sd, (n_curves, -1)) for side in (-1, 1)])

    def band_at_mode(at: Array) -> Array:
        return band(mean_at_mode(at), fit.sd_at_mode(table(at), effects))

    def band_of_mixture(at: Array) -> Array:
        curve = post.predict(table(at), effects=effects)
        return band(fit.centre(curve), fit.width(curve))

    fitted_x = np.unique(x)
    vertices = _first_vertices(x)
    if through_rows:
        vertices = np.union1d(vertices, fitted_x[:: 1 + len(fitted_x) // MOST_POINTS])

    # The mean at the mode is cheap enough to try at every row, and so finds the narrow features.
    few_x = fitted_x if len(fitted_x) <= _FEW_ROWS else np.empty(0)
    stages = [(mean_at_mode, fitted_x, _FINE), (band_at_mode, few_x, _FINE), (band_of_mixture, few_x, _COARSE)]
    for curves, checkpoints, tolerance in stages:
        vertices, is_resolved = refined(vertices, curves, checkpoints, tolerance)
        if not is_resolved:
            break
    return vertices, is_resolved


def _first_vertices(x: Array) -> Array:
    """Even steps, and quantiles that keep the curve smooth where rows crowd, as they do before a log axis is set."""
    quantiles = np.quantile(x, np.linspace(0, 1, _QUANTILES), method="nearest")
    return np.union1d(np.linspace(x.min(), x.max(), _EVEN), quantiles)


def refined(
    vertices: Array, curves: Callable[[Array], Array], checkpoints: Array, tolerance: float
) -> tuple[Array, bool]:
    """Add vertices until straight lines between them follow some curves. Returns them, and whether that succeeded.

    `curves` gives the values (K, M) of K curves at M points. The lines are tested inside each segment, and at all
    `checkpoints`. They may miss by `tolerance` times the curves' range.
    """
    narrowest = _NARROWEST * np.ptp(vertices)
    x = np.unique(np.concatenate([vertices, checkpoints, _probes(vertices)]))
    values = curves(x)
    allowed = tolerance * np.ptp(values) + 1e-9 * np.abs(values).max()

    while True:
        at_vertices = values[:, np.searchsorted(x, vertices)]
        lines = np.array([np.interp(x, vertices, curve) for curve in at_vertices])
        miss = np.abs(values - lines).max(axis=0)
        segment = np.searchsorted(vertices, x).clip(1) - 1
        missed = np.flatnonzero((miss > allowed) & (np.diff(vertices)[segment] > narrowest))
        if not len(missed) or len(vertices) >= _MOST_VERTICES:
            return vertices, not len(missed)

        # Each segment gains the point that it misses most.
        worst_first = missed[np.argsort(-miss[missed])]
        worst = np.sort(np.unique(segment[worst_first], return_index=True)[1])
        vertices = np.union1d(vertices, x[worst_first[worst[: _MOST_VERTICES - len(vertices)]]])

        probes = np.setdiff1d(_probes(vertices), x)
        if len(probes):
            x, order = np.unique(np.r_[x, probes], return_index=True)
            values = np.hstack([values, curves(probes)])[:, order]


def _probes(vertices: Array) -> Array:
    """The points at which lines are tested: two in each segment, since a fast curve may cross at one by chance."""
    return (vertices[:-1, None] + np.outer(np.diff(vertices), [_GOLDEN, 2 * _GOLDEN])).ravel()
