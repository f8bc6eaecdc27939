"""Independence Metropolis on the marginal density, from Student-t's fitted at its modes.

The proposals do not depend on the chain, so all of them are evaluated in one batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.interpolant import Interpolant
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode

_PILOT = 600
_MOST_THINNING = 16


def log_sum_exp(terms: Array) -> Array:
    return np.logaddexp.reduce(terms, axis=0)


@dataclass(frozen=True)
class Proposal:
    """A mixture of multivariate Student-t's: shares (C,), centres (C, K) and roots of the scale matrices (C, K, K)."""

    shares: Array
    centres: Array
    roots: Array
    lightness: float = 1.0
    """A factor on the degrees of freedom, raised where the posterior proves nearly Gaussian."""

    @classmethod
    def of(cls, log_masses: Array, centres: Array, roots: Array) -> Proposal:
        return cls(_shares(normalised_weights(log_masses)), centres, roots)

    @property
    def _dof(self) -> float:
        # Heavy enough for the exponential tails of a log scale, yet not wasteful in many dimensions.
        return self.lightness * (5.0 + self.centres.shape[1])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        which = rng.choice(len(self.shares), count, p=self.shares)
        z = rng.standard_normal((count, self.centres.shape[1]))
        z *= np.sqrt(self._dof / rng.chisquare(self._dof, (count, 1)))
        for index, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            z[which == index] = centre + z[which == index] @ root.T
        return z

    def log_terms(self, u: Array) -> Array:
        """(C, B): each member's share times its density."""
        dof, size = self._dof, u.shape[1]
        constant = math.lgamma((dof + size) / 2) - math.lgamma(dof / 2) - size / 2 * math.log(dof * math.pi)
        distances = squares((u - self.centres[:, None]) @ np.linalg.inv(self.roots).transpose(0, 2, 1))
        offsets = np.log(self.shares) - np.linalg.slogdet(self.roots)[1] + constant
        return offsets[:, None] - (dof + size) / 2 * np.log1p(distances / dof)

    def refitted(self, u: Array, weights: Array) -> Proposal:
        """Match each member to the weighted points that it is responsible for, as far as their number allows."""
        terms = self.log_terms(u)
        owned = np.exp(terms - log_sum_exp(terms)) * weights
        centres, roots = self.centres.copy(), self.roots.copy()
        for index, own in enumerate(owned):
            if own.sum() > 1e-6:
                own = own / own.sum()
                trust = 1 / (1 + 2 * (u.shape[1] + 2) * squares(own))
                mean = own @ u
                spread = (u - mean).T * own @ (u - mean)
                centres[index] += trust * (mean - centres[index])
                roots[index] = np.linalg.cholesky(trust * spread + (1 - trust) * roots[index] @ roots[index].T)
        options = [Proposal(_shares(owned.sum(axis=1)), centres, roots, lightness) for lightness in (1.0, 4.0)]
        # Each option's mean squared importance weight, up to one factor, estimated from these points.
        waste = [weights**2 @ np.exp(log_sum_exp(terms) - log_sum_exp(option.log_terms(u))) for option in options]
        return options[int(waste[1] < 0.97 * waste[0])]

    def weigh(self, density: Callable[[Array], Array], count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Proposed points and their log importance weights."""
        u = self.draw(count, rng)
        log_weights = density(u) - log_sum_exp(self.log_terms(u))
        return u, np.where(np.isnan(log_weights), -np.inf, log_weights)


def _shares(mass: Array) -> Array:
    floored = np.maximum(mass / mass.sum(), 0.03)
    return floored / floored.sum()


def normalised_weights(log_weights: Array) -> Array:
    """Importance weights that sum to 1, from their logs."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _evidence(log_weights: Array) -> dict[str, Any]:
    count, top = len(log_weights), log_weights.max()
    return {
        "log_evidence": float(top + np.log(np.exp(log_weights - top).mean())),
        "evidence_error": math.sqrt(max(0.0, float(squares(normalised_weights(log_weights))) - 1 / count)),
    }


def evidence_from_draws(density: Marginal, u: Array, rng: np.random.Generator) -> dict[str, Any]:
    """The evidence by importance sampling, from a Student-t fitted to another sampler's draws."""
    root = np.linalg.cholesky(np.atleast_2d(np.cov(u.T)))
    return _evidence(Proposal(np.ones(1), u.mean(axis=0)[None], root[None]).weigh(density, 4000, rng)[1])


def chain_fault(draws: Array, r_hat_method: str = "rank") -> str | None:
    """Why draws (chain, draw, K) cannot be trusted, by ArviZ's R-hat and effective sample size; or None."""
    from arviz_stats.base import array_stats

    count = draws.shape[0] * draws.shape[1]
    with np.errstate(all="ignore"):
        ess = float(np.min(array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")))
        halves = draws if len(draws) > 1 else draws[0, : count // 2 * 2].reshape(2, count // 2, -1)
        r_hat = float(np.max(array_stats.rhat(halves, chain_axis=0, draw_axis=1, method=r_hat_method)))
    # R-hat of sound chains exceeds 1 by about chains/ESS, so short runs need that much room.
    if ess >= min(400, count / 5) and r_hat <= 1.01 + max(0.0, 20 * len(draws) / count - 0.02):
        return None
    return f"the smallest effective sample size is {ess:.0f} and the largest R-hat {r_hat:.3f}"


def _metropolis(log_weights: Array, start: float, rng: np.random.Generator) -> Array:
    """The proposal that one chain holds at each step, or −1 while it is still at its start."""
    bars = (log_weights + rng.exponential(size=len(log_weights))).tolist()
    held, states = -1, []
    for index, (bar, weight) in enumerate(zip(bars, log_weights.tolist(), strict=True)):
        if bar > start:
            held, start = index, weight
        states.append(held)
    return np.array(states)


def sample(
    density: Marginal, modes: list[Mode], draws: int, chains: int, rng: np.random.Generator
) -> tuple[Learned, str | None]:
    """Draws, and why they cannot be trusted if even heavy thinning did not mend that."""
    masses = np.array([mode.log_mass for mode in modes])
    roots = np.array([np.linalg.cholesky(mode.root @ mode.root.T) for mode in modes])
    proposal = Proposal.of(masses, np.array([mode.u for mode in modes]), 1.1 * roots)
    for _ in range(6):
        u, log_weights = proposal.weigh(density, max(_PILOT, 100 * density.space.size), rng)
        weights = normalised_weights(log_weights)
        efficiency = 1 / (len(u) * squares(weights))
        pilot, proposal = proposal, proposal.refitted(u, weights)
        if efficiency > 0.4:
            break

    interpolant = None
    if len(modes) == 1 and density.is_smooth and not density.solver.is_cheap:
        found = log_weights + log_sum_exp(pilot.log_terms(u))
        interpolant = Interpolant.through(density, u, found, proposal.centres[0], proposal.roots[0])
    thinning = min(_MOST_THINNING, math.ceil((1.0 if density.solver.is_cheap or interpolant else 0.3) / efficiency))
    while True:
        # Each chain starts at an importance draw, which is already close to a draw of the posterior.
        starts = u[rng.choice(len(u), chains, p=normalised_weights(log_weights))]
        start_weights = density(starts) - log_sum_exp(proposal.log_terms(starts))
        length = draws * thinning + 50
        u, log_weights = proposal.weigh(interpolant or density, chains * length, rng)
        kept = np.empty((chains, draws, u.shape[1]))
        for chain in range(chains):
            own = slice(chain * length, (chain + 1) * length)
            states = _metropolis(log_weights[own], start_weights[chain], rng)
            kept[chain] = np.vstack([u[own], starts[chain]])[states[50::thinning]]
        weights = normalised_weights(log_weights)
        # These chains go wrong only by sticking. Where the repeats alone show an ample ESS, ArviZ need not be asked.
        repeats = np.unique(kept[..., 0], return_counts=True)[1]
        fault = None if repeats @ repeats < 3 * chains * draws else chain_fault(kept, "split")
        if fault is None and weights.max() > max(0.02, 40 / len(weights)):
            fault = f"one proposal carries {weights.max():.0%} of the importance weight"
        if fault is None or thinning >= _MOST_THINNING:
            break
        proposal, thinning = proposal.refitted(u, weights), min(_MOST_THINNING, 4 * thinning)
    natural = density.space.natural
    points = natural(kept.reshape(chains * draws, -1))
    uniform = np.full(len(points), 1 / len(points))
    return Learned("sampler", points, uniform, natural(modes[0].u), chains, **_evidence(log_weights)), fault
