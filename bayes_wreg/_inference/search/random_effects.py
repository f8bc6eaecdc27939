"""`method="optimize"` for random effects.

Where a slope's input lies far from zero, the sds and correlations at zero form a narrow, curved valley in which a
search stalls. The likelihood does not depend on where zero is, so it is maximised over centred columns, and the
covariance of the effects is then moved back to zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import climb
from bayes_wreg._inference.search.optimum import optimum
from bayes_wreg._priors.correlations import correlations_of, pairs
from bayes_wreg._priors.families import Flat, is_learned
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.levels import GroupSolver
from bayes_wreg._terms.group_checks import centring_cure, far_slopes
from bayes_wreg._terms.random_effects import Effects

_MOST_ROUNDING = 1e-4
"""In the log likelihood. An estimate that loses this much has moved by about a hundredth of its standard error."""


class RandomEffectsSearch(ModeSearch):
    @classmethod
    def estimate(cls, solver: Solver, progress: Progress) -> Learned:
        assert isinstance(solver, GroupSolver)
        if not solver.problem.parameters:
            return Learned()
        groups, backs = solver.groups.centred(solver.problem.rows)
        moved = [prior for prior in solver.groups.effects if prior not in groups.effects]
        if not moved:
            return _without_idle_correlations(solver, ModeSearch.estimate(solver, progress))

        rows = solver.problem.rows.with_groupings([prior.grouping for prior in groups.effects])
        centred = GroupSolver(replace(solver.problem, data=rows, terms=(groups,)), groups)
        if all(map(_has_flat_prior, moved)):
            learned = ModeSearch.estimate(centred, progress)
            point = _moved_to_zero(centred, learned.centre, backs, moved)
            assert learned.estimate is not None
            estimate = _transformed(centred, learned.estimate, backs)
            learned = replace(learned, points=point[None], centre=point, estimate=estimate)
        else:
            with quietly():
                start = ModeSearch.estimate(centred, progress).centre
            learned = _mode_near(solver, _moved_to_zero(centred, start, backs, moved), progress)
        return _without_idle_correlations(solver, learned)


def _has_flat_prior(prior: Effects) -> bool:
    is_uniform = prior.corr is None or prior.corr.eta == 1
    return is_uniform and all(isinstance(sd, Flat) or not is_learned(sd) for sd in prior.given)


def _transformed(solver: GroupSolver, point: Array, matrices: Sequence[Array]) -> Array:
    """The point at which each grouping's effects are its matrix times those at `point`."""
    values = solver.problem.split(point)
    for prior, matrix in zip(solver.groups.effects, matrices, strict=True):
        if prior.sd is None or prior.corr is None or np.array_equal(matrix, np.eye(len(matrix))):
            continue
        root = matrix @ prior.root(values)
        values[prior.sd.name] = np.linalg.norm(root, axis=1)[[is_learned(sd) for sd in prior.given]]
        values[prior.corr.name] = correlations_of(root, prior.grouping.blocks)
    return solver.problem.join(values, ())


def _moved_to_zero(centred: GroupSolver, point: Array, backs: Sequence[Array], moved: Sequence[Effects]) -> Array:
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


def _mode_near(solver: GroupSolver, start: Array, progress: Progress) -> Learned:
    """A proper prior applies at zero, so the centred optimum is only one more start for the search."""
    survey = ModeSearch(solver, progress, jacobian=False)
    modes = [survey.modes[0], climb(survey.density, survey.density.space.coordinates(start))]
    return optimum(survey.density, max(filter(None, modes), key=lambda mode: mode.log_density))


def _without_idle_correlations(solver: GroupSolver, learned: Learned) -> Learned:
    """An effect whose sd is 0 has no correlation with another, so that estimate is NaN."""
    assert learned.estimate is not None
    values = solver.problem.split(learned.estimate)
    for prior in solver.groups.effects:
        if prior.corr is not None:
            sds = prior.sds(values)
            is_idle = [sds[i] == 0 or sds[j] == 0 for i, j in pairs(prior.grouping.blocks)]
            values[prior.corr.name] = np.where(is_idle, np.nan, values[prior.corr.name])
    return replace(learned, estimate=solver.problem.join(values, ()))
