"""Limits, against a grid over the line and the noise."""

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw

SCALE = bw.Noise(scale=bw.LogNormal(0, 0.5))
# Among ten measured rows, one may have a Pareto k just over 0.7.
QUIET_LOO = pytest.mark.filterwarnings("ignore:.*(unreliable|only approximate):bayes_wreg.FitWarning")


def simulated(n, below=0.8, above=0.0):
    rng = np.random.default_rng(0)
    x, sd = rng.uniform(-2, 2, n), rng.uniform(0.4, 0.8, n)
    y = rng.normal(1 + x, sd)
    low, high = np.quantile(y, [below, 1 - above])
    return pd.DataFrame({"x": x, "sd": sd, "y": y.clip(low, high), "below": y < low, "above": y > high})


def grid(table, noise=stats.norm):
    """Each row's log likelihood at each node (N, nodes), the log prior, and the nodes (3, nodes)."""
    axes = np.linspace(-4, 3, 57), np.linspace(-0.5, 4.5, 51), np.geomspace(0.2, 5, 21)
    a, b, scale = nodes = np.reshape(np.meshgrid(*axes), (3, -1))
    terms = []
    for row in table.itertuples():
        z = (row.y - a - b * row.x) / (scale * row.sd)
        terms.append(
            noise.logcdf(z) if row.below else noise.logsf(z) if row.above else noise.logpdf(z) - np.log(scale * row.sd)
        )
    return np.array(terms), stats.norm.logpdf(np.log(scale), 0, 0.5), nodes


def assert_matches(post, terms, log_prior, nodes):
    """An ESS of 2,000 gives a mean to about 2% of an sd, and an sd to about 2%."""
    mass = softmax(terms.sum(axis=0) + log_prior)
    mean, summary = nodes @ mass, post.summary()
    sd = np.sqrt((nodes - mean[:, None]) ** 2 @ mass)
    np.testing.assert_allclose((summary["mean"] - mean) / sd, 0, atol=0.08)
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.08)


def smallest_ess(post):
    ess = arviz_stats.ess(post.to_datatree(groups="posterior", rng=0))
    return min(float(ess[name].min()) for name in ess.data_vars)


@pytest.fixture(scope="module")
def table():
    return simulated(50)


@pytest.fixture(scope="module")
def post(table):
    return bw.Model("y ~ x", noise=SCALE).fit(table, noise_sd="sd", below="below", rng=0)


@pytest.fixture(scope="module")
def exact(table):
    return grid(table)


def test_the_posterior_is_that_of_a_grid(post, exact):
    assert_matches(post, *exact)
    np.testing.assert_array_equal(post.row_weight, 1)


def test_chains_mix_with_four_rows_in_five_at_a_limit(table, post):
    assert table["below"].mean() == 0.8
    assert smallest_ess(post) > 1500


@pytest.mark.slow
def test_they_mix_with_twenty_coefficients_too():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(size=(400, 19))])
    y = rng.normal(X @ rng.normal(size=20), 0.3)
    limit = np.quantile(y, 0.8)
    assert smallest_ess(bw.Model(noise=SCALE).fit(X, y.clip(limit), below=y < limit, rng=0)) > 800


@pytest.mark.slow
def test_student_noise_with_limits_on_both_sides():
    table = simulated(24, below=0.3, above=0.2)
    table.loc[table["x"].idxmax(), ["y", "below", "above"]] = -2.0, True, False
    model = bw.Model("y ~ x", noise=bw.Noise(scale=SCALE.scale, dof=4))
    post = model.fit(table, noise_sd="sd", below="below", above="above", rng=0)
    assert_matches(post, *grid(table, stats.t(4)))
    assert post.row_weight.argmin() == table["x"].idxmax()


def test_a_category_that_is_all_limits_keeps_the_allowed_half_of_its_prior():
    table = {"g": list("aaabbb"), "y": [1.0, 1.1, 0.9, 0, 0, 0]}
    model = bw.Model("y ~ 0 + g", prior_sd=[100, 100])
    post = model.fit(table, noise_sd=0.1, above=[False] * 3 + [True] * 3, rng=0)
    np.testing.assert_allclose(post.coef.mean, [1, stats.halfnorm(scale=100).mean()], rtol=0.08)
    np.testing.assert_allclose(post.coef.sd, [0.1 / np.sqrt(3), stats.halfnorm(scale=100).std()], rtol=0.08)


def test_a_limit_that_is_far_off_says_nothing():
    table, model = {"x": [0, 1, 2, 3, 4, 2], "y": [1, 3, 2, 6, 7, 1e9]}, bw.Model("y ~ x")
    post = model.fit(table, noise_sd=1, below=np.arange(6) == 5, rng=0, draws=400)
    np.testing.assert_allclose(post.coef.mean, [0.8, 1.5], atol=0.04)
    np.testing.assert_allclose(post.coef.sd, np.sqrt([0.6, 0.1]), rtol=0.03)


def test_with_no_row_at_a_limit_the_fit_is_exact(table):
    model = bw.Model("y ~ x")
    flagged = model.fit(table, noise_sd="sd", below=np.zeros(len(table), bool))
    pd.testing.assert_frame_equal(flagged.summary(), model.fit(table, noise_sd="sd").summary())


@pytest.mark.slow
def test_limits_alone_with_proper_priors():
    model = bw.Model("y ~ 1", prior_sd={"Intercept": 2}, noise=bw.Noise(scale=bw.HalfNormal(1)))
    post = model.fit({"y": [0.5] * 4}, below=[True] * 4, rng=0, draws=500)
    mean, scale = np.reshape(np.meshgrid(np.linspace(-10, 5, 301), np.arange(0.01, 5, 0.02)), (2, -1))
    mass = softmax(4 * stats.norm.logcdf(0.5, mean, scale) - mean**2 / 8 - scale**2 / 2)
    np.testing.assert_allclose(post.summary()["mean"], [mean @ mass, scale @ mass], atol=0.12)


@QUIET_LOO
@pytest.mark.slow
def test_leave_one_out_is_that_of_the_grid(table, post, exact):
    loo = post.loo()
    assert (loo.pareto_k.values[table["below"]] <= 0.7).all()
    terms, log_prior, _ = exact
    whole = terms.sum(axis=0) + log_prior
    np.testing.assert_allclose(loo.elpd_i, logsumexp(whole) - logsumexp(whole - terms, axis=1), atol=0.1)


def test_the_export_scores_a_limit_by_its_probability(table, post):
    tree = post.to_datatree(draws=5, chains=1, rng=0)
    w, scale = (tree["posterior"][name].values[0, 0] for name in ("w", "scale"))
    noise = stats.norm(w[0] + w[1] * table["x"], scale * table["sd"])
    expected = np.where(table["below"], noise.logcdf(table["y"]), noise.logpdf(table["y"]))
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0, 0], expected, atol=1e-12)
    np.testing.assert_array_equal(tree["constant_data"]["limit"], -table["below"].astype(int))


def test_new_measurements_are_not_cut_off(post, exact):
    (terms, log_prior, (a, _, scale)), new = exact, post.predict_observed({"x": [0.0]}, noise_sd=1)
    assert new.cdf(0.0)[0] == pytest.approx(
        stats.norm.cdf(-a / scale) @ softmax(terms.sum(axis=0) + log_prior), abs=0.02
    )
    assert post.derive("-Intercept / x").quantile(0.5) == pytest.approx(
        post.invert(0.0, bounds=(-6, 4), noise_sd=0.3).quantile(0.5), abs=0.15
    )


@QUIET_LOO
@pytest.mark.slow
def test_a_saved_fit_keeps_its_limits(post, tmp_path):
    post.save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), post.summary())
    np.testing.assert_allclose(loaded.loo().elpd_i, post.loo().elpd_i)
    assert "40 limits" in repr(loaded)


@pytest.mark.slow
def test_update_joins_limits_to_rows_without_any(table):
    model, rows = bw.Model("y ~ x"), table.sort_values("below")
    later = model.fit(rows[:10], noise_sd="sd").update(rows[10:], noise_sd="sd", below="below", rng=0, draws=200)
    pd.testing.assert_frame_equal(
        later.summary(), model.fit(rows, noise_sd="sd", below="below", rng=0, draws=200).summary()
    )


@QUIET_LOO
@pytest.mark.slow
def test_plots_draw_limits_as_arrows(table, post):
    for plot in (bw.plots.fit, bw.plots.residuals):
        (arrows,) = [line for line in plot(post, ax=Figure().subplots()).lines if line.get_label() == "below the limit"]
        np.testing.assert_array_equal(arrows.get_xdata(), table["x"][table["below"]])
        assert arrows.get_marker().vertices[:, 1].max() == 0
    for plot in (bw.plots.forest, bw.plots.funnel):
        with pytest.raises(bw.InputError, match="limits"):
            plot(post, ax=Figure().subplots())


@pytest.mark.slow
@QUIET_LOO
def test_compare_gives_a_limit_no_jacobian_and_wants_the_same_limits(table, post):
    doubled = bw.Model("I(2 * y) ~ x", noise=SCALE).fit(table, noise_sd=2 * table["sd"], below="below", rng=0)
    assert np.ptp(bw.compare({"y": post, "2y": doubled}).filter(regex="^elpd(_loo)?$").to_numpy()) < 0.5
    with pytest.raises(bw.InputError, match="different limits"):
        bw.compare({"limits": post, "none": bw.Model("y ~ x").fit(table, noise_sd="sd")})


def test_a_limit_whose_chance_underflows_still_pulls_as_a_measurement_there_would():
    y = np.r_[np.random.default_rng(0).normal(size=200), -100]
    post = bw.Model("y ~ 1", noise=bw.Noise(dof=1000)).fit({"y": y}, noise_sd=1, below=y < -50, rng=0, draws=200)
    grid = np.linspace(-1, 1, 2001)
    mass = softmax(stats.t.logpdf(y - grid[:, None], 1000).sum(axis=1))
    assert post.coef.mean[0] == pytest.approx(mass @ grid, abs=0.005)


def test_one_measured_row_beside_limits_on_one_side_leaves_cauchy_tails():
    """Below the limits, only the one row holds the level, so that its density falls as 1/w², and it has no mean."""
    table = {"y": [0.0, 3.0, 3.0, 3.0], "below": [False, True, True, True]}
    post = bw.Model("y ~ 1", noise=bw.Noise(dof=1)).fit(table, noise_sd=1, below="below", rng=0, draws=250)
    with pytest.warns(bw.FitWarning, match="tails so heavy"):
        assert np.isnan(post.coef.mean).all()
