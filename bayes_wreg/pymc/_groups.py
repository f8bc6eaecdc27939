"""Random effects in the non-centred form: a root of their covariance times standard normal variables."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Values
from bayes_wreg._terms.effects import Effects
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.pymc._unknowns import tensor

_SMALLEST_PIVOT = np.float64(1e-30)
"""A floor under the squared diagonal of the Cholesky factor, so that a correlation of ±1 divides nothing by zero."""


def with_groups(term: Groups, data: Observations, values: Values, fixed: Values, curve: Any) -> Any:
    """`curve` plus each grouping's effects, as the variable `effects.g`, from a new variable `effects.g_raw`."""
    for prior in term.effects:
        pm.modelcontext(None).add_coords(prior.axes)
        raw = pm.Normal(f"{prior.trace_name}_raw", dims=tuple(prior.axes))
        effects = tensor(prior.sds(values, pt)) * _correlated(prior, values, raw)
        effects = pm.Deterministic(prior.trace_name, effects, dims=tuple(prior.axes))
        curve = curve + (effects[prior.grouping.codes] * prior.grouping.matrix).sum(axis=1)
    return curve


def _correlated(prior: Effects, values: Values, raw: Any) -> Any:
    """Give the columns of `raw` their correlations: return raw·Lᵀ, where L is the correlations' Cholesky factor."""
    if prior.corr is None:
        return raw
    blocks = prior.grouping.blocks
    L = _cholesky_entries(values[prior.corr.name], blocks)
    columns = [sum(L[j, i] * raw[:, i] for i in range(block.start, j + 1)) for block in blocks for j in block]
    return pt.stack(columns, axis=1)


def _cholesky_entries(correlations: Any, blocks: Sequence[range]) -> dict[tuple[int, int], Any]:
    """The entries of L by row and column. They are written out, since PyTensor's factor fails on a singular matrix."""
    pairs = [pair for block in blocks for pair in combinations(block, 2)]
    L: dict[tuple[int, int], Any] = {}
    for block in blocks:
        for j in block:
            for i in range(block.start, j):
                explained = sum(L[i, k] * L[j, k] for k in range(block.start, i))
                L[j, i] = (correlations[pairs.index((i, j))] - explained) / L[i, i]
            explained = sum(L[j, k] * L[j, k] for k in range(block.start, j))
            L[j, j] = pt.sqrt(pt.maximum(tensor(1.0) - explained, _SMALLEST_PIVOT))
    return L
