"""A polynomial through a pilot run's log densities, which spares a sampler most of its solves.

With many rows the log density is close to a quadratic, and a polynomial of low degree matches it far below the draws'
Monte Carlo error. That is tested twice: each pilot point must be predicted from the others, and the outermost points of
each later batch are also solved. Points beyond the pilot's reach are always solved.
"""

from __future__ import annotations

import math
from itertools import accumulate, combinations_with_replacement

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._inference.marginal import Marginal

_TYPICAL_ERROR, _WORST_ERROR = 1e-4, 1e-3
"""In the log density. Below the pilot's median density they widen, as the density's fourth root falls."""
_FITTED, _TRUSTED = 0.99, 0.97
"""The shares of the pilot, from the centre outward, that the polynomial is fitted to and that it is used among."""
_HIGHEST_DEGREE, _FURTHER_POWERS, _MOST_TERMS = 6, 4, 400
_SPOT_CHECKS = 16


class Interpolant:
    """Call it as the `density` that it stands for. `centre` and `root` are of a Gaussian like the posterior."""

    def __init__(self, density: Marginal, centre: Array, root: Array, degree: int) -> None:
        self._density, self._centre, self._degree = density, centre, degree
        self._whitener, self._sd = np.linalg.inv(root), np.linalg.norm(root, axis=1)
        self._reach, self._median, self._coefficients = 0.0, 0.0, np.empty(0)

    @classmethod
    def through(cls, density: Marginal, u: Array, found: Array, centre: Array, root: Array) -> Interpolant | None:
        """From the log densities `found` at the pilot's points u. None unless it is accurate."""
        size, most = len(centre), min(len(u) / 3, _MOST_TERMS)
        for degree in range(_HIGHEST_DEGREE, 1, -1):
            if math.comb(size + degree, size) + _FURTHER_POWERS * size <= most:
                interpolant = cls(density, centre, root, degree)
                return interpolant if interpolant._fit(u, found) else None
        return None

    def _radii(self, u: Array) -> Array:
        return np.linalg.norm((u - self._centre) @ self._whitener.T, axis=1)

    def _terms(self, u: Array) -> Array:
        """(terms, B): all monomials up to the degree, and further powers of each coordinate, for its own skew."""
        away = (u - self._centre).T / self._reach
        white, single = self._whitener @ away, away / self._sd[:, None]
        monomials: dict[tuple[int, ...], Array] = {(): np.ones(len(u))}
        for degree in range(1, self._degree + 1):
            for factors in combinations_with_replacement(range(len(white)), degree):
                monomials[factors] = monomials[factors[:-1]] * white[factors[-1]]
        powers = list(accumulate([single] * (self._degree + _FURTHER_POWERS), np.multiply))[self._degree :]
        return np.concatenate([list(monomials.values()), *powers])

    def _weights(self, log_density: Array) -> Array:
        return np.exp(np.minimum(log_density - self._median, 0) / 4)

    def _fit(self, u: Array, found: Array) -> bool:
        """Weighted least squares, and whether its leave-one-out errors are small enough."""
        radii = self._radii(u)
        outermost, self._reach = np.quantile(radii, [_FITTED, _TRUSTED])
        u, found, radii = (each[radii <= outermost] for each in (u, found, radii))
        if not np.isfinite(found).all():
            return False
        self._median = float(np.median(found))
        weights = self._weights(found)
        terms, values = self._terms(u) * weights, (found - self._median) * weights
        try:
            inverse = np.linalg.inv(np.linalg.cholesky(terms @ terms.T))
        except np.linalg.LinAlgError:
            return False
        basis = inverse @ terms
        self._coefficients = (basis @ values) @ inverse
        errors = ((values - self._coefficients @ terms) / (1 - np.sum(basis**2, axis=0)))[radii <= self._reach]
        return bool(np.mean(errors**2) < _TYPICAL_ERROR**2 and np.abs(errors).max() < _WORST_ERROR)

    def __call__(self, u: Array) -> Array:
        radii, result = self._radii(u), np.empty(len(u))
        inside, outside = np.flatnonzero(radii <= self._reach), np.flatnonzero(~(radii <= self._reach))
        for part in slices(len(inside), 1024):  # A part's terms stay in the cache.
            result[inside[part]] = self._median + self._coefficients @ self._terms(u[inside[part]])
        checked = inside[np.argsort(radii[inside])[-_SPOT_CHECKS:]]
        solved, guessed = np.r_[checked, outside], result[checked]
        result[solved] = self._density(u[solved])
        errors = (result[checked] - guessed) * self._weights(np.maximum(result[checked], guessed))
        return result if (np.abs(errors) < _WORST_ERROR).all() else self._density(u)
