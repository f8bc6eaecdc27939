"""A figure of several panels: small multiples, and a strip of residuals below each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec, SubplotSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import AutoLocator, MaxNLocator

from bayes_wreg.plots._drawing import HEIGHT, WIDTH, axes, legend, legend_above

_STRIP = 0.3
"""The height of a strip of residuals, as a share of its panel's."""
_ASPECT = 0.7
"""A small panel's height over its width."""
_TITLE = 0.25
"""The inches that a small panel's title adds."""
_TALLEST = 2.4
"""The most inches for a small panel."""
_STACKED = 1.9
"""The inches for each of several panels of the full width."""
_MARGINS = 1.0
"""The inches that the legend and the labels add to the height of small multiples."""
_MOST_LABELLED = 3
"""With more rows or columns of panels than this, only the middle one has the axis's title."""


@dataclass(frozen=True, eq=False)
class Panels:
    """Axes in reading order. `strips` has one below each panel, or none."""

    main: list[Axes]
    strips: list[Axes]
    n_columns: int
    has_whole_figure: bool

    @classmethod
    def of(cls, ax: Any, count: int, *, n_columns: int = 0, strips: bool = False, shared: bool = True) -> Panels:
        """Divide the caller's axes, or a new figure. The axes themselves become the first panel."""
        n_columns = n_columns or _n_columns(count)
        n_rows = math.ceil(count / n_columns)
        heights = [1, _STRIP] if strips else [1]
        ax = axes(ax, height_for(count, n_columns, strips))
        if count == 1 and not strips:
            return cls([ax], [], 1, False)

        place = _place_of(ax)
        cells = place.subgridspec(n_rows * len(heights), n_columns, height_ratios=heights * n_rows)
        ax.set_subplotspec(cells[0, 0])
        main = [ax]
        below: list[Axes] = []
        for index in range(count):
            row, column = divmod(index, n_columns)
            if index:
                sharing = {"sharex": ax, "sharey": ax} if shared else {}
                main.append(ax.figure.add_subplot(cells[row * len(heights), column], **sharing))
            if strips:
                first_strip = below[0] if below else None
                below.append(ax.figure.add_subplot(cells[2 * row + 1, column], sharex=ax, sharey=first_strip))

        is_laid_out = isinstance(ax.figure.figure.get_layout_engine(), ConstrainedLayoutEngine)
        return cls(main, below, n_columns, is_laid_out and place.get_topmost_subplotspec().get_geometry()[:2] == (1, 1))

    def label_shared_axes(self, x_title: str, y_title: str) -> None:
        """Write the ticks' numbers and the axes' titles along the bottom and the left side only."""
        lowest = (self.strips or self.main)[-self.n_columns :]
        for ax in [*self.main, *self.strips]:
            if ax not in lowest:
                ax.tick_params(labelbottom=False)
                ax.xaxis.get_offset_text().set_visible(False)
            if len(self.main) > 1:
                ax.tick_params(labelsize="small")
        if self.n_columns > _MOST_LABELLED and isinstance(lowest[0].xaxis.get_major_locator(), AutoLocator):
            lowest[0].xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        for ax in self._titled(sorted(lowest, key=lambda ax: ax.get_position().x0)):
            ax.set_xlabel(x_title)

        for panels, title in ((self.main, y_title), (self.strips, "residual")):
            leftmost = panels[:: self.n_columns]
            for ax in panels:
                ax.tick_params(labelleft=ax in leftmost)
            for ax in self._titled(leftmost):
                ax.set_ylabel(title)
        if self.strips:
            self.strips[0].yaxis.set_major_locator(MaxNLocator(3, symmetric=True, steps=[1, 2, 5, 10]))
            self.main[0].figure.align_ylabels([*self.main, *self.strips])

    @staticmethod
    def _titled(panels: list[Axes]) -> list[Axes]:
        return panels if len(panels) <= _MOST_LABELLED else [panels[(len(panels) - 1) // 2]]

    def add_legend(self, keys: list[Any]) -> None:
        """One legend for all the panels: above them, or in the first where the figure has no room to give."""
        if len(self.main) > 1 and self.has_whole_figure:
            legend_above(self.main[0].figure, keys)
        else:
            legend(self.main[0], keys)


def height_for(count: int, n_columns: int = 0, strips: bool = False) -> float:
    """The height in inches of a new figure of so many panels."""
    n_columns = n_columns or _n_columns(count)
    panel_height = min(_ASPECT * WIDTH / n_columns + _TITLE, _TALLEST) if n_columns > 1 else _STACKED
    height = HEIGHT - _MARGINS if count == 1 else math.ceil(count / n_columns) * panel_height
    return _MARGINS + height * (1 + _STRIP if strips else 1)


def _n_columns(count: int) -> int:
    """A few panels make one row. More make nearly a square, with the fewest gaps in its last row."""
    if count <= 3:
        return count
    square = math.ceil(math.sqrt(count))
    return min((square, square + 1), key=lambda n_columns: -count % n_columns)


def _place_of(ax: Axes) -> SubplotSpec:
    """The part of the figure that the axes have, also if they were placed by hand."""
    left, bottom, right, top = ax.get_position().extents
    return ax.get_subplotspec() or GridSpec(1, 1, ax.figure.figure, left, bottom, right, top)[0]
