"""The LKJ prior in PyMC, through its independent partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import EPS, Array
from bayes_wreg._priors.correlations import Correlations


def lkj(parameter: Correlations) -> Any:
    """Add the correlations to the current model, as a vector with an entry for each pair of columns in a block.

    Under LKJ(η), the partial correlation of columns i < j, given the columns before i, is 2·Beta(a, a) − 1. Here
    a = η + (m − 1)/2, where m columns of the block follow i. `pm.LKJCorr` is not used, since it changes its shape
    between releases and covers just one block.
    """
    entries = [(block, *pair) for block in parameter.blocks for pair in combinations(block, 2)]
    shapes = parameter.eta + _half_columns_left(parameter)
    beta = pm.Beta(raw_name(parameter), shapes, shapes, dims=parameter.dim)
    partial = {(i, j): 2 * beta[position] - 1 for position, (_, i, j) in enumerate(entries)}

    correlations = [_correlation(partial, block, i, j) for block, i, j in entries]
    return pm.Deterministic(parameter.trace_name, pt.stack(correlations), dims=parameter.dim)


def _half_columns_left(parameter: Correlations) -> Array:
    """(m − 1)/2 for each pair."""
    return np.array([(block.stop - i - 2) / 2 for block in parameter.blocks for i, _ in combinations(block, 2)])


def raw_name(parameter: Correlations) -> str:
    """The name of the Beta variable behind the correlations."""
    return f"{parameter.trace_name}_raw"


def raw_values(parameter: Correlations, correlations: Array) -> Array:
    """The values of that variable which give these correlations. They stay just within its support."""
    partial = np.tanh(parameter.coordinates(correlations) + parameter.origin)
    return np.clip((1 + partial) / 2, EPS, 1 - EPS)


def lkj_log_jacobian(parameter: Correlations, raw: Any) -> Any:
    """log |det ∂correlations/∂raw| up to a constant, which is Σ (m − 1)/2 · log(1 − partial²)."""
    return pt.sum(_half_columns_left(parameter) * pt.log(raw * (1 - raw)))


def _correlation(partial: dict[tuple[int, int], Any], block: range, i: int, j: int) -> Any:
    """The correlation of columns i and j, found by undoing the conditioning on each earlier column k in turn."""
    correlation = partial[i, j]
    for k in reversed(range(block.start, i)):
        with_i = partial[k, i]
        with_j = partial[k, j]
        correlation = correlation * pt.sqrt((1 - with_i**2) * (1 - with_j**2)) + with_i * with_j
    return correlation
