"""The posterior of the hyperparameters and w together, with the rows' unknowns integrated out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._solvers.conditional import Conditional

_IN_CACHE = 2**16


@dataclass(frozen=True)
class Joint:
    """The log densities that a chain's moves need, each up to a constant. u are the hyperparameters' coordinates."""

    density: Marginal
    model: Conditional

    @property
    def of_likelihood(self) -> Array:
        """Whether each entry of u belongs to the likelihood."""
        parameters = self.model.problem.likelihood.parameters
        return np.array([owner in parameters for owner in self.density.space.owners], bool)

    def with_prior(self, u: Array) -> tuple[Array, Array]:
        """The points and their log prior. Summands that can trade places are kept in one order."""
        points, log_prior = self.density.space.with_prior(u)
        relabelled = self.density.relabelled(u)
        if relabelled is not u:
            log_prior[(relabelled != u).any(axis=1)] = -np.inf
        return points, log_prior

    def given_residuals(self, u: Array, residuals: Array) -> Array:
        """Of the likelihood's parameters, given the curve."""
        problem = self.model.problem
        points, log_prior = self.with_prior(u)
        return log_prior + problem.likelihood.log_density(problem.split(points), residuals).sum(axis=1)

    def completed(self, u: Array, residuals: Array, rng: np.random.Generator | None) -> Completed:
        """See `Likelihood.complete`."""
        problem = self.model.problem
        return problem.likelihood.complete(problem.split(self.density.space.natural(u)), residuals, rng)

    def __call__(self, states: Array) -> Array:
        """Of u and w's coordinates side by side, where the curve `is_explicit`."""
        problem = self.model.problem
        result = np.empty(len(states))
        for part in slices(len(states), _IN_CACHE // problem.data.n_rows):
            u, coordinates = np.hsplit(states[part], [self.density.space.size])
            points, log_prior = self.with_prior(u)
            log_likelihood = problem.likelihood.log_density(
                problem.split(points), self.model.residuals(points, coordinates)
            )
            result[part] = (
                log_prior + self.model.log_coefficient_prior(points, coordinates) + log_likelihood.sum(axis=1)
            )
        return result
