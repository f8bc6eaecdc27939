"""A sum of stationary Gauss–Markov processes on a line, as the steps of one state from each time to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.kalman_loops import TERMS, discretise, expand


class _Term:
    """A complex drift or amplitude is a real one with a tiny imaginary step, which is carried as a derivative."""

    def __init__(self, drift: Array, amplitude: Any, start: int) -> None:
        self.variance, self.states = amplitude * amplitude, slice(start, start + len(drift))
        self.rate = float(np.abs(drift.real).max())
        F = np.array([drift.real, drift.imag] if np.iscomplexobj(drift) else [drift]) / self.rate
        self.series = np.zeros((len(F), 2, *drift.shape, TERMS))
        expand(F, self.series)

    def _unit_steps(self, gaps: Array) -> Array:
        """[A − I, Q] at amplitude 1; and after them, for a complex drift, their imaginary parts."""
        steps, size = np.empty((*self.series.shape[:-1], len(gaps))), self.series.shape[2]
        discretise((0,) * size, self.series, self.rate, gaps, steps)
        if gaps[0] == np.inf:
            steps[0, ..., 0] = -np.eye(size), np.eye(size)
        return steps

    def steps(self, gaps: Array) -> Array:
        steps = self._unit_steps(gaps)[0]
        steps[1] *= self.variance
        return steps

    def change(self, gaps: Array, weights: Array) -> float:
        """The imaginary part of Σ weights ∘ steps."""
        if len(self.series) == 1 and not self.variance.imag:
            return 0.0
        (by_A, by_Q), ((_, Q), *moved) = weights[:, self.states, self.states], self._unit_steps(gaps)
        by_drift = sum(np.vdot(by_A, dA) + self.variance.real * np.vdot(by_Q, dQ) for dA, dQ in moved)
        return float(by_drift + self.variance.imag * np.vdot(by_Q, Q))


class StateSpace:
    """Each term is a drift F and an amplitude: dx = Fx dt + noise, whose stationary covariance is amplitude² I.

    A term's curve is the first entry of its state. The joint state holds the sum of the curves in place of the first.
    Precise rows pin that sum down but not its terms, so its variance would otherwise be a small difference of theirs.
    """

    def __init__(self, terms: Sequence[tuple[Array, Any]]) -> None:
        *starts, self.size = accumulate((len(drift) for drift, _ in terms), initial=0)
        self.terms, self._heads = [_Term(*each, start) for each, start in zip(terms, starts, strict=True)], starts[1:]

    def steps(self, gaps: Array) -> Array:
        """[A, Q], (2, d, d, n): over a gap, x becomes Ax + N(0, Q). An infinite first gap starts afresh."""
        steps = np.zeros((2, self.size, self.size, len(gaps))) if self._heads else self.terms[0].steps(gaps)
        for term in self.terms if self._heads else ():
            steps[:, term.states, term.states] = term.steps(gaps)
        for head in self._heads:
            steps[:, 0] += steps[:, head]
            steps[0, :, head] -= steps[0, :, 0]
            steps[1, :, 0] += steps[1, :, head]
        for index in range(self.size):
            steps[0, index, index] += 1
        return steps

    def by_terms(self, by_steps: Array) -> Array:
        """Turn a derivative by `steps`, in place, into one by the terms' own steps."""
        for head in self._heads:
            by_steps[:, head] += by_steps[:, 0]
            by_steps[0, :, 0] -= by_steps[0, :, head]
            by_steps[1, :, head] += by_steps[1, :, 0]
        return by_steps

    def change(self, gaps: Array, by_terms: Array) -> float:
        """The imaginary part that complex terms give to a function with that derivative."""
        return sum(term.change(gaps, by_terms) for term in self.terms)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Rising `times`. `order` holds the row at each, or is None where the rows are in order already."""

    times: Array
    order: Array | None

    @classmethod
    def of(cls, times: Array) -> Timeline:
        times = np.asarray(times, dtype=np.float64)
        if (times[1:] >= times[:-1]).all():
            return cls(times, None)
        order = np.argsort(times, kind="stable")
        return cls(times[order], order)

    @cached_property
    def rows(self) -> Array:
        return np.arange(len(self.times)) if self.order is None else self.order

    def at(self, part: slice) -> Array | slice:
        """The rows at some of the times."""
        return part if self.order is None else self.order[part]

    def gaps(self, part: slice) -> Array:
        """From the time before to each of these. Only differences are ever scaled, which keeps timestamps exact."""
        if part.start:
            return self.times[part] - self.times[part.start - 1 : part.stop - 1]
        return np.concatenate([[np.inf], self.times[1 : part.stop] - self.times[: part.stop - 1]])

    def extended(self, times: Array) -> Timeline:
        """With further rows. At a tie they come after the present ones."""
        joined = Timeline.of(np.concatenate([self.times, times]))
        rows = np.concatenate([self.rows, len(self.times) + np.arange(len(times))])
        return Timeline(joined.times, rows[joined.rows])

    def reversed(self) -> Timeline:
        return Timeline(-self.times[::-1], self.rows[::-1])
