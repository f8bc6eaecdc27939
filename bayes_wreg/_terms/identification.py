"""Which variance parameters of a model with random effects the rows can identify.

The covariance of y is V = Σⱼ θⱼVⱼ, where each θⱼ is a variance or covariance of the random effects, or a variance of
the noise. The marginal likelihood sees only PVP, where P projects out the columns of the flat coefficients. So the θⱼ
are identified exactly when the matrices PVⱼP are linearly independent. Otherwise the likelihood has a ridge.

No N×N matrix is formed. Each is represented by its sketch AᵀVⱼB, for two sets A and B of a few random residual
contrasts. With probability one, the sketches have just the linear dependences that the matrices have.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import is_learned
from bayes_wreg._priors.parameter import or_one

IN_SPAN = 1 - 1e-12
"""A direction whose cosine with a subspace is above this lies in that subspace."""
_DEPENDENT = 1e-7
"""Unit sketches with a combination shorter than this are dependent. One informative row in 10⁶ still gives 10⁻³."""
_INVOLVED = 1e-5
"""A smaller coefficient in such a combination is rounding."""
_SUBSET_ROWS = 1000
"""About this many rows for each grouping are tried first. They settle nearly every sound design."""
_SUBSET_LEVELS = 10
"""The fewest levels from which those rows come."""
_SPARE_CONTRASTS = 3
"""Contrasts beyond those needed, so that independent matrices do not have nearly dependent sketches by chance."""


@dataclass(frozen=True)
class _Component:
    """One Vⱼ: the names of the parameters that set its θⱼ, its sketch, and a bound on its norm before projection."""

    names: tuple[str, ...]
    sketch: Array
    norm_bound: float

    def direction(self) -> Array:
        """The sketch as a unit vector, or zeros if the flat coefficients absorb this component."""
        norm = np.linalg.norm(self.sketch)
        if norm <= EPS * self.norm_bound:
            return np.zeros(self.sketch.size)
        return self.sketch.ravel() / norm


@dataclass(frozen=True)
class _Contrasts:
    """A and B, each (N, m), and the weight of each row in them."""

    left: Array
    right: Array
    row_weights: Array


def unidentified_variances(
    data: Observations, flat: Array, noise: Noise, group_sds: Sequence[Sequence[Any]]
) -> list[str]:
    """The names of the learned variance parameters that lie on a ridge of the likelihood.

    `flat` masks the coefficients. `group_sds` has a number or a prior for each column of each grouping.
    """
    # What some of the rows identify, all of them do.
    if data.n_rows > 4 * _SUBSET_ROWS * len(data.groupings):
        subset = data.take(_subset_rows(data))
        if not _dependent_names(subset, flat, noise, group_sds):
            return []
    return _dependent_names(data, flat, noise, group_sds)


def orthonormal_basis(columns: Array) -> Array:
    """An orthonormal basis of the span of some columns, whose rank does not depend on their units."""
    if not columns.size:
        return columns
    return linalg.orth(columns / np.linalg.norm(columns, axis=0).clip(np.finfo(float).tiny))


def levels_that_identify(columns: Array, codes: Array) -> Array:
    """The levels without whose rows the `columns` would be linearly dependent."""
    basis = orthonormal_basis(columns)
    # Such a level holds a whole direction of the basis, so its leverages add up to at least 1.
    candidates = np.flatnonzero(np.bincount(codes, np.sum(basis**2, axis=1)) > IN_SPAN)
    return np.array([level for level in candidates if np.linalg.norm(basis[codes == level], 2) > IN_SPAN], int)


def _subset_rows(data: Observations) -> Array:
    """Rows from evenly spaced levels of each grouping, so that many of them share a level."""
    rng = np.random.default_rng(0)
    chosen = []
    for grouping in data.groupings:
        step = max(1, min(data.n_rows // _SUBSET_ROWS, grouping.n_levels // _SUBSET_LEVELS))
        rows = np.flatnonzero((np.arange(grouping.n_levels) % step == 0)[grouping.codes])
        chosen.append(rng.choice(rows, min(len(rows), _SUBSET_ROWS), replace=False))
    return np.unique(np.concatenate(chosen))


def _dependent_names(data: Observations, flat: Array, noise: Noise, group_sds: Sequence[Sequence[Any]]) -> list[str]:
    """The parameters of the components that take part in some linear dependence among the sketches."""
    contrasts = _random_contrasts(data, flat)
    components = list(_noise_components(data.noise, noise, contrasts))
    for grouping, sds in zip(data.groupings, group_sds, strict=True):
        for block in grouping.blocks:
            components += _block_components(grouping, block, sds, contrasts)
    if not components:
        return []

    directions = np.column_stack([component.direction() for component in components])
    _, singular_values, combinations = np.linalg.svd(directions, full_matrices=False)
    involvement = np.linalg.norm(combinations[singular_values < _DEPENDENT], axis=0)

    involved = [components[index] for index in np.flatnonzero(involvement > _INVOLVED)]
    return list(dict.fromkeys(name for component in involved for name in component.names))


def _random_contrasts(data: Observations, flat: Array) -> _Contrasts:
    """Draw A and B, with enough columns that a sketch has more entries than there are components.

    The seed is fixed, so the same rows always get the same answer.
    """
    n_columns = sum(len(grouping.names) for grouping in data.groupings)
    n_noise_parameters = 2 * max(1, len(data.noise.labels)) + len(data.noise.covariate_names)
    n_contrasts = n_columns + math.isqrt(n_noise_parameters) + _SPARE_CONTRASTS

    # Weights change no dependence. They keep a row with a huge stated error from hiding all the others.
    variance = data.noise.row_variance
    row_weights = (1 + variance / or_one(np.median(variance))) ** -0.5

    basis = orthonormal_basis(row_weights[:, None] * data.dense_X[:, flat])
    contrasts = np.random.default_rng(0).standard_normal((data.n_rows, 2 * n_contrasts))
    contrasts -= basis @ (basis.T @ contrasts)
    contrasts *= row_weights[:, None]
    return _Contrasts(contrasts[:, :n_contrasts], contrasts[:, n_contrasts:], row_weights)


def _block_components(
    grouping: Grouping, block: range, sds: Sequence[Any], contrasts: _Contrasts
) -> Iterator[_Component]:
    """The components of one block of correlated random effects: one for each learned variance or covariance.

    For columns a and b, Vⱼ is abᵀ + baᵀ between rows of one level, and otherwise 0.
    """
    learned = [is_learned(sds[column]) for column in block]
    columns = grouping.matrix[:, block] * [sds[column] != 0 for column in block]
    sd_names = [f"group_sd.{grouping.name}[{grouping.names[column]}]" for column in block]
    corr_name = f"group_corr.{grouping.name}"

    # A covariance that is learned whole spans the same matrices in any basis. In an orthonormal one, an input far
    # from zero does not look like the intercept.
    is_rotated = len(block) > 1 and all(learned)
    if is_rotated:
        basis = orthonormal_basis(columns)
        columns = np.pad(basis, ((0, 0), (0, len(block) - basis.shape[1])))

    n_rows = len(columns)
    by_level = [sparse.csc_array((z, grouping.codes, np.arange(n_rows + 1))) for z in columns.T]
    left = [level_sums @ contrasts.left for level_sums in by_level]
    right = [level_sums @ contrasts.right for level_sums in by_level]
    norms = np.linalg.norm(contrasts.row_weights[:, None] * columns, axis=0)

    for a, b in combinations_with_replacement(range(len(block)), 2):
        if is_rotated:
            names = (*sd_names, corr_name)
        elif a != b:
            names = (corr_name,)
        elif learned[a]:
            names = (sd_names[a],)
        else:
            continue
        yield _Component(names, left[a].T @ right[b] + left[b].T @ right[a], norms[a] * norms[b])


def _noise_components(stated: StatedNoise, noise: Noise, contrasts: _Contrasts) -> Iterator[_Component]:
    """The components of the noise: the derivative of its covariance by each learned parameter.

    That covariance is FSF + diag(extra_sd²), for the stated covariance S and a diagonal matrix F of factors.
    """
    factor = _noise_factor(stated, noise)
    left = factor[:, None] * contrasts.left
    right = factor[:, None] * contrasts.right
    stated_left = _stated_times(stated, left)
    stated_right = _stated_times(stated, right)
    variance = (factor * contrasts.row_weights) ** 2 * stated.row_variance

    def by_log_factor(name: str, rows: Any, change: Array) -> _Component:
        """The derivative DFSF + FSFD, where D holds the `change` in log F of these rows."""
        sketch = (change * left[rows].T) @ stated_right[rows] + (change * stated_left[rows].T) @ right[rows]
        return _Component((name,), sketch, np.sum(np.abs(change) * variance[rows]))

    for suffix, rows in _noise_groups(stated):
        if is_learned(noise.scale):
            yield by_log_factor(f"scale{suffix}", rows, np.ones(1))
        if is_learned(noise.extra_sd):
            sketch = contrasts.left[rows].T @ contrasts.right[rows]
            yield _Component((f"extra_sd{suffix}",), sketch, np.sum(contrasts.row_weights[rows] ** 2))

    if stated.covariates is not None:
        for name, slope, z in zip(stated.covariate_names, noise._slopes(stated), stated.covariates.T, strict=True):
            if is_learned(slope):
                yield by_log_factor(f"scale_slope[{name}]", slice(None), z)


def _noise_factor(stated: StatedNoise, noise: Noise) -> Array:
    """F up to a constant. A learned slope is taken at a moderate value, since 0 would be a special case."""
    log_factor = np.zeros(len(stated.row_variance))
    if stated.covariates is not None:
        for slope, z in zip(noise._slopes(stated), stated.covariates.T, strict=True):
            log_factor += (z - z.mean()) * (1 / or_one(np.ptp(z)) if is_learned(slope) else slope)
    return np.exp(log_factor)


def _stated_times(stated: StatedNoise, columns: Array) -> Array:
    """S times some columns."""
    if stated.values.ndim == 1:
        return stated.row_variance[:, None] * columns
    return (stated.values if sparse.issparse(stated.values) else stated.covariance.dense()) @ columns


def _noise_groups(stated: StatedNoise) -> list[tuple[str, Any]]:
    """What each noise group adds to a parameter's name, and its rows."""
    if stated.groups is None:
        return [("", slice(None))]
    return [(f"[{label}]", np.flatnonzero(stated.groups == code)) for code, label in enumerate(stated.labels)]
