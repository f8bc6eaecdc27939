"""How the variables of an export are named and laid out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Parameter, own_name, trace_labels
from bayes_wreg._problem.problem import Problem
from bayes_wreg._results.fit import Fit

_MOST_INPUTS = 30
"""An array with more columns than this is one variable."""

Axes = Mapping[str, Sequence[Any]]
"""The labels along each axis of a variable, leaving aside the chain and the draw."""
Variables = dict[str, tuple[Axes, Array]]
"""By name: the axes with their labels, and the values."""


def drawn_parameters(fit: Fit) -> list[Parameter]:
    """The hyperparameters that have draws. One that is plugged in has none, since it would seem known exactly."""
    return [parameter for parameter in fit.problem.parameters if parameter.in_mean or not fit.learned.is_single]


def hyperparameter_variables(fit: Fit, points: Array) -> Variables:
    """A variable for each of the `drawn_parameters`, from the draws (B, K) of them all."""
    values = fit.problem.split(points)
    shown = (parameter for parameter in drawn_parameters(fit) if parameter.is_shown)
    return {parameter.trace_name: (parameter.axes, values[parameter.name]) for parameter in shown}


def input_variables(data: Observations, row_axis: Axes) -> Variables:
    """Each input as it was given, followed by the stated errors and limits."""
    variables = _inputs(data, row_axis)

    noise = data.noise
    if noise.argument is not None:
        variables[free_name("noise_sd", variables)] = (row_axis, np.sqrt(noise.row_variance))
    if noise.limits is not None:
        variables[free_name("limit", variables)] = (row_axis, noise.limits.astype(int))
    if errors := noise.input_errors:
        taken = set(variables)
        for column, name in enumerate(errors.names):
            variables[free_name(f"input_sd.{name}", taken)] = (row_axis, errors.sd[:, column].copy())
            if errors.corr is not None:
                variables[free_name(f"error_corr.{name}", taken)] = (row_axis, errors.corr[:, column].copy())

    return {free_name(name, ["obs", *(variables.keys() - {name})]): variable for name, variable in variables.items()}


def _inputs(data: Observations, row_axis: Axes) -> Variables:
    names = data.design.input_names
    if not isinstance(data.inputs, pd.DataFrame):
        if len(names) > _MOST_INPUTS:
            return {"X": ({**row_axis, "input": names}, np.array(data.inputs))}
        return {name: (row_axis, column) for name, column in zip(names, np.array(data.inputs).T, strict=True)}

    def is_categorical(item: tuple[Any, Any]) -> bool:
        name, column = item
        return column.dtype.kind not in "iuf" or name in data.design.grouping_columns

    # Numbers come first, since ArviZ plots along the first input.
    variables: Variables = {}
    for name, column in sorted(data.inputs.items(), key=is_categorical):
        values = np.array(trace_labels(column.tolist())) if column.dtype == "category" else column.to_numpy(copy=True)
        variables[str(name)] = (row_axis, values)
    return variables


def free_name(name: str, taken: Collection[str]) -> str:
    """`name`, changed if need be so that a tree can hold it beside those `taken`."""
    name = name.replace("/", "_")
    while name in taken or name in ("chain", "draw"):
        name += "_"
    return name


def by_term(variables: Variables, problem: Problem) -> Variables:
    """The same variables, with one for each term of the formula in place of the vector of coefficients."""
    if problem.w_name not in variables:
        return variables
    axes, w = variables[problem.w_name]
    if not axes:  # The log density of a correlated prior is one number, and cannot be split.
        return variables

    design = problem.data.design
    columns_of = design.terms or {name: (column,) for column, name in enumerate(design.coef_names[: design.n_shown])}
    reserved = _reserved_names(problem)

    terms: Variables = {}
    for term, columns in columns_of.items():
        if coefficients := [design.coef_names[column] for column in columns]:
            name = free_name(term, {*reserved, *terms})
            term_axes = {} if coefficients == [term] else {f"{name}_dim": coefficients}
            terms[name] = (term_axes, w[:, list(columns)])
    return terms | {name: variable for name, variable in variables.items() if name != problem.w_name}


def _reserved_names(problem: Problem) -> set[str]:
    """The names of the other variables and axes, which no term may take."""
    names = {"obs", own_name("mu", problem.parameters)}
    for latent in problem.latents:
        if latent.name != problem.w_name:
            names.update([latent.name, *latent.axes])
    for parameter in problem.parameters:
        names.update([parameter.trace_name, *parameter.axes])
    return names


def dataset(variables: Variables, sample_axes: Mapping[str, Array]) -> xr.Dataset:
    """One group of the tree. Each variable's draws are laid out along `sample_axes`, which data do not have."""
    arrays = {}
    labels = dict(sample_axes)
    for name, (axes, values) in variables.items():
        labels |= {dim: np.asarray(dim_labels) for dim, dim_labels in axes.items()}
        dims = (*sample_axes, *axes)
        arrays[name] = (dims, values.reshape([len(labels[dim]) for dim in dims]))
    return xr.Dataset(arrays, labels, {"inference_library": "bayes_wreg", "sample_dims": list(sample_axes)})
