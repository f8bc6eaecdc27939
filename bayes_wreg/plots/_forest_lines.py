"""What a forest plot draws, as numbers: a line for each row, heading and pooled estimate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import FitError, InputError, warn
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._view import view
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._covariates import of_typical_row
from bayes_wreg.plots._inputs import Inputs

_GAP = 0.5
"""The room above a heading, and above the overall estimate, in lines."""
_BLANK = (np.nan, np.nan, np.nan)


@dataclass(frozen=True, eq=False)
class Line:
    """One line of the plot.

    Attributes:
        values: An estimate, and the ends of its interval. Any of them may be NaN.
        weight: Its share in the mean of all the rows.
        row: For a measurement, its position among the fitted rows.
        gap: The room above it, in lines.
    """

    kind: Literal["row", "heading", "diamond", "prediction"]
    name: str
    values: Any = _BLANK
    weight: float = np.nan
    row: int = -1
    gap: float = 0.0


class Forest:
    """The lines for a fit's rows, which have these `names` and may be in `subgroups`."""

    def __init__(self, inputs: Inputs, names: list[str], subgroups: Categories | None) -> None:
        self.inputs = inputs
        self.names = names
        self.subgroups = subgroups
        weights = inputs.view.pooling_weights()
        self.weights = np.full(len(names), np.nan) if weights is None else weights

    @property
    def shows_fitted_values(self) -> bool:
        """Whether the rows have moderators that no subgroup's diamond stands for."""
        return self.inputs.has_moderators and not self._has_value_for_each_subgroup

    @cached_property
    def _settled_groupings(self) -> list[Grouping]:
        """Those in which each subgroup lies within one level."""
        subgroups = self.subgroups
        return [grouping for grouping in self.inputs.data.groupings if subgroups and subgroups.settles(grouping.codes)]

    @cached_property
    def _has_value_for_each_subgroup(self) -> bool:
        """Whether the moderators are constant within the subgroups, and they or a grouping tell all those apart."""
        inputs = self.inputs
        if self.subgroups is None:
            return False
        columns = [np.asarray(inputs.table[name]) for name in inputs.population_names.intersection(inputs.varying)]
        columns += [grouping.codes for grouping in self._settled_groupings]
        distinct = {tuple(column[row] for column in columns) for row in self.subgroups.first_rows}
        return len(distinct) == len(self.subgroups) and all(map(self.subgroups.settles, columns))

    def lines(self) -> Iterator[Line]:
        """From top to bottom."""
        y = self.inputs.data.response
        rows = np.arange(len(y))
        fit = self.inputs.view
        interval = y[:, None] + (fit.stated_errors(rows).interval() if fit.states_noise else np.full(2, np.nan))
        measured = [
            Line("row", self.names[row], (y[row], *interval[row]), self.weights[row], row) for row in range(len(y))
        ]

        if self.subgroups is None:
            yield from measured
        else:
            for code, estimate in enumerate(self._subgroup_estimates(self.subgroups)):
                members = rows[self.subgroups.codes == code]
                yield Line("heading", self.subgroups.heading(code), gap=_GAP if code else 0)
                yield from (measured[row] for row in members)
                if estimate is not None:
                    yield Line("diamond", "Subgroup estimate", estimate, self.weights[members].sum())

        if not self.inputs.has_moderators:
            yield Line("diamond", "Pooled estimate", self._figures(fit.fitted()[:1])[0], self.weights.sum(), gap=_GAP)
            for name, new_row in self._new_rows():
                yield Line("prediction", name, (np.nan, *new_row.interval()[0]))

    def _figures(self, values: Distribution) -> Array:
        """(M, 3): each mean with its interval."""
        interval = values.interval()
        return np.column_stack([self.inputs.view.centre(values), interval])

    def _subgroup_estimates(self, subgroups: Categories) -> list[Array | None]:
        """The model's value for each subgroup, if it has one. Without moderators they can also be fitted alone."""
        inputs = self.inputs
        if self._has_value_for_each_subgroup:
            fitted = inputs.view.fitted_in([grouping.name for grouping in self._settled_groupings])
            return list(self._figures(fitted[subgroups.first_rows]))
        if inputs.has_moderators:
            return [None] * len(subgroups)
        return [self._fitted_alone(subgroups, code) for code in range(len(subgroups))]

    def _fitted_alone(self, subgroups: Categories, code: int) -> Array | None:
        """The pooled estimate from one subgroup's rows. A single row has nothing to be pooled with."""
        rows = np.flatnonzero(subgroups.codes == code)
        if len(rows) == 1:
            return None
        try:
            return self._figures(view(self.inputs.view.refitted(rows)).fitted()[:1])[0]
        except (InputError, FitError) as reason:
            fault = f"The subgroup {subgroups.text(code)!r} has no diamond, since it cannot be fitted alone: {reason}"
            warn(fault, cure="Or make the subgroups a moderator, as in 'y ~ 0 + setting', so that they share the rest.")
            return None

    def _new_rows(self) -> Iterator[tuple[str, Distribution]]:
        """The true value of a new row, in each noise group, if rows scatter about the pooled value."""
        inputs = self.inputs
        stated = inputs.data.noise
        grouping_columns = inputs.data.design.grouping_columns
        rows_scatter = inputs.view.has_extra_sd or stated.argument is None or grouping_columns
        if not (rows_scatter and grouping_columns >= set(inputs.varying)):
            return

        # The new row has no error of its own, so that its interval shows the scatter of the true values.
        noise: dict[str, Any] = {"noise_sd": None if stated.argument is None else 0.0}
        if stated.covariates is not None:
            noise["noise_covariates"] = of_typical_row(stated.covariates, inputs.view.error_factor())
        new_row = inputs.as_fitted(inputs.table[:1])

        groups = inputs.noise_groups
        if groups is None:
            yield "Prediction interval", inputs.view.in_new_levels(new_row, noise | {"noise_group": None})
            return
        for code, level in enumerate(groups.levels):
            name = f"Prediction interval, {groups.text(code)}"
            yield name, inputs.view.in_new_levels(new_row, noise | {"noise_group": [level]})
