"""A fit's data in a file: the design with its training state, and the rows or their summaries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_wreg._data.arrays import ArrayDesign
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._data.formula.equation import EquationDesign
from bayes_wreg._data.formula.functions import PI
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._data.imperfect import plain_column
from bayes_wreg._data.noise import SPELLINGS
from bayes_wreg._data.records import Design, InputErrors, Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._linalg.compensated import Double
from bayes_wreg._linalg.summary import Summary
from bayes_wreg._priors.arguments import Labelled
from bayes_wreg._problem.description import Described
from bayes_wreg._storage.netcdf import Arrays
from bayes_wreg._storage.values import decode, encode


def store_design(design: Design, arrays: Arrays) -> dict[str, Any]:
    """What the design learned from the first fit. The formula or basis itself is stored with the model."""
    names = {"response": design.response_name, "inputs": design.input_names, "coefficients": design.coef_names}
    if isinstance(design, FormulaDesign):
        return names | {
            "input_kinds": list(design.kinds.values()),
            "every_level": design.every_level,
            "kernel_inputs": design.kernel_names,
            "kernel_levels": design.kernel_levels,
            "state": design.state,
            "groupings": list(parse(design.formula).groupings),
        }
    assert isinstance(design, ArrayDesign)
    return names | {
        "linear": design.linear,
        "named_inputs": design.named,
        "one_dimensional": design.flat_input,
        "centers": encode(design.centers, "centers", arrays),
    }


def restore_design(
    stored: Mapping[str, Any], arrays: Arrays, formula: str | None, basis: Any, parameters: Any
) -> Design:
    """The design that `store_design` stored, for a model with this formula and parameters, or this basis."""
    inputs = tuple(stored["inputs"])
    coefficients = tuple(stored["coefficients"])
    if formula is None:
        return ArrayDesign(
            basis=basis,
            linear=stored["linear"],
            input_names=inputs,
            named=stored["named_inputs"],
            flat_input=stored["one_dimensional"],
            response_name=stored["response"],
            coef_names=coefficients,
            centers=decode(stored["centers"], arrays),
        )

    design: FormulaDesign
    if parse(formula).is_equation:
        design = EquationDesign.of(formula, parameters or {}, inputs)
        if PI in coefficients:  # Before release 0.3.0, that name was not the constant.
            fixed = {name: value for name, value in design.fixed.items() if name != PI}
            design = replace(design, coefficients=coefficients, fixed=fixed)
    else:
        design = FormulaDesign(formula, tuple(stored["every_level"]), (), {}, {})
    kinds = dict(zip(inputs, stored["input_kinds"], strict=True))
    design = replace(design, kernel_names=tuple(stored["kernel_inputs"]), kinds=kinds, state=stored["state"])
    design = replace(design, kernel_levels=tuple(stored["kernel_levels"]))
    if design.coef_names != coefficients:
        raise ValueError("its formula does not make its coefficients")
    return design


def with_priors_as_fitted(model: Described, design: Design) -> Described:
    """The model without prior labels that match no coefficient. A fit saved before 0.3 read those by position."""
    by_position: dict[str, Any] = {}
    for name in ("prior_mean", "prior_sd", "prior_precision", "prior_cov"):
        prior = getattr(model, name)
        if isinstance(prior, Labelled) and set(prior.names).isdisjoint(design.coef_names):
            by_position[name] = prior.values
    return replace(model, **by_position) if by_position else model


def _store_noise(noise: StatedNoise, arrays: Arrays) -> dict[str, Any]:
    is_sparse = sparse.issparse(noise.values)
    if is_sparse:
        entries = sparse.coo_array(noise.values)
        arrays.put("noise", entries.data, "entry")
        arrays.put("noise_pairs", np.column_stack(entries.coords).astype(np.int64), "entry")
    else:
        arrays.put("noise", noise.values, "row")

    if noise.groups is not None:
        arrays.put("noise_group", noise.groups.astype(np.int64), "row")
    if noise.covariates is not None:
        arrays.put("noise_covariates", noise.covariates, "row")
    if noise.limits is not None:
        arrays.put("limit", noise.limits.astype(np.int32), "row")
    errors = noise.input_errors
    if errors is not None:
        arrays.put("input_sd", errors.sd, "row")
        if errors.corr is not None:
            arrays.put("error_corr", errors.corr, "row")

    return {
        "argument": noise.argument,
        "noisy_inputs": errors and dict(zip(errors.names, errors.spread.tolist(), strict=True)),
        "sparse": is_sparse,
        "groups": encode(noise.labels, "noise_group", arrays),
        "covariates": noise.covariate_names,
        "columns": dict(noise.columns),
    }


def _restore_noise(stored: Mapping[str, Any], arrays: Arrays, design: Design) -> StatedNoise:
    if stored["argument"] not in (None, *SPELLINGS):
        raise ValueError(f"it states its noise as {stored['argument']!r}")

    values = arrays["noise"]
    if stored["sparse"]:
        n_rows = len(arrays["y"])
        values = sparse.csr_array((values, tuple(arrays["noise_pairs"].T)), (n_rows, n_rows))

    input_errors = None
    spreads = stored["noisy_inputs"]
    if spreads:
        columns = tuple(plain_column(design, name) for name in spreads)
        spread = np.array([*spreads.values()], float)
        input_errors = InputErrors(tuple(spreads), columns, arrays["input_sd"], spread, arrays.get("error_corr"))

    return StatedNoise(
        argument=stored["argument"],
        values=values,
        groups=arrays.get("noise_group"),
        labels=decode(stored["groups"], arrays),
        covariates=arrays.get("noise_covariates"),
        covariate_names=tuple(stored["covariates"]),
        columns=stored["columns"],
        limits=arrays.get("limit"),
        input_errors=input_errors,
    )


def store_rows(data: Observations, arrays: Arrays) -> dict[str, Any]:
    """The inputs, y and the noise. The design matrix is left out, since the design makes it again."""
    data.verify()
    arrays.put("position", data.rows.astype(np.int64), "row")
    arrays.put("y", data.y, "row")

    labels = {}
    if isinstance(data.design, FormulaDesign):
        for index, (name, column) in enumerate(data.inputs.items()):
            if column.dtype == "category":
                used = column.cat.remove_unused_categories().cat
                labels[name] = encode(used.categories.tolist(), name, arrays)
                column = used.codes.astype(np.int32)
            arrays.put(f"input_{index}", column, "row")
    else:
        inputs = np.asarray(data.inputs)
        arrays.put("inputs", inputs if inputs.dtype == np.float32 else inputs.astype(np.float64, copy=False), "row")

    noise = _store_noise(data.noise, arrays)
    return {"n_given": int(data.n_given), "n_missing": int(data.n_missing), "labels": labels, "noise": noise}


def restore_rows(stored: Mapping[str, Any], arrays: Arrays, design: Design) -> Observations:
    """The rows that `store_rows` stored, with their design matrix made again."""
    y = arrays["y"]
    rows = arrays["position"]

    inputs: Any
    if isinstance(design, FormulaDesign):
        columns = {name: arrays[f"input_{index}"] for index, name in enumerate(design.input_names)}
        for name, labels in stored["labels"].items():
            columns[name] = pd.Categorical.from_codes(columns[name], decode(labels, arrays))
        inputs = pd.DataFrame(columns, index=pd.RangeIndex(len(y)))
    else:
        inputs = arrays["inputs"]

    noise = _restore_noise(stored["noise"], arrays, design)
    if noise.input_errors is not None and isinstance(design, EquationDesign):
        design = replace(design, has_noisy_inputs=True)
    return Observations(
        design, inputs, design.matrix(inputs, rows), y, noise, rows, stored["n_given"], stored["n_missing"]
    )


def store_summaries(data: Summaries, arrays: Arrays) -> dict[str, Any]:
    """Each group's Gram matrix, as the two halves of its double-double numbers."""
    arrays.put("gram_high", [group.gram.hi for group in data.groups], "group")
    arrays.put("gram_low", [group.gram.lo for group in data.groups], "group")
    arrays.put("group_rows", np.array([group.n_rows for group in data.groups], dtype=np.int64), "group")
    arrays.put("group_logdet", [group.logdet for group in data.groups], "group")
    return {"n_given": int(data.n_given), "n_missing": int(data.n_missing), "noise": _store_noise(data.noise, arrays)}


def restore_summaries(stored: Mapping[str, Any], arrays: Arrays, design: Design) -> Summaries:
    """The summaries that `store_summaries` stored."""
    parts = zip(*(arrays[name] for name in ("gram_high", "gram_low", "group_rows", "group_logdet")), strict=True)
    groups = tuple(Summary(Double(high, low), int(count), float(logdet)) for high, low, count, logdet in parts)
    size = len(design.coef_names) + 1  # The Gram matrix is that of [X y].
    if {group.gram.hi.shape for group in groups} != {(size, size)}:
        raise ValueError("its summaries are not those of its coefficients")
    return Summaries(
        design, _restore_noise(stored["noise"], arrays, design), groups, stored["n_given"], stored["n_missing"]
    )
