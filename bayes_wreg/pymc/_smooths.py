"""The coefficients of smooths in the joint model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Values, or_one
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._coefficients import independent


def smooth_coefficients(problem: Problem, values: Values) -> Any:
    """Add a variable for each smooth to the current model, and give all their coefficients as one vector.

    The data hold the first bends fast and leave the last to their prior. So each is sampled in units of about its
    posterior sd given the prior's, which suits both.
    """
    data = problem.rows
    prior = problem.coefficients
    first = data.design.smooths[0].first
    information = np.r_[np.zeros(first), _information(data)]
    precisions = pt.as_tensor_variable(prior.diagonal(values))

    variables = []
    for smooth in data.design.smooths:
        pm.modelcontext(None).add_coords(smooth.axes)
        (dim,) = smooth.axes
        flat = prior.flat[smooth.entries]
        precision = precisions[smooth.entries]
        unit = (precision + information[smooth.entries]) ** -0.5
        raw = independent(f"{smooth.trace_name}_raw", np.zeros(len(flat)), (precision + flat) ** -0.5 / unit, flat, dim)
        variables.append(pm.Deterministic(smooth.trace_name, unit * raw, dims=dim))
    return pt.concatenate(variables)


def _information(data: Observations) -> Array:
    """Roughly the precision that the rows give each column of the smooths."""
    columns = data.design.smooth_columns(data.inputs, data.rows)
    with_intercept = np.column_stack([np.ones(data.n_rows), columns])
    residuals = data.y - with_intercept @ np.linalg.lstsq(with_intercept, data.y)[0]
    spare_rows = data.n_rows - with_intercept.shape[1]
    variance = residuals @ residuals / spare_rows if spare_rows > 0 else data.y.var()
    return np.sum(columns**2, axis=0) / or_one(variance)
