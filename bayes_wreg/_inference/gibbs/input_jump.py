"""A jump of the hyperparameters and the whole line, with the true inputs and the rows' unknowns integrated out.

With errors in x, a steep line explains a row by its error in x, and a shallow one takes it for an outlier or leaves its
limit unmet. No step that keeps the rows' unknowns passes from the one to the other.

The line is described by its normal scores z under a *reference*: the Gaussian posterior with the rows as at one mode.
So the density of (u, z) is the reference's, times each row's true likelihood over its reference one. That true
likelihood is an integral over how far the row's true inputs move the curve. It is estimated from a few candidates.
The present state counts among its own, so the move is exact (Andrieu and Roberts 2009, Ann. Statist. 37, 697).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.far_mass import PILOT_DRAWS, FarMass, find_far_mass
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.gibbs.moves import Move, State, accepts, fitted_by_importance
from bayes_wreg._inference.proposal import Proposal, log_sum_exp
from bayes_wreg._likelihoods.likelihood import Completed, log_normal
from bayes_wreg._solvers.given_slopes import GivenSlopes

MOST_ROWS = 32
"""On more rows the estimate grows noisy and costly, and one mode outweighs the rest."""
_CANDIDATES = 16
_LEAST_ADDED = 1e-20
"""The share of its noise's variance by which an exact row's inputs move the curve, so that the move has a density."""
_STATES_AT_ONCE = 256


@dataclass(frozen=True)
class _Lines:
    """B states (u, z), with their `coordinates`; and the log density and the `residuals` that their candidates give."""

    states: Array
    coordinates: Array
    log_density: Array
    residuals: Array


class JumpOverInputs(Move):
    """`proposal` is a first guess at the posterior of u, and `reference` holds the rows of one point."""

    def __init__(self, joint: Joint, solver: GivenSlopes, reference: Completed, proposal: Proposal) -> None:
        self.joint = joint
        self.solver = solver
        self.reference = reference

        rng = np.random.default_rng(0)
        self.proposal = self._near = fitted_by_importance(
            proposal.with_standard_axes(solver.n_free), partial(self._log_density, rng), rng
        )
        self.far = self._far_mass(rng)
        self.adapt([], rng)

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        trial = self._lines(self.proposal.draw(len(state.u), rng), rng)
        current = self._lines(self._with_scores(state), rng, state.residuals)
        back, forth = (self.proposal.log_density(lines.states) for lines in (current, trial))
        is_accepted = accepts(trial.log_density - current.log_density + back - forth, rng)
        u = trial.states[:, : state.u.shape[1]]
        return state.replaced_where(is_accepted, State(u, trial.coordinates, trial.residuals))

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        """Fit the proposal to its own importance draws. The chains may all be stuck, so it learns nothing from them."""
        self.proposal = self._near = fitted_by_importance(self._near, partial(self._log_density, rng), rng)
        if self.far is not None:
            far = replace(self.far, proposal=self.far.proposal.with_standard_axes(self.solver.n_free))
            self.proposal = far.added_to(self._near)

    def _log_density(self, rng: np.random.Generator, states: Array) -> Array:
        parts = slices(len(states), _STATES_AT_ONCE)
        return np.concatenate([self._lines(states[part], rng).log_density for part in parts])

    def _far_mass(self, rng: np.random.Generator) -> FarMass | None:
        """Where the true inputs hardly differ, the line may be very steep."""
        space = self.joint.density.space

        def estimated_density(u: Array) -> Array:
            scores = rng.standard_normal((len(u), self.solver.n_free))
            return self._log_density(rng, np.hstack([u, scores])) + squares(scores) / 2

        def with_slopes(u: Array) -> Array:
            points = space.natural(u)
            return np.hstack([points, self.solver.slopes(points)[0]])

        near = self._near.of_first_axes(space.size)
        pilot = near.weigh(estimated_density, PILOT_DRAWS, rng)
        return find_far_mass(near, estimated_density, self.joint.density, pilot, rng, with_slopes)

    def _references(self, count: int) -> Completed:
        return self.reference[np.zeros(count, int)]

    def _with_scores(self, state: State) -> Array:
        posteriors = self.solver.posteriors(self.joint.density.space.natural(state.u), self._references(len(state.u)))
        return np.hstack([state.u, posteriors.scores_of(state.coordinates)])

    def _lines(self, states: Array, rng: np.random.Generator, residuals: Array | None = None) -> _Lines:
        """The `residuals` of a present state make one of each row's candidates."""
        problem = self.solver.problem
        u, scores = np.hsplit(states, [self.joint.density.space.size])
        points, log_prior = self.joint.with_prior(u)
        values = problem.split(points)
        rows = self._references(len(u))
        posteriors = self.solver.posteriors(points, rows)
        coordinates = posteriors.at_scores(scores)

        measured, _, given_x = self.solver.given_x(values, coordinates)
        variance = problem.likelihood.variance(values)
        completed = given_x if rows.shifts is None else given_x + rows.shifts
        of_reference = log_normal(completed, variance / rows.multipliers + measured.added).sum(axis=1)

        added = np.maximum(measured.added, _LEAST_ADDED * variance)
        candidates = _candidates(given_x, added, variance, rng)
        if residuals is not None:
            candidates[0] = residuals
        log_weights = _log_prior_over_proposal(candidates, given_x, added, variance)
        log_weights += problem.likelihood.log_density(values, candidates)
        of_rows = log_sum_exp(log_weights).sum(axis=1)

        chosen = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=0)
        log_density = log_prior + posteriors.gaussian.log_marginal - squares(scores) / 2 + of_rows - of_reference
        return _Lines(states, coordinates, log_density, np.take_along_axis(candidates, chosen[None], axis=0)[0])


def _candidates(given_x: Array, added: Array, variance: Array, rng: np.random.Generator) -> Array:
    """Residuals (C, B, N). Half are what the errors in x would leave, and half are Cauchy at the size of the noise."""
    shape = (_CANDIDATES, *given_x.shape)
    left_by_inputs = given_x - np.sqrt(added) * rng.standard_normal(shape)
    of_noise = np.sqrt(variance) * np.tan(np.pi * rng.random(shape))
    return np.where(rng.random(shape) < 0.5, left_by_inputs, of_noise)


def _log_prior_over_proposal(candidates: Array, given_x: Array, added: Array, variance: Array) -> Array:
    """The log of the density that the errors in x give each candidate, over that of `_candidates`, less a constant."""
    by_inputs = log_normal(given_x - candidates, added)
    by_cauchy = -np.log(np.pi * np.sqrt(variance) * (1 + candidates**2 / variance))
    return by_inputs - np.logaddexp(by_inputs, by_cauchy)
