"""The curves of a plot, as numbers: each level's mean and band along the axis, and the rows adjusted to match them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, slices
from bayes_wreg._data.labels import identity
from bayes_wreg._errors import warn
from bayes_wreg._results.distribution import Distribution
from bayes_wreg.plots._axis import ESTIMATE_OFFSET, Axis
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._split import MOST_CURVES, Split, Subset
from bayes_wreg.plots._vertices import BLOCK_NUMBERS, curve_vertices

Predict = Callable[[pd.DataFrame], Distribution]

_SLOT_WIDTH = 0.85
"""The share of a level's slot that its conditions divide among them."""


@dataclass(frozen=True, eq=False)
class Curve:
    """The posterior mean and band for one subset of the rows.

    Attributes:
        table: All the inputs at each `position`.
        joint: The prediction of all the curves that were computed with this one.
    """

    subset: Subset
    position: Array
    table: pd.DataFrame
    mean: Array
    band: Array
    joint: Distribution


class Section:
    """A section through a fitted surface along one axis, for each cell of a `split`.

    An input that has one value within each curve's rows keeps that value. The others follow the user's `grid`, or else
    are held at a typical value.

    Attributes:
        settled: The inputs that keep the values of each curve's own rows.
        held: The value of each input that is held.
    """

    def __init__(self, inputs: Inputs, axis: Axis, split: Split, grid: pd.DataFrame | None = None) -> None:
        self.inputs = inputs
        self.axis = axis
        self.split = split
        self.grid = grid
        self.subsets = split.subsets()

        self._cells = split.cells if axis.categories is None else Categories.crossed([split.cells, axis.categories])
        others = [name for name in inputs.names if name != axis.name]
        shown = {category.name for category in split.shown}
        in_grid = [] if grid is None else [name for name in others if name in grid and name not in shown]
        others = [name for name in others if name not in in_grid]

        self.settled = [name for name in others if name not in inputs.varying or self._settles(name)]
        self.held = {name: inputs.typical(name) for name in others if name not in self.settled}
        if grid is not None:
            self.held |= {name: grid[name].iloc[0] for name in in_grid if grid[name].nunique() == 1}

    def _settles(self, name: str) -> bool:
        return len(self._cells) > 1 and self._cells.settles(self.inputs.table[name])

    @cached_property
    def row_axis(self) -> Axis:
        """The axis with each row's place. The conditions stand side by side within the slot of a level."""
        if self.axis.categories is None:
            return self.axis
        position = self.axis.position.copy()
        for subset in self.subsets:
            position[subset.rows] = self._dodged(position[subset.rows], subset)
        return replace(self.axis, position=position)

    def _dodged(self, position: Array, subset: Subset) -> Array:
        labels = list(dict.fromkeys(other.label for other in self.subsets if other.panel == subset.panel))
        if len(labels) == 1:
            return position
        slot = position.round()
        place = labels.index(subset.label) - (len(labels) - 1) / 2
        return slot + _SLOT_WIDTH * (place + position - slot) / len(labels)

    def curves(self, predict: Predict, prob: float, through_rows: bool = False) -> list[Curve]:
        """The curve of each subset. With `through_rows`, the rows' own x are among the vertices.

        All are predicted together, since each prediction may have to solve every component of the posterior again.
        """
        layouts = self._layouts(predict, through_rows)
        if not layouts:
            return []
        predicted = predict(pd.concat([table for _, _, table in layouts], ignore_index=True))
        ends = np.cumsum([len(table) for _, _, table in layouts])[:-1]
        bands = np.split(predicted.interval(prob), ends)
        means = np.split(self.inputs.view.centre(predicted), ends)
        return [Curve(*layout, mean, band, predicted) for layout, mean, band in zip(layouts, means, bands, strict=True)]

    def _layouts(self, predict: Predict, through_rows: bool) -> list[tuple[Subset, Array, pd.DataFrame]]:
        """Each curve's subset, its positions along the axis, and its inputs there."""
        axis = self.axis
        subsets = self.subsets
        if self.split.panels is None and len(subsets) > MOST_CURVES:
            subsets = [subsets[index] for index in np.linspace(0, len(subsets) - 1, MOST_CURVES).astype(int)]

        if axis.categories is not None:
            return [self._in_slots(subset, axis.categories) for subset in subsets]
        if axis.name is None:
            ends = np.array([axis.position.min() - 0.5, axis.position.max() + 0.5])
            return [(subset, ends, self._table(subset.rows[[0, 0]])) for subset in subsets]
        if self.grid is not None:
            layouts = [self._on_grid(subset, self.grid) for subset in subsets]
            return [layout for layout in layouts if len(layout[1])]

        first_rows = np.array([subset.rows[0] for subset in subsets])

        def along(x: Array) -> Distribution:
            return predict(self._table(first_rows.repeat(len(x)), {axis.name: np.tile(x, len(first_rows))}))

        vertices, is_resolved = curve_vertices(self.inputs.view, axis, along, len(subsets), through_rows)
        if not is_resolved:
            warn("The curve varies too fast to be drawn in full.", cure="Draw a shorter range, with a grid of x.")
        return [self._over_own_rows(subset, vertices) for subset in subsets]

    def _in_slots(self, subset: Subset, categories: Categories) -> tuple[Subset, Array, pd.DataFrame]:
        slots, first = np.unique(categories.codes[subset.rows], return_index=True)
        return subset, self._dodged(slots + ESTIMATE_OFFSET, subset), self._table(subset.rows[first])

    def _over_own_rows(self, subset: Subset, vertices: Array) -> tuple[Subset, Array, pd.DataFrame]:
        """A curve spans its own rows, or the whole axis if they are all at one x."""
        x = self.axis.position[subset.rows]
        if np.ptp(x) > 0:
            vertices = np.unique(vertices.clip(x.min(), x.max()))
        return subset, vertices, self._table(subset.rows[:1].repeat(len(vertices)), {self.axis.name: vertices})

    def _on_grid(self, subset: Subset, grid: pd.DataFrame) -> tuple[Subset, Array, pd.DataFrame]:
        """At the rows of the grid that have this subset's levels, in order along the axis."""
        row = subset.rows[:1]
        for name in set(self.settled) & set(grid):
            level = identity(self.inputs.table[name].iloc[row].tolist()[0])
            grid = grid[[identity(label) == level for label in grid[name].tolist()]].drop(columns=name)
        grid = grid.drop_duplicates().sort_values(self.axis.name, kind="stable")
        columns = {name: column.to_numpy() for name, column in grid.items()}
        return subset, columns[self.axis.name], self._table(row.repeat(len(grid)), columns)

    def _table(self, rows: Array | slice, columns: dict[Any, Array] | None = None) -> pd.DataFrame:
        """The inputs of some fitted rows, with the held values and these `columns` in place of their own."""
        table = self.inputs.table.iloc[rows].reset_index(drop=True)
        replaced = pd.DataFrame(self.held | (columns or {}), index=table.index)
        return pd.concat([table.drop(columns=list(replaced)), replaced], axis=1)[self.inputs.names]

    def moved(self, used: Collection[str]) -> dict[str, Any]:
        """Those of the held values that some rows do not have, and that enter a curve which has the inputs `used`."""
        table = self.inputs.table
        return {name: value for name, value in self.held.items() if name in used and (table[name] != value).any()}

    def change_when_moved(self, predict: Predict) -> Array:
        """The change in each row's fitted value when its inputs are moved to the held values."""
        inputs = self.inputs
        block_size = BLOCK_NUMBERS // max(len(inputs.names), len(inputs.view.design.coef_names))
        changes = []
        for rows in slices(inputs.data.n_rows, block_size // 2):
            both = pd.concat([self._table(rows), inputs.table.iloc[rows]], ignore_index=True)
            moved, as_measured = inputs.view.mean(predict(both)).reshape(2, -1)
            changes.append(moved - as_measured)
        return np.concatenate(changes)
