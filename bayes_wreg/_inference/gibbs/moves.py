"""The moves of a Gibbs sweep. Each leaves the posterior as it is, and advances all chains at once.

Drawing the rows' unknowns and the curve in turn is exact, but slow wherever the one holds the other in place: the
measurements drawn behind many limits, or the small weight of a row that was taken for an outlier. So each move here
has those unknowns integrated out. Only `MoveHyperparameters` takes them as given, and has the curve integrated out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array, level_sums
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.proposal import Proposal, normalised_weights
from bayes_wreg._solvers.conditional import Conditioned, LocalTerm

_ACCEPTANCE = 0.3
"""The share of accepted steps that a random walk is tuned to. It is near the best in few dimensions."""
_TUNING_RATE = 0.1
_IMPORTANCE_ROUNDS = 8
_FEW_COMPONENTS = 8
_ENDS_IN_ALL = 8
"""A jump's proposal with so few components gets more, each for an eighth of the states of the warm-up."""


@dataclass(frozen=True)
class State:
    """B chains. `local_terms` are those of the latest draw, and so serve only the first move after it."""

    u: Array
    coordinates: Array
    residuals: Array
    local_terms: Callable[[], list[LocalTerm]] = list

    def replaced_where(self, is_accepted: Array, trial: State) -> State:
        """With the trial's state in each chain that accepts it."""
        return State(
            np.where(is_accepted[:, None], trial.u, self.u),
            np.where(is_accepted[:, None], trial.coordinates, self.coordinates),
            np.where(is_accepted[:, None], trial.residuals, self.residuals),
        )


def accepts(log_ratio: Array, rng: np.random.Generator) -> Array:
    """The Metropolis–Hastings decision. A NaN is a rejection."""
    return log_ratio + rng.exponential(size=log_ratio.shape) > 0


class Move:
    """Call it on a state for the next."""

    is_tuning = True

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        raise NotImplementedError

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        """Learn from the recent states of the warm-up."""
        return


class RandomWalk:
    """Metropolis steps on some entries of u, whose size is tuned during the warm-up."""

    def __init__(self, entries: Array, root: Array) -> None:
        self.entries = entries
        self.root = root
        self.stride = 1.0

    def step(
        self, u: Array, current: Array, density: Callable[[Array], Array], rng: np.random.Generator, tune: bool
    ) -> tuple[Array, Array]:
        """The next u and its log density, from u and its `current` one."""
        trial = u.copy()
        trial[:, self.entries] += self.stride * rng.standard_normal((len(u), len(self.entries))) @ self.root.T
        proposed = density(trial)
        is_accepted = accepts(proposed - current, rng)
        if tune:
            self.stride *= np.exp(_TUNING_RATE * (is_accepted.mean() - _ACCEPTANCE))
        return np.where(is_accepted[:, None], trial, u), np.where(is_accepted, proposed, current)

    def adapt(self, history: list[State]) -> None:
        """Take the shape of the spread within the chains, which may lie in different modes."""
        u = np.array([state.u[:, self.entries] for state in history])
        departures = (u - u.mean(axis=0)).reshape(-1, len(self.entries))
        floor = 1e-3 * self.stride**2 * self.root @ self.root.T
        self.root = np.linalg.cholesky(departures.T @ departures / len(departures) + floor)
        self.stride = 2 / np.sqrt(len(self.entries))


class MoveNoise(Move):
    """The likelihood's parameters, given the curve."""

    def __init__(self, joint: Joint, walk: RandomWalk) -> None:
        self.joint = joint
        self.walk = walk

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        def density(u: Array) -> Array:
            return self.joint.given_residuals(u, state.residuals)

        u = state.u
        current = density(u)
        for _ in range(len(self.walk.entries) + 1):
            u, current = self.walk.step(u, current, density, rng, self.is_tuning)
        return replace(state, u=u)

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        self.walk.adapt(history)


class MoveHyperparameters:
    """Some hyperparameters given the completed rows: independent proposals, and then steps of a random walk.

    `proposal` is of the walk's entries. `across_aliases` is of all that do not belong to the likelihood.
    """

    is_tuning = True

    def __init__(self, joint: Joint, walk: RandomWalk, proposal: Proposal, across_aliases: Proposal | None) -> None:
        self.joint = joint
        self.walk = walk
        self.proposal = proposal
        self.across_aliases = across_aliases

    def __call__(self, u: Array, posteriors: Callable[[Array], Conditioned], rng: np.random.Generator) -> Array:
        def density(u: Array) -> Array:
            points, log_prior = self.joint.with_prior(u)
            return log_prior + posteriors(points).log_marginal

        proposals = [(self.walk.entries, self.proposal)]
        if self.across_aliases is not None:
            proposals.append((np.flatnonzero(~self.joint.of_likelihood), self.across_aliases))

        current = np.nan_to_num(density(u), nan=-np.inf)
        for entries, proposal in proposals:
            trial = u.copy()
            trial[:, entries] = proposal.draw(len(u), rng)
            proposed = density(trial)
            back, forth = np.split(proposal.log_density(np.vstack([u, trial])[:, entries]), 2)
            is_accepted = accepts(proposed - current + back - forth, rng)
            u = np.where(is_accepted[:, None], trial, u)
            current = np.where(is_accepted, proposed, current)

        for _ in range((len(self.walk.entries) + 1) // 2):
            u, current = self.walk.step(u, current, density, rng, self.is_tuning)
        return u

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        """Learn from the recent states of the warm-up."""
        self.walk.adapt(history)
        u = np.concatenate([state.u[:, self.walk.entries] for state in history])
        self.proposal = self.proposal.refitted(u, np.full(len(u), 1 / len(u)))


class Jump(Move):
    """An independent proposal of the hyperparameters and w together, from a mixture over the modes."""

    def __init__(self, joint: Joint, proposal: Proposal, adapts: bool) -> None:
        self.joint = joint
        self.proposal = proposal
        self.adapts = adapts

    def _log_weights(self, states: Array) -> Array:
        return self.joint(states) - self.proposal.log_density(states)

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        current = np.hstack([state.u, state.coordinates])
        trial = self.proposal.draw(len(current), rng)
        weight, trial_weight = np.split(self._log_weights(np.vstack([current, trial])), 2)
        is_accepted = accepts(trial_weight - weight, rng)
        u, coordinates = np.hsplit(np.where(is_accepted[:, None], trial, current), [state.u.shape[1]])
        return State(u, coordinates, self.joint.model.residuals(self.joint.density.space.natural(u), coordinates))

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        """Fit the proposal to the states, and then to its own importance draws, which go where no chain has been."""
        if not self.adapts:
            return
        states = np.concatenate([np.hstack([state.u, state.coordinates]) for state in history])
        self.proposal = self.proposal.refitted(states, np.full(len(states), 1 / len(states)))
        if len(self.proposal.shares) <= _FEW_COMPONENTS:
            self.proposal = self.proposal.with_components_at(self._ends(states))
        self.proposal = fitted_by_importance(self.proposal, self.joint, rng)

    def _ends(self, states: Array) -> list[Array]:
        """The states at each end of each of an equation's parameters. There, w may have quite another spread."""
        n_at_end = len(states) // _ENDS_IN_ALL
        in_mean = [owner.in_mean and not owner.shape for owner in self.joint.density.space.owners]
        orders = [np.argsort(states[:, axis]) for axis in np.flatnonzero(in_mean)]
        return [states[end] for order in orders for end in (order[:n_at_end], order[-n_at_end:])]


def fitted_by_importance(proposal: Proposal, density: Callable[[Array], Array], rng: np.random.Generator) -> Proposal:
    """A proposal for this log density, refitted to its own importance draws until half of them are effective."""
    count = 1000 + 100 * proposal.centres.shape[1]
    for _ in range(_IMPORTANCE_ROUNDS):
        drawn, log_weights = proposal.weigh(density, count, rng)
        if not np.isfinite(log_weights.max()):  # No draw has any density, so there is nothing to learn from.
            break
        weights = normalised_weights(log_weights)
        proposal = proposal.refitted(drawn, weights)
        if 1 / squares(weights) > count / 2:
            break
    return proposal


class MoveLevels(Move):
    """Each level's random effect on its own, given the rest of the curve.

    The proposal turns the effect toward a fresh draw from its prior, by an angle of any size. That leaves the prior as
    it is (Cotter and others 2013, Stat. Sci. 28, 424), so the likelihood of the level's rows alone decides.
    """

    _SMALLEST_TURN = 0.02

    def __init__(self, joint: Joint) -> None:
        self.joint = joint

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        problem = self.joint.model.problem
        values = problem.split(self.joint.density.space.natural(state.u))
        residuals = state.residuals
        log_density = problem.likelihood.log_density(values, residuals)
        for term in state.local_terms():
            angles = np.pi / 2 * self._SMALLEST_TURN ** rng.random((len(residuals), term.codes.max() + 1))
            rotated = np.cos(angles)[:, term.codes] * term.values + np.sin(angles)[:, term.codes] * term.redraw(rng)
            trial = residuals + term.values - rotated
            trial_density = problem.likelihood.log_density(values, trial)
            is_accepted = accepts(level_sums(term.codes, trial_density - log_density, angles.shape[1]), rng)[
                :, term.codes
            ]
            residuals = np.where(is_accepted, trial, residuals)
            log_density = np.where(is_accepted, trial_density, log_density)
        return State(state.u, state.coordinates, residuals)
