"""What `Auto()` becomes, given the data. Each choice follows the units of y."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, warn
from bayes_wreg._parts.coefficients import Coefficients
from bayes_wreg._parts.description import Described, Description
from bayes_wreg._parts.group_arguments import entry_for, sds_for
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.prior_arguments import ByName
from bayes_wreg._parts.priors import Auto, Gamma, HalfNormal, LogNormal, Normal, Prior
from bayes_wreg._parts.process import input_spread, unit_sd
from bayes_wreg.kernels import Kernel, Periodic, _as_kernel, _Combination, _Product

_USELESS = 30.0
"""How many times the median error a row's must be for it to be left out in sizing a prior."""
_LEAST_SCALE = 0.5
"""The narrowest prior on a factor on stated errors. It still allows them to be right."""


def has_auto(value: Any) -> bool:
    """Whether `Auto()` stands anywhere in a model, or in one of its arguments."""
    if isinstance(value, Description):
        return has_auto((value._prior, value.noise, value.kernel, _group_sds(value)))
    if isinstance(value, Noise):
        return has_auto((value.scale, value.extra_sd, value.scale_slope, value.dof))
    if isinstance(value, Kernel):
        return any(has_auto(given) for *_, given in value._arguments())
    if isinstance(value, ByName | tuple):
        return any(map(has_auto, value.values() if isinstance(value, ByName) else value))
    return isinstance(value, Auto)


def _group_sds(model: Description) -> tuple[Any, ...]:
    return tuple(entry_for(model.group_sd, "group_sd", name) for name in model._groupings)


def resolved(model: Described, data: Observations) -> Described:
    """The model with each `Auto()` replaced by the prior that it stands for on these data."""
    changes: dict[str, Any] = {}
    if model._spelling and has_auto(model._prior):
        changes[model._spelling] = resolve_prior(model._prior, model._layout(data.design), data)
    if has_auto(model.noise):
        changes["noise"] = resolve_noise(model._noise, data)
    if has_auto(model.kernel):
        changes["kernel"] = resolve_kernel(_as_kernel(model.kernel), data, model._noise)
    if has_auto(_group_sds(model)):
        changes["group_sd"] = resolve_group_sd(model.group_sd, data)
    return replace(model, **changes) if changes else model


def _usable(size: float, argument: str, what: str) -> float:
    if not 0 < size < math.inf:
        raise InputError(
            "Auto() for ",
            Argument(argument),
            f" takes its scale from {what}, which is {size:g} here.",
            cure="State a prior, such as bw.HalfNormal(1).",
        )
    return float(size)


def _sd_y(data: Observations, argument: str, least: float = 0.0) -> float:
    return _usable(max(float(np.std(data.y)) if np.ptp(data.y) else 0.0, least), argument, "the sd of y")


def _useful(data: Observations) -> Observations:
    """Without the rows whose errors are so large that they say next to nothing, and so must not size a prior."""
    variance = data.noise.row_variance
    if variance.max() <= _USELESS**2 * variance.min() or not (limit := _USELESS**2 * np.median(variance)):
        return data
    return data if variance.max() <= limit else data.take(np.flatnonzero(variance <= limit))


def _sized(measure: Callable[[Observations], float], data: Observations, argument: str, what: str) -> float:
    """A size from the `_useful` rows, or from all if those give none."""
    size = measure(_useful(data))
    return size if 0 < size < math.inf else _usable(measure(data), argument, what)


def _scatter(data: Observations, noise: Noise, argument: str) -> float:
    """The sd of y, or the typical stated error if that is larger: rows that agree by chance rule out no smaller sd."""
    factor = 0.0 if data.noise.argument is None else 1.0 if isinstance(noise.scale, Prior) else noise.scale
    return _sd_y(data, argument, factor * math.sqrt(np.median(data.noise.row_variance)))


def resolve_prior(given: Any, prior: Coefficients, data: Observations) -> Any:
    """`prior_sd` or `prior_precision` without `Auto()`. `prior` is its layout."""
    resolved: dict[Any, Prior] = {}
    for term in prior.learned:
        if isinstance(term.prior, Auto):
            size = _sized(partial(prior.typical_size, term), data, term.name, "the size of y over that of its columns")
            # Columns that nearly cancel need coefficients far above `size`, so both priors reach well beyond it.
            resolved[term.key] = LogNormal(math.log(size), 2.0) if term.is_sd else LogNormal(-2 * math.log(size), 4.0)
    return ByName({**given, **resolved}) if isinstance(given, ByName) else resolved.get(None, given)


def resolve_noise(noise: Noise, data: Observations) -> Noise:
    """`noise` without `Auto()`."""
    changes: dict[str, Any] = {}
    if isinstance(noise.scale, Auto):
        stated = _usable(math.sqrt(np.mean(_useful(data).noise.row_variance)), "scale", "the rms of the stated sds")
        changes["scale"] = HalfNormal(_sd_y(data, "scale", _LEAST_SCALE * stated * bool(data.noise.argument)) / stated)
    if isinstance(noise.extra_sd, Auto):
        changes["extra_sd"] = HalfNormal(_scatter(data, noise, "extra_sd"))
    if isinstance(noise.dof, Auto):
        changes["dof"] = Gamma(2.0, 0.1)
    if has_auto(noise.scale_slope) and (z := data.noise.covariates) is not None:
        # A range, not an sd: a spline's column is small nearly everywhere, and its sd says little of its effect.
        changes["scale_slope"] = tuple(
            Normal(0.0, 3 / _usable(np.ptp(column), "scale_slope", "a covariate's range"))
            if isinstance(slope, Auto)
            else slope
            for slope, column in zip(noise._slopes(data.noise), z.T, strict=True)
        )
    return replace(noise, **changes)


def resolve_group_sd(given: Any, data: Observations) -> ByName:
    """`group_sd` without `Auto()`. An intercept lies at x = 0, so its prior covers what the slopes add on the way."""
    resolved = {}
    for grouping in data.groupings:
        sds = list(sds_for(given, grouping))
        for column in (column for column, sd in enumerate(sds) if isinstance(sd, Auto)):
            spreads = [_usable(each, "group_sd", "the sd of a slope's column") for each in grouping.spreads]
            reach = 1 + np.sum(np.abs(grouping.centres) / spreads) if column == grouping.intercept else 1
            sds[column] = HalfNormal(2 * _sd_y(data, "group_sd") * float(reach) / spreads[column])
        resolved[grouping.name] = tuple(sds)
    return ByName(resolved)


def _auto_amplitudes(kernel: Kernel) -> int:
    """The most `Auto()` amplitudes that multiply each other."""
    if isinstance(kernel, _Combination):
        counts = [_auto_amplitudes(part) for part in kernel.parts]
        return sum(counts) if isinstance(kernel, _Product) else max(counts)
    return int(isinstance(getattr(kernel, "amplitude", None), Auto))


def resolve_kernel(kernel: Kernel, data: Observations, noise: Noise) -> Kernel:
    """`kernel` without `Auto()`."""
    if _auto_amplitudes(kernel) > 1:
        raise InputError(
            "A product of kernels has Auto() for two amplitudes, but only their product counts.",
            cure="Fix one.",
            argument="kernel",
        )
    leaves = kernel._located(data.design.kernel_names)._leaves()

    def lengthscale(name: str, index: int, columns: Any) -> Prior:
        if isinstance(leaves[index], Periodic):
            return LogNormal(0.0, 1.0)
        what = "the spread of its inputs"
        spread = _sized(lambda rows: input_spread(rows.kernel_inputs[:, list(columns)]), data, name, what)
        return LogNormal(math.log(spread / 2), 1.0)

    resolved: dict[str, Any] = {}
    for name, index, argument, given in kernel._arguments():
        if not has_auto(given):
            continue
        columns = leaves[index]._columns
        if argument == "amplitude":
            resolved[name] = HalfNormal(_scatter(data, noise, name))
            if (size := unit_sd(leaves[index], data.kernel_inputs)) < 0.2:
                warn(
                    f"Auto() for {name} suits inputs of size 1, but these are of size {size:.2g}, so it holds the "
                    "curve too near zero.",
                    cure="Rescale the inputs, or state a wider prior.",
                    argument="kernel",
                )
        elif argument != "lengthscale":
            raise InputError(
                f"Auto() cannot guess {name}.",
                cure="State a prior, such as bw.LogNormal(mu, sigma).",
                argument="kernel",
            )
        elif isinstance(given, tuple):
            resolved[name] = tuple(
                lengthscale(name, index, [column]) if isinstance(entry, Auto) else entry
                for entry, column in zip(given, columns, strict=True)
            )
        else:
            resolved[name] = lengthscale(name, index, columns)
    return kernel._bound(resolved)
