"""Whatever carries labels or masks keeps them, in whichever library it comes."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayes_wreg as bw

X = np.column_stack([np.ones(5), np.arange(5.0)])
Y = np.array([1.0, 3, 2, 6, 7])
LINE = [0.8, 1.5]
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def test_a_formula_without_inputs_predicts_one_row():
    assert_allclose(bw.Model("y ~ 1").fit({"y": Y}, noise_sd=1).predict({}).mean, [3.8], strict=True)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_numbered_columns_are_matched_by_number(order, tmp_path):
    frame = pd.DataFrame(X)
    post = bw.Model().fit(frame[order], Y, noise_sd=1)
    post.save(tmp_path / "fit.nc")
    for one in (post, bw.load(tmp_path / "fit.nc"), post.update(frame[order[::-1]], Y, noise_sd=1)):
        for new in (frame, frame[[1, 0]], X[:, order]):
            assert_allclose(one.predict(new).mean, X @ LINE)
    with pytest.raises(bw.InputError, match="lacks the columns '0'"):
        post.predict(frame.set_axis([2, 1], axis=1))


@pytest.mark.parametrize("kind", [bool, int, float])
def test_dummies_in_another_order(kind):
    dummies = pd.get_dummies((X[:, 1] > 1).astype(kind))
    assert_allclose(bw.Model().fit(dummies, Y, noise_sd=1).predict(dummies.iloc[:, ::-1]).mean, [2, 2, 5, 5, 5])


def test_where_one_side_has_no_labels_columns_go_by_position():
    turned, named = pd.DataFrame(X)[[1, 0]], pd.DataFrame(X, columns=["one", "x"])
    for first, new in [(turned.to_numpy(), turned), (pd.DataFrame(X), named), (named, pd.DataFrame(X))]:
        assert_allclose(bw.Model().fit(first, Y, noise_sd=1).predict(new).mean, X @ LINE)


@pytest.mark.parametrize("frame", FRAMES)
def test_frames_of_any_library_as_X(frame):
    post = bw.Model().fit(frame({"one": X[:, 0], "x": X[:, 1]}), pa.array(Y), noise_sd=pl.Series(np.ones(5)))
    assert post.coef_names == ["one", "x"]
    assert_allclose(post.predict(frame({"x": [2.0], "note": ["a"], "one": [1.0]})).mean, [3.8])
    with pytest.raises(bw.InputError, match=r"missing values.* row 1 "):
        post.predict(frame({"one": [1, 1], "x": [2, None]}))


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("time", [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1), datetime.timedelta(1)])
def test_times_are_never_taken_for_numbers(frame, time):
    table = frame({"y": Y, "t": [time + datetime.timedelta(day) for day in range(5)]})
    with pytest.raises(bw.InputError, match=r"X (holds dates|must hold real numbers)"):
        bw.Model().fit(table, Y, noise_sd=1)
    with pytest.raises(bw.InputError, match="holds dates"):
        bw.Model("y ~ t").fit(table, noise_sd=1)


def test_what_arrow_holds_beside_the_values():
    coded = pa.chunked_array([pa.array([1, 3, 2, 6, 7, None]).dictionary_encode()])
    indexed = pa.table(pd.DataFrame({"one": 1, "x": range(6)}, index=[5, 3, 8, 1, 0, 2]))
    assert_allclose(bw.Model().fit(indexed, coded, noise_sd=1, missing="drop").coef.mean, LINE)
    labs = pa.chunked_array([pa.array(chunk).dictionary_encode() for chunk in (["b", "a", None], ["a", "b"])])
    post = bw.Model("y ~ lab").fit(pa.table({"y": Y, "lab": labs}), noise_sd=1, missing="drop")
    assert post.coef_names == ["Intercept", "lab[T.a]"]
    assert_allclose(post.coef.mean, [4, 0.5])
    with pytest.raises(bw.InputError, match="no columns"):
        bw.Model().fit(pa.table({}), Y, noise_sd=1)
    with pytest.raises(bw.InputError, match="its own name"):
        bw.Model().fit(pa.table([Y, Y], names=["x", "x"]), Y, noise_sd=1)


@pytest.mark.parametrize("labels", [[1, 2], [2**60 + 1, 2**60 + 2], [False, True]])
@pytest.mark.parametrize(
    "column",
    [
        pd.array,
        pl.Series,
        pa.array,
        list,
        lambda cells: pd.Series(cells, dtype=object),
        lambda cells: np.ma.array([*cells[:4], cells[0]], mask=[0, 0, 0, 0, 1]),
    ],
)
def test_whole_numbers_with_a_gap_stay_whole(labels, column):
    table = {"y": Y, "k": column([*labels, *labels, None])}
    for given in (table, pl.DataFrame(table)) if column is pl.Series else (table,):
        post = bw.Model("y ~ C(k)").fit(given, noise_sd=1, missing="drop")
        assert post.coef_names == ["Intercept", f"C(k)[T.{labels[1]}]"]
        assert_allclose(post.coef.mean, [1.5, 3])


def test_a_list_of_masked_rows():
    masked = np.ma.array(np.vstack([X, [1, -999]]), mask=np.arange(12) == 11)
    with pytest.raises(bw.InputError, match=r"missing values.* row 5 "):
        bw.Model().fit(list(masked), [*Y, 0], noise_sd=1)
    assert_allclose(bw.Model().fit(tuple(masked), [*Y, 0], noise_sd=1, missing="drop").coef.mean, LINE)


def test_a_list_of_labelled_rows():
    rows = [pd.Series(row, ["one", "x"]) for row in X]
    assert_allclose(bw.Model().fit(rows, Y, noise_sd=1).coef.mean, LINE)
    with pytest.raises(bw.InputError, match="another order"):
        bw.Model().fit([rows[0][::-1], *rows[1:]], Y, noise_sd=1)


def test_the_coordinates_of_data_arrays_must_agree():
    inputs, y = xr.DataArray(X, {"t": range(5)}, ["t", "column"]), xr.DataArray(Y, {"t": range(5)})
    assert_allclose(bw.Model().fit(inputs, y, noise_sd=1).coef.mean, LINE)
    with pytest.raises(bw.InputError, match="indexes"):
        bw.Model().fit(inputs, y[::-1], noise_sd=1)
    with pytest.raises(bw.InputError, match="indexes"):
        bw.Model("y ~ x").fit({"x": inputs[:, 1], "y": y[::-1]}, noise_sd=1)


def test_the_frame_of_a_basis_is_matched_by_name():
    def indicators(x):
        return pd.DataFrame({f"is {level:g}": x == level for level in pd.unique(x)})

    post = bw.Model(basis=indicators).fit([1, 1, 2, 2], Y[:4], noise_sd=1)
    assert_allclose(post.predict([2, 1]).mean, [4, 2])
    with pytest.raises(bw.InputError, match="lacks the columns 'is 1'"):
        post.predict([2, 3])
    with pytest.raises(bw.InputError, match=r"lacks the columns .*'2.0'"):
        bw.Model(basis=pd.get_dummies).fit([1, 1, 2, 2], Y[:4], noise_sd=1).predict([0, 1])


def test_labels_that_only_look_the_same():
    post = bw.Model("y ~ I(town != 'Köln')").fit({"y": Y[:4], "town": ["Ko\u0308ln", "Köln", "A", "B"]}, noise_sd=1)
    assert_allclose(post.coef.mean, [2, 2])
    with pytest.raises(bw.InputError, match="differ only by rounding"):
        bw.Model("y ~ C(dose)").fit({"y": Y[:3], "dose": [0.3, 0.1 + 0.2, 1]}, noise_sd=1)


def test_a_fit_on_arrays_loads_no_table_library():
    program = (
        "import sys, numpy, bayes_wreg; bayes_wreg.Model().fit(numpy.eye(2), [1, 2], noise_sd=1).predict([[1, 2]]).sd;"
        "print({'pandas', 'narwhals', 'pyarrow', 'formulaic'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
