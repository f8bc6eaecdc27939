"""The arguments `group_sd` and `group_corr`, checked when a Model is made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._priors.arguments import ByName, is_series_by_name
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import Auto, is_list, positive_parameter

DEFAULTS: dict[str, Any] = {"group_sd": Auto(), "group_corr": LKJ(1.0)}


def _checked_sd(value: Any, name: str) -> Any:
    if is_list(value):
        return tuple(positive_parameter(entry, name, zero=True) for entry in value)
    return positive_parameter(value, name, zero=True)


def _checked_corr(value: Any, name: str) -> LKJ:
    if not isinstance(value, LKJ):
        raise InputError(
            Argument("group_corr", name),
            f" must be a bw.LKJ, not {value!r}.",
            cure="Use bw.LKJ(1), or for effects that do not correlate write (x || g).",
        )
    return value


def checked_group_argument(value: Any, argument: str, groupings: Sequence[str]) -> Any:
    """Check `group_sd` or `group_corr`. It becomes a number, a prior or a tuple of them, or a `ByName` of those."""
    check = _checked_sd if argument == "group_sd" else _checked_corr
    if value is None:
        return DEFAULTS[argument]
    if is_series_by_name(value):
        value = value.to_dict()
    if isinstance(value, Mapping):
        checked: Any = ByName({key: check(entry, f"{argument}[{key!r}]") for key, entry in value.items()})
    else:
        checked = check(value, argument)

    if not groupings and checked != DEFAULTS[argument]:
        raise InputError(
            Argument(argument), " was given, but the model has no group term.", cure="Add one, as in 'y ~ x + (1 | g)'."
        )
    unknown = [key for key in checked if key not in groupings] if isinstance(checked, ByName) else []
    if unknown:
        raise InputError(
            Argument(argument),
            f" names {listed(unknown)}, but the groupings are {listed(groupings)}.",
            cure=near_miss(unknown[0], groupings).strip() or "Use those names.",
        )
    return checked


def entry_for(value: Any, argument: str, name: str) -> Any:
    """What the `value` of `group_sd` or `group_corr` says of the grouping called `name`."""
    return value.get(name, DEFAULTS[argument]) if isinstance(value, ByName) else value


def sd_name(grouping: str) -> str:
    """The name in `hyper` of the sds of a grouping's effects."""
    return f"group_sd.{grouping}"


def axis_name(grouping: str, what: str) -> str:
    """The name in a trace of one of a grouping's axes."""
    return f"{grouping}_{what}".replace("/", "_")


def sds_for(group_sd: Any, grouping: str, columns: Sequence[str]) -> tuple[Any, ...]:
    """The sd of each of a grouping's columns of effects, as a number or a prior."""
    entry = entry_for(group_sd, "group_sd", grouping)
    if not isinstance(entry, tuple):
        return (entry,) * len(columns)
    if len(entry) != len(columns):
        raise InputError(
            Argument("group_sd"),
            f" has {len(entry)} entries for {grouping!r}, whose columns are {listed(columns)}.",
            cure="Give one entry per column, or a single one for all.",
        )
    return entry
