"""The families of priors on hyperparameters. An argument is fixed if it is a number, and learned if it is a prior."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from scipy.special import betaln

from bayes_wreg._common import LOG_2PI, Array, number
from bayes_wreg._errors import Argument, InputError


@dataclass(frozen=True)
class Prior:
    """The base of all priors. One in place of a number makes that number a hyperparameter.

    The families and their arguments are named as in PyMC.

    Examples
    --------
    >>> bw.Noise(extra_sd=bw.HalfNormal(2)).extra_sd
    HalfNormal(sigma=2.0)
    """

    _proper: ClassVar[bool] = True
    """Whether its density integrates to 1."""
    _positive: ClassVar[bool] = True
    """Whether it allows positive values only."""
    _bounded: ClassVar[bool] = False
    """Whether it ends at two bounds."""
    _heavy: ClassVar[bool] = False
    """Whether its upper tail falls off as a power, so that the posterior may lack moments."""
    _of_correlations: ClassVar[bool] = False
    """Whether it is a prior on a correlation matrix, and not on one number."""
    _moves_estimate: ClassVar[bool] = True
    """Whether it counts when an equation's parameter is optimised. Otherwise it only says where to search."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name = f"{type(self).__name__}'s {field.name}"
            value = number(getattr(self, field.name), name, above=None if field.name == "mu" else 0)
            object.__setattr__(self, field.name, value)

    def _log_density(self, x: Array) -> Array:
        """The log density at each x. It must accept complex x, by which it is differentiated."""
        raise NotImplementedError

    def _typical(self) -> float | None:
        """A value in its bulk, if it has one."""
        return None

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        raise NotImplementedError


def _log_normal_density(x: Array, mu: float, sigma: float) -> Array:
    return -0.5 * (((x - mu) / sigma) ** 2 + LOG_2PI) - math.log(sigma)


def _log_gamma_density(x: Array, alpha: float, beta: float) -> Array:
    return alpha * math.log(beta) - math.lgamma(alpha) + (alpha - 1) * np.log(x) - beta * x


@dataclass(frozen=True)
class Normal(Prior):
    """The normal prior, for a hyperparameter that can be negative, such as `scale_slope`.

    Parameters
    ----------
    mu, sigma
        The mean and the sd.
    """

    mu: float = 0.0
    sigma: float = 1.0
    _positive = False

    def _log_density(self, x: Array) -> Array:
        return _log_normal_density(x, self.mu, self.sigma)

    def _typical(self) -> float:
        return self.mu

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return rng.normal(self.mu, self.sigma, size)


@dataclass(frozen=True)
class HalfNormal(Prior):
    """The positive half of a normal centred on zero.

    Parameters
    ----------
    sigma
        The sd of the whole normal. 95% of the mass lies below 1.96 `sigma`.
    """

    sigma: float = 1.0

    def _log_density(self, x: Array) -> Array:
        return _log_normal_density(x, 0.0, self.sigma) + math.log(2)

    def _typical(self) -> float:
        return self.sigma

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return np.abs(rng.normal(0, self.sigma, size))


@dataclass(frozen=True)
class HalfCauchy(Prior):
    """The positive half of a Cauchy centred on zero. It has no mean, so with few rows the posterior may lack moments.

    Parameters
    ----------
    beta
        The scale, which is also the median.
    """

    beta: float
    _heavy = True

    def _log_density(self, x: Array) -> Array:
        return math.log(2 / (math.pi * self.beta)) - np.log1p((x / self.beta) ** 2)

    def _typical(self) -> float:
        return self.beta

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self.beta * np.abs(rng.standard_cauchy(size))


@dataclass(frozen=True)
class HalfStudentT(Prior):
    """The positive half of a Student's t with `nu` degrees of freedom and scale `sigma`."""

    nu: float
    sigma: float = 1.0
    _heavy = True

    def _log_density(self, x: Array) -> Array:
        constant = math.log(2 / self.sigma) - math.log(self.nu) / 2 - betaln(self.nu / 2, 0.5)
        return constant - (self.nu + 1) / 2 * np.log1p((x / self.sigma) ** 2 / self.nu)

    def _typical(self) -> float:
        return self.sigma

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self.sigma * np.abs(rng.standard_t(self.nu, size))


@dataclass(frozen=True)
class Exponential(Prior):
    """The exponential prior, with density ∝ exp(−lam · x).

    Parameters
    ----------
    lam
        The rate: one over the mean.
    """

    lam: float

    def _log_density(self, x: Array) -> Array:
        return math.log(self.lam) - self.lam * x

    def _typical(self) -> float:
        return 1 / self.lam

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return rng.exponential(1 / self.lam, size)


@dataclass(frozen=True)
class LogNormal(Prior):
    """The prior under which the logarithm is normal. It keeps a hyperparameter away from zero.

    Parameters
    ----------
    mu, sigma
        The mean and the sd of the natural logarithm. The median is exp(`mu`).
    """

    mu: float = 0.0
    sigma: float = 1.0

    def _log_density(self, x: Array) -> Array:
        return _log_normal_density(np.log(x), self.mu, self.sigma) - np.log(x)

    def _typical(self) -> float:
        return math.exp(self.mu)

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return rng.lognormal(self.mu, self.sigma, size)


@dataclass(frozen=True)
class Gamma(Prior):
    """The gamma prior, with density ∝ x^(alpha − 1) exp(−beta · x).

    Parameters
    ----------
    alpha, beta
        The shape and the rate. The mean is alpha / beta.
    """

    alpha: float
    beta: float

    def _log_density(self, x: Array) -> Array:
        return _log_gamma_density(x, self.alpha, self.beta)

    def _typical(self) -> float:
        return self.alpha / self.beta

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return rng.gamma(self.alpha, 1 / self.beta, size)


@dataclass(frozen=True)
class InverseGamma(Prior):
    """The prior under which the reciprocal is `Gamma`.

    Parameters
    ----------
    alpha, beta
        The shape and the rate of that gamma.
    """

    alpha: float
    beta: float
    _heavy = True

    def _log_density(self, x: Array) -> Array:
        return _log_gamma_density(1 / x, self.alpha, self.beta) - 2 * np.log(x)

    def _typical(self) -> float:
        return self.beta / self.alpha

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self.beta / rng.gamma(self.alpha, 1, size)


@dataclass(frozen=True)
class Flat(Prior):
    """Constant density over all values that the argument can take. Improper."""

    _proper = False
    _positive = False
    _heavy = True

    def _log_density(self, x: Array) -> Array:
        return np.zeros_like(x)


@dataclass(frozen=True)
class LogFlat(Prior):
    """Density 1/value, which is flat in the logarithm. Improper."""

    _proper = False
    _heavy = True

    def _log_density(self, x: Array) -> Array:
        return -np.log(x)


@dataclass(frozen=True)
class Auto(Prior):
    """A weakly informative proper prior, scaled to the data at `fit`. `post.model` shows what it became.

    Notes
    -----
    Let r be the sd of y about the fixed terms, or the median stated error s if that is larger. Limits count through
    their probabilities. For an equation, r is the sd about its least-squares curve, or that of y itself if over 30 rows
    are left to spare. Let "the upper limit" of an sd be its one-sided 90% confidence limit, which is near the sd unless
    few rows are left to spare. Then `Auto()` becomes:

    - `scale`: `HalfNormal` of the upper limit of the residuals' sd, in units of the stated errors, and of at least 1
      where errors are stated. Of several noise groups, the noisiest counts. It is 4.5 times wider where `scale_slope`
      is learned.
    - `extra_sd`: `HalfNormal` of the upper limit of √(r² − s²), and of at least r.
    - `relative_sd`: `HalfNormal(0.5)`.
    - `group_sd`: `HalfNormal(2 r / sd(column))` for a slope, with 1 for the sd of an indicator. For an intercept it is
      `HalfNormal(2 r (1 + Σ |mean| / sd))`, where the sum runs over the columns of the slopes. For a pooled
      parameter it is `HalfNormal(1)` on a logarithm, and otherwise `HalfNormal` of its prior's sd. For a pooled
      coefficient it is `HalfNormal(2 r c)`, where c converts from the units of y to the coefficient's.
    - `amplitude`: `HalfNormal(r)`, and wider for a `Linear` or `Polynomial` kernel on inputs smaller than 1. It is
      refused for two amplitudes that multiply.
    - `prior_sd`: `LogNormal(log c, 2)`, where c is r over the rms length of a row of the term's columns. They are
      centred if the formula's intercept is flat.
    - `prior_precision`: the same prior, on 1/sd²: `LogNormal(−2 log c, 4)`.
    - `scale_slope`: `Normal(0, 3 / range)` for each covariate.
    - `dof`: `Gamma(2, 0.1)`.
    - `lengthscale`: `LogNormal(log(d/2), 1)`, where d is the inputs' rms distance from their centre. For `Periodic` it
      is `LogNormal(0, 1)`.
    - `period`, `offset`: refused.

    Rows with over 30 times the median error do not count in r, c or d.
    """


def require_unbounded(prior: Prior, argument: str) -> Prior:
    """Refuse a range, for anything but a parameter of an equation."""
    if prior._bounded:
        fault = f"{argument} cannot take {prior!r}: a range is for the parameters of an equation."
        raise InputError(fault, cure="Use a prior without hard ends, such as bw.LogNormal.", argument=argument)
    return prior


def positive_parameter(value: Any, argument: str, *, zero: bool = False) -> float | Prior:
    """A positive number (or zero, if allowed), or a prior that can stand for one."""
    if isinstance(value, type) and issubclass(value, Prior):
        raise InputError(
            Argument(argument), f" was given the class {value.__name__}.", cure=f"Call it: bw.{value.__name__}(...)."
        )
    if isinstance(value, Normal):
        raise InputError(
            Argument(argument),
            f" cannot be negative, but {value!r} has support on negative values.",
            cure="Use bw.HalfNormal, bw.LogNormal or bw.Gamma.",
        )
    if isinstance(value, Prior):
        require_unbounded(value, argument)
        if value._of_correlations:
            raise InputError(
                Argument(argument), f" cannot take {value!r}, a prior on correlations.", cure="Use bw.HalfNormal, say."
            )
        return value
    return number(value, argument, at_least=0) if zero else number(value, argument, above=0)


def is_list(value: Any) -> bool:
    """Whether `value` holds one entry per input rather than a single one."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_learned(value: Any) -> bool:
    """Whether `value` is a prior, or a list with a prior in it."""
    return any(isinstance(entry, Prior) for entry in (value if isinstance(value, tuple) else (value,)))
