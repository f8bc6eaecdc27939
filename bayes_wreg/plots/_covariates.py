"""The noise covariates to assume for new measurements along a plot's axis.

A band for new measurements needs a value of each covariate at each x. Only combinations that the rows support are
used: the covariates follow x as they do in the rows, or else they are all taken from one typical row.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.polynomial import Polynomial

from bayes_wreg._common import Array

_DEGREE = 3
"""A covariate that is a polynomial of the axis, up to this degree, is computed exactly between the rows."""
_ERRATIC = 1.0
"""The mean squared step between neighbours, over the variance, is 2 for a covariate that is unrelated to the axis."""
_ROUNDING = 1e-9
"""Covariates that differ by less than this share are equal."""


def of_typical_row(covariates: Array, spread: Array) -> Array:
    """The covariates (1, Z) of the row with the median noise `spread`. Their own medians might belong to no row."""
    return covariates[np.argsort(spread, kind="stable")[[(len(spread) - 1) // 2]]]


def are_unrelated(x: Array, covariates: Array) -> bool:
    """Whether none of the covariates (N, Z) changes steadily with x."""
    # Rows at the same x are shuffled, since their order in the table would pass for a trend.
    order = np.lexsort((np.random.default_rng(0).random(len(x)), x))
    for column in covariates[order].T:
        if np.ptp(column) == 0:
            continue
        steps = np.diff(column)
        is_monotone = (steps >= 0).all() or (steps <= 0).all()
        if (
            is_monotone
            or np.mean(steps**2) < _ERRATIC * column.var()
            or polynomial_through(x[order], column) is not None
        ):
            return False
    return True


def along(x: Array, covariates: Array, at: Array) -> Array | None:
    """The covariates at the points `at`, or None if rows with the same x differ in them."""
    distinct, first, place = np.unique(x, return_index=True, return_inverse=True)
    if not np.allclose(covariates, covariates[first][place], rtol=_ROUNDING, atol=0):
        return None

    functions = [
        polynomial_through(distinct, column) or partial(np.interp, xp=distinct, fp=column)
        for column in covariates[first].T
    ]
    return np.column_stack([function(at) for function in functions])


def polynomial_through(x: Array, column: Array) -> Callable[[Array], Array] | None:
    """The polynomial in x that reproduces the column, or None. It must have fewer coefficients than distinct x."""
    degree = min(_DEGREE, len(np.unique(x)) - 2)
    if degree < 1:
        return None
    polynomial, _ = Polynomial.fit(x, column, degree, full=True)  # In full it does not warn of its rank.
    return polynomial.__call__ if np.abs(polynomial(x) - column).max() <= _ROUNDING * np.ptp(column) else None
