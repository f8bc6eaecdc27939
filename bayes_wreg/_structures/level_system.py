"""Coefficients and random effects together, by the blocked factor of `_linalg/levels.py`.

The Gram matrix of [Z X y] is formed in coordinates where plain float64 is enough: the coefficients are measured from
the fit without groups, in its sds, and each slope's column is centred.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.primal import Primal
from bayes_wreg._gaussian.solution import log_marginal
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._linalg.level_pattern import LevelPattern
from bayes_wreg._linalg.levels import Factors
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.level_gaussians import Located
from bayes_wreg._terms.identification import levels_that_identify
from bayes_wreg._terms.loadings import EffectColumns, Loadings, Sums
from bayes_wreg._terms.random_effects import Groups

MOST_LOSS = 1e14
"""Where cancellation has magnified rounding by more than this, a point has no density."""
_ROWS_IN_CACHE = 2**14


@dataclass(frozen=True)
class GramStrata:
    """Sets of rows whose precisions change by one factor: each one's stored Gram matrix and rows, and log det G."""

    grams: Array
    counts: Array
    logdet: float


class GroupSystem:
    """A linear problem with groups as sparse rows [Z X y], and the factors of their Gram matrix at any points.

    `earlier` is a system over the same rows and groups, whose pattern may serve again.
    """

    def __init__(self, problem: Problem, groups: Groups, earlier: GroupSystem | None = None) -> None:
        data = problem.rows
        prior = problem.coefficients
        groupings = [effects.grouping for effects in groups.effects]
        self.problem: Problem = problem
        self.groups = groups
        self.effects = groups.effects
        self.is_independent = isinstance(data.noise.covariance, Independent)
        self.centres = [grouping.centres * (grouping.intercept is not None) for grouping in groupings]
        self.n_entries = data.n_rows * (sum(effects.size for effects in self.effects) + len(prior.mean) + 1)
        self.left_out: dict[str, Any] = {}
        """By grouping, what `leave_levels_out` has worked out of the rows."""

        if earlier is not None and len(earlier.problem.coefficients.mean) == len(prior.mean):
            self.pattern: LevelPattern = earlier.pattern
        else:
            self.pattern = LevelPattern(
                [grouping.codes for grouping in groupings],
                [effects.size for effects in self.effects],
                len(prior.mean),
                None if self.is_independent else data.noise.covariance.labels,
                [grouping.name for grouping in groupings],
            )

        # Left as they are, coefficients stay exact as their learned prior sd goes to zero.
        self.is_whitened: Array = np.ones(len(prior.mean), bool)
        for term in prior.learned:
            self.is_whitened[term.columns] = False
        self.plain = self._without_groups()
        basis, origin = self._coordinates(np.eye(len(prior.mean)))
        self.prior_rows: Array = np.column_stack([basis, prior.mean - origin])

    def _without_groups(self) -> Primal:
        """The fit of the whitened coefficients, at the noise where a search starts."""
        data = self.problem.rows
        prior = self.problem.coefficients
        likelihood = self.problem.likelihood
        start = {p.name: p.values(np.zeros(p.size)).reshape(p.shape) for p in likelihood.parameters}
        X = data.dense_X
        return Primal(
            X[:, self.is_whitened] if prior.learned else X,
            data.y - X[:, ~self.is_whitened] @ prior.mean[~self.is_whitened],
            likelihood.precision(start),
            Diagonal(prior.values[self.is_whitened]) if prior.learned else prior.fixed,
            prior.mean[self.is_whitened],
            np.array(data.design.coef_names)[self.is_whitened].tolist(),
        )

    # Queries and rows in the system's coordinates z.

    def _coordinates(self, X: Array, with_origin: bool = True) -> tuple[Array, Any]:
        """Rows over the coefficients as rows over their coordinates, and their values where those are 0."""
        to_whiten = X if self.is_whitened.all() else X[:, self.is_whitened]
        plain_columns = X[:, ~self.is_whitened]
        matrix = self.plain.factor.right(to_whiten)
        if plain_columns.size:
            matrix = np.hstack([matrix, plain_columns])
        if not with_origin:
            return matrix.reshape(X.shape), None
        origin = self.plain.mean(Query(to_whiten)) + plain_columns @ self.problem.coefficients.mean[~self.is_whitened]
        return matrix.reshape(X.shape), origin

    def _matrix(self, query: Query, y: Array | None = None) -> tuple[sparse.csr_array, Any, dict[int, Any]]:
        """The last three fields of `Located`. `y` is a further column."""
        X = query.matrix(len(self.is_whitened))
        loadings = query.inputs.get(Groups.name, Loadings(0, {})).as_last_of(len(X))
        spans = [span for span in self.pattern.spans if self.effects[span.which].grouping.name in loadings.parts]
        per_row = sum(span.size for span in spans) + X.shape[1] + (0 if y is None else 1)
        index = np.empty((len(X), per_row), np.int64)
        entries = np.empty((len(X), per_row))

        unseen = {}
        done = 0
        for span in spans:
            grouping = self.effects[span.which].grouping
            codes, weights = loadings.parts[grouping.name]
            if self.centres[span.which].any():
                weights = weights - weights[:, [grouping.intercept]] * self.centres[span.which]
            new_rows = np.flatnonzero(codes >= span.levels)
            if len(new_rows):
                labels, positions = np.unique(codes[new_rows], return_inverse=True)
                shape = (len(X), len(labels))
                unseen[span.which] = [sparse.csr_array((z, (new_rows, positions)), shape) for z in weights[new_rows].T]
                weights = weights * (codes < span.levels)[:, None]
                codes = codes % span.levels
            index[:, done : done + span.size] = span.columns(codes)
            entries[:, done : done + span.size] = weights
            done += span.size

        index[:, done:] = self.pattern.n_effects + np.arange(per_row - done)
        entries[:, done : done + X.shape[1]], origin = self._coordinates(X, with_origin=y is None)
        if y is None:
            return EffectColumns(index, entries, self.pattern.width - 1).sparse(), origin, unseen
        entries[:, -1] = y
        return EffectColumns(index, entries, self.pattern.width).sparse(), origin, unseen

    def locate(self, query: Query) -> Located:
        """The query's values in terms of z."""
        sums = query.inputs.get(Groups.name)
        if isinstance(sums, Sums):
            A = sparse.csr_array(sums.A)
            no_coefs = np.broadcast_to(0.0, (len(sums.loadings), len(self.is_whitened)))
            effects, _, unseen = self._matrix(Query(no_coefs, {Groups.name: sums.loadings}))
            coefficients, origin, _ = self._matrix(Query(query.X))
            rows = coefficients + A @ effects
            unseen = {which: [A @ weights for weights in columns] for which, columns in unseen.items()}
        else:
            rows, origin, unseen = self._matrix(query)
        rows.eliminate_zeros()
        return Located(self.pattern, origin, rows, unseen)

    @property
    def _fitted_query(self) -> Query:
        return Query(self.problem.rows.X, {Groups.name: self.groups.fitted})

    @cached_property
    def rows(self) -> sparse.csr_array:
        """[Z X y]. The last stored entry of each row is its y."""
        return self._matrix(self._fitted_query, self.plain.residual)[0]

    @cached_property
    def fitted(self) -> Located:
        """The rows' own values, less y: minus the residuals."""
        return Located(self.pattern, -self.plain.residual, self.rows[:, :-1], {})

    def effects_in(self, z: Array) -> list[Array]:
        """Each grouping's effects (B, levels, k) on its columns as they were given, from draws of z."""
        effects = {}
        for span in self.pattern.spans:
            by_level = z[:, span.first : span.end].reshape(len(z), span.levels, span.size).copy()
            if self.centres[span.which].any():
                by_level[..., self.effects[span.which].grouping.intercept] -= by_level @ self.centres[span.which]
            effects[span.which] = by_level
        return [effects[which] for which in range(len(effects))]

    @cached_property
    def lone_rows(self) -> Array:
        """The rows that alone identify a flat coefficient."""
        data = self.problem.rows
        return levels_that_identify(data.dense_X[:, self.problem.coefficients.flat], np.arange(data.n_rows))

    # The Gram matrices, each with log det G.

    @cached_property
    def strata(self) -> GramStrata | None:
        """The noise groups, where only their scales change, and their Gram matrices take less room than the rows."""
        likelihood = self.problem.likelihood
        data = self.problem.rows
        labels = data.noise.labels
        count = len(labels) or 1
        are_too_many = count > 1 and (not self.is_independent or count * self.pattern.size > 4 * self.n_entries)
        if are_too_many or not likelihood.noise._only_scale_varies:
            return None

        G = likelihood.precision({"scale": np.ones(len(labels) or ())} if likelihood.is_learned else {})
        stratum = np.zeros(data.n_rows, int) if data.noise.groups is None else data.noise.groups
        if not self.is_independent:
            return GramStrata(self._gram(G), np.bincount(stratum), G.logdet)

        grams = np.zeros((count, self.pattern.size))
        for part in slices(data.n_rows, _ROWS_IN_CACHE):  # The whole of `rows` may never be needed.
            rows = self._matrix(self._fitted_query.take(part), self.plain.residual[part])[0]
            self.pattern.gram(rows, G.diagonal[part] * (stratum[part] == np.arange(count)[:, None]), grams)
        return GramStrata(grams, np.bincount(stratum), G.logdet)

    def _gram(self, G: Precision) -> Array:
        return self.pattern.gram(G.sparse_root() @ self.rows, np.ones((1, self.rows.shape[0])))

    def stratum_precisions(self, points: Array) -> Array:
        """(B, strata): the factor on each one's precisions."""
        scale = self.problem.split(points).get("scale", np.ones(len(points)))
        return scale.reshape(len(points), -1) ** -2.0

    def precisions(self, points: Array) -> Array:
        """Of independent rows, (B, N)."""
        return np.ones((len(points), 1)) / self.problem.likelihood.variance(self.problem.split(points))

    def weighted_grams(self, precisions: Array, shifts: Array | None = None) -> tuple[Array, Array]:
        """For independent rows with these precisions (B, N), and with y moved by `shifts`."""
        logdet = np.log(precisions).sum(axis=1)
        if shifts is None:
            return self.pattern.gram(self.rows, precisions), logdet
        grams = np.zeros((len(precisions), self.pattern.size))
        rows = self.rows.copy()
        for index, shift in enumerate(shifts):
            rows.data[rows.indptr[1:] - 1] = self.plain.residual + shift
            self.pattern.gram(rows, precisions[index : index + 1], grams[index : index + 1])
        return grams, logdet

    def grams(self, points: Array) -> tuple[Array, Array]:
        """Under the noise at each point."""
        strata = self.strata
        if strata is not None:
            factors = self.stratum_precisions(points)
            grams = factors * strata.grams if len(strata.grams) == 1 else factors @ strata.grams
            return grams, strata.logdet + np.log(factors) @ strata.counts
        if self.is_independent:
            return self.weighted_grams(self.precisions(points))
        precisions = [self.problem.likelihood.precision(self.problem.split(point)) for point in points]
        return np.vstack([self._gram(G) for G in precisions]), np.array([G.logdet for G in precisions])

    # Their factors.

    @np.errstate(all="ignore")
    def factor(self, points: Array, grams: tuple[Array, Array] | None = None) -> tuple[Factors, Array]:
        """The factors, and the log marginal likelihoods: NaN where they are not reliable. `grams` are overwritten."""
        values = self.problem.split(points)
        stored, logdet_noise = self.grams(points) if grams is None else grams
        logdet_prior = self._add_prior(stored, values)
        factors = Factors(self.pattern, stored, self._centred_roots(values, len(points)), self.problem.data.n_rows)
        logdet = factors.logdet + self.plain.factor.logdet
        result = log_marginal(logdet, logdet_noise, logdet_prior, factors.chi2, self.problem.dof)
        return factors, np.where(factors.loss < MOST_LOSS, result, np.nan)

    def _add_prior(self, stored: Array, values: Values) -> Array | float:
        """Add the coefficients' prior to stored Gram matrices, and give log det H."""
        prior = self.problem.coefficients
        corner = self.pattern.dense(stored)[:, -len(prior.mean) - 1 :, -len(prior.mean) - 1 :]
        if not prior.learned:
            corner += self._fixed_prior_form
            return prior.fixed.logdet
        diagonal = prior.diagonal(values)
        corner += self.prior_rows.T * diagonal[:, None] @ self.prior_rows
        return np.log(diagonal[:, ~prior.flat]).sum(axis=1)

    @cached_property
    def _fixed_prior_form(self) -> Array:
        root = self.problem.coefficients.fixed.root(self.prior_rows)
        return root.T @ root

    def _centred_roots(self, values: Values, count: int) -> list[Array]:
        """Each grouping's Λ (B, k, k), for the effects on its centred columns."""
        roots = []
        for effects, centres in zip(self.effects, self.centres, strict=True):
            root = effects.root(values) * np.ones((count, 1, 1))
            if centres.any():
                root[:, effects.grouping.intercept] += centres @ root
            roots.append(root)
        return roots
