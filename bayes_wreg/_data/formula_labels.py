"""The labels in a table's columns: giving each one spelling, and refusing those that are ambiguous."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula_safety import Call, Column
from bayes_wreg._data.formula_syntax import Formula
from bayes_wreg._data.labels import DECLARE, require_unambiguous, respelled


def with_one_spelling(column: pd.Series, known: Collection[Any] = ()) -> pd.Series:
    """A categorical in which labels that are the same are one category, spelled as in `known` if it is there."""
    categories = column.cat.categories.tolist()
    spellings = respelled(categories, known)
    if spellings == categories:
        return column

    new_codes, merged = pd.factorize(pd.Index(spellings))
    codes = np.append(new_codes, -1)[column.cat.codes]  # A missing label has the code −1, and keeps it.
    return pd.Series(pd.Categorical.from_codes(codes, merged), column.index)


def listed_levels(formula: Formula) -> dict[str, Any]:
    """The levels that the formula lists, as in `C(x, levels=[…])`, by column."""
    return {
        factor.arguments[0].name: factor.options["levels"]
        for factor in formula.factors.values()
        if isinstance(factor, Call) and isinstance(factor.arguments[0], Column) and factor.options.get("levels")
    }


def require_clear_labels(column: pd.Series, rows: Array | None, known: Collection[Any] = ()) -> None:
    """Refuse a column whose labels are ambiguous, by themselves or beside those `known`. Messages name `rows`."""
    if column.dtype.kind in "iub":
        return
    name = str(column.name)
    quoted = name if name.isidentifier() else f"`{name}`"

    def rows_with(labels: list[Any]) -> Array:
        mask = column.isin(labels).to_numpy()
        return mask if rows is None else rows[mask]

    declare = f"{DECLARE}, or write C({quoted}, levels=[…])"
    require_unambiguous(column.unique().tolist(), f"Column {name!r}", known=known, rows_with=rows_with, declare=declare)
