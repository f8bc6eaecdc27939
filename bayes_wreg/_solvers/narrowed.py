"""Hyperparameters on many more columns than rows.

N rows see at most N directions of any block of coefficients that share one prior. Turned to those directions, each
block has N columns and the same marginal density. In all other directions the posterior is the prior.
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
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver


@dataclass(frozen=True)
class _Block:
    """Coefficients m₀ + sd ∘ z with isotropic z. `seen` has orthonormal columns, or is None where nothing is turned."""

    columns: Array
    sd: Array
    seen: Array | None

    @property
    def width(self) -> int:
        return len(self.columns) if self.seen is None else self.seen.shape[1]

    def unseen(self, z: Array) -> Array:
        """The part of each row of z that the data do not see."""
        assert self.seen is not None
        return z - z @ self.seen @ self.seen.T


class Narrowing:
    """`problem` is the narrow equivalent of a wide one."""

    def __init__(self, wide: Problem) -> None:
        prior, data = wide.coefficients, wide.rows
        self.mean, self.size = prior.mean, len(prior.mean)
        shared = [term.columns for term in prior.learned]
        fixed = np.setdiff1d(np.flatnonzero(~prior.flat), np.concatenate([np.empty(0, int), *shared]))
        X = np.asarray(data.X)
        self.blocks = [_Block(np.flatnonzero(prior.flat), np.ones(prior.flat.sum()), None)]
        for columns in (fixed, *shared):
            sd = prior.values[columns] ** -0.5
            seen = np.linalg.qr((X[:, columns] * sd).T)[0] if len(columns) > data.n_rows else None
            self.blocks.append(_Block(columns, sd, seen))

        design, offset = self.locate(Query(X))
        ends = np.cumsum([block.width for block in self.blocks])
        terms = (replace(term, columns=np.arange(*ends[i + 1 : i + 3])) for i, term in enumerate(prior.learned))
        narrow = replace(
            prior, mean=np.zeros(ends[-1]), values=1.0 * (np.arange(ends[-1]) >= ends[0]), learned=tuple(terms)
        )
        names = [data.design.coef_names[j] for j in self.blocks[0].columns] + ["(others)"] * (ends[-1] - ends[0])
        rows = Observations(
            ArrayDesign(None, True, (), False, False, "y", tuple(names)),
            None,
            design.X,
            (data.y - offset).hi,
            data.noise,
            data.rows,
            data.n_given,
        )
        self.problem = replace(wide, data=rows, coefficients=narrow)

    def locate(self, query: Query) -> tuple[Query, Double]:
        """The query in the narrow coefficients, and its value at the prior mean."""
        mean, parts = Double(self.mean), []
        for block in self.blocks:
            turn = np.diag(block.sd) if block.seen is None else block.sd[:, None] * block.seen
            if query.X is None:
                parts.append(np.zeros((self.size, block.width)))
                parts[-1][block.columns] = turn
            else:
                parts.append(np.asarray(query.X)[:, block.columns] @ turn)
        return Query(np.hstack(parts)), mean if query.X is None else times(query.X, mean, bool(mean.hi.any()))

    def variances(self, points: Array) -> Array:
        """(B, turned blocks): the prior variance of each one's z."""
        narrow, starts = self.problem.coefficients, np.cumsum([0, *(block.width for block in self.blocks)])
        precision = np.broadcast_to(narrow.diagonal(self.problem.split(points)), (len(points), len(narrow.mean)))
        return 1 / precision[:, [starts[i] for i, block in enumerate(self.blocks) if block.seen is not None]]


class _Unseen:
    """What each turned block adds to a query where its z has unit variance."""

    def __init__(self, narrowing: Narrowing, query: Query, offset: Array) -> None:
        self.blocks = [block for block in narrowing.blocks if block.seen is not None]
        self.query, self.size, self.offset = query, narrowing.size, offset

    def _root(self, block: _Block) -> Array:
        return block.unseen(self.query.matrix(self.size)[:, block.columns] * block.sd)

    @cached_property
    def variances(self) -> Array:
        total = np.zeros((len(self.blocks), len(self.offset)))
        for own, block in zip(total, self.blocks, strict=True):
            if self.query.X is not None:
                own[:] = squares(self._root(block))
                continue
            assert block.seen is not None
            share = 1 - squares(block.seen)
            cancelled = np.flatnonzero(share < CANCELLED)
            share[cancelled] = squares(block.unseen(1.0 * (cancelled[:, None] == np.arange(len(share)))))
            own[block.columns] = block.sd**2 * share
        return total

    @cached_property
    def covariances(self) -> list[Array]:
        return [root @ root.T for root in map(self._root, self.blocks)]

    def draw(self, variances: Array, rng: np.random.Generator) -> Array:
        w = np.zeros((len(variances), self.size))
        for block, variance in zip(self.blocks, variances.T, strict=True):
            z = rng.standard_normal((len(w), len(block.columns)))
            w[:, block.columns] = np.sqrt(variance)[:, None] * block.sd * block.unseen(z)
        return w if self.query.X is None else w @ self.query.matrix(self.size).T


@dataclass(frozen=True)
class _Widened:
    """The narrow problem's `Components`, plus the prior in the directions that no row sees."""

    narrow: Components
    unseen: _Unseen
    variances: Array

    def mean(self) -> Array:
        return self.narrow.mean() + self.unseen.offset

    def variance(self) -> Array:
        return self.narrow.variance() + self.variances @ self.unseen.variances

    def covariance(self, weights: Array) -> Array:
        parts = (share * each for share, each in zip(weights @ self.variances, self.unseen.covariances, strict=True))
        return sum(parts, self.narrow.covariance(weights))

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        return self.narrow.draw(which, rng) + self.unseen.offset + self.unseen.draw(self.variances[which], rng)


class Narrowed(Solver):
    """`wide` solves the problem as it stands, and `narrow` its equivalent, whose rows fare just the same."""

    def __init__(self, wide: Solver, narrowing: Narrowing, narrow: Solver) -> None:
        super().__init__(wide.problem)
        self.wide, self.narrowing, self.narrow = wide, narrowing, narrow
        self.form, self.reads_rows, self.batched = wide.form, wide.reads_rows, narrow.batched

    def solve(self, point: Array) -> Solution:
        return self.wide.solve(point)

    def solve_rows(self, point: Array) -> RowSolution:
        return self.narrow.solve_rows(point)

    def centre_on(self, point: Array) -> None:
        self.narrow.centre_on(point)

    def log_marginal(self, points: Array) -> Array:
        return self.narrow.log_marginal(points)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        return self.narrow.gradient(points)

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        narrow, offset = self.narrowing.locate(query)
        unseen, variances = _Unseen(self.narrowing, query, offset.hi), self.narrowing.variances(learned.points[which])
        for positions, part in self.narrow.components(learned, which, narrow):
            yield positions, _Widened(part, unseen, variances[positions])
