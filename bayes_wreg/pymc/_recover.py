"""Exact draws of the coefficients that a model integrated out."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from arviz_base import convert_to_datatree
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors

from bayes_wreg._common import Array, Seed, generator, slices
from bayes_wreg._errors import InputError, listed
from bayes_wreg._threads import one_blas_thread
from bayes_wreg.pymc._compile import interpreted
from bayes_wreg.pymc._density import Layout, Whitened
from bayes_wreg.pymc._variable import layout_of


def recover_coef(trace: Any, *, model: pm.Model, rng: Seed = None) -> Any:
    """A copy of `trace` whose posterior also holds `{name}_coef` for each `MarginalRegression` in `model`.

    Each draw of the coefficients comes from their exact Gaussian posterior, given y and that draw of the model's other
    variables. Any `pm.Data` must hold what it held during sampling.
    """
    random = generator(rng)
    layouts = {y: layout for y in model.observed_RVs if (layout := layout_of(y)) and len(layout.flat)}
    if not layouts:
        raise InputError("model has no MarginalRegression with coefficients. Pass the model that the trace came from.")
    tree = convert_to_datatree(trace)
    if "posterior" not in tree.children:
        raise InputError("trace has no posterior group. Pass the result of pm.sample.")
    posterior = tree["posterior"].to_dataset()
    for y, layout in layouts.items():
        labels = model.coords.get(layout.dim)
        posterior[f"{y.name}_coef"] = xr.DataArray(
            _draws(y, layout, model, posterior, random),
            dims=("chain", "draw", layout.dim),
            coords=None if labels is None else {layout.dim: list(labels)},
        )
    # PyMC's own functions take only the kind of trace that they made: InferenceData on PyMC 5.
    result = trace.copy() if hasattr(trace, "posterior") else tree
    result["posterior"] = posterior
    return result


def _draws(y: Any, layout: Layout, model: pm.Model, posterior: xr.Dataset, rng: np.random.Generator) -> Array:
    parameters = list(y.owner.op.dist_params(y.owner))
    reached = set(ancestors(parameters, blockers=model.basic_RVs))
    parents = [variable for variable in model.free_RVs if variable in reached]
    if absent := [variable.name for variable in parents if variable.name not in posterior]:
        raise InputError(f"trace lacks {listed(absent)}, on which {y.name!r} depends. Pass the trace of this model.")
    single = {variable: variable.type() for variable in parents}
    data = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs if variable in reached}
    X, noise, mean, root = clone_replace(parameters, single | data)
    regression = Whitened(layout, model.rvs_to_values[y], X, noise, mean, root)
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
                raise InputError(f"The noise or prior of {y.name!r} is invalid at some draws. Pass this model's trace.")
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
