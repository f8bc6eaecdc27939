"""The scikit-learn estimator."""

import pickle
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_wreg as bw
from bayes_wreg.sklearn import BayesianWeightedRegressor as Regressor


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X, weight = rng.standard_normal((90, 3)) + 1, rng.uniform(0.5, 4, 90)
    return X, 5 + X @ [1, -2, 0.5] + 2 * rng.standard_normal(90) / np.sqrt(weight), weight


def expected_failures(estimator):
    reason = "A precision is not a count of repeated rows: the two give different estimates of the noise."
    return {"check_sample_weight_equivalence_on_dense_data": reason} if estimator.noise else {}


# The checks' own data are fitted exactly, or lie far from any prior.
@pytest.mark.filterwarnings("ignore:The prior and the data conflict:bayes_wreg.FitWarning")
@parametrize_with_checks(
    [Regressor(), Regressor(noise=bw.Noise(scale=bw.LogNormal(0, 1)))], expected_failed_checks=expected_failures
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("alpha", "n_rows"), [(0.0, 90), (3.0, 90), (1e4, 90), (3.0, 2)])
def test_the_mean_is_ridge(data, alpha, n_rows, weighted, fit_intercept):
    X, y, weight = (values[:n_rows] for values in data)
    ours, ridge = (
        kind(alpha, fit_intercept=fit_intercept).fit(X, y, weight if weighted else None) for kind in (Regressor, Ridge)
    )
    assert_allclose([*ours.coef_, ours.intercept_], [*ridge.coef_, ridge.intercept_], rtol=1e-10)
    assert_allclose(ours.predict(X), ridge.predict(X), rtol=1e-10)


@pytest.mark.parametrize(
    ("prior", "H"),
    [
        (2, np.diag([0, 2, 2, 2])),
        ([1, 0, 3], np.diag([0, 1, 0, 3])),
        ({"x1": 4}, np.diag([0, 0, 4, 0])),
        (np.eye(3) + 1, np.pad(np.eye(3) + 1, (1, 0))),
        (None, np.zeros((4, 4))),
    ],
)
def test_the_sd_is_the_curves_with_the_intercept(data, prior, H):
    X, y, weight = data
    design = np.column_stack([np.ones(90), X])
    cov = np.linalg.inv(design.T * weight @ design + H)
    mean, sd = Regressor(prior).fit(X, y, weight).predict(X, return_std=True)
    assert_allclose(mean, design @ cov @ design.T @ (weight * y), rtol=1e-10)
    assert_allclose(sd**2, np.diagonal(design @ cov @ design.T), rtol=1e-10)


def test_an_sd_needs_a_noise(data):
    X, y, weight = data
    for fitted in (Regressor().fit(X, y), Regressor().fit(X, y).partial_fit(X, y, weight)):
        with pytest.raises(bw.InputError, match="sample_weight"):
            fitted.predict(X, return_std=True)


def test_learned_prior_and_noise(data):
    X, y, _ = data
    arguments = {"prior_precision": bw.Gamma(2, 1), "noise": bw.Noise(scale=bw.Auto())}
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    expected = bw.Model("y ~ a + b + c", **arguments).fit(table.assign(y=y)).predict(table)
    fitted = Regressor(**arguments).fit(X, y)
    assert set(fitted.posterior_.hyper) == {"prior_precision", "scale"}
    assert_allclose(fitted.predict(X, return_std=True), (expected.mean, expected.sd), rtol=1e-9)


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (["y", "mass (kg)", "class"],) * 2,
        (["Intercept", "a", "b"], ["x0", "x1", "x2"]),
        (["a`", "", "b"],) * 2,
    ],
)
def test_feature_names_reach_the_posterior(data, columns, names):
    X, y, weight = data
    fitted = Regressor().fit(pd.DataFrame(X, columns=columns), y, weight)
    assert fitted.posterior_.coef_names == ["Intercept", *names]
    assert_allclose(fitted.coef_, Ridge().fit(X, y, weight).coef_, rtol=1e-10)


def test_search_over_a_pipeline_with_routed_weights(data):
    X, y, weight = data
    scores = []
    with sklearn.config_context(enable_metadata_routing=True):
        for estimator, name in ((Regressor(), "bayesianweightedregressor__prior_precision"), (Ridge(), "ridge__alpha")):
            estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            if isinstance(estimator, Regressor):
                estimator.set_predict_request(return_std=True)
            search = GridSearchCV(make_pipeline(PolynomialFeatures(2), estimator), {name: [0.1, 10, 1000]}, cv=3)
            scores.append(search.fit(X, y, sample_weight=weight).cv_results_["mean_test_score"])
            if isinstance(estimator, Regressor):
                assert (search.best_estimator_.predict(X, return_std=True)[1] > 0).all()
    assert_allclose(*scores, rtol=1e-9)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"prior_precision": bw.Gamma(2, 1)},
        {"noise": bw.Noise(scale=bw.LogFlat())},
        {"noise": bw.Noise(extra_sd=bw.HalfNormal(3))},
    ],
)
def test_partial_fit_equals_fit(data, arguments):
    X, y, weight = data
    pieces = Regressor(**arguments)
    for rows in np.split(np.arange(90), [30, 31]):
        pieces.partial_fit(X[rows], y[rows], weight[rows])
    whole = Regressor(**arguments).fit(X, y, weight)
    assert_allclose(pieces.predict(X, return_std=True), whole.predict(X, return_std=True), rtol=1e-6)
    assert pieces.fit(X[:20], y[:20]).posterior_.n_rows == 20


@pytest.mark.parametrize("noise", [None, bw.Noise(scale=bw.Auto())])
def test_partial_fit_keeps_no_rows(data, noise):
    X, y, weight = (np.concatenate([values] * 100) for values in data)
    fitted = Regressor(noise=noise)
    sizes = [len(pickle.dumps(fitted.partial_fit(X, y, weight))) for _ in range(4)]
    assert fitted.posterior_.n_rows == 4 * len(y)
    assert sizes[1] < X.nbytes
    assert sizes[3] - sizes[1] < len(y), "less than a byte for each row of a batch"


def test_a_refused_batch_changes_nothing(data):
    X, y, weight = data
    fitted = Regressor().partial_fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        fitted.partial_fit(X, y, -weight)
    assert fitted.posterior_.n_rows == 90


def test_a_batch_without_weight_changes_nothing(data):
    X, y, weight = data
    pieces = Regressor().partial_fit(X, y, 0 * weight)
    assert vars(pieces) == vars(Regressor())
    before = pieces.partial_fit(X, y, weight).posterior_
    assert pieces.partial_fit(X, y + 100, 0 * weight).posterior_ is before
    assert_allclose(pieces.coef_, Ridge().fit(X, y, weight).coef_, rtol=1e-10)
    with pytest.raises(ValueError, match="features"):
        pieces.partial_fit(X[:, :2], y, 0 * weight)


@pytest.mark.parametrize(
    ("weight", "message", "rows"),
    [([1, -1, 1], "negative", [1]), ([0, 0, 0], "zero in every row", []), ([1, 1], "one weight per row", [])],
)
def test_bad_weights(weight, message, rows):
    with pytest.raises(bw.InputError, match=message) as caught:
        Regressor().fit([[0], [1], [2]], [1, 2, 4], weight)
    assert (caught.value.argument, caught.value.rows) == ("sample_weight", rows)


def test_one_weight_stands_for_all(data):
    X, y, _ = data
    assert_allclose(Regressor().fit(X, y, 0.01).coef_, Ridge(100).fit(X, y).coef_, rtol=1e-10)


def test_the_seed_fixes_the_draws(data):
    X, y, weight = data
    first, again, other = (
        Regressor(noise=bw.Noise(dof=4), random_state=state).fit(X, y, weight).coef_
        for state in (np.random.RandomState(1), np.random.RandomState(1), 2)
    )
    assert_array_equal(first, again)
    assert (first != other).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior_precision": -1}, "prior_precision is negative"),
        ({"prior_precision": [1, 1, 1, 1]}, "X has 3 features"),
        ({"noise": 0.5}, "noise must be a bw.Noise"),
        ({"fit_intercept": "no"}, "fit_intercept"),
    ],
)
def test_bad_parameters(data, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        Regressor(**arguments).fit(*data)


def test_without_scikit_learn_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[sklearn\]"'):
        runpy.run_path(bw.sklearn.__file__)


@pytest.mark.filterwarnings("error::bayes_wreg.FitWarning")
def test_only_stated_weights_are_tested_by_chi2():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 2)), rng.normal(0, 10, 30)
    estimator = bw.sklearn.BayesianWeightedRegressor()
    assert estimator.fit(X, y).partial_fit(X, y).posterior_.warnings == []
    with pytest.warns(bw.FitWarning, match="scatter more"):
        estimator.fit(X, y, sample_weight=np.ones(30))
