"""The polynomial that stands in for the log density: right where it is used, and refused where it would not be."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import bayes_wreg as bw
from bayes_wreg._inference.interpolant import Interpolant
from bayes_wreg._inference.marginal import Marginal


def skewed(u):
    """Three log-gammas of shape 30, about standard normal, one of which leans on another."""
    z = np.column_stack([u[:, 0], u[:, 1], u[:, 2] + 0.01 * u[:, 0] ** 2]) / 30**0.5
    return 1e6 + 30 * (z - np.exp(z)).sum(axis=1)


def through(density, seed=0, size=3):
    u = np.random.default_rng(seed).standard_t(8, (600, size))
    return Interpolant.through(density, u, density(u), np.zeros(size), np.eye(size))


@pytest.mark.parametrize("seed", range(5))
def test_it_matches_a_smooth_density_and_solves_the_far_points(seed):
    u = np.random.default_rng(100 + seed).standard_t(3, (5000, 3))
    found, far = through(skewed, seed)(u), np.linalg.norm(u, axis=1) > 7
    assert far.any() and np.array_equal(found[far], skewed(u[far]))
    assert_allclose(found, skewed(u), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "flaw",
    [
        lambda u: 0.05 * np.abs(u[:, 0] - 1),
        lambda u: 0.002 * np.sin(9 * u[:, 1]),
        lambda u: 0.5 * np.exp(-2 * np.sum((u - 1) ** 2, axis=1)),
        lambda u: np.where(u[:, 0] > 2, -np.inf, 0),
        lambda u: np.where(u[:, 0] > 2, np.nan, 0),
    ],
    ids=["kink", "ripple", "bump", "edge", "no value"],
)
def test_it_is_refused_where_it_would_be_wrong(flaw, seed):
    assert through(lambda u: skewed(u) + flaw(u), seed) is None


def test_it_is_refused_where_the_pilot_is_too_small_for_the_terms():
    assert through(lambda u: -np.sum(u**2, axis=1) / 2, size=25) is None


def test_a_flaw_that_the_pilot_missed_has_every_point_solved():
    flawed = []

    def density(u):
        return skewed(u) + len(flawed) * (np.linalg.norm(u, axis=1) > 3)

    interpolant, u = through(density), np.random.default_rng(1).standard_normal((4000, 3))
    flawed.append(True)
    assert np.array_equal(interpolant(u), density(u))


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_solves_few_points_and_has_the_closed_form_posterior(seed, monkeypatch):
    """Each group has its own five flat coefficients, so its scale has the density σ⁻ᵏ exp(−S/2σ²)."""
    solved, call = [], Marginal.__call__
    monkeypatch.setattr(Marginal, "__call__", lambda self, u: solved.append(len(u)) or call(self, u))
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(3), 45)
    X = rng.normal(size=(135, 15)) * (groups[:, None] == np.arange(15) // 5)
    y = rng.normal(size=135) * np.array([0.1, 1, 20])[groups]
    post = bw.Model(noise=bw.Noise(scale=bw.Flat())).fit(X, y, noise_group=groups, rng=seed)
    assert sum(solved) < 2000

    S, k = np.bincount(groups, (y - X @ np.linalg.lstsq(X, y, rcond=None)[0]) ** 2), 40
    mean = np.sqrt(S / 2) * np.exp(special.gammaln(k / 2 - 1) - special.gammaln((k - 1) / 2))
    sd = np.sqrt(S / (k - 3) - mean**2)
    assert (np.abs(post.hyper["scale"].mean - mean) < 4 * sd / np.sqrt(3000)).all()
    assert_allclose(post.hyper["scale"].sd, sd, rtol=0.06)
    for level in (0.01, 0.5, 0.99):
        below = special.gammaincc((k - 1) / 2, S / 2 / post.hyper["scale"].quantile(level) ** 2)
        assert_allclose(below, level, atol=4 * np.sqrt(level * (1 - level) / 3000))
