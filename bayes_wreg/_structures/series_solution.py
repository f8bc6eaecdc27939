"""The posterior of a series at one point. It is the kernel's, with a filter in place of the factor of C = K + G⁻¹."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._gaussian.solution import CANCELLED, squares
from bayes_wreg._linalg.interpolation import Interpolation
from bayes_wreg._linalg.kalman import Kalman, NotDefiniteError
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._linalg.state_space import StateSpace, Timeline
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.dense import KernelSolution, blank_rounding
from bayes_wreg.kernels import Kernel


def state_space(kernel: Kernel) -> StateSpace:
    """Of the summands that have such a form."""
    leaves: list[Any] = [part for part in kernel._summands() if part._series_input() is not None]
    return StateSpace([(leaf._drift(), leaf.amplitude) for leaf in leaves])


class SeriesSolution(KernelSolution):
    def __init__(self, timeline: Timeline, *arguments: Any) -> None:
        self.timeline = timeline
        self._latest: tuple[Query, tuple[Array, Array, Array, Array]] | None = None
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                super().__init__(*arguments)
        except NotDefiniteError as error:
            raise InputError(
                "K + G⁻¹ is not positive definite in float64, first at ",
                Rows(int(error.row)),
                " of those fitted: the noise or the kernel's arguments are too extreme. No jitter is added for you.",
                argument="kernel",
                cure="State realistic errors, add Noise(extra_sd=...), or rescale y and the input.",
            ) from None
        self._spare_a_pass()

    def _total_precision(self, kernel: Kernel) -> Precision:
        self._input = kernel._series_input()
        self.kalman = Kalman(state_space(kernel), self.timeline, self.noise_cov.diagonal)
        return self.kalman

    def _spare_a_pass(self) -> None:
        """Take χ² from the Gram matrix, unless that cancels."""
        linear = self.linear
        both = np.append(-linear.mu.hi, 1.0)
        scatter = both @ linear.gram @ both
        if scatter > CANCELLED * (np.abs(both) @ np.sqrt(linear.gram.diagonal())) ** 2:
            linear.chi2 = float(scatter) + linear._prior_chi2

    @cached_property
    def columns(self) -> Array:
        """[y − Xμ, XT], where TTᵀ is the covariance of w."""
        return np.column_stack([self.linear.residual, self.linear.factor.right(self.linear.X)])

    def _interpolation(self, inputs: Array) -> Interpolation:
        return Interpolation(self.kalman, inputs[:, self._input])

    def _moments(self, query: Query, inputs: Array) -> tuple[Array, Array, Array, Array]:
        """The mean; a root of the covariance that w causes; and the last two of `Interpolation.moments`, given w."""
        latest = self._latest
        if latest is None or latest[0] is not query:
            design = self._design(query)
            mean, root = self.linear.mean(Query(design)), self.linear.factor.right(design)
            curves, own, before = self._interpolation(inputs).moments(self.columns)
            mean[-len(inputs) :] += curves[:, 0]
            root[-len(inputs) :] -= curves[:, 1:]
            latest = self._latest = query, (mean, root, own, before)
        return latest[1]

    def mean(self, query: Query) -> Array:
        inputs = self._curve(query)
        return super().mean(query) if inputs is None else self._moments(query, inputs)[0].copy()

    def variance(self, query: Query) -> Array:
        if (inputs := self._curve(query)) is None:
            return super().variance(query)
        _, root, own, before = self._moments(query, inputs)
        variance = squares(root)
        variance[-len(inputs) :] += own
        blank_rounding(variance[-len(inputs) :], before)
        return variance

    def covariance(self, query: Query) -> Array:
        if (inputs := self._curve(query)) is None:
            return super().covariance(query)
        _, root, variance, _ = self._moments(query, inputs)
        own, covariance = self._interpolation(inputs).covariance(), root @ root.T
        np.fill_diagonal(own, variance)
        covariance[-len(inputs) :, -len(inputs) :] += own
        return covariance

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        """Each simulated curve costs O(N), so many draws of a few values come from their covariance instead."""
        if (inputs := self._curve(query)) is None or len(inputs) < min(2000, size * len(self.inputs) / 2000):
            return super().draw(query, size, rng)
        mean, root, *_ = self._moments(query, inputs)
        draws = mean + rng.standard_normal((size, root.shape[1])) @ root.T
        draws[:, -len(inputs) :] += self._interpolation(inputs).draw_errors(size, rng)
        return draws

    def leverage(self) -> Array:
        return 1 - self.noise_cov.diagonal / self.leave_one_out()[1]
