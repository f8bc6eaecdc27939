"""Correlation matrices as hyperparameters, with the prior of Lewandowski, Kurowicka and Joe."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations
from typing import Any

import numpy as np
from scipy.special import betaln

from bayes_wreg._common import EPS, Array
from bayes_wreg._priors.families import Prior
from bayes_wreg._priors.parameter import Parameter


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
    size, entry = blocks[-1].stop, {pair: at for at, pair in enumerate(pairs(blocks))}
    root = np.zeros((*values.shape[:-1], size, size), values.dtype)
    for block in blocks:
        for j in block:
            for i in range(block.start, j):
                left = values[..., entry[i, j]] - (root[..., i, :i] * root[..., j, :i]).sum(axis=-1)
                root[..., j, i] = left / root[..., i, i]
            left = 1 - (root[..., j, :j] ** 2).sum(axis=-1)
            root[..., j, j] = np.sqrt(np.where(left.real < EPS, EPS, left))
    return root


def correlation_factor(root: Array) -> Array:
    """A factor of the correlation matrix of the covariance `root` · `root`ᵀ."""
    return root / np.linalg.norm(root, axis=1, keepdims=True).clip(np.finfo(float).tiny)


def correlations_of(root: Array, blocks: Sequence[range]) -> Array:
    """The correlations at `pairs`, of the covariance `root` · `root`ᵀ."""
    factor = correlation_factor(root)
    return np.array([factor[i] @ factor[j] for i, j in pairs(blocks)]).clip(-1, 1)


def _log_sech2(u: Array) -> Array:
    """log(1 − tanh² u)."""
    size = np.where(u.real < 0, -u, u)
    return 2 * (math.log(2) - size - np.log(1 + np.exp(-2 * size)))


@dataclass(frozen=True, eq=False)
class Correlations(Parameter):
    """The entries at `pairs(blocks)`. Entry (i, j) has the partial correlation tanh(u + origin), given columns < i."""

    blocks: tuple[range, ...] = field(default=(), kw_only=True)
    origin: Any = field(default=0.0, kw_only=True)

    @property
    def eta(self) -> float:
        assert isinstance(self.priors[0], LKJ)
        return self.priors[0].eta

    @property
    def _later(self) -> Array:
        """For each entry, how many columns of its block follow its row, less one."""
        return np.array([block.stop - i - 2 for block in self.blocks for i, _ in combinations(block, 2)])

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Each block's size and first entry."""
        firsts = accumulate((math.comb(len(block), 2) for block in self.blocks), initial=0)
        return zip(map(len, self.blocks), firsts, strict=False)

    def values(self, u: Array) -> Array:
        u = u + self.origin
        partial, rest, values = np.tanh(u), np.exp(_log_sech2(u) / 2), np.empty_like(u)
        for size, first in self._runs():
            root, left = np.zeros((*u.shape[:-1], size, size), u.dtype), np.ones((*u.shape[:-1], size), u.dtype)
            for at, (i, j) in enumerate(combinations(range(size), 2), first):
                root[..., i, i], root[..., j, i] = left[..., i], partial[..., at] * left[..., j]
                left[..., j] *= rest[..., at]
                values[..., at] = (root[..., i, :] * root[..., j, :]).sum(axis=-1)
        return values

    def coordinates(self, values: Array) -> Array:
        root = correlation_root(values, self.blocks)
        ratios = [root[..., j, i] / np.linalg.norm(root[..., j, i + 1 :], axis=-1) for i, j in pairs(self.blocks)]
        return np.arcsinh(np.stack(ratios, axis=-1)) - self.origin

    def log_jacobian(self, u: Array) -> Array:
        return _log_sech2(u + self.origin) @ (1 + self._later / 2)

    def log_prior(self, values: Array) -> Array:
        shapes = self.eta + self._later / 2
        constant = -np.sum(betaln(shapes, shapes) + (2 * shapes - 1) * math.log(2))
        if self.eta == 1:
            return constant + 0 * values[..., 0]
        pivots = np.diagonal(correlation_root(values, self.blocks), axis1=-2, axis2=-1)
        return constant + 2 * (self.eta - 1) * np.log(pivots).sum(axis=-1)

    def typical(self) -> Array:
        return self.coordinates(np.zeros(self.size))

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        shapes = self.eta + self._later / 2
        partial = (2 * rng.beta(shapes, shapes, (size, self.size)) - 1).clip(-1 + 1e-16, 1 - 1e-16)
        return self.values(np.arctanh(partial) - self.origin)
