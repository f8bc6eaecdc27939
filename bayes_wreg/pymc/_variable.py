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


def prior_root(argument: str, stated: Any, flat: Array) -> Any:
    """A square root of the prior covariance, as `Whitened` takes it. It is NaN where the prior is invalid.

    `stated` is a (D,) or (D, D) tensor, the value of `argument`: "prior_sd", "prior_precision" or "prior_cov".
    """
    if argument == "prior_cov":
        return cholesky(stated)
    if stated.ndim == 2:  # If the precision is LLᵀ, then L⁻ᵀ is a root of the covariance.
        factor = cholesky(stated + np.diag(flat.astype(np.float64)))
        return pt.linalg.solve_triangular(factor.T, np.eye(len(flat)), lower=False, check_finite=False)

    is_sd = argument == "prior_sd"
    proper = pt.where(flat, 1.0, stated)
    # pm.Data could give a flat coefficient a proper prior later, which the density would not see.
    stays_flat = ~flat | pt.eq(stated, np.inf if is_sd else 0)
    return pt.where((proper >= 0) & stays_flat, proper if is_sd else proper**-0.5, np.nan)


def marginal_variable(name: str, layout: Layout, X: Any, noise: Any, mean: Any, root: Any, **kwargs: Any) -> Any:
    """Add y to the current model, with the marginal likelihood as its density. `Whitened` describes the parameters."""
    noise_is_matrix = noise.ndim == 2
    prior_is_matrix = root.ndim == 2

    def logp(y: Any, *parameters: Any) -> Any:
        return Whitened(layout, y, *parameters).log_density()

    def random(X: Array, noise: Array, mean: Array, root: Array, *, rng: np.random.Generator, size: Any) -> Array:
        _require_prior_draws(name, layout)
        batch = tuple(size) if size is not None else X.shape[:-2]
        u = rng.standard_normal((*batch, X.shape[-1], 1))
        e = rng.standard_normal((*batch, X.shape[-2], 1))
        w = mean[..., None] + (root @ u if prior_is_matrix else root[..., None] * u)
        errors = np.linalg.cholesky(noise) @ e if noise_is_matrix else np.sqrt(noise)[..., None] * e
        return (X @ w + errors)[..., 0]

    variable = pm.CustomDist(
        name,
        X,
        noise,
        mean,
        root,
        logp=logp,
        random=random,
        support_point=lambda rv, size, X, noise, mean, root: X @ mean,
        signature=f"(n,d),{'(n,n)' if noise_is_matrix else '(n)'},(d),{'(d,d)' if prior_is_matrix else '(d)'}->(n)",
        class_name="MarginalRegression",
        **kwargs,
    )

    # CustomDist makes a class for each variable, and that class survives every copy of the model.
    type(variable.owner.op).regression_layout = layout
    model = pm.modelcontext(None).root
    inputs = data_of(model, [X, noise, mean, root, model.rvs_to_values[variable]])
    type(variable.owner.op).first_data = {data.name: data.get_value() for data in inputs}
    return variable


def _require_prior_draws(name: str, layout: Layout) -> None:
    """Refuse to draw y, unless it is for a prior predictive and every coefficient has a proper prior."""
    if layout.flat.any():
        raise InputError(
            f"{name!r} has a flat prior, from which no coefficients can be drawn.",
            cure=_PREDICT if _predicting() else "Give every coefficient a proper prior, with prior_sd.",
            argument="prior_sd",
        )
    if _predicting():
        fault = f"Draws of {name!r} would take coefficients from their prior, and so ignore the data."
        raise InputError(fault, cure=_PREDICT, argument="model")


def _predicting() -> bool:
    """Whether a posterior predictive is being drawn. PyMC does not tell a variable why it is asked for draws."""
    return any(frame.f_code.co_name == "sample_posterior_predictive" for frame, _ in traceback.walk_stack(None))


def data_of(model: pm.Model, expressions: list[Any]) -> list[Any]:
    """The `pm.Data` that some expressions read themselves, and not through a random variable."""
    upstream = ancestors(expressions, blockers=model.basic_RVs)
    return [variable for variable in upstream if isinstance(variable, SharedVariable) and variable in model.data_vars]


def layout_of(variable: Any) -> Layout | None:
    """The layout of a variable that `marginal_variable` made; None for any other."""
    return getattr(variable.owner.op, "regression_layout", None)
