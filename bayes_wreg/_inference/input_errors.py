"""Errors in x: sample the slopes with the hyperparameters, then draw the true inputs, given which w is Gaussian."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array, require_memory
from bayes_wreg._errors import InputError
from bayes_wreg._inference.importance import sample
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, find_modes
from bayes_wreg._solvers.given_slopes import GivenSlopes, TrueInputs

_STEP = 1e-4


class _Differenced(Marginal):
    """With a gradient by central differences, which is enough for a mode that only centres a proposal."""

    def with_gradient(self, u: Array) -> tuple[Array, Array]:
        axes = _STEP * np.eye(self.space.size)
        around = u[:, None] + np.vstack([0 * axes[0], axes, -axes])
        found = self(around.reshape(-1, self.space.size)).reshape(len(u), -1)
        up, down = np.hsplit(found[:, 1:], 2)
        return found[:, 0], (up - down) / (2 * _STEP)


class SlopeSampler:
    """As `Gibbs`. `mode` is that of the fit that takes the inputs for exact."""

    def __init__(self, density: Marginal, mode: Mode, count: int) -> None:
        assert isinstance(density.solver, TrueInputs)
        size = len(density.solver.problem.coefficients.mean)
        require_memory(4.0 * count * (size + 1) ** 2, f"Errors in x with {size:,} coefficients", "Use fewer draws.")
        self.space, self.solver = density.space, GivenSlopes(density.solver, density.space.natural(mode.u))
        self.density = _Differenced(self.solver, True, density.progress)

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, None] | None:
        """Draws; or None, which leaves them to NUTS, if they cannot be trusted or some rows are limits."""
        if len(self.solver.likelihood.limited):
            return None
        learned, fault = sample(self.density, find_modes(self.density), draws, chains, rng)
        if fault is not None:
            return None
        u = self.space.coordinates(learned.points[:, : self.space.size])
        learned = self.from_draws(u, self.solver.draw(learned.points, rng), chains, rng)[0]
        return replace(learned, method="sampler"), None

    def from_draws(self, u: Array, drawn: Array, chains: int, rng: np.random.Generator) -> tuple[Learned, None]:
        """Components for draws of the hyperparameters, and of w beside the coefficients of the population's mean."""
        frame, points, uniform = self.solver.model.frame, self.space.natural(u), np.full(len(u), 1 / len(u))
        w, mean = np.hsplit(drawn, [len(frame.origin)])
        mean = mean.reshape(len(u), *self.solver.mean_shape)
        if not np.isfinite(factors := self.solver.factors(points, w, mean, rng)).all():
            fault = "In sampling the true inputs, the rows' precisions became too unequal for float64."
            raise InputError(fault, cure="State a larger error in y, or add extra_sd.", argument="input_sd")
        centre = self.space.natural(np.median(u, axis=0))
        learned = Learned("nuts", points, uniform, centre, chains, frame=frame.matrix, factors=factors)
        return replace(learned, population_mean=mean), None
