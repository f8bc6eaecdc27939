"""`bayes-wreg invert`: find the input behind each reading in a table, from a saved calibration curve."""

from __future__ import annotations

import argparse
from typing import Any

from bayes_wreg._cli import predict
from bayes_wreg._cli.cells import numbers_in
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.names import error_options, noise_options, stated_errors
from bayes_wreg._data.formula.expression import column_uses
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import InputError, listed, near_miss
from bayes_wreg._model import load
from bayes_wreg._view import view


def run(options: argparse.Namespace, messages: Messages) -> None:
    """Write the table with the x behind each of its readings."""
    post = load(options.model)
    design = view(post).design
    response_columns = _response_columns(post.model.formula, design.response_name)
    noise_columns = noise_options(options)
    errors = error_options(noise_columns)
    numbers = numbers_in(errors, options.decimal)
    if view(post).states_noise and not errors:
        raise InputError(
            "The fit had stated errors, so the readings need theirs.", cure="Give --sd, --var or --precision."
        )

    x = _sought(options, design, messages)
    if x in response_columns:
        raise InputError(f"The response {design.response_name} itself needs {x!r}, so it cannot be inverted for it.")

    uses = predict.input_uses(design) | {name: {"number"} for name in response_columns}
    del uses[x]
    for argument, name in noise_columns.items():
        uses.setdefault(name, {"label"} if argument == "noise_group" else {"number", "error", "expression"})
    cells, table = predict.read(options, uses, messages, numbers)
    messages.rows = table.index

    y: Any = table[response_columns[0]]
    if response_columns != [design.response_name]:
        # A response such as log(y) is computed by the formula. That needs some value of x, on which it does not depend.
        with_any_x = table.assign(**{x: sum(options.bounds) / 2})
        y = design.source(with_any_x, response=True).build(None)[2]
    noise: dict[str, Any] = {
        argument: table[name] if name in table else stated_errors(table, numbers.get(name, name))
        for argument, name in noise_columns.items()
    }

    inverted = post.invert(y, bounds=options.bounds, x=x, given=table, **noise)
    predict.write(cells, inverted, options, notes=view(post).notes(inverted))


def _response_columns(formula: str | None, response_name: str) -> list[str]:
    """The columns from which the response is computed."""
    if formula is None:
        return [response_name]
    return [name for name, _ in column_uses(parse(formula).factors[response_name], "number")]


def _sought(options: argparse.Namespace, design: Any, messages: Messages) -> str:
    """The input that --x names, or the only one, or the only one that the file lacks."""
    names = list(design.input_names)
    if options.x is not None:
        if options.x not in names:
            fault = f"--x must be one of the inputs {listed(names)}, not {options.x!r}."
            raise InputError(fault, cure=near_miss(options.x, names).strip())
        return str(options.x)

    if not names:
        raise InputError("invert seeks one input, but there is none.")
    if len(names) > 1:
        _, table = predict.read(options, predict.input_uses(design), messages, optional=names)
        names = [name for name in names if name not in table] or names
    if len(names) > 1:
        fault = f"invert seeks one input, but there are {listed(names)}."
        raise InputError(fault, cure="Name it with --x, and give each of the others a column.")
    return str(names[0])
