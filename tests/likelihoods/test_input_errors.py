"""Errors in x, against a grid over the slope and the scatter, with dense algebra for all the rest."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw

LINE = bw.Model("y ~ x + z")
GIVEN = {"noise_sd": "sd", "input_sd": {"x": "x_sd"}}
QUIET_LOO = pytest.mark.filterwarnings("ignore:.*unreliable:bayes_wreg.FitWarning")


def simulated(n, x_sd=0.6, seed=0):
    """A slope of 2 on x and of 0 on z, which correlates with the true x at 0.8."""
    rng = np.random.default_rng(seed)
    z, x_sd, sd = rng.normal(size=n), x_sd * rng.uniform(0.5, 1.5, n), rng.uniform(0.3, 0.7, n)
    x = rng.normal(0.8 * z, 0.6)
    return pd.DataFrame({"x": rng.normal(x, x_sd), "z": z, "y": rng.normal(1 + 2 * x, sd), "x_sd": x_sd, "sd": sd})


def dense(table, slope, scatter, extra_sd=0.0, without=None):
    """The 2N readings as one Gaussian: its log marginal, and the mean and variance of the coefficients of 1 and z."""
    n, Z = len(table), np.column_stack([np.ones(len(table)), table["z"]])
    loading = np.vstack([np.eye(n), slope * np.eye(n)])
    C = scatter**2 * loading @ loading.T + np.diag(np.r_[table["x_sd"] ** 2, table["sd"] ** 2 + extra_sd**2])
    X, readings = np.hstack([np.vstack([0 * Z, Z]), loading @ Z]), np.r_[table["x"], table["y"]]
    if without is not None:
        kept = np.arange(2 * n) != n + without
        C, X, readings = C[np.ix_(kept, kept)], X[kept], readings[kept]
    weighted = np.linalg.solve(C, np.column_stack([X, readings]))
    covariance = np.linalg.inv(X.T @ weighted[:, :-1])
    mean = covariance @ X.T @ weighted[:, -1]
    chi2 = (readings - X @ mean) @ (weighted[:, -1] - weighted[:, :-1] @ mean)
    log_marginal = -(chi2 + np.linalg.slogdet(2 * np.pi * C)[1] - np.linalg.slogdet(covariance)[1]) / 2
    return log_marginal, *mean[:2], *covariance.diagonal()[:2]


def grid(table, slope_sd=np.inf, spread=None, **options):
    """The log mass at each node, and the means and sds of the intercept, the two slopes and the scatter."""
    slope, scatter = (each.ravel() for each in np.meshgrid(np.linspace(-1, 7, 49), np.geomspace(0.05, 3, 25)))
    columns = {name: table[name].to_numpy() for name in table}
    found = np.array([dense(Rows(columns), *node, **options) for node in zip(slope, scatter, strict=True)]).T
    log_mass = (
        found[0] + stats.norm.logpdf(np.log(scatter / (spread or np.std(columns["x"])))) - (slope / slope_sd) ** 2 / 2
    )
    values, within = (
        np.array([found[1], slope, found[2], scatter]),
        np.array([found[3], 0 * slope, found[4], 0 * slope]),
    )
    mean = values @ softmax(log_mass)
    return log_mass, mean, np.sqrt((within + (values - mean[:, None]) ** 2) @ softmax(log_mass))


class Rows(dict):
    def __len__(self):
        return len(self["y"])


@pytest.fixture(scope="module")
def table():
    table = simulated(20, x_sd=0.3)
    table.loc[:2, "x_sd"] = 0
    return table


@pytest.fixture(scope="module")
def post(table):
    return LINE.fit(table, **GIVEN, rng=0, draws=5000)


def assert_matches(post, mean, sd):
    """20,000 draws give a mean to about 1% of an sd, and an sd to about 1%."""
    summary = post.summary()
    np.testing.assert_allclose((summary["mean"] - mean) / sd, 0, atol=0.04)
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.04)


def test_the_posterior_is_that_of_a_grid(table, post):
    assert list(post.summary().index) == ["Intercept", "x", "z", "input_scatter.x"]
    assert_matches(post, *grid(table)[1:])


@pytest.mark.slow
def test_with_a_prior_on_the_slope_and_extra_scatter(table):
    model = bw.Model("y ~ x + z", prior_sd={"x": 1.0}, noise=bw.Noise(extra_sd=0.4))
    assert_matches(model.fit(table, **GIVEN, rng=0, draws=5000), *grid(table, slope_sd=1.0, extra_sd=0.4)[1:])


def test_a_correlated_exact_covariate_takes_none_of_the_slope():
    table = simulated(2000)
    post = LINE.fit(table, **GIVEN, rng=0, draws=250)
    assert (np.abs(post.coef.mean - [1, 2, 0]) < 3 * post.coef.sd).all()
    assert (post.coef.sd < 0.06).all()
    np.testing.assert_allclose(LINE.fit(table, noise_sd="sd").coef.mean[1:], [1.0, 0.8], atol=0.15)


def test_errors_of_zero_give_the_exact_fit_and_tiny_ones_nearly_that(table):
    exact = LINE.fit(table, noise_sd="sd")
    zero, tiny = (LINE.fit(table, noise_sd="sd", input_sd={"x": sd}, rng=0) for sd in (0, 1e-9))
    pd.testing.assert_frame_equal(zero.summary(), exact.summary())
    np.testing.assert_allclose(tiny.coef.mean, exact.coef.mean, atol=1e-7)
    np.testing.assert_allclose(tiny.coef.cov, exact.coef.cov, atol=1e-7)


@pytest.mark.parametrize(("unit", "origin"), [(1e-20, 0), (1e20, 0), (1, 1e7)])
def test_units_and_origins_do_not_matter(table, post, unit, origin):
    moved = table.assign(x=unit * table["x"] + origin, x_sd=unit * table["x_sd"], z=table["z"] - origin)
    other = LINE.fit(moved, **GIVEN, rng=1)
    np.testing.assert_allclose((other.coef.mean[1:] * [unit, 1] - post.coef.mean[1:]) / post.coef.sd[1:], 0, atol=0.1)
    np.testing.assert_allclose(other.coef.sd[1:] * [unit, 1], post.coef.sd[1:], rtol=0.1)


def test_arrays_and_a_table_give_one_answer(table):
    X = np.column_stack([np.ones(len(table)), table["x"], table["z"]])
    arrays = bw.Model().fit(X, table["y"], noise_sd=table["sd"], input_sd={"x1": table["x_sd"]}, rng=0)
    np.testing.assert_allclose(arrays.coef.mean, LINE.fit(table, **GIVEN, rng=0).coef.mean, rtol=1e-6)


@pytest.mark.slow
def test_two_inputs_with_errors_share_a_population():
    rng, table = np.random.default_rng(1), simulated(2000, x_sd=0.4)
    table["z"] += rng.normal(0, 0.5, len(table))
    post = LINE.fit(table, noise_sd="sd", input_sd={"z": 0.5, "x": "x_sd"}, rng=0, draws=200)
    summary = post.summary()
    assert list(summary.index[3:]) == ["input_scatter.x", "input_scatter.z", "input_corr[x, z]"]
    assert (np.abs(summary["mean"] - [1, 2, 0, 1, 1, 0.8]) < 3 * summary["sd"]).all()
    assert (summary["sd"] < 0.06).all()


def test_predictions_are_at_the_true_x(post):
    new, row = {"x": [3.0], "z": [1.0]}, np.array([1, 3, 1])
    curve, observed = post.predict(new), post.predict_observed(new, noise_sd=0.5)
    np.testing.assert_allclose([curve.mean[0], curve.sd[0] ** 2], [row @ post.coef.mean, row @ post.coef.cov @ row])
    np.testing.assert_allclose(observed.sd**2, curve.sd**2 + 0.25)


def test_a_slope_from_few_rows_has_no_sd():
    post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3], "y": [0.1, 2, 3.9, 6.2]}, noise_sd=0.2, input_sd={"x": 0.1}, rng=0)
    with pytest.warns(bw.FitWarning):
        assert np.isnan(post.coef.sd).all()
    assert 1.6 < post.coef.interval()[1, 0] < 2 < post.coef.interval()[1, 1] < 2.5


def test_leave_one_out_is_that_of_refits_without_each_y(table, post):
    left = post.loo()
    rows, whole = [0, 5, 11], logsumexp(grid(table)[0])
    # Row 1 is exact and far out, so it is fitted again, and has the wider Monte Carlo error of a bridge.
    assert left.elpd_i[1] == pytest.approx(whole - logsumexp(grid(table, without=1)[0]), abs=0.15)
    expected = [whole - logsumexp(grid(table, without=row)[0]) for row in rows]
    np.testing.assert_allclose(left.elpd_i[rows], expected, atol=0.03)


@QUIET_LOO
def test_the_export_scores_and_replicates_y_given_the_measured_x(table, post):
    tree, left = post.to_datatree(rng=0), post.loo()
    fitted = logsumexp(tree["log_likelihood"]["y"].values, axis=(0, 1), b=1 / 4000).sum()
    np.testing.assert_allclose(fitted, left.elpd + left.p, atol=0.15)
    np.testing.assert_array_equal(tree["constant_data"]["input_sd.x"], table["x_sd"])
    replicates = tree["posterior_predictive"]["y"].values.reshape(-1, len(table))
    density = np.exp(tree["log_likelihood"]["y"].values).mean(axis=(0, 1))
    np.testing.assert_allclose(stats.norm.pdf(table["y"], replicates.mean(0), replicates.std(0)), density, rtol=0.25)
    for refused in (lambda: post.true_values, lambda: post.log_evidence):
        with pytest.raises(bw.InputError, match="input_sd"):
            refused()


def test_derive_and_invert_refer_to_the_true_x(post):
    w = post.coef.sample(50_000, rng=0)
    assert post.derive("x - z").mean == pytest.approx(post.coef.mean @ [0, 1, -1])
    found, x = post.invert(4.0, bounds=(-2, 6), x="x", given={"z": 0.0}, noise_sd=0.3), np.linspace(-2, 6, 81)
    density = stats.norm.pdf(4.0, w[:, :1] + w[:, 1:2] * x, 0.3).mean(axis=0)
    assert found.mean == pytest.approx(np.average(x, weights=density), abs=0.01)


@pytest.mark.slow
def test_update_keeps_the_errors_of_the_old_rows(table):
    first = LINE.fit(table[:14], **GIVEN, rng=0, draws=250)
    # Only the prior on the scatter differs from that of one fit, since it keeps the sd of the first rows.
    assert_matches(
        first.update(table[14:], **GIVEN, rng=0, draws=5000), *grid(table, spread=table["x"][:14].std(ddof=0))[1:]
    )
    with pytest.raises(bw.InputError, match="no input in the new rows, but 'x' in the fit"):
        first.update(table[14:], noise_sd="sd")


@QUIET_LOO
def test_a_saved_fit_gives_the_same_answers(post, tmp_path):
    post.save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), post.summary())
    np.testing.assert_allclose(loaded.loo().elpd_i, post.loo().elpd_i)


def test_a_sound_prior_is_not_said_to_conflict_with_the_flattened_slope():
    model = bw.Model("y ~ x + z", prior_mean={"x": 2}, prior_sd={"x": 0.02}, noise=bw.Noise(extra_sd=bw.Auto()))
    assert model.fit(simulated(500), **GIVEN, rng=0, draws=250).coef.mean[1] == pytest.approx(2, abs=0.03)


def test_the_plot_has_bars_in_x(table):
    ax = bw.plots.fit(LINE.fit(table, **GIVEN, rng=0, draws=200), ax=Figure().subplots())
    across = np.array(ax.containers[0].lines[2][0].get_segments())[..., 0]
    np.testing.assert_allclose(across, table["x"].to_numpy()[:, None] + np.outer(table["x_sd"], [-1, 1]))
