"""What the plots share: their axes, users' text, and rows too many to draw one by one."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, ignoring

MOST_POINTS = 2000
"""Beyond this many rows, their density is drawn."""

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""Okabe and Ito's, which the colour-blind can tell apart, with grey for their yellow."""
MARKERS = "os^Dv<P>"
LINES = ("-", "--", "-.", ":", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (2, 3)), (0, (8, 2, 2, 2)))
"""With a marker and a line for each colour, a plot can also be read in grey."""

_LONGEST_TEXT = 60
_CHARACTERS_PER_INCH = 15
"""About how many characters of a small title fit in an inch."""
_LEGEND_GAP = 0.12
"""The room to leave below a legend, in inches."""
_BINS_ACROSS = 110
_BINS_UP = 40
_SPARSE = 10
"""Where a bin of the density has no more rows than this, they are drawn one by one."""
_GREYS = LinearSegmentedColormap.from_list("rows", ["0.85", "0.4"])


def axes(ax: Any, height: float = 4.5) -> Axes:
    """The caller's axes, or those of a new pyplot figure."""
    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(figsize=(7.5, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(
            Argument("ax"), f" must be one Matplotlib Axes, as from plt.subplots(), not {type(ax).__name__}."
        )
    return ax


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


@ignoring(r"Glyph \d+ .* missing from")  # Text is only measured here. Matplotlib says so itself when it draws.
def legend(ax: Axes) -> None:
    """Put a legend at the top of the axes, in as few rows as fit, and raise the y limit so that it covers nothing."""
    figure = ax.figure.figure
    engine = figure.get_layout_engine()
    if engine:  # The size of the axes is known only once the figure is laid out.
        engine.execute(figure)

    for n_columns in (4, 3, 2, 1):
        box = ax.legend(loc="upper center", ncols=n_columns, fontsize="small", frameon=False, columnspacing=1.2)
        if box.get_window_extent().width < 0.97 * ax.bbox.width:
            break
    box.set_in_layout(False)

    share_of_height = min(0.5, (box.get_window_extent().height + _LEGEND_GAP * ax.figure.dpi) / ax.bbox.height)
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(ax.get_ylim())
    ax.set_ylim(*scale.inverted().transform([bottom, bottom + (top - bottom) / (1 - share_of_height)]))


def marker_size(n_rows: int) -> float:
    """Markers shrink from 4.5 points at 50 rows to 2 points at 2,000."""
    return float(np.interp(np.log10(max(n_rows, 1)), [1.7, 3.3], [4.5, 2.0]))


def density(ax: Axes, x: Array, y: Array) -> None:
    """Shade where rows lie, and dot those that lie apart, such as the rows of a narrow peak."""
    grid = (_BINS_ACROSS, _BINS_UP)
    ax.hexbin(x, y, gridsize=grid, mincnt=1, bins="log", cmap=_GREYS, linewidths=0.2, rasterized=True, zorder=0.5)

    across = np.digitize(x, np.histogram_bin_edges(x, _BINS_ACROSS)[1:-1])
    up = np.digitize(y, np.histogram_bin_edges(y, _BINS_UP)[1:-1])
    bins = across * _BINS_UP + up
    apart = np.bincount(bins)[bins] <= _SPARSE
    ax.scatter(x[apart], y[apart], 3, "0.3", linewidths=0, rasterized=True, zorder=0.6)
    ax.plot([], [], "h", color="0.7", label=f"density of {len(x):,} rows")


def bin_means(bins: Array, weights: Array, *values: Array) -> list[Array]:
    """The weighted mean of each of `values`, in every bin that has rows."""
    total = np.bincount(bins, weights)
    return [np.bincount(bins, weights * column)[total > 0] / total[total > 0] for column in values]
