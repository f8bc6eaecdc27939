"""Values of an equation's parameters at which its flat columns vanish or coincide.

Toward such a pole the coefficients grow as one over the distance, as a does in a (1 − exp(−k x)) when k goes to 0. If
the posterior has density there, they have no mean and no sd, and any sum over nodes or draws is an accident of where
the nearest one fell.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.tails import PROBE_GAP, Tails
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver

_NEGLIGIBLE = 16.0
"""A pole at which the log density is this far below its peak is ignored."""
_MOST_STEPS = 12
_SHORT_OF_POLE = 0.02
"""The share of each Newton step that is left untaken, since nothing can be computed at the pole itself."""
_VANISHED = 1e-4
"""By this factor the smallest singular value must have fallen for the search to have found a pole."""


class _Search:
    """Newton's method toward a zero of the smallest singular value of the flat columns."""

    def __init__(self, solver: EquationSolver, progress: Progress, learned: Learned) -> None:
        self.solver = solver
        self.density = Marginal(solver, False, progress)
        self.flat = np.flatnonzero(solver.problem.coefficients.flat)
        self.theta = slice(-len(solver.equation.parameters), None)

        # Parameters are measured in their posterior sds, and columns in their sizes at the mode.
        departures = learned.points[:, self.theta] - learned.weights @ learned.points[:, self.theta]
        self.variances = learned.weights @ departures**2
        table = solver.equation.columns(solver.problem.split(learned.centre)).table()
        self.sizes = np.linalg.norm(table[self.flat], axis=1)

        priors = [parameter.priors[0] for parameter in solver.equation.parameters]
        self.lower = np.array([getattr(prior, "lower", 0.0 if prior._positive else -np.inf) for prior in priors])
        self.upper = np.array([getattr(prior, "upper", np.inf) for prior in priors])

    def log_density(self, points: Array) -> Array:
        """Of the values as they are stated."""
        return self.density(self.density.space.coordinates(np.atleast_2d(points)))

    def toward_pole(self, point: Array) -> tuple[float, Array]:
        """The smallest singular value here, and the step within the priors' ranges at which its tangent is zero."""
        columns = self.solver.equation.columns(self.solver.problem.split(point))
        table = columns.table()
        mix, singular, rows = np.linalg.svd(table[self.flat] / self.sizes[:, None], full_matrices=False)
        weights = np.zeros((len(table), 1))
        weights[self.flat, 0] = mix[:, -1] / self.sizes
        slope = columns.slopes(weights) @ rows[-1]

        theta = point[self.theta]
        target = theta - singular[-1] * self.variances * slope / (self.variances @ slope**2)
        step = np.zeros(len(point))
        step[self.theta] = target.clip(self.lower, self.upper) - theta
        return singular[-1], step

    def probes_from(self, point: Array, least_log_density: float) -> Array | None:
        """Two points on the way into a pole, or None if the density dies away before any is reached."""
        first_value, step = self.toward_pole(point)
        for _ in range(_MOST_STEPS):
            point = point + (1 - _SHORT_OF_POLE) * step
            if not np.isfinite(point).all() or not self.log_density(point)[0] > least_log_density - _NEGLIGIBLE:
                return None
            value, step = self.toward_pole(point)
            if value < _VANISHED * first_value:
                is_dense = self.log_density(point)[0] > least_log_density
                return np.array([point, point + (1 - np.exp(-PROBE_GAP)) * step]) if is_dense else None
        return None


@np.errstate(all="ignore")
def with_poles(solver: EquationSolver, progress: Progress, tails: Tails, learned: Learned) -> Tails:
    """`tails`, with a pair of probes for each pole that the posterior reaches."""
    if not solver.problem.coefficients.flat.any():
        return tails
    search = _Search(solver, progress, learned)
    peak = search.log_density(learned.centre)[0]

    # The outermost points along each parameter have the other values as the density's ridge has them.
    within = learned.points[learned.weights > learned.weights.max() * np.exp(-_NEGLIGIBLE / 2)]
    outermost = np.unique([within[:, search.theta].argmin(axis=0), within[:, search.theta].argmax(axis=0)])
    for start in within[outermost]:
        if (probes := search.probes_from(start, peak - _NEGLIGIBLE)) is not None:
            # Under a density that goes as the distance to the power p, one over the distance has moments below 1 + p.
            power = -np.diff(search.log_density(probes))[0] / PROBE_GAP
            order = 1 + max(0.0, np.round(power, 1))
            tails = replace(
                tails, probes=np.vstack([tails.probes, [probes]]), probe_orders=np.r_[tails.probe_orders, order]
            )
    return tails
