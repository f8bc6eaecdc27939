"""Rows with limits: given a measurement behind each, the closed form holds again with another y."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh

from bayes_wreg._common import Array
from bayes_wreg._gaussian.sufficient import Derivatives
from bayes_wreg._likelihoods.censored import Limits
from bayes_wreg._structures.reweighted import Conditionals, Reweighted

_LOOSE = 0.005


class CompletedConditionals(Conditionals):
    likelihood: Limits

    def impute(self, points: Array, residuals: Array, rng: np.random.Generator | None = None) -> tuple[Array, Array]:
        g, weights, filled = self.likelihood.complete(self.problem.split(points), residuals, rng)
        columns, y = self.data.rows[:, :-1], self.data.rows[:, -1] - residuals + filled
        forms = self.data.at(g).reshape(len(g), columns.shape[1] + 1, -1)
        forms[:, -1, :-1] = forms[:, :-1, -1] = (g * y) @ columns
        forms[:, -1, -1] = (g * y**2).sum(axis=1)
        return forms.reshape(len(g), -1), weights

    def loose_directions(self, point: Array) -> tuple[Array, Array]:
        """The directions (L, D) in which hardly anything but limits holds w, each one sd long were those measurements.

        The second result is how many times wider the posterior is in each without the limits.
        """
        values, size = self.problem.split(point[None]), len(self.frame.origin) + 1
        g = np.ones((2, len(self.data.rows))) / self.likelihood.variance(values)
        g[0, self.likelihood.limited] = 0
        forms = self.data.at(g) + self.prior.multipliers(values, 1)[0] @ self.prior.forms
        shares, axes = eigh(*forms.reshape(2, size, size)[:, :-1, :-1])
        return axes.T[shares < _LOOSE], shares[shares < _LOOSE].clip(1e-14) ** -0.5


class Completed(Reweighted):
    """Its marginal takes each limit for a measurement, but without that measurement's factor 1/sd.

    As the noise grows a limit's likelihood levels off, and so this marginal has the true one's tails.
    """

    def conditionals(self, point: Array) -> CompletedConditionals:
        return CompletedConditionals(self.problem, self.frame_at(point))

    def _variance(self, points: Array) -> tuple[Array, Array]:
        """Of each row, (B, N), and the positions of the limits."""
        likelihood = self.problem.likelihood
        assert isinstance(likelihood, Limits)
        return likelihood.variance(self.problem.split(points)) * np.ones((len(points), 1)), likelihood.limited

    def log_marginal(self, points: Array) -> Array:
        variance, limited = self._variance(points)
        return super().log_marginal(points) + np.log(variance[:, limited]).sum(axis=1) / 2

    def gradient(self, points: Array) -> tuple[Array, Array]:
        (found, gradient), (variance, limited) = super().gradient(points), self._variance(points)
        by = Derivatives(np.zeros(variance.shape), np.zeros((len(points), len(self.problem.coefficients.mean))))
        by.by_variance[:, limited] = 0.5 / variance[:, limited]
        return found + np.log(variance[:, limited]).sum(axis=1) / 2, gradient + self.problem.gradient(points, by)
