"""Calibration: the x behind a new reading y. Under a flat prior its density is that of y at x, as a function of x."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array, number
from bayes_wreg._data.arrays import ArraySource
from bayes_wreg._data.observe import observe_new
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import InputError, listed, name_rows, warn
from bayes_wreg._numbers import floats
from bayes_wreg._parts.likelihood import log_normal
from bayes_wreg._results.distribution import Distribution, Tabulated
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.predictive import Predictive

_START = 513
_FINE = 0.01
"""The most that the standardised reading may change between neighbouring nodes that hold mass."""


class _Reading:
    """One reading's density over x."""

    def __init__(self, fit: Fit, y: float, noise: StatedNoise, row: int) -> None:
        self.fit, self.y, self.noise, self.row = fit, y, noise, row

    def at(self, x: Array) -> Array:
        """The log density, and the reading's distance from the curve in sds: (2, len(x))."""
        design = self.fit.problem.data.design
        data = observe_new(
            design.source(x if self.fit.model.formula is None else {design.input_names[0]: x}, response=False)
        )
        data = replace(data, noise=self.noise.rows_alone(np.full(len(x), self.row)))
        parts = []
        for weights, mean, variance in Predictive.at(self.fit, data, observed=True)._gaussians():
            variance = np.maximum(variance, 1e-300)
            with np.errstate(over="ignore", divide="ignore"):
                terms = np.log(weights)[:, None] + log_normal(self.y - mean, variance)
            top = terms.max(axis=0).clip(-1e300)
            with np.errstate(divide="ignore"):
                parts.append(
                    [top + np.log(np.exp(terms - top).sum(axis=0)), weights @ ((self.y - mean) / np.sqrt(variance))]
                )
        return np.hstack(parts)

    def tabulate(self, low: float, high: float) -> tuple[Array, Array, Array]:
        """Nodes, and the density and distance there. Every crossing and near approach of the curve is refined."""
        x = np.linspace(low, high, _START)
        table = self.at(x)
        for _ in range(16):
            height, z = table
            size = np.abs(z)
            padded = np.pad(size, 1, constant_values=np.inf)
            near = (height > height.max() - 25) | ((size <= padded[:-2]) & (size <= padded[2:]))
            matters = near[:-1] | near[1:] | (z[:-1] * z[1:] < 0)
            heavy = np.maximum(height[:-1], height[1:]) > height.max() - 12
            change = np.maximum(np.abs(np.diff(z)), np.abs(np.diff(height.clip(-1e300))) / 4)
            wanted = np.where(heavy, change / _FINE, change / (20 * _FINE))
            coarse = np.flatnonzero(matters & (wanted > 1) & (np.diff(x) > 64 * np.spacing(np.abs(x[1:]))))
            if not len(coarse) or len(x) > 200_000:
                break
            pieces = np.ceil(np.minimum(wanted[coarse], 16)).astype(int)
            new = np.concatenate(
                [np.linspace(x[i], x[i + 1], n + 1)[1:-1] for i, n in zip(coarse, pieces, strict=True)]
            )
            order = np.argsort(np.concatenate([x, new]))
            x, table = np.concatenate([x, new])[order], np.hstack([table, self.at(new)])[:, order]
        return x, np.exp(table[0] - table[0].max()), table[1]


def invert(fit: Fit, y: Any, bounds: Any, noise: dict[str, Any]) -> Distribution:
    data = fit.problem.data
    if len(data.design.input_names) != 1:
        raise InputError(
            f"invert needs a fit with one input, but this one has {listed(data.design.input_names) or 'none'}."
        )
    if data.noise.covariates is not None:
        raise InputError("invert cannot use a fit with noise_covariates, since the noise may depend on the unknown x.")
    if np.shape(bounds) != (2,):
        raise InputError(f"bounds must be (lower, upper), not {bounds!r}.")
    low = number(bounds[0], "The lower of bounds")
    high = number(bounds[1], "The upper of bounds", above=low)
    readings = floats(y, "y")
    if readings.ndim > 1:
        raise InputError(f"y must be one reading or a 1-D list of them, but has shape {readings.shape}.")
    if (bad := ~np.isfinite(readings)).any():
        raise InputError(f"y is missing or infinite in {name_rows(bad)}. Remove those readings.")
    stated = observe_new(ArraySource(y, None, None, True, response=False), noise, data.noise).noise
    if len(stated.values) > 1:
        stated.require_independent(
            "but readings are inverted one by one, so it cannot be a matrix", "Give one per reading."
        )

    tables, piled, far = [], [], []
    for row, reading in enumerate(readings.ravel()):
        x, density, z = _Reading(fit, reading, stated, row).tabulate(low, high)
        cdf = np.concatenate([[0.0], np.cumsum(np.diff(x) * (density[1:] + density[:-1]))])
        tables.append((x, cdf / cdf[-1]))
        piled.append(max(density[0], density[-1]) > 0.1)
        far.append(not piled[-1] and np.abs(z).min() > 4)

    def named_readings(mask: list[bool]) -> str:
        return f"y in {name_rows(np.array(mask))}" if readings.ndim else f"y = {readings:g}"

    if any(piled):
        warn(
            f"For {named_readings(piled)}, the mass of x piles up at a bound, so the answer depends on "
            f"bounds=({low:g}, {high:g}). Widen them if x can lie outside, or calibrate over a wider range."
        )
    if any(far):
        warn(f"For {named_readings(far)}, the curve never comes within 4 sds of the reading. No x explains it.")
    return Tabulated(tables, readings.shape)
