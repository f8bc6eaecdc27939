"""Where each unknown of an equation lies: in the vector of coefficients, or in that of parameters.

An indexed unknown, `top[run]`, has an entry for each level. A pooled one, `top[1 | run]`, has one for the population's
value, and an effect for each level. The effects come after all other entries, and no summary shows them.
Nor does it show the coefficients of any smooths, which follow with a slot each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bayes_wreg._data.formula.expression import Index
from bayes_wreg._data.groupings import label_text


@dataclass(frozen=True, eq=False)
class Slot:
    """A run of entries, from `first` on, that belong to the unknown `name`, which is number `unknown` of its kind.

    With an `index`, there is an entry for each of the `levels`, and each row takes that of its own level.
    """

    name: str
    unknown: int
    first: int
    index: Index | None = None
    levels: tuple[Any, ...] = ()
    of_smooth: bool = False

    @property
    def size(self) -> int:
        return 1 if self.index is None else len(self.levels)

    @property
    def entries(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def holds_effects(self) -> bool:
        return self.index is not None and self.index.is_pooled

    @property
    def is_shown(self) -> bool:
        return not (self.holds_effects or self.of_smooth)

    @property
    def key(self) -> str:
        """What its entries are called together."""
        return f"effects.{self.index.column}.{self.name}" if self.index and self.holds_effects else self.name

    @property
    def entry_names(self) -> list[str]:
        return [self.key] if self.index is None else [f"{self.key}[{label_text(level)}]" for level in self.levels]


def slots_of(names: Sequence[str], indexes: Mapping[str, Index], levels: Mapping[str, Sequence[Any]]) -> list[Slot]:
    """The slots of some unknowns, given the `levels` of each column that indexes any."""
    by_level = [(unknown, name, indexes.get(name)) for unknown, name in enumerate(names)]
    shown = [(unknown, name, index if index and not index.is_pooled else None) for unknown, name, index in by_level]
    effects = [(unknown, name, index) for unknown, name, index in by_level if index and index.is_pooled]

    slots: list[Slot] = []
    for unknown, name, index in shown + effects:
        first = slots[-1].entries.stop if slots else 0
        slots.append(Slot(name, unknown, first, index, () if index is None else tuple(levels[index.column])))
    return slots
