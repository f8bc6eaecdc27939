"""Each question asked of a fitted equation, against a dense grid."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw
from bayes_wreg._cli import main


def curve(grid, t):
    """The weights (G,), and the curve's means and variances (G, M)."""
    tau, log_density, mean, cov = grid
    X = np.stack([np.ones((len(tau), len(t))), np.exp(-t / tau[:, None])], axis=-1)
    return softmax(log_density), (X @ mean[..., None])[..., 0], np.sum(X @ cov * X, axis=-1)


def test_predictions_mix_over_the_parameter(post, on_grid):
    t = np.array([0.3, 4.0, 30.0])
    weights, mean, variance = curve(on_grid(), t)
    for found, noise in ((post.predict({"t": t}), 0), (post.predict_observed({"t": t}, noise_sd=0.1), 0.01)):
        assert found.mean == pytest.approx(weights @ mean, rel=1e-6)
        assert found.sd**2 == pytest.approx(weights @ (variance + noise + (mean - weights @ mean) ** 2), rel=1e-5)
        assert weights @ stats.norm.cdf(found.quantile(0.1), mean, np.sqrt(variance + noise)) == pytest.approx(
            0.1, 1e-4
        )
    found = post.predict({"t": t})
    assert np.cov(found.sample(20_000, rng=0).T) == pytest.approx(found.cov, abs=0.04 * found.cov.max())
    assert found.linear([1, -1, 0]).sd ** 2 == pytest.approx([1, -1, 0] @ found.cov @ [1, -1, 0])


def test_derive_keeps_the_parameter_and_the_coefficients_together(post, on_grid):
    tau, log_density, mean, cov = on_grid()
    weights, area = softmax(log_density), tau * mean[:, 1]
    sd = np.sqrt(weights @ (tau**2 * cov[:, 1, 1] + (area - weights @ area) ** 2))
    found = post.derive("a * tau", rng=0)
    assert (found.mean, found.sd) == pytest.approx((weights @ area, sd), abs=0.015 * sd)
    assert post.derive("tau * log(2)", rng=0).interval() == pytest.approx(
        post.hyper["tau"].interval() * np.log(2), 2e-3
    )


def test_invert(post, on_grid):
    t = np.linspace(0, 5, 501)
    weights, mean, variance = curve(on_grid(), t)
    density = weights @ stats.norm.pdf(3.0, mean, np.sqrt(variance + 0.01))
    assert post.invert(3.0, bounds=(0, 5), noise_sd=0.1).mean == pytest.approx(density @ t / density.sum(), rel=1e-5)


def test_loo_is_the_prediction_of_each_row_from_the_others(post, table, on_grid):
    found = post.loo().elpd_i.values
    for row in (0, 3, 24):
        grid = on_grid(np.arange(25) != row)
        _, mean, variance = curve(grid, table["t"][[row]])
        log_weights = grid[1]
        own = stats.norm.logpdf(table["counts"][row], mean[:, 0], np.sqrt(variance[:, 0] + table["sd"][row] ** 2))
        assert found[row] == pytest.approx(logsumexp(log_weights + own) - logsumexp(log_weights), abs=1e-4)


def test_printing_lists_each_role(table):
    model = bw.Model("counts = base + a * exp(-(t / tau)**k)", parameters={"tau": bw.LogUniform(0.1, 100), "k": 1})
    post = model.fit(table, noise_sd="sd")
    for text in (repr(post), post._repr_html_()):
        assert "columns: t; coefficients: base, a; parameters: tau, k = 1" in text
    assert list(post.summary().index) == ["base", "a", "tau"]
    assert post.goodness_of_fit().dof == 22


def test_the_export_draws_the_curve_at_its_own_parameters(decay, table):
    post = decay(prior_sd=5.0, noise=bw.Noise(scale=bw.HalfNormal(2))).fit(table, noise_sd="sd")
    groups = ["posterior", "log_likelihood", "prior", "prior_predictive", "log_prior"]
    tree = post.to_datatree(rng=0, groups=groups, names="formula", predictions={"t": [12.0]})

    def mean(group, t):
        base, a, tau = (tree[group][name].values[..., None] for name in ("base", "a", "tau"))
        return base + a * np.exp(-t / tau), tree[group]["scale"].values[..., None] * table["sd"]

    mu, sd = mean("posterior", table["t"])
    assert tree["posterior"]["mu"].values == pytest.approx(mu)
    assert mu.std(axis=(0, 1)) == pytest.approx(post.predict(table).sd, rel=0.06)
    assert tree["log_likelihood"]["counts"].values == pytest.approx(stats.norm.logpdf(table["counts"], mu, sd))
    assert tree["predictions"]["mu"].values == pytest.approx(mean("posterior", 12.0)[0])
    assert tree["log_prior"]["tau"].values == pytest.approx(stats.loguniform.logpdf(tree["posterior"]["tau"], 0.1, 100))
    mu, sd = mean("prior", table["t"])
    assert np.std((tree["prior_predictive"]["counts"].values - mu) / sd) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_the_export_renames_its_own_on_a_clash(table, method):
    model = bw.Model(
        "counts = base + a * exp(-(t / w)**mu)", parameters={"w": bw.Uniform(1, 9), "mu": bw.Uniform(0.2, 3)}
    )
    post = model.fit(table, noise_sd="sd", method=method, rng=0)
    plain, named = (post.to_datatree(rng=0, names=names)["posterior"] for names in ("plain", "formula"))
    assert (set(plain), set(named)) == ({"w_", "w", "mu"}, {"base", "a", "w", "mu", "mu_"})
    assert float(named["mu"].mean()) == pytest.approx(post.hyper["mu"].mean, abs=0.01)
    assert {"w_", "w", "mu"} <= set(model.to_pymc(table, noise_sd="sd").named_vars)


@pytest.mark.parametrize("method", ["auto", "optimize"])
@pytest.mark.parametrize("parameters", [{"tau": bw.LogUniform(0.1, 100)}, {"tau": bw.Uniform(0, 9)}, {"tau": 2}])
def test_a_saved_fit_gives_the_same_answers(decay, table, tmp_path, method, parameters):
    post = decay(parameters=parameters, noise=bw.Noise(scale=bw.Auto())).fit(table, noise_sd="sd", method=method)
    post.save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    assert loaded.model == post.model
    assert pickle.loads(pickle.dumps(post)).predict(table).mean == pytest.approx(post.predict(table).mean)
    pd.testing.assert_frame_equal(loaded.summary(), post.summary())
    assert loaded.predict({"t": [3.0]}).interval() == pytest.approx(post.predict({"t": [3.0]}).interval())


def test_a_version_2_file_loads_for_good(decay, table):
    loaded = bw.load(Path(__file__).with_name("v2_decay.nc"))
    pd.testing.assert_frame_equal(loaded.summary(), decay().fit(table, noise_sd="sd", method="optimize").summary())


def test_an_update_is_the_fit_to_all_the_rows(decay, table, post):
    first, second = ({name: column[start::2] for name, column in table.items()} for start in (0, 1))
    both = decay().fit(first, noise_sd="sd").update(second, noise_sd="sd")
    assert both.summary().to_numpy() == pytest.approx(post.summary().to_numpy(), rel=1e-5)


def test_the_plot_draws_the_curve(post):
    import matplotlib.pyplot as plt

    ax = bw.plots.fit(post)
    t, drawn = max((line.get_xydata() for line in ax.lines), key=len).T
    assert drawn == pytest.approx(post.predict({"t": t}).mean)
    bw.plots.residuals(post)
    plt.close("all")


def test_the_pymc_model_has_the_same_density(decay, table):
    model = decay(noise=bw.Noise(extra_sd=bw.HalfNormal(1))).to_pymc(table, noise_sd="sd")
    point = {"w": np.array([1.0, 5.0]), "log_tau_interval__": np.array(0.3), "extra_sd_log__": np.log(0.2)}
    tau, (t, y, sd) = 0.1 * 1000 ** (1 / (1 + np.exp(-0.3))), table.values()
    X = np.column_stack([np.ones(25), np.exp(-t / tau)])
    expected = stats.norm.logpdf(y, X @ [1, 5], np.hypot(sd, 0.2)).sum() + stats.halfnorm.logpdf(0.2) + np.log(0.2)
    expected += stats.logistic.logpdf(0.3) + np.linalg.slogdet(X.T / (sd**2 + np.median(sd**2)) @ X)[1] / 2
    assert model.compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
def test_check_passes_on_a_decay(decay, table):
    found = decay(noise=bw.Noise(scale=bw.Auto())).fit(table, noise_sd="sd").check(rng=0)
    assert found.status == "pass"
    assert list(found.table.index) == ["base", "a", "scale", "tau"]


@pytest.mark.slow
def test_nuts_starts_at_the_mode_of_a_ragged_posterior():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 50, 30)
    data = {"x": x, "y": np.sin(7 * x) + 0.2 * rng.normal(size=30)}
    model = bw.Model("y = a * sin(w * x)", parameters={"w": bw.Uniform(1, 20)})
    exact, drawn = (model.fit(data, noise_sd=0.2, method=method, rng=0).summary() for method in ("auto", "nuts"))
    assert (np.abs(drawn - exact).max(axis=1) < 0.25 * exact["sd"]).all()


def test_the_command_line(tmp_path, capsys, table, post):
    file, saved = tmp_path / "decay.csv", tmp_path / "fit.nc"
    pd.DataFrame(table | {"TAU": 1}).to_csv(file, index=False)
    command = ["fit", str(file), "counts = base + a * exp(-t / tau)", "--sd", "sd"]
    assert main([*command, "--range", "tau=0.1:100", "--json", "--save", str(saved)]) == 0
    assert json.loads(capsys.readouterr().out)["hyper"]["tau"]["mean"] == pytest.approx(post.hyper["tau"].mean)
    assert bw.load(saved).model.parameters == {"tau": bw.LogUniform(0.1, 100)}
    assert main(["predict", str(saved), str(file)]) == 0
    assert float(capsys.readouterr().out.splitlines()[1].split(",")[-4]) == pytest.approx(post.predict(table).mean[0])
    assert main([*command, "--range", "tau=0:9", "--save", str(saved)]) == 0
    assert bw.load(saved).model.parameters == {"tau": bw.Uniform(0, 9)}
    assert "columns: t; coefficients: base, a; parameters: tau" in capsys.readouterr().out
    assert main(command) == 2
    assert "--range tau=LO:HI" in capsys.readouterr().err
    assert main([*command, "--range", "tau=0.1:100", "--range", "tau=1:2"]) == 2
    assert "twice" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_reml_gives_students_intervals_on_the_rows_less_all_the_unknowns(tmp_path, capsys, table, suffix):
    getattr(pd.DataFrame(table), f"to_{suffix}")(file := tmp_path / f"decay.{suffix}", index=False)
    for equation, dof in (("counts = base + a * exp(-t / tau)", 22), ("counts = 1 + 5 * exp(-t / tau)", 24)):
        assert main(["fit", str(file), equation, "--learn", "scale", "--reml", "--range", "tau=-1:9", "--json"]) == 0
        tau = json.loads(capsys.readouterr().out)["hyper"]["tau"]
        assert (tau["lower"], tau["upper"]) == pytest.approx(stats.t.interval(0.95, dof, tau["mean"], tau["sd"]))


def test_case_matters_on_the_command_line(tmp_path, capsys, table):
    pd.DataFrame(table).to_csv(tmp_path / "decay.csv", index=False)
    assert main(["fit", str(tmp_path / "decay.csv"), "counts = a * t + SD", "--sd", "0.1"]) == 2
    printed = capsys.readouterr()
    assert "'SD' is no column" in printed.err
    assert "Did you mean the column 'sd'" in printed.err
