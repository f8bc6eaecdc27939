"""Which of a file's columns a name in a formula or an option means."""

from __future__ import annotations

import argparse
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from bayes_wreg._cli.cells import Uses
from bayes_wreg._common import Array
from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import Column, names_in
from bayes_wreg._data.formula.translate import parse_expression
from bayes_wreg._data.tables import as_floats
from bayes_wreg._errors import InputError, listed, near_miss


class Exact(str):
    """A name whose case matters, as in an equation."""


def column_key(name: str) -> str:
    """A column's name in the form in which names are compared: in Unicode's NFC, without spaces around it."""
    return unicodedata.normalize("NFC", name).strip()


def noise_options(options: argparse.Namespace) -> dict[str, str]:
    """What each of `--sd`, `--var`, `--precision` and `--group` names, under the matching argument of `Model.fit`."""
    texts = {f"noise_{flag}": getattr(options, flag) for flag in ("sd", "var", "precision", "group")}
    return {argument: column_key(text) for argument, text in texts.items() if text is not None}


def error_options(noise: Mapping[str, str]) -> list[str]:
    """Those of the `noise_options` that state errors. Each is a column, a number or an expression."""
    return [text for argument, text in noise.items() if argument != "noise_group"]


def matches(header: Sequence[str], wanted: Iterable[str]) -> dict[str, list[int]]:
    """The positions in the header of each wanted name that it has.

    A name with no exact match may match a title that differs in case, provided that no other name has that title
    exactly and no other name could claim it in the same way.
    """
    titles = [column_key(title) for title in header]
    keys = {name: column_key(name) for name in wanted}
    if titles and titles[0] not in keys.values():
        titles[0] = titles[0].lstrip("# ")  # The header may be written as a comment.
    unclaimed_titles = [None if title in keys.values() else title.casefold() for title in titles]
    unmatched_keys = [key.casefold() for key in keys.values() if key not in titles]

    positions = {}
    for name, key in keys.items():
        folded = key.casefold()
        if key in titles:
            positions[name] = [position for position, title in enumerate(titles) if title == key]
        elif folded in unclaimed_titles and unmatched_keys.count(folded) == 1 and not isinstance(name, Exact):
            positions[name] = [position for position, title in enumerate(unclaimed_titles) if title == folded]
    return positions


def possible_names(uses: Uses) -> list[str]:
    """The names that a header may have, before it is known which errors are columns and which are expressions."""
    return list(dict.fromkeys([*uses, *with_expressions(uses, header=[])]))


def with_expressions(uses: Uses, header: Sequence[str]) -> Uses:
    """Replace each error such as "err / y" in `uses` by the columns that it reads, unless a column has that name."""
    present = matches(header, uses)
    resolved = {name: set(use) for name, use in uses.items()}
    for name in uses:
        if "expression" not in uses[name] or name in present:
            continue
        columns = _columns_read_by(name)
        if columns:
            del resolved[name]
        for column in columns:
            resolved.setdefault(column, set() if column in uses else {"error"}).add("number")
    return resolved


def stated_errors(table: pd.DataFrame, error: str | float) -> Array:
    """Each row's error, from a number, a column or an expression. It is NaN in rows that have none."""
    if not isinstance(error, str):
        return np.full(len(table), error)
    expression = Column(error) if error in table else parse_expression(error)
    columns = {name: as_floats(pd.to_numeric(table[name], errors="coerce")) for name in names_in(expression)}
    return evaluate(expression, columns)


def _columns_read_by(text: str) -> list[str]:
    """The columns in an expression. There are none if `text` is no expression, and so can only name a column."""
    try:
        return names_in(parse_expression(text))
    except InputError:
        return []


def locate(
    file: object, header: Sequence[str], wanted: Uses, optional: Collection[str], hint: str = ""
) -> dict[str, int]:
    """The position of each wanted column. Raises if one is repeated, or is absent and not `optional`."""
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
    """Why `text`, which is not a column, does not serve as an expression either."""
    try:
        parse_expression(text)
    except InputError as error:
        return str(error)
    return "For one error in all rows, give a plain number."
