"""Rows that are limits, drawn as arrows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from bayes_wreg._common import Array
from bayes_wreg.plots._drawing import MOST_POINTS, once

_UP = np.array([(-0.22, 0), (0.22, 0), (0, 0), (0, 1), (-0.2, 0.68), (0, 1), (0.2, 0.68)])
"""The vertices of an upward arrow: a bar, a shaft and a head."""
_STROKES = [Path.MOVETO, Path.LINETO] * 2 + [Path.MOVETO, Path.LINETO, Path.LINETO]
_SPACING = 0.26
"""Between arrows that stand side by side, in marker sizes. It is a little more than their width."""
_MOST_ABREAST = 7
"""More limits than this at one place share those positions."""


def draw_limits(ax: Axes, x: Array, y: Array, limits: Array, subsets: Sequence[Any], point_size: float) -> None:
    """Draw a bar at each limit among the rows of some `subsets`, with an arrow to where the measurement lies.

    `limits` is −1 or 1 where that is below or above y, and 0 for rows to leave out.
    """
    if not limits.any():
        return
    style: dict[str, Any] = {
        "linestyle": "",
        "markersize": 4.2 * point_size,
        "markeredgewidth": 0.9,
        "markerfacecolor": "none",
        "rasterized": len(y) > MOST_POINTS,
    }
    rows = np.concatenate([subset.rows for subset in subsets])
    arrows = pd.DataFrame({"x": x[rows], "y": y[rows], "side": limits[rows]})
    arrows["subset"] = np.repeat(np.arange(len(subsets)), [len(subset.rows) for subset in subsets])
    arrows = arrows[arrows["side"] != 0]

    for (subset, side, shift), alike in arrows.groupby(["subset", "side", _side_by_side(arrows)]):
        marker = MarkerStyle(Path(_UP * [1, side], _STROKES), transform=Affine2D().translate(_SPACING * shift, 0))
        label = once(ax, "below the limit" if side < 0 else "above the limit")
        colour = subsets[subset].look["color"]
        ax.plot(alike["x"].to_numpy(), alike["y"].to_numpy(), marker=marker, color=colour, label=label, **style)


def _side_by_side(arrows: pd.DataFrame) -> pd.Series:
    """How many places each arrow moves to the right, so that those at one point do not hide each other."""
    at_one_point = arrows.groupby(["x", "y", "side"])
    counts = at_one_point["subset"].transform("size")
    n_places = counts.clip(upper=_MOST_ABREAST)
    return at_one_point.cumcount() * n_places // counts - (n_places - 1) / 2
