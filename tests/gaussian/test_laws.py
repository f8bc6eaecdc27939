"""Laws of the closed form, on seeded random problems."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import Ridge

import bayes_wreg as bw
from tests.oracle import random_covariance


@st.composite
def problems(draw):
    n, d = draw(st.integers(1, 9)), draw(st.integers(1, 9))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    G = random_covariance(rng, n) if draw(st.booleans()) else rng.uniform(0.1, 10, n)
    H = random_covariance(rng, d) if draw(st.booleans()) else rng.uniform(0.1, 10, d)
    return rng.normal(size=(n, d)), rng.normal(size=n), G, H, rng.normal(size=d)


def fit(X, y, G, H, m0, **options):
    return bw.Model(prior_precision=H, prior_mean=m0).fit(X, y, noise_precision=G, **options)


def dense(matrix):
    return matrix if matrix.ndim == 2 else np.diag(matrix)


def results(post, X):
    curve = post.predict(X + 1)
    per_row = [post.dual_coef, post.leverage, post.hat_matrix(), post.loo().elpd_i.values, post.goodness_of_fit().chi2]
    return [post.coef.mean, post.coef.sd, post.coef.cov, curve.mean, curve.sd, curve.cov, *per_row]


@given(problems())
def test_primal_equals_dual(problem):
    primal, dual = fit(*problem, form="primal"), fit(*problem, form="dual")
    assert (primal.form, dual.form) == ("primal", "dual")
    for one, other in zip(results(primal, problem[0]), results(dual, problem[0]), strict=True):
        assert_allclose(one, other, rtol=1e-9, atol=1e-11)
    assert_allclose(primal.log_evidence, dual.log_evidence, rtol=1e-9, atol=1e-11)


@given(problems(), st.integers(1, 9))
def test_primal_equals_dual_with_flat_coefficients(problem, n_flat):
    X, y, G, H, m0 = problem
    assume(n_flat + 1 < len(y))
    is_proper = np.arange(X.shape[1]) >= n_flat
    H = H * (np.outer(is_proper, is_proper) if H.ndim == 2 else is_proper)
    primal, dual = fit(X, y, G, H, m0, form="primal"), fit(X, y, G, H, m0, form="dual")
    assert (primal.form, dual.form) == ("primal", "dual")
    for one, other in zip(results(primal, X), results(dual, X), strict=True):
        assert_allclose(one, other, rtol=1e-10, atol=1e-11)
    assert_allclose(primal._fit.central.log_marginal, dual._fit.central.log_marginal, rtol=1e-10)


def test_ridge_with_a_flat_intercept_in_the_dual():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": 2000 + np.arange(12.0), "y": rng.normal(1e3, 1, 12), "alone": np.arange(12) == 3})
    post = bw.Model("y ~ x", prior_precision=10).fit(table, noise_sd=0.5, form="dual")
    ridge = Ridge(alpha=10).fit(table[["x"]], table["y"], sample_weight=np.full(12, 4.0))
    assert_allclose(post.coef.mean, [ridge.intercept_, *ridge.coef_], rtol=1e-10)

    whitened = np.linalg.solve(np.linalg.cholesky(post.coef.cov), (post.coef.sample(20_000, rng=1) - post.coef.mean).T)
    assert_allclose(whitened @ whitened.T / 20_000, np.eye(2), atol=0.04)

    # A row that alone fixes a flat coefficient cannot be predicted from the others, in either form.
    model = bw.Model("y ~ x + alone", prior_sd={"x": 1})
    for form in ("primal", "dual"):
        _, variance = model.fit(table, noise_sd=0.5, form=form)._fit.central.leave_one_out()
        assert np.array_equal(np.isinf(variance), table["alone"])


def test_a_wide_model_with_a_flat_intercept_takes_the_dual():
    rng = np.random.default_rng(0)
    X, y = np.column_stack([np.ones(6), rng.normal(size=(6, 150))]), rng.normal(size=6)
    model = bw.Model(prior_precision=np.r_[0, np.ones(150)])
    post, primal = model.fit(X, y, noise_sd=1), model.fit(X, y, noise_sd=1, form="primal")
    assert post.form == "dual"
    assert_allclose([post.coef.mean, post.coef.sd], [primal.coef.mean, primal.coef.sd], rtol=1e-10, atol=1e-13)


@given(problems())
def test_against_the_dense_formulas(problem):
    X, y, G, H, m0 = problem
    post, G, H = fit(*problem), dense(G), dense(H)
    K = X @ np.linalg.solve(H, X.T)
    C = K + np.linalg.inv(G)
    assert post.form == ("dual" if X.shape[1] > len(X) else "primal")
    assert_allclose(X.T @ G @ (y - X @ post.coef.mean) - H @ (post.coef.mean - m0), 0, atol=1e-11)
    assert_allclose(post.log_evidence, stats.multivariate_normal(X @ m0, C).logpdf(y), rtol=1e-10)
    assert_allclose(post.hat_matrix(), K @ np.linalg.inv(C), atol=1e-10)
    assert_allclose(post.effective_dof, np.trace(K @ np.linalg.inv(C)), rtol=1e-10)
    assert_allclose(post.dual_coef, np.linalg.solve(C, y - X @ m0), atol=1e-10)


@given(problems(), st.sampled_from(["primal", "dual"]), st.integers(-40, 40))
def test_order_of_rows_and_units_change_nothing(problem, form, power):
    X, y, G, H, m0 = problem
    rng = np.random.default_rng(len(y))
    order, units, c = rng.permutation(len(y)), 10.0 ** rng.integers(-9, 9, len(m0)), 10.0**power
    G2 = (G[np.ix_(order, order)] if G.ndim == 2 else G[order]) / c**2
    H2 = H * (np.outer(units, units) if H.ndim == 2 else units**2) / c**2
    post, other = fit(*problem, form=form), fit(X[order] * units, c * y[order], G2, H2, c * m0 / units, form=form)
    assert_allclose(other.coef.mean * units / c, post.coef.mean, rtol=1e-9, atol=1e-11)
    assert_allclose(other.coef.sd * units / c, post.coef.sd, rtol=1e-9)
    assert_allclose(other.log_evidence + len(y) * np.log(c), post.log_evidence, atol=1e-9)


@pytest.mark.parametrize("shape", [(8, 3), (3, 8)])
def test_intervals_cover_truths_drawn_from_the_prior(shape):
    rng, covered = np.random.default_rng(0), []
    model = bw.Model(prior_sd=np.full(shape[1], 2.0), prior_mean=1.0)
    for _ in range(1000):
        X, w, sd = rng.normal(size=shape), rng.normal(1, 2, shape[1]), rng.uniform(0.1, 3, shape[0])
        post = model.fit(X, X @ w + sd * rng.normal(size=shape[0]), noise_sd=sd)
        x = rng.normal(size=(1, shape[1]))
        (low, high), (new_low, new_high) = post.coef.interval()[0], post.predict_observed(x, noise_sd=2).interval()[0]
        covered.append([low < w[0] < high, new_low < (x @ w)[0] + 2 * rng.normal() < new_high])
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=3.3 * np.sqrt(0.95 * 0.05 / 1000))


@pytest.mark.parametrize("form", ["primal", "dual"])
def test_draws_have_the_stated_moments(form):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(4, 3))
    post = fit(X, rng.normal(size=4), random_covariance(rng, 4), random_covariance(rng, 3), np.ones(3), form=form)
    for part in (post.coef, post.predict(X), post.predict_observed(X, noise_cov=random_covariance(rng, 4))):
        draws = part.sample(40_000, rng=2)
        assert_allclose((draws.mean(axis=0) - part.mean) / part.sd, 0, atol=0.02)
        assert_allclose((np.cov(draws.T) - part.cov) / np.outer(part.sd, part.sd), 0, atol=0.03)
        assert np.array_equal(part.sample(3, rng=5), part.sample(3, rng=np.random.default_rng(5)))


def test_every_spelling_gives_one_answer():
    rng = np.random.default_rng(3)
    X, y, sd, tau = rng.normal(size=(6, 2)), rng.normal(size=6), rng.uniform(0.5, 2, 6), np.array([2.0, 2.0])
    noises = [
        {"noise_sd": sd},
        {"noise_var": sd**2},
        {"noise_precision": sd**-2},
        {"noise_precision": np.diag(sd**-2)},
        {"noise_cov": np.diag(sd**2)},
    ]
    priors = [
        {"prior_sd": 2},
        {"prior_sd": tau},
        {"prior_sd": {"x0": 2, "x1": 2}},
        {"prior_precision": 0.25},
        {"prior_precision": np.diag(tau**-2)},
        {"prior_cov": np.diag(tau**2)},
    ]
    evidence = stats.multivariate_normal(cov=4 * X @ X.T + np.diag(sd**2)).logpdf(y)
    for noise in noises:
        for prior in priors:
            assert_allclose(bw.Model(**prior).fit(X, y, **noise).log_evidence, evidence, rtol=1e-12)
    flat = np.linalg.lstsq(X / sd[:, None], y / sd)[0]
    for prior in ({}, {"prior_precision": 0}, {"prior_sd": np.inf}, {"prior_precision": np.zeros((2, 2))}):
        assert_allclose(bw.Model(**prior).fit(X, y, noise_sd=sd).coef.mean, flat, rtol=1e-12)


def test_worked_examples():
    coef = bw.Model().fit(np.ones(3), [1, 2, 4], noise_sd=[1, 1, 0.5]).coef
    assert_allclose([coef.mean[0], coef.sd[0]], [19 / 6, 6**-0.5], rtol=1e-14)
    coef = bw.Model(prior_precision=1).fit([[1, 0, 0], [0, 1, 0]], [1, 2], noise_precision=1).coef
    assert_allclose(coef.mean, [0.5, 1, 0], atol=1e-15)
    assert_allclose(coef.cov, np.diag([0.5, 0.5, 1]), atol=1e-15)


def test_known_noise_references(shared):
    folder, compared = shared / "references", 0
    for file in folder.glob("*.json"):
        table = pd.read_csv(file.with_suffix(".csv"))
        for case in json.loads(file.read_text())["fits"]:
            if case["kind"] != "known_noise":
                continue
            terms = [term.strip() for term in case["formula"].split("~")[1].split("+")]
            ones = [] if "0" in terms else [np.ones(len(table))]
            X = np.column_stack(ones + [table[term] for term in terms if term not in ("0", "1")])
            if case["noise_cov"]:
                noise = {"noise_cov": np.loadtxt(folder / case["noise_cov"], delimiter=",")}
            else:
                noise = {"noise_sd": table[case["noise_sd"]]}
            post, expected = bw.Model().fit(X, table["y"], **noise), case["expected"]
            assert_allclose(post.coef.mean, expected["coef"], rtol=1e-8)
            assert_allclose(post.coef.sd, expected["coef_sd"], rtol=1e-8)
            assert_allclose(post.goodness_of_fit().chi2, expected["chi2"], rtol=1e-8)
            assert post.goodness_of_fit().dof == expected["dof"]
            compared += 1
    assert compared == 6


@pytest.mark.parametrize("form", ["primal", "dual"])
def test_a_scalar_prior_that_overrules_the_data_warns(shared, form):
    table = pd.read_csv(shared / "references" / "hogg2010_clean.csv")
    line, data = bw.basis.Polynomial(1), (table["x"], table["y"])
    with pytest.warns(bw.FitWarning, match=r"overrules the data.*± 18") as caught:
        bw.Model(basis=line, prior_precision=0.1).fit(*data, noise_sd=table["sd"], form=form)
    assert caught[0].filename == __file__
    bw.Model(basis=line, prior_precision=[0.1, 0.1]).fit(*data, noise_sd=table["sd"], form=form)


def test_the_two_crews_do_not_warn():
    data, model = bw.datasets.two_crews(), bw.Model(basis=bw.basis.Polynomial(5), prior_precision=0.1)
    for precision in (data["sd"] ** -2, 1 / data["sd"], 1, 1.0 * (data["sd"] < 1)):
        assert np.isfinite(model.fit(data["x"], data["y"], noise_precision=precision).log_evidence)


@pytest.mark.filterwarnings("ignore:The scalar prior overrules")
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x + z"])
def test_draws_of_the_dual_under_a_vastly_wider_prior(formula):
    x, z, noise = np.random.default_rng(0).normal(size=(3, 12))
    table = pd.DataFrame({"x": 1e12 * x, "z": z, "y": 1e-9 * (2 * x + z + noise)})
    primal, dual = (bw.Model(formula, prior_sd=0.3).fit(table, noise_sd=1e-9, form=form) for form in ("primal", "dual"))
    for exact, drawn in [(primal.coef, dual.coef), (primal.predict(table), dual.predict(table))]:
        scores = (drawn.sample(10_000, rng=0) - exact.mean) / exact.sd
        assert_allclose(scores.T @ scores / 10_000, exact.cov / np.outer(exact.sd, exact.sd), atol=0.06)
