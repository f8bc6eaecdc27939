"""A model's arguments, and the labels in its data, as JSON.

A value that JSON cannot hold becomes a record whose "type" says how to read it. Reading builds only the types that are
listed here, so a file can never run code. A new prior, basis or kernel needs one line in `_CLASSES`.
"""

from __future__ import annotations

import datetime
import math
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg import basis, kernels
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise, NotGiven
from bayes_wreg._priors import families as priors
from bayes_wreg._priors import ranges
from bayes_wreg._priors.arguments import ByName, Labelled
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._storage.netcdf import Arrays

_STATIONARY = ("columns", "by", "lengthscale", "amplitude")
_CLASSES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Noise": (Noise, ("scale", "extra_sd", "scale_slope", "dof", "relative_sd")),
    "labelled": (Labelled, ("values", "names")),
    "Normal": (priors.Normal, ("mu", "sigma")),
    "HalfNormal": (priors.HalfNormal, ("sigma",)),
    "HalfCauchy": (priors.HalfCauchy, ("beta",)),
    "HalfStudentT": (priors.HalfStudentT, ("nu", "sigma")),
    "Exponential": (priors.Exponential, ("lam",)),
    "LogNormal": (priors.LogNormal, ("mu", "sigma")),
    "Gamma": (priors.Gamma, ("alpha", "beta")),
    "InverseGamma": (priors.InverseGamma, ("alpha", "beta")),
    "Uniform": (ranges.Uniform, ("lower", "upper")),
    "LogUniform": (ranges.LogUniform, ("lower", "upper")),
    "SearchedWithin": (ranges.SearchedWithin, ("prior",)),
    "Flat": (priors.Flat, ()),
    "LogFlat": (priors.LogFlat, ()),
    "Auto": (priors.Auto, ()),
    "LKJ": (LKJ, ("eta",)),
    "basis.Polynomial": (basis.Polynomial, ("degree",)),
    "basis.Gaussian": (basis.Gaussian, ("centers", "width")),
    "basis.Fourier": (basis.Fourier, ("period", "order")),
    "basis.KernelColumns": (basis.KernelColumns, ("kernel",)),
    "basis.with_intercept": (basis._WithIntercept, ()),
    "kernels.RBF": (kernels.RBF, _STATIONARY),
    "kernels.Matern12": (kernels.Matern12, _STATIONARY),
    "kernels.Matern32": (kernels.Matern32, _STATIONARY),
    "kernels.Matern52": (kernels.Matern52, _STATIONARY),
    "kernels.Oscillator": (kernels.Oscillator, ("columns", "by", "period", "quality", "amplitude")),
    "kernels.Periodic": (kernels.Periodic, ("columns", "by", "period", "lengthscale", "amplitude")),
    "kernels.Linear": (kernels.Linear, ("columns", "by", "amplitude")),
    "kernels.Polynomial": (kernels.Polynomial, ("columns", "by", "degree", "offset", "amplitude")),
    "kernels.Constant": (kernels.Constant, ("columns", "by", "amplitude")),
    "kernels.sum": (kernels._Sum, ("parts",)),
    "kernels.product": (kernels._Product, ("parts",)),
}
"""For each "type" in a file, the class that it stands for and the names of the arguments that are saved."""

_ADDED_ARGUMENTS: dict[str, Any] = {"relative_sd": 0.0, "by": None}
"""What a file stands for that was written before a class had some argument."""

_WRITTEN_AS_TEXT: dict[str, tuple[type, Any]] = {
    "float": (float, float),
    "decimal": (Decimal, Decimal),
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
}
"""For each "type" that is saved as text, its class and the function that parses the text.

A float is among them because JSON has no infinity or NaN. A timestamp is also a date, so it must come first.
"""


def encode(value: Any, name: str, arrays: Arrays) -> Any:
    """Convert a value to JSON's types. `name` is the user's name for it, under which any array goes into `arrays`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, NotGiven):
        return None
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return [encode(entry, name, arrays) for entry in value]
    if isinstance(value, np.ndarray):
        return {"type": "array", "variable": arrays.put(name, value)}
    if isinstance(value, ByName):
        entries = {key: encode(value[key], f"{name}_{index}", arrays) for index, key in enumerate(value)}
        return {"type": "by_name", "entries": entries}

    for label, (kind, _) in _WRITTEN_AS_TEXT.items():
        if isinstance(value, kind):
            return {"type": label, "text": str(value)}
    for label, (kind, keys) in _CLASSES.items():
        if type(value) is kind:
            arguments = {key: encode(getattr(value, key), name, arrays) for key in keys}
            return {"type": label, "arguments": arguments}

    if callable(value):
        raise InputError(
            f"This fit cannot be saved: its {name} is your own callable, {value!r}, and a file holds no code.",
            cure="Use bw.basis, bw.kernels or a formula, or fit on the columns that your basis returns.",
        )
    raise InputError(f"This fit cannot be saved: {name} holds {value!r}.", cure="Use text or numbers there.")


def decode(stored: Any, arrays: Arrays) -> Any:
    """The inverse of `encode`. Each class checks its own arguments."""
    if isinstance(stored, list):
        return tuple(decode(entry, arrays) for entry in stored)
    if not isinstance(stored, dict):
        return stored

    kind = stored["type"]
    if kind == "array":
        return arrays[stored["variable"]]
    if kind == "by_name":
        return {key: decode(entry, arrays) for key, entry in stored["entries"].items()}
    if kind in _WRITTEN_AS_TEXT:
        _, parse = _WRITTEN_AS_TEXT[kind]
        return parse(stored["text"])
    if kind not in _CLASSES:
        raise ValueError(f"it has the unknown type {kind!r}")
    make, keys = _CLASSES[kind]
    arguments = _ADDED_ARGUMENTS | stored["arguments"]
    return make(**{key: decode(arguments[key], arrays) for key in keys})
