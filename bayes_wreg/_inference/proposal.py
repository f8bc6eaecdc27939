"""A mixture of Student-t's to propose from, which can be refitted to its own importance draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.search.modes import Mode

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

    @classmethod
    def joined(cls, parts: list[Proposal]) -> Proposal:
        """An equal mixture of proposals."""
        shares = np.concatenate([part.shares for part in parts]) / len(parts)
        return cls(shares, np.vstack([part.centres for part in parts]), np.vstack([part.roots for part in parts]))

    def with_components_at(self, parts: list[Array]) -> Proposal:
        """With a further, light component for each of these sets of points, which has their mean and covariance."""
        moved = [
            _moved_toward_moments(part.mean(axis=0), self.roots[0], part, np.full(len(part), 1 / len(part)))
            for part in parts
        ]
        centres = np.array([*self.centres, *(centre for centre, _ in moved)])
        roots = np.array([*self.roots, *(root for _, root in moved)])
        return Proposal(_floored_shares(np.r_[self.shares, np.full(len(parts), _LEAST_SHARE)]), centres, roots)

    def mixed_with(self, other: Proposal, share: float) -> Proposal:
        """The mixture in which the other's components have this share between them."""
        shares = np.r_[(1 - share) * self.shares, share * other.shares]
        return Proposal(shares, np.vstack([self.centres, other.centres]), np.vstack([self.roots, other.roots]))

    def widened(self, factor: float) -> Proposal:
        """With every scale this many times larger."""
        return replace(self, roots=factor * self.roots)

    def with_standard_axes(self, count: int) -> Proposal:
        """With this many further axes, each centred on 0 with a scale of 1."""
        size = self.centres.shape[1]
        roots = np.tile(np.eye(size + count), (len(self.shares), 1, 1))
        roots[:, :size, :size] = self.roots
        return Proposal(self.shares, np.pad(self.centres, ((0, 0), (0, count))), roots)

    def of_first_axes(self, count: int) -> Proposal:
        """With the same centres and covariances on this many axes, and without the rest."""
        roots = self.roots[:, :count]
        return Proposal(self.shares, self.centres[:, :count], np.linalg.cholesky(roots @ roots.mT))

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
