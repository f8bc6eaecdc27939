"""The coordinates of a pooled parameter's effects δ, whose prior is N(0, σ²).

Taken as they are, the effects form a funnel with σ wherever the rows say little of them. Divided by σ, they form one
wherever the rows say much. So each is measured from about its posterior mean given σ, in about its posterior sd.
For that, each level's likelihood is taken for a Gaussian. That only shapes the coordinates: the density stays exact.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._means.pooling import Pool
from bayes_wreg._problem.problem import Problem


@dataclass(frozen=True, eq=False)
class EffectCoordinates:
    """δ = mean + spread · u, for the effects of one pool.

    Attributes:
        precisions, pulls: Each level's log likelihood is about pull · t − precision · t²/2. Here t is its effect, plus
            the step from `population` to the population's value. With zeros, u is δ/σ.
    """

    problem: Problem
    pool: Pool
    precisions: Any = 0.0
    pulls: Any = 0.0
    population: float | None = None

    @property
    def entries(self) -> slice:
        return self.problem.entries[self.pool.slot.key]

    def centred_on(self, point: Array, curvatures: Array) -> EffectCoordinates:
        """For the best effects at a `point`, where the negative log likelihood has these `curvatures` (K,) in δ/σ."""
        values = self.problem.split(point)
        variance = self.pool.sd(values) ** 2
        precisions = np.nan_to_num(curvatures[self.entries]).clip(0) / variance
        pulls = point[self.entries] * (precisions + 1 / variance)
        return replace(self, precisions=precisions, pulls=pulls, population=float(values[self.pool.slot.name]))

    def _given(self, points: Array) -> tuple[Array, Array, Array]:
        """σ, and each effect's mean and spread, from the other entries of some points."""
        values = self.problem.split(points)
        sd = self.pool.sd(values)[..., None]
        variance = sd**2 / (1 + self.precisions * sd**2)
        step: Array | float = 0.0
        if self.population is not None:
            step = self.pool.effects_between(self.population, values[self.pool.slot.name])[..., None]
        return sd, (self.pulls - self.precisions * step) * variance, np.sqrt(variance)

    def effects(self, points: Array, u: Array) -> Array:
        """δ, from all the coordinates u and the other entries of their points."""
        _, mean, spread = self._given(points)
        return mean + spread * u[..., self.entries]

    def coordinates(self, points: Array) -> Array:
        """The inverse of `effects`."""
        _, mean, spread = self._given(points)
        return (points[..., self.entries] - mean) / spread

    def log_prior(self, points: Array, jacobian: bool) -> Array:
        """That of the effects; or with `jacobian`, that of their coordinates."""
        sd, _, spread = self._given(points)
        log_densities = log_normal(points[..., self.entries] / sd, np.ones(1)) - np.log(sd)
        return np.sum(log_densities + (np.log(spread) if jacobian else 0.0), axis=-1)

    def pullback(self, points: Array, by_point: Array, jacobian: bool) -> None:
        """Add the derivatives of `log_prior` to `by_point` (B, K), and turn those by δ into those by u."""
        sd, mean, spread = self._given(points)
        effects = points[:, self.entries]
        by_effects = by_point[:, self.entries] - effects / sd**2
        by_point[:, self.entries] = by_effects * spread

        if self.pool.is_learned:
            # With s the spread, ∂log s/∂σ = s²/σ³. The mean goes as s², and the rest of δ as s.
            by_log_spread = by_effects * (effects + mean) + (1.0 if jacobian else 0.0)
            by_sd = (by_log_spread * spread**2 + effects**2 - sd**2) / sd**3
            by_point[:, self.problem.entries[self.pool.sd_name].start + self.pool.entry] += by_sd.sum(axis=1)

        population = self.problem.entries[self.pool.slot.name].start
        by_step = -np.sum(by_effects * self.precisions * spread**2, axis=1)
        by_point[:, population] += by_step / points[:, population] if self.pool.is_on_logarithm else by_step
