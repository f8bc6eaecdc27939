"""How far the draws of a sampled fit can be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit


def row_names(fit: Fit) -> list[str]:
    """The names of the rows of `summary`: the coefficients, then each entry of each hyperparameter."""
    return fit.problem.shown_names


def _mixing(draws: Array, chains: int) -> Array:
    """ArviZ's bulk effective sample size and rank-normalised R-hat (2, M) of draws (B, M), chain after chain."""
    from arviz_stats.base import array_stats

    by_chain = draws.reshape(chains, -1, draws.shape[1])
    # R-hat needs two chains, so a single one is cut in half.
    halves = by_chain if chains > 1 else draws[: len(draws) // 2 * 2].reshape(2, -1, draws.shape[1])
    with np.errstate(all="ignore"):
        return np.array([array_stats.ess(by_chain, 0, 1, method="bulk"), array_stats.rhat(halves, 0, 1)])


def diagnostics(fit: Fit, parts: list[Distribution]) -> Any:
    """The result of `Posterior.diagnostics`.

    `mcse` is the error of the reported mean. A coefficient's mean is an average of exact conditional means, so its
    error may be below sd / √ess.
    """
    import pandas as pd

    learned = fit.learned
    table = pd.DataFrame({"ess": np.nan, "r_hat": np.nan, "mcse": 0.0}, index=row_names(fit))
    if not learned.chains:
        return table

    is_shown = [parameter.is_shown for parameter in fit.problem.parameters for _ in parameter.priors]
    draws = [learned.points[:, np.flatnonzero(is_shown)]]
    if len(fit.problem.coefficients.mean):
        draws.insert(0, fit.draw(fit.problem.shown_coefficients, fit.active, np.random.default_rng(0)))
    table["ess"], table["r_hat"] = np.hstack([_mixing(block, learned.chains) for block in draws if block.size])

    errors = [np.where(np.isnan(part.mean.ravel()), np.nan, part._monte_carlo_error()[0]) for part in parts]
    table["mcse"] = np.concatenate(errors)
    return table
