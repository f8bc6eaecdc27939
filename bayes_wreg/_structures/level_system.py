"""Coefficients and group effects together, by the blocked factor of `_linalg/levels.py`.

The Gram matrix is formed in coordinates where plain float64 is enough: the coefficients are measured from the fit
without groups, in its sds, and each slope's column is centred.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.primal import Primal
from bayes_wreg._gaussian.solution import log_marginal
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._linalg.level_pattern import LevelPattern, SparseRows
from bayes_wreg._linalg.levels import Factors
from bayes_wreg._linalg.precision import Diagonal
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._terms.identification import levels_that_identify
from bayes_wreg._terms.random_effects import Groups, Loadings, Sums

MOST_LOSS = 1e14
"""Where cancellation has magnified rounding by more than this, a point has no density."""


@dataclass(frozen=True, eq=False)
class Located:
    """A query's values: origin + rows @ z, plus unseen levels' effects, by grouping and column as (M, levels)."""

    structure: LevelPattern
    origin: Array
    rows: sparse.csr_array
    unseen: dict[int, list[sparse.csr_array]]

    @cached_property
    def filled_rows(self) -> SparseRows:
        return self.structure.with_fill_in(self.rows)

    @cached_property
    def overlaps(self) -> dict[int, list[sparse.csr_array]]:
        """By grouping, what each entry of a level's covariance adds to that of the values, (M, M)."""
        return {which: [a @ b.T for a in columns for b in columns] for which, columns in self.unseen.items()}


@dataclass(frozen=True, eq=False)
class GroupGaussians:
    """The `Components` of a located query."""

    factors: Factors
    located: Located

    def _unseen(self) -> Iterator[tuple[list[sparse.csr_array], Array]]:
        """Each grouping's weights on unseen levels, with its Λ (B, k, k)."""
        return ((columns, self.factors.roots[which]) for which, columns in self.located.unseen.items())

    def _values(self, which: Array, noise: Array) -> Array:
        rows, n_sparse = self.located.rows, self.located.structure.n_sparse
        z = self.factors.unknowns(which, noise, rows.indices.min(initial=n_sparse) < n_sparse)
        return self.located.origin + (rows @ z.T).T

    def mean(self) -> Array:
        count = len(self.factors.values)
        return self._values(np.arange(count), np.zeros((count, self.located.rows.shape[1])))

    def variance(self) -> Array:
        variance = np.maximum(self.factors.products(self.located.filled_rows), 0)
        for columns, roots in self._unseen():
            products = np.array([[(one * other).sum(axis=1) for one in columns] for other in columns])
            variance += np.tensordot(roots @ roots.mT, products).clip(0)
        return variance

    def covariance(self, weights: Array) -> Array:
        total = self.factors.covariance(self.located.filled_rows, weights)
        live = np.flatnonzero(weights)
        for which, overlaps in self.located.overlaps.items():
            roots = self.factors.roots[which][live]
            for entry, overlap in zip(
                weights[live] @ (roots @ roots.mT).reshape(len(live), len(overlaps)), overlaps, strict=True
            ):
                total += entry * overlap.toarray()
        return total

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        count, width = self.located.rows.shape
        draws = np.empty((len(which), count))
        for part in slices(len(which), 2**20 // (width + 600)):
            draws[part] = self._values(which[part], rng.standard_normal((len(which[part]), width)))
        for columns, roots in self._unseen():
            for part in slices(len(which), 2**20 // columns[0].shape[1]):
                effects = roots[which[part]] @ rng.standard_normal(
                    (len(which[part]), len(columns), columns[0].shape[1])
                )
                for at, each in enumerate(columns):
                    draws[part] += (each @ effects[:, at].T).T
        return draws


class GroupSystem:
    """A problem with groups as sparse rows [Z X y], and the factors of their Gram matrix at any points."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self.problem, self.effects, data, prior = problem, groups.effects, problem.rows, problem.coefficients
        groupings = [each.grouping for each in self.effects]
        self.is_independent = isinstance(data.noise.covariance, Independent)
        self.structure = LevelPattern(
            [each.codes for each in groupings],
            [len(each.names) for each in groupings],
            len(prior.mean),
            None if self.is_independent else data.noise.covariance.labels,
            [each.name for each in groupings],
        )
        self.centres = [each.centres * (each.intercept is not None) for each in groupings]
        # Left as they are, coefficients stay exact as their learned prior sd goes to zero.
        self.turned = np.ones(len(prior.mean), bool)
        for term in prior.learned:
            self.turned[term.columns] = False
        start = {each.name: each.values(np.zeros(each.size)).reshape(each.shape) for each in problem.parameters}
        X, kept = data.dense_X, ~self.turned
        self.plain = Primal(
            X[:, self.turned] if prior.learned else X,
            data.y - X[:, kept] @ prior.mean[kept],
            problem.likelihood.precision(start),
            Diagonal(prior.values[self.turned]) if prior.learned else prior.fixed,
            prior.mean[self.turned],
            np.array(data.design.coef_names)[self.turned].tolist(),
        )
        self.n_entries = data.n_rows * (sum(len(each.names) for each in groupings) + len(prior.mean) + 1)
        basis, origin = self._coordinates(np.eye(len(prior.mean)))
        self.prior_rows = np.column_stack([basis, prior.mean - origin])
        self.cells = self._cells()

    @cached_property
    def rows(self) -> sparse.csr_array:
        return self._matrix(self.problem.query(self.problem.rows), self.plain.residual)[0]

    def _coordinates(self, X: Array, with_origin: bool = True) -> tuple[Array, Any]:
        """Rows over the coefficients as rows over their coordinates, and their values where those are 0."""
        turned, kept = X if self.turned.all() else X[:, self.turned], X[:, ~self.turned]
        matrix = np.hstack([self.plain.factor.right(turned), kept]) if kept.size else self.plain.factor.right(turned)
        shift = kept @ self.problem.coefficients.mean[~self.turned]
        return matrix.reshape(X.shape), self.plain.mean(Query(turned)) + shift if with_origin else None

    def _matrix(self, query: Query, last: Array | None = None) -> tuple[sparse.csr_array, Any, dict[int, Any]]:
        """The fields of `Located`. `last` is a further column, for y."""
        structure, X = self.structure, query.matrix(len(self.turned))
        loadings = query.inputs.get(Groups.name, Loadings(0, {}))
        loadings = loadings if len(loadings) == len(X) else loadings.padded(len(X) - len(loadings), 0)
        spans = [span for span in structure.spans if self.effects[span.which].grouping.name in loadings.parts]
        width, unseen, at = sum(span.size for span in spans) + X.shape[1] + (last is not None), {}, 0
        index, entries = np.empty((len(X), width), np.int64), np.empty((len(X), width))
        for span in spans:
            grouping, centres = self.effects[span.which].grouping, self.centres[span.which]
            codes, weights = loadings.parts[grouping.name]
            if centres.any():
                weights = weights - weights[:, [grouping.intercept]] * centres
            if len(new := np.flatnonzero(codes >= span.levels)):
                labels, own = np.unique(codes[new], return_inverse=True)
                unseen[span.which] = [sparse.csr_array((z, (new, own)), (len(X), len(labels))) for z in weights[new].T]
                codes, weights = codes % span.levels, weights * (codes < span.levels)[:, None]
            index[:, at : at + span.size], entries[:, at : at + span.size] = span.columns(codes), weights
            at += span.size
        index[:, at:] = structure.n_effects + np.arange(width - at)
        entries[:, at : at + X.shape[1]], origin = self._coordinates(X, last is None)
        if last is not None:
            entries[:, -1] = last
        shape = (len(X), structure.width - (last is None))
        return sparse.csr_array((entries.ravel(), index.ravel(), np.arange(len(X) + 1) * width), shape), origin, unseen

    def locate(self, query: Query) -> Located:
        if isinstance(sums := query.inputs.get(Groups.name), Sums):
            A, no_coefs = sparse.csr_array(sums.A), np.broadcast_to(0.0, (len(sums.loadings), len(self.turned)))
            effects, _, unseen = self._matrix(Query(no_coefs, {Groups.name: sums.loadings}))
            rows, origin, _ = self._matrix(Query(query.X))
            rows, unseen = rows + A @ effects, {which: [A @ z for z in each] for which, each in unseen.items()}
        else:
            rows, origin, unseen = self._matrix(query)
        rows.eliminate_zeros()
        return Located(self.structure, origin, rows, unseen)

    def _cells(self) -> tuple[Array, Array, float] | None:
        """Where the noise changes by one factor per noise group: each one's Gram matrix and rows, and log det G."""
        likelihood, stated = self.problem.likelihood, self.problem.rows.noise
        count = len(stated.labels) or 1
        too_many = count > 1 and (not self.is_independent or count * self.structure.size > 4 * self.n_entries)
        if too_many or not likelihood.noise._only_scale_varies:
            return None
        G = likelihood.precision({"scale": np.ones(len(stated.labels) or ())} if likelihood.is_learned else {})
        data = self.problem.rows
        cell = np.zeros(data.n_rows, int) if stated.groups is None else stated.groups
        if not self.is_independent:
            return self._gram(G), np.bincount(cell), G.logdet
        query, grams = self.problem.query(data), np.zeros((count, self.structure.size))
        for part in slices(data.n_rows, 2**14):  # A part stays in the cache, and the whole may never be needed.
            rows = self._matrix(query.take(part), self.plain.residual[part])[0]
            self.structure.gram(rows, G.diagonal[part] * (cell[part] == np.arange(count)[:, None]), grams)
        return grams, np.bincount(cell), G.logdet

    def _gram(self, G: Any) -> Array:
        return self.structure.gram(G.sparse_root() @ self.rows, np.ones((1, self.rows.shape[0])))

    def cell_factors(self, points: Array) -> Array:
        """The factor on each cell's precisions, (B, C)."""
        scale = self.problem.split(points).get("scale", np.ones(len(points)))
        return scale.reshape(len(points), -1) ** -2.0

    def precisions(self, points: Array) -> Array:
        """Of independent rows, (B, N)."""
        return np.ones((len(points), 1)) / self.problem.likelihood.variance(self.problem.split(points))

    def grams(self, points: Array, precisions: Array | None = None) -> tuple[Array, Array]:
        """The rows' stored Gram matrices and log det G: at `points`, or else under the rows' `precisions`."""
        if precisions is None and self.cells is not None:
            (grams, counts, logdet), factors = self.cells, self.cell_factors(points)
            return factors * grams if len(grams) == 1 else factors @ grams, logdet + np.log(factors) @ counts
        if self.is_independent:
            precisions = self.precisions(points) if precisions is None else precisions
            return self.structure.gram(self.rows, precisions), np.log(precisions).sum(axis=1)
        each = [self.problem.likelihood.precision(self.problem.split(point)) for point in points]
        return np.vstack([self._gram(G) for G in each]), np.array([G.logdet for G in each])

    def factor(self, points: Array, grams: tuple[Array, Array] | None = None) -> tuple[Factors, Array]:
        """The factors, and the log marginals: NaN where they are not reliable. `grams` are overwritten."""
        problem, prior, values = self.problem, self.problem.coefficients, self.problem.split(points)
        with np.errstate(all="ignore"):
            stored, logdet_noise = self.grams(points) if grams is None else grams
            corner = self.structure.dense(stored)[:, -len(prior.mean) - 1 :, -len(prior.mean) - 1 :]
            if prior.learned:
                diagonal = prior.diagonal(values)
                corner += self.prior_rows.T * diagonal[:, None] @ self.prior_rows
                logdet_prior = np.log(diagonal[:, ~prior.flat]).sum(axis=1)
            else:
                corner += self._prior_form
                logdet_prior = prior.fixed.logdet
            roots = []
            for each, centres in zip(self.effects, self.centres, strict=True):
                roots.append(each.root(values) * np.ones((len(points), 1, 1)))
                if centres.any():
                    roots[-1][:, each.grouping.intercept] += centres @ roots[-1]
            factors = Factors(self.structure, stored, roots, problem.data.n_rows)
            logdet = factors.logdet + self.plain.factor.logdet
            result = log_marginal(logdet, logdet_noise, logdet_prior, factors.chi2, problem.dof)
            return factors, np.where(factors.loss < MOST_LOSS, result, np.nan)

    @cached_property
    def _prior_form(self) -> Array:
        root = self.problem.coefficients.fixed.root(self.prior_rows)
        return root.T @ root

    @cached_property
    def lone_rows(self) -> Array:
        """The rows that alone identify a flat coefficient."""
        data = self.problem.rows
        return levels_that_identify(data.dense_X[:, self.problem.coefficients.flat], np.arange(data.n_rows))

    @cached_property
    def fitted(self) -> Located:
        """The rows' own values, less y: minus the residuals."""
        return Located(self.structure, -self.plain.residual, self.rows[:, :-1], {})
