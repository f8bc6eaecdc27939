"""A polynomial through a pilot run's log densities, which spares a sampler most of its solves.

With many rows the log density is close to a quadratic, and a polynomial of low degree matches it far below the draws'
Monte Carlo error. That is tested twice: each pilot point must be predicted from the others, and the outermost points of
each later batch are also solved. Points further out than the pilot went are always solved.
"""

from __future__ import annotations

import math
from itertools import accumulate, combinations_with_replacement

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._inference.marginal import Marginal

_RMS_ERROR = 1e-4
_LARGEST_ERROR = 1e-3
"""The errors that are allowed in the log density, once they are multiplied by `_error_weights`."""
_FITTED_SHARE = 0.99
_TRUSTED_SHARE = 0.97
"""The shares of the pilot, from the centre outward, that the polynomial is fitted to and that it is used among."""
_HIGHEST_DEGREE = 6
_FURTHER_POWERS = 4
"""Each coordinate has this many powers of its own beyond the degree, for the skew of its marginal."""
_MOST_TERMS = 400
_POINTS_PER_TERM = 3
_SPOT_CHECKS = 16
_POINTS_IN_CACHE = 1024


class Interpolant:
    """Build it with `through`, and call it in place of the density that it stands for."""

    def __init__(self, density: Marginal, centre: Array, root: Array, degree: int) -> None:
        self._density = density
        self._centre = centre
        self._degree = degree
        self._whitener = np.linalg.inv(root)
        self._sds = np.linalg.norm(root, axis=1)

        # `_fit` sets these.
        self._trusted_radius = 0.0
        self._median_log_density = 0.0
        self._coefficients = np.empty(0)

    @classmethod
    def through(
        cls, density: Marginal, u: Array, log_densities: Array, centre: Array, root: Array
    ) -> Interpolant | None:
        """The polynomial of the highest degree that the pilot's points u can support; or None if it is not accurate.

        `centre` and `root` are the mean and a root of the covariance of a Gaussian that is roughly the posterior.
        """
        size = len(centre)
        most_terms = min(len(u) / _POINTS_PER_TERM, _MOST_TERMS)
        for degree in range(_HIGHEST_DEGREE, 1, -1):
            n_terms = math.comb(size + degree, size) + _FURTHER_POWERS * size
            if n_terms <= most_terms:
                interpolant = cls(density, centre, root, degree)
                is_accurate = interpolant._fit(u, log_densities)
                return interpolant if is_accurate else None
        return None

    def __call__(self, u: Array) -> Array:
        """The log density at each point. If a spot check fails, every point is solved."""
        radii = self._radii(u)
        is_inside = radii <= self._trusted_radius
        inside = np.flatnonzero(is_inside)

        log_densities = np.empty(len(u))
        for part in slices(len(inside), _POINTS_IN_CACHE):
            rows = inside[part]
            log_densities[rows] = self._median_log_density + self._coefficients @ self._terms(u[rows])

        checked = inside[np.argsort(radii[inside])[-_SPOT_CHECKS:]]
        predicted = log_densities[checked]
        solved = np.r_[checked, np.flatnonzero(~is_inside)]
        log_densities[solved] = self._density(u[solved])

        exact = log_densities[checked]
        errors = (exact - predicted) * self._error_weights(np.maximum(exact, predicted))
        return log_densities if (np.abs(errors) < _LARGEST_ERROR).all() else self._density(u)

    def _fit(self, u: Array, log_densities: Array) -> bool:
        """Fit by weighted least squares, and say whether the leave-one-out errors are small enough."""
        radii = self._radii(u)
        fitted_radius, self._trusted_radius = np.quantile(radii, [_FITTED_SHARE, _TRUSTED_SHARE])
        is_fitted = radii <= fitted_radius
        u = u[is_fitted]
        log_densities = log_densities[is_fitted]
        if not np.isfinite(log_densities).all():
            return False

        self._median_log_density = float(np.median(log_densities))
        weights = self._error_weights(log_densities)
        terms = self._terms(u) * weights
        targets = (log_densities - self._median_log_density) * weights
        try:
            inverse_factor = np.linalg.inv(np.linalg.cholesky(terms @ terms.T))
        except np.linalg.LinAlgError:
            return False
        orthonormal_terms = inverse_factor @ terms
        self._coefficients = (orthonormal_terms @ targets) @ inverse_factor

        leverages = np.sum(orthonormal_terms**2, axis=0)
        leave_one_out_errors = (targets - self._coefficients @ terms) / (1 - leverages)
        errors = leave_one_out_errors[radii[is_fitted] <= self._trusted_radius]
        return bool(np.mean(errors**2) < _RMS_ERROR**2 and np.abs(errors).max() < _LARGEST_ERROR)

    def _radii(self, u: Array) -> Array:
        """The Mahalanobis distance of each point from the centre."""
        return np.linalg.norm((u - self._centre) @ self._whitener.T, axis=1)

    def _terms(self, u: Array) -> Array:
        """(terms, B): all monomials of the whitened point up to the degree, and further powers of each coordinate."""
        offsets = (u - self._centre).T / self._trusted_radius
        whitened = self._whitener @ offsets
        monomials: dict[tuple[int, ...], Array] = {(): np.ones(len(u))}
        for degree in range(1, self._degree + 1):
            for axes in combinations_with_replacement(range(len(whitened)), degree):
                monomials[axes] = monomials[axes[:-1]] * whitened[axes[-1]]

        standardised = offsets / self._sds[:, None]
        powers = list(accumulate([standardised] * (self._degree + _FURTHER_POWERS), np.multiply))
        return np.concatenate([list(monomials.values()), *powers[self._degree :]])

    def _error_weights(self, log_densities: Array) -> Array:
        """1 above the pilot's median density. Below it errors matter less, and count by the density's fourth root."""
        return np.exp(np.minimum(log_densities - self._median_log_density, 0) / 4)
