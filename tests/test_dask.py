"""Dask arrays and frames give the fit in memory, on any scheduler."""

import os
import uuid
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._dask import _total
from bayes_wreg._progress import Progress

MODEL = bw.Model(prior_sd=[3.0, 3.0])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    code, (a, b), sd = np.repeat([0, 1, 2], 100), rng.uniform(-1, 1, (2, 300)), rng.uniform(0.2, 1, 300)
    y = a - 2 * b + 0.5 * code + sd * rng.standard_normal(300)
    lab = pd.Categorical.from_codes(code, ["c", "a", "b"])
    return pd.DataFrame({"a": a, "b": b, "y": y, "sd": sd, "lab": lab, "crew": np.where(code, "old", "new")})


@pytest.fixture(scope="module")
def arrays(table):
    return table[["a", "b"]].to_numpy(), table.y.to_numpy(), table.sd.to_numpy()


def assert_same(post, expected, rtol=1e-11):
    assert post.n_rows == expected.n_rows
    assert_allclose(post.summary(), expected.summary(), rtol=rtol)


def counted_frame(table, reads):
    """Twelve partitions of unknown size, some of them empty, that note each time they are read."""
    edges = [0, 0, 1, 40, 40, 90, 100, 150, 200, 201, 250, 300, 300]

    def read(index, _):
        reads.append(index)
        return table.iloc[edges[index] : edges[index + 1]]

    # Dask reuses a frame made from equal arguments, and that one would note its reads in another list.
    return dd.from_map(read, range(12), args=[uuid.uuid4().hex], meta=table[:0])


@pytest.mark.parametrize("chunks", [(300, 2), (7, 1), ((1, 0, 200, 99), 2)])
@pytest.mark.parametrize("wrap", [np.asarray, list, pd.Series, lambda v: da.from_array(v, 41), lambda v: v[:, None]])
def test_arrays_however_they_are_cut(arrays, chunks, wrap):
    X, y, sd = arrays
    post = MODEL.fit(da.from_array(X, chunks), wrap(y), noise_precision=wrap(sd**-2))
    batch = MODEL.fit(X, y, noise_sd=sd)
    assert_same(post, batch)
    assert post.log_evidence == pytest.approx(batch.log_evidence, rel=1e-12)


def test_one_input_a_scalar_noise_and_a_filter(arrays):
    X, y, _ = arrays
    model, lazy_x, lazy_y = bw.Model(basis=bw.basis.Polynomial(2)), da.from_array(X[:, 0], 50), da.from_array(y, 50)
    post = model.fit(lazy_x[lazy_y > 0], lazy_y[lazy_y > 0], noise_sd=np.float64(0.5))
    assert_same(post, model.fit(X[y > 0, 0], y[y > 0], noise_sd=0.5))


@pytest.mark.parametrize("route", ["formula", "formula and series", "series", "arrays", "numpy"])
def test_each_partition_is_read_once(table, arrays, route):
    reads, (X, y, sd) = [], arrays
    frame, formula = counted_frame(table, reads), bw.Model("y ~ 0 + a + b", prior_sd=3)
    if route == "formula":
        post = formula.fit(frame, noise_sd="sd")
    elif route == "formula and series":
        post = formula.fit(frame, noise_var=frame.sd**2)
    elif route == "series":
        post = MODEL.fit(frame[["a", "b"]], frame.y, noise_sd=frame.sd)
    elif route == "arrays":
        block = frame[["a", "b", "y", "sd"]].to_dask_array()
        post = MODEL.fit(block[:, :2], block[:, 2], noise_sd=block[:, 3])
    else:
        post = MODEL.fit(frame[["a", "b"]], y, noise_sd=sd)
    assert Counter(reads) == Counter(range(12))
    assert_same(post, MODEL.fit(X, y, noise_sd=sd))


def test_only_the_columns_used_are_read(table):
    asked = []

    def read(index, columns=None):
        asked.append(columns)
        return table.iloc[index::2][columns or table.columns]

    bw.Model("y ~ a").fit(dd.from_map(read, range(2), meta=table[:0]), noise_sd="sd")
    assert [sorted(columns) for columns in asked] == [["a", "sd", "y"]] * 2


def test_levels_groups_and_learned_scales(table):
    model = bw.Model("y ~ bs(a, knots=[0], lower_bound=-1, upper_bound=1) + lab", noise=bw.Noise(scale=bw.LogFlat()))
    post = model.fit(dd.from_pandas(table, 7), noise_sd="sd", noise_group="crew")
    assert post.noise_groups == ["new", "old"]
    assert_same(post, model.fit(table, noise_sd="sd", noise_group="crew"), rtol=1e-6)


def test_parquet_with_listed_levels(table, tmp_path):
    dd.from_pandas(table, 5).to_parquet(tmp_path)
    model = bw.Model("y ~ a + C(lab, levels=['a', 'b', 'c']) + b:C(crew, levels=['old', 'new'])")
    assert_same(model.fit(dd.read_parquet(tmp_path), noise_sd="sd"), model.fit(table, noise_sd="sd"))


def test_update_keeps_the_first_fits_state_and_summaries_add(table):
    old = bw.Model("y ~ center(a) + crew").fit(table[:150], noise_sd="sd")
    new = dd.from_pandas(table[150:], 4)
    assert_same(old.update(new, noise_sd="sd"), old.update(table[150:], noise_sd="sd"))
    model = bw.Model("y ~ a + lab")
    stats = model.summarize(new, noise_sd="sd") + model.summarize(table[:150], noise_sd="sd")
    assert_same(model.fit(stats), model.fit(table, noise_sd="sd"))


@pytest.mark.parametrize(
    ("model", "noise", "message"),
    [
        (bw.Model("y ~ lab"), {"noise_sd": "sd"}, r"C\(lab, levels="),
        (bw.Model("y ~ crew"), {"noise_sd": "sd"}, r"C\(crew, levels="),
        (bw.Model("y ~ center(a)"), {"noise_sd": "sd"}, "numbers of your own"),
        (bw.Model("y ~ bs(a, df=5)"), {"noise_sd": "sd"}, "knots="),
        (bw.Model("y ~ a", prior_sd=bw.Auto()), {}, "State the prior"),
        (bw.Model("y ~ a"), {"noise_sd": "Sd"}, "Did you mean 'sd'"),
        (bw.Model("y ~ a"), {"noise_cov": np.eye(300)}, "ties rows together"),
        (bw.Model("y ~ a"), {"noise_precision": da.eye(300)}, "ties rows together"),
        (bw.Model("y ~ a"), {"noise_sd": da.ones(3).mean()}, "Compute a single value"),
    ],
)
def test_refusals_come_before_any_reading(table, model, noise, message):
    reads = []
    frame = counted_frame(table, reads)
    with pytest.raises(bw.InputError, match=message):
        model.fit(frame.assign(lab=frame.lab.cat.as_unknown()), **noise)
    assert not reads


def test_rows_that_do_not_match(table, arrays):
    X, y, _ = arrays
    frame = dd.from_pandas(table, 3)
    for lazy_X, other, message in [
        (da.from_array(X, 100), y[:-1], "y has 299 rows, but X has 300"),
        (da.from_array(X, 100), da.ones(301), "y has 301 rows, but X has 300"),
        (frame[["a", "b"]], np.ones(301), "y has 301 rows, but X has 300"),
        (frame[["a", "b"]], y[:-1], "partition 2.*one value for each"),
        (frame[["a", "b"]], dd.from_pandas(table.y, 4), "4 partitions and X has 3"),
        (frame[["a", "b"]], dd.from_pandas(table.y[::-1], 3, sort=False), "different pandas indexes"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            MODEL.fit(lazy_X, other, noise_sd=1)


def test_a_frame_that_was_categorized_and_then_filtered(table):
    frame, kept = dd.from_pandas(table, 6).categorize(["crew"]), table[table.a > 0]
    post = bw.Model("y ~ 0 + a + crew").fit(frame[frame.a > 0], noise_sd=1)
    columns = {"a": kept.a, "crew[new]": kept.crew == "new", "crew[old]": kept.crew == "old"}
    X = np.column_stack([columns[name] for name in post.coef_names])
    assert_allclose(post.coef.mean, np.linalg.lstsq(X, kept.y)[0])


REORDERINGS = {
    "shuffle": lambda frame, method: frame.shuffle("k", shuffle_method=method),
    "sort": lambda frame, method: frame.sort_values("k", shuffle_method=method),
    "merge": lambda frame, method: frame.merge(
        dd.from_pandas(pd.DataFrame({"k": range(20), "w": 1.0}), 3), on="k", shuffle_method=method, broadcast=False
    ),
}


@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_rows_from_separate_runs_of_a_shuffle_are_never_paired(table, reorder):
    model, keyed = bw.Model(), dd.from_pandas(table.assign(k=table.index % 20), 6)
    for frame in (reorder(keyed, "disk"), reorder(keyed, "p2p")):
        for X, y in [(frame[["a"]].values, frame.y.values), (frame[["a"]], frame.y.values), (frame[["a"]], table.y)]:
            with pytest.raises(bw.InputError, match=r"one shuffle.*frame\[\['x'\]\], frame.y") as caught:
                model.fit(X, y, noise_sd=1)
            assert caught.value.argument == "y"
    frame, in_order = reorder(keyed, "disk"), reorder(keyed, "tasks")
    block, kept = frame[["a", "y"]].values, frame.persist()
    for X, y in [
        (frame[["a"]], frame.y),
        (block[:, :1], block[:, 1]),
        (kept[["a"]].values, kept.y.values),
        (in_order[["a"]].values, in_order.y.values),
    ]:
        assert_allclose(model.fit(X, y, noise_sd=1).coef.mean, table.a @ table.y / (table.a @ table.a))


def test_a_doubtful_prior_warns_once_however_many_partitions(table):
    table = table.assign(site=np.arange(len(table)) % 3)
    model = bw.Model("y ~ C(site, levels=[0, 1, 2])", prior_sd={"site": 1.0})
    with pytest.warns(bw.FitWarning, match="differences from the baseline") as caught:
        model.fit(dd.from_pandas(table, 6), noise_sd=100)
    assert len(caught) == 1


def test_an_error_names_its_partition(table):
    gappy, model = table.copy(), bw.Model("y ~ a")
    gappy.loc[207, "y"] = np.nan
    frame = dd.from_pandas(gappy, 6)
    with pytest.raises(bw.InputError, match=r"partition 4 .*'y' has missing values \(NaN\) in row 7 "):
        model.fit(frame, noise_sd="sd")
    with pytest.raises(bw.InputError, match="partition 4 ") as caught:
        bw.Model("y ~ log(a)").fit(dd.from_pandas(table.assign(a=table.index != 207), 6), noise_sd="sd")
    assert (caught.value.argument, caught.value.rows) == ("formula", [7]) and "remove those rows" in caught.value.cure
    options = {"noise_sd": "sd", "missing": "drop"}
    assert repr(model.fit(frame, **options)) == repr(model.fit(gappy, **options))
    with pytest.raises(ZeroDivisionError, match="partition 1 "):
        bw.Model(basis=lambda x: x + 0 / int(x[0] - 5)).fit(da.arange(10, chunks=5), np.ones(10), noise_sd=1)
    with pytest.raises(bw.InputError, match="no rows to fit"):
        model.fit(frame[frame.a > 2], noise_sd="sd")


@pytest.fixture
def bars(monkeypatch):
    """The steps over partitions that were closed, as (done, total, wanted)."""
    closed, close = [], Progress.__exit__

    def note(bar, *_):
        if bar.description == "Partitions":
            closed.append((bar.done, bar.total, bar.wanted))
        close(bar)

    monkeypatch.setattr(Progress, "__exit__", note)
    return closed


def test_the_active_scheduler_runs_a_tree_with_a_bar(arrays, bars, capsys):
    X, y, sd = arrays
    added = []

    def scheduler(graph, keys, **options):
        tasks = dict(graph.__dask_graph__())
        added.extend(len(task.dependencies) for task in tasks.values() if getattr(task, "func", None) is _total)
        return dask.get(tasks, keys, **options)

    with dask.config.set(scheduler=scheduler):
        MODEL.fit(da.from_array(X, 3), y, noise_sd=sd, progress=True)
    assert len(added) == 13 + 2 + 1 and max(added) == 8
    assert bars == [(100, 100, True)]
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker(table, arrays, tmp_path, bars):
    X, y, sd = arrays
    model = bw.Model(basis=lambda X: np.column_stack([X, np.cos(X[:, 0])]))

    def read(block, block_id=None):
        """Once half the partitions have been read, the first worker to see it ends its own process."""
        (tmp_path / f"read-{block_id[0]}-{os.getpid()}").touch()
        if len(list(tmp_path.glob("read-*"))) > 15:
            try:
                (tmp_path / "lost").touch(exist_ok=False)
            except FileExistsError:
                return block
            os._exit(1)
        return block

    status_page = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "workers"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),  # How long a worker waits for the lost one.
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=status_page, **options) as cluster,
        Client(cluster, timeout=60),
    ):
        for nanny in cluster.workers.values():
            nanny.close_gracefully()  # This only tells it not to replace a worker that is lost.
        lazy = da.from_array(X, (10, 2)).map_blocks(read, meta=X[:0])
        post = model.fit(lazy, y, noise_sd=da.from_array(sd, 70), progress=True)
        readers = {path.name.split("-")[2] for path in tmp_path.glob("read-*")}
        assert (tmp_path / "lost").exists() and readers and str(os.getpid()) not in readers
        assert len(cluster.scheduler.workers) == 1
        assert bars == [(30, 30, True)]
        assert post.model is model
        assert_same(post, model.fit(X, y, noise_sd=sd))

        formula, frame = bw.Model("y ~ a + lab"), dd.from_pandas(table, 6)
        assert_same(formula.fit(frame, noise_sd="sd"), formula.fit(table, noise_sd="sd"))
        with pytest.raises(bw.InputError, match=r"partition 4 .*is negative in row 7 "):
            formula.fit(frame, noise_sd=np.where(np.arange(300) == 207, -1.0, 1.0), progress=True)
