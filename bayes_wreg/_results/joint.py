"""Rows of a summary, by name: coefficients and learned values in one joint distribution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import listed, near_miss
from bayes_wreg._results.diagnostics import row_names
from bayes_wreg._results.distribution import Distribution, Estimate, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import values_at
from bayes_wreg._results.labels import NoEntryError
from bayes_wreg._results.marginals import Marginals
from bayes_wreg._results.predictive import Predictive


class Joint(Distribution):
    """The rows `names` of a summary. `entries` holds the distribution of each by itself.

    Given a component, the coefficients are Gaussian and the learned values are fixed. So the two kinds covary through
    the components' means alone.
    """

    def __init__(self, fit: Fit, names: Sequence[str], entries: Sequence[Distribution]) -> None:
        self._fit = fit
        self._entries = entries
        self._shape = (len(names),)

        gaussian = gaussian_names(fit)
        self._is_gaussian = np.array([name in gaussian for name in names])
        self._query = Predictive(fit).query_of([name for name in names if name in gaussian])
        self._learned_columns = [fit.problem.entry_names.index(name) for name in names if name not in gaussian]

    def _has_no_moment(self, order: int) -> Array:
        return np.array([np.any(entry._has_no_moment(order)) for entry in self._entries], dtype=bool)

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        mean_error, sd_error = np.hstack([entry._monte_carlo_error() for entry in self._entries])
        return mean_error, sd_error

    @property
    def _mean(self) -> Array:
        return np.concatenate([entry._mean for entry in self._entries])

    @property
    def _sd(self) -> Array:
        return np.concatenate([entry._sd for entry in self._entries])

    @property
    def _cov(self) -> Array:
        fit = self._fit
        gaussian = self._is_gaussian
        means = np.empty((len(fit.active), self._size))
        means[:, ~gaussian] = fit.learned.points[fit.active][:, self._learned_columns]
        within = np.zeros((self._size, self._size))
        if gaussian.any():
            query = Predictive(fit, self._query)._query_in_units  # The rescaling below puts the units back.
            means[:, gaussian] = fit.moments(query)[0]
            within[np.ix_(gaussian, gaussian)] = fit.within_covariance(query)
        covariance = within + weighted_covariance(means, fit.weights)

        # The components may be a thinned set of draws, so the sds are those of the entries themselves.
        with np.errstate(all="ignore"):
            rescaling = self._sd / np.sqrt(covariance.diagonal())
            return covariance * rescaling * rescaling[:, None]

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        for position, entry in enumerate(self._entries):
            for _, marginals in entry._marginals():
                yield np.array([position]), marginals

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        fit = self._fit
        gaussian = self._is_gaussian
        components = fit.choose(size, rng)
        draws = np.empty((size, self._size))
        draws[:, ~gaussian] = values_at(fit.learned, components, rng)[:, self._learned_columns]
        if gaussian.any():
            draws[:, gaussian] = fit.draw(self._query, components, rng, fit.widening(size, rng))
        if fit.learned.is_single:  # An estimate on a boundary is 0 or infinite, though its point is only near it.
            draws[:, ~gaussian] = self._mean[~gaussian]
        return draws


def gaussian_names(fit: Fit) -> list[str]:
    """The rows of a summary that are Gaussian within each component."""
    return [*fit.problem.data.design.coef_names, *fit.linearised]


def _require_rows(names: Any, rows: list[str]) -> None:
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        fault = f"A posterior is indexed by a name in its summary, or by a list of them, not by {names!r}."
        raise NoEntryError(fault, cure=f"The names are {listed(rows, 20)}.")
    for name in names:
        if name not in rows:
            cure = near_miss(name, rows).strip() or "Use one of those."
            raise NoEntryError(f"There is no {name!r} among {listed(rows, 20)}.", cure=cure)
        if rows.count(name) > 1:
            fault = f"{name!r} is both a coefficient and a learned value."
            raise NoEntryError(fault, cure=f"Write post.coef[{name!r}] or post.hyper[{name!r}].")


def entries_named(fit: Fit, parts: list[Distribution], key: Any) -> Distribution:
    """The result of indexing a posterior by `key`, as the simplest kind of distribution that holds those rows.

    `parts` are the distributions that the summary lists, in its order. A name such as "top" stands for all of
    `top[1]`, `top[2]` and so on.
    """
    names: Any = [key] if isinstance(key, str) else key
    if hasattr(names, "tolist"):
        names = names.tolist()
    rows = row_names(fit)
    if isinstance(key, str) and key not in rows and (levels := [row for row in rows if row.startswith(f"{key}[")]):
        return entries_named(fit, parts, levels)
    _require_rows(names, rows)

    entries = [(part, position) for part in parts for position in range(part._size)]
    chosen = [entries[rows.index(name)] for name in names]
    first = chosen[0][0]
    result: Distribution
    if all(part is first for part, _ in chosen):
        result = first._take(np.array([position for _, position in chosen]))
    elif set(names) <= set(gaussian_names(fit)):
        result = Predictive(fit, Predictive(fit).query_of(list(names)))
    elif all(isinstance(part, Estimate) for part, _ in chosen):
        result = Estimate(np.array([part._mean[position] for part, position in chosen]))
    else:
        result = Joint(fit, names, [part._take(np.array([position])) for part, position in chosen])

    result._what = listed(names)
    return result._alone(key) if isinstance(key, str) else result._labelled(list(names))
