"""A Gaussian process on one input, written as a state that moves from each time to the next.

A Matérn or oscillator kernel is the covariance of the first entry of a state x that follows dx = Fx dt + noise. Over a
gap in time, x becomes Ax + N(0, Q), with A = exp(F·gap). The pair [A, Q] is called a step. A sum of kernels has the
states of its terms side by side.

Derivatives are taken by the complex step: a drift or an amplitude with a tiny imaginary part stands for its real part
together with a direction in which to differentiate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.kalman_loops import TERMS, discretise, expand


class _Term:
    """One kernel of the sum, whose states begin at position `start` in the joint state."""

    def __init__(self, drift: Array, amplitude: Any, start: int) -> None:
        self.variance = amplitude * amplitude
        self.size = len(drift)
        self.states = slice(start, start + self.size)
        self.has_complex_drift = np.iscomplexobj(drift)

        # Taylor's series of a step is in rate · gap, so that its coefficients are of order 1 in any unit of time.
        self.rate = float(np.abs(drift.real).max())
        F = np.array([drift.real, drift.imag] if self.has_complex_drift else [drift]) / self.rate
        self.series = np.zeros((len(F), 2, self.size, self.size, TERMS))
        expand(F, self.series)

    def _unit_steps(self, gaps: Array) -> Array:
        """[A − I, Q] at amplitude 1, (P, 2, d, d, n). For a complex drift P is 2, and the second is their change."""
        steps = np.empty((*self.series.shape[:-1], len(gaps)))
        discretise((0,) * self.size, self.series, self.rate, gaps, steps)
        firsts = np.flatnonzero(gaps == np.inf)  # A first state is from the stationary distribution: A = 0 and Q = I.
        steps[0, 0][..., firsts] = -np.eye(self.size)[..., None]
        steps[0, 1][..., firsts] = np.eye(self.size)[..., None]
        return steps

    def steps(self, gaps: Array) -> Array:
        """[A − I, Q] over each gap, (2, d, d, n)."""
        steps = self._unit_steps(gaps)[0]
        steps[1] *= self.variance
        return steps

    def change(self, gaps: Array, by_terms: Array) -> float:
        """This term's share of `StateSpace.change`."""
        if not self.has_complex_drift and not self.variance.imag:
            return 0.0

        by_A, by_Q = by_terms[:, self.states, self.states]
        unit_steps = self._unit_steps(gaps)
        change = self.variance.imag * np.vdot(by_Q, unit_steps[0, 1])
        if self.has_complex_drift:
            A_change, Q_change = unit_steps[1]
            change += np.vdot(by_A, A_change) + self.variance.real * np.vdot(by_Q, Q_change)
        return float(change)


class StateSpace:
    """A sum of processes, each given as a drift F and an amplitude. Each has the stationary covariance amplitude² I.

    A term's curve is the first entry of its state. The joint state holds the sum of the curves in place of the first.
    Precise rows pin that sum down but not its terms, so its variance would otherwise be a small difference of theirs.
    """

    def __init__(self, terms: Sequence[tuple[Array, Any]]) -> None:
        self.terms: list[_Term] = []
        self.size = 0
        for drift, amplitude in terms:
            self.terms.append(_Term(drift, amplitude, start=self.size))
            self.size += len(drift)
        self._later_curves = [term.states.start for term in self.terms[1:]]

    def steps(self, gaps: Array) -> Array:
        """[A, Q], (2, d, d, n): over a gap, x becomes Ax + N(0, Q). An infinite gap starts afresh."""
        if len(self.terms) == 1:
            steps = self.terms[0].steps(gaps)
        else:
            steps = np.zeros((2, self.size, self.size, len(gaps)))
            for term in self.terms:
                steps[:, term.states, term.states] = term.steps(gaps)

        # With S the matrix that adds a later curve to the first entry, A becomes SAS⁻¹ and Q becomes SQSᵀ.
        for curve in self._later_curves:
            steps[:, 0] += steps[:, curve]
            steps[0, :, curve] -= steps[0, :, 0]
            steps[1, :, 0] += steps[1, :, curve]

        for index in range(self.size):  # The terms gave A − I.
            steps[0, index, index] += 1
        return steps

    def showing(self, asked: Sequence[bool]) -> Array:
        """An invertible matrix that makes the joint state's first entry the sum of some terms' curves."""
        matrix = np.eye(self.size)
        matrix[0, 0] = asked[0]
        matrix[0, self._later_curves] = np.subtract(asked[1:], float(asked[0]))
        if not asked[0]:  # The sum of all takes the place of a curve that can be had back from the first entry.
            matrix[self.terms[list(asked).index(True)].states.start] = np.eye(self.size)[0]
        return matrix

    def by_terms(self, by_steps: Array) -> Array:
        """Turn a derivative by the joint `steps`, in place, into one by the steps of the separate terms."""
        for curve in self._later_curves:
            by_steps[:, curve] += by_steps[:, 0]
            by_steps[0, :, 0] -= by_steps[0, :, curve]
            by_steps[1, :, curve] += by_steps[1, :, 0]
        return by_steps

    def change(self, gaps: Array, by_terms: Array) -> float:
        """How much a function changes along the imaginary parts of the terms, given its derivative `by_terms`."""
        return sum(term.change(gaps, by_terms) for term in self.terms)


@dataclass(frozen=True, eq=False)
class Timeline:
    """The rows' times in rising order, in one series after another if they have `levels`.

    `order` holds the row at each time, or is None if the rows came in order.
    """

    times: Array
    order: Array | None
    levels: Array | None = None

    @classmethod
    def of(cls, times: Array, levels: Array | None = None) -> Timeline:
        times = np.asarray(times, dtype=np.float64)
        if levels is not None:
            order = np.lexsort((times, levels))
            return cls(times[order], order, levels[order])
        if (times[1:] >= times[:-1]).all():
            return cls(times, None)
        order = np.argsort(times, kind="stable")
        return cls(times[order], order)

    @cached_property
    def rows(self) -> Array:
        """The row at each time."""
        return np.arange(len(self.times)) if self.order is None else self.order

    def at(self, part: slice) -> Array | slice:
        """The rows at some of the times."""
        return part if self.order is None else self.order[part]

    def gaps(self, part: slice) -> Array:
        """The gap before each of these times, which is infinite for the first of a series.

        Only gaps are ever divided by a lengthscale, never times, so large timestamps keep their digits.
        """
        with_previous = slice(max(part.start - 1, 0), part.stop)
        gaps = np.diff(self.times[with_previous])
        if self.levels is not None:
            gaps[np.diff(self.levels[with_previous]) != 0] = np.inf
        return gaps if part.start else np.concatenate([[np.inf], gaps])

    def extended(self, times: Array, levels: Array | None = None) -> Timeline:
        """The timeline with further rows at `times`. At a tie they come after the present ones."""
        all_levels = None if self.levels is None else np.r_[self.levels, levels]
        joined = Timeline.of(np.concatenate([self.times, times]), all_levels)
        rows = np.concatenate([self.rows, len(self.times) + np.arange(len(times))])
        return Timeline(joined.times, rows[joined.rows], joined.levels)

    def reversed(self) -> Timeline:
        """The same rows with time running backwards."""
        return Timeline(-self.times[::-1], self.rows[::-1], None if self.levels is None else self.levels[::-1])
