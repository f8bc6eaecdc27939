"""The search for faint, far mass, which a proposal's own draws would never show it.

With few rows, the noise can often explain all that an equation or a term does. That leaves a low plateau far from the
mode, with perhaps a thousandth of the mass and a third of some variance. So *scouts* are drawn from much wider
distributions. Where a scout is far likelier than the proposal makes it, a further component is put there, around which
the next scouts are drawn. A posterior without such mass costs one small round.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.proposal import Proposal, log_sum_exp, normalised_weights
from bayes_wreg._inference.space import Space
from bayes_wreg._solvers.solver import Solver

PILOT_DRAWS = 1200
"""Enough to weigh the bulk, where its density is only estimated."""
_FIRST_SCOUTS = 400
_SCOUTS_PER_COMPONENT = 200
"""In the first round. A comb of modes may have further teeth, which are narrow and so take many scouts to find."""
_LATER_ROUNDS = 4
"""They have so many times the scouts, since only a sign of uncovered mass brings them on."""
_MOST_SCOUTS = 1000
_MOST_BATCHED_SCOUTS = 20_000
_MOST_ENTRIES = 2**22
"""Scouts times rows, where they are solved in batches."""
_MOST_ROUNDS = 6
_UNCOVERED = 2.0
"""A point is not covered if its log density exceeds the proposal's by this much."""
_BEYOND_BULK = 0.01
"""It is far if it also lies beyond all but this share of the proposal. Nearer, a density's own noise could mislead."""
_REMOTE_SDS = 8.0
_REMOTE_IN_VARIANCE = 0.02
"""So far out, even mass that the proposal covers gets hardly a draw. It is measured if it holds this of a variance."""
_SIGN_OF_MASS = 1e-4
_IN_VARIANCE = 3e-3
"""The share of some variance that uncovered scouts must hold: in the first two rounds, and then in later ones."""
_FARTHEST_SDS = 1000.0
"""A value counts as no further out than this. Otherwise a tail without a variance would be followed for ever."""
_NEW_PER_ROUND = 6
_WIDENING = 2.0
_SD_OF_PRIORS = 2.0
"""In the coordinates. It about covers a range, and the bulk of any default prior."""
_FAR_SHARE = 0.15
"""The share of a sampler's proposals that go to the further components."""
_KEPT_POINTS = 64


@dataclass(frozen=True)
class FarMass:
    """A `proposal` for the mass that another misses; and some `points` that stand for it, with their `masses`."""

    proposal: Proposal
    points: Array
    masses: Array

    def added_to(self, proposal: Proposal) -> Proposal:
        """The proposal that it was found beside, now covering it."""
        return proposal.mixed_with(self.proposal, _FAR_SHARE)

    def beside(self, learned: Learned) -> Learned:
        """Draws, with these points among their outskirts."""
        return learned.with_outskirts(self.points, self.masses)


@np.errstate(all="ignore")
def find_far_mass(
    proposal: Proposal,
    density: Callable[[Array], Array],
    marginal: Marginal,
    pilot: tuple[Array, Array],
    rng: np.random.Generator,
    values_at: Callable[[Array], Array] | None = None,
) -> FarMass | None:
    """What the proposal misses of a log density over the hyperparameters of `marginal`, if that matters.

    `pilot` are some importance draws and their log weights. `values_at` gives the values whose variances matter, from
    the coordinates. By default those are the hyperparameters.
    """
    space = marginal.space
    pilot_u, pilot_log_weights = pilot
    log_evidence = log_sum_exp(pilot_log_weights) - np.log(len(pilot_u))
    if not np.isfinite(log_evidence):
        return None
    bulk = pilot_u[rng.choice(len(pilot_u), len(pilot_u), p=normalised_weights(pilot_log_weights))]
    sds = np.maximum(bulk.std(axis=0), np.linalg.norm(proposal.roots, axis=2).min(axis=0) / 2)
    wide = proposal.widened(_WIDENING).mixed_with(_toward_priors(space, bulk.mean(axis=0), sds), 0.6)
    edge_of_bulk = np.quantile(proposal.log_density(proposal.draw(_FIRST_SCOUTS, rng)), _BEYOND_BULK)
    first_count = max(_FIRST_SCOUTS, _SCOUTS_PER_COMPONENT * len(proposal.shares))

    far = None
    for round_ in range(_MOST_ROUNDS):
        count = min(first_count * (_LATER_ROUNDS if round_ else 1), _most_scouts(marginal.solver))
        scouts = wide if far is None else wide.mixed_with(far.proposal, 0.5)
        u, log_weights = scouts.weigh(density, count, rng)
        log_densities = log_weights + scouts.log_density(u) - log_evidence
        log_masses = log_weights - log_evidence - np.log(count)
        distances = _distances(values_at or space.natural, u, bulk)
        log_in_variance = log_masses + 2 * np.log(distances)

        log_proposal = proposal.log_density(u)
        is_remote = (distances > _REMOTE_SDS) & np.isfinite(log_masses)
        is_far = is_remote | ((log_densities > log_proposal + _UNCOVERED) & (log_proposal < edge_of_bulk))
        cover = proposal if far is None else far.added_to(proposal)
        is_uncovered = is_far & (log_densities > cover.log_density(u) + _UNCOVERED)
        if far is None and np.exp(log_in_variance[is_remote]).sum() > _REMOTE_IN_VARIANCE:
            is_uncovered |= is_remote
        is_done = not np.exp(log_in_variance[is_uncovered]).sum() > (_IN_VARIANCE if round_ > 1 else _SIGN_OF_MASS)
        if (is_done and far is None) or not is_far.any():
            break

        components = None if far is None else far.proposal
        if components is None or not is_done:
            components = _with_components_at(components, u[is_uncovered], log_in_variance[is_uncovered], cover)
        shares = normalised_weights(log_in_variance[is_far])
        kept, masses = _thinned(np.exp(log_masses[is_far].clip(max=0)), shares)
        far = FarMass(components.refitted(u[is_far], shares), space.natural(u[is_far][kept]), masses)
        if is_done:
            break
    return far


def _most_scouts(solver: Solver) -> int:
    if not solver.batched:
        return _MOST_SCOUTS
    return int(np.clip(_MOST_ENTRIES // solver.problem.data.n_rows, _MOST_SCOUTS, _MOST_BATCHED_SCOUTS))


def _toward_priors(space: Space, centre: Array, sds: Array) -> Proposal:
    """Broad components: on the posterior; where the noise explains all and the rest is at its prior; and between."""
    prior = np.where(space.of_noise, 0.0, space.typical())
    centres = np.array([centre, (centre + prior) / 2, prior])
    widths = np.maximum(_WIDENING * sds, [[1.0], [1.0], [_SD_OF_PRIORS]])
    widths[1] = np.maximum(widths[1], np.abs(prior - centre) / 3)
    return Proposal(np.array([0.35, 0.35, 0.3]), centres, np.array([np.diag(row) for row in widths]))


def _distances(values_at: Callable[[Array], Array], u: Array, bulk: Array) -> Array:
    """How far each point lies from the bulk, in sds of the value in which it is farthest; and at least 1."""
    values = values_at(bulk)
    scores = np.abs(values_at(u) - np.median(values, axis=0)) / values.std(axis=0)
    return np.nan_to_num(scores).max(axis=1).clip(1, _FARTHEST_SDS)


def _with_components_at(far: Proposal | None, u: Array, log_in_variance: Array, cover: Proposal) -> Proposal:
    """With components at those uncovered points that matter most. Each takes its shape from the nearest in `cover`."""
    centres = [] if far is None else list(far.centres)
    roots = [] if far is None else list(far.roots)
    left = np.argsort(-log_in_variance)
    for _ in range(_NEW_PER_ROUND):
        centre = u[left[0]]
        root = cover.roots[cover.log_terms(centre[None]).argmax()]
        centres.append(centre)
        roots.append(root)

        left = left[Proposal(np.ones(1), centre[None], root[None]).squared_distances(u[left])[0] > 2 * len(centre)]
        if not np.exp(log_in_variance[left]).sum() > _SIGN_OF_MASS:
            break
    return Proposal.of(np.zeros(len(centres)), np.array(centres), np.array(roots))


def _thinned(masses: Array, shares: Array) -> tuple[Array, Array]:
    """The positions of a few points, resampled in proportion to `shares`, and the mass that each then stands for."""
    levels = (np.arange(_KEPT_POINTS) + 0.5) / _KEPT_POINTS
    kept, counts = np.unique(np.searchsorted(np.cumsum(shares), levels), return_counts=True)
    return kept, masses[kept] * counts / (_KEPT_POINTS * shares[kept])
