"""C⁻¹ in O(N), where C is the covariance of a state-space model plus independent noise.

Kalman's filter predicts each row from those before it. The errors of these predictions, the innovations, are
independent: divided by their sds they are the whitened values, and their variances multiply to det C. The smoother then
runs backwards, and gives C⁻¹y and the diagonal of C⁻¹.

The rows are taken in blocks that stay in the cache, and nothing is kept between passes. The smoother remembers only the
filter's state at the start of each block, and filters the block again on its way back.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.kalman_loops import backward, forward, simulate
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._linalg.state_space import StateSpace, Timeline

_BLOCK_NUMBERS = 130_000
"""A block whose arrays hold this many numbers, about a megabyte, stays in the cache."""

_LEAST_BLOCK_ROWS = 250
"""With fewer rows in a block, the calls from Python cost more than the loops."""


class NotDefiniteError(ArithmeticError):
    """Given the rows before it, `row` has no variance that float64 can hold."""

    def __init__(self, row: int) -> None:
        self.row = row


@dataclass(frozen=True, eq=False)
class Filtered:
    """The filter's results for one block of rows, in order of time. `kalman_loops.forward` describes the arrays."""

    steps: Array
    noise: Array
    innovations: Array
    predicted: Array
    previous: Array
    logdet: float


@dataclass(frozen=True, eq=False)
class Smoothed:
    """The smoother's results for the block at the times `part`. `kalman_loops.backward` describes the arrays."""

    part: slice
    filtered: Filtered
    solved: Array
    diagonal: Array
    correction: Array
    by_steps: Array


def _as_compiled(array: Array) -> Array:
    """The array as float64, writable and in C order. For any other kind, Numba would compile the loops afresh."""
    return np.require(array, np.float64, ["C", "W"])


class Kalman(Precision):
    """C⁻¹ for a process observed at the times of `timeline`, where `noise` is each row's variance.

    Its root maps values to their standardised innovations, which come in order of time.
    """

    def __init__(self, model: StateSpace, timeline: Timeline, noise: Array) -> None:
        self.model = model
        self.timeline = timeline
        self.noise = noise
        self._states = (0,) * model.size  # The loops take the number of states as the length of a tuple.

    def _parts(self, n_columns: int) -> list[slice]:
        """Cut the timeline into blocks."""
        d = self.model.size
        numbers_per_row = 2 * d**2 + d + 2 * n_columns
        n_rows = max(_LEAST_BLOCK_ROWS, _BLOCK_NUMBERS // numbers_per_row)
        # An odd multiple of 8 stops the entries of one step, a block length apart, from evicting each other.
        return list(slices(len(self.noise), n_rows // 16 * 16 + 8))

    def steps(self, part: slice) -> Array:
        """[A, Q] into each of these times."""
        return self.model.steps(self.timeline.gaps(part))

    def empty_state(self, n_columns: int) -> Array:
        """The state with which either loop starts: a d×d matrix beside a vector for each column, all zero."""
        return np.zeros((self.model.size, self.model.size + n_columns))

    def filter(
        self, part: slice, Y: Array, state: Array, keep_predicted: bool = False, keep_previous: bool = False
    ) -> Filtered:
        """Advance `state` in place through the times `part`, at which the values are Y."""
        steps = self.steps(part)
        noise = _as_compiled(self.noise[self.timeline.at(part)])
        innovations = np.empty(Y.shape)
        predicted = np.empty((len(Y) if keep_predicted else 0, state.shape[1]))
        previous = np.empty((len(Y) if keep_previous else 0, *state.shape))

        logdet = forward(self._states, steps, noise, _as_compiled(Y), state, innovations, predicted, previous)
        if not math.isfinite(logdet):
            first_failure = np.isfinite(innovations).all(axis=1).argmin()
            raise NotDefiniteError(self.timeline.rows[part][first_failure])
        return Filtered(steps, noise, innovations, predicted, previous, logdet)

    def _smooth(self, part: slice, filtered: Filtered, state: Array) -> Smoothed:
        """Take the smoother's `state` back in place through one filtered block."""
        n_rows = len(filtered.innovations)
        solved = np.empty(filtered.innovations.shape)
        diagonal = np.empty(n_rows)
        correction = np.empty((n_rows, state.shape[1]))
        by_steps = np.empty((*filtered.steps.shape[:3], len(filtered.previous)))

        from_filter = (filtered.steps, filtered.noise, filtered.innovations, filtered.predicted, filtered.previous)
        backward(self._states, *from_filter, state, solved, diagonal, correction, by_steps)
        return Smoothed(part, filtered, solved, diagonal, correction, by_steps)

    def _innovations(self, Y: Array, last: Array | None = None) -> Iterator[tuple[slice, Array]]:
        """The standardised innovations of Y (N, C) or of [Y last], block by block. A whole pass also sets `logdet`."""
        n_columns = Y.shape[1] if last is None else Y.shape[1] + 1
        state = self.empty_state(n_columns)
        logdet = 0.0
        for part in self._parts(n_columns):
            rows = self.timeline.at(part)
            values = Y[rows] if last is None else np.column_stack([Y[rows], last[rows]])
            block = self.filter(part, values, state)
            logdet -= block.logdet
            yield part, block.innovations
        self.logdet = logdet

    def smoothed(self, Y: Array, with_gradient: bool = False, innovations: Array | None = None) -> Iterator[Smoothed]:
        """Smooth Y (N, C), and yield the blocks from last to first. `innovations`, if given, replace those of Y."""
        parts = self._parts(Y.shape[1])

        starts = [self.empty_state(Y.shape[1])]
        for part in parts[:-1]:
            state = starts[-1].copy()
            self.filter(part, Y[self.timeline.at(part)], state)
            starts.append(state)

        smoother_state = self.empty_state(Y.shape[1])
        for part, start in zip(parts[::-1], starts[::-1], strict=True):
            block = self.filter(
                part, Y[self.timeline.at(part)], start, keep_predicted=True, keep_previous=with_gradient
            )
            if innovations is not None:
                block.innovations[:] = innovations[part]
            yield self._smooth(part, block, smoother_state)

    def root(self, A: Array) -> Array:
        Y = A.reshape(len(A), -1)
        whitened = np.empty(Y.shape)
        for part, innovations in self._innovations(Y):
            whitened[part] = innovations
        return whitened.reshape(A.shape)

    def gram(self, A: Array, last: Array | None = None) -> Array:
        return np.sum([innovations.T @ innovations for _, innovations in self._innovations(A, last)], axis=0)

    def root_transposed(self, A: Array) -> Array:
        # C⁻¹ = RᵀR, and the filter applies R. So the smoother alone, with A as the innovations, applies Rᵀ.
        return self._solve(A, innovations=A.reshape(len(A), -1))

    def times(self, A: Array) -> Array:
        return self._solve(A)

    def _solve(self, A: Array, innovations: Array | None = None) -> Array:
        """C⁻¹A, in the order of the rows. It also sets `diagonal`, which the same pass gives."""
        Y = A.reshape(len(A), -1)
        solved = np.empty(Y.shape)
        diagonal = np.empty(len(A))
        for block in self.smoothed(Y, innovations=innovations):
            rows = self.timeline.at(block.part)
            solved[rows] = block.solved
            diagonal[rows] = block.diagonal
        self.diagonal = diagonal
        return solved.reshape(A.shape)

    @cached_property
    def logdet(self) -> float:
        self.root(np.zeros(len(self.noise)))  # Any pass of the filter sets it.
        return self.logdet

    @cached_property
    def diagonal(self) -> Array:
        self._solve(np.zeros(len(self.noise)))  # Any pass of the smoother sets it.
        return self.diagonal

    def draw_curves(self, size: int, rng: np.random.Generator) -> Array:
        """Draws of the process itself from its prior, without the noise, (N, size)."""
        states = np.zeros((self.model.size, size))
        curves = np.empty((len(self.noise), size))
        for part in self._parts(states.size):
            block = np.empty((part.stop - part.start, size))
            normals = rng.standard_normal((len(block), *states.shape))
            simulate(self.steps(part), normals, states, block)
            curves[self.timeline.at(part)] = block
        return curves

    def dense(self) -> Array:
        return self.times(np.eye(len(self.noise)))

    def condition(self) -> float:
        return 1.0  # The filter never forms C, and its accuracy does not depend on C's condition.

    def inverse(self) -> Precision:
        raise NotImplementedError("C itself is the kernel's matrix plus the noise.")

    def extended(self, count: int) -> Precision:
        raise NotImplementedError("Only a prior is extended, and none is a series.")
