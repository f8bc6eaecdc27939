"""Putting the coefficients of each `MarginalRegression` back into its model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from bayes_wreg._errors import Argument, InputError
from bayes_wreg._progress import shows_progress
from bayes_wreg.pymc._coefficients import independent, partly_flat
from bayes_wreg.pymc._compile import at_some_point
from bayes_wreg.pymc._density import Layout
from bayes_wreg.pymc._variable import layout_of


@shows_progress("Writing the model in PyMC")
def unmarginalize(model: pm.Model) -> pm.Model:
    """Copy a model, with each `MarginalRegression` as coefficients and an ordinary likelihood.

    With the trace from `recover_coef`, PyMC's own ``sample_posterior_predictive``, ``set_data`` and
    ``compute_log_likelihood`` work on the copy.

    Parameters
    ----------
    model
        It is left as it is, and shares no ``pm.Data`` with the copy.

    Returns
    -------
    pymc.Model
        Each regression is the variable ``{name}_coef``, and a ``Normal`` or ``MvNormal`` called ``name``.

    Raises
    ------
    InputError
        If `model` has no such regression.
    """
    if not isinstance(model, pm.Model) or not any(map(layout_of, model.observed_RVs)):
        fault = " must be a pm.Model that has a MarginalRegression."
        raise InputError(Argument("model"), fault, cure="Pass the model that was sampled.")
    with _copied(model) as copy:
        for y in list(copy.observed_RVs):
            if layout := layout_of(y):
                _replace(copy, y, layout)
    return _copied(copy)  # This puts each variable after those that it depends on.


def _copied(model: pm.Model) -> pm.Model:
    """A copy with the same initial values. PyMC refuses to copy a model while it has any."""
    initial_values = model.rvs_to_initial_values
    model.rvs_to_initial_values = dict.fromkeys(initial_values)
    try:
        copy = model.copy()
    finally:
        model.rvs_to_initial_values = initial_values

    for variable, value in initial_values.items():
        if value is not None and not isinstance(value, pt.TensorVariable):  # An expression belongs to the original.
            copy.set_initval(copy[variable.name], value)
    return copy


def _coefficients(name: str, layout: Layout, mean: Any, root: Any) -> Any:
    """Add the coefficients to the current model, with the prior mean and the root of the prior covariance."""
    if root.ndim == 1 or layout.flat.all():
        return independent(name, mean, root, layout.flat, layout.dim)
    proper = root[np.flatnonzero(~layout.flat)]
    if layout.flat.any():
        return partly_flat(name, mean, layout.flat, proper @ proper.T, pm.MvNormal, "cov", layout.dim)
    return pm.MvNormal(name, mean, cov=proper @ proper.T, dims=layout.dim)


def _normal_or_absent(value: Any, mu: Any, sigma: Any) -> Any:
    """The log density of a row, which with an infinite sd counts for nothing."""
    return pt.where(pt.isinf(sigma), 0.0, pm.logp(pm.Normal.dist(mu, pt.where(pt.isinf(sigma), 1.0, sigma)), value))


def _random_normal(mu: Any, sigma: Any, rng: np.random.Generator, size: Any) -> Any:
    return rng.normal(mu, sigma, size)


def _replace(model: pm.Model, y: Any, layout: Layout) -> None:
    """Replace the marginal regression `y` by its coefficients and a normal likelihood of the same name."""
    X, noise, mean, root = y.owner.op.dist_params(y.owner)
    has_absent_rows = layout.drops_rows and noise.ndim == 1 and np.isinf(at_some_point(model, [noise])[0]).any()
    curve = X @ _coefficients(f"{y.name}_coef", layout, mean, root) if len(layout.flat) else pt.zeros(X.shape[:1])

    settings = {**_unregister(model, y), "shape": X.shape[:1]}
    if noise.ndim == 2:
        new = pm.MvNormal(y.name, curve, cov=noise, **settings)
    elif has_absent_rows:
        new = pm.CustomDist(y.name, curve, pt.sqrt(noise), logp=_normal_or_absent, random=_random_normal, **settings)
    else:
        new = pm.Normal(y.name, curve, pt.sqrt(noise), **settings)

    # Whatever depended on the old variable must depend on the new one.
    for node in {variable.owner for variable in ancestors(model.named_vars.values()) if variable.owner}:
        node.inputs[:] = [new if variable is y else variable for variable in node.inputs]


def _unregister(model: pm.Model, y: Any) -> dict[str, Any]:
    """Remove an observed variable from the model, and return the `observed` and `dims` that it was made with."""
    observed = model.rvs_to_values.pop(y)
    del model.values_to_rvs[observed]
    del model.rvs_to_transforms[y]
    del model.named_vars[y.name]
    model.observed_RVs.remove(y)
    return {
        "observed": observed.data if isinstance(observed, pt.TensorConstant) else observed,
        "dims": model.named_vars_to_dims.pop(y.name, None),
    }
