"""Whether chains have mixed."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Fault


def chain_fault(draws: Array, names: list[str], r_hat_method: str = "rank") -> Fault | None:
    """Why draws (chain, draw, K) of these unknowns cannot be trusted, by ArviZ's R-hat and effective sample size."""
    from arviz_stats.base import array_stats

    n_chains = len(draws)
    count = n_chains * draws.shape[1]
    # R-hat compares chains, so a single one is cut in two.
    compared = draws if n_chains > 1 else draws[0, : count // 2 * 2].reshape(2, count // 2, -1)
    with np.errstate(all="ignore"):
        ess = array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")
        r_hat = array_stats.rhat(compared, chain_axis=0, draw_axis=1, method=r_hat_method)

    # The usual limits are 400 and 1.01. Short runs get more room: sound chains' R-hat exceeds 1 by about chains/ESS.
    least_ess = min(400, count / 5)
    largest_r_hat = 1.01 + max(0.0, 20 * n_chains / count - 0.02)
    has_mixed = (ess >= least_ess) & (r_hat <= largest_r_hat)
    if has_mixed.all():
        return None
    worst_first = dict.fromkeys(names[index] for index in np.argsort(ess) if not has_mixed[index])
    reason = f"the smallest effective sample size is {ess.min():.0f} and the largest R-hat {r_hat.max():.3f}"
    return Fault(reason, list(worst_first))
