import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from bayes_wreg._cli import parquet


def numbers(result, key):
    return [entry[key] for entry in result.json()["coef"].values()]


@pytest.mark.parametrize(("flag", "power"), [("--sd", 1), ("--var", 2), ("--precision", -2)])
def test_json_equals_weighted_least_squares(run, table, csv, flag, power):
    table.assign(noise=table["sd"] ** power).to_csv(csv, index=False)
    expected = smf.wls("y ~ lab + x", table, weights=table["sd"] ** -2).fit(cov_type="fixed scale")
    result = run("fit", csv, "y ~ lab + x", flag, "noise", "--json")
    assert (result.status, result.err) == (0, "")
    rest = {**result.json(), "coef": None}
    assert_allclose(rest.pop("cov"), expected.cov_params(), rtol=1e-9)
    assert rest == {"n_rows": 24, "coef": None, "hyper": {}, "check": None, "warnings": []}
    assert list(result.json()["coef"]) == list(expected.params.index)
    found = np.column_stack([numbers(result, key) for key in ("mean", "sd", "lower", "upper")])
    assert_allclose(found, np.column_stack([expected.params, expected.bse, expected.conf_int()]), rtol=1e-9)


def test_the_prior_leaves_the_intercept_flat(run, table, csv):
    X = np.column_stack([np.ones(24), table["x"]]) / table[["sd"]].to_numpy()
    expected = np.linalg.solve(X.T @ X + np.diag([0, 50]), X.T @ (table["y"] / table["sd"]))
    assert_allclose(
        numbers(run("fit", csv, "y ~ x", "--sd", "sd", "--prior-precision", 50, "--json"), "mean"), expected
    )


def test_learning_by_group_equals_the_library(run, table, csv):
    table = table[table["lab"] != "Rome"]
    table.to_csv(csv, index=False)
    post = bw.Model("y ~ x", noise=bw.Noise(scale=bw.Auto())).fit(table, noise_group="lab")
    scale = run("fit", csv, "y ~ x", "--learn", "scale", "--group", "lab", "--json").json()["hyper"]["scale"]
    assert scale["labels"] == ["Köln", "Oslo"]
    assert_allclose([scale["mean"], scale["upper"]], [post.hyper["scale"].mean, post.hyper["scale"].interval()[:, 1]])


@pytest.mark.parametrize(("factor", "cure"), [(0.2, "--learn extra-sd"), (5, "--learn scale")])
def test_a_bad_chi2_is_flagged_with_its_cure(run, table, csv, factor, cure):
    table.assign(sd=table["sd"] * factor).to_csv(csv, index=False)
    for output in ([], ["--json"]):
        result = run("fit", csv, "y ~ x", "--sd", "sd", *output)
        assert result.status == 0 and "Intercept" in result.out
        assert cure in result.err and "Noise(" not in result.out + result.err
    assert run("fit", csv, "y ~ x", "--sd", "sd", *cure.split()).err == ""


@pytest.mark.parametrize(("status", "code"), [("pass", 0), ("fail", 1), ("inconclusive", 1)])
def test_the_check_decides_the_exit_status(run, csv, monkeypatch, status, code):
    monkeypatch.setattr(bw.Posterior, "check", lambda post, rng: SimpleNamespace(status=status))
    result = run("fit", csv, "y ~ x", "--sd", "sd", "--check", "--json")
    assert (result.status, result.json()["check"]) == (code, status)


@pytest.mark.parametrize("formula", ["y ~ lab + x + I(sd**2)", "y ~ 1"])
def test_plot(run, csv, formula):
    assert run("fit", csv, formula, "--sd", "sd", "--plot", csv.with_suffix(".png")).status == 0
    assert csv.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["y ~ x", "--sd", "sd", "--var", "sd"], "not allowed with"),
        (["y ~ x", "--sd", "sd", "--group", "lab"], "--group needs"),
        (["y ~ x", "--sd", "sd", "--prior-precision", "-1"], "positive"),
        (["y ~ x", "--sd", "sd", "--save", "data.csv"], "overwrite"),
        (["y ~ x", "--sd", "sd", "--save", "absent/model.nc"], "cannot be written"),
        (["y ~ x", "--sd", "sd", "--plot", "fit.doc"], "--plot"),
        (["y ~ x", "--sd", "sd", "--reml", "--prior-precision", "1"], "--reml has flat priors"),
        (["y ~ x", "--sd", "sd", "--sheet", "March"], "--sheet is for .xlsx"),
        (["y ~ x", "--sd", "sd", "--sep", "(("], "regular expression"),
        (["y ~ x", "--sd", "-1e-3"], "--sd is negative"),
        (["y ~ x", "--sd", "--json"], "expected one argument"),
        (["y ~ x +", "--sd", "sd"], "cannot be read"),
        (["y ~ x + I(2 * x)", "--sd", "sd"], "I(2 * x)"),
    ],
)
def test_bad_arguments(run, csv, monkeypatch, arguments, message):
    monkeypatch.chdir(csv.parent)
    result = run("fit", csv, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("formula", "flags", "lazy"),
    [
        ("y ~ x + C(lab, levels=['Köln', 'Oslo', 'Rome'])", [], True),
        ("y ~ center(x) + lab", [], False),
        ("y ~ x", ["--learn", "extra-sd"], False),
    ],
)
def test_parquet_equals_csv(run, table, csv, tmp_path, monkeypatch, formula, flags, lazy):
    table.to_parquet(tmp_path / "one.parquet")
    table.to_parquet(tmp_path / "folder", partition_cols=["lab"])
    arguments = (formula, "--sd", "sd", "--json", *flags)
    expected = numbers(run("fit", csv, *arguments), "mean")
    for name in ("one.parquet", "folder"):
        with monkeypatch.context() as patch:
            if lazy:
                patch.delattr(parquet, "read_whole")
            assert_allclose(numbers(run("fit", tmp_path / name, *arguments), "mean"), expected, rtol=1e-9)
    monkeypatch.setitem(sys.modules, "dask", None)
    assert_allclose(numbers(run("fit", tmp_path / "folder", *arguments), "mean"), expected, rtol=1e-9)


@pytest.mark.parametrize(("flag", "value"), [("--sd", 0.5), ("--sd", "5e-1"), ("--var", 0.25), ("--precision", 4)])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_one_number_for_all_rows(run, table, csv, flag, value, suffix):
    table.to_parquet(csv.with_suffix(".parquet"))
    result = run("fit", csv.with_suffix(suffix), "y ~ x", flag, value, "--json")
    X = np.column_stack([np.ones(24), table["x"]])
    assert_allclose(result.json()["cov"], 0.25 * np.linalg.inv(X.T @ X), rtol=1e-10)


def test_a_column_named_as_a_number_comes_first(run, table, csv):
    expected = run("fit", csv, "y ~ x", "--sd", "sd", "--json").json()
    table.rename(columns={"sd": "2"}).to_csv(csv, index=False)
    assert run("fit", csv, "y ~ x", "--sd", "2", "--json").json() == expected


def test_an_option_may_be_repeated_with_the_same_value(run, csv):
    result = run("fit", csv, "y ~ x", "--sd", "sd", "--sd=sd", "--na", "-1e3", "--na", "--", "--json", "--json")
    assert result.json() == run("fit", csv, "y ~ x", "--sd", "sd", "--json").json()
    assert result.err == ""


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_reml_with_a_scale_is_the_textbook_fit(run, table, csv, stated, suffix):
    table[:5].to_csv(csv, index=False)
    table[:5].to_parquet(csv.with_suffix(".parquet"))
    expected = smf.wls("y ~ x", table[:5], weights=table["sd"][:5] ** (-2 * stated)).fit()
    arguments = ("fit", csv.with_suffix(suffix), "y ~ x", *["--sd", "sd"] * stated, "--learn", "scale", "--reml")
    result = run(*arguments, "--json")
    found = np.column_stack([numbers(result, key) for key in ("mean", "sd", "lower", "upper")])
    assert_allclose(found, np.column_stack([expected.params, expected.bse, expected.conf_int()]), rtol=1e-6)
    assert result.json()["hyper"]["scale"]["mean"] == pytest.approx(expected.scale**0.5, rel=1e-6)
    shown = run(*arguments)
    assert "Student's t on 3 degrees" in shown.out and shown.err == ""
    assert float(shown.out.splitlines()[3].split()[-1]) == pytest.approx(found[1, 3], rel=1e-3)


@pytest.mark.parametrize("name", ["bcg", "cars", "eight_schools", "co2_growth"])
def test_reml_equals_lm_and_metafor(run, shared, name):
    file, learn = shared / "references" / f"{name}.csv", {"scale_reml": "scale", "extra_scatter_reml": "extra-sd"}
    fits = [fit for fit in json.loads(file.with_suffix(".json").read_text())["fits"] if fit["kind"] in learn]
    assert fits
    for fit in fits:
        noise = ["--learn", learn[fit["kind"]], *(["--sd", fit["noise_sd"]] if fit["noise_sd"] else [])]
        result = run("fit", file, fit["formula"], *noise, "--reml", "--json")
        mean, sd = np.array(fit["expected"]["coef"]), np.array(fit["expected"]["coef_sd"])
        quantile = stats.t(len(pd.read_csv(file)) - len(mean)) if "scale" in noise else stats.norm
        found = [numbers(result, key) for key in ("mean", "sd", "upper")]
        assert_allclose((found - np.array([mean, sd, mean + quantile.ppf(0.975) * sd])) / sd, 0, atol=1e-5)


def test_predict_gives_students_t_after_reml(run, table, csv, tmp_path):
    run("fit", csv, "y ~ x", "--reml", "--save", tmp_path / "model.nc")
    result = run("predict", tmp_path / "model.nc", csv)
    assert result.err == ""
    expected = smf.ols("y ~ x", table).fit().get_prediction(table).conf_int()
    assert_allclose(pd.read_csv(io.StringIO(result.out))[["lower", "upper"]], expected, rtol=1e-6)


def test_with_no_stated_error_the_scale_is_learned(run, csv):
    assert run("fit", csv, "y ~ x", "--json").json() == run("fit", csv, "y ~ x", "--learn", "scale", "--json").json()
    assert list(run("fit", csv, "y ~ x", "--learn", "extra-sd", "--json").json()["hyper"]) == ["extra_sd"]


def test_unreadable_inputs(run, csv, tmp_path):
    (tmp_path / "empty").mkdir()
    csv.rename(tmp_path / "text.parquet")
    for name, message in [("empty", "no Parquet files"), ("text.parquet", "as Parquet"), ("absent.csv", "no file")]:
        result = run("fit", tmp_path / name, "y ~ x", "--sd", "sd")
        assert result.status == 2 and message in result.err


def test_demo_gets_its_folder_and_decides_the_status(run, monkeypatch):
    monkeypatch.setattr("bayes_wreg._demo.run", lambda folder: folder == Path("bayes-wreg-demo"))
    assert (run("demo").status, run("demo", "--out", "other").status) == (0, 1)


def test_python_m_shows_the_help():
    root = Path(bw.__file__).parents[1]
    shown = subprocess.run([sys.executable, "-m", "bayes_wreg", "fit", "--help"], capture_output=True, cwd=root)
    assert shown.returncode == 0 and b"--drop-missing" in shown.stdout
