"""The modes of a posterior with an unknown for each row. Each is a choice of which rows are the outliers.

The Gaussian fit is drawn to a precise or distant outlier, and so is a chain that starts there. So reweighted least
squares is run from many starts, most of which leave rows out. One leaves out all, and so starts at the prior.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
from scipy.special import softmax

from bayes_wreg._common import Array
from bayes_wreg._gaussian.frame import mean_coordinates
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.space import Space
from bayes_wreg._structures.reweighted import Conditionals

_ROUNDS = 30
_NEGLIGIBLE = 8.0
"""How far a mode's log mass, or its part in a variance, may lie below the heaviest's."""
_STRIDES = (-16, 8, -8, 4, -4, 2, -2, 1, -1, 0.5, -0.5, 0.15, -0.15)


@dataclass(frozen=True)
class Basin:
    """A mode in (u, w). `lower` is the Cholesky factor of w's precision there, in the frame's coordinates."""

    u: Array
    coordinates: Array
    lower: Array
    log_mass: float


def _plain_weights(model: Conditionals, point: Array) -> tuple[Array, Array]:
    """The rows' precisions as stated, and all equal."""
    stated = 1 / model.likelihood.variance(model.problem.split(point))
    return stated, np.full(len(model.data.rows), np.median(stated))


def _start_weights(model: Conditionals, point: Array) -> Array:
    """Precisions (S, N): as stated, all equal, without the rows of most leverage, on subsets, and on no row at all."""
    n_rows, size = len(model.data.rows), len(model.frame.origin)
    stated, equal = _plain_weights(model, point)
    rank = np.argsort(np.argsort(-model.leverage()))
    order = np.random.default_rng(0).random((20, n_rows)).argsort(axis=1)
    sizes = np.repeat([max(size + 1, n_rows // 2), size + 1], [6, 14])
    kept = np.vstack([rank >= np.array([1, 1 + n_rows // 10, 1 + n_rows // 4])[:, None], order < sizes[:, None]])
    # Any D rows can be fitted exactly, and precise ones make a mode of that. Try the most precise, in every way.
    best = np.argsort(-stated * np.ones(n_rows))[: size + (12 if size < 3 else 3)]
    exact = [np.isin(np.arange(n_rows), rows) for rows in islice(combinations(best, size), 40 * (n_rows <= 200))]
    faint = np.full(n_rows, 1e-12 * np.min(stated))
    subsets = [*(equal * np.where(kept, 1.0, 1e-8 / n_rows)), *(np.where(rows, stated, faint) for rows in exact)]
    return np.vstack([stated, equal, *subsets, faint])


def log_density(model: Conditionals, space: Space, u: Array, residuals: Array) -> Array:
    """Of u given w."""
    points, log_prior = space.with_prior(u)
    return log_prior + model.log_likelihood(points, residuals)


def log_joint(model: Conditionals, space: Space, u: Array, coordinates: Array) -> Array:
    """Of u and w."""
    points, log_prior = space.with_prior(u)
    return log_prior + model.log_joint(points, coordinates)


def unreached_variance(model: Conditionals, space: Space, basin: Basin, u: Array) -> float:
    """The largest share of a variance that lies further out than any of the draws, whose hyperparameters are u.

    Where few rows hold a coefficient, it has their heavy tails. Lines through the mode stand for the marginals.
    """
    t = np.arange(-24, 24, 0.4) + 0.2
    some, steps, worst = u[:: 1 + len(u) // 200], np.sinh(t), 0.0
    inward = np.argsort(-np.abs(t))
    for axis in np.linalg.inv(basin.lower):
        line = np.tile(basin.coordinates + steps[:, None] * axis, (len(some), 1))
        found = log_joint(model, space, np.repeat(some, len(t), axis=0), line).reshape(len(some), -1)
        mass = softmax(np.nan_to_num(found, nan=-np.inf) + np.log(np.cosh(t)), axis=1).mean(axis=0)
        variance = (mass * (steps - mass @ steps) ** 2)[inward]
        worst = max(worst, variance[np.cumsum(mass[inward]) < 1 / len(u)].sum() / variance.sum())
    return worst


def _best_scales(model: Conditionals, space: Space, u: Array, residuals: Array, strides: tuple[float, ...]) -> Array:
    """Step each parameter of the noise by each stride, wherever that raises the density."""
    best = log_density(model, space, u, residuals)
    entries = np.flatnonzero([each in model.likelihood.parameters for each in space.owners])
    for stride in strides:
        for entry in entries:
            trial = u + stride * (np.arange(u.shape[1]) == entry)
            found = log_density(model, space, trial, residuals)
            u, best = np.where((found > best)[:, None], trial, u), np.fmax(found, best)
    return u


def _search(model: Conditionals, space: Space, u: Array, forms: Array) -> list[Basin]:
    """The distinct modes reached from the data's `forms`, heaviest first."""
    for step in range(_ROUNDS):
        factors = model.factor(space.natural(u), forms)[0]
        coordinates = mean_coordinates(factors)
        residuals = model.residuals(coordinates)
        if step % 4 == 0:
            u = _best_scales(model, space, u, residuals, _STRIDES[-8:] if step else _STRIDES)
        forms = model.impute(space.natural(u), residuals)[0]
    lower = factors[:, :-1, :-1]
    masses = log_joint(model, space, u, coordinates) - np.log(lower.diagonal(axis1=1, axis2=2)).sum(axis=1)
    basins: list[Basin] = []
    for index in np.argsort(-masses):
        found = Basin(u[index], coordinates[index], lower[index], masses[index])
        apart = [squares((found.coordinates - b.coordinates) @ b.lower) for b in basins]
        if np.isfinite(found.log_mass) and (
            not basins or (min(apart) > 9 and found.log_mass + np.log(apart[0] / 9) > basins[0].log_mass - _NEGLIGIBLE)
        ):
            basins.append(found)
    return basins


def find_basins(rough: Conditionals, space: Space, gaussian_mode: Array) -> tuple[Conditionals, list[Basin]]:
    """The model in a frame at its heaviest mode, and the modes that matter."""
    # Outliers inflate the Gaussian fit's noise, under which its learned prior may have shrunk w to nothing.
    u = np.where(~space.of_noise & (space.sd_power * gaussian_mode < 0), 0.0, gaussian_mode)
    g = _start_weights(rough, space.natural(u))
    starts = np.tile(u, (len(g), 1))
    # Or its noise has grown to cover a conflict with the prior, which then outweighs the rows from every start.
    if (quiet := np.where(space.of_noise, u.clip(max=0), u)).sum() < u.sum() - 1:
        starts, g = np.vstack([starts, quiet, quiet]), np.vstack([g, *_plain_weights(rough, space.natural(quiet))])
    if not (basins := _search(rough, space, starts, rough.data.at(g))):
        return rough, basins
    model = rough.moved_to(basins[0].coordinates, basins[0].lower)
    u, coordinates = np.array([b.u for b in basins]), np.array([b.coordinates for b in basins])
    return model, _search(model, space, u, model.impute(space.natural(u), rough.residuals(coordinates))[0])
