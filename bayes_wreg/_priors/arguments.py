"""The arguments that state the coefficients' prior, checked when a Model is made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array, frozen
from bayes_wreg._data.arrays import column_labels, label_names
from bayes_wreg._data.matrices import require_positive_definite, symmetric
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._numbers import floats
from bayes_wreg._priors.families import Prior, positive_parameter

_DIMENSIONS = {"prior_precision": (0, 1, 2), "prior_sd": (0, 1), "prior_cov": (2,), "prior_mean": (0, 1)}
"""Whether each argument may be a number (0), a vector (1) or a matrix (2)."""
_SMALLEST_SD = 1e-150
"""The precision 1/sd² of a smaller sd would come close to overflowing."""


class ByName(Mapping[str, Any]):
    """A dict by coefficient or term name that cannot be changed."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


@dataclass(frozen=True, eq=False)
class Labelled:
    """A vector or square matrix with a name for each entry along its axes."""

    values: Array
    names: tuple[str, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labelled) and self.names == other.names and np.array_equal(self, other)

    def __hash__(self) -> int:
        return hash(self.names)

    def in_order(self, names: tuple[str, ...], argument: str) -> Array:
        """The values, arranged as the coefficients `names` are."""
        if sorted(self.names) == sorted(names):
            position = {name: index for index, name in enumerate(self.names)}
            order = [position[name] for name in names]
            return self.values[order] if self.values.ndim == 1 else self.values[np.ix_(order, order)]
        raise InputError(
            Argument(argument),
            f" is labelled {listed(self.names)}, but the coefficients are {listed(names)}.",
            cure="Relabel it, or pass its .to_numpy() to go by position.",
        )


def _labels(value: Any, argument: str) -> tuple[Any, tuple[str, ...] | None]:
    """A labelled vector or matrix, with its columns in the order of its rows, and their names if it has any."""
    if hasattr(value, "to_pandas") and hasattr(value, "dims") and value.ndim in (1, 2):
        value = value.to_pandas()
    rows = label_names(list(value.index)) if hasattr(value, "iloc") else None
    columns = label_names(column_labels(value, argument))
    if rows and columns and rows != columns:
        if sorted(rows) != sorted(columns):
            raise InputError(
                Argument(argument),
                f" has the rows {listed(rows)} but the columns {listed(columns)}.",
                cure="Label both with the coefficients' names.",
            )
        value = value.iloc[:, [columns.index(name) for name in rows]]
    names = rows or columns
    if names and len(set(names)) < len(names):
        raise InputError(Argument(argument), f" repeats a label: {listed(names)}.", cure="Give each coefficient once.")
    return value, names


def is_series_by_name(value: Any) -> bool:
    """Whether `value` is a pandas Series whose index is all text, and so stands for a dict."""
    return hasattr(value, "iloc") and value.ndim == 1 and all(isinstance(label, str) for label in value.index)


def checked_argument(value: Any, argument: str) -> Any:
    """Check a prior argument of Model. It becomes a float, a read-only array, a `Prior`, `Labelled` or `ByName`."""
    value, names = (value.values, value.names) if isinstance(value, Labelled) else _labels(value, argument)
    if names and is_series_by_name(value):
        value = value.to_dict()
    if isinstance(value, Mapping) and argument != "prior_cov":
        return _checked_dict(value, argument)

    checked = _checked_value(value, Argument(argument))
    if np.ndim(checked) not in _DIMENSIONS[argument]:
        kinds = " or ".join(("a number", "a vector", "a matrix")[ndim] for ndim in _DIMENSIONS[argument])
        raise InputError(
            Argument(argument),
            f" must be {kinds}, but has shape {np.shape(checked)}.",
            cure="Use prior_sd for a number or a vector, and prior_cov for a matrix.",
        )
    return Labelled(checked, names) if names else checked


def _checked_dict(value: Mapping[Any, Any], argument: str) -> ByName:
    entries = {
        str(name): _checked_value(entry, Argument(argument, f"{argument}[{name!r}]")) for name, entry in value.items()
    }
    if any(np.ndim(entry) > 1 for entry in entries.values()):
        cure = "Give a number, or a number for each column of its term."
        raise InputError(Argument(argument), " has an entry that is a matrix.", cure=cure)
    return ByName(entries)


def _checked_value(value: Any, name: Argument) -> Any:
    """Check a whole argument, or one entry of a dict: a prior, a number or an array."""
    if isinstance(value, Prior) or (isinstance(value, type) and issubclass(value, Prior)):
        if name.name in ("prior_mean", "prior_cov"):
            raise InputError(
                name, " cannot be learned.", cure="Give numbers; prior_sd and prior_precision take priors."
            )
        return positive_parameter(value, str(name))
    if isinstance(value, list | tuple) and any(isinstance(entry, Prior) for entry in value):
        cure = f"Give it by name: {name.name}={{'x0': bw.HalfNormal(1)}}."
        raise InputError(name, " is a list with a prior in it.", cure=cure)
    return _checked_numbers(floats(value, str(name)), name)


def _checked_numbers(array: Array, name: Argument) -> Array | float:
    argument = name.name

    def refuse(mask: Array, fault: str, cure: str) -> None:
        if mask.any():
            where = f" at positions {listed(np.unique(np.nonzero(mask)[0]))}" if array.ndim else ""
            raise InputError(name, f" is {fault}{where}.", cure=cure)

    refuse(np.isnan(array), "NaN", "Give a number.")
    if argument != "prior_sd":
        refuse(np.isinf(array), "infinite", "Give a finite number; prior_precision=0 or prior_sd=inf is a flat prior.")

    if array.ndim == 2 and 2 in _DIMENSIONS[argument]:
        array = _checked_matrix(array, name)
    elif argument == "prior_precision":
        refuse(array < 0, "negative", "It must be positive, or zero for a flat prior.")
    elif argument == "prior_sd":
        refuse(array < _SMALLEST_SD, "zero or negative", "It must be positive, or infinite for a flat prior.")
    return frozen(array) if array.ndim else float(array)


def _checked_matrix(matrix: Array, name: Argument) -> Array:
    """A symmetric, positive-definite matrix. A precision may also have rows of zeros, for flat coefficients."""
    if matrix.shape[0] != matrix.shape[1]:
        cure = "Give a row and a column for each coefficient."
        raise InputError(name, f" must be a square matrix, but has shape {matrix.shape}.", cure=cure)
    matrix = symmetric(matrix, str(name))

    proper = np.flatnonzero(matrix.any(axis=0)) if name.name == "prior_precision" else np.arange(len(matrix))
    if len(proper):
        require_positive_definite(matrix[np.ix_(proper, proper)], str(name), proper)
    return matrix
