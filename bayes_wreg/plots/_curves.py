"""What `plots.fit` draws, as numbers: the fitted curves, their bands, and the measurements adjusted to match them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, slices
from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._covariates import along, are_unrelated, of_typical_row
from bayes_wreg.plots._drawing import plain
from bayes_wreg.plots._inputs import MOST_COLOURS, Axis, Inputs
from bayes_wreg.plots._vertices import BLOCK_NUMBERS, curve_vertices


@dataclass(frozen=True, eq=False)
class Curve:
    """The posterior mean and band of the curve, at some positions along the axis.

    Attributes:
        inputs: All the inputs at those positions, as `predict` takes them.
        rows: The mask of the fitted rows that belong with this curve.
        is_resolved: Whether straight lines between the positions follow the curve.
    """

    position: Array
    mean: Array
    band: Array
    inputs: Any
    rows: Array
    is_resolved: bool


class ObservedBand(NamedTuple):
    """The interval of new measurements in one noise group. It is None if the rows do not settle their noise."""

    noise_group: int
    interval: Array | None
    label: str


class Section:
    """A section through the fitted surface along one axis, with the other inputs held at typical values.

    Attributes:
        split: The category, if any, that gets a curve for each of its levels.
        effects: Whether the curves include the random effects. They do only if the plot shows every grouping.
        held: The value of each input that is neither the axis nor `split`.
        moved: Those of `held` that differ between rows and enter the curves, so that rows must be adjusted for them.
    """

    def __init__(self, post: Posterior[Any], inputs: Inputs, axis: Axis) -> None:
        self.post = post
        self.inputs = inputs
        self.axis = axis
        design = inputs.view.design

        split = inputs.colours(axis) if axis.categories is None else None
        self.effects = design.grouping_columns <= {axis.name, split.name if split else None}
        used = inputs.names if self.effects else design.population.input_names
        self.split = split if split and split.name in used else None

        shown = (axis.name, self.split.name if self.split else None)
        self.held = {name: inputs.typical(name) for name in inputs.names if name not in shown}
        self.moved = {name: value for name, value in self.held.items() if name in inputs.varying and name in used}

    def curves(self, prob: float, observed: bool) -> list[Curve]:
        """One curve, or one for each level of `split`. `observed` says whether `observed_bands` will follow them.

        All are predicted together, since each prediction may have to solve every component of the posterior again.
        """
        if self.split is None:
            settings = [self.held]
            rows = [np.ones(self.post.n_rows, bool)]
        else:
            settings = [self.held | {self.split.name: level} for level in self.split.levels]
            rows = [self.split.codes == code for code in range(len(settings))]

        position, is_resolved = self._positions(settings, observed)
        x = position if self.axis.categories is None else self.axis.categories.levels
        predicted = self.post.predict(self._table(settings, x), effects=self.effects)
        means = self.inputs.view.centre(predicted).reshape(len(settings), -1)
        bands = predicted.interval(prob).reshape(len(settings), -1, 2)
        return [
            Curve(position, means[index], bands[index], self._table([held], x), rows[index], is_resolved)
            for index, held in enumerate(settings)
        ]

    def _table(self, settings: list[dict[str, Any]], x: Any) -> Any:
        """All the inputs along the axis, for each setting of the other inputs in turn."""
        along_axis = {} if self.axis.name is None else {self.axis.name: x}
        tables = [pd.DataFrame(held | along_axis, index=pd.RangeIndex(len(x))) for held in settings]
        return self.inputs.as_fitted(pd.concat(tables, ignore_index=True)[self.inputs.names])

    def _positions(self, settings: list[dict[str, Any]], observed: bool) -> tuple[Array, bool]:
        """Where the curves' vertices lie along the axis, and whether they resolve the curves."""
        axis = self.axis
        if axis.name is None:
            return np.array([axis.position.min() - 0.5, axis.position.max() + 0.5]), True
        if axis.categories is not None:
            return np.arange(len(axis.categories.levels)) + 0.1, True  # Just right of each level's rows.
        through_rows = observed and self.inputs.data.noise.covariates is not None
        table = partial(self._table, settings)
        return curve_vertices(self.post, axis.position, table, len(settings), self.effects, through_rows)

    def adjusted_y(self) -> Array:
        """Each row's y, plus the change in its fitted value when its inputs are moved to the held values."""
        y = self.inputs.data.response
        if not self.moved:
            return y
        block_size = BLOCK_NUMBERS // max(len(self.inputs.names), len(self.inputs.view.design.coef_names))
        blocks = (self.inputs.table.iloc[rows] for rows in slices(self.post.n_rows, block_size))
        return y + np.concatenate([self._fitted(self._at_held_values(block)) - self._fitted(block) for block in blocks])

    def _fitted(self, table: pd.DataFrame) -> Array:
        fit = self.inputs.view
        X = self.inputs.as_fitted(table)
        if not fit.is_linear:
            return fit.centre(self.post.predict(X, effects=self.effects))
        # The mean of a linear fit needs no pass over the mixture's components.
        return fit.design.matrix(X) @ fit.mean_coefficients + fit.design.offset(X)

    def _at_held_values(self, table: pd.DataFrame) -> pd.DataFrame:
        names = list(self.moved)
        constants = pd.DataFrame(self.moved, index=table.index).astype(table.dtypes[names].to_dict())
        return pd.concat([table.drop(columns=names), constants], axis=1)[self.inputs.names]

    def observed_bands(self, curve: Curve, prob: float) -> Iterator[ObservedBand]:
        """The band of new measurements for each noise group among the curve's rows, or for the commonest of many."""
        groups = self.inputs.noise_groups
        codes = groups.codes if groups else np.zeros(len(curve.rows), int)
        present = np.unique(codes[curve.rows])
        if len(present) > MOST_COLOURS:
            present = np.array([np.bincount(codes[curve.rows]).argmax()])
        for code in present:
            yield self._observed_band(curve, int(code), codes == code, prob)

    def _observed_band(self, curve: Curve, code: int, in_group: Array, prob: float) -> ObservedBand:
        groups = self.inputs.noise_groups
        stated_sd = self.inputs.stated_sd
        noise: dict[str, Any] = {}
        label = f"{100 * prob:.10g}% of new measurements"

        if groups:
            noise["noise_group"] = [groups.levels[code]] * len(curve.position)
            label += f" in {plain(groups.levels[code], 30)}"
        if stated_sd is not None:
            noise["noise_sd"] = np.median(stated_sd[in_group])
            label += f" with stated sd {noise['noise_sd']:.2g}"
        if not self.effects:
            label += ", in new levels"
        if self.inputs.data.noise.covariates is not None:
            covariates, remark = self._noise_covariates(curve, curve.rows & in_group)
            if covariates is None:
                return ObservedBand(code, None, label)
            noise["noise_covariates"] = covariates
            label += remark

        if self.effects:
            measurements = self.post.predict_observed(curve.inputs, **noise)
        else:
            measurements = self.inputs.view.in_new_levels(curve.inputs, noise)
        return ObservedBand(code, measurements.interval(prob), label)

    def _noise_covariates(self, curve: Curve, rows: Array) -> tuple[Array | None, str]:
        """The noise covariates along the curve, or None if the rows do not settle them; and a remark for the label."""
        axis = self.axis
        assert self.inputs.data.noise.covariates is not None
        covariates = self.inputs.data.noise.covariates[rows]

        if axis.categories is not None:
            by_level = along(axis.categories.codes[rows], covariates, np.arange(len(curve.position)))
            if by_level is not None or not are_unrelated(axis.categories.codes[rows], covariates):
                return by_level, ""
        elif axis.name is not None and not are_unrelated(axis.position[rows], covariates):
            return along(axis.position[rows], covariates, curve.position), ""

        typical = of_typical_row(covariates, self.inputs.view.error_factor()[rows])
        return typical.repeat(len(curve.position), axis=0), ", at the median noise"
