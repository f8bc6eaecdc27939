"""Derived quantities, true values, heterogeneity, comparison, inversion and the fuller export."""

import json

import arviz_plots as azp
import arviz_stats as azs
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from tests.oracle import random_covariance

FIVE = pd.DataFrame({"x": np.arange(5.0), "y": [10.0, 21, 29, 41, 50]})
BCG = bw.datasets.bcg()
SCATTER = bw.Noise(extra_sd=bw.HalfNormal(1))


def fit(formula="y ~ x", table=FIVE, sd=1, **more):
    return bw.Model(formula, **more).fit(table, noise_sd=sd, missing="drop")


@pytest.fixture(scope="module")
def trials():
    return fit("y ~ ablat", BCG.set_axis(list("abcdefghijklm")), "sd", noise=SCATTER, prior_sd=[2, 0.1])


def test_a_ratio_agrees_with_a_million_independent_draws():
    X = np.vander(FIVE["x"], 2, True)
    a, b = (
        np.random.default_rng(0).multivariate_normal(np.linalg.lstsq(X, FIVE["y"])[0], np.linalg.inv(X.T @ X), 10**6).T
    )
    for expression in ("-Intercept / x", lambda draws: -draws["Intercept"] / draws["x"]):
        ratio, expected = fit().derive(expression, rng=1), -a / b
        assert_allclose([ratio.mean, ratio.sd], [expected.mean(), expected.std()], atol=4 * expected.std() / 300)
        assert_allclose(np.mean(expected[:, None] < ratio.quantile([0.025, 0.5]), axis=0), [0.025, 0.5], rtol=0.08)


def test_a_linear_expression_is_exact(trials):
    derived, expected = trials.derive("1 - (2 * `Intercept` + ablat * 10**2) / -2"), trials.predict({"ablat": [50]})[0]
    assert_allclose(derived.interval(), expected.interval() + 1, rtol=1e-10)
    assert_allclose(trials.derive("extra_sd").interval(), trials.hyper["extra_sd"].interval())


def test_draws_of_coefficients_and_learned_values_are_joint(trials):
    both = trials.derive(lambda d: np.column_stack([abs(d["ablat"] + 0.029), d["extra_sd"]]), rng=0)
    assert both.cov[0, 1] > 0.2 * both.sd.prod()
    assert_allclose(trials.derive("ablat < -0.02", rng=0).mean, trials.coef["ablat"].cdf(-0.02), atol=0.005)
    assert_allclose(trials.derive("extra_sd**2", rng=0).interval(), trials.hyper["extra_sd"].interval() ** 2, rtol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_ratio_whose_denominator_may_vanish_has_no_moments(seed):
    ratio = fit(sd=20).derive("Intercept / x", rng=seed)
    for moment in ("mean", "sd"):
        with pytest.warns(bw.FitWarning, match="'Intercept / x' has tails"):
            assert np.isnan(getattr(ratio, moment))
    assert np.isfinite(ratio.interval()).all()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("intercept / x", "Did you mean 'Intercept'"),
        (lambda draws: draws["X"], "Did you mean 'x'"),
        ("print(x)", "calls only"),
        ("x.mean()", "calls only"),
        ("center(x)", "calls only"),
        ("g[T.b]", "backticks"),
        ("[x for x in x]", "cannot be read"),
        ("x == 'a'", "cannot hold"),
        ("x ^ 2", r"\*\*"),
        ("1 + 1", "names no"),
        ("x / 0", "NaN or infinite"),
        ("log(x - 10)", "NaN or infinite in"),
        (lambda draws: draws["x"].mean(), "gave shape"),
    ],
)
def test_derive_refuses(expression, message):
    with pytest.raises(bw.InputError, match=message):
        fit().derive(expression, draws=200, rng=0)


def test_a_name_with_two_meanings_is_refused():
    post = fit("y ~ extra_sd", FIVE.rename(columns={"x": "extra_sd"}), noise=SCATTER)
    for expression in ("2 * extra_sd", lambda draws: draws["extra_sd"]):
        with pytest.raises(bw.InputError, match="both a coefficient and a learned"):
            post.derive(expression, draws=100)


@pytest.mark.parametrize("name", ["bcg_pooled", "bcg_latitude"])
def test_against_metafor(shared, name):
    expected = json.loads((shared / "answers" / f"{name}.json").read_text())
    post = bw.Model(expected["formula"], noise=bw.Noise(extra_sd=bw.Flat())).fit(BCG, noise_sd="sd", method="optimize")
    found = post.heterogeneity()
    assert_allclose([found.q, found.p_value, found.i2.mean], [expected[k] for k in ("q", "q_p_value", "i2")], rtol=1e-4)
    assert_allclose(
        [post.true_values.mean, post.true_values.sd], [expected["true_mean"], expected["true_sd"]], atol=1e-4
    )


@pytest.mark.parametrize("full", [False, True])
def test_true_values_and_i2_against_a_dense_grid(full):
    rows, X = BCG[:7], np.vander(BCG["ablat"][:7] / 1.0, 2, True)
    S = 0.1 * random_covariance(np.random.default_rng(0), 7) if full else np.diag(rows["sd"] ** 2)
    noise = {"noise_cov": S} if full else {"noise_sd": "sd"}
    post = bw.Model("y ~ ablat", prior_sd=[2, 0.1], noise=SCATTER).fit(rows, **noise)
    taus, y = np.arange(0.0025, 6, 0.005), rows["y"].to_numpy()
    K = X @ np.diag([4, 0.01]) @ X.T + taus[:, None, None] ** 2 * np.eye(7)
    inverse = np.linalg.inv(K + S)
    weights = np.exp(-0.5 * (y @ inverse @ y + np.linalg.slogdet(K + S)[1] + taus**2))
    means, covs = K @ inverse @ y, K - K @ inverse @ K
    cov = np.average(covs, 0, weights) + np.cov(means.T, aweights=weights, ddof=0)
    assert_allclose(post.true_values.mean, np.average(means, 0, weights), atol=1e-4)
    assert_allclose(post.true_values.cov, cov, atol=1e-4)
    assert_allclose(np.cov(post.true_values.sample(40_000, rng=0).T), cov, atol=0.04 * cov.max())
    assert_allclose(post.true_values[:2].linear([1, -1]).cov, cov[0, 0] + cov[1, 1] - 2 * cov[0, 1], atol=1e-4)
    G = np.linalg.inv(S)
    P = G - G @ X @ np.linalg.solve(X.T @ G @ X, X.T @ G)
    i2, found = taus**2 / (taus**2 + 5 / np.trace(P)), post.heterogeneity()
    assert_allclose(found.q, y @ P @ y)
    assert_allclose(found.i2.mean, np.average(i2, weights=weights), atol=1e-3)
    assert_allclose(found.i2.cdf(i2[39:41].mean()), weights[:40].sum() / weights.sum(), atol=1e-3)


def test_true_values_follow_the_index_and_need_no_scatter(trials):
    assert trials.true_values["c"].mean == trials.true_values.mean[2]
    assert_allclose(fit().true_values.cov, fit().predict(FIVE).cov)
    for message, noise in {"no extra_sd": None, "scales the errors": bw.Noise(scale=2, extra_sd=1)}.items():
        with pytest.raises(bw.InputError, match=message):
            fit(noise=noise).heterogeneity()


def test_compare_scores_in_the_units_of_the_column(tmp_path):
    fit("log(y) ~ x", sd=0.2).save(tmp_path / "fit.nc")
    table = bw.compare({"growth": bw.load(tmp_path / "fit.nc"), "line": fit()})
    assert list(table.index) == ["line", "growth"]
    assert_allclose(table["elpd"].astype(float), [-7.89352, -16.6316], rtol=3e-6)
    assert_allclose(table["weight"].astype(float), [1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("response", "slope"),
    [
        ("I(1e-90 * y)", 1e-90),
        ("I(3 - y / (x + 1))", 1 / (FIVE["x"] + 1)),
        ("I(1 / y)", FIVE["y"] ** -2),
        ("sqrt(y)", 0.5 * FIVE["y"] ** -0.5),
        ("I(y**2)", 2 * FIVE["y"]),
        ("log10(y + 1)", 1 / (np.log(10) * (FIVE["y"] + 1))),
        ("scale(y)", 1 / FIVE["y"].std()),
    ],
)
def test_jacobians(response, slope):
    post = fit(f"{response} ~ x", sd=np.mean(slope))
    expected = post.loo().elpd + np.log(slope * np.ones(5)).sum()
    assert_allclose(bw.compare({"a": post, "b": fit()}).loc["a", "elpd"], expected)


def test_compare_refuses_other_rows():
    gaps = FIVE.assign(y=[1, 1, 2, 3, 4], a=[np.nan, 1, 3, 2, 5], b=[1, np.nan, 3, 2, 5])
    for message, fits in {
        "different rows: only one of them has rows 0, 1": {"a": fit("y ~ a", gaps), "b": fit("y ~ b", gaps)},
        "different rows: 5 and 4": {"a": fit(), "b": fit(table=FIVE[1:])},
        "measurements differ": {"a": fit(), "b": fit(table=np.log1p(FIVE))},
        "zero or infinite in row 0": {"a": fit(), "b": fit("sqrt(y - 10) ~ x")},
        "two or more": {"a": fit(), "b": fit().loo()},
    }.items():
        with pytest.raises(bw.InputError, match=message):
            bw.compare(fits)


def test_invert_many_readings_against_a_grid():
    post = fit("y ~ x + I(x**2)", noise=SCATTER)
    readings, sd, grid = np.linspace(22, 38, 300), np.linspace(0.1, 1, 300), np.linspace(-1, 5, 6001)
    x = post.invert(readings, bounds=(-1, 5), noise_sd=sd)
    assert_allclose(x.cdf(x.quantile(0.3)), 0.3, atol=1e-9)
    for row in (0, 170, 299):
        new = post.predict_observed({"x": grid}, noise_sd=sd[row])
        density = np.ptp(new.cdf(readings[row] + np.array([[-1e-3], [1e-3]])), axis=0)
        expected = [np.average(grid, weights=density), np.cov(grid, aweights=density, ddof=0)]
        assert_allclose([x[row].mean, x[row].cov], expected, rtol=1e-5)
        assert_allclose(x[row].cdf(2.0005), density[:3001].sum() / density.sum(), atol=1e-5)


def test_invert_across_a_step():
    post = fit("y ~ I(x > 2.1)", sd=1e-3)
    with pytest.warns(bw.FitWarning, match="piles up"):
        assert_allclose(post.invert(45.5, bounds=(0, 4), noise_sd=0.1).quantile([0.1, 0.5]), [2.29, 3.05], rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ 0 + x + t", None])
def test_invert_with_other_inputs_given(formula):
    table = FIVE.assign(t=[1, 0, 2, 1, 0]).assign(y=lambda rows: 2 * rows["x"] + 3 * rows["t"])
    post = bw.Model(formula).fit(*([table] if formula else [table[["t", "x"]], table["y"]]), noise_sd=1e-8)
    common = {"bounds": (-9, 9), "noise_sd": 0.1}
    assert_allclose(post.invert([7, 7, 9], x="x", given={"t": [1, 2, 1]}, **common).mean, [2, 0.5, 3])
    assert_allclose(post.invert(7, given={"x": 2}, **common).sd, 0.1 / 3, rtol=1e-6)
    for message, more in {"lacks the inputs 't'": {"x": "x"}, "has shape": {"given": {"t": [1, 2]}}}.items():
        with pytest.raises(bw.InputError, match=message):
            post.invert(7, **more, **common)


@pytest.mark.parametrize("names", ["plain", "formula"])
def test_arviz_reads_the_export(trials, names):
    tree = trials.to_datatree(draws=200, chains=2, rng=1, names=names, predictions=BCG[["ablat", "sd"]])
    for plot in (azp.plot_lm, azp.plot_ppc_dist):
        assert plot(tree, backend="matplotlib").viz["figure"].item().axes
    azp.plot_lm(tree, group="predictions", backend="matplotlib")
    plt.close("all")
    assert np.isfinite(azs.psense_summary(tree, var_names="extra_sd")[["prior", "likelihood"]].astype(float)).all(None)
    if names == "formula":
        assert 0.3 < float(azs.bayesian_r2(tree, pred_mean="mu", scale="extra_sd")[0]) < 0.9
        draws = tree["posterior"]
        assert_allclose(draws["mu"].sel(obs="b"), draws["Intercept"] + 55 * draws["ablat"])
        assert_allclose(tree["predictions"]["mu"], draws["mu"])
        assert_allclose(tree["log_prior"]["ablat"], stats.norm(0, 0.1).logpdf(draws["ablat"]))
        assert_allclose(tree["log_prior"]["extra_sd"], stats.halfnorm.logpdf(draws["extra_sd"]))


def test_flat_priors_add_nothing_to_the_log_prior():
    assert "log_prior" not in fit().to_datatree(draws=5).children
    tree = fit(noise=SCATTER).to_datatree(draws=200, rng=0)
    assert not tree["log_prior"]["w"].any()
    assert azs.psense_summary(tree).loc["extra_sd", "prior"] > 0


def test_awkward_names_and_a_full_prior(tmp_path):
    table = FIVE.assign(mu=[1, 0, 2, 1, 0], draw=list("ababc"))
    tree = fit("I(y / 2) ~ mu + draw", table).to_datatree(draws=5, names="formula", predictions=table)
    assert list(tree["posterior"].data_vars) == ["Intercept", "mu_", "draw_", "mu"]
    assert list(tree["predictions"].data_vars) == ["mu"]
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    cov = [[400, 10], [10, 100]]
    tree = fit(prior_cov=cov).to_datatree(draws=5)
    assert_allclose(tree["log_prior"]["w"], stats.multivariate_normal(cov=cov).logpdf(tree["posterior"]["w"]))


@pytest.mark.parametrize("amplitude", [2.0, bw.HalfNormal(2)])
def test_prior_predictive(amplitude):
    post = fit(prior_sd=[1, 1], prior_mean=[10, 10], kernel=bw.kernels.RBF(1, amplitude, columns=["x"]))
    y = post.to_datatree(groups="prior_predictive", rng=0)["prior_predictive"]["y"].values.reshape(-1, 5)
    x = FIVE["x"].to_numpy()
    cov = 1 + np.outer(x, x) + 4 * np.exp(-0.5 * np.subtract.outer(x, x) ** 2) + np.eye(5)
    assert_allclose(y.mean(axis=0), 10 + 10 * x, atol=0.3)
    assert_allclose(np.cov(y.T), cov, rtol=0.1, atol=0.6)


def test_a_prior_predictive_needs_proper_priors():
    with pytest.raises(bw.InputError, match=r"flat for 'Intercept'.*prior_sd=") as caught:
        fit(prior_sd=100).to_datatree(groups="prior_predictive")
    assert caught.value.argument == "prior_sd"


def test_half_student_t(tmp_path):
    post = fit("y ~ 1", BCG, "sd", noise=bw.Noise(extra_sd=bw.HalfStudentT(3, 0.5)), prior_sd=[2])
    tree = post.to_datatree(rng=0)
    expected = stats.t(3, scale=0.5)
    assert_allclose(tree["log_prior"]["extra_sd"], np.log(2 * expected.pdf(tree["posterior"]["extra_sd"])))
    assert_allclose(tree["prior"]["extra_sd"].median(), expected.ppf(0.75), rtol=0.08)
    post.save(tmp_path / "fit.nc")
    assert bw.load(tmp_path / "fit.nc").model == post.model
