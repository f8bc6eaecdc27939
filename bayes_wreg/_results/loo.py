"""Leave-one-out cross-validation: the choice of method, and ArviZ's result."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._errors import InputError, Rows, warn
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import LeftOut, log_fitted
from bayes_wreg._results.loo_components import solved_one_by_one
from bayes_wreg._results.loo_draws import from_draws, good_k
from bayes_wreg._results.loo_mixture import reweighted


@np.errstate(all="ignore")
def leave_each_out(fit: Fit, with_z: bool = True) -> LeftOut:
    """The predictive density of each row given the others, by the most exact method that the fit allows.

    One Gaussian has a closed form. A mixture of Gaussians is reweighted. Any other noise needs draws. The normal
    scores can cost more than the densities, and may be left as NaN unless `with_z`.
    """
    if not fit.problem.is_gaussian:
        return from_draws(fit, fit.problem.likelihood, with_z)
    if not fit.learned.is_single:
        return reweighted(fit, with_z)

    block = next(solved_one_by_one(fit))
    residual = block.residual[0]
    variance = block.variance[0]
    fitted = log_fitted(residual, variance, block.noise_variance[0])
    return LeftOut(log_normal(residual, variance), fitted, residual / np.sqrt(variance), np.isnan(variance))


def how_exact(fit: Fit) -> str:
    """What the printed result says of its method, under Gaussian noise."""
    if fit.learned.is_single:
        return "exact, with the optimised values plugged in" if fit.problem.parameters else "exact"
    return "exact given the learned values, which are " + ("sampled" if fit.learned.chains else "integrated out")


def loo(fit: Fit) -> Any:
    """The result of `Posterior.loo`."""
    from bayes_wreg._results.elpd import elpd

    rows = fit.rows("loo").rows
    left_out = leave_each_out(fit, with_z=False)
    if left_out.is_alone.any():
        raise InputError(
            "Leave-one-out is undefined for ",
            Rows(rows[left_out.is_alone]),
            ": without it, a coefficient with a flat prior is not identified.",
            cure="Give that coefficient a prior, or merge its category with another.",
        )
    if left_out.unreliable.any():
        warn(
            "Leave-one-out is unreliable for ",
            Rows(rows[left_out.unreliable]),
            ": leaving it out changes the posterior too much to follow. Its score is NaN, and so is the total.",
            cure="The other rows' scores are in elpd_i.",
        )

    if left_out.pareto_k is not None:
        how = f"Pareto-smoothed importance sampling of {len(fit.active):,} draws, with refits where that fails"
    elif fit.linearised:
        how = "exact for the equation linearised at its best fit"
    else:
        how = how_exact(fit)
    fields: dict[str, Any] = {
        "n_samples": len(fit.active),
        "warning": bool(left_out.unreliable.any()),
        "pareto_k": left_out.pareto_k,
        "good_k": good_k(fit),
    }
    return elpd(rows, left_out.log_density, left_out.log_fitted, how, **fields)
