"""What the plots share: their axes, legends, users' text, and rows too many to draw one by one."""

from __future__ import annotations

import copy
import math
import textwrap
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.container import Container
from matplotlib.legend import Legend

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, ignoring

MOST_POINTS = 2000
"""Beyond this many rows, their density is drawn."""
DENSITY_BINS = (120, 60)
"""Across, and up."""
DOWNWEIGHTED = "downweighted"
"""The label of the rings about outliers, which have the same colour in every level."""

WIDTH = 7.0
HEIGHT = 4.4
"""Of a new figure, in inches. It spans the text of a journal's page."""

INK = "0.15"
"""The colour of rows that belong to no level."""
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""Okabe and Ito's, which the colour-blind can tell apart, with grey for their yellow."""
MARKERS = "os^Dv<P>"
LINES = ("-", "--", "-.", ":", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (2, 3)), (0, (8, 2, 2, 2)))
"""With a marker and a line for each colour, a plot can also be read in grey."""

_PAGE_HEIGHT = 9.3
"""The inches that a journal's page leaves for a figure."""
_LIST_MARGINS = 1.2
_LINE_HEIGHTS = (0.095, 0.24)
"""The least and the most for a line of a list, in inches."""
_FONT_SIZES = (5, 9)
_LONGEST_TEXT = 60
_CHARACTERS_PER_INCH = 15
"""About how many characters of a small title fit in an inch."""
_LEGEND_GAP = 0.12
"""The room to leave below a legend, in inches."""
_MOST_LEGEND_COLUMNS = 6
_SPARSE = 4
"""Where a bin of the density has no more rows than this, they are drawn one by one."""
_GREYS = LinearSegmentedColormap.from_list("rows", ["0.85", "0.45"])

measuring_text = partial(ignoring, r"Glyph \d+ .* missing from")
"""Where text is only measured, a missing letter needs no warning. Matplotlib gives its own when it draws."""


def axes(ax: Any, height: float = HEIGHT) -> Axes:
    """The caller's axes, or those of a new pyplot figure."""
    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(
            Argument("ax"), f" must be one Matplotlib Axes, as from plt.subplots(), not {type(ax).__name__}."
        )
    return ax


def axes_for_lines(ax: Any, n_lines: float) -> Axes:
    """As `axes`, for a list of so many lines. They close up to fit a page, as far as they can still be read."""
    line_height = np.clip((_PAGE_HEIGHT - _LIST_MARGINS) / n_lines, *_LINE_HEIGHTS)
    return axes(ax, _LIST_MARGINS + max(1.0, n_lines * line_height))


def font_for_lines(ax: Axes, n_lines: float) -> float:
    """The size of text, in points, at which so many lines fit the axes."""
    place = ax.get_subplotspec()
    share = len(place.rowspan) / place.get_gridspec().nrows if place else ax.get_position().height
    inches = share * ax.figure.bbox.height / ax.figure.dpi - _LIST_MARGINS
    return float(np.clip(0.85 * 72 * inches / n_lines, *_FONT_SIZES))


def plain(text: Any, longest: int = _LONGEST_TEXT) -> str:
    """Text that Matplotlib shows as written, cut to the `longest` length.

    Left alone, dollar signs would start a formula, and a legend would skip a label with a leading underscore.
    """
    text = " ".join(str(text).split())
    if len(text) > longest:
        text = f"{text[: longest - 1]}…"
    text = text.replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def caption(ax: Axes, *sentences: str) -> None:
    """A small title, wrapped to the width of the axes."""
    width = max(30, int(_CHARACTERS_PER_INCH * ax.bbox.width / ax.figure.dpi))
    lines = [line for sentence in sentences for line in textwrap.wrap(sentence, width, max_lines=3, placeholder=" …")]
    ax.set_title("\n".join(plain(line, width) for line in lines), fontsize="small")


def once(ax: Axes, label: str) -> str:
    """The label, unless something on the axes has it already."""
    return "" if label in ax.get_legend_handles_labels()[1] else label


def keys_of(panels: Sequence[Axes], leave_out: Collection[str] = (), grey: bool = False) -> list[Any]:
    """The first artist with each label: the rows, and then the rest as it was drawn. `grey` takes their colour away."""
    keys: dict[str, Any] = {}
    for ax in panels:
        for artist in sorted(ax.get_legend_handles_labels()[0], key=lambda key: not isinstance(key, Container)):
            if artist.get_label() not in leave_out:
                keys.setdefault(str(artist.get_label()), _in_grey(artist) if grey else artist)
    return list(keys.values())


def _in_grey(artist: Any) -> Any:
    if isinstance(artist, Container) or artist.get_label() == DOWNWEIGHTED:
        return artist
    key = copy.copy(artist)
    key.set_color("0.3")
    key.set_alpha(max(key.get_alpha() or 1, 0.22))
    return key


def _widest_legend(owner: Any, keys: list[Any], **place: Any) -> Legend:
    """A legend on some axes or a figure, in as few rows as fit across it."""
    n_columns = min(len(keys), _MOST_LEGEND_COLUMNS)
    while True:
        n_columns = math.ceil(len(keys) / math.ceil(len(keys) / n_columns))  # The fewest that need no further row.
        box = owner.legend(handles=keys, ncols=n_columns, fontsize="small", frameon=False, columnspacing=1.2, **place)
        if n_columns == 1 or box.get_window_extent().width < 0.99 * owner.bbox.width:
            return box
        box.remove()
        n_columns -= 1


@measuring_text()
def legend_above(figure: Any, keys: list[Any]) -> None:
    """Put a legend above all the axes of a figure that has a constrained layout."""
    _widest_legend(figure, keys, loc="outside upper center")


@measuring_text()
def legend(ax: Axes, keys: list[Any] | None = None) -> None:
    """Put a legend at the top of the axes, and raise the y limit so that it covers nothing."""
    figure = ax.figure.figure
    engine = figure.get_layout_engine()
    if engine:  # The size of the axes is known only once the figure is laid out.
        engine.execute(figure)

    box = _widest_legend(ax, keys or keys_of([ax]), loc="upper center")
    box.set_in_layout(False)

    share_of_height = min(0.5, (box.get_window_extent().height + _LEGEND_GAP * ax.figure.dpi) / ax.bbox.height)
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(ax.get_ylim())
    ax.set_ylim(*scale.inverted().transform([bottom, bottom + (top - bottom) / (1 - share_of_height)]))


def marker_size(n_rows: float) -> float:
    """Markers shrink from 5 points at 50 rows to 2.5 points at 2,000."""
    return float(np.interp(np.log10(max(n_rows, 1)), [1.7, 3.3], [5, 2.5]))


def density(ax: Axes, x: Array, y: Array, x_edges: Array | None = None) -> None:
    """Shade where rows lie, and dot those that lie apart, such as the rows of a narrow peak."""
    n_across, n_up = DENSITY_BINS
    x_edges = np.histogram_bin_edges(x, n_across) if x_edges is None else x_edges
    y_edges = np.histogram_bin_edges(y, n_up)
    bins = np.digitize(y, y_edges[1:-1]) * n_across + np.digitize(x, x_edges[1:-1])
    counts = np.bincount(bins, minlength=n_across * n_up)

    shades = np.ma.masked_equal(counts.reshape(n_up, n_across), 0)
    ax.pcolormesh(x_edges, y_edges, shades, norm="log", cmap=_GREYS, rasterized=True, zorder=0.5)
    ax.use_sticky_edges = False

    apart = counts[bins] <= _SPARSE
    ax.scatter(x[apart], y[apart], 2.5, "0.45", linewidths=0, rasterized=True, zorder=0.6)
    ax.plot([], [], "s", color="0.7", label="density of data")


def bin_means(bins: Array, weights: Array, *values: Array) -> list[Array]:
    """The weighted mean of each of `values`, in every bin that has rows."""
    total = np.bincount(bins, weights)
    return [np.bincount(bins, weights * column)[total > 0] / total[total > 0] for column in values]
