"""A grouping on some rows: each row's level, and its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.labels import likeness, respelled
from bayes_wreg._errors import Argument, InputError, Rows, listed, near_miss


class UnseenLevelError(InputError):
    """For callers that have no `new_levels`, and so need another cure."""


def _dense_codes(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in order, and each one's position among them."""
    if keys.dtype.kind == "i" and len(keys) and int(keys.max()) - int(keys.min()) < 4 * len(keys) + 1000:
        least = int(keys.min())
        shifted = keys.astype(np.int64) - least
        present = np.bincount(shifted) > 0
        return np.flatnonzero(present) + least, (np.cumsum(present) - 1)[shifted]
    return np.unique(keys, return_inverse=True)


def levels_of(columns: Sequence[Any]) -> tuple[Array, tuple[list[Any], ...]]:
    """Each row's position among the combinations of labels that occur, and each column's label in each of those."""
    codes: Array = np.empty(0)
    labels: list[Array] = []
    for column in columns:
        is_category = column.dtype == "category"
        found, own = _dense_codes((column.cat.codes if is_category else column).to_numpy())
        found = column.cat.categories.to_numpy()[found] if is_category else found
        if labels:
            pairs, codes = _dense_codes(codes * len(found) + own)
            labels = [*(each[pairs // len(found)] for each in labels), found[pairs % len(found)]]
        else:
            codes, labels = own, [found]
    return codes.astype(np.int64, copy=False), tuple(each.tolist() for each in labels)


def _text(label: Any) -> str:
    """A whole number reads the same whether or not a missing value once made its column float."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _likeness(key: tuple[Any, ...]) -> tuple[str, ...]:
    """What is equal for levels that are alike, also where one has a number and the other its text."""
    return tuple(likeness(_text(likeness(label))) for label in key)


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping, such as `a:b`.

    Attributes
    ----------
    codes, labels
        (N,) positions among the levels that occur; and for each of its factors, the label in each level.
    names, matrix
        Its k columns, (N, k).
    blocks
        The runs of columns whose effects correlate.
    """

    name: str
    codes: Array
    labels: tuple[list[Any], ...]
    names: tuple[str, ...]
    matrix: Array
    blocks: tuple[range, ...]

    @cached_property
    def levels(self) -> list[Any]:
        if len(self.labels) == 1:
            return self.labels[0]
        return [":".join(map(_text, key)) for key in zip(*self.labels, strict=True)]

    @property
    def n_levels(self) -> int:
        return len(self.labels[0])

    @cached_property
    def intercept(self) -> int | None:
        return self.names.index("Intercept") if "Intercept" in self.names else None

    @cached_property
    def centres(self) -> Array:
        """The mean of each slope's column, and 0 for the intercept."""
        return np.where(np.arange(len(self.names)) == self.intercept, 0.0, self.matrix.mean(axis=0))

    @cached_property
    def spreads(self) -> Array:
        """The sd of each column, but 1 for the intercept and for an indicator."""
        return np.array([1.0 if ((z == 0) | (z == 1)).all() else z.std() * bool(np.ptp(z)) for z in self.matrix.T])

    @cached_property
    def _positions(self) -> dict[tuple[Any, ...], int]:
        return {key: position for position, key in enumerate(zip(*self.labels, strict=True))}

    def locate(self, other: Grouping, rows: Array, new_levels: bool) -> Array:
        """The codes of other rows among these levels. With `new_levels`, unseen ones are numbered after them."""
        keys = list(zip(*other.labels, strict=True))
        if not all(key in self._positions for key in keys):
            keys = list(zip(*map(respelled, other.labels, self.labels), strict=True))
        places = np.array([self._positions.get(key, -1) for key in keys], dtype=np.int64)
        if not len(unseen := np.flatnonzero(places < 0)):
            return places[other.codes]
        strangers = [other.levels[at] for at in unseen]
        fitted = set(map(_likeness, self._positions))
        twins = [at for at in unseen if _likeness(keys[at]) in fitted]
        if twins:
            raise InputError(
                f"The grouping {self.name!r} has {listed([other.levels[at] for at in twins])} in ",
                Rows(rows[np.isin(other.codes, twins)]),
                ", which differs from a fitted level only by type, case, a full stop or rounding.",
                cure=f"Spell it as the fit did: {listed(self.levels)}.",
                argument="X",
            )
        if not new_levels:
            raise UnseenLevelError(
                f"The grouping {self.name!r} has {listed(strangers)} in ",
                Rows(rows[places[other.codes] < 0]),
                f", which the fit never saw.{near_miss(strangers[0], self.levels[:2000])}",
                cure=(
                    "Pass ",
                    Argument("new_levels", "new_levels=True"),
                    " to give each new level an effect from the prior, or ",
                    Argument("effects", "effects=False"),
                    " for the population's curve.",
                ),
                argument="X",
            )
        new_positions: dict[tuple[Any, ...], int] = {}
        for at in unseen:
            places[at] = new_positions.setdefault(keys[at], self.n_levels + len(new_positions))
        return places[other.codes]
