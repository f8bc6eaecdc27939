"""Local least squares over an equation's parameters θ, from many starts at once.

At each θ the solver minimises χ² over the coefficients exactly, which is variable projection. What is left is a small
problem in θ, on which Levenberg–Marquardt converges from much further away than a general optimiser does. Its minima
are the starts from which the marginal density is climbed, and the best of them is the least-squares estimate.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import COMPLEX_STEP, Array
from bayes_wreg._priors.families import Normal
from bayes_wreg._priors.ranges import Shape
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver

_TINY = 1e-300
"""Keeps a log or a quotient finite where the fit is perfect, or the curvature zero."""
_LARGEST_LOGIT = 30.0
"""The coordinate of a parameter with a range is a logit. At this size it is on the bound for all purposes."""
_LONGEST_STEP = 3.0
"""The furthest that one step may go along any principal axis of the Hessian."""
_FIRST_DAMPING = 0.3
_DAMPING_AFTER_SUCCESS = 0.2
_DAMPING_AFTER_FAILURE = 6.0
_HOPELESS_DAMPING = 1e9
"""Damping is multiplied by one of the two factors after each step, and a descent is given up when it gets this high."""
_STEPS_OF_PACE = 8
"""The pace of a descent is its mean gain over this many steps, which is enough for the damping to adapt."""
NEGLIGIBLE_COST = 25.0
"""A minimum whose cost is this far above the least holds no mass."""
_SAME_MINIMUM_IN_SDS = 2.0
_LEAST_CURVATURE = 1e-2
"""This gives an sd of 10 to a direction in which the cost is flat."""
_HIDDEN_BY_ROUNDING = 1e-8
"""A gain in the cost that rounding may hide."""
_MOST_POLISHING_STEPS = 4


def covariance_root(hessian: Array) -> Array:
    """A root of the covariance of the Gaussian whose negative log density has this Hessian; or of each of them."""
    curvatures, axes = np.linalg.eigh(hessian)
    return axes / np.sqrt(curvatures.clip(_LEAST_CURVATURE))[..., None, :]


@dataclass(frozen=True)
class Quadratics:
    """The cost's quadratic approximation at each of B values of θ.

    Attributes:
        u: (B, K) the coordinates of θ.
        cost, chi2: (B,).
        gradient, hessian: (B, K) and (B, K, K), of the cost. The Hessian is the Gauss–Newton approximation.
    """

    u: Array
    cost: Array
    chi2: Array
    gradient: Array
    hessian: Array

    def take(self, rows: Array | slice) -> Quadratics:
        """Only these rows, in this order."""
        return Quadratics(self.u[rows], self.cost[rows], self.chi2[rows], self.gradient[rows], self.hessian[rows])

    def put(self, rows: Array, new: Quadratics) -> None:
        """Overwrite these rows."""
        self.u[rows] = new.u
        self.cost[rows] = new.cost
        self.chi2[rows] = new.chi2
        self.gradient[rows] = new.gradient
        self.hessian[rows] = new.hessian

    def best_first(self) -> Quadratics:
        """In order of increasing cost."""
        return self.take(np.argsort(self.cost))

    def distinct(self) -> Quadratics:
        """Of minima that are best first, those worth starting from: not far worse than the best, and not repeats."""
        candidates = self.take(np.flatnonzero(self.cost < self.cost[0] + NEGLIGIBLE_COST))
        # A repeat is near in every coordinate, so one coordinate alone rules out most of the others.
        first_entries = candidates.u[:, 0].copy()
        reaches = 2 * _SAME_MINIMUM_IN_SDS * np.linalg.norm(covariance_root(candidates.hessian)[:, 0], axis=1)

        is_kept = np.zeros(len(first_entries), bool)
        for row, (u, hessian) in enumerate(zip(candidates.u, candidates.hessian, strict=True)):
            near = np.flatnonzero(is_kept[:row] & (np.abs(first_entries[:row] - u[0]) < reaches[row]))
            offsets = u - candidates.u[near]
            squared_distances = np.einsum("bi,bij,bj->b", offsets, (candidates.hessian[near] + hessian) / 2, offsets)
            is_kept[row] = (squared_distances > _SAME_MINIMUM_IN_SDS**2).all()
        return candidates.take(np.flatnonzero(is_kept))


class ProjectedCost:
    """χ²/2 less the log prior, as a function of the coordinates u of θ, with the best coefficients at each θ.

    Attributes:
        others: The values at which the other hyperparameters are held.
        jacobian: Whether the prior is the density of the coordinates. If not, it is that of the values, and a range
            only bounds them.
        profile_noise: Whether the noise is multiplied at each θ by the factor that suits it best. That replaces χ² in
            the cost by ν log χ², with ν degrees of freedom.
    """

    def __init__(
        self, solver: EquationSolver, others: Array, progress: Progress, *, jacobian: bool, profile_noise: bool
    ) -> None:
        self.solver = solver
        self.others = others
        self.jacobian = jacobian
        self.profile_noise = profile_noise
        self.progress = progress
        self._blocks = _searched(solver, others)
        self.parameters = [shape for shape, entries in self._blocks for _ in range(entries.start, entries.stop)]
        """The map and the prior of each entry of θ. Those of a pooled parameter's effects have their sd in `others`."""
        self._dof = max(1, solver.problem.data.n_rows - int(solver.problem.coefficients.flat.sum()))

        priors = [parameter.priors[0] for parameter in self.parameters]
        self._prior_counts = np.array([jacobian or prior._moves_estimate for prior in priors])
        self.limits = np.array([_LARGEST_LOGIT if prior._bounded else np.inf for prior in priors])
        """The largest size that each coordinate may take."""

    def values(self, u: Array) -> Array:
        """θ, (B, K), from its coordinates."""
        return np.hstack([shape.values(u[:, entries]) for shape, entries in self._blocks])

    def coordinates(self, values: Array) -> Array:
        """The inverse of `values`."""
        return np.hstack([shape.coordinates(values[:, entries]) for shape, entries in self._blocks])

    def points(self, u: Array) -> Array:
        """The values of all the hyperparameters, as the solver takes them: the others, and then θ."""
        return np.hstack([np.tile(self.others, (len(u), 1)), self.values(u)])

    def __call__(self, u: Array) -> Array:
        """(B,): the cost, which is infinite where it cannot be computed."""
        points, log_priors = self._points_and_log_priors(u)
        return self._cost(self.solver.chi2(points), log_priors)

    def turn(self, u: Array, other: Array) -> Array:
        """(B,): how far the columns turn, in radians, from each θ to the other. NaN where it cannot be computed."""
        self.progress.advance(2 * len(u))
        return self.solver.turn(self.points(u), self.points(other))

    def quadratics(self, u: Array) -> Quadratics:
        """The cost with its derivatives. Where those cannot be computed the gradient is zero, which ends a descent."""
        # Each value and its prior depend on one coordinate only, so one complex step gives all their derivatives.
        points, log_priors = self._points_and_log_priors(u + 1j * COMPLEX_STEP)
        value_slopes = points.imag[:, len(self.others) :] / COMPLEX_STEP
        prior_slopes = log_priors.imag / COMPLEX_STEP

        chi2, gradient_by_value, hessian_by_value = self.solver.gauss_newton(points.real)
        weighted_slopes = value_slopes
        if self.profile_noise:
            weighted_slopes = value_slopes * (self._dof / (chi2[:, None] + _TINY))
        gradient = gradient_by_value * weighted_slopes - prior_slopes
        hessian = hessian_by_value * weighted_slopes[:, None] * value_slopes[..., None]
        hessian += np.diag(self._prior_counts * [parameter.precision for parameter in self.parameters])

        has_failed = ~np.isfinite(gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))
        gradient[has_failed] = 0.0
        hessian[has_failed] = np.eye(u.shape[1])
        return Quadratics(u, self._cost(chi2, log_priors.real), chi2, gradient, hessian)

    def _points_and_log_priors(self, u: Array) -> tuple[Array, Array]:
        """`points`, and the log prior (B, K) of each parameter. u may be complex."""
        points = self.points(u)
        values = points[:, len(self.others) :]
        log_priors = np.zeros_like(u)
        for shape, entries in self._blocks:
            if self._prior_counts[entries.start]:
                log_priors[:, entries] = shape.log_priors(u[:, entries], values[:, entries], self.jacobian)
        self.progress.advance(len(u))
        return points, log_priors

    def _cost(self, chi2: Array, log_priors: Array) -> Array:
        deviance = self._dof * np.log(chi2 + _TINY) if self.profile_noise else chi2
        cost = deviance / 2 - log_priors.sum(axis=1)
        return np.where(np.isfinite(cost), cost, np.inf)


def _searched(solver: EquationSolver, others: Array) -> list[tuple[Shape, slice]]:
    """For each of θ's slots: one entry's parameter, and where the slot lies."""
    equation = solver.equation
    values = solver.problem.split(np.pad(others, (0, equation.design.n_theta)))
    blocks = []
    for parameter, slot in zip(equation.theta, equation.design.parameter_slots, strict=True):
        if slot.holds_effects:
            sd = float(equation.pools[slot.name].sd(values))
            blocks.append((Shape.under(slot.key, Normal(0.0, sd)), slot.entries))
        else:
            blocks.append((parameter.entry, slot.entries))
    return blocks


def descend(cost: ProjectedCost, starts: Array, tolerance: float = 1e-3, most_steps: int = 60) -> Quadratics:
    """The minimum below each start, best first, by Levenberg–Marquardt until a step promises less than `tolerance`."""
    current = cost.quadratics(starts.copy())
    damping = np.full(len(starts), _FIRST_DAMPING)
    active = np.flatnonzero(np.isfinite(current.cost))
    earlier_costs = deque([np.full(len(starts), np.inf)], maxlen=_STEPS_OF_PACE)

    for steps_left in range(most_steps, 0, -1):
        steps, promised_gains = _damped_steps(current.take(active), damping[active], cost.limits)
        goes_on = (promised_gains > tolerance) & (damping[active] < _HOPELESS_DAMPING)

        # Give up a descent that, at its recent pace, would still end far above the best.
        pace = (earlier_costs[0][active] - current.cost[active]) / _STEPS_OF_PACE
        goes_on &= current.cost[active] - steps_left * pace < current.cost.min() + NEGLIGIBLE_COST
        earlier_costs.append(current.cost.copy())
        if not goes_on.any():
            break
        active = active[goes_on]

        trial = cost.quadratics((current.u[active] - steps[goes_on]).clip(-cost.limits, cost.limits))
        rounding = 1e-14 * np.abs(current.cost[active])
        is_better = trial.cost <= current.cost[active] + rounding
        current.put(active[is_better], trial.take(is_better))
        damping[active] *= np.where(is_better, _DAMPING_AFTER_SUCCESS, _DAMPING_AFTER_FAILURE)
    return current.best_first()


def _damped_steps(at: Quadratics, damping: Array, limits: Array) -> tuple[Array, Array]:
    """The steps (B, K) to subtract from u, and roughly twice the gain (B,) that each would make without damping."""
    # A coordinate that is at its limit, and is being pushed further, takes no part.
    is_free = (np.abs(at.u) < limits) | (at.u * at.gradient > 0)
    curvatures, axes = np.linalg.eigh(at.hessian * is_free[:, None] * is_free[..., None])
    curvatures = curvatures.clip(0) + _TINY
    slopes = ((at.gradient * is_free)[:, None] @ axes)[:, 0]

    # Along a flat axis, the gain is taken to be that of a step of length 10.
    promised_gains = np.sum(slopes**2 / (curvatures + np.abs(slopes) / 10), axis=1)

    damped_curvatures = curvatures + (damping * np.linalg.norm(slopes, axis=1))[:, None]
    steps_along_axes = (slopes / damped_curvatures).clip(-_LONGEST_STEP, _LONGEST_STEP)
    return (axes @ steps_along_axes[..., None])[..., 0], promised_gains


@np.errstate(all="ignore")
def polished(cost: ProjectedCost, u: Array) -> Array:
    """A minimum to its last digits, by plain Gauss–Newton steps for as long as they shrink.

    So near the minimum, rounding hides any gain in the cost, which stops `descend`. It does not hide the gradient.
    """
    best = u
    least_gain = _HIDDEN_BY_ROUNDING
    for _ in range(_MOST_POLISHING_STEPS):
        here = cost.quadratics(u[None])
        step = np.linalg.lstsq(here.hessian[0], here.gradient[0])[0]
        gain = step @ here.gradient[0]
        if not (0 < gain < least_gain and np.abs(step).max() < 1e-3):
            break
        best = u
        least_gain = gain
        u = u - step
    return best
