"""Which of the two textbook forms suits a learned prior. The posterior is the same in both.

The centred form has a funnel where the prior sd nears zero, and the non-centred form a narrow curved ridge where the
data fix the coefficients. So columns are centred when an F test shows that their sd cannot be near zero.
Any others get a form between the two, for which `information` says where to change over.
"""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc, fdtrc

from bayes_wreg._common import Array
from bayes_wreg._priors.parameter import or_one
from bayes_wreg._problem.problem import Problem

_CLEAR = 1e-5
"""The p-value below which the columns are clearly needed."""


def pinned_by_data(columns: Array, problem: Problem) -> bool:
    """Whether all the rows, or those of one noise group, clearly need `columns` beside the other columns."""
    data = problem.rows
    stated = data.noise
    X, y, known = _whitened(problem)
    subsets = [np.ones(data.n_rows, bool)] + [stated.groups == group for group in range(len(stated.labels))]
    return any(_p_value(X[rows], y[rows], columns, known) < _CLEAR for rows in subsets)


def information(problem: Problem) -> Array:
    """Roughly the precision that the rows give each coefficient, when only those with a flat prior are free too."""
    X, y, known = _whitened(problem)
    left, rank = _unexplained(X, y)
    variance = left / (len(y) - rank) if len(y) > rank else y.var()

    flat_columns = X[:, problem.coefficients.flat]
    residuals = X - flat_columns @ np.linalg.lstsq(flat_columns, X)[0]
    return np.sum(residuals**2, axis=0) / (1.0 if known else or_one(variance))


def _whitened(problem: Problem) -> tuple[Array, Array, bool]:
    """X, and y less its prior mean, in units of each row's error; and whether those errors are all of the scatter."""
    data = problem.rows
    known = problem.is_linear and not problem.likelihood.is_learned
    variance = problem.likelihood.variance({}) if known else data.noise.row_variance
    sd = np.sqrt(variance) if variance.min() > 0 else np.ones(data.n_rows)
    return data.dense_X / sd[:, None], (data.y - data.dense_X @ problem.coefficients.mean) / sd, known


def _p_value(X: Array, y: Array, columns: Array, known_noise: bool) -> float:
    left, rank = _unexplained(X, y)
    left_without, rank_without = _unexplained(np.delete(X, columns, axis=1), y)
    gain = max(left_without - left, 0.0)
    added = rank - rank_without
    dof = len(y) - rank
    if added and known_noise:
        return float(chdtrc(added, gain))
    return float(fdtrc(added, dof, gain * dof / (left * added))) if added and dof and left else 1.0


def _unexplained(X: Array, y: Array) -> tuple[float, int]:
    """The least sum of squares that X leaves of y, and X's rank."""
    X = X[:, X.any(axis=0)]
    X = X / np.linalg.norm(X, axis=0)
    solution, _, rank, _ = np.linalg.lstsq(X, y)
    return float(np.sum((y - X @ solution) ** 2)), int(rank)
