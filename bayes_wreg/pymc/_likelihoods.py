"""The observed variable `y` of the joint model: one builder for each likelihood."""

from __future__ import annotations

from typing import Any

import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._likelihoods.likelihood import Gaussian, Likelihood
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._priors.parameter import Values
from bayes_wreg.pymc._unknowns import tensor


def _variance(likelihood: Likelihood, values: Values) -> Any:
    return tensor(likelihood.stated.covariance.compact(*likelihood.scaling(values, pt), pt))


def gaussian(likelihood: Gaussian, values: Values, curve: Any, y: Any) -> None:
    if (variance := _variance(likelihood, values)).ndim == 2:
        pm.MvNormal("y", curve, cov=variance, observed=y, dims="obs")
    else:
        pm.Normal("y", curve, pt.sqrt(variance), observed=y, dims="obs", shape=curve.shape)


def student(likelihood: StudentT, values: Values, curve: Any, y: Any) -> None:
    sigma = pt.sqrt(_variance(likelihood, values))
    pm.StudentT(
        "y", nu=tensor(likelihood.dof(values)), mu=curve, sigma=sigma, observed=y, dims="obs", shape=curve.shape
    )
