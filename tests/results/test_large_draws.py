"""Draws and exports are made in blocks, and one that is too large for memory is refused before any work."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_wreg as bw

RNG = np.random.default_rng(0)
T = np.linspace(0, 10, 24)
TABLE = pd.DataFrame({"t": T, "lab": list("abcd") * 6, "y": 1 + T + np.tile([-1, 1, 0, 2], 6) + RNG.normal(0, 0.3, 24)})
TOO_MANY = 10**13

DISTRIBUTIONS = {
    "coef": lambda post: post.coef,
    "one coefficient": lambda post: post.coef["t"],
    "hyper": lambda post: post.hyper["scale"],
    "joint": lambda post: post[["t", "scale"]],
    "effects": lambda post: post.effects["lab"],
    "predict": lambda post: post.predict(TABLE),
    "predict_observed": lambda post: post.predict_observed(TABLE),
    "one measurement": lambda post: post.predict_observed(TABLE)[3],
    "linear": lambda post: post.predict_observed(TABLE).linear(np.ones(24)),
    "derive": lambda post: post.derive("Intercept / t", rng=0),
    "invert": lambda post: post.invert(6.0, bounds=(0, 10), x="t", given={"lab": "a"}),
}


@pytest.fixture(scope="module")
def post():
    return bw.Model("y ~ t + (1 | lab)").fit(TABLE)


def with_peak_bytes(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_too_large_a_sample_is_refused_before_any_draw(post, name, monkeypatch):
    distribution = DISTRIBUTIONS[name](post)
    monkeypatch.setattr(type(distribution), "_sample", lambda *_: pytest.fail("It began to draw."))
    with pytest.raises(bw.InputError, match=r"10,000,000,000,000 draws of .* GB of memory.*fewer draws with size"):
        distribution.sample(TOO_MANY)


@pytest.mark.parametrize("arguments", [{}, {"groups": "posterior"}, {"predictions": TABLE, "names": "formula"}])
def test_too_large_an_export_is_refused_before_any_draw(post, arguments, monkeypatch):
    for step in ("draw_posterior", "draw_prior"):
        monkeypatch.setattr(f"bayes_wreg._results.export.{step}", lambda *_: pytest.fail("It began to draw."))
    with pytest.raises(bw.InputError, match=r"GB of memory.*groups=.* or fewer draws"):
        post.to_datatree(draws=TOO_MANY, **arguments)


@pytest.fixture(scope="module")
def long_line():
    t = np.linspace(0, 10, 3000)
    table = {"t": t, "y": np.random.default_rng(0).normal(1 + t, 0.3)}
    return bw.Model("y ~ t", prior_sd={"Intercept": 5, "t": 5}).fit(table, noise_sd=0.3), table


def test_a_sample_holds_little_more_than_its_result(long_line):
    post, table = long_line
    measurements = post.predict_observed(table, noise_sd=0.01)
    draws, peak = with_peak_bytes(lambda: measurements.sample(3000, rng=0))
    assert peak < 1.5 * draws.nbytes

    assert len(np.unique(draws[:, 0])) == len(draws)
    assert stats.kstest(draws[:, 0], stats.norm(measurements.mean[0], measurements.sd[0]).cdf).pvalue > 1e-3


def test_an_export_of_prior_predictions_holds_little_more_than_its_result(long_line):
    post, _ = long_line
    post.to_datatree(draws=2)
    tree, peak = with_peak_bytes(lambda: post.to_datatree(groups="prior_predictive", rng=0))
    assert peak < 1.5 * tree.nbytes
    assert float(tree["prior_predictive"]["y"][..., -1].std()) == pytest.approx(np.sqrt(25 + 2500 + 0.09), rel=0.05)


def test_very_many_draws_of_one_value_are_all_different(long_line):
    slope = long_line[0].coef["t"]
    draws = slope.sample(600_000, rng=0)
    assert len(np.unique(draws)) == len(draws) == 600_000
    assert stats.kstest(draws, stats.norm(slope.mean, slope.sd).cdf).pvalue > 1e-3
