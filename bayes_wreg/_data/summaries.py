"""Rows reduced to one `Summary` per group, after which nothing costs more for having more rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.noise import joined_labels
from bayes_wreg._data.records import Design, Observations, RangeError, RowSubset, StatedNoise
from bayes_wreg._errors import InputError, listed
from bayes_wreg._linalg.factor import NotFiniteError
from bayes_wreg._linalg.summary import Summary, summarize


@dataclass(frozen=True, eq=False)
class Summaries:
    """What stands in for `Observations` once the rows are gone.

    Attributes:
        noise: How the noise was given, with the group labels and no rows.
        groups: One summary per label, or a single one. A learned scale is taken as 1 in them.
    """

    design: Design
    noise: StatedNoise
    groups: tuple[Summary, ...]
    n_given: int
    n_missing: int = 0

    @property
    def n_rows(self) -> int:
        return sum(group.n_rows for group in self.groups)

    def verify(self) -> None:
        """Summaries refer to nothing of the caller's."""

    def __add__(self, other: Summaries) -> Summaries:
        self._require_alike(other)
        labels, other_labels = joined_labels(self.noise, other.noise)
        merged = dict(zip(self.noise.labels or [None], self.groups, strict=True))
        for label, group in zip(other_labels or [None], other.groups, strict=True):
            merged[label] = merged[label] + group if label in merged else group

        declared = self.noise.labels_declared or other.noise.labels_declared
        design = self.design.with_labels_of(other.design) if hasattr(self.design, "with_labels_of") else self.design
        return Summaries(
            design,
            replace(self.noise, labels=labels, labels_declared=declared),
            tuple(merged[label] for label in labels or [None]),
            self.n_given + other.n_given,
            self.n_missing + other.n_missing,
        )

    def _require_alike(self, other: Summaries) -> None:
        """Raise unless the same position means the same thing in both."""
        if self.design.signature != other.design.signature:
            raise InputError(
                f"These summaries have different columns or levels: {listed(self.design.coef_names)} and "
                f"{listed(other.design.coef_names)}.",
                cure="Give every piece the same columns and category levels, in one order.",
            )
        for what, one, two in (
            ("X", self.design.input_names, other.design.input_names),
            ("noise_covariates", self.noise.covariate_names, other.noise.covariate_names),
        ):
            if len(one) != len(two) or (one != two and set(one) == set(two)):
                raise InputError(
                    f"In these summaries {what} has different columns: {listed(one)} and {listed(two)}.",
                    cure="Give every piece the same columns, in one order.",
                    argument=what,
                )
        for what, absent in (
            ("a stated noise", {self.noise.argument is None, other.noise.argument is None}),
            ("noise_group", {self.noise.groups is None, other.noise.groups is None}),
        ):
            if len(absent) > 1:
                raise InputError(
                    f"One of these summaries has {what} and the other has not.", cure="Give it for all or none."
                )

    @classmethod
    def of(cls, data: Observations, g: Array) -> Summaries:
        """The summary of each noise group's rows, whose precisions are g."""
        stated = data.noise
        empty = replace(stated.rows_alone(np.empty(0, np.intp)), argument=stated.argument)
        groups = by_cell(data, g, stated.groups, len(stated.labels))
        return cls(data.design, empty, groups, data.n_given, data.n_missing)


def by_cell(data: Observations, g: Array, cells: Array | None, n_cells: int) -> tuple[Summary, ...]:
    """One summary for the rows of each cell."""
    try:
        if cells is None or n_cells == 1:
            return (summarize(data.X, data.y, g),)
        order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
        members = np.split(order, np.cumsum(np.bincount(cells, minlength=n_cells))[:-1])
        return tuple(summarize(RowSubset.of(data.X, rows), data.y[rows], g[rows]) for rows in members)
    except NotFiniteError:
        raise RangeError.of_products() from None
