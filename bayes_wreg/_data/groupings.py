"""The levels and columns of random effects at some rows, and the matching of new rows to fitted levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.labels import likeness, respelled
from bayes_wreg._errors import Argument, InputError, Rows, listed, near_miss

NEW_LEVEL = "(a new level)"
"""The label of rows that were given none."""
_MAX_SUGGESTED = 2000
"""At most this many levels are searched for one that a user may have meant."""


class UnseenLevelError(InputError):
    """New rows have a level that the fit never saw. A caller that offers no `new_levels` words its own cure."""


def _factorized(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in order, and each key's position among them."""
    if keys.dtype.kind == "i" and len(keys):
        least = int(keys.min())
        # Counting is faster than sorting, while the table of counts is not much longer than the keys.
        if int(keys.max()) - least < 4 * len(keys) + 1000:
            shifted = keys.astype(np.int64) - least
            is_present = np.bincount(shifted) > 0
            return np.flatnonzero(is_present) + least, (np.cumsum(is_present) - 1)[shifted]
    return np.unique(keys, return_inverse=True)


def _levels_of_column(column: Any) -> tuple[Array, Array]:
    """The labels that occur in a pandas column, and each row's position among them."""
    if column.dtype != "category":
        return _factorized(column.to_numpy())
    present, codes = _factorized(column.cat.codes.to_numpy())
    return column.cat.categories.to_numpy()[present], codes


def levels_of(columns: Sequence[Any]) -> tuple[Array, tuple[list[Any], ...]]:
    """Each row's position among the combinations of labels that occur, and each column's label in each of those."""
    first_labels, codes = _levels_of_column(columns[0])
    labels_by_column = [first_labels]
    for column in columns[1:]:
        # Number each pair of a combination so far and a label, and keep the pairs that occur.
        labels, column_codes = _levels_of_column(column)
        pairs, codes = _factorized(codes * len(labels) + column_codes)
        labels_by_column = [earlier[pairs // len(labels)] for earlier in labels_by_column]
        labels_by_column.append(labels[pairs % len(labels)])
    return codes.astype(np.int64, copy=False), tuple(labels.tolist() for labels in labels_by_column)


def label_text(label: Any) -> str:
    """A whole number reads the same whether or not a missing value once made its column float."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _likeness(key: tuple[Any, ...]) -> tuple[str, ...]:
    """What is equal for levels that are alike, also where one has a number and the other its text."""
    return tuple(likeness(label_text(likeness(label))) for label in key)


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping, such as `a:b`, with the columns of all its group terms.

    Attributes:
        codes: (N,) each row's position among the levels that occur.
        labels: For each of its factors, the label in each level.
        names: The names of its k columns.
        matrix: Those columns, (N, k). Each level has a random effect for each.
        blocks: The runs of columns whose effects correlate.
        written: For each of those runs, the group term that it comes from.
    """

    name: str
    codes: Array
    labels: tuple[list[Any], ...]
    names: tuple[str, ...]
    matrix: Array
    blocks: tuple[range, ...]
    written: tuple[str, ...] = ()

    @classmethod
    def of_labels(cls, name: str, codes: Array, labels: tuple[list[Any], ...]) -> Grouping:
        """Levels alone, without any column of effects."""
        return cls(name, codes, labels, (), np.empty((len(codes), 0)), ())

    @cached_property
    def levels(self) -> list[Any]:
        """Each level's label, which for crossed factors is text such as "north:3"."""
        if len(self.labels) == 1:
            return self.labels[0]
        return [":".join(map(label_text, key)) for key in zip(*self.labels, strict=True)]

    @property
    def n_levels(self) -> int:
        return len(self.labels[0])

    @cached_property
    def intercept(self) -> int | None:
        """The column of the random intercept, if there is one."""
        return self.names.index("Intercept") if "Intercept" in self.names else None

    @cached_property
    def centres(self) -> Array:
        """The mean of each slope's column, and 0 for the intercept."""
        return np.where(np.arange(len(self.names)) == self.intercept, 0.0, self.matrix.mean(axis=0))

    @cached_property
    def spreads(self) -> Array:
        """The sd of each column, but 1 for the intercept and for an indicator."""
        return np.array([_spread(column) for column in self.matrix.T])

    @cached_property
    def _positions(self) -> dict[tuple[Any, ...], int]:
        return {key: position for position, key in enumerate(zip(*self.labels, strict=True))}

    def locate(self, other: Grouping, rows: Array, new_levels: bool) -> Array:
        """The codes of other rows among these levels. With `new_levels`, unseen ones are numbered after them."""
        keys = list(zip(*other.labels, strict=True))
        if not all(key in self._positions for key in keys):
            keys = list(zip(*map(respelled, other.labels, self.labels), strict=True))
        positions = np.array([self._positions.get(key, -1) for key in keys], dtype=np.int64)

        unseen = np.flatnonzero(positions < 0)
        if len(unseen):
            self._require_unlike_fitted(other, rows, {level: keys[level] for level in unseen.tolist()})
            if not new_levels:
                raise self._unseen_error(other, rows, unseen)

        new_positions: dict[tuple[Any, ...], int] = {}
        for level in unseen:
            positions[level] = new_positions.setdefault(keys[level], self.n_levels + len(new_positions))
        return positions[other.codes]

    def _require_unlike_fitted(self, other: Grouping, rows: Array, unseen: dict[int, tuple[Any, ...]]) -> None:
        """Refuse a level of `other` that is probably a fitted one, spelled otherwise."""
        fitted = set(map(_likeness, self._positions))
        alike = [level for level, key in unseen.items() if _likeness(key) in fitted]
        if alike:
            raise InputError(
                f"The grouping {self.name!r} has {listed([other.levels[level] for level in alike])} in ",
                Rows(rows[np.isin(other.codes, alike)]),
                ", which differs from a fitted level only by type, case, a full stop or rounding.",
                cure=f"Spell it as the fit did: {listed(self.levels)}.",
                argument="X",
            )

    def _unseen_error(self, other: Grouping, rows: Array, unseen: Array) -> UnseenLevelError:
        labels = [other.levels[level] for level in unseen]
        return UnseenLevelError(
            f"The grouping {self.name!r} has {listed(labels)} in ",
            Rows(rows[np.isin(other.codes, unseen)]),
            f", which the fit never saw.{near_miss(labels[0], self.levels[:_MAX_SUGGESTED])}",
            cure=(
                "Pass ",
                Argument("new_levels", "new_levels=True"),
                " to give each new level an effect from the prior, or ",
                Argument("effects", "effects=False"),
                " for the population's curve.",
            ),
            argument="X",
        )


def _spread(column: Array) -> float:
    if ((column == 0) | (column == 1)).all():
        return 1.0
    return column.std() if np.ptp(column) else 0.0  # The sd of a constant may come out as rounding error.
