"""The search for parameters that differ by level.

First each parameter is tied to one value for all its levels. Given the other unknowns, a level's own parameters then
see only that level's rows, so each level is searched by itself, over the whole of their priors. The best values of all
the levels start a descent over everything, and that is repeated until it gains nothing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import InputError
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.equation_starts import (
    Alternatives,
    combined,
    refuse_without_mode,
    search_priors,
    starts_at_minima,
)
from bayes_wreg._inference.search.modes import Mode, Start, modes_from, without_negligible
from bayes_wreg._inference.search.variable_projection import ProjectedCost, Quadratics, descend
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors import families
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.ranges import Shape
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.plan import plan

_MOST_TIED_STARTS = 4
_MOST_ROUNDS = 4
_WORTHWHILE_GAIN = 1.0
"""A round that lowers the cost by less than this is the last."""
_MOST_COMBINATIONS = 256
"""Of the levels' separate solutions. Each costs a descent over all of θ."""
_MOST_CLIMBS = 4
_SPARE_ROWS = 2
"""At first, a level with so many rows to spare also has all the coefficients to itself."""
_NO_SPREAD = 1e-8
"""A pooled parameter whose sd is less than this share of its value is the same in all levels."""
_LARGEST_SCORE = 100.0
"""An earlier effect of more sds than this is no place to start: its sd has since been estimated as about zero."""


def find_modes_by_level(density: EquationMarginal) -> list[Mode]:
    """The modes that matter, highest first. θ is sought again once the other hyperparameters have been estimated."""
    others = density.first_guess_at_others()
    theta = None
    for _ in range(2):
        cost = density.projected_cost(density.values_of_others(others), profile_noise=None if theta is None else False)
        minima = minima_by_level(cost, theta)
        starts = _starts(density, cost, minima, others)
        modes = modes_from(density, starts[:_MOST_CLIMBS])
        if not modes:
            refuse_without_mode(cost, minima.u[0])
        others = modes[0].u[: density.n_others]
        theta = density.space.natural(modes[0].u)[density.n_others :]

    for start in starts[_MOST_CLIMBS:]:
        u = modes[0].u + start.u - starts[0].u
        modes.append(Mode(u, density(u[None])[0], modes[0].root, converged=True))
    modes = [mode for mode in modes if np.isfinite(mode.log_density)]
    return without_negligible(sorted(modes, key=lambda mode: -mode.log_density))


def _starts(density: EquationMarginal, cost: ProjectedCost, minima: Quadratics, others: Array) -> list[Start]:
    """A start at each minimum. The best of them first sets the coordinates of any effects."""
    space = density.space
    n_others = density.n_others
    point = cost.points(minima.u[:1])[0]
    curvatures = minima.hessian[0].diagonal() - [parameter.precision for parameter in cost.parameters]
    space.centre_effects(point, np.r_[np.zeros(n_others), curvatures])

    is_effect = np.array([not owner.is_shown for owner in space.owners])
    starts = []
    for start, point in zip(starts_at_minima(density, minima, others), cost.points(minima.u), strict=True):
        sds = np.where(is_effect, 1.0, np.linalg.norm(cast(Array, start.root), axis=1))
        starts.append(Start(np.where(is_effect, space.coordinates(point), start.u), np.diag(sds)))
    return starts


@np.errstate(all="ignore")
def tied_minima(cost: ProjectedCost) -> Array:
    """(B, K): the best coordinates of θ at which each parameter is the same in all its levels, best first."""
    equation = cost.solver.equation
    design = replace(equation.design, tied=frozenset(equation.design.learned))
    theta = tuple(parameter.entry for parameter in equation.theta if parameter.is_shown)
    problem = replace(cost.solver.problem, mean=replace(equation, design=design, theta=theta))
    solver = cast(EquationSolver, plan(problem))
    tied = ProjectedCost(solver, cost.others, cost.progress, jacobian=cost.jacobian, profile_noise=cost.profile_noise)

    minima = search_priors(tied).distinct().u[:_MOST_TIED_STARTS]
    slots = equation.design.parameter_slots
    return np.hstack([np.repeat(minima[:, [s.unknown]] * (not s.holds_effects), s.size, axis=1) for s in slots])


def _restarted(cost: ProjectedCost, theta: Array) -> Array:
    """(1, K): the coordinates of an earlier θ, without the effects that their present sd rules out."""
    u = cost.coordinates(theta[None])
    return np.where(np.abs(u) > _LARGEST_SCORE, cost.solver.equation.without_effects(u), u)


@np.errstate(all="ignore")
def minima_by_level(cost: ProjectedCost, theta: Array | None) -> Quadratics:
    """The distinct minima of the cost, best first. Without an earlier `theta`, just one rough round is made."""
    starts = tied_minima(cost) if theta is None else _restarted(cost, theta)
    minima = descend(cost, starts)
    for _ in range(1 if theta is None else _MOST_ROUNDS):
        previous_cost = minima.cost[0]
        levels = _Levels(cost, starts[0] if theta is None else minima.u[0])
        alternatives = levels.alternatives(frees_all=theta is None)
        best_of_each = combined(
            levels.theta, [of_level._replace(costs=of_level.costs[:1]) for of_level in alternatives], 1
        )
        minima = descend(cost, np.vstack([minima.u[:1], levels.coordinates(best_of_each)]))
        if previous_cost - minima.cost[0] < _WORTHWHILE_GAIN:
            break

    if theta is not None and any(len(of_level.costs) > 1 for of_level in alternatives):
        combinations = combined(levels.theta, alternatives, _MOST_COMBINATIONS)
        minima = descend(cost, np.vstack([minima.u[:1], levels.coordinates(combinations)]))
    return minima.distinct()


class _Levels:
    """Each level as a small problem of its own, with the other unknowns held at the coordinates u of θ."""

    def __init__(self, cost: ProjectedCost, u: Array) -> None:
        solver = cost.solver
        problem = solver.problem
        point = cost.points(u[None])[0]
        self.cost = cost
        self.equation = solver.equation
        self.values = problem.split(point)
        self.theta = cost.values(u[None])[0]
        self.w = solver.coefficients(point[None])[0]

        columns = self.equation.columns(self.values)
        names = self.equation.design.coefficients
        weights = columns.weights_at(self.w)
        self.at_rows = dict(zip(names, weights[: len(names)], strict=True)) | columns.theta

        variance = np.broadcast_to(problem.likelihood.variance(self.values), problem.data.n_rows)
        self.y = problem.rows.y
        if problem.terms:  # They are held too, so what is left of each row is its equation and its noise.
            self.y = columns.mean(self.w) + variance * solver.solve_rows(point).dual_coef
        if self.equation.design.smooths:  # And so are they.
            self.y = self.y - np.sum((weights * columns.parts())[len(names) : -1], axis=0)
        factor = solver.chi2(point[None])[0] / max(1, problem.dof) if cost.profile_noise else 1.0
        self.variance = variance * max(factor, 1e-30)

    def coordinates(self, theta: Array) -> Array:
        return self.cost.coordinates(theta).clip(-self.cost.limits, self.cost.limits)

    def alternatives(self, frees_all: bool) -> list[Alternatives]:
        """The minima in each level, as values of its entries of θ."""
        design = self.equation.design
        by_level = [slot for slot in design.parameter_slots if slot.index is not None and self._can_differ(slot)]
        minima = []
        for column in dict.fromkeys(_column_of(slot) for slot in by_level):
            slots = [slot for slot in by_level if _column_of(slot) == column]
            codes = design.codes(self.equation.fitted)[slots[0].index]  # type: ignore[index]
            for level in np.unique(codes):
                try:
                    minima.append(self._searched(slots, level, np.flatnonzero(codes == level), frees_all))
                except InputError:  # These rows alone cannot be fitted, so their parameters stay as they are.
                    continue
        return minima

    def _can_differ(self, slot: Any) -> bool:
        """Whether its levels have room to differ. The estimate of a pooled parameter's sd may be zero."""
        if not slot.holds_effects:
            return True
        pool = self.equation.pools[slot.name]
        return bool(pool.sd(self.values) > _NO_SPREAD * (1.0 if pool.is_on_logarithm else abs(self.values[slot.name])))

    def _searched(self, slots: list[Any], level: int, rows: Array, frees_all: bool) -> Alternatives:
        design = self.equation.design
        has_rows_to_spare = len(rows) >= len(design.coefficients) + len(slots) + _SPARE_ROWS
        if frees_all and has_rows_to_spare:
            try:
                return self._minima(slots, level, rows, dict.fromkeys(design.coefficients, (0.0, 0.0)))
            except InputError:  # Some columns may be dependent within a level.
                pass
        return self._minima(slots, level, rows, self._own_coefficients(_column_of(slots[0]), level))

    def _own_coefficients(self, column: str, level: int) -> dict[str, tuple[float, float]]:
        """The prior mean and precision of the coefficients of one level."""
        prior = self.equation.prior
        precisions = prior.precision(self.values).diagonal
        slots = self.equation.design.coefficient_slots
        priors = {}
        for slot in (slot for slot in slots if slot.index is not None and _column_of(slot) == column):
            entry = slot.first + level
            mean = self.w[slots[slot.unknown].first] if slot.holds_effects else prior.mean[entry]
            priors[slot.name] = mean, precisions[entry]
        return priors

    def _shape(self, slot: Any) -> Shape:
        """A level's own value of a parameter, under its prior or about the population's value."""
        if not slot.holds_effects:
            return self.equation.theta[slot.unknown].entry
        pool = self.equation.pools[slot.name]
        centre = float(self.values[slot.name])
        sd = float(pool.sd(self.values))
        prior = families.LogNormal(np.log(centre), sd) if pool.is_on_logarithm else families.Normal(centre, sd)
        return Shape.under(slot.name, prior)

    def _minima(self, slots: list[Any], level: int, rows: Array, free: dict[str, tuple[float, float]]) -> Alternatives:
        """`free` holds the prior mean and precision of each coefficient that is not held."""
        equation = self.equation
        names = tuple(slot.name for slot in slots)
        held = {name: value for name, value in self.at_rows.items() if name not in (*names, *free)}
        fixed = {name: value[rows] if len(value) > 1 else value[0] for name, value in held.items()}
        design = replace(
            equation.design,
            coefficients=tuple(free),
            learned=names,
            fixed={**equation.design.fixed, **fixed},
            tied=frozenset(equation.design.indexes),
        ).without_smooths()

        noise = StatedNoise("noise_var", self.variance[rows])
        X = np.zeros((len(rows), len(free)))
        data = replace(equation.data, design=design, inputs=equation.data.inputs.iloc[rows], X=X, y=self.y[rows])
        data = replace(data, noise=noise, rows=equation.data.rows[rows])
        prior = Coefficients(*np.reshape(list(free.values()), (-1, 2)).T)
        mean = Equation(design, data, prior, False, tuple(map(self._shape, slots)), {})
        solver = cast(EquationSolver, plan(Problem(data, prior, (), Normal(Noise(), noise, ()), mean)))

        cost = ProjectedCost(solver, np.empty(0), self.cost.progress, jacobian=self.cost.jacobian, profile_noise=False)
        minima = search_priors(cost).distinct()
        options = cost.values(minima.u)
        for column, slot in enumerate(slots):
            if slot.holds_effects:
                options[:, column] = equation.pools[slot.name].effects_between(
                    self.values[slot.name], options[:, column]
                )
        axes = [slot.first + level for slot in slots]
        return Alternatives(f"{slots[0].name}[{slots[0].levels[level]}]", axes, options, minima.cost - minima.cost[0])


def _column_of(slot: Any) -> str:
    return slot.index.column
