"""A kernel on any inputs: C = K + G⁻¹ is an N×N matrix, and is factored as one.

A summand of the kernel with a short feature map is kept out of K, and joins any random effects as low-rank columns.
That keeps its variances exact, and spares the N×N matrix where all summands have one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._linalg.precision import Full, Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._progress import in_lapack
from bayes_wreg._structures.kernel_matrices import require_kernel_memory
from bayes_wreg._structures.kernel_solution import KernelSolution
from bayes_wreg._structures.kernel_terms import MOST_REMEMBERED, KernelTerms
from bayes_wreg._structures.low_rank import LowRank
from bayes_wreg._structures.structure import Structure, Whitener
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups

_MOST_RECENT = 64


def not_definite(row: int) -> InputError:
    return InputError(
        "K + G⁻¹ is not positive definite in float64, first at ",
        Rows(row),
        " of those fitted: the noise is too small beside the kernel's amplitude for inputs so alike. No jitter is "
        "added for you.",
        argument="kernel",
        cure="State realistic errors, add Noise(extra_sd=...), or lower the amplitude.",
    )


class DenseKernel(Structure):
    """A Gaussian process at the N×P `inputs`, and any random effects."""

    reads_rows = True

    def __init__(self, process: Process, groups: Groups | None, inputs: Array, form: str = "dual") -> None:
        self.process = process
        self.groups = groups
        self.inputs = inputs
        self.form = form
        self.effects = () if groups is None else groups.effects
        self._names = [parameter.name for term in filter(None, (groups, process)) for parameter in term.parameters]
        self._recent: dict[bytes, KernelTerms] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": {}}

    def terms(self, values: Values) -> KernelTerms:
        """At one point. A chain comes back to the same point with other rows, so the recent ones are remembered."""
        key = b"".join(np.asarray(values[name]).tobytes() for name in self._names)
        terms = self._recent.get(key)
        if terms is None:
            values = {name: np.array(values[name]) for name in self._names}  # The caller may overwrite its point.
            terms = KernelTerms(self.process.at(values), self.groups, self.inputs, values)
            if len(self._recent) >= _MOST_RECENT:
                self._recent = {}
            if len(self.inputs) <= MOST_REMEMBERED:
                self._recent[key] = terms
        return terms

    def base(self, terms: KernelTerms, G: Precision) -> Precision:
        """(K + G⁻¹)⁻¹, by a factorisation in place."""
        if terms.rest is None:
            return G
        C = terms.lower_matrix()
        if not np.isfinite(C.trace()):
            raise InputError(
                "The kernel overflows float64 at these inputs.",
                cure="Rescale them, or lower its amplitude.",
                argument="kernel",
            )
        G.inverse().add_to(C)
        with in_lapack(len(C)):
            lower, failed = lapack.dpotrf(C, lower=True, overwrite_a=True)
        if failed:
            raise not_definite(failed - 1)
        return Full(lower, inverted=True)

    def solve(self, problem: Problem, values: Values) -> KernelSolution:
        terms = self.terms(values)
        G = problem.likelihood.precision(values)
        if terms.rest is not None:
            require_kernel_memory(len(self.inputs))
        return KernelSolution(problem, values, terms, G, self.base(terms, G))

    def whitener(self, values: Values, G: Precision) -> Whitener:
        terms = self.terms(values)
        base = self.base(terms, G)
        columns = terms.fitted_columns
        return LowRank(base, columns) if columns.size else base

    def draw_process(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        terms = self.terms(values)
        if not terms.finite:
            return self._draw_rest(terms, size, rng)
        features = terms.features(self.inputs)
        curves = rng.standard_normal((size, features.shape[1])) @ features.T
        return curves if terms.rest is None else curves + self._draw_rest(terms, size, rng)

    def _draw_rest(self, terms: KernelTerms, size: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((size, terms.root.shape[1])) @ terms.root.T
