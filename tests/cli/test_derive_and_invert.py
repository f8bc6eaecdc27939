"""`--derive` and `invert`."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw


def test_derive(run, csv, table):
    command = ["fit", csv, "y ~ x", "--sd", "sd", "--derive", "-Intercept / x", "--derive", "2 * x"]
    result, post = run(*command, "--json"), bw.Model("y ~ x").fit(table, noise_sd="sd")
    assert (result.status, result.err) == (0, "")
    for text, row in result.json()["derived"].items():
        assert_allclose(list(row.values()), post.derive(text, rng=0).to_frame().iloc[0])
    assert "\n-Intercept / x " in run(*command).out
    assert "--derive has 'X', which is none" in run(*command, "--derive", "X").err


def test_classical_intervals_of_what_is_derived(run, csv, table):
    derive = ["--derive", "x + 0", "--derive", "Intercept / x"]
    result = run("fit", csv, "y ~ x", "--learn", "scale", "--reml", "--json", *derive).json()
    assert result["derived"]["x + 0"] == pytest.approx(result["coef"]["x"])
    (b, a), cov = np.polyfit(table["x"], table["y"], 1, cov=True)
    cov *= stats.t(22).ppf(0.975) ** 2
    fieller = np.sort(np.roots([b * b - cov[0, 0], -2 * (a * b - cov[0, 1]), a * a - cov[1, 1]]))
    ratio = result["derived"]["Intercept / x"]
    assert_allclose([ratio["lower"], ratio["upper"]], fieller, atol=0.05 * ratio["sd"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_invert(run, table, tmp_path, suffix):
    post = bw.Model("log(y) ~ x + lab").fit(table.assign(y=np.exp(table["y"])), noise_sd="sd")
    post.save(model := tmp_path / "fit.nc")
    readings = pd.DataFrame({"y": [50.0, 900], "lab": ["Oslo", "Rome"], "sd": [0.1, 0.2]})
    getattr(readings, f"to_{suffix}")(file := tmp_path / f"new.{suffix}", index=False)
    for sd, value in (("sd", readings["sd"]), ("0.3", 0.3)):
        result = run("invert", model, file, "--bounds", "-5:10", "--sd", sd)
        assert (result.status, result.err) == (0, "")
        found = pd.read_csv(io.StringIO(result.out))
        assert list(found) == ["y", "lab", "sd_input", "mean", "sd", "lower", "upper", "note"]
        expected = post.invert(np.log(readings["y"]), bounds=(-5, 10), given=readings, noise_sd=value)
        assert_allclose(found.iloc[:, 3:7], expected.to_frame())
    for message, more in {
        "row 2": ["--bounds", "0:2.5", "--sd", "0.1"],
        "Give --sd": ["--bounds", "0:9"],
        "a lower and a higher": ["--bounds", "9:0"],
        "Did you mean 'x'": ["--bounds", "0:9", "--sd", "1", "--x", "X"],
    }.items():
        assert (
            message.replace("row 2", "row 2" if suffix == "csv" else "piles up")
            in run("invert", model, file, *more).err
        )
