"""The MAP in a check: what `method="optimize"` finds, and whether optimisers on the PyMC graphs agree.

It has two steps. The hyperparameters are at the mode of their marginal posterior, in the units in which they are
stated. The coefficients, and all else that is Gaussian, are at their mode given those. Each step has its own graph.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import FitError, InputError, listed, quietly
from bayes_wreg._inference.ladder import optimised
from bayes_wreg._inference.space import Space
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._results.check_variables import Compared, Findings
from bayes_wreg._results.fit import Fit
from bayes_wreg._solvers.plan import plan

_SAME_MODE = 0.01
"""Two optimisers have found the same mode of the hyperparameters if they end within this many posterior sds."""
_SAME_HEIGHT = _SAME_MODE**2 / 2
"""What a Gaussian's log density loses over that distance."""
_ROUNDING_MARGIN = 10.0
"""A gain in the log density is real only if it is this many times the rounding that was measured."""
_MOST_ROUNDING = 1e-3
"""With more rounding in the log density, only a gross error in the mode could be seen."""
_STARTS = 48
"""How many of the draws are tried as starts for PyMC's optimiser."""
_MOST_DENSE_ROWS = 1000
"""Where PyMC factors an N×N covariance at each of a few hundred steps, more rows would take minutes."""
_MOST_GAUSSIAN_UNKNOWNS = 2000
"""Newton's method takes a gradient for each unknown at each step."""


def map_estimate(fit: Fit, compared: Compared) -> Findings:
    """The column `map`, with notes on which mode it is; or a note on why there is none."""
    try:
        at_map = fit if fit.learned.is_single else _optimised(fit)
    except (InputError, FitError) as error:
        return Findings({}, notes=[f"There is no MAP to compare. {error._without_cure}"])

    learned = at_map.learned
    estimates = {} if learned.estimate is None else fit.problem.split(learned.estimate)
    parts = [at_map.mean(v.key) if isinstance(v.key, Query) else estimates[v.key] for v in compared.variables]
    findings = Findings({"map": np.concatenate(parts, axis=None)})

    if not fit.learned.is_single:
        modes = findings.columns["map"]
        findings.notes += [*_distance(modes, compared), *_skewed(modes, compared), *_boundary(at_map), _which_mode(fit)]
        findings.footer += [f'Under "optimize": {warning._without_cure}' for warning in at_map.notices.issued]
    _confirm(fit, at_map, compared, findings)
    return findings


def _optimised(fit: Fit) -> Fit:
    """The fit of the same model under `method="optimize"`. It has a solver of its own, which the search may move."""
    problem = fit.problem
    if not problem.is_gaussian:
        raise InputError(f'{problem.non_gaussian_part} has no closed form for method="optimize" to maximise.')

    with quietly() as notices:
        problem.require_learnable(integrated=False)
        solver = plan(problem)
        at_map = replace(fit, solver=solver, learned=optimised(solver), notices=notices)
        rounding_faults = solver.rounding_faults(at_map.central)
    if notices.failures:
        raise notices.failures[0]
    if rounding_faults:
        raise FitError(rounding_faults[0])
    return at_map


def _variances(problem: Problem) -> list[str]:
    """The names of the hyperparameters that set variances, and not the mean."""
    return [parameter.name for parameter in problem.parameters if not parameter.in_mean]


# What the MAP is.


def _distance(map_column: Array, compared: Compared) -> list[str]:
    distances = compared.distances(map_column)
    if not np.isfinite(distances).any():
        return []
    row = np.where(np.isfinite(distances), np.abs(distances), -1).argmax()
    return [
        f"The MAP of {compared.rows[row]!r} lies furthest from its mean, {abs(distances[row]):.2f} sds "
        f"{'below' if distances[row] < 0 else 'above'}. That fails no check."
    ]


def _skewed(map_column: Array, compared: Compared) -> list[str]:
    """Where an sd rests on a far tail, or does not exist, the MAP's place is told by the posterior's share below it."""
    notes = []
    ends = np.cumsum([len(variable.rows) for variable in compared.variables])[:-1]
    by_variable = zip(np.split(map_column, ends), np.split(compared.sd, ends), strict=True)
    for variable, distribution, (modes, sds) in zip(
        compared.variables, compared.distributions, by_variable, strict=True
    ):
        if variable.is_gaussian:
            continue
        is_skewed = ~(sds < np.diff(distribution.interval()).ravel()) & np.isfinite(modes)
        if is_skewed.any():
            shares = np.ravel(distribution.cdf(np.nan_to_num(modes).reshape(distribution._shape)))
            notes += [
                f"Sds mislead for {variable.rows[entry]!r}, which has a long tail: {shares[entry]:.1%} of its "
                "posterior lies below the MAP."
                for entry in np.flatnonzero(is_skewed).tolist()
            ]
    return notes


def _which_mode(fit: Fit) -> str:
    variances = listed(_variances(fit.problem), 3)
    if fit.problem.mean.parameters:
        then = f", and the marginal mode of {variances} with the equation linearised there" if variances else ""
        return f'The MAP is that of method="optimize": the best fit of the equation{then}.'
    return (
        f'The MAP is that of method="optimize": the marginal mode of {variances}, with the coefficients integrated '
        "out, and then theirs given that. It is not the joint mode of pm.find_MAP."
    )


def _on_boundary(at_map: Fit) -> Array:
    """The mask of the hyperparameters whose estimate is zero or infinite, and so is not the point that was solved."""
    estimate = at_map.learned.estimate
    assert estimate is not None
    return np.isin(estimate, (0, np.inf)) & Space(at_map.problem).positive


def _boundary(at_map: Fit) -> list[str]:
    assert at_map.learned.estimate is not None
    names = np.array(at_map.problem.entry_names)
    on_boundary = names[_on_boundary(at_map)]
    undefined = names[np.isnan(at_map.learned.estimate)]

    notes = []
    if len(on_boundary):
        notes.append(f"The density of {listed(on_boundary)} is highest on the boundary, so the MAP lies there.")
    if len(undefined):
        notes.append(f"There is no MAP of {listed(undefined)}: an effect whose sd is 0 has no correlation.")
    return notes


# Whether PyMC agrees.


class _Unconfirmed(Exception):
    """PyMC can neither confirm nor refute a part of the MAP. The message is the reason, as a clause."""


def _confirm(fit: Fit, at_map: Fit, compared: Compared, findings: Findings) -> None:
    """Add to `findings` what PyMC's optimisers make of each step."""
    problem = fit.problem
    steps = {}
    if variances := _variances(problem):
        steps[listed(variances, 3)] = _confirm_hyperparameters
    if compared.is_gaussian.any() or not problem.mean.has_fixed_columns:
        steps["the coefficients" if problem.mean.has_fixed_columns else "the equation's unknowns"] = _confirm_the_rest

    confirmed = []
    for part, confirm in steps.items():
        try:
            faults = confirm(fit, at_map, compared, findings.columns["map"])
        except _Unconfirmed as reason:
            findings.footer.append(f"PyMC cannot confirm the MAP of {part}: {reason}.")
            continue
        findings.faults += faults
        confirmed += [] if faults else [part]
    if confirmed:
        which = "" if len(confirmed) == len(steps) else f" of {confirmed[0]}"
        findings.notes.append(f"An optimiser on the PyMC model confirms the MAP{which}.")


def _confirm_hyperparameters(fit: Fit, at_map: Fit, compared: Compared, map_column: Array) -> list[str]:
    """The fault, if PyMC's optimiser reaches a higher point of the marginal density."""
    from bayes_wreg.pymc._marginal_mode import ascend

    problem = fit.problem
    if not problem.mean.has_fixed_columns:
        raise _Unconfirmed("an equation has no PyMC model with its coefficients integrated out")
    is_dense = problem.terms or not problem.rows.noise.covariance.uncorrelated.all()
    if is_dense and problem.data.n_rows > _MOST_DENSE_ROWS:
        raise _Unconfirmed(f"each step would factor the covariance of all {problem.data.n_rows:,} rows")

    claimed = at_map.learned.centre
    ascent = ascend(problem, claimed, _on_boundary(at_map), _starts(fit, compared))
    if not ascent.rounding < _MOST_ROUNDING:
        raise _Unconfirmed("its marginal density loses too many digits there")
    if ascent.gain <= _SAME_HEIGHT + _ROUNDING_MARGIN * ascent.rounding:
        return []

    units = np.abs(claimed) if fit.learned.is_single else _learned_draws(compared).std(axis=0)
    entry = np.nanargmax(np.abs(ascent.point - claimed) / units)
    return [
        f"The MAP is not the highest mode: an optimiser on the PyMC model gains {ascent.gain:.2g} in the log density, "
        f"with {problem.entry_names[entry]!r} at {ascent.point[entry]:.4g} and not {claimed[entry]:.4g}."
    ]


def _learned_draws(compared: Compared) -> Array:
    """(B, K): the draws of the hyperparameters."""
    pairs = zip(compared.variables, compared.draws, strict=True)
    return np.hstack([draws.reshape(-1, draws.shape[-1]) for variable, draws in pairs if not variable.is_gaussian])


def _starts(fit: Fit, compared: Compared) -> Array:
    """Points that owe nothing to the search for the MAP: PyMC's draws, or else sizes that the data suggest."""
    if fit.learned.is_single:
        space = Space(fit.problem)
        return space.natural(np.linspace(-2, 2, 5)[:, None] * np.ones(space.size))
    draws = _learned_draws(compared)
    return draws[np.linspace(0, len(draws) - 1, _STARTS).astype(int)]


def _confirm_the_rest(fit: Fit, at_map: Fit, compared: Compared, map_column: Array) -> list[str]:
    """The fault, if the plain PyMC model has another mode when the variances are held at their MAP."""
    from bayes_wreg.pymc._explicit import joint_model
    from bayes_wreg.pymc._mode import mode
    from bayes_wreg.pymc._unknowns import free_values

    problem = fit.problem
    held = _variances(problem)
    is_free = [variable.is_gaussian or variable.key not in held for variable in compared.variables]
    free_rows = compared.by_row(is_free)
    if not fit.learned.is_single and free_rows.sum() > _MOST_GAUSSIAN_UNKNOWNS:
        raise _Unconfirmed(f"its optimiser would be too slow on {free_rows.sum():,} unknowns")

    values = problem.split(at_map.learned.centre)
    nonlinear = free_values([parameter for parameter in problem.mean.parameters if parameter.is_shown], values)
    for pool in (pool for pool in problem.pools.values() if not pool.is_coefficient):
        nonlinear[pool.raw_name] = values[pool.slot.key] / pool.sd(values)

    model = joint_model(problem, {name: values[name] for name in held})
    optimum = mode(model, [variable.name for variable in compress(compared.variables, is_free)], nonlinear)
    if optimum is None:
        causes = "a jump, a kink or the end of a range" if nonlinear else "rounding in the plain model"
        raise _Unconfirmed(f"{causes} keeps its optimiser from settling")

    by_pymc = map_column.copy()
    by_pymc[free_rows] = np.concatenate(list(optimum.values()), axis=None)
    return compared.disagreement("map differs from the mode of the PyMC model", by_pymc, map_column)
