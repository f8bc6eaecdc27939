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
        """This map followed by the matrix A."""
        return Affine(_times(self.gain.T, A.T).T, A @ self.shift, A @ _times(self.noise, A.T))

    def covariance(self, of_curve: Array) -> Array:
        """The covariance of the result, from that of the curve."""
        noise = self.noise if self.noise.ndim == 2 else np.diag(self.noise)
        return _times(self.gain, _times(self.gain, of_curve).T) + noise

    def draw(self, curves: Array, rng: np.random.Generator) -> Array:
        """A draw of the result for each row of `curves`."""
        if self.noise.ndim == 2:
            variances, axes = np.linalg.eigh(self.noise)
        else:
            variances = self.noise
            axes = np.ones(len(self.noise))
        along_axes = np.sqrt(variances.clip(0)) * rng.standard_normal((len(curves), len(variances)))
        return (_times(self.gain, curves.T) + _times(axes, along_axes.T)).T + self.shift


class Mapped(Distribution):
    """The values of `query` under an affine map, which `map_at` gives for each point of the hyperparameters.

    `has_no_moment` answers for `Distribution._has_no_moment`.
    """

    def __init__(
        self, fit: Fit, query: Query, map_at: Callable[[Array], Affine], has_no_moment: Callable[[int], Array | None]
    ) -> None:
        self._fit = fit
        self._query = query
        self._map_at = map_at
        self._moment_test = has_no_moment

        at_mode = map_at(fit.learned.centre)
        self._shape = at_mode.shift.shape
        self._is_diagonal = at_mode.gain.ndim == 1

    def _has_no_moment(self, order: int) -> Array | None:
        return self._moment_test(order)

    def _components(self) -> Iterator[tuple[int, Array, Array]]:
        """Each active component's position, with the mean and the covariance of the result."""
        for position, mean, covariance in self._fit.covariances(self._query):
            affine = self._map_at(self._fit.learned.points[self._fit.active[position]])
            yield position, _times(affine.gain, mean) + affine.shift, affine.covariance(covariance)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """The means and variances (B, M) in each component."""
        fit = self._fit
        require_memory(5.0 * len(fit.active) * self._size, f"A mixture of {self._size:,} values", "Fit fewer draws.")
        if self._is_diagonal:
            return self._moments_without_covariances()

        means, variances = np.empty((2, len(fit.active), self._size))
        for position, mean, covariance in self._components():
            means[position] = mean
            variances[position] = covariance.diagonal().clip(0)
        return means, variances

    def _moments_without_covariances(self) -> tuple[Array, Array]:
        """As `_moments`, for a diagonal gain, which needs only the variances of the curve."""
        fit = self._fit
        means, variances = fit.moments(self._query)
        for position, point in enumerate(fit.learned.points[fit.active]):
            affine = self._map_at(point)
            noise_variance = affine.noise if affine.noise.ndim == 1 else affine.noise.diagonal().clip(0)
            means[position] = affine.gain * means[position] + affine.shift
            variances[position] = affine.gain**2 * variances[position] + noise_variance
        return means, variances

    @property
    def _mean(self) -> Array:
        means, _ = self._moments
        return means[0] + self._fit.weights @ (means - means[0])

    @property
    def _sd(self) -> Array:
        means, variances = self._moments
        return np.sqrt(self._fit.weights @ (variances + (means - self._mean) ** 2))

    @cached_property
    def _cov(self) -> Array:
        weights = self._fit.weights
        within = sum(weights[position] * covariance for position, _, covariance in self._components())
        return within + weighted_covariance(self._moments[0], weights)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        yield np.arange(self._size), self._fit.marginals(self._fit.weights, *self._moments)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        components = self._fit.choose(size, rng)
        curves = self._fit.draw(self._query, components, rng)
        draws = np.empty((size, self._size))
        for component in np.unique(components):
            rows = components == component
            draws[rows] = self._map_at(self._fit.learned.points[component]).draw(curves[rows], rng)
        if self._fit.student_dof is None:
            return draws
        return self._mean + self._fit.widening(size, rng) * (draws - self._mean)

    def _linear(self, A: Array) -> Distribution:
        def map_at(point: Array) -> Affine:
            return self._map_at(point).then(A)

        return Mapped(self._fit, self._query, map_at, lambda order: self._has_no_moment_in(A, order))
