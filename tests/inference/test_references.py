"""Learned values against R (metafor, nlme, lm), classical results, and brute-force integration."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bayes_wreg as bw
from tests.oracle import log_restricted, random_covariance

FLAT = bw.Flat()
REML = {
    "extra_scatter_reml": bw.Noise(extra_sd=FLAT),
    "scale_reml": bw.Noise(scale=FLAT),
    "group_sd_reml": bw.Noise(scale=FLAT),
    "log_sd_reml": bw.Noise(scale=FLAT, scale_slope=FLAT),
}


def reference_fits(shared, kinds):
    for file in sorted((shared / "references").glob("*.json")):
        for case in json.loads(file.read_text())["fits"]:
            if case["kind"] in kinds:
                yield pd.read_csv(file.with_suffix(".csv")), case, case["expected"]


def test_reml(shared):
    cases = list(reference_fits(shared, REML))
    assert len(cases) == 7
    for table, case, expected in cases:
        post = bw.Model(case["formula"], noise=REML[case["kind"]]).fit(
            table,
            noise_sd=case["noise_sd"],
            noise_group=case["noise_group"],
            noise_covariates=case["noise_terms"] and case["noise_terms"].split()[-1].lstrip("~"),
            method="optimize",
        )
        assert_allclose(post.coef.mean, expected["coef"], rtol=1e-4)
        assert_allclose(post.coef.sd, expected["coef_sd"], rtol=1e-4)
        if "group_sd" in expected:
            expected["scale"] = [expected["group_sd"][label] for label in post.noise_groups]
        if "log_sd_coef" in expected:
            expected["scale"], expected["scale_slope"] = np.exp(expected["log_sd_coef"][0]), expected["log_sd_coef"][1:]
        for name, value in post.hyper.items():
            assert_allclose(value.mean, expected[name], rtol=1e-4)
            assert value.mean.shape == np.shape(expected[name])
            assert np.isnan(value.sd).all() and np.isnan(value.interval()).all()


def test_posteriors(shared):
    cases = list(reference_fits(shared, ["posterior"]))
    assert len(cases) == 3
    for table, case, expected in cases:
        prior_sd = [case["priors"].pop("coef_sd")] * len(expected["coef"])
        ((name, (family, size)),) = case["priors"].items()
        noise = bw.Noise(**{name: getattr(bw, family)(size)})
        post = bw.Model(case["formula"], prior_sd=prior_sd, noise=noise).fit(table, noise_sd=case["noise_sd"])
        assert_allclose((post.coef.mean - expected["coef"]) / expected["coef_sd"], 0, atol=1e-6)
        assert_allclose(post.coef.sd, expected["coef_sd"], rtol=1e-6)
        value = post.hyper[name]
        assert_allclose([value.mean, value.sd], [expected[f"{name}_mean"], expected[f"{name}_sd"]], rtol=1e-6)


def classical(n, offset=0.0):
    rng = np.random.default_rng(n)
    X, sd = np.column_stack([np.ones(n), rng.normal(size=n)]), rng.uniform(0.5, 2, n)
    y = np.round(1024 * sd * rng.normal(size=n)) / 1024
    cov = np.linalg.inv(X.T / sd**2 @ X)
    mean = cov @ (X.T / sd**2 @ y)
    variance = np.sum(((y - X @ mean) / sd) ** 2) / (n - 2)
    post = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(X, y + offset, noise_sd=sd)
    return post, mean + np.array([offset, 0]), cov, variance


@pytest.mark.parametrize(("n", "offset"), [(3, 0), (4, 0), (5, 0), (12, 0), (12, 2.0**30), (5000, 0)])
def test_classical_student_t_intervals(n, offset):
    post, mean, cov, variance = classical(n, offset)
    scale, levels, x = np.sqrt(variance * np.diag(cov)), np.array([0.025, 0.975]), np.array([1, 2.0])
    t = stats.t(n - 2).ppf(levels)
    assert_allclose((post.coef.interval() - mean[:, None]) / scale[:, None], [t, t], rtol=1e-6)
    new = (post.predict_observed([x], noise_sd=3).interval()[0] - x @ mean) / np.sqrt(variance * (x @ cov @ x + 9))
    assert_allclose(new, t, rtol=1e-6)
    assert_allclose(
        post.hyper["scale"].interval(), np.sqrt((n - 2) * variance / stats.chi2(n - 2).isf(levels)), rtol=1e-5
    )
    if n > 4:
        assert_allclose(post.coef.cov, variance * cov * (n - 2) / (n - 4), rtol=1e-6)


def test_moments_that_do_not_exist():
    post, mean, *_ = classical(4)
    assert_allclose(post.coef.mean, mean)
    for part in (post.coef, post.hyper["scale"], post.predict([[1, 1]])):
        with pytest.warns(bw.FitWarning, match="sd does not exist"):
            assert np.isnan(part.sd).all()
    with pytest.warns(bw.FitWarning, match="mean does not exist"):
        assert np.isnan(classical(3)[0].coef.mean).all()


def test_a_heavy_tail_spares_what_it_does_not_reach():
    y, groups = [0.1, -0.3, 0.4, 0.2, -0.1, 0.0, 0.3, 2.0], list("aaaaaaab")
    post = bw.Model(noise=bw.Noise(scale=bw.HalfCauchy(1))).fit(np.ones(8), y, noise_group=groups)
    assert np.isfinite(post.coef.sd).all()
    with pytest.warns(bw.FitWarning, match="does not exist"):
        assert list(np.isnan(post.hyper["scale"].sd)) == [False, True]
    with pytest.warns(bw.FitWarning, match="does not exist"):
        assert list(np.isnan(post.predict_observed([1, 1], noise_group=["a", "b"]).sd)) == [False, True]


PRIORS = [
    (bw.HalfNormal(0.7), stats.halfnorm(scale=0.7)),
    (bw.HalfCauchy(0.7), stats.halfcauchy(scale=0.7)),
    (bw.Exponential(2), stats.expon(scale=0.5)),
    (bw.LogNormal(-1, 0.6), stats.lognorm(0.6, scale=np.exp(-1))),
    (bw.Gamma(2, 3), stats.gamma(2, scale=1 / 3)),
    (bw.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
]


@pytest.mark.parametrize(("prior", "density"), PRIORS)
@pytest.mark.parametrize("full", [False, True])
def test_evidence_and_leave_one_out_by_brute_force(prior, density, full):
    rng = np.random.default_rng(4)
    X, y, S = rng.normal(size=(7, 2)), rng.normal(size=7), 0.2 * random_covariance(rng, 7)
    S = S if full else np.diag(np.diag(S))

    def evidence(rows):
        C = (X @ X.T + S)[np.ix_(rows, rows)]
        joint = lambda t: density.pdf(t) * np.exp(log_restricted(y[rows], C + t**2 * np.eye(len(C)), X[rows, :0]))  # noqa: E731
        return np.log(integrate.quad(joint, 0, np.inf, epsabs=0, epsrel=1e-9)[0])

    noise = {"noise_cov": S} if full else {"noise_var": np.diag(S)}
    post = bw.Model(prior_sd=[1, 1], noise=bw.Noise(extra_sd=prior)).fit(X, y, **noise)
    whole = evidence(np.arange(7))
    assert_allclose(post.log_evidence, whole, atol=1e-7)
    assert_allclose(
        post.loo().elpd_i[[0, 6]], [whole - evidence(np.arange(1, 7)), whole - evidence(np.arange(6))], atol=1e-5
    )
    draws = post.to_datatree(groups=["prior"], rng=1)["prior"]["extra_sd"].values.ravel()
    assert stats.kstest(draws, density.cdf).pvalue > 1e-3


def on_a_grid(log_density, axes):
    """The log integral, and the mean and sd of each positive value, from an even grid in their logarithms."""
    u = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    heights = np.array([log_density(*np.exp(point)) for point in u]) + u.sum(axis=1)
    weights = special.softmax(heights)
    mean = weights @ np.exp(u)
    cell = sum(np.log(axis[1] - axis[0]) for axis in axes)
    return special.logsumexp(heights) + cell, mean, np.sqrt(weights @ (np.exp(u) - mean) ** 2)


def test_a_random_effect_with_mass_near_zero():
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"lab": np.repeat(list("abcde"), 3), "y": 100 + rng.normal(size=15)})
    Z = pd.get_dummies(table["lab"]).to_numpy(float)

    def log_density(tau, scale):
        C = tau**2 * Z @ Z.T + scale**2 * np.eye(15)
        return log_restricted(table["y"].to_numpy() - 100, C, np.ones((15, 1))) - tau**2 / 2 - scale**2 / 8

    model = bw.Model("y ~ lab", prior_sd={"lab": bw.HalfNormal(1)}, noise=bw.Noise(scale=bw.HalfNormal(2)))
    post = model.fit(table)
    _, mean, sd = on_a_grid(log_density, [np.arange(-14, 2.2, 0.25), np.arange(-2, 2, 0.1)])
    assert len(post.coef_names) == 6
    assert_allclose([post.hyper[name].mean for name in ("prior_sd.lab", "scale")], mean, rtol=1e-4)
    assert_allclose([post.hyper[name].sd for name in ("prior_sd.lab", "scale")], sd, rtol=1e-4)


def test_a_second_mode():
    """The data conflict with the prior on the mean: either they are precise and it is off, or they are noisy."""
    y = 7.85 + np.array([-0.02, 0.01, 0.03, -0.01, 0.0, 0.02])

    def log_density(scale):
        return log_restricted(y, 1 + scale**2 * np.eye(6), np.ones((6, 0))) + stats.lognorm(4).logpdf(scale)

    axis = np.arange(-8, 8, 0.02)
    evidence, mean, _ = on_a_grid(log_density, [axis])
    with pytest.warns(bw.FitWarning, match="conflict"):
        post = bw.Model(prior_sd=[1], noise=bw.Noise(scale=bw.LogNormal(0, 4))).fit(np.ones(6), y)
    assert 0.05 < np.mean(post.hyper["scale"].sample(4000, rng=1) < 0.5) < 0.95
    assert_allclose([post.log_evidence, post.hyper["scale"].mean], [evidence, mean[0]], rtol=1e-6)


def test_the_sampler_against_a_grid():
    rng = np.random.default_rng(6)
    X, groups = rng.normal(size=(16, 3)), np.arange(16) % 2
    y = X @ [1, -1, 0.5] + np.where(groups, 1.0, 0.2) * rng.normal(size=16)

    def log_density(tau, first, second):
        C = tau**2 * X @ X.T + np.diag(np.where(groups, second, first) ** 2)
        return log_restricted(y, C, X[:, :0]) - (tau**2 + first**2 + second**2) / 2 + 1.5 * np.log(2 / np.pi)

    evidence, mean, sd = on_a_grid(log_density, [np.arange(-2, 2, 0.2), np.arange(-4, 1.5, 0.2), np.arange(-2, 2, 0.2)])
    model = bw.Model(prior_sd=bw.HalfNormal(1), noise=bw.Noise(scale=bw.HalfNormal(1)))
    post = model.fit(X, y, noise_group=groups, rng=1)
    table = post.summary().iloc[3:]
    assert list(table.index) == ["prior_sd", "scale[0]", "scale[1]"]
    assert_allclose((table["mean"] - mean) / sd, 0, atol=0.1)
    assert_allclose(table["sd"], sd, rtol=0.15)
    assert_allclose(post.log_evidence, evidence, atol=0.05)
    assert post.summary().equals(model.fit(X, y, noise_group=groups, rng=1).summary())


def test_rows_with_equal_errors_are_reduced_without_changing_the_answer():
    rng = np.random.default_rng(7)
    x, sd = rng.normal(size=1500), rng.choice([0.5, 1.0, 2.0], 1500)
    y = x + np.hypot(sd, 0.7) * rng.normal(size=1500)
    model = bw.Model(noise=bw.Noise(extra_sd=bw.HalfNormal(1)))
    few, many = model.fit(x, y, noise_sd=sd), model.fit(x, y, noise_sd=sd * (1 + 1e-12 * rng.random(1500)))
    assert few._fit.solver.strata is not None and many._fit.solver.strata is None
    assert_allclose(few.summary(), many.summary(), rtol=1e-7)


def test_a_learned_prior_on_wide_data():
    rng = np.random.default_rng(8)
    X, y = rng.normal(size=(10, 300)), rng.normal(size=10)
    post = bw.Model(prior_sd=bw.HalfNormal(1)).fit(X, y, noise_sd=0.1)

    def log_density(tau):
        return log_restricted(y, tau**2 * X @ X.T + 0.01 * np.eye(10), X[:, :0]) + stats.halfnorm.logpdf(tau)

    evidence, mean, _ = on_a_grid(log_density, [np.arange(-8, 2, 0.05)])
    assert post.form == "dual"
    assert_allclose([post.log_evidence, post.hyper["prior_sd"].mean], [evidence, mean[0]], rtol=1e-6)


@pytest.mark.parametrize("intercept", [1.0, np.inf])
def test_wide_data_are_narrowed_without_changing_the_answer(intercept):
    rng = np.random.default_rng(9)
    table = pd.DataFrame({"x": rng.uniform(0, 1, 8), "z": rng.uniform(0, 1, 8), "y": rng.normal(size=8)})
    shared, fixed = "bs(x, df=70)", "bs(z, df=50)"
    prior_sd = {"Intercept": intercept, shared: bw.LogNormal(0, 0.5), fixed: rng.uniform(0.5, 2, 50)}
    prior_mean = rng.normal(size=121)
    if np.isinf(intercept):
        prior_mean[0] = 0.0
    model = bw.Model(f"y ~ {shared} + {fixed}", prior_sd=prior_sd, prior_mean=prior_mean)
    post = model.fit(table, noise_sd=0.3)
    assert post._fit.solver.narrow.problem.rows.X.shape == (8, 16 + np.isinf(intercept))
    weights, points = post._fit.learned.weights, post._fit.learned.points[:, 0]
    parts = [replace(model, prior_sd=prior_sd | {shared: tau}).fit(table, noise_sd=0.3) for tau in points]
    new = table.assign(x=table["x"].to_numpy()[::-1])
    for of in (lambda fit: fit.coef, lambda fit: fit.predict(new)):
        means, got = np.array([of(part).mean for part in parts]), of(post)
        cov = np.cov(means.T, aweights=weights, ddof=0) + np.average([of(p).cov for p in parts], 0, weights)
        assert_allclose(got.mean, weights @ means, atol=1e-10)
        assert_allclose(got.cov, cov, atol=1e-10)
        assert_allclose(got.sd**2, np.diag(cov), rtol=1e-9)
        draws = got.sample(20_000, rng=1)
        assert_allclose((draws.mean(axis=0) - got.mean) / got.sd, 0, atol=0.035)
        assert_allclose(draws.std(axis=0), got.sd, rtol=0.05)
    assert_allclose(post.dual_coef, weights @ [part.dual_coef for part in parts], atol=1e-9)
