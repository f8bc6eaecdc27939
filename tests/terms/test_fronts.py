"""Groups through Student-t noise, PyMC, the export, files, updates, plots and the command line."""

import io
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse, stats

import bayes_wreg as bw
from bayes_wreg._cli import main
from bayes_wreg.pymc._compile import interpreted

FIXTURES = Path(__file__).parents[1] / "fixtures"


def correlated(table):
    same = table["c"].to_numpy()[:, None] == table["c"].to_numpy()
    matrix = sparse.csr_array(np.outer(table["sd"], table["sd"]) * (0.2 * same + np.eye(len(table))))
    group_sd = {"a": [bw.Auto(), 0.5], "a:b": 0.3}
    model = bw.Model("y ~ x + (z | a) + (1 | a:b)", group_sd=group_sd, group_corr={"a": bw.LKJ(2)})
    return model.fit(table, noise_cov=matrix)


def robust(table):
    model = bw.Model("y ~ x + (1 | a)", group_sd=1, noise=bw.Noise(dof=4))
    return model.fit(table, noise_sd="sd", draws=100, chains=2, rng=0)


def numbers(post, table):
    new = post.predict(table[:4].assign(a=list("pqrz")), new_levels=True)
    return np.r_[post.summary().to_numpy().ravel(), post.effects["a"].sd.ravel(), new.mean, new.sd]


@pytest.mark.parametrize("kind", [correlated, robust])
def test_saved_fits_and_the_fixtures_of_format_2(table, kind, tmp_path):
    (post := kind(table)).save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    assert loaded.model == post.model and loaded.levels == post.levels
    assert_allclose(numbers(loaded, table), numbers(post, table), rtol=1e-9)
    expected = json.loads((FIXTURES / "v2_expected.json").read_text())
    found = numbers(bw.load(FIXTURES / f"v2_{kind.__name__}.nc"), pd.DataFrame(expected["table"]))
    assert_allclose(found, expected[kind.__name__], rtol=1e-7)


def test_an_update_may_bring_new_levels(table):
    model = bw.Model("y ~ x + (1 | a/b)", group_sd={"a": 1, "a:b": 0.4})
    table = table.sort_values("a", ascending=False)
    post, whole = (
        model.fit(table[:25], noise_sd="sd").update(table[25:], noise_sd="sd"),
        model.fit(table, noise_sd="sd"),
    )
    assert post.levels == whole.levels
    assert_allclose(post.effects["a:b"].interval(), whole.effects["a:b"].interval(), rtol=1e-8)


def test_the_export_has_joint_draws_with_labels(table, tmp_path):
    post = bw.Model("y ~ x + (z || a) + (1 | a:b)", group_sd=0.7).fit(table, noise_sd="sd")
    tree = post.to_datatree(rng=0)
    tree.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    drawn, row = xr.load_datatree(tmp_path / "draws.nc", engine="h5netcdf")["posterior"], table.iloc[0]
    own = drawn["effects.a"].sel(a_level=row["a"], drop=True)
    curve = drawn["w"].values @ [1, row["x"]] + own.sel(a_column="Intercept") + own.sel(a_column="z") * row["z"]
    curve = curve.values + drawn["effects.a:b"].sel({"a:b_level": f"{row['a']}:{row['b']}"}).values[..., 0]
    exact = post.predict(table[:1])
    assert stats.kstest(curve.ravel(), stats.norm(exact.mean[0], exact.sd[0]).cdf).pvalue > 1e-3
    assert_allclose(tree["log_likelihood"]["y"][..., 0], stats.norm.logpdf(row["y"], curve, row["sd"]))


def test_student_noise_against_a_grid():
    """Given the mean and the sd, each level's effect is a one-dimensional integral."""
    y = np.array([[0.1, 0.5, 6.0], [1.9, 2.4, 2.0], [-1.2, -0.4, -0.9], [0.8, 1.1, 0.3]])
    model = bw.Model("y ~ (1 | g)", prior_sd=[2.0], group_sd=bw.LogNormal(0, 0.5), noise=bw.Noise(dof=3))
    post = model.fit({"y": y.ravel(), "g": np.repeat(range(4), 3)}, noise_sd=0.4, draws=500, rng=0)
    level, mean, sd = np.linspace(-6, 9, 400), np.linspace(-6, 6, 90)[:, None], np.geomspace(0.1, 10, 60)
    own = stats.t.pdf(y[..., None], 3, level, 0.4).prod(axis=1)
    prior = stats.norm.pdf(level, mean[..., None], sd[:, None])
    weight = (prior @ own.T).prod(axis=-1) * stats.norm.pdf(mean, 0, 2) * stats.norm.pdf(np.log(sd), 0, 0.5)
    weight /= weight.sum()
    first = [(weight * (prior @ (own[0] * level**power)) / (prior @ own[0])).sum() for power in (1, 2)]
    curve = post.predict({"g": [0]})
    assert_allclose([curve.mean[0], curve.sd[0]], [first[0], np.sqrt(first[1] - first[0] ** 2)], atol=0.03)
    assert_allclose(
        [post.coef.mean[0], post.hyper["group_sd.g"].mean[0]], [(weight * v).sum() for v in (mean, sd)], atol=0.05
    )
    assert post.row_weight.argmin() == 2


def test_the_pymc_model_is_non_centred_and_has_the_lkj_prior(table):
    model = bw.Model("y ~ x + (x + z | a)", group_sd=bw.LogNormal(0, 0.01)).to_pymc(table, noise_sd="sd")
    with interpreted():
        corr, effects = pm.draw([model["group_corr.a"], model["effects.a"]], 1500, random_seed=0)
    assert all(stats.kstest(each, stats.beta(1.5, 1.5, -1, 2).cdf).pvalue > 1e-3 for each in corr.T)
    products = (effects[..., [0, 0, 1]] * effects[..., [1, 2, 2]]).mean(axis=1)
    assert_allclose(np.linalg.lstsq(corr, products)[0], np.eye(3), atol=0.1)
    assert {each.name for each in model.free_RVs} == {"w", "effects.a_raw", "group_sd.a", "group_corr.a_raw"}
    assert model.coords["a_level"] == tuple("pqrst")


@pytest.mark.slow
def test_check_passes_on_sleepstudy(shared):
    table = pd.read_csv(shared / "multilevel" / "sleepstudy.csv")
    post = bw.Model("Reaction ~ Days + (Days | Subject)", noise=bw.Noise(scale=bw.Auto())).fit(table, rng=0)
    check = post.check(rng=0)
    assert check.status == "pass", check


@pytest.mark.slow
def test_student_noise_by_gibbs_and_by_nuts(table):
    noise = bw.Noise(scale=bw.Auto(), dof=4)
    model = bw.Model("y ~ x + (1 | a:b)", noise=noise, group_sd=bw.Gamma(4, 6))
    table.loc[0, "y"] += 8
    gibbs, nuts = (model.fit(table, noise_sd="sd", rng=0, method=method) for method in ("auto", "nuts"))
    for one, other in [(gibbs.effects["a:b"], nuts.effects["a:b"]), (gibbs.hyper["scale"], nuts.hyper["scale"])]:
        assert (np.abs(one.mean - other.mean) < 0.2 * one.sd).all()
        assert_allclose(one.sd, other.sd, rtol=0.15)
    assert_allclose(gibbs.row_weight, nuts.row_weight, atol=0.06)


def test_plots(table):
    table["a"] = table["a"].replace("p", "$p$")
    post = bw.Model("y ~ x + (z || a) + (1 | a:b)", group_sd=0.7).fit(table, noise_sd="sd")
    ax, mean = bw.plots.forest(post, by="a"), post.effects["a"].mean
    order = mean[:, 0].argsort()
    assert [each.get_text().replace("\\", "") for each in ax.get_yticklabels()] == [post.levels["a"][i] for i in order]
    assert_allclose([panel.lines[0].get_xdata() for panel in ax.child_axes], mean[order].T)
    ax = bw.plots.fit(post, x="x")
    along = {"x": ax.lines[0].get_xdata()}
    assert_allclose(ax.lines[0].get_ydata(), post.predict(along, effects=False).mean)
    assert ax.lines[0].get_label() == "population curve"
    plt.close("all")


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_the_command_line(table, tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    table.to_csv(name, index=False) if name.endswith("csv") else table.to_parquet(name)
    formula = "y ~ x + (1 | c)"
    flags = ["--learn", "scale", "--group", "crew", "--reml", "--json", "--save", "fit.nc"]
    assert main(["fit", name, formula, *flags]) == 0
    record = json.loads(capsys.readouterr().out)
    model = bw.Model(formula, noise=bw.Noise(scale=bw.Flat()), group_sd=bw.Flat())
    post = model.fit(table, noise_group="crew", method="optimize")
    assert_allclose(record["effects"]["c"]["mean"], post.effects["c"].mean, rtol=1e-6)
    assert [each["labels"] for each in record["hyper"].values()] == [["day", "night"], ["Intercept"]]
    Path("new.csv").write_text("x,c\n1,2\n1,9\n")
    assert main(["predict", "fit.nc", "new.csv"]) == 2
    assert "--new-levels" in capsys.readouterr().err
    for flag, options in (("--new-levels", {"new_levels": True}), ("--no-effects", {"effects": False})):
        assert main(["predict", "fit.nc", "new.csv", flag]) == 0
        found = pd.read_csv(io.StringIO(capsys.readouterr().out))
        assert_allclose(found["sd"], post.predict({"x": [1, 1], "c": [2, 9]}, **options).sd, rtol=1e-6)
