"""Learned values on many more columns than rows.

N rows see at most N directions of any block of coefficients that share one prior. Turned to those directions, each
block has N columns and the same marginal density. In all other directions the posterior is the prior.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import ArrayDesign
from bayes_wreg._data.records import Observations
from bayes_wreg._inference.problem import Problem
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._parts.coefficients import CoefPrior
from bayes_wreg._solvers.base import CANCELLED, Query, squares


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


class Narrowed:
    """`problem` is the narrow equivalent. The methods give what must be added to its results for the wide one."""

    def __init__(self, wide: Problem) -> None:
        self.spec, prior, data = wide.spec, wide.spec.prior, wide.rows
        self.size = len(prior.mean)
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
        narrow = CoefPrior(np.zeros(ends[-1]), 1.0 * (np.arange(ends[-1]) >= ends[0]), learned=tuple(terms))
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
        self.problem = Problem(replace(self.spec, prior=narrow), rows, "primal" if ends[0] else "dual")

    @classmethod
    def of(cls, problem: Problem) -> Narrowed | None:
        """None where narrowing does not apply or would gain little."""
        spec, data = problem.spec, problem.data
        applies = isinstance(data, Observations) and spec.kernel is None and spec.noise.dof is None
        if not applies or spec.prior.values.ndim == 2 or len(spec.prior.mean) <= max(2 * data.n_rows, 100):
            return None
        if "narrowed" not in problem.cache:
            problem.cache["narrowed"] = cls(problem)
        return problem.cache["narrowed"]

    def locate(self, query: Query) -> tuple[Query, Double]:
        """The query in the narrow coefficients, and its value at the prior mean."""
        mean, parts = Double(self.spec.prior.mean), []
        for block in self.blocks:
            turn = np.diag(block.sd) if block.seen is None else block.sd[:, None] * block.seen
            if query.X is None:
                parts.append(np.zeros((self.size, block.width)))
                parts[-1][block.columns] = turn
            else:
                parts.append(np.asarray(query.X)[:, block.columns] @ turn)
        return Query(np.hstack(parts)), mean if query.X is None else times(query.X, mean, bool(mean.hi.any()))

    def _turned(self, points: Array) -> list[tuple[_Block, Array]]:
        """Each turned block, with the prior variance of its z at each point."""
        narrow, starts = self.problem.spec.prior, np.cumsum([0, *(block.width for block in self.blocks)])
        precision = np.broadcast_to(narrow.precision(self.spec.split(points)), (len(points), len(narrow.mean)))
        return [(block, 1 / precision[:, starts[i]]) for i, block in enumerate(self.blocks) if block.seen is not None]

    def _unseen_root(self, block: _Block, query: Query) -> Array:
        return block.unseen(query.matrix(self.size)[:, block.columns] * block.sd)

    def variance(self, query: Query, points: Array, size: int) -> Array:
        """(B, M)."""
        total = np.zeros((len(points), size))
        for block, variance in self._turned(points):
            if query.X is not None:
                total += np.outer(variance, squares(self._unseen_root(block, query)))
                continue
            assert block.seen is not None
            share = 1 - squares(block.seen)
            cancelled = np.flatnonzero(share < CANCELLED)
            share[cancelled] = squares(block.unseen(1.0 * (cancelled[:, None] == np.arange(len(share)))))
            total[:, block.columns] += np.outer(variance, block.sd**2 * share)
        return total

    def covariance(self, query: Query, points: Array, weights: Array) -> Array | float:
        """(M, M), averaged over the points."""
        roots = [(weights @ variance) ** 0.5 * self._unseen_root(b, query) for b, variance in self._turned(points)]
        return sum(root @ root.T for root in roots)

    def draw(self, query: Query, points: Array, rng: np.random.Generator) -> Array:
        """(B, M)."""
        w = np.zeros((len(points), self.size))
        for block, variance in self._turned(points):
            z = rng.standard_normal((len(points), len(block.columns)))
            w[:, block.columns] = np.sqrt(variance)[:, None] * block.sd * block.unseen(z)
        return w if query.X is None else w @ query.matrix(self.size).T
