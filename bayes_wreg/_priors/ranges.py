"""Priors that are a range, and an equation's parameters with their maps from the real line."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np

from bayes_wreg._common import Array, number
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._priors.families import (
    Auto,
    Exponential,
    Gamma,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogNormal,
    Normal,
    Prior,
)
from bayes_wreg._priors.parameter import Parameter

_RESERVED_NAMES = ("chain", "draw", "obs", "coef", "y", "w_raw")
"""A trace uses these names for itself, so a parameter that has one gets an underscore there."""
_PRIOR_DRAWS = 2**14
_PRIOR_QUANTILES = 257
"""A prior's quantile function is interpolated between this many order statistics of its draws."""
_LARGEST_LOG = 100
"""Draws that underflow to zero, or overflow, are taken at this distance in the logarithm."""
_LARGEST_LOGIT = 36
"""Beyond this logit, a probability rounds to 1."""


@dataclass(frozen=True)
class Range(Prior):
    """A prior that is uniform between two ends, in the value or in some function of it."""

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

    def _quantile(self, share: Any, from_lower: Any) -> Any:
        """The value with this `share` of the mass below it, or above it if not `from_lower`.

        Counting from the nearer end keeps a value close to that end accurate.
        """
        raise NotImplementedError

    def _typical(self) -> float:
        return float(self._quantile(0.5, True))

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self._quantile(rng.random(size), True)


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

    def _quantile(self, share: Any, from_lower: Any) -> Any:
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
    def _log_width(self) -> float:
        return math.log(self.upper) - math.log(self.lower)

    def _log_density(self, x: Array) -> Array:
        return -np.log(x) - math.log(self._log_width)

    def _level(self, x: Any) -> Any:
        return np.log(x / self.lower) / self._log_width

    def _quantile(self, share: Any, from_lower: Any) -> Any:
        factor = np.exp(share * self._log_width)
        return np.where(from_lower, self.lower * factor, self.upper / factor)


@dataclass(frozen=True)
class SearchedWithin(Prior):
    """What REML makes of a `prior` that is not a range: it says where to search, but does not move the estimate."""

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


def checked_parameters(parameters: Any) -> ByName | None:
    """Check `Model`'s `parameters`, which has a number or a proper prior for each name."""
    if parameters is None or (isinstance(parameters, Mapping) and not parameters):
        return None
    if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
        fault = f" must be a dict by name, not {parameters!r}."
        raise InputError(Argument("parameters"), fault, cure="Write it like {'tau': bw.LogUniform(0.1, 100)}.")

    checked = {}
    for name, value in parameters.items():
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


def is_pooled_on_logarithm(prior: Prior) -> bool:
    """Whether a level's effect multiplies a parameter with this prior, and is not added to it."""
    return isinstance(_family(prior), LogUniform | LogNormal | Gamma)


def prior_sd(prior: Prior) -> float:
    """The sd of a parameter's prior, which may be infinite."""
    match _family(prior):
        case Uniform(lower, upper):
            return (upper - lower) / math.sqrt(12)
        case Normal(_, sigma):
            return sigma
        case HalfNormal(sigma):
            return sigma * math.sqrt(1 - 2 / math.pi)
        case Exponential(lam):
            return 1 / lam
        case InverseGamma(alpha, beta) if alpha > 2:
            return beta / (alpha - 1) / math.sqrt(alpha - 2)
        case HalfStudentT(nu, sigma) if nu > 2:
            mean = 2 * math.sqrt(nu / math.pi) * math.exp(math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2)) / (nu - 1)
            return sigma * math.sqrt(nu / (nu - 2) - mean**2)
    return math.inf


class Shape(Parameter):
    """A parameter on which an equation depends nonlinearly.

    Under a prior on positive values, its coordinate is its logarithm. The subclasses serve the other priors.
    """

    in_mean = True

    @staticmethod
    def under(name: str, prior: Prior, dim: str = "", levels: Sequence[Any] = ()) -> Shape:
        """The parameter with the map from the real line that suits its prior. It has an entry for any `levels`."""
        family = _family(prior)
        stated = (prior,) * len(levels) or prior
        if isinstance(family, Range):
            return _Bounded.of(name, stated, 1.0, dim, levels)
        if isinstance(family, Normal):
            return _Standardized.of(name, stated, 1.0, dim, levels)
        return Shape.of(name, stated, prior._typical(), dim, levels)

    @cached_property
    def entry(self) -> Shape:
        """Any one of its entries, which all have the same prior."""
        return self if self.labels is None else Shape.under(self.name, self.priors[0])

    @property
    def trace_name(self) -> str:
        name = super().trace_name
        return f"{name}_" if self.name in _RESERVED_NAMES else name

    def log_priors(self, u: Array, values: Array, jacobian: bool) -> Array:
        """The log prior density of each of some values on its own; or with `jacobian`, that of their coordinates u."""
        return self._log_densities(values) + (self._log_slopes(u) if jacobian else 0.0)

    @cached_property
    def _prior_quantiles(self) -> Array:
        """The coordinate's quantiles at evenly spaced probabilities, from a fixed sample of the prior."""
        with np.errstate(divide="ignore"):
            draws = self.coordinates(self.draw(np.random.default_rng(0), _PRIOR_DRAWS))[:, 0]
        ranks = np.linspace(0, _PRIOR_DRAWS - 1, _PRIOR_QUANTILES).astype(int)
        return np.sort(draws)[ranks].clip(-_LARGEST_LOG, _LARGEST_LOG)

    def quantile(self, levels: Array) -> Array:
        """The approximate prior quantiles of the coordinate, at the probabilities `levels`."""
        return np.interp(levels, np.linspace(0, 1, _PRIOR_QUANTILES), self._prior_quantiles)

    @cached_property
    def precision(self) -> float:
        """The approximate prior precision of the coordinate. Its sd is taken as half of its central 68% interval."""
        lower, upper = self.quantile(np.array([0.16, 0.84]))
        return float((upper - lower) / 2) ** -2


class _Standardized(Shape):
    """A parameter under a normal prior. Its coordinate is its z-score."""

    @cached_property
    def positive(self) -> Array:
        return np.zeros(self.size, bool)

    @property
    def _prior(self) -> Any:
        return _family(self.priors[0])

    def values(self, u: Array) -> Array:
        return self._prior.mu + self._prior.sigma * u

    def coordinates(self, values: Array) -> Array:
        return (values - self._prior.mu) / self._prior.sigma

    def _log_slopes(self, u: Array) -> Array:
        return np.full(u.shape, math.log(self._prior.sigma))


class _Bounded(_Standardized):
    """A parameter in a range. Its coordinate is the logit of the prior's distribution function, and so is logistic."""

    def values(self, u: Array) -> Array:
        odds = np.exp(_minus_abs(u))
        return self._prior._quantile(odds / (1 + odds), u.real < 0)

    def coordinates(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.quantile(self._prior._level(values)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    def _log_slopes(self, u: Array) -> Array:
        """The slope is the density of u over the density of the value."""
        log_odds = _minus_abs(u)
        log_logistic_density = log_odds - 2 * np.log1p(np.exp(log_odds))
        return log_logistic_density - self._prior._log_density(self.values(u))

    def quantile(self, levels: Array) -> Array:
        return np.log(levels) - np.log1p(-levels)


class LevelEffects(Shape):
    """The effects of a pooled parameter. Their prior depends on another hyperparameter, so `Space` supplies it."""

    is_shown = False

    @classmethod
    def in_levels(cls, name: str, dim: str, levels: Sequence[Any]) -> LevelEffects:
        return cls.of(name, (Normal(),) * len(levels), 1.0, dim, levels, signed=True)

    def _log_densities(self, values: Array) -> Array:
        return np.zeros_like(values)


def _minus_abs(u: Array) -> Array:
    """−|u|, keeping the imaginary part that carries a derivative."""
    return np.where(u.real < 0, u, -u)
