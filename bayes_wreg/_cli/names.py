"""Which of a file's columns a name in a formula or an option means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from bayes_wreg._cli.cells import Uses
from bayes_wreg._common import Array
from bayes_wreg._data.expressions import evaluate, names_in, parse_expression
from bayes_wreg._data.formula_safety import Column
from bayes_wreg._data.tables import as_floats
from bayes_wreg._errors import InputError, listed, near_miss


class Exact(str):
    """A name whose case matters, as in an equation."""


def column_key(name: str) -> str:
    """A column's name as headers and arguments are compared."""
    return unicodedata.normalize("NFC", name).strip()


def matches(header: Sequence[str], wanted: Iterable[str]) -> dict[str, list[int]]:
    """The columns of each name that has any. Case is ignored only where no spelling is exact, on either side."""
    titles = [column_key(title) for title in header]
    keys = {name: column_key(name) for name in wanted}
    if titles and titles[0] not in keys.values():
        titles[0] = titles[0].lstrip("# ")
    unclaimed_titles = [None if title in keys.values() else title.casefold() for title in titles]
    unmatched_keys = [key.casefold() for key in keys.values() if key not in titles]

    positions = {}
    for name, key in keys.items():
        is_exact = isinstance(name, Exact)
        if key in titles:
            positions[name] = [position for position, title in enumerate(titles) if title == key]
        elif key.casefold() in unclaimed_titles and unmatched_keys.count(key.casefold()) == 1 and not is_exact:
            positions[name] = [position for position, title in enumerate(unclaimed_titles) if title == key.casefold()]
    return positions


def possible_names(uses: Uses) -> list[str]:
    """The names that a header may have, before it is known which errors are columns and which are expressions."""
    return list(dict.fromkeys([*uses, *with_expressions(uses, header=[])]))


def with_expressions(uses: Uses, header: Sequence[str]) -> Uses:
    """`uses`, in which an error such as "err / y" gives way to the columns that it reads, unless one has that name."""
    present = matches(header, uses)
    resolved = {name: set(use) for name, use in uses.items()}
    for name in uses:
        if "expression" in uses[name] and name not in present and (columns := _columns_read_by(name)):
            del resolved[name]
            for column in columns:
                resolved.setdefault(column, {"error"} if column not in uses else set()).add("number")
    return resolved


def stated_errors(table: pd.DataFrame, error: str | float) -> Array:
    """Each row's value of a number, a column or an expression. NaN where it has none."""
    if not isinstance(error, str):
        return np.full(len(table), error)
    expression = Column(error) if error in table else parse_expression(error)
    columns = {name: as_floats(pd.to_numeric(table[name], errors="coerce")) for name in names_in(expression)}
    return evaluate(expression, columns)


def _columns_read_by(text: str) -> list[str]:
    """Empty if it is no expression, and so can only be the name of a column."""
    try:
        return names_in(parse_expression(text))
    except InputError:
        return []


def locate(
    file: object, header: Sequence[str], wanted: Uses, optional: Collection[str], hint: str = ""
) -> dict[str, int]:
    """The one column of each name. Those that are `optional` may be absent."""
    positions = matches(header, wanted)
    for name in wanted:
        if name not in positions and name not in optional:
            fault = f"{file} has no column {name!r}. Its columns are {listed(header, 20)}."
            cure = near_miss(name, header).strip() or hint
            if "expression" in wanted[name] and re.search(r"[-+*/(]", name):
                cure = f"{_fault_as_expression(name)} {cure}"
            raise InputError(fault, cure=cure.strip())
        if len(positions.get(name, ())) > 1:
            raise InputError(f"{file} has more than one column called {name!r}.", cure="Give each its own name.")
    return {name: position for name, (position,) in positions.items()}


def _fault_as_expression(text: str) -> str:
    try:
        parse_expression(text)
    except InputError as error:
        return str(error)
    return "For one error in all rows, give a plain number."
