"""The row likelihood: the size of each row's noise, and the shape of its distribution.

The size is the same for every kind: the stated error times `scale`, with `extra_sd` and `relative_sd` times the mean
added in quadrature. A kind gives the shape, by a row's density and cdf, and says how to `complete` the rows so that
they are Gaussian. So the noise must be a symmetric scale mixture of normals, as Student's t and Laplace's
distribution are.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri_exp

from bayes_wreg._common import LOG_2PI, Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._linalg.covariance import ByCovariance
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values, filled

ADDED_VARIANCE = "variance from the mean"
"""The key, among the values, of a Gaussian variance that the mean adds to each row, as errors in x do."""
MEAN = "the mean of each row"
"""The key, among the values, of the mean that relative noise follows."""


def log_gaussian(logdet: Any, chi2: Any, dof: Any) -> Any:
    """The log density of a Gaussian in `dof` dimensions, from its covariance's log determinant and χ²."""
    return -0.5 * (logdet + chi2 + dof * LOG_2PI)


def log_normal(residual: Array, variance: Array) -> Array:
    """The log density of a normal with mean zero."""
    return log_gaussian(np.log(variance), residual**2 / variance, 1)


@dataclass(frozen=True)
class Completed:
    """The rows' unknowns, given which the noise is Gaussian, for a batch of B points.

    Attributes
    ----------
    multipliers
        (B, N): the factor λ on each row's precision.
    shifts
        (B, N): how far each row's measurement lies above its y. It is None where no row is a limit.
    """

    multipliers: Array
    shifts: Array | None = None

    def __getitem__(self, points: Any) -> Completed:
        return Completed(self.multipliers[points], None if self.shifts is None else self.shifts[points])

    def log_density(self, residuals: Array, variance: Array) -> Array:
        """(B,): that of the completed measurements, from the residuals of the stated y and the noise's variance."""
        completed = residuals if self.shifts is None else residuals + self.shifts
        return log_normal(completed, variance / self.multipliers).sum(axis=-1)

    def unshifted(self, residuals: Array) -> Array:
        """The residuals of y as it was stated, from those of the completed measurements."""
        return residuals if self.shifts is None else residuals - self.shifts


class PluggedIn(NamedTuple):
    """What stands in for each row's `MEAN` where the values lack it, and for what errors in x add to its variance."""

    mean: Array | float = 0.0
    added_variance: Array | float = 0.0


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """A noise model over the `stated` errors of some rows. `of` moves it to other rows.

    The noise is symmetric about zero. `values` hold the hyperparameters by name, for one point or for a batch of B.
    """

    noise: Noise
    stated: StatedNoise
    parameters: tuple[Parameter, ...]
    plugged_in: PluggedIn = field(default=PluggedIn(), kw_only=True)

    @property
    def follows_mean(self) -> bool:
        """Whether some of the noise is relative."""
        return self.noise.relative_sd != 0

    @property
    def has_exact_rows(self) -> bool:
        """Whether some rows have no noise at all."""
        return not (self.noise._adds_variance or self.stated.argument is None or self.stated.row_variance.all())

    @property
    def is_normal(self) -> bool:
        """Whether the rows are Gaussian given their mean, so that nothing needs completing."""
        return not (self.allows_outliers or len(self.limited))

    @property
    def is_gaussian(self) -> bool:
        """Whether their variance does not depend on that mean either."""
        return self.is_normal and not self.follows_mean

    def with_plugged_in(self, mean: Array | float, added_variance: Array | float = 0.0) -> Likelihood:
        """With these standing in, for its own rows."""
        return replace(self, plugged_in=PluggedIn(mean, added_variance))

    def of(self, stated: StatedNoise) -> Likelihood:
        """The same noise model, over other rows."""
        if stated.argument is None:
            stated = replace(stated, values=np.full(len(stated.values), self.noise._unstated_sd))
        mean = self.plugged_in.mean
        return replace(self, stated=stated, plugged_in=PluggedIn(float(np.median(mean) if np.ndim(mean) else mean)))

    # The size of the noise.

    @property
    def is_learned(self) -> bool:
        """Whether the size of the noise is."""
        return any(
            map(is_learned, (self.noise.scale, self.noise.extra_sd, self.noise.relative_sd, self.noise.scale_slope))
        )

    @property
    def has_one_factor(self) -> bool:
        """Whether the noise is the stated errors, times one factor for all the rows."""
        is_scaled_alike = not (self.noise._has_slope or self.stated.labels or self.stated.input_errors)
        return is_scaled_alike and not self.noise._adds_variance

    def _per_row(self, name: str, values: Values) -> Any:
        # `values` may hold the same name for another noise model, as after `Problem.given_rows`.
        if name not in values or not is_learned(getattr(self.noise, name)):
            return getattr(self.noise, name)
        return values[name][..., None] if self.stated.groups is None else values[name][..., self.stated.groups]

    def factor(self, values: Values, xp: Any = np) -> Any:
        """The factor on each row's stated sd. It broadcasts to (…, N)."""
        stated = self.stated
        factor = self._per_row("scale", values)
        if stated.covariates is None:
            return factor
        slopes = filled(self.noise._slopes(stated), values.get("scale_slope"))
        zero = 0 * sum(slopes)  # It gives a fixed slope the batch's shape.
        slope_vector = xp.stack([slope + zero for slope in slopes], axis=-1)
        return factor * xp.exp(slope_vector @ stated.covariates.T)

    def relative_sd(self, values: Values) -> Any:
        """Each row's. It broadcasts to (…, N)."""
        return self._per_row("relative_sd", values)

    def _further_variances(self, values: Values) -> dict[str, Any]:
        relative = self.relative_sd(values) * values.get(MEAN, self.plugged_in.mean)
        return {"extra_sd": self._per_row("extra_sd", values) ** 2, "relative_sd": relative**2}

    def scaling(self, values: Values, xp: Any = np) -> tuple[Any, Any]:
        """The factor on each row's stated sd, and the sd that is added to that. Both broadcast to (…, N).

        Any part of a stated error that goes with the errors in x is left out, since the mean accounts for it.
        """
        factor = self.factor(values, xp)
        errors = self.stated.input_errors
        if errors is not None and errors.corr is not None:
            factor = factor * np.sqrt(1 - np.sum(errors.corr**2, axis=1))
        if not (self.follows_mean or np.ndim(self.plugged_in.added_variance)):
            return factor, self._per_row("extra_sd", values)
        return factor, xp.sqrt(sum(self._further_variances(values).values()) + self.plugged_in.added_variance)

    def variance(self, values: Values) -> Array:
        """Each row's variance, or with heavier tails its squared scale. It broadcasts to (…, N)."""
        variance = self.stated.covariance.variance(*self.scaling(values))
        return variance + values[ADDED_VARIANCE] if ADDED_VARIANCE in values else variance

    def precision(self, values: Values) -> Precision:
        """G at one point, with every multiplier at 1."""
        try:
            return self.stated.covariance.precision(*self.scaling(values))
        except np.linalg.LinAlgError:
            raise InputError(
                "The noise covariance is singular in float64, even with extra_sd added.",
                cure="Use a larger extra_sd.",
                argument=self.stated.argument,
            ) from None

    def pullback(self, values: Values, by: ByCovariance) -> dict[str, Array]:
        """The derivative of the log marginal likelihood by each parameter of the noise's size."""
        stated = self.stated
        factor, further_sd = self.scaling(values)
        by_log_factor, by_log_further = stated.covariance.pullback(factor, further_sd, by)
        by_log_size = {"scale": by_log_factor}
        for name, variance in self._further_variances(values).items():
            if name in values:
                by_log_size[name] = by_log_further * variance / np.maximum(further_sd**2, 1e-300)

        gradient = {}
        for name, by_row in by_log_size.items():
            if name in values and stated.groups is not None:
                by_group = [np.bincount(stated.groups, row, len(stated.labels)) for row in np.atleast_2d(by_row)]
                gradient[name] = np.reshape(by_group, values[name].shape) / values[name]
            elif name in values:
                gradient[name] = by_row.sum(axis=-1) / values[name]

        if "scale_slope" in values:
            is_free = [isinstance(slope, Prior) for slope in self.noise._slopes(stated)]
            gradient["scale_slope"] = (by_log_factor @ stated.covariates)[..., is_free]
        return gradient

    def summarize(self, data: Observations) -> Summaries:
        """Reduce the rows, where the noise `_only_scale_varies`. A learned scale is taken as 1."""
        self.stated.require_independent("so they cannot be summarized", "Fit all the rows in memory.")
        unit = {"scale": np.ones(len(self.stated.labels) or ())} if is_learned(self.noise.scale) else {}
        return Summaries.of(data, self.precision(unit).diagonal)

    def over_summaries(self) -> Self:
        """The likelihood of one row per summary, whose precision is the factor on all the precisions in it."""
        labels = self.stated.labels
        count = len(labels) or 1
        stated = StatedNoise(None, np.ones(count), np.arange(count) if labels else None, labels)
        return replace(self, noise=Noise(scale=self.noise.scale if is_learned(self.noise.scale) else 1), stated=stated)

    # The shape of the noise, which each kind must give.

    @property
    @abstractmethod
    def title(self) -> str:
        """How a sentence that starts with it names it."""

    @abstractmethod
    def log_density(self, values: Values, residuals: Array) -> Array:
        """(B, N): each row's, given the mean. Where rows correlate it is conditional on the others."""

    @abstractmethod
    def log_cdf(self, values: Values, residuals: Array) -> Array:
        """(B, N): the log of the chance of a lower residual."""

    @abstractmethod
    def quantile(self, values: Values, log_p: Array) -> Array:
        """(B, N): the inverse of `log_cdf`."""

    @abstractmethod
    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """(size, N): the noise of new measurements, for a batch of `size` points."""

    @abstractmethod
    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> Completed:
        """Draw the rows' unknowns given the residuals. Without `rng`, give the working values of least squares."""

    def log_sf(self, values: Values, residuals: Array) -> Array:
        """(B, N): the log of the chance of a higher residual."""
        return self.log_cdf(values, -residuals)

    def normal_scores(self, values: Values, residuals: Array) -> Array:
        """(B, N): the standard normal values with the same cdf as the residuals."""
        return -np.sign(residuals) * ndtri_exp(self.log_cdf(values, -np.abs(residuals)))

    def working_precisions(self, values: Values, residuals: Array) -> Array:
        """(B, N): the curvature with which each row holds the curve, at these residuals."""
        return self.complete(values, residuals, None).multipliers / self.variance(values)

    # What follows suits Gaussian tails.

    def row_weights(self, values: Values, residuals: Array) -> Array:
        """(B, N): how far each row is trusted, as the mean of its multiplier."""
        return np.ones(residuals.shape)

    def describe(self) -> str:
        """What the heading of a fit says of it after the rows, with a comma at the end."""
        return ""

    @property
    def spread(self) -> str:
        """What the root of `variance` is called."""
        return "sd"

    @property
    def instead(self) -> str:
        """What to use where there is no closed form."""
        return "loo() scores such a fit, and bw.plots.residuals shows how each row agrees with the others."

    @property
    def allows_outliers(self) -> bool:
        """Whether a row can be discounted, so that each choice of rows to trust may be a mode of the posterior."""
        return False

    @cached_property
    def limited(self) -> Array:
        """The positions of the rows that are limits."""
        return np.flatnonzero(0 if self.stated.limits is None else self.stated.limits)

    def require_bounded(self, data: Observations, flat: Array) -> None:
        """Refuse rows that identify the `flat` coefficients only if taken at face value."""
        return

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        """The order below which the coefficients have moments, whatever the noise's tails."""
        return np.inf

    def variance_ratio(self, values: Values) -> Array | float:
        """The noise's true variance over `variance`, (B, 1), where the first exists."""
        return 1.0

    def moment_order(self, values: Values) -> float:
        """The order below which the noise has moments."""
        return np.inf

    def multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        """Factors on the weight and on the precision of `size` points, whose Gaussians then mix into the noise."""
        return np.ones(size), np.ones(size)

    def several_multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        """The same with shape (R, size): R for each point, where one would be too coarse."""
        shares, multipliers = self.multipliers(values, size)
        return shares[None], multipliers[None]


def require_independent(title: str, stated: StatedNoise, cure: str = "Give one error per row.") -> None:
    """Refuse a noise matrix, for the part called `title`, which gives each row an unknown of its own."""
    if not stated.covariance.uncorrelated.all():
        fault = f"{title} treats rows as independent, so it cannot take a full matrix as {stated.argument}."
        raise InputError(fault, cure=cure, argument=stated.argument)
