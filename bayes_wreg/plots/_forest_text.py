"""The columns of text on each side of a forest plot."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath

from bayes_wreg._common import Array
from bayes_wreg.plots._drawing import measuring_text, plain
from bayes_wreg.plots._forest_lines import Line

_MOST_DECIMALS = 6
_LARGEST_PLAIN = 1e7
"""Figures that need more than `_MOST_DECIMALS`, or are this large, are written with an exponent."""
_COLUMN_GAP = 10
"""In points."""
_TITLE_HEIGHT = 1.3
"""In lines above the first."""
_MEASURED_NAMES = 10
"""The widest name is taken to be among so many of the longest."""


@measuring_text()
def write_columns(ax: Axes, lines: list[Line], heights: Array, figures: Array, title: str, font_size: float) -> None:
    """Write each line's name on the left, and its `figures` and weight on the right, under their titles."""
    is_bold = [line.kind in ("heading", "diamond") for line in lines]
    names = [plain(line.name, 36) for line in lines]
    room = max(_width(name, font_size) for name in sorted(set(names), key=len)[-_MEASURED_NAMES:])
    ax.set_yticks(heights, names, fontsize=font_size, ha="left")
    ax.tick_params(axis="y", length=0, pad=room + _COLUMN_GAP / 2)
    for label, bold in zip(ax.get_yticklabels(), is_bold, strict=True):
        label.set_fontweight("bold" if bold else "normal")

    columns = {title: _written(figures)}
    weights = np.array([line.weight for line in lines])
    if np.isfinite(weights).any():
        columns["Weight"] = [f"{weight:z.1%}".replace("-", "−") if np.isfinite(weight) else "" for weight in weights]

    right_edge = 0.0
    for heading, texts in columns.items():
        right_edge += _COLUMN_GAP + max(_width(text, font_size) for text in (heading, max(texts, key=len)))
        style: dict[str, Any] = {"xytext": (right_edge, 0), "textcoords": "offset points", "fontsize": font_size}
        style |= {"xycoords": ax.get_yaxis_transform(), "ha": "right", "va": "center_baseline"}
        ax.annotate(heading, (1, heights[0] - _TITLE_HEIGHT), fontweight="bold", annotation_clip=False, **style)
        for text, height, bold in zip(texts, heights, is_bold, strict=True):
            # The heading alone claims the column's room, which spares the layout measuring every line.
            ax.annotate(text, (1, height), fontweight="bold" if bold else "normal", in_layout=False, **style)


def _width(text: str, font_size: float) -> float:
    """In points, in bold type."""
    font = FontProperties(size=font_size, weight="bold")
    return TextToPath().get_text_width_height_descent(text, font, ismath=False)[0]


def _written(figures: Array) -> list[str]:
    """Each line's value and interval as text, rounded to two significant digits of the narrowest interval's width."""
    widths = figures[:, 2] - figures[:, 1]
    narrowest = min(widths[widths > 0], default=np.ptp(figures[np.isfinite(figures)]) or 1.0)
    decimals = 1 - int(np.floor(np.log10(narrowest)))
    largest = np.abs(figures[np.isfinite(figures)]).max()

    if decimals <= _MOST_DECIMALS and largest < _LARGEST_PLAIN:
        spec = f"z.{max(decimals, 0)}f"
    else:
        exponent = int(np.log10(largest or 1.0) // 1)
        spec = f".{max(1, decimals + exponent)}e"

    def text(number: float) -> str:
        return "" if np.isnan(number) else format(number, spec).replace("-", "−").replace("e−", "e-")

    return [
        text(value) if np.isnan(low) else f"{text(value)} [{text(low)}, {text(high)}]".strip()
        for value, low, high in figures
    ]
