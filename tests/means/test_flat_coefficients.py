"""What Jeffreys' prior on an equation's coefficients means for leave-one-out and for their moments."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import bayes_wreg as bw


def on_grid(columns, y, covariance):
    """At each point of a grid (G, N, D): the log likelihood with w integrated out, Jeffreys' log density, and w."""
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    X, z = whiten @ columns, whiten @ y
    w = np.linalg.solve(X.mT @ X, (X.mT @ z)[..., None])
    jeffreys = np.linalg.slogdet(X.mT @ X)[1] / 2
    chi2 = np.sum((z - (X @ w)[..., 0]) ** 2, axis=1)
    constant = np.linalg.slogdet(whiten)[1] - (len(y) - X.shape[2]) / 2 * np.log(2 * np.pi)
    return constant - chi2 / 2 - jeffreys, jeffreys, w[..., 0]


@pytest.mark.filterwarnings("ignore:The posterior of 'tau' presses")
@pytest.mark.parametrize("correlation", [0, 0.4])
@pytest.mark.parametrize("units", [1, 1000])
@pytest.mark.slow
def test_each_left_out_row_is_scored_under_the_prior_that_the_others_give(correlation, units):
    x = np.linspace(0, 10, 12)
    y = units * (1 + 5 * np.exp(-2 * x) + np.random.default_rng(0).normal(0, 0.2, 12))
    covariance = (0.2 * units) ** 2 * correlation ** np.abs(np.subtract.outer(*[np.arange(12)] * 2))
    tau = np.geomspace(0.1, 100, 4000)
    columns = np.stack(np.broadcast_arrays(1.0, np.exp(-x / tau[:, None])), axis=-1)

    expected = []
    for row in range(12):
        others = np.arange(12) != row
        without, prior, _ = on_grid(columns[:, others], y[others], covariance[np.ix_(others, others)])
        expected.append(logsumexp(on_grid(columns, y, covariance)[0] + prior) - logsumexp(without + prior))
    if not correlation:
        assert expected[0] + np.log(units) == pytest.approx(-3.322, abs=1e-3)

    model = bw.Model("y = b + a*exp(-x/tau)", parameters={"tau": bw.LogUniform(0.1, 100)})
    noise = {"noise_cov": covariance} if correlation else {"noise_sd": 0.2 * units}
    np.testing.assert_allclose(model.fit({"x": x, "y": y}, **noise).loo().elpd_i, expected, atol=0.01)


def saturation(time_constant):
    x = np.linspace(0, 10, 15)
    return {"x": x, "y": 5 * (1 - np.exp(-x / time_constant)) + np.random.default_rng(0).normal(0, 0.2, 15)}


@pytest.mark.filterwarnings("ignore:The posterior of 'k' presses")
@pytest.mark.parametrize("noise_sd", [0.2, None])
@pytest.mark.parametrize("prior", [bw.Uniform(0, 2), bw.Uniform(-1, 2), bw.HalfNormal(1), bw.Normal(0, 1)])
def test_a_coefficient_with_a_pole_has_no_mean_or_sd(prior, noise_sd, tmp_path):
    bw.Model("y = a*(1 - exp(-k*x))", parameters={"k": prior}).fit(saturation(12), noise_sd=noise_sd).save(
        tmp_path / "a"
    )
    post = bw.load(tmp_path / "a")
    with pytest.warns(bw.FitWarning, match="does not exist"):
        assert np.isnan([post["a"].mean, post["a"].sd]).all()
    assert np.isfinite([*post["a"].interval(), post["k"].sd, *post.predict({"x": [5]}).sd]).all()


@pytest.mark.parametrize(
    ("time_constant", "prior", "k"),
    [(3, bw.Uniform(0, 2), np.linspace(0.05, 2, 4000)), (12, bw.Uniform(0.03, 2), np.linspace(0.03, 2, 40_000))],
)
@pytest.mark.filterwarnings("ignore:The posterior of 'k' presses")
def test_a_pole_without_density_or_outside_the_range_is_ignored(time_constant, prior, k):
    table = saturation(time_constant)
    columns = (1 - np.exp(-k[:, None] * table["x"]))[..., None]
    log_likelihood, jeffreys, a = on_grid(columns, table["y"], 0.04 * np.eye(15))
    weights = softmax(log_likelihood + jeffreys)
    variance = weights @ (np.exp(-2 * jeffreys) + (a[:, 0] - weights @ a[:, 0]) ** 2)
    post = bw.Model("y = a*(1 - exp(-k*x))", parameters={"k": prior}).fit(table, noise_sd=0.2)
    assert post["a"].sd == pytest.approx(np.sqrt(variance), rel=0.01)


def test_eleven_well_measured_ec50s_need_no_warning():
    rng = np.random.default_rng(0)
    dose, run = np.tile(np.geomspace(0.01, 100, 16), 11), np.repeat(np.arange(11), 16)
    truth = np.exp(rng.normal(0, 0.3, 11))
    table = {"dose": dose, "run": run, "y": 2 / (1 + truth[run] / dose) + rng.normal(0, 0.05, len(run))}
    ec50 = " + ".join(f"e{level}*(run == {level})" for level in range(11))
    parameters = {f"e{level}": bw.LogUniform(0.01, 100) for level in range(11)}
    post = bw.Model(f"y = top / (1 + ({ec50}) / dose)", parameters=parameters).fit(table, rng=0)
    assert post.warnings == []
    ec50s = post[list(parameters)]
    assert np.abs((ec50s.mean - truth) / ec50s.sd).max() < 3.5
