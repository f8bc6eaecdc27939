"""Exact draws of the coefficients that a model integrated out."""

from __future__ import annotations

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
from bayes_wreg._threads import one_blas_thread
from bayes_wreg.pymc._compile import interpreted
from bayes_wreg.pymc._density import Layout, Whitened
from bayes_wreg.pymc._variable import data_of, layout_of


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
    layouts = {y: layout for y in model.observed_RVs if (layout := layout_of(y)) and len(layout.flat)}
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


def _as_sampled(y: Any, model: pm.Model, tree: xr.DataTree, expressions: list[Any]) -> list[Any]:
    """The expressions, with each `pm.Data` in them as the trace recorded it."""
    recorded = dict(tree["constant_data"].data_vars) if "constant_data" in tree.children else {}
    if "observed_data" in tree.children:
        observed = tree["observed_data"].data_vars
        recorded |= {
            model.rvs_to_values[each].name: observed[each.name] for each in model.observed_RVs if each.name in observed
        }
    data = data_of(model, expressions)
    first_values = y.owner.op.first_data
    unrecorded = [variable for variable in data if variable.name in first_values.keys() - recorded.keys()]
    replaced = [
        variable.name
        for variable in unrecorded
        if not np.array_equal(variable.get_value(), first_values[variable.name], equal_nan=True)
    ]
    if replaced:
        raise InputError(
            f"The data {listed(replaced)} have been replaced, and the trace does not say which it was drawn with.",
            cure="Pass the whole trace, with its constant_data and observed_data. Or put the first data back with "
            "pm.set_data, or build the model on the data that were sampled.",
            argument="trace",
        )

    def as_recorded(each: Any) -> Any:
        values = np.asarray(recorded[each.name], dtype=each.dtype)
        return pt.constant(values.reshape(()) if each.ndim == 0 else values)

    return clone_replace(expressions, {each: as_recorded(each) for each in data if each.name in recorded})


def _draws(y: Any, layout: Layout, model: pm.Model, tree: xr.DataTree, rng: np.random.Generator) -> Array:
    parameters, posterior = list(y.owner.op.dist_params(y.owner)), tree["posterior"].to_dataset()
    reached = set(ancestors(parameters, blockers=model.basic_RVs))
    parents = [variable for variable in model.free_RVs if variable in reached]
    if absent := [variable.name for variable in parents if variable.name not in posterior]:
        raise InputError(
            Argument("trace"),
            f" lacks {listed(absent)}, on which {y.name!r} depends.",
            cure="Pass the trace of this model.",
        )
    single = {variable: variable.type() for variable in parents}
    data = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs if variable in reached}
    expressions = [model.rvs_to_values[y], *clone_replace(parameters, single | data)]
    observed, X, noise, mean, root = _as_sampled(y, model, tree, expressions)
    with interpreted():
        layout = replace(layout, n_rows=len(observed.eval()))
    regression = Whitened(layout, observed, X, noise, mean, root)
    batched = {one: one.type.clone(shape=(None, *one.type.shape))() for one in single.values()}
    with interpreted():
        outputs = vectorize_graph([regression.Z, regression.r, mean, root], batched)
        evaluate = pytensor.function(list(batched.values()), outputs, on_unused_input="ignore")

    chains, draws, size = posterior.sizes["chain"], posterior.sizes["draw"], len(layout.flat)
    values = [np.concatenate(posterior[v.name].transpose("chain", "draw", ...).values).astype(v.dtype) for v in parents]
    per_draw = regression.n_rows * size + regression.n_rows**noise.ndim + size**root.ndim
    result = np.empty((chains * draws, size))
    draw = _dual_draws if regression.is_wide else _primal_draws
    with one_blas_thread():
        for part in slices(len(result), 2**21 // per_draw):
            Z, r, centre, spread = evaluate(*(value[part] for value in values))
            if not (np.isfinite(Z).all() and np.isfinite(r).all()):
                raise InputError(
                    f"The noise or prior of {y.name!r} is invalid at some draws.",
                    cure="Pass this model's trace.",
                    argument="trace",
                )
            u = draw(Z, r[..., None], layout.flat, part.stop - part.start, rng)
            result[part] = centre + (spread * u[..., 0] if root.ndim == 1 else (spread @ u)[..., 0])
    return result.reshape(chains, draws, size)


def _above(top: Array, bottom: Array) -> Array:
    return np.concatenate([top, np.broadcast_to(bottom, top.shape[:-2] + bottom.shape)], axis=-2)


def _primal_draws(Z: Array, r: Array, flat: Array, count: int, rng: np.random.Generator) -> Array:
    """`count` columns u given r = Z u + e. Z and r have a leading axis if they vary by draw."""
    Q, R = np.linalg.qr(_above(Z, np.eye(len(flat))[~flat]))
    normal = rng.standard_normal((count, len(flat), 1))
    return np.linalg.solve(R, Q[..., : Z.shape[-2], :].mT @ r + normal)


def _dual_draws(Z: Array, r: Array, flat: Array, count: int, rng: np.random.Generator) -> Array:
    """The same by N×N systems: the flat entries first, then a prior draw moved by what it leaves of r."""
    n_rows, proper = Z.shape[-2], Z[..., ~flat]
    R: Any = np.linalg.qr(_above(proper.mT, np.eye(n_rows)), mode="r")
    u = rng.standard_normal((count, len(flat), 1))
    if flat.any():
        u[:, flat] = _primal_draws(
            np.linalg.solve(R.mT, Z[..., flat]), np.linalg.solve(R.mT, r), flat[flat], count, rng
        )
    left = r - Z @ u - rng.standard_normal((count, n_rows, 1))
    u[:, ~flat] += proper.mT @ np.linalg.solve(R, np.linalg.solve(R.mT, left))
    return u
