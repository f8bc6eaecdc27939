"""Fits that are computed rightly, but do not mean what they seem to."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, warn
from bayes_wreg._inference.space import Space
from bayes_wreg._problem.problem import Problem
from bayes_wreg._results import conflicts
from bayes_wreg._results.autocorrelation import warn_of_autocorrelation
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.smooths import warn_of_few_knots, warn_of_rows_beyond_knots

_FEWEST_ROWS = 10
"""With fewer, a kernel has no neighbours to speak of."""
_LEAST_SMOOTH_CORRELATION = 0.8
"""A kernel for a smooth curve says little between neighbours that correlate by less."""
_LEAST_ROUGH_CORRELATION = 0.2
"""A rough kernel is itself a model of noise, and differs from white noise down to this correlation."""
_NEARLY_EVERY_ROW = 0.95
"""A curve with more effective degrees of freedom than this share of the rows passes through them all."""
_SAME_RATIO = 0.02
"""Two variances whose ratio varies by less than this from row to row cannot be told apart."""
_PARALLEL = 1 - 1e-9
"""The cosine above which two vectors of derivatives are parallel."""


def check_model(fit: Fit) -> None:
    """Warn of each fault. Every fit passes through here, so each check starts from what costs next to nothing."""
    problem = fit.problem
    with np.errstate(all="ignore"):
        conflicts.warn_of_scalar_prior(fit)
        conflicts.warn_of_absorbed_conflict(fit)
        if problem.parameters:
            space = Space(problem)
            _check_confounded_variances(fit, space)
            conflicts.warn_of_hyperprior_conflicts(fit, space)
            conflicts.warn_of_far_covariates(fit)
            _warn_of_white_kernel(fit)
        if fit.learned.estimate is not None:
            for term in problem.terms:
                term.review(problem.split(fit.learned.estimate))
        warn_of_few_knots(fit)
        warn_of_rows_beyond_knots(fit)
        warn_of_autocorrelation(fit)


def follows_every_row(fit: Fit) -> float | None:
    """The effective degrees of freedom, if a learned kernel leaves so few that nothing tests the stated errors."""
    problem = fit.problem
    if problem.data.n_rows < _FEWEST_ROWS or not any(term.is_full_rank and term.parameters for term in problem.terms):
        return None
    dof = float(fit.solver.solve_rows(fit.learned.centre).leverage().sum())
    return dof if dof > _NEARLY_EVERY_ROW * problem.data.n_rows else None


def _warn_of_white_kernel(fit: Fit) -> None:
    """Warn of a kernel that follows every row by acting as noise.

    A kernel may also follow every row because they are nearly exact, but then neighbouring rows correlate.
    """
    problem = fit.problem
    if (dof := follows_every_row(fit)) is None:
        return
    process = next(term for term in problem.terms if term.is_full_rank)
    least = _LEAST_ROUGH_CORRELATION if process.is_rough else _LEAST_SMOOTH_CORRELATION
    if np.median(process.nearest_correlations(problem.split(fit.learned.centre), problem.rows)) < least:
        warn(
            f"The kernel has turned into white noise: it follows every row, with {dof:.0f} effective degrees of "
            f"freedom in {problem.data.n_rows:,}, and says little between them. The rows scatter more than their "
            "errors allow, or lie too far apart for this curve.",
            cure="Learn the scatter with bw.Noise(extra_sd=bw.Auto()), or keep the lengthscale long by its prior.",
            argument="kernel",
        )


def _row_variances(problem: Problem, data: Observations) -> dict[str, Array]:
    """For each learned sd that acts on every row independently, its variance in each row up to a factor."""
    variances = {}
    if data.noise.groups is None and data.noise.covariates is None:
        if "extra_sd" in problem.entries:
            variances["extra_sd"] = np.ones(data.n_rows)
        if "scale" in problem.entries:
            variances["scale"] = data.noise.row_variance

    # A learned prior on coefficients acts as noise if each of them belongs to a single row.
    for term in problem.coefficients.learned:
        if data.n_rows - 1 <= len(term.columns) <= data.n_rows:
            columns = data.dense_X[:, term.columns]
            if np.count_nonzero(columns, axis=0).max() == 1:
                variances[term.name] = np.sum(columns**2, axis=1)
    return variances


def _pairs_with_proportional_variances(problem: Problem) -> list[tuple[str, str]]:
    """Pairs of sds that add independent scatter to the rows, in the same proportion in every row."""
    data = problem.data
    if not isinstance(data, Observations) or not data.noise.covariance.uncorrelated.all():
        return []

    pairs = []
    variances = _row_variances(problem, data)
    for first, second in combinations(variances, 2):
        ratio = variances[first] / variances[second]
        is_typical = np.abs(ratio / np.median(ratio) - 1) < _SAME_RATIO
        exceptions_allowed = 0 if variances[second].all() else 1  # A baseline level has no column.
        if np.count_nonzero(~is_typical) <= exceptions_allowed:
            pairs.append((first, second))
    return pairs


def _pairs_with_proportional_gradients(fit: Fit, space: Space) -> list[tuple[str, str]]:
    """Pairs of variances by which the derivatives of the log marginal likelihood keep one ratio at random points."""
    sds = np.flatnonzero(space.sd_power)
    mode = space.coordinates(fit.learned.centre)
    log_sds = np.random.default_rng(0).uniform(-2, 0, (4, space.size))
    trials = np.where(space.sd_power, log_sds * space.sd_power, mode)

    derivatives = np.empty((0, len(sds)))
    for u in (trials[:2], trials[2:]):  # Two points nearly always settle it.
        points = space.natural(u)
        by_variance = fit.solver.gradient(points)[1] * points * space.sd_power * np.exp(-2 * u / space.sd_power)
        derivatives = np.vstack([derivatives, by_variance[:, sds]])
        directions = derivatives / np.linalg.norm(derivatives, axis=0)
        is_parallel = np.triu(directions.T @ directions > _PARALLEL, 1)
        if not is_parallel.any():
            break
    return [(space.names[first], space.names[second]) for first, second in sds[np.argwhere(is_parallel)]]


def _confounded_pairs(fit: Fit, space: Space) -> list[tuple[str, str]]:
    """Pairs of sds of which the likelihood sees only one weighted sum of the variances."""
    problem = fit.problem
    if pairs := _pairs_with_proportional_variances(problem):
        return pairs
    # The general test costs gradients. Random effects do not need it, since they warn of this themselves.
    if any(term.is_full_rank for term in problem.terms) or len(problem.coefficients.learned) > 1:
        return _pairs_with_proportional_gradients(fit, space)
    return []


def _check_confounded_variances(fit: Fit, space: Space) -> None:
    """Warn of two variances that the data cannot tell apart, or refuse them if they were optimised with no prior.

    With proper priors the posterior is right. Without, their optimum would be an arbitrary point of a ridge.
    """
    if np.count_nonzero(space.sd_power) < 2:
        return
    if sum(bool(parameter.sd_power) for parameter in fit.problem.parameters) < 2 and fit.problem.is_linear:
        return

    reason = "both add the same kind of scatter to these rows, so the data show just their total."
    cure = "Learn one of them, or add rows that repeat a level or differ in their errors."
    for first, second in _confounded_pairs(fit, space):
        has_prior = any(space.priors[space.names.index(name)]._proper for name in (first, second))
        if fit.learned.is_single and not has_prior:
            raise InputError(f"Nothing tells {first} and {second} apart: {reason}", cure=cure, argument=first)
        warn(f"Only their priors tell {first} and {second} apart: {reason}", cure=cure)
