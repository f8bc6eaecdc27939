"""Poles: values of an equation's parameters θ at which the columns with flat priors vanish or coincide.

Toward a pole the coefficients grow as one over the distance, as a does in a·(1 − exp(−k x)) when k goes to 0. If the
posterior has density there, they have no mean and no sd, and any sum over nodes or draws is an accident of where the
nearest one fell. So poles are sought from the outskirts of the posterior, and each is recorded as a heavy tail.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.tails import PROBE_GAP, Tails
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver

_NEGLIGIBLE = 16.0
"""A pole at which the log density is this far below its peak is ignored. The way there may dip twice as far."""
_MOST_STEPS = 12
_SHORT_OF_POLE = 0.02
"""The share of each Newton step that is left untaken, since nothing can be computed at the pole itself."""
_VANISHED = 1e-4
"""By this factor the smallest singular value must have fallen for the search to have found a pole."""


@np.errstate(all="ignore")
def with_poles(solver: EquationSolver, progress: Progress, tails: Tails, learned: Learned) -> Tails:
    """`tails`, with a pair of probes for each pole at which the posterior has density."""
    if not solver.problem.coefficients.flat.any():
        return tails

    search = _PoleSearch(solver, progress, learned)
    for start, columns in search.starts(learned):
        probes = search.probes_from(start, columns)
        if probes is None:
            continue
        # Under a density that goes as the distance to the power p, one over the distance has moments below 1 + p.
        farther, nearer = search.log_density(probes)
        power = (farther - nearer) / PROBE_GAP
        tails = tails.with_probes(probes, 1 + max(0.0, np.round(power, 1)))
    return tails


class _Flat(NamedTuple):
    """Some of the equation's parts that have flat coefficients, at some rows."""

    parts: Array
    rows: Array


class _PoleSearch:
    """Newton's method toward a zero of the smallest singular value of the flat columns. `theta` slices a point."""

    def __init__(self, solver: EquationSolver, progress: Progress, learned: Learned) -> None:
        self.theta = slice(-solver.equation.design.n_theta, None)
        self._solver = solver
        self._density = Marginal(solver, False, progress)
        self._least_log_density = self.log_density(learned.centre)[0] - _NEGLIGIBLE

        # Parameters are measured in their posterior sds, and columns in their sizes at the mode.
        thetas = learned.points[:, self.theta]
        self._variances = solver.equation.without_effects(learned.weights @ (thetas - learned.weights @ thetas) ** 2)
        parts = solver.equation.columns(solver.problem.split(learned.centre)).parts()
        self._part_sizes = np.abs(parts).max(axis=1)

        priors = self._density.space.priors[self.theta]
        self._lower = np.array([getattr(prior, "lower", 0.0 if prior._positive else -np.inf) for prior in priors])
        self._upper = np.array([getattr(prior, "upper", np.inf) for prior in priors])

    def starts(self, learned: Learned) -> Iterator[tuple[Array, _Flat]]:
        """The points of some weight that have the least and the greatest value of each parameter, with what to watch.

        They make good starts because their other values already follow the ridge of the density. A level's parameter
        can make a pole for that level's own coefficients, and any other only for all the rows.
        """
        equation = self._solver.equation
        design = equation.design
        flat = [slot for slot in design.coefficient_slots if self._solver.problem.coefficients.flat[slot.entries].any()]
        everywhere = _Flat(np.array([slot.unknown for slot in flat]), np.arange(equation.data.n_rows))

        points = learned.points[learned.weights > learned.weights.max() * np.exp(-_NEGLIGIBLE / 2)]
        extremes = np.array([points[:, self.theta].argmin(axis=0), points[:, self.theta].argmax(axis=0)]).T
        plain = [slot.first for slot in design.parameter_slots if slot.index is None]
        yield from ((point, everywhere) for point in points[np.unique(extremes[plain])])

        for slot in (slot for slot in design.parameter_slots if slot.index is not None and not slot.holds_effects):
            level_parts = np.array([other.unknown for other in flat if other.index == slot.index])
            codes = design.codes(equation.fitted)[slot.index]  # type: ignore[index]
            for level in range(slot.size) if len(level_parts) else ():
                in_level = _Flat(level_parts, np.flatnonzero(codes == level))
                yield from ((point, in_level) for point in points[extremes[slot.first + level]])

    def log_density(self, points: Array) -> Array:
        """The log density of the values as they are stated, and not of their coordinates."""
        return self._density(self._density.space.coordinates(np.atleast_2d(points)))

    def probes_from(self, point: Array, flat: _Flat) -> Array | None:
        """Two points on the way into a pole; or None if the density dies away before any is reached."""
        first_singular_value, step = self._newton_step(point, flat)
        for _ in range(_MOST_STEPS):
            point = point + (1 - _SHORT_OF_POLE) * step
            log_density = self.log_density(point)[0] if np.isfinite(point).all() else np.nan
            if not log_density > self._least_log_density - _NEGLIGIBLE:
                return None

            singular_value, step = self._newton_step(point, flat)
            if singular_value < _VANISHED * first_singular_value:
                nearer = point + (1 - np.exp(-PROBE_GAP)) * step
                has_density = log_density > self._least_log_density and np.isfinite(nearer).all()
                return np.array([point, nearer]) if has_density else None
        return None

    def _newton_step(self, point: Array, flat: _Flat) -> tuple[float, Array]:
        """The smallest singular value here, and the shortest step to where its tangent is zero, kept in the ranges."""
        columns = self._solver.equation.columns(self._solver.problem.split(point))
        parts = columns.parts()
        sizes = self._part_sizes[flat.parts]
        left, singular_values, right = np.linalg.svd(parts[np.ix_(*flat)] / sizes[:, None], full_matrices=False)
        smallest = singular_values[-1]

        # A singular value of A with the vectors l and r has the derivative lᵀ(∂A)r.
        weights = np.zeros(parts.shape)
        weights[np.ix_(*flat)] = np.outer(left[:, -1] / sizes, right[-1])
        gradient = columns.gradient(weights)

        theta = point[self.theta]
        target = theta - smallest * self._variances * gradient / (self._variances @ gradient**2)
        step = np.zeros(len(point))
        step[self.theta] = target.clip(self._lower, self._upper) - theta
        return smallest, step
