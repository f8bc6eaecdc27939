"""Finding the best values of an equation's parameters θ with no start: from all over their priors, in batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows, listed, mark_unsound
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver

_STEP = 1e-20
_EDGE = 30.0
"""How far a coordinate of a range may go, by when it is on the bound for all purposes."""
_LINE, _LONGEST_LINE = 192, 2**15
_MOST_STARTS = 64
_NEGLIGIBLE = 25.0
_WITHIN_ROUNDING = 1e-8
"""A gain in the cost that rounding may hide."""
_MOST_POLISHES = 4


@dataclass(frozen=True)
class Minima:
    """Coordinates (B, K) of θ, best first; with the cost, χ² and the cost's Hessian (B, K, K) at each."""

    u: Array
    cost: Array
    chi2: Array
    hessian: Array

    def take(self, which: Array) -> Minima:
        return Minima(self.u[which], self.cost[which], self.chi2[which], self.hessian[which])

    def distinct(self) -> Minima:
        """Those that may hold mass, without any that lies within two sds of a better one."""
        kept: list[int] = []
        for index in np.flatnonzero(self.cost < self.cost[0] + _NEGLIGIBLE):
            apart = self.u[index] - self.u[kept]
            if (np.einsum("bi,bij,bj->b", apart, self.hessian[kept] + self.hessian[index], apart) > 8).all():
                kept.append(int(index))
        return self.take(np.array(kept))


class Search:
    """Minimises χ²/2 less the log prior over the coordinates of θ, with the other hyperparameters at `others`.

    With `jacobian` the prior is that of the coordinates. Without, it is that of the values, and a range only bounds
    them. If `rescaled`, the noise is multiplied at each θ by the factor that suits it best.
    """

    def __init__(
        self, solver: EquationSolver, others: Array, jacobian: bool, rescaled: bool, progress: Progress
    ) -> None:
        self.solver, self.others, self.jacobian, self.rescaled, self.progress = (
            solver,
            others,
            jacobian,
            rescaled,
            progress,
        )
        self.parameters = solver.equation.parameters
        self.dof = max(1, solver.problem.dof + len(self.parameters))
        self.counted = np.array([jacobian or each.priors[0]._moves_estimate for each in self.parameters])
        self.edges = np.array([_EDGE if each.priors[0]._bounded else np.inf for each in self.parameters])
        self.ragged: set[str] = set()

    def values(self, u: Array) -> Array:
        return np.hstack([each.values(u[:, [at]]) for at, each in enumerate(self.parameters)])

    def coordinates(self, values: Array) -> Array:
        return np.hstack([each.coordinates(values[:, [at]]) for at, each in enumerate(self.parameters)])

    def _with_prior(self, u: Array) -> tuple[Array, Array]:
        """The points, and each parameter's log prior. u may be complex."""
        values, log_prior = self.values(u), np.zeros_like(u)
        for at in np.flatnonzero(self.counted):
            each = self.parameters[at]
            log_prior[:, at] = each.log_prior(values[:, [at]]) + (each.log_jacobian(u[:, [at]]) if self.jacobian else 0)
        self.progress.advance(len(u))
        return np.hstack([np.tile(self.others, (len(u), 1)), values]), log_prior

    def _cost(self, chi2: Array, log_prior: Array) -> Array:
        cost = (self.dof * np.log(chi2 + 1e-300) if self.rescaled else chi2) / 2 - log_prior.sum(axis=1)
        return np.where(np.isfinite(cost), cost, np.inf)

    def cost(self, u: Array) -> Array:
        points, log_prior = self._with_prior(u)
        return self._cost(self.solver.chi2(points), log_prior)

    def edge_among(self, u: Array) -> str | None:
        """Why some of these points have no cost: the equation is "undefined" there, or "out of range" for float64."""
        points = self._with_prior(u[np.isinf(self.cost(u))])[0]
        if not len(points):
            return None
        table = self.solver.equation.columns(self.solver.problem.split(points)).table()
        return "undefined" if np.isnan(table).any() and not np.isinf(table).any() else "out of range"

    def _quadratic(self, u: Array) -> list[Array]:
        """The cost, χ², and the cost's gradient and approximate Hessian."""
        points, log_prior = self._with_prior(u + 1j * _STEP)
        chi2, gradient, hessian = self.solver.gauss_newton(points.real)
        slopes = points.imag[:, len(self.others) :] / _STEP
        weighted = slopes * (self.dof / (chi2[:, None] + 1e-300) if self.rescaled else 1.0)
        gradient = gradient * weighted - log_prior.imag / _STEP
        hessian = hessian * weighted[:, None] * slopes[..., None]
        hessian += np.diag(self.counted * [each.precision for each in self.parameters])
        broken = ~np.isfinite(gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))
        gradient[broken], hessian[broken] = 0.0, np.eye(u.shape[1])
        return [self._cost(chi2, log_prior.real), chi2, gradient, hessian]

    def descend(self, u: Array, tolerance: float = 1e-3, rounds: int = 60) -> Minima:
        """Levenberg–Marquardt from each start, until a step promises less than `tolerance`."""
        u, state, damping = u.copy(), self._quadratic(u), np.full(len(u), 0.3)
        cost, chi2, gradient, hessian = state
        live = np.flatnonzero(np.isfinite(cost))
        for _ in range(rounds):
            # A coordinate that has reached its bound, and is pushed on, takes no part.
            free = (np.abs(u[live]) < self.edges) | (u[live] * gradient[live] > 0)
            curvatures, axes = np.linalg.eigh(hessian[live] * free[:, None] * free[..., None])
            slope, curvatures = ((gradient[live] * free)[:, None] @ axes)[:, 0], curvatures.clip(0) + 1e-300
            going = (np.sum(slope**2 / (curvatures + np.abs(slope) / 10), axis=1) > tolerance) & (damping[live] < 1e9)
            if not going.any():
                break
            live, slope, curvatures, axes = live[going], slope[going], curvatures[going], axes[going]
            damped = curvatures + (damping[live] * np.linalg.norm(slope, axis=1))[:, None]
            step = (axes @ (slope / damped).clip(-3, 3)[..., None])[..., 0]
            trial = (u[live] - step).clip(-self.edges, self.edges)
            found = self._quadratic(trial)
            better = found[0] <= cost[live] + 1e-14 * np.abs(cost[live])
            for old, new in zip((u, *state), (trial, *found), strict=True):
                old[live[better]] = new[better]
            damping[live] *= np.where(better, 0.2, 6.0)
        return Minima(u, cost, chi2, hessian).take(np.argsort(cost))

    @np.errstate(all="ignore")
    def polished(self, u: Array) -> Array:
        """A minimum after plain Gauss–Newton steps. So near it, rounding hides a gain in the cost but not its slope."""
        best = u
        least_gain = _WITHIN_ROUNDING
        for _ in range(_MOST_POLISHES):
            _, _, (gradient,), (hessian,) = self._quadratic(u[None])
            step = np.linalg.lstsq(hessian, gradient)[0]
            if not (0 < (gain := step @ gradient) < least_gain and np.abs(step).max() < 1e-3):
                break
            best = u
            least_gain = gain
            u = u - step
        return best

    def _scattered(self) -> Array:
        """The best of many Sobol points, and some unranked: a narrow valley's walls may be the worst places of all."""
        from scipy.stats.qmc import Sobol

        size = len(self.parameters)
        levels = Sobol(size, rng=0).random_base2(min(7 + size, 12)).clip(1e-9)
        u = np.column_stack([each.quantile(column) for each, column in zip(self.parameters, levels.T, strict=True)])
        cost, count = self.cost(u), min(12 * size, _MOST_STARTS)
        if not np.isfinite(cost).any():
            raise self._undefined(u)
        return u[np.union1d(np.argsort(cost)[: count // 2], np.flatnonzero(np.isfinite(cost))[:count])]

    def _troughs(self, through: Array, axis: int) -> Array:
        """The best local minima along one parameter's whole prior. The scan is made finer wherever it zigzags."""

        def line(levels: Array) -> Array:
            return np.where(np.arange(len(through)) == axis, self.parameters[axis].quantile(levels)[:, None], through)

        levels = (np.arange(_LINE) + 0.5) / _LINE
        cost = self.cost(line(levels))
        if not np.isfinite(cost).any():
            cost = self.cost(line(levels := (np.arange(32 * _LINE) + 0.5) / (32 * _LINE)))
        for _ in range(6):
            rise, height = np.diff(cost), np.fmin(cost[1:], cost[:-1]) - cost.min()
            turns = np.diff(np.where(np.abs(rise) > 0.01 + 1e-4 * height, np.sign(rise), 0.0)) != 0
            rough = np.flatnonzero(np.convolve(np.convolve(turns, np.ones(6), "same") >= 3, np.ones(6))[2:-2])
            if not len(rough):
                break
            if len(levels) + 3 * len(rough) > _LONGEST_LINE:
                self.ragged.add(self.parameters[axis].name)
                break
            further = (levels[rough, None] + np.diff(levels)[rough, None] * [0.25, 0.5, 0.75]).ravel()
            order = np.argsort(levels := np.r_[levels, further])
            levels, cost = levels[order], np.r_[cost, self.cost(line(further))][order]
        padded = np.r_[np.inf, cost, np.inf]
        troughs = np.flatnonzero((cost < padded[:-2]) & (cost <= padded[2:]))
        if not len(troughs) and len(through) == 1:
            raise self._undefined(line(levels))
        return line(levels[troughs[np.argsort(cost[troughs])[: _MOST_STARTS // len(through)]]])

    def _mirrored(self, u: Array) -> Array:
        """The points at which two terms have traded places, where their priors have room for that."""
        trades = [pair for pair, alike in self.solver.equation.trades if not alike]
        values = np.tile(self.values(u[None]), (len(trades), 1))
        for row, pair in zip(values, trades, strict=True):
            row[pair] = row[pair[::-1]]
        mirrored = self.coordinates(values)
        return mirrored[np.isfinite(mirrored).all(axis=1)]

    @np.errstate(all="ignore")
    def run(self) -> Minima:
        """All the minima that were reached, some of them many times."""
        size = len(self.parameters)
        found = self.descend(self._scattered() if size > 1 else self._troughs(np.zeros(1), 0))
        for _ in range(8 * (size > 1)):
            best, self.ragged = found.u[0], set()
            lines = [self._troughs(best, axis) for axis in range(size)]
            further = self.descend(np.vstack([*lines, self._mirrored(best), found.distinct().u]))
            gain, found = found.cost[0] - further.cost[0], further
            if gain < 0.5:
                break
        if self.ragged:
            mark_unsound(
                f"The fit changes so quickly with {listed(sorted(self.ragged))} that the search may have missed the "
                "best value.",
                cure="Narrow the range.",
                argument="parameters",
            )
        return found

    def _undefined(self, u: Array) -> InputError:
        """Why no point could be solved."""
        problem, curve = self.solver.problem, self.solver.equation
        points = self._with_prior(u[:: -(-len(u) // 64)])[0]
        bad = np.array([~np.isfinite(curve.columns(problem.split(each)).table()).all(axis=0) for each in points])
        for point in points[~bad.any(axis=1)][:1]:
            self.solver.solve(point)  # It names the coefficients that are not identified.
        rows = bad.all(axis=0) if bad.all(axis=0).any() else bad[bad.sum(axis=1).argmin()]
        where = (" in ", Rows(problem.rows.rows[rows])) if rows.any() else ()
        return InputError(
            "The equation is NaN, infinite or beyond float64",
            *where,
            f" over the whole range of {listed(curve.design.learned)}, as the log of a negative number is.",
            cure="Check the equation and the ranges, or remove those rows.",
            argument="parameters",
        )
