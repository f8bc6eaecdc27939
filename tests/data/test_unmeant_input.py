"""Input that would be read as something else is refused, and each cure works."""

from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

x = np.arange(5.0)
y = np.array([1.0, 3, 2, 6, 7])
X = np.column_stack([np.ones(5), x])
LINE = [0.8, 1.5]
TABLE = pd.DataFrame({"x": x, "y": y, "lab": ["north", "north", "south", "south", "west"], "Run": [1, 1, 2, 2, 2]})


def test_only_a_whole_first_fit_must_have_the_label_of_a_comparison():
    with pytest.raises(bw.InputError, match=r"No row has the label.*Did you mean 'north'"):
        bw.Model("y ~ I(lab == 'nort')", prior_sd=1).fit(TABLE, noise_sd=1)

    model = bw.Model("y ~ I(lab == 'north')")
    summed = model.fit(model.summarize(TABLE[2:], noise_sd=1) + model.summarize(TABLE[:2], noise_sd=1))
    updated = model.fit(TABLE[:3], noise_sd=1).update(TABLE[3:], noise_sd=1)
    assert_allclose([summed.coef.mean, updated.coef.mean], [[5, -3]] * 2)

    mistyped = bw.Model("y ~ where(lab == 'nort', 0, x)")
    for whole in (dd.from_pandas(TABLE, npartitions=2), mistyped.summarize(TABLE, noise_sd=1)):
        with pytest.raises(bw.InputError, match="No row has the label in lab == 'nort'"):
            mistyped.fit(whole, noise_sd=None if isinstance(whole, bw.SufficientStats) else 1)

    one_level = TABLE.astype({"lab": "category"})[2:]
    post = bw.Model("y ~ I(lab == 'north')", prior_sd=1).fit(one_level, noise_sd=1)
    assert_allclose(post.coef.mean, [5, 0], atol=1e-12)


def test_a_prior_whose_labels_match_no_coefficient():
    cov = pd.DataFrame([[4.0, 1], [1, 2]], ["a", "b"], ["a", "b"])
    expected = np.linalg.solve(X.T @ X + np.linalg.inv(cov), X.T @ y)
    with pytest.raises(bw.InputError, match=r"prior_cov is labelled 'a', 'b'.*to_numpy"):
        bw.Model(prior_cov=cov).fit(X, y, noise_sd=1)
    assert_allclose(bw.Model(prior_cov=cov.to_numpy()).fit(X, y, noise_sd=1).coef.mean, expected)
    assert_allclose(bw.load(Path(__file__).parent / "v2_prior_by_position.nc").coef.mean, expected)


@pytest.mark.parametrize("term", ["b * (Run == 2)", "b * ((x == 2) | (x > 2))"])
def test_an_equation_takes_indicators(term):
    assert_allclose(bw.Model(f"y = a + {term}").fit(TABLE, noise_sd=1).coef.mean, [2, 3])


def test_a_coefficient_that_is_nearly_a_column():
    table = {"y": y, "dose": x, "blank": np.full(5, 0.5)}
    with pytest.raises(bw.InputError, match="Did you mean the column 'blank'"):
        bw.Model("y = Blank + b * dose").fit(table, noise_sd=1)
    assert_allclose(bw.Model("y = dose0 + b * dose").fit(table, noise_sd=1).coef.mean, LINE)


@pytest.mark.parametrize(
    "moved", [lambda x: x - x.mean(), lambda x: x / x.max(), lambda x: x - x[0], np.cumsum, lambda x: x / x.std()]
)
def test_a_basis_whose_rows_depend_on_each_other_holds_only_at_the_fitted_rows(moved):
    model = bw.Model(basis=lambda x: np.column_stack([np.ones(len(x)), moved(x)]))
    post = model.fit(x, y, noise_sd=1)
    assert_allclose(post.predict(x).mean, np.polyval(np.polyfit(moved(x), y, 1), moved(x)))
    for use in (
        lambda: post.predict([1.0, 5.0]),
        lambda: post.update([1.0, 5.0], [2, 8], noise_sd=1),
        lambda: model.summarize(x, y, noise_sd=1),
        lambda: model.fit(da.from_array(x, chunks=3), y, noise_sd=1),
    ):
        with pytest.raises(bw.InputError, match="depends on the other rows"):
            use()


def test_a_piece_with_one_value_of_x_shows_the_dependence_too():
    with pytest.raises(bw.InputError, match="depends on the other rows"):
        bw.Model(basis=lambda x: x - x.mean()).summarize([3.0], [1.0], noise_sd=1)


def test_a_basis_with_a_fixed_centre_predicts_and_adds():
    model = bw.Model(basis=lambda x: np.column_stack([np.ones(len(x)), x - 2]))
    post = model.fit(model.summarize(x[:1], y[:1], noise_sd=1) + model.summarize(x[1:], y[1:], noise_sd=1))
    assert_allclose(post.predict([1.0, 5.0]).mean, [2.3, 8.3])


def test_rounding_in_a_float32_basis_is_no_dependence():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(300, 40))
    weights = rng.normal(size=(40, 5)).astype(np.float32)
    post = bw.Model(basis=lambda X: X.astype(np.float32) @ weights).fit(inputs, inputs @ weights[:, 0], noise_sd=1)
    assert_allclose(post.predict(inputs[:3]).mean, inputs[:3] @ weights[:, 0], atol=1e-4)


def test_limits_are_not_dropped_for_lack_of_an_error():
    table = TABLE.assign(sd=[np.nan, 1, 1, 1, 1], low=[True, False, False, False, False])
    arguments = {"noise_sd": "sd", "below": "low", "missing": "drop"}
    with pytest.raises(bw.InputError, match="would bias the fit") as caught:
        bw.Model("y ~ x").fit(table, **arguments)
    assert caught.value.rows == [0]
    assert bw.Model("y ~ x").fit(table.assign(sd=1.0), **arguments, rng=0).n_rows == 5

    post = bw.Model("y ~ x").fit(table.assign(x=[np.nan, *x[1:]]), **arguments)
    assert_allclose(post.coef.mean, np.polyfit(x[1:], y[1:], 1)[::-1])


@pytest.mark.parametrize("frame", [dict, pd.DataFrame])
@pytest.mark.parametrize("label_type", ["i4", "f8", "U1"])
def test_big_endian_columns(frame, label_type):
    def results(order):
        columns = {"x": x, "y": y, "sd": 1 + x}
        arrays = {name: values.astype(f"{order}f8") for name, values in columns.items()}
        arrays["g"] = TABLE["Run"].to_numpy().astype(order + label_type)
        table = frame(arrays)
        noise = bw.Noise(scale=bw.LogNormal(0, 0.3))
        fits = [
            bw.Model(formula, noise=noise, **more).fit(table, noise_sd="sd", noise_group="g", method="optimize")
            for formula, more in [("y ~ x + C(g)", {}), ("y ~ x + (1 | g)", {"group_sd": 1.0})]
        ]
        on_arrays = bw.Model(noise=noise).fit(
            table["x"], table["y"], noise_sd=table["sd"], noise_group=table["g"], method="optimize"
        )
        return [*(post.predict(table).mean for post in fits), on_arrays.predict(table["x"]).mean]

    assert_allclose(results(">"), results("<"))


def test_a_double_bar_cannot_separate_the_categories_of_a_term():
    rows = {"y": np.tile(y[:4], 3) + np.arange(12), "f": list("aabb" * 3), "g": np.repeat([1, 2, 3], 4)}
    with pytest.raises(bw.InputError, match=r"would still correlate.*I\(f == 'b'\)"):
        bw.Model("y ~ 0 + (f || g)", group_sd=1.0).fit(rows, noise_sd=1)

    post = bw.Model("y ~ 0 + (I(f == 'b') || g)", group_sd=1.0).fit(rows, noise_sd=1)
    is_b = np.array(rows["f"]) == "b"
    prior = (rows["g"][:, None] == rows["g"]) * (1 + np.outer(is_b, is_b))
    assert_allclose(post.predict(rows).mean, prior @ np.linalg.solve(prior + np.eye(12), rows["y"]))
