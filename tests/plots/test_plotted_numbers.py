"""The plots draw the model's numbers: narrow features, bands under noise covariates, and scaled errors."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw


@pytest.fixture
def ax():
    return Figure(figsize=(7.5, 4.5), layout="constrained").subplots()


def line(ax, start):
    return next(artist for artist in ax.lines if artist.get_label().startswith(start)).get_xydata().T


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def spectrum(centre=1234.0):
    x = np.arange(3601.0)
    return {"x": x, "y": 51 * np.exp(-0.5 * ((x - centre) / 2) ** 2) + np.random.default_rng(0).normal(size=len(x))}


@pytest.mark.parametrize("centre", [1234.0, 333.3])
def test_a_narrow_peak_is_drawn_to_its_height(ax, centre):
    rows = spectrum(centre)
    post = bw.Model(f"y ~ exp(-0.5 * ((x - {centre}) / 2)**2)").fit(rows, noise_sd=1)
    bw.plots.fit(post, ax=ax)
    x, mean = line(ax, "posterior mean")
    fine = np.linspace(0, 3600, 72_001)
    assert_allclose(np.interp(fine, x, mean), post.predict({"x": fine}).mean, atol=0.5)
    assert mean.max() == pytest.approx(51, abs=2)

    at, bin_means = line(ax, "binned means")
    assert_allclose(bin_means, post.predict({"x": at}).mean, atol=4)
    assert bin_means.max() > 45


def test_the_peak_of_an_equation_is_drawn_to_its_height(ax):
    ranges = {"centre": bw.Uniform(1225, 1240), "width": bw.Uniform(1, 4)}
    model = bw.Model("y = height * exp(-0.5 * ((x - centre) / width)**2)", parameters=ranges)
    post = model.fit(spectrum(), noise_sd=1, method="optimize")
    assert line(bw.plots.fit(post, ax=ax), "fitted curve")[1].max() == pytest.approx(51, abs=2)


@pytest.mark.parametrize("plot", ["fit", "residuals"])
def test_rows_of_a_peak_that_the_model_lacks_are_drawn_one_by_one(ax, plot):
    rows = spectrum()
    getattr(bw.plots, plot)(bw.Model("y ~ x").fit(rows, noise_sd=1), ax=ax)
    (dots,) = (artist for artist in ax.collections if isinstance(artist, PathCollection))
    assert set(rows["x"][rows["y"] > 6]) <= set(dots.get_offsets()[:, 0])


def test_a_short_kernel_is_drawn_with_its_band_at_every_row(ax):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 1000, 200))
    y = rng.normal(size=200) * (np.arange(200) % 2)
    post = bw.Model("y ~ 1", kernel=bw.kernels.RBF(0.2, 1, columns=["x"])).fit({"x": x, "y": y}, noise_sd=0.05)
    bw.plots.fit(post, ax=ax)
    expected = post.predict({"x": x})
    assert_allclose(np.interp(x, *line(ax, "posterior mean")), expected.mean, atol=0.05)
    upper = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1].max()
    assert_allclose(np.interp(x, upper.index, upper), expected.quantile(0.975), atol=0.1)


def test_a_sinusoid_that_is_faster_than_the_rows_is_drawn_in_full(ax):
    t = np.random.default_rng(0).uniform(0, 300, 40)
    post = bw.Model("y ~ 0 + sin(11 * t)").fit({"t": t, "y": np.sin(11 * t)}, noise_sd=0.01)
    fine = np.linspace(t.min(), t.max(), 100_003)
    drawn = np.interp(fine, *line(bw.plots.fit(post, ax=ax), "posterior mean"))
    assert_allclose(drawn, np.sin(11 * fine), atol=0.04)


def test_a_pole_does_not_flatten_the_plot(ax):
    x = np.array([-3, -2, -1, 0.7, 1.9, 3.1])
    post = bw.Model("y ~ I(1 / x)").fit({"x": x, "y": 1 / x}, noise_sd=0.1)
    assert np.abs(bw.plots.fit(post, ax=ax).get_ylim()).max() < 5


X = np.linspace(-3, 5, 41)
UNRELATED = np.random.default_rng(0).normal(size=41)


def with_covariates(x, covariates, slopes):
    y = np.random.default_rng(1).normal(x, np.exp(covariates @ slopes))
    model = bw.Model("y ~ x", noise=bw.Noise(scale_slope=slopes))
    return model.fit({"x": x, "y": y}, noise_sd=1, noise_covariates=covariates)


def test_the_band_follows_noise_that_is_quadratic_in_x(ax):
    post = with_covariates(X, np.column_stack([X, X**2]), [0.6, -0.15])
    x, lower = line(bw.plots.fit(post, ax=ax, observed=True), "95% prediction interval")
    expected = post.predict_observed({"x": x}, noise_sd=1, noise_covariates=np.column_stack([x, x**2]))
    assert_allclose(lower, expected.quantile(0.025), atol=1e-8)


@pytest.mark.parametrize("second", [np.abs(X - 1), UNRELATED], ids=["kinked", "unrelated"])
def test_the_band_has_each_row_s_own_covariates(ax, second):
    covariates = np.column_stack([X, second])
    post = with_covariates(X, covariates, [0.2, 0.4])
    drawn = np.interp(X, *line(bw.plots.fit(post, ax=ax, observed=True), "95% prediction interval"))
    assert_allclose(drawn, post.predict_observed({"x": X}, noise_sd=1, noise_covariates=covariates).quantile(0.025))


def test_covariates_unrelated_to_x_are_those_of_one_row(ax):
    covariates = np.column_stack([UNRELATED, UNRELATED**2])
    post = with_covariates(X, covariates, [0.3, 0.2])
    x, lower = line(bw.plots.fit(post, ax=ax, observed=True), "95% prediction interval, median noise")
    curve = post.predict({"x": x})
    sd = np.hypot(curve.sd, np.exp(np.median(covariates @ [0.3, 0.2])))
    assert_allclose(lower, stats.norm.ppf(0.025, curve.mean, sd))


def test_there_is_no_band_where_x_settles_only_some_of_the_covariates(ax):
    x = X.round()
    post = with_covariates(x, np.column_stack([x, x * UNRELATED]), [0.2, 0.1])
    with pytest.warns(bw.FitWarning, match="no one prediction interval"):
        bw.plots.fit(post, ax=ax, observed=True)
    assert not any("prediction" in label for label in legend(ax))


@pytest.fixture(scope="module")
def relative():
    """Stated errors of 100%, of which the true noise is 0.03; and the classical estimate of that factor."""
    x = np.arange(1.0, 13)
    rows = pd.DataFrame({"x": x, "sd": 10 * x, "y": np.random.default_rng(0).normal(10 * x, 0.3 * x)})
    chi2 = np.polyfit(x, rows["y"], 1, w=1 / rows["sd"], full=True)[1][0]
    post = bw.Model("y ~ x", noise=bw.Noise(scale=bw.LogFlat())).fit(rows, noise_sd="sd")
    return rows, post, np.sqrt(chi2 / 10)


def test_bars_are_the_stated_errors_times_a_learned_scale(ax, relative):
    rows, post, scale = relative
    bw.plots.fit(post, ax=ax)
    ends = np.array(ax.containers[0].lines[2][0].get_segments())[..., 1]
    median_scale = scale * np.sqrt(10 / stats.chi2(10).median())
    assert_allclose(np.ptp(ends, axis=1) / 2, rows["sd"] * median_scale, rtol=1e-3)
    assert "data ± 1 sd, rescaled" in legend(ax)


def forest_half_widths(post, ax):
    return np.ptp(np.array(bw.plots.forest(post, ax=ax).collections[0].get_segments())[..., 0], axis=1) / 2


def test_the_forest_has_students_t_under_a_learned_scale(ax, relative):
    rows, post, scale = relative
    assert_allclose(forest_half_widths(post, ax), stats.t(10).ppf(0.975) * scale * rows["sd"], rtol=1e-3)


def test_the_funnel_has_students_t_under_a_learned_scale(ax, relative):
    rows, post, scale = relative
    sd = line(bw.plots.funnel(post, ax=ax), "observed")[1]
    assert_allclose(sd, rows["sd"] * post.hyper["scale"].quantile(0.5))
    edge, level = ax.collections[0].get_paths()[0].vertices.max(axis=0)
    assert_allclose(edge / level * sd, stats.t(10).ppf(0.975) * scale * rows["sd"], rtol=1e-3)


def test_residuals_are_in_units_of_the_scaled_errors(ax, relative):
    z = line(bw.plots.residuals(relative[1], ax=ax), "residuals")[1]
    assert 0.7 < z.std() < 1.3


def test_the_forest_has_the_tails_of_the_noise_and_leaves_out_extra_sd(ax):
    trials = bw.datasets.bcg()
    post = bw.Model("y ~ 1", noise=bw.Noise(scale=2, extra_sd=0.5, dof=3)).fit(trials, noise_sd="sd", rng=0)
    assert_allclose(forest_half_widths(post, ax), stats.t(3).ppf(0.975) * 2 * trials["sd"], rtol=0.01)


def test_student_residuals_leave_out_the_groups_effects(ax):
    rng = np.random.default_rng(0)
    group = np.arange(24) % 4
    rows = {"g": group, "y": 30.0 * group + rng.normal(size=24)}
    post = bw.Model("y ~ 1 + (1 | g)", group_sd=50, noise=bw.Noise(dof=5)).fit(rows, noise_sd=1, rng=0, draws=300)
    bw.plots.residuals(post, ax=ax)
    drawn = np.concatenate([line(ax, f"{name}")[1] for name in legend(ax)[1:]])
    assert_allclose(np.sort(drawn), np.sort(rows["y"] - post.predict(rows).mean))
