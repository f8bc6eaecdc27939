"""Kernels, and both models that they give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import gaussian_process as gp

import bayes_wreg as bw
from bayes_wreg import kernels as k
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._problem.bind import bind
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.plan import plan
from tests.oracle import log_restricted, random_covariance

RNG = np.random.default_rng(0)
X, NEW, SD = RNG.normal(size=(30, 2)), RNG.normal(size=(7, 2)), RNG.uniform(0.1, 0.5, 30)
Y = np.sin(2 * X[:, 0]) + X[:, 1] + SD * RNG.normal(size=30)
sk = gp.kernels


@pytest.mark.parametrize(
    ("ours", "theirs", "width"),
    [
        (k.RBF(0.8, 2), 4 * sk.RBF(0.8), 2),
        (k.RBF([0.5, 3]), sk.RBF([0.5, 3]), 2),
        (k.Matern12(0.8), sk.Matern(0.8, nu=0.5), 2),
        (k.Matern32(0.8), sk.Matern(0.8, nu=1.5), 2),
        (k.Matern52([0.8, 2], 3), 9 * sk.Matern([0.8, 2], nu=2.5), 2),
        (k.Periodic(2.5, 0.9, 2), 4 * sk.ExpSineSquared(0.9, 2.5), 1),
        (k.Polynomial(3, 4, 0.5), 0.25 * sk.DotProduct(2) ** 3, 2),
        (k.RBF(1) + k.Linear(2) + k.Constant(3), sk.RBF(1) + 4 * sk.DotProduct(0) + 9, 2),
        ((k.RBF(1) + k.Constant(2)) * k.Linear(), (sk.RBF(1) + 4) * sk.DotProduct(0), 2),
        ((k.Linear() + k.Constant(2)) * k.Linear(), sk.DotProduct(2) * sk.DotProduct(0), 2),
        (sk.RationalQuadratic(), sk.RationalQuadratic(), 2),
        (k.RBF(1) * (lambda A, B: 1 + A @ B.T), sk.RBF(1) * sk.DotProduct(1), 2),
    ],
)
def test_against_scikit_learn(ours, theirs, width):
    inputs, new = X[:, :width], NEW[:, :width]
    peer = gp.GaussianProcessRegressor(theirs, alpha=SD**2, optimizer=None).fit(inputs, Y)
    post = bw.Model(kernel=ours).fit(inputs, Y, noise_sd=SD)
    (mean, cov), curve = peer.predict(new, return_cov=True), post.predict(new)
    assert_allclose(ours(inputs, new), theirs(inputs, new), rtol=1e-12, atol=1e-14)
    assert_allclose(curve.mean, mean, rtol=1e-8)
    assert_allclose(curve.sd, np.sqrt(np.diag(cov)), rtol=1e-8)
    assert_allclose(curve.cov, cov, atol=1e-9)
    assert_allclose(post.log_evidence, peer.log_marginal_likelihood_value_, rtol=1e-8)
    assert_allclose(post.dual_coef, peer.alpha_, rtol=1e-8)
    assert_allclose(post.hat_matrix() @ Y, peer.predict(inputs), atol=1e-9)
    assert post.coef.mean.shape == (0,)


def test_finite_kernels_equal_the_primal_on_their_features():
    x = X[:, 0]
    for kernel, basis, prior_sd in (
        (k.Linear(2), None, [2]),
        (k.Polynomial(2, 3, 2), bw.basis.Polynomial(2), 2 * np.sqrt([9, 6, 1])),
    ):
        one, other = (
            m.fit(x, Y, noise_sd=SD) for m in (bw.Model(kernel=kernel), bw.Model(basis=basis, prior_sd=prior_sd))
        )
        assert_allclose(one.predict(x + 1).cov, other.predict(x + 1).cov, atol=1e-13)
        assert_allclose([one.log_evidence, one.loo().elpd], [other.log_evidence, other.loo().elpd], rtol=1e-12)


def test_worked_examples():
    post = bw.Model(kernel=k.RBF(1)).fit([0], [2], noise_sd=1)
    curve = post.predict([0])
    assert_allclose([curve.mean, curve.sd, post.predict_observed([0], noise_sd=1).sd], np.sqrt([[1], [0.5], [1.5]]))
    post = bw.Model(kernel=k.Linear(amplitude=1e4)).fit([1], [1], noise_var=1e-10)
    assert_allclose(post.predict([1, 3, 7]).sd, [1e-5, 3e-5, 7e-5], rtol=1e-12)
    post = bw.Model(kernel=lambda A, B: np.ones((len(A), len(B)))).fit([0, 1], [1, 2], noise_sd=1)
    assert_allclose(post.loo().elpd_i, [-1.121671, -1.871671], atol=1e-6)


def test_a_flat_linear_part_is_the_limit_of_a_wide_prior():
    x, S = X[:, 0], 0.1 * random_covariance(np.random.default_rng(1), 30)
    post = bw.Model(basis=bw.basis.Polynomial(1), kernel=k.Matern32(1)).fit(x, Y, noise_cov=S)
    both, wide = np.r_[x, NEW[:, 0]], 1e6
    K = k.Matern32(1)(both, both) + wide * (1 + np.outer(both, both))
    gain = np.linalg.solve(K[:30, :30] + S, K[:30, 30:]).T
    assert_allclose(post.predict(NEW[:, 0]).mean, gain @ Y, atol=1e-5)
    assert_allclose(post.predict(NEW[:, 0]).cov, K[30:, 30:] - gain @ K[:30, 30:], atol=1e-5)


def test_data_far_from_zero_need_no_centring():
    t, y = np.round(1024 * X[:, 0]) / 1024, np.round(1024 * Y) / 1024
    model = bw.Model(basis=bw.basis.Polynomial(1), kernel=k.RBF(0.7) + k.Periodic(3, 1) + k.Matern12(2))
    near, far = model.fit(t, y, noise_sd=SD), model.fit(t + 1.7e9, y + 1e9, noise_sd=SD)
    assert_allclose(far.predict(t + 1.7e9 + 0.5).mean - 1e9, near.predict(t + 0.5).mean, atol=1e-6)
    assert_allclose(far.predict(t + 1.7e9 + 0.5).sd, near.predict(t + 0.5).sd, rtol=1e-9)
    assert_allclose(far.loo().elpd_i, near.loo().elpd_i, atol=1e-9)


def test_the_two_views_differ_far_from_the_data():
    x, kernel = X[:, 0], k.RBF(0.5, 2)
    function = bw.Model(kernel=kernel).fit(x, Y, noise_sd=SD)
    columns = bw.Model(basis=bw.basis.KernelColumns(kernel), prior_precision=3).fit(x, Y, noise_sd=SD)
    K = kernel(x, x)
    assert_allclose(columns.coef.mean, np.linalg.solve(K / SD**2 @ K + 3 * np.eye(30), K @ (Y / SD**2)), atol=1e-9)
    assert_allclose([function.predict([50]).sd[0], columns.predict([50]).sd[0]], [2, 0], atol=1e-12)


def test_whole_curves_are_drawn_where_the_matrix_is_singular():
    post = bw.Model(kernel=k.RBF(2)).fit(np.repeat(X[:10, 0], 3), Y, noise_sd=SD)
    curve = post.predict(np.r_[np.linspace(-4, 4, 60), 4])
    draws = curve.sample(20_000, rng=1)
    assert_allclose(draws[:, -1], draws[:, -2], atol=1e-5)
    assert_allclose((np.cov(draws.T) - curve.cov) / np.outer(curve.sd, curve.sd), 0, atol=0.04)


def test_columns_by_position_and_name():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
    expected = bw.Model(kernel=k.RBF(1)).fit(X[:, 1], Y, noise_sd=SD).log_evidence
    for post in (
        bw.Model(kernel=k.RBF(1, columns=[1])).fit(X, Y, noise_sd=SD),
        bw.Model(kernel=k.RBF(1, columns="b")).fit(table[["a", "b"]], Y, noise_sd=SD),
        bw.Model("y ~ 0", kernel=k.RBF(1, columns=["b"])).fit(table, noise_sd=SD),
    ):
        assert_allclose(post.log_evidence, expected)


@pytest.mark.parametrize(
    ("message", "kernel"),
    [
        ("most negative eigenvalue is -", lambda A, B: np.abs(A - B.T)),
        ("not symmetric.*eigenvalue", lambda A, B: np.exp(-((A - B.T - 0.3) ** 2))),
        ("returned shape", lambda A, B: A.T @ B),
        ("depends on the other rows", lambda A, B: np.exp(-((A / A.std() - B.T / B.std()) ** 2))),
        ("lengthscale has 2 entries", k.RBF([1, 2])),
        ("columns include 3", k.RBF(1, columns=[3])),
    ],
)
def test_bad_kernels_are_refused_however_large_the_noise(message, kernel):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(kernel=kernel).fit(X[:, 0], Y, noise_sd=1000)


def test_no_silent_jitter():
    with pytest.raises(bw.InputError, match="No jitter"):
        bw.Model(kernel=k.RBF(5)).fit(X[:, 0], Y, noise_sd=1e-12)
    with pytest.raises(bw.FitError, match="three digits") as raised:
        bw.Model(kernel=k.RBF(5)).fit(X[:, 0], Y, noise_sd=3e-7)
    with pytest.warns(bw.FitWarning, match="lost in rounding"):
        assert np.isnan(raised.value.posterior.predict(X[:, 0]).sd).any()


def test_the_gradient_matches_differences():
    prior = bw.LogNormal(0, 1)
    kernel = k.Matern52([prior, 2], prior) * k.Periodic(prior, prior, columns=[0]) + k.Polynomial(2, prior, prior)
    noise = bw.Noise(scale=prior, extra_sd=prior, scale_slope=bw.Normal(0, 1))
    model = bw.Model(basis=lambda x: x, prior_sd={"x1": prior}, kernel=kernel, noise=noise)
    from bayes_wreg._data.observe import observe

    data = observe(model._source(X, Y), noise, {"noise_sd": SD, "noise_covariates": X[:, 0]})
    density = Marginal(plan(bind(model, data)), True, Progress("", False))
    u, steps = RNG.normal(0, 0.3, 10), 1e-5 * np.eye(10)
    (height,), (gradient,) = density.with_gradient(u[None])
    assert_allclose(height, density(u[None])[0])
    assert_allclose(gradient, (density(u + steps) - density(u - steps)) / 2e-5, rtol=1e-5, atol=1e-7)


def test_optimised_arguments_match_scikit_learn():
    post = bw.Model(kernel=k.RBF([bw.Flat(), bw.Flat()], bw.Flat())).fit(X, Y, noise_sd=SD, method="optimize")
    peer = gp.GaussianProcessRegressor(1.0 * sk.RBF([1, 1]), alpha=SD**2, n_restarts_optimizer=5, random_state=0)
    found = np.exp(peer.fit(X, Y).kernel_.theta)
    assert_allclose(post.hyper["kernel.amplitude"].mean ** 2, found[0], rtol=1e-3)
    assert_allclose(post.hyper["kernel.lengthscale"].mean, found[1:], rtol=1e-3)


def test_several_starts_find_a_period():
    t = np.sort(np.random.default_rng(2).uniform(0, 20, 40))
    y = np.sin(2 * np.pi * t / 1.3) + 0.1 * np.random.default_rng(3).normal(size=40)
    post = bw.Model(kernel=k.Periodic(bw.Flat(), 2)).fit(t, y, noise_sd=0.1, method="optimize")
    assert_allclose(post.hyper["kernel.period"].mean, 1.3, rtol=0.01)


def test_an_integrated_lengthscale():
    x, grid = X[:, 0], np.exp(np.arange(-6, 6, 0.05))
    post = bw.Model(kernel=k.Constant(1) + k.RBF(bw.LogNormal(0, 1))).fit(x, Y, noise_sd=1)
    Ks = [1 + np.exp(-((x[:, None] - x) ** 2) / (2 * length**2)) for length in grid]
    weights = np.exp([log_restricted(Y, K + np.eye(30), X[:, :0]) for K in Ks] - np.log(grid) ** 2 / 2)
    weights /= weights.sum()
    assert_allclose(post.hyper["kernel.1.lengthscale"].mean, weights @ grid, rtol=1e-5)
    assert_allclose(post.predict(x).mean, weights @ [K @ np.linalg.solve(K + np.eye(30), Y) for K in Ks], atol=1e-6)


@pytest.mark.slow
def test_noise_that_varies_with_time_wins_on_the_motorcycle_data(shared):
    from formulaic import model_matrix

    table = pd.read_csv(shared / "references" / "mcycle.csv")
    spline = model_matrix("0 + bs(times, df=5)", table).to_numpy()
    kernel, auto = k.Matern52(bw.Auto(), bw.Auto(), columns="times"), bw.Auto()
    constant = bw.Model("accel ~ 1", kernel=kernel, noise=bw.Noise(scale=auto)).fit(table, method="optimize")
    varying = bw.Model("accel ~ 1", kernel=kernel, noise=bw.Noise(scale=auto, scale_slope=auto)).fit(
        table, noise_covariates=spline, method="optimize"
    )
    gain = (varying.loo().elpd_i - constant.loo().elpd_i).values
    assert gain.sum() > 3 * np.sqrt(len(gain)) * gain.std()


def test_the_refusal_of_what_is_no_kernel_names_that_argument():
    with pytest.raises(bw.InputError, match=r"^A kernel must be one from") as refusal:
        bw.Model(kernel=2.0)
    assert refusal.value.argument == "kernel"
