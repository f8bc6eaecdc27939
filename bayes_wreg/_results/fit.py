"""A fit: the posterior as weighted Gaussian components. With no hyperparameter there is one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add

import numpy as np

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Notices
from bayes_wreg._gaussian.arrow import Pairs, WithLevelNoise
from bayes_wreg._gaussian.solution import RowSolution, Solution
from bayes_wreg._inference.learned import Learned
from bayes_wreg._likelihoods.likelihood import MEAN, Likelihood
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._progress import Progress
from bayes_wreg._results.marginals import GaussianMixtures, StudentTs
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Components, One, Solver

MOST_SOLVES = 1000
_MOST_THINNING = 4
"""Where every component needs a solve of its own, draws are thinned evenly to about that many. They are never thinned
by more than this factor, which is that of a default fit, so that more draws still give more precise answers."""
_DRAWN_AT_ONCE = 2**20
"""How many numbers are drawn at a time, so that only the result is large."""
AVERAGING = "Averaging over the hyperparameters"


@dataclass(frozen=True, eq=False)
class Fit:
    """All that a posterior consists of.

    `saw_data` says that the priors came from `Auto()`. `as_written` is then the model with its `Auto()` still in place,
    unless it was loaded from a file before format 3.
    """

    model: Description
    solver: Solver
    learned: Learned
    saw_data: bool = False
    notices: Notices = field(default_factory=Notices)
    as_written: Description | None = None

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    @cached_property
    def active(self) -> Array:
        """The components that moments are taken over."""
        return np.arange(len(self.learned.weights)) if self.solver.batched else self.thinned_components()

    @cached_property
    def weights(self) -> Array:
        """Of the active components."""
        return self.learned.weights[self.active] / self.learned.weights[self.active].sum()

    @cached_property
    def central(self) -> Solution:
        """The solution at the mode, which for a single Gaussian is the posterior."""
        if self.learned.is_single:
            return self.solver.at_estimate(self.learned.centre)
        return self.solver.solve(self.learned.centre)

    @property
    def linearised(self) -> list[str]:
        """An optimised equation's parameters. They are Gaussian with w, and follow it among a query's columns."""
        if not self.learned.is_single:
            return []
        return [name for parameter in self.problem.parameters if parameter.in_mean for name in parameter.entry_names]

    @cached_property
    def student_dof(self) -> int | None:
        """The degrees of freedom of Student's t, where one optimised `scale` is the only variance that was learned.

        They are the rows less all the unknowns of the mean. Every interval then has that t in place of the normal.
        Pooled effects and the bends of a smooth are not whole unknowns, so beside them there is no such count.
        """
        variances = [parameter for parameter in self.problem.parameters if not parameter.in_mean]
        is_one_scale = [(variance.name, variance.size) for variance in variances] == [("scale", 1)]
        has_penalty = not self.problem.coefficients.flat[self.problem.data.design.n_shown :].all()
        if not (self.learned.is_single and is_one_scale) or self.problem.pools or has_penalty:
            return None
        dof = self.problem.data.n_rows - len(self.problem.coefficients.mean) - len(self.linearised)
        return dof if dof > 0 else None

    def widening(self, size: int, rng: np.random.Generator) -> Array:
        """(size, 1) factors on the departures of Gaussian draws from their mean, which make them Student's t."""
        if self.student_dof is None:
            return np.ones((size, 1))
        return np.sqrt(self.student_dof / rng.chisquare(self.student_dof, (size, 1)))

    def marginals(self, weights: Array, mean: Array, variance: Array) -> GaussianMixtures | StudentTs:
        """The distribution functions of values with these moments (B, M) in the components."""
        if self.student_dof is None:
            return GaussianMixtures.of(weights, mean, variance)
        return StudentTs(self.student_dof, mean[0], np.sqrt(variance[0]))

    def thinned_components(self) -> Array:
        """All the nodes of a quadrature, or about `MOST_SOLVES` of any draws."""
        every = np.arange(len(self.learned.weights))
        if not self.learned.chains:
            return every
        thinning = min(math.ceil(len(every) / MOST_SOLVES), _MOST_THINNING)
        return every.reshape(self.learned.chains, -1)[:, ::thinning].ravel()

    def thinned_to(self, count: int) -> Fit:
        """With about this many of any draws active."""
        other = replace(self)
        other.__dict__["active"] = self.active[:: 1 + len(self.active) // count] if self.learned.chains else self.active
        if self.learned.is_single:
            other.__dict__["central"] = self.central
        return other

    def with_active(self, components: Array) -> Fit:
        """With its moments taken over just these components."""
        other = replace(self)
        other.__dict__["active"] = components
        return other

    def in_form(self, form: str) -> Fit:
        """The same components, each solved in `form`."""
        return replace(self, solver=plan(self.problem, form, pointwise=form == "dual")).with_active(self.active)

    def rows(self, what: str) -> Observations:
        """The rows as they were fitted, for something called `what` that needs them."""
        data = self.problem.require_rows(what)
        data.verify()
        return data

    def columns(self, what: str) -> Array:
        """The mean's columns at the fitted rows and the mode, for something called `what` that needs them."""
        X, _ = self.problem.mean.table(self.problem.split(self.learned.centre), self.rows(what))
        return np.asarray(X, dtype=np.float64)

    def _parts(self, query: Query, components: Array) -> Iterator[tuple[Array, Components]]:
        """Positions in `components`, with the Gaussians there."""
        if self.solver.structure.reads_rows or not self.learned.is_single:
            self.problem.data.verify()
        mean_w = self.central.mean(COEFFICIENTS) if self.linearised and self.problem.pools else None
        new_effects = self.problem.mean.new_effects(query, mean_w)
        if new_effects is None:
            yield from self._parts_in_fitted_levels(query, components)
            return

        for positions, part in self._parts_in_fitted_levels(new_effects.query, components):
            loadings = new_effects.loadings(self.problem.split(self.learned.points[components[positions]]))
            for codes, by_row in zip(new_effects.codes, loadings, strict=True):
                rows = np.flatnonzero(codes >= 0)
                at_rows = np.broadcast_to(by_row, (len(positions), len(codes)))[:, None, rows]
                part = WithLevelNoise(part, at_rows, Pairs(rows, codes[rows], len(codes)))
            yield positions, part

    def _parts_in_fitted_levels(self, query: Query, components: Array) -> Iterator[tuple[Array, Components]]:
        if self.learned.is_single:
            yield np.arange(len(components)), One(self.central, query)
            return
        with Progress(AVERAGING, total=len(components)) as progress:
            for positions, part in self.solver.components(self.learned, components, query):
                yield positions, part
                progress.advance(len(positions))

    def moments(self, query: Query, components: Array | None = None) -> tuple[Array, Array]:
        """The means and variances (B, M) in each of `components`, or in each active one."""
        components = self.active if components is None else components
        mean, variance = np.empty((2, len(components), self.problem.size(query)))
        for positions, part in self._parts(query, components):
            mean[positions] = part.mean() + query.offset
            variance[positions] = part.variance()
        return mean, variance

    def mean(self, query: Query) -> Array:
        """The mixture's mean, without the cost of any variance."""
        if self.learned.is_single and not query.inputs:  # This much needs none of the fitted rows.
            return self.central.mean(query) + query.offset
        parts = (self.weights[positions] @ part.mean() for positions, part in self._parts(query, self.active))
        return reduce(add, parts) + query.offset

    def mean_and_variance(self, query: Query) -> tuple[Array, Array]:
        """The mixture's, in one pass that holds few components at a time."""
        origin = self.central.mean(query)
        shift, second = np.zeros((2, len(origin)))
        for positions, part in self._parts(query, self.active):
            away = part.mean() - origin
            shift += self.weights[positions] @ away
            second += self.weights[positions] @ (part.variance() + away**2)
        return origin + shift + query.offset, second - shift**2

    def within_covariance(self, query: Query) -> Array:
        """The weighted mean of the components' covariances."""
        parts = (part.covariance(self.weights[where]) for where, part in self._parts(query, self.active))
        return reduce(add, parts)

    def covariances(self, query: Query) -> Iterator[tuple[int, Array, Array]]:
        """Each active component's position, mean and whole covariance."""
        size = self.problem.size(query)
        require_memory(5.0 * size**2, f"The covariance of {size:,} values", "Predict just the rows that are needed.")
        for positions, part in self._parts(query, self.active):
            for position, mean in zip(positions, part.mean() + query.offset, strict=True):
                yield position, mean, part.covariance(1.0 * (positions == position))

    def choose(self, size: int, rng: np.random.Generator) -> Array:
        """Components at random, by weight."""
        return np.zeros(size, int) if self.learned.is_single else rng.choice(self.active, size, p=self.weights)

    def draw(self, query: Query, components: Array, rng: np.random.Generator, widening: Array | None = None) -> Array:
        """One draw from each of `components`, (B, M). A `widening` makes them Student's t."""
        if widening is not None and self.student_dof is not None:
            mean = self.mean(query)
            return mean + widening * (self.draw(query, components, rng) - mean)
        distinct, which = np.unique(components, return_inverse=True)
        n_values = self.problem.size(query)
        draws_at_once = _DRAWN_AT_ONCE // max(1, n_values)
        if self.solver.structure.reads_rows:  # Each block may then factor a covariance of the values again.
            draws_at_once = max(draws_at_once, n_values)

        draws = np.empty((len(components), n_values))
        local = np.empty(len(distinct), int)
        for positions, part in self._parts(query, distinct):
            local[:] = -1
            local[positions] = np.arange(len(positions))
            of_part = np.flatnonzero(local[which] >= 0)
            for rows in (of_part[block] for block in slices(len(of_part), draws_at_once)):
                draws[rows] = part.draw(local[which[rows]], rng) + query.offset
        return draws

    def with_noise_added(
        self, curves: Array, noise: Likelihood, points: Array, widening: Array, rng: np.random.Generator
    ) -> Array:
        """Turn draws (B, M) of the curve into measurements, in place. `points` are the draws' hyperparameters."""
        n_values = curves.shape[1]
        draws_at_once = _DRAWN_AT_ONCE // max(1, n_values)
        if not noise.stated.covariance.uncorrelated.all():  # Each block factors the noise's covariance again.
            draws_at_once = max(draws_at_once, n_values)

        for block in slices(len(curves), draws_at_once):
            values = {**self.problem.split(points[block]), MEAN: curves[block]}
            curves[block] += widening[block] * noise.draw(values, block.stop - block.start, rng)
        return curves

    def given_inputs(
        self, values: Values, components: Array, w: Array, rows: slice = slice(None)
    ) -> tuple[Values, Array | float]:
        """`Mean.given_inputs`, for a draw of w from each of `components`."""
        mean = self.learned.population_mean
        return self.problem.mean.given_inputs(
            values, w, None if mean is None else mean[components], rows, self.learned.fineness
        )

    def draw_residuals(
        self, rows: slice, rng: np.random.Generator, components: Array | None = None
    ) -> tuple[Values, Array]:
        """From each component, or each active one: its values, and some rows' residuals given their inputs."""
        data = self.problem.rows
        components = self.active if components is None else components
        values = self.problem.split(self.learned.points[components])
        if self.problem.mean.has_exact_inputs:
            curve = self.draw(self.problem.query(data).take(rows), components, rng)
            return {**values, MEAN: curve}, data.response[rows] - curve
        w = self.draw(COEFFICIENTS, components, rng)
        values_given_x, shift = self.given_inputs(values, components, w, rows)
        return values_given_x, data.response[rows] - self.problem.mean.at(values, w, data)[:, rows] - shift

    def row_solutions(self, what: str) -> Iterator[tuple[float, Array, RowSolution]]:
        """Each component's weight, point and solution with its rows, for something called `what`."""
        self.problem.require_gaussian(what)
        self.rows(what)
        if self.learned.is_single and isinstance(self.central, RowSolution):
            yield 1.0, self.learned.centre, self.central
            return
        components = self.thinned_components()
        weights = self.learned.weights[components] / self.learned.weights[components].sum()
        points = self.learned.points[components]
        with Progress(AVERAGING, total=len(points)) as progress:
            for index, (weight, point) in enumerate(zip(weights, points, strict=True)):
                if not index or not np.array_equal(point, points[index - 1]):
                    solution = self.solver.solve_rows(point)
                yield weight, point, solution
                progress.advance()

    def average(self, what: str, quantity: Callable[[RowSolution], Array]) -> Array:
        """The posterior mean of something that each component has."""
        parts = (weight * quantity(solution) for weight, _, solution in self.row_solutions(what))
        return reduce(add, parts)
