"""A solution that stands on another."""

from __future__ import annotations

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import RowSolution


class Wrapped(RowSolution):
    """Its fitted rows fare as those of `inner` do. A subclass says what a query means to `inner`."""

    def __init__(self, inner: RowSolution) -> None:
        self.inner = inner
        self.rounding_faults = inner.rounding_faults
        self.matrices = inner.matrices

    @property
    def chi2(self) -> float:
        return self.inner.chi2

    @property
    def log_marginal(self) -> float:
        return self.inner.log_marginal

    @property
    def gram(self) -> Array | None:
        return self.inner.gram

    @property
    def by_log_precision(self) -> Array:
        return self.inner.by_log_precision

    @property
    def dual_coef(self) -> Array:
        return self.inner.dual_coef

    def leverage(self) -> Array:
        return self.inner.leverage()

    def hat_matrix(self) -> Array:
        return self.inner.hat_matrix()

    def residual_precision(self) -> Array:
        return self.inner.residual_precision()

    def leave_one_out(self) -> tuple[Array, Array]:
        return self.inner.leave_one_out()

    def leave_levels_out(self, codes: Array, name: str) -> Array:
        return self.inner.leave_levels_out(codes, name)
