"""What the results need to know of an equation with parameters."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, listed
from bayes_wreg._parts.curve import Curve
from bayes_wreg._parts.query import COEFFICIENTS
from bayes_wreg._results.fit import Fit


def curve_of(fit: Fit) -> Curve | None:
    return next((term for term in fit.problem.terms if isinstance(term, Curve)), None)


def tangent_mean(fit: Fit, data: Observations, points: Array, w: Array) -> Array:
    """The linearised mean (B, M) at some rows, for draws of the hyperparameters and of w."""
    curve, centre = curve_of(fit), fit.learned.centre
    assert curve is not None
    columns = curve.columns(fit.problem.split(centre), curve.inputs(data))
    steps = (points - centre)[:, -len(curve.parameters) :]
    return columns.mean(w) + steps @ columns.mean_slopes(fit.central.mean(COEFFICIENTS))


def require_checkable(fit: Fit) -> None:
    """Refuse a fit that is by design not the posterior of the plain PyMC model."""
    if fit.linearised:
        fault = "check cannot test an optimised equation: its error bars are linearised, and the draws would not be."
        raise InputError(fault, cure='Leave out method="optimize".', argument="method")
    if (curve := curve_of(fit)) and curve.families:
        names = np.array(curve.design.learned)[curve.families[0].ravel()]
        fault = f"check cannot match its draws to the fit, since the terms with {listed(names)} can trade places."
        raise InputError(fault, cure="Give them ranges that do not overlap.", argument="parameters")
