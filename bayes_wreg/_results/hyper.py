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
from bayes_wreg._results.moments import hyper_has_no_moment
from bayes_wreg._results.predictive import Predictive


def values_at(learned: Learned, components: Array, rng: np.random.Generator) -> Array:
    """The hyperparameters (B, K) that go with drawn components.

    A quadrature node stands for a range of each value's distribution function, and the value is drawn within that
    range, so its draws are continuous and have the right marginal. A lattice is fine enough as it is.
    """
    points = learned.points[components]
    if learned.method != "lattice" and learned.grid is not None and learned.cdf is not None:
        for axis, (grid, cdf) in enumerate(zip(learned.grid, learned.cdf, strict=True)):
            level = np.unique(learned.points[:, axis], return_inverse=True)[1]
            mass = np.bincount(level, learned.weights)
            chosen = level[components]
            points[:, axis] = np.interp(np.cumsum(mass)[chosen] - rng.random(len(chosen)) * mass[chosen], cdf, grid)
    return points


class Integrated(Distribution):
    """One `Parameter`, from quadrature or from draws."""

    def __init__(self, learned: Learned, parameter: Parameter, entries: Array) -> None:
        self._learned, self._entries, self._shape, self._what = learned, entries, parameter.shape, parameter.name
        self._points = learned.points[:, entries]

    def _has_no_moment(self, order: int) -> Array | None:
        return hyper_has_no_moment(self._learned, self._entries, order)

    @property
    def _mean(self) -> Array:
        return self._learned.weights @ self._points

    @property
    def _cov(self) -> Array:
        return weighted_covariance(self._points, self._learned.weights)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        grid, cdf, every = self._learned.grid, self._learned.cdf, np.arange(self._size)
        yield every, Empirical(self._points) if grid is None or cdf is None else Tables(grid, cdf).take(self._entries)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        components = rng.choice(len(self._points), size, p=self._learned.weights)
        return values_at(self._learned, components, rng)[:, self._entries]

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        return draw_errors(self._points, (self._points - self._mean) ** 2, self._sd, self._learned.chains)


def hyper_distributions(fit: Fit) -> dict[str, Distribution]:
    problem, learned = fit.problem, fit.learned
    entries, found = np.arange(learned.points.shape[1]), dict[str, Distribution]()
    for each in problem.parameters:
        part: Distribution
        if learned.estimate is None:
            part = Integrated(learned, each, entries[problem.entries[each.name]])
        elif each.in_mean:
            part = Predictive(fit, Predictive(fit).query_of([each.name]))._alone(each.name)
        else:
            part = Estimate(problem.split(learned.estimate)[each.name])
        found[each.name] = part._labelled(each.labels) if each.shape else part
        part._title = each.name
    return found
