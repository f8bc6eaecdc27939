"""Errors in x, and limits, against PyMC's joint model and by the calibration of `tests/calibration.py`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_wreg as bw
from tests.calibration import SAMPLING, assert_calibrated

pytestmark = pytest.mark.slow
PRIOR = bw.LogNormal(-0.7, 0.4)
LIMIT = 0.8


def simulated(rng, n=24):
    """A table, and the true w and extra_sd, drawn from the priors of `MODEL`."""
    w, extra_sd, z = rng.normal(size=3), rng.lognormal(-0.7, 0.4), rng.normal(size=n)
    x = rng.normal(0.5 * z, 1.0)
    table = pd.DataFrame({"x": x, "z": z, "x_sd": rng.uniform(0.2, 0.7, n), "sd": rng.uniform(0.2, 0.5, n)})
    table["y"] = rng.normal(w[0] + w[1] * x + w[2] * z, np.hypot(table["sd"], extra_sd))
    return table, {"w": w, "extra_sd": extra_sd}


def blurred(table, rng):
    return table.assign(x=rng.normal(table["x"], table["x_sd"]))


MODEL = bw.Model("y ~ x + z", prior_sd=[1, 1, 1], noise=bw.Noise(extra_sd=PRIOR))


def with_errors_in_x(rng):
    """The population's priors are flat or see the data, so it is held fixed, and only the other unknowns are tested."""
    table, truth = simulated(rng)
    return partial(MODEL.fit, blurred(table, rng), noise_sd="sd", input_sd={"x": "x_sd"}, **SAMPLING, rng=rng), truth


def with_limits(rng):
    """About seven rows in ten are limits."""
    table, truth = simulated(rng)
    below = table["y"] < LIMIT
    reported = table.assign(y=table["y"].clip(LIMIT))
    return partial(MODEL.fit, reported, noise_sd="sd", below=below, **SAMPLING, rng=rng), truth


EXPECTED_EVENTS = {}
"""By simulation and then by run, each refusal and warning."""


@pytest.mark.parametrize("simulate", [with_errors_in_x, with_limits])
def test_ranks_are_uniform(simulate):
    assert_calibrated(simulate, expected_events=EXPECTED_EVENTS.get(simulate))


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
