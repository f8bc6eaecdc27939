"""Parquet files and folders: in pieces, or whole."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.dataset

from bayes_wreg._cli.cells import Uses, numbers_in
from bayes_wreg._cli.names import locate
from bayes_wreg._common import require_memory
from bayes_wreg._data.formula import TableSource
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._errors import InputError

PIECE = 2**18
"""About how many rows are in memory at a time."""


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".parquet", ".parq", ".pq")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a file that Arrow cannot read as bad input."""
    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


class Source:
    """The columns of `uses` in a file or folder. Those that are `optional` may be absent."""

    def __init__(self, options: argparse.Namespace, uses: Uses, optional: Collection[str] = ()) -> None:
        self.options, path = options, options.file
        self.dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
        if not self.dataset.files:
            raise InputError(f"The folder {path} holds no Parquet files.")
        self.n_rows, names = self.dataset.count_rows(), self.dataset.schema.names
        found, numeric = locate(path, names, uses, optional), _numeric_folders(self.dataset)
        self.columns = {}
        for name, position in found.items():
            field, kind = pyarrow.dataset.field(names[position]), numeric.get(names[position])
            self.columns[name] = field if kind is None or "text" in uses[name] else field.cast(kind)

    def frame(self, table: Any, start: int = 0) -> pd.DataFrame:
        """Arrow's rows for pandas. Integers stay so beside a null, since they may be labels."""
        frame = table.to_pandas(
            ignore_metadata=True,
            types_mapper=lambda kind: pd.Int64Dtype() if pyarrow.types.is_signed_integer(kind) else None,
        )
        if self.options.na:
            frame = frame.mask(
                frame.isin([*self.options.na, *numbers_in(self.options.na, self.options.decimal).values()])
            )
            labels = frame.select_dtypes("category").columns
            frame[labels] = frame[labels].apply(lambda column: column.cat.remove_unused_categories())
        return frame.set_axis(pd.RangeIndex(start + 1, start + len(table) + 1, name="data {} (counting from 1)"))

    def can_stream(self, formula: str) -> bool:
        """Whether the formula needs no levels, knots or centres from all the rows."""
        empty = self.frame(self.dataset.head(0, columns=self.columns))
        try:
            labels = dict.fromkeys(empty.select_dtypes(["category", "object"]), "string")
            TableSource(formula, empty.astype(labels), in_pieces=True).build(None)
        except InputError:
            return False
        return self.n_rows > 0 and not parse(formula).groups

    def pieces(self) -> Iterator[pd.DataFrame]:
        """The rows in order. Files are opened one by one, since a scan of them all reads far ahead."""
        held, start, stop = [], 0, 0
        for fragment in self.dataset.get_fragments():
            for group in fragment.split_by_row_group():
                for batch in group.to_batches(self.dataset.schema, columns=self.columns, batch_size=PIECE):
                    held.append(batch)
                    stop += len(batch)
                    if stop - start >= PIECE or start < stop == self.n_rows:
                        yield self.frame(pyarrow.Table.from_batches(held), start)
                        held, start = [], stop


def _numeric_folders(dataset: Any) -> dict[str, str]:
    """The types of the keys in folder names such as k=0.5, where those are numbers. Arrow knows only small integers."""
    keys: dict[str, set[Any]] = defaultdict(set)
    kinds = {}
    for fragment in dataset.get_fragments():
        for name, value in pyarrow.dataset.get_partition_keys(fragment.partition_expression).items():
            keys[name] |= {value} - {None}
    for name, values in keys.items():
        for kind in ("float64", "int64"):
            with suppress(pyarrow.ArrowInvalid):
                if len(pyarrow.array(list(values)).cast(kind).unique()) == len(values):  # 1.1 and 1.10 are labels.
                    kinds[name] = kind
    return kinds


def read_whole(source: Source, *, every_column: bool = False) -> pd.DataFrame:
    """The source's columns in memory, or all that the file has."""
    names = [name for name in source.dataset.schema.names if not name.startswith("__")]
    columns = names if every_column else source.columns
    require_memory(
        4.0 * source.n_rows * len(columns),
        f"Reading {source.options.file} whole",
        "To fit it in pieces, leave out --check, --plot and --learn extra-sd, and write the formula's levels, knots "
        "and centres out, as in C(lab, levels=['a', 'b']).",
    )
    return source.frame(source.dataset.to_table(columns))
