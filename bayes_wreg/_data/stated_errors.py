"""A stated error given as text: a column's name, or else a row-by-row expression such as `hypot(stat, sys)`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import Expression, names_in
from bayes_wreg._data.formula.functions import PI
from bayes_wreg._data.formula.translate import parse_expression
from bayes_wreg._data.tables import Table, brief, column_key
from bayes_wreg._errors import Argument, InputError, Rows, listed, near_miss

TAKE_EXPRESSIONS = ("noise_sd", "noise_var", "noise_precision", "input_sd")


def columns_read(text: str, present: Collection[str] = ()) -> list[str]:
    """The columns that the stated error `text` reads, in a table that has the columns `present`.

    Text that is a column's name, or that is no valid expression, reads the column of that name.
    """
    if column_key(text) in map(column_key, present):
        return [text]
    try:
        names = names_in(parse_expression(text))
    except InputError:
        return [text]
    return [name for name in names if name != PI or names == [PI] or PI in present]


def can_state_noise(X: Any, arguments: Mapping[str, str | list[str]]) -> bool:
    """Whether the table X has every column that some noise arguments, given as text, read."""
    table = Table(X, ())
    texts = [text for value in arguments.values() for text in ([value] if isinstance(value, str) else value)]
    return all(table.has(name) for text in texts for name in columns_read(text, table.names))


def stated_error(table: Table, text: str, argument: str, incomplete: Array) -> Array:
    """The expression `text` at each row, with NaN where a column that it reads is missing.

    `incomplete` marks the rows that lack another value. They are never fitted, so it may be undefined there.
    """
    expression = _parsed(table, text, argument)
    columns = {name: table.floats(name, argument) for name in columns_read(text, table.names)}
    values = np.full(table.n_rows, evaluate(expression, columns))

    missing = np.zeros(table.n_rows, bool)
    infinite_input = np.zeros(table.n_rows, bool)
    for column in columns.values():
        missing |= np.isnan(column)
        infinite_input |= np.isinf(column)

    # An infinite error in the table says that a row counts for nothing. A division by zero says no such thing.
    undefined = np.isnan(values) | (np.isinf(values) & ~infinite_input)
    refused = undefined & ~missing & ~incomplete
    if refused.any():
        raise InputError(
            Argument(argument),
            f" is {brief(text)!r}, which is NaN or infinite in ",
            Rows(refused),
            ", as the root of a negative number or a division by zero is.",
            cure="Change the expression, or remove those rows.",
        )
    return np.where(missing | undefined, np.nan, values)


def _parsed(table: Table, text: str, argument: str) -> Expression:
    """Text that fails as an expression may be a mistyped name, so the message allows for both."""
    no_column = f" needs the column {brief(text)!r}, which the table lacks. It has {table.listing}."
    suggestion = near_miss(text, table.names).strip()
    try:
        expression = parse_expression(text)
    except InputError as error:
        raise InputError(Argument(argument), no_column, " ", *error._fault, cure=suggestion or error._cure) from None

    absent = [name for name in columns_read(text, table.names) if not table.has(name)]
    if absent and absent != [text]:
        fault = f"{no_column} As an expression, it needs {listed(absent)}."
        suggestion = near_miss(absent[0], table.names).strip() or suggestion
        raise InputError(Argument(argument), fault, cure=suggestion or "Add what is lacking, or correct the name.")
    return expression
