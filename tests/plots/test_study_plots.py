"""The forest and the funnel, the band of new measurements, and the residuals under Student-t noise."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

BCG = bw.datasets.bcg()
SCATTER = bw.Noise(extra_sd=bw.HalfNormal(1))
POOLED, SLOPED = (bw.Model(formula, noise=SCATTER).fit(BCG, noise_sd="sd") for formula in ("y ~ 1", "y ~ ablat"))


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def line(ax, label):
    return next(each for each in ax.lines if each.get_label().startswith(label)).get_data()


def test_forest(ax):
    bw.plots.forest(POOLED, ax=ax, labels=[f"${n}$" for n in range(13)], true_values=True)
    bars = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(bars.T, stats.norm(BCG["y"], BCG["sd"]).interval(0.95))
    assert_allclose(line(ax, "shrunken")[0], POOLED.true_values.mean)
    assert_allclose(ax.patches[0].get_xy()[[0, 2], 0], POOLED.coef[0].interval())
    assert_allclose(ax.lines[-1].get_xdata(), POOLED.predict_observed({}, noise_sd=0)[0].interval())
    assert [label.get_text() for label in ax.get_yticklabels()[-3:]] == [
        r"\$12\$",
        "Pooled estimate",
        "Prediction interval",
    ]


def test_forest_with_moderators_and_a_dropped_row(ax):
    table = BCG.assign(y=BCG["y"].mask(BCG.index == 1))
    post = bw.Model("y ~ ablat").fit(table, noise_sd="sd", missing="drop")
    bw.plots.forest(post, ax=ax, labels=list("abcdefghijklm"))
    assert "".join(label.get_text() for label in ax.get_yticklabels()) == "acdefghijklm"
    assert_allclose(line(ax, "fitted value")[0], post.predict(table.dropna()).mean)
    for message, more in {
        "no grouping": {"by": "lab"},
        "2 entries": {"labels": [1, 2]},
        "column itself": {"labels": "id"},
    }.items():
        with pytest.raises(bw.InputError, match=message):
            bw.plots.forest(post, ax=ax, **more)


@pytest.mark.parametrize("post", [POOLED, SLOPED], ids=["pooled", "moderators"])
def test_funnel(ax, post):
    x, sd = line(bw.plots.funnel(post, ax=ax), "observed")
    assert_allclose([x, sd], [BCG["y"] - (post is SLOPED) * post.predict(BCG).mean, BCG["sd"]])
    assert ax.yaxis_inverted()


def test_learned_noise_is_a_band_clear_of_the_legend(ax):
    x, lower = line(bw.plots.fit(SLOPED, ax=ax, observed=True, prob=0.8), "80% prediction interval")
    assert_allclose(lower, SLOPED.predict_observed({"ablat": x}, noise_sd=BCG["sd"].median()).quantile(0.1))
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().y0 > ax.transData.transform([0, ax.dataLim.y1])[1]


def test_student_residuals(ax):
    post = bw.Model("y ~ ablat", noise=bw.Noise(dof=4)).fit(BCG, noise_sd="sd", rng=0)
    bw.plots.residuals(post, ax=ax)
    assert_allclose(line(ax, "residuals")[1], (BCG["y"] - post.predict(BCG).mean) / BCG["sd"])
    assert_allclose(line(ax, "expected 95%")[1], stats.t(4).ppf(0.025))
