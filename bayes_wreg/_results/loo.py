"""Leave-one-out cross-validation.

It is exact within each Gaussian component. Leaving row n out divides a component's weight by p(yₙ | the other rows),
so the components are reweighted row by row. Where they do not cover the posterior without that row, it is integrated
afresh, and p(yₙ | the others) is a ratio of two evidences. Other noise takes importance sampling of the draws.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._errors import InputError, Rows, quietly, warn
from bayes_wreg._inference.learn import log_integral
from bayes_wreg._inference.quadrature import depth
from bayes_wreg._inference.space import Space
from bayes_wreg._parts.bind import bind
from bayes_wreg._parts.likelihood import Augmented, log_normal
from bayes_wreg._parts.limits import Censored
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.moments import lone_rows
from bayes_wreg._solvers.plan import plan

_MOST_REFITS = 16
_PROBES = np.array([-26.0, -22, -18, -15, -12, -10, -8, -6.5, -5, -4, -3, -2, -1, 1, 2, 3, 4.5, 6, 8, 11])
"""Steps from the mode, in the log of a spread, at which to look for mass that the components lack."""
_LATTICE = np.array([-12, -7, -3.5, -1.5, 1.5, 3.5, 7, 12])
_FEW_ROWS = 50
"""Among more, one row can still shift a spread, but hardly trade one for another."""
_SUSPECT = 0.25
"""A row is refitted if, without it, the log posterior falls by under this share as much at some probe."""
_GOOD_K = 0.5
"""Above this Pareto k the weights have no variance. Under Gaussian noise, a row's k is its leverage."""
_LEAST_EFFICIENCY = 0.1
"""Weights that leave a smaller share of the draws effective give a noisy value, however light their tail."""


@dataclass(frozen=True)
class LeftOut:
    """For each row: log p(yₙ | the others), log p(yₙ | all rows), and the normal score of yₙ given the others.

    Under importance sampling, `pareto_k` is each row's diagnostic.
    """

    log_density: Array
    log_fitted: Array
    z: Array
    unreliable: Array
    pareto_k: Array | None = None


def leave_each_out(fit: Fit) -> LeftOut:
    """NaN for a row that alone identifies a flat coefficient."""
    with np.errstate(all="ignore"):
        if isinstance(fit.problem.likelihood, Augmented):
            return _importance_sampled(fit, fit.problem.likelihood)
        if not fit.learned.is_single:
            return _reweighted(fit)
        _, residual, variance, own = (each[0] for each in next(_solved(fit)))
        fitted, z = _log_fitted(residual, variance, own), residual / np.sqrt(variance)
        return LeftOut(log_normal(residual, variance), fitted, z, np.zeros(len(z), bool))


def _log_fitted(residual: Array, variance: Array, own: Array) -> Array:
    kept = own / variance  # One less the leverage.
    return log_normal(kept * residual, (2 - kept) * own)


def _normal_score(below: Array, above: Array) -> Array:
    """From the logs of the mass on either side. A mixture may have no sd, but it always has this."""
    return np.sign(above - below) * ndtri_exp(np.minimum(below, above).clip(max=np.log(0.5)))


def _solved(fit: Fit) -> Iterator[tuple[Array, ...]]:
    """Blocks of B components: weights (B, 1); each row's residual from the others, its variance, and the noise's."""
    problem = fit.problem
    for weight, point, solution in fit.row_solutions("loo"):
        own = 1 / problem.likelihood.precision(problem.split(point)).diagonal
        yield tuple(each[None] for each in (np.array([weight]), *solution.leave_one_out(), own))


def _is_batched(fit: Fit, count: int) -> bool:
    data = fit.problem.rows
    return fit.solver.batched and bool(data.noise.covariance.uncorrelated.all()) and count * data.n_rows < 2**21


def _at_once(fit: Fit) -> tuple[Array, ...]:
    """The last three of `_solved`, for all components at once; and those at which rounding spoils them."""
    problem, data, points = fit.problem, fit.rows("loo"), fit.learned.points
    if found := fit.solver.leave_one_out(fit.learned):
        residual, variance = found
        own = np.broadcast_to(problem.likelihood.variance(problem.split(points)), residual.shape)
        return residual, variance, own, ~np.isfinite(residual.sum(axis=1))
    mean, variance = fit.moments(problem.query(data))
    own = np.broadcast_to(problem.likelihood.variance(problem.split(points)), mean.shape)
    kept = 1 - variance / own
    residual, variance = (data.response - mean) / kept, own / kept
    return residual, variance, own, (kept < 1e-5 + 1e-9 * np.abs(mean) / np.sqrt(variance.clip(own))).sum(axis=1) > 0


def _batched(fit: Fit) -> Iterator[tuple[Array, ...]]:
    """As `_solved`, in one block."""
    residual, variance, own, cancels = _at_once(fit)
    for index in np.flatnonzero(cancels):
        residual[index], variance[index] = fit.solver.solve_rows(fit.learned.points[index]).leave_one_out()
    yield fit.weights[:, None], residual, variance, own


def _reweighted(fit: Fit) -> LeftOut:
    data, learned = fit.rows("loo"), fit.learned
    blocks = _batched(fit) if _is_batched(fit, len(fit.active)) else _solved(fit)
    # Running sums over the components, as logarithms: of the new weights, their squares, those on the grid's faint
    # rim, and the predictive mass below and above each measurement.
    sums, count = np.full((6, data.n_rows), -np.inf), 0
    for weight, residual, variance, own in blocks:
        new, z = np.log(weight) - log_normal(residual, variance), residual / np.sqrt(variance)
        # The outermost band can be narrower than the nodes' spacing, so a wider one counts too, for less.
        share = weight / learned.weights.max()
        faint = new + np.log(np.maximum(share < 1e-6, 0.06 * (share < 1e-4)))
        fitted = np.log(weight) + _log_fitted(residual, variance, own)
        terms = np.array([new, 2 * new, faint, new + log_ndtr(z), new + log_ndtr(-z), fitted])
        sums, count = np.logaddexp(sums, np.logaddexp.reduce(terms, axis=1)), count + len(weight)
    total, squared, rim, below, above, fitted = sums
    # How far each row is beyond the point at which reweighting can be trusted, as a logarithm.
    strain = squared - 2 * total + np.log(count / 4) if learned.chains else rim - total - np.log(3e-3)
    beyond, suspect = _probe(fit)
    strain = np.where(np.isnan(total), -np.inf, np.fmax(strain, beyond))
    unreliable, whole = strain > 0, learned.log_evidence
    order = np.argsort(-strain)
    refits = order[(unreliable | (suspect & ~np.isnan(total)))[order]][:_MOST_REFITS]
    if len(refits) and np.isnan(whole):
        whole = log_integral(fit.solver)
    for row in refits:
        if np.isfinite(refitted := _log_integral_without(fit, row) - whole):
            total[row], unreliable[row] = refitted, False
    # The smaller tail's mass lies where the row fits, so the components cover it even where they miss the total.
    return LeftOut(-total, fitted, _normal_score(below - total, above - total), unreliable)


def _probe_steps(space: Space, n_rows: int) -> Array:
    """Along each axis, along all the spreads together, and among few rows across the noise and the other spreads."""
    axes = np.diag(np.where(space.stretch, space.stretch, 1.0))
    directions = np.unique([*axes, space.stretch * space.of_noise, space.stretch], axis=0)
    steps = (_PROBES[:, None, None] * directions[directions.any(axis=1)]).reshape(-1, space.size)
    plane = axes if space.size == 2 else space.stretch * np.array([space.of_noise, ~space.of_noise])
    if n_rows > _FEW_ROWS or not plane.any(axis=1).all():
        return steps
    return np.vstack([steps, np.array(list(product(_LATTICE, repeat=2))) @ plane])


def _at_probes(fit: Fit, points: Array) -> Iterator[tuple[np.intp, float, Array, float]]:
    """For each solvable point: its index, the log marginal, each log p(yₙ | the others), and their rounding."""
    left = np.ones(len(points), bool)
    if len(points) and _is_batched(fit, len(points)):
        with suppress(InputError):
            probes = replace(fit, learned=replace(fit.learned, points=points, weights=np.ones(len(points))))
            residual, variance, _, left = _at_once(probes)
            whole, own = fit.solver.log_marginal(points), log_normal(residual, variance)
            yield from ((index, whole[index], own[index], 1e-6) for index in np.flatnonzero(~left))
    for index in np.flatnonzero(left):
        with suppress(InputError):
            solution = fit.solver.solve_rows(points[index])
            yield index, solution.log_marginal, log_normal(*solution.leave_one_out()), 100 * EPS


def _probe(fit: Fit) -> tuple[Array, Array]:
    """Look where the components do not reach, for the posterior without each row.

    The first result is positive if that is high at some probe. A narrow peak is low at every probe, so the second says
    whether the row alone accounts for most of the posterior's fall at one.
    """
    space, n_rows = Space(fit.problem), fit.problem.data.n_rows
    centre = space.coordinates(fit.learned.centre)
    points, log_priors = space.with_prior(np.vstack([centre, centre + _probe_steps(space, n_rows), space.typical()]))
    reach = 8.0 + space.size if fit.learned.chains else depth(space.size) - 1
    peak = log_priors[0] + fit.central.log_marginal
    at_mode = peak - log_normal(*fit.solver.solve_rows(points[0]).leave_one_out())
    within, beyond, suspect = at_mode, np.full(n_rows, -np.inf), np.zeros(n_rows, bool)
    # No probe can raise the likelihood by more than this, so those that the prior puts lower are not solved.
    possible = log_priors > log_priors[0] - fit.central.chi2 / 2 - n_rows * np.abs(_PROBES).max() - reach
    points, log_priors = points[possible][1:], log_priors[possible][1:]
    for index, log_marginal, own, rounding in _at_probes(fit, points):
        if (whole := log_priors[index] + log_marginal) > peak - reach:
            within = np.fmax(within, whole - own)
        else:
            beyond = np.fmax(beyond, whole - own + rounding * np.abs(own))
            suspect |= at_mode - (whole - own) < _SUSPECT * min(peak - whole, 1e3)
    return beyond - within + (4.0 if fit.learned.chains else 8.0), suspect


def _log_integral_without(fit: Fit, row: int) -> float:
    data = fit.problem.rows
    try:
        with quietly():  # What binding warns of would be about rows that the user never fitted.
            return log_integral(plan(bind(fit.model, data.take(np.delete(np.arange(data.n_rows), row)))))
    except InputError:
        return np.nan


def _good_k(fit: Fit) -> float:
    """Gaussian rows hide no second mode from the draws, so ArviZ's own bound serves for them."""
    return 0.7 if isinstance(fit.problem.likelihood, Censored) else _GOOD_K


def _importance_sampled(fit: Fit, likelihood: Augmented) -> LeftOut:
    """Pareto-smoothed, by ArviZ. The draws of the curve are always the same, so a fit has one answer."""
    from bayes_wreg._results.pareto import smoothed_weights

    problem, data = fit.problem, fit.rows("loo")
    rng, count, parts = np.random.default_rng(0), len(fit.active), []
    for rows in slices(data.n_rows, 2**21 // count):
        some = likelihood.of(data.noise.rows_alone(rows))
        values, residuals = fit.draw_residuals(rows, rng)
        log_density = some.log_density(values, residuals)
        log_weights, pareto_k = smoothed_weights(log_density)
        if some.stated.limits is not None:
            # A limit that nearly every draw meets has weights of 1 plus a heavy-tailed trifle, and k sees only that.
            pareto_k[(some.stated.limits != 0) & (log_weights.max(axis=0) < np.log(min(0.01, 40 / count)))] = 0
        below, above = (logsumexp(log_weights + some.log_cdf(values, sign * residuals), axis=0) for sign in (1, -1))
        left_out, fitted = (logsumexp(each + log_density, axis=0) for each in (log_weights, -np.log(count)))
        leverage = some.impute(values, residuals, None)[0].mean(axis=0) * residuals.var(axis=0)
        efficiency = 1 / (count * np.exp(2 * log_weights).sum(axis=0))
        parts.append([left_out, fitted, _normal_score(below, above), pareto_k, leverage, efficiency])
    left_out, fitted, z, pareto_k, leverage, efficiency = np.hstack(parts)
    alone = lone_rows(problem)[0]
    left_out[alone] = z[alone] = np.nan
    # A row that pins the curve keeps the draws from where the other rows would put it, and k cannot see that.
    reliable = (pareto_k <= _good_k(fit)) & (leverage <= _GOOD_K) & (efficiency >= _LEAST_EFFICIENCY)
    return LeftOut(left_out, fitted, z, ~reliable & ~np.isnan(z), pareto_k)


def how_exact(fit: Fit) -> str:
    if fit.learned.is_single:
        return "exact" + (", with the optimised values plugged in" if fit.problem.parameters else "")
    return "exact given the learned values, which are " + ("sampled" if fit.learned.chains else "integrated out")


def loo(fit: Fit) -> Any:
    from bayes_wreg._results.elpd import elpd

    rows, left = fit.rows("loo").rows, leave_each_out(fit)
    if (alone := np.isnan(left.log_density)).any():
        raise InputError(
            "Leave-one-out is undefined for ",
            Rows(rows[alone]),
            ": without it, a coefficient with a flat prior is not identified.",
            cure="Give that coefficient a prior, or merge its category with another.",
        )
    if left.unreliable.any():
        warn(
            "Leave-one-out is unreliable for ",
            Rows(rows[left.unreliable]),
            ": leaving it out changes the posterior too much to follow.",
            cure="Refit without it to get its value.",
        )
    if left.pareto_k is not None:
        how = f"Pareto-smoothed importance sampling of {len(fit.active):,} draws"
    elif fit.linearised:
        how = "exact for the equation linearised at its best fit"
    else:
        how = how_exact(fit)
    fields: dict[str, Any] = {
        "n_samples": len(fit.active),
        "warning": bool(left.unreliable.any()),
        "pareto_k": left.pareto_k,
    }
    return elpd(rows, left.log_density, left.log_fitted, how, good_k=_good_k(fit), **fields)
