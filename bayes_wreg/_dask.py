"""Summaries of Dask arrays and frames: one task per partition, added in a tree on the active scheduler."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any, Protocol

import dask
import numpy as np
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from bayes_wreg._common import slices
from bayes_wreg._data.noise import SPELLINGS
from bayes_wreg._data.records import Source, is_lazy
from bayes_wreg._errors import Argument, InputError, quietly
from bayes_wreg._progress import Progress

_FAN_IN = 8
_SHUFFLE = re.compile("diskshuffle|shuffle-transfer|hash-join-transfer")
"""The tasks of Dask's shuffles on disk and between workers, which leave rows in the order in which they arrive."""


class Summarize(Protocol):
    """Makes `SufficientStats` of a piece in memory."""

    def __call__(self, X: Any, y: Any, noise: dict[str, Any]) -> Any: ...

    def source(self, X: Any, y: Any) -> Source: ...


def summarize_partitions(summarize: Summarize, X: Any, y: Any, noise: dict[str, Any], progress: bool | None) -> Any:
    """What `summarize` gives for all the rows of a Dask array or frame. Each partition is read once."""
    given = {"X": X, "y": y, **noise}
    per_row = {name: value for name, value in given.items() if _is_per_row(name, value)}
    common = {name: value for name, value in given.items() if name not in per_row}
    _require_partitionable(per_row)
    used = _rehearse(summarize, {**common, **{name: _no_rows(value) for name, value in per_row.items()}})
    if used is not None and sum(map(is_lazy, given.values())) == 1:
        # Dask pushes the choice of columns into the reader. Beside other collections that would read the source twice.
        with suppress(ValueError):  # It fails to do so after `categorize`. All the columns are then read.
            per_row["X"] = X[used].simplify()

    graph = _Graph()
    work = partial(_summarize_partition, summarize)
    leaves = [graph.add(work, index, **common, **piece) for index, piece in enumerate(_split(per_row, graph))]
    level = leaves
    while len(level) > 1:
        level = [graph.add(_total, *level[part]) for part in slices(len(level), _FAN_IN)]
    stats = _compute(graph.result(level[0]), [leaf.key for leaf in leaves], progress)

    for name, value in per_row.items():
        if not is_lazy(value):
            _require_length(name, len(value), stats._n_given)
    return stats


class _Graph:
    """Tasks in one layer over the collections that they read. `dask.delayed` would cull the whole graph for each."""

    def __init__(self) -> None:
        self.name = f"summarize-{uuid.uuid4().hex}"
        self.tasks: dict[Any, Any] = {}
        self.sources: list[Any] = []

    def add(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        key = (self.name, len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments, **named)
        return TaskRef(key)

    def read(self, collection: Any) -> list[Any]:
        """The partitions, in order. Left unoptimised, collections from one source share its tasks."""
        delayed = collection.to_delayed(optimize_graph=False)
        partitions = list(delayed.flat) if _is_array(collection) else delayed
        self.sources.append(partitions[0])  # Each holds the graph of all.
        return [TaskRef(partition.key) for partition in partitions]

    def last_shuffles(self) -> set[str]:
        """The names of the shuffles behind the collection that was read last."""
        names = {key[0] for key in self.sources[-1].dask if isinstance(key, tuple)}
        return set(filter(_SHUFFLE.search, names))

    def result(self, task: Any) -> Any:
        return Delayed(task.key, HighLevelGraph.from_collections(self.name, self.tasks, self.sources), layer=self.name)


def _is_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")


def _is_per_row(name: str, value: Any) -> bool:
    if is_lazy(value):
        if not hasattr(type(value), "ndim") or value.ndim == 0:
            raise InputError(
                Argument(name),
                f" must be a Dask array or frame with a row per measurement, not {type(value).__name__}.",
                cure="Compute a single value first; for delayed pieces, use dask.dataframe.from_delayed.",
            )
        return True
    if name == "noise_covariates" and isinstance(value, list | tuple) and all(isinstance(v, str) for v in value):
        return False
    return isinstance(value, list | tuple | range) or len(getattr(value, "shape", ())) > 0


def _require_partitionable(per_row: dict[str, Any]) -> None:
    for name in per_row.keys() & SPELLINGS:
        value = per_row[name]
        if name == "noise_cov" or (value.shape if is_lazy(value) else np.shape(value))[1:] not in ((), (1,)):
            raise InputError(
                "A full matrix as ",
                Argument(name),
                " ties rows together, so they cannot be fitted partition by partition.",
                cure="Give one error per row, or fit all the rows in memory.",
            )


def _require_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        fault = f" has {length:,} rows, but X has {n_rows:,}."
        raise InputError(Argument(name), fault, cure="Check that both come from the same rows.")


def _rows(value: Any, start: int, stop: int) -> Any:
    return getattr(value, "iloc", value)[start:stop]


def _no_rows(value: Any) -> Any:
    """An empty piece with the columns and types of `value`."""
    if not is_lazy(value):
        return _rows(value, 0, 0)
    return np.empty((0, *value.shape[1:]), value.dtype) if _is_array(value) else value._meta


def _rehearse(summarize: Summarize, empty: dict[str, Any]) -> list[Any] | None:
    """Raise what is wrong whatever the rows hold, before any is read. Returns the columns that a formula's fit uses.

    Only here does an unknown categorical show: each partition's own type lists the labels that it happens to have.
    """
    X, y = empty.pop("X"), empty.pop("y")
    summarize(X, y, empty)
    source: Any = summarize.source(X, y)
    if not hasattr(source, "columns"):
        return None
    from bayes_wreg._data.stated_errors import columns_read
    from bayes_wreg._data.tables import _key

    source.build(None)
    texts = [text for value in empty.values() for text in (value if isinstance(value, list | tuple) else [value])]
    noise_columns = [name for text in texts if isinstance(text, str) for name in columns_read(text, X.columns)]
    wanted = {_key(name) for name in (*source.columns, *noise_columns)}
    return [column for column in X.columns if _key(column) in wanted]


def _row_chunks(value: Any) -> tuple[int, ...] | None:
    """The number of rows in each partition, where Dask knows them."""
    return value.chunks[0] if _is_array(value) and not np.isnan(value.shape[0]) else None


def _whole_rows(value: Any, chunks: tuple[int, ...] | None) -> Any:
    """A collection whose partitions hold whole rows, cut as `chunks` where it can be."""
    if not _is_array(value):
        return value
    rows = {0: chunks} if chunks and _row_chunks(value) else {}
    return value.rechunk({**rows, **dict.fromkeys(range(1, value.ndim), -1)})


def _split(per_row: dict[str, Any], graph: _Graph) -> list[dict[str, Any]]:
    """For each partition of X, the same rows of every argument."""
    chunks = _row_chunks(per_row["X"])
    columns: dict[str, list[Any]] = {}
    shuffles: dict[str, set[str]] = {}
    for name, value in per_row.items():
        if chunks and (not is_lazy(value) or _row_chunks(value)):
            _require_length(name, len(value), sum(chunks))
        if is_lazy(value):
            columns[name] = graph.read(_whole_rows(value, chunks))
        elif chunks:
            columns[name] = [_rows(value, *edge) for edge in pairwise(accumulate(chunks, initial=0))]
        else:  # The sizes are found as the partitions are read.
            whole = graph.add(partial(_rows, value, 0, len(value)))
            stops = accumulate((graph.add(len, part) for part in columns["X"]), partial(graph.add, add), initial=0)
            columns[name] = [graph.add(_rows, whole, *edge) for edge in pairwise(stops)]
        shuffles[name] = graph.last_shuffles() if is_lazy(value) and len(per_row) > 1 else set()
        if shuffles[name] != shuffles["X"]:
            raise InputError(
                Argument(name),
                " and X do not come out of one shuffle. Each run of a shuffle, merge or sort may order the rows "
                "anew, so they cannot be paired.",
                cure="Pass the frame's own columns, as in fit(frame[['x']], frame.y), or call frame.persist() first.",
            )
        if len(columns[name]) != len(columns["X"]):
            raise InputError(
                Argument(name),
                f" has {len(columns[name])} partitions and X has {len(columns['X'])}, and their sizes are "
                "unknown, so their rows cannot be matched.",
                cure="Take both from one frame, or make the sizes known with compute_chunk_sizes() or "
                "to_dask_array(lengths=True).",
            )
    return [dict(zip(columns, piece, strict=True)) for piece in zip(*columns.values(), strict=True)]


def _summarize_partition(summarize: Summarize, index: int, X: Any, y: Any, **noise: Any) -> Any:
    if np.shape(noise["noise_precision"]) == (1, 1):  # The last row of a column, not a full matrix.
        noise["noise_precision"] = np.ravel(noise["noise_precision"])
    where = f"In partition {index} (counting from 0; rows are counted within it)"
    try:
        with quietly():  # The rehearsal has given the warnings, which are about the model.
            return summarize(X, y, noise)
    except InputError as error:
        raise InputError(f"{where}: ", *error._fault, cure=error._cure, argument=error.argument) from None
    except Exception as error:
        error.add_note(f"{where}.")
        raise


def _total(*pieces: Any) -> Any:
    return reduce(add, pieces)


def _compute(total: Any, leaves: list[Any], progress: bool | None) -> Any:
    """Compute `total`, with a bar that counts the tasks whose keys are `leaves`."""
    with Progress("Partitions", progress, len(leaves)) as bar:
        if not bar.wanted:
            return total.compute()
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        if client is None:
            keys = set(leaves)
            with Callback(posttask=lambda key, *_: bar.advance(key in keys)):
                return total.compute()
        from distributed import as_completed

        result, *futures = client.get(total.dask, [total.key, *leaves], sync=False)
        finished = as_completed(futures, loop=client.loop)
        del futures  # The cluster frees a summary once nothing here refers to it.
        for future in finished:
            if future.status == "error":
                break
            bar.advance()
        return result.result()
