"""`plots.fit` by condition and by subject, with residuals, on a grid, and on logarithmic and date axes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg.plots._overview import overview
from tests.plots.drawn import as_read, bands, covers_data, curves, legend, points


@pytest.fixture(scope="module")
def plate():
    wells = [(run, drug, dose) for run in (1, 2, 3) for drug in "AB" for dose in (0, *(100 / 4.0 ** np.arange(7))) * 2]
    table = pd.DataFrame(wells, columns=["run", "drug", "dose"])
    ec50 = table["drug"].map({"A": 1, "B": 3})
    table["od"] = np.random.default_rng(0).normal((1 + table["run"] / 4) * table["dose"] / (ec50 + table["dose"]), 0.03)
    model = bw.Model(
        "od = low + top[1 | run] * dose / (ec50[drug] + dose)", parameters={"ec50": bw.LogUniform(0.1, 30)}
    )
    return table, model.fit(table, method="reml")


@pytest.fixture(scope="module")
def rats():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rat": np.arange(14).repeat(5), "day": np.tile([0.0, 2, 5, 9, 14], 14)})
    table["diet"] = np.where(table["rat"] % 2, "rich", "plain")
    table["centre"] = table["rat"] // 7
    table["weight"] = rng.normal(table["day"] * (1 + table["rat"] % 2) + rng.normal(0, 3, 14)[table["rat"]])
    table = table.drop(index=[3, 4]).sample(frac=1, random_state=0)  # The first rat leaves early.
    return table, bw.Model("weight ~ diet * day + (1 | rat)").fit(table, method="reml")


def test_each_drug_in_each_run_has_its_raw_rows_and_its_curve(plate):
    table, post = plate
    ax = bw.plots.fit(post)
    drawn = zip(table.groupby(["drug", "run"]), points(ax), curves(ax), bands(ax), strict=True)
    for ((drug, run), rows), xy, (dose, mean), band in drawn:
        expected = post.predict({"dose": dose, "drug": drug, "run": run})
        assert_allclose(xy, rows[["dose", "od"]].T)
        assert_allclose(mean, expected.mean, atol=1e-12)
        assert_allclose(band, expected.interval(), atol=1e-12)
    levels = ["drug = A", "drug = B", "run = 1", "run = 2", "run = 3"]
    assert legend(ax) == [*levels, "fitted curve", "95% confidence interval"]
    assert ax.get_title() == ""
    assert not covers_data(ax)


def test_a_panel_for_each_run_has_its_residuals_below(plate, tmp_path):
    table, post = plate
    post.save(tmp_path / "plate.nc")
    ax = bw.plots.fit(bw.load(tmp_path / "plate.nc"), by="run", residuals=True)
    assert not covers_data(ax)
    for run, panel, strip in zip((1, 2, 3), ax.figure.axes[::2], ax.figure.axes[1::2], strict=True):
        assert panel.get_title() == f"run = {run}"
        assert strip.get_position().y1 < panel.get_position().y0
        for drug, (dose, mean), residuals in zip("AB", curves(panel), points(strip), strict=True):
            rows = table[(table["run"] == run) & (table["drug"] == drug)]
            assert_allclose(mean, post.predict({"dose": dose, "drug": drug, "run": run}).mean, atol=1e-9)
            assert_allclose(residuals, [rows["dose"], rows["od"] - post.predict(rows).mean], atol=1e-9)


def test_the_command_line_draws_each_run_with_its_residuals(plate):
    panels = overview(plate[1]).axes
    assert [panel.get_title() for panel in panels[::2]] == ["run = 1", "run = 2", "run = 3"]
    assert panels[1].get_ylabel() == "residual"
    assert legend(panels[0])[-1] == "95% prediction interval"


def test_by_a_condition_the_curves_are_the_populations(plate):
    _, post = plate
    ax = bw.plots.fit(post, by="drug", observed=True)
    for index, drug in enumerate("AB"):
        dose, mean = curves(ax)[index]
        at = {"dose": dose, "drug": drug}
        assert_allclose(mean, post.predict(at, effects=False).mean, atol=1e-12)
        edges = [edge for _, edge in curves(ax)[2 + 2 * index :][:2]]
        assert_allclose(edges, post.predict_observed(at, new_levels=True).interval().T, atol=1e-12)
    assert "95% prediction interval, new run" in legend(ax)
    assert not any(isinstance(artist, LineCollection) for artist in ax.collections)  # Replicates are not joined.


def test_many_subjects_are_joined_in_order_about_their_diets_curve(rats):
    table, post = rats
    ax = bw.plots.fit(post)
    for diet, (day, mean), joined in zip(("plain", "rich"), curves(ax), ax.collections[2:], strict=True):
        assert_allclose(mean, post.predict({"day": day, "diet": diet}, effects=False).mean)
        courses = table[table["diet"] == diet].sort_values("day").groupby("rat")
        for (_, rows), line in zip(courses, joined.get_segments(), strict=True):
            assert_allclose(line, rows[["day", "weight"]])
    assert "same rat" in legend(ax)


def test_each_subjects_panel_has_its_own_curve_over_its_own_days(rats):
    table, post = rats
    for (rat, rows), panel in zip(table.groupby("rat"), bw.plots.fit(post, by="rat").figure.axes, strict=True):
        ((day, mean),) = curves(panel)
        assert (day[0], day[-1]) == (0, rows["day"].max())
        assert_allclose(mean, post.predict({"day": day, "diet": rows["diet"].iloc[0], "rat": rat}).mean)


def test_by_an_outer_grouping_the_curve_is_that_of_a_new_subject_in_it(rats):
    post = bw.Model("weight ~ day + (1 | centre / rat)", group_sd=3).fit(rats[0], noise_sd=5)
    ax = bw.plots.fit(post, by="centre")
    for centre, ((day, _), band) in enumerate(zip(curves(ax), bands(ax), strict=True)):
        assert_allclose(band, post.predict({"day": day, "centre": centre, "rat": -1}, new_levels=True).interval())
    assert "95% credible interval, new rat" in legend(ax)


def test_labels_from_outside_the_model_colour_the_rows_of_one_curve(rats):
    table, _ = rats
    ax = bw.plots.fit(bw.Model("weight ~ day").fit(table), by=table["diet"].sort_index())
    assert len(curves(ax)) == 1
    assert_allclose(points(ax)[1], table.loc[table["diet"] == "rich", ["day", "weight"]].T)


def test_conditions_stand_side_by_side_in_the_slots_of_a_category(rats):
    table, _ = rats
    post = bw.Model("weight ~ diet * C(day)").fit(table)
    ax = bw.plots.fit(post, x="day")
    plain, rich = (line.get_xydata().T for line in ax.lines if line.get_marker() == "D")
    assert_allclose([plain[1], rich[1]], table.groupby(["diet", "day"])["weight"].mean().unstack(), atol=1e-9)
    assert (plain[0] < np.arange(5)).all() and (rich[0] > np.arange(5)).all()


@pytest.mark.parametrize(("n_levels", "n_panels"), [(1, 1), (3, 1), (9, 9)])
def test_awkward_labels_stay_text_under_a_transformed_response(n_levels, n_panels):
    labels = [f"_$\\nope{level}$" for level in range(n_levels)]
    table = pd.DataFrame({"_k": np.repeat(labels, 3), "x": np.tile([1.0, 2, 4], n_levels)})
    table["y"] = np.exp(np.random.default_rng(0).normal(table["x"]))
    ax = bw.plots.fit(bw.Model("log(y) = a[_k] + b * x").fit(table, noise_sd=1), by="_k")
    assert not covers_data(ax)  # This draws the text, which as a formula would not parse.
    names = legend(ax) if n_panels == 1 else [as_read(panel.get_title()) for panel in ax.figure.axes]
    assert names[:n_levels] == [f"_k = {label}" for label in labels]
    assert len(ax.figure.axes) == n_panels
    assert_allclose(points(ax)[0][1], np.log(table["y"][:3]))


def test_forty_levels_have_a_curve_each_from_one_prediction(monkeypatch):
    table = pd.DataFrame({"run": np.arange(40).repeat(3), "x": np.tile([0.0, 1, 2], 40)})
    post = bw.Model("y ~ C(run) + x").fit(table.assign(y=np.random.default_rng(0).normal(table["run"])))
    passes = []
    moments = type(post._fit).moments
    monkeypatch.setattr(type(post._fit), "moments", lambda *given: passes.append(1) or moments(*given))
    ax = bw.plots.fit(post, observed=True)
    assert len(passes) == 1

    x, mean = curves(ax)[39]
    assert_allclose(mean, post.predict({"x": x, "run": 39}).mean)
    assert_allclose(curves(ax)[-1][1], post.predict_observed({"x": x, "run": 39}).interval()[:, 1])
    assert len(legend(ax)) == 4


def test_given_axes_are_divided_within_their_own_place(plate):
    left, right = Figure().subplots(1, 2)
    place = right.get_position().padded(1e-9)
    assert bw.plots.fit(plate[1], ax=right, by="run", residuals=True) is right
    assert all(place.count_contains(panel.get_position().corners()) == 4 for panel in right.figure.axes[1:])
    assert not left.has_data()


def test_limits_stay_limits_among_the_residuals():
    table = {"x": np.arange(6.0), "y": [0.5, 0.5, 0.7, 1.6, 2.1, 3.2], "low": [True, True] + [False] * 4}
    post = bw.Model("y ~ x").fit(table, noise_sd=0.2, below="low", rng=0)
    strip = bw.plots.fit(post, residuals=True).figure.axes[1]
    residuals = np.array([table["x"], table["y"] - post.predict(table).mean])
    (arrows,) = (line for line in strip.lines if line.get_label() == "below the limit")
    assert_allclose(arrows.get_xydata().T, residuals[:, :2])
    assert_allclose(points(strip)[0], residuals[:, 2:])


def test_limits_at_one_point_stand_side_by_side_and_julian_dates_are_whole():
    table = {"x": 2459300 + np.array([0, 0, 0, 20, 30, 40.0]), "y": [0.5, 0.5, 0.5, 1.6, 2.1, 3.2]}
    ax = bw.plots.fit(bw.Model("y ~ x").fit(table, noise_sd=0.2, below=np.arange(6) < 3, rng=0))
    arrows = [line for line in ax.lines if np.array_equal(line.get_xydata(), [[2459300, 0.5]])]
    shifts = [line._marker.get_transform().transform([0, 0])[0] for line in arrows]
    assert len(shifts) == 3 and shifts[0] < shifts[1] == 0 < shifts[2]
    ax.figure.draw_without_rendering()
    assert "2459320" in [label.get_text() for label in ax.get_xticklabels()]


def test_correlated_errors_are_ellipses_of_one_sd():
    x = np.arange(8.0)
    table = {"x": x, "y": np.random.default_rng(0).normal(x, 0.2)}
    post = bw.Model("y ~ x").fit(table, noise_sd=0.3, input_sd={"x": 0.1}, error_corr={"x": 0.7}, rng=0)
    (ellipses,) = (artist for artist in bw.plots.fit(post).collections if isinstance(artist, LineCollection))
    away = ellipses.get_segments()[2] - [2, table["y"][2]]
    assert_allclose(np.sum(away @ np.linalg.inv([[0.01, 0.021], [0.021, 0.09]]) * away, axis=1), 1)


def line_through(x, **more):
    return bw.Model("y ~ x").fit(pd.DataFrame({"x": x, "y": np.sin(np.arange(len(x)))}, **more))


@pytest.mark.parametrize(
    ("x", "scale"),
    [
        (1000 / 2.0 ** np.arange(7), "log"),
        ([0, 1e-9, 1e-8, 1e-7, 1e-6], "symlog"),
        ([0.1, 0.3, 1, 10, 30, 100], "log"),
        ([0, 1, 2, 4, 7, 10, 14, 21, 28, 42], "linear"),
        ([0, 1, 2, 4, 8], "linear"),
        ([-1, 0.1, 1, 10, 100], "linear"),
        (np.arange(5000.0), "linear"),
        (np.random.default_rng(0).uniform(size=1000), "linear"),
    ],
)
def test_only_a_dilution_series_gets_a_logarithmic_axis(x, scale):
    assert bw.plots.fit(line_through(x)).get_xscale() == scale


def test_blanks_are_in_view_and_the_curve_is_smooth_at_low_doses(plate):
    _, post = plate
    ax = bw.plots.fit(post, by="drug")
    assert ax.get_xlim()[0] < 0 and ax.get_xticks()[0] == 0
    dose, mean = curves(ax)[0]
    fine = np.geomspace(0.025, 100, 500)
    on_screen = np.interp(np.log(fine), np.log(dose[1:]), mean[1:])
    assert_allclose(on_screen, post.predict({"dose": fine, "drug": "A"}, effects=False).mean, atol=0.005)
    assert bw.plots.fit(post, xscale="linear").get_xscale() == "linear"


MONTHS = pd.date_range("2020-01-01", periods=36, freq="MS")


@pytest.mark.parametrize(("index", "x"), [(MONTHS, None), (None, pd.Series(MONTHS.date))], ids=["index", "column"])
def test_a_forecast_is_drawn_at_dates(index, x):
    post = line_through((MONTHS - MONTHS[0]).days, index=index)
    ax = bw.plots.fit(post, x=x, grid=pd.to_datetime(["2024-01-01", "2020-01-01", "2022-01-01"]))
    x, mean = curves(ax)[0]
    assert_allclose(x, [0, 731, 1461], atol=1e-6)
    assert_allclose(mean, post.predict({"x": x}).mean)
    ticks = {label.get_text(): label.get_position()[0] for label in ax.get_xticklabels()}
    assert_allclose([ticks["2021"], ticks["2023"]], [366, 1096])
    assert ax.get_xlabel() == "date"


@pytest.mark.parametrize("x", [np.arange(36.0) ** 2, 0.2 * np.arange(36)], ids=["not linear", "no unit of time"])
def test_an_input_that_is_not_the_time_keeps_its_numbers(x):
    assert bw.plots.fit(line_through(x, index=MONTHS)).get_xlabel() == "x"
    with pytest.raises(bw.InputError, match="none of the inputs 'x' counts the time"):
        bw.plots.fit(line_through(x), x=MONTHS)


def test_a_grid_may_carry_a_season_and_hold_an_input():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": np.arange(24.0), "quarter": np.arange(24) % 4, "z": rng.normal(size=24)})
    table["y"] = rng.normal(table["t"] + table["quarter"] + table["z"])
    post = bw.Model("y ~ t + C(quarter) + z").fit(table)
    grid = {"t": np.arange(32), "quarter": np.arange(32) % 4, "z": 0}
    ax = bw.plots.fit(post, grid=grid)
    assert_allclose(curves(ax), [[grid["t"], post.predict(grid).mean]])
    assert_allclose(points(ax)[0][1], table["y"] - post["z"].mean * table["z"])
    assert ax.get_ylabel() == "y, adjusted to z = 0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "rats"}, "by is 'rats'.*Did you mean 'rat'"),
        ({"by": ["rat", "diet"]}, "by has 2 entries"),
        ({"by": [None] + ["a"] * 67}, "by has no label in row 0"),
        ({"by": "day", "x": "day"}, "by and x are both"),
        ({"xscale": "logit"}, "xscale must be"),
        ({"xscale": "log", "grid": [-1, 1]}, "negative values"),
        ({"xscale": "log", "x": "diet"}, "not a number"),
        ({"grid": 100}, "two or more values"),
        ({"grid": [0, np.nan]}, "grid has missing"),
        ({"grid": [0, 1], "x": "diet"}, "shows levels"),
        ({"grid": {"days": [0, 1]}}, "table of the inputs"),
        ({"grid": {"day": [0, 1], "diet": "poor"}}, "none of the levels"),
    ],
)
def test_bad_arguments_name_themselves(rats, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        bw.plots.fit(rats[1], **arguments)
