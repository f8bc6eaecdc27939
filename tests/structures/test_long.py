"""What a user asks of a long series, none of which may build an N×N matrix; and the Oscillator from end to end."""

import pickle
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_wreg as bw
from bayes_wreg import _common, _threads
from bayes_wreg._results import predictive
from bayes_wreg.kernels import Matern12, Matern32, Oscillator

PRIOR = bw.LogNormal(0, 1)


def rhythm(n, period=7.0):
    rng = np.random.default_rng(0)
    t, sd = rng.uniform(0, n, n), rng.uniform(0.2, 0.4, n)
    phase = 2 * np.pi * t / period + np.interp(t, np.arange(n), np.cumsum(0.1 * rng.standard_normal(n)))
    return pd.DataFrame({"t": 1.7e9 + t, "y": 3 + np.sin(phase) + sd * rng.standard_normal(n), "sd": sd})


@pytest.fixture(scope="module")
def long():
    table = rhythm(20_000)
    model = bw.Model(
        "y ~ 1", kernel=Matern32(2.0, columns="t"), noise=bw.Noise(extra_sd=0.1), prior_sd={"Intercept": 9}
    )
    return model.fit(table, noise_sd="sd"), table


QUESTIONS = {
    "print": lambda post, table: (repr(post), post.summary(), post.effective_dof),
    "loo": lambda post, table: (post.loo(), post.goodness_of_fit().z),
    "predict": lambda post, table: (post.predict(table).interval(), post.predict(table).sample(3, rng=0)),
    "true values": lambda post, table: post.true_values.interval(),
    "plots": lambda post, table: (bw.plots.fit(post, observed=True), bw.plots.residuals(post), plt.close("all")),
    "export": lambda post, table: post.to_datatree(draws=3, chains=2),
    "prior predictive": lambda post, table: post.to_datatree(draws=3, chains=2, groups="prior_predictive"),
}


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.slow
def test_no_question_is_quadratic(question, long):
    QUESTIONS[question](*long)  # Imports and compiles.
    tracemalloc.start()
    try:
        QUESTIONS[question](*long)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(long[1]) ** 2 / 30
    finally:
        tracemalloc.stop()


def test_what_is_quadratic_is_refused(long, monkeypatch):
    monkeypatch.setattr(_common, "memory_limit", lambda: 2e9)
    post, table = long
    with pytest.raises(bw.InputError, match="hat matrix of 20,000 rows"):
        post.hat_matrix()
    with pytest.raises(bw.InputError, match="covariance of 20,000 values"):
        _ = post.predict(table).cov
    with pytest.raises(bw.InputError, match="no primal form"):
        post.model.fit(table, noise_sd="sd", form="primal")


@pytest.mark.parametrize("method", ["optimize", "auto"])
def test_a_saved_or_pickled_oscillator_is_the_same(method, tmp_path):
    table = rhythm(200)
    post = bw.Model("y ~ 1", kernel=Oscillator(7.0, bw.LogNormal(3, 1), columns="t")).fit(
        table, noise_sd="sd", method=method
    )
    post.save(tmp_path / "fit.nc")
    for other in (bw.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(post))):
        assert other.model == post.model
        assert_array_equal(other.hyper["kernel.quality"].mean, post.hyper["kernel.quality"].mean)
        assert_allclose(other.predict(table[:5]).sd, post.predict(table[:5]).sd, rtol=1e-12)


@pytest.mark.parametrize("quality", [bw.LogNormal(2, 1.5), 60.0, 300.0], ids=repr)
def test_a_period_far_from_its_priors_bulk_is_found(quality):
    kernel = Oscillator(bw.LogNormal(np.log(60), 1.5), quality, bw.Auto(), columns="t")
    model = bw.Model("y ~ 1", kernel=kernel, noise=bw.Noise(extra_sd=bw.Auto()))
    post = model.fit(rhythm(600, period=3.1), noise_sd="sd", method="optimize")
    assert_allclose(post.hyper["kernel.period"].mean, 3.1, rtol=0.01)


def test_the_number_of_threads_changes_nothing(monkeypatch):
    model, table, found = bw.Model("y ~ 1", kernel=Matern12(PRIOR, PRIOR, columns="t")), rhythm(200), []
    solver = model.fit(table, noise_sd="sd", method="optimize")._fit.solver
    for workers in (1, 3):
        monkeypatch.setattr(_threads, "_workers", lambda _, workers=workers: workers)
        found.append(solver.log_marginal(np.random.default_rng(0).uniform(0.5, 2, (20, 2))))
    assert_array_equal(*found)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Oscillator(1, 0), "quality"),
        (lambda: Oscillator(-1, 1), "period"),
        (lambda: Oscillator(1, 1)(np.ones((3, 2))), "takes one input, but this one sees 2"),
        (
            lambda: bw.Model(kernel=Oscillator(1, bw.Auto())).fit([0, 1], [1, 2], noise_sd=1),
            "cannot guess kernel.quality",
        ),
        (lambda: bw.Model(kernel=Oscillator(1, bw.Flat())).fit([0, 1], [1, 2], noise_sd=1), "kernel.quality"),
        (lambda: bw.Model(kernel=Matern32(1, 1e200)).fit(np.arange(1001.0), np.ones(1001), noise_sd=1), "too extreme"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(bw.InputError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("quality", [0.1, 0.5, 4.0])
def test_pymc_has_the_oscillators_density_and_gradient(quality):
    import pytensor
    import pytensor.tensor as pt

    t, values = np.array([[0.0], [0], [0.01], [1], [2.5], [900]]), pt.dvector()
    weights = np.random.default_rng(0).normal(size=(6, 6))

    def total(values, xp):
        named = {"kernel.period": values[0], "kernel.quality": values[1], "kernel.amplitude": values[2]}
        return (weights * Oscillator(1, 1)._bound(named)._matrix(t, t, xp)).sum()

    at, graph = np.array([3.0, quality, 1.5]), total(values, pt)
    mode = pytensor.compile.mode.Mode(linker="py", optimizer=None)
    value, gradient = pytensor.function([values], [graph, pytensor.grad(graph, values)], mode=mode)(at)
    assert_allclose(value, total(at, np), rtol=1e-12)
    assert_allclose(gradient, [(total(at + h, np) - total(at - h, np)) / 2e-6 for h in 1e-6 * np.eye(3)], rtol=1e-6)


def test_the_moments_of_many_predictions_take_one_pass(monkeypatch):
    table = rhythm(200)
    model = bw.Model("y ~ 1", kernel=Matern32(2.0, columns="t"), noise=bw.Noise(extra_sd=PRIOR))
    post, solves = model.fit(table, noise_sd="sd"), []
    expected = post.predict_observed(table, noise_sd="sd")
    expected = expected.mean, expected.sd, expected.interval()
    monkeypatch.setattr(predictive, "_MOST_MOMENTS", 100)
    monkeypatch.setattr(post._fit.solver, "solve", lambda point: solves.append(1) or post._fit.solver.solve_rows(point))
    found = post.predict_observed(table, noise_sd="sd")
    assert_allclose([found.mean, found.sd], expected[:2], rtol=1e-12)
    assert len(solves) < 2 * len(post._fit.active)
    assert_allclose(found.interval(), expected[2], rtol=1e-12)


def test_a_long_series_that_is_only_white_noise_is_named_in_little_memory():
    rng, n = np.random.default_rng(0), 20_000
    model, rows = bw.Model(kernel=Matern12(0.1, PRIOR)), (np.arange(n), rng.standard_normal(n))
    tracemalloc.start()
    try:
        with pytest.warns(bw.FitWarning, match="white noise"):
            model.fit(*rows, noise_sd=0.01, method="optimize")
        assert tracemalloc.get_traced_memory()[1] < 8 * n**2 / 30
    finally:
        tracemalloc.stop()
