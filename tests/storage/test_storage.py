"""Saved fits give the same numbers again, today and from the version 1 files in tests/fixtures."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayes_wreg as bw

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"rng": 1, "draws": 400, "chains": 4}


def arrays(t):
    model = bw.Model(prior_cov=[[4, 1], [1, 2]], prior_mean=[0.5, 0])
    return model.fit(t[["x", "n"]], t["y"], noise_cov=np.diag(t["sd"] ** 2) + 0.01, form="dual")


def basis(t):
    precision = np.where(np.arange(len(t)) == 2, 0, t["sd"] ** -2)
    model = bw.Model(basis=bw.basis.Gaussian([0, 2, 4], 1.5), prior_sd=[np.inf, 3, 3])
    return model.fit(t["x"], t["y"].mask(t.index == 5), noise_precision=precision, missing="drop")


def kernel_columns(t):
    model = bw.Model(basis=bw.basis.KernelColumns(bw.kernels.Matern32(1.0)), prior_sd=5)
    return model.fit(t["x"][:8], t["y"][:8], noise_sd=0.5).update(t["x"][8:], t["y"][8:], noise_sd=0.5)


def process(t):
    kernel = bw.kernels.RBF(1.0) * bw.kernels.Periodic(6, 2) + bw.kernels.Polynomial(2) + bw.kernels.Constant(2)
    return bw.Model(kernel=kernel).fit(t["x"], t["y"], noise_var=t["sd"] ** 2)


def formula(t):
    smooth = ["bs(x, df=4, extrapolation='extend')", "cr(sd, 2, constraints='center')", "poly(sd, 2)", "C(n):scale(x)"]
    prior_sd = {"Intercept": 9, "lab": [1, 2], **dict.fromkeys(smooth, 5)}
    model = bw.Model(f"center(y) ~ C(lab, Sum) + {' + '.join(smooth)}", prior_sd=prior_sd)
    return model.fit(t[:12], noise_sd="sd").update(t[12:], noise_sd="sd")


def quadrature(t):
    return bw.Model("y ~ sin(x) + lab", prior_sd={"Intercept": 5, "sin(x)": 5, "lab": bw.Auto()}).fit(t, noise_sd="sd")


def sampled(t):
    noise = bw.Noise(scale=bw.LogNormal(0, 0.5), scale_slope=bw.Normal(0, 0.1))
    model = bw.Model("y ~ sin(x) + lab", prior_sd=5, noise=noise)
    return model.fit(t, noise_sd="sd", noise_group="n", noise_covariates=["x"], **QUICK)


def optimised(t):
    kernel = bw.kernels.Matern52([bw.LogNormal(0, 1), 5], bw.HalfNormal(1), columns=["x", "n"])
    return bw.Model("y ~ lab", kernel=kernel).fit(t, noise_sd="sd", method="optimize")


def student(t):
    return bw.Model("y ~ sin(x)", noise=bw.Noise(dof=5)).fit(t, noise_sd=0.7, **QUICK)


def summaries(t):
    model = bw.Model(
        "y ~ sin(x) + C(n, levels=[1, 2])",
        prior_sd={"Intercept": 9, "n": 9, "sin(x)": 9},
        noise=bw.Noise(scale=bw.Gamma(4, 2)),
    )
    return model.fit(sum(model.summarize(piece, noise_sd="sd", noise_group="n") for piece in (t[:1], t[1:])))


KINDS = [arrays, basis, kernel_columns, process, formula, quadrature, sampled, optimised, student, summaries]


def numbers(post, table, only=None):
    """What a user reads off a fit. What this kind of fit refuses is left out."""
    new = table[:3]
    X = new if post.model.formula else new[list(post._fit.problem.data.design.input_names)]
    noise = post._fit.problem.data.noise
    stated = {"noise_sd": 0.3, "noise_group": None if noise.groups is None else new["n"]}
    stated["noise_covariates"] = None if noise.covariates is None else new[["x"]]
    readings = {
        "summary": lambda: post.summary().to_numpy(),
        "estimates": lambda: post.summary()["mean"],
        "mean": lambda: post.predict(X).mean,
        "sd": lambda: post.predict(X).sd,
        "observed": lambda: post.predict_observed(X, **stated).interval(),
        "evidence": lambda: post.log_evidence,
        "loo": lambda: post.loo().elpd_i.values,
        "chi2": lambda: post.goodness_of_fit().chi2,
        "rows": lambda: post.rows,
        "row_weight": lambda: post.row_weight,
    }
    found = {}
    for name in only or readings:
        try:
            found[name] = np.asarray(readings[name]()).tolist()
        except bw.InputError:
            continue
    assert {"estimates", "mean", "sd", "observed"} <= set(found)
    return found


# Leave-one-out on so few rows, and an evidence under Auto(), warn alike before and after saving.
@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, table, tmp_path, monkeypatch):
    post = kind(table)
    post.save(tmp_path / "fit.nc")
    monkeypatch.delattr("bayes_wreg._infer.learn")
    loaded = bw.load(tmp_path / "fit.nc")
    assert (loaded.model, loaded.form, loaded.noise_groups) == (post.model, post.form, post.noise_groups)
    assert loaded.coef_names == post.coef_names
    found, expected = numbers(loaded, table), numbers(post, table)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=1e-10, err_msg=name)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_version_1_files_load_for_good(kind):
    """These files were written by 0.1.0. They are never written again: a new format gets new ones."""
    expected = json.loads((FIXTURES / "v1_expected.json").read_text(encoding="utf-8"))
    post = bw.load(FIXTURES / f"v1_{kind.__name__}.nc")
    found = numbers(post, pd.DataFrame(expected["table"]), only=expected[kind.__name__])
    for name, values in expected[kind.__name__].items():
        assert_allclose(found[name], values, rtol=1e-7, err_msg=name)


def test_a_loaded_fit_updates_draws_and_warns_as_the_original(table, tmp_path):
    post = quadrature(table[:12])
    post.save(tmp_path / "fit.nc")
    bw.load(tmp_path / "fit.nc").save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(post)
    assert_allclose(*(fit.update(table[12:], noise_sd="sd").coef.mean for fit in (post, loaded)), rtol=1e-10)
    assert_allclose(*(fit.coef.sample(5, rng=1) for fit in (post, loaded)), rtol=1e-9)
    with pytest.warns(bw.FitWarning, match="Auto"):
        assert np.isfinite(loaded.log_evidence)


@pytest.mark.parametrize("labels", [pd.to_datetime(["2020-01-01", "2021-01-01"]), [False, True], [0.5, 2.0]])
def test_group_labels_keep_their_type(table, tmp_path, labels):
    groups = pd.Series(list(labels) * 9)
    model = bw.Model("y ~ x", noise=bw.Noise(scale=bw.Flat()))
    post = model.fit(table, noise_group=groups, method="optimize")
    post.save(tmp_path / "fit.nc")
    sds = [fit.predict_observed(table, noise_group=groups).sd for fit in (post, bw.load(tmp_path / "fit.nc"))]
    assert_allclose(*sds)


@pytest.fixture
def saved(table, tmp_path):
    bw.Model("y ~ x").fit(table, noise_sd="sd").save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_xarray_opens_it(saved, table):
    dataset = xr.load_dataset(saved)
    assert dataset.attrs["format_version"] == 3
    assert json.loads(dataset.attrs["description"])["model"]["formula"] == "y ~ x"
    slope = np.polyfit(table["x"], table["y"], 1, w=1 / table["sd"])[0]
    assert_allclose(dataset["coef_mean"].sel(coef="x"), slope)


@pytest.mark.parametrize(
    "model",
    [
        bw.Model(basis=np.sin),
        bw.Model(kernel=bw.kernels.RBF(1) + (lambda A, B: A @ B.T)),
        bw.Model(basis=type("Mine", (bw.basis.Polynomial,), {})(1)),
    ],
)
def test_a_users_callable_is_refused_at_save(model, table, tmp_path):
    with pytest.raises(bw.InputError, match="your own callable"):
        model.fit(table["x"], table["y"], noise_sd=1).save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file(saved, table, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        arrays(table).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_damaged_and_foreign_files(saved, table):
    whole = saved.read_bytes()
    changed = whole.replace(table["y"].to_numpy().tobytes(), (table["y"] + 1).to_numpy().tobytes())
    for content, message in [
        (whole[:-50], "truncated"),
        (whole[:100], "truncated"),
        (changed, "damaged"),
        (b"", "not a saved fit"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(bw.InputError, match=message):
            bw.load(saved)
    xr.Dataset({"y": ("row", [1.0])}).to_netcdf(saved, engine="h5netcdf")
    with pytest.raises(bw.InputError, match="not a saved fit"):
        bw.load(saved)


def altered(path, **attrs):
    xr.load_dataset(path).assign_attrs(attrs).to_netcdf(path.with_name("altered.nc"), engine="h5netcdf")
    return path.with_name("altered.nc")


def test_a_newer_file_says_to_upgrade(saved):
    with pytest.raises(bw.InputError, match=r"version 4.*Upgrade"):
        bw.load(altered(saved, format_version=4))


def test_loading_runs_nothing_from_the_file(saved):
    made = saved.with_name("made")
    description = json.loads(xr.load_dataset(saved).attrs["description"])
    for change, message in [
        ({"formula": f"y ~ x + open({str(made)!r}, 'w')"}, "calls only"),
        ({"noise": {"type": "open", "arguments": {"file": str(made), "mode": "w"}}}, "unknown type"),
        ({"formula": "y ~ x + I(x**2)"}, "does not make its coefficients"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            bw.load(altered(saved, description=json.dumps(description | {"model": description["model"] | change})))
    assert not made.exists()
