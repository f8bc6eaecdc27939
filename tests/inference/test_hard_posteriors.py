"""Posteriors whose mass lies far from the obvious start."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayes_wreg as bw

AUTO, FLAT, LINE = bw.Auto(), bw.Flat(), bw.basis.Polynomial(1)
Z = np.random.default_rng(0).normal(size=61)


def student_mean_on_a_grid(y, sd, dof):
    w = np.union1d(np.linspace(-5, 15, 4001), y[-1] + sd[-1] * np.linspace(-200, 200, 4001))
    weights = special.softmax(stats.t(dof).logpdf((y - w[:, None]) / sd).sum(axis=1) + np.log(np.gradient(w)))
    return weights @ w, np.sqrt(np.cov(w, aweights=weights, ddof=0))


@pytest.mark.parametrize(
    ("y", "sd"),
    [
        (np.r_[Z[:10], 10], np.r_[np.ones(10), 0.001]),  # A precise outlier.
        (np.r_[0.3 * Z[:3], 9 + 0.3 * Z[3:6]], np.full(6, 0.3)),  # Two camps, and so two modes.
    ],
)
def test_student_t_weighs_every_choice_of_outliers(y, sd):
    coef = bw.Model(noise=bw.Noise(dof=4)).fit(np.ones(len(y)), y, noise_sd=sd, rng=1).coef
    mean, spread = student_mean_on_a_grid(y, sd, 4)
    assert_allclose([coef.mean[0], coef.sd[0]], [mean, spread], atol=0.1 * spread)


@pytest.mark.parametrize("outlier", [(999, 2), (0.5, 99_999_999)])
@pytest.mark.parametrize("scale", [1, bw.LogNormal(0, 1)])
def test_student_t_survives_a_missing_value_code(outlier, scale):
    x = np.linspace(0, 1, 30)
    x, y = np.r_[x, outlier[0]], np.r_[1 + 2 * x + 0.1 * Z[:30], outlier[1]]
    post = bw.Model(basis=LINE, noise=bw.Noise(dof=4, scale=scale)).fit(x, y, noise_sd=0.1, rng=1, draws=250)
    assert post.row_weight[-1] < 1e-6
    assert_allclose(post.coef.mean, np.polyfit(x[:-1], y[:-1], 1)[::-1], atol=0.1)


@pytest.mark.parametrize(("x", "degree"), [(1.7e9 + 86400 * np.arange(61), 1), (1960.0 + np.arange(61), 2)])
@pytest.mark.parametrize(("prior", "method"), [(AUTO, "auto"), (FLAT, "optimize")])
@pytest.mark.parametrize("stated", [False, True])
def test_a_learned_prior_on_raw_times_finds_the_trend(x, degree, prior, method, stated):
    truth = 10 + ((x - x.mean()) / x.std()) ** degree
    model = bw.Model(basis=bw.basis.Polynomial(degree), prior_sd=prior, noise=bw.Noise(scale=1 if stated else prior))
    post = model.fit(x, truth + 0.1 * Z, noise_sd=0.1 if stated else None, method=method, rng=1)
    assert_allclose(post.predict(x).mean, truth, atol=0.1)
    assert post.goodness_of_fit().chi2 < 100


def test_a_covariate_far_from_zero():
    year = 1960.0 + np.arange(61)
    data = {"X": np.ones(61), "y": np.exp(0.06 * (year - 1990)) * Z}
    model = bw.Model(noise=bw.Noise(scale=FLAT, scale_slope=FLAT))
    raw, centred = (model.fit(**data, noise_covariates=z, method="optimize") for z in (year, year - 1990))
    assert_allclose(raw.hyper["scale_slope"].mean, centred.hyper["scale_slope"].mean, rtol=1e-4)
    with pytest.warns(bw.FitWarning, match="lie far from zero"):
        bw.Model(noise=bw.Noise(scale=bw.HalfNormal(2), scale_slope=AUTO)).fit(**data, noise_covariates=year, rng=1)


def test_covariates_are_matched_by_name():
    z = pd.DataFrame({"a": Z, "b": Z**2})
    post = bw.Model(noise=bw.Noise(scale_slope=[0.1, 0.5])).fit(np.ones(61), Z, noise_sd=1, noise_covariates=z)
    sds = [post.predict_observed(np.ones(61), noise_sd=1, noise_covariates=c).sd for c in (z, z[["b", "a"]], z.values)]
    assert_allclose(sds[1:], [sds[0]] * 2)
    for use in (post.predict_observed, lambda X, **noise: post.update(X, Z, **noise)):
        with pytest.raises(bw.InputError, match="'b', 'A', but the fit had 'a', 'b'"):
            use(np.ones(61), noise_sd=1, noise_covariates=z[["b", "a"]].set_axis(["b", "A"], axis=1))


@pytest.mark.parametrize("ties", [2, 3])
def test_tied_readings_in_a_group(ties):
    data = {"X": np.ones(30 + ties), "y": np.r_[[5.3] * ties, 5 + 0.05 * Z[:30]], "noise_group": [0] * ties + [1] * 30}
    with pytest.raises(bw.InputError, match="perfectly in noise_group 0"):
        bw.Model(noise=bw.Noise(scale=AUTO)).fit(**data)
    assert bw.Model(noise=bw.Noise(scale=bw.LogNormal(-2, 1))).fit(**data).coef.mean[0] < 5.1


def test_z_is_the_normal_score_of_the_classical_t():
    y = Z[:6]
    z = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(np.ones(6), y).goodness_of_fit().z
    rest = np.array([np.delete(y, row) for row in range(6)])
    t = (y - rest.mean(axis=1)) / (rest.std(axis=1, ddof=1) * np.sqrt(1 + 1 / 5))
    assert_allclose(z, stats.norm.ppf(stats.t(4).cdf(t)), atol=1e-5)


def test_a_short_period_over_a_long_span():
    t = np.random.default_rng(1).uniform(0, 400, 61)
    model = bw.Model(kernel=bw.kernels.Periodic(bw.LogNormal(0, 0.5), 2))
    post = model.fit(t, np.sin(2 * np.pi * t / 1.37) + 0.1 * Z, noise_sd=0.1, method="optimize")
    assert_allclose(post.hyper["kernel.period"].mean, 1.37, rtol=1e-3)


def test_an_optimum_on_a_ridge_is_refused():
    with pytest.raises(bw.InputError, match="cannot tell scale from extra_sd"):
        bw.Model(noise=bw.Noise(scale=FLAT, extra_sd=FLAT)).fit(np.ones(61), Z, noise_sd=0.5, method="optimize")
