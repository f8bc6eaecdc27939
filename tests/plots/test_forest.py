"""The forest plot's weights, subgroups and transformed axis, against generalised least squares."""

import math

import numpy as np
import pandas as pd
import pytest
from matplotlib.transforms import Bbox
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from tests.plots.drawn import as_read, legend

STUDY = np.arange(14).repeat(4)
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"study": STUDY, "sd": RNG.uniform(0.1, 0.3, 56), "setting": np.array(["$a", "_b$"])[STUDY % 2]})
TABLE["y"] = RNG.normal(RNG.normal(0.2, 0.3, 14)[STUDY], np.hypot(0.2, TABLE["sd"]))
SAME_STUDY = np.equal.outer(STUDY, STUDY)
COVARIANCE = np.diag(TABLE["sd"] ** 2 + 0.04) + 0.09 * SAME_STUDY


def fitted(formula="y ~ 1 + (1 | study)", table=TABLE):
    return bw.Model(formula, group_sd=0.3, noise=bw.Noise(extra_sd=0.2)).fit(table, noise_sd="sd")


def pooled(rows):
    """The corners of the diamond for the weighted mean of some rows."""
    weights = np.linalg.inv(COVARIANCE[np.ix_(rows, rows)]).sum(axis=0)
    return stats.norm(weights @ TABLE["y"][rows] / weights.sum(), weights.sum() ** -0.5).ppf([0.025, 0.5, 0.975])


def diamonds(ax):
    return [patch.get_xy()[:3, 0] for patch in ax.patches]


def weights(ax):
    return np.array([float(text.get_text()[:-1]) for text in ax.texts if text.get_text().endswith("%")])


def names(ax):
    return [as_read(label.get_text()) for label in ax.get_yticklabels()]


def test_56_rows_fit_a_page_with_one_interval_and_a_weight_each():
    ax = bw.plots.forest(fitted())
    row_sums = np.linalg.inv(COVARIANCE).sum(axis=0)
    assert_allclose(weights(ax), [*(100 * row_sums / row_sums.sum()), 100], atol=0.05)
    assert_allclose(diamonds(ax), [pooled(np.arange(56))])
    assert [len(bars.get_segments()) for bars in ax.collections if hasattr(bars, "get_segments")].count(56) == 1
    assert names(ax)[:2] == ["study 0 (1)", "study 0 (2)"]
    assert legend(ax) == ["observed, 95% confidence interval", "pooled, 95% credible interval"]

    ax.figure.draw_without_rendering()
    labels = [label.get_window_extent() for label in ax.get_yticklabels()]
    everything = Bbox.union(labels + [text.get_window_extent() for text in ax.texts if text.get_text()])
    assert ax.figure.get_figheight() < 9.5
    assert ax.figure.bbox.count_contains(everything.corners()) == 4
    assert -np.diff([label.y0 for label in labels]).max() > 7 * ax.figure.dpi / 72


def test_under_reml_the_weights_give_the_pooled_estimate():
    post = bw.Model("y ~ 1 + (1 | study)", noise=bw.Noise(extra_sd=bw.Auto())).fit(TABLE, noise_sd="sd", method="reml")
    ax = bw.plots.forest(post)
    assert np.average(TABLE["y"], weights=weights(ax)[:56]) == pytest.approx(post.coef.mean[0], abs=0.002)
    assert "pooled, 95% confidence interval" in legend(ax)


@pytest.mark.parametrize("is_moderator", [True, False])
def test_each_subgroup_has_a_heading_its_rows_and_a_diamond(is_moderator):
    """No study is in both settings and the variances are known, so a moderator and separate fits agree."""
    post = fitted("y ~ setting + (1 | study)") if is_moderator else fitted()
    ax = bw.plots.forest(post, subgroups="setting" if is_moderator else TABLE["setting"], labels=range(56))
    first, second = (np.flatnonzero(code == STUDY % 2) for code in (0, 1))
    assert names(ax)[:60] == [
        "$a",
        *map(str, first),
        "Subgroup estimate",
        "_b$",
        *map(str, second),
        "Subgroup estimate",
    ]
    assert_allclose(ax.collections[1].get_offsets()[:, 0], TABLE["y"][np.r_[first, second]])
    assert_allclose(diamonds(ax), [pooled(first), pooled(second)] + [pooled(np.arange(56))] * (not is_moderator))
    ax.figure.draw_without_rendering()


def test_a_level_of_a_grouping_has_its_own_effect_but_not_those_within_it():
    table = TABLE.assign(row=range(56))
    post = bw.Model("y ~ 1 + (1 | study / row)", group_sd={"study": 0.3, "study:row": 0.2}).fit(table, noise_sd="sd")
    expected = fitted().predict({"study": range(14)}).quantile([0.025, 0.5, 0.975])
    assert_allclose(diamonds(bw.plots.forest(post, subgroups="study"))[:14], expected)


def test_a_subgroup_of_one_row_has_no_diamond():
    assert len(diamonds(bw.plots.forest(fitted(), subgroups=["alone"] + ["others"] * 55))) == 2


@pytest.mark.parametrize(
    ("transform", "scale"), [(np.exp, "log"), (lambda y: 10**y, "log"), (math.tanh, "linear"), (np.negative, "linear")]
)
def test_a_transform_moves_every_figure(transform, scale):
    ax = bw.plots.forest(fitted(table=TABLE[:8]), transform=transform)
    low, middle, high = sorted(map(transform, pooled(np.arange(8))))
    assert_allclose(diamonds(ax), [[low, middle, high]])
    assert_allclose(ax.collections[1].get_offsets()[:, 0], TABLE["y"][:8].map(transform))
    written = next(text.get_text() for text in ax.texts[1:] if text.get_fontweight() == "bold")
    figures = written.replace("−", "-").replace("[", "").replace("]", "").replace(",", "").split()
    assert_allclose(np.array(figures, float), [middle, low, high], atol=0.05 * (high - low))
    assert ax.get_xscale() == scale


def test_exp_undoes_a_logged_response_also_for_the_effects():
    post = fitted("log(ratio) ~ 1 + (1 | study)", TABLE[:12].assign(ratio=np.exp(TABLE["y"][:12])))
    assert bw.plots.forest(post, transform=np.exp).get_xlabel() == "ratio"
    drawn = bw.plots.forest(post, by="study", transform=np.exp).lines[0].get_xdata()
    assert_allclose(drawn, np.sort(np.exp(post.effects["study"].mean[:, 0])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subgroups": "setting"}, r"Pass the column itself, as table\['setting'\]"),
        ({"subgroups": "study", "by": "study"}, "subgroups is for the rows"),
        ({"transform": "exp"}, "transform must be a function"),
        ({"transform": np.square}, "only rise or only fall"),
        ({"transform": np.log}, "must be finite"),
        ({"transform": math.log}, "must be finite"),
    ],
)
def test_bad_arguments_name_themselves(arguments, message):
    with pytest.raises(bw.InputError, match=message):
        bw.plots.forest(fitted(), **arguments)


def test_subgroups_that_the_model_has_no_value_for_get_no_diamond():
    table = TABLE.assign(year=np.arange(56) % 5)
    for formula, subgroups in [
        ("y ~ year + (1 | study)", TABLE["setting"]),
        ("y ~ year + setting + (1 | study)", "setting"),
        ("y ~ setting + (1 | study)", STUDY % 4),
    ]:
        ax = bw.plots.forest(fitted(formula, table), subgroups=subgroups)
        assert "Subgroup estimate" not in [label.get_text().strip() for label in ax.get_yticklabels()]
    ax = bw.plots.forest(fitted("y ~ setting + (1 | study)"), subgroups="setting")
    assert [label.get_text().strip() for label in ax.get_yticklabels()].count("Subgroup estimate") == 2
