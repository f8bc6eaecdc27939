"""Parquet's types and folder names do not change the numbers."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

FIVE = pd.DataFrame({"x": [0.0, 1, 2, 3, 4], "y": [1.0, 3, 2, 6, 7]})


def means(result):
    assert result.status == 0, result.err
    return [row["mean"] for row in result.json()["coef"].values()]


@pytest.mark.parametrize(("kind", "code"), [(np.float32, "-99.9"), (Decimal, "-99.9"), (Decimal, "-999")])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ center(x)"])
def test_a_code_in_any_type(run, tmp_path, kind, code, formula):
    y = [kind(text) for text in ("1", "3", "2", "6", "7", code)]
    pd.DataFrame({"x": range(6), "y": y}).to_parquet(tmp_path / "a.parquet")
    arguments = ("fit", tmp_path / "a.parquet", formula, "--sd", 1, "--json")
    assert f"--na {code} --drop-missing" in run(*arguments).err
    assert_allclose(means(run(*arguments, "--na", code, "--drop-missing"))[1], 1.5)


@pytest.mark.parametrize("first_type", ["float32", "int32"])
def test_types_are_promoted_across_files(run, tmp_path, first_type):
    table = pd.DataFrame({"t": 2459000 + np.array([0, 1, 0.1, 0.35, 0.6]), "y": FIVE["y"]})
    table[:2].astype({"t": first_type}).assign(note=1).to_parquet(tmp_path / "a.parquet")
    table[2:].assign(note="text").to_parquet(tmp_path / "b.parquet")
    result = run("fit", tmp_path, "y ~ I(t - 2459000)", "--sd", 1, "--json")
    assert_allclose(means(result), np.polyfit(table["t"] - 2459000, table["y"], 1)[::-1])

    result = run("fit", tmp_path, "y ~ note", "--sd", 1)
    assert result.status == 2 and "'note' holds" in result.err and "b.parquet" in result.err


@pytest.mark.parametrize("path", ["", "lab=all", "lab=all/d.parquet"])
def test_a_files_own_column_wins_over_its_folder(run, tmp_path, path):
    (tmp_path / "lab=all").mkdir()
    FIVE.assign(lab=list("aaabb")).to_parquet(tmp_path / "lab=all" / "d.parquet")
    assert_allclose(means(run("fit", tmp_path / path, "y ~ 0 + lab", "--sd", 1, "--json")), [2, 6.5])


@pytest.mark.parametrize("labels", [list("aaabb"), [1, 1, 1, 2, 2]])
def test_folders_written_by_polars(run, tmp_path, labels):
    pl.from_pandas(FIVE.assign(lab=labels)).write_parquet(tmp_path / "folder", partition_by="lab")
    assert_allclose(means(run("fit", tmp_path / "folder", "y ~ 0 + C(lab)", "--sd", 1, "--json")), [2, 6.5])


def test_predict_passes_on_columns_of_any_type(run, tmp_path):
    unused = {"blob": [b"\xff\x00", None, b"a", b"b", b"c"], "list": [[1, 2]] * 5, "price": Decimal("1.10")}
    FIVE.assign(**unused).to_parquet(tmp_path / "a.parquet")
    run("fit", tmp_path / "a.parquet", "y ~ x", "--sd", 1, "--save", tmp_path / "a.nc")
    result = run("predict", tmp_path / "a.nc", tmp_path / "a.parquet", "--na", -999)
    written = pd.read_csv(io.StringIO(result.out), dtype={"blob": str, "price": str}, keep_default_na=False)
    assert_allclose(written["mean"], 0.8 + 1.5 * FIVE["x"])
    assert (list(written["blob"]), written["price"][0]) == (["ff00", "", "61", "62", "63"], "1.10")
