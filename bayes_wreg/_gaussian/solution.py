"""The posterior at one point, and the formulas that solvers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import RangeError
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._likelihoods.likelihood import log_gaussian
from bayes_wreg._linalg.factor import NotFiniteError, SingularError
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._problem.query import Query

TARGET = 2e-12
"""The estimated relative error of a mean that is accepted without refinement."""

MOST_ERROR = 1e-6
"""The relative error beyond which a result is unsound."""

WORST_CONDITION = 1e13
"""Rounding the entries of a matrix with this condition number to float64 can change the third digit of a result."""

CANCELLED = 0.01
"""A difference below this share of its terms is computed again, as a sum of squares."""


def log_marginal(logdet_normal: Any, logdet_noise: Any, logdet_prior: Any, chi2: Any, dof: int) -> Any:
    """log p(y) from the log determinants of XᵀGX + H, G and H. Flat coefficients count with unit density."""
    return log_gaussian(logdet_normal - logdet_noise - logdet_prior, chi2, dof)


def squares(rows: Array) -> Array:
    """The sum of squares of each row."""
    return np.einsum("...j,...j->...", rows, rows)


def involved(inflation: Array, names: Sequence[str]) -> str:
    """The columns that take part in a near dependence."""
    return listed(compress(names, inflation >= 1e-12 * inflation.max()))


def unidentified(columns: str) -> InputError:
    return InputError(
        f"The data do not identify the coefficients {columns}: under a flat prior their columns are zero, or "
        "linearly dependent to within rounding, or outnumber the rows.",
        cure=(
            "Remove a redundant column, centre an input that lies far from zero, or give them a prior with ",
            Argument("prior_sd"),
            ".",
        ),
        argument="X",
    )


def lost_digits(columns: str) -> str:
    return (
        f"Fewer than six digits of this result can be vouched for: {columns} are too nearly dependent for float64. "
        "Centre and scale the inputs, remove a redundant column, or use a stronger prior or less extreme errors."
    )


def conditioning_faults(**matrices: Precision) -> list[str]:
    """A fault for each full matrix that is too nearly singular for three digits."""
    return [
        f"Fewer than three digits of this result can be vouched for: the {name} matrix has a condition number of about "
        f"{condition:.0e}. Check it for correlations very near 1, or state realistic errors."
        for name, matrix in matrices.items()
        if (condition := matrix.condition()) > WORST_CONDITION
    ]


@contextmanager
def explained(names: Sequence[str] | None) -> Iterator[None]:
    """Turn a failure to factor into an error that a user can act on. `names` is None where the system is over rows."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            yield
    except NotFiniteError:
        raise RangeError.of_products() from None
    except SingularError as error:
        what = "The rows" if names is None else f"The columns {involved(error.inflation, names)}"
        raise InputError(
            f"{what} are too nearly dependent to solve for in float64.",
            cure="Centre and scale the inputs, or use a stronger prior or less extreme errors.",
        ) from None


@dataclass(frozen=True)
class Derivatives:
    """The `Sensitivity` of a batch of points with independent noise."""

    by_variance: Array
    by_log_precision: Array

    @classmethod
    def of(cls, precisions: Array, expected_squares: Array, counts: Any, by_log_precision: Array) -> Derivatives:
        """For sets of `counts` rows with a precision g, and the posterior mean of their summed squared residuals.

        By log g, the derivative is ½(the count − g · that mean).
        """
        return Derivatives(0.5 * precisions * (precisions * expected_squares - counts), by_log_precision)

    @property
    def by_covariance(self) -> Array:
        return np.diag(self.by_variance)


def _logdet_and_form(matrix: Array, vector: Array) -> tuple[float, float]:
    """log det M and vᵀM⁻¹v, or NaN if M is not positive definite."""
    try:
        lower = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.nan, np.nan
    return 2 * np.log(lower.diagonal()).sum(), float(squares(np.linalg.solve(lower, vector)))


class Solution(ABC):
    """The posterior for one G and one H.

    Attributes
    ----------
    rounding_faults
        Why its digits cannot be vouched for, if they cannot.
    matrices
        G and H as they were given, by the names that a warning calls them.
    """

    rounding_faults: list[str]
    matrices: dict[str, Precision]

    @property
    @abstractmethod
    def gram(self) -> Array | None:
        """The Gram matrix of [X y], weighted by the precision of all else, if w alone has columns."""

    @property
    @abstractmethod
    def by_log_precision(self) -> Array:
        """The derivative of `log_marginal` by log Hⱼⱼ, for a diagonal H: ½(1 − Hⱼⱼ(Σⱼⱼ + (μⱼ − m₀ⱼ)²))."""

    @abstractmethod
    def mean(self, query: Query) -> Array:
        """(M,)."""

    @abstractmethod
    def variance(self, query: Query) -> Array:
        """(M,), without forming the covariance."""

    @abstractmethod
    def covariance(self, query: Query) -> Array:
        """(M, M)."""

    @abstractmethod
    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        """(size, M) joint draws."""

    @property
    @abstractmethod
    def chi2(self) -> float:
        """2F(μ)."""

    @property
    @abstractmethod
    def log_marginal(self) -> float:
        """The log evidence, with unit density on flat coefficients."""


class RowSolution(Solution):
    """A solution that still has its rows."""

    @property
    @abstractmethod
    def dual_coef(self) -> Array:
        """a = G(y − Xμ)."""

    @abstractmethod
    def leverage(self) -> Array:
        """The hat matrix's diagonal."""

    @abstractmethod
    def hat_matrix(self) -> Array:
        """(N, N)."""

    @abstractmethod
    def leave_one_out(self) -> tuple[Array, Array]:
        """Each row's residual from the fit to the others, and its variance.

        The variance is infinite where they say nothing, and NaN where what they say is lost in rounding.
        """

    @abstractmethod
    def residual_precision(self) -> Array:
        """P = G − GXΣXᵀG, N×N. Under a proper prior it is the inverse of y's covariance."""

    def leave_levels_out(self, codes: Array, name: str) -> Array:
        """(2, levels): the log density of each level's rows, given the other levels' and given all rows.

        Given the others, a level's residuals are Pₗₗ⁻¹aₗ, with the covariance Pₗₗ⁻¹. Given all, a repeat of the rows
        has the residuals Sa and the covariance 2S − SPS, where S is the noise's. The first is NaN where it is lost in
        rounding. `name` is that of the grouping.
        """
        noise = self.matrices["noise"].inverse()
        P = self.residual_precision()
        residuals = noise.times(self.dual_coef)
        repeat_covariance = 2 * noise.dense() - noise.times(noise.times(P).T)

        result = np.empty((2, codes.max() + 1))
        for level in range(result.shape[1]):
            rows = np.flatnonzero(codes == level)
            block = np.ix_(rows, rows)
            logdet, chi2 = _logdet_and_form(P[block], self.dual_coef[rows])
            result[0, level] = log_gaussian(-logdet, chi2, len(rows))
            result[1, level] = log_gaussian(*_logdet_and_form(repeat_covariance[block], residuals[rows]), len(rows))
        return result

    @property
    def by_columns(self) -> Array:
        """The derivative of `log_marginal` by X, transposed to (D, N): μaᵀ − ΣXᵀC⁻¹. An equation needs it."""
        raise NotImplementedError

    @cached_property
    def by_covariance(self) -> Array:
        """The derivative of `log_marginal` by the covariance of y: ½(aaᵀ − P)."""
        return 0.5 * (np.outer(self.dual_coef, self.dual_coef) - self.residual_precision())

    def by_entries(self, pairs: Array) -> Array:
        """Its entries at `pairs` (2, P) of rows."""
        first, second = pairs
        root = self.matrices["noise"].sparse_root()
        entries = (root.T @ root).tocsr()[first, second]
        return 0.5 * (self.dual_coef[first] * self.dual_coef[second] - entries + self._explained(pairs, entries))

    def _explained(self, pairs: Array, entries: Array) -> Array:
        """G − P at `pairs`, where G has these `entries`. A solver that can should spare the N×N matrix."""
        return entries - self.residual_precision()[pairs[0], pairs[1]]

    @cached_property
    def by_variance(self) -> Array:
        """Its diagonal."""
        return 0.5 * (self.dual_coef**2 - 1 / self.leave_one_out()[1])
