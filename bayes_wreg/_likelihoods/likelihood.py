"""The likelihood: how the hyperparameters turn stated errors into the noise, and each row's density."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from bayes_wreg._common import LOG_2PI, Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._linalg.covariance import ByCovariance
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values, filled, or_one


def log_gaussian(logdet: Any, chi2: Any, dof: Any) -> Any:
    """The log density of a Gaussian in `dof` dimensions, from its covariance's log determinant and χ²."""
    return -0.5 * (logdet + chi2 + dof * LOG_2PI)


def log_normal(residual: Array, variance: Array) -> Array:
    return log_gaussian(np.log(variance), residual**2 / variance, 1)


def _noise_parameters(noise: Noise, data: Observations | Summaries, alone: bool) -> tuple[Parameter, ...]:
    stated, found = data.noise, []
    slopes = noise._slopes(stated)
    # A slope on a covariate far from zero, such as a year, is offset by an extreme scale.
    traits = {"sd_power": 1, "of_noise": True, "farthest": 650.0 if noise._has_slope else Parameter.farthest}
    for name in ("scale", "extra_sd"):
        if not is_learned(prior := getattr(noise, name)):
            continue
        unit: Any
        if isinstance(data, Summaries):
            unit = [or_one(np.sqrt(group.gram.hi[-1, -1] / group.n_rows)) for group in data.groups]
        else:
            unit = or_one(data.y.std() or abs(data.y[0]))
            unit /= or_one(np.sqrt(stated.row_variance.mean())) if name == "scale" else 1
        given = (prior,) * len(stated.labels) or prior
        vanishes = name == "scale" and alone and not noise._has_extra
        found.append(
            Parameter.of(name, given, unit, "noise_group", stated.labels, levels_off_at_zero=not vanishes, **traits)
        )
    if stated.covariates is not None and is_learned(slopes):
        unit = [1 / or_one(column.std() or abs(column[0])) for column in stated.covariates.T]
        found.append(Parameter.of("scale_slope", slopes, unit, "noise_covariate", stated.covariate_names, signed=True))
    return tuple(found)


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """A noise model over the `stated` errors of some rows. `of` moves it to other rows."""

    title: ClassVar[str]
    spread: ClassVar[str] = "sd"
    """What the root of `variance` is called."""

    noise: Noise
    stated: StatedNoise
    parameters: tuple[Parameter, ...]

    @classmethod
    def on(cls, noise: Noise, data: Observations | Summaries, alone: bool) -> Self:
        """`alone` says that no term keeps the rows' covariance invertible as the noise goes to zero."""
        return cls(noise, data.noise, _noise_parameters(noise, data, alone))

    def of(self, stated: StatedNoise) -> Self:
        if stated.argument is None:
            stated = replace(stated, values=np.full(len(stated.values), self.noise._unstated_sd))
        return replace(self, stated=stated)

    @property
    def is_learned(self) -> bool:
        """Whether the size of the noise is."""
        return any(map(is_learned, (self.noise.scale, self.noise.extra_sd, self.noise.scale_slope)))

    def scaling(self, values: Values, xp: Any = np) -> tuple[Any, Any]:
        """The factor on each row's stated sd, and its extra sd. Both broadcast to (…, N)."""
        stated = self.stated

        def per_row(name: str) -> Any:
            if name not in values:
                return getattr(self.noise, name)
            return values[name][..., None] if stated.groups is None else values[name][..., stated.groups]

        factor = per_row("scale")
        if stated.covariates is not None:
            slopes = filled(self.noise._slopes(stated), values.get("scale_slope"))
            slope = xp.stack([entry + 0 * sum(slopes) for entry in slopes], axis=-1)
            factor = factor * xp.exp(slope @ stated.covariates.T)
        return factor, per_row("extra_sd")

    def variance(self, values: Values) -> Array:
        """Each row's variance, or with heavier tails its squared scale. It broadcasts to (…, N)."""
        return self.stated.covariance.variance(*self.scaling(values))

    def precision(self, values: Values) -> Precision:
        """G at one point, with any per-row unknowns left out."""
        try:
            return self.stated.covariance.precision(*self.scaling(values))
        except np.linalg.LinAlgError:
            raise InputError(
                "The noise covariance is singular in float64, even with extra_sd added.",
                cure="Use a larger extra_sd.",
                argument=self.stated.argument,
            ) from None

    def pullback(self, values: Values, by: ByCovariance) -> dict[str, Array]:
        """The derivative of the log marginal by each parameter of the noise's size."""
        stated, gradient = self.stated, {}
        by_factor, by_extra = stated.covariance.pullback(*self.scaling(values), by)
        for name, by_row in (("scale", by_factor), ("extra_sd", by_extra)):
            if name in values and stated.groups is not None:
                sums = [np.bincount(stated.groups, row, len(stated.labels)) for row in np.atleast_2d(by_row)]
                gradient[name] = np.reshape(sums, values[name].shape) / values[name]
            elif name in values:
                gradient[name] = by_row.sum(axis=-1) / values[name]
        if "scale_slope" in values:
            learned = [isinstance(slope, Prior) for slope in self.noise._slopes(stated)]
            gradient["scale_slope"] = (by_factor @ stated.covariates)[..., learned]
        return gradient

    def summarize(self, data: Observations) -> Summaries:
        """Reduce the rows, where the noise `_only_scale_varies`. A learned scale is taken as 1."""
        self.stated.require_independent("so they cannot be summarized", "Fit all the rows in memory.")
        unit = {"scale": np.ones(len(self.stated.labels) or ())} if is_learned(self.noise.scale) else {}
        return Summaries.of(data, self.precision(unit).diagonal)

    def over_summaries(self) -> Self:
        """The likelihood of one row per summary, whose precision is the factor on all the precisions in it."""
        count, labels = len(self.stated.labels) or 1, self.stated.labels
        stated = StatedNoise(None, np.ones(count), np.arange(count) if labels else None, labels)
        return replace(self, noise=Noise(scale=self.noise.scale if is_learned(self.noise.scale) else 1), stated=stated)

    @abstractmethod
    def require_gaussian(self, what: str, cure: str = "") -> None:
        """Refuse something called `what`, which has a closed form only under Gaussian noise."""

    @abstractmethod
    def log_density(self, values: Values, residuals: Array) -> Array:
        """(B, N): each row's, given the mean. Where rows correlate it is conditional on the others."""

    @abstractmethod
    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """(size, N): the noise of new measurements, for a batch of `size` points."""

    def describe(self) -> str:
        """What the heading of a fit puts before its method."""
        return ""

    def given_inputs(
        self, values: Values, w: Array, population_mean: Array | None, rows: slice = slice(None)
    ) -> tuple[Values, Array | float]:
        """For draws at some fitted rows: `values`, and the shift of y's mean, given the inputs as measured."""
        return values, 0.0

    def require_bounded(self, data: Observations, flat: Array) -> None:
        """Refuse rows that identify the `flat` coefficients only if taken at face value."""
        return

    def coefficient_order(self, data: Any, flat: Array) -> float:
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


class Gaussian(Likelihood):
    title = "Gaussian noise"

    def require_gaussian(self, what: str, cure: str = "") -> None:
        return

    def log_density(self, values: Values, residuals: Array) -> Array:
        return log_normal(*self.stated.covariance.given_others(*self.scaling(values), residuals))

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return self.stated.covariance.draw(*self.scaling(values), size, rng)


class Augmented(Likelihood):
    """A likelihood that is Gaussian only given an unknown for each row, which must then be sampled."""

    def require_gaussian(self, what: str, cure: str = "") -> None:
        raise InputError(f"{what} has no closed form under {self.title}.", cure=cure or self.instead)

    instead: ClassVar[str]
    """What to use where there is no closed form."""

    @abstractmethod
    def log_cdf(self, values: Values, residuals: Array) -> Array:
        """(B, N): the log of the chance of a lower residual. The noise is symmetric."""

    @abstractmethod
    def impute(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """The rows' precisions (B, N) under drawn unknowns (expected ones without `rng`), and their mean weights."""
