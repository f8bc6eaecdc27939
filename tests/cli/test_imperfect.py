"""`--input-sd` and `--limits` give the fits of `input_sd`, `below` and `above`."""

import numpy as np
import pytest

import bayes_wreg as bw

LIMITS = "x;y;sd\n1;<2,5;0,5\n2;≤ 2,5;0,5\n3;3,1;0,5\n4;3,9;0,5\n5;5,2;0,5\n6;>=5,5;0,5\n"


def means(result):
    assert result.status == 0, result.err
    return [row["mean"] for row in result.json()["coef"].values()]


@pytest.mark.parametrize(("written", "given"), [("x=sd", "sd"), ("x = 0.3", 0.3)])
def test_errors_in_x(run, csv, table, written, given):
    expected = bw.Model("y ~ x").fit(table, noise_sd="sd", input_sd={"x": given}, rng=0)
    result = run("fit", csv, "y ~ x", "--sd", "sd", "--input-sd", written, "--json")
    np.testing.assert_allclose(means(result), expected.coef.mean)
    assert list(result.json()["hyper"]) == ["input_scatter.x"]


def test_limits_in_text_and_in_parquet(run, tmp_path, monkeypatch):
    import pandas as pd

    seen, fit = [], bw.Model.fit

    def spy(model, table, **given):
        seen.append([table[column].tolist() for column in ("y", given.pop("below"), given.pop("above"))])
        return fit(model, table, **given)

    monkeypatch.setattr(bw.Model, "fit", spy)
    (tmp_path / "a.csv").write_text(LIMITS, encoding="utf-8")
    pd.DataFrame({"x": range(6), "y": ["<2.5", " < 2.5", "3.1", "3.9", "5.2", ">5.5"], "sd": 0.5}).to_parquet(
        tmp_path / "a.pq"
    )
    for name in ("a.csv", "a.pq"):
        means(run("fit", tmp_path / name, "y ~ x", "--sd", "sd", "--limits", "--json"))
    assert seen == [[[2.5, 2.5, 3.1, 3.9, 5.2, 5.5], [True] * 2 + [False] * 4, [False] * 5 + [True]]] * 2


def test_a_fit_with_limits_is_printed_drawn_and_saved(run, tmp_path):
    (tmp_path / "a.csv").write_text(LIMITS, encoding="utf-8")
    files = ("--plot", tmp_path / "a.png", "--save", tmp_path / "a.nc")
    result = run("fit", tmp_path / "a.csv", "log(y) ~ x", "--sd", "0.1", "--limits", *files)
    assert (result.status, result.err) == (0, "")
    assert "3 limits" in result.out
    assert "3 limits" in repr(bw.load(tmp_path / "a.nc"))


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (LIMITS, ["y ~ x"], "pass --limits"),
        (LIMITS.replace("<2,5", "<LOD"), ["y ~ x", "--limits"], "its value, as in <0.5"),
        (LIMITS, ["x ~ y", "--limits"], "should hold numbers"),
        (LIMITS, ["I(y / x) ~ x", "--limits"], "a response of one column"),
        (LIMITS, ["I(1 / y) ~ x", "--limits"], "falls as 'y' rises"),
        (LIMITS, ["y ~ x", "--limits", "--reml"], "Leave --reml out"),
        (LIMITS, ["sd ~ x", "--input-sd", "x"], "such as x=x_err"),
        (LIMITS, ["sd ~ x", "--input-sd", "x=dx"], "no column 'dx'"),
        (LIMITS, ["sd ~ x", "--input-sd", "x=1", "--input-sd", "x=2"], "twice"),
        (LIMITS, ["sd ~ x", "--input-sd", "x=-1"], "--input-sd of 'x' is negative in data rows 1"),
        (LIMITS, ["sd ~ log(x)", "--input-sd", "x=1"], "--input-sd needs 'x' to enter as a plain term"),
    ],
)
def test_refusals(run, tmp_path, text, arguments, words):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    result = run("fit", tmp_path / "a.csv", *arguments, "--sd", "sd", "--decimal", ",")
    assert result.status == 2
    assert words in result.err
