"""Errors in x. Given their slopes, x and y are jointly Gaussian, and linear in all the other coefficients.

So the slopes β join the hyperparameters, and the true inputs, the other coefficients and the coefficients γ of the
population's mean are all integrated out. With d and C as in `_means/population.py`, a row adds dᵀC⁻¹d to the quadratic
form, and y's squared residual given x over its variance. The form is in (u, γ, −1), for a frame's coordinates u.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, cast

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.linear_gaussian import Constants, LinearGaussian
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._linalg.stacked import back_substitute
from bayes_wreg._means.noisy_inputs import NoisyInputs
from bayes_wreg._means.population import Measured, inverted, times
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._solvers.conditional import Conditional, Conditioned, Drawn, LocalTerm
from bayes_wreg._solvers.gram import GramConditional
from bayes_wreg._solvers.solver import Solver

_IN_CACHE = 15_000
_ROWS = 500
"""How many pairs of a point and a row are computed at once, and how many rows at most."""
_MOST_PRODUCTS = 2**22
_CHEAP_ROWS = 200


class _Products:
    """Aᵀ diag(weights) B, over some rows, for batches of weights of either sign."""

    def __init__(self, A: Array, B: Array) -> None:
        self.A = A
        self.B = B
        self._outer = None
        if A.size * B.shape[1] <= _MOST_PRODUCTS:
            self._outer = np.einsum("ni,nj->nij", A, B).reshape(len(A), -1)

    def __call__(self, weights: Array, rows: slice, shifts: Array | None = None) -> Array:
        """With `shifts`, the last column of B is moved by them, and so is that of A if it is the same table."""
        if self._outer is None:
            products = (self.A[rows].T * weights[:, None]) @ self.B[rows]
        else:
            products = (weights @ self._outer[rows]).reshape(len(weights), self.A.shape[1], -1)
        if shifts is not None:
            change = (weights * shifts) @ self.A[rows]
            products[:, :, -1] += change
            if self.A is self.B:
                products[:, -1, :] += change
                products[:, -1, -1] += (weights * shifts**2).sum(axis=1)
        return products


@dataclass(frozen=True)
class _Posteriors:
    """The Gaussians of the free coordinates, and the maps (B, size, free + 1) from those and −1 to (u, γ, −1)."""

    gaussian: LinearGaussian
    maps: Array

    def draw(self, rng: np.random.Generator, spread: float = 1.0) -> Array:
        """(u, γ) side by side."""
        return self.at_scores(spread * rng.standard_normal((len(self.maps), self.maps.shape[2] - 1)))

    def at_scores(self, scores: Array) -> Array:
        """The (u, γ) whose free coordinates have these standard normal scores."""
        factors = self.gaussian.factors
        free = back_substitute(factors[:, :-1, :-1], factors[:, -1, :-1] + scores)
        return np.einsum("bij,bj->bi", self.maps[:, :-1, :-1], free) - self.maps[:, :-1, -1]

    def scores_of(self, coordinates: Array) -> Array:
        """The inverse of `at_scores`. The maps have orthonormal columns."""
        factors = self.gaussian.factors
        free = np.einsum("bij,bi->bj", self.maps[:, :-1, :-1], coordinates + self.maps[:, :-1, -1])
        return np.einsum("bij,bi->bj", factors[:, :-1, :-1], free) - factors[:, -1, :-1]


class GivenSlopes(Solver):
    """The marginal likelihood of the hyperparameters and the slopes, up to a constant.

    `at_face_value` solves the problem with the inputs taken for exact, and `point` is its mode. A point here ends with
    the change from that fit in the attenuated slopes (Ω + S)⁻¹Ωβ, for a typical S. The data fix those whatever Ω is,
    which keeps the density from bending.
    """

    batched = True

    def __init__(self, at_face_value: Solver, point: Array, mean: NoisyInputs) -> None:
        population = self.population = mean.population
        self.plain = cast(GramConditional, at_face_value.conditional(point))
        self.typical_variance = np.median(population.variance, axis=1)

        solution = at_face_value.solve(point)
        self.start = solution.mean(COEFFICIENTS)[population.columns]
        blur = self.start**2 @ self.typical_variance / np.sum(population.left**2 + population.variance, axis=1)
        unit = np.sqrt(solution.variance(COEFFICIENTS)[population.columns] + blur)
        super().__init__(replace(at_face_value.problem, mean=mean.with_slopes(unit)), at_face_value.structure)

        # Each input's d, and then y's residual, is a table times some entries of (u, γ, −1).
        self.n_coefs = len(self.plain.frame.origin)
        self.n_inputs = len(population.columns)
        width = population.basis.shape[1]
        self.size = self.n_coefs + self.n_inputs * width + 1
        self.n_free = self.size - self.n_inputs - 1
        tables = [np.column_stack([population.basis, left]) for left in population.left] + [self.plain.table.rows]
        self.entries = [np.r_[self.n_coefs + width * k + np.arange(width), -1] for k in range(self.n_inputs)]
        self.entries.append(np.r_[: self.n_coefs, -1])
        pairs = combinations_with_replacement(range(self.n_inputs + 1), 2)
        self.products = {(i, j): _Products(tables[i], tables[j]) for i, j in pairs}

        # With the slopes held, u is the least step that gives them, plus any that leaves them alone.
        axes, triangle = np.linalg.qr(self.plain.frame.T[population.columns].T, mode="complete")
        self.to_slopes = np.linalg.solve(triangle[: self.n_inputs], axes[:, : self.n_inputs].T)
        self.free_axes = axes[:, self.n_inputs :]

        likelihood = self.problem.likelihood
        n_rows = self.problem.data.n_rows
        self.blocks = [(rows, likelihood.of(likelihood.stated.rows_alone(rows))) for rows in slices(n_rows, _ROWS)]
        self.points_at_once = _IN_CACHE // (min(n_rows, _ROWS) * self.n_inputs)

    def slopes(self, points: Array) -> tuple[Array, Array]:
        """β (B, P), and the log Jacobian of the map to it."""
        scatter = self.population.covariance(self.problem.split(points))
        inverse, determinant = inverted(scatter)
        attenuated = self.start + points[:, -self.n_inputs :]
        jacobian = np.log(inverted(scatter + np.diag(self.typical_variance)[..., None])[1] / determinant)
        return attenuated + times(inverse, (self.typical_variance * attenuated).T).T, jacobian

    @staticmethod
    def _noise(likelihood: Any, values: Values, completed: Completed | None, where: Any) -> tuple[Array, Array | None]:
        """The noise variance of some points and rows, and their shifts."""
        if completed is None:
            return likelihood.variance(values), None
        part = completed[where]
        return likelihood.variance(values) / part.multipliers, part.shifts

    def _row_forms(self, points: Array, slopes: Array, completed: Completed | None) -> tuple[Array, Array]:
        """The rows' quadratic forms, and the log determinant of their precision."""
        blocks = {(i, j): np.zeros((len(points), len(self.entries[i]), len(self.entries[j]))) for i, j in self.products}
        logdet = np.zeros(len(points))
        for some in slices(len(points), self.points_at_once):
            values = self.problem.split(points[some])
            for rows, likelihood in self.blocks:
                measured = Measured(self.population, values, slopes[some], rows)
                variance, shifts = self._noise(likelihood, values, completed, (some, rows))
                precision = 1 / (variance + measured.added)
                logdet[some] += np.log(precision / measured.determinant).sum(axis=1)
                with_y = [*(precision * measured.bias), precision]
                for (i, j), product in self.products.items():
                    if j == self.n_inputs:
                        blocks[i, j][some] += product(with_y[i], rows, shifts)
                    else:
                        blocks[i, j][some] += product(measured.inverse[i, j] + with_y[i] * measured.bias[j], rows)

        forms = np.zeros((len(points), self.size, self.size))
        for (i, j), block in blocks.items():
            forms[:, self.entries[i][:, None], self.entries[j]] += block
            if i != j:
                forms[:, self.entries[j][:, None], self.entries[i]] += block.mT
        return forms, logdet

    def posteriors(self, points: Array, completed: Completed | None = None) -> _Posteriors:
        """Of all that is Gaussian given the slopes, with the true inputs integrated out."""
        slopes, jacobian = self.slopes(points)
        forms, logdet_rows = self._row_forms(points, slopes, completed)
        prior_forms, logdet_prior = self.plain.prior.at(self.problem.split(points), len(points))
        of_w = self.entries[-1]
        forms[:, of_w[:, None], of_w] += prior_forms.reshape(len(points), len(of_w), -1)

        n_free = self.free_axes.shape[1]
        width = self.size - self.n_inputs
        maps = np.zeros((len(points), self.size, width))
        maps[:, : self.n_coefs, :n_free] = self.free_axes
        maps[:, self.n_coefs :, n_free:] = np.eye(width - n_free)
        maps[:, : self.n_coefs, -1] = (self.plain.frame.origin[self.population.columns] - slopes) @ self.to_slopes

        held = (maps.mT @ forms @ maps).reshape(len(points), -1)
        constants = Constants(logdet_rows + 2 * jacobian, logdet_prior, 0.0, 0)
        return _Posteriors(LinearGaussian.of_forms(held, constants, may_fit_exactly=completed is not None), maps)

    def _batches(self, points: Array) -> list[Array]:
        return [points[some] for some in slices(len(points), min(512, 2**20 // self.size**2))]

    def log_marginal(self, points: Array) -> Array:
        return np.concatenate([self.posteriors(batch).gaussian.log_marginal for batch in self._batches(points)])

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """A draw of (u, γ) at each point, under Gaussian noise."""
        return np.concatenate([self.posteriors(batch).draw(rng) for batch in self._batches(points)])

    def conditional(self, point: Array) -> Conditional:
        return _SlopesConditional(self)

    def given_x(self, values: Values, coordinates: Array, rows: slice = slice(None)) -> tuple[Measured, Array, Array]:
        """For draws of (u, γ): some rows given their measured inputs, their d, and y's residuals."""
        u, mean = np.hsplit(coordinates, [self.n_coefs])
        slopes = self.plain.frame.coefficients(u)[:, self.population.columns]
        measured = Measured(self.population, values, slopes, rows)
        departures = self.population.departures(mean.reshape(len(u), self.n_inputs, -1), rows)
        table = self.plain.table.rows[rows]
        return measured, departures, table[:, -1] - u @ table[:, :-1].T - measured.shift(departures)

    def kept(
        self, points: Array, coordinates: Array, completed: Completed | None, rng: np.random.Generator
    ) -> dict[str, Any]:
        """The fields of `Learned`. Each draw of (u, γ) gets true inputs, given which w's posterior is one triangle."""
        frame = self.plain.frame
        table = self.plain.table.rows
        columns = self.population.columns
        # The true inputs change a row of the frame's table by ξ − x times these.
        change = np.column_stack([frame.T[columns], -frame.origin[columns]])
        forms = np.zeros((len(points), table.shape[1], table.shape[1]))
        cross = np.zeros((len(points), *change.shape))
        among_inputs = np.zeros((len(points), self.n_inputs, self.n_inputs))

        for rows, likelihood in self.blocks:
            for some in slices(len(points), self.points_at_once):
                values = self.plain.problem.split(points[some])
                measured, departures, residuals = self.given_x(values, coordinates[some], rows)
                variance, shifts = self._noise(likelihood, values, completed, (some, rows))
                if shifts is not None:
                    residuals = residuals + shifts
                moved = measured.draw(departures, residuals, variance + measured.added, rng)
                if measured.coupling.any():  # The part of y's error that went with x's is now known.
                    shifts = np.sum(measured.coupling * moved, axis=0) + (0.0 if shifts is None else shifts)

                weighted = (moved / variance).swapaxes(0, 1)
                forms[some] += self.products[self.n_inputs, self.n_inputs](
                    np.broadcast_to(1 / variance, residuals.shape), rows, shifts
                )
                cross[some] += weighted @ table[rows]
                if shifts is not None:
                    cross[some, :, -1] += np.vecdot(weighted, shifts[:, None])
                among_inputs[some] += weighted @ moved.transpose(1, 2, 0)

        forms += change.T @ cross + cross.mT @ change + change.T @ among_inputs @ change
        prior_forms, _ = self.plain.prior.at(self.plain.problem.split(points), len(points))
        total = forms.reshape(len(points), -1) + prior_forms
        factors = LinearGaussian.of_forms(total, Constants(0.0, 0.0, 0.0, 0), may_fit_exactly=True).factors
        population_mean = coordinates[:, self.n_coefs :].reshape(len(points), self.n_inputs, -1)
        return {"frame": frame.matrix, "factors": factors, "population_mean": population_mean}


@dataclass(frozen=True)
class _Conditioned:
    solver: GivenSlopes
    points: Array
    completed: Completed
    posteriors: _Posteriors

    @property
    def log_marginal(self) -> Array:
        return self.posteriors.gaussian.log_marginal

    @property
    def factors(self) -> Array:
        raise NotImplementedError

    def draw(self, spreads: Array, rng: np.random.Generator) -> Drawn:
        """Given x, a row's true inputs move its curve by a normal of variance βᵀVβ, which y then narrows."""
        values = self.solver.problem.split(self.points)
        variance = self.solver.problem.likelihood.variance(values) / self.completed.multipliers
        shifts = 0.0 if self.completed.shifts is None else self.completed.shifts

        coordinates = np.array([self.posteriors.draw(rng, spread) for spread in spreads])
        residuals = []
        moves = []
        for drawn, spread in zip(coordinates, spreads, strict=True):
            measured, _, given_x = self.solver.given_x(values, drawn)
            share = measured.added / (measured.added + variance)
            move = share * (given_x + shifts) + spread * np.sqrt(share * variance) * rng.standard_normal(share.shape)
            moves.append(move)
            residuals.append(given_x - move)

        prior_sd = np.sqrt(measured.added)
        term = LocalTerm(np.arange(prior_sd.shape[1]), moves[0], lambda rng: rng.normal(0.0, prior_sd))
        return Drawn(coordinates, np.array(residuals), lambda: [term])


class _SlopesConditional(Conditional):
    """Its coordinates are (u, γ)."""

    def __init__(self, solver: GivenSlopes) -> None:
        super().__init__(solver.problem)
        self.solver = solver
        self.is_cheap = solver.problem.data.n_rows <= _CHEAP_ROWS

    def given(self, completed: Completed) -> Callable[[Array], Conditioned]:
        return lambda points: _Conditioned(self.solver, points, completed, self.solver.posteriors(points, completed))

    @property
    def record_size(self) -> float:
        return 2 * self.problem.data.n_rows + 4 * self.solver.size**2

    def record(self, conditioned: Conditioned, completed: Completed, coordinates: Array) -> dict[str, Array]:
        record = {"coordinates": coordinates, "multipliers": completed.multipliers}
        return record if completed.shifts is None else record | {"shifts": completed.shifts}

    def kept(self, points: Array, records: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Any]:
        completed = Completed(records["multipliers"], records.get("shifts"))
        return self.solver.kept(points, records["coordinates"], completed, rng)
