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
            return self.values[np.ix_(*[[position[name] for name in names]] * self.values.ndim)]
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


def checked_argument(value: Any, argument: str) -> Any:
    """A prior argument of Model as a float, a read-only array, a prior object, `Labelled` or `ByName`."""
    value, names = (value.values, value.names) if isinstance(value, Labelled) else _labels(value, argument)
    if names and hasattr(value, "iloc") and value.ndim == 1 and all(isinstance(label, str) for label in value.index):
        value = value.to_dict()
    if isinstance(value, Mapping) and argument != "prior_cov":
        entries = {
            str(name): _checked_value(entry, Argument(argument, f"{argument}[{name!r}]"))
            for name, entry in value.items()
        }
        if any(np.ndim(entry) > 1 for entry in entries.values()):
            cure = "Give a number, or a number for each column of its term."
            raise InputError(Argument(argument), " has an entry that is a matrix.", cure=cure)
        return ByName(entries)
    checked = _checked_value(value, Argument(argument))
    if np.ndim(checked) not in _DIMENSIONS[argument]:
        kinds = " or ".join(("a number", "a vector", "a matrix")[ndim] for ndim in _DIMENSIONS[argument])
        raise InputError(
            Argument(argument),
            f" must be {kinds}, but has shape {np.shape(checked)}.",
            cure="Use prior_sd for a number or a vector, and prior_cov for a matrix.",
        )
    return Labelled(checked, names) if names else checked


def _checked_value(value: Any, name: Argument) -> Any:
    argument = name.name
    if isinstance(value, Prior) or (isinstance(value, type) and issubclass(value, Prior)):
        if argument in ("prior_mean", "prior_cov"):
            raise InputError(
                name, " cannot be learned.", cure="Give numbers; prior_sd and prior_precision take priors."
            )
        return positive_parameter(value, str(name))
    if isinstance(value, list | tuple) and any(isinstance(entry, Prior) for entry in value):
        cure = f"Give it by name: {argument}={{'x0': bw.HalfNormal(1)}}."
        raise InputError(name, " is a list with a prior in it.", cure=cure)
    array = floats(value, str(name))

    def refuse(mask: Array, fault: str, cure: str) -> None:
        if mask.any():
            where = f" at positions {listed(np.unique(np.nonzero(mask)[0]))}" if array.ndim else ""
            raise InputError(name, f" is {fault}{where}.", cure=cure)

    refuse(np.isnan(array), "NaN", "Give a number.")
    if argument != "prior_sd":
        refuse(np.isinf(array), "infinite", "Give a finite number; prior_precision=0 or prior_sd=inf is a flat prior.")
    if array.ndim == 2 and 2 in _DIMENSIONS[argument]:
        if array.shape[0] != array.shape[1]:
            cure = "Give a row and a column for each coefficient."
            raise InputError(name, f" must be a square matrix, but has shape {array.shape}.", cure=cure)
        array = symmetric(array, str(name))
        proper = np.flatnonzero(array.any(axis=0)) if argument == "prior_precision" else np.arange(len(array))
        if len(proper):
            require_positive_definite(array[np.ix_(proper, proper)], str(name), proper)
    elif argument == "prior_precision":
        refuse(array < 0, "negative", "It must be positive, or zero for a flat prior.")
    elif argument == "prior_sd":
        refuse(array < 1e-150, "zero or negative", "It must be positive, or infinite for a flat prior.")
    return frozen(array) if array.ndim else float(array)
