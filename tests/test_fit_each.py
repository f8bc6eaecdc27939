"""`fit_each` gives what separate fits give, and one bad level stops no other."""

import io
import os
import pickle
import signal
import subprocess
import sys
import time

import joblib
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import bayes_wreg as bw
from bayes_wreg._cli import main

RNG = np.random.default_rng(0)
WELLS = ["A1", "A2", "B1", "B2", "C1"]
TABLE = pd.DataFrame({"well": np.tile(WELLS, 12), "x": np.repeat(np.arange(12.0), 5), "sd": RNG.uniform(0.5, 1, 60)})
TABLE["y"] = np.tile(np.arange(5), 12) * TABLE["x"] + RNG.normal(0, TABLE["sd"])
LINE = bw.Model("y ~ x")
SAMPLED = bw.Model("y ~ x", prior_sd=bw.HalfNormal(3), noise=bw.Noise(scale=bw.Auto(), extra_sd=bw.HalfNormal(1)))


def assert_separate(fits, model, **arguments):
    assert list(fits) == WELLS
    summary = fits.summary()
    for well, rows in TABLE.groupby("well"):
        expected = model.fit(rows, **arguments).summary()
        assert_array_equal(summary.loc[well, expected.columns], expected)
        assert_array_equal(fits[well].summary(), expected)


@pytest.mark.parametrize("n_jobs", [1, -1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_numbers_are_those_of_separate_fits(n_jobs):
    arguments = {"noise_sd": "sd", "rng": 3, "draws": 200}
    assert_separate(SAMPLED.fit_each(TABLE, by="well", n_jobs=n_jobs, **arguments), SAMPLED, **arguments)


@pytest.mark.slow
def test_it_runs_on_a_dask_cluster():
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        with joblib.parallel_config(backend="dask"):
            fits = SAMPLED.fit_each(TABLE, by="well", n_jobs=2, noise_sd="sd", rng=3)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
    assert_separate(fits, SAMPLED, noise_sd="sd", rng=3)


def test_a_generator_gives_one_seed_to_all():
    def means(table):
        return SAMPLED.fit_each(table, by="well", noise_sd="sd", rng=np.random.default_rng(1), draws=100)[
            "B2"
        ].coef.mean

    assert_array_equal(means(TABLE), means(TABLE[TABLE["well"] > "B1"]))


@pytest.mark.parametrize("form", [lambda t: t, pl.from_pandas, pa.Table.from_pandas, lambda t: t.to_dict("list")])
@pytest.mark.parametrize(
    "errors",
    [
        {"noise_sd": TABLE["sd"]},
        {"noise_sd": TABLE["sd"].tolist()},
        {"noise_var": "sd**2"},
        {"noise_cov": np.diag(TABLE["sd"] ** 2)},
        {"noise_cov": sparse.diags(TABLE["sd"].to_numpy() ** 2)},
    ],
)
def test_each_level_gets_its_own_rows_of_an_argument(form, errors):
    fits = LINE.fit_each(form(TABLE), by="well", n_jobs=1, **errors)
    rows = TABLE[TABLE["well"] == "B1"]
    assert_allclose(fits["B1"].coef.mean, np.polyfit(rows["x"], rows["y"], 1, w=1 / rows["sd"])[::-1])


def test_a_bad_level_stops_no_other_and_its_rows_are_the_whole_tables():
    table = TABLE.assign(y=TABLE["y"].mask(TABLE.index == 10) + 30 * (TABLE.index == 33))
    fits = pickle.loads(pickle.dumps(LINE.fit_each(table, by="well", noise_sd="sd")))
    assert list(fits) == WELLS[1:] and "A1" not in fits and fits.failed["A1"].rows == [10]
    with pytest.raises(KeyError, match="The fit of 'A1' failed"):
        fits["A1"]

    summary = fits.summary(0.5)
    assert list(summary.columns) == ["mean", "sd", "lower", "upper", "n_rows", "note"]
    assert summary.loc[("A1", ""), :"upper"].isna().all() and "row 10" in summary.loc[("A1", ""), "note"]
    assert "χ²" in summary.loc[("B2", "x"), "note"] and summary.loc[("A2", "x"), "note"] == ""
    assert_allclose(summary.loc["A2", ["lower", "upper"]], fits["A2"].coef.interval(0.5))
    assert all(text in repr(fits) for text in ("1 more failed", "Error for well 'A1'", "Warning for well 'B2': χ²"))
    assert LINE.fit_each(table, by="well", missing="drop").summary().loc[("A1", "x"), "n_rows"] == 11


def test_several_columns_give_tuples_and_labels_stay_text():
    table = TABLE.assign(row="<b>" + TABLE["well"].str[0], column=TABLE["well"].str[1].astype(int))
    fits = LINE.fit_each(table, by=["row", "column"], n_jobs=1)
    assert_array_equal(fits["<b>B", 2].coef.mean, LINE.fit(table[table["well"] == "B2"]).coef.mean)
    assert fits.summary().index.names == ["row", "column", "name"] and "<b>B" not in fits._repr_html_()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (bw.Model("y ~ X"), {}, "needs the column 'X'"),
        (bw.Model("y ~ x", prior_sd={"z": 1}), {}, "'z', which is not in the model"),
        (LINE, {"noise_sd": -1}, "is negative"),
        (LINE, {"method": "fast"}, "method"),
        (LINE, {"noise_sd": np.ones(12)}, "12 values, but the table has 60"),
        (LINE, {"noise_sd": TABLE["sd"][::-1]}, "different pandas indexes"),
        (LINE, {"by": "wel"}, "Did you mean 'well'"),
        (LINE, {"by": TABLE["well"]}, "name of a column"),
        (LINE, {"n_jobs": 0}, "n_jobs"),
        (bw.Model(), {}, "needs a formula"),
    ],
)
def test_a_fault_that_all_share_is_raised(model, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        model.fit_each(TABLE, **{"by": "well", "n_jobs": 1} | arguments)


def test_a_missing_column_is_raised_after_one_fit(monkeypatch):
    calls = []
    fit = bw.Model.fit
    monkeypatch.setattr(bw.Model, "fit", lambda *arguments, **named: calls.append(1) or fit(*arguments, **named))
    with pytest.raises(bw.InputError, match="'err'"):
        LINE.fit_each(TABLE, by="well", n_jobs=1, noise_sd="err")
    assert len(calls) == 1


def test_missing_and_ambiguous_labels_are_refused():
    unlabelled = TABLE.assign(well=TABLE["well"].mask(TABLE.index == 7))
    with pytest.raises(bw.InputError, match="no label in row 7"):
        LINE.fit_each(unlabelled, by="well")
    assert LINE.fit_each(unlabelled, by="well", missing="drop", n_jobs=1)["B1"].n_rows == 11
    with pytest.raises(bw.InputError, match="'b1'"):
        LINE.fit_each(TABLE.assign(well=TABLE["well"].mask(TABLE.index == 7, "b1")), by="well")


def test_the_command_line_writes_the_table(tmp_path, capsys):
    path = tmp_path / "plate.csv"
    table = TABLE.assign(well=TABLE["well"].replace("C1", "=C1"))
    table.to_csv(path, index=False)
    assert main(["fit", str(path), "y ~ x", "--sd", "sd", "--by", "well"]) == 0
    written = pd.read_csv(io.StringIO(capsys.readouterr().out), index_col=[0, 1])
    assert_allclose(written.loc["'=C1", "mean"], LINE.fit(TABLE[TABLE["well"] == "C1"], noise_sd="sd").coef.mean)

    table.assign(y=table["y"].mask(table.index == 10)).to_csv(path, index=False)
    assert main(["fit", str(path), "y ~ x", "--by", "well"]) == 1
    out, err = capsys.readouterr()
    assert "row 11" in out or "row 12" in out
    assert "--drop-missing" in out and "failed for 'A1'" in err
    assert main(["fit", str(path), "y ~ x", "--by", "well", "--json"]) == 2


LONG_RUN = """
import numpy as np, bayes_wreg as bw
rng = np.random.default_rng(0)
table = {"well": np.repeat(np.arange(50_000), 8), "x": rng.normal(size=400_000), "y": rng.normal(size=400_000)}
bw.Model("y ~ x").fit_each(table, by="well", n_jobs=2)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_ctrl_c_stops_it_and_its_workers():
    def listen():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with psutil.Popen([sys.executable, "-c", LONG_RUN], stderr=subprocess.PIPE, text=True, preexec_fn=listen) as run:
        while sum(child.cpu_times().user > 2 for child in run.children()) < 2:
            assert run.poll() is None
            time.sleep(0.2)
        children = run.children(recursive=True)
        run.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in run.communicate(timeout=60)[1]
    alive = psutil.wait_procs(children, timeout=30)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_a_precision_that_ties_the_levels_is_refused(form):
    table = {"well": list("AABB"), "y": [1.0, 1.2, 2.0, 2.1]}
    covariance = 0.04 * np.eye(4) + 1
    with pytest.raises(bw.InputError, match=r"noise_precision ties rows 0, 1, 2, 3 .*noise_cov"):
        bw.Model("y ~ 1").fit_each(table, by="well", noise_precision=form(np.linalg.inv(covariance)))

    within = np.linalg.inv(covariance * np.kron(np.eye(2), np.ones((2, 2))))
    for errors in ({"noise_cov": covariance}, {"noise_precision": within}):
        assert_allclose(bw.Model("y ~ 1").fit_each(table, by="well", **errors)["A"].coef.sd, np.sqrt(1.02))
