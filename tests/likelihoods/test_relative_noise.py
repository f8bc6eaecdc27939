"""Noise in proportion to the mean, against a grid over the coefficients and the noise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw

RELATIVE = bw.Noise(relative_sd=bw.Auto())
FLOOR = 0.3


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = np.geomspace(0.3, 10, 16)
    return pd.DataFrame({"x": x, "y": rng.normal(2 + 3 * x, np.hypot(FLOOR, 0.15 * (2 + 3 * x)))})


def mesh(*axes):
    return [values.reshape(-1, 1) for values in np.meshgrid(*axes)]


def assert_moments(answer, weights, values, within=0.0):
    """Those of a mixture, with a row of `values` for each node."""
    mean = weights @ values
    sd = np.sqrt(weights @ ((values - mean) ** 2 + within))
    assert_allclose((answer.mean - mean) / sd, 0, atol=0.07)
    assert_allclose(answer.sd / sd, 1, atol=0.07)


class Line:
    """The posterior of a line under flat priors, with HalfNormal(0.5) on its relative sd."""

    def __init__(self, table):
        self.a, self.b, self.relative = mesh(
            np.linspace(0, 4.5, 31), np.linspace(1.6, 4.6, 31), np.linspace(0, 0.4, 31)
        )
        self.by_row = stats.norm.logpdf(table["y"], *self.reading(table["x"].to_numpy()))
        self.log_mass = self.by_row.sum(axis=1) + stats.norm.logpdf(self.relative[:, 0], 0, 0.5)
        self.weights = softmax(self.log_mass)

    def reading(self, x, floor=FLOOR):
        """Its mean and sd."""
        mean = self.a + self.b * x
        return mean, np.hypot(floor, self.relative * mean)


@pytest.fixture(scope="module")
def line(table):
    return Line(table)


@pytest.fixture(scope="module")
def post(table):
    return bw.Model("y ~ x", noise=RELATIVE).fit(table, noise_sd=FLOOR, rng=0)


def test_a_line(post, line):
    assert_moments(post[["Intercept", "x", "relative_sd"]], line.weights, np.hstack([line.a, line.b, line.relative]))


def test_new_readings_have_noise_that_follows_the_mean(post, line):
    x = np.array([0.0, 4.0, 30.0])
    mean, sd = line.reading(x, floor=0.5)
    readings = post.predict_observed({"x": x}, noise_sd=0.5)
    assert_moments(readings, line.weights, mean, sd**2)
    for end, chance in zip(readings.interval().T, (0.025, 0.975), strict=True):
        assert_allclose(line.weights @ stats.norm.cdf(end, mean, sd), chance, atol=0.004)
    assert_moments(post.predict({"x": x}), line.weights, mean)


@pytest.mark.parametrize("y", [4.0, 25.0])
def test_invert(post, line, y):
    """With the noise taken at the reading and not at the curve, the mean would be lower."""
    x = np.linspace(0, 20, 201)[:-1] + 0.05
    counts = line.weights > 1e-7
    mean, sd = (part[counts] for part in line.reading(x))
    density = line.weights[counts] @ stats.norm.pdf(y, mean, sd)
    assert_moments(post.invert(y, bounds=(0, 20), noise_sd=FLOOR), density / density.sum(), x)


def test_loo_against_the_grid_without_each_row(post, line):
    expected = logsumexp(line.log_mass) - logsumexp(line.log_mass[:, None] - line.by_row, axis=0)
    # Each score is the mean of 1 / p over the draws, of which about half count.
    is_drawn = line.weights > 1e-7
    errors = np.sqrt(line.weights[is_drawn] @ np.expm1(expected - line.by_row[is_drawn]) ** 2 / 2000)
    assert (np.abs(post.loo().elpd_i - expected) < 4 * errors).all()
    assert np.median(errors) < 0.01


def test_an_offset_is_part_of_the_mean(table, line):
    post = bw.Model("y ~ x + offset(5 * x)", noise=RELATIVE).fit(table, noise_sd=FLOOR, rng=0)
    assert_moments(post[["x", "relative_sd"]], line.weights, np.hstack([line.b - 5, line.relative]))
    mean, sd = line.reading(8.0)
    assert_moments(post.predict_observed({"x": [8.0]}, noise_sd=FLOOR), line.weights, mean, sd**2)


def test_an_update_counts_all_the_rows(table, line):
    first = bw.Model("y ~ x", noise=RELATIVE).fit(table[::2], noise_sd=FLOOR, rng=0, draws=200)
    assert_moments(first.update(table[1::2], noise_sd=FLOOR, rng=0).coef, line.weights, np.hstack([line.a, line.b]))


def test_an_equation_with_no_other_noise(table):
    """Its flat coefficient has Jeffreys' prior, and its mean is negative."""
    model = bw.Model("y = a * (1 + x)**k", parameters={"k": bw.Uniform(0, 2)}, noise=RELATIVE)
    post = model.fit(table.assign(y=-table["y"]), rng=0)

    a, k, relative = mesh(np.linspace(-3.8, -1.4, 41), np.linspace(0.7, 1.4, 41), np.linspace(0.05, 0.4, 31))
    column = (1 + table["x"].to_numpy()) ** k
    log_mass = stats.norm.logpdf(-table["y"], a * column, -relative * a * column).sum(axis=1)
    log_mass += np.log(np.linalg.norm(column, axis=1)) + stats.norm.logpdf(relative[:, 0], 0, 0.5)
    assert_moments(post[["a", "k", "relative_sd"]], softmax(log_mass), np.hstack([a, k, relative]))


def test_a_mean_with_no_coefficient(table):
    model = bw.Model("y = 2 + 3 * x**k", parameters={"k": bw.Uniform(0, 2)}, noise=RELATIVE)
    k, relative = mesh(np.linspace(0.7, 1.3, 61), np.linspace(0.05, 0.4, 36))
    mean = 2 + 3 * table["x"].to_numpy() ** k
    log_mass = stats.norm.logpdf(table["y"], mean, relative * mean).sum(axis=1) - relative[:, 0] ** 2 / (2 * 0.5**2)
    readings = model.fit(table, rng=0).predict_observed(table[["x"]])
    assert_moments(readings, softmax(log_mass), mean, (relative * mean) ** 2)


@pytest.mark.parametrize("formula", ["y ~ 1 + (1 | run)", "y = Intercept[1 | run]"])
def test_effects_are_part_of_the_mean(formula):
    run = np.arange(15) % 3
    y = np.array([3.0, 8.0, 14.0])[run] * np.random.default_rng(0).normal(1, 0.2, 15)
    model = bw.Model(formula, group_sd=4.0, noise=bw.Noise(relative_sd=0.2))
    post = model.fit({"run": run, "y": y}, rng=0, draws=1000)

    # Under a flat prior on the population's value, the runs' means have this prior.
    means = np.hstack(mesh(*(np.linspace(0.6, 1.7, 30) * y[run == level].mean() for level in range(3))))
    log_prior = -3 * means.var(axis=1) / (2 * 4.0**2)
    weights = softmax(log_prior + stats.norm.logpdf(y, means[:, run], 0.2 * means[:, run]).sum(axis=1))
    assert_moments(post["Intercept"], weights, means.mean(axis=1), 4.0**2 / 3)
    assert_moments(post.predict_observed({"run": [0, 1, 2]}), weights, means, (0.2 * means) ** 2)

    # A new run's mean is normal about the population's, and its noise follows that mean.
    centre, variance = means.mean(axis=1), 4.0**2 * (1 + 1 / 3)
    new = post.predict_observed({"run": [9]}, new_levels=True)
    assert_moments(new, weights, centre, variance + 0.2**2 * (centre**2 + variance))


def test_a_mean_of_zero_needs_other_noise(table):
    with_blank = table.assign(x=np.where(table.index == 3, 0.0, table["x"]))
    with pytest.raises(bw.InputError, match=r"only relative, but the mean .* is zero in row 3 .*extra_sd"):
        bw.Model("y ~ 0 + x", noise=RELATIVE).fit(with_blank)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ({}, {"method": "reml"}, "no marginal density in closed form"),
        ({}, {"noise_cov": np.eye(16) + 0.1}, "cannot take a full matrix"),
        ({"kernel": bw.kernels.RBF(1.0, 1.0, columns="x")}, {}, "cannot be combined with a kernel"),
    ],
)
def test_refusals(table, model, options, words):
    with pytest.raises(bw.InputError, match=words):
        bw.Model("y ~ x", noise=RELATIVE, **model).fit(table, **options)


@pytest.mark.slow
def test_check_passes(post):
    check = post.check(draws=500, rng=0)
    assert check.status == "pass", check
