"""The posterior of the hyperparameters."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._priors.parameter import Parameter
from bayes_wreg._results.distribution import Distribution, Estimate, draw_errors, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.marginals import Empirical, Marginals, Tables
from bayes_wreg._results.moments import hyper_has_no_moment, hyper_sds
from bayes_wreg._results.predictive import Predictive


def values_at(learned: Learned, components: Array, rng: np.random.Generator) -> Array:
    """The hyperparameters (B, K) that go with drawn components.

    A quadrature node stands for a range of each value's distribution function, and the value is drawn within that
    range, so its draws are continuous and have the right marginal. A lattice is fine enough as it is.
    """
    points = learned.points[components]
    if learned.method == "lattice" or learned.grid is None or learned.cdf is None:
        return points

    for axis, (grid, cdf) in enumerate(zip(learned.grid, learned.cdf, strict=True)):
        _, node_of_component = np.unique(learned.points[:, axis], return_inverse=True)
        node_mass = np.bincount(node_of_component, learned.weights)
        node = node_of_component[components]
        probability = np.cumsum(node_mass)[node] - rng.random(len(node)) * node_mass[node]
        points[:, axis] = np.interp(probability, cdf, grid)
    return points


class Integrated(Distribution):
    """The posterior of one `Parameter`, from quadrature or from draws. `entries` are its columns among the points."""

    def __init__(self, learned: Learned, parameter: Parameter, entries: Array) -> None:
        self._learned = learned
        self._entries = entries
        self._shape = parameter.shape
        self._what = parameter.name
        self._points = learned.points[:, entries]

    def _has_no_moment(self, order: int) -> Array | None:
        return hyper_has_no_moment(self._learned, self._entries, order)

    @property
    def _mean(self) -> Array:
        return self._learned.weights @ self._points

    @property
    def _cov(self) -> Array:
        covariance = weighted_covariance(self._points, self._learned.weights)
        if self._learned.weighted_sds is None:
            return covariance
        of_points = np.sqrt(covariance.diagonal())
        rescaling = hyper_sds(self._learned, self._entries, of_points) / of_points
        return covariance * rescaling * rescaling[:, None]

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        grid = self._learned.grid
        cdf = self._learned.cdf
        if grid is None or cdf is None:
            yield np.arange(self._size), Empirical(self._points)
        else:
            yield np.arange(self._size), Tables(grid, cdf).take(self._entries)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        components = rng.choice(len(self._points), size, p=self._learned.weights)
        return values_at(self._learned, components, rng)[:, self._entries]

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        return draw_errors(self._points, (self._points - self._mean) ** 2, self._sd, self._learned.chains)


def hyper_distributions(fit: Fit) -> dict[str, Distribution]:
    """The posterior of each hyperparameter, by name."""
    return {
        parameter.name: _distribution_of(fit, parameter) for parameter in fit.problem.parameters if parameter.is_shown
    }


def _distribution_of(fit: Fit, parameter: Parameter) -> Distribution:
    learned = fit.learned
    name = parameter.name

    distribution: Distribution
    if learned.estimate is None:
        entries = np.arange(learned.points.shape[1])[fit.problem.entries[name]]
        distribution = Integrated(learned, parameter, entries)
    elif parameter.in_mean:  # An optimised equation's parameters are linearised, and so Gaussian.
        distribution = Predictive(fit, Predictive(fit).query_of(parameter.entry_names))
        distribution = distribution if parameter.shape else distribution._alone(name)
    else:
        distribution = Estimate(fit.problem.split(learned.estimate)[name])

    distribution._title = name
    return distribution._labelled(parameter.labels) if parameter.shape else distribution
