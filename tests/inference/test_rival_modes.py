"""Noise sds that can explain the same scatter, each way being a mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import bayes_wreg as bw
from tests.audit import assert_agrees_with_grid


@pytest.mark.parametrize("seed", [0, 1, 9, 15, 59, 79])
def test_each_group_chooses_between_its_scale_and_its_extra_sd(seed):
    """Against REML written out, and climbed from every choice for every group."""
    rng = np.random.default_rng(seed)
    group, sd = rng.choice(3, 1000, p=[0.85, 0.1, 0.05]), 10 ** rng.uniform(-1, 1, 1000)
    y = rng.normal(size=1000) * np.hypot(sd, 0.3)
    y[rng.random(1000) < 0.02] *= 10

    def cost(values):
        weight = 1 / ((values[:3][group] * sd) ** 2 + values[3:][group] ** 2)
        return (weight @ (y - np.average(y, weights=weight)) ** 2 - np.log(weight).sum() + np.log(weight.sum())) / 2

    starts = [np.where([*choice, *(1 - np.array(choice))], 3, 0.1) for choice in np.ndindex(2, 2, 2)]
    best = min(optimize.minimize(cost, start, method="L-BFGS-B").fun for start in starts)
    model = bw.Model(noise=bw.Noise(scale=bw.Flat(), extra_sd=bw.Flat()))
    hyper = model.fit(np.ones(1000), y, noise_sd=sd, noise_group=group, method="optimize").hyper
    assert_allclose(cost(np.r_[hyper["scale"].mean, hyper["extra_sd"].mean]), best, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3836, id="two groups disagree"),
        pytest.param(3459, id="they disagree without one row"),
        pytest.param(3378, id="a row left out moves the posterior to the grid's rim"),
        pytest.param(3533, id="the same with a learned prior"),
        pytest.param(4293, id="Student-t rows disagree with the prior", marks=pytest.mark.slow),
    ],
)
def test_against_a_dense_grid(seed):
    assert_agrees_with_grid(seed)


@pytest.mark.parametrize("seed", range(8))
def test_a_prior_that_is_too_narrow_does_not_turn_a_precise_signal_into_noise(seed):
    rng = np.random.default_rng(seed)
    X, sd = rng.normal(size=(70, 6)), 10 ** rng.uniform(-1, 1, 70)
    y = X @ rng.normal(0, 0.5, 6) + 1e-5 * sd * rng.normal(size=70)
    noise = bw.Noise(scale=bw.HalfCauchy(1), extra_sd=bw.HalfCauchy(5))
    with pytest.warns(bw.FitWarning, match="conflict on prior_sd"):
        post = bw.Model(prior_sd=bw.Exponential(2000), noise=noise).fit(X, y, noise_sd=sd, rng=0)
    assert_allclose(post.coef.mean, np.linalg.lstsq(X / sd[:, None], y / sd)[0], atol=1e-4)
