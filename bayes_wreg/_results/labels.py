"""Finding the entries of a distribution by position or by label."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._numbers import floats

Labels = Sequence[Hashable] | None


class NoEntryError(InputError, KeyError, IndexError):
    """There is no such entry. It is also a KeyError and an IndexError, as indexing raises elsewhere."""

    __str__ = InputError.__str__


def _named(name: Any, labels: Labels) -> int:
    """The position of a label. An integer label is also found by its text, since an integer key is a position."""
    if labels is None:
        raise NoEntryError(f"These values have no names, so there is no {name!r}.", cure="Index them by position.")
    if isinstance(name, Hashable) and name in labels:
        return labels.index(name)
    if isinstance(name, str):
        for position, label in enumerate(labels):
            if isinstance(label, Integral) and str(label) == name:
                return position
    fault = f"There is no {name!r} among {listed(labels, 20)}."
    raise NoEntryError(fault, cure=near_miss(name, labels).strip() or "Use one of those, or a position.")


def _position(key: Any, size: int, labels: Labels) -> int:
    if not isinstance(key, Integral) or isinstance(key, bool):
        return _named(key, labels)
    if not -size <= int(key) < size:
        hint = f' For the label, write "{key}".' if labels is not None and key in labels else ""
        raise NoEntryError(
            f"There is no position {key} among {size:,} values.", cure=f"An integer counts from 0.{hint}"
        )
    return int(key) % size


def positions(key: Any, size: int, labels: Labels) -> Array:
    """The positions that `key` picks along one axis: 0-d for a position or label, 1-D for a slice, mask or list."""
    if isinstance(key, slice):
        if not all(end is None or isinstance(end, Integral) for end in (key.start, key.stop, key.step)):
            raise NoEntryError("A slice takes positions, not names.", cure="Give the names as a list.")
        return np.arange(size)[key]
    if isinstance(key, np.ndarray) and not key.ndim:
        key = key.item()
    if not isinstance(key, list | range) and not getattr(key, "ndim", 0):
        return np.array(_position(key, size, labels))
    if len(key) and all(isinstance(entry, bool | np.bool_) for entry in key):
        if len(key) != size:
            raise NoEntryError(f"The mask has {len(key):,} entries, for {size:,} values.", cure="Give one for each.")
        return np.flatnonzero(key)
    return np.array([_position(entry, size, labels) for entry in key], dtype=np.intp)


def matrix_over(A: Any, size: int, labels: Labels) -> Array:
    """The vector or matrix `A`, with a column for each of `size` values. Columns that are named go by their names."""
    names: list[Any] = []
    if isinstance(A, Mapping):
        names = list(A)
        matrix = floats(list(A.values()), "A")
        by_name = matrix.ndim == 1
    else:
        matrix = floats(A, "A")
        if hasattr(A, "iloc"):
            names = list(A.keys())
        # The default labels of pandas, 0, 1, 2 and so on, are positions.
        by_name = labels is not None and names != list(range(len(names))) and matrix.ndim == A.ndim

    if by_name:
        columns = np.array([_named(name, labels) for name in names], dtype=np.intp)
        named_columns = matrix
        matrix = np.zeros((*named_columns.shape[:-1], size))
        np.add.at(matrix.T, columns, named_columns.T)

    if matrix.ndim not in (1, 2) or matrix.shape[-1] != size:
        raise InputError(
            Argument("A"),
            f" has shape {matrix.shape}, but there are {size:,} values.",
            cure=f"Give {size:,} numbers, or a matrix with a row for each combination and {size:,} columns.",
        )
    if not np.isfinite(matrix).all():
        raise InputError(Argument("A"), " has NaN or infinite entries.", cure="Put 0 for a value that is left out.")
    return matrix
