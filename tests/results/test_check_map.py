"""The MAP of a check with learned values, against dense marginal likelihoods; and the power of its confirmation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import Ridge

import bayes_wreg as bw
from bayes_wreg._gaussian import dual
from bayes_wreg._results import check_forms, check_map

RNG = np.random.default_rng(0)
N = 24
TABLE = pd.DataFrame({"x": RNG.uniform(0, 3, N), "z": RNG.normal(size=N), "sd": RNG.uniform(0.2, 0.5, N)})
TABLE["g"] = np.repeat(list("abcdef"), 4)
TABLE["crew"] = np.tile(["u", "v"], 12)
ERRORS = TABLE.sd * RNG.normal(size=N)
EFFECTS = RNG.normal(size=(6, 3))[np.arange(N) // 4]
TABLE["y"] = 3 + TABLE.x - 0.7 * TABLE.z + 1.5 * ERRORS
TABLE["tight"] = 3 + TABLE.x + 0.5 * ERRORS
TABLE["grouped"] = TABLE.y + (EFFECTS * TABLE.assign(one=1)[["one", "x", "z"]]).sum(axis=1)
TABLE["decay"] = 5 * np.exp(-TABLE.x) + 0.3 * ERRORS
RIDGE = bw.Model("y ~ x + z", prior_precision=bw.Gamma(2, 0.5))


def checked(post):
    """Against the fit's own draws, which spares NUTS."""
    return post.check(trace=post.to_datatree(rng=0, groups=["posterior"]), rng=0)


def words(check):
    return " ".join(str(check).split())


def log_marginal(y, covariance):
    """With a flat intercept integrated out, up to a constant: the density of the successive differences of y."""
    differences = np.diff(np.eye(len(y)), axis=0)
    return stats.multivariate_normal.logpdf(differences @ y, cov=differences @ covariance @ differences.T)


def move_the_optimum(monkeypatch, move):
    """Make the search for the MAP end at `move` of the right point."""
    right = check_map.optimised

    def wrong(solver):
        learned = right(solver)
        point = move(learned.centre)
        return replace(learned, points=point[None], centre=point, estimate=np.where(point < 1e-9, 0, point))

    monkeypatch.setattr(check_map, "optimised", wrong)


def test_ridge_has_every_column_and_the_marginal_mode_of_its_precision():
    X = TABLE[["x", "z"]].to_numpy()

    def cost(beta):
        return -log_marginal(TABLE.y, X @ X.T / beta + np.diag(TABLE.sd**2)) - stats.gamma.logpdf(beta, 2, scale=2)

    beta = optimize.minimize_scalar(cost, bounds=(0.01, 50), options={"xatol": 1e-9}).x
    ridge = Ridge(alpha=beta).fit(X, TABLE.y, sample_weight=TABLE.sd**-2)

    post = RIDGE.fit(TABLE, noise_sd="sd")
    before = post.summary()
    check = checked(post)
    assert check.status == "pass"
    assert check.table.notna().all(axis=None)
    assert_allclose(check.table["map"], [ridge.intercept_, *ridge.coef_, beta], rtol=1e-6)
    assert_allclose(check.table["dual_mean"], before["mean"], rtol=1e-10)
    assert_allclose(check.table["dual_sd"], before["sd"], rtol=1e-10)

    distance = (before["mean"].iloc[-1] - beta) / before["sd"].iloc[-1]
    assert distance > 0.5
    assert f"'prior_precision' lies furthest from its mean, {distance:.2f} sds below" in words(check)
    assert f"-{distance:.2f} sd" in check._repr_html_()
    assert "marginal mode of 'prior_precision'" in words(check)
    assert "confirms the MAP." in words(check)


def test_the_mode_is_that_of_the_sd_and_not_of_its_logarithm(monkeypatch):
    """Under 1/scale, the density is scale^−(dof + 1) · exp(−RSS / 2 scale²). PyMC's variable is log_scale."""
    post = bw.Model("y ~ x", noise=bw.Noise(scale=bw.LogFlat())).fit(TABLE)
    _, (rss,), *_ = np.polyfit(TABLE.x, TABLE.y, 1, full=True)
    check = checked(post)
    assert check.status == "pass"
    assert check.table.loc["scale", "map"] == pytest.approx(np.sqrt(rss / (N - 1)), rel=1e-7)

    move_the_optimum(monkeypatch, lambda _: np.sqrt([rss / (N - 2)]))
    check = checked(post)
    assert check.status == "fail"
    assert f"with 'scale' at {np.sqrt(rss / (N - 1)):.4g} and not" in words(check)


def test_a_mode_on_the_boundary():
    check = checked(bw.Model("tight ~ x", noise=bw.Noise(extra_sd=bw.HalfNormal(1))).fit(TABLE, noise_sd="sd"))
    assert check.status == "pass"
    assert_allclose(check.table["map"], [*np.polyfit(TABLE.x, TABLE.tight, 1, w=1 / TABLE.sd)[::-1], 0], rtol=1e-9)
    assert "highest on the boundary" in words(check)
    assert "confirms the MAP." in words(check)


def test_a_false_claim_of_the_boundary_fails(monkeypatch):
    post = bw.Model("y ~ x + z", noise=bw.Noise(extra_sd=bw.HalfNormal(1))).fit(TABLE, noise_sd="sd")
    move_the_optimum(monkeypatch, lambda point: 1e-12 * point)
    check = checked(post)
    assert check.status == "fail"
    assert "not the highest mode" in words(check)


def test_the_lower_of_two_modes_fails(monkeypatch):
    """Ten precise readings near zero ask for a small extra sd, and one distant reading for a large one."""
    y = np.r_[0.01 * np.tile([1, -1], 5), 11.0]
    sd = np.r_[np.full(10, 0.001), 1.0]
    grid = np.geomspace(1e-3, 20, 20_001)
    heights = stats.norm.logpdf(y, scale=np.hypot(sd, grid[:, None])).sum(axis=1) + stats.halfnorm.logpdf(grid, 0, 10)
    peaks = 1 + np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] > heights[2:]))
    lower, higher = grid[peaks[np.argsort(heights[peaks])]]

    post = bw.Model(prior_sd=1e-9, noise=bw.Noise(extra_sd=bw.HalfNormal(10))).fit(np.ones(11), y, noise_sd=sd)
    check = checked(post)
    assert check.status == "pass"
    assert check.table.loc["extra_sd", "map"] == pytest.approx(higher, rel=1e-3)

    move_the_optimum(monkeypatch, lambda _: np.array([lower]))
    check = checked(post)
    assert check.status == "fail"
    assert "not the highest mode" in words(check)


def test_an_optimised_fit_is_confirmed_too(monkeypatch):
    from bayes_wreg._inference.search import random_effects

    right = random_effects.optimum
    monkeypatch.setattr(random_effects, "optimum", lambda density, mode: right(density, replace(mode, u=mode.u + 0.1)))
    check = checked(RIDGE.fit(TABLE, noise_sd="sd", method="optimize"))
    assert check.status == "fail"
    assert "not the highest mode" in words(check)


def test_an_equation_has_its_least_squares_estimate(monkeypatch):
    post = bw.Model("decay = a * exp(-x / tau)", parameters={"tau": bw.LogUniform(0.1, 10)}).fit(TABLE, noise_sd="sd")
    best, _ = optimize.curve_fit(lambda x, a, tau: a * np.exp(-x / tau), TABLE.x, TABLE.decay, sigma=TABLE.sd)
    check = checked(post)
    assert check.status == "pass"
    assert_allclose(check.table["map"], best, rtol=1e-5)
    assert "confirms the MAP." in words(check)

    move_the_optimum(monkeypatch, lambda point: 1.001 * point)
    check = checked(post)
    assert check.status == "fail"
    assert "map differs from the mode of the PyMC model by over 0.001 posterior sds for 'a', 'tau'" in words(check)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_it_says_when_the_map_is_one_of_several_solutions():
    model = bw.Model("tight = a * sin(k * x)", parameters={"k": bw.Uniform(-2, 2)})
    check = checked(model.fit(TABLE, noise_sd=2))
    assert check.status == "pass"
    assert "The estimate is one of them" in words(check)


def test_more_columns_than_rows():
    X = np.random.default_rng(1).normal(size=(6, 15))
    y = X @ np.linspace(-1, 1, 15)

    def cost(sd):
        return sd**2 / 2 - stats.multivariate_normal.logpdf(y, cov=sd**2 * X @ X.T + np.eye(6))

    check = checked(bw.Model(prior_sd=bw.HalfNormal(1)).fit(X, y, noise_sd=1))
    assert check.table.notna().all(axis=None)
    assert check.table["map"].iloc[-1] == pytest.approx(optimize.minimize_scalar(cost, bounds=(0, 5)).x, abs=1e-4)
    assert "confirms the MAP." in words(check)


def test_it_says_why_there_is_no_map():
    check = checked(bw.Model("y ~ x", noise=bw.Noise(dof=4)).fit(TABLE, noise_sd="sd", rng=0))
    assert check.table["map"].isna().all()
    assert "There is no MAP to compare. Student-t noise" in words(check)
    assert "nan" not in str(check).lower()


def test_a_sample_of_the_components_still_finds_a_wrong_dual(monkeypatch):
    monkeypatch.setattr(check_forms, "_MOST_SOLVES", 5)
    post = RIDGE.fit(TABLE, noise_sd="sd")
    right = dual.Dual.variance
    monkeypatch.setattr(dual.Dual, "variance", lambda self, query: 1.01 * right(self, query))
    check = checked(post)
    assert check.status == "fail"
    assert "dual_sd differs" in words(check)
    assert "dual form is solved at 5 of" in words(check)
    assert_allclose(check.table["dual_mean"], check.table["primal_mean"], rtol=1e-10)


SERIAL = 0.3 * 0.6 ** np.abs(np.subtract.outer(range(N), range(N)))
LINEAR = {
    "precision and scale": (bw.Model("y ~ x + z", prior_precision=bw.Auto()), {}),
    "by term": (bw.Model("grouped ~ x + g", prior_sd={"g": bw.Auto(), "x": bw.LogNormal(0, 1)}), {}),
    "noise groups": (bw.Model("y ~ x + z", noise=bw.Noise(scale=bw.Auto())), {"noise_group": "crew"}),
    "noise matrix": (bw.Model("y ~ x + z", noise=bw.Noise(scale=bw.Auto())), {"noise_cov": SERIAL}),
    "smooth": (bw.Model("decay ~ s(x, k=6)"), {"noise_sd": "sd"}),
}
KERNEL = bw.kernels.Matern52(bw.Auto(), bw.Auto(), columns="x")
OTHERS = {
    "three correlated effects": (bw.Model("grouped ~ x + z + (x + z | g)", group_corr=bw.LKJ(2)), "dual"),
    "kernel": (bw.Model("decay ~ 1", kernel=KERNEL), "primal"),
    "pooled": (bw.Model("decay = a[g] * exp(-x / tau[1 | g])", parameters={"tau": bw.LogUniform(0.1, 10)}), "dual"),
}


def assert_map_is_the_optimum(check, model, arguments):
    optimum = model.fit(TABLE, method="optimize", **arguments).summary()["mean"]
    assert check.status != "fail", check
    assert_allclose(check.table.loc[optimum.index, "map"], optimum, rtol=1e-6)
    assert "An optimiser on the PyMC model confirms the MAP" in words(check)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LINEAR)
def test_a_linear_model_has_no_empty_column(kind):
    model, arguments = LINEAR[kind]
    check = checked(model.fit(TABLE, rng=0, **arguments))
    assert_map_is_the_optimum(check, model, arguments)
    assert check.table.notna().any().all()
    assert "cannot confirm" not in words(check)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_model_says_which_form_it_lacks(kind):
    model, form = OTHERS[kind]
    check = checked(model.fit(TABLE, noise_sd="sd", rng=0))
    assert_map_is_the_optimum(check, model, {"noise_sd": "sd"})
    assert list(check.table.columns[check.table.isna().all()]) == [f"{form}_mean", f"{form}_sd"]
    assert f"The {form} form is left out." in words(check)


@pytest.mark.slow
def test_the_map_of_a_precision_with_a_long_tail_is_placed_by_its_probability():
    x, z, noise = np.random.default_rng(0).normal(size=(3, 20))
    model = bw.Model("y ~ x + z", prior_precision=bw.Auto())
    table = {"x": x, "z": z, "y": 5 + 0.7 * x + noise}
    post = model.fit(table)
    share = post["prior_precision"].cdf(model.fit(table, method="optimize")["prior_precision"].mean)
    assert f"'prior_precision', which has a long tail: {share:.1%} of its posterior lies below" in words(checked(post))
