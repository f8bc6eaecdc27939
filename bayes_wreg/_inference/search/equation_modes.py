"""From the least-squares minima of an equation to the modes of its marginal density, each with its Gaussian."""

from __future__ import annotations

import numpy as np
from scipy.special import logsumexp

from bayes_wreg._common import Array
from bayes_wreg._inference.search.equation_cells import Cells
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.equation_scans import Line, scan
from bayes_wreg._inference.search.equation_starts import find_minima, refuse_without_mode, starts_at_minima
from bayes_wreg._inference.search.equation_warnings import require_computable
from bayes_wreg._inference.search.modes import Mode, Start, modes_from, without_negligible
from bayes_wreg._inference.search.starts import beyond_a_valley, further_starts
from bayes_wreg._inference.search.variable_projection import Quadratics, covariance_root

_MOST_CLIMBS = 16
"""The optimiser climbs from the best minima. At the rest, the least-squares Gaussian will do to propose from."""
_MOST_OTHER_VARIANCES = 6
"""The climbs that try another way to explain the scatter."""
_MOST_PEAKS = 256
"""The peaks on each scan of the density that are compared with the known modes."""
_MOST_CELLS = 1000
"""The heaviest cells get a Gaussian each, and the rest get one between them."""
_SD_PER_SIDE = 0.7
"""A cell's Gaussian overlaps its neighbours', so that together they are smooth."""


def find_equation_modes(density: EquationMarginal) -> list[Mode]:
    """The modes that matter, highest first, climbed from the least-squares minima."""
    # Where the best θ depends on the other hyperparameters, it is sought again once they have been estimated.
    n_passes = 2 if density.theta_depends_on_others else 1

    modes: list[Mode] = []
    others = density.first_guess_at_others()
    for passes_left in reversed(range(n_passes)):
        other_values = density.values_of_others(others)
        minima = find_minima(density, other_values)
        starts = starts_at_minima(density, minima.take(slice(_MOST_CLIMBS)), others)
        modes = modes_from(density, starts, known=[] if density.has_jumps else modes)
        if not modes:
            refuse_without_mode(density.projected_cost(other_values), minima.u[0])
        if passes_left and not density.has_jumps:
            modes = modes_from(density, _starts_with_other_variances(density, modes[0]), known=modes)
        others = modes[0].u[: density.n_others]

    require_computable(density)
    modes += _unclimbed_modes(density, modes[0], minima)
    if not (density.solver.is_least_squares or density.has_jumps):
        modes = modes_from(density, _starts_that_least_squares_lacks(density, modes), known=modes)
    return without_negligible(sorted(modes, key=lambda mode: -mode.log_density))


@np.errstate(all="ignore")
def _starts_that_least_squares_lacks(density: EquationMarginal, modes: list[Mode]) -> list[Start]:
    """Peaks of the density itself along each of θ's axes, which lie in none of the modes.

    The density also has a determinant, which favours θ at which the columns are small or alike.
    """
    n_others = density.n_others
    others, theta = np.split(modes[0].u, [n_others])
    projected = density.projected_cost(density.values_of_others(others))

    def with_others(thetas: Array) -> Array:
        return np.hstack([np.tile(others, (len(thetas), 1)), thetas])

    def cost(thetas: Array) -> Array:
        return np.nan_to_num(-density(with_others(thetas)), nan=np.inf, posinf=np.inf)

    scans = [scan(Line(projected, theta, axis), 0, cost) for axis in range(len(theta))]
    peaks = np.vstack([result.minima[:_MOST_PEAKS] for result in scans])
    centres = np.array([mode.u[n_others:] for mode in modes])
    sds = np.array([mode.sds[n_others:] for mode in modes])
    new_peaks = [peak for peak in peaks if not (np.abs(peak - centres) < sds).all(axis=1).any()][:_MOST_CLIMBS]
    if not new_peaks:
        return []

    roots = _roots_at(density, modes[0], projected.quadratics(np.array(new_peaks)))
    return [Start(u, root) for u, root in zip(with_others(np.array(new_peaks)), roots, strict=True)]


def _roots_at(density: EquationMarginal, best: Mode, quadratics: Quadratics) -> Array:
    """Roots of covariances: θ's from the least-squares cost, and the others' as at the best mode."""
    roots = np.tile(np.diag(best.sds), (len(quadratics.u), 1, 1))
    roots[:, density.n_others :, density.n_others :] = covariance_root(quadratics.hessian)
    return roots


def _starts_with_other_variances(density: EquationMarginal, best: Mode) -> list[Start]:
    """The same θ, with the scatter explained in other ways: as noise, or by one term or another."""
    n_others = density.n_others
    u = np.reshape(further_starts(density, best.u, best.distance), (-1, density.space.size))
    u[:, n_others:] = best.u[n_others:]
    u = beyond_a_valley(density, u[best.distance(u) > 1], best.u)
    if not len(u):
        return []
    likeliest = np.argsort(-np.nan_to_num(density(u), nan=-np.inf))[:_MOST_OTHER_VARIANCES]
    root = np.diag(np.r_[np.ones(n_others), best.sds[n_others:]])
    return [Start(start, root) for start in u[likeliest]]


def _unclimbed_modes(density: EquationMarginal, best: Mode, minima: Quadratics) -> list[Mode]:
    """A mode at each further minimum, with the other hyperparameters as at the best but for the size of the noise."""
    further = minima.take(slice(_MOST_CLIMBS, None))
    if not len(further.u):
        return []
    n_others = density.n_others
    log_noise_factors = np.log(further.chi2 / minima.chi2[0])[:, None] / 2
    u = np.hstack([best.u[:n_others] + density.space.of_noise[:n_others] * log_noise_factors, further.u])
    return _modes_at(u, density(u), _roots_at(density, best, further))


@np.errstate(all="ignore")
def gaussians_on_cells(density: EquationMarginal, cells: Cells, best: Mode) -> list[Mode]:
    """Gaussians that follow the steps of a staircase. Along the smooth axes they are as at the best mode."""
    heavy = cells.take(slice(_MOST_CELLS))
    light = cells.take(slice(min(_MOST_CELLS, len(cells.u) - 1), None))
    mean_of_light, sd_of_light = light.mean_and_sd
    sds = np.vstack([_SD_PER_SIDE * heavy.sides, sd_of_light])

    jumping = density.n_others + cells.axes
    smooth = np.setdiff1d(np.arange(density.space.size), jumping)
    u = np.tile(best.u, (len(sds), 1))
    u[:, jumping] = np.vstack([heavy.u[:, cells.axes], mean_of_light])
    roots = np.zeros((*u.shape, density.space.size))
    roots[:, jumping, jumping] = sds
    roots[:, smooth[:, None], smooth] = np.linalg.cholesky(best.root[smooth] @ best.root[smooth].T)

    light_cost = np.log(sd_of_light).sum() - logsumexp(light.log_masses)
    log_densities = best.log_density + cells.costs.min() - np.r_[heavy.costs, light_cost]
    return _modes_at(density.relabelled(u), log_densities, roots)


def _modes_at(u: Array, log_densities: Array, roots: Array) -> list[Mode]:
    places = zip(u, log_densities, roots, strict=True)
    return [Mode(*place, converged=True) for place in places if np.isfinite(place[1])]
