"""The observed PyMC variable behind `MarginalRegression` and `to_pymc(marginalize=True)`."""

from __future__ import annotations

import traceback
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg.pymc._density import Layout, Whitened, cholesky

_PREDICT = "Predict from bw.pymc.unmarginalize(model), with the trace that bw.pymc.recover_coef returns."


def prior_root(argument: str, given: Any, flat: Array) -> Any:
    """The `root` of `Whitened` for a (D,) or (D, D) tensor in the spelling `argument`. NaN where that is invalid."""
    if argument == "prior_cov":
        return cholesky(given)
    if given.ndim == 2:
        factor = cholesky(given + np.diag(flat.astype(np.float64)))
        return pt.linalg.solve_triangular(factor.T, np.eye(len(flat)), lower=False, check_finite=False)
    proper = pt.where(flat, 1.0, given)
    # pm.Data could give a flat coefficient a proper prior later, which the density would not see.
    valid = (proper >= 0) & (~flat | pt.eq(given, np.inf if argument == "prior_sd" else 0))
    return pt.where(valid, proper if argument == "prior_sd" else proper**-0.5, np.nan)


def marginal_variable(name: str, layout: Layout, X: Any, noise: Any, mean: Any, root: Any, **kwargs: Any) -> Any:
    """Add the variable to the current model. The parameters are those of `Whitened`."""

    def logp(y: Any, *parameters: Any) -> Any:
        return Whitened(layout, y, *parameters).log_density()

    def random(X: Array, noise: Array, mean: Array, root: Array, *, rng: np.random.Generator, size: Any) -> Array:
        if layout.flat.any():
            raise InputError(
                f"{name!r} has a flat prior, from which no coefficients can be drawn.",
                cure=_PREDICT if _predicting() else "Give every coefficient a proper prior, with prior_sd.",
                argument="prior_sd",
            )
        if _predicting():
            fault = f"Draws of {name!r} would take coefficients from their prior, and so ignore the data."
            raise InputError(fault, cure=_PREDICT, argument="model")
        batch = tuple(size) if size is not None else X.shape[:-2]
        u, e = rng.standard_normal((*batch, X.shape[-1], 1)), rng.standard_normal((*batch, X.shape[-2], 1))
        w = mean[..., None] + (root @ u if full_prior else root[..., None] * u)
        return (X @ w + (np.linalg.cholesky(noise) @ e if full_noise else np.sqrt(noise)[..., None] * e))[..., 0]

    full_noise, full_prior = noise.ndim == 2, root.ndim == 2
    variable = pm.CustomDist(
        name,
        X,
        noise,
        mean,
        root,
        logp=logp,
        random=random,
        support_point=lambda rv, size, X, noise, mean, root: X @ mean,
        signature=f"(n,d),{'(n,n)' if full_noise else '(n)'},(d),{'(d,d)' if full_prior else '(d)'}->(n)",
        class_name="MarginalRegression",
        **kwargs,
    )
    # CustomDist makes a class for each variable, and that class survives every copy of the model.
    type(variable.owner.op).regression_layout = layout
    model = pm.modelcontext(None).root
    inputs = data_of(model, [X, noise, mean, root, model.rvs_to_values[variable]])
    type(variable.owner.op).first_data = {each.name: each.get_value() for each in inputs}
    return variable


def _predicting() -> bool:
    """Whether a posterior predictive is being drawn. PyMC does not tell a variable why it is asked for draws."""
    return any(frame.f_code.co_name == "sample_posterior_predictive" for frame, _ in traceback.walk_stack(None))


def data_of(model: pm.Model, expressions: list[Any]) -> list[Any]:
    """The `pm.Data` that some expressions read themselves, and not through a random variable."""
    reached = ancestors(expressions, blockers=model.basic_RVs)
    return [each for each in reached if isinstance(each, SharedVariable) and each in model.data_vars]


def layout_of(variable: Any) -> Layout | None:
    """The layout of a variable that `marginal_variable` made; None for any other."""
    return getattr(variable.owner.op, "regression_layout", None)
