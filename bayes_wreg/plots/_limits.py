"""Rows that are limits, drawn as arrows."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path

from bayes_wreg._common import Array
from bayes_wreg.plots._drawing import MOST_POINTS, once

_UP = np.array([(-0.22, 0), (0.22, 0), (0, 0), (0, 1), (-0.2, 0.68), (0, 1), (0.2, 0.68)])
"""The vertices of an upward arrow: a bar, a shaft and a head."""
_STROKES = [Path.MOVETO, Path.LINETO] * 2 + [Path.MOVETO, Path.LINETO, Path.LINETO]


def draw_limits(ax: Axes, x: Array, y: Array, limits: Array, colour: Any, point_size: float) -> None:
    """Draw a bar at each limit, with an arrow to where the measurement lies.

    `limits` is −1 or 1 where that is below or above y, and 0 for rows to leave out.
    """
    style: dict[str, Any] = {
        "linestyle": "",
        "color": colour,
        "markersize": 4.2 * point_size,
        "markeredgewidth": 0.9,
        "markerfacecolor": "none",
        "rasterized": len(y) > MOST_POINTS,
    }
    for side, label in ((-1, "upper limit"), (1, "lower limit")):
        rows = limits == side
        if rows.any():
            arrow = Path(_UP * [1, side], _STROKES)
            ax.plot(x[rows], y[rows], marker=arrow, label=once(ax, label), **style)
