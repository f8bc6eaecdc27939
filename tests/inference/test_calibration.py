"""Simulation-based calibration of learned noise and priors. `tests/calibration.py` has the method."""

from functools import partial

import numpy as np
import pytest

import bayes_wreg as bw
from tests.calibration import SAMPLING, assert_calibrated

N = 14
PRIOR = bw.LogNormal(0, 0.7)
NOISE_PRIORS = {"scale": PRIOR, "extra_sd": PRIOR, "scale_slope": bw.Normal(0, 0.5), "dof": bw.LogNormal(1.5, 0.5)}

KINDS = {
    "prior_sd": {"prior_sd"},
    "scale": {"scale"},
    "extra_sd": {"extra_sd"},
    "scale per group": {"scale", "groups"},
    "extra_sd per group": {"extra_sd", "groups"},
    "scale_slope": {"scale", "scale_slope"},
    "all together": {"prior_sd", "scale", "extra_sd", "scale_slope", "groups"},
    "student": {"scale", "dof"},
}
"""What each kind of simulation learns."""

EXPECTED_EVENTS = {}
"""By kind and then by run, each refusal and warning."""


def simulate(learned, rng):
    X = rng.normal(size=(N, 2))
    stated_sd = rng.uniform(0.3, 1.5, N)
    covariate = rng.normal(size=N)
    groups = np.arange(N) % 2

    per_group = 2 if "groups" in learned else None
    from_priors = {
        "prior_sd": rng.lognormal(0, 0.7),
        "scale": rng.lognormal(0, 0.7, per_group),
        "extra_sd": rng.lognormal(0, 0.7, per_group),
        "scale_slope": rng.normal(0, 0.5, 1),
        "dof": rng.lognormal(1.5, 0.5),
    }
    truth = {name: value for name, value in from_priors.items() if name in learned}
    truth["w"] = truth.get("prior_sd", 1) * rng.normal(size=2)

    scale = np.broadcast_to(truth.get("scale", 1), 2)[groups] * np.exp(truth.get("scale_slope", 0) * covariate)
    extra_sd = np.broadcast_to(truth.get("extra_sd", 0), 2)[groups]
    unit_noise = rng.standard_t(truth["dof"], N) if "dof" in truth else rng.normal(size=N)
    y = X @ truth["w"] + np.hypot(scale * stated_sd, extra_sd) * unit_noise

    model = bw.Model(
        prior_sd=PRIOR if "prior_sd" in learned else [1, 1],
        noise=bw.Noise(**{name: prior for name, prior in NOISE_PRIORS.items() if name in learned}),
    )
    noise = {
        "noise_sd": stated_sd,
        "noise_group": groups if per_group else None,
        "noise_covariates": covariate if "scale_slope" in learned else None,
    }
    return partial(model.fit, X, y, **noise, **SAMPLING, rng=rng), truth


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_are_uniform(kind):
    assert_calibrated(partial(simulate, KINDS[kind]), expected_events=EXPECTED_EVENTS.get(kind))
