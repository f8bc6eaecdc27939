"""The arguments that state the coefficients' prior, checked when a Model is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import Array, frozen
from bayes_wreg._data.matrices import require_positive_definite, symmetric
from bayes_wreg._errors import InputError, listed
from bayes_wreg._numbers import floats
from bayes_wreg._parts.priors import Prior, positive_parameter

_DIMENSIONS = {"prior_precision": (0, 1, 2), "prior_sd": (0, 1), "prior_cov": (2,), "prior_mean": (0, 1)}


class ByName(Mapping[str, Any]):
    """A dict by coefficient or term name that cannot be changed."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Any:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


def checked_argument(value: Any, argument: str) -> Any:
    """A prior argument of Model as a float, a read-only array, a prior object, or a `ByName` of floats and priors."""
    if hasattr(value, "iloc") and value.ndim == 1 and all(isinstance(label, str) for label in value.index):
        value = value.to_dict()
    if isinstance(value, Mapping) and argument != "prior_cov":
        entries = {str(name): _checked_value(entry, argument, f"{argument}[{name!r}]") for name, entry in value.items()}
        if any(np.ndim(entry) > 1 for entry in entries.values()):
            raise InputError(f"Each entry of {argument} must be a number, or a number for each column of its term.")
        return ByName(entries)
    checked = _checked_value(value, argument, argument)
    if np.ndim(checked) not in _DIMENSIONS[argument]:
        kinds = " or ".join(("a number", "a vector", "a matrix")[ndim] for ndim in _DIMENSIONS[argument])
        raise InputError(
            f"{argument} must be {kinds}, but has shape {np.shape(checked)}. "
            "Use prior_sd for a number or a vector, and prior_cov for a matrix."
        )
    return checked


def _checked_value(value: Any, argument: str, name: str) -> Any:
    if isinstance(value, Prior) or (isinstance(value, type) and issubclass(value, Prior)):
        if argument in ("prior_mean", "prior_cov"):
            raise InputError(f"{name} cannot be learned. Give numbers; prior_sd and prior_precision take priors.")
        return positive_parameter(value, name)
    if isinstance(value, list | tuple) and any(isinstance(entry, Prior) for entry in value):
        raise InputError(
            f"{name} is a list with a prior in it. Give it by name: {argument}={{'x0': bw.HalfNormal(1)}}."
        )
    array = floats(value, name)

    def refuse(mask: Array, fault: str) -> None:
        if mask.any():
            where = f" at positions {listed(np.unique(np.nonzero(mask)[0]))}" if array.ndim else ""
            raise InputError(f"{name} is {fault}".replace("@", where))

    refuse(np.isnan(array), "NaN@. Give a number.")
    if argument != "prior_sd":
        refuse(np.isinf(array), "infinite@. Give a finite number; prior_precision=0 or prior_sd=inf is a flat prior.")
    if array.ndim == 2 and 2 in _DIMENSIONS[argument]:
        if array.shape[0] != array.shape[1]:
            raise InputError(f"{name} must be a square matrix, but has shape {array.shape}.")
        array = symmetric(array, name)
        proper = np.flatnonzero(array.any(axis=0)) if argument == "prior_precision" else np.arange(len(array))
        if len(proper):
            require_positive_definite(array[np.ix_(proper, proper)], name, proper)
    elif argument == "prior_precision":
        refuse(array < 0, "negative@. It must be positive, or zero for a flat prior.")
    elif argument == "prior_sd":
        refuse(array < 1e-150, "zero or negative@. It must be positive, or infinite for a flat prior.")
    return frozen(array) if array.ndim else float(array)
