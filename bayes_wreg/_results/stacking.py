"""Stacking weights (Yao et al. 2018): the w ≥ 0 with Σₖ wₖ = 1 that maximises Σₙ log Σₖ wₖ pₙₖ.

pₙₖ is model k's leave-one-out density of row n. ArviZ gives this sum to SLSQP, which on many rows stops at its start.
A mean in place of the sum stops there too, when the models are close. So we take constrained Newton steps (Wang 2007).

With Sₙₖ = pₙₖ / Σⱼ wⱼ pₙⱼ, the quadratic approximation is highest at the v that minimises |Sv − 2|², which is
non-negative least squares. The score is concave, so it lies within maxₖ Σₙ (Sₙₖ − 1) of its maximum.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from bayes_wreg._common import Array

_MOST_STEPS = 200
_CONVERGED = 1e-9
"""The search ends when the score is this near its maximum."""
_CLOSE_ENOUGH = 1e-3
"""If rounding ends it sooner, the score must be this near."""
_STEP_LENGTHS = 0.99 * 0.5 ** np.arange(30)
"""None is a whole step, since a weight of exactly zero could leave a row with no density."""


def stacking_weights(log_density: Array) -> Array:
    """The weights (K,) for log densities (N, K), or NaN if the maximum was not reached."""
    density = softmax(log_density, axis=1)  # A factor on a whole row changes no weight.
    n_models = density.shape[1]
    weights = np.full(n_models, 1 / n_models)

    for _ in range(_MOST_STEPS):
        excess = density / (density @ weights)[:, None] - 1
        shortfall = excess.sum(axis=0).max()
        if shortfall < _CONVERGED:
            break

        direction = _newton_target(excess) - weights
        change = excess @ direction
        length = next((length for length in _STEP_LENGTHS if np.log1p(length * change).sum() > 0), None)
        if length is None:
            break
        weights = weights + length * direction

    return weights.round(9) if shortfall < _CLOSE_ENOUGH else np.full(n_models, np.nan)


def _newton_target(excess: Array) -> Array:
    """The weights v that minimise |(S − 2)v|², from S − 1."""
    triangle = np.linalg.qr(excess - 1, mode="r") / np.sqrt(len(excess))
    # A last row that asks for a sum of 1 fixes only the solution's length, and leaves its direction exact.
    system = np.vstack([triangle, np.ones(excess.shape[1])])
    solution = nnls(system, np.r_[np.zeros(len(triangle)), 1.0])[0]
    return solution / solution.sum()
