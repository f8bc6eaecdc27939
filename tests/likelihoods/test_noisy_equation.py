"""Errors in an equation's inputs, and errors that correlate with those of y, against grids."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw

GIVEN = {"noise_sd": "sd", "input_sd": {"x": "x_sd"}, "rng": 0}
LINES = ["y ~ x", "y = Intercept + slope * x"]
N_ROWS = 14


def simulated(curve, rho):
    rng = np.random.default_rng(0)
    true = rng.normal(0, 1, N_ROWS)
    x_sd, sd = rng.uniform(0.15, 0.3, N_ROWS), rng.uniform(0.3, 0.6, N_ROWS)
    first, second = rng.normal(size=(2, N_ROWS))
    y = curve(true) + sd * (rho * first + np.sqrt(1 - rho**2) * second)
    return pd.DataFrame({"x": true + x_sd * first, "y": y, "x_sd": x_sd, "sd": sd, "rho": rho})


@pytest.fixture(scope="module")
def table():
    return simulated(lambda x: 1 + 2 * x, np.r_[-0.6, 0.0, np.linspace(0.6, 0.95, N_ROWS - 2)])


def assert_moments(answer, weights, values, within=0.0):
    mean = weights @ values
    sd = np.sqrt(weights @ ((values - mean) ** 2 + within))
    assert_allclose((answer.mean - mean) / sd, 0, atol=0.08)
    assert_allclose(answer.sd / sd, 1, atol=0.08)


def log_prior_of_scatter(scatter, table):
    """For nodes that are even in its logarithm."""
    return stats.norm.logpdf(np.log(scatter / np.std(table["x"])))


def line_on_grid(table, scale=(1.0,), extra_sd=(0.0,), without=None):
    """Each row's (x, y) is bivariate normal, about a mean that is flat and integrates out.

    Returns the nodes by name, with their log masses and the intercept's mean and variance. `without` is a row whose
    y is left out.
    """
    axes = np.linspace(0.8, 3.4, 53), np.geomspace(0.3, 2.5, 15), scale, extra_sd
    slope, scatter, scale, extra_sd = (values.reshape(-1, 1) for values in np.meshgrid(*axes))
    x, y, x_sd, sd, rho = (table[name].to_numpy() for name in ("x", "y", "x_sd", "sd", "rho"))
    xx = scatter**2 + x_sd**2
    xy = slope * scatter**2 + rho * x_sd * scale * sd
    yy = (slope * scatter) ** 2 + (scale * sd) ** 2 + extra_sd**2

    # x has the mean m, and y less its regression on x has the mean n − m · xy / xx.
    gain = xy / xx
    counts = np.arange(len(x)) != without
    precisions = np.hstack([1 / xx, counts / (yy - gain * xy)])
    readings = np.hstack([x + 0 * xx, y - gain * x])
    X = np.stack([np.hstack([xx**0, -gain]), np.hstack([0 * xx, xx**0])], axis=1)
    covariance = np.linalg.inv(X * precisions[:, None] @ X.mT)
    mean = covariance @ (X @ (precisions * readings)[..., None])
    chi2 = np.sum(precisions * (readings - (mean.mT @ X)[:, 0]) ** 2, axis=1)
    logdet = np.log(precisions[:, precisions[0] > 0] / (2 * np.pi)).sum(axis=1) + np.linalg.slogdet(covariance)[1]

    to_intercept = np.hstack([-slope, slope**0])[:, None]
    return {
        "log_mass": (logdet - chi2) / 2 + log_prior_of_scatter(scatter[:, 0], table),
        "intercept": (to_intercept @ mean).ravel(),
        "variance": (to_intercept @ covariance @ to_intercept.mT).ravel(),
        **{name: values[:, 0] for name, values in (("slope", slope), ("scale", scale), ("extra_sd", extra_sd))},
    }


def assert_is_the_line(post, nodes, weights):
    intercept, slope = post.coef_names
    assert_moments(post[intercept], weights, nodes["intercept"], nodes["variance"])
    assert_moments(post[slope], weights, nodes["slope"])


def test_a_straight_equation_is_the_formulas_line(table):
    nodes = line_on_grid(table.assign(rho=0.0))
    for formula in LINES:
        assert_is_the_line(bw.Model(formula).fit(table, **GIVEN), nodes, softmax(nodes["log_mass"]))


@pytest.fixture(scope="module", params=LINES)
def correlated(request, table):
    return bw.Model(request.param).fit(table, error_corr={"x": "rho"}, **GIVEN)


def test_correlated_errors(correlated, table):
    nodes = line_on_grid(table)
    assert_is_the_line(correlated, nodes, softmax(nodes["log_mass"]))


def test_loo_against_the_grid_without_each_y(correlated, table):
    whole, *others = (logsumexp(line_on_grid(table, without=row)["log_mass"]) for row in (None, *range(N_ROWS)))
    assert_allclose(correlated.loo().elpd_i, whole - np.array(others), atol=0.08)


@pytest.mark.parametrize("formula", [LINES[0], pytest.param(LINES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("learned", ["scale", "extra_sd"])
def test_the_correlation_is_with_the_stated_error_as_scaled_and_not_with_extra_scatter(table, formula, learned):
    model = bw.Model(formula, noise=bw.Noise(**{learned: bw.Gamma(4, 5)}))
    post = model.fit(table, error_corr={"x": table["rho"].to_numpy()}, **GIVEN)
    nodes = line_on_grid(table, **{learned: np.linspace(0.02, 2.2, 45)})
    weights = softmax(nodes["log_mass"] + stats.gamma.logpdf(nodes[learned], 4, scale=1 / 5))
    assert_is_the_line(post, nodes, weights)
    assert_moments(post[learned], weights, nodes[learned])


@pytest.mark.parametrize("rho", [pytest.param(0.0, marks=pytest.mark.slow), 0.8])
def test_a_bent_curve_against_a_sum_over_the_true_inputs(rho):
    table = simulated(lambda x: 3 * np.sin(1.5 * x), np.full(N_ROWS, rho))
    model = bw.Model("y = 3 * sin(k * x)", parameters={"k": bw.Uniform(0.8, 2.5)})
    post = model.fit(table, error_corr={"x": rho}, **GIVEN)

    k, centre, scatter = np.linspace(0.8, 2.5, 69), np.linspace(-1.6, 1.2, 15), np.geomspace(0.35, 2.2, 15)
    x, y, x_sd, sd = (table[name].to_numpy()[:, None] for name in ("x", "y", "x_sd", "sd"))
    errors = np.linspace(-6, 6, 301)
    true = x - x_sd * errors
    of_y = stats.norm.pdf(y, 3 * np.sin(k[:, None, None] * true) + rho * sd * errors, sd * np.sqrt(1 - rho**2))
    of_true = stats.norm.pdf(true, centre[:, None, None, None], scatter[:, None, None]) * stats.norm.pdf(errors)
    log_mass = np.log(np.einsum("knt,csnt->kcsn", of_y, of_true, optimize=True) + 1e-300).sum(axis=-1)
    weights = softmax(log_mass + log_prior_of_scatter(scatter, table))
    assert_moments(post["k"], weights.sum(axis=(1, 2)), k)
    assert_moments(post["input_scatter.x"], weights.sum(axis=(0, 1)), scatter)


def test_correlations_follow_their_rows_through_a_drop_an_update_and_a_save(table, tmp_path):
    given = GIVEN | {"error_corr": {"x": "rho"}}
    first = pd.concat([table[:1].assign(rho=np.nan), table[7:]], ignore_index=True)
    bw.Model("y ~ x").fit(first, missing="drop", **given).save(tmp_path / "fit.nc")
    nodes = line_on_grid(table)
    assert_is_the_line(bw.load(tmp_path / "fit.nc").update(table[:7], **given), nodes, softmax(nodes["log_mass"]))


@pytest.mark.parametrize(
    ("input_sd", "error_corr", "words"),
    [
        ({"x": 0.2}, {"x": 1.0}, r"error_corr of 'x' lies outside \(−1, 1\)"),
        ({"x": 0.2}, {"x": np.where(np.arange(N_ROWS) == 4, -1.2, 0.5)}, r"outside \(−1, 1\) in row 4 "),
        ({"x": 0.2}, {"sd": 0.5}, "names 'sd', which has no errors"),
        (None, {"x": 0.5}, "names 'x', which has no errors"),
        ({"x": 0.2, "sd": 0.01}, {"x": 0.8, "sd": 0.8}, "add up to less than 1"),
    ],
)
def test_refusals(table, input_sd, error_corr, words):
    with pytest.raises(bw.InputError, match=words):
        bw.Model("y ~ x + sd").fit(table, noise_sd=0.5, input_sd=input_sd, error_corr=error_corr)
