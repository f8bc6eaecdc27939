"""Leave-one-out where the rows have unknowns of their own, so that nothing is exact.

Most rows take Pareto-smoothed importance sampling of the fit's draws. A row for which that fails is fitted again with
an error so large that it says nothing, and bridge sampling between the two sets of draws gives its density.

A kernel or a small group follows each row closely, so that draws of the curve say little of where the other rows would
put it. The curve is then integrated out, given the other rows' unknowns (Vehtari et al. 2016, JMLR 17, 103).
So it is, before any refit, for a measured row that pins a coefficient, as a subject's first pins its amplitude.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, log_softmax, logsumexp

from bayes_wreg._common import Array, slices
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._infer import Options, infer
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, Likelihood
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.bind import bind
from bayes_wreg._progress import Progress
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import ARVIZ_GOOD_K, MOST_REFITS, LeftOut, normal_score
from bayes_wreg._results.moments import lone_rows
from bayes_wreg._solvers.plan import plan

_GOOD_K = 0.5
"""Above this Pareto k the weights have no variance. Under Gaussian noise, a row's k is its leverage."""
_LEAST_EFFICIENCY = 0.1
"""Weights that leave a smaller share of the draws effective give a noisy value, however light their tail."""
_LEAST_EFFECTIVE_DRAWS = 50
"""With fewer behind it, a refitted row's log density would be uncertain by more than 0.15."""
_AMPLE_EFFECTIVE_DRAWS = 400
"""With this many it is uncertain by about 0.05, and no more are drawn."""
_FEWEST_AVERAGED = 200
"""With fewer effective Gaussians behind it, an average over the refit gives way to bridge sampling."""
_BRIDGE_ERRORS = 3.0
"""It also gives way if the bridge exceeds it by so many of the bridge's standard errors."""
_MOST_REDRAWS = 16
_BLOCK_SIZE = 2**21
"""How many pairs of a draw and a row are held at once."""
_SILENCED = 1e3
"""The error that silences a row, in ranges of y."""
_CHAINS = 16
"""The chains of a refit. They advance together, so many short ones cost less than a few long ones."""
_DRAWS = 400
_BRACKET_MARGIN = 50
"""The log ratio of two evidences is sought this far beyond the log ratios of the densities at the draws."""
_LEAST_ONE_LESS_LEVERAGE = 1e-6
"""Dividing by a smaller 1 − leverage magnifies rounding too much, so such a row is refitted."""


class _Sampled(NamedTuple):
    """What importance sampling gives for some rows. See `LeftOut` for the fields."""

    log_density: Array
    log_fitted: Array
    z: Array
    pareto_k: Array
    is_reliable: Array


class _Residuals(NamedTuple):
    """Some rows' residuals (B, M) in each draw, and the values under which the likelihood gives their density."""

    values: Values
    residuals: Array


class _Curves(NamedTuple):
    """The residuals from the curves that are to be reweighted, and from those of the fit to all rows.

    `log_prior_change` (B, M) is how each draw's log prior density changes without each row.
    """

    to_reweight: _Residuals
    fitted: _Residuals
    is_accurate: Array | bool = True
    log_prior_change: Array | float = 0.0


def good_k(fit: Fit) -> float:
    """The largest Pareto k at which importance sampling is trusted.

    Gaussian rows hide no second mode from the draws, so ArviZ's own bound serves for them.
    """
    return _GOOD_K if fit.problem.likelihood.allows_outliers or fit.problem.is_gaussian else ARVIZ_GOOD_K


def _effective_draws(log_weights: Array) -> Array:
    """The effective sample size (Σw)² / Σw² of importance weights along the first axis."""
    return np.exp(2 * logsumexp(log_weights, axis=0) - logsumexp(2 * log_weights, axis=0))


def from_draws(fit: Fit, likelihood: Likelihood, with_z: bool) -> LeftOut:
    """Leave each row out. The draws always have the same seed, so a fit has one answer."""
    problem = fit.problem
    n_rows = fit.rows("loo").n_rows
    rng = np.random.default_rng(0)
    rows_at_once = _BLOCK_SIZE // len(fit.active)

    def sampled(rows: slice | Array, curves: _Curves) -> _Sampled:
        return _importance_sampled(fit, likelihood.of(problem.rows.noise.rows_alone(rows)), curves, with_z)

    integrates_all = bool(problem.terms) and problem.is_conjugate
    blocks = [
        sampled(rows, _integrated_curves(fit, rows) if integrates_all else _drawn_curves(fit, rows, rng))
        for rows in slices(n_rows, rows_at_once)
    ]
    results = _Sampled(*map(np.concatenate, zip(*blocks, strict=True)))

    alone = lone_rows(fit)[0]
    if not integrates_all:
        failed = np.setdiff1d(np.flatnonzero(~results.is_reliable & _is_gaussian_row(fit)), alone)
        for rows in (failed[block] for block in slices(len(failed), rows_at_once)):
            for field, second_try in zip(results, sampled(rows, _in_place_of_refits(fit, rows)), strict=True):
                field[rows] = second_try

    log_density, log_fitted, z, pareto_k, is_reliable = results
    log_density[alone] = np.nan
    z[alone] = np.nan
    unreliable = ~is_reliable & ~np.isnan(log_density)

    refits = np.flatnonzero(unreliable)[:MOST_REFITS]
    with Progress("Refitting", total=len(refits)) as progress:
        for row in refits:
            if (refitted := _refitted(fit, likelihood, row, rng)) is not None:
                log_density[row], z[row] = refitted
                pareto_k[row] = 0.0  # As ArviZ marks a row that it has refitted.
                unreliable[row] = False
            progress.advance()
    return LeftOut(log_density, log_fitted, z, unreliable, pareto_k)


def _is_gaussian_row(fit: Fit) -> Array:
    """The mask of rows that have no unknown of their own, such as the measured rows beside some limits."""
    likelihood = fit.problem.likelihood
    is_gaussian = np.full(fit.problem.data.n_rows, _has_gaussian_curves(fit) and not likelihood.allows_outliers)
    is_gaussian[likelihood.limited] = False
    return is_gaussian


def _drawn_curves(fit: Fit, rows: slice, rng: np.random.Generator) -> _Curves:
    """One draw of the curve from each component."""
    drawn = _Residuals(*fit.draw_residuals(rows, rng))
    return _Curves(drawn, drawn)


def _integrated_curves(fit: Fit, rows: slice | Array) -> _Curves:
    """The curve's Gaussian in each component, with each row's own measurement taken out of it again.

    Without a row of leverage h, the curve's variance and the completed row's residual are both 1 / (1 − h) times as
    large. That variance is added to the noise's. Where the fit did not keep the rows' unknowns, these must have none.
    """
    problem = fit.problem
    values = problem.split(fit.learned.points[fit.active])
    completed = fit.solver.completed(fit.learned, fit.active)
    multipliers = 1.0 if completed is None else completed.multipliers[:, rows]
    shifts = 0.0 if completed is None or completed.shifts is None else completed.shifts[:, rows]

    mean, variance = fit.moments(problem.query(problem.rows).take(rows))
    residuals = problem.rows.response[rows] - mean
    fitted = _Residuals({**values, ADDED_VARIANCE: variance}, residuals)

    noise = problem.likelihood.of(problem.rows.noise.rows_alone(rows))
    one_less_leverage = 1 - variance * multipliers / noise.variance(values)
    is_accurate = np.all(one_less_leverage >= _LEAST_ONE_LESS_LEVERAGE, axis=0)
    inflation = 1 / one_less_leverage.clip(_LEAST_ONE_LESS_LEVERAGE)
    from_others = inflation * (residuals + shifts) - shifts
    return _Curves(_Residuals({**values, ADDED_VARIANCE: inflation * variance}, from_others), fitted, is_accurate)


def _in_place_of_refits(fit: Fit, rows: Array) -> _Curves:
    """`_integrated_curves` of rows with much leverage. They are also much of Jeffreys' prior, which a refit changes."""
    log_prior_change = fit.solver.log_flat_prior_without_rows(fit.learned.points[fit.active], rows)
    return _integrated_curves(fit, rows)._replace(log_prior_change=log_prior_change)


def _importance_sampled(fit: Fit, noise: Likelihood, curves: _Curves, with_z: bool) -> _Sampled:
    """Leave out each of some rows, by weighting every draw with the inverse of that row's likelihood."""
    from bayes_wreg._results.pareto import smoothed_weights

    n_draws = len(fit.active)
    values, residuals = curves.to_reweight
    log_likelihood = noise.log_density(values, residuals)

    log_weights, pareto_k = smoothed_weights(log_likelihood - curves.log_prior_change)
    if noise.stated.limits is not None:
        # If nearly every draw meets a limit, the weights are 1 plus a tiny heavy-tailed part, and k sees only that
        # part. Such a row is sound as long as no draw has over 1% of the weight, nor 40 times its share.
        is_met = log_weights.max(axis=0) < np.log(min(0.01, 40 / n_draws))
        pareto_k[(noise.stated.limits != 0) & is_met] = 0

    log_density = logsumexp(log_weights + log_likelihood, axis=0)
    as_fitted = log_likelihood if curves.fitted is curves.to_reweight else noise.log_density(*curves.fitted)
    log_fitted = logsumexp(as_fitted, axis=0) - np.log(n_draws)

    z = np.full(len(log_density), np.nan)
    if with_z:
        log_below = logsumexp(log_weights + noise.log_cdf(values, residuals), axis=0)
        log_above = logsumexp(log_weights + noise.log_sf(values, residuals), axis=0)
        z = normal_score(log_below, log_above)

    # A row that pins the curve keeps the draws from where the other rows would put it, and k cannot see that.
    row_precision = noise.working_precisions(values, residuals).mean(axis=0)
    leverage = row_precision * residuals.var(axis=0)
    is_efficient = _effective_draws(log_weights) >= _LEAST_EFFICIENCY * n_draws
    is_reliable = (pareto_k <= good_k(fit)) & (leverage <= _GOOD_K) & is_efficient & curves.is_accurate
    return _Sampled(log_density, log_fitted, z, pareto_k, is_reliable)


def _silenced(fit: Fit, row: int, rng: np.random.Generator) -> Fit | None:
    """The fit with a huge error on one row, or None if it cannot be had. The row's inputs still count."""
    problem = fit.problem
    data = problem.rows
    at_mode = problem.split(fit.learned.centre)
    factor = np.broadcast_to(problem.likelihood.factor(at_mode), data.n_rows)[row]
    noise_sd = np.sqrt(np.max(problem.likelihood.variance(at_mode)))

    variance = data.noise.row_variance.copy()
    variance[row] = (_SILENCED * max(np.ptp(data.y), noise_sd) / factor) ** 2
    errors = data.noise.input_errors
    if errors is not None and errors.corr is not None:  # What goes with the errors in x keeps its size.
        shares = np.divide(data.noise.row_variance, variance, out=np.ones(data.n_rows), where=variance > 0)
        errors = replace(errors, corr=errors.corr * np.sqrt(shares)[:, None])
    silenced = replace(data, noise=replace(data.noise, argument="noise_var", values=variance, input_errors=errors))
    try:
        with quietly() as notices:
            solver = plan(bind(fit.model, silenced))
            learned = infer(solver, Options("auto", "auto", rng, _DRAWS, _CHAINS, False))
    except InputError:
        return None
    return None if notices.failures else Fit(fit.model, solver, learned)


def _refitted(fit: Fit, likelihood: Likelihood, row: int, rng: np.random.Generator) -> tuple[float, float] | None:
    """log p(yₙ | the others) and the normal score, or None if the two fits' draws overlap too little."""
    if (refit := _silenced(fit, row, rng)) is None:
        return None
    this_row = slice(row, row + 1)
    noise = likelihood.of(fit.problem.rows.noise.rows_alone(this_row))
    silent_noise = likelihood.of(refit.problem.rows.noise.rows_alone(this_row))

    averaged = _averaged(refit, noise, silent_noise, this_row) if _has_gaussian_curves(fit) else None

    # The two posteriors differ only in this row's density, so that is all that the bridge needs of each draw.
    values, residuals = fit.draw_residuals(this_row, rng)
    log_ratio_at_fit = (noise.log_density(values, residuals) - silent_noise.log_density(values, residuals)).ravel()

    # Few of the refit's curves may pass near a precise row, but more can be drawn from the same components.
    log_likelihood = log_silent = log_below = log_above = np.empty(0)
    for _ in range(_MOST_REDRAWS):
        values, residuals = refit.draw_residuals(this_row, rng)
        log_likelihood = np.append(log_likelihood, noise.log_density(values, residuals))
        log_silent = np.append(log_silent, silent_noise.log_density(values, residuals))
        log_below = np.append(log_below, noise.log_cdf(values, residuals))
        log_above = np.append(log_above, noise.log_sf(values, residuals))
        log_evidence_ratio, overlap = _bridge(log_ratio_at_fit, log_likelihood - log_silent)
        # Even a huge error has a density, which falls as the scale grows. Weights of its inverse take that factor out.
        log_density = log_evidence_ratio - logsumexp(-log_silent) + np.log(len(log_silent))

        # The average is the more precise, but is blind to a mode that only this row makes, as the bridge is not.
        if averaged is not None and not (log_density - averaged[0]) * np.sqrt(overlap) > _BRIDGE_ERRORS:
            return averaged
        if overlap > _AMPLE_EFFECTIVE_DRAWS:
            break

    if min(overlap, float(_effective_draws(-log_silent[: len(refit.active)]))) < _LEAST_EFFECTIVE_DRAWS:
        return None
    log_weights = log_softmax(-log_silent)
    z = normal_score(logsumexp(log_weights + log_below), logsumexp(log_weights + log_above))
    return float(log_density), float(z)


def _has_gaussian_curves(fit: Fit) -> bool:
    """Whether a component's curve is a Gaussian that the rows' noise can be added to."""
    return fit.problem.mean.has_exact_inputs and fit.problem.is_conjugate


def _averaged(refit: Fit, noise: Likelihood, silent_noise: Likelihood, row: slice) -> tuple[float, float] | None:
    """As `_refitted`, from the refit alone, with the curve integrated out of each of its Gaussians.

    It is None if few of them come near the row, or if a few take all the weight.
    """
    problem = refit.problem
    mean, variance = refit.moments(problem.query(problem.rows).take(row))
    values = {**problem.split(refit.learned.points[refit.active]), ADDED_VARIANCE: variance}
    residuals = problem.rows.response[row] - mean

    log_weights = log_softmax(-silent_noise.log_density(values, residuals))  # They take out the huge error's density.
    log_terms = log_weights + noise.log_density(values, residuals)
    if not np.all(_effective_draws(np.hstack([log_terms, log_weights])) >= _FEWEST_AVERAGED):
        return None
    below, above = (logsumexp(log_weights + noise.log_cdf(values, side * residuals)) for side in (1, -1))
    return float(logsumexp(log_terms)), float(normal_score(below, above))


def _bridge(at_first: Array, at_second: Array) -> tuple[float, float]:
    """The log ratio of two posteriors' evidences, by the optimal bridge (Meng and Wong 1996, Stat. Sinica 6, 831).

    The arguments are the log ratio of their densities at each one's draws. The second result is the number of draws
    that could have come from either, whose inverse is about the variance of the first.
    """
    from scipy.optimize import brentq

    offset = np.log(len(at_first) / len(at_second))

    def imbalance(log_ratio: float) -> float:
        """At the right ratio, each set has as many draws that look like the other's."""
        second_like_first = logsumexp(log_expit(at_second + offset - log_ratio))
        first_like_second = logsumexp(log_expit(log_ratio - offset - at_first))
        return second_like_first - first_like_second

    both = np.r_[at_first, at_second]
    finite = both[np.isfinite(both)]
    log_ratio = brentq(imbalance, finite.min() - _BRACKET_MARGIN, finite.max() + _BRACKET_MARGIN)
    log_odds = both + offset - log_ratio
    return log_ratio, float(np.exp(log_expit(log_odds) + log_expit(-log_odds)).sum())
