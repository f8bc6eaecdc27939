"""Cross-validation that leaves out a level of a grouping at a time.

It is exact within each Gaussian component. Leaving a level out divides a component's weight by the density of that
level's rows given the others, so the components are reweighted by importance sampling. Where they do not cover the
posterior without a level, the model is refitted, and the score is a ratio of two marginal likelihoods.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import Argument, InputError, listed, quietly, warn
from bayes_wreg._inference.ladder import log_integral, refitted
from bayes_wreg._problem.bind import bind
from bayes_wreg._progress import Progress
from bayes_wreg._results.effects import priors_of
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import ARVIZ_GOOD_K
from bayes_wreg._results.loo import how_exact
from bayes_wreg._solvers.plan import plan
from bayes_wreg._terms.identification import levels_that_identify

_MOST_REFITS = 32
"""Each refit costs as much as the fit did. Any further levels that need one have no score."""
_LEAST_EFFICIENCY = 0.25
"""The share of the draws that must stay effective. Of 1,000, that leaves an error of about 0.05 in a score."""
_EDGE_WEIGHT = 1e-4
"""Nodes with under this share of the largest weight are at the edge of a quadrature's grid."""
_MOST_AT_EDGE = 0.03
"""If more of the reweighted mass lies at the edge, some may lie beyond the grid."""


@dataclass(frozen=True)
class _Reweighted:
    """For each level: its log density given the others and given all, and how far reweighting falls short.

    A positive `shortfall` says that the first cannot be trusted.
    """

    log_density: Array
    log_fitted: Array
    shortfall: Array
    n_components: int


def loo_by(fit: Fit, by: str) -> Any:
    """The result of `Posterior.loo` with `by`."""
    from bayes_wreg._results.elpd import elpd

    if not isinstance(by, str):
        raise InputError(Argument("by"), f" must be the name of a grouping, not a {type(by).__name__}.")
    if by in fit.problem.data.design.pooled:
        fault = f"A level of {by!r} cannot be left out whole, since the equation pools an unknown over it."
        raise InputError(fault, cure="Use loo() without by, which leaves out a row at a time.", argument="by")
    prior = priors_of(fit)[by]
    fit.problem.require_gaussian("Leaving out a whole level", "Use loo() without by, which leaves out a row at a time.")
    grouping = prior.grouping
    levels = np.array(grouping.levels, dtype=object)

    flat_columns = fit.columns("loo")[:, fit.problem.coefficients.flat]
    stated = fit.problem.rows.noise
    if not stated.covariance.lies_within(grouping.codes):
        raise InputError(
            Argument(str(stated.argument)),
            f" ties rows of different levels of {by!r}, so a level cannot be left out alone.",
            cure="Use loo() without by, or give a scipy.sparse noise_cov whose blocks lie within the levels.",
        )
    alone = levels_that_identify(flat_columns, grouping.codes)
    if len(alone):
        raise InputError(
            f"Leaving out {listed(levels[alone])} of {by!r} is undefined: without it, a coefficient with a flat prior "
            "is not identified.",
            cure="Give that coefficient a prior.",
            argument="by",
        )

    with np.errstate(invalid="ignore", divide="ignore"):
        reweighted = _reweighted(fit, grouping)
    log_density = np.where(reweighted.shortfall > 0, np.nan, reweighted.log_density)
    unreliable = np.flatnonzero(np.isnan(log_density))
    if len(unreliable):
        refits = unreliable[np.argsort(-reweighted.shortfall[unreliable])][:_MOST_REFITS]
        log_density[refits] = _refitted(fit, grouping, refits)

    missing = np.isnan(log_density)
    if missing.any():
        warn(
            f"The score of {listed(levels[missing])} of {by!r} is NaN, and so is the total: leaving it out changes the "
            "posterior too much to follow, or leaves it improper.",
            cure="Use more informative priors, or refit without it and predict its rows with new_levels=True.",
            argument="by",
        )
    axis, labels = next(iter(fit.problem.effects[by].latent.axes.items()))
    fields = {"n_samples": reweighted.n_components, "warning": bool(missing.any()), "good_k": ARVIZ_GOOD_K}
    return elpd(labels, log_density, reweighted.log_fitted, how_exact(fit), axis, **fields)


def _reweighted(fit: Fit, grouping: Grouping) -> _Reweighted:
    """Leave each level out by importance sampling: 1 / p(level | others) is the posterior mean of that inverse."""
    # Running sums over the components, of the importance weights and of the density given all rows.
    log_total, log_total_squared, log_at_edge, log_fitted = np.full((4, grouping.n_levels), -np.inf)
    n_components = 0
    for weight, _, solution in fit.row_solutions("loo"):
        given_others, given_all = solution.leave_levels_out(grouping.codes, grouping.name)
        log_weight = np.log(weight) - given_others

        log_total = np.logaddexp(log_total, log_weight)
        log_total_squared = np.logaddexp(log_total_squared, 2 * log_weight)
        log_fitted = np.logaddexp(log_fitted, np.log(weight) + given_all)
        if weight < _EDGE_WEIGHT * fit.learned.weights.max():
            log_at_edge = np.logaddexp(log_at_edge, log_weight)
        n_components += 1

    if fit.learned.chains:
        log_effective_size = 2 * log_total - log_total_squared
        shortfall = np.log(_LEAST_EFFICIENCY * n_components) - log_effective_size
    else:
        shortfall = log_at_edge - log_total - np.log(_MOST_AT_EDGE)
    return _Reweighted(-log_total, log_fitted, shortfall, n_components)


def _refitted(fit: Fit, grouping: Grouping, levels: Array) -> Array:
    """log p(a level's rows | the others) = log p(all rows) − log p(the others). NaN where either cannot be had."""
    learned = fit.learned
    if fit.linearised:
        return np.full(len(levels), np.nan)
    if learned.is_single:
        log_whole = fit.central.log_marginal
    elif np.isnan(learned.log_evidence):
        log_whole = log_integral(fit.solver)
    else:
        log_whole = learned.log_evidence

    log_others = []
    with Progress("Refitting", total=len(levels)) as progress:
        for level in levels:
            log_others.append(_log_marginal_of(fit, np.flatnonzero(grouping.codes != level)))
            progress.advance()
    return log_whole - np.array(log_others)


def _log_marginal_of(fit: Fit, rows: Array) -> float:
    """The log marginal likelihood of some rows, under the fit's priors. Optimised values stay plugged in."""
    if not len(rows):
        return 0.0
    try:
        with quietly():  # A warning would be about rows that the user never fitted.
            solver = plan(bind(fit.model, fit.problem.rows.take(rows)))
            if fit.learned.is_single:
                return solver.solve(fit.learned.centre).log_marginal
            learned = refitted(solver)
    except InputError:
        return np.nan
    if learned is None:
        return np.nan

    # Jeffreys' prior depends on the rows, so the refit is reweighted to that of the whole fit.
    values = solver.problem.split(learned.points)
    prior_change = fit.problem.mean.log_flat_prior(values) - solver.problem.mean.log_flat_prior(values)
    return learned.log_evidence + float(logsumexp(prior_change + np.zeros(len(learned.weights)), b=learned.weights))
