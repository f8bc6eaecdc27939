"""Limits: rows whose measurement is only known to lie below or above y. That measurement is the row's unknown.

A limit's margin is how far the curve lies on its allowed side. Its likelihood is F(margin), for the noise's cdf F.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._likelihoods.likelihood import (
    ADDED_VARIANCE,
    MEAN,
    Completed,
    Likelihood,
    PluggedIn,
    require_independent,
)
from bayes_wreg._likelihoods.wrapping import Wrapping
from bayes_wreg._priors.parameter import Values

_LEAST_CURVATURE = 1e-6
"""Of a limit that is easily met, so that Newton's method has a step where nothing else holds a coefficient."""
_UNMEASURED = 1e-9
"""A unit direction of the coefficients that moves the measured rows by less than this moves them only by rounding."""
_LEAST_GAIN = 1e-5
"""A smaller gain in the limits' margins, along a unit direction, is within the tolerance of the linear program."""


@dataclass(frozen=True, eq=False)
class Censored(Wrapping):
    """The noise of `inner`, on rows of which some are limits."""

    @classmethod
    def wrapping(cls, inner: Likelihood) -> Likelihood:
        """`inner` itself, if none of its rows is a limit."""
        if not len(inner.limited):
            return inner
        censored = cls.around(inner)
        require_independent(censored.title, inner.stated)
        return censored

    def of(self, stated: StatedNoise) -> Likelihood:
        return Censored.wrapping(self.inner.of(stated))

    @property
    def title(self) -> str:
        return f"{self.inner.title} with limits (below, above)"

    def describe(self) -> str:
        count = len(self.limited)
        return f"{count:,} {'limit' if count == 1 else 'limits'}, {self.inner.describe()}"

    @cached_property
    def _at_limits(self) -> Likelihood:
        """The inner noise, over the limits alone."""
        at_limits = self.inner.of(self.stated.rows_alone(self.limited))
        plugged_in = (np.take(part, self.limited) if np.ndim(part) else part for part in self.plugged_in)
        return replace(at_limits, plugged_in=PluggedIn(*plugged_in))

    @cached_property
    def _sides(self) -> Array:
        """A limit's residual times this is its margin: 1 where the measurement lies below y, and −1 where above."""
        assert self.stated.limits is not None
        return -1.0 * self.stated.limits[self.limited]

    def _values_at_limits(self, values: Values) -> Values:
        return {**values, **{key: values[key][..., self.limited] for key in (ADDED_VARIANCE, MEAN) if key in values}}

    def log_density(self, values: Values, residuals: Array) -> Array:
        log_density = self.inner.log_density(values, residuals)
        values = self._values_at_limits(values)
        log_density[..., self.limited] = self._at_limits.log_cdf(values, self._sides * residuals[..., self.limited])
        return log_density

    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> Completed:
        """Draw a measurement behind each limit, by inverting the cdf, and then the inner noise's own unknowns."""
        margins = self._sides * residuals[..., self.limited]
        log_chance = self._at_limits.log_cdf(self._values_at_limits(values), margins)
        if rng is None:
            return self._newton_step(values, residuals, margins, log_chance)

        noise = self._at_limits.quantile(values, log_chance - rng.standard_exponential(margins.shape))
        shifts = np.zeros(residuals.shape)
        # Where the chance underflows, the quantile falls short of the limit. The measurement then lies at the limit.
        shifts[..., self.limited] = self._sides * np.minimum(noise - margins, 0)
        return Completed(self.inner.complete(values, residuals + shifts, rng).multipliers, shifts)

    def _newton_step(self, values: Values, residuals: Array, margins: Array, log_chance: Array) -> Completed:
        """The measurement and precision whose Gaussian has the slope and curvature of each limit's log F."""
        multipliers = self.inner.complete(values, residuals, None).multipliers
        values = self._values_at_limits(values)
        scale = np.sqrt(self._at_limits.variance(values))
        z = margins / scale
        slope = scale * np.exp(self._at_limits.log_density(values, margins) - log_chance)

        # −(log F)″ is negative for a limit that is badly broken under heavy tails, and so has a floor.
        curvature = np.maximum(slope * (slope + z * multipliers[..., self.limited]), slope / (1 + np.abs(z)))
        curvature = curvature.clip(_LEAST_CURVATURE, 1)
        multipliers[..., self.limited] = curvature

        shifts = np.zeros(residuals.shape)
        shifts[..., self.limited] = -self._sides * (scale * slope / curvature + margins)
        return Completed(multipliers, shifts)

    def require_bounded(self, data: Observations, flat: Array) -> None:
        """Refuse flat coefficients that can run off in a direction that moves no measurement and breaks no limit."""
        if not flat.any():
            return
        X = data.dense_X[:, flat]
        basis, triangle = np.linalg.qr(X)  # In an orthonormal basis, the units and offsets of the columns drop out.
        measured = np.vstack([np.delete(basis, self.limited, axis=0), np.zeros((basis.shape[1],) * 2)])
        _, singular_values, axes = np.linalg.svd(measured, full_matrices=False)
        unmeasured = axes[singular_values < _UNMEASURED].T
        if not unmeasured.size:
            return

        from scipy.optimize import linprog

        gain_by_direction = -self._sides[:, None] * basis[self.limited] @ unmeasured
        no_loss = np.zeros(len(self.limited))
        step = linprog(-gain_by_direction.sum(axis=0), A_ub=-gain_by_direction, b_ub=no_loss, bounds=(-1, 1)).x
        if step is None:
            return
        gains = gain_by_direction @ step
        if gains.max() < _LEAST_GAIN:
            return

        moves = np.abs(np.linalg.lstsq(triangle, unmeasured @ step)[0]) * np.linalg.norm(X, axis=0)
        names = np.array(data.design.coef_names)[flat][moves > 1e-6 * moves.max()]
        raise InputError(
            f"The posterior is improper: nothing bounds {listed(names)} but the limits in ",
            Rows(data.rows[self.limited[gains > 1e-6 * gains.max()]]),
            ", which hold on one side only.",
            cure="Give a prior, such as prior_sd={name: 10}; merge that category with another; or add a measured row.",
            argument="below" if (self._sides > 0).any() else "above",
        )
