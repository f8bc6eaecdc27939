"""A stated error may be a row-by-row expression of columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._data.stated_errors import columns_read

x = np.arange(6.0)
y = np.array([1.0, 3, 2, 6, 7, 8])
stat = np.array([0.3, 0.5, 1.2, 0.8, 0.2, 0.6])
sys = np.array([0.4, 1.2, 0.5, 0.6, 0.1, 0.9])
sd = np.sqrt(stat**2 + sys**2)
TABLE = pd.DataFrame({"x": x, "y": y, "stat": stat, "sys": sys})
MODEL = bw.Model("y ~ x")
BOTH = "hypot(stat, sys)"


def line(sd, rows=slice(None), y=y):
    return np.polyfit(x[rows], y[rows], 1, w=1 / sd[rows])[::-1]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize(
    "noise", [{"noise_sd": BOTH}, {"noise_var": "stat**2 + sys**2"}, {"noise_precision": "1 / (stat**2 + `sys`**2)"}]
)
def test_each_spelling_takes_an_expression(frame, noise):
    assert_allclose(MODEL.fit(frame(TABLE.to_dict("list")), **noise).coef.mean, line(sd))


def test_an_expression_may_read_the_response():
    post = bw.Model("log(y) ~ x").fit(TABLE, noise_sd="stat / y")
    assert_allclose(post.coef.mean, line(stat / y, y=np.log(y)))


def test_a_column_of_that_name_comes_first():
    assert_allclose(MODEL.fit(TABLE.assign(**{"stat/sys": sd}), noise_sd="stat/sys").coef.mean, line(sd))
    assert columns_read("stat/sys", ["stat/sys"]) == ["stat/sys"]
    assert columns_read("stat/sys", ["stat"]) == ["stat", "sys"]
    assert columns_read("sd (mg)") == ["sd (mg)"]


def test_updates_summaries_and_equations():
    updated = MODEL.fit(TABLE[:3], noise_sd=BOTH).update(TABLE[3:], noise_sd=BOTH)
    summed = MODEL.fit(MODEL.summarize(TABLE[:3], noise_sd=BOTH) + MODEL.summarize(TABLE[3:], noise_sd=BOTH))
    equation = bw.Model("y = a + b * x").fit(TABLE, noise_sd=BOTH)
    for post in (updated, summed, equation):
        assert_allclose(post.coef.mean, line(sd))


def test_dask_reads_only_the_columns_used():
    requests = []

    def read(start, columns=None):
        requests.append(columns)
        table = TABLE.assign(unused=0.0)[start : start + 3]
        return table[columns or table.columns]

    frame = dd.from_map(read, [0, 3], meta=read(0)[:0])
    requests.clear()
    assert_allclose(MODEL.fit(frame, noise_sd=BOTH).coef.mean, line(sd))
    assert [sorted(columns) for columns in requests] == [["stat", "sys", "x", "y"]] * 2


def test_predictions_and_the_export_of_a_saved_fit(tmp_path):
    MODEL.fit(TABLE, noise_sd=BOTH).save(tmp_path / "fit.nc")
    post = bw.load(tmp_path / "fit.nc")
    new = {"x": [1.0], "stat": [30.0], "sys": [40.0]}
    assert_allclose(post.predict_observed(new, noise_sd=BOTH).sd, np.hypot(post.predict(new).sd, 50))

    def exported(table):
        return post.to_datatree(predictions=table, groups=["posterior"], rng=0)["predictions"]

    assert float(exported(new)["y"].std()) == pytest.approx(50, rel=0.06)
    assert "y" not in exported({"x": [1.0], "stat": [30.0]})
    with pytest.raises(bw.InputError, match="missing values"):
        exported({**new, "sys": [np.nan]})


def test_to_pymc():
    assert_allclose(MODEL.to_pymc(TABLE, noise_sd=BOTH)["noise_sd"].get_value(), sd)


def test_errors_in_x():
    def fit(input_sd):
        return MODEL.fit(TABLE, noise_sd=1, input_sd={"x": input_sd}, rng=0, draws=100).coef.mean

    assert_allclose(fit("stat / 4"), fit(stat / 4))


def test_missing_and_infinite_values_count_as_in_a_column():
    table = TABLE.assign(sys=[np.nan, *sys[1:]], stat=[np.inf, np.inf, *stat[2:]])
    with pytest.raises(bw.InputError, match=r"noise_sd \(expression .* missing") as caught:
        MODEL.fit(table, noise_sd=BOTH)
    assert caught.value.rows == [0]
    assert_allclose(MODEL.fit(table, noise_sd=BOTH, missing="drop").coef.mean, line(sd, slice(2, None)))


@pytest.mark.parametrize(
    ("text", "message", "rows"),
    [
        ("stat / x", "NaN or infinite", [0]),
        ("sqrt(stat - 0.25)", "NaN or infinite", [4]),
        ("stat - 0.25", "is negative", [4]),
        ("hypot(stat, syst)", "needs 'syst'. Did you mean 'sys'", []),
        ("stats", "needs the column 'stats'.*Did you mean 'stat'", []),
        ("stat (mg)", "which the table lacks", []),
        ("stat - stat.mean()", "cannot hold", []),
    ],
)
def test_faults_are_refused_also_where_missing_rows_are_dropped(text, message, rows):
    with pytest.raises(bw.InputError, match=message) as caught:
        MODEL.fit(TABLE, noise_sd=text, missing="drop")
    assert caught.value.argument == "noise_sd"
    assert caught.value.rows == rows


def test_a_row_that_is_dropped_anyway_needs_no_error():
    post = MODEL.fit(TABLE.assign(y=[np.nan, *y[1:]]), noise_sd="stat / x", missing="drop")
    assert_allclose(post.coef.mean, np.polyfit(x[1:], y[1:], 1, w=x[1:] / stat[1:])[::-1])
