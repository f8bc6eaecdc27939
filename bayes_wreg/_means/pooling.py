"""Pooled unknowns: `top[1 | run]` is the population's `top`, plus an effect for each run from N(0, sd²).

The effects of a coefficient are further coefficients, whose prior sd is learned, and so they integrate out. Those of a
parameter are further hyperparameters. Each sd is an entry of `group_sd.run`, after those of any group term.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._priors.coefficients import Coefficients, SharedPrior
from bayes_wreg._priors.families import Prior
from bayes_wreg._priors.group_arguments import axis_name, sd_name, sds_for
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._priors.ranges import is_pooled_on_logarithm

if TYPE_CHECKING:
    from bayes_wreg._data.formula.slots import Slot

_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
"""The constants of the SplitMix64 generator (Steele, Lea and Flood 2014)."""


@dataclass(frozen=True, eq=False)
class Pool:
    """One pooled unknown, whose effects fill `slot`.

    Attributes:
        sd_prior: A number or a prior. If it is learned, it is at the position `entry` of its grouping's sds.
        is_coefficient: Otherwise it is a parameter.
        is_on_logarithm: Whether an effect is added to the logarithm of the population's value.
    """

    slot: Slot
    grouping: str
    sd_prior: float | Prior
    entry: int
    is_coefficient: bool
    is_on_logarithm: bool

    @property
    def sd_name(self) -> str:
        return sd_name(self.grouping)

    @property
    def raw_name(self) -> str:
        """What PyMC calls its standardised effects."""
        return f"{self.slot.key}_raw".replace("/", "_")

    @property
    def is_learned(self) -> bool:
        return isinstance(self.sd_prior, Prior)

    def sd(self, values: Values) -> Any:
        """The sd of its effects, with the leading axes of `values` if it is learned."""
        return values[self.sd_name][..., self.entry] if isinstance(self.sd_prior, Prior) else np.float64(self.sd_prior)

    def sd_parameter(self, size: float) -> Parameter:
        """Its own entry of the grouping's sds. A search starts at this `size`."""
        axis = axis_name(self.grouping, "sd")
        return Parameter.of(self.sd_name, (self.sd_prior,), size, axis, (self.slot.name,), sd_power=1)

    def effects_between(self, population: Any, in_levels: Array) -> Array:
        """The effects that take a parameter from the population's value to those of some levels."""
        return np.log(in_levels / population) if self.is_on_logarithm else in_levels - population

    def effects_at(self, values: Values, codes: Array) -> Array:
        """(…, M): a parameter's effects in some levels. The population, −1, has none, and a new level a draw."""
        effects = np.asarray(values[self.slot.key])
        is_new = codes >= self.slot.size
        at_rows = np.where((codes >= 0) & ~is_new, effects[..., codes.clip(0, self.slot.size - 1)], 0.0)
        if is_new.any():
            at_rows[..., is_new] = self.sd(values)[..., None] * _normal_scores(effects[..., :1], codes[is_new])
        return at_rows


def _normal_scores(keys: Array, codes: Array) -> Array:
    """Standard normal draws (…, M) that are a function of each point's key (…, 1) and of each level's code.

    So a draw of the posterior gives a new level the same effect in every question that is asked of it.
    """
    bits = np.ascontiguousarray(keys).view(np.uint64) + (codes.astype(np.uint64) + np.uint64(1)) * _MIXERS[0]
    for shift, mixer in ((30, _MIXERS[1]), (27, _MIXERS[2])):
        bits = (bits ^ (bits >> np.uint64(shift))) * mixer
    return ndtri(((bits >> np.uint64(11)) + 0.5) / 2**53)


def pools_of(data: Observations, group_sd: Any, priors: Mapping[str, Prior]) -> dict[str, Pool]:
    """The pooled unknowns of an equation by name, given the `priors` of its parameters."""
    design: Any = data.design
    slots = {slot.name: slot for slot in (*design.coefficient_slots, *design.parameter_slots) if slot.holds_effects}
    pools = {}
    for grouping, unknowns in design.pooled.items():
        sds = sds_for(group_sd, grouping, data.effect_names[grouping])
        for column, name in enumerate(unknowns, len(sds) - len(unknowns)):
            _require_room_to_differ(slots[name], grouping, sds[column])
            entry = sum(isinstance(sd, Prior) for sd in sds[:column])
            is_on_logarithm = name in priors and is_pooled_on_logarithm(priors[name])
            pools[name] = Pool(slots[name], grouping, sds[column], entry, name not in priors, is_on_logarithm)
    return pools


def _require_room_to_differ(slot: Slot, grouping: str, sd: float | Prior) -> None:
    cure = f"Write {slot.name} without its brackets."
    if sd == 0:
        raise InputError(Argument("group_sd"), f" is 0 for {slot.name!r}, whose levels then cannot differ.", cure=cure)
    if slot.size < 2 and isinstance(sd, Prior):
        fault = f"{slot.name}{slot.index} needs several levels to learn their sd, but {grouping!r} has only "
        raise InputError(f"{fault}{listed(slot.levels)}.", cure=cure, argument="formula")


def require_enough_rows(slots: Sequence[Slot], codes: Array) -> None:
    """Refuse levels that have fewer rows than the indexed unknowns in these `slots`, which share an index."""
    if not slots:
        return
    counts = np.bincount(codes, minlength=slots[0].size)
    sparse = [level for level, count in zip(slots[0].levels, counts, strict=True) if count < len(slots)]
    if sparse:
        index: Any = slots[0].index
        pooled = index._replace(is_pooled=True)
        raise InputError(
            f"Each level of {index.column!r} has its own {listed([slot.name for slot in slots])}, which takes at least "
            f"{len(slots)} rows, but there are fewer in {listed(sparse)}.",
            cure=f"Add rows there, leave those levels out, or pool an unknown, as {slots[0].name}{pooled}.",
            argument="formula",
        )


def with_effects(prior: Coefficients, pools: Sequence[Pool], first: int = 0) -> Coefficients:
    """The prior in which the columns of each pool's effects have its sd. Their slots count from the column `first`."""
    if pools and prior.values.ndim == 2:
        fault = "A prior that is a matrix cannot be combined with a pooled unknown."
        raise InputError(fault, cure="Give each coefficient its own prior, with prior_sd.", argument="prior_cov")
    values = prior.values.copy()
    learned = list(prior.learned)
    for pool in pools:
        columns = first + pool.slot.first + np.arange(pool.slot.size)
        if isinstance(pool.sd_prior, Prior):
            learned.append(SharedPrior(pool.sd_name, None, columns, pool.sd_prior, True, pool.entry))
        else:
            values[columns] = pool.sd_prior**-2.0
    return replace(prior, values=values, learned=tuple(learned))
