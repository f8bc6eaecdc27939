"""`bayes-wreg invert`."""

from __future__ import annotations

import argparse
from typing import Any

import pandas as pd

from bayes_wreg._cli import predict
from bayes_wreg._cli.cells import numbers_in
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.names import column_key, stated_errors
from bayes_wreg._data.formula_safety import column_uses
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._errors import InputError, listed, near_miss
from bayes_wreg._model import load
from bayes_wreg._view import view


def run(options: argparse.Namespace, messages: Messages) -> None:
    """Write the table with the x behind each of its readings."""
    post = load(options.model)
    design, formula = view(post).design, post.model.formula
    response = [design.response_name]
    if formula is not None:
        response = [name for name, _ in column_uses(parse(formula).factors[design.response_name], "number")]
    named = {f"noise_{flag}": getattr(options, flag) for flag in ("sd", "var", "precision", "group")}
    columns = {argument: column_key(name) for argument, name in named.items() if name is not None}
    numbers = numbers_in([name for argument, name in columns.items() if argument != "noise_group"], options.decimal)
    if view(post).states_noise and not columns.keys() - {"noise_group"}:
        raise InputError(
            "The fit had stated errors, so the readings need theirs.", cure="Give --sd, --var or --precision."
        )

    x = _sought(options, design, messages)
    if x in response:
        raise InputError(f"The response {design.response_name} itself needs {x!r}, so it cannot be inverted for it.")
    uses = predict.input_uses(design) | {name: {"number"} for name in response}
    del uses[x]
    for argument, name in columns.items():
        uses.setdefault(name, {"label"} if argument == "noise_group" else {"number", "error", "expression"})
    cells, table = predict.read(options, uses, messages, numbers)
    messages.rows = table.index
    y: Any = table[response[0]]
    if formula is not None and response != [design.response_name]:
        y = design.source(table.assign(**{x: sum(options.bounds) / 2}), response=True).build(None)[2]
    noise: dict[str, Any] = {
        argument: table[name] if name in table else stated_errors(table, numbers.get(name, name))
        for argument, name in columns.items()
    }
    inverted = post.invert(y, bounds=options.bounds, x=x, given=table, **noise)
    predict.write(cells, inverted, options, notes=view(post).notes(inverted))


def _sought(options: argparse.Namespace, design: Any, messages: Messages) -> str:
    """The input that --x names, or the only one, or the only one that the file lacks."""
    names = list(design.input_names)
    if options.x is not None:
        if options.x not in names:
            fault = f"--x must be one of the inputs {listed(names)}, not {options.x!r}."
            raise InputError(fault, cure=near_miss(options.x, names).strip())
        return str(options.x)
    if len(names) > 1:
        present: pd.DataFrame = predict.read(options, predict.input_uses(design), messages, names)[1]
        names = [name for name in names if name not in present] or names
    if len(names) != 1:
        fault = f"invert seeks one input, but there {f'are {listed(names)}' if names else 'is none'}."
        raise InputError(fault, cure="Name it with --x, and give each of the others a column." * bool(names))
    return str(names[0])
