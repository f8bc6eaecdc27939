"""Posteriors in which drawing the rows' unknowns and the curve in turn would hardly move, against grids."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_ndtr, logsumexp, softmax

import bayes_wreg as bw

pytestmark = pytest.mark.slow


def assert_moments(distribution, grid, log_density):
    """To about four Monte Carlo errors, at the least effective sample size that a fit accepts."""
    mass = softmax(log_density)
    mean = mass @ grid
    sd = np.sqrt(mass @ (grid - mean) ** 2)
    assert np.ravel(distribution.mean)[0] == pytest.approx(mean, abs=0.2 * sd)
    assert np.ravel(distribution.sd)[0] == pytest.approx(sd, rel=0.15)


def test_subjects_that_lie_wholly_below_the_limit_keep_the_spread_of_the_population():
    """The effects are 50 noise sds wide, so imputed measurements would pin each such subject where it started."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(24), 4)
    y = rng.normal(0, 5, 24)[subject] + rng.normal(0, 0.1, 96)
    table = pd.DataFrame({"y": y.clip(0), "low": y < 0, "subject": subject})
    model = bw.Model("y ~ 1 + (1 | subject)", group_sd=bw.HalfNormal(10))
    post = model.fit(table, noise_sd=0.1, below="low", rng=0)

    levels = np.arange(-60, 30, 0.01)[:, None]
    by_row = np.where(table["low"], log_ndtr(-levels / 0.1), stats.norm.logpdf(y, levels, 0.1))
    likelihood = np.exp(by_row.reshape(-1, 24, 4).sum(axis=2))
    means = np.linspace(-14, 8, 60)
    sds = np.linspace(1.5, 18, 60)
    log_density = np.array(
        [np.log(stats.norm.pdf(levels.T, means[:, None], sd) @ likelihood).sum(axis=1) for sd in sds]
    )
    log_density += stats.halfnorm.logpdf(sds, scale=10)[:, None]
    assert_moments(post["Intercept"], means, logsumexp(log_density, axis=0))
    assert_moments(post["group_sd.subject[Intercept]"], sds, logsumexp(log_density, axis=1))


def test_a_curve_behind_a_stretch_of_limits_has_its_full_spread():
    """Against draws from the posterior without the limits, weighted by the chance of meeting them."""
    t = np.linspace(0, 10, 41)
    y = 3 * np.cos(0.6 * t) + np.random.default_rng(0).normal(0, 0.05, 41)
    low = y < 0
    table = pd.DataFrame({"t": t, "y": y.clip(0), "low": low})
    kernel = bw.kernels.Matern32(4.0, 3.0, columns="t")
    post = bw.Model("y ~ 1", prior_sd={"Intercept": 1}, kernel=kernel).fit(table, noise_sd=0.05, below="low", rng=0)

    distance = np.sqrt(3) * np.abs(t[:, None] - t) / 4
    K = 1 + 9 * (1 + distance) * np.exp(-distance)
    gain = np.linalg.solve(K[np.ix_(~low, ~low)] + 0.05**2 * np.eye((~low).sum()), K[np.ix_(~low, low)]).T
    covariance = K[np.ix_(low, low)] - gain @ K[np.ix_(~low, low)]
    curves = np.random.default_rng(1).multivariate_normal(gain @ y[~low], covariance, 100_000)
    middle = low.sum() // 2
    predicted = post.predict(table[low].iloc[[middle]])
    assert_moments(predicted, curves[:, middle], log_ndtr(-curves / 0.05).sum(axis=1))


@pytest.mark.parametrize(
    ("formula", "prior", "shape", "truth"),
    [
        ("y = a * exp(-t / k)", bw.LogUniform(0.01, 30), lambda t, k: np.exp(-t / k), 3.0),
        ("y = a * sin(k * t)", bw.Uniform(0.2, 8), lambda t, k: np.sin(k * t), 2.3),
        ("y = a * exp(-((t - k) / 0.5) ** 2)", bw.Uniform(0, 10), lambda t, k: np.exp(-(((t - k) / 0.5) ** 2)), 6.0),
    ],
)
def test_gross_outliers_do_not_keep_an_equation_in_the_mode_of_least_squares(formula, prior, shape, truth):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 10, 80))
    y = 2 * shape(t, truth) + rng.normal(0, 0.1, 80)
    y[[0, 25]] += [300, -80]
    model = bw.Model(formula, parameters={"k": prior}, prior_sd={"a": 1000}, noise=bw.Noise(dof=3))
    post = model.fit({"t": t, "y": y}, noise_sd=0.1, rng=0)

    k = truth * np.linspace(0.7, 1.3, 1200) if "exp(-t" in formula else truth + np.linspace(-0.1, 0.1, 400)
    a = np.linspace(1.6, 2.4, 120)
    log_density = stats.t.logpdf(y, 3, a[:, None, None] * shape(t, k[:, None]), 0.1).sum(axis=2)
    log_density -= np.log(k) * isinstance(prior, bw.LogUniform)
    assert_moments(post["k"], k, logsumexp(log_density, axis=0))
    assert_moments(post["a"], a, logsumexp(log_density, axis=1))


def test_limits_beside_errors_in_x_that_are_far_larger_than_those_in_y():
    """Given x, y is normal with the variance that the slope adds, so the grid needs no true inputs."""
    rng = np.random.default_rng(0)
    true_x = rng.normal(0, 1, 40)
    x = rng.normal(true_x, 0.4)
    y = 2 * true_x + rng.normal(0, 0.01, 40)
    low = y < 0
    model = bw.Model("y ~ 0 + x", prior_sd={"x": 10})
    post = model.fit({"x": x, "y": y.clip(0)}, noise_sd=0.01, input_sd={"x": 0.4}, below=low, rng=0)

    slopes = np.linspace(1, 4, 120)
    slope, scatter, mean = (
        axis[..., None] for axis in np.ix_(slopes, np.geomspace(0.4, 2, 40), np.linspace(-1, 1, 40))
    )
    share = scatter**2 / (scatter**2 + 0.16)
    centre = slope * (mean + share * (x - mean))
    sd = np.sqrt(slope**2 * share * 0.16 + 1e-4)
    by_row = np.where(low, log_ndtr(-centre / sd), stats.norm.logpdf(y, centre, sd))
    log_density = (by_row + stats.norm.logpdf(x, mean, np.sqrt(scatter**2 + 0.16))).sum(axis=-1)
    log_density += (stats.norm.logpdf(np.log(scatter), np.log(x.std())) + stats.norm.logpdf(slope, 0, 10))[..., 0]
    assert_moments(post["x"], slopes, logsumexp(log_density, axis=(1, 2)))


def test_a_level_with_two_good_rows_and_two_outliers_sides_with_the_other_levels():
    rng = np.random.default_rng(0)
    level = np.repeat(np.arange(8), 4)
    y = rng.normal(0, 0.3, 8)[level] + rng.normal(0, 0.2, 32)
    y[:4] = [-0.05, 0.15, 8.0, 8.1]
    model = bw.Model("y ~ 1 + (1 | level)", group_sd=bw.HalfNormal(1), noise=bw.Noise(dof=4))
    post = model.fit({"y": y, "level": level}, noise_sd=0.2, rng=0)
    assert post.diagnostics()["r_hat"].max() < 1.02

    effects = np.arange(-3, 11, 0.01)
    likelihood = stats.t(4).pdf((y - effects[:, None]) / 0.2).reshape(-1, 8, 4).prod(axis=2)
    density = 0
    for sd in np.linspace(0.02, 4, 200):
        prior = stats.norm.pdf(effects, np.linspace(-2, 3, 101)[:, None], sd)
        of_others = (prior @ likelihood[:, 1:]).prod(axis=1)
        density += stats.halfnorm.pdf(sd) * (of_others @ prior) * likelihood[:, 0]
    assert_moments(post.predict({"level": [0]}), effects, np.log(density))
