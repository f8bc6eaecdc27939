"""Sampling the hyperparameters by independence Metropolis, with proposals that importance sampling has tuned.

The proposal is a mixture of Student-t's, at first one at each mode of the marginal density. A few pilot runs refit it
to their own weighted draws. The chains then accept a proposed point with the ratio of its importance weight to that of
their present point. Proposals do not depend on the chain, so all are evaluated in one batch, and their mean importance
weight estimates the evidence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.convergence import chain_fault
from bayes_wreg._inference.far_mass import find_far_mass
from bayes_wreg._inference.interpolant import Interpolant
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.proposal import Proposal, normalised_weights
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.tails import FOR_DRAWS

_WIDENING = 1.1
"""The first proposal is this much wider than the Gaussians at the modes."""

_LEAST_PILOT_DRAWS = 600
_PILOT_DRAWS_PER_AXIS = 100
_MOST_PILOT_RUNS = 6
_GOOD_EFFICIENCY = 0.4
"""Tuning ends when the effective sample size of a pilot run is this share of its draws."""
_FEWEST_EFFECTIVE_PER_AXIS = 0.1
"""It also ends when so few of them are effective that a refit would hardly move the proposal."""
_FEW_ROWS = 100
"""On so few, a batch of evaluations costs about as much as proposing them."""
_WARM_UP = 50
_MOST_THINNING = 16
_HOPELESS_EFFICIENCY = 0.003
"""If the last pilot run is less efficient than this, no thinning that is allowed will give enough effective draws."""
_MOST_LOG_VARIANCE_RATIO = 0.3
"""For 4,000 draws. It is 15% in an sd, or about ten Monte Carlo errors of a normal's."""
_MOST_SD_ERROR = 0.05
"""The Monte Carlo error of a weighted sd, as a share of it."""
_EVIDENCE_DRAWS = 4000


def sample(
    density: Marginal, modes: list[Mode], draws: int, chains: int, rng: np.random.Generator, persists: bool = True
) -> tuple[Learned, Fault | None]:
    """Draws of the hyperparameters, and why they cannot be trusted. If it `persists`, it first tries heavy thinning."""
    proposal, pilot = _tune(density, modes, rng)
    far = find_far_mass(proposal, density, density, (pilot.u, pilot.log_weights), rng)
    if far is not None:
        proposal = far.added_to(proposal)
    most_thinning = _MOST_THINNING if persists and pilot.efficiency > _HOPELESS_EFFICIENCY else 1

    interpolant = None
    if len(modes) == 1 and density.is_smooth and not density.solver.is_cheap:
        log_densities = pilot.log_weights + pilot.proposal.log_density(pilot.u)
        interpolant = Interpolant.through(density, pilot.u, log_densities, proposal.centres[0], proposal.roots[0])

    # Thin so that each draw that is kept is worth a whole independent one, or less where evaluations are costly.
    is_small = density.solver.batched and density.solver.problem.data.n_rows <= _FEW_ROWS
    effective_per_draw = 1.0 if density.solver.is_cheap or is_small or interpolant else 0.3
    thinning = min(most_thinning, math.ceil(effective_per_draw / pilot.efficiency))

    batch = pilot
    while True:
        # Each chain starts at an importance draw, which is already close to a draw of the posterior.
        starts = batch.u[rng.choice(len(batch.u), chains, p=batch.weights)]
        start_log_weights = density(starts) - proposal.log_density(starts)
        batch = _Batch.draw(proposal, interpolant or density, chains * (_WARM_UP + draws * thinning), rng)
        states = _run_chains(batch, starts, start_log_weights, rng)[:, _WARM_UP::thinning]

        fault = _sampling_fault(states, batch, density.space.names)
        if fault is None or thinning >= most_thinning:
            break
        proposal = proposal.refitted(batch.u, batch.weights)
        thinning = min(_MOST_THINNING, 4 * thinning)

    points = density.space.natural(states.reshape(chains * draws, -1))
    equal_weights = np.full(len(points), 1 / len(points))
    centre = density.space.natural(modes[0].u)
    learned = Learned("sampler", points, equal_weights, centre, chains, **_evidence(batch.log_weights))
    if len(modes) > 1:
        orders = _orders_beside_rare_modes(points, density.space.natural(batch.u), batch.weights)
        learned = replace(learned, orders=orders)
    if far is not None:
        learned = replace(
            far.beside(learned), weighted_sds=_weighted_sds(density.space.natural(batch.u), batch.weights)
        )
    return learned, fault


@np.errstate(all="ignore")
def _weighted_sds(proposed: Array, weights: Array) -> Array:
    """`Learned.weighted_sds`. Far mass gets many more proposals than draws, so they can fix an sd that rests on it."""
    proposed = proposed[weights > 0]
    weights = weights[weights > 0]
    squared_distances = (proposed - weights @ proposed) ** 2
    variances = weights @ squared_distances
    relative_errors = np.sqrt(weights**2 @ (squared_distances - variances) ** 2) / (2 * variances)
    return np.where(relative_errors < _MOST_SD_ERROR, np.sqrt(variances), np.nan)


@np.errstate(all="ignore")
def _orders_beside_rare_modes(draws: Array, proposed: Array, weights: Array) -> Array:
    """`Learned.orders`, by which a value has no sd if that rests on modes too rare to be drawn in due proportion.

    The proposals visit even those often, so their weighted variance shows what the draws' should have been.
    """
    is_weighted = weights > 0
    variances = weights[is_weighted] @ (proposed[is_weighted] - draws.mean(axis=0)) ** 2
    is_amiss = np.abs(np.log(variances / draws.var(axis=0))) > _MOST_LOG_VARIANCE_RATIO * np.sqrt(4000 / len(draws))
    return np.where(is_amiss, 2 * FOR_DRAWS, np.inf)


@dataclass(frozen=True)
class _Batch:
    """Points u that a proposal drew, with their importance weights: as logs, and normalised."""

    proposal: Proposal
    u: Array
    log_weights: Array
    weights: Array

    @classmethod
    def draw(
        cls, proposal: Proposal, density: Callable[[Array], Array], count: int, rng: np.random.Generator
    ) -> _Batch:
        u, log_weights = proposal.weigh(density, count, rng)
        return cls(proposal, u, log_weights, normalised_weights(log_weights))

    @property
    def efficiency(self) -> float:
        """The effective sample size, 1/Σw², as a share of the number of points."""
        return float(1 / (len(self.u) * squares(self.weights)))


def _tune(density: Marginal, modes: list[Mode], rng: np.random.Generator) -> tuple[Proposal, _Batch]:
    """A proposal that pilot runs have fitted to the posterior, and the last of those runs."""
    proposal = Proposal.at_modes(modes, _WIDENING)
    count = max(_LEAST_PILOT_DRAWS, _PILOT_DRAWS_PER_AXIS * density.space.size)
    for _ in range(_MOST_PILOT_RUNS):
        pilot = _Batch.draw(proposal, density, count, rng)
        proposal = proposal.refitted(pilot.u, pilot.weights)
        is_too_poor_to_learn_from = pilot.efficiency * count < density.space.size * _FEWEST_EFFECTIVE_PER_AXIS
        if pilot.efficiency > _GOOD_EFFICIENCY or is_too_poor_to_learn_from:
            break
    return proposal, pilot


def _run_chains(batch: _Batch, starts: Array, start_log_weights: Array, rng: np.random.Generator) -> Array:
    """(chains, steps, K): the states of chains that each take an equal part of the batch as their proposals."""
    n_chains, size = starts.shape
    proposed = batch.u.reshape(n_chains, -1, size)
    log_weights = batch.log_weights.reshape(n_chains, -1)

    states = np.empty_like(proposed)
    for chain in range(n_chains):
        held = _metropolis(log_weights[chain], start_log_weights[chain], rng)
        states[chain] = np.vstack([proposed[chain], starts[chain]])[held]
    return states


def _metropolis(log_weights: Array, start_log_weight: float, rng: np.random.Generator) -> Array:
    """The index of the proposal that one chain holds at each step, or −1 while it is still at its start."""
    # A proposal is accepted if U < w / w_held for a uniform U, and −log U is exponential.
    thresholds = log_weights + rng.exponential(size=len(log_weights))

    held = -1
    held_log_weight = start_log_weight
    indices = []
    for index, (threshold, log_weight) in enumerate(zip(thresholds.tolist(), log_weights.tolist(), strict=True)):
        if threshold > held_log_weight:
            held = index
            held_log_weight = log_weight
        indices.append(held)
    return np.array(indices)


def _sampling_fault(draws: Array, batch: _Batch, names: list[str]) -> Fault | None:
    """Why draws (chain, draw, K) from this batch of proposals cannot be trusted; or None."""
    # A weight of over 2%, and over 40 times the mean, shows a place that the proposal all but misses.
    largest_weight = batch.weights.max()
    if largest_weight > max(0.02, 40 / len(batch.weights)):
        apart = np.abs(batch.u[batch.weights.argmax()] - batch.u.mean(axis=0)) / batch.u.std(axis=0)
        return Fault(f"one proposal carries {largest_weight:.0%} of the importance weight", [names[apart.argmax()]])

    # These chains go wrong only by sticking. If the repeats alone show an ample ESS, ArviZ need not be loaded.
    count = draws.shape[0] * draws.shape[1]
    repeats = np.unique(draws[..., 0], return_counts=True)[1]
    ess_from_repeats = count**2 / (repeats @ repeats)
    return None if ess_from_repeats > count / 3 else chain_fault(draws, names, "split")


def evidence_from_draws(density: Marginal, u: Array, rng: np.random.Generator) -> dict[str, Any]:
    """The evidence by importance sampling, from a Student-t that is fitted to another sampler's draws u."""
    root = np.linalg.cholesky(np.atleast_2d(np.cov(u.T)))
    proposal = Proposal(np.ones(1), u.mean(axis=0)[None], root[None])
    _, log_weights = proposal.weigh(density, _EVIDENCE_DRAWS, rng)
    return _evidence(log_weights)


def _evidence(log_weights: Array) -> dict[str, Any]:
    """The log of the mean importance weight and its Monte Carlo error, as fields of `Learned`."""
    largest = log_weights.max()
    log_mean = largest + np.log(np.exp(log_weights - largest).mean())
    relative_variance = float(squares(normalised_weights(log_weights))) - 1 / len(log_weights)
    return {"log_evidence": float(log_mean), "evidence_error": math.sqrt(max(0.0, relative_variance))}
