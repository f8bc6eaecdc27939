"""Reading a Parquet file, or a folder of them, in pieces or whole."""

from __future__ import annotations

import argparse
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset

from bayes_wreg._cli.cells import Uses, numbers_in
from bayes_wreg._cli.names import locate, with_expressions
from bayes_wreg._common import require_memory
from bayes_wreg._data.formula.first_fit import TableSource
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import InputError
from bayes_wreg._progress import shows_progress

PIECE = 2**18
"""About how many rows are in memory at a time."""
_EXACT_IN_FLOAT32 = 2**24
"""Beyond this, a code rounded to float32 is a whole number that a measurement could be too."""
_EXACT_IN_FLOAT64 = 2**53
"""Whole decimals beyond this, such as long identifiers, would lose digits as floats."""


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
    """The columns of `uses` in a Parquet file or folder. Those that are `optional` may be absent.

    Attributes:
        columns: The Arrow expression that reads each column, by the name that the model has for it.
        conflicts: The fault of each column whose type differs between the files beyond repair.
    """

    def __init__(self, options: argparse.Namespace, uses: Uses, optional: Collection[str] = ()) -> None:
        self.options = options
        self.dataset, self.conflicts = _open(options.file)
        self.n_rows = self.dataset.count_rows()

        names = self.dataset.schema.names
        self.uses = with_expressions(uses, names)
        numeric_keys = _numeric_folders(self.dataset)
        self.columns = {}
        for name, position in locate(options.file, names, self.uses, optional).items():
            title = names[position]
            if title in self.conflicts:
                raise InputError(self.conflicts[title], cure="Write that column with one type in all the files.")
            self.columns[name] = pyarrow.dataset.field(title)
            if title in numeric_keys and "text" not in self.uses[name]:
                self.columns[name] = self.columns[name].cast(numeric_keys[title])

    def frame(self, table: Any, start: int = 0) -> pd.DataFrame:
        """An Arrow table as a DataFrame, with rows numbered from `start` + 1.

        Integers stay integers beside a null, since they may be labels.
        """
        frame = table.to_pandas(
            ignore_metadata=True,
            types_mapper=lambda kind: pd.Int64Dtype() if pyarrow.types.is_signed_integer(kind) else None,
        )
        for position, kind in enumerate(table.schema.types):
            frame.isetitem(position, self._converted(frame.iloc[:, position], kind))
        return frame.set_axis(pd.RangeIndex(start + 1, start + len(table) + 1, name="data {} (counting from 1)"))

    def _converted(self, column: pd.Series, kind: Any) -> pd.Series:
        """A column of the Arrow type `kind`, with decimals as numbers, and with `--na` and `--as-written` applied."""
        if pyarrow.types.is_decimal(kind):
            if kind.scale > 0:
                column = column.astype(float)
            elif column.dropna().abs().lt(_EXACT_IN_FLOAT64).all():
                column = column.astype(float).astype("Int64")
        if self.options.na and not pyarrow.types.is_nested(kind):
            column = _without_missing(column, self.options)
        if self.options.as_written and pd.api.types.infer_dtype(column) == "string":
            column = column.astype("category")
        return column

    def can_stream(self, formula: str) -> bool:
        """Whether the formula needs no levels, knots or centres from all the rows."""
        empty = self.frame(self.dataset.head(0, columns=self.columns))
        try:
            labels = dict.fromkeys(empty.select_dtypes(["category", "object"]), "string")
            TableSource(formula, empty.astype(labels), in_pieces=True).build(None)
        except InputError:
            return False
        return self.n_rows > 0 and not (parse(formula).groups or parse(formula).smooths)

    def pieces(self) -> Iterator[pd.DataFrame]:
        """The rows in order, about `PIECE` at a time."""
        held = []
        start = 0
        stop = 0
        for batch in self._batches():
            held.append(batch)
            stop += len(batch)
            is_last = start < stop == self.n_rows
            if stop - start >= PIECE or is_last:
                yield self.frame(pyarrow.Table.from_batches(held), start)
                held = []
                start = stop

    def _batches(self) -> Iterator[Any]:
        """Row groups are read one by one, since a scan of the whole dataset reads far ahead and fills the memory."""
        for fragment in self.dataset.get_fragments():
            for group in fragment.split_by_row_group():
                yield from group.to_batches(self.dataset.schema, columns=self.columns, batch_size=PIECE)


def _without_missing(column: pd.Series, options: argparse.Namespace) -> pd.Series:
    """Mask the values of `--na`. A code such as -99.9 is also matched as float32 rounds it."""
    codes = np.array(list(numbers_in(options.na, options.decimal).values()))
    if column.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = codes.astype(np.float32).astype(float)
        if column.dtype != np.float32:  # It may have been promoted from one.
            rounded = rounded[np.abs(rounded) < _EXACT_IN_FLOAT32]
        return column.mask(column.astype(float).isin([*codes, *rounded]))
    column = column.mask(column.isin([*options.na, *codes.tolist()]))
    return column.cat.remove_unused_categories() if column.dtype == "category" else column


@shows_progress("Opening the files")
def _open(path: Path) -> tuple[Any, dict[str, str]]:
    """The files as one dataset, and what is wrong with each column whose types in them have none in common.

    By itself, Arrow would force the first file's types on the others, and put a folder's key over a file's own column.
    """
    files = pyarrow.dataset.dataset(path, format="parquet")
    if not files.files:
        raise InputError(f"The folder {path} holds no Parquet files.")
    schemas = {fragment.path: fragment.physical_schema for fragment in files.get_fragments()}
    fields, conflicts = _common_fields(schemas)

    # A folder named key=value adds the column `key` to the files inside it.
    root = path if path.is_dir() else Path()
    folders = [folder for file in schemas for folder in Path(os.path.relpath(file, root)).parent.parts]
    keys = dict.fromkeys(unquote(folder.partition("=")[0]) for folder in folders if "=" in folder)
    stored_columns = {field.name for field in fields}
    key_fields = [pyarrow.field(key, pyarrow.string()) for key in keys if key not in stored_columns]

    partitioning = pyarrow.dataset.partitioning(pyarrow.schema(key_fields), flavor="hive")
    schema = pyarrow.schema([*fields, *key_fields])
    return pyarrow.dataset.dataset(path, schema, format="parquet", partitioning=partitioning), conflicts


def _common_fields(schemas: dict[str, Any]) -> tuple[list[Any], dict[str, str]]:
    """Each column with a type that holds its values in every file; and the fault of each column that has none."""
    first_schema = next(iter(schemas.values()))
    if all(schema.equals(first_schema) for schema in schemas.values()):
        return list(first_schema), {}

    fields: dict[str, Any] = {}
    conflicts: dict[str, str] = {}
    for file, schema in schemas.items():
        for field in schema:
            earlier = fields.setdefault(field.name, field)
            if earlier.equals(field):
                continue
            try:
                fields[field.name] = _unified(earlier, field)
            except pyarrow.ArrowException:
                fault = (
                    f"Column {field.name!r} holds {field.type} in {file}, but {earlier.type} in the files before it."
                )
                conflicts.setdefault(field.name, fault)
    return list(fields.values()), conflicts


def _unified(*fields: Any) -> Any:
    """One field that holds the values of all. Raises `ArrowException` if there is none."""
    schemas = []
    for field in fields:
        kind = field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type
        schemas.append(pyarrow.schema([(field.name, kind)]))
    return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0)


def _numeric_folders(dataset: Any) -> dict[str, str]:
    """The types of the keys in folder names such as k=0.5, where those are numbers."""
    keys: dict[str, set[Any]] = defaultdict(set)
    for fragment in dataset.get_fragments():
        for name, value in pyarrow.dataset.get_partition_keys(fragment.partition_expression).items():
            keys[name] |= {value} - {None}

    kinds = {}
    for name, values in keys.items():
        for kind in ("float64", "int64"):  # If both serve, the later one stays.
            with suppress(pyarrow.ArrowInvalid):
                if len(pyarrow.array(list(values)).cast(kind).unique()) == len(values):  # 1.1 and 1.10 are labels.
                    kinds[name] = kind
    return kinds


@shows_progress("Reading the file")
def read_whole(source: Source, *, every_column: bool = False) -> pd.DataFrame:
    """The source's columns in memory; or all that the file has, to be written out as text."""
    names = [name for name in source.dataset.schema.names if not name.startswith("__") and name not in source.conflicts]
    columns = names if every_column else source.columns
    require_memory(
        4.0 * source.n_rows * len(columns),
        f"Reading {source.options.file} whole",
        "To fit it in pieces, leave out --check, --plot and --learn extra-sd, and write the formula's levels, knots "
        "and centres out, as in C(lab, levels=['a', 'b']).",
    )
    table = source.dataset.to_table(columns)
    if every_column:
        table = pyarrow.table([_writable(column) for column in table.columns], table.column_names)
    return source.frame(table)


def _writable(column: Any) -> Any:
    """Bytes as hexadecimal digits, and decimals with all of theirs."""
    if pyarrow.types.is_decimal(column.type):
        return column.cast(pyarrow.string())
    if "binary" in str(column.type) and not pyarrow.types.is_nested(column.type):
        return pyarrow.array([None if cell is None else cell.hex() for cell in column.to_pylist()], pyarrow.string())
    return column
