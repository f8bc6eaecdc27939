"""A Gaussian process at the training inputs, as a square root of K times standard normal variables.

K is usually singular to rounding, so the root comes from its eigenvalues: a Cholesky factor would need jitter.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import EPS, Array, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Values
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg.kernels import Kernel
from bayes_wreg.pymc._compile import with_gradient
from bayes_wreg.pymc._unknowns import tensor

_ROUNDING = np.float64(4 * EPS)
"""Eigenvalues below this share of the largest are rounding errors of zero."""
_MATRICES_HELD = 6.0
"""About how many N×N matrices the density and its gradient need at once."""


def with_process(term: Process, data: Observations, values: Values, fixed: Values, curve: Any) -> Any:
    """`curve` plus the process, as the variable `f`, from a new variable `f_raw`."""
    require_memory(_MATRICES_HELD * data.n_rows**2, f"A kernel on {data.n_rows:,} rows in PyMC", "Use a finite basis.")
    if any(parameter.name not in fixed for parameter in term.parameters):
        process = _times_root(tensor(term.covariance(values, data, pt)), pm.Normal("f_raw", dims="obs"))
    else:
        process = _fixed_process(term.at(fixed), term.fitted)
    return pm.Deterministic("f", curve + process, dims="obs")


def _fixed_process(kernel: Kernel, inputs: Array) -> Any:
    """The process under a kernel with nothing to learn, whose root is computed once."""
    # One root per summand, so that a large one does not round a small one away.
    root = np.hstack([_fixed_root(summand, inputs) for summand in kernel._summands()])
    return pt.dot(root, pm.Normal("f_raw", shape=root.shape[1]))


def _fixed_root(kernel: Kernel, inputs: Array) -> Array:
    """A matrix F with FFᵀ = K: the kernel's features if they are few, and otherwise its scaled eigenvectors."""
    if kernel._n_features(inputs.shape[1]) <= len(inputs):
        return kernel._features(inputs)
    values, vectors = np.linalg.eigh(kernel._matrix(inputs, inputs, np))
    kept = values >= _ROUNDING * values[-1]
    return vectors[:, kept] * np.sqrt(values[kept])


def _spectrum(K: Any) -> tuple[Any, Any]:
    """The square roots s of K's eigenvalues, and its eigenvectors."""
    values, vectors = pt.linalg.eigh(K)
    return pt.sqrt(pt.where(values > _ROUNDING * values[-1], values, 0.0)), vectors


def _times_root(K: Any, z: Any) -> Any:
    """K^½ z with the symmetric root, which unlike the eigenvectors is continuous in K."""

    def value(K: Any, z: Any) -> Any:
        roots, vectors = _spectrum(K)
        return vectors @ (roots * (z @ vectors))

    def pullback(K: Any, z: Any, gradient: Any) -> list[Any]:
        # In the eigenbasis, d(K^½)ᵢⱼ = dKᵢⱼ/(sᵢ + sⱼ). The gradient of eigh would divide by differences of eigenvalues.
        roots, vectors = _spectrum(K)
        rotated_gradient = gradient @ vectors
        sums = roots[:, None] + roots
        by_rotated_K = rotated_gradient[:, None] * (z @ vectors) / pt.where(sums > 0, sums, np.inf)
        return [vectors @ by_rotated_K @ vectors.T, vectors @ (roots * rotated_gradient)]

    return with_gradient(value, pullback, K, z)
