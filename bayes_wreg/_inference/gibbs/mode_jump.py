"""A jump between modes beside groups or a kernel, with the rows' unknowns integrated out.

A far row is explained either by a large effect or as an outlier, and no step that keeps its multiplier passes from the
one to the other. So each mode proposes hyperparameters of its own, and then a curve from its *working Gaussian*: the
posterior with the rows completed as at that mode. The prior of the curve cancels between that Gaussian and the true
posterior, so the move needs only residuals and marginal likelihoods.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.gibbs.moves import Move, State, accepts, fitted_by_importance
from bayes_wreg._inference.importance import Proposal, log_sum_exp
from bayes_wreg._inference.search.trusted_rows import JointMode
from bayes_wreg._likelihoods.likelihood import Completed, log_normal
from bayes_wreg._solvers.conditional import ONE_DRAW, Conditioned

MOST_ROWS = 32
"""Each row adds to the misfit of a working Gaussian, so on more rows hardly a jump is accepted."""
_MOST_MODES = 6
_LEAST_NOISE = -2.0
"""A mode's curve may pass through its rows, and its noise then shrinks far below the posterior's. This is its log."""


class JumpBetweenModes(Move):
    """An independent proposal from an equal mixture over the heaviest `modes`."""

    def __init__(self, joint: Joint, modes: list[JointMode]) -> None:
        self.joint = joint
        modes = modes[:_MOST_MODES]
        residuals = np.array([mode.residuals for mode in modes])
        self.rows = joint.completed(np.array([mode.u for mode in modes]), residuals, None)
        rng = np.random.default_rng(0)
        self.proposals = [
            fitted_by_importance(self._first_guess(mode), partial(self._estimated_density, index, rng), rng)
            for index, mode in enumerate(modes)
        ]

    def _first_guess(self, mode: JointMode) -> Proposal:
        space = self.joint.density.space
        centre = np.where(space.of_noise, mode.u.clip(min=_LEAST_NOISE), mode.u)
        sds = np.where([owner.in_mean for owner in space.owners], np.linalg.norm(mode.axes, axis=1), 1.0)
        return Proposal(np.ones(1), centre[None], np.diag(sds)[None])

    def _working(self, which: Array, u: Array) -> tuple[Completed, Conditioned]:
        """The rows of these modes, and their working Gaussians at the points u."""
        rows = self.rows[which]
        return rows, self.joint.model.given(rows)(self.joint.density.space.natural(u))

    def _log_working_over_prior(self, u: Array, residuals: Array, rows: Completed, gaussians: Conditioned) -> Array:
        """The log density of each curve under its working Gaussian, less that under its prior."""
        problem = self.joint.model.problem
        variance = problem.likelihood.variance(problem.split(self.joint.density.space.natural(u))) / rows.multipliers
        completed = residuals if rows.shifts is None else residuals + rows.shifts
        return log_normal(completed, variance).sum(axis=1) - gaussians.log_marginal

    def _estimated_density(self, index: int, rng: np.random.Generator, u: Array) -> Array:
        """The log of the marginal density of u within one mode, estimated from one curve at each point."""
        rows, gaussians = self._working(np.full(len(u), index), u)
        residuals = gaussians.draw(ONE_DRAW, rng).residuals[0]
        return self.joint.given_residuals(u, residuals) - self._log_working_over_prior(u, residuals, rows, gaussians)

    def _log_weights(self, u: Array, residuals: Array) -> Array:
        """The log of the posterior over the proposal."""
        n_modes = len(self.proposals)
        every_u, every_residuals = (np.tile(array, (n_modes, 1)) for array in (u, residuals))
        working = self._working(np.repeat(np.arange(n_modes), len(u)), every_u)
        of_curves = self._log_working_over_prior(every_u, every_residuals, *working).reshape(n_modes, len(u))
        of_points = np.array([proposal.log_density(u) for proposal in self.proposals])
        return self.joint.given_residuals(u, residuals) - log_sum_exp(of_points + of_curves)

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        n_chains = len(state.u)
        which = rng.integers(len(self.proposals), size=n_chains)
        trial = np.array([proposal.draw(n_chains, rng) for proposal in self.proposals])[which, np.arange(n_chains)]
        drawn = self._working(which, trial)[1].draw(ONE_DRAW, rng)

        both = self._log_weights(np.vstack([state.u, trial]), np.vstack([state.residuals, drawn.residuals[0]]))
        weight, trial_weight = np.split(both, 2)
        is_accepted = accepts(trial_weight - weight, rng)
        return state.replaced_where(is_accepted, State(trial, drawn.coordinates[0], drawn.residuals[0]))
