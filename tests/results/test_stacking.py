"""The weights of `bw.compare`, against optimisers that share nothing with it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import softmax

import bayes_wreg as bw
from bayes_wreg._results.stacking import stacking_weights


def weight_by_bisection(first, second):
    """The first of two models' weight, where the score's slope is zero."""
    p, q = softmax([first, second], axis=0)

    def slope(weight):
        return np.sum((p - q) / (weight * p + (1 - weight) * q))

    if slope(1 - 1e-13) > 0:
        return 1.0
    return 0.0 if slope(1e-13) < 0 else brentq(slope, 1e-13, 1 - 1e-13, xtol=1e-14)


@pytest.mark.slow
def test_a_line_takes_all_the_weight_from_a_constant_on_half_a_million_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500_000)
    rows = {"x": x, "y": 3 * x + rng.normal(size=len(x))}
    fits = {formula: bw.Model(formula).fit(rows, noise_sd=1) for formula in ("y ~ 1", "y ~ x")}
    table = bw.compare(fits)
    assert list(table.index) == ["y ~ x", "y ~ 1"]
    assert_allclose(table["weight"], [1, 0], atol=1e-3)
    expected = weight_by_bisection(*(fits[name].loo().elpd_i.values for name in table.index))
    assert_allclose(table["weight"], [expected, 1 - expected], atol=1e-7)


@pytest.mark.parametrize("n_rows", [3, 1000, 200_000])
@pytest.mark.parametrize("kind", ["close", "far", "one wild row"])
def test_two_models_against_bisection(n_rows, kind):
    difference = np.random.default_rng(0).normal(size=n_rows)
    if kind == "close":
        difference = (difference - difference.mean()) / np.sqrt(n_rows) + 0.2 / n_rows
    elif kind == "far":
        difference = 300 * difference + 100
    else:
        difference = np.r_[-5000, 2 + difference[1:]]
    log_density = np.column_stack([difference, np.zeros(n_rows)]) - 1000
    assert_allclose(stacking_weights(log_density)[0], weight_by_bisection(*log_density.T), atol=1e-7)


def test_several_fits_against_expectation_maximisation():
    rng = np.random.default_rng(0)
    rows = {name: rng.normal(size=60) for name in "abc"}
    rows["y"] = rows["a"] + rows["b"] + 0.8 * rows["c"] + rng.normal(size=60)
    fits = {terms: bw.Model(f"y ~ {terms}").fit(rows, noise_sd=1.3) for terms in ("1", "c", "a", "b", "a + c")}
    table = bw.compare(fits)
    log_density = np.column_stack([fits[name].loo().elpd_i for name in table.index])

    density = np.exp(log_density)
    weights = np.full(5, 0.2)
    for _ in range(5000):
        weights *= np.mean(density / (density @ weights)[:, None], axis=0)
    assert np.sum(weights > 0.05) > 1
    assert_allclose(table["weight"], weights, atol=1e-6)

    # The sign of elpd_diff depends on the version of ArviZ.
    differences = log_density[:, :1] - log_density
    assert_allclose(table["elpd_diff"].abs(), differences.sum(axis=0))
    assert_allclose(table["dse"], np.sqrt(60 * differences.var(axis=0)))
    assert_allclose(table["se"], np.sqrt(60 * log_density.var(axis=0)))


def test_equal_models_share_the_weight():
    assert_allclose(stacking_weights(np.tile([[-1.0], [-3.0]], 2)), [0.5, 0.5])


def test_an_unreliable_score_is_not_reported(monkeypatch):
    monkeypatch.setattr("bayes_wreg._results.loo_draws.MOST_REFITS", 0)
    rows = {"x": [0, 1, 2, 3, 4, 5, 60], "y": [0.1, 0.9, 2.2, 2.8, 4.1, 5.0, 3.0]}
    fits = {formula: bw.Model(formula).fit(rows, noise_sd=0.3) for formula in ("y ~ 1", "y ~ x")}
    robust = bw.Model("y ~ x + I(x**2)", noise=bw.Noise(dof=4)).fit(rows, noise_sd=0.3, rng=0)
    with pytest.warns(bw.FitWarning, match="score of 'robust' is unreliable"):
        table = bw.compare({"robust": robust} | fits)
    assert table["warning"].to_dict() == {"y ~ 1": False, "y ~ x": False, "robust": True}
    assert table.loc["robust", ["rank", "elpd", "elpd_diff", "se", "dse"]].isna().all()
    assert table["weight"].isna().all()

    without = bw.compare(fits)
    assert_allclose(table[["elpd", "elpd_diff"]][:2], without[["elpd", "elpd_diff"]])
    assert without["weight"].sum() == pytest.approx(1)
