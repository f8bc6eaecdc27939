"""Correlation matrices as hyperparameters, with the prior of Lewandowski, Kurowicka and Joe.

A k×k correlation matrix is set by its partial correlations: that of columns i < j, given the columns before i. Each
can lie anywhere in (−1, 1) whatever the others are, so their inverse hyperbolic tangents are free coordinates. Under
the LKJ prior they are independent, and each is a symmetric beta variable moved to (−1, 1).

Random effects correlate only within a block of columns, so the matrix is block diagonal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import betaln

from bayes_wreg._common import COMPLEX_STEP, EPS, Array
from bayes_wreg._priors.families import Prior
from bayes_wreg._priors.parameter import Differentiated, Parameter

_NEARLY_ONE = 1 - 1e-16
"""The largest float below 1, whose inverse hyperbolic tangent is finite."""


@dataclass(frozen=True)
class LKJ(Prior):
    """A prior on a correlation matrix, with density proportional to det(corr)^(eta − 1). Only `group_corr` takes it.

    Parameters
    ----------
    eta
        1 is uniform over correlation matrices, and a larger value favours weak correlations.

    Examples
    --------
    >>> bw.Model("y ~ x + (x | lab)", group_corr=bw.LKJ(2))
    Model('y ~ x + (x | lab)', group_corr=LKJ(eta=2.0))
    """

    eta: float = 1.0
    _positive = False
    _of_correlations = True


def pairs(blocks: Sequence[range]) -> list[tuple[int, int]]:
    """The entries above the diagonal that lie within a block, row by row."""
    return [pair for block in blocks for pair in combinations(block, 2)]


def correlation_root(values: Array, blocks: Sequence[range]) -> Array:
    """The lower Cholesky factor (…, k, k) of the matrix with `values` at `pairs`, which may be complex.

    A pivot that is lost in the rounding of the values is taken at that rounding, so the factor can be inverted.
    """
    size = blocks[-1].stop
    position = {pair: index for index, pair in enumerate(pairs(blocks))}
    root = np.zeros((*values.shape[:-1], size, size), values.dtype)
    for block in blocks:
        for j in block:
            for i in range(block.start, j):
                explained = (root[..., i, :i] * root[..., j, :i]).sum(axis=-1)
                root[..., j, i] = (values[..., position[i, j]] - explained) / root[..., i, i]
            pivot = 1 - (root[..., j, :j] ** 2).sum(axis=-1)
            root[..., j, j] = np.sqrt(np.where(pivot.real < EPS, EPS, pivot))
    return root


def correlation_factor(root: Array) -> Array:
    """A factor of the correlation matrix of the covariance `root` · `root`ᵀ."""
    return root / np.linalg.norm(root, axis=1, keepdims=True).clip(np.finfo(float).tiny)


def correlations_of(root: Array, blocks: Sequence[range]) -> Array:
    """The correlations at `pairs`, of the covariance `root` · `root`ᵀ."""
    factor = correlation_factor(root)
    return np.array([factor[i] @ factor[j] for i, j in pairs(blocks)]).clip(-1, 1)


def _log_sech2(u: Array) -> Array:
    """log(1 − tanh² u), in a form that neither overflows nor cancels at large |u|."""
    size = np.where(u.real < 0, -u, u)
    return 2 * (math.log(2) - size - np.log(1 + np.exp(-2 * size)))


@dataclass(frozen=True, eq=False)
class Correlations(Parameter):
    """The correlations of a grouping's random effects, in the order of `pairs(blocks)`.

    The coordinate u of entry (i, j) gives tanh(u + origin) as the partial correlation of columns i and j.
    """

    blocks: tuple[range, ...] = field(default=(), kw_only=True)
    origin: Any = field(default=0.0, kw_only=True)

    @property
    def eta(self) -> float:
        assert isinstance(self.priors[0], LKJ)
        return self.priors[0].eta

    @property
    def _half_columns_left(self) -> Array:
        """(m − 1)/2 for each entry (i, j), where m columns of its block follow i."""
        return np.array([block.stop - i - 2 for block in self.blocks for i, _ in combinations(block, 2)]) / 2

    @property
    def _beta_shapes(self) -> Array:
        """For each entry, the a for which its partial correlation is 2·Beta(a, a) − 1 under the prior."""
        return self.eta + self._half_columns_left

    def values(self, u: Array) -> Array:
        """Build the Cholesky factor, whose rows have unit length, and take the products of its rows.

        A partial correlation is the share that an entry takes of the length that its row has left.
        """
        u = u + self.origin
        partial = np.tanh(u)
        complement = np.exp(_log_sech2(u) / 2)  # √(1 − partial²)
        correlations = np.empty_like(u)

        entry = 0
        for size in map(len, self.blocks):
            root = np.zeros((*u.shape[:-1], size, size), u.dtype)
            length_left = np.ones((*u.shape[:-1], size), u.dtype)
            for i, j in combinations(range(size), 2):
                root[..., i, i] = length_left[..., i]
                root[..., j, i] = partial[..., entry] * length_left[..., j]
                length_left[..., j] *= complement[..., entry]
                correlations[..., entry] = (root[..., i, :] * root[..., j, :]).sum(axis=-1)
                entry += 1
        return correlations

    def coordinates(self, values: Array) -> Array:
        """For a partial correlation ρ, artanh ρ = arsinh(ρ / √(1 − ρ²)). The second form stays accurate near ±1."""
        root = correlation_root(values, self.blocks)
        ratios = [root[..., j, i] / np.linalg.norm(root[..., j, i + 1 :], axis=-1) for i, j in pairs(self.blocks)]
        return np.arcsinh(np.stack(ratios, axis=-1)) - self.origin

    def log_jacobian(self, u: Array) -> Array:
        return _log_sech2(u + self.origin) @ (1 + self._half_columns_left)

    def log_prior(self, values: Array) -> Array:
        """(η − 1) log det(corr), plus the log of the normalising constant."""
        shapes = self._beta_shapes
        constant = -np.sum(betaln(shapes, shapes) + (2 * shapes - 1) * math.log(2))
        if self.eta == 1:
            return constant + 0 * values[..., 0]
        pivots = np.diagonal(correlation_root(values, self.blocks), axis1=-2, axis2=-1)
        return constant + 2 * (self.eta - 1) * np.log(pivots).sum(axis=-1)

    def differentiated(self, u: Array, jacobian: bool) -> Differentiated:
        """A correlation depends on several coordinates, so each takes a complex step of its own."""
        stepped = u[:, None] + 1j * COMPLEX_STEP * np.eye(self.size)
        values = self.values(stepped)
        log_prior = self.log_prior(values)
        if jacobian:
            log_prior = log_prior + self.log_jacobian(stepped)

        def pullback(by_values: Array) -> Array:
            return np.vecdot(values.imag / COMPLEX_STEP, by_values[:, None]) + log_prior.imag / COMPLEX_STEP

        return Differentiated(values[:, 0].real, log_prior[:, 0].real, pullback)

    def typical(self) -> Array:
        return self.coordinates(np.zeros(self.size))

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        shapes = self._beta_shapes
        partial = (2 * rng.beta(shapes, shapes, (size, self.size)) - 1).clip(-_NEARLY_ONE, _NEARLY_ONE)
        return self.values(np.arctanh(partial) - self.origin)
