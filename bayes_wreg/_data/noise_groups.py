"""The labels of `noise_group`, which give each group of rows a noise level of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.labels import is_declared, require_unambiguous, respelled
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._numbers import foreign, is_missing, native_order

_NOISE_GROUP = Argument("noise_group")


@dataclass(frozen=True, eq=False)
class NoiseGroups:
    """The noise group of every row given, before any is dropped.

    Attributes:
        codes: Each row's position among `labels`, or −1 where its label is missing.
        labels: The distinct labels, in no set order.
        are_declared: Whether they came in a type that says that they are meant as written.
    """

    codes: Array
    labels: list[Any]
    are_declared: bool

    @classmethod
    def read(cls, column: Any, n_rows: int) -> NoiseGroups:
        are_declared = is_declared(column)
        if foreign(column, "noise_group") is not None:
            from bayes_wreg._data.tables import as_series

            column = as_series(column, "noise_group")
        if np.shape(column) != (n_rows,):
            fault = f" must hold one label for each of the {n_rows} rows, but has shape {np.shape(column)}."
            raise InputError(_NOISE_GROUP, fault)
        return cls(*_factorized(column), are_declared)

    def take(self, rows: Array | None, fitted: tuple[Any, ...]) -> tuple[Array, tuple[Any, ...]]:
        """The position of each of `rows` among the sorted labels, and those labels. They are any `fitted` ones."""
        codes = self.codes if rows is None else self.codes[rows]
        spellings = respelled(self.labels, fitted)
        present = [spellings[code] for code in np.flatnonzero(np.bincount(codes, minlength=len(spellings)))]
        labels = fitted or _sorted(present)
        position = {label: index for index, label in enumerate(labels)}

        unseen = [label for label in present if label not in position]
        if unseen:
            raise InputError(
                _NOISE_GROUP,
                f" has {listed(unseen)}, which the fit never saw, so the noise there is unknown. Its groups are "
                f"{listed(labels)}.",
            )
        groups = np.array([position.get(label, -1) for label in spellings], dtype=np.intp)[codes]

        def rows_with(culprits: list[Any]) -> Array:
            mask = np.isin(groups, [position[label] for label in culprits])
            return mask if rows is None else rows[mask]

        if not fitted and not self.are_declared:
            _require_clear(labels, rows_with=rows_with)
        return groups, labels


def joined_labels(first: StatedNoise, second: StatedNoise) -> tuple[tuple[Any, ...], list[Any]]:
    """The noise groups of two sets of rows together, and those of the second as they are spelled there."""
    second_labels = respelled(list(second.labels), first.labels)
    if not second.labels_declared:
        _require_clear(second_labels, first.labels)
    return _sorted([*first.labels, *second_labels]), second_labels


def _require_clear(
    labels: Iterable[Any], known: tuple[Any, ...] = (), rows_with: Callable[[list[Any]], Array] | None = None
) -> None:
    """Refuse labels that are ambiguous, by themselves or beside those `known`."""
    require_unambiguous(labels, _NOISE_GROUP, known=known, rows_with=rows_with, argument="noise_group")


def _factorized(column: Any) -> tuple[Array, list[Any]]:
    """Each row's position among the distinct labels (−1 where missing), and those labels in no set order."""
    if isinstance(column, np.ma.MaskedArray):
        column = np.where(np.ma.getmaskarray(column), np.array(None), column.data.astype(object))
    elif isinstance(column, list | tuple):
        column = np.asarray(column, dtype=object)

    # pandas is much faster, but a fit on arrays should not pay for importing it.
    if "pandas" in sys.modules:
        column = native_order(column if hasattr(column, "iloc") else np.asarray(column))
        codes, labels = sys.modules["pandas"].factorize(column)
        return codes, labels.tolist()

    seen: dict[Any, int] = {}
    codes = [-1 if is_missing(label) else seen.setdefault(label, len(seen)) for label in np.asarray(column).tolist()]
    return np.array(codes, dtype=np.intp), list(seen)


def _sorted(labels: Iterable[Any]) -> tuple[Any, ...]:
    """The distinct labels in order, as plain Python values."""
    distinct = {label.item() if isinstance(label, np.generic) else label for label in labels}
    try:
        return tuple(sorted(distinct))
    except TypeError:
        fault = f" mixes kinds of label that cannot be sorted: {listed(sorted(distinct, key=str))}."
        raise InputError(_NOISE_GROUP, fault, cure="Make them all text or all numbers.") from None
