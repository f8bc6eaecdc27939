"""The observed variable `y` of the joint model: PyMC's distribution for each kind of noise, and limits around any."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.records import StatedNoise
from bayes_wreg._likelihoods.censored import Censored
from bayes_wreg._likelihoods.likelihood import Likelihood
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._likelihoods.over_inputs import OverInputs
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._priors.parameter import Values
from bayes_wreg.pymc._unknowns import tensor

_FAMILIES: dict[type, Callable[[Any, Values], tuple[Any, dict[str, Any]]]] = {
    Normal: lambda likelihood, values: (pm.Normal, {}),
    StudentT: lambda likelihood, values: (pm.StudentT, {"nu": tensor(likelihood.dof(values))}),
}
"""Each noise's distribution, and its arguments beside `mu` and `sigma`, which all rows share."""


def _variance(likelihood: Likelihood, values: Values) -> Any:
    return tensor(likelihood.stated.covariance.compact(*likelihood.scaling(values, pt), pt))


def _are_all_alike(stated: StatedNoise) -> bool:
    """Whether the errors are constants, and the same in every row."""
    if not (isinstance(stated.values, np.ndarray) and stated.values.ndim == 1):
        return False
    correlations = None if stated.input_errors is None else stated.input_errors.corr
    by_row = [array for array in (stated.values, correlations) if array is not None]
    return stated.groups is None and stated.covariates is None and all((array == array[0]).all() for array in by_row)


def _measured(likelihood: Likelihood, values: Values, curve: Any, y: Any) -> None:
    if _are_all_alike(likelihood.stated):  # A rewrite of PyTensor's fails, aloud, on a long constant of one value.
        likelihood = likelihood.of(likelihood.stated.rows_alone(slice(1)))
    variance = _variance(likelihood, values)
    if variance.ndim == 2:
        pm.MvNormal("y", curve, cov=variance, observed=y, dims="obs")
        return
    family, shape = _FAMILIES[type(likelihood)](likelihood, values)
    family("y", mu=curve, sigma=pt.sqrt(variance), **shape, observed=y, dims="obs", shape=curve.shape)


def _with_limits(likelihood: Censored, values: Values, curve: Any, y: Any) -> None:
    assert likelihood.stated.limits is not None
    family, shape = _FAMILIES[type(likelihood.inner)](likelihood.inner, values)
    rows = likelihood.limited
    side = likelihood.stated.limits[rows].astype(float)

    def noise(mu: Any, sigma: Any, *shared: Any, size: Any = None) -> Any:
        scalars = {name: value.ravel()[0] for name, value in zip(shape, shared, strict=True)}
        return family.dist(mu=mu, sigma=sigma, **scalars, size=size)

    def logp(value: Any, mu: Any, sigma: Any, *shared: Any) -> Any:
        # By symmetry, lying above a limit is as likely as lying below its mirror image.
        chance = pm.logcdf(noise(0.0, sigma[rows], *shared), side * (mu[rows] - value[rows]))
        return pt.set_subtensor(pm.logp(noise(mu, sigma, *shared), value)[rows], chance)

    def dist(*arguments: Any) -> Any:
        return noise(*arguments[:-1], size=arguments[-1])

    arguments = (curve, pt.sqrt(_variance(likelihood, values)), *shape.values())
    pm.CustomDist("y", *arguments, dist=dist, logp=logp, class_name="WithLimits", observed=y, dims="obs")


def _at_true_inputs(likelihood: OverInputs, values: Values, curve: Any, y: Any) -> None:
    """The true inputs are variables of the model, so nothing is averaged over them."""
    LIKELIHOODS[type(likelihood.inner)](likelihood.inner, values, curve, y)


LIKELIHOODS: dict[type, Callable[..., None]] = {
    **dict.fromkeys(_FAMILIES, _measured),
    Censored: _with_limits,
    OverInputs: _at_true_inputs,
}
"""What adds `y` to the current model, for each likelihood."""
