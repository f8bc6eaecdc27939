"""Pooled unknowns, `a[1 | run]`: against dense Gaussians, group terms, grids and the linearised mixed model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import softmax

import bayes_wreg as bw
from bayes_wreg._data.observe import observe
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._problem.bind import bind
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.plan import plan

TAU = {"tau": bw.LogUniform(0.1, 100)}
SD = 0.15


def simulated(sizes, a_sd=1.0, tau_sd=0.4, base=1.0, seed=0):
    """Decays in runs of these sizes, with the rows in no order."""
    rng = np.random.default_rng(seed)
    run = np.repeat(np.arange(len(sizes)), sizes)
    t = np.concatenate([np.linspace(0, 5, size) for size in sizes])
    a = rng.normal(5, a_sd, len(sizes))
    tau = 2 * np.exp(rng.normal(0, tau_sd, len(sizes)))
    table = pd.DataFrame({"run": run, "t": t, "y": rng.normal(base + a[run] * np.exp(-t / tau[run]), SD)})
    return table.iloc[rng.permutation(len(t))].reset_index(drop=True)


@pytest.fixture(scope="module")
def runs():
    return simulated([1, 9, 4, 7, 6, 8])


def indicators(run, n_levels=6):
    return np.equal.outer(np.asarray(run), np.arange(n_levels))


@pytest.mark.parametrize("n_levels", [1, 3, 6])
def test_a_pooled_coefficient_is_a_dense_gaussian(runs, n_levels):
    """Few levels have whole columns, and more are eliminated one by one. The last two columns are new levels."""
    table = runs[runs["run"] >= 6 - n_levels]
    model = bw.Model("y = base + a[1 | run] * exp(-t / tau)", parameters={"tau": 2.0}, prior_sd=4.0, group_sd=0.7)
    post = model.fit(table, noise_sd=SD)

    def columns(rows):
        shape = np.exp(-rows["t"].to_numpy()[:, None] / 2)
        return np.hstack([shape**0, shape, shape * indicators(rows["run"], 8)])

    X = columns(table)
    prior_variances = np.r_[4.0, 4.0, [0.7] * 8] ** 2
    covariance = np.linalg.inv(X.T @ X / SD**2 + np.diag(1 / prior_variances))
    mean = covariance @ X.T @ table["y"].to_numpy() / SD**2
    marginal = stats.multivariate_normal(cov=X * prior_variances @ X.T + SD**2 * np.eye(len(X)))
    assert_allclose(post.log_evidence, marginal.logpdf(table["y"]), rtol=1e-10)

    new = pd.DataFrame({"t": [0.5, 1, 1, 2, 3], "run": [5, 6, 7, 6, 5]})
    answers = [
        (post.coef, np.eye(10)[:2]),
        (post.predict(new, new_levels=True), columns(new)),
        (post.predict(new[["t"]], effects=False), columns(new.assign(run=-1))),
    ]
    for answer, A in answers:
        assert_allclose(answer.mean, A @ mean, rtol=1e-10)
        assert_allclose(answer.cov, A @ covariance @ A.T, atol=1e-12)
    seen = slice(8 - n_levels, 8)
    assert_allclose(post.effects["run"].mean[:, 0], mean[seen], atol=1e-10)
    assert_allclose(post.effects["run"].sd[:, 0], np.sqrt(covariance.diagonal()[seen]), rtol=1e-10)


@pytest.mark.parametrize(("options", "tolerance"), [({"method": "reml"}, 1e-5), ({"noise_sd": 0.5}, 1e-3)])
def test_a_pooled_coefficient_is_a_group_term(runs, options, tolerance):
    table = runs.assign(x=np.exp(-runs["t"] / 2))
    prior = {} if "method" in options else {"group_sd": bw.HalfNormal(1)}
    pooled = bw.Model("y = base + a[1 | run] * x", **prior).fit(table, **options)
    term = bw.Model("y ~ x + (0 + x | run)", **prior).fit(table, **options)
    assert_allclose(pooled.summary(), term.summary(), rtol=tolerance)
    assert_allclose(pooled.effects["run"].sd, term.effects["run"].sd, rtol=tolerance)
    assert_allclose(pooled.loo().elpd, term.loo().elpd, rtol=tolerance)


def test_reml_of_a_pooled_parameter_is_that_of_its_own_tangent_model(runs):
    """This is how Lindstrom and Bates (1990) define the estimate."""
    post = bw.Model("y = base + a[1 | run] * exp(-t / tau[1 | run])", parameters=TAU).fit(runs, method="reml")
    base, a, tau = post[["base", "a", "tau"]].mean
    effects = post.effects["run"].mean
    t, Z = runs["t"].to_numpy(), indicators(runs["run"])
    own_a, own_tau = a + Z @ effects[:, 0], tau * np.exp(Z @ effects[:, 1])
    by_a = np.exp(-t / own_tau)
    by_log_tau = own_a * by_a * t / own_tau
    X = np.column_stack([t**0, by_a, by_log_tau / tau])
    Z = np.hstack([by_a[:, None] * Z, by_log_tau[:, None] * Z])
    y = runs["y"].to_numpy() - base - own_a * by_a + Z @ effects.T.ravel()

    def solved(log_sds):
        variances = np.repeat(np.exp(2 * log_sds[1:]), 6)
        G = np.linalg.inv(np.exp(2 * log_sds[0]) * np.eye(len(y)) + Z * variances @ Z.T)
        covariance = np.linalg.inv(X.T @ G @ X)
        step = covariance @ X.T @ G @ y
        deviance = (y - X @ step) @ G @ y - np.linalg.slogdet(G)[1] - np.linalg.slogdet(covariance)[1]
        return deviance, step, np.sqrt(covariance.diagonal()), variances * (Z.T @ G @ (y - X @ step))

    best = optimize.minimize(lambda u: solved(u)[0], np.full(3, -1.0), method="Nelder-Mead", tol=1e-8).x
    _, step, sds, expected_effects = solved(best)
    summary = post.summary()
    assert_allclose(summary.loc[["scale", "group_sd.run[a]", "group_sd.run[tau]"], "mean"], np.exp(best), rtol=1e-4)
    assert_allclose(step / sds, 0, atol=1e-4)
    assert_allclose(summary.loc[["base", "a", "tau"], "sd"], sds, rtol=1e-4)
    assert_allclose(effects.T.ravel(), expected_effects, atol=1e-4)


@pytest.mark.parametrize("prior", [bw.LogUniform(0.1, 100), bw.Uniform(0.1, 10)])
def test_reml_of_a_parameter_that_is_the_same_in_all_levels(prior):
    one = simulated([8]).drop(columns="run")
    table = pd.concat([one.assign(run=run) for run in range(5)], ignore_index=True)
    post = bw.Model("y = base + a * exp(-t / tau[1 | run])", parameters={"tau": prior}).fit(table, method="reml")

    estimate, covariance = optimize.curve_fit(lambda t, b, a, tau: b + a * np.exp(-t / tau), table["t"], table["y"])
    assert post["group_sd.run[tau]"].mean == 0
    assert_allclose(post[["base", "a", "tau"]].mean, estimate, rtol=1e-5)
    assert_allclose(post[["base", "a", "tau"]].sd, np.sqrt(covariance.diagonal()), rtol=1e-4)


def assert_moments(answer, mean, second_moment):
    """Of its first entry."""
    sd = np.sqrt(second_moment - mean**2)
    assert_allclose([answer.mean.flat[0], answer.sd.flat[0]], [mean, sd], atol=0.08 * sd)


@pytest.mark.parametrize("on_logarithm", [True, False])
def test_a_pooled_parameter_against_a_grid(runs, on_logarithm):
    """Given the population's value and the sd, each run's own value integrates by itself."""
    right, prior = ("exp(-t / p[1 | run])", bw.LogNormal(0.5, 1))
    if not on_logarithm:
        right, prior = ("exp(-t / exp(p[1 | run]))", bw.Normal(0.5, 1))
    table = simulated([2, 3, 4, 3, 6, 2], a_sd=0.0)
    model = bw.Model(f"y = 1 + 5 * {right}", parameters={"p": prior}, group_sd=bw.Gamma(6, 15))
    post = model.fit(table, noise_sd=SD, rng=0)

    log_tau, sd = np.linspace(-3.5, 4.5, 401), np.linspace(0.03, 1.3, 50)
    centre = log_tau[120:300:2]
    residuals = (table["y"].to_numpy() - 1 - 5 * np.exp(-table["t"].to_numpy() / np.exp(log_tau)[:, None])) / SD
    likelihoods = np.exp(-(residuals**2) @ indicators(table["run"]) / 2)
    in_population = softmax(-(((log_tau - centre[:, None, None]) / sd[:, None]) ** 2) / 2, axis=-1)
    by_run = in_population @ likelihoods
    weights = by_run.prod(axis=-1) * stats.norm.pdf(centre, 0.5, 1)[:, None] * stats.gamma.pdf(sd, 6, scale=1 / 15)
    weights /= weights.sum()

    def curve(log_tau):
        return 1 + 5 * np.exp(-2 / np.exp(log_tau))

    at = {"t": [2.0], "run": [0]}
    in_first_run = in_population * likelihoods[:, 0] * (weights / by_run[..., 0])[..., None]
    for answer, mass, values in [
        (post["p"], weights.sum(axis=1), np.exp(centre) if on_logarithm else centre),
        (post["group_sd.run[p]"], weights.sum(axis=0), sd),
        (post.effects["run"], in_first_run, log_tau - centre[:, None, None]),
        (post.predict(at), in_first_run, curve(log_tau)),
        (post.predict(at, effects=False), weights.sum(axis=1), curve(centre)),
        (post.predict(at | {"run": [99]}, new_levels=True), in_population * weights[..., None], curve(log_tau)),
    ]:
        assert_moments(answer, np.sum(mass * values), np.sum(mass * values**2))

    new = post.predict({"t": [2.0] * 3, "run": [98, 98, 99]}, new_levels=True)
    between_new_levels = np.sum(weights * (in_population @ curve(log_tau) - new.mean[0]) ** 2)
    assert_allclose(new.cov[0, 1:], [new.sd[0] ** 2, between_new_levels], atol=0.08 * new.sd[0] ** 2)


def test_a_flat_indexed_coefficient_does_not_bias_a_pooled_parameter():
    """With Jeffreys' prior at the population's tau, every run would push that upward: here by 0.8 sd in all."""
    table = simulated([10] * 12, tau_sd=0.8, base=0.0)
    model = bw.Model("y = a[run] * exp(-t / tau[1 | run])", parameters=TAU, group_sd=0.8)
    post = model.fit(table, noise_sd=SD, rng=0)

    log_tau = np.linspace(-3, 5, 801)
    in_population = softmax(-(((log_tau - log_tau[:, None]) / 0.8) ** 2) / 2, axis=1)
    weights = np.ones(len(log_tau))
    for _, rows in table.groupby("run"):
        columns = np.exp(-rows["t"].to_numpy() / np.exp(log_tau)[:, None])
        weights *= in_population @ softmax((columns @ rows["y"].to_numpy() / SD) ** 2 / np.sum(columns**2, axis=1) / 2)
    weights /= weights.sum()
    assert_moments(post.derive("log(tau)", draws=4000, rng=0), weights @ log_tau, weights @ log_tau**2)


def squared_exponential(t, width):
    return np.exp(-((t / width) ** 2))


@pytest.mark.parametrize(
    ("right", "arguments"),
    [
        ("base + a[1 | run] * exp(-t / tau[1 | run])", {}),
        ("base + a[run] * exp(-t / tau[1 | run])", {}),
        ("base[1 | run] + a[run] * exp(-t / tau[run])", {}),
        ("base[half] + a[1 | run] * exp(-t / tau[1 | half])", {"prior_sd": {"base": 3.0}}),
        ("a[run] * exp(-t / tau[1 | run]) + (1 | half)", {}),
        ("a * exp(-t / tau[1 | run])", {"kernel": bw.kernels.RBF(2.0, bw.HalfNormal(1), columns="t")}),
        ("base + a * voigt(t, 1 / tau, tau, tau**2)", {}),
        ("a * gaussian(t, tau[1 | run], tau[1 | run]) + b * lorentzian(t, tau[1 | run], tau[1 | run])", {}),
        ("a * erf(t / tau) + b * erfc(t / tau**2) + erfcx(t * tau)", {}),
        ("base + a * own(t, tau[1 | run])", {"functions": {"own": squared_exponential}}),
    ],
)
def test_the_gradient_is_that_of_the_density(right, arguments):
    table = simulated([5, 9, 4, 7, 6]).assign(half=lambda table: table.index % 2)
    noise = bw.Noise(extra_sd=bw.HalfNormal(1))
    pooling = {"group_sd": bw.HalfNormal(1)} if "|" in right else {}
    model = bw.Model(f"y = {right}", parameters={"tau": bw.LogUniform(1, 4)}, noise=noise, **pooling, **arguments)
    solver = plan(bind(model, observe(model._source(table, None), noise, {"noise_sd": 0.5})))
    density = Marginal(solver, True, Progress("", False))

    rng = np.random.default_rng(0)
    size = density.space.size
    density.space.centre_effects(density.space.natural(rng.normal(0, 0.3, size)), rng.uniform(0, 5, size))
    u = rng.normal(0, 0.3, (2, size))
    steps = 1e-5 * np.eye(size)
    heights, gradient = density.with_gradient(u)
    assert_allclose(heights, density(u), rtol=1e-10)
    assert_allclose(gradient, [(density(at + steps) - density(at - steps)) / 2e-5 for at in u], rtol=1e-5, atol=1e-5)

    # One point alone is solved by other code.
    points = density.space.natural(u)
    assert_allclose(solver.solve(points[0]).log_marginal, solver.log_marginal(points)[0], rtol=1e-10)


def test_an_unseen_level_needs_asking_for(runs):
    post = bw.Model("y = base + a[1 | run] * t", group_sd=1.0).fit(runs, noise_sd=1.0)
    with pytest.raises(bw.InputError, match=r"77 in row 0 .* never saw.*new_levels=True"):
        post.predict({"t": [1.0], "run": [77]})


def test_one_level_cannot_give_an_sd(runs):
    with pytest.raises(bw.InputError, match=r"a\[1 \| run\] needs several levels"):
        bw.Model("y = base + a[1 | run] * t").fit(runs[runs["run"] == 1])


@pytest.mark.slow
def test_check_passes():
    model = bw.Model("y = base + a[1 | run] * exp(-t / tau[1 | run])", parameters=TAU, group_sd=bw.Gamma(4, 8))
    check = model.fit(simulated([8] * 6), noise_sd=SD, rng=0).check(draws=500, rng=0)
    assert check.status == "pass", check
