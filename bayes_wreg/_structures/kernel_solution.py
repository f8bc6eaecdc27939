"""The posterior at one point, of a linear part beside a kernel and any random effects.

The low-rank columns join X, with standard normal priors. Given all their coefficients v, y is N(Xv, C), where
C = K + G⁻¹ holds the rest of the kernel. So v has the primal posterior with the noise covariance C, flat priors
included, and the kernel's curve follows from a = C⁻¹(y − Xμ).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._errors import Rows, warn
from bayes_wreg._gaussian.primal import Primal
from bayes_wreg._gaussian.solution import WORST_CONDITION, RowSolution, conditioning_faults, squares
from bayes_wreg._gaussian.wrapped import Wrapped
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.kernel_matrices import kernel_matrix, require_kernel_memory, singular_root
from bayes_wreg._structures.kernel_terms import KernelTerms, split_kernel
from bayes_wreg.kernels import Kernel

_LEAST_SHARE = 200 * EPS
"""Below this share of the prior variance, rounding leaves an sd fewer than about two digits."""
_BLOCK = 2**22
"""The entries of k(fitted inputs, new inputs) that are held at once."""


class KernelSolution(Wrapped):
    """`inner` is the posterior of v. G is the noise's precision, and `base` is C⁻¹."""

    inner: Primal

    def __init__(self, problem: Problem, values: Values, terms: KernelTerms, G: Precision, base: Precision) -> None:
        data = problem.rows
        prior = problem.coefficients
        H = prior.precision(values)
        columns = terms.fitted_columns
        n_hidden = columns.shape[1]
        names = (*data.design.coef_names, *(f"kernel feature or effect {index}" for index in range(n_hidden)))
        prior_mean = np.concatenate([prior.mean, np.zeros(n_hidden)])
        super().__init__(
            Primal(np.hstack([data.dense_X, columns]), data.y, base, H.extended(n_hidden), prior_mean, names)
        )

        self.terms = terms
        self.kernel = terms.rest
        self.n_coefs = len(prior.mean)
        self.noise_cov = G.inverse()
        self.has_exact_rows = problem.likelihood.has_exact_rows
        self.matrices = {"prior": H, "noise": G}
        self.rounding_faults = [*self._kernel_faults(), *self.inner.rounding_faults]

    def _kernel_faults(self) -> list[str]:
        """The trace of K bounds the condition number of C, which spares its estimate in most fits."""
        if self.kernel is None:
            return []
        if self.kernel._diagonal(self.terms.inputs).sum() <= WORST_CONDITION * self.noise_cov.least:
            return []
        return conditioning_faults(**{"kernel-plus-noise": self.inner.G})

    def _blank_rounding(self, variance: Array, prior: Array) -> None:
        """Put NaN, with a warning, where a variance is too small a part of the one that it was subtracted from."""
        is_lost = variance < _LEAST_SHARE * prior
        if self.has_exact_rows:  # There it is zero.
            variance[is_lost] = 0.0
        elif is_lost.any():
            variance[is_lost] = np.nan
            warn(
                "The curve's sd in ",
                Rows(is_lost),
                " is so far below the kernel's amplitude that it is lost in rounding, and is given as NaN.",
                cure="Lower the amplitude by moving the trend into a linear part.",
            )

    # A query's values are its columns times v, plus the rest of the kernel, plus the effects of unseen levels.

    def _located(self, query: Query) -> tuple[Query, Array | None, Array]:
        """The query over v; the inputs at which its last values include the rest of the kernel; and unseen columns."""
        X = query.matrix(self.n_coefs)
        hidden, unseen = self.terms.columns(query, len(X))
        inputs = self.terms.process_inputs(query)
        has_kernel = self.terms.rest_asked(query) is not None
        return Query(np.hstack([X, hidden])), inputs if has_kernel else None, unseen

    def mean(self, query: Query) -> Array:
        linear, inputs, _ = self._located(query)
        return self.inner.mean(linear) if inputs is None else self._mean(query, linear, inputs)

    def variance(self, query: Query) -> Array:
        linear, inputs, unseen = self._located(query)
        variance = self.inner.variance(linear) if inputs is None else self._variance(query, linear, inputs)
        return variance + squares(unseen)

    def covariance(self, query: Query) -> Array:
        linear, inputs, unseen = self._located(query)
        covariance = self.inner.covariance(linear) if inputs is None else self._covariance(query, linear, inputs)
        return covariance + unseen @ unseen.T if unseen.size else covariance

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        linear, inputs, unseen = self._located(query)
        draws = self.inner.draw(linear, size, rng) if inputs is None else self._draw(query, linear, inputs, size, rng)
        return draws + rng.standard_normal((size, unseen.shape[1])) @ unseen.T

    # The same for values that include the rest of the kernel.

    def _blocks(self, count: int) -> Iterator[slice]:
        return slices(count, max(256, _BLOCK // len(self.terms.inputs)))

    def _asked(self, query: Query) -> Kernel:
        kernel = self.terms.rest_asked(query)
        assert kernel is not None
        return kernel

    def _cross(self, query: Query, inputs: Array) -> Array:
        """k(fitted inputs, inputs)."""
        return kernel_matrix(self._asked(query), self.terms.inputs, inputs)

    @cached_property
    def _whitened_root(self) -> Array:
        """L⁻¹XT, where C = LLᵀ and TTᵀ is the covariance of v."""
        return self.inner.G.root(self.inner.factor.right(self.inner.X))

    def _mean(self, query: Query, linear: Query, inputs: Array) -> Array:
        mean = self.inner.mean(linear)
        with_kernel = mean[-len(inputs) :]
        for rows in self._blocks(len(inputs)):
            with_kernel[rows] += np.einsum("n,nm->m", self.dual_coef, self._cross(query, inputs[rows]))
        return mean

    def _variance(self, query: Query, linear: Query, inputs: Array) -> Array:
        root = self.inner.factor.right(linear.X)
        prior = self._asked(query)._diagonal(inputs)
        given_v = prior.copy()
        for rows in self._blocks(len(inputs)):
            whitened = self.inner.G.root(self._cross(query, inputs[rows]))
            given_v[rows] -= squares(whitened.T)
            root[-len(inputs) :][rows] -= whitened.T @ self._whitened_root

        variance = squares(root)
        variance[-len(inputs) :] += np.maximum(given_v, 0)
        self._blank_rounding(variance[-len(inputs) :], prior)
        return variance

    def _covariance(self, query: Query, linear: Query, inputs: Array) -> Array:
        last = slice(-len(inputs), None)
        whitened = self.inner.G.root(self._cross(query, inputs))
        given_v = kernel_matrix(self._asked(query), inputs, inputs) - whitened.T @ whitened
        np.fill_diagonal(given_v, np.maximum(given_v.diagonal(), 0))

        root = self.inner.factor.right(linear.X)
        root[last] -= whitened.T @ self._whitened_root
        covariance = root @ root.T
        covariance[last, last] += (given_v + given_v.T) / 2
        return covariance

    def _draw(self, query: Query, linear: Query, inputs: Array, size: int, rng: np.random.Generator) -> Array:
        require_kernel_memory(len(linear.X), 4)
        root = singular_root(self._covariance(query, linear, inputs))
        return self._mean(query, linear, inputs) + rng.standard_normal((size, root.shape[1])) @ root.T

    # The fitted rows.

    def leverage(self) -> Array:
        return self.inner.leverage() if self.kernel is None else self.hat_matrix().diagonal().copy()

    def hat_matrix(self) -> Array:
        if self.kernel is None:
            return self.inner.hat_matrix()
        n_rows = len(self.terms.inputs)
        require_kernel_memory(n_rows, 4)
        return np.eye(n_rows) - self.noise_cov.times(self.residual_precision())

    def leave_levels_out(self, codes: Array, name: str) -> Array:
        require_kernel_memory(len(codes), 5)
        return RowSolution.leave_levels_out(self, codes, name)

    @property
    def gram(self) -> Array | None:
        return self.inner.gram if len(self.inner.names) == self.n_coefs else None

    # The derivatives of the log marginal likelihood.

    @property
    def by_log_precision(self) -> Array:
        return self.inner.by_log_precision[: self.n_coefs]

    @property
    def by_columns(self) -> Array:
        return self.inner.by_columns[: self.n_coefs]

    @cached_property
    def by_variance(self) -> Array:
        return self.inner.by_variance if self.kernel is None else self.by_covariance.diagonal()

    @property
    def effect_moments(self) -> list[Array]:
        """See `ByEffects`."""
        groups = self.terms.groups
        assert groups is not None
        root = np.column_stack([self.inner.mu.hi, self.inner.factor.T.hi])  # Of the second moment of v.
        return groups.moments(root[-groups.n_effects :])

    def kernel_changes(self, kernels: Sequence[Kernel]) -> Array:
        """See `ByKernel`. With short feature maps alone, nothing N×N is built."""
        inputs = self.terms.inputs
        if self.kernel is None:
            return self._feature_changes(kernels, self.inner.by_columns)
        return np.array([np.vdot(self.by_covariance, kernel._matrix(inputs, inputs, np).imag) for kernel in kernels])

    def _feature_changes(self, kernels: Sequence[Kernel], by_columns: Array) -> Array:
        """The part of `kernel_changes` that the finite summands make."""
        inputs = self.terms.inputs
        changes = []
        for kernel in kernels:
            features = np.hstack([summand._features(inputs) for summand in split_kernel(kernel, inputs.shape)[0]])
            changes.append(np.vdot(by_columns[self.n_coefs :][: features.shape[1]].T, features.imag))
        return np.array(changes)
