"""PyMC's own prediction, from `unmarginalize` and from `to_pymc`, against the closed form."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from bayes_wreg.pymc._compile import interpreted

X, Y = np.vander(np.arange(5.0), 2, True), np.array([10.0, 21, 29, 41, 50])
NEW = np.array([[1, 7.0], [1, -2]])
OTHER_PRIORS = [
    {},
    {"prior_sd": [np.inf, 9]},
    {"prior_cov": [[90, 9], [9, 90]]},
    {"prior_precision": [[0, 0], [0, 0.1]]},
]
QUICK = {"progressbar": False, "random_seed": 0}


@pytest.fixture(autouse=True)
def _without_compiling():
    with interpreted():
        yield


def as_trace(tree):
    if pm.__version__.startswith("5."):
        import arviz

        return arviz.InferenceData(posterior=tree["posterior"].to_dataset())
    return tree


def assert_agrees(draws, expected):
    draws = draws.values.reshape(-1, len(expected.mean))
    assert_allclose((draws.mean(axis=0) - expected.mean) / expected.sd, 0, atol=4 / len(draws) ** 0.5)
    assert_allclose(draws.std(axis=0), expected.sd, rtol=4 / len(draws) ** 0.5)


@pytest.mark.parametrize(
    "prior",
    [
        {"prior_sd": [9, 9]},
        *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_PRIORS),
    ],
)
def test_prediction_at_new_inputs(prior):
    post = bw.Model(**prior, noise=bw.Noise(scale=bw.LogNormal(0, 0.3))).fit(X, Y)
    with pm.Model() as model:
        y = bw.pymc.MarginalRegression(
            "y", pm.Data("X", X), observed=Y, noise_sd=pm.LogNormal("scale", 0, 0.3), **prior
        )
        pm.Deterministic("twice", 2 * y)
    trace = bw.pymc.recover_coef(as_trace(post.to_datatree(draws=1000, chains=1, rng=0)), model=model, rng=0)
    with bw.pymc.unmarginalize(model):
        pm.compute_log_likelihood(trace, progressbar=False)
        pm.set_data({"X": NEW})
        new = pm.sample_posterior_predictive(trace, var_names=["y", "twice"], **QUICK)["posterior_predictive"]
    assert_agrees(new["y"], post.predict_observed(NEW))
    assert_allclose(new["twice"], 2 * new["y"])
    w, scale = (trace["posterior"][name].values[0, 0] for name in ("y_coef", "scale"))
    assert_allclose(trace["log_likelihood"]["y"][0, 0], stats.norm(X @ w, scale).logpdf(Y))
    assert len(model["X"].get_value()) == 5 and "y_coef" not in model.named_vars


@pytest.mark.parametrize("noise", [{"noise_cov": np.eye(5) + 0.5}, {"noise_sd": [1, 2, np.inf, 1, 1]}])
def test_the_joint_density_is_the_marginal_times_the_posterior(noise):
    with pm.Model() as model:
        bw.pymc.MarginalRegression("y", X, observed=Y, prior_sd=[9, 9], **noise)
    post, w = bw.Model(prior_sd=[9, 9]).fit(X, Y, **noise), np.array([9.0, 10.5])
    expected = post.log_evidence + stats.multivariate_normal(post.coef.mean, post.coef.cov).logpdf(w)
    assert_allclose(bw.pymc.unmarginalize(model).compile_logp()({"y_coef": w}), expected)
    with pytest.raises(bw.InputError, match="has a MarginalRegression"):
        bw.pymc.unmarginalize(pm.Model())


@pytest.mark.parametrize("marginalize", [False, True])
def test_to_pymc_takes_new_data(marginalize):
    model = bw.Model(noise=bw.Noise(extra_sd=bw.HalfStudentT(30, 1)))
    post, plain = model.fit(X, Y, noise_sd=1), model.to_pymc(X, Y, noise_sd=1, marginalize=marginalize)
    trace = as_trace(post.to_datatree(draws=1000, chains=1, rng=0))
    if marginalize:
        trace, plain = bw.pymc.recover_coef(trace, model=plain, rng=0), bw.pymc.unmarginalize(plain)
    with plain:
        pm.set_data({"X": NEW, "noise_sd": [0.5, 3]}, coords={"obs": [0, 1]})
        new = pm.sample_posterior_predictive(trace, predictions=True, **QUICK)["predictions"]
    assert_agrees(new["y"], post.predict_observed(NEW, noise_sd=[0.5, 3]))
