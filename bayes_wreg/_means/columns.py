"""An equation's columns and their derivatives, at many values of its parameters at once.

The equation has one *part* for each coefficient as it is written, and a last that no coefficient multiplies. An unknown
by level spreads its part over a column for each level. Its rows are worked on as they stand wherever that is possible,
so that the cost does not grow with the rows times the levels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, level_sums
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._means.pooling import Pool
from bayes_wreg._priors.parameter import Values

if TYPE_CHECKING:
    from bayes_wreg._data.formula.equation import EquationDesign
    from bayes_wreg._data.formula.slots import Slot

IN_CACHE = 2**16
"""The entries in one batch of tables, so that it stays in a core's cache."""


def times_root(precision: Any, table: Array) -> Array:
    """Each of the columns (B, C, N) times the root of one precision matrix."""
    whitened = precision.root(table.reshape(-1, table.shape[-1]).T).T
    return whitened.reshape(*table.shape[:-1], whitened.shape[-1])


class Columns:
    """The equation at M rows, for values of θ with any leading axes (…). Each result is NaN where it is undefined.

    `known` is what `EquationDesign.known` gives, and may have those leading axes too.
    """

    def __init__(self, design: EquationDesign, known: Array, values: Values, pools: Mapping[str, Pool]) -> None:
        first = known[(0,) * (known.ndim - 2)]
        self._design = design
        self._row_numbers = first[:, 0]
        self._codes = design.codes(first)
        self._parts = design.parts_asked(first)
        self._factors: dict[str, Any] = {}
        """By a slot's key, the derivative of a row's value of the parameter by its entry there, if that is not 1."""

        theta = self.theta = self._theta_at_rows(values, pools)
        self._evaluator = design.at(known, theta)
        self._batch_shape = np.broadcast_shapes(known.shape[:-2], *(value.shape[:-1] for value in theta.values()))

    @np.errstate(all="ignore")
    def _theta_at_rows(self, values: Values, pools: Mapping[str, Pool]) -> dict[str, Array]:
        theta = {}
        for slot in self._design.parameter_slots:
            value = np.asarray(values[slot.key])
            if not slot.holds_effects:
                theta[slot.name] = value[..., None] if slot.index is None else value[..., self._codes[slot.index]]
                continue

            pool = pools[slot.name]
            effects = pool.effects_at(values, self.codes(slot))
            if pool.is_on_logarithm:
                self._factors[slot.name] = np.exp(effects)
                theta[slot.name] = self._factors[slot.key] = theta[slot.name] * self._factors[slot.name]
            else:
                theta[slot.name] = theta[slot.name] + effects
        return theta

    # Rows and levels.

    def codes(self, slot: Slot) -> Array:
        """(M,): each row's level in a slot by level. For effects, −1 is the population, and new levels come last."""
        assert slot.index is not None
        return self._codes[slot.index]

    def fitted_levels(self, slot: Slot) -> tuple[Array, Array]:
        """`codes` with 0 for each row that has no entry in the slot, and the mask of the rows that have one."""
        codes = self.codes(slot)
        has_entry = (codes >= 0) & (codes < slot.size)
        return np.where(has_entry, codes, 0), has_entry

    def _spread(self, slots: Sequence[Slot], by_slot: Sequence[Any], into: Array) -> None:
        """Fill the zeros `into` (…, entries, M) with each slot's values (…, M), each row's in its level's entry."""
        first = 0
        for slot, values in zip(slots, by_slot, strict=True):
            if slot.index is None:
                into[..., first, :] = values
            else:
                codes, has_entry = self.fitted_levels(slot)
                into[..., first + codes, np.arange(len(codes))] = np.where(has_entry, values, 0.0)
            first += slot.size

    def _others(self, local: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in self._design.coefficient_slots if slot not in local]

    def weights_of_parts(self, weights: Array, local: Sequence[Slot] = ()) -> Array:
        """(…, C + 1, M): what weights on the columns of `table`, which broadcast to it, put on each of `parts`."""
        if not self._codes:
            return weights
        n_rows = len(self._row_numbers)
        of_parts = np.zeros((*weights.shape[:-2], len(self._parts), n_rows))
        of_parts[..., -1, :] = weights[..., -1, :]
        for column, slot in enumerate(local):
            of_parts[..., slot.unknown, :] += weights[..., column, :] * self.fitted_levels(slot)[1]

        rows = np.arange(n_rows) % weights.shape[-1]
        first = len(local)
        for slot in self._others(local):
            if slot.index is None:
                of_parts[..., slot.unknown, :] += weights[..., first, :]
            else:
                codes, has_entry = self.fitted_levels(slot)
                of_parts[..., slot.unknown, :] += np.where(has_entry, weights[..., first + codes, rows], 0.0)
            first += slot.size
        return of_parts

    def weights_at(self, w: Array) -> Array:
        """`weights_of_parts`, for the mean at the coefficients w (…, D)."""
        weight_of_rest = np.ones((*w.shape[:-1], 1))
        return self.weights_of_parts(np.concatenate([w, weight_of_rest], axis=-1)[..., None])

    # Values.

    @np.errstate(all="ignore")
    def parts(self) -> Array:
        """(…, C + 1, M): the factor on each coefficient as it is written, and then the rest."""
        parts = self._parts
        table = np.moveaxis(np.empty((len(parts), *self._batch_shape, len(self._row_numbers))), 0, -2)
        for column, part in enumerate(parts):
            table[..., column, :] = self._evaluator.value(part)
        return table

    def table(self, local: Sequence[Slot] = ()) -> Array:
        """(…, D + 1, M): the column of each coefficient, and then the rest.

        The `local` slots come first instead, each as one column that holds all its levels.
        """
        parts = self.parts()
        if not self._codes:
            return parts
        others = self._others(local)
        table = np.zeros((*self._batch_shape, len(local) + sum(slot.size for slot in others) + 1, parts.shape[-1]))
        for column, slot in enumerate(local):
            table[..., column, :] = np.where(self.fitted_levels(slot)[1], parts[..., slot.unknown, :], 0.0)
        self._spread(others, [parts[..., slot.unknown, :] for slot in others], table[..., len(local) : -1, :])
        table[..., -1, :] = parts[..., -1, :]
        return table

    @np.errstate(all="ignore")
    def unchecked_mean(self, w: Array) -> Array:
        """(…, M), at the coefficients w (…, D)."""
        parts = self.parts()
        if self._codes:
            return np.sum(self.weights_at(w) * parts, axis=-2)
        return (w[..., None, :] @ parts[..., :-1, :])[..., 0, :] + parts[..., -1, :]

    def mean(self, w: Array) -> Array:
        """`unchecked_mean`, or an error where it is undefined."""
        return self.finite(self.unchecked_mean(w))

    def finite(self, values: Array) -> Array:
        """`values` (…, M), or an error that names the rows at which they are not finite."""
        if np.isfinite(np.sum(values)):
            return values
        is_undefined = ~np.isfinite(values).reshape(-1, len(self._row_numbers)).all(axis=0)
        if not is_undefined.any():  # Only their sum overflowed.
            return values
        learned = self._design.learned
        raise InputError(
            "The equation is NaN or infinite in ",
            Rows(self._row_numbers[is_undefined].astype(int)),
            f" at values of {listed(learned)} that the fit allows." if learned else ".",
            cure="Remove those rows, or narrow the ranges." if learned else "Remove those rows.",
            argument="X",
        )

    # Derivatives by θ.

    @np.errstate(all="ignore")
    def slopes_by_slot(self, weights: Array) -> list[Array]:
        """For each slot of θ: the derivative (…, M) of a weighted sum of `parts`, by each row's entry in that slot."""
        by_name = {}
        for name in self._design.learned:
            by_name[name] = total = np.zeros((*self._batch_shape, len(self._row_numbers)))
            for column, part in enumerate(self._parts):
                slope = self._evaluator.slope(part, name)
                if slope is not None:
                    total += weights[..., column, :] * slope
        return [by_name[slot.name] * self._factors.get(slot.key, 1.0) for slot in self._design.parameter_slots]

    def _slopes(self, weights_of_parts: Array) -> Array:
        slopes = np.zeros((*self._batch_shape, self._design.n_theta, len(self._row_numbers)))
        self._spread(self._design.parameter_slots, self.slopes_by_slot(weights_of_parts), slopes)
        return slopes

    def slopes(self, weights: Array) -> Array:
        """(…, K, M): the derivative by each entry of θ of a sum over `table`, with `weights` that broadcast to it."""
        return self._slopes(self.weights_of_parts(weights))

    def mean_slopes(self, w: Array) -> Array:
        """(…, K, M): the derivatives of `mean` by θ."""
        return self._slopes(self.weights_at(w))

    def mean_slopes_by_slot(self, w: Array) -> list[Array]:
        """`slopes_by_slot`, for `mean`."""
        return self.slopes_by_slot(self.weights_at(w))

    def gradient(self, weights_of_parts: Array) -> Array:
        """(…, K): the derivative by θ of a weighted sum over all the entries of `parts`."""
        gradient = np.empty((*self._batch_shape, self._design.n_theta))
        for slot, slopes in zip(self._design.parameter_slots, self.slopes_by_slot(weights_of_parts), strict=True):
            if slot.index is None:
                gradient[..., slot.first] = slopes.sum(axis=-1)
            else:
                codes, has_entry = self.fitted_levels(slot)
                gradient[..., slot.entries] = level_sums(codes, slopes * has_entry, slot.size)
        return gradient
