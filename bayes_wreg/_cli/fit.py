"""`bayes-wreg fit`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Container
from typing import Any

from bayes_wreg._cli import parquet, report, streaming
from bayes_wreg._cli.cells import numbers_in
from bayes_wreg._cli.imperfect import Imperfect
from bayes_wreg._cli.layout import read_table
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes
from bayes_wreg._cli.names import Exact, column_key
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._priors.families import Auto, Prior
from bayes_wreg._priors.ranges import LogUniform, Uniform

_SEED = 0
"""The same command prints the same numbers, also where draws are needed."""


def run(options: argparse.Namespace, messages: Messages) -> bool:
    """Fit, write the files and print the result. False if a check was asked for and did not pass."""
    named = {f"noise_{flag}": getattr(options, flag) for flag in ("sd", "var", "precision", "group")}
    columns = {argument: column_key(name) for argument, name in named.items() if name is not None}
    _require_sense(options, columns)
    noise = Noise(**{value.replace("-", "_"): Auto() for value in options.learn})
    model = Model(
        options.formula,
        prior_precision=options.prior_precision,
        noise=noise,
        parameters=_parameters(options.range),
    )
    post = _fit(model, options, columns, messages)
    derived = {text: post.derive(text, rng=_SEED) for text in options.derive}
    if options.plot:
        report.draw(post, options.plot)
    if options.save:
        post.save(options.save)
    check = post.check(rng=_SEED) if options.check else None
    report.show(post, derived, check, list(dict.fromkeys(messages.warnings)), as_json=options.json)
    return check is None or check.status == "pass"


def _parameters(ranges: list[tuple[str, tuple[float, float]]]) -> dict[str, Prior]:
    names = [name for name, _ in ranges]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--range names {twice[0]!r} twice.", cure="Keep one.")
    return {name: (LogUniform if low > 0 else Uniform)(low, high) for name, (low, high) in ranges}


def _require_sense(options: argparse.Namespace, columns: dict[str, str]) -> None:
    """Refuse flags that cannot work, before any time is spent."""
    if options.group is not None and not options.learn and columns.keys() - {"noise_group"}:
        raise InputError(
            "--group needs something to learn for each group.", cure="Add --learn scale or --learn extra-sd."
        )
    if options.reml and options.prior_precision:
        raise InputError("--reml has flat priors, so it cannot take --prior-precision.", cure="Leave one of them out.")
    if not options.file.exists():
        raise InputError(f"There is no file {options.file}.")
    taken = [options.file.resolve()]
    for flag, path in (("--plot", options.plot), ("--save", options.save)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise InputError(
                f"{flag} {path} would overwrite another file of this command.", cure="Choose another name."
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(
                f"{flag} {path} cannot be written.", cure="Name a file in a folder that exists and is writable."
            )
        taken.append(path.resolve())
    if options.plot:
        report.require_picture(options.plot)


def _fit(model: Model, options: argparse.Namespace, columns: dict[str, str], messages: Messages) -> Posterior:
    """Read the file and fit it. `columns` holds what each noise option says, by the argument of `Model.fit`."""
    parsed = parse(options.formula)
    uses = {Exact(name) if parsed.is_equation else name: use for name, use in parsed.uses(response=True).items()}
    for name in uses.keys() - parsed.uses(response=False).keys():
        uses[name].add("response")

    errors = [name for argument, name in columns.items() if argument != "noise_group" and name not in uses]
    numbers = numbers_in(errors, options.decimal)
    uses |= {name: {"number", "error", "expression"} for name in errors}
    for argument, name in columns.items():
        uses.setdefault(name, set()).add("label" if argument == "noise_group" else "number")
    imperfect = Imperfect(options, uses, numbers)

    optional = set(numbers)
    if parsed.is_equation:  # The file's header settles which names on its right are columns.
        optional |= parsed.uses(response=False).keys() - columns.values()
    how: dict[str, Any] = {"method": "reml" if options.reml else "auto", "rng": _SEED}

    def data(present: Container[str]) -> dict[str, Any]:
        noise = {argument: name if name in present else numbers.get(name, name) for argument, name in columns.items()}
        return {**noise, "missing": "drop" if options.drop_missing else "raise"}

    if parquet.is_parquet(options.file):
        with parquet.reading(options.file):
            source = parquet.Source(options, uses, optional)
            needs_rows = options.check or options.plot or parsed.is_equation or "extra-sd" in options.learn
            if not (needs_rows or imperfect.are_asked_for) and source.can_stream(options.formula):
                return streaming.fit(model, source, data(source.columns), how, messages)
            header = source.dataset.schema.names
            table = parquet.read_whole(source)
        messages.rows = table.index
        table = imperfect.with_sides(table)
        refuse_codes(table, source.uses, options)
    else:
        cells, table = read_table(options, uses, messages, optional)
        header = cells.columns
        table = imperfect.with_sides(table)

    arguments = data(table.columns) | imperfect.arguments(table)
    if parsed.is_equation:  # So that the fit can tell of a coefficient that is nearly a column.
        table = table.reindex(columns=list(dict.fromkeys([*table.columns, *header])))
    return model.fit(table, **arguments, **how)
