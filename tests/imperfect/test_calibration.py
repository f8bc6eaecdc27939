"""Errors in x, and limits, against PyMC's joint model and by simulation-based calibration.

Set BAYES_WREG_SBC to a number of simulations for a longer run.
"""

import os

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_wreg as bw

pytestmark = pytest.mark.slow
PRIOR = bw.LogNormal(-0.7, 0.4)


def simulated(rng, n=24):
    """A table, and the true w and extra_sd, drawn from the priors of `MODEL`."""
    w, extra_sd, z = rng.normal(size=3), rng.lognormal(-0.7, 0.4), rng.normal(size=n)
    x = rng.normal(0.5 * z, 1.0)
    table = pd.DataFrame({"x": x, "z": z, "x_sd": rng.uniform(0.2, 0.7, n), "sd": rng.uniform(0.2, 0.5, n)})
    table["y"] = rng.normal(w[0] + w[1] * x + w[2] * z, np.hypot(table["sd"], extra_sd))
    return table, np.r_[w, extra_sd]


def blurred(table, rng):
    return table.assign(x=rng.normal(table["x"], table["x_sd"]))


MODEL = bw.Model("y ~ x + z", prior_sd=[1, 1, 1], noise=bw.Noise(extra_sd=PRIOR))


def with_errors(table, rng):
    return MODEL.fit(blurred(table, rng), noise_sd="sd", input_sd={"x": "x_sd"}, rng=rng, draws=250)


def with_limits(table, rng):
    return MODEL.fit(table.assign(y=table["y"].clip(0.8)), noise_sd="sd", below=table["y"] < 0.8, rng=rng, draws=250)


@pytest.mark.parametrize(("fit", "count"), [(with_errors, 80), (with_limits, 12)])
def test_ranks_are_uniform(fit, count):
    """The population's priors are flat or see the data, so it is held fixed, and only the other ranks are tested."""
    count, rng, ranks = int(os.environ.get("BAYES_WREG_SBC", count)), np.random.default_rng(0), []
    for _ in range(count):
        table, truth = simulated(rng)
        post = fit(table, rng)
        draws = np.column_stack([post.coef.sample(200, rng=rng), post.hyper["extra_sd"].sample(200, rng=rng)])
        ranks.append(((draws < truth).sum(axis=0) + rng.random(4)) / 201)
    # The second test sees intervals that are too wide or too narrow, to which the first is nearly blind.
    location = [stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks)]
    tail = stats.chi2(count).sf((stats.norm.ppf(ranks) ** 2).sum(axis=0))
    assert min(*location, *(2 * np.minimum(tail, 1 - tail))) > 1e-3 / 8


def test_check_passes_on_errors_in_two_inputs():
    table = blurred(simulated(rng := np.random.default_rng(0), 40)[0], rng)
    post = MODEL.fit(table, noise_sd="sd", input_sd={"x": "x_sd", "z": [0.3, 0] * 20}, rng=0)
    assert post.check(rng=0).status == "pass"


def test_check_passes_on_limits():
    table = simulated(np.random.default_rng(0), 50)[0]
    y, (low, high) = table["y"], table["y"].quantile([0.7, 0.9])
    post = MODEL.fit(table.assign(y=y.clip(low, high)), noise_sd="sd", below=y < low, above=y > high, rng=0)
    assert post.check(rng=0).status == "pass"


def test_both_together_give_the_posterior_of_a_grid():
    """With a mean alone for the population, the grid is over that, the scatter and the line."""
    rng = np.random.default_rng(0)
    true = rng.normal(size=20)
    x, y = rng.normal(true, 0.4), rng.normal(true, 0.4)
    table = pd.DataFrame({"x": x, "y": y.clip(-0.2), "below": y < -0.2})
    post = bw.Model("y ~ x", prior_sd=[1, 1]).fit(table, noise_sd=0.4, input_sd={"x": 0.4}, below="below", rng=0)

    axes = np.linspace(-1.5, 1, 26), np.linspace(0, 3, 31), np.geomspace(0.3, 2.2, 19), np.linspace(-1.3, 1, 19)
    a, b, scatter, mean = nodes = np.reshape(np.meshgrid(*axes), (4, -1))
    log_mass, share = -(a**2 + b**2 + np.log(scatter / x.std()) ** 2) / 2, scatter**2 / (scatter**2 + 0.16)
    for row in table.itertuples():
        given_x = stats.norm(a + b * (mean + share * (row.x - mean)), np.sqrt(0.16 + b**2 * 0.16 * share))
        log_mass += (given_x.logcdf if row.below else given_x.logpdf)(row.y)
        log_mass += stats.norm.logpdf(row.x, mean, np.hypot(scatter, 0.4))
    centre = np.average(nodes[:3], axis=1, weights=np.exp(log_mass))
    sd = np.sqrt(np.cov(nodes[:3], aweights=np.exp(log_mass)).diagonal())
    np.testing.assert_allclose((post.summary()["mean"] - centre) / sd, 0, atol=0.1)
    np.testing.assert_allclose(post.summary()["sd"], sd, rtol=0.1)
