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
"""Each task of the tree adds up this many summaries."""

_SHUFFLE = re.compile("diskshuffle|shuffle-transfer|hash-join-transfer")
"""The tasks of Dask's shuffles on disk and between workers, which leave rows in the order in which they arrive."""


class Summarize(Protocol):
    """Makes `SufficientStats` of a piece in memory."""

    def __call__(self, X: Any, y: Any, noise: dict[str, Any]) -> Any: ...

    def source(self, X: Any, y: Any) -> Source: ...


def summarize_partitions(summarize: Summarize, X: Any, y: Any, noise: dict[str, Any], progress: bool | None) -> Any:
    """What `summarize` gives for all the rows of a Dask array or frame. Each partition is read once."""
    arguments = {"X": X, "y": y, **noise}
    per_row = {name: value for name, value in arguments.items() if _is_per_row(name, value)}
    common = {name: value for name, value in arguments.items() if name not in per_row}
    _require_partitionable(per_row)

    no_rows = {name: _no_rows(value) for name, value in per_row.items()}
    used_columns = _dry_run(summarize, **common, **no_rows)
    n_collections = sum(map(is_lazy, arguments.values()))
    if used_columns is not None and n_collections == 1:
        # Dask pushes the choice of columns into the reader. Beside other collections that would read the source twice.
        with suppress(ValueError):  # It fails to do so after `categorize`. All the columns are then read.
            per_row["X"] = X[used_columns].simplify()

    graph = _Graph()
    work = partial(_summarize_partition, summarize)
    leaves = [graph.add(work, index, **common, **piece) for index, piece in enumerate(_split(per_row, graph))]
    totals = leaves
    while len(totals) > 1:
        totals = [graph.add(_total, *totals[part]) for part in slices(len(totals), _FAN_IN)]
    stats = _compute(graph.result(totals[0]), [leaf.key for leaf in leaves], progress)

    # A frame's length is known only now that it has been read.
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
        """Add a call to the graph, and give a reference that later tasks can take as an argument."""
        key = (self.name, len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments, **named)
        return TaskRef(key)

    def read(self, collection: Any) -> list[Any]:
        """References to a collection's partitions, in order."""
        # Left unoptimised, collections that come from one source share its tasks, so it is read once.
        delayed = collection.to_delayed(optimize_graph=False)
        partitions = list(delayed.flat) if _is_array(collection) else delayed
        self.sources.append(partitions[0])  # Each holds the graph of all.
        return [TaskRef(partition.key) for partition in partitions]

    def last_shuffles(self) -> set[str]:
        """The names of the shuffles behind the collection that was read last."""
        names = {key[0] for key in self.sources[-1].dask if isinstance(key, tuple)}
        return set(filter(_SHUFFLE.search, names))

    def result(self, task: Any) -> Any:
        """The value of one task, as something that Dask can compute."""
        graph = HighLevelGraph.from_collections(self.name, self.tasks, self.sources)
        return Delayed(task.key, graph, layer=self.name)


def _is_array(collection: Any) -> bool:
    """Whether a Dask collection is an array. The type is asked, since a frame may have a column called "chunks"."""
    return hasattr(type(collection), "chunks")


def _is_per_row(name: str, value: Any) -> bool:
    """Whether an argument has an entry for each row, as against one number or the name of a column."""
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
    """Refuse errors that are stated as a matrix."""
    for name in per_row.keys() & SPELLINGS:
        value = per_row[name]
        shape = value.shape if is_lazy(value) else np.shape(value)
        is_one_column = shape[1:] in ((), (1,))
        if name == "noise_cov" or not is_one_column:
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


def _dry_run(summarize: Summarize, X: Any, y: Any, **noise: Any) -> list[Any] | None:
    """Summarise a piece with no rows, so that a fault in the model or the columns is raised before any row is read.

    Only here does an unknown categorical show: each partition's own type lists the labels that it happens to have.
    Returns the columns of X that a formula and the noise use, or None if there is no formula.
    """
    summarize(X, y, noise)
    source: Any = summarize.source(X, y)
    if not hasattr(source, "columns"):
        return None

    from bayes_wreg._data.stated_errors import columns_read
    from bayes_wreg._data.tables import column_key

    source.build(None)
    names = list(source.columns)
    for value in noise.values():
        for entry in value if isinstance(value, list | tuple) else [value]:
            if isinstance(entry, str):
                names += columns_read(entry, X.columns)
    wanted = {column_key(name) for name in names}
    return [column for column in X.columns if column_key(column) in wanted]


def _row_chunks(value: Any) -> tuple[int, ...] | None:
    """The number of rows in each partition, where Dask knows them."""
    return value.chunks[0] if _is_array(value) and not np.isnan(value.shape[0]) else None


def _whole_rows(value: Any, chunks: tuple[int, ...] | None) -> Any:
    """A collection whose partitions hold whole rows, and as many as `chunks` says if its own sizes are known."""
    if not _is_array(value):
        return value
    cuts: dict[int, Any] = dict.fromkeys(range(1, value.ndim), -1)  # To Dask, −1 is the whole axis.
    if chunks and _row_chunks(value):
        cuts[0] = chunks
    return value.rechunk(cuts)


def _split(per_row: dict[str, Any], graph: _Graph) -> list[dict[str, Any]]:
    """For each partition of X, the same rows of every argument. X must be the first of them."""
    chunks = _row_chunks(per_row["X"])
    partitions: dict[str, list[Any]] = {}
    shuffles: dict[str, set[str]] = {}
    for name, value in per_row.items():
        if chunks and (not is_lazy(value) or _row_chunks(value)):
            _require_length(name, len(value), sum(chunks))

        if is_lazy(value):
            partitions[name] = graph.read(_whole_rows(value, chunks))
        elif chunks:
            partitions[name] = [_rows(value, start, stop) for start, stop in pairwise(accumulate(chunks, initial=0))]
        else:
            partitions[name] = _cut_like(value, partitions["X"], graph)

        shuffles[name] = graph.last_shuffles() if is_lazy(value) and len(per_row) > 1 else set()
        _require_same_shuffles(name, shuffles[name], shuffles["X"])
        _require_as_many_partitions(name, len(partitions[name]), len(partitions["X"]))
    return [dict(zip(partitions, piece, strict=True)) for piece in zip(*partitions.values(), strict=True)]


def _cut_like(value: Any, partitions: list[Any], graph: _Graph) -> list[Any]:
    """Tasks that cut an argument in memory to match `partitions`, whose sizes are found only as they are read."""
    whole = graph.add(partial(_rows, value, 0, len(value)))
    pieces = []
    start: Any = 0
    for partition in partitions:
        stop = graph.add(add, start, graph.add(len, partition))
        pieces.append(graph.add(_rows, whole, start, stop))
        start = stop
    return pieces


def _require_same_shuffles(name: str, shuffles: set[str], shuffles_of_X: set[str]) -> None:
    if shuffles != shuffles_of_X:
        raise InputError(
            Argument(name),
            " and X do not come out of one shuffle. Each run of a shuffle, merge or sort may order the rows "
            "anew, so they cannot be paired.",
            cure="Pass the frame's own columns, as in fit(frame[['x']], frame.y), or call frame.persist() first.",
        )


def _require_as_many_partitions(name: str, n_partitions: int, n_partitions_of_X: int) -> None:
    if n_partitions != n_partitions_of_X:
        raise InputError(
            Argument(name),
            f" has {n_partitions} partitions and X has {n_partitions_of_X}, and their sizes are "
            "unknown, so their rows cannot be matched.",
            cure="Take both from one frame, or make the sizes known with compute_chunk_sizes() or "
            "to_dask_array(lengths=True).",
        )


def _summarize_partition(summarize: Summarize, index: int, X: Any, y: Any, **noise: Any) -> Any:
    """The task that summarises one partition. An error from it says which partition that was."""
    if np.shape(noise["noise_precision"]) == (1, 1):  # The last row of a column, not a full matrix.
        noise["noise_precision"] = np.ravel(noise["noise_precision"])
    where = f"In partition {index} (counting from 0; rows are counted within it)"
    try:
        with quietly():  # The dry run has given the warnings, which are about the model.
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
        client = getattr(dask.base.get_scheduler(), "__self__", None)  # A cluster's scheduler is its client's `get`.
        if client is None:
            return _compute_locally(total, set(leaves), bar)
        return _compute_on_cluster(client, total, leaves, bar)


def _compute_locally(total: Any, leaves: set[Any], bar: Progress) -> Any:
    def after_task(key: Any, *_: Any) -> None:
        if key in leaves:
            bar.advance()

    with Callback(posttask=after_task):
        return total.compute()


def _compute_on_cluster(client: Any, total: Any, leaves: list[Any], bar: Progress) -> Any:
    from distributed import as_completed

    result, *futures = client.get(total.dask, [total.key, *leaves], sync=False)
    finished = as_completed(futures, loop=client.loop)
    del futures  # The cluster frees a summary once nothing here refers to it.
    for future in finished:
        if future.status == "error":
            break
        bar.advance()
    return result.result()
