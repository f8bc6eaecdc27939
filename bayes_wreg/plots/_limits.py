"""Rows that are limits, drawn as arrows."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path

from bayes_wreg._common import Array
from bayes_wreg.plots._drawing import MOST_POINTS, marker_size

_UP = np.array([(-0.22, 0), (0.22, 0), (0, 0), (0, 1), (-0.2, 0.68), (0, 1), (0.2, 0.68)])
_STROKES = [Path.MOVETO, Path.LINETO] * 2 + [Path.MOVETO, Path.LINETO, Path.LINETO]


def draw_limits(ax: Axes, x: Array, y: Array, limits: Array, colour: str) -> None:
    """A bar at each limit among these rows, with an arrow to where the measurement lies."""
    style: dict[str, Any] = {"linestyle": "", "markersize": 5 * marker_size(len(y)), "markeredgewidth": 0.9}
    for side, label in ((-1, "upper limit"), (1, "lower limit")):
        if (rows := limits == side).any():
            known = label in ax.get_legend_handles_labels()[1]
            look: dict[str, Any] = {
                "marker": Path(_UP * [1, side], _STROKES),
                "markerfacecolor": "none",
                "color": colour,
            }
            ax.plot(x[rows], y[rows], label="" if known else label, rasterized=len(y) > MOST_POINTS, **look, **style)
