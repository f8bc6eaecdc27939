"""Simulation-based calibration: a truth drawn from the prior has a uniform rank in its posterior.

Set BAYES_WREG_SBC to a number of simulations for a longer run.
"""

import os

import numpy as np
import pytest
from scipy import stats

import bayes_wreg as bw

N = 14
PRIOR = bw.LogNormal(0, 0.7)
KINDS = {
    "prior_sd": (100, {"prior_sd"}),
    "scale": (100, {"scale"}),
    "extra_sd": (100, {"extra_sd"}),
    "scale per group": (60, {"scale", "groups"}),
    "extra_sd per group": (60, {"extra_sd", "groups"}),
    "scale_slope": (60, {"scale", "scale_slope"}),
    "all together": (40, {"prior_sd", "scale", "extra_sd", "scale_slope", "groups"}),
    "student": (16, {"scale", "dof"}),
}


def ranks(learned, rng):
    """The rank of each true value among 200 posterior draws, as a number from 0 to 1."""
    X, sd, z, groups = rng.normal(size=(N, 2)), rng.uniform(0.3, 1.5, N), rng.normal(size=N), np.arange(N) % 2
    size = 2 if "groups" in learned else None
    truth = {
        "prior_sd": rng.lognormal(0, 0.7),
        "scale": rng.lognormal(0, 0.7, size),
        "extra_sd": rng.lognormal(0, 0.7, size),
        "scale_slope": rng.normal(0, 0.5, 1),
        "dof": rng.lognormal(1.5, 0.5),
    }
    truth = {name: value for name, value in truth.items() if name in learned}
    scale, extra_sd = (np.broadcast_to(truth.get(*pair), 2)[groups] for pair in (("scale", 1), ("extra_sd", 0)))
    spread = np.hypot(scale * np.exp(truth.get("scale_slope", 0) * z) * sd, extra_sd)
    w = truth.get("prior_sd", 1) * rng.normal(size=2)
    y = X @ w + spread * (rng.standard_t(truth["dof"], N) if "dof" in truth else rng.normal(size=N))

    priors = {"scale": PRIOR, "extra_sd": PRIOR, "scale_slope": bw.Normal(0, 0.5), "dof": bw.LogNormal(1.5, 0.5)}
    model = bw.Model(
        prior_sd=PRIOR if "prior_sd" in learned else [1, 1],
        noise=bw.Noise(**{name: prior for name, prior in priors.items() if name in learned}),
    )
    arguments = {"noise_group": groups if size else None, "noise_covariates": z if "scale_slope" in learned else None}
    post = model.fit(X, y, noise_sd=sd, **arguments, rng=rng, draws=250)
    pairs = [(post.coef, w), *((post.hyper[name], value) for name, value in truth.items())]
    below = np.hstack([(part.sample(200, rng=rng) < value).sum(axis=0) for part, value in pairs])
    return (below + rng.random(len(below))) / 201


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_are_uniform(kind):
    count, learned = KINDS[kind]
    count, rng = int(os.environ.get("BAYES_WREG_SBC", count)), np.random.default_rng(0)
    table = np.array([ranks(learned, rng) for _ in range(count)])
    # The second test sees intervals that are too wide or too narrow, to which the first is nearly blind.
    location = [stats.kstest(column, "uniform").pvalue for column in table.T]
    tail = stats.chi2(count).sf((stats.norm.ppf(table) ** 2).sum(axis=0))
    assert min(*location, *(2 * np.minimum(tail, 1 - tail))) > 1e-3 / (2 * table.shape[1])
