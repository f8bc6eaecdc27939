"""The arguments `group_sd` and `group_corr`, checked when a Model is made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import Auto, is_list, positive_parameter

DEFAULTS: dict[str, Any] = {"group_sd": Auto(), "group_corr": LKJ(1.0)}


def _sd(value: Any, name: str) -> Any:
    if is_list(value):
        return tuple(positive_parameter(entry, name, zero=True) for entry in value)
    return positive_parameter(value, name, zero=True)


def _corr(value: Any, name: str) -> LKJ:
    if not isinstance(value, LKJ):
        raise InputError(
            Argument("group_corr", name),
            f" must be a bw.LKJ, not {value!r}.",
            cure="Use bw.LKJ(1), or for effects that do not correlate write (x || g).",
        )
    return value


def checked_group_argument(value: Any, argument: str, groupings: Sequence[str]) -> Any:
    """As numbers, priors and tuples of them, or a `ByName` of those."""
    check = _sd if argument == "group_sd" else _corr
    if value is None:
        return DEFAULTS[argument]
    if hasattr(value, "iloc") and value.ndim == 1 and all(isinstance(label, str) for label in value.index):
        value = value.to_dict()
    if isinstance(value, Mapping):
        checked: Any = ByName({key: check(entry, f"{argument}[{key!r}]") for key, entry in value.items()})
    else:
        checked = check(value, argument)
    if not groupings and checked != DEFAULTS[argument]:
        raise InputError(
            Argument(argument), " was given, but the model has no group term.", cure="Add one, as in 'y ~ x + (1 | g)'."
        )
    if isinstance(checked, ByName) and (unknown := [key for key in checked if key not in groupings]):
        raise InputError(
            Argument(argument),
            f" names {listed(unknown)}, but the groupings are {listed(groupings)}.",
            cure=near_miss(unknown[0], groupings).strip() or "Use those names.",
        )
    return checked


def entry_for(given: Any, argument: str, name: str) -> Any:
    """What an argument says of one grouping."""
    return given.get(name, DEFAULTS[argument]) if isinstance(given, ByName) else given


def sds_for(given: Any, grouping: Grouping) -> tuple[Any, ...]:
    """A number or a prior for each column."""
    entry = entry_for(given, "group_sd", grouping.name)
    if not isinstance(entry, tuple):
        return (entry,) * len(grouping.names)
    if len(entry) != len(grouping.names):
        raise InputError(
            Argument("group_sd"),
            f" has {len(entry)} entries for {grouping.name!r}, whose columns are {listed(grouping.names)}.",
            cure="Give one entry per column, or a single one for all.",
        )
    return entry
