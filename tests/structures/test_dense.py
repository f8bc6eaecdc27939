"""The filter against the dense solver, and against nlme."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._data.observe import observe
from bayes_wreg._linalg.kalman import Kalman
from bayes_wreg._problem.bind import bind
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.dense import DenseKernel
from bayes_wreg._structures.kalman import Series
from bayes_wreg.kernels import RBF, Constant, Linear, Matern12, Matern32, Matern52, Oscillator

PRIOR, LINE, EPOCH = bw.LogNormal(0, 1), bw.basis.Polynomial(1), 1.7e9
MODELS = {
    "Matern12": bw.Model(kernel=Matern12(3.0, 1.5)),
    "Matern32, flat line": bw.Model(kernel=Matern32([2.0], 1.5), basis=LINE),
    "Matern52, proper line": bw.Model(kernel=Matern52(2.0), basis=LINE, prior_sd=[3.0, 0.1], prior_mean=[1.0, 0.0]),
    "Oscillator": bw.Model(kernel=Oscillator(6.0, 8.0), noise=bw.Noise(scale=1.2, extra_sd=0.1)),
    "a sum": bw.Model(kernel=Oscillator(6.0, 0.2) + Constant(2.0) + Matern52(20.0, 3.0)),
}


def series(n, span=100.0):
    """Unsorted, with ties."""
    rng = np.random.default_rng(n)
    t, sd = rng.uniform(0, span, n).round(2), rng.uniform(0.1, 0.5, n)
    t[n // 2] = t[0]
    return t, 1 + np.sin(t) + sd * rng.standard_normal(n), sd


def results(post, new):
    curve = post.predict(new)
    found = {"mean": curve.mean, "sd": curve.sd, "cov": curve.cov, "dual_coef": post.dual_coef}
    found |= {"leverage": post.leverage, "loo": post.loo().elpd_i.values, "chi2": post.goodness_of_fit().chi2}
    if post.model.basis is not None:
        found |= {"coef": post.coef.mean, "coef_cov": post.coef.cov}
    return found | {"log_marginal": post._fit.central.log_marginal}


def assert_same(got, expected, tolerance=1e-8):
    for name, value in expected.items():
        assert_allclose(got[name], value, rtol=tolerance, atol=tolerance * 1e-2 * np.abs(value).max(), err_msg=name)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("n", [4, 300, pytest.param(2000, marks=pytest.mark.slow)])
def test_every_result_is_the_dense_solvers(name, n, solved_by):
    t, y, sd = series(n)
    new, found = np.r_[50.0, -3, t[:3], 104, 50, np.linspace(0, 100, 20), 1e4], []
    for way, solver in (("filter", Series), ("dense", DenseKernel)):
        solved_by(way)
        post = MODELS[name].fit(t, y, noise_sd=sd)
        assert type(post._fit.solver.structure) is solver and post.form == "dual"
        found.append(results(post, new) | {"hat_matrix": post.hat_matrix()})
    assert_same(*found)


def test_blocks_of_any_length_give_one_answer(monkeypatch, solved_by):
    solved_by("filter")
    t, y, sd = series(60)
    whole = results(MODELS["Matern32, flat line"].fit(t, y, noise_sd=sd), t[:9] + 0.3)
    monkeypatch.setattr(Kalman, "_parts", lambda self, _: list(bw._common.slices(len(self.noise), 7)))
    assert_same(results(MODELS["Matern32, flat line"].fit(t, y, noise_sd=sd), t[:9] + 0.3), whole, 1e-12)


def test_the_root_and_its_transpose_make_the_inverse(solved_by):
    solved_by("filter")
    t, y, sd = series(30)
    kalman = MODELS["Oscillator"].fit(t, y, noise_sd=sd)._fit.central.kalman
    root = kalman.root(np.eye(30))
    assert_allclose(kalman.root_transposed(np.eye(30)), root.T, atol=1e-12)
    assert_allclose(root.T @ root @ (Oscillator(6.0, 8.0)(t) + np.diag(1.44 * sd**2 + 0.01)), np.eye(30), atol=1e-12)


def test_timestamps_change_nothing(solved_by):
    solved_by("filter")
    t, y, sd = series(300)
    t, new = (t * 128).round() / 128, np.arange(-2, 102, 3.5)
    model, found = bw.Model("y ~ t + I(t**2)", kernel=Matern32(2.0, columns="t")), []
    for start in (0.0, 2.0**18):  # Here the square is still exact.
        curve = model.fit({"t": start + t, "y": y}, noise_sd=sd).predict({"t": start + new})
        found.append({"mean": curve.mean, "sd": curve.sd})
    assert_same(*found)
    found = [results(MODELS["Matern32, flat line"].fit(at + t, y, noise_sd=sd), at + new) for at in (EPOCH, 0)]
    assert_same(found[0], {name: value for name, value in found[1].items() if not name.startswith("coef")})


@pytest.mark.parametrize(
    "kernel",
    [
        Matern12(PRIOR, PRIOR),
        Matern32([PRIOR], PRIOR),
        Matern52(PRIOR, 2.0),
        Matern32(1.0),
        Oscillator(PRIOR, PRIOR, PRIOR) + Matern52(PRIOR, PRIOR),
        Linear(PRIOR) + Matern12(PRIOR) + Oscillator(3.0, PRIOR) + Constant(PRIOR),
    ],
    ids=repr,
)
@pytest.mark.parametrize("linear", [{}, {"basis": LINE, "prior_sd": {"x": PRIOR, "1": np.inf}}], ids=["alone", "line"])
def test_the_log_marginal_and_its_gradient_are_the_dense_solvers(kernel, linear):
    t, y, sd = series(160, span=30.0)
    model = bw.Model(kernel=kernel, noise=bw.Noise(scale=PRIOR, extra_sd=PRIOR), **linear)
    noise = {"noise_sd": sd, "noise_group": np.arange(160) % 2}
    problem = bind(model, observe(model._source(t, y), model.noise, noise))
    solver = plan(problem)
    dense = Solver(problem, DenseKernel(problem.terms[0], None, problem.terms[0].fitted))
    assert type(solver.structure) is Series
    points = np.random.default_rng(0).uniform(0.3, 3, (3, len(problem.entry_names)))
    points[0] = 0.5  # Critical damping.
    expected, gradient = dense.gradient(points)
    solver.centre_on(points[1])
    assert_allclose(solver.log_marginal(points), expected, rtol=1e-10)
    assert_allclose(solver.gradient(points)[0], expected, rtol=1e-10)
    assert_allclose(solver.gradient(points)[1], gradient, rtol=1e-8, atol=1e-9)


def test_an_integrated_fit_is_the_dense_solvers(solved_by):
    t, y, sd = series(80, span=30.0)
    model, found = bw.Model(kernel=Matern32(bw.Auto()), basis=LINE), []
    for way in ("filter", "dense"):
        solved_by(way)
        post = model.fit(t, y, noise_sd=sd)
        found.append(results(post, [1.0, 7.5, 40.0]) | {"lengthscale": post.hyper["kernel.lengthscale"].mean})
    assert_same(*found)


@pytest.mark.parametrize("name", ["Matern12", "Matern32, flat line", "a sum"])
@pytest.mark.parametrize("n", [10, 2000], ids=["simulated", "from the covariance"])
def test_draws_have_the_mean_and_covariance(name, n, solved_by):
    solved_by("filter")
    t, y, sd = series(n, span=10.0)
    curve = MODELS[name].fit(t, y, noise_sd=sd).predict(np.r_[np.linspace(12, -2, 15), t[0], 5.001, 5])
    draws = np.vstack([curve.sample(2000, rng=seed) for seed in range(10)])
    assert_allclose(draws[:, -1], draws[:, 7], atol=1e-9)
    white = np.linalg.solve(np.linalg.cholesky(curve.cov[:-1, :-1]), (draws - curve.mean)[:, :-1].T)
    assert np.abs(white.mean(axis=1)).max() < 5 / np.sqrt(len(draws))
    assert np.abs(np.cov(white) - np.eye(17)).max() < 5 * np.sqrt(2 / len(draws))


@pytest.mark.parametrize("way", ["filter", "dense"])
def test_lake_huron_agrees_with_nlme(way, shared, solved_by):
    solved_by(way)
    known = json.loads((shared / "answers" / "lake_huron.json").read_text())
    model = bw.Model("y ~ t", kernel=Matern12(bw.Flat(), bw.Flat(), columns="t"))
    post = model.fit(pd.DataFrame(known["data"]), noise_sd=1e-7, method="optimize")
    assert_allclose(post.coef.mean, known["coef"], rtol=1e-4)
    assert_allclose(post.coef.sd, known["coef_sd"], rtol=1e-4)
    for name in ("amplitude", "lengthscale"):
        assert_allclose(post.hyper[f"kernel.{name}"].mean, known[name], rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "n", "noise", "expected"),
    [
        (Matern32(PRIOR, columns=1) + Oscillator(1, 1, columns=1) + Linear(), 151, "noise_sd", Series),
        (Matern32(1, columns=0), 1001, "noise_sd", Series),
        (Matern32(1, columns=0), 1000, "noise_sd", DenseKernel),
        (Matern32(PRIOR, columns=0), 150, "noise_sd", DenseKernel),
        (Matern32(PRIOR, columns=0), 151, "noise_cov", DenseKernel),
        (Matern32(PRIOR), 151, "noise_sd", DenseKernel),
        (Matern32(PRIOR, columns=0) + Matern12(1, columns=1), 151, "noise_sd", DenseKernel),
        (Matern32(PRIOR, columns=0) + RBF(1, columns=0), 151, "noise_sd", DenseKernel),
        (Matern32(PRIOR, columns=0) * Matern12(1, columns=0), 151, "noise_sd", DenseKernel),
        (Linear(PRIOR), 151, "noise_sd", DenseKernel),
    ],
)
def test_only_a_long_series_is_filtered(kernel, n, noise, expected):
    rng, model = np.random.default_rng(0), bw.Model(kernel=kernel)
    stated = {noise: np.eye(n) + 0.1 if noise == "noise_cov" else 1.0}
    data = observe(model._source(rng.normal(size=(n, 2)), rng.normal(size=n)), model._noise, stated)
    assert type(plan(bind(model, data)).structure) is expected


def test_the_prior_predictive_has_the_kernels_covariance(solved_by):
    solved_by("filter")
    t, y, sd = series(12, span=10.0)
    model = MODELS["a sum"]
    tree = model.fit(t, y, noise_sd=sd).to_datatree(draws=5000, groups="prior_predictive", rng=0)
    draws = tree["prior_predictive"]["y"].values.reshape(-1, 12)
    white = np.linalg.solve(np.linalg.cholesky(model.kernel(t) + np.diag(sd**2)), draws.T)
    assert np.abs(white @ white.T / len(draws) - np.eye(12)).max() < 5 * np.sqrt(2 / len(draws))
