"""A jump between modes, and to far mass, with the rows' unknowns integrated out.

A far row is explained either by a large effect or as an outlier, and no step that keeps its multiplier passes from the
one to the other. So each mode proposes hyperparameters of its own, and then a curve from its *working Gaussian*: the
posterior with the rows completed as at that mode. The prior of the curve cancels between that Gaussian and the true
posterior, so the move needs only residuals and marginal likelihoods.

Far from every mode, the rows start at face value and are reweighted a few times. That gives a working Gaussian for any
hyperparameters, and so an estimate of their marginal density, with which to search for far mass.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.far_mass import PILOT_DRAWS, find_far_mass
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.gibbs.moves import Move, State, accepts, fitted_by_importance
from bayes_wreg._inference.proposal import Proposal, log_sum_exp
from bayes_wreg._inference.search.trusted_rows import JointMode
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._solvers.conditional import ONE_DRAW, THE_MEAN, Conditioned

MOST_ROWS = 32
"""Each row adds to the misfit of a working Gaussian, so on more rows hardly a jump is accepted."""
_MOST_MODES = 6
_LEAST_NOISE = -2.0
"""A mode's curve may pass through its rows, and its noise then shrinks far below the posterior's. This is its log."""
_REWEIGHTINGS = 2
_FAR_SWEEPS = 0.25
"""The share of sweeps that try for far mass, which costs several solves."""
_WORTH_JUMPING = 1e-3
"""Fainter mass than this is due only a few draws. It is left to the outskirts."""


@dataclass(frozen=True)
class _Working:
    """The working Gaussians at B points, and the completed rows that give them."""

    joint: Joint
    u: Array
    rows: Completed
    gaussians: Conditioned

    @classmethod
    def of(cls, joint: Joint, u: Array, rows: Completed) -> _Working:
        return cls(joint, u, rows, joint.model.given(rows)(joint.density.space.natural(u)))

    @classmethod
    def from_face_value(cls, joint: Joint, u: Array, rng: np.random.Generator) -> _Working:
        working = cls.of(joint, u, Completed(np.ones((len(u), joint.model.problem.data.n_rows))))
        for _ in range(_REWEIGHTINGS):
            residuals = working.gaussians.draw(THE_MEAN, rng).residuals[0]
            working = cls.of(joint, u, joint.completed(u, residuals, None))
        return working

    def log_over_prior(self, residuals: Array) -> Array:
        """The log density of each curve, less that under its prior."""
        problem = self.joint.model.problem
        variance = problem.likelihood.variance(problem.split(self.joint.density.space.natural(self.u)))
        return self.rows.log_density(residuals, variance) - self.gaussians.log_marginal

    def estimated_density(self, rng: np.random.Generator) -> Array:
        """The log of the marginal density of u, estimated from one curve at each point."""
        residuals = self.gaussians.draw(ONE_DRAW, rng).residuals[0]
        return self.joint.given_residuals(self.u, residuals) - self.log_over_prior(residuals)


class JumpBetweenModes(Move):
    """An independent proposal from an equal mixture: over the heaviest modes, and any `far` mass that is worth it."""

    def __init__(self, joint: Joint, modes: list[JointMode]) -> None:
        self.joint = joint
        modes = modes[:_MOST_MODES]
        residuals = np.array([mode.residuals for mode in modes])
        self.rows = joint.completed(np.array([mode.u for mode in modes]), residuals, None)
        self.n_modes = len(modes)
        self.passes_between_modes = len(modes) > 1 and not joint.model.is_explicit  # Otherwise `Jump` does.

        rng = np.random.default_rng(0)
        densities = [partial(self._density_within, index, rng) for index in range(self.n_modes)]
        guesses = map(self._first_guess, modes)
        self.proposals = [fitted_by_importance(*pair, rng) for pair in zip(guesses, densities, strict=True)]

        def density_anywhere(u: Array) -> Array:
            return _Working.from_face_value(joint, u, rng).estimated_density(rng)

        # Modes may share their hyperparameters, and so their estimates: only the heaviest is a safe measure.
        pilot = self.proposals[0].weigh(densities[0], PILOT_DRAWS, rng)
        self.far = find_far_mass(Proposal.joined(self.proposals), density_anywhere, joint.density, pilot, rng)
        self.reaches_far_mass = self.far is not None and self.far.masses.sum() > _WORTH_JUMPING
        if self.far is not None and self.reaches_far_mass:
            self.proposals.append(self.far.proposal)

    def _first_guess(self, mode: JointMode) -> Proposal:
        space = self.joint.density.space
        centre = np.where(space.of_noise, mode.u.clip(min=_LEAST_NOISE), mode.u)
        sds = np.where([owner.in_mean for owner in space.owners], np.linalg.norm(mode.axes, axis=1), 1.0)
        return Proposal(np.ones(1), centre[None], np.diag(sds)[None])

    def _density_within(self, mode: int, rng: np.random.Generator, u: Array) -> Array:
        return _Working.of(self.joint, u, self.rows[np.full(len(u), mode)]).estimated_density(rng)

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        n_chains = len(state.u)
        chains = np.arange(n_chains)
        goes_far = self.reaches_far_mass and rng.random() < _FAR_SWEEPS
        if not (goes_far or self.passes_between_modes):
            return state
        proposals = self.proposals if goes_far else self.proposals[: self.n_modes]
        which = rng.integers(len(proposals), size=n_chains)
        trial_u = np.array([proposal.draw(n_chains, rng) for proposal in proposals])[which, chains]

        # Every part of the mixture is solved at both the present points and the trial's.
        u = np.vstack([state.u, trial_u])
        at_modes = self.rows[np.repeat(np.arange(self.n_modes), len(u))]
        parts = [_Working.of(self.joint, np.tile(u, (self.n_modes, 1)), at_modes)]
        if goes_far:
            parts.append(_Working.from_face_value(self.joint, u, rng))

        drawn = [part.gaussians.draw(ONE_DRAW, rng) for part in parts]
        chosen = which * len(u) + n_chains + chains
        coordinates = np.vstack([part.coordinates[0] for part in drawn])[chosen]
        trial = State(trial_u, coordinates, np.vstack([part.residuals[0] for part in drawn])[chosen])

        residuals = np.vstack([state.residuals, trial.residuals])
        of_curves = np.hstack([part.log_over_prior(np.tile(residuals, (len(part.u) // len(u), 1))) for part in parts])
        of_points = np.array([proposal.log_density(u) for proposal in proposals])
        log_proposal = log_sum_exp(of_points + np.nan_to_num(of_curves, nan=-np.inf).reshape(of_points.shape))
        weight, trial_weight = np.split(self.joint.given_residuals(u, residuals) - log_proposal, 2)
        return state.replaced_where(accepts(trial_weight - weight, rng), trial)
