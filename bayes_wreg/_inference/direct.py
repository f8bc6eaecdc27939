"""The posterior where the coefficients do not integrate out: under relative noise, or errors in an equation's inputs.

The coefficients and any effects then join the hyperparameters, and each row's density is computed directly. To keep
that density close to a Gaussian, they are given as *scores*: standard normal scores under a *stand-in*, which is the
same model with a fitted curve plugged into each row's variance. That shapes the coordinates, and approximates nothing.

A draw is kept as a Gaussian so narrow about it that it is as good as a point.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.frame import Frame, PriorForms
from bayes_wreg._gaussian.linear_gaussian import mean_coordinates
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.marginal import Differenced, Marginal
from bayes_wreg._likelihoods.likelihood import MEAN, Completed
from bayes_wreg._priors.families import Flat
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._problem.problem import Problem

SCORES = "the coefficients' score"
POPULATION_MEAN = "the true inputs' mean"

_NARROWING = 0.02
"""The sd of a kept draw, as a share of the stand-in's. It widens a posterior sd by 0.02%."""
_ENTRIES_AT_ONCE = 2**19


class DirectDensity(Differenced):
    """Of the stand-in's hyperparameters; then with errors in x, those of the population; and then the scores.

    `stand_in` is the density of the stand-in, and `rows` (N,) complete any of its limits and outliers.
    """

    is_smooth = False

    def __init__(self, problem: Problem, stand_in: Marginal, rows: Completed) -> None:
        self.problem = problem
        self.stand_in = stand_in
        self.rows = rows
        self.fineness = 0
        self.solver = stand_in.solver
        self.progress = stand_in.progress
        self.jacobian = True

        self.n_coefs = len(problem.coefficients.mean)
        self.n_scores = self.n_coefs + sum(term.n_effects for term in problem.terms)  # type: ignore[attr-defined]
        self.prior = PriorForms(problem.coefficients, Frame.identity(self.n_coefs))
        self.whole = replace(
            self.solver.problem, further=(*self._of_population(), _flat(SCORES, np.ones(self.n_scores)))
        )
        self.space = stand_in.space.extended_to(self.whole)

    def _of_population(self) -> tuple[Parameter, ...]:
        mean: Any = self.problem.mean
        if mean.has_exact_inputs:
            return ()
        population = mean.population
        errors_of_mean = np.sqrt(np.mean(population.left**2 + population.variance, axis=1) / len(population.basis))
        return (*mean.of_population, _flat(POPULATION_MEAN, np.repeat(errors_of_mean, population.basis.shape[1])))

    def population_mean(self, values: Values) -> Array | None:
        """(B, P, Q), with errors in x."""
        mean: Any = self.problem.mean
        if mean.has_exact_inputs:
            return None
        return values[POPULATION_MEAN].reshape(len(values[SCORES]), len(mean.population.names), -1)

    def _batches_of(self, count: int) -> list[slice]:
        return list(
            slices(count, _ENTRIES_AT_ONCE // ((self.n_scores + 1) * (self.problem.data.n_rows + self.n_scores)))
        )

    # The stand-in's Gaussian.

    def _tables(self, values: Values) -> Array:
        """(B, W + 1, N): the columns of the coefficients and of the standardised effects, and then y less the rest."""
        count = len(values[SCORES])
        data = self.problem.rows
        table = np.broadcast_to(self.problem.mean.tables(values, data), (count, self.n_coefs + 1, data.n_rows))
        of_effects = [term.tables(values, count) for term in self.problem.terms]  # type: ignore[attr-defined]
        return np.concatenate([table[:, :-1], *of_effects, table[:, -1:]], axis=1)

    def _prior_rows(self, values: Values) -> tuple[Array, Array]:
        """(B, W, W + 1) or more rows, and the log determinant of the prior precision."""
        count = len(values[SCORES])
        of_coefs, logdet = self.prior.weighted_rows(values, count)
        of_coefs = np.insert(of_coefs, [self.n_coefs] * (self.n_scores - self.n_coefs), 0.0, axis=2)
        of_effects = np.eye(self.n_scores - self.n_coefs, self.n_scores + 1, self.n_coefs)
        return np.concatenate([of_coefs, np.tile(of_effects, (count, 1, 1))], axis=1), logdet

    def _precisions(self, values: Values) -> Array:
        return self.rows.multipliers / self.solver.problem.likelihood.variance(values)

    def _triangles(self, values: Values, tables: Array, prior_rows: Array, shifts: Array | None) -> Array:
        """As `LinearGaussian` holds them, with y moved by `shifts`."""
        shifted = tables.copy()
        shifted[:, -1] += 0.0 if shifts is None else shifts
        whitened = (shifted * np.sqrt(self._precisions(values))[..., None, :]).mT
        upper: Any = np.linalg.qr(np.concatenate([whitened, prior_rows], axis=1), mode="r")
        return (upper * np.sign(upper.diagonal(axis1=1, axis2=2))[..., None]).mT

    def scores_near(self, u: Array, residuals: Array) -> Array:
        """The scores of about the curve that has these `residuals` (N,), at the coordinates u."""
        values = self.whole.split(self.space.natural(u[None]))
        parts = values, self._tables(values), self._prior_rows(values)[0]
        return (self._triangles(*parts, -residuals) - self._triangles(*parts, self.rows.shifts))[0, -1, :-1]

    def _curves(self, values: Values) -> tuple[Array, Array, Array, Array]:
        """The coefficients with the effects; the residuals; the triangles; and the log prior density of the scores."""
        tables = self._tables(values)
        prior_rows, logdet_prior = self._prior_rows(values)
        triangles = self._triangles(values, tables, prior_rows, self.rows.shifts)
        triangles[:, -1, :-1] += values[SCORES]
        w = mean_coordinates(triangles)

        ends = np.column_stack([-w, np.ones(len(w))])
        log_prior = (logdet_prior - squares(np.vecdot(prior_rows, ends[:, None]))) / 2
        log_jacobian = -np.log(triangles.diagonal(axis1=1, axis2=2)[:, :-1]).sum(axis=1)
        log_prior += log_jacobian + self.problem.mean.log_flat_prior(values)
        return w, (ends[:, None] @ tables)[:, 0], triangles, log_prior

    # The density.

    def _given_curve(self, values: Values, w: Array, residuals: Array) -> Values:
        """The values that the likelihood needs."""
        values = {**values, MEAN: self.problem.rows.response - residuals}
        population_mean = self.population_mean(values)
        return self.problem.mean.given_inputs(values, w, population_mean, fineness=self.fineness)[0]

    def _log_joint(self, points: Array) -> Array:
        values = self.whole.split(points)
        w, residuals, _, log_prior = self._curves(values)
        of_rows = self.problem.likelihood.log_density(self._given_curve(values, w, residuals), residuals).sum(axis=1)
        if (population_mean := self.population_mean(values)) is not None:
            of_rows += self.problem.mean.population.log_density(values, population_mean)  # type: ignore[attr-defined]
        return log_prior + of_rows

    def relabelled(self, points: Array) -> Array:
        size = self.stand_in.space.size
        return np.hstack([self.stand_in.relabelled(points[:, :size]), points[:, size:]])

    @np.errstate(all="ignore")
    def __call__(self, u: Array) -> Array:
        points, density = self.space.with_prior(u)
        density[(self.relabelled(u) != u).any(axis=1)] = -np.inf
        live = np.flatnonzero(np.isfinite(density))
        for batch in (live[part] for part in self._batches_of(len(live))):
            density[batch] += self._log_joint(points[batch])
            self.progress.advance(len(batch))
        return density

    # What is kept of the draws.

    @np.errstate(all="ignore")
    def kept(self, points: Array, drawn: tuple[Array, Array] | None = None) -> dict[str, Any]:
        """The fields of `Learned`. `drawn` are PyMC's coefficients and residuals, which then replace the scores."""
        parts = []
        for part in self._batches_of(len(points)):
            values = self.whole.split(points[part])
            w, residuals, triangles, _ = self._curves(values)
            if drawn is not None:
                w, residuals = (field[part] for field in drawn)
            parts.append(self._kept_of(values, w, residuals, triangles))

        fields = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if "row_weight" in fields:
            fields["row_weight"] = fields["row_weight"].sum(axis=0) / len(points)
        values = self.whole.split(points)
        return fields | {
            "points": self.problem.join(values, (len(points),)),
            "population_mean": self.population_mean(values),
            "frame": None if self.problem.terms else Frame.identity(self.n_coefs).matrix,
            "fineness": self.fineness,
        }

    def _kept_of(self, values: Values, w: Array, residuals: Array, triangles: Array) -> dict[str, Array]:
        likelihood = self.problem.likelihood
        fields = {}
        if likelihood.allows_outliers:
            weights = likelihood.row_weights(self._given_curve(values, w, residuals), residuals)
            fields["row_weight"] = weights.sum(axis=0, keepdims=True)

        if self.problem.terms:  # Precise measurements of the drawn curve give w and the effects back.
            precisions = np.broadcast_to(self._precisions(values), residuals.shape) / _NARROWING**2
            return fields | {
                "multipliers": (precisions * likelihood.variance(values)).astype(np.float32),
                "shifts": -residuals,
            }
        narrow = triangles / _NARROWING
        narrow[:, -1, :-1] = (w[:, None] @ narrow[:, :-1, :-1])[:, 0]
        return fields | {"factors": narrow}


def _flat(name: str, unit: Array) -> Parameter:
    """Coordinates of either sign, whose density is supplied with the likelihood."""
    return Parameter.of(name, (Flat(),) * len(unit), unit, name, range(len(unit)), signed=True)
