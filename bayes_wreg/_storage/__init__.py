"""Saving a fit to one NetCDF file, and loading it without running anything from the file.

A file holds the model, the design's training state, the rows (or their summaries) and the outcome of inference.
Loading solves the linear algebra again, but never the inference. Every key of the format is spelled out in this
folder, so renaming a field elsewhere cannot change a file. docs/reference/files.md lays the format out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, FitError, InputError, Notices, listed, quietly
from bayes_wreg._inference.learned import Learned
from bayes_wreg._problem import auto
from bayes_wreg._problem.bind import bind
from bayes_wreg._problem.description import Described
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.own_functions import fingerprint, require_same_functions
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._solvers.plan import plan
from bayes_wreg._storage import netcdf, rows
from bayes_wreg._storage.added import completed
from bayes_wreg._storage.values import decode, encode
from bayes_wreg._version import __version__

# Each key in the file, with the field that it fills. Those of the model are its public arguments.
_MODEL: tuple[str, ...] = (
    "formula",
    "basis",
    "prior_precision",
    "prior_sd",
    "prior_cov",
    "prior_mean",
    "kernel",
    "noise",
)
_MODEL += ("group_sd", "group_corr", "parameters")
_LEARNED = {
    "method": "method",
    "points": "points",
    "weights": "weights",
    "centre": "centre",
    "chains": "chains",
    "log_evidence": "log_evidence",
    "evidence_error": "evidence_error",
    "estimate": "estimate",
    "grid": "grid",
    "cdf": "cdf",
    "orders": "orders",
    "probes": "probes",
    "probe_orders": "probe_orders",
    "outskirts": "outskirts",
    "outskirt_masses": "outskirt_masses",
    "frame": "frame",
    "factors": "factors",
    "multipliers": "multipliers",
    "shifts": "shifts",
    "row_weight": "row_weight",
    "population_mean": "population_mean",
    "weighted_sds": "weighted_sds",
    "coefficient_order": "coefficient_order",
    "fineness": "fineness",
}


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(Argument("path"), f" must be a file's name or a Path, not {path!r}.")
    return Path(path).expanduser()


def _store_auto_arguments(fit: Fit, arrays: netcdf.Arrays) -> dict[str, Any]:
    """The model's arguments that held `Auto()`, as they were written. A grouping that `group_sd` omits has it too."""
    if fit.as_written is None:
        return {}
    keys = [key for key in _MODEL if key == "group_sd" or auto.has_auto(getattr(fit.as_written, key))]
    return {key: encode(getattr(fit.as_written, key), f"auto_{key}", arrays) for key in keys}


def write(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write `fit` to `path`, replacing any file there only once the new one is whole."""
    arrays = netcdf.Arrays()
    data = fit.problem.data
    description = {
        "written_by": f"bayes-wreg {__version__}",
        "model": {key: encode(getattr(fit.model, key), key, arrays) for key in _MODEL},
        "functions": fit.model._parsed.own_functions if fit.model.functions else [],
        "fingerprint": fingerprint(fit).tolist(),
        "auto_arguments": _store_auto_arguments(fit, arrays),
        "priors_saw_data": fit.saw_data,
        "warnings": fit.notices.warnings,
        "failures": [str(failure) for failure in fit.notices.failures],
        "form": fit.solver.form,
        "design": rows.store_design(data.design, arrays),
        "learned_names": fit.problem.entry_names,
        "learned": {key: encode(getattr(fit.learned, to), f"learned_{key}", arrays) for key, to in _LEARNED.items()},
    }
    if isinstance(data, Observations):
        description["rows"] = rows.store_rows(data, arrays)
    else:
        description["summaries"] = rows.store_summaries(data, arrays)
    names = data.design.coef_names[: data.design.n_shown]
    if names:  # The answer itself, for other programs. `read` does not use it.
        with quietly():  # A moment that does not exist is NaN.
            coef = Predictive.of_coefficients(fit)
            arrays.put("coef_mean", coef.mean, "coef")
            arrays.put("coef_sd", coef.sd, "coef")
        arrays.put("coef", np.array([name.replace("\0", "") for name in names], dtype=object), "coef")
    netcdf.write(_path(path), description, arrays)


def read(path: str | os.PathLike[str], kind: type[Described], functions: Any = None) -> tuple[Described, Fit]:
    """The model, as a `kind`, and the fit that `write` wrote to `path`."""
    path = _path(path)
    description, arrays = netcdf.read(path)
    functions = _functions_for(description.get("functions"), functions)
    try:
        with quietly():  # Whoever made the fit was warned.
            model, fit = _restore(completed(description), arrays, partial(kind, functions=functions))
            saved = np.array(description["fingerprint"], float)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, ArithmeticError, RecursionError) as error:
        raise netcdf.damaged(path, error) from error
    require_same_functions(fit, saved)
    return model, fit


def _functions_for(names: Any, functions: Any) -> dict[str, Any] | None:
    """Those of the user's functions whose `names` a file lists."""
    if not isinstance(names, list) or not names:
        return None
    absent = [
        name for name in map(str, names) if not (isinstance(functions, Mapping) and callable(functions.get(name)))
    ]
    if absent:
        raise InputError(
            f"This fit calls your own {listed(absent)}, and a file holds no code.",
            cure=f"Give it again in Python, as in bw.load(path, functions={{{absent[0]!r}: …}}).",
            argument="functions",
        )
    return {name: functions[name] for name in names}


def _restore(
    description: dict[str, Any], arrays: netcdf.Arrays, kind: Callable[..., Described]
) -> tuple[Described, Fit]:
    if unknown := description["model"].keys() - _MODEL:
        raise ValueError(f"its model has the unknown argument {min(unknown)!r}")
    # Making the model holds its formula to the documented functions.
    model = kind(**{key: decode(description["model"][key], arrays) for key in _MODEL})
    if auto.has_auto(model):
        raise ValueError("its model has Auto() in place of a prior")
    design = rows.restore_design(
        description["design"], arrays, model.formula and model._text, model.basis, model.parameters
    )
    model = rows.with_priors_as_fitted(model, design)
    if "rows" in description:
        problem = bind(model, rows.restore_rows(description["rows"], arrays, design))
    else:
        problem = bind(model, rows.restore_summaries(description["summaries"], arrays, design))
    learned = Learned(**{to: decode(description["learned"][key], arrays) for key, to in _LEARNED.items()})
    names = problem.entry_names
    if names != description["learned_names"] or np.shape(learned.points) != (len(learned.weights), len(names)):
        raise ValueError("its learned values are not those of its model")
    warnings = [str(message) for message in description["warnings"]]
    failures = [FitError(str(message)) for message in description["failures"]]
    solver = plan(problem, description["form"])
    auto_arguments = {key: decode(value, arrays) for key, value in description["auto_arguments"].items()}
    as_written = replace(model, **auto_arguments) if auto_arguments else None
    saw_data = bool(description["priors_saw_data"])
    return model, Fit(model, solver, learned, saw_data, Notices(warnings, failures), as_written)
