"""Priors that are a range, and an equation's parameters with their maps from the real line."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np

from bayes_wreg._common import Array, number
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._priors.families import Auto, Normal, Prior
from bayes_wreg._priors.parameter import Parameter


@dataclass(frozen=True)
class Range(Prior):
    """Uniform between two ends, on the scale that `_level` sets."""

    lower: float
    upper: float
    _positive = False
    _bounded = True
    _moves_estimate = False

    def __post_init__(self) -> None:
        kind = type(self).__name__
        object.__setattr__(self, "lower", number(self.lower, f"{kind}'s lower", above=0 if self._positive else None))
        object.__setattr__(self, "upper", number(self.upper, f"{kind}'s upper", above=self.lower))

    def _level(self, x: Any) -> Any:
        """The distribution function."""
        raise NotImplementedError

    def _inside(self, share: Any, from_lower: Any) -> Any:
        """The value that lies this share of the way in from one end. From the nearer end it is accurate."""
        raise NotImplementedError

    def _typical(self) -> float:
        return float(self._inside(0.5, True))

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self._inside(rng.random(size), True)


@dataclass(frozen=True)
class Uniform(Range):
    """A constant density over a range, for a parameter of an equation.

    Parameters
    ----------
    lower, upper
        The ends of the range.

    Examples
    --------
    >>> bw.Model("y = a * x**power", parameters={"power": bw.Uniform(-5, 5)})
    Model('y = a * x**power', parameters={'power': Uniform(lower=-5.0, upper=5.0)})
    """

    def _log_density(self, x: Array) -> Array:
        return np.zeros_like(x) - math.log(self.upper - self.lower)

    def _level(self, x: Any) -> Any:
        return (x - self.lower) / (self.upper - self.lower)

    def _inside(self, share: Any, from_lower: Any) -> Any:
        step = share * (self.upper - self.lower)
        return np.where(from_lower, self.lower + step, self.upper - step)


@dataclass(frozen=True)
class LogUniform(Range):
    """Equal mass in each decade of a range, for a positive parameter of an equation whose size is unknown.

    Parameters
    ----------
    lower, upper
        The ends of the range, both positive.
    """

    _positive = True

    @property
    def _span(self) -> float:
        return math.log(self.upper) - math.log(self.lower)

    def _log_density(self, x: Array) -> Array:
        return -np.log(x) - math.log(self._span)

    def _level(self, x: Any) -> Any:
        return np.log(x / self.lower) / self._span

    def _inside(self, share: Any, from_lower: Any) -> Any:
        factor = np.exp(share * self._span)
        return np.where(from_lower, self.lower * factor, self.upper / factor)


@dataclass(frozen=True)
class SearchedWithin(Prior):
    """What REML makes of a `prior` on a parameter that is no range: it guides the search, and nothing more."""

    prior: Prior
    _moves_estimate = False

    def __post_init__(self) -> None:
        return

    def _log_density(self, x: Array) -> Array:
        return self.prior._log_density(x)

    def _typical(self) -> float | None:
        return self.prior._typical()

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self.prior._draw(rng, size)


def checked_parameters(given: Any) -> ByName | None:
    """`Model`'s `parameters`: for each name, a number or a proper prior."""
    if given is None or (isinstance(given, Mapping) and not given):
        return None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        fault = f" must be a dict by name, not {given!r}."
        raise InputError(Argument("parameters"), fault, cure="Write it like {'tau': bw.LogUniform(0.1, 100)}.")
    checked = {}
    for name, value in given.items():
        is_proper = (
            isinstance(value, Prior) and value._proper and not (isinstance(value, Auto) or value._of_correlations)
        )
        if not is_proper and (isinstance(value, Prior | type | tuple | list) or value is None):
            raise InputError(
                Argument("parameters"),
                f" gives {name!r} {value!r}, but a parameter takes a proper prior, or a number that fixes it.",
                cure="Give it a wide range, with bw.Uniform(lower, upper) or bw.LogUniform(lower, upper).",
            )
        checked[normalize("NFC", name)] = value if is_proper else number(value, f"parameters[{name!r}]")
    return ByName(checked)


def _family(prior: Prior) -> Prior:
    return prior.prior if isinstance(prior, SearchedWithin) else prior


class Shape(Parameter):
    """A parameter of an equation. Its coordinate is its logarithm; the subclasses take the other priors."""

    in_mean = True

    @staticmethod
    def under(name: str, prior: Prior) -> Shape:
        family = _family(prior)
        if isinstance(family, Range | Normal):
            return (_Bounded if isinstance(family, Range) else _Standardized).of(name, prior, 1.0)
        return Shape.of(name, prior, prior._typical())

    @property
    def trace_name(self) -> str:
        return super().trace_name + "_" * (self.name in ("chain", "draw", "obs", "coef", "y", "w_raw"))

    @cached_property
    def _spread(self) -> Array:
        """Sorted coordinates that stand for the prior."""
        with np.errstate(divide="ignore"):
            return np.sort(self.coordinates(self.draw(np.random.default_rng(0), 2**14))[:, 0]).clip(-100, 100)

    def quantile(self, levels: Array) -> Array:
        """The coordinates at which the prior's distribution function has these levels, roughly."""
        return np.interp(levels, np.linspace(0, 1, 257), self._spread[np.linspace(0, 2**14 - 1, 257).astype(int)])

    @cached_property
    def precision(self) -> float:
        """That of the coordinate under the prior, roughly."""
        return float(np.diff(self.quantile(np.array([0.16, 0.84])))[0] / 2) ** -2


class _Standardized(Shape):
    """Under a normal prior."""

    @cached_property
    def positive(self) -> Array:
        return np.zeros(1, bool)

    @property
    def _prior(self) -> Any:
        return _family(self.priors[0])

    def values(self, u: Array) -> Array:
        return self._prior.mu + self._prior.sigma * u

    def coordinates(self, values: Array) -> Array:
        return (values - self._prior.mu) / self._prior.sigma

    def log_jacobian(self, u: Array) -> Array:
        return np.full(u.shape[:-1], math.log(self._prior.sigma))


class _Bounded(_Standardized):
    """The coordinate is the logit of the prior's distribution function, so its prior is the logistic."""

    def values(self, u: Array) -> Array:
        odds = np.exp(np.where(u.real < 0, u, -u))
        return self._prior._inside(odds / (1 + odds), u.real < 0)

    def coordinates(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.quantile(self._prior._level(values)).clip(-36, 36)

    def log_jacobian(self, u: Array) -> Array:
        near = np.where(u.real < 0, u, -u)
        return (near - 2 * np.log1p(np.exp(near)) - self._prior._log_density(self.values(u)))[..., 0]

    def quantile(self, levels: Array) -> Array:
        return np.log(levels) - np.log1p(-levels)
