"""What a fit says of its groupings: their levels, their effects, and how well it predicts a level that it lacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bayes_wreg._errors import Argument, InputError, listed, near_miss, warn
from bayes_wreg._parts.groups import Effects, Groups
from bayes_wreg._parts.prior_arguments import ByName
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo import how_exact
from bayes_wreg._results.predictive import Predictive


class UnknownGroupingError(InputError, KeyError):
    """Also a KeyError, so that `in` and `get` answer."""

    __str__ = InputError.__str__


class ByGrouping(ByName):
    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            cure = near_miss(name, self._entries).strip() or "A grouping is named as written after the bar of (1 | g)."
            raise UnknownGroupingError(
                f"There is no grouping {name!r}: the fit has {listed(self) or 'none'}.", cure=cure
            )
        return self._entries[name]


def _priors(fit: Fit) -> Iterator[tuple[str, Effects]]:
    terms = (term for term in fit.problem.terms if isinstance(term, Groups))
    return ((each.grouping.name, each) for term in terms for each in term.effects)


class EffectsDistribution(Predictive):
    """One grouping's effects, as (levels, columns)."""

    def __init__(self, fit: Fit, prior: Effects) -> None:
        super().__init__(fit, prior.query(len(fit.problem.coefficients.mean)))
        self._shape, self._what = (prior.grouping.n_levels, len(prior.given)), "these effects"
        self._labels = (prior.grouping.levels, prior.grouping.names)


def effects_of(fit: Fit) -> Mapping[str, EffectsDistribution]:
    return ByGrouping({name: EffectsDistribution(fit, prior) for name, prior in _priors(fit)})


def levels_of(fit: Fit) -> Mapping[str, list[Any]]:
    return ByGrouping({name: list(prior.grouping.levels) for name, prior in _priors(fit)})


def loo_by(fit: Fit, by: str) -> Any:
    """As `loo`: leaving a level out divides each component's weight by the density of that level given the others."""
    from bayes_wreg._results.elpd import elpd
    from bayes_wreg._solvers.group_loo import LevelsLeftOut

    if not isinstance(by, str):
        raise InputError(Argument("by"), f" must be the name of a grouping, not a {type(by).__name__}.")
    prior, learned = ByGrouping(dict(_priors(fit)))[by], fit.learned
    grouping, left_out, count = prior.grouping, None, 0
    total, squared, rim, fitted = np.full((4, grouping.n_levels), -np.inf)
    with np.errstate(invalid="ignore", divide="ignore"):
        for weight, _, solution in fit.row_solutions("loo"):
            left_out = left_out or LevelsLeftOut(solution, grouping)
            given_others, given_all = left_out(solution)
            log_weight, count = np.log(weight) - given_others, count + 1
            total, squared = np.logaddexp(total, log_weight), np.logaddexp(squared, 2 * log_weight)
            fitted = np.logaddexp(fitted, np.log(weight) + given_all)
            if weight < 1e-6 * learned.weights.max():
                rim = np.logaddexp(rim, log_weight)
    levels = np.array(grouping.levels, dtype=object)
    if (alone := np.isnan(total)).any():
        raise InputError(
            f"Leaving out {listed(levels[alone])} of {by!r} is undefined: without it, a coefficient with a flat prior "
            "is not identified.",
            cure="Give that coefficient a prior.",
            argument="by",
        )
    unreliable = np.exp(2 * total - squared) < min(50, count / 10) if learned.chains else rim - total > np.log(0.2)
    if unreliable.any():
        warn(
            f"Leaving out {listed(levels[unreliable])} of {by!r} changes the learned values too much for reweighting "
            "to follow, so its score is unreliable.",
            cure="Refit without it to get its value.",
            argument="by",
        )
    axis, labels = next(iter(prior.axes.items()))
    return elpd(
        labels, -total, fitted, how_exact(fit), axis, n_samples=count, warning=bool(unreliable.any()), good_k=0.7
    )
