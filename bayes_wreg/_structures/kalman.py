"""A series: a kernel on one input that has a state-space form, with independent noise. All costs O(N).

It is the dense structure, with a Kalman filter in place of the factor of K + G⁻¹.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.kalman import Kalman
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._linalg.state_space import Timeline
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._structures.dense import DenseKernel
from bayes_wreg._structures.kernel_terms import KernelTerms
from bayes_wreg._structures.series_solution import SeriesSolution, state_space, times_and_levels
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.kernels import Kernel

_FEWEST_FOR_THREADS = 6000
"""On fewer rows, threads lose more in waiting for the interpreter than they gain in the compiled loops."""


class Series(DenseKernel):
    """`rest` is the sum of the kernel's state-space summands. With `by`, the filter starts afresh in each level."""

    def __init__(self, process: Process, groups: Groups | None, rest: Kernel) -> None:
        super().__init__(process, groups, process.fitted)
        self.timeline = Timeline.of(*times_and_levels(rest, self.inputs))
        self.suits_threads = len(self.inputs) >= _FEWEST_FOR_THREADS

    def base(self, terms: KernelTerms, G: Precision) -> Kalman:
        assert terms.rest is not None
        return Kalman(state_space(terms.rest), self.timeline, 1 / G.diagonal)

    def solve(self, problem: Problem, values: Values) -> SeriesSolution:
        terms = self.terms(values)
        G = problem.likelihood.precision(values)
        return SeriesSolution(problem, values, terms, G, self.base(terms, G))

    def _draw_rest(self, terms: KernelTerms, size: int, rng: np.random.Generator) -> Array:
        return self.base(terms, Diagonal(np.ones(len(self.inputs)))).draw_curves(size, rng).T
