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
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.interpolant import Interpolant
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.tails import FOR_DRAWS

_LEAST_SHARE = 0.03
_FLOORS_IN_ALL = 0.5
"""So that a light mode is still visited, each component of a proposal gets about the first of these shares at least;
or an equal part of the second, if that is less."""
_DRAWS_PER_SHARE = 2
"""In a refit, the old shares count as this many draws for each component."""
_MOST_MOVED = 200
"""Only the heaviest components are moved and reshaped, since few draws fall to any other."""
_TERMS_AT_ONCE = 2**16
_MOST_REFIT_TERMS = 2**22
"""These limit the components times the points: in one block that stays in the cache, and in all of a refit."""
_LIGHT_TAILS = 4.0
"""The factor on a proposal's degrees of freedom that is tried in case the posterior is nearly Gaussian."""
_WORTH_LIGHT_TAILS = 0.97
"""Light tails are the riskier, so they must lower the mean squared importance weight by this factor."""
_WIDENING = 1.1
"""The first proposal is this much wider than the Gaussians at the modes."""

_LEAST_PILOT_DRAWS = 600
_PILOT_DRAWS_PER_AXIS = 100
_MOST_PILOT_RUNS = 6
_GOOD_EFFICIENCY = 0.4
"""Tuning ends when the effective sample size of a pilot run is this share of its draws."""
_FEWEST_EFFECTIVE_PER_AXIS = 0.1
"""It also ends when so few of them are effective that a refit would hardly move the proposal."""
_WARM_UP = 50
_MOST_THINNING = 16
_HOPELESS_EFFICIENCY = 0.003
"""If the last pilot run is less efficient than this, no thinning that is allowed will give enough effective draws."""
_MOST_LOG_VARIANCE_RATIO = 0.3
"""For 4,000 draws. It is 15% in an sd, or about ten Monte Carlo errors of a normal's."""
_EVIDENCE_DRAWS = 4000


def log_sum_exp(terms: Array) -> Array:
    """log Σ exp(terms) over the first axis, without overflow."""
    largest = terms.max(axis=0)
    return largest + np.log(np.exp(terms - largest).sum(axis=0))


def lower_root(axes: Array) -> Array:
    """The lower triangles (…, A, A) with the same product as `axes` (…, A, K)."""
    return np.asarray(np.linalg.qr(axes.mT, mode="r")).mT


def normalised_weights(log_weights: Array) -> Array:
    """Importance weights that sum to 1, from their logs."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


@dataclass(frozen=True)
class Proposal:
    """A mixture of C multivariate Student-t's in K dimensions.

    Attributes:
        shares: (C,) the components' probabilities.
        centres: (C, K).
        roots: (C, K, K) roots of the scale matrices.
        lightness: A factor on the degrees of freedom, raised where the posterior proves nearly Gaussian.
    """

    shares: Array
    centres: Array
    roots: Array
    lightness: float = 1.0

    @classmethod
    def of(cls, log_masses: Array, centres: Array, roots: Array) -> Proposal:
        """A mixture whose shares follow these masses, except that none is tiny."""
        return cls(_floored_shares(normalised_weights(log_masses)), centres, roots)

    @classmethod
    def at_modes(cls, modes: list[Mode], widening: float = 1.0) -> Proposal:
        """A mixture with a component for each mode."""
        log_masses = np.array([mode.log_mass for mode in modes])
        return cls.of(
            log_masses, np.array([mode.u for mode in modes]), widening * np.array([mode.root for mode in modes])
        )

    def with_components_at(self, parts: list[Array]) -> Proposal:
        """With a further, light component for each of these sets of points, which has their mean and covariance."""
        moved = [
            _moved_toward_moments(part.mean(axis=0), self.roots[0], part, np.full(len(part), 1 / len(part)))
            for part in parts
        ]
        centres = np.array([*self.centres, *(centre for centre, _ in moved)])
        roots = np.array([*self.roots, *(root for _, root in moved)])
        return Proposal(_floored_shares(np.r_[self.shares, np.full(len(parts), _LEAST_SHARE)]), centres, roots)

    def with_standard_axes(self, count: int) -> Proposal:
        """With this many further axes, each centred on 0 with a scale of 1."""
        size = self.centres.shape[1]
        roots = np.tile(np.eye(size + count), (len(self.shares), 1, 1))
        roots[:, :size, :size] = self.roots
        return Proposal(self.shares, np.pad(self.centres, ((0, 0), (0, count))), roots)

    @property
    def _dof(self) -> float:
        # Heavy enough for the exponential tails of a log scale, yet not wasteful in many dimensions.
        return self.lightness * (5.0 + self.centres.shape[1])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """(count, K) independent draws."""
        components = rng.choice(len(self.shares), count, p=self.shares)
        draws = rng.standard_normal((count, self.centres.shape[1]))
        draws *= np.sqrt(self._dof / rng.chisquare(self._dof, (count, 1)))
        for component in np.unique(components):
            chosen = components == component
            draws[chosen] = self.centres[component] + draws[chosen] @ self.roots[component].T
        return draws

    @cached_property
    def _whiteners(self) -> Array:
        return np.linalg.inv(self.roots)

    @cached_property
    def _log_heights(self) -> Array:
        """(C,): the log of each component's share times its density at its centre."""
        dof = self._dof
        size = self.centres.shape[1]
        log_constant = math.lgamma((dof + size) / 2) - math.lgamma(dof / 2) - size / 2 * math.log(dof * math.pi)
        return np.log(self.shares) - np.linalg.slogdet(self.roots)[1] + log_constant

    def squared_distances(self, u: Array) -> Array:
        """(C, B): the squared Mahalanobis distance of each point from each component."""
        origin = self.centres[0]  # Taking it out first keeps the digits of narrow components far from zero.
        n_components, size = self.centres.shape
        whitened = (self._whiteners.reshape(-1, size) @ (u - origin).T).reshape(n_components, size, len(u))
        whitened -= self._whiteners @ (self.centres - origin)[..., None]
        return np.einsum("ckb,ckb->cb", whitened, whitened)

    def log_terms(self, u: Array) -> Array:
        """(C, B): the log of each component's share times its density at each point."""
        dof = self._dof
        return self._log_heights[:, None] - (dof + u.shape[1]) / 2 * np.log(1 + self.squared_distances(u) / dof)

    def log_density(self, u: Array) -> Array:
        """(B,): the log density of the mixture."""
        blocks = slices(len(u), max(64, _TERMS_AT_ONCE // len(self.shares)))
        return np.concatenate([log_sum_exp(self.log_terms(u[block])) for block in blocks])

    def weigh(self, density: Callable[[Array], Array], count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw points, and give their log importance weights for this log density."""
        u = self.draw(count, rng)
        log_weights = density(u) - self.log_density(u)
        return u, np.where(np.isnan(log_weights), -np.inf, log_weights)

    def refitted(self, u: Array, weights: Array) -> Proposal:
        """A proposal nearer to the distribution of these weighted points, by one step of the EM algorithm."""
        heaviest = np.argsort(-weights)[: _MOST_REFIT_TERMS // len(self.shares)]
        u = u[heaviest]
        weights = weights[heaviest]
        n_effective = weights.sum() ** 2 / squares(weights)

        log_terms = self.log_terms(u)
        log_density = log_sum_exp(log_terms)
        weights_by_component = np.exp(log_terms - log_density) * weights
        masses = weights_by_component.sum(axis=1) / weights.sum()

        centres = self.centres.copy()
        roots = self.roots.copy()
        moved = np.argsort(-masses)[:_MOST_MOVED]
        for component in moved[masses[moved] > 1e-6]:
            its_weights = weights_by_component[component]
            centres[component], roots[component] = _moved_toward_moments(
                centres[component], roots[component], u, its_weights / its_weights.sum()
            )
        shares = _floored_shares(n_effective * masses + _DRAWS_PER_SHARE * len(masses) * self.shares)

        def mean_squared_weight(proposal: Proposal) -> float:
            """What it would be under another proposal, up to a common factor. Less means more effective draws."""
            return weights**2 @ np.exp(log_density - proposal.log_density(u))

        heavy_tailed = Proposal(shares, centres, roots)
        light_tailed = Proposal(shares, centres, roots, _LIGHT_TAILS)
        if mean_squared_weight(light_tailed) < _WORTH_LIGHT_TAILS * mean_squared_weight(heavy_tailed):
            return light_tailed
        return heavy_tailed


def _floored_shares(masses: Array) -> Array:
    floored = np.maximum(masses / masses.sum(), min(_LEAST_SHARE, _FLOORS_IN_ALL / len(masses)))
    return floored / floored.sum()


def _moved_toward_moments(centre: Array, root: Array, u: Array, weights: Array) -> tuple[Array, Array]:
    """Average a centre and a scale with the points' mean and covariance, in which few effective draws count little.

    The old values count as 2(K + 2) draws, and the points as their effective sample size, 1/Σw².
    """
    share_of_new = 1 / (1 + 2 * (u.shape[1] + 2) * squares(weights))
    mean = weights @ u
    # The scale is never formed, since its axes may differ in length by more than its entries could hold.
    rows = np.vstack([np.sqrt(share_of_new * weights)[:, None] * (u - mean), np.sqrt(1 - share_of_new) * root.T])
    return centre + share_of_new * (mean - centre), lower_root(rows.T)


def sample(
    density: Marginal, modes: list[Mode], draws: int, chains: int, rng: np.random.Generator, persists: bool = True
) -> tuple[Learned, Fault | None]:
    """Draws of the hyperparameters, and why they cannot be trusted. If it `persists`, it first tries heavy thinning."""
    proposal, pilot = _tune(density, modes, rng)
    most_thinning = _MOST_THINNING if persists and pilot.efficiency > _HOPELESS_EFFICIENCY else 1

    interpolant = None
    if len(modes) == 1 and density.is_smooth and not density.solver.is_cheap:
        log_densities = pilot.log_weights + pilot.proposal.log_density(pilot.u)
        interpolant = Interpolant.through(density, pilot.u, log_densities, proposal.centres[0], proposal.roots[0])

    # Thin so that each draw that is kept is worth a whole independent one, or less where evaluations are costly.
    effective_per_draw = 1.0 if density.solver.is_cheap or interpolant else 0.3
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
    return learned, fault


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


def chain_fault(draws: Array, names: list[str], r_hat_method: str = "rank") -> Fault | None:
    """Why draws (chain, draw, K) of these unknowns cannot be trusted, by ArviZ's R-hat and effective sample size."""
    from arviz_stats.base import array_stats

    n_chains = len(draws)
    count = n_chains * draws.shape[1]
    # R-hat compares chains, so a single one is cut in two.
    compared = draws if n_chains > 1 else draws[0, : count // 2 * 2].reshape(2, count // 2, -1)
    with np.errstate(all="ignore"):
        ess = array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")
        r_hat = array_stats.rhat(compared, chain_axis=0, draw_axis=1, method=r_hat_method)

    # The usual limits are 400 and 1.01. Short runs get more room: sound chains' R-hat exceeds 1 by about chains/ESS.
    least_ess = min(400, count / 5)
    largest_r_hat = 1.01 + max(0.0, 20 * n_chains / count - 0.02)
    has_mixed = (ess >= least_ess) & (r_hat <= largest_r_hat)
    if has_mixed.all():
        return None
    worst_first = dict.fromkeys(names[index] for index in np.argsort(ess) if not has_mixed[index])
    reason = f"the smallest effective sample size is {ess.min():.0f} and the largest R-hat {r_hat.max():.3f}"
    return Fault(reason, list(worst_first))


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
