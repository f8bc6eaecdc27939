"""The z scores mean what they say, for independent, sticky and antithetic chains."""

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from bayes_wreg._results.agreement import Moments, compare, limit

K = 150


def claim(error=0.0, mean=0.0):
    return Moments(np.zeros(K) + mean, np.ones(K), np.eye(K), np.full(K, error), np.zeros(K))


def chains(lag_one):
    noise = np.random.default_rng(0).normal(size=(4, 1050, K))
    return lfilter([np.sqrt(1 - lag_one**2)], [1, -lag_one], noise, axis=1)[:, 50:]


@pytest.mark.parametrize("lag_one", [0.0, 0.6, -0.4])
def test_z_is_standard_normal_for_a_right_answer(lag_one):
    found = compare(chains(lag_one), claim())
    for z in (found.z_mean, found.z_sd):
        assert np.sqrt(np.mean(z**2)) == pytest.approx(1, abs=3.5 / np.sqrt(2 * K))
    # The largest of 11,175 standard normal numbers is about 4.
    assert 3.3 < np.abs(found.z_correlation).max() < limit([found]) < 6.5


def test_the_fit_s_own_error_counts():
    noisy = claim(0.05, np.random.default_rng(1).normal(0, 0.05, K))
    assert np.sqrt(np.mean(compare(chains(0.0), noisy).z_mean ** 2)) == pytest.approx(1, abs=3.5 / np.sqrt(2 * K))


def test_one_wrong_correlation_among_thousands_is_found():
    draws = chains(0.0)
    draws[..., 7] = 0.15 * draws[..., 3] + np.sqrt(1 - 0.15**2) * draws[..., 7]
    found = compare(draws, claim())
    assert found.pairs[np.abs(found.z_correlation) > limit([found])].tolist() == [[3, 7]]


def test_an_sd_that_rests_on_a_tail_which_no_draw_reaches():
    """This log-normal has an sd of 9 million, of which 20,000 draws show only a small part."""
    law = stats.lognorm(4)
    claim = Moments(*np.array([[law.mean()], [law.std()]]), np.array([[law.var()]]), np.zeros(1), np.zeros(1))
    rng = np.random.default_rng(0)
    agreement = compare(law.rvs((4, 1000, 1), random_state=rng), claim, law.rvs((20_000, 1), random_state=rng))
    assert agreement.compressed.all()
    assert np.abs([agreement.z_mean, agreement.z_sd]).max() < limit([agreement])
