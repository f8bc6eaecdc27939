"""Parquet gives the answer of the same table in memory, in pieces wherever summaries suffice."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._cli import parquet


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr(parquet, "PIECE", 7)
    monkeypatch.delattr(parquet, "read_whole")


def assert_same(result, post, rtol=1e-9):
    assert result.status == 0, result.err
    assert (list(result.json()["coef"]), result.json()["n_rows"]) == (post.coef_names, post.n_rows)
    found = [[entry["mean"], entry["sd"]] for entry in result.json()["coef"].values()]
    assert_allclose(found, np.column_stack([post.coef.mean, post.coef.sd]), rtol=rtol)


@pytest.mark.parametrize("name", ["run[1].parquet", "run*.parquet", "run?/a.parquet"])
def test_a_path_is_never_a_pattern(run, table, tmp_path, name):
    for path, shift in ((name, 0), ("run1.parquet", 100), ("run1/a.parquet", 100)):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        table.assign(y=table["y"] + shift).to_parquet(tmp_path / path)
    result = run("fit", tmp_path / name.partition("/")[0], "y ~ x", "--sd", "sd", "--json")
    assert_same(result, bw.Model("y ~ x").fit(table, noise_sd="sd"))


@pytest.mark.parametrize("formula", ["y ~ k", "y ~ center(k)", "y ~ C(k)"])
@pytest.mark.parametrize("keys", [[0.5, 2.5, 10.5], [-1, 2, 10], [1, 2**32, 2**33]])
def test_numbers_in_folder_names(run, table, tmp_path, formula, keys):
    table = table.assign(k=keys * 8)
    table.to_parquet(tmp_path / "folder", partition_cols=["k"])
    result = run("fit", tmp_path / "folder", formula, "--sd", "sd", "--json")
    assert_same(result, bw.Model(formula).fit(table, noise_sd="sd"))


def test_labels_in_folder_names_stay_apart(run, table, tmp_path):
    table = table.assign(k=["1.1", "1.10", "1.2"] * 8)
    table.to_parquet(tmp_path / "folder", partition_cols=["k"])
    result = run("fit", tmp_path / "folder", "y ~ C(k)", "--sd", "sd", "--json")
    assert_same(result, bw.Model("y ~ C(k)").fit(table, noise_sd="sd"))


@pytest.mark.parametrize("noise", [{}, {"sd": 0.5}, {"sd": "sd"}, {"precision": "w"}, {"sd": "sd", "group": "half"}])
def test_a_learned_scale_streams(run, table, tmp_path, monkeypatch, noise):
    table = table.assign(w=np.arange(24.0), half=["a", "b"] * 12, x=table["x"].mask(table.index == 3))
    table.to_parquet(tmp_path / "a.parquet", row_group_size=5)
    monkeypatch.delattr(parquet, "read_whole")
    flags = [f"--{name}={value}" for name, value in noise.items()]
    result = run(
        "fit", tmp_path / "a.parquet", "log(y + 5) ~ x", *flags, "--learn", "scale", "--drop-missing", "--json"
    )
    model = bw.Model("log(y + 5) ~ x", noise=bw.Noise(scale=bw.Auto()))
    assert_same(
        result, model.fit(table, **{f"noise_{name}": value for name, value in noise.items()}, missing="drop"), 1e-7
    )


def test_many_pieces_learn_the_same_scale(run, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": np.linspace(0, 10, 5000), "sd": rng.uniform(0.5, 2, 5000)})
    table["y"] = 1e6 + table["x"] + rng.normal(0, 3 * table["sd"]) + 1e4 * (table.index == 1234)
    table.to_parquet(tmp_path / "a.parquet", row_group_size=300)
    monkeypatch.setattr(parquet, "PIECE", 1000)
    monkeypatch.delattr(parquet, "read_whole")
    result = run("fit", tmp_path / "a.parquet", "y ~ x", "--sd", "sd", "--learn", "scale", "--json")
    assert_same(result, bw.Model("y ~ x", noise=bw.Noise(scale=bw.Auto())).fit(table, noise_sd="sd"), 1e-5)


@pytest.mark.parametrize("flags", [[], ["--learn", "scale"]])
def test_rows_are_numbered_through_the_pieces(run, table, tmp_path, in_pieces, flags):
    table.assign(y=(table["y"] + 5).mask(table.index == 19, -5)).to_parquet(tmp_path / "a.parquet")
    assert "data row 20 " in run("fit", tmp_path / "a.parquet", "log(y) ~ x", "--sd", "sd", *flags).err


@pytest.mark.parametrize("formula", ["y ~ x + lab", "y ~ x + C(lab, levels=['Köln', 'Oslo'])"])
def test_case_and_codes_for_missing_values(run, table, tmp_path, monkeypatch, formula):
    monkeypatch.setattr(parquet, "PIECE", 7)
    coded = table.assign(y=table["y"].mask(table.index == 3, -999), lab=table["lab"].astype("category"))
    coded.rename(columns=str.upper).to_parquet(tmp_path / "a.parquet")
    flags = ("--na", "-999", "--na", "Rome", "--drop-missing", "--json")
    kept = table.drop(3).query("lab != 'Rome'")
    assert_same(
        run("fit", tmp_path / "a.parquet", formula, "--sd", "sd", *flags), bw.Model(formula).fit(kept, noise_sd="sd")
    )
