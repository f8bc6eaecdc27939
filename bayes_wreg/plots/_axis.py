"""The horizontal axis: numbers on a linear or logarithmic scale, dates, or a slot for each level of a category."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.scale import SymmetricalLogTransform
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter, ScalarFormatter

from bayes_wreg._common import Array, choice
from bayes_wreg._errors import Argument, InputError
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._dates import Calendar
from bayes_wreg.plots._drawing import plain

ESTIMATE_OFFSET = 0.15
"""A level's estimate stands this far right of its tick, and its rows to the left."""

_JITTER = 0.25
_BINS = 30
_CHARACTERS_PER_INCH = 12.5
"""The names of levels are written upright if they are denser than this."""
_TICKS_PER_INCH = 7.5
"""Even upright, no more names fit."""
_GOLDEN_RATIO = 0.6180339887
"""Its multiples, modulo 1, fill the unit interval evenly however many there are."""

_FEWEST_DILUTIONS = 4
_MOST_DILUTIONS = 24
"""A series has at most a plate's row of doses. With more distinct values, x was measured and not chosen."""
_STEADY_RATIO = 1.5
"""The steps in log x of a series differ by less than this factor. Those of 1, 2, 5, 10 differ by 1.3."""
_SPAN_OF_STEADY = 30
"""The least ratio of the largest x to the smallest for a logarithmic axis, if the steps are steady: five halvings."""
_SPAN_OF_CHOSEN = 100
"""That for uneven doses. The days of a study often span less."""
_SPAN_OF_MEASURED = 1000
"""That for a measured x, whose smallest value may be near zero by chance."""
_HIGHEST_MEDIAN = 0.65
"""On a logarithmic axis, the median of a series is near the middle. That of evenly spaced x is above 0.8."""
_BLANK_GAP = 0.1
"""The room between the blanks and the lowest dose, as a share of the doses' range."""
_MARGIN_BELOW_DOSES = 1.3
"""The scale is logarithmic down to the lowest dose over this factor, and from there linear to zero."""
_LONGEST_WHOLE_TICK = 1e7
"""Ticks of more digits than this would run into each other."""


def is_dilution_series(x: Array) -> bool:
    """Whether x, apart from any zeros, spreads evenly over a wide logarithmic range."""
    logs = np.log(np.unique(x[x > 0]))
    if x.min() < 0 or len(logs) < _FEWEST_DILUTIONS:
        return False
    steps = np.diff(logs)
    span = logs[-1] - logs[0]
    if steps.max() < _STEADY_RATIO * steps.min():
        return span >= np.log(_SPAN_OF_STEADY)
    least_span = _SPAN_OF_CHOSEN if len(logs) <= _MOST_DILUTIONS else _SPAN_OF_MEASURED
    return span >= np.log(least_span) and np.median(logs) - logs[0] <= _HIGHEST_MEDIAN * span


def label_logarithmically(ax: Axes, decades: float) -> None:
    """Write the ticks of a logarithmic axis as 0.1, 1, 10, with 2 and 5 between them where there is room."""
    if decades < 1:
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif decades < 2.5:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.xaxis.set_major_formatter(FuncFormatter(_tick_text))


def _tick_text(x: float, _: Any) -> str:
    """A plain number, or a power of ten where that is shorter."""
    if x <= 0 or 1e-4 <= x <= 1e4:
        return f"{x:g}"
    digits, exponent = f"{x:e}".split("e")
    factor = "" if float(digits) == 1 else rf"{float(digits):g}\times"
    return rf"$\mathdefault{{{factor}10^{{{int(exponent)}}}}}$"


@dataclass(frozen=True, eq=False)
class Axis:
    """Where each row goes from left to right.

    Attributes:
        name: The input's, or None for the order of the rows.
        categories: If given, each level has a slot.
        log_range: On a logarithmic scale, the least and the greatest positive x.
        has_blanks: Whether that scale also shows zero, beyond a break.
    """

    name: str | None
    position: Array
    categories: Categories | None = None
    calendar: Calendar | None = None
    log_range: tuple[float, float] | None = None
    has_blanks: bool = False

    @classmethod
    def of(cls, categories: Categories) -> Axis:
        """An axis with a slot for each level. Its rows are jittered, without random numbers, left of its tick."""
        rank_in_level = pd.Series(categories.codes).groupby(categories.codes).cumcount().to_numpy()
        jitter = rank_in_level * _GOLDEN_RATIO % 1
        return cls(categories.name, categories.codes + _JITTER * (jitter - 1), categories)

    def centred(self) -> Axis:
        """With each level's rows about its tick, for a plot that has no estimates beside them."""
        return self if self.categories is None else replace(self, position=self.position + _JITTER / 2)

    @property
    def is_numeric(self) -> bool:
        return self.name is not None and self.categories is None

    def scaled(self, xscale: str, grid: Array | None = None) -> Axis:
        """On the scale that the user's `xscale` asks for, which must also hold any `grid`."""
        choice(xscale, "xscale", ("auto", "linear", "log"))
        if xscale == "linear":
            return replace(self, calendar=None) if self.is_numeric else self

        x = self.position if grid is None else np.r_[self.position, grid]
        is_possible = self.is_numeric and x.min() >= 0
        if xscale == "log" and not is_possible:
            fault = "has negative values" if self.is_numeric else "is not a number that varies"
            raise InputError(Argument("xscale"), f' is "log", but {self.name or "x"} {fault}.', cure='Use "linear".')
        if xscale == "auto" and not (is_possible and self.calendar is None and is_dilution_series(self.position)):
            return self
        return replace(self, calendar=None, log_range=(x[x > 0].min(), x.max()), has_blanks=x.min() == 0)

    def to_screen(self, x: Array) -> Array:
        """A coordinate in which equal steps look equal."""
        if self.has_blanks:
            return self._with_blanks.transform(x)
        return x if self.log_range is None else np.log(x)

    def from_screen(self, coordinate: Array) -> Array:
        if self.has_blanks:
            return self._with_blanks.inverted().transform(coordinate)
        return coordinate if self.log_range is None else np.exp(coordinate)

    @property
    def _decades(self) -> float:
        assert self.log_range is not None
        return float(np.log10(self.log_range[1] / self.log_range[0]))

    @cached_property
    def _with_blanks(self) -> SymmetricalLogTransform:
        assert self.log_range is not None
        gap = _BLANK_GAP * max(self._decades, 1)
        return SymmetricalLogTransform(10, self.log_range[0] / _MARGIN_BELOW_DOSES, gap)

    def even_steps(self, count: int) -> Array:
        """So many x that look evenly spaced, from the first row to the last."""
        ends = np.array([self.position.min(), self.position.max()])
        left, right = self.to_screen(ends)
        steps = self.from_screen(np.linspace(left, right, count))
        steps[[0, -1]] = ends  # Rounding must not take them beyond a spline's outer knots.
        return steps

    @property
    def bin_edges(self) -> Array:
        return self.even_steps(_BINS + 1)

    @cached_property
    def bins(self) -> Array:
        """Each row's bin: its level, or one of equal parts of the axis."""
        if self.categories is not None:
            return self.categories.codes
        return np.digitize(self.position, self.bin_edges[1:-1])

    @property
    def title(self) -> str:
        if self.calendar is not None:
            return plain(self.calendar.name)
        return "row" if self.name is None else plain(self.name)

    def set_up(self, ax: Axes, *sharing: Axes) -> None:
        """Give this scale and its ticks to some axes, and so to those `sharing` their x."""
        if self.calendar is not None:
            self.calendar.set_ticks(ax)
        elif self.categories is not None:
            self._set_up_slots(ax, self.categories)
        elif self.name is None:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        elif self.has_blanks:
            self._set_up_blanks(ax)
            for panel in (ax, *sharing):
                self._mark_break(panel)
        elif self.log_range is not None:
            ax.set_xscale("log")
            label_logarithmically(ax, self._decades)
        elif isinstance(formatter := ax.xaxis.get_major_formatter(), ScalarFormatter) and self._is_short_in_full:
            formatter.set_useOffset(False)
            formatter.set_scientific(False)

    @property
    def _is_short_in_full(self) -> bool:
        """Whether ticks far from zero, such as Julian dates, read better whole than beside an offset."""
        return bool(np.ptp(self.position) >= 1 and np.abs(self.position).max() < _LONGEST_WHOLE_TICK)

    @staticmethod
    def _set_up_slots(ax: Axes, categories: Categories) -> None:
        inches = ax.bbox.width / ax.figure.dpi
        ticks = range(0, len(categories), math.ceil(len(categories) / (_TICKS_PER_INCH * inches)))
        labels = [plain(categories.text(tick), 24) for tick in ticks]
        is_crowded = len(labels) * (1 + max(map(len, labels))) > _CHARACTERS_PER_INCH * inches
        ax.set_xticks(ticks, labels, rotation=90 if is_crowded else 0)
        ax.set_xlim(-0.6, len(categories) - 0.4)

    def _set_up_blanks(self, ax: Axes) -> None:
        """A logarithmic scale with zero at its left end."""
        assert self.log_range is not None
        threshold = self._with_blanks.linthresh
        ax.set_xscale("symlog", linthresh=threshold, linscale=self._with_blanks.linscale)
        label_logarithmically(ax, self._decades)

        def ticks(multiples: Any) -> Array:
            powers = 10.0 ** np.arange(np.floor(np.log10(threshold)), np.log10(threshold) + self._decades + 1)
            values = np.outer(powers, multiples).ravel()
            return values[values >= threshold]

        ax.xaxis.set_major_locator(FixedLocator([0, *ticks([1] if self._decades > 2 else [1, 3])], nbins=9))
        ax.xaxis.set_minor_locator(FixedLocator(list(ticks(range(2, 10)))))

    def _mark_break(self, ax: Axes) -> None:
        """Two slashes across the axis, between zero and the lowest dose."""
        x = self._with_blanks.linthresh * np.array([0.45, 0.6])
        slash: dict[str, Any] = {"marker": [(-0.4, -1), (0.4, 1)], "markersize": 7, "color": "k", "linestyle": ""}
        ax.plot(x, [0, 0], transform=ax.get_xaxis_transform(), clip_on=False, **slash)
