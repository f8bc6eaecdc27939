"""`method="optimize"` for random effects.

Where a slope's input lies far from zero, the sds and correlations at zero form a narrow, curved valley in which a
search stalls. The likelihood does not depend on where zero is, so it is maximised over centred columns, and the
covariance of the effects is then moved back to zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, climb
from bayes_wreg._inference.search.optimum import optimum
from bayes_wreg._priors.correlations import correlations_of, pairs
from bayes_wreg._priors.families import Flat, is_learned
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._terms.effects import Effects
from bayes_wreg._terms.group_checks import centring_cure, far_slopes

_MOST_ROUNDING = 1e-4
"""In the log likelihood. An estimate that loses this much has moved by about a hundredth of its standard error."""


Search = Callable[[Solver], tuple[Marginal, Mode]]
"""What gives a solver's density without its Jacobian, and the best mode of that."""


def over_centred_slopes(solver: Solver, search: Search) -> Learned:
    """The optimum that `search` finds, with any random slope that lies far from zero centred for it."""
    problem = solver.problem
    groups: Any = next((term for term in problem.terms if term.has_levels), None)
    if groups is None:
        return optimum(*search(solver))
    centred_groups, backs = groups.centred(problem.rows)
    moved = [prior for prior in groups.effects if prior not in centred_groups.effects]
    if not moved:
        return _without_idle_correlations(solver, optimum(*search(solver)))

    rows = problem.rows.with_groupings([prior.grouping for prior in centred_groups.effects])
    terms = tuple(centred_groups if term is groups else term for term in problem.terms)
    centred = plan(replace(problem, data=rows, terms=terms), solver.form)
    if all(map(_has_flat_prior, moved)):
        learned = optimum(*search(centred))
        point = _moved_to_zero(centred, learned.centre, backs, moved)
        assert learned.estimate is not None
        estimate = _transformed(centred, learned.estimate, backs)
        learned = replace(learned, points=point[None], centre=point, estimate=estimate)
    else:
        with quietly():
            start = optimum(*search(centred)).centre
        learned = _mode_near(*search(solver), _moved_to_zero(centred, start, backs, moved))
    return _without_idle_correlations(solver, learned)


def _has_flat_prior(prior: Effects) -> bool:
    is_uniform = prior.corr is None or prior.corr.eta == 1
    return is_uniform and all(isinstance(sd, Flat) or not is_learned(sd) for sd in prior.sd_priors)


def _transformed(solver: Solver, point: Array, matrices: Sequence[Array]) -> Array:
    """The point at which each grouping's effects are its matrix times those at `point`."""
    values = solver.problem.split(point)
    for prior, matrix in zip(solver.structure.effects, matrices, strict=True):
        if prior.sd is None or prior.corr is None or np.array_equal(matrix, np.eye(len(matrix))):
            continue
        root = matrix @ prior.root(values)
        sds = np.linalg.norm(root, axis=1)[[is_learned(sd) for sd in prior.sd_priors]]
        values[prior.sd.name] = np.r_[sds, values[prior.sd.name][len(sds) :]]  # Those of pooled unknowns stay.
        values[prior.corr.name] = correlations_of(root, prior.grouping.blocks)
    return solver.problem.join(values, ())


def _moved_to_zero(centred: Solver, point: Array, backs: Sequence[Array], moved: Sequence[Effects]) -> Array:
    """Refuse a point whose correlations at zero are so near ±1 that rounding them would change the fit."""
    at_zero = _transformed(centred, point, backs)
    round_trip = _transformed(centred, at_zero, [np.linalg.inv(back) for back in backs])
    before, after = centred.log_marginal(np.array([point, round_trip]))
    if not abs(before - after) < _MOST_ROUNDING:
        grouping = moved[0].grouping
        raise InputError(
            f"The inputs of the slopes of {grouping.name!r} lie so far from zero, where its intercepts apply, that "
            "float64 cannot tell their correlation from ±1.",
            cure=centring_cure(grouping, far_slopes(grouping)),
            argument="formula",
        )
    return at_zero


def _mode_near(density: Marginal, best: Mode, start: Array) -> Learned:
    """A proper prior applies at zero, so the centred optimum is only one more start for the search."""
    modes = [best, climb(density, density.space.coordinates(start))]
    return optimum(density, max(filter(None, modes), key=lambda mode: mode.log_density))


def _without_idle_correlations(solver: Solver, learned: Learned) -> Learned:
    """An effect whose sd is 0 has no correlation with another, so that estimate is NaN."""
    assert learned.estimate is not None
    values = solver.problem.split(learned.estimate)
    for prior in solver.structure.effects:
        if prior.corr is not None:
            sds = prior.sds(values)
            is_idle = [sds[i] == 0 or sds[j] == 0 for i, j in pairs(prior.grouping.blocks)]
            values[prior.corr.name] = np.where(is_idle, np.nan, values[prior.corr.name])
    return replace(learned, estimate=solver.problem.join(values, ()))
