"""The posterior of the coefficients, of the curve, and of new measurements: a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._inference.tails import MARGIN, PROBE_GAP
from bayes_wreg._parts.query import COEFFICIENTS, Query
from bayes_wreg._results.distribution import Distribution, draw_errors, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.marginals import GaussianMixtures

_MOST_MOMENTS = 2**22


class Predictive(Distribution):
    """The values of `query`. `rows` are those that it was made from, and with `observed` their noise is added."""

    def __init__(
        self, fit: Fit, query: Query = COEFFICIENTS, rows: Observations | None = None, observed: bool = False
    ) -> None:
        self._fit, self._query, self._rows, self._shape = fit, query, rows, (fit.problem.size(query),)
        self._noise = fit.problem.likelihood.of(rows.noise) if rows is not None and observed else None
        self._what = "the coefficients" if query.X is None else "these predictions"
        self._points = fit.learned.points[fit.active]
        self._values = fit.problem.split(self._points)

    @classmethod
    def at(cls, fit: Fit, rows: Observations, observed: bool = False) -> Predictive:
        """The curve at some rows."""
        return cls(fit, fit.problem.query(rows), rows, observed)

    def _verify(self) -> None:
        if self._rows is not None:
            self._rows.verify()

    def _noise_variance(self, points: Array, rows: slice = slice(None)) -> Array:
        """(B, M), or under heavier tails the squared scale."""
        shape = (len(points), len(range(self._size)[rows]))
        if self._noise is None:
            return np.broadcast_to(0.0, shape)
        noise = self._noise.of(self._noise.stated.rows_alone(rows))
        return np.broadcast_to(noise.variance(self._fit.problem.split(points)), shape)

    @cached_property
    def _all_moments(self) -> tuple[Array, Array]:
        self._verify()
        return self._fit.moments(self._query)

    def _blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """The components' means, curve variances and noise variances, for as many values at a time as memory suits."""
        count = len(self._points)
        if self._query.X is None or count == 1 or count * self._size <= _MOST_MOMENTS:
            yield *self._all_moments, self._noise_variance(self._points)
            return
        self._verify()
        for rows in slices(self._size, _MOST_MOMENTS // count):
            yield *self._fit.moments(self._query.take(rows)), self._noise_variance(self._points, rows)

    def _gaussians(self) -> Iterator[tuple[Array, Array, Array]]:
        """Weights, means and variances of Gaussian components, with heavy-tailed noise written as a mixture too."""
        count = len(self._points)
        shares, multipliers = np.ones(1), np.ones((1, count))
        if self._noise is not None:
            shares, multipliers = self._noise.multipliers(self._values, count)
        weights = np.outer(shares, self._fit.weights).ravel()
        for mean, variance, noise in self._blocks():
            for part in slices(mean.shape[1], 2**19 // len(weights)):
                total = variance[:, part] + noise[:, part] / multipliers[..., None]
                yield weights, np.tile(mean[:, part], (len(multipliers), 1)), total.reshape(len(weights), -1)

    @property
    def _variance_ratio(self) -> Array | float:
        return 1.0 if self._noise is None else self._noise.variance_ratio(self._values)

    @cached_property
    def _mean_and_sd(self) -> Array:
        weights, parts = self._fit.weights, [np.empty((2, 0))]
        for mean, variance, noise in self._blocks():
            centre = mean[0] + weights @ (mean - mean[0])
            spread = weights @ (variance + self._variance_ratio * noise + (mean - centre) ** 2)
            parts.append(np.array([centre, np.sqrt(spread)]))
        return np.hstack(parts)

    @cached_property
    def _mean(self) -> Array:
        if self._fit.learned.is_single or (self._query.X is None and self._fit.solver.batched):
            self._verify()
            return self._fit.mean(self._query)
        return self._mean_and_sd[0]  # Here the sds come at little further cost.

    @property
    def _sd(self) -> Array:
        return self._mean_and_sd[1]

    @cached_property
    def _cov(self) -> Array:
        self._verify()
        weights, covariance = self._fit.weights, self._fit.within_covariance(self._query)
        if len(weights) > 1:
            covariance += weighted_covariance(self._all_moments[0], weights)
        if self._noise is not None:
            factor, extra_sd = (each * np.ones((len(weights), 1)) for each in self._noise.scaling(self._values))
            weights = (weights[:, None] * self._variance_ratio)[:, 0]
            self._noise.stated.covariance.add_mean_to(covariance, factor, extra_sd, weights)
        return covariance

    def _interval(self, tail: float) -> Array:
        parts = [np.empty((0, 2))]
        for weights, mean, variance in self._gaussians():
            marginals = GaussianMixtures(weights, mean.T.copy(), np.sqrt(variance).T.copy())
            parts.append(marginals.quantile(np.tile([tail, 1 - tail], (marginals.size, 1))))
        return np.vstack(parts)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._verify()
        components = self._fit.choose(size, rng)
        draws = self._fit.draw(self._query, components, rng)
        if self._noise is not None:
            draws += self._noise.draw(self._fit.problem.split(self._fit.learned.points[components]), size, rng)
        return draws

    @cached_property
    def _orders(self) -> Array:
        """For each value, the order below which its moments exist."""
        learned, orders = self._fit.learned, np.full(self._size, np.inf)
        if self._noise is not None:
            orders[self._noise_variance(self._points[:1])[0] > 0] = self._noise.moment_order(self._values)
        if learned.probes is None or learned.probe_orders is None:
            return orders
        for pair, order in zip(learned.probes, learned.probe_orders, strict=True):
            curve = np.array([self._fit.solver.solve(point).variance(self._query) for point in pair])
            near, far = curve + self._noise_variance(pair)
            # Along a tail a variance either levels off or grows as the square of the value, by exp(2·gap).
            grows = far > near * np.exp(PROBE_GAP)
            orders[grows] = np.minimum(orders[grows], order)
        return orders

    def _lacks(self, order: int) -> Array | None:
        return self._orders <= order + MARGIN

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        if not self._fit.learned.chains:
            return super()._monte_carlo_error()
        mean, variance = self._all_moments
        variance = variance + self._variance_ratio * self._noise_variance(self._points)
        return draw_errors(mean, variance + (mean - self._mean) ** 2, self._sd, self._fit.learned.chains)
