"""Exact draws of the coefficients that a model integrated out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from arviz_base import convert_to_datatree
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors

from bayes_wreg._common import Array, Seed, generator, slices
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._progress import shows_progress
from bayes_wreg._threads import one_blas_thread
from bayes_wreg.pymc._compile import interpreted
from bayes_wreg.pymc._density import Layout, Whitened
from bayes_wreg.pymc._variable import data_of, layout_of

_BATCH_NUMBERS = 2**21
"""Draws are made in batches whose matrices hold about this many numbers, to bound the memory."""


@shows_progress("Recovering the coefficients")
def recover_coef(trace: xr.DataTree, *, model: pm.Model, rng: Seed = None) -> xr.DataTree:
    """Draw the coefficients that each `MarginalRegression` integrated out.

    Each draw comes from their exact Gaussian posterior, given y and that draw of the model's other variables. The data
    are those that the trace records, whatever ``pm.set_data`` has done since.

    Parameters
    ----------
    trace
        The result of ``pm.sample``.
    model
        The model that was sampled.
    rng
        A seed or a NumPy Generator.

    Returns
    -------
    xarray.DataTree or arviz.InferenceData
        A copy of `trace`, of the same type, whose posterior also holds ``{name}_coef``.

    Raises
    ------
    InputError
        If `model` has no such regression, or `trace` is not from it; or if the model's data have been replaced, and
        the trace does not record which it was drawn with.
    """
    random = generator(rng)
    layouts = {}
    for y in model.observed_RVs:
        layout = layout_of(y)
        if layout is not None and len(layout.flat):
            layouts[y] = layout
    if not layouts:
        raise InputError(
            Argument("model"),
            " has no MarginalRegression with coefficients.",
            cure="Pass the model that the trace came from.",
        )

    tree = convert_to_datatree(trace)
    if "posterior" not in tree.children:
        raise InputError(Argument("trace"), " has no posterior group.", cure="Pass the result of pm.sample.")
    posterior = tree["posterior"].to_dataset()
    for y, layout in layouts.items():
        labels = model.coords.get(layout.dim)
        posterior[f"{y.name}_coef"] = xr.DataArray(
            _draws(y, layout, model, tree, random),
            dims=("chain", "draw", layout.dim),
            coords=None if labels is None else {layout.dim: list(labels)},
        )

    # PyMC's own functions take only the kind of trace that they made: InferenceData on PyMC 5.
    result = trace.copy() if hasattr(trace, "posterior") else tree
    result["posterior"] = posterior
    return result


def _draws(y: Any, layout: Layout, model: pm.Model, tree: xr.DataTree, rng: np.random.Generator) -> Array:
    """Draw the coefficients of the regression `y` once for each draw in the trace: (chains, draws, D)."""
    posterior = tree["posterior"].to_dataset()
    parameters = list(y.owner.op.dist_params(y.owner))
    upstream = set(ancestors(parameters, blockers=model.basic_RVs))
    parents = [variable for variable in model.free_RVs if variable in upstream]
    parent_draws = _pooled_draws(parents, posterior, y.name)

    # Write the regression as a function of one draw of its parents. Observed variables stand for their data.
    placeholders = {parent: parent.type() for parent in parents}
    data = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs if variable in upstream}
    expressions = [model.rvs_to_values[y], *clone_replace(parameters, placeholders | data)]
    observed, X, noise, mean, root = _as_sampled(y, model, tree, expressions)
    with interpreted():
        layout = replace(layout, n_rows=len(observed.eval()))
    regression = Whitened(layout, observed, X, noise, mean, root)
    evaluate = _batched_function(list(placeholders.values()), [regression.Z, regression.r, mean, root])

    n_chains = posterior.sizes["chain"]
    n_draws = posterior.sizes["draw"]
    n_coefs = len(layout.flat)
    numbers_per_draw = regression.n_rows * n_coefs + regression.n_rows**noise.ndim + n_coefs**root.ndim
    draw = _dual_draws if regression.is_wide else _primal_draws

    w = np.empty((n_chains * n_draws, n_coefs))
    with one_blas_thread():
        for batch in slices(len(w), _BATCH_NUMBERS // numbers_per_draw):
            Z, r, means, roots = evaluate(*(values[batch] for values in parent_draws))
            if not (np.isfinite(Z).all() and np.isfinite(r).all()):
                raise InputError(
                    f"The noise or prior of {y.name!r} is invalid at some draws.",
                    cure="Pass this model's trace.",
                    argument="trace",
                )
            u = draw(Z, r[..., None], layout.flat, batch.stop - batch.start, rng)
            w[batch] = means + (roots * u[..., 0] if root.ndim == 1 else (roots @ u)[..., 0])
    return w.reshape(n_chains, n_draws, n_coefs)


def _pooled_draws(parents: list[Any], posterior: xr.Dataset, name: str) -> list[Array]:
    """The draws of each variable on which the regression `name` depends, with the chains end to end."""
    if absent := [parent.name for parent in parents if parent.name not in posterior]:
        raise InputError(
            Argument("trace"),
            f" lacks {listed(absent)}, on which {name!r} depends.",
            cure="Pass the trace of this model.",
        )
    return [
        np.concatenate(posterior[parent.name].transpose("chain", "draw", ...).values).astype(parent.dtype)
        for parent in parents
    ]


def _batched_function(inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Array]]:
    """A function that evaluates `outputs` for many values of `inputs`, which it takes along a new first axis."""
    batched = {single: single.type.clone(shape=(None, *single.type.shape))() for single in inputs}
    with interpreted():
        return pytensor.function(list(batched.values()), vectorize_graph(outputs, batched), on_unused_input="ignore")


def _as_sampled(y: Any, model: pm.Model, tree: xr.DataTree, expressions: list[Any]) -> list[Any]:
    """The expressions, with each `pm.Data` in them as the trace recorded it."""
    recorded = _recorded_data(model, tree)
    data = data_of(model, expressions)
    _require_unchanged([variable for variable in data if variable.name not in recorded], y.owner.op.first_data)

    constants = {}
    for variable in data:
        if variable.name in recorded:
            values = np.asarray(recorded[variable.name], dtype=variable.dtype)
            constants[variable] = pt.constant(values.reshape(()) if variable.ndim == 0 else values)
    return clone_replace(expressions, constants)


def _recorded_data(model: pm.Model, tree: xr.DataTree) -> dict[Any, Any]:
    """The data in a trace, by the name of their `pm.Data`."""
    recorded = dict(tree["constant_data"].data_vars) if "constant_data" in tree.children else {}
    if "observed_data" in tree.children:
        observed = tree["observed_data"].data_vars
        for variable in model.observed_RVs:
            if variable.name in observed:
                recorded[model.rvs_to_values[variable].name] = observed[variable.name]
    return recorded


def _require_unchanged(unrecorded: list[Any], first_values: dict[str, Array]) -> None:
    """Raise if data that the trace does not record differ from those with which the model was built."""
    replaced = [
        variable.name
        for variable in unrecorded
        if variable.name in first_values
        and not np.array_equal(variable.get_value(), first_values[variable.name], equal_nan=True)
    ]
    if replaced:
        raise InputError(
            f"The data {listed(replaced)} have been replaced, and the trace does not say which it was drawn with.",
            cure="Pass the whole trace, with its constant_data and observed_data. Or put the first data back with "
            "pm.set_data, or build the model on the data that were sampled.",
            argument="trace",
        )


def _above(top: Array, bottom: Array) -> Array:
    """Stack each matrix of the batch `top` on the one matrix `bottom`."""
    return np.concatenate([top, np.broadcast_to(bottom, top.shape[:-2] + bottom.shape)], axis=-2)


def _primal_draws(Z: Array, r: Array, flat: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw u given r = Z u + e, by D×D systems: (count, D, 1). Z and r have a leading axis if they vary by draw.

    If QR is Z stacked on a row for each proper prior, a draw is R⁻¹(Qᵀr + z), where z is standard normal.
    """
    Q, R = np.linalg.qr(_above(Z, np.eye(len(flat))[~flat]))
    z = rng.standard_normal((count, len(flat), 1))
    return np.linalg.solve(R, Q[..., : Z.shape[-2], :].mT @ r + z)


def _dual_draws(Z: Array, r: Array, flat: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw u given r = Z u + e, by N×N systems.

    With the proper columns Zₚ counted as noise, the covariance is RᵀR = I + Zₚ Zₚᵀ, and the flat entries are drawn
    under that. The others are drawn from their prior, and then moved by Zₚᵀ(RᵀR)⁻¹(r − Z u − e) for a draw of e. This
    is Matheron's rule.
    """
    n_rows = Z.shape[-2]
    Z_proper = Z[..., ~flat]
    R: Any = np.linalg.qr(_above(Z_proper.mT, np.eye(n_rows)), mode="r")

    u = rng.standard_normal((count, len(flat), 1))
    if flat.any():
        whitened_Z = np.linalg.solve(R.mT, Z[..., flat])
        whitened_r = np.linalg.solve(R.mT, r)
        u[:, flat] = _primal_draws(whitened_Z, whitened_r, flat[flat], count, rng)

    residual = r - Z @ u - rng.standard_normal((count, n_rows, 1))
    u[:, ~flat] += Z_proper.mT @ np.linalg.solve(R, np.linalg.solve(R.mT, residual))
    return u
