"""The Gaussian posteriors of w at a batch of B points, each held as one triangle.

In a frame's coordinates u, the rows and the prior together are a quadratic form in (u, −1):

    [X y]ᵀ C⁻¹ [X y] + the prior's form = LLᵀ.

The leading block of the lower triangle L is a root of the posterior precision, its last row gives the mean, and its
last pivot is √χ². However a solver reduces its rows to L, all that follows from L is written here.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._gaussian.solution import log_marginal, squares
from bayes_wreg._linalg.stacked import back_substitute, cholesky_each, forward_substitute

_LEAST_PIVOT = 1e-9
"""A squared pivot below this share of its diagonal entry has cancelled too far for the point to have a density."""
_ROUNDINGS = 100
_LIFT = 1e-6
"""The share of its diagonal entry by which χ² is raised in a factorisation, so that its pivot stays positive."""
_FEW_VALUES = 12
"""With over this many coefficients to a value, solving for each value is quicker than inverting the factors."""
_SMALL = 12
"""Below this many coefficients, NumPy inverts a whole batch sooner than LAPACK inverts its triangles one by one."""
_BLOCK = 2**18
"""The entries of the roots of a query's covariances that are held at once."""


@dataclass(frozen=True)
class Constants:
    """What the log marginal likelihood needs beside the triangle.

    Attributes
    ----------
    logdet_rows, logdet_prior
        Of C⁻¹, and of the prior precision H without its flat part.
    logdet_frame
        Of the map from coordinates to w.
    dof
        The rows less the flat coefficients.
    """

    logdet_rows: Any
    logdet_prior: Any
    logdet_frame: float
    dof: int


@dataclass(frozen=True)
class LinearGaussian:
    """`factors` (B, D + 1, D + 1) are the triangles L. `log_marginal` is NaN where it is not reliable."""

    factors: Array
    log_marginal: Array

    @classmethod
    def of_factors(cls, factors: Array, chi2: Array, constants: Constants, is_reliable: Any = True) -> LinearGaussian:
        """From triangles that a QR factorisation or rotations gave."""
        diagonal = np.abs(factors.diagonal(axis1=1, axis2=2)[:, :-1])
        logdet = 2 * (np.log(diagonal).sum(axis=1) - constants.logdet_frame)
        result = log_marginal(logdet, constants.logdet_rows, constants.logdet_prior, chi2, constants.dof)
        return cls(factors, np.where(is_reliable, result, np.nan))

    @classmethod
    def of_forms(cls, forms: Array, constants: Constants, may_fit_exactly: bool = False) -> LinearGaussian:
        """From the quadratic forms, which are given flattened, and are overwritten.

        With `may_fit_exactly`, a χ² that cancels to nothing still leaves a triangle to draw from.
        """
        size = round(forms.shape[1] ** 0.5)
        lift: Any = 0.0
        if may_fit_exactly:
            lift = 1 + _LIFT * forms[:, -1]
            forms[:, -1] += lift
        diagonal = forms[:, :: size + 1].copy("K")
        factors = cholesky_each(forms.reshape(-1, size, size))
        pivots = factors.diagonal(axis1=1, axis2=2) ** 2
        chi2 = pivots[:, -1] - lift
        is_reliable = (pivots > _LEAST_PIVOT * diagonal).all(axis=1)
        if may_fit_exactly:  # Its rounding error must be small beside χ² or beside 1, or a search would climb on that.
            is_reliable &= _ROUNDINGS * EPS * diagonal[:, -1] < np.maximum(chi2, 1.0)
        return cls.of_factors(factors, chi2, constants, is_reliable)

    @classmethod
    def joined(cls, parts: list[LinearGaussian]) -> LinearGaussian:
        """One batch after another."""
        return cls(
            np.concatenate([part.factors for part in parts]), np.concatenate([part.log_marginal for part in parts])
        )

    def second_moment_roots(self) -> Array:
        """(B, D + 1, D + 1): R with RRᵀ = E[(−u, 1)(−u, 1)ᵀ]. The gradient comes from these."""
        factors = np.where(np.isnan(self.log_marginal)[:, None, None], np.eye(self.factors.shape[1]), self.factors)
        factors[:, -1, -1] = 1.0
        return np.linalg.inv(factors.mT)


def mean_coordinates(factors: Array) -> Array:
    """(B, D)."""
    return back_substitute(factors[:, :-1, :-1], factors[:, -1, :-1])


def draw_coordinates(factors: Array, rng: np.random.Generator, which: Array | None = None, spread: Any = 1.0) -> Array:
    """One draw of u from each of the posteriors, or from those at `which`. A `spread` of 0 gives the mean."""
    whitened_mean = factors[slice(None) if which is None else which, -1, :-1]
    whitened = whitened_mean + spread * rng.standard_normal(whitened_mean.shape)
    return back_substitute(factors[:, :-1, :-1], whitened, which)


class Gaussians:
    """The `Components` of the M values origin + matrix @ u.

    `matrix` is (M, D) and `origin` is (M,), or both have a leading axis, with an entry for each of the B `factors`.
    """

    def __init__(self, factors: Array, matrix: Array, origin: Array) -> None:
        self.factors = factors
        self.matrix = matrix
        self.origin = origin
        self._is_shared = matrix.ndim == 2

    @cached_property
    def _inverse(self) -> Array:
        lower = self.factors[:, :-1, :-1]
        if lower.shape[1] < _SMALL:
            return np.linalg.inv(lower)
        return np.array([lapack.dtrtri(triangle, lower=True)[0] for triangle in lower])

    def _values(self, coordinates: Array, which: Any = slice(None)) -> Array:
        if self._is_shared:
            return self.origin + coordinates @ self.matrix.T
        return self.origin[which] + np.vecdot(self.matrix[which], coordinates[:, None])

    def _roots(self, which: Any) -> Array:
        """Of the covariances, (…, M, D)."""
        return (self.matrix if self._is_shared else self.matrix[which]) @ self._inverse[which].mT

    def mean(self) -> Array:
        return self._values(mean_coordinates(self.factors))

    def variance(self) -> Array:
        n_values, n_coefs = self.matrix.shape[-2:]
        if self._is_shared and 0 < _FEW_VALUES * n_values < n_coefs:
            lower = self.factors[:, :-1, :-1]
            return np.column_stack([squares(forward_substitute(lower, row)) for row in self.matrix])
        variance = np.empty((len(self.factors), n_values))
        for part in slices(len(variance), _BLOCK // max(1, n_values * n_coefs)):
            variance[part] = squares(self._roots(part))
        return variance

    def covariance(self, weights: Array) -> Array:
        if self._is_shared and self.matrix.size:
            stacked = (np.sqrt(weights)[:, None, None] * self._inverse).reshape(-1, self.matrix.shape[1])
            root = self.matrix @ np.transpose(np.linalg.qr(stacked, mode="r"))
            return root @ root.T
        used = np.flatnonzero(weights)
        roots = self._roots(used)
        return np.tensordot(weights[used, None, None] * roots, roots, ([0, 2], [0, 2]))

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        return self._values(draw_coordinates(self.factors, rng, which), which)
