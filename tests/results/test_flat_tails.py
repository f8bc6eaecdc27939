"""Draws and importance weights with a tail that no Pareto distribution fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from bayes_wreg._results.pareto import smoothed_weights


def intercept_with(sd):
    return bw.Model("y ~ 1").fit({"y": [0.0]}, noise_sd=sd)


@pytest.mark.parametrize("sd", [20, 36, 120])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_exponential_of_a_vague_intercept_has_an_interval(sd, sign):
    derived = intercept_with(sd).derive(f"{sign} * exp(Intercept)", rng=0)
    with pytest.warns(bw.FitWarning, match="tails so heavy"):
        row = derived.to_frame().iloc[0]
    assert row[["mean", "sd"]].isna().all()
    ends = np.sort(np.log(sign * row[["lower", "upper"]].to_numpy()))
    assert_allclose(ends, stats.norm(0, sd).interval(0.95), rtol=0.02)


def test_a_probability_that_piles_up_at_both_ends_has_moments():
    derived = intercept_with(36).derive("1 / (1 + exp(-Intercept))", rng=0)
    values = stats.logistic.cdf(stats.norm(0, 36).ppf(np.arange(0.5, 10_000) / 10_000))
    assert_allclose([derived.mean, derived.sd], [values.mean(), values.std()], atol=0.007)


def test_weights_whose_largest_are_equal_are_left_as_they_are():
    varying = np.random.default_rng(0).normal(size=1000)
    log_likelihood = np.column_stack([varying.clip(0), np.zeros(1000), varying])
    log_weights, pareto_k = smoothed_weights(log_likelihood)
    raw = np.exp(-log_likelihood) / np.exp(-log_likelihood).sum(axis=0)
    assert_allclose(np.exp(log_weights[:, :2]), raw[:, :2])
    assert_allclose(pareto_k[:2], 0)
    assert np.corrcoef(log_weights[:, 2], -varying)[0, 1] > 0.99


def test_too_few_draws_for_a_tail_are_unreliable():
    assert np.isposinf(smoothed_weights(np.random.default_rng(0).normal(size=(20, 3)))[1]).all()
