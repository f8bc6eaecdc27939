"""Calibration: the x behind a new reading y. Under a flat prior its density is that of y at x, as a function of x.

The range is cut into panels, which all readings share for as long as they can. A reading drops a panel on which a
bound shows that it has no mass, and splits one on which a polynomial does not yet follow its density.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array, number, slices
from bayes_wreg._data.arrays import ArraySource, pandas_index
from bayes_wreg._data.groupings import UnseenLevelError
from bayes_wreg._data.observe import _require_same_index, observe_new
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import Argument, InputError, Piece, Rows, listed, near_miss, warn
from bayes_wreg._numbers import floats
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.marginals import IN_CACHE, Marginals
from bayes_wreg._results.panels import NODES, TO_SERIES, Panels, nodes

_START = 32
_MOST_PANELS = 4096
_NO_MASS = 26.0
"""The log of how far a panel's mass must fall short of its reading's for it to be dropped."""


class Inverted(Distribution):
    """The x behind each reading, taken one by one."""

    def __init__(self, panels: Panels, shape: tuple[int, ...]) -> None:
        self._panels, self._shape = panels, shape

    @property
    def _mean(self) -> Array:
        return self._panels.moments[0]

    @property
    def _sd(self) -> Array:
        return self._panels.moments[1]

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
        for rows in slices(self._size, 1024):
            yield (which := np.arange(rows.start, rows.stop)), self._panels.take(which)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._require_single("sample")
        return self._panels.quantile(rng.random((1, size)))[0]

    def _take(self, which: Array) -> Distribution:
        return Inverted(self._panels.take(which), which.shape)

    def _linear(self, A: Array) -> Distribution:
        self._require_single("combination")
        return super()._linear(A)


@dataclass(frozen=True, eq=False)
class _Curve:
    """On P panels, for B components: the means and variances (P, 17, B), and bounds (P, B) on both."""

    mean: Array
    variance: Array
    lowest: Array
    highest: Array
    narrowest: Array
    widest: Array

    @classmethod
    def of(cls, mean: Array, variance: Array) -> _Curve:
        between = np.abs(np.diff(mean, axis=1)).max(axis=1) / 2  # For a turning point between two nodes.
        return cls(mean, variance, mean.min(1) - between, mean.max(1) + between, variance.min(1), variance.max(1))


class _Search:
    """For readings `y`, whose other inputs are the rows `setting` of the columns `given`."""

    def __init__(
        self, fit: Fit, y: Array, noise: StatedNoise, x: str, given: Mapping[str, Any], setting: Array
    ) -> None:
        self.fit, self.y, self.noise, self.x, self.given, self.setting = fit, y, noise, x, given, setting
        self.values = fit.problem.split(fit.learned.points[fit.active])
        shares, self.multipliers = fit.problem.likelihood.multipliers(self.values, len(fit.active))
        self.weights = shares * fit.weights
        self.log_mass = np.full(len(y), -np.inf)
        """For each reading, a low estimate of the log of its integral."""
        self._last: tuple[Array, _Curve] | None = None

    def _curve(self, keys: Array, left: Array, right: Array) -> _Curve:
        if self._last is None or not np.array_equal(keys, self._last[0]):
            design, rows = self.fit.problem.data.design, np.repeat(keys.real.astype(int), len(NODES))
            table = {name: column[rows] for name, column in self.given.items()} | {self.x: nodes(left, right).ravel()}
            columns = [table[name] for name in design.input_names]
            inputs = table if self.fit.model.formula else np.column_stack(columns) if self.given else columns[0]
            try:
                data = observe_new(design.source(inputs, response=False))
                moments = self.fit.moments(self.fit.problem.query(data))
            except UnseenLevelError as error:
                fault = ["the readings" if isinstance(piece, Rows) else piece for piece in error._fault]
                raise InputError(*fault, cure="Invert in a level that was fitted.", argument="given") from None
            except InputError as error:
                fault = ["part of the range" if isinstance(piece, Rows) else piece for piece in error._fault]
                cure = "Check bounds and given." if self.given else "Narrow bounds to where the curve is defined."
                raise InputError("The curve cannot be computed: ", *fault, cure=cure, argument="bounds") from None
            self._last = keys, _Curve.of(*(each.T.copy().reshape(len(keys), len(NODES), -1) for each in moments))
        return self._last[1]

    def _noise(self, readings: Array) -> Array:
        """The variance of each reading in each component."""
        variance = self.fit.problem.likelihood.of(self.noise.rows_alone(readings)).variance(self.values)
        return np.maximum(variance / self.multipliers[:, None], 1e-300).T.copy()

    def _log_density(self, squares: Array, variance: Array) -> Array:
        """Of the mixture along the last axis, from each component's squared z. `squares` is overwritten."""
        least = squares.min(axis=-1).clip(max=1e300)
        squares -= least[..., None]
        squares *= -0.5
        terms = np.exp(squares.clip(-600, out=squares), out=squares)  # Numbers that underflow are slow.
        terms /= np.sqrt(variance)
        return np.log(terms @ self.weights if len(self.weights) > 1 else terms[..., 0]) - least / 2

    def step(self, owner: Array, left: Array, right: Array) -> tuple[Array, Array, Array, Array]:
        """The panels that may hold mass; and their log densities, least distances in sds, and numbers of pieces."""
        keys, first, panel = np.unique(self.setting[owner] + 0.5j * (left + right), True, True)
        readings, reading = np.unique(owner, return_inverse=True)
        curve, y, noise = (
            self._curve(keys, left[first], right[first]),
            self.y[owner, None],
            self._noise(readings)[reading],
        )
        widest, lowest, highest = curve.widest[panel] + noise, curve.lowest[panel], curve.highest[panel]
        squares = (y - y.clip(lowest, highest)) ** 2 / widest
        bound = self._log_density(squares.copy(), curve.narrowest[panel] + noise)
        log_width, heights = np.log(right - left), np.empty((len(owner), len(NODES)))

        def span(which: Array) -> Array:
            return 1 + ((highest[which] - lowest[which]) / np.sqrt(widest[which])) @ self.weights

        def measure(which: Array) -> None:
            for part in slices(len(which), IN_CACHE // curve.mean[0].size):
                some = which[part]
                variance = curve.variance[panel[some]] + noise[some, None]
                heights[some] = self._log_density((y[some, None] - curve.mean[panel[some]]) ** 2 / variance, variance)
            np.maximum.at(
                self.log_mass, owner[which], heights[which].max(1) + log_width[which] - np.log(span(which)) - 2
            )

        # Each reading's likeliest panel goes first, since its mass rules out most of the others.
        likeliest = np.full(len(readings), -np.inf)
        np.maximum.at(likeliest, reading, bound)
        measure(np.flatnonzero(ahead := bound == likeliest[reading]))
        kept = bound + log_width >= self.log_mass[owner] - _NO_MASS
        measure(np.flatnonzero(kept & ~ahead))
        live = np.flatnonzero(kept)
        heights, top = heights[live], heights[live].max(axis=1)
        error = np.abs(np.exp(heights - top[:, None]) @ TO_SERIES[-3:].T).max(axis=1)
        rough = (error > 1e-6) & (np.log(error) + top + log_width[live] > self.log_mass[owner[live]] - 12)
        rough |= bound[live] > top + 5  # A peak may hide between the nodes.
        pieces = np.where(rough, 2 ** np.ceil(np.log2(span(live) / 6)).clip(1, 3), 1).astype(int)
        return live, heights, np.sqrt(squares[live]) @ self.weights, pieces

    def run(self, low: float, high: float) -> tuple[Panels, Array, Array, Array]:
        """The densities; and which readings pile up at a bound, are far from the curve, or are unresolved."""
        count, edges = len(self.y), np.linspace(low, high, _START + 1)
        owner: Array = np.repeat(np.arange(count), _START)
        left, right = np.tile(edges[:-1], count), np.tile(edges[1:], count)
        batch = _START * max(1, 2**22 // (_START * len(NODES) * len(self.weights)))
        done, used, unresolved = [], np.zeros(count, int), np.zeros(count, bool)
        while len(owner):
            used += np.bincount(owner, minlength=count)
            rough = []
            for part in slices(len(owner), batch):
                live, heights, distance, pieces = self.step(owner[part], left[part], right[part])
                who, start, end = owner[part][live], left[part][live], right[part][live]
                split = (pieces > 1) & (end - start > 256 * np.spacing(np.maximum(np.abs(start), np.abs(end))))
                unresolved[who[split & (used[who] > _MOST_PANELS)]] = True
                split &= ~unresolved[who]
                done.append([each[~split] for each in (who, start, end, heights, distance)])
                rough.append([each[split] for each in (who, start, end, pieces)])
            who, start, end, pieces = map(np.concatenate, zip(*rough, strict=True))
            place = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
            owner, start, end, pieces = map(np.repeat, (who, start, end, pieces), [pieces] * 4)
            left = start + (end - start) * (place / pieces)
            right = np.where(place + 1 == pieces, end, np.roll(left, -1))

        owner, left, right, heights, distance = map(np.concatenate, zip(*done, strict=True))
        peak, nearest, piled = np.full(count, -np.inf), np.full(count, np.inf), np.zeros(count, bool)
        np.maximum.at(peak, owner, heights.max(axis=1))
        np.minimum.at(nearest, owner, distance)
        density = np.exp(heights - peak[owner, None])
        piled[owner[((left == low) & (density[:, 0] > 0.1)) | ((right == high) & (density[:, -1] > 0.1))]] = True
        return Panels(owner, left, right, density), piled, ~piled & (nearest > 4), unresolved


def _inputs(names: tuple[str, ...], x: Any, given: Any, count: int) -> tuple[str, dict[str, Any], Array]:
    """The input sought; the others, with an entry per reading; and for each reading, the first with equal ones."""
    if given is not None and not hasattr(given, "keys") and not hasattr(given, "columns"):
        raise InputError(Argument("given"), f" must be a dict or a table, not {type(given).__name__}.")
    has = [] if given is None else list(given.columns if hasattr(given, "columns") else given)
    wanted = [name for name in names if name not in has] or list(names)
    if x is None and len(wanted) != 1:
        raise InputError(
            f"invert seeks one input, but this fit has {listed(wanted) or 'none'}.",
            cure=("Name it with ", Argument("x"), ", and hold the others with ", Argument("given"), ".")
            if names
            else (),
            argument="x",
        )
    if not isinstance(x := wanted[0] if x is None else x, str) or x not in names:
        fault = f" must be one of the inputs {listed(names)}, not {x!r}."
        raise InputError(Argument("x"), fault, cure=near_miss(x, names).strip())
    if absent := [name for name in wanted if name != x and name not in has]:
        cure = f"Give one value, or one per reading.{near_miss(absent[0], has)}"
        raise InputError(Argument("given"), f" lacks the inputs {listed(absent)}.", cure=cure)
    if not (others := [name for name in names if name != x]):
        return x, {}, np.zeros(count, int)
    import pandas as pd

    for name in others:
        if (shape := np.shape(given[name])) not in ((), (1,), (count,)):
            fault = f" has shape {shape} for {name!r}, but there are {count:,} readings."
            raise InputError(Argument("given"), fault, cure="Give one value, or one per reading.")
    table = pd.DataFrame({name: np.broadcast_to(np.asarray(given[name]), count) for name in others})
    if (gaps := table.isna().any(axis=1).to_numpy()).any():
        raise InputError(Argument("given"), " has missing values in ", Rows(gaps), ".", cure="Fill them in.")
    _, first, which = np.unique(table.groupby(others, sort=False).ngroup(), True, True)
    return x, {name: table[name].to_numpy() for name in others}, first[which]


def invert(fit: Fit, y: Any, bounds: Any, noise: dict[str, Any], x: Any = None, given: Any = None) -> Distribution:
    data = fit.problem.data
    if data.noise.covariates is not None:
        raise InputError("invert cannot use a fit with noise_covariates, since the noise may depend on the unknown x.")
    if np.shape(bounds) != (2,):
        raise InputError(Argument("bounds"), f" must be (lower, upper), not {bounds!r}.")
    low = number(bounds[0], "The lower of bounds")
    high = number(bounds[1], "The upper of bounds", above=low)
    readings = floats(y, "y")
    if readings.ndim > 1:
        raise InputError(f"y must be one reading or a 1-D list of them, but has shape {readings.shape}.", argument="y")
    if (bad := ~np.isfinite(readings)).any():
        raise InputError(Argument("y"), " is missing or infinite in ", Rows(bad), ".", cure="Remove those readings.")
    x, others, setting = _inputs(data.design.input_names, x, given, readings.size)
    if data.design.kinds.get(x, "number") != "number" or x in data.design.grouping_columns:
        raise InputError(f"invert seeks a number, but {x!r} is a category.", cure="Name another input.", argument="x")
    paired = {"y": y} | {f"given[{name!r}]": given[name] for name in others}
    _require_same_index({name: index for name, each in paired.items() if (index := pandas_index(each)) is not None})
    stated = observe_new(ArraySource(y, None, None, True, response=False), noise, data.noise).noise
    if len(stated.values) > 1:
        stated.require_independent(
            "but readings are inverted one by one, so it cannot be a matrix", "Give one per reading."
        )
    if not readings.size:
        return Inverted(Panels(np.empty(0, int), np.empty(0), np.empty(0), np.empty((0, len(NODES)))), readings.shape)

    with np.errstate(all="ignore"):
        panels, piled, far, unresolved = _Search(fit, readings.ravel(), stated, x, others, setting).run(low, high)

    def doubt(mask: Array, fault: str, cure: str) -> None:
        named: tuple[Piece, ...] = ("y in ", Rows(mask)) if readings.ndim else (f"y = {readings:g}",)
        if mask.any():
            warn("For ", *named, f", {fault}.", cure=cure)

    doubt(
        piled,
        f"the mass of x piles up at a bound, so the answer depends on bounds=({low:g}, {high:g})",
        "Widen them if x can lie outside, or calibrate over a wider range.",
    )
    doubt(far, "the curve never comes within 4 sds of the reading", "No x explains it.")
    doubt(unresolved, "the density of x is too ragged to follow, so the answer is rough", "Narrow bounds.")
    return Inverted(panels, readings.shape)
