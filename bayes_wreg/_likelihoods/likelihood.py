"""The row likelihood: the size of each row's noise, and the shape of its distribution.

The size is the same for every kind: the stated error times `scale`, with `extra_sd` added in quadrature. A kind gives
the shape, by a row's density and cdf, and says how to `complete` the rows so that they are Gaussian. So the noise must
be a symmetric scale mixture of normals, as Student's t and Laplace's distribution are.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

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


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """A noise model over the `stated` errors of some rows. `of` moves it to other rows.

    The noise is symmetric about zero. `values` hold the hyperparameters by name, for one point or for a batch of B.
    """

    is_gaussian: ClassVar[bool] = False
    """Whether the rows are Gaussian as they stand, so that nothing needs completing."""

    noise: Noise
    stated: StatedNoise
    parameters: tuple[Parameter, ...]

    def of(self, stated: StatedNoise) -> Likelihood:
        """The same noise model, over other rows."""
        if stated.argument is None:
            stated = replace(stated, values=np.full(len(stated.values), self.noise._unstated_sd))
        return replace(self, stated=stated)

    # The size of the noise.

    @property
    def is_learned(self) -> bool:
        """Whether the size of the noise is."""
        return any(map(is_learned, (self.noise.scale, self.noise.extra_sd, self.noise.scale_slope)))

    def scaling(self, values: Values, xp: Any = np) -> tuple[Any, Any]:
        """The factor on each row's stated sd, and its extra sd. Both broadcast to (…, N)."""
        stated = self.stated

        def per_row(name: str) -> Any:
            # `values` may hold the same name for another noise model, as after `Problem.given_rows`.
            if name not in values or not is_learned(getattr(self.noise, name)):
                return getattr(self.noise, name)
            return values[name][..., None] if stated.groups is None else values[name][..., stated.groups]

        factor = per_row("scale")
        if stated.covariates is not None:
            slopes = filled(self.noise._slopes(stated), values.get("scale_slope"))
            zero = 0 * sum(slopes)  # It gives a fixed slope the batch's shape.
            slope_vector = xp.stack([slope + zero for slope in slopes], axis=-1)
            factor = factor * xp.exp(slope_vector @ stated.covariates.T)
        return factor, per_row("extra_sd")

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
        by_log_factor, by_log_extra = stated.covariance.pullback(*self.scaling(values), by)

        gradient = {}
        for name, by_row in (("scale", by_log_factor), ("extra_sd", by_log_extra)):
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
        """What the heading of a fit puts before its method."""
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
