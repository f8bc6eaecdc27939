"""Values that are linear in a fit's curve within each component, and so are still a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, require_memory
from bayes_wreg._problem.query import Query
from bayes_wreg._results.distribution import Distribution, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.marginals import Marginals


def _times(matrix: Array, right: Array) -> Array:
    """`matrix @ right`, where a vector stands for a diagonal matrix."""
    return matrix @ right if matrix.ndim == 2 else (matrix * right.T).T


@dataclass(frozen=True, eq=False)
class Affine:
    """gain @ curve + shift + N(0, noise). Where `gain` or `noise` is a vector, it is a diagonal."""

    gain: Array
    shift: Array
    noise: Array

    def then(self, A: Array) -> Affine:
        return Affine(_times(self.gain.T, A.T).T, A @ self.shift, A @ _times(self.noise, A.T))

    def covariance(self, of_curve: Array) -> Array:
        noise = self.noise if self.noise.ndim == 2 else np.diag(self.noise)
        return _times(self.gain, _times(self.gain, of_curve).T) + noise

    def draw(self, curves: Array, rng: np.random.Generator) -> Array:
        values, axes = np.linalg.eigh(self.noise) if self.noise.ndim == 2 else (self.noise, np.ones(len(self.noise)))
        z = np.sqrt(values.clip(0)) * rng.standard_normal((len(curves), len(values)))
        return (_times(self.gain, curves.T) + _times(axes, z.T)).T + self.shift


class Mapped(Distribution):
    """The values of `query` under the map that `at` gives for each point. See also `Distribution._has_no_moment`."""

    def __init__(
        self, fit: Fit, query: Query, at: Callable[[Array], Affine], lacks: Callable[[int], Array | None]
    ) -> None:
        self._fit, self._query, self._at, self._lacking = fit, query, at, lacks
        central = at(fit.learned.centre)
        self._shape, self._is_diagonal = central.shift.shape, central.gain.ndim == 1

    def _has_no_moment(self, order: int) -> Array | None:
        return self._lacking(order)

    def _components(self) -> Iterator[tuple[int, Array, Array]]:
        for position, mean, covariance in self._fit.each(self._query):
            affine = self._at(self._fit.learned.points[self._fit.active[position]])
            yield position, _times(affine.gain, mean) + affine.shift, affine.covariance(covariance)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        fit = self._fit
        require_memory(5.0 * len(fit.active) * self._size, f"A mixture of {self._size:,} values", "Fit fewer draws.")
        if self._is_diagonal:
            means, variances = fit.moments(self._query)
            for mean, variance, affine in zip(
                means, variances, map(self._at, fit.learned.points[fit.active]), strict=True
            ):
                noise = affine.noise if affine.noise.ndim == 1 else affine.noise.diagonal().clip(0)
                mean[:], variance[:] = affine.gain * mean + affine.shift, affine.gain**2 * variance + noise
            return means, variances
        means, variances = np.empty((2, len(fit.active), self._size))
        for position, mean, covariance in self._components():
            means[position], variances[position] = mean, covariance.diagonal().clip(0)
        return means, variances

    @property
    def _mean(self) -> Array:
        means = self._moments[0]
        return means[0] + self._fit.weights @ (means - means[0])

    @property
    def _sd(self) -> Array:
        return np.sqrt(self._fit.weights @ (self._moments[1] + (self._moments[0] - self._mean) ** 2))

    @cached_property
    def _cov(self) -> Array:
        weights = self._fit.weights
        within = sum(weights[position] * covariance for position, _, covariance in self._components())
        return within + weighted_covariance(self._moments[0], weights)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        yield np.arange(self._size), self._fit.marginals(self._fit.weights, *self._moments)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        components = self._fit.choose(size, rng)
        curves, draws = self._fit.draw(self._query, components, rng), np.empty((size, self._size))
        for component in np.unique(components):
            rows = components == component
            draws[rows] = self._at(self._fit.learned.points[component]).draw(curves[rows], rng)
        if self._fit.student_dof is None:
            return draws
        return self._mean + self._fit.widening(size, rng) * (draws - self._mean)

    def _linear(self, A: Array) -> Distribution:
        return Mapped(
            self._fit, self._query, lambda point: self._at(point).then(A), lambda n: self._has_no_moment_in(A, n)
        )
