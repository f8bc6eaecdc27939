"""Labels that are the same are one level, and ambiguous ones are refused unless they are declared."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

HERE = Path(__file__).parent
Y = np.array([1.0, 2, 4, 7, 8, 12])
MEANS = np.array([1.5, 5.5, 10])
CATEGORIES = bw.Model("y ~ 0 + lab")
GROUPING = bw.Model("y ~ 0 + (1 | lab)", group_sd=1.0)
NOISE_GROUPS = bw.Model("y ~ 1", noise=bw.Noise(scale=bw.HalfNormal(5)))
SHRUNK = 2 / 3 * MEANS
"""Each effect has two rows of variance 1, and a prior of variance 1."""

AMBIGUOUS = [("north", "North"), ("north", "north."), ("µg", "μg"), (0.3, 0.1 + 0.2)]
AMBIGUOUS += [("north", mark) for mark in ("NA", "N/A", "#N/A", "nan", "null", "", " ", "<NA>")]


def table(*labels):
    """Two rows for each of three labels, or one for each of six."""
    return {"y": Y, "lab": [label for label in labels for _ in range(6 // len(labels))]}


def fit_noise_groups(rows):
    return NOISE_GROUPS.fit(rows, noise_sd=1, noise_group="lab", method="optimize")


@pytest.mark.parametrize(("one", "other"), AMBIGUOUS)
def test_ambiguous_labels_are_refused_unless_declared(one, other):
    rows = table(one, other, "west" if isinstance(one, str) else 1.0)
    declared = {**rows, "lab": pd.Categorical(rows["lab"])}
    for model, expected in [(bw.Model("y ~ 0 + C(lab)"), MEANS), (GROUPING, SHRUNK)]:
        with pytest.raises(bw.InputError, match=r"Column 'lab' has .*Categorical") as caught:
            model.fit(rows, noise_sd=1)
        assert {2, 3} <= set(caught.value.rows) <= {0, 1, 2, 3}
        assert_allclose(model.fit(declared, noise_sd=1).predict(rows).mean[::2], expected)

    with pytest.raises(bw.InputError, match="Categorical") as caught:
        fit_noise_groups(rows)
    assert caught.value.argument == "noise_group"
    assert {2, 3} <= set(caught.value.rows)
    assert fit_noise_groups(declared).hyper["scale"].mean.shape == (3,)


@pytest.mark.parametrize(
    "declare",
    [
        lambda labels: pl.Series(labels, dtype=pl.Enum(["AA", "Aa", "NA"])),
        lambda labels: pl.Series(labels, dtype=pl.Categorical),
        lambda labels: pa.array(labels).dictionary_encode(),
    ],
)
def test_other_libraries_declare_labels_too(declare):
    rows = {"y": Y, "lab": declare(table("AA", "Aa", "NA")["lab"])}
    assert_allclose(CATEGORIES.fit(rows, noise_sd=1).coef.mean, MEANS)
    assert fit_noise_groups(rows).hyper["scale"].mean.shape == (3,)


def test_a_formula_declares_labels():
    rows = table("AA", "Aa", "NA")
    listed = "C(lab, levels=['AA', 'Aa', 'NA'])"
    grouped = bw.Model(f"y ~ 0 + (1 | {listed})", group_sd=1.0)
    assert_allclose(bw.Model(f"y ~ 0 + {listed}").fit(rows, noise_sd=1).coef.mean, MEANS)
    assert_allclose(grouped.fit(rows, noise_sd=1).predict(rows).mean[::2], SHRUNK)
    with pytest.raises(bw.InputError, match="not among its levels"):
        grouped.fit(table("AA", "Aa", "aa"), noise_sd=1)


def test_sound_labels_are_not_taken_for_missing():
    assert_allclose(CATEGORIES.fit(table("Na", "None", "none given"), noise_sd=1).coef.mean, MEANS)
    dropped = {"y": [*Y, np.nan], "lab": [*"aabbcc", "NA"]}
    assert_allclose(CATEGORIES.fit(dropped, noise_sd=1, missing="drop").coef.mean, MEANS)


def test_outer_spaces_and_unicode_form_make_no_new_label():
    rows = table("Köln", "Ko\u0308ln", "north ", "north", " west", "west\xa0")
    new = {"lab": [" Ko\u0308ln", "north\t", "west"]}
    assert CATEGORIES.fit(rows, noise_sd=1).coef_names == ["lab[Köln]", "lab[north]", "lab[west]"]
    for model, once, twice in [(CATEGORIES, MEANS, MEANS), (GROUPING, SHRUNK, 4 / 5 * MEANS)]:
        post = model.fit(rows, noise_sd=1)
        assert_allclose(post.predict(new, new_levels=True).mean, once)
        assert_allclose(post.update(rows, noise_sd=1).predict(new).mean, twice)

    post = fit_noise_groups(rows)
    tidy = fit_noise_groups(table("Köln", "north", "west"))
    assert_allclose(post.hyper["scale"].mean, tidy.hyper["scale"].mean)
    expected = np.hypot(tidy.coef.sd, tidy.hyper["scale"].mean)
    assert_allclose(post.predict_observed(new, noise_sd=1, noise_group="lab").sd, expected)
    assert post.update(rows, noise_sd=1, noise_group="lab").hyper["scale"].mean.shape == (3,)


def test_two_spellings_of_a_new_level_share_their_effect():
    post = GROUPING.fit(table("a", "b", "c"), noise_sd=1)
    assert_allclose(post.predict({"lab": ["d", "d ", "e"]}, new_levels=True).cov, [[1, 1, 0], [1, 1, 0], [0, 0, 1]])


def test_a_comparison_reads_labels_in_the_same_way(tmp_path):
    model = bw.Model("y ~ I(lab == 'north')")
    model.fit(table("north ", "south", "west"), noise_sd=1).save(tmp_path / "fit.nc")
    post = bw.load(tmp_path / "fit.nc")
    assert_allclose(post.predict({"lab": [" north", "east"]}).mean, [1.5, 7.75])
    with pytest.raises(bw.InputError, match="'North' in row 1 "):
        post.predict({"lab": ["north", "North"]})
    with pytest.raises(bw.InputError, match="'North' in rows 0, 1 "):
        model.summarize(table("North", "south", "west"), noise_sd=1)

    declared = {"y": Y, "lab": pd.Categorical(table("north", "North", "west")["lab"])}
    assert_allclose(model.fit(declared, noise_sd=1).predict({"lab": ["north", "North"]}).mean, [1.5, 7.75])


@pytest.mark.parametrize("label", ["North", "NA"])
def test_later_rows_are_checked_beside_the_first(label):
    first = table("north", "south", "west")
    later = table(label, "south", "west")
    declared = {**later, "lab": pd.Categorical(later["lab"])}
    noise = {"noise_sd": 1, "noise_group": "lab"}
    for extend in (
        lambda rows: GROUPING.fit(first, noise_sd=1).update(rows, noise_sd=1),
        lambda rows: fit_noise_groups(first).update(rows, **noise),
        lambda rows: NOISE_GROUPS.summarize(first, **noise) + NOISE_GROUPS.summarize(rows, **noise),
    ):
        with pytest.raises(bw.InputError, match=repr(label)):
            extend(later)
        assert extend(declared).n_rows == 12
    assert GROUPING.fit(declared, noise_sd=1).update(later, noise_sd=1).n_rows == 12


@pytest.mark.parametrize(("labels", "label"), [("abc", "a."), ([0.3, 1.0, 2.0], 0.1 + 0.2)])
def test_a_label_like_a_fitted_one_is_no_new_level(labels, label):
    with pytest.raises(bw.InputError, match="differs from a fitted level only"):
        GROUPING.fit(table(*labels), noise_sd=1).predict({"lab": [label]}, new_levels=True)


DAYS = [datetime.date(2020, 1, day) for day in (1, 2, 3)]
DATE_COLUMNS = [
    list,
    pl.Series,
    pa.array,
    pd.to_datetime,
    lambda days: np.array(days, "datetime64[D]"),
    lambda days: [str(day) for day in days],
]


@pytest.mark.parametrize("column", [*DATE_COLUMNS[:-1], lambda days: pd.to_datetime(days).tz_localize("UTC")])
def test_a_date_is_one_level_in_whatever_type(column):
    rows = {"y": Y, "lab": column(table(*DAYS)["lab"])}
    for model, once, twice in [(bw.Model("y ~ 0 + C(lab)"), MEANS, MEANS), (GROUPING, SHRUNK, 4 / 5 * MEANS)]:
        post = model.fit(rows, noise_sd=1)
        for other in DATE_COLUMNS:
            assert_allclose(post.predict({"lab": other(DAYS)}, new_levels=True).mean, once)
        assert_allclose(post.predict({"lab": datetime.date(2020, 1, 1)}).mean, once[:1])
        assert_allclose(post.update(table(*DAYS), noise_sd=1).predict({"lab": DAYS}).mean, twice)

    post = fit_noise_groups(rows)
    for other in DATE_COLUMNS:
        predicted = post.predict_observed({"lab": other(DAYS)}, noise_sd=1, noise_group="lab")
        assert_allclose(predicted.sd, np.hypot(post.coef.sd, post.hyper["scale"].mean))
    assert post.update(table(*DAYS), noise_sd=1, noise_group="lab").hyper["scale"].mean.shape == (3,)


def test_a_time_of_day_is_another_level():
    post = GROUPING.fit(table(*DAYS), noise_sd=1)
    assert_allclose(post.predict({"lab": [datetime.datetime(2020, 1, 1, 6)]}, new_levels=True).mean, [0])


def test_dates_in_a_file_of_format_2():
    """The expected values are what the release that saved it predicted, at its own polars dates."""
    post = bw.load(HERE / "v2_dates.nc")
    assert_allclose(post.predict({"day": DAYS}, new_levels=True).mean, [2.172422167, 6.041451842, 4.488507194])
    observed = post.predict_observed({"day": DAYS}, noise_sd=1, noise_group="day")
    assert_allclose(observed.sd, [1.085844289, 1.677311876, 2.168927617])


def test_a_file_of_format_2_keeps_the_labels_and_the_formula_that_it_had():
    """It has `1/x`, `cc` without bounds and `kind == 'p'`. The values are those of the release that saved it."""
    post = bw.load(HERE / "v2_alike_labels.nc")
    rows = pd.DataFrame(
        {
            "x": np.arange(1.0, 13),
            "lab": ["north", "north ", "North", "NA"] * 3,
            "site": ["a", "a ", "A"] * 4,
            "kind": [*"pppqqqpqp", "p ", "p ", "q"],
        }
    )
    means = [1, 2.170122, 2.790271, 2.7, 4.446209, 4.68874, 7.5, 5.529558, 2.480284, 3, 7.496002, 6.855783]
    assert_allclose(post.predict(rows).mean, means, atol=1e-5)
    assert_allclose(post.predict_observed(rows[1:3], noise_sd=1, noise_group="site").sd, [2.38395, 0.974128], atol=1e-5)


@pytest.mark.parametrize("other", ["new  york", "new \u200byork", "\ufeffnew york", "new york \u200b"])
def test_doubled_and_zero_width_spaces_make_no_level(other):
    rows = table("new york", other, "oslo", "oslo", "rome", "rome")
    new = {"lab": [other, "oslo", "rome"]}
    for model, expected in [(CATEGORIES, MEANS), (GROUPING, SHRUNK)]:
        assert_allclose(model.fit(rows, noise_sd=1).predict(new).mean, expected)
        assert_allclose(model.fit(table("new york", "oslo", "rome"), noise_sd=1).predict(new).mean, expected)
    assert fit_noise_groups(rows).hyper["scale"].mean.shape == (3,)


@pytest.mark.parametrize("other", ["new\u200e york", "new\tyork", "new yo\u00adrk"])
def test_other_invisible_differences_are_refused(other):
    with pytest.raises(bw.InputError, match="differ only by"):
        CATEGORIES.fit(table("new york", other, "oslo"), noise_sd=1)


@pytest.mark.parametrize(("fitted", "later"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_a_decimal_is_one_label_in_float32_and_float64(fitted, later):
    def rows(dtype):
        return {"y": Y, "lab": np.repeat([0.1, 0.2, 0.3], 2).astype(dtype)}

    for model, expected, twice in [(bw.Model("y ~ 0 + C(lab)"), MEANS, MEANS), (GROUPING, SHRUNK, 4 / 5 * MEANS)]:
        post = model.fit(rows(fitted), noise_sd=1)
        assert_allclose(post.predict(rows(later)).mean[::2], expected)
        assert_allclose(post.update(rows(later), noise_sd=1).predict(rows(later)).mean[::2], twice)
    post = fit_noise_groups(rows(fitted)).update(rows(later), noise_sd=1, noise_group="lab")
    assert post.hyper["scale"].mean.shape == (3,)


@pytest.mark.parametrize(
    "as_float32",
    [
        np.float32,
        lambda k: pd.array(k, "Float32"),
        lambda k: pl.Series(k, dtype=pl.Float32),
        lambda k: pd.array(k, "float32[pyarrow]"),
    ],
)
@pytest.mark.parametrize(
    "formula", ["y ~ 0 + I(k <= 0.2)", "y ~ 0 + I(k < 0.7)", "y = a * (abs(k) <= 0.2)", "y ~ 0 + I(1 - floor(k / 0.7))"]
)
def test_a_float32_column_is_compared_as_its_decimals(as_float32, formula):
    k = as_float32([0.1, 0.1, 0.2, 0.2, 0.7, 0.7])
    post = bw.Model(formula).fit({"k": k, "y": Y}, noise_sd=10)
    assert_allclose(post.predict({"k": k}).mean, [3.5] * 4 + [0] * 2)
