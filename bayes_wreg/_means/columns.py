"""An equation's columns and their derivatives, at many values of its parameters at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._priors.parameter import Values

if TYPE_CHECKING:
    from bayes_wreg._data.formula.equation import EquationDesign

IN_CACHE = 2**16
"""The entries in one batch of tables, so that it stays in a core's cache."""


def times_root(precision: Any, table: Array) -> Array:
    """Each of the columns (B, C, N) times the root of one precision matrix."""
    whitened = precision.root(table.reshape(-1, table.shape[-1]).T).T
    return whitened.reshape(*table.shape[:-1], whitened.shape[-1])


class Columns:
    """The equation at M rows, for values of θ with any leading axes (…). Each result is NaN where it is undefined.

    The first column of `known` holds the rows' numbers, for messages.
    """

    def __init__(self, design: EquationDesign, known: Array, values: Values) -> None:
        theta = {name: np.asarray(values[name])[..., None] for name in design.learned}
        self._design = design
        self._row_numbers = known[:, 0]
        self._evaluator = design.at(known, theta)
        self._batch_shape = theta[design.learned[0]].shape[:-1]

    @np.errstate(all="ignore")
    def table(self) -> Array:
        """(…, D + 1, M): the column of each coefficient, and then the rest, which no coefficient multiplies."""
        parts = self._design.parts
        table = np.moveaxis(np.empty((len(parts), *self._batch_shape, len(self._row_numbers))), 0, -2)
        for column, part in enumerate(parts):
            table[..., column, :] = self._evaluator.value(part)
        return table

    @np.errstate(all="ignore")
    def slopes(self, weights: Array) -> Array:
        """(…, K, M): the derivative by each parameter of a sum over `table`, with `weights` that broadcast to it."""
        slopes = np.zeros((*self._batch_shape, len(self._design.learned), len(self._row_numbers)))
        for parameter, name in enumerate(self._design.learned):
            for column, part in enumerate(self._design.parts):
                slope = self._evaluator.slope(part, name)
                if slope is not None:
                    slopes[..., parameter, :] += weights[..., column, :] * slope
        return slopes

    def mean(self, w: Array) -> Array:
        """(…, M), at the coefficients w (…, D)."""
        table = self.table()
        return self.finite((w[..., None, :] @ table[..., :-1, :])[..., 0, :] + table[..., -1, :])

    def mean_slopes(self, w: Array) -> Array:
        """(…, K, M): the derivatives of `mean` by the parameters."""
        weight_of_rest = np.ones((*w.shape[:-1], 1))
        return self.slopes(np.concatenate([w, weight_of_rest], axis=-1)[..., None])

    def finite(self, values: Array) -> Array:
        """`values` (…, M), or an error that names the rows at which they are not finite."""
        if np.isfinite(np.sum(values)):
            return values
        is_undefined = ~np.isfinite(values).reshape(-1, len(self._row_numbers)).all(axis=0)
        if not is_undefined.any():  # Only their sum overflowed.
            return values
        raise InputError(
            "The equation is NaN or infinite in ",
            Rows(self._row_numbers[is_undefined].astype(int)),
            f" at values of {listed(self._design.learned)} that the fit allows.",
            cure="Remove those rows, or narrow the ranges.",
            argument="X",
        )
