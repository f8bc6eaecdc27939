"""What a fit on arrays accepts, and what it says of the rest."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from tests.oracle import random_covariance

X = np.array([[1, 0], [1, 1], [1, 2], [1, 4]])
Y = np.array([1, 3, 4, 9])
SD = np.array([1, 2, 1, 4])


def with_entry(array, index, value):
    changed = np.array(array, dtype=type(value) if not isinstance(value, str) else object)
    changed[index] = value
    return changed


BAD_FITS = {
    "y must hold one value for each of the 4 rows": {"y": Y[:3]},
    "needs both X and y": {"y": None},
    "X must be 1-D or 2-D": {"X": np.ones((4, 2, 2))},
    "rows differ in length": {"X": [[1, 2], [1], [1, 2], [1, 2]]},
    "noise_sd must be one number, or one for each of the 4 rows": {"noise_sd": [1, 2]},
    "X and y have different pandas indexes": {"X": pd.DataFrame(X), "y": pd.Series(Y, index=[3, 2, 1, 0])},
    "y and noise_sd have different pandas indexes": {"y": pd.Series(Y), "noise_sd": pd.Series(SD, index=list("abcd"))},
    r"X has missing values \(NaN\) in row 2 .*missing=\"drop\"": {"X": with_entry(X, (2, 1), np.nan)},
    r"y has missing values \(NaN\) in row 1 ": {"y": np.ma.array(Y, mask=[0, 1, 0, 0])},
    r"noise_sd has missing values \(NaN\) in row 3": {"noise_sd": pd.array([1, 1, 1, None], dtype="Int64")},
    "y has infinite values in row 0": {"y": with_entry(Y, 0, np.inf), "missing": "drop"},
    "noise_sd is negative in row 1": {"noise_sd": with_entry(SD, 1, -1)},
    "noise_var is zero in row 2": {"noise_sd": None, "noise_var": with_entry(SD, 2, 0)},
    "noise_precision is infinite in row 2": {"noise_sd": None, "noise_precision": with_entry(SD, 2, np.inf)},
    "noise_sd is too extreme": {"noise_sd": 1e-200},
    "overflow or underflow": {"X": X * 1e200},
    "noise_cov is not symmetric": {"noise_sd": None, "noise_cov": np.tril(np.ones((4, 4)))},
    "noise_cov is not positive definite": {"noise_sd": None, "noise_cov": np.ones((4, 4))},
    "noise_cov must be a 4×4 matrix": {"noise_sd": None, "noise_cov": SD},
    "no rows to fit: the data are empty": {"X": X[:0], "y": Y[:0], "noise_sd": 1},
    "no rows to fit: every row": {"noise_sd": np.inf},
    "noise_sd and noise_var were given together": {"noise_var": 1},
    "y holds complex numbers": {"y": Y + 0j},
    "y must hold real numbers.* in row 1 .*'3'": {"y": with_entry(Y, 1, "3")},
    "X holds dates": {"X": np.arange(4).astype("datetime64[D]")},
    "names a column, which needs a model with a formula": {"noise_sd": "sd"},
    "do not identify the coefficients 'x1', 'x2':": {"X": np.column_stack([X, X[:, 1] * 0.1])},
    "do not identify the coefficients 'x2':": {"X": np.column_stack([X, np.zeros(4)])},
    "do not identify the coefficients": {"X": np.random.default_rng(0).normal(size=(4, 6))},
    "do not identify the coefficients 'x0', 'x2':": {"X": np.column_stack([X, X[:, 0] * 0.1]), "form": "dual"},
    "do not identify the coefficients 'x1':": {"X": X * [1, 0], "form": "dual"},
    "form must be one of": {"form": "kernel"},
    "method must be one of": {"method": "map"},
    "missing must be one of": {"missing": "ignore"},
    "rng must be": {"rng": "one"},
    "nothing is learned per group": {"noise_group": list("aabb")},
    "nothing is learned for it": {"noise_covariates": Y},
}


@pytest.mark.parametrize(("message", "change"), BAD_FITS.items(), ids=range(len(BAD_FITS)))
def test_bad_data(message, change):
    with pytest.raises(bw.InputError, match=message):
        bw.Model().fit(**{"X": X, "y": Y, "noise_sd": SD, **change})


BAD_MODELS = {
    "prior_precision and prior_sd were given together": {"prior_precision": 1, "prior_sd": 1},
    "prior_precision is negative at positions 1": {"prior_precision": [1, -1]},
    "prior_sd is zero or negative": {"prior_sd": 0},
    "prior_mean is NaN": {"prior_mean": np.nan},
    "prior_cov must be a matrix": {"prior_cov": [1, 2]},
    "prior_cov is not positive definite": {"prior_cov": [[1, 2], [2, 1]]},
    "prior_sd is for 3 coefficients, but the model has 2": {"prior_sd": [1, 1, 1]},
    "prior_sd names 'x7'.*'x0', 'x1'": {"prior_sd": {"x7": 1}},
    "support on negative values": {"prior_sd": bw.Normal(0, 1)},
    "prior_mean cannot be learned": {"prior_mean": bw.Normal(0, 1)},
    "was given the class Auto": {"prior_sd": bw.Auto},
    "noise must be a bw.Noise": {"noise": 0.1},
    "basis must be a callable": {"basis": 3},
    "takes one input, but X has 2 columns": {"basis": bw.basis.Polynomial(2)},
    "basis makes NaN or infinity from X in row 0": {"basis": np.log},
    "basis returned shape": {"basis": lambda x: x[:2]},
    "no linear part": {"kernel": bw.kernels.RBF(1), "prior_sd": 1},
}


@pytest.mark.parametrize(("message", "arguments"), BAD_MODELS.items(), ids=range(len(BAD_MODELS)))
def test_bad_models(message, arguments):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(**arguments).fit(X, Y, noise_sd=SD)


def test_bad_uses_of_a_posterior():
    post = bw.Model().fit(X, Y, noise_sd=SD)
    for message, use in {
        "need their own noise": lambda: post.predict_observed(X),
        "X has 1 columns, but the fit had 2": lambda: post.predict([1, 2]),
        "missing values": lambda: post.predict([[1, np.nan]]),
        "The fit had no noise_group": lambda: post.predict_observed(X, noise_sd=1, noise_group=list("aabb")),
        "flat on 'x0', 'x1'.*prior_sd": lambda: post.log_evidence,
        "prob must lie between": lambda: post.summary(95),
    }.items():
        with pytest.raises(bw.InputError, match=message):
            use()
    for thing, name in ((post, "model"), (post, "coef"), (post.model, "prior_sd")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(thing, name, None)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.tolist(),
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.uint8),
        lambda a: pd.DataFrame(a, index=list("dcba")).squeeze().astype("Int64"),
        lambda a: pl.DataFrame(a) if a.ndim == 2 else pl.Series(a),
    ],
)
def test_containers(convert):
    coef = bw.Model().fit(convert(X), convert(Y), noise_sd=convert(SD)).coef
    assert coef.mean.dtype == np.float64
    assert_allclose(coef.mean, np.polyfit(X[:, 1], Y, 1, w=1 / SD)[::-1], rtol=1e-13)


def test_frames_are_matched_by_column_name():
    frame = pd.DataFrame(X, columns=["one", "dose"])
    post = bw.Model().fit(frame, Y, noise_sd=SD)
    assert post.coef_names == ["one", "dose"]
    assert_allclose(post.predict(frame[["dose", "one"]]).mean, X @ post.coef.mean)
    with pytest.raises(bw.InputError, match="lacks the columns 'dose'"):
        post.predict(frame.rename(columns={"dose": "Dose"}))


@pytest.mark.parametrize(
    "change",
    [
        {"y": with_entry(Y, 1, np.nan), "missing": "drop"},
        {"X": np.ma.array(X, mask=[[0, 0], [0, 1], [0, 0], [0, 0]]), "missing": "drop"},
        {"noise_sd": with_entry(SD, 1, np.inf)},
        {"noise_sd": None, "noise_precision": with_entry(SD**-2.0, 1, 0.0), "y": with_entry(Y, 1, np.nan)},
        {"noise_sd": None, "noise_precision": np.diag(with_entry(SD**-2.0, 1, 0.0))},
    ],
)
def test_a_row_left_out_leaves_everything(change):
    model, kept = bw.Model(prior_sd=[5, 5]), [0, 2, 3]
    post, expected = (
        model.fit(**{"X": X, "y": Y, "noise_sd": SD, **change}),
        model.fit(X[kept], Y[kept], noise_sd=SD[kept]),
    )
    assert (post.n_rows, list(post.rows)) == (3, kept)
    assert_allclose(post.log_evidence, expected.log_evidence)
    assert_allclose(post.leverage, expected.leverage)
    assert ("1 dropped for missing values" if "missing" in change else "1 with zero precision") in str(post)


def test_dropping_a_correlated_row_marginalises_it():
    covariance, kept = random_covariance(np.random.default_rng(0), 4), [0, 2, 3]
    expected = bw.Model().fit(X[kept], Y[kept], noise_cov=covariance[np.ix_(kept, kept)]).coef.cov
    for noise in ({"noise_cov": covariance}, {"noise_precision": np.linalg.inv(covariance)}):
        assert_allclose(bw.Model().fit(X, with_entry(Y, 1, np.nan), missing="drop", **noise).coef.cov, expected)


def test_bases():
    x = np.array([0.0, 0.5, 2.0])
    assert_allclose(bw.basis.Polynomial(2)(x), np.vander(x, 3, increasing=True))
    assert_allclose(bw.basis.Gaussian([0, 1], 2)(x), np.exp(-((x[:, None] - [0, 1]) ** 2) / 8))
    waves = [np.ones(3), np.sin(x), np.cos(x), np.sin(2 * x), np.cos(2 * x)]
    assert_allclose(bw.basis.Fourier(2 * np.pi, 2)(x), np.column_stack(waves), atol=1e-15)
    post = bw.Model(basis=lambda x: np.column_stack([np.ones_like(x), x])).fit(X[:, 1], Y, noise_sd=SD)
    assert_allclose(post.predict(3.0).mean, np.polyval(np.polyfit(X[:, 1], Y, 1, w=1 / SD), [3.0]))


def test_a_posterior_pickles():
    post = bw.Model(prior_sd={"x1": 2}, noise=bw.Noise(scale=bw.Auto())).fit(X, Y, noise_sd=SD)
    assert str(pickle.loads(pickle.dumps(post))) == str(post)
