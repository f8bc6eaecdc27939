"""The prior on the coefficients: checked when a Model is made, and laid out over a design's columns at a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array, frozen
from bayes_wreg._data.matrices import require_positive_definite, symmetric
from bayes_wreg._data.records import Design
from bayes_wreg._errors import InputError, listed, near_miss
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


@dataclass(frozen=True, eq=False)
class LearnedTerm:
    """Columns that share one learned prior sd or precision.

    `name` is its name in `hyper`, and `key` its key in the user's dict, if there was one.
    """

    name: str
    key: str | None
    columns: Array
    prior: Prior
    is_sd: bool


@dataclass(frozen=True, eq=False)
class CoefPrior:
    """N(mean, H⁻¹) over the D coefficients.

    Attributes:
        values: H's diagonal (D,), or a (D, D) matrix: H itself, or its inverse if `is_covariance`.
            Zeros are flat coefficients. A learned column holds 1.
        is_scalar: Whether one fixed number covers all the columns, as in ridge regression.
    """

    mean: Array
    values: Array
    is_covariance: bool = False
    learned: tuple[LearnedTerm, ...] = ()
    is_scalar: bool = False

    @property
    def flat(self) -> Array:
        """The mask of coefficients with a flat prior."""
        return (self.values if self.values.ndim == 1 else np.diagonal(self.values)) == 0

    def precision(self, values: Mapping[str, Any]) -> Any:
        """H's diagonal (…, D) at learned `values` of shape (…), which may be tensors."""
        result = self.values
        for term in self.learned:
            inside = np.zeros(len(self.mean))
            inside[term.columns] = 1
            value = values[term.name][..., None]
            result = result * (1 - inside) + inside * (value**-2 if term.is_sd else value)
        return result


def lay_out(argument: str | None, given: Any, mean: Any, design: Design) -> CoefPrior:
    """The prior over a design's columns, from checked arguments. `argument` names the spelling of `given`."""
    size = len(design.coef_names)
    centre = _vector(mean, "prior_mean", design, 0.0)
    if argument is None:
        return CoefPrior(centre, np.zeros(size))
    if isinstance(given, np.ndarray) and given.ndim == 2:
        _require_size(len(given), argument, design)
        return CoefPrior(centre, given, is_covariance=argument == "prior_cov")

    is_sd = argument == "prior_sd"
    learned = []
    if isinstance(given, Prior):
        columns = np.array([index for index in range(size) if index != design.intercept], dtype=int)
        if not len(columns):
            raise InputError(f"{argument} is learned, but the only coefficient is the intercept, which it leaves flat.")
        learned.append(LearnedTerm(argument, None, columns, given, is_sd))
    elif isinstance(given, Mapping):
        for key, entry in given.items():
            if isinstance(entry, Prior):
                learned.append(LearnedTerm(f"{argument}.{key}", key, _columns(key, argument, design), entry, is_sd))
    flat = np.inf if is_sd else 0.0
    values = _vector(given, argument, design, flat)
    if isinstance(given, float | Prior) and design.intercept is not None:
        values[design.intercept] = flat
    precision = values**-2.0 if is_sd else values
    return CoefPrior(
        centre, precision, learned=tuple(learned), is_scalar=isinstance(given, float) and bool(precision.any())
    )


def _vector(given: Any, argument: str, design: Design, absent: float) -> Array:
    size = len(design.coef_names)
    if isinstance(given, float | Prior):
        return np.full(size, 1.0 if isinstance(given, Prior) else given)
    if not isinstance(given, Mapping):
        _require_size(len(given), argument, design)
        return np.array(given)
    vector = np.full(size, absent)
    owner: dict[int, str] = {}
    for key, entry in given.items():
        columns = _columns(key, argument, design)
        if np.ndim(entry) and len(entry) != len(columns):
            raise InputError(f"{argument}[{key!r}] has {len(entry)} entries, but {key!r} has {len(columns)} columns.")
        for column in columns:
            if owner.setdefault(column, key) != key:
                raise InputError(
                    f"{argument} covers {design.coef_names[column]!r} twice, under {owner[column]!r} and {key!r}. "
                    "Keep one of them."
                )
        vector[columns] = 1.0 if isinstance(entry, Prior) else entry
    return vector


def _columns(key: str, argument: str, design: Design) -> Array:
    if key in design.terms:
        return np.array(design.terms[key], dtype=int)
    if key in design.coef_names:
        return np.array([design.coef_names.index(key)])
    terms = [term for term in design.terms if term not in design.coef_names]
    raise InputError(
        f"{argument} names {key!r}, which is not in the model. The coefficients are {listed(design.coef_names, 30)}"
        + (f", and the terms {listed(terms, 30)}." if terms else ".")
        + near_miss(key, [*design.coef_names, *terms])
    )


def _require_size(size: int, argument: str, design: Design) -> None:
    if size != len(design.coef_names):
        raise InputError(
            f"{argument} is for {size} coefficients, but the model has {len(design.coef_names)}: "
            f"{listed(design.coef_names)}. Give an entry for each, or a dict by name."
        )
