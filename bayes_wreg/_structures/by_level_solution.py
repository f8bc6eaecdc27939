"""The posterior at one point, where C has a block for each level. It is the kernel's, with sparse matrices.

The *local* part of a value is all that the blocks hold: the rest of the kernel, and any effects within its levels. It
covaries only with the rows of its own level.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._linalg.blocks import Blocks, FactoredBlocks, Layout
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.kernel_solution import KernelSolution
from bayes_wreg._structures.kernel_terms import KernelTerms, split_kernel
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.kernels import Kernel


class Pairs:
    """The pairs of rows in the blocks. Levels often share their inputs, so each *kind* of pair is computed once.

    Attributes
    ----------
    kinds
        The kind of each of the layout's pairs.
    """

    def __init__(self, layout: Layout, inputs: Array, by: int, effects: Groups | None) -> None:
        self.layout = layout
        self.by = by
        self.effects = effects
        groupings = [] if effects is None else [prior.grouping for prior in effects.effects]

        first, second = layout.pairs
        columns = [*np.delete(inputs, by, axis=1).T]
        columns += [column for grouping in groupings for column in grouping.matrix.T]
        rows = _numbered(columns, len(inputs))
        shares_level = [grouping.codes[first] == grouping.codes[second] for grouping in groupings]
        self.kinds = _numbered([*np.sort(rows[layout.pairs], axis=0), *shares_level], len(first))

        examples = np.unique(self.kinds, return_index=True)[1]
        first, second = layout.pairs[:, examples]
        self._first = inputs[first]
        self._second = inputs[second]
        self._products = [
            np.einsum("p,pi,pj->pij", shares[examples], grouping.matrix[first], grouping.matrix[second])
            for grouping, shares in zip(groupings, shares_level, strict=True)
        ]

    def of_kernel(self, kernel: Kernel) -> Array:
        """Its covariance in each kind of pair."""
        with np.errstate(over="ignore", invalid="ignore"):
            return kernel._paired(self._first, self._second)

    def of_effects(self, values: Values) -> Array | float:
        """Their covariance in each kind of pair."""
        if self.effects is None:
            return 0.0
        roots = (prior.root(values) for prior in self.effects.effects)
        return sum(np.tensordot(products, R @ R.T) for products, R in zip(self._products, roots, strict=True))

    def effect_moments(self, values: Values, by_kind: Array) -> list[Array]:
        """`ByEffects.effect_moments`, from the derivative by each kind. A level's E[uuᵀ] is I + Uᵀ(aaᵀ − P)U."""
        assert self.effects is not None
        moments = []
        for prior, products in zip(self.effects.effects, self._products, strict=True):
            R = prior.root(values)
            half = R.T @ np.tensordot(by_kind, products, 1) @ R
            moments.append(prior.grouping.n_levels * np.eye(len(R)) + half + half.T)
        return moments


def _numbered(columns: Sequence[Array], size: int) -> Array:
    """A number from 0 up for each distinct combination of these columns' values."""
    numbers = np.zeros(size, np.int64)
    for column in columns:
        distinct, codes = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(distinct) + codes, return_inverse=True)[1]
    return numbers


@dataclass(frozen=True)
class _Local:
    """The local part of M values: its `kernel`, which the last include at `inputs`, and its `effects` (M, E)."""

    kernel: Kernel | None
    inputs: Array
    effects: Any


class ByLevelSolution(KernelSolution):
    """`blocks` is C⁻¹."""

    def __init__(
        self, problem: Problem, values: Values, terms: KernelTerms, G: Precision, blocks: FactoredBlocks, pairs: Pairs
    ) -> None:
        self.pairs = pairs
        self.blocks = blocks
        super().__init__(problem, values, terms, G, blocks)

    def _local(self, query: Query, size: int) -> _Local:
        effects = self.pairs.effects
        columns = sparse.csr_array((size, 0)) if effects is None else effects.sparse(self.terms.values, query, size)
        return _Local(self.terms.rest_asked(query), self.terms.process_inputs(query), columns)

    @cached_property
    def _fitted(self) -> _Local:
        effects = self.pairs.effects
        query = Query(None, {} if effects is None else {effects.name: effects.fitted})
        return _Local(self.kernel, self.terms.inputs, self._local(query, len(self.terms.inputs)).effects)

    def _prior_covariance(self, left: _Local, right: _Local) -> Any:
        """Sparse, between the local parts of two sets of values. The kernel is that of the right."""
        width = min(left.effects.shape[1], right.effects.shape[1])  # Further columns are those of unseen levels.
        covariance = left.effects[:, :width] @ right.effects[:, :width].T
        if right.kernel is None:
            return covariance

        codes = [local.inputs[:, self.pairs.by].astype(np.intp) for local in (left, right)]
        n_levels = max(map(np.max, codes)) + 1
        in_left, in_right = (sparse.eye_array(n_levels, format="csr")[of_side] for of_side in codes)
        i, j = (in_left @ in_right.T).nonzero()
        entries = right.kernel._paired(left.inputs[i], right.inputs[j])
        rows = i + covariance.shape[0] - len(left.inputs)
        columns = j + covariance.shape[1] - len(right.inputs)
        return covariance + sparse.csr_array((entries, (rows, columns)), covariance.shape)

    def _given_v(self, query: Query) -> tuple[Array, Array, _Local, Any]:
        """The mean; a root of what v and unseen levels add; the local part; and L⁻¹ times its cross-covariance."""
        linear, _, unseen = self._located(query)
        local = self._local(query, len(unseen))
        cross = self._prior_covariance(self._fitted, local)
        whitened = self.inner.G.sparse_root() @ cross
        root = self.inner.factor.right(linear.X) - whitened.T @ self._whitened_root
        return self.inner.mean(linear) + cross.T @ self.dual_coef, np.hstack([root, unseen]), local, whitened

    def mean(self, query: Query) -> Array:
        linear, _, unseen = self._located(query)
        cross = self._prior_covariance(self._fitted, self._local(query, len(unseen)))
        return self.inner.mean(linear) + cross.T @ self.dual_coef

    def variance(self, query: Query) -> Array:
        _, root, local, whitened = self._given_v(query)
        prior = (local.effects**2).sum(axis=1)
        if local.kernel is not None:
            prior[-len(local.inputs) :] += local.kernel._paired(local.inputs, local.inputs)
        variance = squares(root) + np.maximum(prior - (whitened**2).sum(axis=0), 0)
        self._blank_rounding(variance, prior)
        return variance

    def covariance(self, query: Query) -> Array:
        _, root, local, whitened = self._given_v(query)
        given_v = (self._prior_covariance(local, local) - whitened.T @ whitened).toarray()
        np.fill_diagonal(given_v, np.maximum(given_v.diagonal(), 0))
        return root @ root.T + (given_v + given_v.T) / 2

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        mean, root, local, whitened = self._given_v(query)
        given_v = sparse.csr_array(self._prior_covariance(local, local) - whitened.T @ whitened)
        layout = Layout.of(given_v)
        draws = mean + rng.standard_normal((size, root.shape[1])) @ root.T
        return draws + Blocks.draw_from(layout, layout.entries(given_v), size, rng)

    # The fitted rows, and the derivatives of the log marginal likelihood.

    def leverage(self) -> Array:
        return 1 - self.noise_cov.diagonal / self.leave_one_out()[1]

    @cached_property
    def _by_pair(self) -> Array:
        """½(aaᵀ − P) is ½(C⁻¹ZZᵀC⁻¹ − C⁻¹), for Z = [y − Xμ, XT] where TTᵀ is the covariance of v."""
        solved = self.blocks.times(np.column_stack([self.inner.residual, self.inner.factor.right(self.inner.X)]))
        products = [(solved[rows] @ solved[rows].mT).ravel() for rows in self.pairs.layout.members]
        return 0.5 * (np.concatenate(products) - self.blocks.at_pairs)

    @cached_property
    def _by_kind(self) -> Array:
        return np.bincount(self.pairs.kinds, self._by_pair)

    @cached_property
    def by_variance(self) -> Array:
        return self._by_pair[self.pairs.layout.diagonal]

    @property
    def effect_moments(self) -> list[Array]:
        if self.pairs.effects is None:
            return super().effect_moments
        return self.pairs.effect_moments(self.terms.values, self._by_kind)

    def kernel_changes(self, kernels: Sequence[Kernel]) -> Array:
        rests: Any = (split_kernel(kernel, self.terms.inputs.shape)[1] for kernel in kernels)
        changes = np.array([self._by_kind @ self.pairs.of_kernel(rest).imag for rest in rests])
        return changes + self._feature_changes(kernels, self.inner.by_columns) if self.terms.finite else changes
