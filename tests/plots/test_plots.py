"""The plots draw the numbers that the posterior gives, and users' text as it is written."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import bayes_wreg as bw

CREWS = bw.datasets.two_crews()
QUINTIC = bw.Model(basis=bw.basis.Polynomial(5), prior_precision=0.1)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def crews():
    return QUINTIC.fit(CREWS["x"], CREWS["y"], noise_sd=CREWS["sd"])


def table(n=61):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.uniform(1, 9, n), "z": rng.normal(size=n), "lab": rng.choice(["a", "b", "c"], n)})
    rows["sd"] = rng.uniform(0.1, 0.3, n)
    return rows.assign(y=rows["x"] + 2 * rows["z"] + 3 * (rows["lab"] == "b") + rng.normal(0, rows["sd"]))


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def line(ax, start):
    return next(each for each in ax.lines if each.get_label().startswith(start)).get_xydata().T


def bars(ax, index=0):
    """The x, y and half-length of one colour's error bars."""
    points, _, (segments,) = ax.containers[index]
    ends = np.array(segments.get_segments())
    return *points.get_xydata().T, np.abs(ends[:, 1] - ends[:, 0]).max(axis=1) / 2


def test_fit_draws_the_rows_the_curve_and_its_band(crews, ax):
    assert bw.plots.fit(crews, ax=ax, prob=0.8) is ax
    assert_allclose(bars(ax), CREWS[["x", "y", "sd"]].T)
    x, mean = line(ax, "posterior mean")
    assert (x.min(), x.max()) == (CREWS["x"].min(), CREWS["x"].max())
    assert_allclose(mean, crews.predict(x).mean)
    outline = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])
    assert legend(ax) == ["data ± 1 sd", "posterior mean", "80% credible interval"]
    assert_allclose(outline, crews.predict(x).interval(0.8))


@pytest.mark.parametrize("plot", ["fit", "residuals"])
def test_without_axes_there_is_a_new_figure(crews, plot):
    first, second = (getattr(bw.plots, plot)(crews) for _ in range(2))
    assert first.figure is not second.figure
    assert first.get_xlabel() == "x"
    plt.close("all")


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_learned_noise_leaves_the_bars_as_stated(ax, method):
    trials = bw.datasets.bcg()
    post = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=bw.Auto())).fit(trials, noise_sd="sd", method=method)
    bw.plots.fit(post, ax=ax)
    assert_allclose(bars(ax), [np.arange(13), trials["y"], trials["sd"]])
    assert_allclose(line(ax, "posterior")[1], post.coef.mean[0])
    assert "data ± 1 sd" in legend(ax)
    assert ax.get_xlabel() == "row"


def test_dropped_rows_keep_their_numbers(ax):
    post = bw.Model().fit(np.ones(4), [1, np.nan, 2, 3], noise_sd=[1, 1, np.inf, 1], missing="drop")
    assert_allclose(bars(bw.plots.fit(post, ax=ax)), [[0, 3], [1, 3], [1, 1]])


def test_a_full_covariance_gives_each_row_its_own_sd(ax):
    post = bw.Model().fit([1, 2], [1, 2], noise_cov=[[4, 1], [1, 9]])
    assert_allclose(bars(bw.plots.fit(post, ax=ax))[2], [2, 3])


@pytest.mark.parametrize(
    "model",
    [bw.Model("y ~ x * z"), bw.Model("y ~ x", kernel=bw.kernels.RBF(2, 3, columns=["z"]))],
    ids=["interaction", "kernel"],
)
def test_adjusted_points_keep_their_residuals(ax, model):
    rows = table()
    post = model.fit(rows, noise_sd="sd")
    x, y, _ = bars(bw.plots.fit(post, ax=ax))
    held = rows["z"].median()
    assert_allclose(y - post.predict({"x": x, "z": held}).mean, rows["y"] - post.predict(rows).mean, atol=1e-9)
    grid, mean = line(ax, "posterior")
    assert_allclose(mean, post.predict({"x": grid, "z": held}).mean)
    assert ax.get_ylabel() == f"y, adjusted to z = {held:.4g}"


@pytest.mark.parametrize("x", [2, "x2"])
def test_an_input_of_an_array_is_chosen_by_name_or_position(ax, x):
    rows = table()
    post = bw.Model().fit(np.column_stack([np.ones(61), rows["x"], rows["z"]]), rows["y"], noise_sd=rows["sd"])
    along, y, _ = bars(bw.plots.fit(post, ax=ax, x=x))
    assert_allclose(along, rows["z"])
    assert_allclose(y, rows["y"] - post.coef.mean[1] * (rows["x"] - rows["x"].median()))
    assert "x0" not in ax.get_ylabel()


def test_each_level_gets_a_curve_and_its_rows_are_not_moved(ax):
    rows = table()
    post = bw.Model("y ~ lab + x").fit(rows, noise_sd="sd")
    bw.plots.fit(post, ax=ax)
    for index, (lab, part) in enumerate(rows.groupby("lab")):
        assert_allclose(bars(ax, index), part[["x", "y", "sd"]].T)
        x, mean = ax.lines[index].get_xydata().T
        assert_allclose(mean, post.predict({"x": x, "lab": lab}).mean)
        assert ax.lines[index].get_color() == ax.containers[index][0].get_color()
    assert ax.get_title() == ""


@pytest.mark.parametrize(
    ("formula", "levels"), [("y ~ k", ["p", "q"]), ("y ~ C(k)", [10, 25]), ("y ~ k", [False, True])]
)
def test_categories_get_a_slot_each(ax, formula, levels):
    post = bw.Model(formula).fit({"k": levels[::-1] * 2, "y": [5, 1, 7, 3]}, noise_sd=1)
    bw.plots.fit(post, ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(map(str, levels))
    assert_allclose(line(ax, "estimate")[1], [2, 6])
    assert_allclose(np.round(bars(ax)[0]), [1, 0, 1, 0])


def test_a_category_of_too_many_levels_is_held_at_its_commonest(ax):
    rows = table().assign(site=[*"abcdefghijk", *"t" * 50])
    post = bw.Model("y ~ lab + site").fit(rows, noise_sd="sd")
    y = bars(bw.plots.fit(post, ax=ax))[1]
    assert_allclose(y, rows["y"] + post.predict(rows.assign(site="t")).mean - post.predict(rows).mean)
    assert "site = t" in ax.get_ylabel()


def test_a_transformed_response_is_drawn_as_fitted(ax):
    rows = table().assign(y=lambda rows: np.exp(rows["y"]))
    bw.plots.fit(bw.Model("log(y) ~ x").fit(rows, noise_sd="sd"), ax=ax)
    assert_allclose(bars(ax)[1], np.log(rows["y"]))
    assert ax.get_ylabel() == "log(y)"


def test_student_t_marks_the_discounted_row(ax):
    x = np.arange(12.0)
    post = bw.Model("y ~ x", noise=bw.Noise(dof=4)).fit({"x": x, "y": x + 20 * (x == 5)}, noise_sd=1, rng=0)
    assert_allclose(line(bw.plots.fit(post, ax=ax), "downweighted"), [[5], [25]])


def test_one_worthless_row_does_not_flatten_the_plot(ax):
    post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3], "y": [0, 1, 2, 3]}, noise_sd=[0.1, 0.1, 1e6, 0.1])
    low, high = bw.plots.fit(post, ax=ax).get_ylim()
    assert -3 < low < 0 and 3 < high < 6


@pytest.mark.parametrize("plot", ["fit", "residuals"])
def test_many_rows_are_all_counted_but_not_drawn_one_by_one(ax, plot):
    rows = table(100_000)
    post = bw.Model("y ~ x + z + lab").fit(rows, noise_sd="sd")
    getattr(bw.plots, plot)(post, ax=ax)
    assert max(each.get_array().sum() for each in ax.collections if each.get_array() is not None) == 100_000
    assert max(len(each.get_xdata()) for each in ax.lines) < 500
    assert "density of data" in legend(ax)


def test_the_means_of_bins_follow_the_precise_rows(ax):
    x, rough = np.linspace(0, 1, 6000), np.arange(6000) % 10 > 0
    post = bw.Model("y ~ x").fit({"x": x, "y": x + 50 * rough}, noise_sd=np.where(rough, 100, 0.01))
    at, means = line(bw.plots.fit(post, ax=ax), "binned means")
    assert_allclose(means, at, atol=1e-4)


@pytest.mark.parametrize("plot", ["fit", "residuals"])
@pytest.mark.parametrize("x", ["$\\bad{$", "_lab"])
def test_labels_stay_text(ax, plot, x):
    rows = table().rename(columns={"x": "$\\bad{$", "y": "$^^$", "lab": "_lab", "z": "$_$"})
    rows["_lab"] = rows["_lab"].map({"a": "_a", "b": "$\\nope$", "c": "c"})
    post = bw.Model("`$^^$` ~ `$\\bad{$` + `$_$` + _lab").fit(rows, noise_sd="sd")
    getattr(bw.plots, plot)(post, ax=ax, x=x)
    ax.figure.savefig(io.BytesIO())  # As formulas, none of these would parse.
    drawn = " ".join(text.get_text() for text in ax.figure.findobj(Text)).replace("\\$", "$")
    assert all(name in drawn for name in (x, "_lab", "_a", "$\\nope$"))


def test_residuals_are_the_leave_one_out_ones(crews, ax):
    assert bw.plots.residuals(crews, ax=ax) is ax
    assert_allclose(line(ax, "residuals"), [CREWS["x"], crews.goodness_of_fit().z])


def test_residuals_and_points_are_coloured_by_noise_group(ax):
    model = bw.Model("y ~ x + z", noise=bw.Noise(scale=bw.Auto()))
    rows = table().assign(lab=["a"] * 30 + ["b"] * 31)
    post = model.fit(rows, noise_group="lab", method="optimize")
    bw.plots.residuals(post, ax=ax, x="z")
    z = post.goodness_of_fit().z[30:]
    assert_allclose(line(ax, f"lab = b (rms {np.sqrt(np.mean(z**2)):.2f})"), [rows["z"][30:], z])
    drawn = bw.plots.fit(post, ax=Figure().subplots(), observed=True)
    assert not any(each.has_yerr for each in drawn.containers)
    assert "95% prediction interval, lab = b" in legend(drawn)


def test_too_many_groups_to_colour_go_along_the_axis(ax):
    rows = table(200).assign(site=np.arange(200) % 10)
    model = bw.Model("y ~ x", noise=bw.Noise(scale=bw.Auto()))
    bw.plots.residuals(model.fit(rows, noise_group="site", method="optimize"), ax=ax)
    assert ax.get_xlabel() == "site"
    assert_allclose(np.round(line(ax, "residuals")[0]), rows["site"])


def test_a_row_without_a_residual_is_left_out(ax):
    post = bw.Model("y ~ k").fit({"k": list("aab"), "y": [0, 1, 5]}, noise_sd=1)
    with pytest.warns(bw.FitWarning, match="z is NaN for row 2"):
        bw.plots.residuals(post, ax=ax)
    assert_allclose(line(ax, "residuals")[1], [-(0.5**0.5), 0.5**0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": "X"}, "x must be the name or position.*Did you mean 'x'"),
        ({"x": 1}, "x must be the name or position"),
        ({"x": CREWS["x"]}, "not Series"),
        ({"prob": 95}, "prob must lie between 0 and 1"),
        ({"ax": "left"}, "ax must be one Matplotlib Axes"),
    ],
)
def test_bad_arguments_are_refused_before_a_figure_opens(crews, arguments, message):
    before = plt.get_fignums()
    with pytest.raises(bw.InputError, match=message):
        bw.plots.fit(crews, **arguments)
    assert plt.get_fignums() == before


def test_what_cannot_be_drawn_is_refused(crews):
    summarized = QUINTIC.fit(QUINTIC.summarize(CREWS["x"], CREWS["y"], noise_sd=CREWS["sd"]))
    for plot in (bw.plots.fit, bw.plots.residuals):
        with pytest.raises(bw.InputError, match="needs the rows"):
            plot(summarized)
        with pytest.raises(bw.InputError, match="takes the Posterior"):
            plot(QUINTIC)
    with pytest.raises(bw.InputError, match="takes the Check"):
        bw.plots.check(crews)
    rows = {"a": [1, 5, 9], "b": [0, 3, 6], "y": [1, 2, 3]}
    with pytest.raises(bw.InputError, match="cannot be drawn along 'a' with the other inputs held"):
        bw.plots.fit(bw.Model("y ~ log(a - b)").fit(rows, noise_sd=1))
