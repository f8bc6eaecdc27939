"""A kernel with `by`, in each of its structures, against dense algebra and against nlme."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from bayes_wreg._solvers import plan
from bayes_wreg.kernels import RBF, Linear, Matern12, Matern32

RNG = np.random.default_rng(0)
SIZES = [1, 2, 5, 5, 9, 18]
TABLE = pd.DataFrame({"who": np.repeat(list("abcdef"), SIZES), "t": RNG.uniform(0, 5, 40), "y": RNG.normal(size=40)})
TABLE = TABLE.assign(site=RNG.choice(list("pq"), 40), sd=RNG.uniform(0.3, 0.8, 40)).sample(frac=1, random_state=0)
NEW = pd.DataFrame({"who": list("affxxy"), "t": [1.0, 2, TABLE["t"].iloc[0], 2.5, 3, 3], "site": list("pqpqpq")})


def same(column, A, B):
    return A[column].to_numpy()[:, None] == B[column].to_numpy()


def gaps(A, B):
    return np.abs(A["t"].to_numpy()[:, None] - B["t"].to_numpy())


def rough(A, B):
    return 0.8**2 * np.exp(-gaps(A, B) / 2) * same("who", A, B)


def smoother(A, B):
    r = 3**0.5 * gaps(A, B)
    return 0.5**2 * (1 + r) * np.exp(-r) * same("who", A, B)


def by_who(kind, *arguments):
    return kind(*arguments, columns="t", by="who")


TERMS = {
    "none": ("", lambda A, B: 0.0),
    "within": (" + (1 | who)", lambda A, B: 0.36 * same("who", A, B)),
    "nested": (" + (1 | who/site)", lambda A, B: 0.36 * same("who", A, B) * (1 + same("site", A, B))),
    "slopes": (" + (t || who)", lambda A, B: 0.36 * same("who", A, B) * (1 + np.outer(A["t"], B["t"]))),
    "crossed": (" + (1 | site)", lambda A, B: 0.36 * same("site", A, B)),
}
KERNELS = {
    "one": (by_who(Matern12, 2, 0.8), rough),
    "sum": (
        by_who(Matern12, 2, 0.8) + Linear(0.1, columns="t") + by_who(Matern32, 1, 0.5),
        lambda A, B: rough(A, B) + 0.01 * np.outer(A["t"], B["t"]) + smoother(A, B),
    ),
    "product": (
        by_who(Matern12, 2, 0.8) * RBF(3, columns="t") + by_who(Linear, 0.1),
        lambda A, B: rough(A, B) * np.exp(-(gaps(A, B) ** 2) / 18) + 0.01 * np.outer(A.t, B.t) * same("who", A, B),
    ),
}


@pytest.fixture(params=["DenseKernel", "ByLevel", "Series"])
def structure(request, monkeypatch):
    """Makes the plan choose this structure wherever it can."""
    if request.param != "DenseKernel":
        monkeypatch.setattr(plan, "MOST_DENSE", 0)
        monkeypatch.setattr(plan, "MOST_DENSE_LEARNED", 0)
        monkeypatch.setattr(plan, "_FILTER_WORK", np.inf if request.param == "ByLevel" else -np.inf)
    return request.param


def whole(*parts):
    return lambda A, B: 4 + 4 * np.outer(A["t"], B["t"]) + sum(part(A, B) for part in parts)


def conditional(part, covariance, rows, noise):
    weights = np.linalg.solve(covariance(TABLE, TABLE) + np.diag(noise), part(TABLE, rows))
    return weights.T @ TABLE["y"], part(rows, rows) - weights.T @ part(TABLE, rows)


def assert_is(distribution, mean, covariance):
    assert_allclose(distribution.mean, mean, atol=1e-9)
    assert_allclose(distribution.sd, covariance.diagonal() ** 0.5, atol=1e-9)
    assert_allclose(distribution.cov, covariance, atol=1e-9)


def fitted(terms, kernel, **arguments):
    group_sd = {"group_sd": 0.6} if terms else {}
    return bw.Model(f"y ~ t{terms}", prior_sd=[2, 2], kernel=kernel, **group_sd).fit(TABLE, **arguments)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fit_is_the_dense_gaussian(structure, terms, kernel):
    post = fitted(TERMS[terms][0], KERNELS[kernel][0], noise_sd="sd")
    chosen = "ByLevel" if (structure, kernel) == ("Series", "product") else structure
    assert type(post._fit.solver.structure).__name__ == chosen

    covariance = whole(TERMS[terms][1], KERNELS[kernel][1])
    noise = TABLE["sd"].to_numpy() ** 2
    C = covariance(TABLE, TABLE) + np.diag(noise)
    assert_allclose(post.log_evidence, stats.multivariate_normal(cov=C).logpdf(TABLE["y"]), rtol=1e-10)
    assert_allclose(post.leverage, 1 - noise * np.linalg.inv(C).diagonal(), atol=1e-10)

    mean, expected = conditional(covariance, covariance, NEW, noise)
    curve = post.predict(NEW, new_levels=True)
    assert_is(curve, mean, expected)
    scores = np.linalg.solve(np.linalg.cholesky(expected), (curve.sample(4000, rng=0) - mean).T)
    assert_allclose(scores @ scores.T / 4000, np.eye(len(NEW)), atol=0.1)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_its_summands_the_population_and_the_effects(structure):
    text, of_effects = TERMS["within"]
    post = fitted(text, KERNELS["sum"][0], noise_sd="sd")
    covariance = whole(of_effects, KERNELS["sum"][1])
    noise = TABLE["sd"] ** 2
    rows = NEW.iloc[:3]

    parts = post.components(rows)
    assert list(parts) == ["Intercept", "t", "(1 | who)", "kernel.0", "kernel.1", "kernel.2"]
    for name, part in {"(1 | who)": of_effects, "kernel.0": rough, "kernel.2": smoother}.items():
        assert_is(parts[name], *conditional(part, covariance, rows, noise))
    population = whole(lambda A, B: 0.01 * np.outer(A["t"], B["t"]))
    assert_is(post.predict(rows[["t"]], effects=False), *conditional(population, covariance, rows, noise))
    levels = pd.DataFrame({"who": list("abcdef")})
    assert_allclose(
        post.effects["who"].sd.ravel() ** 2, conditional(of_effects, covariance, levels, noise)[1].diagonal()
    )
    assert_is(post.predict({"t": [2.5, 3]}, new_levels=True), *conditional(covariance, covariance, NEW[3:5], noise))


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize(
    "terms", [pytest.param(" + (t | who)", marks=pytest.mark.slow), " + (1 | who/site)", " + (1 | site)"]
)
def test_the_gradient_is_that_of_differences(structure, terms):
    prior = bw.LogNormal(-0.5, 0.3)
    kernel = by_who(Matern32, prior, prior) + Linear(prior, columns="t")
    model = bw.Model(f"y ~ 1{terms}", kernel=kernel, group_sd=prior, noise=bw.Noise(scale=prior))
    fit = model.fit(TABLE, noise_sd="sd", method="optimize")._fit
    point = 0.8 * fit.learned.centre
    steps = 1e-6 * np.eye(len(point))
    differences = (fit.solver.log_marginal(point + steps) - fit.solver.log_marginal(point - steps)) / 2e-6
    assert_allclose(fit.solver.gradient(point[None])[1][0], differences, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_rows_without_noise_are_passed_through(structure):
    post = fitted("", by_who(Matern12, 2, 0.8), noise_sd=0)
    C = whole(rough)(TABLE, TABLE)
    assert_allclose(post.log_evidence, stats.multivariate_normal(cov=C).logpdf(TABLE["y"]), rtol=1e-9)
    assert_is(post.predict(NEW[:2]), *conditional(whole(rough), whole(rough), NEW[:2], np.zeros(40)))
    assert_allclose(post.predict(TABLE).mean, TABLE["y"], atol=1e-9)
    assert_allclose(post.predict(TABLE).sd, 0, atol=1e-7)


def test_reml_agrees_with_nlme(shared):
    table = pd.read_csv(shared / "combined" / "ovary.csv")
    fits = json.loads((shared / "combined" / "ovary.json").read_text())["fits"]
    for expected in (fit for fit in fits if fit["kind"] == "serial"):
        kernel = Matern12(bw.Auto(), bw.Auto(), columns=expected["time"], by=expected["subject"])
        noise_sd = None if expected["scale"] else 0
        post = bw.Model(expected["formula"], kernel=kernel).fit(table, noise_sd=noise_sd, method="reml")
        assert_allclose([post.coef.mean, post.coef.sd], [expected["coef"], expected["coef_sd"]], rtol=1e-3)
        for name, key in [("kernel.lengthscale", "lengthscale"), ("kernel.amplitude", "amplitude"), ("scale", "scale")]:
            assert_allclose(post.hyper[name].mean if expected[key] else 0, expected[key], rtol=1e-3)
        assert_allclose(post.hyper["group_sd.Mare"].mean, expected["group_sd"], rtol=1e-3)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_arrays_and_a_saved_fit_give_the_same(tmp_path):
    X = np.column_stack([TABLE["who"].map(ord), TABLE["t"]])
    kernel = Matern12(2, 0.8, by=0)
    assert_allclose(kernel(X), rough(TABLE, TABLE))
    on_arrays = bw.Model(kernel=kernel).fit(X, TABLE["y"].to_numpy(), noise_sd=1)
    post = bw.Model("y ~ 0", kernel=by_who(Matern12, 2, 0.8)).fit(TABLE, noise_sd=1)
    for fit, rows in ((on_arrays, X), (post, TABLE)):
        fit.save(tmp_path / "fit.nc")
        assert_is(bw.load(tmp_path / "fit.nc").predict(rows), *conditional(rough, rough, TABLE, np.ones(40)))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: fitted("", by_who(Matern12, 2), noise_sd=1).predict(NEW), "'x', 'y' in rows 3, 4, 5.*new_levels"),
        (lambda: fitted("", by_who(Matern12, 2), noise_sd=1).predict({"t": [1], "Who": "a"}, new_levels=True), "Who"),
        (lambda: fitted("", Matern12(2, columns="t", by="nobody"), noise_sd=1), "nobody"),
        (lambda: Matern12(2, columns="t", by="t"), "also among"),
        (lambda: Matern12(2, columns="t", by=["who", "site"]), "one column"),
        (lambda: fitted("", by_who(Linear, 1), noise_sd=0), "cannot pass through"),
        (lambda: fitted("", by_who(Matern12, 2), noise_sd=0, below=TABLE["y"] < -1), "limits cannot take"),
        (lambda: bw.Model(kernel=Matern12(1)).fit([0, 1, 1], [1, 2, 3], noise_sd=0), "rows 1, 2.*repeat"),
    ],
)
def test_what_cannot_work_is_refused(ask, message):
    with pytest.raises(bw.InputError, match=message):
        ask()


@pytest.mark.slow
def test_pymc_refuses_rows_without_noise_for_its_own_reason():
    with pytest.raises(bw.InputError, match="PyMC cannot sample a curve"):
        bw.Model("y ~ t", kernel=by_who(Matern12, 2)).to_pymc(TABLE, noise_sd=0)
