"""Small inputs on which a search, a rule or a default prior can go wrong without a sign."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayes_wreg as bw
from bayes_wreg._inference import ladder as learn
from bayes_wreg._inference.learned import Fault
from bayes_wreg._results.goodness import residual_scores
from tests.audit import Case, posterior

AUTO, K = bw.Auto(), bw.kernels
Z = np.random.default_rng(0).normal(size=400)
EIGHT = {"x": np.arange(8.0), "y": [0.1, 1.3, 1.8, 3.4, 3.7, 5.2, 6.3, 6.8]}
OUTLIER = {"X": np.ones(8), "y": np.r_[0.3 * Z[:7], 6], "noise_sd": np.linspace(0.25, 0.4, 8)}


def test_the_mode_that_trusts_no_row():
    with pytest.warns(bw.FitWarning, match="prior and the data conflict on 'x0': the data alone give 'x0' = 12 "):
        post = bw.Model(prior_sd=[1.0], noise=bw.Noise(dof=4)).fit(np.ones(3), [12, 12.1, 11.9], noise_sd=0.1, rng=0)
    assert_allclose([post.coef.mean[0], post.coef.sd[0]], [1.435, 1.078], atol=0.05)


def test_the_mode_in_which_the_noise_explains_a_far_prior():
    x = np.array([-0.71, -0.58, -0.68, -0.61, 0.11, -0.93, 0.25, -0.81, -0.24, -0.6, 0.56])
    y = np.array([-487, -139, -16, -31, 580, -101, -86, -36, 5557, 83, 866.0])
    sd = np.array([171, 24, 18, 423, 1604, 35, 57, 482, 4635, 46, 1699.0])
    priors = {"scale": bw.Exponential(1.87), "prior_sd": bw.HalfNormal(186)}
    case = Case("independent", x, y, sd, 2, priors, prior_mean=33522)
    with pytest.warns(bw.FitWarning, match="conflict on"), np.errstate(all="ignore"):
        post, right = case.fit(0), posterior(case, np.arange(11))[0]
    assert_allclose(post.log_evidence, right, atol=0.01)


def uneven_sine():
    rng = np.random.default_rng(3)
    x = np.sort(rng.uniform(0, 20, 25))
    return x, np.sin(2 * np.pi * x / 0.35) + 0.2 * rng.normal(size=25)


def test_a_period_far_below_the_mean_gap():
    model = bw.Model(kernel=K.Periodic(bw.HalfNormal(10), 1, 1))
    (x, y), periods = uneven_sine(), np.linspace(0.349, 0.352, 61)
    covariances = np.exp(-2 * np.sin(np.pi * (x[:, None] - x) / periods[:, None, None]) ** 2) + 0.04 * np.eye(25)
    best = periods[np.argmax([stats.multivariate_normal(cov=each).logpdf(y) for each in covariances])]
    assert_allclose(model.fit(x, y, noise_sd=0.2, method="optimize").hyper["kernel.period"].mean, best, atol=5e-5)


@pytest.mark.slow
def test_a_period_and_its_double_share_the_mass():
    post = bw.Model(kernel=K.Periodic(bw.HalfNormal(10), 1, 1)).fit(*uneven_sine(), noise_sd=0.2)
    assert_allclose(np.mean(np.abs(post.hyper["kernel.period"].sample(20_000, rng=0) - 0.35) < 0.005), 0.97, atol=0.01)


@pytest.mark.slow
def test_a_search_for_a_period_that_is_cut_short_gives_its_range():
    x, y = uneven_sine()
    with pytest.raises(bw.FitError, match=r"covered only periods from 0\.0001\d* to "):
        bw.Model(kernel=K.Periodic(bw.LogNormal(-5, 3), 1, 1)).fit(x, y, noise_sd=0.2, method="optimize")


def test_leave_one_out_follows_a_row_that_holds_the_scatter_up():
    model = bw.Model(noise=bw.Noise(extra_sd=bw.HalfNormal(3)))
    loo = model.fit(np.ones(5), [5.1, 1, -0.5, 0, 0.1], noise_sd=[0.1, 0.5, 0.4, 0.3, 0.2]).loo()
    assert_allclose(loo.elpd_i[0], -6.305, atol=1e-3)


def test_leave_one_out_refits_a_gross_outlier():
    y = np.r_[Z[:12], 500.0]
    loo = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(np.ones(13), y).loo()
    others = [(y[row], np.delete(y, row)) for row in range(13)]
    right = [stats.t(11, each.mean(), each.std(ddof=1) * np.sqrt(13 / 12)).logpdf(at) for at, each in others]
    assert_allclose(loo.elpd_i, right, atol=1e-4)


def test_leave_one_out_says_how_it_was_computed():
    fixed = bw.Model("y ~ x").fit(EIGHT, noise_sd=0.3).loo()
    assert str(fixed).startswith("Leave-one-out of 8 rows: exact.\n")
    assert "posterior samples" not in repr(fixed) and "elpd_loo" in repr(fixed)


@pytest.fixture(scope="module")
def student():
    return bw.Model(noise=bw.Noise(dof=3)).fit(**OUTLIER, rng=0)


def student_grid():
    """The mean's values (W, 1), the standardised residuals there (W, N), and each row's log density."""
    w = np.linspace(-4, 8, 6001)[:, None]
    scaled = (OUTLIER["y"] - w) / OUTLIER["noise_sd"]
    return w, scaled, stats.t(3).logpdf(scaled) - np.log(OUTLIER["noise_sd"])


def test_leave_one_out_under_student_t(student):
    _, scaled, own = student_grid()
    without = special.softmax(own.sum(axis=1, keepdims=True) - own, axis=0)
    loo = student.loo()
    assert "importance sampling" in str(loo) and loo.pareto_k.max() < 0.5
    assert_allclose(loo.elpd_i, np.log(np.sum(without * np.exp(own), axis=0)), atol=0.05)
    z = stats.norm.ppf(np.sum(without * stats.t(3).cdf(scaled), axis=0))
    assert_allclose(residual_scores(student._fit), z, atol=0.05)


def test_what_one_cauchy_row_identifies_has_no_sd():
    table = {"g": list("aaaab"), "y": [0, 0.3, -0.2, 0.1, 2]}
    post = bw.Model("y ~ g", noise=bw.Noise(dof=1)).fit(table, noise_sd=1, rng=0)
    with pytest.warns(bw.FitWarning, match="sd does not exist"):
        assert np.isnan(post.coef.sd).tolist() == [False, True]
    with pytest.warns(bw.FitWarning, match="sd does not exist"):
        assert np.isnan(post.predict({"g": ["a", "b"]}).sd).tolist() == [False, True]


def heavy(seed):
    model = bw.Model("y ~ x", prior_sd=bw.LogNormal(0, 2.5), noise=bw.Noise(scale=AUTO))
    x = np.arange(10)
    return model.fit({"x": x, "y": 3 * x + np.cos(x)}, noise_group=x % 2, rng=seed)


@pytest.mark.parametrize("seed", range(3))
def test_an_sd_that_draws_cannot_give(seed):
    post = heavy(seed)
    with pytest.warns(bw.FitWarning, match="prior_sd has tails so heavy that its sd"):
        assert np.isnan(post.hyper["prior_sd"].sd)
    assert np.isfinite(post.coef.sd).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tails so heavy")
def test_diagnostics_and_printed_digits_match_the_spread_over_seeds():
    fits = [heavy(seed) for seed in range(48)]
    table = fits[0].diagnostics()
    assert list(table) == ["ess", "r_hat", "mcse"] and table.index.equals(fits[0].summary().index)
    assert (table["ess"] > 400).all() and (table["r_hat"] < 1.02).all()
    spread = np.std([each.summary()["mean"] for each in fits], axis=0, ddof=1)
    typical_error = np.sqrt(np.mean([each.diagnostics()["mcse"] ** 2 for each in fits], axis=0))
    assert (np.abs(np.log(typical_error / spread)) < np.log(2)).all()
    for line, error in zip(repr(fits[0]).splitlines()[2 : 2 + len(table)], spread, strict=True):
        last_digit = 10.0 ** -len(line.split()[1].partition(".")[2])
        assert error / 5 < last_digit < 30 * error


def test_diagnostics_where_nothing_was_drawn():
    table = bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)).fit(EIGHT).diagnostics()
    assert_allclose(table, [[np.nan, np.nan, 0]] * 3)


def test_a_useless_row_does_not_shrink_a_prior():
    model = bw.Model("y ~ x", noise=bw.Noise(scale=AUTO))
    assert_allclose(model.fit(EIGHT, noise_precision=[1] * 7 + [1e-8]).coef.sd[1], 0.07, rtol=0.05)
    far = {"x": np.r_[EIGHT["x"], 1e6], "y": np.r_[EIGHT["y"], 0]}
    model = bw.Model("y ~ x", prior_sd=AUTO)
    assert model.fit(far, noise_sd=[1] * 8 + [1e7]).model.prior_sd == model.fit(EIGHT, noise_sd=1).model.prior_sd


@pytest.mark.parametrize("y", [[0.30, 0.31, 0.29], [0.3, 0.3, 0.3]])
def test_rows_that_agree_by_chance_do_not_rule_out_scatter(y):
    post = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=AUTO)).fit({"y": y}, noise_sd=[0.2, 0.25, 0.3])
    assert post.model.noise.extra_sd == bw.HalfNormal(0.25)
    assert post.hyper["extra_sd"].interval()[1] > 0.2


def test_a_kernel_that_has_become_white_noise():
    x, model = np.linspace(0, 10, 40), bw.Model(kernel=K.RBF(AUTO, AUTO))
    with pytest.warns(bw.FitWarning, match="white noise: it follows every row, with 40 effective"):
        result = model.fit(x, np.sin(x) + 0.3 * Z[:40], noise_sd=0.003).goodness_of_fit()
    assert np.isnan(result.p_value) and "consistent" not in repr(result)
    assert 0.01 < model.fit(x, np.sin(x) + 0.3 * Z[:40], noise_sd=0.3).goodness_of_fit().p_value < 0.99


@pytest.mark.parametrize(
    ("model", "pair"),
    [
        (bw.Model("y ~ id", prior_sd={"id": bw.HalfNormal(1)}, noise=bw.Noise(scale=AUTO)), "scale and prior_sd.id"),
        (bw.Model("y ~ 1", noise=bw.Noise(scale=AUTO, extra_sd=AUTO)), "extra_sd and scale"),
    ],
)
def test_two_sds_that_only_their_priors_tell_apart(model, pair):
    with pytest.warns(bw.FitWarning, match=f"Only their priors tell {pair} apart"):
        model.fit({"id": list("abcdef"), "y": Z[:6]}, noise_sd=1)
    model.fit({"id": list("aabbcc"), "y": Z[:6]}, noise_sd=[1, 2, 1, 2, 1, 2])


def test_a_hyperprior_in_conflict_with_the_data():
    with pytest.warns(bw.FitWarning, match="conflict on scale: they call for far more than HalfNormal"):
        bw.Model(noise=bw.Noise(scale=bw.HalfNormal(0.1))).fit(np.ones(20), 30 * Z[:20])


def test_a_conflict_under_stated_noise_is_printed_even_where_chi2_hides_it():
    post = bw.Model(prior_sd=[0.01]).fit(np.ones(400), 0.35 + 0.95 * Z, noise_sd=1)
    assert 0.01 < post.goodness_of_fit().p_value < 0.99
    assert "conflict on 'x0'" in " ".join(repr(post).split())


@pytest.fixture
def without_compiler():
    from bayes_wreg.pymc._compile import interpreted

    with interpreted():
        yield


@pytest.mark.slow
def test_draws_that_cannot_be_trusted():
    """Any one row may be the precise one, which makes many narrow modes; and summaries leave no NUTS to turn to."""
    model = bw.Model(noise=bw.Noise(scale=bw.LogNormal(0, 6)))
    summaries = model.summarize(np.ones(12), Z[:12], noise_group=np.arange(12))
    with pytest.raises(bw.FitError, match="draws of this fit cannot be trusted"):
        model.fit(summaries, rng=0, draws=200)


def test_draws_that_run_to_the_end_of_float64():
    """A fifth of this prior's mass lies under 1e-70."""
    model = bw.Model(prior_sd=bw.Gamma(0.01, 1), noise=bw.Noise(scale=bw.HalfNormal(1)))
    summaries = model.summarize(np.ones(12), Z[:12], noise_group=np.arange(12) % 2)
    with pytest.raises(bw.FitError, match="'prior_sd' reaches values too extreme"):
        model.fit(summaries, rng=0, draws=200)


@pytest.mark.slow
def test_nuts_takes_over_from_chains_that_fail(monkeypatch):
    model = bw.Model(noise=bw.Noise(scale=bw.LogNormal(0, 1)))
    data = {"X": np.ones(30), "y": Z[:30], "noise_group": np.arange(30) % 3, "rng": 0, "progress": False}
    sampled, sample = model.fit(**data), learn.sample
    monkeypatch.setattr(learn, "sample", lambda *given, **named: (sample(*given, **named)[0], Fault("they stuck", [])))
    rescued = model.fit(**data)
    assert "NUTS" in repr(rescued) and "NUTS" not in repr(sampled)
    error = np.hypot(rescued.diagnostics()["mcse"], sampled.diagnostics()["mcse"])
    assert (np.abs(rescued.summary()["mean"] - sampled.summary()["mean"]) < 4 * error).all()


@pytest.mark.slow
@pytest.mark.usefixtures("without_compiler")
def test_student_t_under_nuts():
    post = bw.Model(noise=bw.Noise(dof=3)).fit(**OUTLIER, method="nuts", rng=0, progress=False)
    w, scaled, own = student_grid()
    weights = special.softmax(own.sum(axis=1))
    mean, sd = weights @ w[:, 0], np.sqrt(np.cov(w[:, 0], aweights=weights, ddof=0))
    assert "NUTS" in repr(post)
    assert_allclose([post.coef.mean[0], post.coef.sd[0]], [mean, sd], atol=0.05 * sd)
    assert_allclose(post.row_weight, weights @ (4 / (3 + scaled**2)), rtol=0.03)


@pytest.mark.slow
def test_an_sd_that_rests_on_a_far_tail_comes_from_the_weighted_proposals():
    """The experts have four rows to spare, so that 4,000 draws miss a seventh of the sd of their noise."""
    crews = bw.datasets.two_crews()
    model = bw.Model(basis=bw.basis.Polynomial(5), prior_precision=bw.Auto(), noise=bw.Noise(scale=bw.Auto()))

    def scales(**options):
        return model.fit(crews["x"], crews["y"], noise_group=crews["crew"], **options).hyper["scale"]

    many_draws = scales(rng=0, draws=250_000).sample(10**6, rng=0)
    np.testing.assert_allclose(np.median([scales(rng=seed).sd for seed in range(5)], axis=0), many_draws.std(0), 0.06)
