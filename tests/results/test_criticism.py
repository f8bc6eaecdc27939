"""Leave-one-out, goodness of fit, inversion and the printed report."""

import arviz_stats as azs
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from tests.oracle import log_restricted, random_covariance

RNG = np.random.default_rng(0)
X = np.linspace(0, 4, 9)
Y = 1 + 2 * X + 0.3 * RNG.normal(size=9)
LINE = bw.basis.Polynomial(1)


@pytest.mark.parametrize("kernel", [None, bw.kernels.RBF(1)])
@pytest.mark.parametrize("full", [False, True])
def test_loo_equals_refits(kernel, full):
    S = 0.1 * random_covariance(np.random.default_rng(1), 9)
    S = S if full else np.diag(np.diag(S))
    post = bw.Model(basis=LINE, kernel=kernel).fit(X, Y, **({"noise_cov": S} if full else {"noise_var": np.diag(S)}))
    C, design = S + (kernel(X, X) if kernel else 0), LINE(X)
    others = [np.delete(np.arange(9), row) for row in range(9)]
    expected = [log_restricted(Y, C, design) - log_restricted(Y[r], C[np.ix_(r, r)], design[r]) for r in others]
    assert_allclose(post.loo().elpd_i, expected, rtol=1e-9)
    assert_allclose(post.loo().elpd, sum(expected))


def test_loo_of_the_worked_example():
    post = bw.Model(prior_sd=[1]).fit([1, 1], [1, 2], noise_sd=1)
    assert_allclose(post.loo().elpd_i, [-1.121671, -1.871671], atol=1e-6)


@pytest.mark.parametrize("noise", [{"noise_sd": 1}, {"noise_cov": np.eye(9) + 0.5}])
def test_loo_names_a_row_that_alone_identifies_a_coefficient(noise):
    y = np.where(np.arange(9) == 0, np.nan, Y)
    post = bw.Model().fit(np.column_stack([LINE(X), np.arange(9) == 5]), y, missing="drop", **noise)
    with pytest.raises(bw.InputError, match="undefined for row 5 "):
        post.loo()
    with pytest.warns(bw.FitWarning, match="z is NaN for row 5 "):
        assert np.isnan(post.goodness_of_fit().z).sum() == 1


def test_compare_takes_loo():
    fits = {f"degree {d}": bw.Model(basis=bw.basis.Polynomial(d)).fit(X, Y, noise_sd=0.3).loo() for d in (0, 1)}
    assert azs.compare(fits).index[0] == "degree 1"
    assert "elpd_loo" in str(fits["degree 1"])
    assert 1 < fits["degree 1"].p < 4


@pytest.mark.parametrize("kernel", [None, bw.kernels.RBF(1)])
def test_the_p_value_is_uniform_under_the_model(kernel):
    rng, S = np.random.default_rng(2), random_covariance(np.random.default_rng(3), 9)
    model = bw.Model(basis=LINE, prior_sd={"x": 2}, prior_mean={"x": 1}, kernel=kernel)
    ys = 50 + rng.multivariate_normal(X, S + 4 * np.outer(X, X) + (kernel(X, X) if kernel else 0), 500)
    results = [model.fit(X, y, noise_cov=S).goodness_of_fit() for y in ys]
    assert results[0].dof == 8
    assert stats.kstest([result.p_value for result in results], "uniform").pvalue > 1e-3
    assert stats.kstest([result.z[0] for result in results], "norm").pvalue > 1e-3


def test_the_report_flags_a_bad_chi2_and_names_the_cure():
    model = bw.Model(basis=LINE)
    sound = str(model.fit(X, Y, noise_sd=0.3))
    assert "on 7 degrees of freedom" in sound and "scatter" not in sound
    assert "extra_sd=bw.Auto()" in str(model.fit(X, Y, noise_sd=0.03))
    assert "scatter less than stated" in model.fit(X, Y, noise_sd=30)._repr_html_()
    learned = bw.Model(basis=LINE, noise=bw.Noise(scale=bw.Auto())).fit(X, Y, noise_sd=0.03).goodness_of_fit()
    assert np.isnan(learned.p_value) and "noise was learned" in str(learned)
    assert np.isfinite(learned.z).all()


def test_the_report_keeps_names_as_text_and_enough_digits():
    post = bw.Model().fit(pd.DataFrame({"<b>$x$": np.ones(9)}), 1e9 + 0.125 + 0 * Y, noise_sd=0.003)
    assert "&lt;b&gt;$x$" in post._repr_html_()
    assert "1000000000.125" in str(post)
    assert list(post.summary().columns) == ["mean", "sd", "lower", "upper"]
    assert "(90 more)" in str(bw.Model(prior_sd=1).fit(np.eye(100), np.ones(100), noise_sd=1))


def test_invert_a_precise_line_is_gaussian():
    post = bw.Model(basis=LINE).fit(X, 1 + 2 * X, noise_sd=1e-9)
    x = post.invert([3.0, 8.0], bounds=(-1000, 1000), noise_sd=[1e-4, 0.5])
    assert_allclose(x.mean, [1, 3.5], rtol=1e-6)
    assert_allclose(x.sd, [5e-5, 0.25], rtol=1e-4)
    assert_allclose((x.interval() - x.mean[:, None]) / x.sd[:, None], [[-1.959964, 1.959964]] * 2, rtol=1e-4)
    for use in (lambda: x.cov, lambda: x.sample(3)):
        with pytest.raises(bw.InputError, match="one by one"):
            use()


def test_invert_finds_both_branches():
    post = bw.Model("y ~ x + I(x**2)").fit({"x": X, "y": (X - 2) ** 2}, noise_sd=1e-6)
    with pytest.warns(bw.FitWarning, match="1 or 3"):
        x = post.invert(1.0, bounds=(0, 4.1), noise_sd=1e-5)
    assert x.mean.shape == ()
    assert np.isnan([x.mean, x.sd]).all()
    assert_allclose(x.interval(), [1, 3], atol=1e-4)
    assert abs(np.mean(x.sample(4000, rng=1) < 2) - 0.5) < 0.03


def test_invert_with_learned_noise_follows_the_classical_t():
    post = bw.Model(basis=LINE, noise=bw.Noise(scale=bw.LogFlat())).fit(X, Y)
    grid, design = np.linspace(-1, 5, 20_001), LINE(X)
    coef, rss = np.linalg.lstsq(design, Y)[:2]
    spread = np.sqrt(rss / 7 * (1 + np.sum(LINE(grid) @ np.linalg.inv(design.T @ design) * LINE(grid), axis=1)))
    density = stats.t(7, LINE(grid) @ coef, spread).pdf(6.0)
    x = post.invert(6.0, bounds=(-1, 5))
    assert_allclose(
        [x.mean, x.cov], [np.average(grid, weights=density), np.cov(grid, aweights=density, ddof=0)], rtol=1e-3
    )


def test_invert_warns_and_refuses():
    post = bw.Model(basis=LINE).fit(X, Y, noise_sd=0.3)
    with pytest.warns(bw.FitWarning, match="row 1 .*piles up at a bound"):
        assert post.invert([5, 9.6], bounds=(0, 4), noise_sd=0.3).mean[1] > 3.8
    bowl = bw.Model(basis=bw.basis.Polynomial(2)).fit(X, (X - 2) ** 2, noise_sd=0.001)
    with pytest.warns(bw.FitWarning, match="no x within the bounds explains"):
        bowl.invert(-1, bounds=(0, 4), noise_sd=0.1)
    varying = bw.Model(basis=LINE, noise=bw.Noise(scale_slope=0.1)).fit(X, Y, noise_sd=1, noise_covariates=X)
    for message, use in {
        "need their own noise": lambda: post.invert(5, bounds=(0, 4)),
        "upper of bounds must be above": lambda: post.invert(5, bounds=(4, 0), noise_sd=1),
        "one input": lambda: bw.Model().fit(LINE(X), Y, noise_sd=1).invert(5, bounds=(0, 4), noise_sd=1),
        "noise_covariates": lambda: varying.invert(5, bounds=(0, 4), noise_sd=1),
    }.items():
        with pytest.raises(bw.InputError, match=message):
            use()


@pytest.mark.slow
def test_invert_against_pymc():
    import pymc as pm

    from bayes_wreg.pymc._sampling import sample

    x = bw.Model(basis=LINE, prior_sd=[5, 5]).fit(X, Y, noise_sd=1).invert(8.0, bounds=(-2, 9), noise_sd=0.5)
    with pm.Model() as model:
        w, unknown = pm.Normal("w", 0, 5, shape=2), pm.Uniform("x", -2, 9)
        pm.Normal("y", w[0] + w[1] * X, 1, observed=Y)
        pm.Normal("reading", w[0] + w[1] * unknown, 0.5, observed=8.0)
    trace = sample(model, draws=2000, chains=4, rng=np.random.default_rng(1), progress=False)
    row = azs.summary(trace, var_names=["x"], round_to="none").astype(float).loc["x"]
    assert abs(x.mean - row["mean"]) < 4 * row["mcse_mean"]
    assert abs(x.sd - row["sd"]) < 4 * row["mcse_sd"]
