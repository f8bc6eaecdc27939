"""What each structure of C = the terms' covariances + the noise's does, at one point of the hyperparameters.

A structure knows nothing of equations, limits or heavy tails. It is handed a problem that is already linear and
Gaussian: see `Problem.given_parameters` and `Problem.given_rows`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.effects import Effects


class Whitener(Protocol):
    """C⁻¹ = RᵀR, for a root R that may have more rows than columns."""

    @property
    def logdet(self) -> float:
        """Of C⁻¹."""

    def root(self, A: Array) -> Array:
        """R @ A."""

    def times(self, A: Array) -> Array:
        """C⁻¹ @ A."""

    def gram(self, A: Array, last: Array | None = None) -> Array:
        """BᵀC⁻¹B for B = A, or B = [A last]."""


class Structure(ABC):
    """How the rows covary.

    Attributes
    ----------
    form
        "primal" or "dual", as `Posterior.form` reports it.
    reads_rows
        Whether a solution goes back to the fitted rows for its variances.
    suits_threads
        Whether several points are solved sooner on several threads.
    effects
        The random effects among its terms.
    """

    form = "primal"
    reads_rows = False
    suits_threads = False
    effects: tuple[Effects, ...] = ()

    @abstractmethod
    def solve(self, problem: Problem, values: Values) -> RowSolution:
        """The exact posterior of w and the terms."""

    def whitener(self, values: Values, G: Precision) -> Whitener:
        """C⁻¹, where the noise has the precision G. Raises `InputError` where float64 cannot factor it."""
        return G

    def draw_process(self, values: Values, size: int, rng: np.random.Generator) -> Array | float:
        """(size, N) draws of any Gaussian process at the rows, from its prior."""
        return 0.0

    def draw_terms(self, values: Values, size: int, rng: np.random.Generator) -> Array | float:
        """(size, N) draws of the sum of all the terms at the rows, from their prior."""
        return sum((prior.draw(values, (size,), rng) for prior in self.effects), self.draw_process(values, size, rng))
