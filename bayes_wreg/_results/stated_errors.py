"""The fitted rows' stated errors as the model takes them: times `scale`, and with the noise's own tails."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.predictive import Predictive


class StatedErrors(Predictive):
    """The error of each of `rows` about its true value. It is a new measurement of zero, without `extra_sd`."""

    def __init__(self, fit: Fit, rows: Array) -> None:
        n_unknowns = len(fit.problem.coefficients.mean) + len(fit.linearised)
        super().__init__(fit, Query(np.zeros((len(rows), n_unknowns))))
        self._noise = fit.problem.likelihood.of(fit.problem.data.noise.rows_alone(rows))

    def _noise_variance(self, points: Array, rows: slice = slice(None), size: Array | None = None) -> Array:
        assert self._noise is not None
        stated = self._noise.stated.rows_alone(rows)
        factor = self._noise.of(stated).factor(self._fit.problem.split(points))
        return np.broadcast_to(factor**2 * stated.row_variance, (len(points), len(stated.row_variance)))
