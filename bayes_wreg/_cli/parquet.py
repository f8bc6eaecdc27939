"""Parquet files and folders: partition by partition through Dask, or whole."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.dataset

from bayes_wreg._common import require_memory
from bayes_wreg._data.formula import TableSource
from bayes_wreg._errors import InputError, listed, near_miss


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".parquet", ".parq", ".pq")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a file that Arrow cannot read as bad input."""
    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _dataset(path: Path, wanted: Collection[str]) -> Any:
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    if not dataset.files:
        raise InputError(f"The folder {path} holds no Parquet files.")
    names = dataset.schema.names
    for name in wanted:
        if name not in names:
            raise InputError(f"{path} has no column {name!r}. It has {listed(names, 20)}.{near_miss(name, names)}")
    return dataset


def read_whole(path: Path, wanted: Collection[str], *, others: bool = False) -> pd.DataFrame:
    """The `wanted` columns in memory, with the `others` if asked for, indexed from 1."""
    dataset = _dataset(path, wanted)
    columns = dataset.schema.names if others else list(wanted)
    require_memory(
        4.0 * dataset.count_rows() * len(columns),
        f"Reading {path} whole",
        "To fit it partition by partition, install the dask extra; leave out --check, --plot and --learn; and write "
        "the formula's levels, knots and centres out, as in C(lab, levels=['a', 'b']).",
    )
    table = dataset.to_table([name for name in columns if not name.startswith("__")]).to_pandas(ignore_metadata=True)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1))


def read_lazily(path: Path, wanted: Collection[str], formula: str) -> Any:
    """A Dask frame; or None without Dask, or if the formula must learn levels, knots or centres from all the rows."""
    dataset = _dataset(path, wanted)
    if find_spec("dask") is None:
        return None
    import dask.dataframe

    frame = dask.dataframe.read_parquet(
        dataset.files, index=False, dataset={"partitioning": "hive"}, parquet_file_extension=None
    )[list(wanted)]
    # Dask makes categories of the numbers in folder names such as year=2020, which Arrow reads as numbers.
    numeric = [name for name in wanted if pyarrow.types.is_integer(dataset.schema.field(name).type)]
    frame = frame.astype({name: "int64" for name in numeric if frame.dtypes[name] == "category"})
    try:
        TableSource(formula, frame._meta, in_pieces=True).build(None)
    except InputError:
        return None
    return frame
