"""A linear model with diagonal noise, reduced so that many points of learned values are solved in one batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._inference.frame import Frame, cholesky_each
from bayes_wreg._inference.problem import Problem
from bayes_wreg._inference.summaries import Summaries, by_cell
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Diagonal
from bayes_wreg._linalg.threads import share
from bayes_wreg._solvers.base import log_marginal
from bayes_wreg._solvers.coefficients import CoefficientSolution
from bayes_wreg._solvers.sufficient import Summary, congruence

_MOST_CELLS = 64
_MOST_KEPT = 12_000_000
_LEAST_PIVOT = 1e-9
"""A squared pivot below this share of its diagonal entry has cancelled too far, and the point is solved exactly."""


def is_reducible(problem: Problem) -> bool:
    if isinstance(problem.data, Summaries) or problem.spec.noise.dof is not None:
        return True
    narrow = len(problem.spec.prior.mean) <= max(2 * problem.data.n_rows, 100)
    return narrow and problem.spec.kernel is None and not problem.data.noise.is_full


@dataclass(frozen=True)
class _Cells:
    """Sets of rows whose precisions change by one common factor.

    `examples` holds one row of each, whose precision is that factor; it is None where the factor is 1/scale².
    """

    summaries: tuple[Summary, ...]
    examples: StatedNoise | None


def _find_cells(problem: Problem) -> _Cells | None:
    if problem.summaries is not None:
        return _Cells(problem.summaries.groups, None)
    stated = problem.rows.noise
    traits = [trait for trait in (stated.variance, stated.groups, stated.covariates) if trait is not None]
    if problem.data.n_rows < 1000 or len(np.unique(np.column_stack([t[:1000] for t in traits]), axis=0)) > _MOST_CELLS:
        return None
    _, first, cells = np.unique(np.column_stack(traits), axis=0, return_index=True, return_inverse=True)
    if len(first) > _MOST_CELLS:
        return None
    return _Cells(by_cell(problem.rows, np.ones(len(cells)), cells.ravel(), len(first)), stated.rows_alone(first))


def frame_at(problem: Problem, point: Array) -> Frame:
    """Coordinates that suit the posterior near `point`."""
    primal = Problem(problem.spec, problem.data, "primal") if problem.form == "dual" else problem
    solution = primal.solve(point)
    assert isinstance(solution, CoefficientSolution)
    origin, prior = solution.mu.hi, problem.spec.prior
    if solution.factor.inflation.max() > 1e6:
        return Frame(np.column_stack([solution.factor.T.hi, origin]))
    # Left unturned and centred on their prior, coefficients stay exact as their learned prior sd goes to zero.
    centred = origin.copy()
    for term in prior.learned:
        centred[term.columns] = prior.mean[term.columns]
    shift = centred - origin
    harmless = shift @ solution.gram[:-1, :-1] @ shift <= max(1e7, problem.data.n_rows)
    return Frame(np.column_stack([np.eye(len(origin)), centred if harmless else origin]))


class PriorForms:
    """The prior's quadratic form in a frame: a fixed part, and one part for each learned term."""

    def __init__(self, problem: Problem, frame: Frame) -> None:
        self.spec, prior = problem.spec, problem.spec.prior
        rows = np.column_stack([frame.T, prior.mean - frame.origin])
        H = problem._fixed_prior
        fixed = H.root(rows)
        for term in prior.learned:
            fixed[term.columns] = 0
        parts = [fixed, *(rows[term.columns] for term in prior.learned)]
        self.forms = np.array([(part.T @ part).ravel() for part in parts])
        self.first = [term.columns[0] for term in prior.learned]
        self.counts = np.array([0, *(len(term.columns) for term in prior.learned)])
        self.logdet = H.logdet

    def at(self, points: Array) -> tuple[Array, Array]:
        """The multiplier of each form, and log det H."""
        multipliers = np.ones((len(points), len(self.forms)))
        if self.first:
            multipliers[:, 1:] = self.spec.prior.precision(self.spec.split(points))[:, self.first]
        return multipliers, self.logdet + np.log(multipliers) @ self.counts


def factor_forms(forms: Array, frame: Frame, logdet_noise: Array, logdet_prior: Array, dof: int) -> tuple[Array, Array]:
    """The factors of B summed forms, given flattened, and each one's log marginal: NaN where it is not reliable."""
    size = frame.matrix.shape[1]
    forms = forms.reshape(-1, size, size)
    diagonal = forms.diagonal(axis1=1, axis2=2).copy()
    usable = np.isfinite(diagonal).all(axis=1)
    forms[~usable] = np.eye(size)
    factors = cholesky_each(forms)
    pivots = factors.diagonal(axis1=1, axis2=2) ** 2
    usable &= (pivots > _LEAST_PIVOT * diagonal).all(axis=1)
    logdet = np.log(pivots[:, :-1]).sum(axis=1) - 2 * frame.logdet
    return factors, np.where(usable, log_marginal(logdet, logdet_noise, logdet_prior, pivots[:, -1], dof), np.nan)


class RowForms:
    """The data's quadratic form for any row precisions."""

    def __init__(self, problem: Problem, frame: Frame) -> None:
        self.rows = frame.rows(problem.rows.X, problem.rows.y)
        small = self.rows.size * self.rows.shape[1] <= 2**23
        self._outer = np.einsum("ni,nj->nij", self.rows, self.rows).reshape(len(self.rows), -1) if small else None

    def at(self, g: Array) -> Array:
        """Flattened forms for precisions (B, N)."""
        if self._outer is not None:
            return g @ self._outer
        return np.array([weighted_gram(self.rows, Diagonal(each)).ravel() for each in g])


class Reduced:
    """Solves batches of points, in the frame that suits `centre`."""

    def __init__(self, problem: Problem, centre: Array) -> None:
        self.spec, self.dof, self.stated, self.centre = problem.spec, problem.dof, problem.data.noise, centre
        self.frame = frame_at(problem, centre)
        self.prior = PriorForms(problem, self.frame)
        if "cells" not in problem.cache:
            problem.cache["cells"] = _find_cells(problem)
        self.cells: _Cells | None = problem.cache["cells"]
        self.width = self.frame.matrix.shape[1]
        size = self.width**2
        if self.cells is None:
            self.row_forms = RowForms(problem, self.frame)
            size = max(size, problem.data.n_rows)
        else:
            basis, summaries = self.frame.basis, self.cells.summaries
            self.forms = np.vstack([*(congruence(cell.gram, basis).ravel() for cell in summaries), self.prior.forms])
            self.counts = np.array([cell.n_rows for cell in summaries], dtype=float)
            self.logdet = sum(cell.logdet for cell in summaries)
        self.batch = max(1, 2**18 // size)
        self._kept: tuple[Array, Array, Array] | None = None

    @classmethod
    def of(cls, problem: Problem, centre: Array) -> Reduced:
        known = problem.cache.get("reduced")
        if known is None or not np.array_equal(known.centre, centre):
            known = problem.cache["reduced"] = cls(problem, centre)
        return known

    def _factor_batch(self, points: Array) -> tuple[Array, Array]:
        values = self.spec.split(points)
        with np.errstate(all="ignore"):
            multipliers, logdet_prior = self.prior.at(points)
            if self.cells is None:
                g = self._precision(values, self.stated, len(points))
                forms, logdet = self.row_forms.at(g) + multipliers @ self.prior.forms, np.log(g).sum(axis=1)
            else:
                if self.cells.examples is not None:
                    g = self._precision(values, self.cells.examples, len(points))
                else:
                    g = values.get("scale", np.ones(len(points))).reshape(len(points), -1) ** -2.0
                forms, logdet = np.hstack([g, multipliers]) @ self.forms, self.logdet + np.log(g) @ self.counts
            return factor_forms(forms, self.frame, logdet, logdet_prior, self.dof)

    def _precision(self, values: dict[str, Array], stated: StatedNoise, count: int) -> Array:
        return np.broadcast_to(1 / self.spec.noise_variance(values, stated), (count, len(stated.values)))

    def log_marginal(self, points: Array) -> Array:
        """As from `factor_forms`. A sampler's proposals become the posterior's points, so their factors are kept."""
        keep = len(points) > 1000 and len(points) * self.width**2 <= _MOST_KEPT
        heights, factors = self._solve(points, keep)
        if keep:
            self._kept = points, heights, factors
        return heights

    def factors(self, points: Array) -> tuple[Array, Array]:
        """As `factor_forms`."""
        if self._kept is None:
            return self._solve(points, True)[::-1]
        known, heights, factors = self._kept
        order = np.argsort(known[:, 0])
        at = order[np.searchsorted(known[order, 0], points[:, 0]).clip(max=len(known) - 1)]
        heights, factors, new = heights[at], factors[at], (known[at] != points).any(axis=1)
        heights[new], factors[new] = self._solve(points[new], True)
        return factors, heights

    def _solve(self, points: Array, keep: bool) -> tuple[Array, Array]:
        heights, factors = np.empty(len(points)), np.empty((keep * len(points), self.width, self.width))

        def work(batches: list[slice]) -> None:
            for batch in batches:
                found, heights[batch] = self._factor_batch(points[batch])
                if keep:
                    factors[batch] = found

        share(work, list(slices(len(points), self.batch)))
        return heights, factors
