"""Group effects in the non-centred form: a root of their covariance times standard normal variables."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Values
from bayes_wreg._terms.random_effects import Effects, Groups
from bayes_wreg.pymc._unknowns import tensor


def with_groups(term: Groups, data: Observations, values: Values, fixed: Values, curve: Any) -> Any:
    """`curve` plus each grouping's effects, as the variable `effects.g`, from a new variable `effects.g_raw`."""
    for each in term.effects:
        pm.modelcontext(None).add_coords(each.axes)
        raw = pm.Normal(f"{each.trace_name}_raw", dims=tuple(each.axes))
        effects = tensor(each.sds(values, pt)) * _correlated(each, values, raw)
        effects = pm.Deterministic(each.trace_name, effects, dims=tuple(each.axes))
        curve = curve + (effects[each.grouping.codes] * each.grouping.matrix).sum(axis=1)
    return curve


def _correlated(prior: Effects, values: Values, raw: Any) -> Any:
    """`raw` times the transposed Cholesky factor of the correlations, written out since they may be singular."""
    if prior.corr is None:
        return raw
    blocks, root, columns = prior.grouping.blocks, dict[tuple[int, int], Any](), []
    entries = [pair for block in blocks for pair in combinations(block, 2)]
    for block in blocks:
        for j in block:
            for i in range(block.start, j + 1):
                whole = tensor(1.0) if i == j else values[prior.corr.name][entries.index((i, j))]
                left = whole - sum(root[i, m] * root[j, m] for m in range(block.start, i))
                root[j, i] = pt.sqrt(pt.maximum(left, np.float64(1e-30))) if i == j else left / root[i, i]
            columns.append(sum(root[j, i] * raw[:, i] for i in range(block.start, j + 1)))
    return pt.stack(columns, axis=1)
