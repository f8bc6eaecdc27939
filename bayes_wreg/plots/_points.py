"""The rows of a plot: points with their error bars, limits, subjects' lines, and the density of very many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from bayes_wreg._common import Array
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._curves import Curve
from bayes_wreg.plots._drawing import (
    DENSITY_BINS,
    DOWNWEIGHTED,
    INK,
    MOST_POINTS,
    bin_means,
    density,
    marker_size,
    once,
    plain,
)
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._limits import draw_limits
from bayes_wreg.plots._split import Subset
from bayes_wreg.plots._vertices import refined

_LOW_WEIGHT = 0.5
"""A row whose Student-t weight is below this is ringed."""
_FEW_POINTS = 150
"""Fewer points than this are drawn over the curve. More would hide it, so they go under it."""
_MOST_BINS = 200
_BIN_TOLERANCE = 0.02
"""Within a bin of rows the curve is straight to this share of its range, so that their mean should lie on it."""
_MOST_REPLICATES = 0.2
"""If more than this share of the rows repeat a subject's x, they are replicates, and have no one course to join."""
_LONGEST_COURSE = 50
"""With more rows than this in a typical level, lines between them would hide the points."""
_CIRCLE = np.linspace(0, 2 * np.pi, 41)


@dataclass(frozen=True, eq=False)
class Points:
    """The fitted rows, at the heights `y`. Those may be adjusted values or residuals.

    Attributes:
        name: What the legend calls rows that have no level's name.
        has_bars: Whether to draw the stated errors.
        crowding: How many times smaller than a whole figure each panel is.
    """

    inputs: Inputs
    axis: Axis
    y: Array
    name: str = "data"
    has_bars: bool = True
    crowding: float = 1

    @property
    def _size(self) -> float:
        return marker_size(len(self.y) * self.crowding**0.5)

    @property
    def _y_sd(self) -> Array | None:
        sd = self.inputs.scaled_sd
        return sd if self.has_bars and sd is not None and sd.any() else None

    @property
    def _x_sd(self) -> Array | None:
        return self.inputs.input_sd(self.axis.name) if self.has_bars else None

    @property
    def bar_name(self) -> str:
        """What the legend says of the error bars, if there are any."""
        if len(self.y) > MOST_POINTS or (self._y_sd is None and self._x_sd is None):
            return ""
        return "± 1 sd, rescaled" if self.inputs.is_rescaled else "± 1 sd"

    def draw(self, ax: Axes, subsets: list[Subset], curves: list[Curve] | None = None) -> None:
        """Draw the limits as arrows and the other rows as points. Many rows are averaged in bins that suit `curves`."""
        x = self.axis.position
        limits = self.inputs.limits
        draw_limits(ax, x, self.y, limits, subsets, self._size)

        measured = [subset._replace(rows=subset.rows[limits[subset.rows] == 0]) for subset in subsets]
        rows = np.concatenate([subset.rows for subset in measured])
        if len(rows) > MOST_POINTS:
            density(ax, x[rows], self.y[rows], self.axis.even_steps(DENSITY_BINS[0] + 1))
            self._draw_bin_means(ax, measured, curves)
        else:
            for subset in measured:
                self._draw_points(ax, subset)
        self._ring_outliers(ax, np.concatenate([subset.rows for subset in subsets]))

    def _draw_points(self, ax: Axes, subset: Subset) -> None:
        """Draw each row, with bars for any stated errors in y and in x, or an ellipse where those correlate."""
        rows = subset.rows
        size = self._size
        y_bars, x_bars = (None if sd is None else sd[rows] for sd in (self._y_sd, self._x_sd))
        correlation = self.inputs.error_corr(self.axis.name)
        if correlation is not None and x_bars is not None and y_bars is not None:
            self._draw_ellipses(ax, subset, x_bars, y_bars, correlation[rows])
            x_bars = y_bars = None

        label = subset.label or once(ax, f"{self.name} {self.bar_name}".strip())
        style = {**subset.look, "linestyle": "", "markersize": size, "markeredgewidth": 0, "elinewidth": size / 5}
        points, _, bar_sets = ax.errorbar(self.axis.position[rows], self.y[rows], y_bars, x_bars, label=label, **style)
        for bars in bar_sets:
            bars.set_alpha(size / 8)
        is_few = len(self.y) < _FEW_POINTS * self.crowding
        points.set(zorder=2.7 if is_few else 2.1, alpha=None if is_few else 0.6)

    def _draw_ellipses(self, ax: Axes, subset: Subset, x_sd: Array, y_sd: Array, correlation: Array) -> None:
        """Each ellipse spans one sd each way in x and in y."""
        x = self.axis.position[subset.rows, None] + x_sd[:, None] * np.cos(_CIRCLE)
        y = self.y[subset.rows, None] + y_sd[:, None] * np.cos(_CIRCLE - np.arccos(correlation)[:, None])
        outlines = list(np.stack([x, y], axis=-1))
        ax.add_collection(LineCollection(outlines, colors=subset.look["color"], linewidths=0.7, alpha=0.7))

    def _draw_bin_means(self, ax: Axes, subsets: list[Subset], curves: list[Curve] | None) -> None:
        """Mark the precision-weighted mean of each subset in each bin."""
        bins = self._bins(curves)
        if bins is None:
            return
        sd = np.broadcast_to(self.inputs.view.noise_spread(), len(self.y))
        relative_precision = self.inputs.post.row_weight * (sd.min() / sd) ** 2 if sd.all() else np.ones(len(sd))

        for subset in subsets:
            rows = subset.rows
            means = bin_means(bins[rows], relative_precision[rows], self.axis.position[rows], self.y[rows])
            ax.plot(*means, linestyle="", markersize=3.5, label=once(ax, "binned means"), zorder=2.7, **subset.look)

    def _bins(self, curves: list[Curve] | None) -> Array | None:
        """Each row's bin, cut finer where a curve bends. None if they would be too many to tell apart."""
        axis = self.axis
        if not axis.is_numeric or not curves:
            return axis.bins

        def drawn(at: Array) -> Array:
            return np.array([np.interp(at, curve.position, curve.mean) for curve in curves])

        vertices = np.concatenate([curve.position for curve in curves]).clip(axis.position.min(), axis.position.max())
        edges, _ = refined(axis, axis.bin_edges, drawn, vertices, _BIN_TOLERANCE)
        return np.digitize(axis.position, edges[1:-1]) if len(edges) <= _MOST_BINS else None

    def _ring_outliers(self, ax: Axes, rows: Array) -> None:
        rows = rows[self.inputs.post.row_weight[rows] < _LOW_WEIGHT]
        if len(rows):
            ring: dict[str, Any] = {"markersize": 2.2 * self._size, "fillstyle": "none", "color": "crimson"}
            is_crowded = len(self.y) > MOST_POINTS
            ax.plot(self.axis.position[rows], self.y[rows], "o", label=DOWNWEIGHTED, rasterized=is_crowded, **ring)

    def join_subjects(self, ax: Axes, subsets: list[Subset]) -> None:
        """Draw a thin line through each subject's rows, unless they are replicates or too many.

        Across the levels of a category, only rows of the same colour are joined.
        """
        subjects = self.inputs.subjects
        if subjects is None or self.axis.name is None or len(self.y) > MOST_POINTS:
            return
        x = self.axis.position
        step = x if self.axis.categories is None else self.axis.categories.codes

        for subset in subsets:
            rows = subset.rows[np.argsort(x[subset.rows], kind="stable")]
            visits = pd.DataFrame({"subject": subjects.codes[rows], "step": step[rows]})
            courses = [rows[places] for places in visits.groupby("subject").indices.values()]
            if (
                visits.duplicated().mean() > _MOST_REPLICATES
                or not 1 < np.median([*map(len, courses)]) <= _LONGEST_COURSE
            ):
                continue
            lines = [np.column_stack([x[course], self.y[course]]) for course in courses]
            style: dict[str, Any] = {"colors": subset.colour or INK, "linewidths": 0.7, "alpha": 0.5, "zorder": 1.8}
            ax.add_collection(LineCollection(lines, label=once(ax, f"same {plain(subjects.name, 30)}"), **style))
