"""What errors in x, and limits, ask of the way in which a formula uses a column."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula_safety import Column, column_uses
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._data.formula_terms import term_name
from bayes_wreg._data.formula_values import Evaluator
from bayes_wreg._data.records import Source
from bayes_wreg._errors import Argument, InputError, Rows, listed


def plain_term(design: Any, name: str) -> int:
    """The position of the coefficient of the input `name`, which must be a term of its own and nothing else."""
    parsed, argument = parse(design.formula), Argument("input_sd")
    if not parsed.terms:
        fault = f" needs {name!r} to be a plain term of a formula, so it cannot be used in an equation or a kernel."
        raise InputError(argument, fault, cure='Write a straight line in it, such as "y ~ x".')
    if design.kinds[name] != "number":
        raise InputError(argument, f" names {name!r}, which holds labels.", cure="Name an input that holds numbers.")
    reads = {text for text, factor in parsed.factors.items() if name in dict(column_uses(factor, "any"))}
    terms = [term for term in (*parsed.terms, *zip((parsed.response, *parsed.offsets))) if reads & set(term)]
    plain = [
        term for term in terms if term in parsed.terms and [parsed.factors[each] for each in term] == [Column(name)]
    ]
    if others := [term_name(term) for term in terms if term not in plain]:
        raise InputError(
            argument,
            f" needs {name!r} to enter as a plain term alone, but it is inside {listed(others)}.",
            cure="Compute the transformed input as a column of the table, and give the errors of that column.",
        )
    if not plain:
        fault = f" needs {name!r} to be a plain term of the formula, not the input of a kernel or a group term."
        raise InputError(argument, fault, cure="Add it to the formula, or leave its errors out.")
    return design.coef_names.index(term_name(plain[0]))


def require_rising(design: Any, source: Source, rows: Array, argument: str) -> None:
    """Refuse limits on a response that falls as its one column rises: "below" could then mean either side."""
    response = parse(design.formula).factors[design.response_name]
    names = list(dict(column_uses(response, "number")))
    if len(names) != 1 or isinstance(response, Column):
        return
    values = source.numbers(names[0], argument)[rows]
    at, beyond = (
        Evaluator(pd.DataFrame({names[0]: each}), rows, design.state).floats(response)
        for each in (values, values + 1e-6 * np.where(values, np.abs(values), 1.0))
    )
    if (falls := beyond < at).any():
        raise InputError(
            f"{design.response_name} falls as {names[0]!r} rises, so the limits in ",
            Rows(rows[falls]),
            " lie on one side for the column, and on the other for the response.",
            cure="Compute the response as a column of the table, and state the limits for that column.",
            argument=argument,
        )
