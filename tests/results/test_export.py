"""The ArviZ export."""

import tracemalloc

import arviz_plots as azp
import arviz_stats as azs
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from tests.oracle import random_covariance

RNG = np.random.default_rng(0)
X, SD = np.linspace(0, 4, 40), RNG.uniform(0.3, 0.6, 40)
Y = 1 + 2 * X + SD * RNG.normal(size=40)
LINE, PRIOR = bw.basis.Polynomial(1), bw.HalfNormal(2)


def test_arviz_works_unchanged():
    post = bw.Model(basis=LINE, prior_sd=[5, 5]).fit(X, Y, noise_sd=SD)
    tree = post.to_datatree(rng=1)
    assert set(tree.children) == {
        "posterior",
        "log_likelihood",
        "posterior_predictive",
        "observed_data",
        "prior",
        "log_prior",
        "constant_data",
    }
    assert tree["posterior"]["w"].dims == ("chain", "draw", "coef")
    table = azs.summary(tree, round_to="none").astype(float)
    assert list(table.index) == ["w[1]", "w[x]"]
    assert_allclose((table["mean"] - post.coef.mean) / table["mcse_mean"], 0, atol=4)
    assert_allclose(azs.loo(tree).elpd, post.loo().elpd, atol=0.2)
    assert_allclose(tree["prior"]["w"].std(), 5, rtol=0.05)
    for plot in (azp.plot_forest, azp.plot_pair, azp.plot_ppc_dist):
        assert plot(tree, backend="matplotlib").viz["figure"].item().axes
    plt.close("all")


def test_groups_and_seeds():
    post = bw.Model(basis=LINE).fit(X, Y, noise_sd=SD)
    whole, part = (
        post.to_datatree(rng=3, draws=10, chains=2),
        post.to_datatree(rng=3, draws=10, chains=2, groups=["posterior"]),
    )
    assert "prior" not in whole.children and list(part.children) == ["posterior"]
    assert whole["posterior"]["w"].equals(part["posterior"]["w"])
    for message, groups in (("must be one of", ["posteriors"]), ("no prior group", ["prior"])):
        with pytest.raises(bw.InputError, match=message):
            post.to_datatree(groups=groups)


def test_log_likelihood_under_a_full_matrix_conditions_on_the_other_rows():
    S = random_covariance(np.random.default_rng(1), 5)
    tree = bw.Model(basis=LINE).fit(X[:5], Y[:5], noise_cov=S).to_datatree(draws=1, chains=1, rng=1)
    residual = Y[:5] - LINE(X[:5]) @ tree["posterior"]["w"].values[0, 0]
    rest = stats.multivariate_normal(cov=S[1:, 1:]).logpdf(residual[1:])
    assert_allclose(tree["log_likelihood"]["y"][0, 0, 0], stats.multivariate_normal(cov=S).logpdf(residual) - rest)


@pytest.mark.parametrize(
    ("arguments", "data"),
    [
        ({"noise": bw.Noise(scale=PRIOR)}, {}),
        ({"noise": bw.Noise(scale=PRIOR)}, {"noise_group": X > 2}),
        ({"noise": bw.Noise(scale=PRIOR), "prior_sd": PRIOR}, {"noise_group": X > 2}),
        ({"kernel": bw.kernels.RBF(1, PRIOR)}, {}),
    ],
)
def test_draws_carry_the_learned_values(arguments, data):
    post = bw.Model(basis=LINE, **arguments).fit(X, Y, noise_sd=SD, rng=1, **data)
    tree = post.to_datatree(rng=2)
    for name, part in {"w": post.coef, **post.hyper}.items():
        draws = tree["posterior"][name].values.reshape(4000, *part.mean.shape)
        assert_allclose((draws.mean(axis=0) - part.mean) / part.sd, 0, atol=0.08)
        assert_allclose(draws.std(axis=0), part.sd, rtol=0.12)
        assert len(np.unique(draws)) > 1000
    new = post.predict_observed(X, noise_sd=SD, **data)
    assert_allclose(tree["posterior_predictive"]["y"].std(("chain", "draw")), new.sd, rtol=0.06)
    assert_allclose(azs.loo(tree).elpd, post.loo().elpd, atol=0.3)


def test_chains_keep_their_order_and_are_never_resampled():
    model = bw.Model(basis=LINE, prior_sd=PRIOR, noise=bw.Noise(scale=PRIOR))
    post = model.fit(X, Y, noise_sd=SD, noise_group=X > 2, rng=1, draws=300, chains=2)

    def exported(**size):
        return post.to_datatree(groups="posterior", rng=size["draws"], **size)["posterior"]["prior_sd"].values

    assert np.array_equal(exported(draws=300, chains=2).ravel(), post._fit.learned.points[:, 0])
    assert np.array_equal(exported(draws=50, chains=2), exported(draws=300, chains=2)[:, :50])
    assert len(np.unique(exported(draws=1000, chains=4))) > 600


def test_an_export_holds_little_more_than_its_result():
    t = np.linspace(0, 10, 2000)
    table = {"t": t, "y": 1 + 5 * np.exp(-t / 2) + np.random.default_rng(0).normal(0, 0.2, len(t))}
    post = bw.Model("y = base + a * exp(-t / tau)", parameters={"tau": bw.LogUniform(0.1, 100)}).fit(
        table, noise_sd=0.2
    )
    post.to_datatree(draws=2)
    tracemalloc.start()
    tree = post.to_datatree(draws=500, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * tree.nbytes

    base, a = np.moveaxis(tree["posterior"]["w"].values[..., None], 2, 0)
    z = (table["y"] - base - a * np.exp(-t / tree["posterior"]["tau"].values[..., None])) / 0.2
    np.testing.assert_allclose(tree["log_likelihood"]["y"], -(z**2) / 2 - np.log(0.2 * np.sqrt(2 * np.pi)), atol=1e-9)
