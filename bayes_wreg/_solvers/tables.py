"""The conditional model of a solver that reduces a table [X y] to a `LinearGaussian`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.frame import Frame, PriorForms
from bayes_wreg._gaussian.linear_gaussian import LinearGaussian, draw_coordinates
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.conditional import Conditional, Conditioned, Drawn
from bayes_wreg._solvers.covariances import Covariances, CovarianceSource, small_blocks
from bayes_wreg._structures.structure import Structure

_CHEAP_ENTRIES = 2000
"""In a table this small, a chain's arithmetic takes less time than the calls that ask for it."""


@dataclass(frozen=True)
class Reduced:
    """The posteriors of w at B points, and what gives the residuals of y from the mean at any coordinates (…, B, D)."""

    gaussian: LinearGaussian
    residuals: Callable[[Array], Array]


@dataclass(frozen=True)
class _Conditioned:
    reduced: Reduced
    covariances: Covariances
    completed: Completed

    @property
    def log_marginal(self) -> Array:
        return self.reduced.gaussian.log_marginal

    @property
    def factors(self) -> Array:
        return self.reduced.gaussian.factors

    def draw(self, spreads: Array, rng: np.random.Generator) -> Drawn:
        """w with the terms integrated out, and then the terms given w."""
        coordinates = np.array([draw_coordinates(self.factors, rng, spread=spread) for spread in spreads])
        residuals = self.reduced.residuals(coordinates)
        if self.completed.shifts is not None:
            residuals = residuals + self.completed.shifts
        noise, local_terms = self.covariances.noise(residuals, spreads, rng)
        return Drawn(coordinates, self.completed.unshifted(noise), local_terms)


class TableConditional(Conditional):
    """Where the curve is explicit, a draw keeps its triangle, whose size does not grow with the rows."""

    def __init__(self, problem: Problem, structure: Structure, frame: Frame) -> None:
        super().__init__(problem)
        self.structure = structure
        self.frame = frame
        self.prior = PriorForms(problem.coefficients, frame)
        is_small = problem.data.n_rows * frame.matrix.shape[1] <= _CHEAP_ENTRIES
        self.is_cheap = is_small and (self.is_explicit or small_blocks(problem) is not None)

    @abstractmethod
    def reduce(self, points: Array, covariances: Covariances, shifts: Array | None) -> Reduced:
        """The table under each point's C, with y moved by `shifts`."""

    def given(self, completed: Completed) -> Callable[[Array], Conditioned]:
        source = CovarianceSource(self.problem, self.structure, completed, keeps_all=True)

        def at(points: Array) -> Conditioned:
            covariances = source(points)
            return _Conditioned(self.reduce(points, covariances, completed.shifts), covariances, completed)

        return at

    def log_coefficient_prior(self, points: Array, coordinates: Array) -> Array:
        values = self.problem.split(points)
        return self.prior.log_density(values, coordinates) + self.problem.mean.log_flat_prior(values)

    @property
    def record_size(self) -> float:
        return self.frame.matrix.shape[1] ** 2 if self.is_explicit else super().record_size

    def record(self, conditioned: Conditioned, completed: Completed, coordinates: Array) -> dict[str, Array]:
        if self.is_explicit:
            return {"factors": conditioned.factors}
        return super().record(conditioned, completed, coordinates)

    def kept(self, points: Array, records: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Any]:
        return {**records, "frame": self.frame.matrix} if self.is_explicit else dict(records)
