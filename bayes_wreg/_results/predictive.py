"""The posterior of the coefficients, of the curve, and of new measurements: a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._inference.mixture import Mixture
from bayes_wreg._inference.tails import MARGIN, PROBE_GAP
from bayes_wreg._parts.priors import is_learned
from bayes_wreg._parts.specification import Specification
from bayes_wreg._results.distribution import Distribution, weighted_covariance
from bayes_wreg._solvers.base import COEFFICIENTS, Query

_MOST_MOMENTS = 2**23
_MULTIPLIERS = 8
"""How many values of a Student-t's multiplier each draw is paired with, for intervals."""


def curve_query(spec: Specification, data: Observations) -> Query:
    return Query(data.X, None if spec.kernel is None else data.kernel_inputs)


def draw_noise(spec: Specification, stated: StatedNoise, points: Array, rng: np.random.Generator) -> Array:
    """One draw of the rows' noise at each of `points`."""
    values = spec.split(points)
    z = rng.standard_normal((len(points), len(stated.values)))
    if stated.is_full:
        factor, extra_sd = spec.noise_terms(values, stated)
        sd = np.sqrt(np.where(stated.row_variance > 0, stated.row_variance, 1.0))
        eigenvalues, axes = np.linalg.eigh(stated.variance / np.outer(sd, sd))
        correlated = sd * ((z * np.sqrt(eigenvalues.clip(0))) @ axes.T)
        return factor * correlated + extra_sd * rng.standard_normal(z.shape)
    if (dof := spec.dof(values)) is not None:
        z = rng.standard_t(np.asarray(dof)[..., None], z.shape)
    return np.sqrt(spec.noise_variance(values, stated)) * z


def mixture_quantile(weights: Array, mean: Array, sd: Array, level: float) -> Array:
    """The quantile of each of M mixtures of Gaussians, with means and sds (B, M)."""
    each = mean + ndtri(level) * sd
    low, high = each.min(axis=0), each.max(axis=0)
    if not len(open_ := np.flatnonzero(high - low > 1e-14 * np.abs(low))):
        return low
    from scipy.optimize.elementwise import find_root

    def excess(x: Array, columns: Array) -> Array:
        with np.errstate(over="ignore"):
            below = weights @ ndtr((x - mean[:, columns]) / np.maximum(sd[:, columns], 1e-300))
        # On the probit scale the function is nearly straight, so the root takes few steps.
        return ndtri(below.clip(1e-300, 1 - 1e-16)) - ndtri(level)

    found = find_root(excess, (low[open_], high[open_]), args=(open_,), tolerances={"fatol": 1e-12})
    low[open_] = np.where(np.isnan(found.x), low[open_], found.x)
    return low


class Predictive(Distribution):
    """The coefficients if `at` is None, else the curve at those rows, with their noise if `observed`."""

    def __init__(self, mixture: Mixture, at: Observations | None = None, observed: bool = False) -> None:
        self._mixture, self._at, self._spec = mixture, at, mixture.problem.spec
        self._noise = at.noise if at is not None and observed else None
        self._query = COEFFICIENTS if at is None else curve_query(self._spec, at)
        self._shape = (len(self._spec.prior.mean) if at is None else at.n_rows,)
        self._what = "the coefficients" if at is None else "these predictions"
        self._points = mixture.learned.points[mixture.active]
        self._dof: Any = None if self._noise is None else self._spec.dof(self._spec.split(self._points))

    def _verify(self) -> None:
        if self._at is not None:
            self._at.verify()

    def _noise_variance(self, points: Array, rows: slice) -> Array:
        """(B, M), or for Student-t noise the squared scale."""
        shape = (len(points), len(range(self._size)[rows]))
        if self._noise is None:
            return np.broadcast_to(0.0, shape)
        return np.broadcast_to(self._spec.noise_variance(self._spec.split(points), self._noise.rows_alone(rows)), shape)

    @cached_property
    def _all_moments(self) -> tuple[Array, Array]:
        self._verify()
        return self._mixture.moments(self._query, self._size)

    def _blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """The components' means, curve variances and noise variances, for as many values at a time as memory suits."""
        count = len(self._points)
        if self._at is None or count == 1 or count * self._size <= _MOST_MOMENTS:
            yield *self._all_moments, self._noise_variance(self._points, slice(None))
            return
        self._verify()
        for rows in slices(self._size, _MOST_MOMENTS // count):
            moments = self._mixture.moments(self._query.take(rows), rows.stop - rows.start)
            yield *moments, self._noise_variance(self._points, rows)

    def _gaussians(self) -> Iterator[tuple[Array, Array, Array]]:
        """Weights, means and variances of Gaussian components, with Student-t noise written as a mixture too."""
        weights = self._mixture.weights
        for mean, variance, noise in self._blocks():
            if self._dof is None:
                yield weights, mean, variance + noise
                continue
            count = len(weights) * _MULTIPLIERS
            levels = (np.random.default_rng(0).permutation(count) + 0.5) / count
            half = np.tile(np.broadcast_to(self._dof, weights.shape), _MULTIPLIERS) / 2
            multiplier = np.maximum(gammaincinv(half, levels) / half, 1e-100)[:, None]
            for part in slices(mean.shape[1], _MOST_MOMENTS // count):
                m, v, n = (np.tile(each[:, part], (_MULTIPLIERS, 1)) for each in (mean, variance, noise))
                yield np.full(count, 1 / count), m, v + n / multiplier

    @property
    def _tail_factor(self) -> Array:
        """(B, 1): a Student-t's variance over its squared scale. Where that does not exist, `_lacks` says so."""
        dof = np.broadcast_to(np.inf if self._dof is None else self._dof, len(self._points))[:, None]
        return 1 / np.where(dof > 2, 1 - 2 / dof, 1.0)

    @cached_property
    def _mean_and_sd(self) -> Array:
        weights, parts = self._mixture.weights, [np.empty((2, 0))]
        for mean, variance, noise in self._blocks():
            centre = mean[0] + weights @ (mean - mean[0])
            parts.append(
                np.array([centre, np.sqrt(weights @ (variance + self._tail_factor * noise + (mean - centre) ** 2))])
            )
        return np.hstack(parts)

    @cached_property
    def _mean(self) -> Array:
        if not self._mixture.learned.is_single:
            alone = self._at is None and self._mixture.batched  # Elsewhere the sds come at little further cost.
            return self._mixture.mean(self._query) if alone else self._mean_and_sd[0]
        self._verify()
        if self._at is not None and self._spec.kernel is not None:
            self._mixture.guard()
        return self._mixture.central.mean(self._query)

    @property
    def _sd(self) -> Array:
        return self._mean_and_sd[1]

    @cached_property
    def _cov(self) -> Array:
        self._verify()
        weights = self._mixture.weights
        covariance = self._mixture.within_covariance(self._query)
        if len(weights) > 1:
            covariance += weighted_covariance(self._all_moments[0], weights)
        if self._noise is not None and self._noise.is_full:
            for weight, point in zip(weights, self._points, strict=True):
                covariance += weight * self._spec.noise_variance(self._spec.split(point), self._noise)
        elif self._noise is not None:
            covariance += np.diag(weights @ (self._tail_factor * self._noise_variance(self._points, slice(None))))
        return covariance

    def _interval(self, tail: float) -> Array:
        parts = [np.empty((0, 2))]
        for weights, mean, variance in self._gaussians():
            sd = np.sqrt(variance)
            parts.append(
                np.column_stack(
                    [mixture_quantile(weights, mean, sd, tail), -mixture_quantile(weights, -mean, sd, tail)]
                )
            )
        return np.vstack(parts)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._verify()
        components = self._mixture.choose(size, rng)
        draws = self._mixture.draw(self._query, self._size, components, rng)
        if self._noise is not None:
            draws += draw_noise(self._spec, self._noise, self._mixture.learned.points[components], rng)
        return draws

    @cached_property
    def _orders(self) -> Array | None:
        """For each value, the order below which its moments exist; None if all of the first two do."""
        learned, every = self._mixture.learned, slice(None)
        heavy_noise = self._dof is not None and (is_learned(self._spec.noise.dof) or np.min(self._dof) <= 2)
        if not heavy_noise and (learned.probes is None or not len(learned.probes)):
            return None
        orders = np.full(self._size, np.inf)
        if heavy_noise:
            noisy = self._noise_variance(self._points[:1], every)[0] > 0
            orders[noisy] = 1.0 if np.min(self._dof) <= 1 else 2.0
        assert learned.probes is not None and learned.probe_orders is not None
        for pair, order in zip(learned.probes, learned.probe_orders, strict=True):
            curve = np.array([self._mixture.problem.solve(point).variance(self._query) for point in pair])
            near, far = curve + self._noise_variance(pair, every)
            # Along a tail a variance either levels off or grows as the square of the value, by exp(2·gap).
            grows = far > near * np.exp(PROBE_GAP)
            orders[grows] = np.minimum(orders[grows], order)
        return orders

    def _lacks(self, order: int) -> Array | None:
        return None if self._orders is None else self._orders <= order + MARGIN

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        """The standard errors of `mean` and `sd` that come from the learned values being draws."""
        chains = self._mixture.learned.chains
        mean, variance = self._all_moments
        variance = variance + self._tail_factor * self._noise_variance(self._points, slice(None))
        return draw_errors(mean, variance + (mean - self._mean) ** 2, self._sd, chains)


def draw_errors(first: Array, second: Array, sd: Array, chains: int) -> tuple[Array, Array]:
    """Standard errors of a mean and an sd, from each draw's contributions (B, M) to the mean and to the variance."""
    from arviz_stats.base import array_stats

    def error(terms: Array) -> Array:
        with np.errstate(all="ignore"):
            errors = array_stats.mcse(terms.reshape(chains, -1, terms.shape[1]), chain_axis=0, draw_axis=1)
        return np.where(np.ptp(terms, axis=0) > 0, errors, 0.0)

    return error(first), error(second) / (2 * np.maximum(sd, 1e-300))
