"""The LKJ prior in PyMC, through its independent partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._priors.correlations import Correlations


def lkj(parameter: Correlations) -> Any:
    """The correlations, as a vector. `pm.LKJCorr` changes its shape between releases, and covers just one block."""
    entries = [(block, *pair) for block in parameter.blocks for pair in combinations(block, 2)]
    shapes = np.array([parameter.eta + (block.stop - i - 2) / 2 for block, i, _ in entries])
    unit = pm.Beta(f"{parameter.trace_name}_raw", shapes, shapes, dims=parameter.dim)
    partial = {(i, j): 2 * unit[at] - 1 for at, (_, i, j) in enumerate(entries)}
    found = []
    for block, i, j in entries:
        value = partial[i, j]
        for given in reversed(range(block.start, i)):
            first, second = partial[given, i], partial[given, j]
            value = value * pt.sqrt((1 - first**2) * (1 - second**2)) + first * second
        found.append(value)
    return pm.Deterministic(parameter.trace_name, pt.stack(found), dims=parameter.dim)
