"""What a fit says of its groupings: their levels and their random effects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bayes_wreg._errors import InputError, listed, near_miss
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._problem.effects import GroupingEffects
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.printing.answers import PrintsAsTables, captioned
from bayes_wreg._terms.effects import Effects


class UnknownGroupingError(InputError, KeyError):
    """Also a KeyError, so that `in` and `get` answer."""

    __str__ = InputError.__str__


class ByGrouping(ByName):
    """A read-only mapping whose error for an unknown grouping names those that there are."""

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            cure = (
                near_miss(name, self._entries).strip()
                or "A grouping is named as written after the bar of (1 | g) or a[1 | g]."
            )
            raise UnknownGroupingError(
                f"There is no grouping {name!r}: the fit has {listed(self) or 'none'}.", cure=cure
            )
        return self._entries[name]


def priors_of(fit: Fit) -> Mapping[str, Effects]:
    """The prior on each grouping's random effects."""
    return ByGrouping({prior.grouping.name: prior for prior in fit.solver.structure.effects})


class EffectsDistribution(Predictive):
    """The posterior of one grouping's random effects, as (levels, columns)."""

    def __init__(self, fit: Fit, effects: GroupingEffects) -> None:
        super().__init__(fit, effects.latent.query)
        self._shape = (len(effects.levels), len(effects.columns))
        self._what = "these effects"
        self._labels = (effects.levels, tuple(effects.columns))


class EffectsByGrouping(PrintsAsTables, ByGrouping):
    """The result of `Posterior.effects`."""


def effects_of(fit: Fit) -> Mapping[str, EffectsDistribution]:
    distributions = {}
    for name, effects in fit.problem.effects.items():
        heading = f"Random effects of {name}: each level's departure from the population"
        distributions[name] = captioned(EffectsDistribution(fit, effects), fit, heading, axes=(name, "effect"))
    return EffectsByGrouping(distributions)


def levels_of(fit: Fit) -> Mapping[str, list[Any]]:
    return ByGrouping({name: effects.levels for name, effects in fit.problem.effects.items()})
