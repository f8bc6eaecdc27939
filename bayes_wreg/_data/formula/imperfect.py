"""What errors in x, and limits, ask of the way in which a formula uses a column."""

from __future__ import annotations

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._data.formula.expression import Column, names_in
from bayes_wreg._data.formula.factors import values_at
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._data.formula.terms import term_name
from bayes_wreg._data.records import Source
from bayes_wreg._errors import Argument, InputError, Rows, listed

_INPUT_SD = Argument("input_sd")
_RELATIVE_STEP = 1e-6
"""A step that is far above rounding, and small enough to show which way a response goes at a value."""


def plain_term(design: FormulaDesign, name: str) -> int:
    """The position of the input `name`: among an equation's inputs, or else as a term of its own and nothing else."""
    parsed = parse(design.formula)
    if design.kinds[name] != "number" or (parsed.is_equation and "label" in parsed.uses(response=False).get(name, ())):
        raise InputError(_INPUT_SD, f" names {name!r}, which holds labels.", cure="Name an input that holds numbers.")
    for smooth in (smooth for smooth in parsed.smooths if name in names_in(parsed.factors[smooth])):
        raise InputError(_INPUT_SD, f" cannot cover {name!r}, the input of {smooth}.", cure="Leave its errors out.")
    if parsed.is_equation:
        if name in names_in(parsed.factors[parsed.response]):
            fault = f" names {name!r}, which is also on the left of the equation."
            raise InputError(_INPUT_SD, fault, cure="Move it to the right.")
        return design.input_names.index(name)

    reading_it = {text for text, factor in parsed.factors.items() if name in names_in(factor)}
    terms = [term for term in parsed.terms if reading_it.intersection(term)]
    plain = [term for term in terms if [parsed.factors[text] for text in term] == [Column(name)]]
    others = [term_name(term) for term in terms if term not in plain]
    others += [text for text in (parsed.response, *parsed.offsets) if text in reading_it]
    if others:
        raise InputError(
            _INPUT_SD,
            f" needs {name!r} to enter as a plain term alone, but it is inside {listed(others)}.",
            cure="Write an equation, such as 'y = a + b * log(x)', in which an input may enter in any way.",
        )
    if not plain:
        fault = f" needs {name!r} to be a plain term of the formula, not the input of a kernel or a group term."
        raise InputError(_INPUT_SD, fault, cure="Add it to the formula, or leave its errors out.")
    return design.coef_names.index(term_name(plain[0]))


def require_rising(design: FormulaDesign, source: Source, rows: Array, argument: str) -> None:
    """Refuse limits on a response that falls as its one column rises: "below" could then mean either side."""
    response = parse(design.formula).factors[design.response_name]
    names = names_in(response)
    if len(names) != 1 or isinstance(response, Column):
        return
    name = names[0]

    def response_at(column: Array) -> Array:
        return values_at(response, Inputs(pd.DataFrame({name: column}), rows, design.state))

    limits = source.numbers(name, argument)[rows]
    step = _RELATIVE_STEP * np.where(limits, np.abs(limits), 1.0)
    falls = response_at(limits) > response_at(limits + step)
    if falls.any():
        raise InputError(
            f"{design.response_name} falls as {name!r} rises, so the limits in ",
            Rows(rows[falls]),
            " lie on one side for the column, and on the other for the response.",
            cure="Compute the response as a column of the table, and state the limits for that column.",
            argument=argument,
        )
