"""The unconstrained coordinates u in which hyperparameters are searched and integrated."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._problem.problem import Problem

_STEP = 1e-20


class Space:
    """The K entries of all parameters in a row. Arrays of coordinates or points have them on the last axis."""

    def __init__(self, problem: Problem) -> None:
        self._parts = [(each, problem.entries[each.name]) for each in problem.parameters]
        self.owners = [each for each in problem.parameters for _ in each.priors]
        """The parameter that each entry belongs to."""
        self.labels = [label for each in problem.parameters for label in each.labels or [None]]
        self.names, self.size = problem.entry_names, len(self.owners)
        self.priors = [prior for each in problem.parameters for prior in each.priors]
        self.positive = np.array([flag for each in problem.parameters for flag in each.positive], dtype=bool)
        self.sd_power = np.array([each.sd_power for each in self.owners], dtype=float)
        self.of_noise = np.array([each.of_noise for each in self.owners], dtype=bool)
        self.farthest = max((each.farthest for each in self.owners), default=np.inf)

    def natural(self, u: Array) -> Array:
        """The points, in the values as they are stated."""
        points = np.empty_like(u)
        with np.errstate(all="ignore"):
            for each, entries in self._parts:
                points[..., entries] = each.values(u[..., entries])
        return points

    def coordinates(self, points: Array) -> Array:
        return np.concatenate([points[..., :0], *(each.coordinates(points[..., at]) for each, at in self._parts)], -1)

    def is_extreme(self, u: Array) -> Array:
        """Whether each coordinate is near the end of what can be computed."""
        return np.abs(u * self.positive) > self.farthest - 50

    def typical(self) -> Array:
        """The coordinates of each prior's bulk."""
        return np.concatenate([each.typical() for each, _ in self._parts])

    def with_prior(self, u: Array, jacobian: bool = True) -> tuple[Array, Array]:
        """The points, and the log prior density of u, or without `jacobian` that of the points."""
        points, total = self.natural(u), np.zeros(u.shape[:-1], u.dtype)
        with np.errstate(all="ignore"):
            for each, entries in self._parts:
                total += each.log_prior(points[..., entries])
                if jacobian:
                    total += each.log_jacobian(u[..., entries])
        return points, total

    def with_derivatives(self, u: Array, jacobian: bool) -> tuple[Array, Array, Array, Array]:
        """`with_prior` for a batch (B, K), then ∂points/∂u (B, K, K) and the prior's gradient, by a complex step."""
        points, prior = self.with_prior(u[:, None] + 1j * _STEP * np.eye(self.size), jacobian)
        return points[:, 0].real, prior[:, 0].real, points.imag / _STEP, prior.imag / _STEP
