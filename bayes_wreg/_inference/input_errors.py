"""Errors in x: the slopes are sampled with the hyperparameters, since all else is Gaussian given them."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from bayes_wreg._common import Array, require_memory
from bayes_wreg._errors import InputError
from bayes_wreg._inference.far_mass import FarMass
from bayes_wreg._inference.gibbs.input_jump import MOST_ROWS, JumpOverInputs
from bayes_wreg._inference.gibbs.sampler import Gibbs
from bayes_wreg._inference.gibbs.unreached import MOST_UNREACHED
from bayes_wreg._inference.importance import sample
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Differenced, Marginal
from bayes_wreg._inference.proposal import Proposal
from bayes_wreg._inference.search.modes import Mode, find_modes
from bayes_wreg._inference.tails import FEW_DRAWS
from bayes_wreg._means.noisy_inputs import NoisyInputs
from bayes_wreg._solvers.given_slopes import GivenSlopes

_MOST_MODES = 4
_WIDE_SLOPES = 10.0
"""In the slopes' sds at face value."""


class _GibbsWithInputs(Gibbs):
    """On few rows, it also jumps between lines."""

    def __init__(self, density: Marginal, face_value_modes: list[Mode], count: int) -> None:
        super().__init__(density, face_value_modes, count)
        self.far: FarMass | None = None
        if self.problem.data.n_rows > MOST_ROWS:
            return
        best = self.modes[0]
        reference = self.joint.completed(best.u[None], best.residuals[None], None)
        jump = JumpOverInputs(self.joint, cast(GivenSlopes, density.solver), reference, self._lines(face_value_modes))
        self.far = jump.far
        self.moves.insert(1, jump)  # It needs the latest w, which only the first move leaves as it is.

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, Fault | None]:
        learned, fault = super().sample(draws, chains, rng)
        if self.far is not None and self._rests_on_rare_slopes(learned, self.far):
            learned = replace(learned, coefficient_order=min(learned.coefficient_order, 2.0))
        return learned, fault

    def _rests_on_rare_slopes(self, learned: Learned, far: FarMass) -> bool:
        """Whether much of a slope's variance lies so far out that only a few draws are due there."""
        solver = cast(GivenSlopes, self.density.solver)
        drawn = solver.slopes(learned.points)[0]
        squared_scores = (((solver.slopes(far.points)[0] - drawn.mean(axis=0)) / drawn.std(axis=0)) ** 2).max(axis=1)
        descending = np.argsort(-squared_scores)
        rare = descending[np.cumsum(far.masses[descending]) < FEW_DRAWS / len(drawn)]
        return bool(far.masses[rare] @ squared_scores[rare] > MOST_UNREACHED)

    def _lines(self, face_value_modes: list[Mode]) -> Proposal:
        """Equal shares for the modes at face value, the best modes over the rows' unknowns, and a wide range of slopes.

        Those last modes tell little of the likelihood's parameters, since the true inputs can take up every residual.
        """
        centres = [mode.u for mode in face_value_modes]
        roots = [mode.root for mode in face_value_modes]
        is_slope = np.array([owner.name == "slope" for owner in self.space.owners])
        for mode in self.search.modes[:_MOST_MODES]:
            centres.append(np.where(self.joint.of_likelihood & ~self.space.of_noise, 0.0, mode.u))
            roots.append(np.eye(self.space.size))
        centres.append(face_value_modes[0].u)
        roots.append(np.diag(np.where(is_slope, _WIDE_SLOPES, 1.0)))
        return Proposal.of(np.zeros(len(centres)), np.array(centres), np.array(roots))


class WithSlopes:
    """The ladder, over the hyperparameters and the slopes. `modes` are those of the fit that takes x for exact."""

    def __init__(self, density: Marginal, modes: list[Mode], count: int) -> None:
        problem = density.solver.problem
        n_coefs = len(problem.coefficients.mean)
        require_memory(
            4.0 * count * (n_coefs + 1) ** 2, f"Errors in x with {n_coefs:,} coefficients", "Use fewer draws."
        )
        self.space = density.space
        self.solver = GivenSlopes(density.solver, self.space.natural(modes[0].u), cast(NoisyInputs, problem.mean))
        self.density = Differenced(self.solver, True, density.progress)

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, Fault | None]:
        """Draws, and why they cannot be trusted. Gaussian noise needs Gibbs only if the quicker sampler fails."""
        modes = find_modes(self.density)
        if self.solver.problem.likelihood.is_gaussian:
            drawn, fault = sample(self.density, modes, draws, chains, rng)
            if fault is None:
                fields = self.solver.kept(drawn.points, self.solver.draw(drawn.points, rng), None, rng)
                learned = Learned("sampler", drawn.points, drawn.weights, drawn.centre, chains)
                return self._finished(replace(learned, **fields)), None
        learned, fault = _GibbsWithInputs(self.density, modes, draws * chains).sample(draws, chains, rng)
        return self._finished(learned), fault

    def from_draws(
        self, points: Array, drawn: dict[str, Array], chains: int, rng: np.random.Generator
    ) -> tuple[Learned, None]:
        """As `Gibbs.from_draws`."""
        problem = self.solver.plain.problem
        population = self.solver.population
        values = problem.split(points)
        w = drawn[problem.w_name]
        errors = drawn["input_error"].reshape(len(w), *population.variance.shape) * np.sqrt(population.variance)
        slopes = w[:, population.columns].T[..., None] - population.coupling(values)
        residuals = problem.rows.y - w @ problem.rows.dense_X.T + np.sum(slopes * errors.swapaxes(0, 1), axis=0)

        coordinates = np.hstack([self.solver.plain.frame.coordinates(w), drawn["input_mean"]])
        fields = self.solver.kept(points, coordinates, problem.likelihood.complete(values, residuals, rng), rng)
        learned = Learned("nuts", points, np.full(len(w), 1 / len(w)), points[0], chains)
        row_weight = problem.likelihood.row_weights(values, residuals).mean(axis=0)
        return self._finished(replace(learned, row_weight=row_weight, **fields)), None

    def _finished(self, learned: Learned) -> Learned:
        """Without the slopes, which the triangles now hold, and centred on the medians."""
        if learned.factors is None or not np.isfinite(learned.factors).all():
            fault = "In sampling the true inputs, the rows' precisions became too unequal for float64."
            raise InputError(fault, cure="State a larger error in y, or add extra_sd.", argument="input_sd")
        points = learned.points[:, : self.space.size]
        centre = self.space.natural(np.median(self.space.coordinates(points), axis=0))
        row_weight = learned.row_weight if self.solver.problem.likelihood.allows_outliers else None
        orders = None if learned.orders is None else learned.orders[: self.space.size]
        return replace(learned, points=points, centre=centre, row_weight=row_weight, orders=orders)
