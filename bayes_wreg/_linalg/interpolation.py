"""The posterior of a state-space process at new times: its means, variances, covariance and draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.kalman import Kalman
from bayes_wreg._linalg.state_space import StateSpace, Timeline

_CANCELLED = 1e-6
"""A variance below this share of the one that it was subtracted from has lost six digits."""

_NEARLY_SUBNORMAL = 1e-290
_ROWS_BETWEEN_FLUSHES = 4001
"""Arithmetic on subnormal numbers is slow, so an error that has decayed nearly that far is set to zero this often."""

_MOST_CURVES = 64
_MOST_CURVE_VALUES = 2**23
"""Curves are drawn that many at a time, or fewer if they would hold more values than this, which take 64 MB."""


class _AtNewTimes(NamedTuple):
    """The smoother's results at M new times, for d states. P and N are as in `kalman_loops`, and e₀ picks the curve."""

    mean: Array
    """The curve's mean given each column of values, (M, C)."""
    predicted: Array
    """Pe₀, the covariance of the state with the curve given the earlier rows, (M, d)."""
    unexplained: Array
    """(I − NP)e₀, which takes off what the later rows explain, (M, d)."""

    @property
    def variance(self) -> Array:
        """The curve's variance given all the rows, e₀ᵀ(P − PNP)e₀."""
        return np.einsum("md,md->m", self.predicted, self.unexplained)


class _Joined(Kalman):
    """The rows, and after them new times with infinite noise, at which only the terms that are `asked` are the curve.

    The filter takes a state's first entry for the curve. So the state is turned as it steps to a new time, and turned
    back as it steps on.
    """

    def __init__(self, model: StateSpace, timeline: Timeline, noise: Array, asked: Sequence[bool]) -> None:
        super().__init__(model, timeline, noise)
        self.asked = asked

    def reversed(self) -> _Joined:
        return _Joined(self.model, self.timeline.reversed(), self.noise, self.asked)

    def steps(self, part: slice) -> Array:
        steps = super().steps(part)
        if all(self.asked):
            return steps
        A, Q = steps
        turn = self.model.showing(self.asked)
        places = np.arange(part.start, part.stop)
        is_new, follows_new = np.isinf(self.noise[self.timeline.rows[[places, places - 1]]])
        A[..., is_new] = np.einsum("ij,jkn->ikn", turn, A[..., is_new])
        Q[..., is_new] = np.einsum("ij,jkn,lk->iln", turn, Q[..., is_new], turn)
        A[..., follows_new] = np.einsum("ijn,jk->ikn", A[..., follows_new], np.linalg.inv(turn))
        return steps


class Interpolation:
    """The process at M new times, given its noisy values at the N rows.

    The new times join the rows as further ones with infinite noise, so the same filter and smoother serve.
    """

    def __init__(self, rows: Kalman, times: Array, levels: Array | None, asked: Sequence[bool]) -> None:
        self.n_rows = len(rows.noise)
        self.size = len(times)
        noise = np.concatenate([rows.noise, np.full(self.size, np.inf)])
        self.joined = _Joined(rows.model, rows.timeline.extended(times, levels), noise, asked)

    def _smooth(self, joined: Kalman, Y: Array) -> _AtNewTimes:
        """Smooth the rows' values Y (N, C), and keep the results at the new times."""
        d = joined.model.size
        mean = np.empty((self.size, Y.shape[1]))
        covariance = np.empty((self.size, d))
        unexplained = np.empty((self.size, d))

        for block in joined.smoothed(np.vstack([Y, np.zeros(mean.shape)])):
            rows = joined.timeline.rows[block.part]
            in_block = np.flatnonzero(rows >= self.n_rows)
            new = rows[in_block] - self.n_rows
            predicted = block.filtered.predicted.take(in_block, 0)
            correction = block.correction.take(in_block, 0)

            mean[new] = predicted[:, d:] + correction[:, d:]
            covariance[new] = predicted[:, :d]
            unexplained[new] = np.eye(d)[0] - correction[:, :d]
        return _AtNewTimes(mean, covariance, unexplained)

    def moments(self, Y: Array) -> tuple[Array, Array, Array]:
        """The means (M, C) given each column of Y, the variances, and the variances given the rows on one side only.

        A variance is that last one less what the rows on the other side explain, so their ratio shows how many digits
        it lost. Just before a precise row that ends a long gap it loses many, but with time reversed it does not.
        """
        forwards = self._smooth(self.joined, Y)
        variance = forwards.variance
        one_sided = forwards.predicted[:, 0]

        if (variance < _CANCELLED * one_sided).any():
            backwards = self._smooth(self.joined.reversed(), Y[:, :0])
            variance = np.where(backwards.predicted[:, 0] < one_sided, backwards.variance, variance)
            one_sided = np.minimum(one_sided, backwards.predicted[:, 0])
        return forwards.mean, variance.clip(0), one_sided

    def covariance(self) -> Array:
        """The covariance (M, M) of the curve at the new times, in O(N + M²).

        Between an earlier time s and a later one t it is (L Pₛe₀)ᵀ (I − NₜPₜ)e₀, where L carries the filter's error
        from s to t.
        """
        d = self.joined.model.size
        smoothed = self._smooth(self.joined, np.empty((self.n_rows, 0)))
        positions = np.flatnonzero(self.joined.timeline.rows >= self.n_rows)
        order = self.joined.timeline.rows[positions] - self.n_rows

        triangle = np.zeros((self.size, self.size))
        carried = smoothed.predicted[order]
        state = self.joined.empty_state(d)
        start = 0
        for index, position in enumerate(positions.tolist()):
            L = self._error_transition(state, start, position + 1)
            carried[:index] = carried[:index] @ L.T
            triangle[order[index], order[: index + 1]] = carried[: index + 1] @ smoothed.unexplained[order[index]]
            start = position + 1
        return triangle + triangle.T - np.diag(triangle.diagonal())

    def _error_transition(self, state: Array, start: int, stop: int) -> Array:
        """Advance `state` through these times, and give the matrix that carries an error of its mean across them.

        That matrix is what becomes of the identity, as the means, when the filter sees only zeros.
        """
        d = self.joined.model.size
        state[:, d:] = np.eye(d)
        for first in range(start, stop, _ROWS_BETWEEN_FLUSHES):
            part = slice(first, min(first + _ROWS_BETWEEN_FLUSHES, stop))
            self.joined.filter(part, np.zeros((part.stop - part.start, d)), state)
            state[np.abs(state) < _NEARLY_SUBNORMAL] = 0
        return state[:, d:]

    def draw_errors(self, size: int, rng: np.random.Generator) -> Array:
        """Draws (size, M) of the process less its posterior mean.

        Each is a curve from the prior, less the posterior mean given noisy values of that curve at the rows.
        """
        errors = np.empty((size, self.size))
        noise_sd = np.sqrt(self.joined.noise[: self.n_rows, None])
        for draws in slices(size, min(_MOST_CURVES, _MOST_CURVE_VALUES // len(self.joined.noise))):
            curves = self.joined.draw_curves(draws.stop - draws.start, rng)
            observed = curves[: self.n_rows]
            observed += noise_sd * rng.standard_normal(observed.shape)
            errors[draws] = (curves[self.n_rows :] - self._smooth(self.joined, observed).mean).T
        return errors
