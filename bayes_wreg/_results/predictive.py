"""The posterior of the coefficients, of the curve, and of new measurements: a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, memory_limit, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._inference.tails import PROBE_GAP
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._results.distribution import Distribution, draw_errors, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.mapped import Affine, Mapped
from bayes_wreg._results.marginals import Marginals
from bayes_wreg._results.moments import curve_has_no_moment

_MOST_MOMENTS = 2**22


class Predictive(Distribution):
    """The values of `query`. `rows` are those that it was made from, and with `observed` their noise is added."""

    def __init__(
        self, fit: Fit, query: Query = COEFFICIENTS, rows: Observations | None = None, observed: bool = False
    ) -> None:
        self._fit, self._query, self._rows, self._shape = fit, query, rows, (fit.problem.size(query),)
        self._noise = fit.problem.likelihood.of(rows.noise) if rows is not None and observed else None
        self._what = "the coefficients" if query.X is None else "these predictions"
        self._labels = (fit.problem.data.design.coef_names,) if query.X is None else ()
        self._points = fit.learned.points[fit.active]
        self._values = fit.problem.split(self._points)

    @classmethod
    def at(cls, fit: Fit, rows: Observations, observed: bool = False) -> Predictive:
        """The curve at some rows."""
        return cls(fit, fit.problem.query(rows), rows, observed)

    def query_of(self, names: list[str]) -> Query:
        """Of some coefficients, or linearised parameters."""
        place = {name: index for index, name in enumerate((*(self.names or ()), *self._fit.linearised))}
        return Query(1.0 * (np.array([place[name] for name in names], int)[:, None] == np.arange(len(place))))

    def _rows_of(self, which: Array) -> Query:
        if self._query.X is None:
            return Query(1.0 * (which[:, None] == np.arange(self._size)))
        return self._query.take(which)

    def _take(self, which: Array) -> Distribution:
        if self._noise is not None or not self._query.is_combinable or self._query.X is None:
            return super()._take(which)
        self._verify()
        return Predictive(self._fit, self._rows_of(which))

    def _linear(self, A: Array) -> Distribution:
        self._verify()
        fit, noise, ones = self._fit, self._noise, np.ones(self._size)
        if (combinable := self._query.is_combinable) and noise is None:
            return Predictive(fit, self._query.combined(A))
        if isinstance(noise, Augmented):
            return super()._linear(A)

        def at(point: Array) -> Affine:
            own = (
                0 * ones if noise is None else noise.stated.covariance.compact(*noise.scaling(fit.problem.split(point)))
            )
            whole = Affine(ones, 0 * ones, own).then(A)
            return replace(whole, gain=np.ones(len(A))) if combinable else whole

        return Mapped(
            fit,
            self._query.combined(A) if combinable else self._query,
            at,
            lambda order: self._has_no_moment_in(A, order),
        )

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

    @property
    def _solves_again(self) -> bool:
        """Whether there are several blocks, each of which costs a solve of all the fitted rows at every point."""
        many = len(self._points) > 1 and len(self._points) * self._size > _MOST_MOMENTS
        return many and bool(self._query.inputs) and not self._fit.solver.batched

    def _blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """The components' means, curve variances and noise variances, for as many values at a time as memory suits."""
        count = len(self._points)
        if self._query.X is None or count == 1 or count * self._size <= _MOST_MOMENTS:
            yield *self._all_moments, self._noise_variance(self._points)
            return
        self._verify()
        most = max(_MOST_MOMENTS, int(memory_limit()) // 256) if self._solves_again else _MOST_MOMENTS
        for rows in slices(self._size, most // count):
            yield *self._fit.moments(self._query.take(rows)), self._noise_variance(self._points, rows)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        """Mixtures of Gaussians, with heavy-tailed noise written as one too."""
        shares, multipliers, start = *np.ones((2, 1, len(self._points))), 0
        if self._noise is not None:
            shares, multipliers = self._noise.several_multipliers(self._values, len(self._points))
        for mean, variance, noise in self._blocks():
            for part in slices(mean.shape[1], 2**18 // shares.size):
                total = variance[:, part] + noise[:, part] / multipliers[..., None]
                moments = np.tile(mean[:, part], (len(shares), 1)), total.reshape(shares.size, -1)
                yield (
                    start + np.arange(part.start, part.stop),
                    self._fit.marginals((shares * self._fit.weights).ravel(), *moments),
                )
            start += mean.shape[1]

    @property
    def _variance_ratio(self) -> Array | float:
        return 1.0 if self._noise is None else self._noise.variance_ratio(self._values)

    @cached_property
    def _mean_and_sd(self) -> Array:
        weights, parts = self._fit.weights, [np.empty((2, 0))]
        if self._solves_again:
            self._verify()
            centre, spread = self._fit.mean_and_variance(self._query)
            for rows in slices(self._size if self._noise is not None else 0, _MOST_MOMENTS // len(weights)):
                spread[rows] += weights @ (self._variance_ratio * self._noise_variance(self._points, rows))
            return np.array([centre, np.sqrt(spread)])
        for mean, variance, noise in self._blocks():
            centre = mean[0] + weights @ (mean - mean[0])
            spread = weights @ (variance + self._variance_ratio * noise + (mean - centre) ** 2)
            parts.append(np.array([centre, np.sqrt(spread)]))
        return np.hstack(parts)

    @cached_property
    def _mean(self) -> Array:
        fit = self._fit
        if fit.learned.is_single or (self._query.X is None and fit.solver.batched and not fit.problem.terms):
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

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._verify()
        components = self._fit.choose(size, rng)
        widening = self._fit.widening(size, rng)
        draws = self._fit.draw(self._query, components, rng, widening)
        if self._noise is not None:
            values = self._fit.problem.split(self._fit.learned.points[components])
            draws += widening * self._noise.draw(values, size, rng)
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

    def _has_no_moment(self, order: int) -> Array | None:
        few = len(self._points) * self._size <= _MOST_MOMENTS
        return curve_has_no_moment(
            self._fit, self._query, self._orders, order, (lambda: self._all_moments) if few else None
        )

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        if not self._fit.learned.chains:
            return super()._monte_carlo_error()
        mean, variance = self._all_moments
        variance = variance + self._variance_ratio * self._noise_variance(self._points)
        return draw_errors(mean, variance + (mean - self._mean) ** 2, self._sd, self._fit.learned.chains)
