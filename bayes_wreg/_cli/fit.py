"""`bayes-wreg fit`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from bayes_wreg._cli import parquet, report
from bayes_wreg._cli.cells import typed
from bayes_wreg._cli.messages import rows_numbered
from bayes_wreg._cli.text_file import column_key, read_cells, refuse_total
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._errors import InputError
from bayes_wreg._model import Model
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import Auto
from bayes_wreg._posterior import Posterior

_SEED = 0
"""The same command prints the same numbers, also where draws are needed."""


def run(options: argparse.Namespace) -> bool:
    """Fit, write the files and print the result. False if a check was asked for and did not pass."""
    named = {f"noise_{flag}": getattr(options, flag) for flag in ("sd", "var", "precision", "group")}
    columns = {argument: column_key(name) for argument, name in named.items() if name is not None}
    _require_sense(options, columns)
    noise = Noise(**{value.replace("-", "_"): Auto() for value in options.learn})
    model = Model(options.formula, prior_precision=options.prior_precision, noise=noise)
    post = _fit(model, options, columns)
    if options.plot:
        report.draw(post, options.plot)
    if options.save:
        post.save(options.save)
    check = post.check(rng=_SEED) if options.check else None
    report.show(post, check, as_json=options.json)
    return check is None or check.status == "pass"


def _require_sense(options: argparse.Namespace, columns: dict[str, str]) -> None:
    """Refuse flags that cannot work, before any time is spent."""
    if not columns.keys() - {"noise_group"} and "scale" not in options.learn:
        raise InputError(
            "No noise was stated. Name the column of error bars with --sd, --var or --precision, "
            "or pass --learn scale to learn the noise from the scatter."
        )
    if options.group is not None and not options.learn:
        raise InputError("--group needs something to learn for each group. Add --learn scale or --learn extra-sd.")
    if not options.file.exists():
        raise InputError(f"There is no file {options.file}.")
    taken = [options.file.resolve()]
    for flag, path in (("--plot", options.plot), ("--save", options.save)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise InputError(f"{flag} {path} would overwrite another file of this command. Choose another name.")
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"{flag} {path} cannot be written. Name a file in a folder that exists and is writable.")
        taken.append(path.resolve())
    if options.plot:
        report.require_picture(options.plot)


def _fit(model: Model, options: argparse.Namespace, columns: dict[str, str]) -> Posterior:
    uses = parse(options.formula).uses(response=True)
    for argument, name in columns.items():
        uses.setdefault(name, set()).add("label" if argument == "noise_group" else "number")
    arguments: dict[str, Any] = {**columns, "missing": "drop" if options.drop_missing else "raise", "rng": _SEED}
    if parquet.is_parquet(options.file):
        with parquet.reading(options.file):
            # Learning takes its priors' scale from all the rows.
            needs_rows = options.check or options.plot or options.learn
            if not needs_rows and (frame := parquet.read_lazily(options.file, uses, options.formula)) is not None:
                return model.fit(frame, **arguments, progress=True)
            return model.fit(parquet.read_whole(options.file, uses), **arguments)
    cells = read_cells(options, uses)
    refuse_total(cells, averages=True)
    with rows_numbered(cells.index):
        return model.fit(typed(cells, uses, options.decimal), **arguments)
