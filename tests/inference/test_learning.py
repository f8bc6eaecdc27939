"""Auto(), Student-t noise, and the refusals and warnings around learned values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

AUTO, FLAT = bw.Auto(), bw.Flat()
RNG = np.random.default_rng(0)
X, SD = np.linspace(0, 3, 24), RNG.uniform(0.1, 0.4, 24)
Y = 1 + np.sin(2 * X) + 0.4 * RNG.normal(size=24)
GROUPS = np.tile(["a", "b"], 12)
LINE = bw.basis.Polynomial(1)


# Two coefficients say so little of prior_sd that draws may not give its sd. It must then be NaN in any units.
@pytest.mark.filterwarnings("ignore:The posterior of prior_sd has tails")
@pytest.mark.parametrize("factor", [1e6, 1e-6])
@pytest.mark.parametrize(
    ("arguments", "data", "powers"),
    [
        ({"noise": bw.Noise(extra_sd=AUTO)}, {}, [1]),
        ({"noise": bw.Noise(scale=AUTO, scale_slope=AUTO)}, {"noise_covariates": X}, [0, 0]),
        ({"prior_precision": AUTO}, {}, [-2]),
        ({"prior_sd": AUTO, "noise": bw.Noise(scale=AUTO)}, {"noise_group": GROUPS}, [1, 0, 0]),
        ({"kernel": bw.kernels.RBF(AUTO, AUTO)}, {"method": "optimize"}, [0, 1]),
    ],
)
def test_auto_follows_the_units_of_y(arguments, data, powers, factor):
    model = bw.Model(basis=LINE, **arguments)
    plain, scaled = (model.fit(X, c * Y, noise_sd=c * SD, rng=1, **data).summary() for c in (1, factor))
    assert_allclose(scaled.div(factor ** np.array([1, 1, *powers], dtype=float), axis=0), plain, rtol=1e-4)


def test_auto_is_resolved_and_its_evidence_warns():
    post = bw.Model(prior_sd=[3], noise=bw.Noise(scale=AUTO, extra_sd=AUTO)).fit(X, Y, noise_sd=SD)
    upper_limit = np.sqrt(np.linalg.lstsq(X[:, None], Y)[1][0] / stats.chi2.ppf(0.1, 23))
    assert_allclose(post.model.noise.scale.sigma, upper_limit / np.sqrt(np.mean(SD**2)))
    with pytest.warns(bw.FitWarning, match="saw the data"):
        evidence = post.log_evidence
    assert post.model.fit(X, Y, noise_sd=SD).log_evidence == evidence


ONE_APART = np.r_[["b"], ["a"] * 23]
REFUSALS = [
    ("Flat.* on prior_precision gives an improper", {"prior_precision": FLAT}, {}),
    ("LogFlat.* on prior_sd gives an improper", {"prior_sd": bw.LogFlat()}, {}),
    ("LogFlat.* on extra_sd gives an improper", {"noise": bw.Noise(extra_sd=bw.LogFlat())}, {}),
    ("Flat.* on dof gives an improper", {"noise": bw.Noise(dof=FLAT)}, {}),
    ("Flat.* on kernel.lengthscale gives an improper", {"kernel": bw.kernels.RBF(FLAT)}, {}),
    ("improper.*'scale'", {"noise": bw.Noise(scale=FLAT)}, {"X": X[:3], "y": Y[:3], "noise_sd": 1}),
    ("improper.*'scale'", {"noise": bw.Noise(scale=bw.LogFlat())}, {"X": X[:2], "y": Y[:2], "noise_sd": 1}),
    ("improper.*'extra_sd'", {"noise": bw.Noise(extra_sd=FLAT)}, {"X": X[:3], "y": Y[:3], "noise_sd": 1}),
    (r"improper.*'scale\[b\]'", {"noise": bw.Noise(scale=FLAT)}, {"noise_group": ONE_APART}),
    (r"improper.*'scale\[b\]'", {"noise": bw.Noise(scale=bw.LogFlat())}, {"noise_group": ONE_APART}),
    ("improper.*'prior_sd.x'", {"prior_sd": {"x": FLAT}}, {}),
    ("fits the data perfectly", {"noise": bw.Noise(scale=AUTO)}, {"y": 0.1 + 0.7 * X}),
    ("fits the data perfectly", {"noise": bw.Noise(scale=FLAT)}, {"y": 0 * X}),
    ("fits the data perfectly", {"noise": bw.Noise(scale=FLAT)}, {"y": 0.1 + 0.7 * X, "method": "optimize"}),
    ("fits the data perfectly", {"noise": bw.Noise(extra_sd=AUTO)}, {"y": 2 * X, "noise_sd": 0}),
    (
        "perfectly in noise_group 'a'",
        {"noise": bw.Noise(scale=AUTO)},
        {"y": np.where(GROUPS == "a", 1 + 0.3 * X, Y), "noise_group": GROUPS},
    ),
    (
        "say nothing of 'scale'",
        {"noise": bw.Noise(scale=FLAT)},
        {"X": X[:2], "y": Y[:2], "noise_sd": 1, "method": "optimize"},
    ),
    ("scatter of the measured y, which is 0", {"noise": bw.Noise(extra_sd=AUTO)}, {"y": 0 * X + 0.1, "noise_sd": 0}),
    ("cannot guess kernel.period", {"kernel": bw.kernels.Periodic(AUTO, 1)}, {}),
    ("needs noise_covariates", {"noise": bw.Noise(scale_slope=AUTO)}, {}),
    ("cannot take a full matrix", {"noise": bw.Noise(dof=4)}, {"noise_sd": None, "noise_cov": np.eye(24)}),
    ("no marginal density", {"noise": bw.Noise(dof=4, scale=FLAT)}, {"method": "optimize"}),
]


@pytest.mark.parametrize(("message", "arguments", "data"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(message, arguments, data):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(basis=LINE, **arguments).fit(**{"X": X, "y": Y, "noise_sd": SD, **data})


def test_type_two_maximum_likelihood_meets_its_fixed_point():
    post = bw.Model(basis=bw.basis.Polynomial(3), prior_precision=FLAT).fit(X, Y, noise_sd=SD, method="optimize")
    assert_allclose(post.hyper["prior_precision"].mean, post.effective_dof / np.sum(post.coef.mean**2), rtol=1e-6)


def test_a_prior_that_the_data_do_not_need_goes_to_its_boundary():
    y = np.tile([1.0, -1.0], 12)
    for spelling, boundary in (("prior_sd", 0), ("prior_precision", np.inf)):
        post = bw.Model(**{spelling: FLAT}).fit(np.ones(24), y, noise_sd=1, method="optimize")
        assert post.hyper[spelling].mean == boundary
        assert post.coef.sd[0] < 1e-8


def test_new_measurements():
    post = bw.Model(basis=LINE, noise=bw.Noise(extra_sd=AUTO)).fit(X, Y, noise_sd=SD * (X > 0), noise_group=GROUPS)
    extra = post.hyper["extra_sd"]
    new = post.predict_observed([1, 1, 1], noise_sd=[0, 0, 2], noise_group=["b", "a", "a"])
    expected = post.predict([1]).sd ** 2 + (extra.mean**2 + extra.sd**2)[[1, 0, 0]] + [0, 0, 4]
    assert_allclose(new.sd**2, expected, rtol=1e-9)
    assert_allclose(np.diag(new.cov), expected, rtol=1e-9)
    assert_allclose(np.quantile(new.sample(100_000, rng=1), [0.05, 0.95], axis=0).T, new.interval(0.9), atol=0.05)
    with pytest.raises(bw.InputError, match="'c', which the fit never saw"):
        post.predict_observed([1], noise_sd=1, noise_group=["c"])
    with pytest.raises(bw.InputError, match="need noise_group too"):
        post.predict_observed([1], noise_sd=1)


def test_student_t_against_integration():
    y, sd = np.array([0.1, -0.4, 0.3, 0.0, 6.0]), np.array([0.3, 0.5, 0.2, 0.4, 0.3])
    post = bw.Model(noise=bw.Noise(dof=3)).fit(np.ones(5), y, noise_sd=sd, rng=1)
    w = np.linspace(-3, 4, 2001)
    density = stats.t(3).pdf((y - w[:, None]) / sd).prod(axis=1)
    density /= density.sum()
    mean, spread = density @ w, np.sqrt(np.cov(w, aweights=density, ddof=0))
    assert_allclose([post.coef.mean[0], post.coef.sd[0]], [mean, spread], atol=0.04 * spread)
    assert_allclose(post.row_weight, density @ (4 / (3 + ((y - w[:, None]) / sd) ** 2)), rtol=0.03)
    new = post.predict_observed([1], noise_sd=1)
    assert_allclose(new.sd**2, spread**2 + 3, rtol=0.01)
    assert_allclose([density @ stats.t(3).cdf(end - w) for end in new.interval()[0]], [0.025, 0.975], atol=1e-3)
    for use in (lambda: post.log_evidence, lambda: post.leverage):
        with pytest.raises(bw.InputError, match="no closed form under Student-t"):
            use()


def test_student_t_discounts_the_outliers(shared):
    table = pd.read_csv(shared / "references" / "hogg2010.csv")
    post = bw.Model("y ~ x", noise=bw.Noise(dof=3)).fit(table, noise_sd="sd", rng=1)
    assert set(np.argsort(post.row_weight)[:3]) == {1, 2, 3}
    clean = np.polyfit(table["x"][4:], table["y"][4:], 1, w=1 / table["sd"][4:])[0]
    assert abs(post.coef.mean[1] - clean) < 2 * post.coef.sd[1]


def test_leave_one_out_warns_where_reweighting_fails(monkeypatch):
    monkeypatch.setattr("bayes_wreg._results.loo_mixture.MOST_REFITS", 0)
    y = np.r_[Y[:12], 500.0]
    post = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(np.ones(13), y)
    with pytest.warns(bw.FitWarning, match="unreliable for row 12 "):
        result = post.loo()
    assert result.warning and np.isnan([result.elpd, result.elpd_i[12]]).all()


def test_a_tail_too_long_to_follow_is_an_error():
    with pytest.raises(bw.FitError, match="cut off"):
        bw.Model(basis=LINE, noise=bw.Noise(extra_sd=bw.Gamma(0.001, 1))).fit(X, Y, noise_sd=1)


def test_a_sampled_posterior_pickles_to_little_more_than_its_rows_and_draws():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((600, 50)), rng.standard_normal(600)
    model = bw.Model(prior_sd=bw.HalfNormal(1), noise=bw.Noise(scale=bw.HalfNormal(2), extra_sd=bw.HalfNormal(1)))
    post = model.fit(X, y, noise_sd=rng.uniform(0.2, 2, 600), noise_group=np.arange(600) % 2, rng=0, draws=300)
    mean, stored = post.coef.mean, pickle.dumps(post)
    assert len(stored) < 2e6  # A factor for each draw would take 25 MB.
    assert_allclose(pickle.loads(stored).coef.mean, mean)
