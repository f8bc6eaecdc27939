"""A `Model` in PyMC with its coefficients, and any kernel's curve, integrated out."""

from __future__ import annotations

import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError
from bayes_wreg._parts.specification import Specification
from bayes_wreg.pymc._density import Layout
from bayes_wreg.pymc._unknowns import empty_model, learned_values, tensor
from bayes_wreg.pymc._variable import marginal_variable, prior_root


def marginal_model(spec: Specification, data: Observations) -> pm.Model:
    """The model of the learned values and `y` alone."""
    if spec.noise.dof is not None:
        raise InputError(
            "Under Student-t noise (dof) the coefficients cannot be integrated out. Use to_pymc(marginalize=False)."
        )
    prior = spec.prior
    with empty_model(data) as model:
        values = learned_values(spec)
        noise = tensor(spec.noise_variance(values, data.noise, pt))
        if spec.kernel is not None:
            require_memory(6.0 * data.n_rows**2, f"A kernel on {data.n_rows:,} rows in PyMC", "Use a finite basis.")
            K = spec.kernel_at(values)._matrix(data.kernel_inputs, data.kernel_inputs, pt)
            noise = tensor(K) + (noise if noise.ndim == 2 else pt.diag(noise))
        spelling = "prior_cov" if prior.is_covariance else "prior_precision"
        root = prior_root(spelling, tensor(prior.precision(values)), prior.flat)
        layout = Layout(prior.flat, data.n_rows, drops_rows=False, dim="coef")
        marginal_variable(
            "y", layout, tensor(data.dense_X), noise, tensor(prior.mean), root, observed=data.y, dims="obs"
        )
    return model
