"""How the variables of an export are named and laid out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import own_name, trace_labels
from bayes_wreg._problem.problem import Problem

_MOST_INPUTS = 30
"""An array with more columns than this is one variable."""

Variables = dict[str, tuple[Mapping[str, Sequence[Any]], Array]]
"""By name: the axes with their labels, and the values."""


def input_variables(data: Observations, obs: Mapping[str, Sequence[Any]]) -> Variables:
    """Each input as it was given, numbers first since ArviZ plots along the first; and the stated errors."""
    names, found = data.design.input_names, Variables()
    if isinstance(data.inputs, pd.DataFrame):
        columns, grouped = data.inputs.items(), data.design.grouping_columns
        for name, column in sorted(columns, key=lambda pair: pair[1].dtype.kind not in "iuf" or pair[0] in grouped):
            found[str(name)] = (
                obs,
                np.array(trace_labels(column.tolist())) if column.dtype == "category" else column.to_numpy(copy=True),
            )
    elif len(names) > _MOST_INPUTS:
        found["X"] = {**obs, "input": names}, np.array(data.inputs)
    else:
        found = {name: (obs, column) for name, column in zip(names, np.array(data.inputs).T, strict=True)}
    if data.noise.argument is not None:
        found[free_name("noise_sd", found)] = obs, np.sqrt(data.noise.row_variance)
    if data.noise.limits is not None:
        found[free_name("limit", found)] = obs, data.noise.limits.astype(int)
    if errors := data.noise.input_errors:
        found |= {
            free_name(f"input_sd.{name}", found): (obs, errors.sd[:, at].copy()) for at, name in enumerate(errors.names)
        }
    return {free_name(name, ["obs", *(found.keys() - {name})]): each for name, each in found.items()}


def free_name(name: str, taken: Collection[str]) -> str:
    """`name` as a tree can hold it beside those `taken`."""
    name = name.replace("/", "_")
    while name in taken or name in ("chain", "draw"):
        name += "_"
    return name


def by_term(variables: Variables, problem: Problem) -> Variables:
    """With a variable for each term in place of `w`."""
    if not variables.get(problem.w_name, ({},))[0]:
        return variables
    design, w, found = problem.data.design, variables[problem.w_name][1], Variables()
    others = {name: each for name, each in variables.items() if name != problem.w_name}
    taken = {
        "obs",
        own_name("mu", problem.parameters),
        *(name for each in problem.latents if each.name != problem.w_name for name in (each.name, *each.axes)),
    }
    taken |= {name for each in problem.parameters for name in (each.trace_name, *each.axes)}
    for term, columns in (design.terms or {name: (at,) for at, name in enumerate(design.coef_names)}).items():
        names, name = [design.coef_names[at] for at in columns], free_name(term, {*taken, *found})
        if names:
            found[name] = {} if names == [term] else {f"{name}_dim": names}, w[:, list(columns)]
    return found | others


def dataset(variables: Variables, leading: Mapping[str, Array]) -> xr.Dataset:
    arrays, labels = {}, dict(leading)
    for name, (axes, values) in variables.items():
        labels |= {dim: np.asarray(each) for dim, each in axes.items()}
        arrays[name] = ((*leading, *axes), values.reshape([len(labels[dim]) for dim in (*leading, *axes)]))
    return xr.Dataset(arrays, labels, {"inference_library": "bayes_wreg", "sample_dims": list(leading)})
