"""Rows reduced to one `Summary` per group, after which nothing costs more for having more rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.noise import sorted_labels, warn_of_lookalikes
from bayes_wreg._data.records import Design, Observations, RowSubset, StatedNoise
from bayes_wreg._linalg.compensated import Double
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import is_learned
from bayes_wreg._parts.specification import Specification
from bayes_wreg._solvers.sufficient import Summary, summarize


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
        merged = dict(zip(self.noise.labels or [None], self.groups, strict=True))
        for label, group in zip(other.noise.labels or [None], other.groups, strict=True):
            merged[label] = merged[label] + group if label in merged else group
        labels = sorted_labels(merged) if self.noise.labels else ()
        if len(labels) > max(len(self.groups), len(other.groups)):
            warn_of_lookalikes(labels, "noise_group")
        return Summaries(
            self.design,
            replace(self.noise, labels=labels),
            tuple(merged[label] for label in labels or [None]),
            self.n_given + other.n_given,
            self.n_missing + other.n_missing,
        )


def stored_summary(high: Array, low: Array, n_rows: int, logdet: float) -> Summary:
    """A group's summary from plain numbers: the two halves of its Gram matrix, its row count and log det G."""
    return Summary(Double(high, low), int(n_rows), float(logdet))


def only_scale_varies(noise: Noise) -> bool:
    """Whether the learned values change G by at most one factor per group."""
    if is_learned(noise.extra_sd) or is_learned(noise.scale_slope):
        return False
    return not (is_learned(noise.scale) and noise._has_extra)


def row_precision(spec: Specification, stated: StatedNoise, values: dict[str, Array]) -> Array:
    """g for diagonal noise. Precisions that the model leaves as stated are used to the last bit."""
    noise = spec.noise
    if stated.argument == "noise_precision" and not (noise._has_extra or noise._has_slope):
        return stated.values if noise.scale == 1 else stated.values / spec.noise_terms(values, stated)[0] ** 2
    with np.errstate(all="ignore"):
        return 1 / spec.noise_variance(values, stated)


def by_cell(data: Observations, g: Array, cells: Array | None, n_cells: int) -> tuple[Summary, ...]:
    """One summary for the rows of each cell."""
    if cells is None or n_cells == 1:
        return (summarize(data.X, data.y, g),)
    order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
    members = np.split(order, np.cumsum(np.bincount(cells, minlength=n_cells))[:-1])
    return tuple(summarize(RowSubset.of(data.X, rows), data.y[rows], g[rows]) for rows in members)


def summarize_rows(spec: Specification, data: Observations) -> Summaries:
    """Reduce rows with diagonal noise, where `only_scale_varies`."""
    stated = data.noise
    unit = {"scale": np.ones(len(stated.labels) or ())} if is_learned(spec.noise.scale) else {}
    groups = by_cell(data, row_precision(spec, stated, unit), stated.groups, len(stated.labels))
    none = np.empty(0, dtype=np.intp)
    empty = replace(
        stated,
        values=np.empty(0),
        groups=None if stated.groups is None else none,
        covariates=None if stated.covariates is None else stated.covariates[none],
    )
    return Summaries(data.design, empty, groups, data.n_given, data.n_missing)
