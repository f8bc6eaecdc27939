"""Faults that the generated problems have shown, each with its right value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayes_wreg as bw
from tests.audit import generate


@pytest.mark.slow
def test_student_t_chains_leave_a_narrow_mode():
    post = generate(1206).fit(1206)
    assert_allclose(post.coef.mean, -0.798, atol=4 * post.diagnostics()["mcse"].iloc[0])
    assert_allclose(post.coef.sd, 0.172, rtol=0.15)


def test_an_sd_that_rests_on_a_mode_too_rare_to_draw():
    y, sd = np.array([0, 3, 3.6, 2.4]), np.array([1e-6, 0.1, 0.1, 0.1])
    w = np.union1d(np.linspace(-3, 6, 20001), 1e-6 * np.sinh(np.linspace(-13, 13, 4001)))
    mass = special.softmax(stats.t(3).logpdf((y - w[:, None]) / sd).sum(axis=1) + np.log(np.gradient(w)))
    far = w > 1
    assert mass[far].sum() < 1e-4 and mass[far] @ w[far] ** 2 > 0.9 * mass @ w**2
    post = bw.Model(noise=bw.Noise(dof=3)).fit(np.ones(4), y, noise_sd=sd, rng=0, draws=200)
    with pytest.warns(bw.FitWarning, match="sd does not exist or cannot be had"):
        assert np.isnan(post.coef.sd).all()
    assert_allclose(post.coef.interval()[0], np.interp([0.025, 0.975], np.cumsum(mass), w), rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2037, 2583])
def test_an_sd_that_rests_on_student_t_tails(seed):
    """One precise row under dof=2, and two rows under a learned dof: draws give half the sd or less."""
    post = generate(seed).fit(seed)
    with pytest.warns(bw.FitWarning, match="sd does not exist or cannot be had"):
        assert np.isnan(post.coef.sd).any()


def test_two_rows_under_a_learned_dof_give_no_sd():
    """The density falls as |w|^−(2ν + 2), so every ν up to ½ adds an infinite variance. The draws show none of it."""
    post = generate(7968).fit(7968)
    with pytest.warns(bw.FitWarning, match="its sd does not exist"):
        assert np.isnan(post.coef.sd).all()
    assert -2869 < post.coef.mean[0] < -2342


@pytest.mark.parametrize(("seed", "moment"), [(1299, "mean"), (1538, "mean"), (1488, "mean"), (1657, "sd")])
def test_a_precision_has_only_the_moments_of_its_prior(seed, moment):
    """The likelihood levels off as the precision grows, though perhaps only far out."""
    post = generate(seed).fit(seed)
    with pytest.warns(bw.FitWarning, match=f"its {moment} does not exist"):
        assert np.isnan(getattr(post.hyper["prior_precision"], moment))


@pytest.mark.parametrize(("seed", "sd"), [(1998, 1749), (2334, 561.8)])
def test_an_sd_that_rests_on_faint_mass_is_integrated(seed, sd):
    assert_allclose(generate(seed).fit(seed).hyper["prior_precision"].sd, sd, rtol=0.01)


@pytest.mark.slow
def test_rows_that_leave_few_effective_draws_are_fitted_again():
    """Their Pareto k is under 0.5, and is marked as 0 after a refit."""
    assert not generate(1553).fit(1553).loo().pareto_k[:2].any()


def test_leave_one_out_with_mass_on_a_thin_ridge():
    """Without row 7 a tenth of the mass has all the scatter in `scale`, on a ridge 10% wide."""
    case = generate(1257)
    with pytest.warns(bw.FitWarning, match="Only their priors"):
        loo = case.fit(0).loo()
    scale, extra = np.exp(np.linspace(-8, 6.5, 700))[:, None], np.exp(np.linspace(-8, 14, 700))
    prior = stats.halfnorm.logpdf(scale, scale=case.priors["scale"].sigma) + np.log(scale * extra)
    prior += stats.halfcauchy.logpdf(extra, scale=case.priors["extra_sd"].beta)
    variance = (scale * case.sd[0]) ** 2 + extra**2

    def evidence(y):
        of_mean = variance + len(y) * case.fixed["prior_sd"] ** 2
        fit = len(y) * (y.var() / variance + y.mean() ** 2 / of_mean + np.log(2 * np.pi))
        return special.logsumexp(prior - (fit + (len(y) - 1) * np.log(variance) + np.log(of_mean)) / 2)

    assert_allclose(loo.elpd_i[7], evidence(case.y) - evidence(np.delete(case.y, 7)), atol=2e-3)


@pytest.mark.slow
def test_a_scale_whose_variance_lies_in_faint_student_t_tails_has_no_sd():
    """The draws give about two thirds of the sd that a grid gives."""
    post = generate(9743).fit(9743)
    with pytest.warns(bw.FitWarning, match="scale has tails so heavy that its sd"):
        assert np.isnan(post.hyper["scale"].sd)
