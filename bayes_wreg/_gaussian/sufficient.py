"""The primal form from summaries of the rows, after which nothing costs more for having more rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.coefficients import CoefficientSolution
from bayes_wreg._gaussian.solution import explained, involved, unidentified
from bayes_wreg._linalg.compensated import Double, product
from bayes_wreg._linalg.factor import Factor, factorize
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._linalg.summary import Summary, congruence

_SUMMARY_ERROR = 2.0**-104
"""The relative rounding error of a Gram matrix in double-double. The inflation factors magnify it."""


def _factor(gram: Double, H: Precision, on_dependent: Callable[[Array], None]) -> Factor:
    """The factor of gram + H. There are no rows to correct it from, so the Gram matrix's extra digits serve."""

    def transformed(T: Double) -> Array:
        penalty = H.root(T.hi)
        return congruence(gram, T) + penalty.T @ penalty

    return factorize(gram.hi + H.dense(), transformed, on_dependent)


class Sufficient(CoefficientSolution):
    """The posterior from the sufficient statistics of the rows, [X y]ᵀG[X y]."""

    def __init__(self, summary: Summary, H: Precision, prior_mean: Array, names: Sequence[str]) -> None:
        self.summary = summary
        self.H = H
        self.prior_mean = prior_mean
        self.names = names
        self._gram = summary.gram.hi
        self.n_rows = summary.n_rows
        self.precise = True
        self.matrices = {"prior": H}

        with explained(names):
            self.factor = _factor(summary.gram[:-1, :-1], H, self._require_identified)
            start = Double(np.zeros(len(names)))  # The first Newton step from zero is the ordinary solution.
            self.mu, last_step = self.factor.refine(start, self._gradient, float(np.sqrt(self.gram[-1, -1])))
        self.rounding_faults = self._accuracy_faults(_SUMMARY_ERROR * self.factor.inflation.max(), last_step)

    def _require_identified(self, _: Array) -> None:
        """Refuse coefficients with a flat prior whose columns are dependent."""
        flat = np.flatnonzero(self.H.diagonal == 0)

        def refuse(inflation: Array) -> None:
            raise unidentified(involved(inflation, [self.names[j] for j in flat.tolist()]))

        _factor(self.summary.gram[np.ix_(flat, flat)], Diagonal(np.zeros(len(flat))), refuse)

    def _gradient(self, w: Double) -> Double:
        """The gradient of the log posterior, XᵀGy − XᵀGXw − H(w − m₀)."""
        gram = self.summary.gram
        return gram[:-1, -1] - product(gram[:-1, :-1], w, depth=3) - self.H.times_double(w - self.prior_mean)

    @property
    def residual_map(self) -> Double:
        """The column (−μ, 1), which turns [X y] into the residuals."""
        return Double(np.append(-self.mu.hi, 1.0), np.append(-self.mu.lo, 0.0))[:, None]

    @property
    def _logdet_noise(self) -> float:
        return self.summary.logdet

    @cached_property
    def chi2(self) -> float:
        residual_squares = float(congruence(self.summary.gram, self.residual_map)[0, 0])
        return max(0.0, residual_squares) + self._prior_chi2  # Rounding can take a perfect fit below zero.
