"""Rows reduced to one `Summary` per group, after which nothing costs more for having more rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.noise_groups import joined_labels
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
        """The summaries of both sets of rows. Gram matrices add, within each noise group."""
        self._require_alike(other)
        labels, other_labels = joined_labels(self.noise, other.noise)
        merged = dict(zip(self.noise.labels or [None], self.groups, strict=True))
        for label, group in zip(other_labels or [None], other.groups, strict=True):
            merged[label] = merged[label] + group if label in merged else group

        declared = self.noise.labels_declared or other.noise.labels_declared
        return Summaries(
            self.design.with_labels_of(other.design),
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
        _require_same_columns("X", self.design.input_names, other.design.input_names)
        _require_same_columns("noise_covariates", self.noise.covariate_names, other.noise.covariate_names)
        _require_in_both_or_neither("a stated noise", self.noise.argument, other.noise.argument)
        _require_in_both_or_neither("noise_group", self.noise.groups, other.noise.groups)

    @classmethod
    def of(cls, data: Observations, g: Array) -> Summaries:
        """The summary of each noise group's rows, whose precisions are g."""
        stated = data.noise
        without_rows = replace(stated.rows_alone(np.empty(0, np.intp)), argument=stated.argument)
        groups = by_cell(data, g, stated.groups, len(stated.labels))
        return cls(data.design, without_rows, groups, data.n_given, data.n_missing)


def _require_same_columns(argument: str, first: tuple[str, ...], second: tuple[str, ...]) -> None:
    """Columns with other names are matched by position, but the same names in another order are a mistake."""
    if len(first) != len(second) or (first != second and set(first) == set(second)):
        raise InputError(
            f"In these summaries {argument} has different columns: {listed(first)} and {listed(second)}.",
            cure="Give every piece the same columns, in one order.",
            argument=argument,
        )


def _require_in_both_or_neither(what: str, first: object, second: object) -> None:
    if (first is None) != (second is None):
        raise InputError(f"One of these summaries has {what} and the other has not.", cure="Give it for all or none.")


def by_cell(data: Observations, g: Array, groups: Array | None, n_groups: int) -> tuple[Summary, ...]:
    """One summary for each group of rows, whose precisions are g. `groups` numbers each row's group from 0."""
    try:
        if groups is None or n_groups == 1:
            return (summarize(data.X, data.y, g),)
        # NumPy sorts small integers by radix, in linear time.
        order = np.argsort(groups.astype(np.min_scalar_type(n_groups)), kind="stable")
        members = np.split(order, np.cumsum(np.bincount(groups, minlength=n_groups))[:-1])
        return tuple(summarize(RowSubset.of(data.X, rows), data.y[rows], g[rows]) for rows in members)
    except NotFiniteError:
        raise RangeError.of_products() from None
