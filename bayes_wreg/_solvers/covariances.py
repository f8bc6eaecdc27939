"""C at a batch of B points: the one thing that a solver needs of a structure, to reduce its table to a triangle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.frame import RowForms
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._linalg.kalman import NotDefiniteError
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._linalg.stacked import Padded, cholesky_each, invert_lower
from bayes_wreg._means.columns import times_root
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.conditional import LocalTerm
from bayes_wreg._structures.structure import Structure, Whitener
from bayes_wreg._threads import share

_UNFACTORED = (InputError, NotDefiniteError)
"""What says that float64 cannot factor C at a point, which then has no density."""
_FEW_ROWS = 32
_FEW_COMPLETED_ROWS = 64
"""In a block. The Gibbs sampler's chains each have their own C, so that its structure saves less."""
_MOST_ROWS_IN_BLOCKS = 2**11
"""With more rows the blocks are not even sought, since only the tiniest could keep within the next limit."""
_MOST_PAIRS = 2**13
"""Within all blocks. With more, one point's arithmetic outweighs the calls that ask for it."""
_MOST_STACKED = 2**21
"""The entries of all the matrices in one batch."""
_LEAST_PIVOT = 1e-6
"""A pivot with a smaller share of its row's variance has lost six digits. The structure's own factor may lose fewer."""
_LEAST_SAMPLED_PIVOT = 1e-10
"""The Gibbs sampler has a Monte Carlo error in any case, and can spare ten."""
_NUGGET = 1e-13
"""This share of a kernel's variance lets it be factored for a draw. It is far below any noise that is allowed."""


def small_blocks(problem: Problem, most_rows: int = _FEW_ROWS) -> Padded | None:
    """The blocks of C, if it is quicker to factor those of a batch together than to go by its structure."""
    is_independent = isinstance(problem.data.noise.covariance, Independent)
    if not (problem.terms and is_independent and problem.data.n_rows <= _MOST_ROWS_IN_BLOCKS):
        return None
    blocks = problem.blocks
    return blocks if blocks.size <= most_rows and blocks.n_pairs <= _MOST_PAIRS else None


class Covariances(Protocol):
    """Each result comes with log det C⁻¹, and is NaN at a point where C cannot be factored."""

    def whiten(self, tables: Array) -> tuple[Array, Any]:
        """The columns (B, C, N) of each point's own table, times the root of its C⁻¹."""

    def forms(self, table: RowForms) -> tuple[Array, Any]:
        """The flattened Gram matrices, under each C⁻¹, of one table with any completed measurements in place of y."""

    def noise(self, residuals: Array, spreads: Array, rng: np.random.Generator) -> tuple[Array, Callable[[], Any]]:
        """Draw the part of the residuals (S, B, N) from the mean that is noise; and give `Drawn.local_terms`."""


class IndependentRows:
    """C is diagonal, so the whole batch is done at once."""

    def __init__(self, precisions: Array, shifts: Array | None = None) -> None:
        self.precisions = precisions
        self.shifts = shifts
        self.logdet = np.log(precisions).sum(axis=-1)
        self._forms: Array | None = None

    def whiten(self, tables: Array) -> tuple[Array, Any]:
        return tables * np.sqrt(self.precisions)[..., None, :], self.logdet

    def forms(self, table: RowForms) -> tuple[Array, Any]:
        if self._forms is None:
            self._forms = table.at(self.precisions, self.shifts)
        return self._forms, self.logdet

    def noise(self, residuals: Array, spreads: Array, rng: np.random.Generator) -> tuple[Array, Callable[[], Any]]:
        return residuals, list


class Rescaled:
    """C⁻¹ is one fixed precision G, over each point's squared `factor` (B,). Only an equation's tables come here."""

    def __init__(self, G: Precision, factor: Array, n_rows: int, is_diagonal: bool) -> None:
        self.G = G
        self.factor = np.reshape(factor, (-1, 1, 1))
        self.is_diagonal = is_diagonal
        self.logdet = G.logdet - 2 * n_rows * np.log(self.factor[:, 0, 0])

    def whiten(self, tables: Array) -> tuple[Array, Any]:
        if self.is_diagonal:
            roots = np.sqrt(self.G.diagonal)
            return tables * (roots if (self.factor == 1).all() else roots * (1 / self.factor)), self.logdet
        return times_root(self.G, tables) / self.factor, self.logdet


class _WithTerms(ABC):
    """C is the noise's covariance plus those of some terms."""

    def __init__(self, source: CovarianceSource, points: Array) -> None:
        self.source = source
        self.points = points
        self.values = source.problem.split(points)

    @abstractmethod
    def draw_process(self, size: int, rng: np.random.Generator) -> Array:
        """(size, B, N): draws of any Gaussian process at the rows, from its prior."""

    @abstractmethod
    def solve(self, vectors: Array) -> Array:
        """C⁻¹ times vectors (S, B, N)."""

    def noise(self, residuals: Array, spreads: Array, rng: np.random.Generator) -> tuple[Array, Callable[[], Any]]:
        """By Matheron's rule. Each summand of C is drawn from its prior, and then takes its share of what is left over.

        That share is its own covariance times C⁻¹, so no posterior covariance is ever factored.
        """
        effects = self.source.structure.effects
        precisions = self.source.precisions(self.values)
        spreads = spreads[:, None, None]
        prior_noise = spreads * rng.standard_normal(residuals.shape) / np.sqrt(precisions)
        prior_effects = [spreads * prior.draw(self.values, residuals.shape[:2], rng) for prior in effects]
        left_over = residuals - prior_noise - sum(prior_effects)
        if spreads.any():
            left_over -= spreads * self.draw_process(len(spreads), rng)
        solved = self.solve(left_over)

        def local_terms() -> list[LocalTerm]:
            return [
                LocalTerm(
                    prior.grouping.codes,
                    drawn[0] + prior.covariance_times(self.values, solved[0]),
                    partial(prior.draw, self.values, (len(self.points),)),
                )
                for prior, drawn in zip(effects, prior_effects, strict=True)
            ]

        return prior_noise + solved / precisions, local_terms


class EachPoint(_WithTerms):
    """C is factored by its structure, once for each distinct point."""

    def whiten(self, tables: Array) -> tuple[Array, Any]:
        whitened = None
        logdet = np.full(len(tables), np.nan)
        for members in self.source.sharing(self.points):
            try:
                whitener = self.source.whitener(self.points, members[0])
                part = times_root(whitener, tables[members])
            except _UNFACTORED:
                continue
            if whitened is None:
                whitened = np.full((*tables.shape[:2], part.shape[2]), np.nan)
            whitened[members] = part
            logdet[members] = whitener.logdet
        return np.nan * tables if whitened is None else whitened, logdet

    def forms(self, table: RowForms) -> tuple[Array, Any]:
        forms = np.full((len(self.points), table.rows.shape[1] ** 2), np.nan)
        logdet = np.full(len(self.points), np.nan)
        shifts = self.source.shifts

        @np.errstate(all="ignore")
        def fill(positions: list[slice]) -> None:
            for index in (position.start for position in positions):
                try:
                    whitener = self.source.whitener(self.points, index)
                    if shifts is None:
                        forms[index] = whitener.gram(table.rows).ravel()
                    else:
                        forms[index] = whitener.gram(table.rows[:, :-1], table.rows[:, -1] + shifts[index]).ravel()
                    logdet[index] = whitener.logdet
                except _UNFACTORED:
                    continue

        positions = list(slices(len(self.points), 1))
        if self.source.structure.suits_threads:
            share(fill, positions)
        else:
            fill(positions)
        return forms, logdet

    def draw_process(self, size: int, rng: np.random.Generator) -> Array:
        draws = np.full((size, len(self.points), self.source.problem.data.n_rows), np.nan)
        for index, point in enumerate(self.points):
            with suppress(*_UNFACTORED):
                self.source.whitener(self.points, index)  # Where C cannot be factored, the kernel may not be finite.
                draws[:, index] = self.source.structure.draw_process(self.source.problem.split(point), size, rng)
        return draws

    def solve(self, vectors: Array) -> Array:
        solved = np.full(vectors.shape, np.nan)
        for index in range(len(self.points)):
            with suppress(*_UNFACTORED):
                solved[:, index] = self.source.whitener(self.points, index).times(vectors[:, index].T).T
        return solved


class SmallBlocks(_WithTerms):
    """C has blocks so small that Python's own work on them would cost more than the arithmetic, or is one such block.

    So all the blocks of all B points are factored at once.
    """

    def __init__(self, source: CovarianceSource, points: Array, padded: Padded) -> None:
        super().__init__(source, points)
        self._padded = padded
        self._terms = {
            term: term.covariances(self.values, padded.rows) * padded.is_real_pair for term in source.problem.terms
        }
        variances = np.ones((len(points), source.problem.data.n_rows)) / source.precisions(self.values)
        diagonals = np.where(padded.is_real, variances[:, padded.rows], 1.0)
        C = sum(self._terms.values(), diagonals[..., None] * np.eye(padded.size))

        self._lower = self._factored(C.copy())
        pivots = self._lower.diagonal(0, -2, -1) ** 2
        self.logdet = -np.log(pivots).sum(axis=(1, 2))
        least_pivot = _LEAST_PIVOT if source.completed is None else _LEAST_SAMPLED_PIVOT
        self.is_accurate = bool((pivots > least_pivot * C.diagonal(0, -2, -1)).all())

    @staticmethod
    def _factored(matrices: Array) -> Array:
        return cholesky_each(matrices.reshape(-1, *matrices.shape[-2:])).reshape(matrices.shape)

    @cached_property
    def _roots(self) -> Array:
        """(B, L, m, m): R with C⁻¹ = RᵀR in each block. It is zero on the padding, whatever values stand there."""
        roots = invert_lower(self._lower.reshape(-1, *self._lower.shape[-2:])).reshape(self._lower.shape)
        return roots * self._padded.is_real[:, None]

    def _whitened_blocks(self, tables: Array) -> Array:
        """(B, L, m, C), from columns (…, C, N). Rows of padding are zero."""
        return self._roots @ tables.mT[..., self._padded.rows, :]

    def whiten(self, tables: Array) -> tuple[Array, Any]:
        return self._padded.in_rows(np.moveaxis(self._whitened_blocks(tables), -1, 1)), self.logdet

    def forms(self, table: RowForms) -> tuple[Array, Any]:
        whitened = self._whitened_blocks(table.rows.T)
        if self.source.shifts is not None:
            whitened[..., -1:] += self._whitened_blocks(self.source.shifts[:, None])
        whitened = whitened.reshape(len(self.points), -1, table.rows.shape[1])
        return (whitened.mT @ whitened).reshape(len(self.points), -1), self.logdet

    def draw_process(self, size: int, rng: np.random.Generator) -> Array:
        draws = np.zeros((size, *self._lower.shape[:-1]))
        for covariance in (covariance for term, covariance in self._terms.items() if not term.has_levels):
            nugget = _NUGGET * covariance.max(axis=(-2, -1), keepdims=True) + 1e-300
            lower = self._factored(covariance + nugget * np.eye(self._padded.size))
            draws += np.vecdot(lower, rng.standard_normal(draws.shape)[..., None, :])
        return self._padded.in_rows(draws)

    def solve(self, vectors: Array) -> Array:
        in_blocks = vectors[..., self._padded.rows]
        return self._padded.in_rows((in_blocks[..., None, :] @ self._roots.mT @ self._roots)[..., 0, :])


class CovarianceSource:
    """Call it on B points for their `Covariances`. With `completed` rows, those points are always of the same B chains.

    It remembers its latest factor, since a search often asks again where it has just been. With `keeps_all` it
    remembers every one, for a chain that may go back to any.
    """

    def __init__(
        self, problem: Problem, structure: Structure, completed: Completed | None = None, keeps_all: bool = False
    ) -> None:
        self.problem = problem
        self.keeps_all = keeps_all
        self.structure = structure
        self.completed = completed
        self.shifts = None if completed is None else completed.shifts
        self.is_diagonal = not problem.terms and isinstance(problem.data.noise.covariance, Independent)

        self._blocks = small_blocks(problem, _FEW_ROWS if completed is None else _FEW_COMPLETED_ROWS)

        parameters = [*problem.likelihood.parameters, *(p for term in problem.terms for p in term.parameters)]
        self._entries = np.r_[(np.empty(0, int), *(problem.entries[parameter.name] for parameter in parameters))]
        self._whiteners: dict[tuple[int, bytes], Whitener] = {}
        self._latest: tuple[Array, IndependentRows] | None = None

    def __call__(self, points: Array) -> Covariances:
        if not self.is_diagonal:
            blocks = self._blocks
            if blocks is not None and len(points) * blocks.n_pairs <= _MOST_STACKED:
                stacked = SmallBlocks(self, points, blocks)
                if stacked.is_accurate:
                    return stacked
            return EachPoint(self, points)
        sizes = points[:, self._entries]
        latest = self._latest
        if latest is None or not np.array_equal(latest[0], sizes):
            latest = self._latest = sizes, IndependentRows(self.precisions(self.problem.split(points)), self.shifts)
        return latest[1]

    def precisions(self, values: Values) -> Array:
        """Of independent rows' noise. They broadcast to (B, N)."""
        multipliers = 1.0 if self.completed is None else self.completed.multipliers
        return multipliers / self.problem.likelihood.variance(values)

    def sharing(self, points: Array) -> list[Array]:
        """The sets of points that have the same C."""
        sizes = points[:, self._entries]
        if self.completed is not None:
            return list(np.arange(len(points))[:, None])
        if (sizes == sizes[0]).all():
            return [np.arange(len(points))]
        _, labels = np.unique(sizes, axis=0, return_inverse=True)
        order = np.argsort(labels.ravel(), kind="stable")
        return np.split(order, np.flatnonzero(np.diff(labels.ravel()[order])) + 1)

    def whitener(self, points: Array, index: int) -> Whitener:
        """C⁻¹ at one of the points."""
        key = (-1 if self.completed is None else int(index), points[index, self._entries].tobytes())
        whitener = self._whiteners.get(key)
        if whitener is not None:
            return whitener

        values = self.problem.split(points[index])
        if not self.keeps_all:
            self._whiteners = {}
        if self.completed is None:
            G = self.problem.likelihood.precision(values)
        else:
            G = Diagonal(self.completed.multipliers[index] / self.problem.likelihood.variance(values))
        whitener = self._whiteners[key] = self.structure.whitener(values, G)
        return whitener
