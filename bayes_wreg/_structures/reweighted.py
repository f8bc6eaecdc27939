"""A likelihood with an unknown for each row, given which the closed form holds again with other precisions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.frame import Frame, Gaussians, PriorForms, RowForms, factor_forms
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.gram import Batched
from bayes_wreg._solvers.solver import Components, Points


class Conditionals:
    """The conditional densities and draws of a Gibbs sweep, for batches of points and of w's coordinates in a frame."""

    def __init__(self, problem: Problem, frame: Frame) -> None:
        assert isinstance(problem.likelihood, Augmented)
        self.problem, self.frame, self.likelihood = problem, frame, problem.likelihood
        self.data, self.prior = RowForms(problem.rows, frame), PriorForms(problem.coefficients, frame)

    def coordinates(self, w: Array) -> Array:
        return np.linalg.solve(self.frame.T, (w - self.frame.origin).T).T

    def residuals(self, coordinates: Array) -> Array:
        return self.data.rows[:, -1] - coordinates @ self.data.rows[:, :-1].T

    def leverage(self) -> Array:
        """Of each row, were all equally precise."""
        return squares(np.linalg.qr(self.data.rows[:, :-1])[0])

    def log_likelihood(self, points: Array, residuals: Array) -> Array:
        """Given w, with the rows' unknowns integrated out."""
        return self.likelihood.log_density(self.problem.split(points), residuals).sum(axis=1)

    def log_joint(self, points: Array, coordinates: Array) -> Array:
        """Of y and w, likewise, up to a constant."""
        ends = np.column_stack([coordinates, -np.ones(len(points))])
        multipliers, logdet = self.prior.multipliers(self.problem.split(points), len(points))
        penalty = np.einsum("bi,bij,bj->b", ends, (multipliers @ self.prior.forms).reshape(*ends.shape, -1), ends)
        return self.log_likelihood(points, self.residuals(coordinates)) + (logdet - penalty) / 2

    def impute(self, points: Array, residuals: Array, rng: np.random.Generator | None = None) -> tuple[Array, Array]:
        """The data's forms under drawn unknowns (expected ones without `rng`), and the rows' mean weights."""
        g, weights = self.likelihood.impute(self.problem.split(points), residuals, rng)
        return self.data.at(g), weights

    def factor(self, points: Array, forms: Array) -> tuple[Array, Array]:
        """The factors given the data's `forms`, and the log marginal up to what the prior does not change."""
        multipliers, logdet = self.prior.multipliers(self.problem.split(points), len(points))
        total = forms + multipliers @ self.prior.forms
        # This adds to χ² a constant that no comparison sees, and keeps its pivot from cancelling far from the origin.
        total[:, -1] += 1e-6 * forms[:, -1] + 1
        return factor_forms(total, self.frame, np.zeros(1), logdet, 0)

    def moved_to(self, coordinates: Array, lower: Array) -> Conditionals:
        """In a frame that suits the Gaussian with this mean and this root of its precision."""
        T = self.frame.T
        turned = T if self.frame.is_shift else T @ np.triu(np.linalg.inv(lower).T)
        return type(self)(self.problem, Frame(np.column_stack([turned, self.frame.origin + T @ coordinates])))


class Reweighted(Batched):
    """Its marginal and solutions leave the rows' unknowns out, and serve as starts. Each draw keeps its own factor."""

    def conditionals(self, point: Array) -> Conditionals:
        return Conditionals(self.problem, self.frame_at(point))

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        assert learned.frame is not None and learned.factors is not None
        yield np.arange(len(which)), Gaussians(learned.factors[which], *Frame(learned.frame).locate(query))
