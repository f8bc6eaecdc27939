"""`method="reml"`: the model with flat priors, whose optimum is the classical estimate.

With the coefficients integrated out under a flat prior, the marginal likelihood is the restricted likelihood. So with
flat priors on the variance components too, the posterior mode is the REML estimate.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._errors import Argument, InputError
from bayes_wreg._priors.arguments import ByName, Labelled
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import Auto, Flat, Prior
from bayes_wreg._priors.group_arguments import entry_for
from bayes_wreg._priors.ranges import SearchedWithin
from bayes_wreg._problem.description import Described, Description
from bayes_wreg.kernels import _as_kernel

_METHOD = Argument("method", 'method="reml"')


def with_flat_priors(model: Described) -> Described:
    """The model with each `Auto()` flat. Any proper prior that would move the estimate is refused."""
    _require_flat_coefficients(model)
    changes: dict[str, Any] = {}

    if model._spelling:
        changes[model._spelling] = _flat(model._prior, model._spelling)

    if model.noise is not None:
        flat_parts = {name: _flat(value, name) for name, value in vars(model.noise).items()}
        changes["noise"] = replace(model.noise, **flat_parts)

    if model.kernel:
        kernel = _as_kernel(model.kernel)
        changes["kernel"] = kernel._bound({name: _flat(value, name) for name, _, _, value in kernel._arguments()})

    if groupings := model._groupings:
        sds = {name: entry_for(model.group_sd, "group_sd", name) for name in groupings}
        changes["group_sd"] = _flat(ByName(sds), "group_sd")
        for name in groupings:
            prior = entry_for(model.group_corr, "group_corr", name)
            if prior != LKJ(1.0):  # LKJ(1) is uniform over correlation matrices.
                raise _refusal("group_corr", repr(prior), "Leave it out")

    if model.parameters:
        changes["parameters"] = {name: _search_only(value) for name, value in model.parameters.items()}

    return replace(model, **changes)


def _refusal(argument: str, what: str, cure: str) -> InputError:
    return InputError(
        _METHOD,
        " has flat priors, but ",
        Argument(argument),
        f" is {what}.",
        cure=f'{cure}, or keep that prior with method="optimize".',
        argument=argument,
    )


def _flat(value: Any, argument: str) -> Any:
    """An argument with `Flat()` in place of `Auto()` and of each improper prior. Numbers stay fixed."""
    if isinstance(value, ByName):
        return ByName({key: _flat(entry, argument) for key, entry in value.items()})
    if isinstance(value, tuple):
        return tuple(_flat(entry, argument) for entry in value)
    if not isinstance(value, Prior):
        return value
    if value._proper and not isinstance(value, Auto):
        raise _refusal(argument, repr(value), "Use bw.Auto()")
    return Flat()


def _require_flat_coefficients(model: Description) -> None:
    """Refuse a fixed, proper prior on the coefficients. A learned one is allowed, since it is a variance component."""
    flat = 0.0 if model._spelling == "prior_precision" else np.inf
    for entry in model._prior.values() if isinstance(model._prior, ByName) else [model._prior]:
        numbers = entry.values if isinstance(entry, Labelled) else entry
        if not (numbers is None or isinstance(numbers, Prior) or np.all(np.equal(numbers, flat))):
            raise _refusal(str(model._spelling), "a proper prior on coefficients", "Leave it out")


def _search_only(value: float | Prior) -> float | Prior:
    """An equation's parameter, with a prior that says where to search but does not move the estimate."""
    return SearchedWithin(value) if isinstance(value, Prior) and value._moves_estimate else value
