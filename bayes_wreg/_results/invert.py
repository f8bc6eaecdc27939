"""Calibration: the x behind a new reading y, under a flat prior between two bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from bayes_wreg._common import Array, number, slices
from bayes_wreg._data.arrays import ArraySource, pandas_index
from bayes_wreg._data.observe import _require_same_index, observe_new
from bayes_wreg._errors import Argument, InputError, Piece, Rows, listed, near_miss, warn
from bayes_wreg._numbers import floats
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.invert_density import Densities, Search
from bayes_wreg._results.invert_modes import Modes, separate_modes
from bayes_wreg._results.marginals import Marginals
from bayes_wreg._results.panels import NODES, Panels
from bayes_wreg._results.printing.answers import captioned
from bayes_wreg._results.printing.caption import Inputs

_UNEXPLAINED = ndtr(-4.0)
"""No x explains a reading whose tail probability is below this at every x. It is 4 sds, or once in 30,000 blanks."""
_HIGH_AT_BOUND = 0.1
"""An answer depends on a bound at which its density is above this share of its peak."""
_MOST_NAMED = 3
"""A warning lists the solutions of this many readings."""
_READINGS_AT_ONCE = 1024
"""Quantiles are found for this many readings at a time, which bounds the memory that they take."""

# What can be amiss with a reading, in the words of the command line's column of notes.
_NO_SOLUTION = "no x within the bounds explains the reading"
_RAGGED = "the density of x is too ragged to follow"
_AT_BOUND = "x piles up at a bound"
_SEVERAL = "several x explain the reading"


class Inverted(Distribution):
    """The x behind each reading, taken one by one.

    `faults` says what is amiss with each, if anything. `modes` has the modes of those with several, and else None.
    Under Student's t the moments are those of the `normal` densities, as a classical standard error is.
    """

    def __init__(
        self, panels: Panels, normal: Panels, shape: tuple[int, ...], faults: Array, modes: Sequence[Modes | None]
    ) -> None:
        self._panels = panels
        self._normal = normal
        self._shape = shape
        self._faults = faults
        self._modes = modes
        self._has_density = ~np.isin(faults, [_NO_SOLUTION, _RAGGED])
        self._has_moments = self._has_density & (faults != _SEVERAL)

    @property
    def _notes(self) -> list[str]:
        """For each reading, its fault with any modes, or an empty text."""
        pairs = zip(self._faults, self._modes, strict=True)
        return [f"{fault}: {modes}" if modes else str(fault) for fault, modes in pairs]

    @property
    def _mean(self) -> Array:
        return np.where(self._has_moments, self._normal.moments[0], np.nan)

    @property
    def _sd(self) -> Array:
        return np.where(self._has_moments, self._normal.moments[1], np.nan)

    @shows_progress("Computing quantiles")
    def quantile(self, q: ArrayLike) -> Array:
        """As for any distribution, but NaN where it falls between two solutions, as a parabola's median does."""
        quantiles = super().quantile(q)
        levels = np.ravel(floats(q, "q"))
        by_reading = quantiles.reshape(self._size, len(levels))
        for reading, modes in enumerate(self._modes):
            if modes:
                by_reading[reading, modes.lies_between(levels)] = np.nan
        return by_reading.reshape(quantiles.shape)

    def _require_single(self, what: str) -> None:
        if self._size > 1:
            raise InputError(
                f"Readings are inverted one by one, though they share one curve, so several have no joint {what}.",
                cure="Take one of them, as in x[0].",
            )

    @property
    def _cov(self) -> Array:
        self._require_single("cov")
        return np.diag(self._sd**2)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        readings = np.flatnonzero(self._has_density)
        for part in slices(len(readings), _READINGS_AT_ONCE):
            yield readings[part], self._panels.take(readings[part])

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._require_single("sample")
        return np.where(self._has_density, self._panels.quantile(rng.random((1, size)))[0], np.nan)

    def _take(self, which: Array) -> Distribution:
        modes = [self._modes[reading] for reading in which]
        return Inverted(self._panels.take(which), self._normal.take(which), which.shape, self._faults[which], modes)

    def _linear(self, A: Array) -> Distribution:
        self._require_single("combination")
        return super()._linear(A)


def _input_to_solve_for(names: tuple[str, ...], x: Any, other_inputs: Any) -> str:
    """The input to solve for. Raises unless `other_inputs`, the user's `given`, has all the others."""
    if other_inputs is not None and not hasattr(other_inputs, "keys") and not hasattr(other_inputs, "columns"):
        raise InputError(Argument("given"), f" must be a dict or a table, not {type(other_inputs).__name__}.")
    held = []
    if other_inputs is not None:
        held = list(other_inputs.columns if hasattr(other_inputs, "columns") else other_inputs)
    candidates = [name for name in names if name not in held] or list(names)

    if x is None and len(candidates) != 1:
        cure = ("Name it with ", Argument("x"), ", and hold the others with ", Argument("given"), ".")
        fault = f"invert seeks one input, but this fit has {listed(candidates) or 'none'}."
        raise InputError(fault, cure=cure if names else (), argument="x")
    x = candidates[0] if x is None else x
    if not isinstance(x, str) or x not in names:
        fault = f" must be one of the inputs {listed(names)}, not {x!r}."
        raise InputError(Argument("x"), fault, cure=near_miss(x, names).strip())

    if absent := [name for name in candidates if name != x and name not in held]:
        advice = f"Give one value, or one per reading.{near_miss(absent[0], held)}"
        raise InputError(Argument("given"), f" lacks the inputs {listed(absent)}.", cure=advice)
    return x


def _held_inputs(names: list[str], other_inputs: Any, count: int) -> tuple[dict[str, Any], Array]:
    """The columns of these inputs, with an entry per reading, and each reading's setting.

    A reading's setting is the position of the first reading with the same inputs, so that the two can share a curve.
    """
    if not names:
        return {}, np.zeros(count, int)
    import pandas as pd

    for name in names:
        shape = np.shape(other_inputs[name])
        if shape not in ((), (1,), (count,)):
            fault = f" has shape {shape} for {name!r}, but there are {count:,} readings."
            raise InputError(Argument("given"), fault, cure="Give one value, or one per reading.")
    table = pd.DataFrame({name: np.broadcast_to(np.asarray(other_inputs[name]), count) for name in names})
    gaps = table.isna().any(axis=1).to_numpy()
    if gaps.any():
        raise InputError(Argument("given"), " has missing values in ", Rows(gaps), ".", cure="Fill them in.")

    _, first, setting = np.unique(table.groupby(names, sort=False).ngroup(), return_index=True, return_inverse=True)
    return {name: table[name].to_numpy() for name in names}, first[setting]


def _readings(y: Any) -> Array:
    readings = floats(y, "y")
    if readings.ndim > 1:
        raise InputError(f"y must be one reading or a 1-D list of them, but has shape {readings.shape}.", argument="y")
    bad = ~np.isfinite(readings)
    if bad.any():
        raise InputError(Argument("y"), " is missing or infinite in ", Rows(bad), ".", cure="Remove those readings.")
    return readings


def _with_faults(densities: Densities, normal: Panels, shape: tuple[int, ...]) -> Inverted:
    """The result, in which each reading is marked with the first of the faults that it has."""
    is_explained = densities.tail >= _UNEXPLAINED
    modes_of = separate_modes(densities.panels, among=is_explained & ~densities.is_ragged)
    readings = range(len(is_explained))
    masks = {
        _RAGGED: densities.is_ragged,
        _NO_SOLUTION: ~is_explained,
        _SEVERAL: np.isin(readings, list(modes_of)),
        _AT_BOUND: densities.at_bound > _HIGH_AT_BOUND,
    }
    faults = np.select(list(masks.values()), list(masks), default="")
    return Inverted(densities.panels, normal, shape, faults, [modes_of.get(reading) for reading in readings])


def _warn_of_faults(result: Inverted, readings: Array, low: float, high: float) -> None:
    solutions = [str(modes) for modes in result._modes if modes]
    first_solutions = "; ".join(solutions[:_MOST_NAMED]) + ("; and so on" if len(solutions) > _MOST_NAMED else "")
    consequences = {
        _NO_SOLUTION: (
            f": from {low:g} to {high:g} the curve never comes within 4 sds of it, so the answer is NaN.",
            "Check the reading and its error, or calibrate over a wider range.",
        ),
        _SEVERAL: (
            f": {first_solutions}. The mean and sd are NaN, as is a quantile that falls between solutions.",
            "Narrow bounds to one solution.",
        ),
        _RAGGED: (", so the answer is NaN.", "Narrow bounds."),
        _AT_BOUND: (
            f", so the answer depends on bounds=({low:g}, {high:g}).",
            "Widen them if x can lie outside, or calibrate over a wider range.",
        ),
    }
    for fault, (consequence, cure) in consequences.items():
        rows = result._faults == fault
        if rows.any():
            subject: tuple[Piece, ...] = ("y in ", Rows(rows)) if readings.ndim else (f"y = {readings:g}",)
            warn("For ", *subject, f", {fault}{consequence}", cure=cure)


def _bounds(bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise InputError(Argument("bounds"), f" must be (lower, upper), not {bounds!r}.")
    low = number(bounds[0], "The lower of bounds")
    return low, number(bounds[1], "The upper of bounds", above=low)


def _require_aligned(y: Any, other_inputs: Any, names: list[str]) -> None:
    """Those of the readings and the other inputs that carry a pandas index must carry the same one."""
    columns = {"y": y} | {f"given[{name!r}]": other_inputs[name] for name in names}
    indexes = {name: pandas_index(column) for name, column in columns.items()}
    _require_same_index({name: index for name, index in indexes.items() if index is not None})


def invert(fit: Fit, y: Any, bounds: Any, noise: dict[str, Any], x: Any, other_inputs: Any) -> Distribution:
    """The result of `Posterior.invert`."""
    data = fit.problem.data
    design = data.design
    if data.noise.covariates is not None:
        raise InputError("invert cannot use a fit with noise_covariates, since the noise may depend on the unknown x.")
    low, high = _bounds(bounds)
    readings = _readings(y)

    x = _input_to_solve_for(design.input_names, x, other_inputs)
    other_names = [name for name in design.input_names if name != x]
    others, setting = _held_inputs(other_names, other_inputs, readings.size)
    if design.kinds.get(x, "number") != "number" or x in design.grouping_columns:
        raise InputError(f"invert seeks a number, but {x!r} is a category.", cure="Name another input.", argument="x")
    _require_aligned(y, other_inputs, other_names)

    stated = observe_new(ArraySource(y, None, None, True, response=False), noise, data.noise).noise
    if len(stated.values) > 1:
        stated.require_independent(
            "but readings are inverted one by one, so it cannot be a matrix", "Give one per reading."
        )
    if not readings.size:
        no_panels = Panels(np.empty(0, int), np.empty(0), np.empty(0), np.empty((0, len(NODES))))
        return Inverted(no_panels, no_panels, readings.shape, np.empty(0, str), [])

    with np.errstate(all="ignore"):
        search = partial(Search, fit, readings.ravel(), stated, x, others, setting)
        densities = search(fit.student_dof).run(low, high)
        normal = densities if fit.student_dof is None else search(None).run(low, high)
        result = _with_faults(densities, normal.panels, readings.shape)
    _warn_of_faults(result, readings, low, high)

    heading = f"Inverse prediction of {x} from {design.response_name}, between {low:g} and {high:g}"
    known = {design.response_name: readings.flatten(), **others}
    return captioned(result, fit, heading, Inputs(list(known), known))
