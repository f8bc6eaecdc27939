"""The unconstrained coordinates u in which hyperparameters are searched and integrated.

A *point* holds the hyperparameters as the user states them, such as sds and periods. Its *coordinates* range over the
whole real line: a positive value has its logarithm, for example. Each `Parameter` supplies its own map.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.effect_coordinates import EffectCoordinates
from bayes_wreg._priors.parameter import Differentiated
from bayes_wreg._problem.problem import Problem

_EXTREME_MARGIN = 50.0
"""A log within this of the largest that can be computed counts as extreme."""


class Space:
    """The K entries of all the parameters, in a row. Arrays of coordinates or points have them on the last axis.

    Attributes:
        size: K.
        owners: The `Parameter` that each entry belongs to.
        names, labels, priors: Each entry's name, its label within its parameter (None for a scalar), and its prior.
        positive: Whether each entry is positive, and so has a logarithm for its coordinate.
        sd_power: The step in each coordinate that multiplies an sd by e: 1 for an sd, −2 for a precision, and 0 for an
            entry that sets no sd.
        of_noise: Whether each entry sets an sd of the noise.
        farthest: The largest size of a logarithm at which the density is worth computing.
    """

    def __init__(self, problem: Problem) -> None:
        parameters = problem.parameters
        self._parts = [(parameter, problem.entries[parameter.name]) for parameter in parameters]
        self.owners = [parameter for parameter in parameters for _ in parameter.priors]
        self.size = len(self.owners)

        self.names = problem.entry_names
        self.labels = [label for parameter in parameters for label in parameter.labels or [None]]
        self.priors = [prior for parameter in parameters for prior in parameter.priors]

        self.positive = np.array([flag for parameter in parameters for flag in parameter.positive], dtype=bool)
        self.sd_power = np.array([owner.sd_power for owner in self.owners], dtype=float)
        self.of_noise = np.array([owner.of_noise for owner in self.owners], dtype=bool)
        pools = [pool for pool in problem.pools.values() if pool.slot.key in problem.entries]
        self._effects = [EffectCoordinates(problem, pool) for pool in pools]
        self.farthest = max((owner.farthest for owner in self.owners), default=np.inf)

    def natural(self, u: Array) -> Array:
        """The points that have these coordinates."""
        points = np.empty_like(u)
        with np.errstate(all="ignore"):
            for parameter, entries in self._parts:
                points[..., entries] = parameter.values(u[..., entries])
            for effects in self._effects:
                points[..., effects.entries] = effects.effects(points, u)
        return points

    def coordinates(self, points: Array) -> Array:
        """The coordinates of these points."""
        if not self._parts:
            return points[..., :0]
        u = np.concatenate([parameter.coordinates(points[..., entries]) for parameter, entries in self._parts], -1)
        for effects in self._effects:
            u[..., effects.entries] = effects.coordinates(points)
        return u

    def extended_to(self, problem: Problem) -> Space:
        """That of a problem with the same hyperparameters and then more, in which these keep their coordinates."""
        space = Space(problem)
        space._effects = self._effects
        return space

    def centre_effects(self, point: Array, curvatures: Array) -> None:
        """Give the effects of pooled parameters the coordinates of `EffectCoordinates.centred_on`."""
        self._effects = [effects.centred_on(point, curvatures) for effects in self._effects]

    def is_extreme(self, u: Array) -> Array:
        """Whether each coordinate is near the end of what can be computed."""
        return np.abs(u * self.positive) > self.farthest - _EXTREME_MARGIN

    def typical(self) -> Array:
        """The coordinates of a point in the bulk of every prior."""
        return np.concatenate([parameter.typical() for parameter, _ in self._parts])

    def with_prior(self, u: Array, jacobian: bool = True) -> tuple[Array, Array]:
        """The points, and the log prior density of their coordinates; or without `jacobian`, of the points."""
        points = self.natural(u)
        log_prior = np.zeros(u.shape[:-1], u.dtype)
        with np.errstate(all="ignore"):
            for parameter, entries in self._parts:
                log_prior += parameter.log_prior(points[..., entries])
                if jacobian:
                    log_prior += parameter.log_jacobian(u[..., entries])
            for effects in self._effects:
                log_prior += effects.log_prior(points, jacobian)
        return points, log_prior

    def differentiated(self, u: Array, jacobian: bool) -> Differentiated:
        """`with_prior` for a batch (B, K), with the chain rule that leads back to u."""
        parts = [(parameter.differentiated(u[:, entries], jacobian), entries) for parameter, entries in self._parts]

        points = np.hstack([part.values for part, _ in parts])
        log_prior = np.sum([part.log_prior for part, _ in parts], axis=0)
        for effects in self._effects:
            points[:, effects.entries] = effects.effects(points, u)
            log_prior += effects.log_prior(points, jacobian)

        def pullback(by_point: Array) -> Array:
            for effects in self._effects:
                effects.pullback(points, by_point, jacobian)
            return np.hstack([part.pullback(by_point[:, entries]) for part, entries in parts])

        return Differentiated(points, log_prior, pullback)
