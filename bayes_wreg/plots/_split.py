"""How a plot tells its rows apart: by panel, by colour, and by marker and line."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._drawing import COLOURS, INK, LINES, MARKERS, plain
from bayes_wreg.plots._inputs import Inputs

MOST_COLOURS = len(COLOURS)
MOST_CURVES = 60
"""More curves than this on one axes cannot be followed."""

_MOST_NAMED_CURVES = 12
"""A reader can find about this many curves from a legend."""
_MOST_PANELS = 100
"""Enough for a plate of 96 wells."""
_DARKER_PART = 0.85
"""Of the colour map, whose yellow end is hard to see on white."""


class Subset(NamedTuple):
    """Rows that are drawn alike: their positions, and how. `colour` is None where no category has the colours."""

    rows: Array
    panel: int = 0
    colour: Any = None
    marker: str = MARKERS[0]
    line: Any = LINES[0]
    label: str = ""

    @property
    def look(self) -> dict[str, Any]:
        """That of its points, for Matplotlib."""
        return {"color": self.colour or INK, "marker": self.marker}


@dataclass(frozen=True, eq=False)
class Split:
    """The categories that a plot shows.

    Attributes:
        shapes: Those that have the markers and the lines, where these do not go with the colours.
        unnamed: Levels that are too many for a legend, and still have a curve each.
    """

    n_rows: int
    panels: Categories | None = None
    colours: Categories | None = None
    shapes: Categories | None = None
    unnamed: Categories | None = None

    @classmethod
    def of(cls, inputs: Inputs, axis: Axis, names: Sequence[str], by: Categories | None = None) -> Split:
        """For the curve of a fit. It shows `by`, and as many of the categories among the inputs `names` as it can."""
        n_rows = inputs.data.n_rows
        categories = [inputs.categories(name) for name in names if name != axis.name and inputs.is_category(name)]
        conditions = [category for category in categories if category.name in inputs.population_names]
        if by is not None:
            return cls._by_level(by, conditions, axis)

        # The groups get curves of their own only if all of them can.
        with_groups, left_out = cls._named(n_rows, conditions + [c for c in categories if c not in conditions])
        if not left_out and axis.is_numeric:
            return with_groups
        return cls._of_conditions(n_rows, conditions, axis)

    @classmethod
    def of_all(cls, n_rows: int, categories: list[Categories]) -> Split:
        """One that shows every combination of the categories, however many there are."""
        split, left_out = cls._named(n_rows, categories)
        return replace(split, unnamed=Categories.crossed(left_out)) if left_out else split

    @classmethod
    def _named(cls, n_rows: int, categories: list[Categories]) -> tuple[Split, list[Categories]]:
        """The first category of few levels gets the colours, and further ones the shapes. Also returns the rest."""
        split = cls(n_rows)
        left_out = []
        for category in categories:
            if split.colours is None:
                wider = replace(split, colours=category)
            elif split.cells.settles(category.codes):
                continue
            else:
                wider = replace(split, shapes=Categories.crossed([*filter(None, [split.shapes]), category]))

            if max(map(len, wider.shown)) <= MOST_COLOURS and len(wider.cells) <= _MOST_NAMED_CURVES:
                split = wider
            else:
                left_out.append(category)
        return split, left_out

    @classmethod
    def _of_conditions(cls, n_rows: int, conditions: list[Categories], axis: Axis) -> Split:
        split = cls.of_all(n_rows, conditions)
        return split if axis.is_numeric and len(split.cells) <= MOST_CURVES else replace(split, unnamed=None)

    @classmethod
    def _by_level(cls, by: Categories, conditions: list[Categories], axis: Axis) -> Split:
        """Colours for `by`, unless it has too many levels, or a condition that varies within them needs the colours."""
        n_rows = len(by.codes)
        if len(by) > _MOST_PANELS:
            fault = f" has {len(by):,} levels, which is over the {_MOST_PANELS} panels that can be read."
            raise InputError(Argument("by"), fault, cure="Leave it out, or draw the effects with bw.plots.forest.")

        within = cls._of_conditions(n_rows, [c for c in conditions if not by.settles(c.codes)], axis)
        if len(by) <= MOST_COLOURS and within.colours is None:
            return replace(within, colours=by)
        if not within.shown:
            within, _ = cls._named(n_rows, [c for c in conditions if c.name != by.name and by.settles(c.codes)])
        return replace(within, panels=by)

    @property
    def shown(self) -> list[Categories]:
        return list(filter(None, [self.panels, self.colours, self.shapes, self.unnamed]))

    @cached_property
    def cells(self) -> Categories:
        """The combinations of levels that occur."""
        return Categories.crossed(self.shown) if self.shown else Categories("", np.zeros(self.n_rows, int), [""])

    def with_noise_colours(self, groups: Categories | None) -> Split:
        """The noise groups get the colours, if those are free and they are few."""
        is_free = self.colours is None and self.unnamed is None
        if groups is None or not is_free or len(groups) > MOST_COLOURS or self.cells.settles(groups.codes):
            return self
        return replace(self, colours=groups)

    def keeping(self, matters: Callable[[Categories], bool]) -> Split:
        """Without the colours, if they make no difference."""
        return self if self.colours is None or matters(self.colours) else replace(self, colours=None)

    def subsets(self) -> list[Subset]:
        """The rows of each of the `cells`."""
        order = np.argsort(self.cells.codes, kind="stable")
        return [self._subset(rows) for rows in np.split(order, np.cumsum(np.bincount(self.cells.codes))[:-1])]

    def _subset(self, rows: Array) -> Subset:
        row = rows[0]
        colour: Any = None
        if self.colours is not None:
            colour = COLOURS[self.colours.codes[row]]
        elif self.unnamed is not None:
            colour = colormaps["viridis"](_DARKER_PART * self.unnamed.codes[row] / len(self.unnamed))

        shapes = self.shapes or self.colours
        shape = shapes.codes[row] if shapes else 0
        named = filter(None, [self.colours, self.shapes])
        label = ", ".join(plain(category.title(category.codes[row])) for category in named)
        panel = self.panels.codes[row] if self.panels else 0
        return Subset(rows, panel, colour, MARKERS[shape], LINES[shape], label)

    def legend_keys(self, rows: Array | slice = slice(None), with_lines: bool = True) -> list[Line2D]:
        """The legend's entry for each colour, and for each shape, among some rows."""
        keys = []
        for categories in filter(None, [self.colours, self.shapes]):
            has_shapes = categories is (self.shapes or self.colours)
            for code in np.unique(categories.codes[rows]):
                style: dict[str, Any] = {"color": COLOURS[code] if categories is self.colours else INK}
                if has_shapes:
                    style |= {"marker": MARKERS[code], "markersize": 4, "linestyle": LINES[code] if with_lines else ""}
                else:
                    style |= {"linewidth": 3}
                keys.append(Line2D([], [], label=plain(categories.title(code)), **style))
        return keys
