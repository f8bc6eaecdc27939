"""Saving a posterior to one NetCDF file, and loading it without running anything from the file.

A file holds the model, the design's training state, the rows (or their summaries) and the outcome of inference.
Loading solves the linear algebra again, but never the inference. docs/files.md lays out format version 1.
"""

from __future__ import annotations

import os
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from bayes_wreg import __version__
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import FitWarning, InputError
from bayes_wreg._inference.learned import Learned
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._storage import netcdf, rows
from bayes_wreg._storage.values import decode, encode


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file's name or a Path, not {path!r}.")
    return Path(path).expanduser()


def save(post: Posterior, path: str | os.PathLike[str]) -> None:
    """Write `post` to `path`, replacing any file there only once the new one is whole."""
    arrays, data = netcdf.Arrays(), post._problem.data

    def encoded(record: Any, prefix: str = "") -> dict[str, Any]:
        return {f.name: encode(getattr(record, f.name), prefix + f.name, arrays) for f in fields(record)}

    description = {
        "written_by": f"bayes-wreg {__version__}",
        "model": encoded(post.model),
        "priors_saw_data": post._saw_data,
        "form": post.form,
        "design": rows.store_design(data.design, arrays),
        "learned_names": post._problem.spec.entry_names,
        "learned": encoded(post._learned, "learned_"),
    }
    if isinstance(data, Observations):
        description["rows"] = rows.store_rows(data, arrays)
    else:
        description["summaries"] = rows.store_summaries(data, arrays)
    if post.coef_names:
        _store_coefficients(post, arrays)
    netcdf.write(_path(path), description, arrays)


def _store_coefficients(post: Posterior, arrays: netcdf.Arrays) -> None:
    """The answer itself, for those who open the file with another program. `load` does not read it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # A moment that does not exist is NaN.
        coef = Predictive(post._mixture)  # Not post.coef, so that the caller is still warned on first asking.
        arrays.put("coef_mean", coef.mean, "coef")
        arrays.put("coef_sd", coef.sd, "coef")
    arrays.put("coef", np.array([name.replace("\0", "") for name in post.coef_names], dtype=object), "coef")


def load(path: str | os.PathLike[str]) -> Posterior:
    """The posterior that `save` wrote to `path`."""
    path = _path(path)
    description, arrays = netcdf.read(path)
    try:
        return _restore(description, arrays)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, ArithmeticError, RecursionError) as error:
        raise netcdf.damaged(path, error) from error


def _restore(description: dict[str, Any], arrays: netcdf.Arrays) -> Posterior:
    def decoded(part: str) -> dict[str, Any]:
        return {name: decode(value, arrays) for name, value in description[part].items()}

    model = Model(**decoded("model"))  # This holds a formula to the documented functions.
    if model._has_auto:
        raise ValueError("its model has Auto() in place of a prior")
    design = rows.restore_design(description["design"], arrays, model.formula, model.basis)
    if "rows" in description:
        problem = model._problem(rows.restore_rows(description["rows"], arrays, design), description["form"])
    else:
        problem = model._problem(rows.restore_summaries(description["summaries"], arrays, design), description["form"])
    learned, names = Learned(**decoded("learned")), problem.spec.entry_names
    if names != description["learned_names"] or np.shape(learned.points) != (len(learned.weights), len(names)):
        raise ValueError("its learned values are not those of its model")
    return Posterior(model, problem, learned, bool(description["priors_saw_data"]))
