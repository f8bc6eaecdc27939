"""For an export: draws from the prior and the prior predictive distribution, and the log prior density."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._likelihoods.likelihood import log_gaussian, log_normal
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.variables import Variables, drawn_parameters

_MEANS_AT_ONCE = 2**18
"""Over draws and rows, so that only the result is large."""


def draw_prior(fit: Fit, n_draws: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draws of the hyperparameters (B, K), and of the coefficients (B, D) given those. Optimised values stay fixed."""
    problem = fit.problem
    points = np.tile(fit.learned.centre, (n_draws, 1))
    for parameter in drawn_parameters(fit):
        points[:, problem.entries[parameter.name]] = parameter.draw(rng, n_draws)
    for pool in (pool for pool in problem.pools.values() if not pool.is_coefficient):
        points[:, problem.entries[pool.slot.key]] *= pool.sd(problem.split(points))[..., None]
    return points, problem.coefficients.draw(problem.split(points), n_draws, rng)


def draw_prior_predictive(fit: Fit, points: Array, w: Array, rng: np.random.Generator) -> Array:
    """A response (B, N) for each of the draws of `draw_prior`: the mean, plus any random terms, plus the noise."""
    problem = fit.problem
    data = problem.rows
    n_draws = len(w)

    y = np.empty((n_draws, data.n_rows))
    for block in slices(n_draws, _MEANS_AT_ONCE // data.n_rows):
        y[block] = problem.mean.at(problem.split(points[block]), w[block], data)
    if problem.terms:
        # Draws that share their hyperparameters share one factor of the terms' covariance.
        batch_size = n_draws if (points == points[0]).all() else 1
        for batch in slices(n_draws, batch_size):
            y[batch] += fit.solver.structure.draw_terms(problem.split(points[batch.start]), len(y[batch]), rng)
    return fit.with_noise_added(y, problem.likelihood, points, np.ones((n_draws, 1)), rng)


def log_prior(fit: Fit, points: Array, w: Array | None) -> Variables:
    """The log prior density of each draw's hyperparameters, and of its w given those. A flat prior has density 1."""
    problem = fit.problem
    prior = problem.coefficients

    densities: Variables = {}
    if w is not None and prior.values.ndim == 1:
        shown = slice(w.shape[1])
        flat = prior.flat[shown]
        precision = np.where(flat, 1.0, prior.diagonal(problem.split(points))[..., shown])
        departures = np.where(flat, 0.0, w - prior.mean[shown])  # A flat coefficient may be too large to square.
        by_coefficient = np.where(flat, 0.0, log_normal(departures, 1 / precision))
        densities[problem.w_name] = ({"coef": problem.data.design.coef_names[shown]}, by_coefficient)
    elif w is not None:
        densities[problem.w_name] = ({}, _log_correlated_prior(prior, w))

    for parameter in (parameter for parameter in drawn_parameters(fit) if parameter.is_shown):
        densities[parameter.trace_name] = ({}, parameter.log_prior(points[:, problem.entries[parameter.name]]))
    return densities


def _log_correlated_prior(prior: Coefficients, w: Array) -> Array:
    """The joint log density of each draw of w, under a prior that was given as a matrix."""
    proper = np.flatnonzero(~prior.flat)
    logdet_matrix = np.linalg.slogdet(prior.values[np.ix_(proper, proper)])[1]
    logdet_covariance = logdet_matrix if prior.is_covariance else -logdet_matrix

    deviation = w - prior.mean
    squared_distance = np.sum(deviation * prior.fixed.times(deviation.T).T, axis=1)
    return log_gaussian(logdet_covariance, squared_distance, len(proper))
