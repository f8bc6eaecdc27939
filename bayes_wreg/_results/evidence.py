"""The log evidence, or log marginal likelihood. It is defined only if every prior is proper."""

from __future__ import annotations

import numpy as np

from bayes_wreg._errors import InputError, listed, warn
from bayes_wreg._results.fit import Fit

_LARGEST_ERROR = 0.1
"""The Monte Carlo error of a log evidence at which a Bayes factor is uncertain by a tenth."""


def _require_proper_priors(fit: Fit) -> None:
    problem = fit.problem
    names = problem.data.design.coef_names
    if smooths := problem.data.design.smooths:
        fault = f"log_evidence is undefined, because the prior is flat on the straight line of {smooths[0].name}."
        raise InputError(fault, cure="Compare fits with loo().")
    if flat := [names[column] for column in np.flatnonzero(problem.coefficients.flat)]:
        raise InputError(
            f"log_evidence is undefined, because the prior is flat on {listed(flat)}.",
            cure="Give every coefficient a proper prior, such as prior_sd={name: 10, ...}, or compare fits with loo().",
        )
    if improper := [parameter.name for parameter in problem.parameters if not parameter.is_proper]:
        raise InputError(
            f"log_evidence is undefined, because the prior is flat on {listed(improper)}.",
            cure="Give a proper prior, such as bw.HalfNormal(1), or compare fits with loo().",
        )


def log_evidence(fit: Fit) -> float:
    """The result of `Posterior.log_evidence`. Optimised values are plugged in, so their priors do not enter."""
    learned = fit.learned
    fit.problem.require_gaussian("log_evidence", "Compare with loo().")
    _require_proper_priors(fit)

    if fit.saw_data:
        warn(
            "The prior from Auto() saw the data, so this evidence is no fair test between models.",
            cure="State the priors.",
        )
    if learned.evidence_error > _LARGEST_ERROR:
        fault = f"The log evidence has a Monte Carlo error of {learned.evidence_error:.2g}, and is given as NaN."
        warn(fault, cure="Fit with more draws.")
        return np.nan

    if not learned.is_single:
        return learned.log_evidence
    fit.problem.data.verify()
    return fit.central.log_marginal
