"""What `check` compares: the variables of a trace, whose entries are the rows of its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import listed
from bayes_wreg._problem.query import Query
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import hyper_distributions
from bayes_wreg._results.predictive import Predictive

_EXACT = 1e-3
"""How far apart, in posterior sds, two computations without Monte Carlo error may be."""
_ROUNDING = 64 * EPS
"""The relative difference that rounding alone may leave between two exact computations."""


@dataclass(frozen=True)
class Variable:
    """One variable of the trace: its axes there, and its rows in the table.

    Its `key` is a query if it is Gaussian within each component, and otherwise the name of a hyperparameter.
    """

    name: str
    axes: Mapping[str, Sequence[Any]]
    rows: Sequence[str]
    key: Query | str

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.key, Query)

    def distribution(self, fit: Fit) -> Distribution:
        return Predictive(fit, self.key) if isinstance(self.key, Query) else hyper_distributions(fit)[self.key]


def variables_of(fit: Fit) -> list[Variable]:
    """The coefficients, the terms' values, and then any hyperparameters that were integrated out."""
    problem = fit.problem
    variables = [Variable(latent.name, latent.axes, latent.entry_names, latent.query) for latent in problem.latents]
    if not fit.learned.is_single:
        for parameter in (parameter for parameter in problem.parameters if parameter.is_shown):
            variables.append(Variable(parameter.trace_name, parameter.axes, parameter.entry_names, parameter.name))
    return variables


@dataclass(frozen=True, eq=False)
class Compared:
    """The variables, with the fit's posterior of each and its draws (chain, draw, entry).

    `rows`, `mean` and `sd` have an entry for each row of the table. A moment that does not exist is NaN.
    `is_made_of_draws` says that the fit's own hyperparameters are draws, and not the nodes of a quadrature.
    """

    variables: list[Variable]
    distributions: list[Distribution]
    draws: list[Array]
    rows: Array
    mean: Array
    sd: Array
    is_made_of_draws: bool

    def by_row(self, values: Sequence[Any]) -> Array:
        """One value for each variable, repeated for each of its rows."""
        return np.repeat(values, [len(variable.rows) for variable in self.variables])

    @property
    def is_gaussian(self) -> Array:
        """The mask of the rows that are Gaussian given the hyperparameters. They come first."""
        return self.by_row([variable.is_gaussian for variable in self.variables])

    def distances(self, values: Array) -> Array:
        """How many posterior sds each of some values lies above the mean."""
        with np.errstate(all="ignore"):
            return (values - self.mean) / self.sd

    def disagreement(self, clause: str, values: Array, expected: Array) -> list[str]:
        """If two computations without Monte Carlo error differ: a sentence that starts with `clause`, on where."""
        allowed = _EXACT * np.where(np.isnan(self.sd), np.abs(expected), self.sd) + _ROUNDING * np.abs(expected)
        with np.errstate(invalid="ignore"):
            apart = (np.abs(values - expected) > allowed) | (np.isnan(values) != np.isnan(expected))
        if not apart.any():
            return []
        return [f"{clause} by over {_EXACT:g} posterior sds for {listed(self.rows[apart])}."]


@dataclass
class Findings:
    """Some `columns` of the table, the `faults` in them that fail the check, `notes`, and small print in a `footer`."""

    columns: dict[str, Array]
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    footer: list[str] = field(default_factory=list)
