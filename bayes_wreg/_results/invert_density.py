"""The density of the x behind each reading y. Under a flat prior it is the density of y at x, as a function of x.

The range is cut into panels, which all readings share for as long as they can. A reading drops a panel on which a
bound shows that it has no mass, and splits one on which a polynomial does not yet follow its density.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, stdtr

from bayes_wreg._common import Array, slices
from bayes_wreg._data.groupings import UnseenLevelError
from bayes_wreg._data.observe import observe_new
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.marginals import IN_CACHE
from bayes_wreg._results.panels import NODES, TO_SERIES, Panels, nodes

_FIRST_PANELS = 32
_MOST_PANELS = 4096
"""A reading that needs more is given up as ragged."""
_NO_MASS = 26.0
"""A panel is dropped if the log of its mass must fall short of its reading's by this much."""
_SERIES_TOLERANCE = 1e-6
"""A polynomial follows a density if its last three coefficients are under this share of the panel's peak."""
_NEGLIGIBLE_ERROR = 12
"""A larger error does not matter if the log of its mass falls short of the reading's by this much."""
_HIDDEN_PEAK = 5
"""A peak may lie between the nodes if the bound on the log density is this far above all of them."""
_SDS_PER_PIECE = 6
"""A panel is split into 2, 4 or 8, so that the curve moves by about this many sds across each piece."""
_NARROWEST_PANEL = 256
"""A panel that spans no more floating-point numbers than this is not split."""
_BLOCK_SIZE = 2**22
"""How many moments of the curve, over all panels, nodes and components, are held at once."""
_MOST_HALVINGS = 30
"""How often the first panels may be halved, in search of a feature of the curve that lies between their nodes."""
_MOST_SETTINGS = 8
"""That search is made at this many settings of the other inputs."""
_MOST_FITTED = 50_000
"""It looks at this many of the fitted x."""


@dataclass(frozen=True, eq=False)
class Densities:
    """What the search found for each reading.

    Attributes:
        panels: The densities of x.
        tail: The chance of a reading so far from the curve on its side, at the x that suits it best.
        at_bound: The higher of the densities at the two bounds, over that at the peak.
        is_ragged: Whether the panels ran out before they followed the density.
    """

    panels: Panels
    tail: Array
    at_bound: Array
    is_ragged: Array


@dataclass(frozen=True, eq=False)
class _Spans:
    """Panels: the reading that each belongs to, and its ends."""

    reading: Array
    left: Array
    right: Array

    def take(self, which: Array | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class _Evaluated(_Spans):
    """Panels with the log density at their nodes, their best tail probability, and how many pieces each needs."""

    log_density: Array
    tail: Array
    pieces: Array

    def split(self) -> _Spans:
        """Cut each panel evenly into its number of pieces. Neighbours share their ends exactly."""
        parent = self.take(np.repeat(np.arange(len(self.pieces)), self.pieces))
        place = np.arange(len(parent.pieces)) - np.repeat(np.cumsum(self.pieces) - self.pieces, self.pieces)
        left = parent.left + (parent.right - parent.left) * (place / parent.pieces)
        right = np.where(place + 1 == parent.pieces, parent.right, np.roll(left, -1))
        return _Spans(parent.reading, left, right)


@dataclass(frozen=True, eq=False)
class _Curve:
    """The fitted curve on P panels, in each of B components.

    Attributes:
        mean, variance: (P, 17, B) at the nodes.
        lowest, highest: (P, B) bounds on the mean within each panel.
        least_variance, greatest_variance: (P, B) among each panel's nodes.
    """

    mean: Array
    variance: Array
    lowest: Array
    highest: Array
    least_variance: Array
    greatest_variance: Array

    @classmethod
    def of(cls, mean: Array, variance: Array) -> _Curve:
        return cls(mean, variance, *_range_on_panels(mean), variance.min(axis=1), variance.max(axis=1))


@dataclass(frozen=True, eq=False)
class _NoiseVariance:
    """Of some readings in each of B components: a `floor`, plus any `relative` share of the curve's square."""

    floor: Array
    relative: Array | None

    def take(self, which: Any) -> _NoiseVariance:
        return _NoiseVariance(self.floor[which], None if self.relative is None else self.relative[which])

    def added_to(self, variance: Array, mean: Array) -> Array:
        """The variance of a reading, from the curve's own variance and mean."""
        if self.relative is None:
            return variance + self.floor
        return variance + self.floor + self.relative * (mean**2 + variance)


def _range_on_panels(at_nodes: Array) -> tuple[Array, Array]:
    """Bounds on a curve from its values along axis 1, with room for a turning point between two nodes."""
    room = np.abs(np.diff(at_nodes, axis=1)).max(axis=1) / 2
    return at_nodes.min(axis=1) - room, at_nodes.max(axis=1) + room


class Search:
    """The adaptive search for the density of the input named `x`, behind each of the readings `y`.

    The readings' other inputs are the rows `setting` of the columns `others`.
    A reading is Student's t on `student_dof` degrees of freedom, or with None a mixture of the fit's Gaussians.
    """

    def __init__(
        self,
        fit: Fit,
        y: Array,
        noise: StatedNoise,
        x: str,
        others: Mapping[str, Any],
        setting: Array,
        student_dof: int | None,
    ) -> None:
        self.fit = fit
        self.y = y
        self.noise = noise
        self.x = x
        self.others = others
        self.setting = setting
        self.student_dof = student_dof

        self.values = fit.problem.split(fit.learned.points[fit.active])
        shares, self.multipliers = fit.problem.likelihood.multipliers(self.values, len(fit.active))
        self.weights = shares * fit.weights
        self.log_mass = np.full(len(y), -np.inf)
        """For each reading, a low estimate of the log of its integral."""
        self._last: tuple[Array, _Curve] | None = None

    def run(self, low: float, high: float) -> Densities:
        """Evaluate and split panels between the bounds, until every density is followed or given up as ragged."""
        count = len(self.y)
        edges = self._first_edges(low, high)
        per_reading = len(edges) - 1
        pending = _Spans(np.arange(count).repeat(per_reading), np.tile(edges[:-1], count), np.tile(edges[1:], count))
        batch = _FIRST_PANELS * max(1, _BLOCK_SIZE // (_FIRST_PANELS * len(NODES) * len(self.weights)))

        finished = []
        panels_used = np.full(count, -per_reading)
        is_ragged = np.zeros(count, bool)
        while len(pending.reading):
            panels_used += np.bincount(pending.reading, minlength=count)
            parts = slices(len(pending.reading), batch)
            evaluated = _Evaluated.joined([self._evaluate(pending.take(part)) for part in parts])

            resolution = _NARROWEST_PANEL * np.spacing(np.maximum(np.abs(evaluated.left), np.abs(evaluated.right)))
            is_rough = (evaluated.pieces > 1) & (evaluated.right - evaluated.left > resolution)
            is_ragged[evaluated.reading[is_rough & (panels_used[evaluated.reading] > _MOST_PANELS)]] = True
            is_rough &= ~is_ragged[evaluated.reading]

            finished.append(evaluated.take(~is_rough))
            pending = evaluated.take(is_rough).split()
        return _densities(_Evaluated.joined(finished), low, high, is_ragged)

    def _first_edges(self, low: float, high: float) -> Array:
        """Even panels, halved wherever their nodes miss what the curve does at a fitted x, such as a narrow peak."""
        edges = np.linspace(low, high, _FIRST_PANELS + 1)
        fitted_x = self._fitted_x(low, high)
        if not len(fitted_x):
            return edges

        settings = np.unique(self.setting)
        for setting in settings[:: -(-len(settings) // _MOST_SETTINGS)]:
            fitted = self._curve_at_mode(setting, fitted_x)
            # A miss counts if it is over a thousandth of the curve's range, and more than rounding.
            negligible = 1e-3 * np.ptp(fitted) + 1e-9 * np.abs(fitted).max()
            for _ in range(_MOST_HALVINGS):
                lowest, highest = _range_on_panels(self._curve_at_mode(setting, nodes(edges[:-1], edges[1:])))
                panel = np.searchsorted(edges, fitted_x) - 1
                missed = panel[np.abs(fitted - fitted.clip(lowest[panel], highest[panel])) > negligible]
                if not len(missed) or len(edges) > _MOST_PANELS:
                    break
                edges = np.union1d(edges, (edges[missed] + edges[missed + 1]) / 2)
        return edges

    def _fitted_x(self, low: float, high: float) -> Array:
        """The distinct fitted x between the bounds. A fit from summaries has none."""
        data = self.fit.problem.data
        if not isinstance(data, Observations):
            return np.empty(0)
        if self.fit.model.formula:
            column = data.inputs[self.x]
        else:
            column = np.asarray(data.inputs)[:, data.design.input_names.index(self.x)]
        distinct = np.unique(np.asarray(column, dtype=np.float64))
        inside = distinct[(distinct > low) & (distinct < high)]
        return inside[:: 1 + len(inside) // _MOST_FITTED]

    def _query(self, settings: Array, x: Array) -> Query:
        """The query for the curve at each x, with the other inputs at its setting."""
        design = self.fit.problem.data.design
        table = {name: column[settings] for name, column in self.others.items()} | {self.x: x}
        inputs: Any
        if self.fit.model.formula:
            inputs = table
        elif self.others:
            inputs = np.column_stack([table[name] for name in design.input_names])
        else:
            inputs = x
        return self.fit.problem.query(observe_new(design.source(inputs, response=False)))

    def _curve_at_mode(self, setting: int, x: Array) -> Array:
        with self._in_terms_of_readings():
            query = self._query(np.full(x.size, setting), x.ravel())
            return (self.fit.central.mean(query) + query.offset).reshape(x.shape)

    def _curve(self, keys: Array, panels: _Spans) -> _Curve:
        """The curve on distinct panels. The last is kept, since the next batch often has the same `keys`."""
        if self._last is None or not np.array_equal(keys, self._last[0]):
            settings = np.repeat(self.setting[panels.reading], len(NODES))
            with self._in_terms_of_readings():
                moments = self.fit.moments(self._query(settings, nodes(panels.left, panels.right).ravel()))
            by_panel = (moment.T.copy().reshape(len(keys), len(NODES), -1) for moment in moments)
            self._last = keys, _Curve.of(*by_panel)
        return self._last[1]

    @contextmanager
    def _in_terms_of_readings(self) -> Iterator[None]:
        """Reword an error about the search's own rows, which the user never saw."""
        try:
            yield
        except UnseenLevelError as error:
            fault = ["the readings" if isinstance(piece, Rows) else piece for piece in error._fault]
            raise InputError(*fault, cure="Invert in a level that was fitted.", argument="given") from None
        except InputError as error:
            fault = ["part of the range" if isinstance(piece, Rows) else piece for piece in error._fault]
            cure = "Check bounds and given." if self.others else "Narrow bounds to where the curve is defined."
            raise InputError("The curve cannot be computed: ", *fault, cure=cure, argument="bounds") from None

    def _noise_of(self, readings: Array) -> _NoiseVariance:
        likelihood = self.fit.problem.likelihood.of(self.noise.rows_alone(readings))
        floor = likelihood.variance({**self.values, MEAN: np.zeros(len(readings))}) / self.multipliers[:, None]
        relative = np.broadcast_to(likelihood.relative_sd(self.values) ** 2 / self.multipliers[:, None], floor.shape)
        return _NoiseVariance(np.maximum(floor, 1e-300).T.copy(), relative.T if likelihood.follows_mean else None)

    def _log_density(self, squares: Array, variance: Array) -> Array:
        """A reading's log density up to a constant, from its squared z in each component along the last axis.

        `squares` is overwritten.
        """
        if dof := self.student_dof:
            return -((dof + 1) * np.log1p(squares[..., 0] / dof) + np.log(variance[..., 0])) / 2
        least = squares.min(axis=-1).clip(max=1e300)
        squares -= least[..., None]
        squares *= -0.5
        terms = np.exp(squares.clip(-600, out=squares), out=squares)  # Numbers that underflow are slow.
        terms /= np.sqrt(variance)
        return np.log(terms @ self.weights if len(self.weights) > 1 else terms[..., 0]) - least / 2

    def _at_nodes(self, residual: Array, variance: Array) -> tuple[Array, Array]:
        """From (P, 17, B): the log densities, and the smaller tail's probability at each panel's nearest node."""
        squares = residual**2 / variance
        nearest = np.arange(len(squares)), (squares @ self.weights).argmin(axis=1)
        z = residual[nearest] / np.sqrt(variance[nearest])
        below_by_component = ndtr(z) if self.student_dof is None else stdtr(self.student_dof, z)
        below = below_by_component @ self.weights / self.weights.sum()
        return self._log_density(squares, variance), np.minimum(below, 1 - below)

    def _evaluate(self, panels: _Spans) -> _Evaluated:
        """Those of the panels that may hold mass, with their densities. This also raises `log_mass`."""
        reading = panels.reading

        # Readings with the same setting and the same panel share a curve. A complex number holds both as one key.
        keys = self.setting[reading] + 0.5j * (panels.left + panels.right)
        keys, first, shared = np.unique(keys, return_index=True, return_inverse=True)
        curve = self._curve(keys, panels.take(first))
        readings, among_readings = np.unique(reading, return_inverse=True)
        noise = self._noise_of(readings).take(among_readings)
        y = self.y[reading, None]

        # An upper bound on the log density anywhere in each panel.
        lowest = curve.lowest[shared]
        highest = curve.highest[shared]
        greatest_variance = noise.added_to(curve.greatest_variance[shared], np.maximum(-lowest, highest))
        least_variance = noise.added_to(curve.least_variance[shared], np.clip(0, lowest, highest))
        least_squared_z = (y - y.clip(lowest, highest)) ** 2 / greatest_variance
        ceiling = self._log_density(least_squared_z, least_variance)

        log_width = np.log(panels.right - panels.left)
        log_density = np.empty((len(reading), len(NODES)))
        tail = np.empty(len(reading))

        def sds_spanned(which: Array) -> Array:
            """By how many sds the curve moves across each panel, plus one."""
            return 1 + ((highest[which] - lowest[which]) / np.sqrt(greatest_variance[which])) @ self.weights

        def fill_in(which: Array) -> None:
            """Compute the densities at these panels' nodes, and let them raise the readings' masses."""
            for part in slices(len(which), IN_CACHE // curve.mean[0].size):
                some = which[part]
                mean = curve.mean[shared[some]]
                variance = noise.take((some, None)).added_to(curve.variance[shared[some]], mean)
                log_density[some], tail[some] = self._at_nodes(y[some, None] - mean, variance)

            # The mass is about the peak times the x that one sd spans. A factor of e² keeps the estimate low.
            log_mass = log_density[which].max(axis=1) + log_width[which] - np.log(sds_spanned(which)) - 2
            np.maximum.at(self.log_mass, reading[which], log_mass)

        # Each reading's likeliest panel goes first, since its mass rules out most of the others.
        highest_ceiling = np.full(len(readings), -np.inf)
        np.maximum.at(highest_ceiling, among_readings, ceiling)
        is_likeliest = ceiling == highest_ceiling[among_readings]
        fill_in(np.flatnonzero(is_likeliest))
        may_hold_mass = ceiling + log_width >= self.log_mass[reading] - _NO_MASS
        fill_in(np.flatnonzero(may_hold_mass & ~is_likeliest))

        kept = np.flatnonzero(may_hold_mass)
        is_rough = _is_rough(log_density[kept], ceiling[kept], log_width[kept], self.log_mass[reading[kept]])
        halvings = np.ceil(np.log2(sds_spanned(kept) / _SDS_PER_PIECE)).clip(1, 3)
        pieces = np.where(is_rough, 2**halvings, 1).astype(int)
        return _Evaluated(reading[kept], panels.left[kept], panels.right[kept], log_density[kept], tail[kept], pieces)


def _is_rough(log_density: Array, ceiling: Array, log_width: Array, log_mass: Array) -> Array:
    """Whether each panel must be split, given the `ceiling` on its log density and its reading's `log_mass`."""
    peak = log_density.max(axis=1)

    # The last terms of the Chebyshev series tell how well it follows the density.
    error = np.abs(np.exp(log_density - peak[:, None]) @ TO_SERIES[-3:].T).max(axis=1)
    error_matters = np.log(error) + peak + log_width > log_mass - _NEGLIGIBLE_ERROR
    may_hide_a_peak = ceiling > peak + _HIDDEN_PEAK
    return ((error > _SERIES_TOLERANCE) & error_matters) | may_hide_a_peak


def _densities(panels: _Evaluated, low: float, high: float, is_ragged: Array) -> Densities:
    """Gather the finished panels by reading, each density scaled to a peak of 1."""

    def highest(by_panel: Array) -> Array:
        by_reading = np.full(len(is_ragged), -np.inf)
        np.maximum.at(by_reading, panels.reading, by_panel)
        return by_reading

    log_peak = highest(panels.log_density.max(axis=1))
    density = np.exp(panels.log_density - log_peak[panels.reading, None])
    at_bound = np.maximum(density[:, 0] * (panels.left == low), density[:, -1] * (panels.right == high))
    densities = Panels(panels.reading, panels.left, panels.right, density)
    return Densities(densities, highest(panels.tail), highest(at_bound), is_ragged)
