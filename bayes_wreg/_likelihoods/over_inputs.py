"""The likelihood of a row whose inputs have errors and enter the mean in any way: an average over their true values.

The mean supplies that average's `Nodes`, under the key `TRUE_INPUTS` among the values. Without them, the inputs are
taken at face value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import logsumexp, ndtri_exp, softmax

from bayes_wreg._common import Array
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, MEAN, Likelihood
from bayes_wreg._likelihoods.wrapping import Wrapping
from bayes_wreg._priors.parameter import Values

TRUE_INPUTS = "nodes over the true inputs"


@dataclass(frozen=True)
class Nodes:
    """K small Gaussians that together make up the distribution of each row's true inputs, for B points and N rows.

    Each field is (K, B, N). Within a node, y has the expectation of the curve at the measured inputs plus `shifts`,
    and a further `variance`. The curve itself is at `means`.
    """

    log_weights: Array
    shifts: Array
    variance: Array
    means: Array


class NodeSource(Protocol):
    """Gives the nodes of a few of the points at a time, since those of all may not fit in memory."""

    def __iter__(self) -> Iterator[tuple[slice, Nodes]]: ...


@dataclass(frozen=True, eq=False)
class OverInputs(Wrapping):
    """Its residuals are from the curve at the measured inputs."""

    def of(self, stated: StatedNoise) -> Likelihood:
        return self.around(self.inner.of(stated))

    @staticmethod
    def _at_nodes(values: Values) -> Iterator[tuple[slice, Nodes, Values]]:
        for points, nodes in values[TRUE_INPUTS]:
            at_points = {name: value[points] for name, value in values.items() if name not in (TRUE_INPUTS, MEAN)}
            yield points, nodes, {**at_points, MEAN: nodes.means, ADDED_VARIANCE: nodes.variance}

    def _averaged(self, log_term: Callable[[Values, Array], Array], values: Values, residuals: Array) -> Array:
        if TRUE_INPUTS not in values:
            return log_term(values, residuals)
        result = np.empty(residuals.shape)
        for points, nodes, at_nodes in self._at_nodes(values):
            terms = nodes.log_weights + log_term(at_nodes, residuals[points] - nodes.shifts)
            result[points] = logsumexp(terms, axis=0)
        return result

    def log_density(self, values: Values, residuals: Array) -> Array:
        return self._averaged(self.inner.log_density, values, residuals)

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return self._averaged(self.inner.log_cdf, values, residuals)

    def log_sf(self, values: Values, residuals: Array) -> Array:
        return self._averaged(self.inner.log_sf, values, residuals)

    def normal_scores(self, values: Values, residuals: Array) -> Array:
        below = self.log_cdf(values, residuals)
        above = self.log_sf(values, residuals)
        return np.sign(above - below) * ndtri_exp(np.minimum(below, above).clip(max=np.log(0.5)))

    def working_precisions(self, values: Values, residuals: Array) -> Array:
        """As if the nodes made one Gaussian."""
        if TRUE_INPUTS not in values:
            return self.inner.working_precisions(values, residuals)
        precisions = np.empty(residuals.shape)
        for points, nodes, at_nodes in self._at_nodes(values):
            weights = softmax(nodes.log_weights, axis=0)
            shift, mean = np.sum(weights * [nodes.shifts, nodes.means], axis=1)
            variance = np.sum(weights * (nodes.variance + (nodes.shifts - shift) ** 2), axis=0)
            as_one = {**at_nodes, MEAN: mean, ADDED_VARIANCE: variance}
            precisions[points] = self.inner.working_precisions(as_one, residuals[points] - shift)
        return precisions

    def row_weights(self, values: Values, residuals: Array) -> Array:
        weights = np.empty(residuals.shape)
        for points, nodes, at_nodes in self._at_nodes(values):
            left = residuals[points] - nodes.shifts
            chances = softmax(nodes.log_weights + self.inner.log_density(at_nodes, left), axis=0)
            weights[points] = np.sum(chances * self.inner.row_weights(at_nodes, left), axis=0)
        return weights

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        if TRUE_INPUTS not in values:
            return self.inner.draw(values, size, rng)
        draws = np.empty((size, len(self.stated.values)))
        for points, nodes, at_nodes in self._at_nodes(values):
            chosen = np.argmax(nodes.log_weights + rng.gumbel(size=nodes.shifts.shape), axis=0)[None]
            shift, variance, mean = (
                np.take_along_axis(field, chosen, axis=0)[0] for field in (nodes.shifts, nodes.variance, nodes.means)
            )
            draws[points] = shift + self.inner.draw({**at_nodes, MEAN: mean, ADDED_VARIANCE: variance}, len(mean), rng)
        return draws
