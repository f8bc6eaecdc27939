"""A prior that carries labels is matched by them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayes_wreg as bw

FIVE = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}
X = np.column_stack([np.ones(5), FIVE["x"]])
NAMES = ["x", "Intercept"]
COV = np.array([[0.01, 0.5], [0.5, 100]])


def mean(cov, centre=(0, 0)):
    H = np.linalg.inv(cov)
    return np.linalg.solve(X.T @ X + H, X.T @ FIVE["y"] + H @ centre)


def fit(**prior):
    return bw.Model("y ~ x", **prior).fit(FIVE, noise_sd=1)


def test_variances_go_to_the_coefficients_that_they_name():
    assert_allclose(
        fit(prior_cov=pd.DataFrame(np.diag([0.01, 100]), NAMES, NAMES)).coef.mean, [3.51896, 0.137003], 1e-5
    )


@pytest.mark.parametrize(
    "labelled",
    [
        lambda matrix: pd.DataFrame(matrix, NAMES, NAMES),
        lambda matrix: pd.DataFrame(matrix, NAMES, NAMES).iloc[::-1],
        lambda matrix: pd.DataFrame(matrix, columns=NAMES),
        lambda matrix: pd.DataFrame(matrix, index=NAMES),
        lambda matrix: pl.DataFrame(matrix, schema=NAMES),
        lambda matrix: xr.DataArray(matrix, [("a", NAMES), ("b", NAMES)]),
    ],
)
def test_matrices_of_any_library(labelled, tmp_path):
    for post in fit(prior_cov=labelled(COV)), fit(prior_precision=labelled(np.linalg.inv(COV))):
        post.save(tmp_path / "fit.nc")
        for each in post, bw.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(post)):
            assert each.model == post.model
            assert_allclose(each.coef.mean, mean(COV[::-1, ::-1]))


def test_vectors():
    right = mean(np.diag([100, 0.01]), [2, 1])
    for labelled in pd.Series, lambda values, names: xr.DataArray(values, [("coef", names)]):
        assert_allclose(fit(prior_sd=labelled([0.1, 10], NAMES), prior_mean=labelled([1, 2], NAMES)).coef.mean, right)
    numbered = bw.Model(prior_sd=pd.Series([0.1, 10], [3, 7]), prior_mean=pd.Series([1, 2], [3, 7]))
    assert_allclose(numbered.fit(pd.DataFrame(X, columns=[7, 3]), FIVE["y"], noise_sd=1).coef.mean, right)


def test_default_numbers_are_no_labels():
    assert_allclose(fit(prior_cov=pd.DataFrame(COV)).coef.mean, mean(COV))


def test_labels_that_do_not_fit():
    with pytest.raises(bw.InputError, match=r"prior_cov is labelled 'x', 'const'.*Relabel"):
        fit(prior_cov=pd.DataFrame(COV, ["x", "const"], ["x", "const"]))
    with pytest.raises(bw.InputError, match="but the columns"):
        fit(prior_cov=pd.DataFrame(COV, NAMES, ["x", "z"]))
    with pytest.raises(bw.InputError, match="repeats a label"):
        fit(prior_sd=pd.Series([1, 2], ["x", "x"]))


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        ({"prior_mean": {"x": 3}}, "'x'"),
        ({"prior_mean": 3}, "'Intercept', 'x'"),
        ({"prior_mean": [2, 3], "prior_sd": 1}, "'Intercept'"),
        ({"prior_mean": {"Intercept": 2, "x": 3}, "prior_sd": {"x": bw.Auto()}}, "'Intercept'"),
    ],
)
def test_a_mean_for_a_flat_prior_is_refused(arguments, ignored):
    rows = {"x": [-1, 0, 1], "y": [1, 2, 6]}
    model = bw.Model("y ~ x", **arguments)
    with pytest.raises(bw.InputError, match=f"prior_mean would be ignored for {ignored}, whose"):
        model.fit(rows, noise_sd=1)

    # The slope's prior has the precision 1, and the rows give 2.5 with the precision 2.
    for prior_mean in (3, {"x": 3}, [0, 3]):
        post = bw.Model("y ~ x", prior_mean=prior_mean, prior_sd={"x": 1}).fit(rows, noise_sd=1)
        assert_allclose(post.coef.mean, [3, (3 + 2 * 2.5) / 3])
