"""`post[name]` and `post[[names]]`."""

import numpy as np
import pytest
from scipy.special import softmax

import bayes_wreg as bw


@pytest.fixture(scope="module")
def decay():
    t = np.linspace(0, 6, 15)
    table = {"t": t, "y": 5 * np.exp(-t / 2) + np.random.default_rng(0).normal(0, 0.3, 15)}
    model = bw.Model("y = a * exp(-t / tau)", parameters={"tau": bw.Uniform(0.5, 10)}, prior_sd=10)
    return table, model.fit(table, noise_sd=0.3)


def test_a_coefficient_and_a_parameter_have_the_moments_of_a_dense_grid(decay):
    table, post = decay
    a, tau = (axis.ravel() for axis in np.meshgrid(np.linspace(3, 7, 400), np.linspace(0.8, 4, 400)))
    residuals = table["y"] - a[:, None] * np.exp(-table["t"] / tau[:, None])
    weights = softmax(-0.5 * np.sum(residuals**2, axis=1) / 0.3**2 - 0.5 * (a / 10) ** 2)
    covariance = np.cov([tau, a], aweights=weights, ddof=0)

    joint = post[["tau", "a"]]
    assert joint.names == ["tau", "a"]
    np.testing.assert_allclose(joint.mean, [weights @ tau, weights @ a], rtol=1e-5)
    np.testing.assert_allclose(joint.cov, covariance, rtol=1e-3)
    np.testing.assert_allclose(np.cov(joint.sample(100_000, rng=0).T), covariance, rtol=0.03)
    assert joint.linear([1, 1]).sd == pytest.approx(np.sqrt(covariance.sum()), rel=1e-3)


@pytest.mark.parametrize("method", ["auto", "reml"])
def test_any_rows_are_those_of_the_summary(method):
    rng = np.random.default_rng(1)
    table = {"x": rng.normal(size=30), "y": rng.normal(size=30), "lab": ["a", "b", "c"] * 10}
    post = bw.Model("y ~ x").fit(table, noise_group="lab", method=method, rng=0)
    summary = post.summary()
    for names in (["scale[c]", "x", "scale[a]"], ["scale[b]", "scale[a]"], ["x", "Intercept"], list(summary.index)):
        np.testing.assert_allclose(post[names].to_frame(), summary.loc[names], rtol=1e-9)
    for name in summary.index:
        assert post[name].mean.shape == ()
        assert post[name].to_frame().index.tolist() == [name]
        np.testing.assert_allclose(post[name].to_frame(), summary.loc[[name]], rtol=1e-9)


@pytest.mark.parametrize(("key", "words"), [("Tau", "Did you mean 'tau'"), (0, "by a name"), ([], "by a name")])
def test_a_wrong_key_is_a_key_error_that_lists_the_names(decay, key, words):
    with pytest.raises(KeyError, match=words):
        decay[1][key]


def test_a_name_with_two_meanings_is_refused():
    post = bw.Model("y ~ scale").fit({"scale": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]})
    with pytest.raises(bw.InputError, match=r"post\.coef\['scale'\] or post\.hyper"):
        post["scale"]


def test_coef_is_empty_where_there_are_no_coefficients():
    x = np.linspace(0, 3, 10)
    equation = bw.Model("y = exp(-x / tau)", parameters={"tau": bw.LogUniform(0.1, 10)})
    for post in (
        bw.Model(kernel=bw.kernels.RBF(1)).fit(x, np.exp(-x), noise_sd=0.1),
        bw.Model(kernel=bw.kernels.RBF(1, bw.Auto())).fit(x, np.exp(-x), noise_sd=0.1),
        equation.fit({"x": x, "y": np.exp(-x)}, noise_sd=0.1),
        equation.fit({"x": x, "y": np.exp(-x)}, noise_sd=0.1, method="optimize"),
    ):
        assert post.coef.mean.shape == post.coef.sd.shape == (0,)
        assert post.coef.cov.shape == (0, 0)
        assert post.coef.to_frame().shape == (0, 4)
        assert post.coef.sample(3, rng=0).shape == (3, 0)
