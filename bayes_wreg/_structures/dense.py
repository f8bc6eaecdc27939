"""The dual form with a kernel: C = K + G⁻¹ for any positive semi-definite k, beside a linear part.

Given w, y is N(Xw, C). So w has the primal posterior with noise covariance C, flat priors included, and the kernel's
curve follows from a = C⁻¹(y − Xμ). A summand with a short feature map joins X instead, which keeps its variances exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import EPS, Array, require_memory, slices
from bayes_wreg._errors import InputError, Rows, warn
from bayes_wreg._gaussian.primal import Primal
from bayes_wreg._gaussian.solution import WORST_CONDITION, RowSolution, Solution, conditioning_faults, squares
from bayes_wreg._linalg.precision import Full, Precision
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._threads import share
from bayes_wreg.kernels import Kernel, _Custom

_LEAST_SHARE = 200 * EPS
"""Below this share of the prior variance, rounding leaves an sd fewer than about two digits."""


def split_kernel(kernel: Kernel, shape: tuple[int, ...]) -> tuple[list[Kernel], Kernel | None]:
    """The summands whose feature maps are short for inputs of this shape, and the sum of the rest."""
    longest = max(64, min(shape[0], 1000))
    finite = [part for part in kernel._summands() if part._n_features(shape[1]) <= longest]
    rest = [part for part in kernel._summands() if part._n_features(shape[1]) > longest]
    return finite, reduce(lambda a, b: a + b, rest) if rest else None


def require_kernel_memory(n_rows: int, matrices: float = 2.0) -> None:
    require_memory(
        matrices * n_rows**2,
        f"A kernel on {n_rows:,} rows",
        "Use a finite basis, such as bw.basis.Gaussian, bw.basis.Fourier or a spline formula: its cost is linear in N.",
    )


def blank_rounding(variance: Array, prior: Array) -> None:
    """Put NaN, with a warning, where a variance is too small a part of the one that it was subtracted from."""
    if (lost := variance < _LEAST_SHARE * prior).any():
        variance[lost] = np.nan
        warn(
            "The curve's sd in ",
            Rows(lost),
            " is so far below the kernel's amplitude that it is lost in rounding, and is given as NaN.",
            cure="Lower the amplitude by moving the trend into a linear part.",
        )


def _matrix(kernel: Kernel, A: Array, B: Array, lower: bool = False) -> Array:
    """k(A, B) in Fortran order, built in cache-sized blocks; if `lower`, only on and below the diagonal."""
    result = np.zeros((len(A), len(B)), order="F")

    def fill(blocks: list[slice]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for columns in blocks:
                first = columns.start if lower else 0
                result[first:, columns] = kernel._matrix(B[columns], A[first:], np).T

    blocks = list(slices(len(B), max(8, 2**16 // max(1, len(A)))))
    if any(isinstance(leaf, _Custom) for leaf in kernel._leaves()):
        fill(blocks)  # A user's callable may not be safe in threads.
    else:
        share(fill, blocks)
    return result


class KernelSolution(RowSolution):
    """`inputs` are the N×P inputs of the kernel, and X is the design of the linear part, which may have no columns."""

    def __init__(
        self,
        kernel: Kernel,
        inputs: Array,
        X: Any,
        y: Array,
        G: Precision,
        H: Precision,
        prior_mean: Array,
        names: Sequence[str],
    ) -> None:
        self.inputs, self.noise_cov, self.n_coefs = inputs, G.inverse(), len(names)
        self.finite, self.kernel = split_kernel(kernel, inputs.shape)
        self.rounding_faults: list[str] = []
        self.matrices = {"prior": H, "noise": G}
        design = self._design(Query(X, {Process.name: inputs}))
        hidden = design.shape[1] - self.n_coefs
        self.linear = Primal(
            design,
            y,
            G if self.kernel is None else self._total_precision(self.kernel),
            H.extended(hidden),
            np.concatenate([prior_mean, np.zeros(hidden)]),
            (*names, *(f"kernel feature {index}" for index in range(hidden))),
        )
        self.rounding_faults += self.linear.rounding_faults

    def _total_precision(self, kernel: Kernel) -> Precision:
        """C⁻¹, by a factorisation in place."""
        require_kernel_memory(len(self.inputs))
        C = _matrix(kernel, self.inputs, self.inputs, lower=True)
        trace = float(C.trace())
        if not np.isfinite(trace):
            raise InputError(
                "The kernel overflows float64 at these inputs.",
                cure="Rescale them, or lower its amplitude.",
                argument="kernel",
            )
        self.noise_cov.add_to(C)
        lower, failed = lapack.dpotrf(C, lower=True, overwrite_a=True)
        if failed:
            raise InputError(
                "K + G⁻¹ is not positive definite in float64, first at ",
                Rows(failed - 1),
                " of those fitted: the "
                "noise is too small beside the kernel's amplitude for inputs so alike. No jitter is added for you.",
                argument="kernel",
                cure="State realistic errors, add Noise(extra_sd=...), or lower the amplitude.",
            )
        precision = Full(lower, inverted=True)
        if trace > WORST_CONDITION * self.noise_cov.least:
            self.rounding_faults += conditioning_faults(**{"kernel-plus-noise": precision})
        return precision

    def _design(self, query: Query) -> Array:
        """The query's rows over the coefficients and the hidden features."""
        X = query.matrix(self.n_coefs)
        inputs = query.inputs.get(Process.name, self.inputs[:0])
        features = [np.pad(part._features(inputs), ((len(X) - len(inputs), 0), (0, 0))) for part in self.finite]
        return np.hstack([X, *features])

    def _curve(self, query: Query) -> Array | None:
        """The inputs at which the query includes the rest of the kernel, if any."""
        inputs = query.inputs.get(Process.name, self.inputs[:0])
        return inputs if self.kernel is not None and len(inputs) else None

    def _blocks(self, count: int) -> Any:
        return slices(count, max(256, 2**22 // len(self.inputs)))

    @cached_property
    def _white_root(self) -> Array:
        return self.linear.G.root(self.linear.factor.right(self.linear.X))

    def _conditioned(self, inputs: Array) -> Array:
        """L⁻¹k(training inputs, inputs), with C = LLᵀ."""
        assert self.kernel is not None and isinstance(self.linear.G, Full)
        cross = _matrix(self.kernel, self.inputs, inputs)
        return lapack.dtrtrs(self.linear.G.lower, cross, lower=True, overwrite_b=True)[0]

    def mean(self, query: Query) -> Array:
        mean = self.linear.mean(Query(self._design(query)))
        if (inputs := self._curve(query)) is not None:
            assert self.kernel is not None
            curve = mean[-len(inputs) :]
            for rows in self._blocks(len(inputs)):
                curve[rows] += np.einsum("n,nm->m", self.dual_coef, _matrix(self.kernel, self.inputs, inputs[rows]))
        return mean

    def variance(self, query: Query) -> Array:
        if (inputs := self._curve(query)) is None:
            return self.linear.variance(Query(self._design(query)))
        assert self.kernel is not None
        root = self.linear.factor.right(self._design(query))
        prior = self.kernel._diagonal(inputs)
        own = prior.copy()
        for rows in self._blocks(len(inputs)):
            white = self._conditioned(inputs[rows])
            own[rows] -= squares(white.T)
            root[-len(inputs) :][rows] -= white.T @ self._white_root
        variance = squares(root)
        variance[-len(inputs) :] += np.maximum(own, 0)
        blank_rounding(variance[-len(inputs) :], prior)
        return variance

    def covariance(self, query: Query) -> Array:
        root = self.linear.factor.right(self._design(query))
        if (inputs := self._curve(query)) is None:
            return root @ root.T
        assert self.kernel is not None
        white, count = self._conditioned(inputs), len(inputs)
        root[-count:] -= white.T @ self._white_root
        own = _matrix(self.kernel, inputs, inputs) - white.T @ white
        np.fill_diagonal(own, np.maximum(own.diagonal(), 0))
        covariance = root @ root.T
        covariance[-count:, -count:] += (own + own.T) / 2
        return covariance

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        if self._curve(query) is None:
            return self.linear.draw(Query(self._design(query)), size, rng)
        require_kernel_memory(len(query.X), 4)
        # A smooth curve's covariance is singular. Pivoted Cholesky stops at its numerical rank, so needs no jitter.
        covariance = self.covariance(query)
        sd = np.sqrt(covariance.diagonal())
        sd[sd == 0] = 1
        factor, order, rank, _ = lapack.dpstrf(covariance / np.outer(sd, sd), lower=True, tol=1e-12)
        root = np.empty((len(sd), rank))
        root[order - 1] = np.tril(factor)[:, :rank]
        return self.mean(query) + sd * (rng.standard_normal((size, rank)) @ root.T)

    @property
    def chi2(self) -> float:
        return self.linear.chi2

    @property
    def log_marginal(self) -> float:
        return self.linear.log_marginal

    @property
    def dual_coef(self) -> Array:
        return self.linear.dual_coef

    def residual_precision(self) -> Array:
        return self.linear.residual_precision()

    def leverage(self) -> Array:
        return self.linear.leverage() if self.kernel is None else self.hat_matrix().diagonal().copy()

    def hat_matrix(self) -> Array:
        if self.kernel is None:
            return self.linear.hat_matrix()
        require_kernel_memory(len(self.inputs), 4)
        return np.eye(len(self.inputs)) - self.noise_cov.times(self.residual_precision())

    def leave_one_out(self) -> tuple[Array, Array]:
        return self.linear.leave_one_out()

    @property
    def gram(self) -> Array | None:
        return self.linear.gram if len(self.linear.names) == self.n_coefs else None

    @property
    def by_log_precision(self) -> Array:
        return self.linear.by_log_precision[: self.n_coefs]

    @cached_property
    def by_variance(self) -> Array:
        return self.linear.by_variance if self.kernel is None else self.by_covariance.diagonal()


class KernelSolver(Solver):
    reads_rows = True

    def __init__(self, problem: Problem, process: Process, form: str) -> None:
        super().__init__(problem)
        self.process, self.form = process, "dual" if form == "auto" else form
        self.is_finite = split_kernel(process.kernel, problem.rows.kernel_inputs.shape)[1] is None
        if not self.is_finite:
            if form == "primal":
                raise InputError(
                    "This kernel has no short feature map, so it has no primal form.",
                    cure='Use form="dual".',
                    argument="form",
                )
            require_kernel_memory(problem.data.n_rows)

    def solve_rows(self, point: Array) -> RowSolution:
        data, values, prior = self.problem.rows, self.problem.split(point), self.problem.coefficients
        G, H = self.problem.likelihood.precision(values), prior.precision(values)
        kernel, names = self.process.at(values), data.design.coef_names
        return KernelSolution(kernel, data.kernel_inputs, data.X, data.y, G, H, prior.mean, names)

    def _gradient(self, point: Array, solution: Solution) -> Array:
        """With short feature maps Φ alone, nothing N×N is built: the derivative by Φ is (aaᵀ − P)Φ = aμᵀ − GXΣ."""
        if not self.is_finite:
            return super()._gradient(point, solution)
        assert isinstance(solution, KernelSolution)
        linear, inputs, values = solution.linear, solution.inputs, self.problem.split(point)
        weighted = linear.G.times(linear.factor.right(linear.X)) @ linear.factor.T.hi.T
        by_features = (np.outer(linear.dual_coef, linear.mu.hi) - weighted)[:, solution.n_coefs :]
        gradient = replace(self.problem, terms=()).gradient(point, solution)
        own = self.process.derivatives(values, lambda kernel: kernel._features(inputs), by_features)
        return np.concatenate([gradient, *(np.ravel(each) for each in own.values())])
