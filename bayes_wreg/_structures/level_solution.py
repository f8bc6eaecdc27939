"""The posterior of a linear model with random effects, at one point."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from bayes_wreg._common import EPS, Array, require_memory
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._structures.level_gaussians import GroupGaussians, Located
from bayes_wreg._structures.level_loo import LevelsLeftOut
from bayes_wreg._structures.level_system import GroupSystem

CANCELS = "the groups' effects are too large beside the noise for float64"
_CURE = (
    "Centre and scale the inputs, state realistic errors, or make a grouping whose levels differ so much a plain term."
)
_MOST_ERROR = 1e-3
"""The estimated rounding error of a result, as a share of its posterior sd, beyond which a fit is unsound."""
_MOST_REFACTORED = 2**22
"""The most entries of the factors that leave out one row each. More would slow `loo` down far out in the tails."""


class LevelsTooLargeError(InputError):
    """At this point, the effects are too large beside the noise for the blocked factor."""


def require_solved(log_marginal: Array) -> None:
    """Refuse factors that `GroupSystem.factor` did not find reliable."""
    if np.isnan(log_marginal).any():
        raise LevelsTooLargeError(f"This model cannot be solved: {CANCELS}.", cure=_CURE, argument="group_sd")


class GroupSolution(RowSolution):
    """The posterior at one point. Below, A is [Z X], and Σ the covariance of the effects and coefficients."""

    def __init__(self, system: GroupSystem, point: Array) -> None:
        problem = system.problem
        values = problem.split(point)
        self.system = system
        self.point = point
        self.G = problem.likelihood.precision(values)
        self.H = problem.coefficients.precision(values)
        self.matrices = {"prior": self.H, "noise": self.G}
        self.rounding_faults = list(system.plain.rounding_faults)
        self.factors, log_marginal = system.factor(point[None])
        require_solved(log_marginal)
        self._log_marginal = log_marginal[0]

        # The rounding in a level's sums grows as the root of its rows, and cancellation then magnifies it.
        rows_per_level = problem.data.n_rows / min(prior.grouping.n_levels for prior in system.effects)
        if EPS * np.sqrt(rows_per_level) * self.factors.loss[0] > _MOST_ERROR:
            self.rounding_faults.append(
                f"Fewer than three digits of this result can be vouched for: {CANCELS}. {_CURE}"
            )

    def _of(self, query: Query) -> GroupGaussians:
        return GroupGaussians(self.factors, self.system.locate(query))

    def mean(self, query: Query) -> Array:
        return self._of(query).mean()[0]

    def variance(self, query: Query) -> Array:
        return self._of(query).variance()[0]

    def covariance(self, query: Query) -> Array:
        return self._of(query).covariance(np.ones(1))

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        return self._of(query).draw(np.zeros(size, int), rng)

    @property
    def chi2(self) -> float:
        return float(self.factors.chi2[0])

    @property
    def log_marginal(self) -> float:
        return float(self._log_marginal)

    @cached_property
    def gram(self) -> Array | None:
        """From the coefficients' posterior, less their prior."""
        try:
            precision = np.linalg.inv(self.covariance(COEFFICIENTS))
        except np.linalg.LinAlgError:
            return None
        mean = self.mean(COEFFICIENTS)
        prior_mean = self.system.problem.coefficients.mean
        cross = precision @ mean - self.H.times(prior_mean)
        last = self.chi2 + mean @ precision @ mean - prior_mean @ self.H.times(prior_mean)
        return np.block([[precision - self.H.dense(), cross[:, None]], [cross, abs(last)]])

    @property
    def by_log_precision(self) -> Array:
        shift = self.mean(COEFFICIENTS) - self.system.problem.coefficients.mean
        return 0.5 * (1 - self.H.diagonal * (self.variance(COEFFICIENTS) + shift**2))

    @property
    def effect_moments(self) -> list[Array]:
        """See `ByEffects`. It takes fresh factors, since the moments overwrite them."""
        factors, _ = self.system.factor(self.point[None])
        return [moments[0] for moments in factors.second_moments()]

    @property
    def by_columns(self) -> Array:
        """ΣXᵀC⁻¹ is the covariance of w with the fitted values, times G. Only the last D standard normals move w."""
        n_coefs = len(self.system.is_whitened)
        width = self.system.fitted.rows.shape[1]
        unit_draws = np.eye(n_coefs + 1, width, width - n_coefs)  # The last is all zeros, and gives the mean.
        first = np.zeros(n_coefs + 1, int)
        w = self._of(COEFFICIENTS).values(first, unit_draws)
        fitted = GroupGaussians(self.factors, self.system.fitted).values(first, unit_draws)
        covariance = (fitted[:-1] - fitted[-1]).T @ (w[:-1] - w[-1])
        return np.outer(w[-1], self.dual_coef) - self.G.times(covariance).T

    @cached_property
    def residual(self) -> Array:
        return -GroupGaussians(self.factors, self.system.fitted).mean()[0]

    @cached_property
    def dual_coef(self) -> Array:
        return self.G.times(self.residual)

    @cached_property
    def _diagonals(self) -> Array:
        """Of AΣAᵀG and of GAΣAᵀG."""
        fitted = self.system.fitted
        if self.system.is_independent:
            leverage = self.G.diagonal * self.factors.products(fitted.filled)[0]
            return np.array([leverage, self.G.diagonal * leverage])
        root = self.G.sparse_root()
        count = len(fitted.origin)
        both = fitted.pattern.with_fill_in(sparse.vstack([fitted.rows, root.T @ (root @ fitted.rows)], format="csr"))
        pairs = np.array([np.arange(2 * count), count + np.arange(2 * count) % count])
        return self.factors.products(both, pairs).reshape(2, count)

    def leverage(self) -> Array:
        return self._diagonals[0]

    def hat_matrix(self) -> Array:
        count = len(self.residual)
        require_memory(5.0 * count**2, f"An N×N matrix for {count:,} rows", "Use leverage, or a sparse noise_cov.")
        return self.G.times(self.factors.covariance(self.system.fitted.filled, np.ones(1))).T

    def residual_precision(self) -> Array:
        return self.G.dense() - self.G.times(self.hat_matrix())

    def _explained(self, pairs: Array, entries: Array) -> Array:
        root = self.G.sparse_root()
        fitted = self.system.fitted
        return self.factors.products(fitted.pattern.with_fill_in((root.T @ (root @ fitted.rows)).tocsr()), pairs)[0]

    def leave_one_out(self) -> tuple[Array, Array]:
        precision = self.G.diagonal - self._diagonals[1]
        is_lost = precision < self.rounding * self.G.diagonal
        variance = 1 / np.where(is_lost, 1.0, precision)
        residual = np.where(is_lost, np.nan, self.dual_coef * variance)
        variance[is_lost] = np.inf

        # A row alone in its level, whose effect is large beside the noise, has a leverage within rounding of 1.
        n_entries = np.count_nonzero(is_lost) * (len(is_lost) + self.system.pattern.size)
        if self.system.is_independent and 0 < n_entries <= _MOST_REFACTORED:
            rows = np.setdiff1d(np.flatnonzero(is_lost), self.system.lone_rows)
            if len(rows):
                residual[rows], variance[rows] = self._without_each(rows)
        return residual, variance

    def _without_each(self, rows: Array) -> tuple[Array, Array]:
        """Each row's residual and its variance, from a factor in which that row has no weight."""
        system = self.system
        precisions = np.tile(self.G.diagonal, (len(rows), 1))
        precisions[np.arange(len(rows)), rows] = 0
        grams = system.pattern.gram(system.rows, precisions)
        factors, log_marginal = system.factor(np.tile(self.point, (len(rows), 1)), (grams, np.zeros(len(rows))))

        located = Located(system.pattern, system.fitted.origin[rows], system.fitted.rows[rows], {})
        left_out = GroupGaussians(factors, located)
        residual = -left_out.mean().diagonal()
        variance = left_out.variance().diagonal() + 1 / self.G.diagonal[rows]
        is_lost = np.isnan(log_marginal)
        return np.where(is_lost, np.nan, residual), np.where(is_lost, np.inf, variance)

    def leave_levels_out(self, codes: Array, name: str) -> Array:
        if name not in self.system.left_out:
            self.system.left_out[name] = LevelsLeftOut(self.system, codes)
        return self.system.left_out[name](self.factors, self.G, self.residual, self.rounding)

    @property
    def rounding(self) -> float:
        """The share of a row's information below which what the other rows say of it is rounding."""
        return 1e3 * EPS * max(1.0, self.factors.loss[0])
