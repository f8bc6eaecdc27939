"""Random slopes on an input far from zero, such as a calendar year."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import bayes_wreg as bw

SCALE = bw.Noise(scale=bw.Auto())


@pytest.fixture
def years():
    """Six levels, each measured in six years."""
    rng = np.random.default_rng(0)
    g = np.repeat(range(6), 6)
    t = np.tile(np.arange(6) - 2.5, 6)
    z = rng.normal(size=36)
    effects = rng.normal(0, [1, 0.5, 0.7], (6, 3))[g]
    y = t + effects[:, 0] + effects[:, 1] * t + rng.normal(0, 0.3, 36)
    f = np.tile(list("ab"), 18)
    return pd.DataFrame({"g": g, "x": 2017.5 + t, "z": 300 + z, "f": f, "y": y, "y2": y + effects[:, 2] * z})


def reml(formula, rows):
    return bw.Model(formula, noise=bw.Noise(scale=bw.Flat()), group_sd=bw.Flat()).fit(rows, method="optimize")


def dense_reml(X, g, y):
    """Every column of X has a random effect. Gives the coefficients, their covariance, and the effects' covariance."""
    lower = np.tril_indices(X.shape[1])

    def solve(theta):
        root = np.zeros((X.shape[1],) * 2)
        root[lower] = theta[1:]
        V = np.exp(2 * theta[0]) * np.eye(len(y)) + X @ root @ root.T @ X.T * np.equal.outer(g, g)
        precision = np.linalg.inv(V)
        cov = np.linalg.inv(X.T @ precision @ X)
        coef = cov @ X.T @ precision @ y
        deviance = np.linalg.slogdet(V)[1] - np.linalg.slogdet(cov)[1] + y @ precision @ (y - X @ coef)
        return deviance, coef, cov, root @ root.T

    start = np.r_[0, np.eye(X.shape[1])[lower]]
    return solve(optimize.minimize(lambda theta: solve(theta)[0], start, jac="3-point").x)[1:]


@pytest.mark.parametrize(
    ("terms", "cure"),
    [
        ("(x | g)", r"Write center\(x\) throughout"),
        ("(x + z | g)", r"Write center\(x\) and center\(z\) throughout"),
        ("(center(x) + z | g)", r"Write center\(z\) throughout"),
        ("(0 + f + x | g)", r"Write center\(x\) throughout"),
        ("(f:x | g)", r"Write center\(x\) throughout"),
    ],
)
def test_a_year_is_refused_under_integration(years, terms, cure):
    with pytest.raises(bw.InputError, match=cure):
        bw.Model(f"y ~ x + {terms}", noise=SCALE).fit(years)


def test_centring_cures_it_also_in_an_update(years):
    post = bw.Model("y ~ center(x) + (center(x) | g)", noise=SCALE).fit(years[:30], rng=0, draws=200)
    post = post.update(years[30:], rng=0, draws=200)
    # The design is balanced, so at any variances the slope is that of least squares.
    assert post.coef.mean[1] == pytest.approx(np.polyfit(years["x"], years["y"], 1)[0])


def test_an_update_is_held_to_the_same_rule(years):
    post = reml("y ~ x + (x | g)", years[:30])
    assert_allclose(post.update(years[30:]).coef.sd, reml("y ~ x + (x | g)", years).coef.sd, rtol=1e-5)
    with pytest.raises(bw.InputError, match=r"center\(x\)"):
        post.update(years[30:], method="auto")


@pytest.mark.parametrize(
    ("formula", "shift"),
    [
        ("y ~ x + (x | g)", 0),
        ("y ~ x + (x | g)", 5e5),
        ("y2 ~ x + z + (x + z | g)", 0),
        ("y2 ~ x + z + (x + z | g)", 2e5),
    ],
)
def test_reml_is_that_of_centred_inputs(years, formula, shift):
    rows = years.assign(x=years["x"] + shift)
    post = reml(formula, rows)

    inputs = rows[["x", "z"]].to_numpy()[:, : len(post.coef.mean) - 1]
    X = np.c_[np.ones(36), inputs - inputs.mean(axis=0)]
    coef, cov, effects_cov = dense_reml(X, rows["g"].to_numpy(), rows[formula.split()[0]].to_numpy())
    to_zero = np.eye(len(coef))
    to_zero[0, 1:] = -inputs.mean(axis=0)

    assert_allclose(post.coef.mean, to_zero @ coef, rtol=1e-4)
    assert_allclose(post.predict(rows, effects=False).sd ** 2, np.diag(X @ cov @ X.T), rtol=2e-4)
    assert_allclose(post.hyper["group_sd.g"].mean ** 2, np.diag(to_zero @ effects_cov @ to_zero.T), rtol=2e-4)


def test_a_proper_prior_is_optimised_where_it_is_stated(years):
    """A prior that holds the intercepts' sd at zero near 500 would ruin a fit that applied it at the centre."""
    sds = [bw.LogNormal(np.log(500), 0.01), bw.HalfNormal(10)]
    post = bw.Model("y ~ x + (x | g)", group_sd=sds).fit(years, noise_sd=0.3, method="optimize")
    assert_allclose(post.hyper["group_sd.g"].mean, [500, 500 / 2017.5], rtol=0.01)


def test_a_correlation_that_float64_cannot_hold_is_refused(years):
    seconds = years.assign(x=years["x"] + 1.7e9)
    with pytest.raises(bw.InputError, match=r"float64.*center\(x\)"):
        reml("y ~ x + (x | g)", seconds)
    cured = reml("y ~ center(x) + (center(x) | g)", seconds)
    assert cured.coef.sd[1] == pytest.approx(reml("y ~ x + (x | g)", years).coef.sd[1], rel=1e-5)


@pytest.mark.parametrize("terms", ["(x || g)", "(1 | g) + (0 + x | g)"])
@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_uncorrelated_effects_are_warned_of(years, terms, method):
    with pytest.warns(bw.FitWarning) as caught:
        bw.Model(f"y ~ x + {terms}", noise=SCALE).fit(years, method=method, rng=0, draws=200)
    assert "independent there" in str(caught[0].message)
    assert "center(x)" in caught[0].message.cure


def test_a_slope_without_an_intercept_may_lie_anywhere(years):
    post = bw.Model("y ~ x + (0 + x | g)", noise=SCALE).fit(years)
    assert post.hyper["group_sd.g"].mean[0] == pytest.approx(years.groupby("g")["y"].mean().std() / 2017.5, rel=0.5)


def test_an_effect_with_no_sd_has_no_correlation(years, tmp_path):
    rows = years.assign(y=np.tile([0.1, -0.1, 0.2, 0, -0.2, 0], 6))
    with pytest.warns(bw.FitWarning, match="is 0"):
        post = bw.Model("y ~ x + (x | g)", group_sd=bw.Flat()).fit(rows, noise_sd=1, method="optimize")
    post.save(tmp_path / "fit.nc")
    assert np.isnan(bw.load(tmp_path / "fit.nc").summary().loc["group_corr.g[Intercept, x]", "mean"])
    assert_allclose(post.coef.sd, bw.Model("y ~ x").fit(rows, noise_sd=1).coef.sd, rtol=1e-6)


def test_a_saved_fit_on_years_still_opens():
    """An earlier release integrated out the correlation for `years`, saved the fit, and predicted these values."""
    post = bw.load(Path(__file__).parent / "slope_on_years.nc")
    curve = post.predict({"x": [2015, 2021], "g": 2})
    assert_allclose([curve.mean, curve.sd], [[-1.778795799, 5.969178915], [0.214915668, 0.276218434]], rtol=1e-6)
