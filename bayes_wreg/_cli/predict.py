"""`bayes-wreg predict`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import pandas as pd

from bayes_wreg._cli import parquet
from bayes_wreg._cli.cells import harmless, typed
from bayes_wreg._cli.messages import rows_numbered
from bayes_wreg._cli.text_file import column_key, read_cells, refuse_total
from bayes_wreg._data.formula import FormulaDesign
from bayes_wreg._model import load
from bayes_wreg._view import view

_RESULTS = ("mean", "sd", "lower", "upper")


def run(options: argparse.Namespace) -> None:
    """Write the table with the curve at each of its rows."""
    post = load(options.model)
    design = view(post).design
    cells, inputs = _read(options, design)
    with rows_numbered(cells.index):
        curve = post.predict(inputs)
    header = list(cells.columns)
    for position, name in enumerate(header):
        # A second column called "sd" would be read in place of ours.
        while name in _RESULTS or (name != header[position] and name in header):
            name += "_input"
        header[position] = name
    table = cells.set_axis(range(len(header)), axis=1).apply(harmless, decimal=options.decimal)
    table = table.assign(**dict(zip(_RESULTS, (curve.mean, curve.sd, *curve.interval().T), strict=True)))
    names = [*harmless(pd.Series(header, dtype=str), "."), *_RESULTS]
    table.to_csv(sys.stdout, header=names, index=False, lineterminator="\n")


def _read(options: argparse.Namespace, design: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every cell as text, and the model's inputs as the fit read them."""
    if parquet.is_parquet(options.file):
        with parquet.reading(options.file):
            table = parquet.read_whole(options.file, design.input_names, others=True)
        return table.astype(str).mask(table.isna(), ""), table[list(design.input_names)]
    kinds = design.kinds if isinstance(design, FormulaDesign) else {}
    uses = {column_key(name): {"text" if kinds.get(name) == "text" else "number"} for name in design.input_names}
    cells = read_cells(options, uses)
    refuse_total(cells, averages=False)
    with rows_numbered(cells.index):
        return cells, typed(cells, uses, options.decimal).set_axis(list(design.input_names), axis=1)
