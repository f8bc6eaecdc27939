"""Simulation-based calibration of sampled equations, of the Gibbs sampler beside groups, and of NUTS.

`tests/calibration.py` has the method, and `benchmarks/calibration.py` the long run. The simulations with levels are too
slow for any run but that one.
"""

from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bayes_wreg as bw
from bayes_wreg._inference import ladder
from bayes_wreg._inference.gibbs import sampler
from bayes_wreg._inference.learned import Fault
from tests.calibration import SAMPLING, assert_calibrated
from tests.inference import test_calibration as learned_noise

pytestmark = pytest.mark.slow
SD_PRIOR = bw.LogNormal(-0.7, 0.4)
DOF = 4
LIMIT = -0.5

FEW_RUNS = 20
"""The fewest of which one may warn by chance, since 5% may. They catch only a gross fault, but each takes a second."""


def with_limits_and_student_t_beside_groups(rng, n=20, n_levels=4):
    """About four rows in ten are limits, so that now and then a level has nothing else."""
    truth = {"w": rng.normal(size=2), "group_sd.g": rng.lognormal(-0.7, 0.4), "scale": rng.lognormal(-0.7, 0.4)}
    table = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % n_levels, "sd": rng.uniform(0.5, 1.5, n)})
    effects = rng.normal(0, truth["group_sd.g"], n_levels)
    curve = truth["w"][0] + truth["w"][1] * table["x"] + effects[table["g"]]
    y = curve + truth["scale"] * table["sd"] * rng.standard_t(DOF, n)

    model = bw.Model("y ~ x + (1 | g)", prior_sd=[1, 1], group_sd=SD_PRIOR, noise=bw.Noise(scale=SD_PRIOR, dof=DOF))
    reported = table.assign(y=y.clip(LIMIT))
    return partial(model.fit, reported, noise_sd="sd", below=y < LIMIT, **SAMPLING, rng=rng), truth


def with_an_equation(rng, n=14):
    """A logistic step. Its place, its width and the noise are three learned values, too many for quadrature."""
    truth = {
        "w": rng.normal(0, 3, size=1),
        "mid": rng.normal(0, 1),
        "width": rng.lognormal(-0.7, 0.4),
        "scale": rng.lognormal(-0.7, 0.4),
    }
    x = rng.uniform(-3, 3, n)
    y = rng.normal(truth["w"] * special.expit((x - truth["mid"]) / truth["width"]), truth["scale"])

    model = bw.Model(
        "y = a / (1 + exp((mid - x) / width))",
        prior_sd=[3],
        parameters={"mid": bw.Normal(0, 1), "width": bw.LogNormal(-0.7, 0.4)},
        noise=bw.Noise(scale=SD_PRIOR),
    )
    return partial(model.fit, {"x": x, "y": y}, noise_sd=1, **SAMPLING, rng=rng), truth


def with_relative_noise(rng, n=16):
    """A decay whose noise follows it, so that its coefficients are sampled with the other unknowns."""
    truth = {"w": rng.normal([1, 5], [0.3, 1]), "tau": rng.lognormal(0.7, 0.4), "relative_sd": rng.lognormal(-2, 0.4)}
    t = rng.uniform(0, 8, n)
    curve = truth["w"][0] + truth["w"][1] * np.exp(-t / truth["tau"])
    y = rng.normal(curve, np.hypot(0.1, truth["relative_sd"] * curve))

    model = bw.Model(
        "y = base + a * exp(-t / tau)",
        prior_mean=[1, 5],
        prior_sd=[0.3, 1],
        parameters={"tau": bw.LogNormal(0.7, 0.4)},
        noise=bw.Noise(relative_sd=bw.LogNormal(-2, 0.4)),
    )
    return partial(model.fit, {"t": t, "y": y}, noise_sd=0.1, **SAMPLING, rng=rng), truth


def with_pooled_unknowns(rng, n_levels=4):
    """An amplitude and a decay time that both differ by level."""
    truth = {"w": rng.normal(5, 1, 1), "tau": rng.lognormal(0.7, 0.4), "group_sd.g": rng.lognormal([-0.7, -1.5], 0.4)}
    g = np.repeat(np.arange(n_levels), 6)
    t = rng.uniform(0, 6, len(g))
    of_a, of_tau = rng.normal(0, truth["group_sd.g"], (n_levels, 2))[g].T
    y = rng.normal((truth["w"] + of_a) * np.exp(-t / (truth["tau"] * np.exp(of_tau))), 0.2)

    model = bw.Model(
        "y = a[1 | g] * exp(-t / tau[1 | g])",
        prior_mean=[5],
        prior_sd=[1],
        parameters={"tau": bw.LogNormal(0.7, 0.4)},
        group_sd={"g": [SD_PRIOR, bw.LogNormal(-1.5, 0.4)]},
    )
    return partial(model.fit, {"t": t, "g": g, "y": y}, noise_sd=0.2, **SAMPLING, rng=rng), truth


def with_a_short_warm_up(simulate, rng):
    """Nearly all the time of a small Gibbs fit goes on its warm-up. A shorter one only makes the test harder."""
    fit, truth = simulate(rng)
    shortened = mock.patch.multiple(sampler, _WARM_UP=120, _ADAPT_AFTER=(30, 75))
    return shortened(partial(fit, chains=4)), truth


def by_nuts(rng):
    """Two noise groups and a slope. The ladder is told that the importance-based sampler failed, so it runs NUTS."""
    fit, truth = learned_noise.simulate({"scale", "groups", "scale_slope"}, rng)
    by_importance = ladder._by_importance

    def failing(search, run):
        learned, _ = by_importance(search, run)
        return learned, Fault("NUTS did not take over", [])

    return mock.patch.object(ladder, "_by_importance", failing)(partial(fit, chains=1, draws=200)), truth


def test_a_sampled_equation():
    assert_calibrated(with_an_equation)


def test_relative_noise():
    assert_calibrated(with_relative_noise, FEW_RUNS)


def test_nuts():
    assert_calibrated(by_nuts, FEW_RUNS)
