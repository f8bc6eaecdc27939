"""Exact Bayesian regression on measurements of unequal quality.

Describe a `Model`, and fit it to rows that each have their own error bar:

>>> import bayes_wreg as bw
>>> table = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7], "sd": [0.5, 0.5, 2, 1, 1]}
>>> post = bw.Model("y ~ x").fit(table, noise_sd="sd")

The `Posterior` answers each question with a `Distribution`:

>>> post.coef.mean.round(2), post.coef.sd.round(2)
(array([1.18, 1.51]), array([0.41, 0.24]))
>>> post.predict({"x": [5]}).interval(0.95).round(1)
array([[ 6.8, 10.7]])

A `Prior` in place of any number makes it a hyperparameter, which is integrated out. `Noise` says how far the stated
errors are believed:

>>> model = bw.Model("y ~ x", noise=bw.Noise(extra_sd=bw.Auto()))
>>> list(model.fit(table, noise_sd="sd").hyper)
['extra_sd']

Bad input raises `InputError`, and a computation that does not reach the posterior raises `FitError`. A `FitWarning`
says that the model may not suit the data.

See Also
--------
Posterior : summaries, criticism (`goodness_of_fit`, `loo`, `check`), the export to ArviZ, and `save`.
kernels, basis : Gaussian processes, and ready-made columns.
SufficientStats : data in pieces.
plots, pymc, sklearn, datasets, testing : imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from bayes_wreg import basis, kernels
from bayes_wreg._errors import FitError, FitWarning, InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._many import Fits
from bayes_wreg._model import Model, load
from bayes_wreg._posterior import Posterior, compare
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import (
    Auto,
    Exponential,
    Flat,
    Gamma,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogFlat,
    LogNormal,
    Normal,
    Prior,
)
from bayes_wreg._priors.ranges import LogUniform, Uniform
from bayes_wreg._results.check import Check
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.goodness import GoodnessOfFit
from bayes_wreg._stats import SufficientStats
from bayes_wreg._version import __version__ as __version__
from bayes_wreg.kernels import Kernel

if TYPE_CHECKING:
    from bayes_wreg import datasets as datasets
    from bayes_wreg import plots as plots
    from bayes_wreg import pymc as pymc
    from bayes_wreg import sklearn as sklearn
    from bayes_wreg import testing as testing

__all__ = [
    "LKJ",
    "Auto",
    "Check",
    "Distribution",
    "Exponential",
    "FitError",
    "FitWarning",
    "Fits",
    "Flat",
    "Gamma",
    "GoodnessOfFit",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "InputError",
    "InverseGamma",
    "Kernel",
    "LogFlat",
    "LogNormal",
    "LogUniform",
    "Model",
    "Noise",
    "Normal",
    "Posterior",
    "Prior",
    "SufficientStats",
    "Uniform",
    "basis",
    "compare",
    "kernels",
    "load",
]

_ON_DEMAND = ("datasets", "plots", "pymc", "sklearn", "testing")


def __getattr__(name: str) -> Any:
    """Import the parts that need heavy libraries on first use."""
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_ON_DEMAND, "__version__"]
