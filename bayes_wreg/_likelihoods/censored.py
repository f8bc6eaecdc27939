"""Limits: rows whose measurement is only known to lie below or above y. That measurement is the row's unknown."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import log_ndtr, ndtri_exp, stdtr, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._likelihoods.likelihood import Augmented, Gaussian, log_normal
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._priors.parameter import Values

_LEAST_CURVATURE = 1e-6
"""Of a limit that is easily met, so that Newton's method has a step where nothing else holds a coefficient."""


class _GaussianRows(Augmented):
    """Independent Gaussian noise, for a likelihood whose rows have some other unknown."""

    def log_density(self, values: Values, residuals: Array) -> Array:
        return log_normal(residuals, self.variance(values))

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return log_ndtr(residuals / np.sqrt(self.variance(values)))

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return np.sqrt(self.variance(values)) * rng.standard_normal((size, len(self.stated.values)))

    def impute(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
        ones = np.ones(residuals.shape)
        return ones / self.variance(values), ones


class Limits(Augmented):
    """Adds limits to the symmetric noise of the next base class.

    A limit's margin z is how far the curve lies on its allowed side, over the noise's scale. Its likelihood is F(z).
    """

    instead = "loo() scores such a fit, and bw.plots.residuals shows how each row agrees with the others."

    @classmethod
    def on(cls, noise: Noise, data: Observations | Summaries, alone: bool) -> Self:
        if not data.noise.covariance.uncorrelated.all():
            raise InputError(
                f"{cls.title} treats rows as independent, so it cannot take a full matrix as {data.noise.argument}.",
                cure="Give one error per row.",
                argument=data.noise.argument,
            )
        # Only rows at face value, and more than can be fitted exactly, take the likelihood to zero with the noise.
        groups = np.zeros(data.n_rows, int) if data.noise.groups is None else data.noise.groups
        fewest = np.bincount(groups, data.noise.at_face_value).min()
        return super().on(noise, data, alone and bool(fewest > len(data.design.coef_names)))

    @abstractmethod
    def _log_standard_cdf(self, values: Values, z: Array) -> Array:
        """log F(z)."""

    @abstractmethod
    def _standard_quantile(self, values: Values, log_p: Array) -> Array:
        """Its inverse."""

    @cached_property
    def limited(self) -> Array:
        """The positions of the limits."""
        return np.flatnonzero(0 if self.stated.limits is None else self.stated.limits)

    def describe(self) -> str:
        count = len(self.limited)
        return f"{count:,} limit{'s' * (count > 1)}, " * bool(count) + super().describe()

    def _margins(self, values: Values, residuals: Array) -> tuple[Array, Array]:
        """Each limit's z, and the change in its residual that adds 1 to z."""
        assert self.stated.limits is not None
        unit = -self.stated.limits[self.limited] * np.sqrt(self.variance(values)[..., self.limited])
        return residuals[..., self.limited] / unit, unit

    def log_density(self, values: Values, residuals: Array) -> Array:
        found = super().log_density(values, residuals)  # type: ignore[safe-super]
        if len(self.limited):
            found[..., self.limited] = self._log_standard_cdf(values, self._margins(values, residuals)[0])
        return found

    def impute(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
        return self.complete(values, residuals, rng)[:2]

    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> tuple[Array, Array, Array]:
        """As `impute`, and the residuals with a drawn measurement in place of each limit.

        Without `rng`, the limits get the working precisions and residuals of Newton's method.
        """
        impute, rows = super().impute, self.limited  # type: ignore[safe-super]
        if not len(rows):
            return *impute(values, residuals, rng), residuals
        (z, unit), filled = self._margins(values, residuals), residuals.copy()
        log_chance = self._log_standard_cdf(values, z)
        if rng is not None:
            filled[..., rows] = unit * self._standard_quantile(values, log_chance - rng.standard_exponential(z.shape))
            return *impute(values, filled, rng), filled
        precisions, weights = impute(values, residuals, None)
        log_density = super().log_density(values, residuals)[..., rows]  # type: ignore[safe-super]
        slope = np.abs(unit) * np.exp(log_density - log_chance)
        # −(log F)″, which under heavy tails is negative for a limit that is badly broken.
        curvature = np.maximum(slope * (slope + z * weights[..., rows]), slope / (1 + np.abs(z)))
        curvature = curvature.clip(_LEAST_CURVATURE, 1)
        precisions[..., rows], filled[..., rows] = curvature / unit**2, -unit * slope / curvature
        return precisions, weights, filled

    def require_bounded(self, data: Observations, flat: Array) -> None:
        """Refuse flat coefficients that can run off in a direction that moves no measurement and breaks no limit."""
        if not (len(self.limited) and flat.any()):
            return
        assert self.stated.limits is not None
        X = data.dense_X[:, flat]
        # In an orthonormal basis, the units and offsets of the columns drop out.
        basis, triangle = np.linalg.qr(X)
        measured = np.vstack([np.delete(basis, self.limited, axis=0), np.zeros((basis.shape[1],) * 2)])
        _, sizes, axes = np.linalg.svd(measured, full_matrices=False)
        if not (free := axes[sizes < 1e-9].T).size:
            return
        from scipy.optimize import linprog

        gains = self.stated.limits[self.limited, None] * basis[self.limited] @ free
        step = linprog(-gains.sum(axis=0), A_ub=-gains, b_ub=np.zeros(len(gains)), bounds=(-1, 1)).x
        if step is None or (gain := gains @ step).max() < 1e-5:
            return
        moves = np.abs(np.linalg.lstsq(triangle, free @ step)[0]) * np.linalg.norm(X, axis=0)
        names = np.array(data.design.coef_names)[flat][moves > 1e-6 * moves.max()]
        raise InputError(
            f"The posterior is improper: nothing bounds {listed(names)} but the limits in ",
            Rows(data.rows[self.limited[gain > 1e-6 * gain.max()]]),
            ", which hold on one side only.",
            cure="Give a prior, such as prior_sd={name: 10}; merge that category with another; or add a measured row.",
            argument="below" if (self.stated.limits < 0).any() else "above",
        )


class Censored(Limits, _GaussianRows):
    title = "Gaussian noise with limits (below, above)"

    def of(self, stated: StatedNoise) -> Any:
        """New rows have no unknowns."""
        if stated.limits is None and stated.input_errors is None:
            return Gaussian(self.noise, stated, self.parameters)
        return super().of(stated)

    def _log_standard_cdf(self, values: Values, z: Array) -> Array:
        return log_ndtr(z)

    def _standard_quantile(self, values: Values, log_p: Array) -> Array:
        return ndtri_exp(log_p)


class CensoredT(Limits, StudentT):
    title = "Student-t noise (dof) with limits"

    def _log_standard_cdf(self, values: Values, z: Array) -> Array:
        return np.log(stdtr(self._per_row(values), z))

    def _standard_quantile(self, values: Values, log_p: Array) -> Array:
        return stdtrit(self._per_row(values), np.exp(log_p))
