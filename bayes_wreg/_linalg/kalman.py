"""C⁻¹ in O(N), where C is the covariance of a state-space model plus independent noise.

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


class NotDefiniteError(ArithmeticError):
    """Given the rows before it, `row` has no variance that float64 can hold."""

    def __init__(self, row: int) -> None:
        self.row = row


@dataclass(frozen=True, eq=False)
class Filtered:
    """One block, in order of time. These are the arguments and results of `forward`."""

    steps: Array
    noise: Array
    white: Array
    ahead: Array
    before: Array
    logdet: float


@dataclass(frozen=True, eq=False)
class Smoothed:
    """One block, at the times `part`. The arrays are those of `backward`."""

    part: slice
    filtered: Filtered
    solved: Array
    diagonal: Array
    explained: Array
    by_steps: Array


class Kalman(Precision):
    """`noise` is each row's variance. The root maps values to their standardised innovations, in order of time."""

    def __init__(self, model: StateSpace, timeline: Timeline, noise: Array) -> None:
        self.model, self.timeline, self.noise = model, timeline, noise
        self._states = (0,) * model.size

    def _parts(self, n_columns: int) -> list[slice]:
        size = self.model.size
        return list(slices(len(self.noise), max(250, 130_000 // (2 * size**2 + size + 2 * n_columns)) // 16 * 16 + 8))

    def _start(self, n_columns: int) -> Array:
        return np.zeros((self.model.size, self.model.size + n_columns))

    def _filter(self, part: slice, Y: Array, state: Array, ahead: bool = False, before: bool = False) -> Filtered:
        """Y holds the values at the times `part` alone. The flags ask for those results."""
        steps = self.model.steps(self.timeline.gaps(part))
        # Numba would compile afresh for an array that is read-only, or in another order.
        noise, Y = (np.require(each, np.float64, ["C", "W"]) for each in (self.noise[self.timeline.at(part)], Y))
        found = np.empty(Y.shape), np.empty((len(Y) * ahead, state.shape[1])), np.empty((len(Y) * before, *state.shape))
        logdet = forward(self._states, steps, noise, Y, state, *found)
        if not math.isfinite(logdet):
            raise NotDefiniteError(self.timeline.rows[part][np.isfinite(found[0]).all(axis=1).argmin()])
        return Filtered(steps, noise, *found, logdet)

    def _innovations(self, Y: Array, last: Array | None = None) -> Iterator[tuple[slice, Array]]:
        """`root` of Y (N, C) or of [Y last], block by block. A whole pass also leaves `logdet`."""
        width, logdet = Y.shape[1] + (last is not None), 0.0
        state = self._start(width)
        for part in self._parts(width):
            rows = self.timeline.at(part)
            block = self._filter(part, Y[rows] if last is None else np.column_stack([Y[rows], last[rows]]), state)
            logdet -= block.logdet
            yield part, block.white
        self.logdet = logdet

    def smoothed(self, Y: Array, with_gradient: bool = False, white: Array | None = None) -> Iterator[Smoothed]:
        """The blocks for Y (N, C), last first. `white` stands in for its standardised innovations."""
        parts, starts = self._parts(Y.shape[1]), [self._start(Y.shape[1])]
        for part in parts[:-1]:
            starts.append(starts[-1].copy())
            self._filter(part, Y[self.timeline.at(part)], starts[-1])
        state = self._start(Y.shape[1])
        for part, start in zip(parts[::-1], starts[::-1], strict=True):
            block = self._filter(part, Y[self.timeline.at(part)], start, True, with_gradient)
            if white is not None:
                block.white[:] = white[part]
            count, by_steps = len(block.white), np.empty((*block.steps.shape[:3], len(block.before)))
            found = np.empty(block.white.shape), np.empty(count), np.empty((count, state.shape[1])), by_steps
            backward(self._states, block.steps, block.noise, block.white, block.ahead, block.before, state, *found)
            yield Smoothed(part, block, *found)

    def root(self, A: Array) -> Array:
        white = np.empty(A.shape)
        for part, block in self._innovations(A.reshape(len(A), -1)):
            white.reshape(len(A), -1)[part] = block
        return white

    def gram(self, A: Array, last: Array | None = None) -> Array:
        return np.sum([white.T @ white for _, white in self._innovations(A, last)], axis=0)

    def root_transposed(self, A: Array) -> Array:
        return self._solve(A, white=A.reshape(len(A), -1))

    def times(self, A: Array) -> Array:
        return self._solve(A)

    def _solve(self, A: Array, white: Array | None = None) -> Array:
        """A whole pass also leaves `diagonal`."""
        Y = A.reshape(len(A), -1)
        solved, diagonal = np.empty(Y.shape), np.empty(len(A))
        for block in self.smoothed(Y, white=white):
            rows = self.timeline.at(block.part)
            solved[rows], diagonal[rows] = block.solved, block.diagonal
        self.diagonal = diagonal
        return solved.reshape(A.shape)

    @cached_property
    def logdet(self) -> float:
        self.root(np.zeros(len(self.noise)))
        return self.logdet

    @cached_property
    def diagonal(self) -> Array:
        self._solve(np.zeros(len(self.noise)))
        return self.diagonal

    def draw_curves(self, size: int, rng: np.random.Generator) -> Array:
        """(N, size) draws of the process itself, from its prior."""
        x, curves = np.zeros((self.model.size, size)), np.empty((len(self.noise), size))
        for part in self._parts(x.size):
            block = np.empty((part.stop - part.start, size))
            simulate(self.model.steps(self.timeline.gaps(part)), rng.standard_normal((len(block), *x.shape)), x, block)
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


class Interpolation:
    """The process at M new times, given its noisy values at the N rows. The new times join them as rows not seen."""

    def __init__(self, rows: Kalman, times: Array) -> None:
        self.n_rows, self.size = len(rows.noise), len(times)
        noise = np.concatenate([rows.noise, np.full(self.size, np.inf)])
        self.joined = Kalman(rows.model, rows.timeline.extended(times), noise)

    def _smooth(self, joined: Kalman, Y: Array) -> tuple[Array, Array, Array]:
        """At the new times: the means (M, C); and Pe₀ and (I − NP)e₀, both (M, d), whose product is the variance."""
        d = joined.model.size
        mean, cross, rest = np.empty((self.size, Y.shape[1])), np.empty((self.size, d)), np.empty((self.size, d))
        for block in joined.smoothed(np.vstack([Y, np.zeros(mean.shape)])):
            rows = joined.timeline.rows[block.part] - self.n_rows
            new = np.flatnonzero(rows >= 0)
            rows, ahead, explained = rows[new], block.filtered.ahead.take(new, 0), block.explained.take(new, 0)
            mean[rows], cross[rows] = ahead[:, d:] + explained[:, d:], ahead[:, :d]
            rest[rows] = np.eye(d)[0] - explained[:, :d]
        return mean, cross, rest

    def moments(self, Y: Array) -> tuple[Array, Array, Array]:
        """The means (M, C) given each column of Y, the variances, and the variances that those were subtracted from.

        Just before a precise row that ends a long gap, that subtraction cancels. With time reversed it does not.
        """
        mean, cross, rest = self._smooth(self.joined, Y)
        variance, before = np.einsum("md,md->m", cross, rest), cross[:, 0]
        if (variance < 1e-6 * before).any():
            mirror = Kalman(self.joined.model, self.joined.timeline.reversed(), self.joined.noise)
            _, cross, rest = self._smooth(mirror, Y[:, :0])
            variance = np.where(cross[:, 0] < before, np.einsum("md,md->m", cross, rest), variance)
            before = np.minimum(before, cross[:, 0])
        return mean, variance.clip(0), before

    def covariance(self) -> Array:
        """(M, M), in O(N + M²). With only zeros to see, the filter carries an error from one time to the next."""
        joined, d = self.joined, self.joined.model.size
        _, cross, rest = self._smooth(joined, np.empty((self.n_rows, 0)))
        places = np.flatnonzero(joined.timeline.rows >= self.n_rows)
        order = joined.timeline.rows[places] - self.n_rows
        lower, carried, state, start = np.zeros((self.size,) * 2), cross[order], joined._start(d), 0
        for index, place in enumerate(places.tolist()):
            state[:, d:] = np.eye(d)
            for each in slices(place + 1 - start, 4001):
                joined._filter(
                    slice(start + each.start, start + each.stop), np.zeros((each.stop - each.start, d)), state
                )
                state[np.abs(state) < 1e-290] = 0  # Arithmetic on subnormal numbers is slow.
            carried[:index], start = carried[:index] @ state[:, d:].T, place + 1
            lower[order[index], order[: index + 1]] = carried[: index + 1] @ rest[order[index]]
        return lower + lower.T - np.diag(lower.diagonal())

    def draw_errors(self, size: int, rng: np.random.Generator) -> Array:
        """(size, M) draws of the process less its mean: a curve from the prior, less what its noisy rows say of it."""
        joined, errors = self.joined, np.empty((size, self.size))
        for some in slices(size, min(64, 2**23 // len(joined.noise))):
            curve = joined.draw_curves(some.stop - some.start, rng)
            seen = curve[: self.n_rows]
            seen += np.sqrt(joined.noise[: self.n_rows, None]) * rng.standard_normal(seen.shape)
            errors[some] = (curve[self.n_rows :] - self._smooth(joined, seen)[0]).T
        return errors
