"""Dates along an axis. A fit takes time as a number, so the dates are read from the index of its table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import Formatter, Locator

from bayes_wreg._common import Array

_SECOND = 1 / 86_400
_YEAR = 365.25
_TIME_UNITS = (*(_SECOND * np.array([1e-9, 1e-6, 1e-3, 1, 60, 3600])), 1, 7, _YEAR / 12, _YEAR / 4, _YEAR, 10 * _YEAR)
"""In days. An input in none of these units is something else that rose steadily, such as an oven's temperature."""
_UNIT_TOLERANCE = 0.05
"""Months differ in length by about this share."""
_FEWEST_DATES = 3
"""Any two dates lie on a line."""


def day_numbers(values: Any) -> Array | None:
    """Dates as Matplotlib numbers them, in their own time zone. None if the values are not all dates."""
    if np.ndim(values) != 1:
        return None
    index = pd.Index(values)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.inferred_type not in ("datetime64", "datetime", "date") or index.hasnans:
        return None
    return dates.date2num(pd.DatetimeIndex(index).tz_localize(None).to_numpy())


@dataclass(frozen=True)
class Calendar:
    """The day number at x is `origin + days_per_unit * x`. The axis keeps the units of x, and only shows dates."""

    name: str
    origin: float = 0.0
    days_per_unit: float = 1.0

    @classmethod
    def matching(cls, name: str, x: Array, days: Array) -> Calendar | None:
        """The calendar in which x counts the time to each row's date, or None if it does not."""
        distinct = np.unique(days)
        if len(distinct) < _FEWEST_DATES:
            return None
        centred = x - x.mean()
        slope = centred @ (days - days.mean()) / (centred @ centred)
        calendar = cls(name, days.mean() - slope * x.mean(), slope)

        is_linear = np.abs(calendar.days(x) - days).max() <= np.median(np.diff(distinct)) / 2
        is_time = np.isclose(slope, _TIME_UNITS, rtol=_UNIT_TOLERANCE, atol=0).any()
        return calendar if is_linear and is_time else None

    def days(self, x: Any) -> Array:
        return self.origin + self.days_per_unit * np.asarray(x)

    def x(self, days: Any) -> Array:
        return (np.asarray(days) - self.origin) / self.days_per_unit

    def set_ticks(self, ax: Axes) -> None:
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        ax.xaxis.set_major_locator(_DateLocator(self, locator))
        ax.xaxis.set_major_formatter(_DateFormatter(self, dates.ConciseDateFormatter(locator)))


class _DateLocator(Locator):
    """Matplotlib's round dates, at their x."""

    def __init__(self, calendar: Calendar, locator: dates.AutoDateLocator) -> None:
        self._calendar = calendar
        self._locator = locator

    def __call__(self) -> Any:
        assert self.axis is not None
        first, last = dates.num2date(self._calendar.days(sorted(self.axis.get_view_interval())))
        return self._calendar.x(self._locator.tick_values(first, last))


class _DateFormatter(Formatter):
    """Matplotlib's short dates, for ticks at x."""

    def __init__(self, calendar: Calendar, formatter: dates.ConciseDateFormatter) -> None:
        self._calendar = calendar
        self._formatter = formatter

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self._formatter.format_data_short(self._calendar.days(x))

    def format_ticks(self, values: Any) -> list[str]:
        # Rounding could otherwise turn midnight into the last instant of the day before.
        seconds = np.round(self._calendar.days(values) / _SECOND, 3)
        return self._formatter.format_ticks(seconds * _SECOND)

    def get_offset(self) -> str:
        return self._formatter.get_offset()
