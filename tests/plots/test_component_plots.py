"""`plots.components` draws the summands that `Posterior.components` gives."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from tests.plots.drawn import as_read, bands, covers_data, curves, legend, points

PEAKS = ["a * gaussian(x, c, 1)", "d * gaussian(x, 13, 1)"]


def spectrum(base, method):
    x = np.linspace(5, 20, 60)
    y = np.random.default_rng(0).normal(base + 9 * stats.norm.pdf(x, 11) + 6 * stats.norm.pdf(x, 13), 0.1)
    model = bw.Model(f"y = b0 + b1 * x - 0.1 + {' + '.join(PEAKS)}", parameters={"c": bw.Uniform(9, 12)})
    return y, model.fit({"x": x, "y": y}, noise_sd=0.1, method=method)


@pytest.mark.parametrize("method", ["auto", "reml"])
def test_peaks_and_one_baseline_lie_over_their_data(method):
    y, post = spectrum(1, method)
    ax = bw.plots.components(post, prob=0.8)
    total, *peaks, (x, baseline) = curves(ax)
    assert_allclose(points(ax)[0][1], y)
    assert_allclose(total[1], post.predict({"x": total[0]}).mean)
    for name, (at, mean), band in zip(PEAKS, peaks, bands(ax)[1:3], strict=True):
        assert_allclose(mean, post.components({"x": at})[name].mean, atol=1e-12)
        assert_allclose(band, post.components({"x": at})[name].interval(0.8), atol=1e-12)

    line = post[["b0", "b1"]].linear(np.column_stack([np.ones(len(x)), x]))
    assert_allclose(baseline, line.mean - 0.1)
    assert_allclose(bands(ax)[3], line.interval(0.8) - 0.1)
    assert legend(ax)[2:5] == [*PEAKS, "b0 + b1 * x - 0.1"]
    assert not covers_data(ax)


def test_far_from_zero_the_peaks_stand_on_the_baseline():
    _, post = spectrum(100, "reml")
    x, first = curves(bw.plots.components(post))[1]
    assert_allclose(first, post.predict({"x": x}).mean - post.components({"x": x})[PEAKS[1]].mean)


@pytest.fixture(scope="module")
def additive():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 6, 80), "$z$": rng.uniform(0, 3, 80), "site": ["_n", "s"] * 40})
    table["y"] = rng.normal(np.sin(table["x"]) * (table["site"] == "s") + table["$z$"] ** 2, 0.3)
    return table, bw.Model("y ~ site + s(x, by=site) + s(`$z$`)").fit(table, method="reml")


def test_each_smooth_has_a_panel_with_its_partial_residuals(additive):
    table, post = additive
    ax = bw.plots.components(post)
    panels = ax.figure.axes
    assert [as_read(panel.get_ylabel()) for panel in panels] == ["effect of site", "s(x, by=site)", "s(`$z$`)"]
    assert legend(ax)[:2] == ["site = _n", "site = s"]
    assert not covers_data(ax)

    residuals = table["y"] - post.predict(table).mean
    partial = {name: part.mean + residuals for name, part in post.components().items()}
    assert_allclose(points(panels[0])[0][1], partial["site"], atol=1e-12)
    assert_allclose(points(panels[2])[0], [table["$z$"], partial["s(`$z$`)"]])
    for site, (x, _), band, (_, y) in zip(
        ("_n", "s"), curves(panels[1]), bands(panels[1]), points(panels[1]), strict=True
    ):
        assert_allclose(band, post.components({"x": x, "site": site, "$z$": 1})["s(x, by=site)"].interval())
        assert_allclose(y, partial["s(x, by=site)"][table["site"] == site], atol=0.005)


def test_only_what_varies_over_the_given_rows_is_drawn(additive):
    _, post = additive
    X = {"x": np.linspace(0, 8, 9), "site": "s", "$z$": 1}
    (panel,) = bw.plots.components(post, X).figure.axes
    assert_allclose(curves(panel), [[X["x"], post.components(X)["s(x, by=site)"].mean]])


def test_the_band_of_a_trend_leaves_out_the_level_that_the_intercept_shares():
    t = np.arange(40) / 8
    y = np.random.default_rng(0).normal(t + np.sin(2 * np.pi * t), 0.1)
    kernel = bw.kernels.RBF(20, 30, columns="t") + bw.kernels.Periodic(1, 2, 3, columns="t")
    post = bw.Model("y ~ 1", kernel=kernel).fit({"t": t, "y": y}, noise_sd=0.1)
    X = {"t": np.linspace(0, 7, 50)}
    ax = bw.plots.components(post, X)
    trend = post.components(X)["kernel.0"]
    assert_allclose(curves(ax)[0][1], trend.mean)
    assert_allclose(bands(ax)[0], trend.mean.mean() + trend.linear(np.eye(50) - 1 / 50).interval())
    assert ax.get_ylabel() == "kernel.0 (RBF)"
    assert "95% credible interval of the shape" in legend(ax)


def test_what_has_nothing_to_draw_is_refused(additive):
    with pytest.raises(bw.InputError, match="No component of this fit varies"):
        bw.plots.components(bw.Model("y ~ 1").fit(additive[0]))
    with pytest.raises(bw.InputError, match="X must hold two or more"):
        bw.plots.components(additive[1], {"x": 1})
    with pytest.raises(bw.InputError, match="30 components"):
        bw.plots.components(bw.Model().fit(np.eye(30), np.ones(30), noise_sd=1))
