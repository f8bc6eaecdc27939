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
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.effects import Effects
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.pymc._unknowns import tensor

_SMALLEST_PIVOT = np.float64(1e-30)
"""A floor under the squared diagonal of the Cholesky factor, so that a correlation of ±1 divides nothing by zero."""


def effects(problem: Problem, values: Values) -> dict[str, Any]:
    """Add each grouping's effects to the current model, as the variable `effects.g`, and give them by that name.

    Those of its group terms come from a new variable `effects.g_raw`. Each pooled unknown's come from one of their own,
    and are given under their slot's key too.
    """
    variables = {}
    for grouping in problem.effects.values():
        latent = grouping.latent
        level_axis, column_axis = latent.axes
        pm.modelcontext(None).add_coords(latent.axes)

        columns = []
        if (prior := grouping.prior) is not None:
            dims = None if grouping.pools else (level_axis, column_axis)
            raw = pm.Normal(f"{latent.name}_raw", dims=dims, shape=(prior.grouping.n_levels, prior.size))
            columns.append(tensor(prior.sds(values, pt)) * _correlated(prior, values, raw))
        for pool in grouping.pools:
            pooled = tensor(pool.sd(values)) * pm.Normal(pool.raw_name, dims=level_axis)
            if not pool.is_coefficient:  # They are hyperparameters of the fit, which are read from a trace by name.
                pooled = pm.Deterministic(pool.slot.key.replace("/", "_"), pooled, dims=level_axis)
            variables[pool.slot.key] = pooled
            columns.append(pooled[:, None])
        whole = pt.concatenate(columns, axis=1) if len(columns) > 1 else columns[0]
        variables[latent.name] = pm.Deterministic(latent.name, whole, dims=(level_axis, column_axis))
    return variables


def with_groups(term: Groups, data: Observations, values: Values, fixed: Values, curve: Any) -> Any:
    """`curve` plus what each grouping's `effects` add to the rows."""
    for prior in term.effects:
        at_rows = values[prior.trace_name][prior.grouping.codes, : prior.size]
        curve = curve + (at_rows * prior.grouping.matrix).sum(axis=1)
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
