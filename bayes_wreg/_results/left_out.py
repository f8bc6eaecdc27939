"""What the ways of leaving one row out have in common."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri_exp

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._problem.bind import bind
from bayes_wreg._results.fit import Fit
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver

MOST_REFITS = 50
"""Each refit costs as much as the fit did. Any further rows that need one have no score."""
ARVIZ_GOOD_K = 0.7
"""The Pareto k up to which ArviZ trusts importance sampling."""


@dataclass(frozen=True)
class LeftOut:
    """Each row given the others. A row that `is_alone` or `unreliable` has NaN.

    Attributes
    ----------
    log_density, log_fitted
        log p(yₙ | the others), and log p(yₙ | all rows).
    z
        The normal score of yₙ given the others.
    unreliable
        Whether leaving the row out changes the posterior too much to follow.
    pareto_k
        Under importance sampling, each row's diagnostic.
    """

    log_density: Array
    log_fitted: Array
    z: Array
    unreliable: Array
    pareto_k: Array | None = None

    def __post_init__(self) -> None:
        self.log_density[self.unreliable] = np.nan
        self.z[self.unreliable] = np.nan

    @property
    def is_alone(self) -> Array:
        """Whether the row alone identifies a flat coefficient."""
        return np.isnan(self.log_density) & ~self.unreliable


def log_fitted(residual: Array, variance: Array, noise_variance: Array) -> Array:
    """log p(yₙ | all rows) in one Gaussian, from the row's residual from the others and that residual's variance."""
    one_less_leverage = noise_variance / variance
    return log_normal(one_less_leverage * residual, (2 - one_less_leverage) * noise_variance)


def normal_score(log_below: Array, log_above: Array) -> Array:
    """Φ⁻¹ of the probability below a value, from the logs of the probabilities on either side of it.

    It stands in for a standardised residual, since a mixture may have no sd.
    """
    smaller_tail = np.minimum(log_below, log_above).clip(max=np.log(0.5))
    return np.sign(log_above - log_below) * ndtri_exp(smaller_tail)


def solver_without(fit: Fit, row: int) -> Solver:
    """The solver of the same model on the other rows."""
    data = fit.problem.rows
    return plan(bind(fit.model, data.take(np.delete(np.arange(data.n_rows), row))))
