"""Learning the hyperparameters of a model with many more columns than rows.

Write a block of coefficients that share one prior as w = m₀ + sd ∘ z, with z isotropic. The N rows see z only through
its projection on the row space of X·diag(sd), which has at most N dimensions. Rotating z to a basis of that space gives
a *narrow* problem, with N columns for the block and the same marginal likelihood. In the null space, which the rows do
not see, the posterior is the prior, and that part is added back to every answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import ArrayDesign
from bayes_wreg._data.records import Observations
from bayes_wreg._gaussian.solution import CANCELLED, RowSolution, Solution, squares
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver


@dataclass(frozen=True)
class _Block:
    """Coefficients m₀ + sd ∘ z, with z isotropic.

    Attributes:
        columns: Their positions among the wide coefficients.
        narrow_columns: Their positions among the narrow ones.
        row_space: Orthonormal columns that span the z which the rows see. None if the block is not narrowed.
    """

    columns: Array
    narrow_columns: Array
    sd: Array
    row_space: Array | None

    def to_wide(self) -> Array:
        """The matrix that takes the block's narrow coefficients to w − m₀."""
        return np.diag(self.sd) if self.row_space is None else self.sd[:, None] * self.row_space

    def null_part(self, z: Array) -> Array:
        """The projection of each row of z on the null space."""
        assert self.row_space is not None
        return z - z @ self.row_space @ self.row_space.T

    def null_shares(self) -> Array:
        """The share of each entry's variance that lies in the null space, which is that projection's diagonal."""
        assert self.row_space is not None
        shares = 1 - squares(self.row_space)

        # Where that difference has lost digits, project the unit vector itself.
        cancelled = np.flatnonzero(shares < CANCELLED)
        unit_vectors = np.zeros((len(cancelled), len(shares)))
        unit_vectors[np.arange(len(cancelled)), cancelled] = 1.0
        shares[cancelled] = squares(self.null_part(unit_vectors))
        return shares


def _blocks(prior: Coefficients, X: Array) -> list[_Block]:
    """The flat coefficients, which stay as they are; those with a fixed prior; and those of each learned prior."""
    flat = np.flatnonzero(prior.flat)
    learned = [shared.columns for shared in prior.learned]
    fixed = np.setdiff1d(np.flatnonzero(~prior.flat), np.concatenate([np.empty(0, int), *learned]))

    blocks = [_Block(flat, np.arange(len(flat)), np.ones(len(flat)), None)]
    n_narrow = len(flat)
    for columns in (fixed, *learned):
        sd = prior.values[columns] ** -0.5
        row_space = np.linalg.qr((X[:, columns] * sd).T).Q if len(columns) > len(X) else None
        width = min(len(columns), len(X))
        blocks.append(_Block(columns, n_narrow + np.arange(width), sd, row_space))
        n_narrow += width
    return blocks


class Narrowing:
    """The map from a wide problem to its narrow equivalent.

    Attributes:
        problem: The narrow problem.
        mean, size: The prior mean m₀ of the wide coefficients, and their number.
        blocks, narrowed_blocks: All the blocks, and those that have a null space.
    """

    def __init__(self, wide: Problem) -> None:
        self.mean = wide.coefficients.mean
        self.size = len(self.mean)
        X = np.asarray(wide.rows.X)
        self.blocks = _blocks(wide.coefficients, X)
        self.narrowed_blocks = [block for block in self.blocks if block.row_space is not None]
        self.problem = replace(
            wide, data=self._narrow_rows(wide.rows, X), coefficients=self._narrow_prior(wide.coefficients)
        )

    def _narrow_prior(self, prior: Coefficients) -> Coefficients:
        """Flat where it was flat, and otherwise standard normal, times the same learned factors as before."""
        flat_block, _, *learned_blocks = self.blocks
        precisions = np.ones(sum(len(block.narrow_columns) for block in self.blocks))
        precisions[flat_block.narrow_columns] = 0.0
        learned = tuple(
            replace(shared, columns=block.narrow_columns)
            for shared, block in zip(prior.learned, learned_blocks, strict=True)
        )
        return replace(prior, mean=np.zeros(len(precisions)), values=precisions, learned=learned)

    def _narrow_rows(self, rows: Observations, X: Array) -> Observations:
        """The narrow columns, and y less its prior mean. The flat columns keep their names, for error messages."""
        flat_block, *other_blocks = self.blocks
        names = [rows.design.coef_names[column] for column in flat_block.columns]
        names += ["(others)" for block in other_blocks for _ in block.narrow_columns]
        design = ArrayDesign(
            basis=None,
            linear=True,
            input_names=(),
            named=False,
            flat_input=False,
            response_name="y",
            coef_names=tuple(names),
        )
        narrow, prior_mean = self.locate(Query(X))
        return Observations(design, None, narrow.X, (rows.y - prior_mean).hi, rows.noise, rows.rows, rows.n_given)

    def locate(self, query: Query) -> tuple[Query, Double]:
        """The query in terms of the narrow coefficients, and its value at the prior mean."""
        prior_mean = Double(self.mean)
        if query.X is None:  # It asks for the coefficients themselves.
            matrix = np.zeros((self.size, len(self.problem.coefficients.mean)))
            for block in self.blocks:
                matrix[np.ix_(block.columns, block.narrow_columns)] = block.to_wide()
            return Query(matrix), prior_mean

        X = np.asarray(query.X)
        matrix = np.hstack([X[:, block.columns] @ block.to_wide() for block in self.blocks])
        return Query(matrix), times(query.X, prior_mean, precise=bool(self.mean.any()))

    def variances(self, points: Array) -> Array:
        """(B, narrowed blocks): the prior variance of each one's z, at each point."""
        prior = self.problem.coefficients
        precisions = np.broadcast_to(prior.diagonal(self.problem.split(points)), (len(points), len(prior.mean)))
        return 1 / precisions[:, [block.narrow_columns[0] for block in self.narrowed_blocks]]


class _NullSpaces:
    """What the null space of each narrowed block adds to a query's M values, where its z has unit variance."""

    def __init__(self, narrowing: Narrowing, query: Query, n_values: int) -> None:
        self._blocks = narrowing.narrowed_blocks
        self._n_coefficients = narrowing.size
        self._query = query
        self._n_values = n_values

    def _root(self, block: _Block) -> Array:
        """A root of the covariance that this block adds."""
        return block.null_part(self._query.matrix(self._n_coefficients)[:, block.columns] * block.sd)

    @cached_property
    def variances(self) -> Array:
        """(blocks, M)."""
        variances = np.zeros((len(self._blocks), self._n_values))
        for index, block in enumerate(self._blocks):
            if self._query.X is None:  # The root would be D×D.
                variances[index, block.columns] = block.sd**2 * block.null_shares()
            else:
                variances[index] = squares(self._root(block))
        return variances

    @cached_property
    def covariances(self) -> list[Array]:
        """(M, M) for each block."""
        return [root @ root.T for root in map(self._root, self._blocks)]

    def draw(self, prior_variances: Array, rng: np.random.Generator) -> Array:
        """(B, M): one draw for each row of the blocks' prior variances (B, blocks)."""
        w = np.zeros((len(prior_variances), self._n_coefficients))
        for block, variance in zip(self._blocks, prior_variances.T, strict=True):
            z = rng.standard_normal((len(w), len(block.columns)))
            w[:, block.columns] = np.sqrt(variance)[:, None] * block.sd * block.null_part(z)
        return w if self._query.X is None else w @ self._query.matrix(self._n_coefficients).T


@dataclass(frozen=True)
class _Widened:
    """The wide problem's `Components`: the narrow problem's, plus the prior mean and the prior in the null spaces."""

    narrow: Components
    prior_mean: Array
    null_spaces: _NullSpaces
    prior_variances: Array

    def mean(self) -> Array:
        return self.narrow.mean() + self.prior_mean

    def variance(self) -> Array:
        return self.narrow.variance() + self.prior_variances @ self.null_spaces.variances

    def covariance(self, weights: Array) -> Array:
        total = self.narrow.covariance(weights)
        for variance, covariance in zip(weights @ self.prior_variances, self.null_spaces.covariances, strict=True):
            total = total + variance * covariance
        return total

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        in_row_spaces = self.narrow.draw(which, rng) + self.prior_mean
        return in_row_spaces + self.null_spaces.draw(self.prior_variances[which], rng)


class Narrowed(Solver):
    """A solver that asks the `narrow` problem wherever it can, and the `wide` one only for a single exact solution.

    The two have the same marginal likelihood, and the same residuals and leverages in each row.
    """

    def __init__(self, wide: Solver, narrowing: Narrowing, narrow: Solver) -> None:
        super().__init__(wide.problem, wide.structure)
        self.wide = wide
        self.narrowing = narrowing
        self.narrow = narrow
        self.batched = narrow.batched

    def solve(self, point: Array) -> Solution:
        return self.wide.solve(point)

    def solve_rows(self, point: Array, completed: Completed | None = None) -> RowSolution:
        return self.narrow.solve_rows(point, completed)

    def centre_on(self, point: Array) -> None:
        self.narrow.centre_on(point)

    def log_marginal(self, points: Array) -> Array:
        return self.narrow.log_marginal(points)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        return self.narrow.gradient(points)

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        narrow_query, prior_mean = self.narrowing.locate(query)
        null_spaces = _NullSpaces(self.narrowing, query, len(prior_mean.hi))
        prior_variances = self.narrowing.variances(learned.points[which])
        for positions, narrow in self.narrow.components(learned, which, narrow_query):
            yield positions, _Widened(narrow, prior_mean.hi, null_spaces, prior_variances[positions])
