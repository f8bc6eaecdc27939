"""Cross-validation that leaves out a level of a grouping at a time.

It is exact within each Gaussian component. Leaving a level out divides a component's weight by the density of that
level's rows given the others, so the components are reweighted by importance sampling. Where they do not cover the
posterior without a level, the model is refitted, and the score is a ratio of two marginal likelihoods.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import Argument, InputError, listed, quietly, warn
from bayes_wreg._inference.ladder import log_integral
from bayes_wreg._problem.bind import bind
from bayes_wreg._results.effects import priors_of
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo import how_exact
from bayes_wreg._solvers.plan import plan
from bayes_wreg._structures.level_loo import LevelsLeftOut
from bayes_wreg._terms.identification import levels_that_identify

_MOST_REFITS = 32
_LEAST_EFFICIENCY = 0.25
"""The share of the draws that must stay effective. Of 1,000, that leaves an error of about 0.05 in a score."""
_FAINT = 1e-4
"""Nodes with under this share of the largest weight are the rim of a quadrature's grid."""
_MOST_ON_RIM = 0.03
"""If more of the reweighted mass lies on the rim, some may lie beyond the grid."""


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
    from bayes_wreg._results.elpd import elpd

    if not isinstance(by, str):
        raise InputError(Argument("by"), f" must be the name of a grouping, not a {type(by).__name__}.")
    prior = priors_of(fit)[by]
    grouping = prior.grouping
    levels = np.array(grouping.levels, dtype=object)

    flat_columns = fit.rows("loo").dense_X[:, fit.problem.coefficients.flat]
    if len(alone := levels_that_identify(flat_columns, grouping.codes)):
        raise InputError(
            f"Leaving out {listed(levels[alone])} of {by!r} is undefined: without it, a coefficient with a flat prior "
            "is not identified.",
            cure="Give that coefficient a prior.",
            argument="by",
        )

    with np.errstate(invalid="ignore", divide="ignore"):
        reweighted = _reweighted(fit, grouping)
    log_density = np.where(reweighted.shortfall > 0, np.nan, reweighted.log_density)
    if len(unreliable := np.flatnonzero(np.isnan(log_density))):
        refits = unreliable[np.argsort(-reweighted.shortfall[unreliable])][:_MOST_REFITS]
        log_density[refits] = _refitted(fit, grouping, refits)

    if (missing := np.isnan(log_density)).any():
        warn(
            f"The score of {listed(levels[missing])} of {by!r} is NaN, and so is the total: leaving it out changes the "
            "posterior too much to follow, or leaves it improper.",
            cure="Use more informative priors, or refit without it and predict its rows with new_levels=True.",
            argument="by",
        )
    axis, labels = next(iter(prior.axes.items()))
    fields = {"n_samples": reweighted.n_components, "warning": bool(missing.any()), "good_k": 0.7}
    return elpd(labels, log_density, reweighted.log_fitted, how_exact(fit), axis, **fields)


def _reweighted(fit: Fit, grouping: Grouping) -> _Reweighted:
    # Running sums over the components, as logarithms.
    total, total_squared, on_rim, log_fitted = np.full((4, grouping.n_levels), -np.inf)
    left_out = None
    n_components = 0
    for weight, _, solution in fit.row_solutions("loo"):
        left_out = left_out or LevelsLeftOut(solution, grouping)
        given_others, given_all = left_out(solution)
        log_weight = np.log(weight) - given_others

        total = np.logaddexp(total, log_weight)
        total_squared = np.logaddexp(total_squared, 2 * log_weight)
        log_fitted = np.logaddexp(log_fitted, np.log(weight) + given_all)
        if weight < _FAINT * fit.learned.weights.max():
            on_rim = np.logaddexp(on_rim, log_weight)
        n_components += 1

    if fit.learned.chains:
        log_effective_size = 2 * total - total_squared
        shortfall = np.log(_LEAST_EFFICIENCY * n_components) - log_effective_size
    else:
        shortfall = on_rim - total - np.log(_MOST_ON_RIM)
    return _Reweighted(-total, log_fitted, shortfall, n_components)


def _refitted(fit: Fit, grouping: Grouping, levels: Array) -> Array:
    """log p(a level's rows | the others) = log p(all rows) − log p(the others). NaN where either cannot be had."""
    learned = fit.learned
    if learned.is_single:
        log_whole = fit.central.log_marginal
    elif np.isnan(learned.log_evidence):
        log_whole = log_integral(fit.solver)
    else:
        log_whole = learned.log_evidence
    return log_whole - np.array([_log_marginal_of(fit, np.flatnonzero(grouping.codes != level)) for level in levels])


def _log_marginal_of(fit: Fit, rows: Array) -> float:
    """Of some rows, under the fit's priors. Optimised values stay plugged in."""
    if not len(rows):
        return 0.0
    try:
        with quietly():  # A warning would be about rows that the user never fitted.
            solver = plan(bind(fit.model, fit.problem.rows.take(rows)))
            if fit.learned.is_single:
                return solver.solve(fit.learned.centre).log_marginal
            return log_integral(solver)
    except InputError:
        return np.nan
