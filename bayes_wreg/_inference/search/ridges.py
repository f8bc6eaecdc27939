"""Local Gaussians that follow the curved ridges of an equation's posterior, for a sampler to propose from.

A sampler that proposes from the modes alone never sees where a ridge bends away, and shows no sign of having missed it.
So points are drawn around the newest Gaussians, and any point that is far likelier than all the Gaussians make it
becomes the centre of another. That is repeated until the ridges are covered for as far as they hold mass.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import LOG_2PI, Array
from bayes_wreg._inference.learned import Fault
from bayes_wreg._inference.proposal import Proposal, lower_root
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.variable_projection import covariance_root

_DRAWS_PER_AXIS = 300
_MOST_PER_ROUND = 8
_MOST_ADDED = 160
_UNCOVERED = 1.5
"""A point is not covered if its log density exceeds that of the Gaussians by this much."""
_BEYOND_GAUSSIAN = 1.5
"""A point is on a ridge if it is this many times further from each mode than a Gaussian would put its density."""
_DEPTH = 7.0
"""A ridge is followed until its log density is this far below the best mode's, and one further for each dimension."""
_SDS_TO_MODE = 3.0
"""The log of a variance may have a long, even tail. A Gaussian out there reaches the mode in this many of its sds."""
_NEW_GROUND = 4.0
"""A θ is new if it lies so many sds from each of the earlier Gaussians."""
_NARROWING = 0.8
"""A Gaussian on a ridge is made narrower than the curvature there suggests, since the ridge bends away from it."""


@np.errstate(all="ignore")
def along_ridges(
    density: EquationMarginal, modes: list[Mode], rng: np.random.Generator
) -> tuple[list[Mode], Fault | None]:
    """The modes, followed by Gaussians along the ridges that lead from them; and a fault if those have no end."""
    ridges = _Ridges(density, modes)
    gaussians = list(modes)
    newest = modes
    while newest:
        if len(gaussians) > len(modes) + _MOST_ADDED:
            return gaussians, _endless_ridge(density, modes, gaussians[len(modes) :], newest)

        equal_shares = np.full(len(newest), 1 / len(newest))
        u = _mixture(newest, equal_shares).draw(_DRAWS_PER_AXIS * density.space.size, rng)
        if newest is modes:
            u = np.vstack([u, over_priors(density, u, rng)])
        newest = ridges.gaussians_to_cover(u, gaussians)
        gaussians += newest
    return gaussians, None


def _endless_ridge(density: EquationMarginal, modes: list[Mode], added: list[Mode], newest: list[Mode]) -> Fault | None:
    """A fault if the newest Gaussians still lead to new θ. Otherwise they only fill in along the other values."""
    theta = slice(density.n_others, None)
    earlier = modes + added[: len(added) // 2]
    centres = np.array([gaussian.u[theta] for gaussian in earlier])
    roots = np.array([lower_root(gaussian.root[theta]) for gaussian in earlier])
    in_theta = Proposal.of(np.zeros(len(earlier)), centres, roots)
    distances = np.sqrt(in_theta.squared_distances(np.array([gaussian.u[theta] for gaussian in newest])).min(axis=0))
    if distances.max() < _NEW_GROUND:
        return None

    spreads = np.std([gaussian.u for gaussian in added], axis=0) / modes[0].sds
    farthest = density.n_others + spreads[theta].argmax()
    return Fault("the posterior winds too far to be followed", [density.space.names[farthest]])


def over_priors(density: EquationMarginal, u: Array, rng: np.random.Generator) -> Array:
    """Copies of u with θ from its priors. A weak signal leaves a plateau there, which no ridge need lead to."""
    levels = rng.random((len(density.solver.equation.theta), len(u)))
    theta = [parameter.quantile(row) for parameter, row in zip(density.solver.equation.theta, levels, strict=True)]
    return density.relabelled(np.column_stack([u[:, : density.n_others], *theta]))


def _mixture(gaussians: list[Mode], shares: Array) -> Proposal:
    return replace(Proposal.at_modes(gaussians), shares=shares)


class _Ridges:
    """The ridges that lead from some modes, of which the first is the highest."""

    def __init__(self, density: EquationMarginal, modes: list[Mode]) -> None:
        self._density = density
        self._modes = modes
        self._at_modes = Proposal.at_modes(modes)
        self._cost = density.projected_cost(density.values_of_others(modes[0].u[: density.n_others]))
        self._largest_log_mass = max(mode.log_mass for mode in modes)

    def gaussians_to_cover(self, u: Array, existing: list[Mode]) -> list[Mode]:
        """New Gaussians at those of the points u, on a ridge, that the existing ones cover worst."""
        log_density = self._density(u)
        log_cover = self._log_cover(existing, u)
        is_candidate = (log_density > log_cover + _UNCOVERED) & self._is_on_ridge(u, log_density)
        u = u[is_candidate]
        log_density = log_density[is_candidate]
        log_cover = log_cover[is_candidate]

        added: list[Mode] = []
        while len(added) < _MOST_PER_ROUND and (log_density - log_cover > _UNCOVERED).any():
            worst = (log_density - log_cover).argmax()
            gaussian = self._gaussian_at(u[worst], log_density[worst])
            added.append(gaussian)
            log_cover = np.logaddexp(log_cover, self._log_cover([gaussian], u))
        return added

    def _log_cover(self, gaussians: list[Mode], u: Array) -> Array:
        """The log density as these Gaussians approximate it, each being about as high as the density at its centre."""
        relative_masses = np.exp([gaussian.log_mass - self._largest_log_mass for gaussian in gaussians])
        log_mixture = _mixture(gaussians, relative_masses).log_density(u)
        return log_mixture + self._largest_log_mass + self._density.space.size / 2 * LOG_2PI

    def _is_on_ridge(self, u: Array, log_density: Array) -> Array:
        """Whether the density is still high at each point, far from every mode. Nearer, a sampler adapts by itself."""
        highest = self._modes[0].log_density
        holds_mass = log_density > highest - _DEPTH - self._density.space.size

        fall = np.maximum(highest - log_density, 0.0)
        gaussian_distance = np.sqrt(2 * fall + 1)
        distance = np.sqrt(self._at_modes.squared_distances(u).min(axis=0))
        return holds_mass & (distance > _BEYOND_GAUSSIAN * gaussian_distance)

    def _gaussian_at(self, u: Array, log_density: float) -> Mode:
        """θ has the local curvature of the least-squares cost, and the others widen as they leave the highest mode."""
        n_others = self._density.n_others
        highest = self._modes[0]
        root = np.diag(np.maximum(highest.sds, np.abs(u - highest.u) / _SDS_TO_MODE))
        root[n_others:, n_others:] = covariance_root(self._cost.quadratics(u[None, n_others:]).hessian[0])
        return Mode(u, log_density, _NARROWING * root, converged=True)
