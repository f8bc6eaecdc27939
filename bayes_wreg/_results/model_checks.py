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

_FEWEST_ROWS = 10
"""With fewer, a kernel has no neighbours to speak of."""
_LEAST_SMOOTH_CORRELATION = 0.8
"""A kernel for a smooth curve says little between neighbours that correlate by less."""
_LEAST_ROUGH_CORRELATION = 0.2
"""A rough kernel is itself a model of noise, and differs from white noise down to this correlation."""


def check_model(fit: Fit) -> None:
    """Each check starts from what costs next to nothing, since every fit passes through here."""
    problem = fit.problem
    with np.errstate(all="ignore"):
        conflicts.warn_of_scalar_prior(fit)
        conflicts.warn_of_absorbed_conflict(fit)
        if problem.parameters:
            space = Space(problem)
            _judge_twins(fit, space)
            conflicts.warn_of_strained_priors(fit, space)
            conflicts.warn_of_far_covariates(fit)
            _warn_of_white_kernel(fit)
        if fit.learned.estimate is not None:
            for term in problem.terms:
                term.review(problem.split(fit.learned.estimate))
        warn_of_autocorrelation(fit)


def follows_every_row(fit: Fit) -> float | None:
    """The effective degrees of freedom, if a learned kernel leaves so few that nothing tests the stated errors."""
    problem = fit.problem
    if problem.data.n_rows < _FEWEST_ROWS or not any(term.is_full_rank and term.parameters for term in problem.terms):
        return None
    dof = float(fit.solver.solve_rows(fit.learned.centre).leverage().sum())
    return dof if dof > 0.95 * problem.data.n_rows else None


def _warn_of_white_kernel(fit: Fit) -> None:
    """A kernel may also follow every row because they are nearly exact. Neighbouring rows then correlate."""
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
    """For each learned spread that acts on every row independently, its variance in each row up to a factor."""
    found, names = {}, problem.entries
    if data.noise.groups is None and data.noise.covariates is None:
        found = {"extra_sd": np.ones(data.n_rows)} if "extra_sd" in names else {}
        found |= {"scale": data.noise.row_variance} if "scale" in names else {}
    for term in problem.coefficients.learned:
        if data.n_rows - 1 <= len(term.columns) <= data.n_rows:
            columns = data.dense_X[:, term.columns]
            if np.count_nonzero(columns, axis=0).max() == 1:
                found[term.name] = np.sum(columns**2, axis=1)
    return found


def _twins(fit: Fit, space: Space) -> list[tuple[str, str]]:
    """Pairs of spreads of which the likelihood sees only one weighted sum of the variances."""
    problem, pairs = fit.problem, []
    if isinstance(data := problem.data, Observations) and data.noise.covariance.uncorrelated.all():
        for (first, a), (second, b) in combinations(_row_variances(problem, data).items(), 2):
            ratio = a / b  # A baseline level has no column, so one row may differ.
            if np.count_nonzero(~(np.abs(ratio / np.median(ratio) - 1) < 0.02)) <= (not b.all()):
                pairs.append((first, second))
    # A grouping warns of this itself.
    if pairs or not (any(term.is_full_rank for term in problem.terms) or len(problem.coefficients.learned) > 1):
        return pairs
    # In general, the derivatives by two such variances keep one ratio wherever they are taken.
    spreads, centre = np.flatnonzero(space.sd_power), space.coordinates(fit.learned.centre)
    u = np.where(space.sd_power, np.random.default_rng(0).uniform(-2, 0, (4, space.size)) * space.sd_power, centre)
    slopes = np.empty((0, len(spreads)))
    for some in (u[:2], u[2:]):  # Two points nearly always settle it.
        points = space.natural(some)
        by_variance = fit.solver.gradient(points)[1] * points * space.sd_power * np.exp(-2 * some / space.sd_power)
        slopes = np.vstack([slopes, by_variance[:, spreads]])
        directions = slopes / np.linalg.norm(slopes, axis=0)
        if not (alike := np.triu(directions.T @ directions > 1 - 1e-9, 1)).any():
            break
    return [(space.names[first], space.names[second]) for first, second in spreads[np.argwhere(alike)]]


def _judge_twins(fit: Fit, space: Space) -> None:
    """With proper priors the posterior is right. Without, their optimum would be an arbitrary point of a ridge."""
    if np.count_nonzero(space.sd_power) < 2:
        return
    if sum(bool(parameter.sd_power) for parameter in fit.problem.parameters) < 2 and not fit.problem.terms:
        return
    reason = "both add the same kind of scatter to these rows, so the data show just their total."
    cure = "Learn one of them, or add rows that repeat a level or differ in their errors."
    for first, second in _twins(fit, space):
        if fit.learned.is_single and not any(space.priors[space.names.index(name)]._proper for name in (first, second)):
            raise InputError(f"Nothing tells {first} and {second} apart: {reason}", cure=cure, argument=first)
        warn(f"Only their priors tell {first} and {second} apart: {reason}", cure=cure)
