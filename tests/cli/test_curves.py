"""Unknowns by level, relative noise and correlated errors give the same fits as in Python."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

ERRORS = ["--sd", "sd", "--input-sd", "x=0.2"]
GIVEN = {"noise_sd": "sd", "input_sd": {"x": 0.2}}
POWER = {"parameters": {"k": bw.Uniform(0.5, 2)}}
CASES = {
    "indexed": ("y = b + a[lab] * x**k[lab]", ["--range", "k=0.5:2", "--reml"], POWER, {"method": "reml"}),
    "pooled": ("y = b[1 | run] + a * x", ["--sd", "sd"], {}, {"noise_sd": "sd"}),
    "relative": ("y ~ x", ["--learn", "relative-sd"], {"noise": bw.Noise(relative_sd=bw.Auto())}, {}),
    "column of correlations": ("y ~ x", [*ERRORS, "--error-corr", "x=rho"], {}, GIVEN | {"error_corr": {"x": "rho"}}),
    "one correlation": ("y ~ x", [*ERRORS, "--error-corr", "x=-0.7"], {}, GIVEN | {"error_corr": {"x": -0.7}}),
}


@pytest.fixture
def table(table):
    return table.assign(run=np.repeat([1, 2, 10, 20, 30, 40], 4), rho=np.linspace(-0.2, 0.9, 24).round(2))


def printed(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def means(result):
    assert result.status == 0, result.err
    return {name: row["mean"] for name, row in result.json()["coef"].items()}


@pytest.mark.parametrize("case", CASES)
def test_fit_predict_and_invert(run, csv, table, tmp_path, case):
    formula, flags, model, options = CASES[case]
    expected = bw.Model(formula, **model).fit(table, rng=0, **options)
    result = run("fit", csv, formula, *flags, "--json", "--save", tmp_path / "fit.nc")
    assert means(result) == pytest.approx(dict(zip(expected.coef_names, expected.coef.mean, strict=True)))
    assert list(result.json()["hyper"]) == list(expected.hyper)
    for name, reported in result.json()["hyper"].items():
        assert_allclose(reported["mean"], expected.hyper[name].mean, rtol=1e-6)
        assert reported.get("labels") == {"k": ["Köln", "Oslo", "Rome"], "group_sd.run": ["b"]}.get(name)

    new = pd.DataFrame({"x": [2.0], "y": [9.0], "lab": ["Oslo"], "run": [10]})
    new.to_csv(tmp_path / "new.csv", index=False)
    curve = printed(run("predict", tmp_path / "fit.nc", tmp_path / "new.csv"))
    assert_allclose(curve[["lower", "upper"]], expected.predict(new).interval(), rtol=1e-6)

    new.drop(columns="x").to_csv(tmp_path / "readings.csv", index=False)
    sd = 0.5 if "noise_sd" in options else None
    flags = ["--bounds", "0:12", *(["--sd", sd] if sd else [])]
    found = printed(run("invert", tmp_path / "fit.nc", tmp_path / "readings.csv", *flags))
    given = {name: new[name] for name in ("lab", "run") if name in formula}
    inverted = expected.invert([9.0], bounds=(0, 12), x="x", given=given or None, noise_sd=sd)
    assert_allclose(found[["lower", "upper"]], inverted.interval(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["indexed", "pooled", "relative", "one correlation"])
def test_plot(run, csv, tmp_path, case):
    formula, flags, *_ = CASES[case]
    result = run("fit", csv, formula, *flags, "--plot", tmp_path / "fit.png")
    assert result.status == 0, result.err
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_level_of_a_pooled_unknown(run, csv, table, tmp_path):
    formula, flags, _, options = CASES["pooled"]
    post = bw.Model(formula).fit(table, **options)
    assert run("fit", csv, formula, *flags, "--save", tmp_path / "fit.nc").status == 0
    new = pd.DataFrame({"x": [2.0], "run": [77]})
    new.to_csv(tmp_path / "new.csv", index=False)

    predict = ("predict", tmp_path / "fit.nc", tmp_path / "new.csv")
    refused = run(*predict)
    assert refused.status == 2
    assert "--new-levels" in refused.err
    assert_allclose(printed(run(*predict, "--new-levels"))["sd"], post.predict(new, new_levels=True).sd)
    assert_allclose(printed(run(*predict, "--no-effects"))["sd"], post.predict(new, effects=False).sd)


@pytest.mark.parametrize("formula", ["y ~ 0 + I(pi * x)", "y = a * pi * x"])
@pytest.mark.parametrize(("text", "slope"), [("x,y\n1,6\n2,12\n", 6 / np.pi), ("x,y,pi\n1,6,2\n2,12,2\n", 3)])
def test_a_column_called_pi_comes_first(run, tmp_path, formula, text, slope):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert_allclose(list(means(run("fit", tmp_path / "a.csv", formula, "--sd", 1, "--json")).values()), [slope])


def test_a_parameter_called_pi_comes_first(run, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n2,8\n3,18\n", encoding="utf-8")
    result = run("fit", tmp_path / "a.csv", "y = a * x**pi", "--range", "pi=0:5", "--sd", 0.1, "--reml", "--json")
    assert means(result) == pytest.approx({"a": 2})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["y = a[lab] * x + a"], "as a[lab] and as a"),
        (["y = a[batch] * x"], "'batch'"),
        (["y ~ x", "--learn", "relative-sd", "--reml"], "Leave --reml out"),
        (["y ~ x", "--sd", "sd", "--error-corr", "x=rho"], "Give them with --input-sd"),
        (["y ~ x", *ERRORS, "--error-corr", "x=1.5"], "--error-corr of 'x' lies outside (−1, 1)"),
        (["y ~ x", *ERRORS, "--error-corr", "x=r"], "no column 'r'"),
        (["y ~ x", *ERRORS, "--error-corr", "rho"], "such as x=rho"),
        (["y ~ x", *ERRORS, "--error-corr", "x=rho", "--error-corr", "x=0"], "twice"),
    ],
)
def test_refusals(run, csv, arguments, words):
    result = run("fit", csv, *arguments)
    assert result.status == 2
    assert words in result.err
