"""The posterior of a series at one point. It is the kernel's, with a smoother in place of products with K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._gaussian.solution import CANCELLED, squares
from bayes_wreg._linalg.interpolation import Interpolation
from bayes_wreg._linalg.kalman import Kalman, NotDefiniteError
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._linalg.state_space import StateSpace
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.kernel_solution import KernelSolution
from bayes_wreg._structures.kernel_terms import KernelTerms
from bayes_wreg.kernels import Kernel

_MOST_BY_COVARIANCE = 2000
"""Values. Each simulated curve costs O(N), so many draws of fewer values come from their covariance instead."""


def state_space(kernel: Kernel) -> StateSpace:
    """Of the summands that have such a form."""
    leaves: list[Any] = [summand for summand in kernel._summands() if summand._series_input() is not None]
    return StateSpace([(leaf._drift(), leaf.amplitude) for leaf in leaves])


def times_and_levels(kernel: Kernel, inputs: Array) -> tuple[Array, Array | None]:
    """The input that serves as time, and any that tells separate series apart."""
    by = kernel._level_input()
    return inputs[:, kernel._series_input()], None if by is None else inputs[:, by]


@dataclass(frozen=True)
class _Smoothed:
    """A query's mean; a root of the covariance that v causes; and the last two of `Interpolation.moments`, given v."""

    query: Query
    mean: Array
    root: Array
    variance_given_v: Array
    variance_before: Array


class SeriesSolution(KernelSolution):
    """`kalman` is C⁻¹."""

    def __init__(self, problem: Problem, values: Values, terms: KernelTerms, G: Precision, kalman: Kalman) -> None:
        self.kalman = kalman
        self._latest: _Smoothed | None = None
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                super().__init__(problem, values, terms, G, kalman)
        except NotDefiniteError as error:
            raise InputError(
                "K + G⁻¹ is not positive definite in float64, first at ",
                Rows(int(error.row)),
                " of those fitted: the noise or the kernel's arguments are too extreme. No jitter is added for you.",
                argument="kernel",
                cure="State realistic errors, add Noise(extra_sd=...), or rescale y and the input.",
            ) from None
        self._spare_a_pass()

    def _kernel_faults(self) -> list[str]:
        """The filter never forms C, whose condition therefore does not matter."""
        return []

    def _spare_a_pass(self) -> None:
        """Take χ² from the Gram matrix, unless that cancels."""
        linear = self.inner
        to_residuals = np.append(-linear.mu.hi, 1.0)
        scatter = to_residuals @ linear.gram @ to_residuals
        if scatter > CANCELLED * (np.abs(to_residuals) @ np.sqrt(linear.gram.diagonal())) ** 2:
            linear.chi2 = float(scatter) + linear._prior_chi2

    @cached_property
    def _columns(self) -> Array:
        """Z = [y − Xμ, XT], where TTᵀ is the covariance of v."""
        return np.column_stack([self.inner.residual, self.inner.factor.right(self.inner.X)])

    def _interpolation(self, query: Query, inputs: Array) -> Interpolation:
        assert self.kernel is not None
        asked = self.terms.asked(query, self.kernel._summands())
        return Interpolation(self.kalman, *times_and_levels(self.kernel, inputs), asked)

    def _smoothed(self, query: Query, linear: Query, inputs: Array) -> _Smoothed:
        """One pass of the smoother serves the mean and the variance of the same query."""
        latest = self._latest
        if latest is None or latest.query is not query:
            mean = self.inner.mean(linear)
            root = self.inner.factor.right(linear.X)
            curves, variance_given_v, variance_before = self._interpolation(query, inputs).moments(self._columns)
            mean[-len(inputs) :] += curves[:, 0]
            root[-len(inputs) :] -= curves[:, 1:]
            latest = self._latest = _Smoothed(query, mean, root, variance_given_v, variance_before)
        return latest

    def _mean(self, query: Query, linear: Query, inputs: Array) -> Array:
        return self._smoothed(query, linear, inputs).mean.copy()

    def _variance(self, query: Query, linear: Query, inputs: Array) -> Array:
        smoothed = self._smoothed(query, linear, inputs)
        variance = squares(smoothed.root)
        variance[-len(inputs) :] += smoothed.variance_given_v
        self._blank_rounding(variance[-len(inputs) :], smoothed.variance_before)
        return variance

    def _covariance(self, query: Query, linear: Query, inputs: Array) -> Array:
        smoothed = self._smoothed(query, linear, inputs)
        given_v = self._interpolation(query, inputs).covariance()
        np.fill_diagonal(given_v, smoothed.variance_given_v)
        covariance = smoothed.root @ smoothed.root.T
        covariance[-len(inputs) :, -len(inputs) :] += given_v
        return covariance

    def _draw(self, query: Query, linear: Query, inputs: Array, size: int, rng: np.random.Generator) -> Array:
        if len(inputs) < min(_MOST_BY_COVARIANCE, size * len(self.terms.inputs) / _MOST_BY_COVARIANCE):
            return super()._draw(query, linear, inputs, size, rng)
        smoothed = self._smoothed(query, linear, inputs)
        draws = smoothed.mean + rng.standard_normal((size, smoothed.root.shape[1])) @ smoothed.root.T
        draws[:, -len(inputs) :] += self._interpolation(query, inputs).draw_errors(size, rng)
        return draws

    def leverage(self) -> Array:
        return 1 - self.noise_cov.diagonal / self.leave_one_out()[1]

    @cached_property
    def by_variance(self) -> Array:
        self.kernel_changes(())
        return self.by_variance

    def kernel_changes(self, kernels: Sequence[Kernel]) -> Array:
        """½(aaᵀ − P) is ½(C⁻¹ZZᵀC⁻¹ − C⁻¹), so one pass of the smoother gives this, and leaves `by_variance`."""
        timeline = self.kalman.timeline
        models = [state_space(kernel) for kernel in kernels]
        changes = np.zeros(len(kernels))
        solved = np.empty(self._columns.shape)
        diagonal = np.empty(len(solved))
        for block in self.kalman.smoothed(self._columns, with_gradient=bool(kernels)):
            rows = timeline.at(block.part)
            solved[rows] = block.solved
            diagonal[rows] = block.diagonal
            by_terms = self.kalman.model.by_terms(block.by_steps)
            changes += [model.change(timeline.gaps(block.part), by_terms) for model in models]
        self.by_variance = 0.5 * (squares(solved) - diagonal)

        if self.terms.finite and kernels:
            by_columns = solved @ np.vstack([self.inner.mu.hi, -self.inner.factor.T.hi.T])
            changes += self._feature_changes(kernels, by_columns.T)
        return changes
