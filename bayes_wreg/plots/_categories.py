"""Columns of labels, by which a plot colours, joins or divides its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import label_text

_MIDNIGHT = " 00:00:00"


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical column. `codes` holds each row's position among the `levels`, all of which occur."""

    name: str
    codes: Array
    levels: Sequence[Any]

    @classmethod
    def of(cls, name: str, column: Any) -> Categories:
        codes, levels = pd.factorize(column, sort=True)
        return cls(name, codes, levels.tolist())

    @classmethod
    def crossed(cls, factors: Sequence[Categories]) -> Categories:
        """The combinations of levels that occur, sorted by the first factor."""
        if len(factors) == 1:
            return factors[0]
        codes = np.zeros(len(factors[0].codes), int)
        for factor in factors:
            codes = pd.factorize(codes * len(factor) + factor.codes, sort=True)[0]
        rows = np.unique(codes, return_index=True)[1]
        levels = [", ".join(factor.text(factor.codes[row]) for factor in factors) for row in rows]
        return cls(", ".join(factor.name for factor in factors), codes, levels)

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def first_rows(self) -> Array:
        """The first row of each level."""
        return np.unique(self.codes, return_index=True)[1]

    def settles(self, column: Any) -> bool:
        """Whether a column has one value within each level, as a subject's age or diet has."""
        values = np.asarray(column)
        return bool((values == values[self.first_rows][self.codes]).all())

    def text(self, code: int) -> str:
        """A level as it is written. A date has no time of day."""
        return label_text(self.levels[code]).removesuffix(_MIDNIGHT)

    def title(self, code: int) -> str:
        """A level with the column's name, if it has one."""
        return f"{self.name} = {self.text(code)}" if self.name else self.text(code)

    def heading(self, code: int) -> str:
        """A level where it stands alone. A word needs nothing more, but a number needs the column's name."""
        if isinstance(self.levels[code], bool):
            return self.title(code)
        return self.text(code) if isinstance(self.levels[code], str) else f"{self.name} {self.text(code)}".strip()
