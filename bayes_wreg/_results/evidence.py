"""The log evidence, where it is defined."""

from __future__ import annotations

import numpy as np

from bayes_wreg._errors import InputError, listed, warn
from bayes_wreg._inference.mixture import Mixture


def log_evidence(mixture: Mixture, saw_data: bool) -> float:
    """Optimised values are plugged in, so their priors do not enter."""
    spec, learned, names = mixture.problem.spec, mixture.learned, mixture.problem.data.design.coef_names
    if spec.noise.dof is not None:
        raise InputError(
            "log_evidence has no closed form under Student-t noise. Compare with az.loo(post.to_datatree())."
        )
    if flat := [names[j] for j in np.flatnonzero(spec.prior.flat)]:
        raise InputError(
            f"log_evidence is undefined, because the prior is flat on {listed(flat)}. "
            "Give every coefficient a proper prior, such as prior_sd={name: 10, ...}, or compare fits with loo()."
        )
    if improper := [unknown.name for unknown in spec.unknowns if not all(prior._proper for prior in unknown.priors)]:
        raise InputError(
            f"log_evidence is undefined, because the prior is flat on {listed(improper)}. "
            "Give a proper prior, such as bw.HalfNormal(1), or compare fits with loo()."
        )
    if saw_data:
        warn("The prior from Auto() saw the data, so this evidence is no fair test between models. State the priors.")
    if learned.evidence_error > 0.1:
        warn(f"This log evidence has a Monte Carlo error of {learned.evidence_error:.2g}. Fit with more draws.")
    if not learned.is_single:
        return learned.log_evidence
    mixture.problem.data.verify()
    return mixture.central.log_marginal
