"""Fits that are computed rightly, but do not mean what they seem to."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import chdtr, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import listed, warn
from bayes_wreg._inference.space import Space
from bayes_wreg._linalg.factor import plain_factor
from bayes_wreg._parts.doubts import has_ridge
from bayes_wreg._parts.problem import Problem
from bayes_wreg._results.fit import Fit

_FAR = 5.0
"""How many of its own sds a prior must be out by to be in conflict."""
_FEWEST_ROWS = 10
"""With fewer, a kernel has no neighbours to speak of."""


def warn_of_verdicts(fit: Fit) -> None:
    """Each check starts from what costs next to nothing, since every fit passes through here."""
    problem = fit.problem
    with np.errstate(all="ignore"):
        # Under stated Gaussian noise it is χ² that shows a conflict. Any other noise absorbs it.
        if (problem.likelihood.is_learned or fit.learned.row_weight is not None) and (found := prior_conflict(fit)):
            warn(found, " The noise absorbs the difference.", cure="Check the prior's mean and units, or widen it.")
        if problem.parameters:
            space = Space(problem)
            _warn_of_strained_priors(fit, space)
            _warn_of_white_kernel(fit)
            _warn_of_twins(fit, space)


@np.errstate(all="ignore")
def prior_conflict(fit: Fit) -> str | None:
    """A sentence on the coefficients that the data alone put far outside their fixed prior, if there are any."""
    problem, prior, row_weight = fit.problem, fit.problem.coefficients, fit.learned.row_weight
    size, stated = len(prior.mean), ~prior.flat
    for term in prior.learned:
        stated[term.columns] = False
    if problem.terms:  # X alone is then not the whole curve.
        return None
    if not stated.any() or (spare := problem.data.n_rows - size) < 0 or (gram := fit.central.gram) is None:
        return None
    if row_weight is not None:
        table = np.column_stack([problem.rows.dense_X, problem.rows.y])
        gram = table.T * (row_weight / problem.likelihood.variance(problem.split(fit.learned.centre))) @ table
    if (plain := plain_factor(gram[:size, :size])) is None or plain[2] > 1e12:
        return None
    alone, sd, reach = plain[1] @ gram[:size, size], np.sqrt(plain[1].diagonal()), _FAR
    rounding = 1e-15 * plain[2] * gram[size, size]
    if spare and (problem.likelihood.is_learned or row_weight is not None):
        # The noise may have grown to cover the conflict, so it is judged afresh from the scatter of that fit alone.
        sd = sd * np.sqrt((max(0.0, gram[size, size] - alone @ gram[:size, size]) + rounding) / spare)
        reach = -stdtrit(spare, 5e-4 / size)
    if prior.values.ndim == 1:
        prior_sd = prior.values**-0.5
    else:
        prior_sd, block = np.full(size, np.inf), prior.values[np.ix_(stated, stated)]
        if prior.is_covariance:
            prior_sd[stated] = np.sqrt(block.diagonal())
        elif (inverted := plain_factor(block)) is not None:
            prior_sd[stated] = np.sqrt(inverted[1].diagonal())
    excess = np.where(stated, np.abs(alone - prior.mean) / (_FAR * prior_sd + reach * sd), 0.0)
    if not excess.max() > 1:
        return None
    names, j = np.array(problem.data.design.coef_names), excess.argmax()
    return (
        f"The prior and the data conflict on {listed(names[excess > 1])}: the data alone give {listed(names[[j]])} = "
        f"{alone[j]:.4g} ± {sd[j]:.2g}, and the prior {prior.mean[j]:.4g} ± {prior_sd[j]:.2g}."
    )


def _warn_of_strained_priors(fit: Fit, space: Space) -> None:
    """Of a hyperparameter dragged far into its prior's tail, or a scale that its prior holds far too high."""
    problem, learned = fit.problem, fit.learned
    centre = space.coordinates(learned.centre)
    # Row k is the mode with entry k moved to its prior's bulk; the last two sets of rows give the prior's slope.
    steps = np.diag(space.typical() - centre), 1e-3 * np.eye(space.size), np.zeros((1, space.size))
    log_priors = space.with_prior(centre + np.vstack(steps))[1]
    drop, slope = (log_priors[:-1] - log_priors[-1]).reshape(2, -1) * [[1], [1e3]]
    # A prior that is merely vague also lies far from the mode, but hardly pulls on it.
    # The noise's must move it by half an sd; any other must leave what it governs several of its sds out.
    pulls = np.abs(slope) > np.maximum(np.where(space.of_noise, 3.0, _FAR**2 / 2), np.sqrt(problem.data.n_rows / 2))
    strained = pulls & (drop > _FAR**2 / 2)
    if problem.likelihood.noise._only_scale_varies and learned.row_weight is None and not problem.terms:
        held_up = space.of_noise & (slope > max(2.0, problem.dof / 2))
        strained |= held_up & (held_up.any() and chdtr(problem.dof, fit.central.chi2) < 1e-6)
    for index in np.flatnonzero(strained & [prior._proper for prior in space.priors]):
        warn(
            f"The prior and the data conflict on {space.names[index]}: they call for far "
            f"{'less' if slope[index] > 0 else 'more'} than {space.priors[index]!r} allows, and "
            f"{learned.centre[index]:.3g} is a compromise.",
            cure="Check the prior's units, or widen it.",
        )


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
    values = problem.split(fit.learned.centre)
    covariance = sum(term.covariance(values, problem.rows) for term in problem.terms if term.is_full_rank)
    if _follows_no_neighbour(covariance):
        warn(
            f"The kernel has turned into white noise: it follows every row, with {dof:.0f} effective degrees of "
            f"freedom in {problem.data.n_rows:,}, and says little between them. The rows scatter more than their "
            "errors allow, or lie too far apart for this curve.",
            cure="Learn the scatter with bw.Noise(extra_sd=bw.Auto()), or keep the lengthscale long by its prior.",
            argument="kernel",
        )


def _follows_no_neighbour(covariance: Any) -> bool:
    """Whether most rows have a correlation under 0.8 with every other."""
    sd = np.sqrt(covariance.diagonal())
    np.fill_diagonal(covariance, 0)
    return bool(np.median((covariance / sd).max(axis=1) / sd) < 0.8)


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
    spreads, centre = np.flatnonzero(space.stretch), space.coordinates(fit.learned.centre)
    u = np.where(space.stretch, np.random.default_rng(0).uniform(-2, 0, (4, space.size)) * space.stretch, centre)
    slopes = np.empty((0, len(spreads)))
    for some in (u[:2], u[2:]):  # Two points nearly always settle it.
        points = space.natural(some)
        by_variance = fit.solver.gradient(points)[1] * points * space.stretch * np.exp(-2 * some / space.stretch)
        slopes = np.vstack([slopes, by_variance[:, spreads]])
        directions = slopes / np.linalg.norm(slopes, axis=0)
        if not (alike := np.triu(directions.T @ directions > 1 - 1e-9, 1)).any():
            break
    return [(space.names[first], space.names[second]) for first, second in spreads[np.argwhere(alike)]]


def _warn_of_twins(fit: Fit, space: Space) -> None:
    if sum(bool(each.stretch) for each in fit.problem.parameters) < 2 and not fit.problem.terms:
        return
    if np.count_nonzero(space.stretch) < 2 or (fit.learned.is_single and has_ridge(fit.problem)):
        return
    for pair in _twins(fit, space):
        warn(
            f"Only their priors tell {pair[0]} and {pair[1]} apart: both add the same kind of scatter to these rows, "
            "so the data show just their total.",
            cure="Learn one of them, or add rows that repeat a level or differ in their errors.",
        )
