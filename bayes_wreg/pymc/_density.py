"""The marginal likelihood of a regression, with the coefficients integrated out, in plain PyTensor.

Write w = mean + root·u, where u is standard normal or flat, and whiten the rows. Then y − X·mean becomes r = Z u + e
with e standard normal, and all that follows is least squares. QR does it without squaring the condition number, and
χ² comes from the residuals.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters

from bayes_wreg._common import LOG_2PI, Array
from bayes_wreg.pymc._compile import with_gradient

_HALF_LOG_2PI = np.float64(0.5 * LOG_2PI)


def cholesky(matrix: Any) -> Any:
    """The lower Cholesky factor, which is NaN if the matrix is not positive definite."""
    return pt.linalg.cholesky(matrix, lower=True)


def _solve(triangle: Any, right: Any, *, lower: bool) -> Any:
    return pt.linalg.solve_triangular(triangle, right, lower=lower, check_finite=False, b_ndim=right.ndim)


def _log_det(triangle: Any) -> Any:
    return pt.log(pt.abs(pt.diagonal(triangle))).sum()


def _qr(top: Any, bottom: Any) -> tuple[Any, Any, Any]:
    """The QR factorisation of one matrix stacked on another. Returns the top of Q, the bottom of Q, and R."""
    # The parts are written into zeros, since Numba takes ten times as long to compile a concatenation.
    n = top.shape[0]
    stacked = pt.zeros((n + bottom.shape[0], top.shape[1]), dtype="float64")
    stacked = pt.set_subtensor(stacked[:n], top)
    stacked = pt.set_subtensor(stacked[n:], bottom)
    Q, R = pt.linalg.qr(stacked, mode="economic")
    return Q[:n], Q[n:], R


def _root_with_identity(Z: Any) -> Any:
    """A lower triangle L with LLᵀ = I + ZZᵀ."""

    def value(Z: Any) -> Any:
        return _qr(Z.T, pt.eye(Z.shape[0]))[2].T

    def pullback(Z: Any, gradient: Any) -> list[Any]:
        # PyTensor 2 fails to differentiate QR where the shape is not known in advance, as that of pm.Data is not.
        Q, _, R = _qr(Z.T, pt.eye(Z.shape[0]))
        product = R @ gradient
        symmetric = pt.tril(product) + pt.tril(product, -1).T
        return [_solve(R, symmetric @ Q.T, lower=False)]

    return with_gradient(value, pullback, Z)


def _with_prior(Z: Any, flat: Array) -> tuple[Any, Any, Any]:
    """QR of Z above a row for each proper prior. RᵀR is the precision of u given r, and R⁻¹Qᵀr its mean."""
    return _qr(Z, np.eye(len(flat))[~flat])


def _log_integral(Z: Any, r: Any, flat: Array) -> Any:
    """The log of the integral over u, without its powers of 2π.

    That is −log det R − χ²/2, where χ² = |r − Z û|² + |û|² at the posterior mean û. The second term leaves out the
    flat entries.
    """

    def value(Z: Any, r: Any) -> Any:
        Q, Q_prior, R = _with_prior(Z, flat)
        projected = r @ Q
        chi2 = pt.sum((r - Q @ projected) ** 2) + pt.sum((Q_prior @ projected) ** 2)
        return -_log_det(R) - 0.5 * chi2

    def pullback(Z: Any, r: Any, gradient: Any) -> list[Any]:
        # This takes far fewer operations than differentiating QR itself, both to compile and to run.
        Q, _, R = _with_prior(Z, flat)
        pseudoinverse = _solve(R, Q.T, lower=False)
        residual = r - Q @ (r @ Q)
        by_Z = residual[:, None] * (pseudoinverse @ r) - pseudoinverse.T
        return [gradient * by_Z, -gradient * residual]

    return with_gradient(value, pullback, Z, r)


@dataclass(frozen=True, eq=False)
class Layout:
    """What is known of a regression before any value is.

    Attributes:
        flat: The mask of coefficients with a flat prior.
        n_rows: The number of rows when the variable was made.
        drops_rows: Whether an infinite variance marks a row that counts for nothing, as opposed to an overflow.
        dim: The model's name for the coefficients' axis.
    """

    flat: Array
    n_rows: int
    drops_rows: bool
    dim: str


class Whitened:
    """One regression as r = Z u + e.

    `noise` is (N,) variances or an (N, N) covariance. `root` is the (D,) prior sds or a (D, D) matrix with
    root·rootᵀ the prior covariance; for a flat coefficient it is as in the identity.

    Attributes:
        log_scale: ½ log det(2π · noise), the normalising constant of the rows' density.
    """

    def __init__(self, layout: Layout, y: Any, X: Any, noise: Any, mean: Any, root: Any) -> None:
        self.layout = layout
        # pm.Data may have been given other rows since the variable was made.
        self.n_rows = len(y.get_value(borrow=True)) if hasattr(y, "get_value") else layout.n_rows

        Z = X * root if root.ndim == 1 else X @ root
        r = y - X @ mean
        if noise.ndim == 2:
            factor = cholesky(noise)
            self.Z = _solve(factor, Z, lower=True)
            self.r = _solve(factor, r, lower=True)
            self.log_scale = _log_det(factor) + _HALF_LOG_2PI * y.shape[0]
        else:
            counted = ~pt.isinf(noise) if layout.drops_rows else np.True_
            variance = pt.where(counted, noise, 1.0)
            weight = counted / pt.sqrt(variance)
            self.Z = Z * weight[:, None]
            self.r = r * weight
            self.log_scale = pt.sum(counted * (0.5 * pt.log(variance) + _HALF_LOG_2PI))
            if layout.drops_rows:  # A regression in which no row counts is invalid.
                self.log_scale = pt.where(pt.any(counted), self.log_scale, np.nan)

    @property
    def is_wide(self) -> bool:
        """Whether the dual, an N×N system, is the smaller one."""
        return self.n_rows < int(np.count_nonzero(~self.layout.flat))

    def log_density(self) -> Any:
        """The log marginal likelihood, log p(y). A flat coefficient has prior density 1, as `pm.Flat` does."""
        flat = self.layout.flat
        Z = self.Z
        r = self.r
        log_scale = self.log_scale

        if self.is_wide:
            # The columns Zₚ with a proper prior join the noise, whose covariance becomes I + Zₚ Zₚᵀ. After whitening
            # by that, only the flat coefficients are left to integrate.
            factor = _root_with_identity(Z[:, np.flatnonzero(~flat)])
            Z = _solve(factor, Z[:, np.flatnonzero(flat)], lower=True)
            r = _solve(factor, r, lower=True)
            log_scale = log_scale + _log_det(factor)
            flat = flat[flat]

        integral = _log_integral(Z, r, flat) if len(flat) else -0.5 * pt.sum(r**2)
        density = integral - log_scale + _HALF_LOG_2PI * np.count_nonzero(flat)
        return check_parameters(density, ~pt.isnan(density), msg="the noise and prior are positive (definite)")
