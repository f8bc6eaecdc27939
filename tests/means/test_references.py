"""Equations against NIST's certified values, SciPy's curve_fit, and dense grids."""

import json
import warnings

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import softmax

import bayes_wreg as bw

SETS = "BoxBOD Chwirut1 DanWood ENSO Eckerle4 Gauss1 Gauss3 Kirby2 Lanczos1 Lanczos3 MGH10 Misra1a Misra1c Nelson"
SETS += " Rat43 Roszman1 Thurber"
TRADING = ("ENSO", "Gauss", "Lanczos")
SERIAL = ("Eckerle4", "Kirby2")
"""Real readings whose residuals follow one another."""


def nist(shared, name, scale):
    case = json.loads((shared / "curves" / f"{name}.json").read_text())
    parameters = {key: getattr(bw, kind)(*ends) for key, (kind, *ends) in case["parameters"].items()}
    return case, bw.Model(case["equation"], parameters=parameters, noise=bw.Noise(scale=scale))


@pytest.mark.parametrize("name", SETS.split())
def test_least_squares_reaches_nist_from_the_ranges_alone(shared, name):
    is_exact = name == "Lanczos1"
    case, model = nist(shared, name, 1.0 if is_exact else bw.Flat())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bw.FitWarning)
        post = model.fit(case["data"], method="optimize", noise_sd=case["residual_sd"] if is_exact else None)
    expected = ["can trade places"] * name.startswith(TRADING) + ["Neighbouring residuals"] * (name in SERIAL)
    assert len(caught) == len(expected)
    assert all(words in str(warning.message) for words, warning in zip(expected, caught, strict=True))
    found = post.summary().loc[list(case["estimate"])]
    arranged = np.sort if name.startswith(TRADING) else np.asarray
    assert arranged(found["mean"]) == pytest.approx(arranged(list(case["estimate"].values())), rel=1e-8, abs=0)
    assert arranged(found["sd"]) == pytest.approx(arranged(list(case["sd"].values())), rel=1e-6, abs=0)
    if not is_exact:
        assert post.hyper["scale"].mean == pytest.approx(case["residual_sd"], rel=1e-6)


@pytest.mark.filterwarnings("ignore:The posterior of 'b2' presses against the upper bound")
@pytest.mark.parametrize(
    ("name", "column", "grid"),
    [
        ("Misra1a", lambda x, b: -np.expm1(-b * x), np.geomspace(1e-7, 1, 40_001)),
        ("BoxBOD", lambda x, b: -np.expm1(-b * x), np.geomspace(1e-3, 100, 40_001)),
        ("DanWood", lambda x, b: x**b, np.linspace(-20, 20, 40_001)),
    ],
)
def test_the_whole_posterior_is_that_of_a_dense_grid(shared, name, column, grid):
    """Under Jeffreys' priors on b1 and the scale, b2 has the density RSS^(−ν/2), and b1 given b2 is Student's t."""
    case, model = nist(shared, name, bw.LogFlat())
    post, x, y = model.fit(case["data"]), np.array(case["data"]["x"], float), np.array(case["data"]["y"])
    X, dof = column(x, grid[:, None]), len(y) - 1
    b1 = X @ y / np.sum(X**2, axis=1)
    rss = np.sum((y - b1[:, None] * X) ** 2, axis=1)
    weights, spread = softmax(-dof / 2 * np.log(rss)), np.sqrt(rss / dof / np.sum(X**2, axis=1))
    for found, mean, variance in ((post.coef["b1"], b1, spread**2 * dof / (dof - 2)), (post.hyper["b2"], grid, 0)):
        sd = np.sqrt(weights @ (variance + (mean - weights @ mean) ** 2))
        assert (found.mean, found.sd) == pytest.approx((weights @ mean, sd), abs=0.01 * sd)
        for level in (0.025, 0.5, 0.975):
            if mean is grid:
                expected = np.interp(level, np.cumsum(weights) - weights / 2, grid)
            else:
                used = weights > 1e-12
                cdf = lambda at: weights[used] @ stats.t.cdf(at, dof, b1[used], spread[used]) - level  # noqa: B023, E731
                expected = optimize.brentq(cdf, found.mean - 9 * sd, found.mean + 9 * sd, xtol=1e-5 * sd)
            assert found.quantile(level) == pytest.approx(expected, abs=0.01 * sd)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The posterior of 'b4' presses")
def test_draws_follow_a_bent_ridge_as_a_dense_grid_does(shared):
    case, model = nist(shared, "Rat43", bw.LogFlat())
    post, x, y = model.fit(case["data"], rng=0), np.array(case["data"]["x"], float), np.array(case["data"]["y"])
    b2, b3 = np.linspace(-5, 50, 400)[:, None], np.geomspace(0.2, 10, 300)
    b4, log_density = np.geomspace(0.1, 10, 100), []
    for power in b4:
        X = np.exp(-np.logaddexp(0, b2[..., None] - b3[:, None] * x) / power)
        log_density.append(-(len(y) - 1) / 2 * np.log(y @ y - (X @ y) ** 2 / np.sum(X**2, axis=-1).clip(1e-300)))
    weights = softmax(log_density)
    for name, values, others in (("b4", b4, (1, 2)), ("b2", b2[:, 0], (0, 2)), ("b3", b3, (0, 1))):
        mass, levels = weights.sum(axis=others), np.array([0.025, 0.25, 0.5, 0.75, 0.975])
        found = post.hyper[name].cdf(np.interp(levels, np.cumsum(mass) - mass / 2, values)[:, None]).ravel()
        assert (np.abs(found - levels) < 4 * np.sqrt(levels * (1 - levels) / 1000)).all()


@pytest.mark.parametrize("learned", [False, True])
def test_optimize_gives_the_joint_covariance_of_curve_fit(decay, table, learned):
    post = decay(noise=bw.Noise(scale=bw.Flat() if learned else 1)).fit(table, noise_sd="sd", method="optimize")
    (base, a, tau), cov = optimize.curve_fit(
        lambda t, base, a, tau: base + a * np.exp(-t / tau),
        *(table["t"], table["counts"], [1, 5, 2], table["sd"]),
        absolute_sigma=not learned,
        xtol=1e-14,
        ftol=1e-14,
    )
    assert post.coef.cov == pytest.approx(cov[:2, :2], rel=1e-5)
    family = stats.t(25 - 3, tau, cov[2, 2] ** 0.5) if learned else stats.norm(tau, cov[2, 2] ** 0.5)
    assert post.hyper["tau"].interval(0.95) == pytest.approx(family.interval(0.95), rel=1e-6)
    t = np.array([0.5, 3.0, 20.0])
    slopes = np.column_stack([np.ones(3), np.exp(-t / tau), a * t / tau**2 * np.exp(-t / tau)])
    assert post.predict({"t": t}).mean == pytest.approx(base + a * np.exp(-t / tau), rel=1e-7)
    assert post.predict({"t": t}).cov == pytest.approx(slopes @ cov @ slopes.T, rel=1e-4)
    assert post.derive("a - 2 * tau").sd == pytest.approx(np.sqrt([0, 1, -2] @ cov @ [0, 1, -2]), rel=1e-5)
    slope = np.array([0, tau, a])
    assert post.derive("a * tau", rng=0).sd == pytest.approx(np.sqrt(slope @ cov @ slope), rel=0.02)
    assert post.goodness_of_fit().dof == 22
    assert post.effective_dof == pytest.approx(3)
    drawn = post.to_datatree(rng=0, names="formula")["posterior"]
    assert np.corrcoef(drawn["base"].values.ravel(), drawn["tau"].values.ravel())[0, 1] == pytest.approx(
        cov[0, 2] / np.sqrt(cov[0, 0] * cov[2, 2]), abs=0.04
    )
    widening = stats.t(22).std() if learned else 1
    assert drawn["mu"].std(["chain", "draw"]).values == pytest.approx(widening * post.predict(table).sd, rel=0.06)


def test_optimize_with_priors_is_penalised_least_squares(decay, table):
    model = decay(parameters={"tau": bw.Normal(2.5, 0.1)}, prior_sd={"a": 0.2}, prior_mean={"a": 4.8})
    post, (t, y, sd) = model.fit(table, noise_sd="sd", method="optimize"), table.values()
    found = optimize.least_squares(
        lambda p: np.r_[(y - p[0] - p[1] * np.exp(-t / p[2])) / sd, (p[1] - 4.8) / 0.2, (p[2] - 2.5) / 0.1],
        [1, 5, 2],
        xtol=1e-14,
        ftol=1e-14,
    )
    assert post.summary()["mean"].to_numpy() == pytest.approx(found.x, rel=1e-7)
    assert post.summary()["sd"].to_numpy() ** 2 == pytest.approx(np.diag(np.linalg.inv(found.jac.T @ found.jac)), 1e-5)


def test_optimize_with_extra_scatter_is_a_fixed_point_of_least_squares_and_reml(decay, table):
    t, y, sd = table["t"], table["counts"], table["sd"] / 3
    post = decay(noise=bw.Noise(extra_sd=bw.Flat())).fit(table, noise_sd=sd, method="optimize")
    (base, a), tau, extra = post.coef.mean, post.hyper["tau"].mean, post.hyper["extra_sd"].mean
    residual = y - base - a * np.exp(-t / tau)
    J = np.column_stack([np.ones(25), np.exp(-t / tau), a * t / tau**2 * np.exp(-t / tau)])
    G = np.diag(1 / (sd**2 + extra**2))
    P = G - G @ J @ np.linalg.solve(J.T @ G @ J, J.T @ G)
    assert J.T @ G @ residual == pytest.approx(np.zeros(3), abs=1e-3)
    assert np.sum((P @ residual) ** 2) == pytest.approx(np.trace(P), rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_a_period_far_below_the_spacing_of_the_rows_is_found(method):
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, 100, 60))
    data = {"x": x, "y": np.exp(-x / 40) * np.sin(2 * np.pi * x / 0.35 + 1) + 0.1 * rng.normal(size=60)}
    parameters = {"period": bw.LogUniform(0.1, 100), "tau": bw.LogUniform(1, 1000)}
    equation = "y = exp(-x / tau) * (a * sin(2 * np.pi * x / period) + b * cos(2 * np.pi * x / period))"
    post = bw.Model(equation, parameters=parameters).fit(data, noise_sd=0.1, method=method, rng=0)
    assert post.hyper["period"].mean == pytest.approx(0.35, abs=3e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("extra", [False, True], ids=["quadrature", "sampler"])
def test_simulation_based_calibration(decay, extra):
    """Under draws from the prior, the posterior's distribution function at the truth is uniform."""
    rng, t, levels = np.random.default_rng(0), np.linspace(0, 10, 12), []
    noise = bw.Noise(scale=bw.LogNormal(0, 0.5), extra_sd=bw.LogNormal(-2, 0.5) if extra else 0)
    model = decay(parameters={"tau": bw.LogUniform(0.3, 30)}, prior_sd=2.0, noise=noise)
    for _ in range(120):
        (base, a), tau, scale = rng.normal(0, 2, 2), 0.3 * 100 ** rng.random(), rng.lognormal(0, 0.5)
        sd = np.hypot(0.2 * scale, extra * rng.lognormal(-2, 0.5))
        post = model.fit({"t": t, "counts": base + a * np.exp(-t / tau) + rng.normal(0, sd, 12)}, noise_sd=0.2, rng=rng)
        curve = post.predict({"t": [15.0]}).cdf(base + a * np.exp(-15 / tau))
        levels.append([*post.coef.cdf([base, a]), post.hyper["tau"].cdf(tau), post.hyper["scale"].cdf(scale), *curve])
    for each in np.transpose(levels):
        assert stats.kstest(each, "uniform").pvalue > 0.002
        assert stats.kstest(np.abs(2 * each - 1), "uniform").pvalue > 0.002
