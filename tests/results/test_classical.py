"""`method="reml"`, and Student's t wherever one optimised scale is the only variance."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats

import bayes_wreg as bw

FIVE = pd.DataFrame({"x": [0, 1, 2, 3, 4.0], "y": [1, 3, 2, 6, 7.0]})
SUBSTRATE = np.array([0.5, 1, 2, 4, 8, 16])
RATES = pd.DataFrame({"x": SUBSTRATE, "y": 10 * SUBSTRATE / (2 + SUBSTRATE) + [0.2, -0.3, 0.1, 0.3, -0.2, 0.1]})
MICHAELIS = "y = V*x/(K + x)"


def least_squares(table):
    return optimize.curve_fit(lambda x, V, K: V * x / (K + x), table["x"], table["y"], [10, 2], xtol=1e-14, ftol=1e-14)


@pytest.mark.parametrize(
    ("noise", "method"),
    [(None, "reml"), (bw.Noise(scale=bw.LogFlat()), "reml"), (bw.Noise(scale=bw.Flat()), "optimize")],
)
def test_a_line_has_the_intervals_of_ordinary_least_squares(noise, method, tmp_path):
    bw.Model("y ~ x", noise=noise).fit(FIVE, method=method).save(tmp_path / "fit.nc")
    post = bw.load(tmp_path / "fit.nc")
    ols = smf.ols("y ~ x", FIVE).fit()
    new = pd.DataFrame({"x": [1.5, 9]})

    np.testing.assert_allclose(post.coef.sd, ols.bse, rtol=1e-6)
    np.testing.assert_allclose(post.coef.interval(), ols.conf_int(), rtol=1e-6)
    np.testing.assert_allclose(post.coef.interval(0.8, kind="hdi"), ols.conf_int(0.2), rtol=1e-6)
    np.testing.assert_allclose(2 * post.coef.cdf(0), ols.pvalues, rtol=1e-5)
    np.testing.assert_allclose(post.predict(new).interval(), ols.get_prediction(new).conf_int(), rtol=1e-6)
    np.testing.assert_allclose(post.predict_observed(new).interval(), ols.get_prediction(new).conf_int(obs=True), 1e-6)
    np.testing.assert_allclose(post.derive("Intercept + 9 * x").interval(), ols.t_test([1, 9]).conf_int()[0], 1e-6)
    assert "Student's t on 3 degrees of freedom" in repr(post)


def test_draws_and_the_export_follow_the_same_t():
    post = bw.Model("y ~ x").fit(FIVE, method="reml")
    new = {"x": [6.0]}
    tree = post.to_datatree(draws=5000, rng=0, predictions=new)
    difference = post.predict_observed({"x": [6.0, 1.0]}).linear([1, -1])
    for distribution, draws in (
        (post["x"], post["x"].sample(20_000, rng=0)),
        (post["x"], tree["posterior"]["w"].values[..., 1]),
        (post.predict_observed(new), post.predict_observed(new).sample(20_000, rng=0)),
        (post.predict_observed(new), tree["predictions"]["y"].values),
        (difference, difference.sample(20_000, rng=0)),
    ):
        scores = (draws.ravel() - distribution.mean.item()) / distribution.sd.item()
        assert stats.kstest(scores, stats.t(3).cdf).pvalue > 1e-3
    assert difference.quantile(0.975) == pytest.approx(difference.mean + stats.t.ppf(0.975, 3) * difference.sd)


def test_a_ratio_has_fiellers_interval_and_a_classical_sd():
    table = pd.DataFrame({"x": np.arange(6.0), "y": 5 + 2 * np.arange(6) + [0.2, -0.3, 0.1, 0.3, -0.2, 0.1]})
    ols = smf.ols("y ~ x", table).fit()
    root = -ols.params["Intercept"] / ols.params["x"]

    def excess(x):
        return abs(ols.t_test([1, x]).tvalue.item()) - stats.t.ppf(0.975, 4)

    fieller = [optimize.brentq(excess, root - 5, root), optimize.brentq(excess, root, root + 5)]
    ratio = bw.Model("y ~ x").fit(table, method="reml").derive("-Intercept / x", rng=0)
    np.testing.assert_allclose(ratio.interval(), fieller, atol=0.015)
    assert ratio.sd == pytest.approx(ols.t_test([1, root]).sd.item() / ols.params["x"], rel=0.02)


@pytest.mark.parametrize("prior", [bw.LogUniform(0.01, 100), bw.LogNormal(3, 0.3), bw.Normal(5, 0.5)])
def test_an_equation_has_the_intervals_of_nonlinear_least_squares_whatever_its_prior(prior, tmp_path):
    bw.Model(MICHAELIS, parameters={"K": prior}).fit(RATES, method="reml").save(tmp_path / "fit.nc")
    post = bw.load(tmp_path / "fit.nc")
    estimate, covariance = least_squares(RATES)
    sd = np.sqrt(covariance.diagonal())

    np.testing.assert_allclose(post[["V", "K"]].mean, estimate, rtol=1e-6)
    np.testing.assert_allclose(post[["V", "K"]].cov, covariance, rtol=1e-4)
    expected = estimate[:, None] + np.outer(sd, stats.t.ppf([0.025, 0.975], 4))
    np.testing.assert_allclose(post.summary().loc[["V", "K"], ["lower", "upper"]], expected, rtol=1e-4)


def test_an_inverted_reading_has_the_t_density_of_the_reading():
    model = bw.Model(MICHAELIS, parameters={"K": bw.LogUniform(0.01, 100)}, noise=bw.Noise(scale=bw.Flat()))
    post = model.fit(RATES, method="optimize")
    grid = np.linspace(0, 16, 32_001)
    reading = post.predict_observed({"x": grid})
    inverted = post.invert(4.0, bounds=(0, 16))

    density = stats.t.pdf(4.0, 4, reading.mean, reading.sd)
    expected = np.interp([0.025, 0.975], np.cumsum(density) / density.sum(), grid)
    np.testing.assert_allclose(inverted.interval(), expected, atol=1e-3)
    normal = stats.norm.pdf(4.0, reading.mean, reading.sd)
    assert inverted.sd == pytest.approx(np.sqrt(np.cov(grid, aweights=normal, ddof=0)), rel=1e-4)


def test_other_variances_are_plugged_in_and_the_fit_says_so():
    post = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.Auto())).fit(
        bw.datasets.bcg(), noise_sd="sd", method="reml"
    )
    assert post["extra_sd"].mean ** 2 == pytest.approx(0.0764, abs=1e-4)  # As metafor's rma gives.
    np.testing.assert_allclose(post.coef.quantile(0.975), post.coef.mean + stats.norm.ppf(0.975) * post.coef.sd)
    assert "variances were plugged in" in repr(post)


def test_reml_makes_every_auto_flat():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.repeat(np.arange(8), 5), "x": rng.uniform(0, 10, 40)})
    table["y"] = np.sin(table["x"]) + rng.normal(size=8)[table["g"]] + rng.normal(0, 0.3, 40)

    def models(prior):
        noise = bw.Noise(scale=prior)
        yield bw.Model("y ~ x + (1 | g)", noise=noise, group_sd=prior)
        yield bw.Model("y ~ x + C(g)", noise=noise, prior_sd={"C(g)": prior})
        yield bw.Model("y ~ C(g)", noise=noise, kernel=bw.kernels.RBF(prior, prior, columns="x"))

    for auto, flat in zip(models(bw.Auto()), models(bw.Flat()), strict=True):
        pd.testing.assert_frame_equal(
            auto.fit(table, method="reml").summary(), flat.fit(table, method="optimize").summary()
        )


def test_reml_works_on_summaries_and_updates():
    model = bw.Model("y ~ x")
    whole = model.fit(FIVE, method="reml").summary()
    pieces = model.fit(model.summarize(FIVE[:2]) + model.summarize(FIVE[2:]), method="reml")
    updated = model.fit(FIVE[:3], method="reml").update(FIVE[3:])
    for post in (pieces, updated):
        np.testing.assert_allclose(post.summary(), whole, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"prior_sd": 10}, "prior_sd"),
        ({"prior_precision": {"x": 2}}, "prior_precision"),
        ({"prior_cov": np.eye(2)}, "prior_cov"),
        ({"prior_sd": bw.HalfNormal(1)}, "prior_sd"),
        ({"noise": bw.Noise(scale=bw.HalfNormal(1))}, "scale"),
        ({"kernel": bw.kernels.RBF(bw.LogNormal(), columns="x")}, "kernel.lengthscale"),
        ({"formula": "y ~ (1 | x)", "group_sd": bw.HalfNormal(1)}, "group_sd"),
        ({"formula": "y ~ (x | g)", "group_corr": bw.LKJ(2)}, "group_corr"),
    ],
)
def test_reml_refuses_a_proper_prior(arguments, name):
    with pytest.raises(bw.InputError, match=r'has flat priors.*method="optimize"') as raised:
        bw.Model(**{"formula": "y ~ x", **arguments}).fit(FIVE, method="reml")
    assert raised.value.argument == name


def test_reml_refuses_what_optimize_refuses():
    with pytest.raises(bw.InputError, match="no marginal density"):
        bw.Model("y ~ x", noise=bw.Noise(dof=4)).fit(FIVE, method="reml")
    with pytest.raises(bw.InputError, match="cannot tell scale from extra_sd"):
        bw.Model("y ~ x", noise=bw.Noise(scale=bw.Auto(), extra_sd=bw.Auto())).fit(FIVE, noise_sd=1, method="reml")
