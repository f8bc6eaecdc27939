"""The printout of a distribution, from the `Caption` that says what it is of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import label_text
from bayes_wreg._errors import InputError
from bayes_wreg._results.printing.digits import distinct
from bayes_wreg._results.printing.printout import Column, Printout
from bayes_wreg._results.printing.rows import columns_of, notes_on, rows_of, shown_positions, with_gaps

_MOST_INPUTS = 6
"""More columns than this would push the answer off the page."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """The inputs of a distribution's entries: the `rows`, or else all, of a `table`: a matrix, or columns by name."""

    names: Sequence[str]
    table: Any
    rows: Array | None = None

    def take(self, which: Array) -> Inputs:
        return replace(self, rows=which if self.rows is None else self.rows[which])

    def columns(self, positions: Sequence[int]) -> list[Column]:
        """The first few inputs of some entries."""
        rows = self.take(np.array(positions, dtype=int)).rows
        names = self.names[:_MOST_INPUTS]
        if hasattr(self.table, "keys"):
            values = [self.table[name].take(rows).tolist() for name in names]
        else:
            values = self.table[rows][:, : len(names)].T.tolist()
        return [_input_column(str(name), column) for name, column in zip(names, values, strict=True)]


def _input_column(name: str, values: list[Any]) -> Column:
    if all(type(value) is int for value in values):
        return Column(name, list(map(str, values)), holds_numbers=True)
    if all(type(value) is float for value in values):
        return Column(name, distinct(values), holds_numbers=True)
    return Column(name, list(map(label_text, values)))


@dataclass(frozen=True, eq=False)
class Caption:
    """What a distribution is of, and what its fit has to say of every answer. `axes` head its labels."""

    heading: str = "Posterior"
    inputs: Inputs | None = None
    axes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    alerts: tuple[str, ...] = ()

    def of_entries(self, which: Array, kept_axes: Sequence[int]) -> Caption:
        """For some of the entries."""
        axes = tuple(self.axes[axis] for axis in kept_axes) if self.axes else ()
        return replace(self, inputs=self.inputs and self.inputs.take(which), axes=axes)

    def of_combinations(self) -> Caption:
        """For linear combinations of the entries."""
        return replace(self, heading="Linear combination", inputs=None, axes=())


def _label_columns(distribution: Any, positions: Sequence[int]) -> list[Column]:
    """For each axis, the labels of some entries, or else their positions."""
    shape = distribution._shape
    if not shape:
        title = distribution._title
        if title == 0:  # It has no name.
            return []
        parts = title if isinstance(title, tuple) else (title,)
        return [Column("", [", ".join(map(label_text, parts))])]

    headers = distribution._caption.axes or ("",) * len(shape)
    labels = distribution._labels or (None,) * len(shape)
    indices = np.unravel_index(np.array(positions, dtype=int), shape)
    return [
        Column(header, [label_text(index if names is None else names[index]) for index in along_axis])
        for header, names, along_axis in zip(headers, labels, indices, strict=True)
    ]


def printout_of(distribution: Any) -> Printout:
    """What printing a `Distribution` shows."""
    caption: Caption = distribution._caption
    positions = shown_positions(distribution._size)
    if not positions:
        return Printout(f"{caption.heading}: there are none", alerts=caption.alerts)

    keys = _label_columns(distribution, positions)
    notes = list(caption.notes)
    if caption.inputs is not None:
        keys += caption.inputs.columns(positions)
        if len(caption.inputs.names) > _MOST_INPUTS:
            notes.insert(0, f"The table shows {_MOST_INPUTS} of the {len(caption.inputs.names):,} inputs.")

    labels = [tuple(key.cells[row] for key in keys) for row in range(len(positions))]
    try:
        rows = rows_of(distribution, positions, labels)
    except InputError as error:  # A large X has changed, or memory is short.
        return Printout(caption.heading, notes=[f"The numbers cannot be shown. {error}"], alerts=caption.alerts)

    numeric = [at for at, key in enumerate(keys) if key.holds_numbers]
    columns = columns_of(with_gaps(rows, positions), [key.header for key in keys], numeric)
    return Printout(caption.heading, columns, [*notes_on(rows), *notes], alerts=caption.alerts)
