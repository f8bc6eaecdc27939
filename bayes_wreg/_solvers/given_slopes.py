"""Errors in x. Given their slopes, x and y are jointly Gaussian, and linear in all the other coefficients."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.frame import Frame, draw_coordinates, factor_forms
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._likelihoods.noisy_inputs import Measured, NoisyInputs, inverted, times
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.limits import Completed

_IN_CACHE, _ROWS = 15_000, 500
"""How many pairs of a point and a row are computed at once, and how many rows at most."""


class _Products:
    """Aᵀ diag(weights) B, over some rows, for batches of weights of either sign."""

    def __init__(self, A: Array, B: Array) -> None:
        self.A, self.B = A, B
        self._outer = np.einsum("ni,nj->nij", A, B).reshape(len(A), -1) if A.size * B.shape[1] <= 2**22 else None

    def __call__(self, weights: Array, rows: slice) -> Array:
        if self._outer is None:
            return (self.A[rows].T * weights[:, None]) @ self.B[rows]
        return (weights @ self._outer[rows]).reshape(len(weights), self.A.shape[1], -1)


class TrueInputs(Completed):
    """Its marginal takes the inputs for exact, and serves as a start. Each draw keeps its own factor."""


class GivenSlopes(Solver):
    """The marginal of the hyperparameters and the slopes β, up to a constant, where no row is a limit.

    The true inputs, the other coefficients and the population's mean γ are all integrated out. A point ends with the
    change, from the fit of `rough`, in the flattened slopes (Ω + S)⁻¹Ωβ for a typical S. The data fix those whatever
    Ω is, which keeps the density from bending.
    """

    batched = True

    def __init__(self, rough: TrueInputs, point: Array) -> None:
        problem, likelihood = rough.problem, rough.problem.likelihood
        assert isinstance(likelihood, NoisyInputs)
        self.rough, self.likelihood, self.population = rough, likelihood, likelihood.population
        self.model, population = rough.conditionals(point), self.population
        frame, columns, solution = self.model.frame, population.columns, rough.solve(point)
        self.start, self.typical = solution.mean(COEFFICIENTS)[columns], np.median(population.variance, axis=1)
        blur = self.start**2 @ self.typical / (np.sum(population.left**2 + population.variance, axis=1))
        unit = np.sqrt(solution.variance(COEFFICIENTS)[columns] + blur)
        super().__init__(replace(problem, likelihood=likelihood.with_slopes(unit)))

        # The forms are in (u, γ, −1), for the frame's coordinates u. Each d, and y's residual, is a table times a part.
        size, (count, width) = len(frame.origin), (len(columns), population.basis.shape[1])
        self.size, self.mean_shape = size + count * width + 1, (count, width)
        tables = [*(np.column_stack([population.basis, each]) for each in population.left), self.model.data.rows]
        self.parts = [*(np.r_[size + width * k + np.arange(width), -1] for k in range(count)), np.r_[:size, -1]]
        pairs = combinations_with_replacement(range(count + 1), 2)
        self.products = {(i, j): _Products(tables[i], tables[j]) for i, j in pairs}
        # With the slopes held, u is the least step that gives them, plus any that leaves them alone.
        axes, triangle = np.linalg.qr(frame.T[columns].T, mode="complete")
        self.to_slopes, self.free = np.linalg.solve(triangle[:count], axes[:, :count].T), axes[:, count:]
        stated = likelihood.stated
        self.blocks = [(rows, likelihood.of(stated.rows_alone(rows))) for rows in slices(problem.data.n_rows, _ROWS)]
        self.points_at_once = _IN_CACHE // (min(problem.data.n_rows, _ROWS) * count)

    def solve_rows(self, point: Array) -> RowSolution:
        return self.rough.solve_rows(point[: -len(self.start)])

    def _slopes(self, points: Array) -> tuple[Array, Array]:
        """β (B, P), and the log Jacobian of the map to it."""
        scatter = self.population.covariance(self.problem.split(points))
        (inverse, determinant), flattened = inverted(scatter), self.start + points[:, -len(self.start) :]
        jacobian = np.log(inverted(scatter + np.diag(self.typical)[..., None])[1] / determinant)
        return flattened + times(inverse, (self.typical * flattened).T).T, jacobian

    def _forms(self, points: Array, slopes: Array) -> tuple[Array, Array]:
        """Σ dᵀC⁻¹d + (y's residual given x)² / its variance, and the log determinant of the rows' precision."""
        count = len(self.start)
        blocks = {(i, j): np.zeros((len(points), len(self.parts[i]), len(self.parts[j]))) for i, j in self.products}
        logdet = np.zeros(len(points))
        for some in slices(len(points), self.points_at_once):
            values = self.problem.split(points[some])
            for rows, likelihood in self.blocks:
                given = Measured(self.population, values, slopes[some], rows)
                g = 1 / (likelihood.variance(values) + given.added)
                logdet[some] += np.log(g / given.determinant).sum(axis=1)
                weighted = [*(g * given.bias), g]
                for (i, j), product in self.products.items():
                    weights = weighted[i] if j == count else given.inverse[i, j] + weighted[i] * given.bias[j]
                    blocks[i, j][some] += product(weights, rows)
        forms = np.zeros((len(points), self.size, self.size))
        for (i, j), block in blocks.items():
            forms[:, self.parts[i][:, None], self.parts[j]] += block
            if i != j:
                forms[:, self.parts[j][:, None], self.parts[i]] += block.mT
        return forms, logdet

    def _factor(self, points: Array) -> tuple[Array, Array, Array]:
        """The factors in the free coordinates; the maps from those, and −1, to (u, γ, −1); and the log marginal."""
        (slopes, jacobian), frame, own = self._slopes(points), self.model.frame, self.parts[-1]
        forms, logdet = self._forms(points, slopes)
        multipliers, logdet_prior = self.model.prior.multipliers(self.problem.split(points), len(points))
        forms[:, own[:, None], own] += (multipliers @ self.model.prior.forms).reshape(len(points), len(own), -1)
        (size, free), width = self.free.shape, self.size - len(self.start)
        held = np.zeros((len(points), self.size, width))
        held[:, :size, :free], held[:, size:, free:] = self.free, np.eye(width - free)
        held[:, :size, -1] = (frame.origin[self.population.columns] - slopes) @ self.to_slopes
        forms = (held.mT @ forms @ held).reshape(len(points), -1)
        factors, log_marginal = factor_forms(forms, Frame(np.eye(width - 1, width)), logdet, logdet_prior, 0)
        return factors, held, log_marginal + jacobian

    def _batches(self, points: Array) -> list[Array]:
        return [points[some] for some in slices(len(points), min(512, 2**20 // self.size**2))]

    def log_marginal(self, points: Array) -> Array:
        return np.concatenate([self._factor(some)[2] for some in self._batches(points)])

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """A draw of w and of γ, side by side, at each point."""
        drawn, frame = [], self.model.frame
        for some in self._batches(points):
            factors, held, _ = self._factor(some)
            drawn.append(np.einsum("bij,bj->bi", held[:, :-1, :-1], draw_coordinates(factors, rng)) - held[:, :-1, -1])
        u, mean = np.hsplit(np.concatenate(drawn), [len(frame.origin)])
        return np.hstack([frame.origin + u @ frame.T.T, mean])

    def factors(self, points: Array, w: Array, mean: Array, rng: np.random.Generator) -> Array:
        """For draws of the hyperparameters, w and γ: draw the rows' unknowns, and factor w's posterior given them."""
        model, columns, count = self.model, self.population.columns, len(self.start)
        table, ends = model.data.rows, np.column_stack([-model.coordinates(w), np.ones(len(w))])
        # The true inputs change a row of the frame's table by ξ − x times these, and a limit's measurement by the last.
        change = np.column_stack([model.frame.T[columns], -model.frame.origin[columns]])
        if len(self.likelihood.limited):
            change = np.vstack([change, np.eye(table.shape[1])[-1]])
        forms, cross, own = (np.zeros((len(w), *each.shape)) for each in (change.T @ change, change, change @ change.T))
        for rows, likelihood in self.blocks:
            for some in slices(len(points), self.points_at_once):
                values = self.rough.problem.split(points[some])
                measured, departures, given, shift = likelihood.given(values, w[some], mean[some], rows)
                filled = residuals = ends[some] @ table[rows].T - shift
                if len(likelihood.limited):
                    filled = likelihood.complete(given, residuals, rng)[2]
                variance = likelihood.variance(values)
                moved = measured.draw(departures, filled, variance + measured.added, rng)
                if len(change) > count:
                    moved = np.concatenate([moved, [filled - residuals]])
                weighted = (moved / variance).swapaxes(0, 1)
                forms[some] += self.products[count, count](np.atleast_2d(1 / variance), rows)
                cross[some] += weighted @ table[rows]
                own[some] += weighted @ moved.transpose(1, 2, 0)
        forms += change.T @ cross + cross.mT @ change + change.T @ own @ change
        return model.factor(points, forms.reshape(len(points), -1))[0]
