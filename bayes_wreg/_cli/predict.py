"""`bayes-wreg predict`, and the reading and writing of tables that `invert` shares with it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Collection
from typing import Any

import pandas as pd

from bayes_wreg._cli import parquet
from bayes_wreg._cli.cells import harmless
from bayes_wreg._cli.layout import read_table
from bayes_wreg._cli.messages import Messages
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._errors import InputError, near_miss
from bayes_wreg._model import load
from bayes_wreg._progress import Progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._view import view

_RESULTS = ("mean", "sd", "lower", "upper")


def run(options: argparse.Namespace, messages: Messages) -> None:
    """Write the table with the curve at each of its rows."""
    post = load(options.model)
    design = view(post).design if options.effects else view(post).design.population
    may_lack = design.grouping_columns - set(design.population.input_names) if options.new_levels else ()
    cells, inputs = read(options, input_uses(design), messages, may_lack)
    for name in may_lack:  # A column of nearly that name was probably meant.
        if name not in inputs and (hint := near_miss(name, cells.columns.difference(inputs.columns))):
            raise InputError(f"{options.file} has no column {name!r}.", cure=hint.strip())
    messages.rows = inputs.index
    write(cells, post.predict(inputs, effects=options.effects, new_levels=options.new_levels), options)


def write(
    cells: pd.DataFrame,
    result: Distribution,
    options: argparse.Namespace,
    notes: list[str] | None = None,
) -> None:
    """Print the cells as CSV, with a result for each row, and any `notes` in a last column."""
    results: dict[str, Any] = dict(zip(_RESULTS, (result.mean, result.sd, *result.interval().T), strict=True))
    if notes is not None:
        results["note"] = notes

    header = _renamed_apart(list(cells.columns), results)
    names = [*harmless(pd.Series(header, dtype=str), "."), *results]
    show = False if sys.stdout.isatty() else None  # On a terminal, the line would mix with the rows.
    with Progress("Writing the table", show):
        table = cells.set_axis(range(len(header)), axis=1).apply(harmless, decimal=options.decimal)
        table.assign(**results).to_csv(sys.stdout, header=names, index=False, lineterminator="\n")


def _renamed_apart(header: list[str], results: Collection[str]) -> list[str]:
    """Add "_input" to each name that a result also has, since a reader would take the first "sd" for the result."""
    renamed = list(header)
    for position, name in enumerate(header):
        if name in results:
            while name in results or name in renamed:
                name += "_input"
            renamed[position] = name
    return renamed


def input_uses(design: Any) -> dict[str, set[str]]:
    """How to read the model's inputs as the fit read them."""
    kinds = design.kinds if isinstance(design, FormulaDesign) else {}
    return {name: {"text" if kinds.get(name) == "text" else "number"} for name in design.input_names}


def read(
    options: argparse.Namespace, uses: dict[str, set[str]], messages: Messages, optional: Collection[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every cell as text, and the columns of `uses`, of which those that are `optional` may be absent."""
    if not parquet.is_parquet(options.file):
        return read_table(options, uses, messages, optional)
    with parquet.reading(options.file):
        source = parquet.Source(options, uses, optional)
        table = parquet.read_whole(source, every_column=True)
        return table.astype(str).mask(table.isna(), ""), parquet.read_whole(source)
