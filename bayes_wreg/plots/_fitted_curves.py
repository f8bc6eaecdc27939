"""What `plots.fit` draws, as numbers: whose curves they are, and the bands of new measurements about them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._errors import warn
from bayes_wreg._results.distribution import Distribution
from bayes_wreg.plots._covariates import along, are_unrelated, of_typical_row
from bayes_wreg.plots._curves import Curve, Section
from bayes_wreg.plots._drawing import plain
from bayes_wreg.plots._inputs import percent
from bayes_wreg.plots._split import MOST_COLOURS


class PredictionBand(NamedTuple):
    """The interval of new measurements about one curve, in one noise group."""

    curve: Curve
    noise_group: int
    interval: Array
    label: str


class _NewRows(NamedTuple):
    """The measurements behind such a band. `noise` holds the arguments of `predict_observed`."""

    curve: Curve
    noise_group: int
    noise: dict[str, Array]
    remark: str


class FittedCurves:
    """The whole fitted curve along a `section`.

    Attributes:
        effects: Whether the curves are the levels' own. They are the population's unless each belongs to one level of
            some grouping.
        unshown: The groupings of which a curve's rows have several levels. With `effects`, it is for a new one.
        moved: The held values to which the rows must be adjusted.
    """

    def __init__(self, section: Section) -> None:
        self.section = section
        self.inputs = inputs = section.inputs

        groupings = [name for name in inputs.names if name in inputs.data.design.grouping_columns]
        of_levels = [name for name in groupings if name not in inputs.population_names]
        in_grid = () if section.grid is None else section.grid.columns
        self.unshown = [name for name in of_levels if name in section.held and name not in in_grid]
        shows_some = any(name in inputs.varying and name not in self.unshown for name in of_levels)
        holds_any = any(name in section.held and name not in in_grid for name in groupings)
        self.effects = shows_some or not holds_any

        used = set(inputs.names) - set(self.unshown) if self.effects else inputs.population_names
        self.moved = section.moved(used)

    def predict(self, table: pd.DataFrame) -> Distribution:
        if not self.effects:
            return self.inputs.post.predict(self.inputs.as_fitted(table), effects=False)
        return self.inputs.post.predict(self._without_unshown(table), new_levels=self._has_new_levels)

    def _without_unshown(self, table: pd.DataFrame) -> Any:
        return self.inputs.as_fitted(table.drop(columns=self.unshown))

    @property
    def _has_new_levels(self) -> bool:
        """Holding one column of a grouping such as a:b may also make a level that was never seen."""
        return bool(self.unshown or self.inputs.data.design.grouping_columns & set(self.moved))

    def adjusted_y(self) -> Array:
        """Each row's y, moved along the fitted surface to the held values."""
        y = self.inputs.data.response
        return y + self.section.change_when_moved(self.predict) if self.moved else y

    @property
    def for_new_level(self) -> str:
        """What a label adds if it allows for the scatter among levels."""
        return f", new {plain(' and '.join(self.unshown), 30)}" if self.unshown else ""

    def prediction_bands(self, curves: list[Curve], prob: float) -> list[PredictionBand]:
        """For each curve, a band for each noise group among its rows. All are predicted together."""
        wanted = [self._new_rows(curve, code) for curve in curves for code in self._noise_groups_in(curve)]
        possible = [rows for rows in wanted if rows is not None]
        if len(possible) < len(wanted):
            fault = "The noise varies with more than this axis, so new measurements have no one prediction interval."
            warn(fault, cure="Draw post.predict_observed at noise covariates of your own.")
        if not possible:
            return []

        table = pd.concat([rows.curve.table for rows in possible], ignore_index=True)
        noise: dict[str, Any] = {
            name: np.concatenate([rows.noise[name] for rows in possible]) for name in possible[0].noise
        }
        if self.effects:
            X = self._without_unshown(table)
            measurements = self.inputs.post.predict_observed(X, new_levels=self._has_new_levels, **noise)
            if [rows.curve for rows in possible] == curves:
                self.inputs.view.share_moments(curves[0].joint, measurements)
        else:
            measurements = self.inputs.view.in_new_levels(self.inputs.as_fitted(table), noise)

        ends = np.cumsum([len(rows.curve.table) for rows in possible])[:-1]
        label = f"{percent(prob)} prediction interval{self.for_new_level}"
        return [
            PredictionBand(rows.curve, rows.noise_group, interval, label + rows.remark)
            for rows, interval in zip(possible, np.split(measurements.interval(prob), ends), strict=True)
        ]

    def _noise_groups_in(self, curve: Curve) -> Array:
        """Those among the curve's rows, or the commonest of very many."""
        groups = self.inputs.noise_groups
        if groups is None:
            return np.zeros(1, int)
        counts = np.bincount(groups.codes[curve.subset.rows])
        return np.flatnonzero(counts) if np.count_nonzero(counts) <= MOST_COLOURS else np.array([counts.argmax()])

    def _new_rows(self, curve: Curve, code: int) -> _NewRows | None:
        """New measurements along a curve. None if the fitted rows do not settle their noise."""
        inputs = self.inputs
        groups = inputs.noise_groups
        in_group = np.ones(inputs.data.n_rows, bool) if groups is None else groups.codes == code
        n_points = len(curve.position)
        noise = {}
        remark = ""

        if groups is not None:
            noise["noise_group"] = np.array([groups.levels[code]] * n_points, object)
            if not self.section.split.cells.settles(groups.codes):
                remark += f", {plain(groups.title(code), 30)}"
        if inputs.stated_sd is not None:
            stated_sd = inputs.stated_sd[in_group]
            noise["noise_sd"] = np.full(n_points, np.median(stated_sd))
            remark += ", median sd" if np.ptp(stated_sd) > 0 else ""
        if inputs.data.noise.covariates is not None:
            rows = curve.subset.rows[in_group[curve.subset.rows]]
            covariates, is_typical = self._noise_covariates(curve, rows)
            if covariates is None:
                return None
            noise["noise_covariates"] = covariates
            remark += ", median noise" if is_typical else ""
        return _NewRows(curve, int(code), noise, remark)

    def _noise_covariates(self, curve: Curve, rows: Array) -> tuple[Array | None, bool]:
        """Those along the curve, or None if the rows do not settle them; and whether they are one typical row's."""
        axis = self.section.axis
        assert self.inputs.data.noise.covariates is not None
        covariates = self.inputs.data.noise.covariates[rows]

        if axis.categories is not None:
            by_level = along(axis.categories.codes[rows], covariates, curve.position.round())
            if by_level is not None or not are_unrelated(axis.categories.codes[rows], covariates):
                return by_level, False
        elif axis.name is not None and not are_unrelated(axis.position[rows], covariates):
            return along(axis.position[rows], covariates, curve.position), False

        typical = of_typical_row(covariates, self.inputs.view.error_factor()[rows])
        return typical.repeat(len(curve.position), axis=0), True
