"""`s(x)` on the command line."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

FORMULA = "y ~ z + lab + s(x, by=lab)"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_it_is_fitted_drawn_saved_and_inverted(run, tmp_path, suffix):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 6, 60), "z": rng.normal(size=60), "lab": ["Oslo", "Rome"] * 30})
    table["y"] = 2 * table["x"] + np.sin(table["x"]) + table["z"] + rng.normal(0, 0.1, 60)
    data = tmp_path / f"data.{suffix}"
    getattr(table, f"to_{suffix}")(data, index=False)
    post = bw.Model(FORMULA).fit(table, noise_sd=0.1, method="reml")

    saved = tmp_path / "fit.nc"
    fit = run("fit", data, FORMULA, "--sd", 0.1, "--reml", "--json", "--save", saved, "--plot", tmp_path / "fit.png")
    assert_allclose(fit.json()["cov"], post.coef.cov, rtol=1e-6)
    assert (tmp_path / "fit.png").exists()
    curve = pd.read_csv(io.StringIO(run("predict", saved, data).out))
    assert_allclose(curve["mean"], post.predict(table).mean, rtol=1e-6)

    readings = tmp_path / "readings.csv"
    readings.write_text(f"y,z,lab\n{4 + np.sin(2)},0,Rome\n")
    found = pd.read_csv(io.StringIO(run("invert", saved, readings, "--bounds", "0:6", "--sd", 0.1).out))
    assert found["lower"][0] < 2 < found["upper"][0] < 2.3


def test_one_precision_for_all_is_refused_in_its_own_terms(run, csv):
    result = run("fit", csv, "y ~ s(x)", "--sd", "sd", "--prior-precision", 1)
    assert result.status == 2
    assert "s(x) has a prior of its own. Leave it out" in result.err
