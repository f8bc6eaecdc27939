"""A decay, and its posterior on a dense grid from NumPy alone."""

import numpy as np
import pytest

import bayes_wreg as bw


@pytest.fixture(scope="session")
def table():
    t = np.linspace(0, 10, 25)
    sd = 0.1 + 0.02 * t
    return {"t": t, "counts": 1 + 5 * np.exp(-t / 2) + sd * np.random.default_rng(0).normal(size=25), "sd": sd}


@pytest.fixture(scope="session")
def decay():
    def model(**arguments):
        parameters = arguments.pop("parameters", {"tau": bw.LogUniform(0.1, 100)})
        return bw.Model("counts = base + a * exp(-t / tau)", parameters=parameters, **arguments)

    return model


@pytest.fixture(scope="session")
def post(decay, table):
    return decay().fit(table, noise_sd="sd")


@pytest.fixture(scope="session")
def on_grid(table):
    """For some rows: values of tau, their log likelihoods under Jeffreys' prior, and w's means and covariances."""

    def solve(rows=slice(None)):
        t, y, sd = (table[name][rows] for name in ("t", "counts", "sd"))
        tau = np.geomspace(0.8, 6, 4001)
        X = np.stack([np.ones((len(tau), len(t))), np.exp(-t / tau[:, None])], axis=-1) / sd[:, None]
        cov = np.linalg.inv(X.mT @ X)
        mean = (cov @ X.mT @ (y / sd))[..., None]
        return tau, -0.5 * np.sum((y / sd - (X @ mean)[..., 0]) ** 2, axis=1), mean[..., 0], cov

    return solve
