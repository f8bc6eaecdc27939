"""A hyperparameter: its prior, its map from the real line, and what a search may assume of it.

Optimisers and samplers work on unconstrained coordinates u. The prior density of u is that of the value, times the
Jacobian of the map from u to the value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from bayes_wreg._common import COMPLEX_STEP, Array
from bayes_wreg._priors.families import Prior

Values = Mapping[str, Any]
"""Hyperparameters by their names in `hyper`. Each has its `Parameter`'s shape, after any leading batch axes."""


def or_one(size: float) -> float:
    """A size that the data suggest, or 1 where they suggest none."""
    return float(size) if 0 < size < np.inf else 1.0


def trace_labels(labels: Sequence[Any]) -> list[Any]:
    """Labels as PyMC and NetCDF can hold them: booleans, dates and the like become text."""
    return [label if type(label) in (str, int, float) else str(label) for label in labels]


def own_name(name: str, parameters: Sequence[Parameter]) -> str:
    """What a trace calls a variable of ours, such as `w`, where an equation's parameter may have taken that name."""
    while any(parameter.name == name for parameter in parameters):
        name += "_"
    return name


def filled(entries: Sequence[Any], learned: Any) -> tuple[Any, ...]:
    """Replace the priors in a list of numbers and priors by the values along the last axis of `learned`, in order."""
    values = []
    n_learned = 0
    for entry in entries:
        if isinstance(entry, Prior):
            values.append(learned[..., n_learned])
            n_learned += 1
        else:
            values.append(entry)
    return tuple(values)


@dataclass(frozen=True)
class Differentiated:
    """Hyperparameters at B values of their coordinates u, with their log prior (B,).

    `pullback` turns the gradient of a log likelihood by the `values` into that of the log posterior by u.
    """

    values: Array
    log_prior: Array
    pullback: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Parameter:
    """One hyperparameter, or one vector of them. A positive entry is unit · exp(u), and any other is unit · u.

    A subclass may map u in another way. The maps and densities take any leading axes, and complex u for derivatives.

    Attributes
    ----------
    name
        Its name in `hyper`.
    priors, unit
        For each entry: its prior, and a size that the data suggest, at which searches start.
    dim, labels
        The name of its axis, and a label per entry; None for a scalar.
    signed
        Whether it may be negative, where its prior allows that.
    sd_power
        The step in u that multiplies a spread by e: 1 for an sd, −2 for a precision, 0 if it sets no spread.
    of_noise
        Whether that spread is the noise's.
    levels_off_at_zero, levels_off_at_infinity
        Whether the likelihood stays above zero there whatever the data, so that a prior with infinite mass there
        gives an improper posterior.
    may_be_infinite
        Whether infinity is a model in its own right, and so a possible estimate.
    farthest
        The largest |u| at which the density is worth computing.
    scan
        A function that returns further starting values, where the density has many narrow peaks, as a period's has.
    reach
        For a prior sd or precision, a function that returns the log of the factor by which the sd may exceed the
        size that the data suggest. The search for modes looks that far.
    """

    in_mean: ClassVar[bool] = False
    """Whether it moves the mean itself, as an equation's parameter does, and not just some variance."""
    is_shown: ClassVar[bool] = True
    """Whether `hyper` and a summary show it. The effects of a pooled parameter are shown as effects instead."""

    name: str
    priors: tuple[Prior, ...]
    unit: Array
    dim: str | None = None
    labels: tuple[Any, ...] | None = None
    _: KW_ONLY
    signed: bool = False
    sd_power: float = 0.0
    of_noise: bool = False
    levels_off_at_zero: bool = True
    levels_off_at_infinity: bool = False
    may_be_infinite: bool = False
    farthest: float = 170.0
    scan: Callable[[], Array] | None = None
    reach: Callable[[], float] | None = None

    @classmethod
    def of(cls, name: str, stated: Any, unit: Any, dim: str = "", labels: Sequence[Any] = (), **traits: Any) -> Self:
        """The hyperparameter of an argument that is `stated` as a prior, or as a list of numbers and priors.

        Of a list, only the entries with a prior are kept. `unit` broadcasts over the whole list.
        """
        if isinstance(stated, Prior):
            return cls(name, (stated,), np.full(1, unit), **traits)

        learned = [index for index, entry in enumerate(stated) if isinstance(entry, Prior)]
        priors = tuple(stated[index] for index in learned)
        units = np.broadcast_to(unit, len(stated))[learned]
        return cls(name, priors, units, dim, tuple(labels[index] for index in learned), **traits)

    def followed_by(self, other: Parameter) -> Parameter:
        """One vector, with the entries of both."""
        labels = (*(self.labels or ()), *(other.labels or ()))
        return replace(self, priors=self.priors + other.priors, unit=np.r_[self.unit, other.unit], labels=labels)

    @property
    def size(self) -> int:
        return len(self.priors)

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.labels is None else (len(self.labels),)

    @property
    def entry_names(self) -> list[str]:
        return [self.name] if self.labels is None else [f"{self.name}[{label}]" for label in self.labels]

    @property
    def trace_name(self) -> str:
        """Its name in a trace, where a slash would start a group."""
        return self.name.replace("/", "_")

    @property
    def axes(self) -> dict[str, list[Any]]:
        """Its axis in a trace, if it has one."""
        return {} if self.dim is None else {self.dim: trace_labels(self.labels or ())}

    @property
    def is_proper(self) -> bool:
        return all(prior._proper for prior in self.priors)

    @cached_property
    def positive(self) -> Array:
        """Whether each entry is confined to positive values, and so has a logarithm for its coordinate."""
        return np.array([not self.signed or prior._positive for prior in self.priors])

    @cached_property
    def _has_one_prior(self) -> bool:
        return len(set(self.priors)) == 1

    def values(self, u: Array) -> Array:
        """The hyperparameter's values at the coordinates u."""
        return self.unit * (np.where(self.positive, np.exp(u), u) if self.signed else np.exp(u))

    def coordinates(self, values: Array) -> Array:
        """The coordinates u of some values: the inverse of `values`."""
        scaled = values / self.unit
        return np.where(self.positive, np.log(np.where(self.positive, scaled, 1.0)), scaled)

    def _log_slopes(self, u: Array) -> Array:
        """log |∂value/∂u| for each entry."""
        return u * self.positive + np.log(self.unit)

    def _log_densities(self, values: Array) -> Array:
        """The log prior density of each entry."""
        if not self.priors:
            return np.zeros_like(values)
        if self._has_one_prior:
            return self.priors[0]._log_density(values)
        return np.stack([prior._log_density(values[..., index]) for index, prior in enumerate(self.priors)], axis=-1)

    def log_jacobian(self, u: Array) -> Array:
        """log |det ∂values/∂u|."""
        return self._log_slopes(u).sum(axis=-1)

    def log_prior(self, values: Array) -> Array:
        """The log prior density of the values, without the Jacobian."""
        return self._log_densities(values).sum(axis=-1)

    def differentiated(self, u: Array, jacobian: bool) -> Differentiated:
        """The values at u (B, size), and their log prior; or with `jacobian`, that of u."""
        # Each value and its prior depend on one coordinate only, so one complex step gives all their derivatives.
        stepped = u + 1j * COMPLEX_STEP
        values = self.values(stepped)
        log_priors = self._log_densities(values)
        if jacobian:
            log_priors = log_priors + self._log_slopes(stepped)

        def pullback(by_values: Array) -> Array:
            return by_values * (values.imag / COMPLEX_STEP) + log_priors.imag / COMPLEX_STEP

        return Differentiated(values.real, log_priors.real.sum(axis=-1), pullback)

    def typical(self) -> Array:
        """The coordinates of each prior's bulk, or 0 for an improper one."""
        values = self.values(np.zeros(self.size))
        for index, prior in enumerate(self.priors):
            if (typical := prior._typical()) is not None:
                values[index] = typical
        return self.coordinates(values)

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        """Draws from the prior, (size, entries)."""
        return np.column_stack([prior._draw(rng, size) for prior in self.priors])
