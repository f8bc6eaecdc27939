"""What `Auto()` becomes, given the data. Each choice follows the units of y."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, warn
from bayes_wreg._parts.coefficients import ByName, CoefPrior, LearnedTerm
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import Auto, Gamma, HalfNormal, LogNormal, Normal, Prior
from bayes_wreg.kernels import Linear, Periodic, Polynomial, _Combination, _Kernel, _Leaf, _Product


def has_auto(value: Any) -> bool:
    """Whether `Auto()` stands anywhere in an argument of Model."""
    if isinstance(value, Noise):
        return has_auto((value.scale, value.extra_sd, value.scale_slope, value.dof))
    if isinstance(value, _Kernel):
        return any(has_auto(given) for *_, given in value._arguments())
    if isinstance(value, ByName | tuple):
        return any(map(has_auto, value.values() if isinstance(value, ByName) else value))
    return isinstance(value, Auto)


def _usable(size: float, argument: str, what: str) -> float:
    if not 0 < size < math.inf:
        raise InputError(
            f"Auto() for {argument} takes its scale from {what}, which is {size:g} here. "
            "State a prior, such as bw.HalfNormal(1)."
        )
    return float(size)


def _sd_y(data: Observations, argument: str) -> float:
    return _usable(float(np.std(data.y)) if np.ptp(data.y) else 0.0, argument, "the sd of y")


def coefficient_size(term: LearnedTerm, prior: CoefPrior, data: Observations) -> float:
    """The coefficient size at which a term's columns, together, would explain all of y."""
    step = max(1, data.n_rows // 10_000)
    X = np.asarray(data.X[::step], dtype=np.float64)
    columns, left = X[:, term.columns], data.y[::step] - X @ prior.mean
    if data.design.intercept is not None and prior.flat[data.design.intercept]:
        columns, left = columns - columns.mean(axis=0), left - left.mean()
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.sum(left**2) / np.sum(columns**2)))


def resolve_prior(given: Any, prior: CoefPrior, data: Observations) -> Any:
    """`prior_sd` or `prior_precision` without `Auto()`. `prior` is its layout."""
    resolved: dict[Any, Prior] = {}
    for term in prior.learned:
        if isinstance(term.prior, Auto):
            size = _usable(coefficient_size(term, prior, data), term.name, "the size of y over that of its columns")
            # Columns that nearly cancel need coefficients far above `size`, so both priors reach well beyond it.
            resolved[term.key] = LogNormal(math.log(size), 2.0) if term.is_sd else LogNormal(-2 * math.log(size), 4.0)
    return ByName({**given, **resolved}) if isinstance(given, ByName) else resolved.get(None, given)


def resolve_noise(noise: Noise, data: Observations) -> Noise:
    """`noise` without `Auto()`."""
    changes: dict[str, Any] = {}
    if isinstance(noise.scale, Auto):
        stated = _usable(math.sqrt(np.mean(data.noise.row_variance)), "scale", "the rms of the stated sds")
        changes["scale"] = HalfNormal(_sd_y(data, "scale") / stated)
    if isinstance(noise.extra_sd, Auto):
        changes["extra_sd"] = HalfNormal(_sd_y(data, "extra_sd"))
    if isinstance(noise.dof, Auto):
        changes["dof"] = Gamma(2.0, 0.1)
    if has_auto(noise.scale_slope) and (z := data.noise.covariates) is not None:
        slopes = noise.scale_slope if isinstance(noise.scale_slope, tuple) else (noise.scale_slope,) * z.shape[1]
        # A range, not an sd: a spline's column is small nearly everywhere, and its sd says little of its effect.
        changes["scale_slope"] = tuple(
            Normal(0.0, 3 / _usable(np.ptp(column), "scale_slope", "a covariate's range"))
            if isinstance(slope, Auto)
            else slope
            for slope, column in zip(slopes, z.T, strict=True)
        )
    return replace(noise, **changes)


def _auto_amplitudes(kernel: _Kernel) -> int:
    """The most `Auto()` amplitudes that multiply each other."""
    if isinstance(kernel, _Combination):
        counts = [_auto_amplitudes(part) for part in kernel.parts]
        return sum(counts) if isinstance(kernel, _Product) else max(counts)
    return int(isinstance(getattr(kernel, "amplitude", None), Auto))


def input_spread(inputs: Array) -> float:
    """The rms distance of the rows from their centre."""
    centre = inputs.mean(axis=0)
    return math.sqrt(sum(np.sum((inputs[rows] - centre) ** 2) for rows in slices(len(inputs), 2**14)) / len(inputs))


def unit_sd(leaf: _Leaf, inputs: Array) -> float:
    """The rms prior sd of a kernel's curve at amplitude 1. It is 1 unless the kernel grows with its inputs."""
    if not isinstance(leaf, Linear | Polynomial):
        return 1.0
    learned = dict.fromkeys(leaf._learned(), 1.0) | {"kernel.amplitude": 1.0}
    return float(np.sqrt(leaf._bound(learned)._diagonal(inputs[:: 1 + len(inputs) // 1000]).mean()))


def resolve_kernel(kernel: _Kernel, data: Observations) -> _Kernel:
    """`kernel` without `Auto()`."""
    if _auto_amplitudes(kernel) > 1:
        raise InputError("A product of kernels has Auto() for two amplitudes, but only their product counts. Fix one.")
    leaves = kernel._located(data.design.kernel_names)._leaves()

    def lengthscale(name: str, index: int, columns: Any) -> Prior:
        if isinstance(leaves[index], Periodic):
            return LogNormal(0.0, 1.0)
        spread = _usable(input_spread(data.kernel_inputs[:, list(columns)]), name, "the spread of its inputs")
        return LogNormal(math.log(spread / 2), 1.0)

    resolved: dict[str, Any] = {}
    for name, index, argument, given in kernel._arguments():
        if not has_auto(given):
            continue
        columns = leaves[index].columns
        if argument == "amplitude":
            resolved[name] = HalfNormal(_sd_y(data, name))
            if (size := unit_sd(leaves[index], data.kernel_inputs)) < 0.2:
                warn(
                    f"Auto() for {name} suits inputs of size 1, but these are of size {size:.2g}, so it holds the "
                    "curve too near zero. Rescale the inputs, or state a wider prior."
                )
        elif argument != "lengthscale":
            raise InputError(f"Auto() cannot guess {name}. State a prior, such as bw.LogNormal(mu, sigma).")
        elif isinstance(given, tuple):
            resolved[name] = tuple(
                lengthscale(name, index, [column]) if isinstance(entry, Auto) else entry
                for entry, column in zip(given, columns, strict=True)
            )
        else:
            resolved[name] = lengthscale(name, index, columns)
    return kernel._bound(resolved)
