"""The test of calibration passes right posteriors, and catches wrong ones."""

import warnings

import numpy as np
import pytest
from scipy import special

import bayes_wreg as bw
from tests.calibration import LONG_RUNS, RUNS, assert_calibrated, is_miscalibrated
from tests.outcomes import REFUSALS

UNKNOWNS = 5
"""No simulation of limits, Student-t noise or errors in x has more."""

MOST_UNKNOWNS = 8
"""No simulation of the long run has more."""

correlations = pytest.mark.parametrize("correlation", [0, 0.9])


def share_that_fail(repeats, correlation, sd_factor=1.0, shift=0.0, runs=RUNS, unknowns=UNKNOWNS):
    """Of whole calibrations, where each posterior's sds are multiplied by a factor and its means moved by some sds."""
    rng = np.random.default_rng(0)
    common = np.sqrt(correlation) * rng.normal(size=(repeats, runs, 1))
    scores = common + np.sqrt(1 - correlation) * rng.normal(size=(repeats, runs, unknowns))
    return is_miscalibrated(special.ndtr((scores - shift) / sd_factor)).any(axis=-1).mean()


@correlations
def test_a_right_posterior_fails_under_once_in_200(correlation):
    assert share_that_fail(10_000, correlation) < 1 / 200


@correlations
@pytest.mark.parametrize("sd_factor", [0.7, [0.7, 1, 1, 1, 1]], ids=["all unknowns", "one unknown"])
def test_sds_30_percent_too_small_are_caught_nine_times_in_ten(sd_factor, correlation):
    assert share_that_fail(2000, correlation, sd_factor=np.array(sd_factor)) > 0.9


@correlations
def test_the_long_run_catches_one_sd_20_percent_too_small_nine_times_in_ten(correlation):
    sd_factor = np.r_[0.8, np.ones(MOST_UNKNOWNS - 1)]
    assert share_that_fail(3000, correlation, sd_factor, runs=LONG_RUNS, unknowns=MOST_UNKNOWNS) > 0.9


@pytest.mark.parametrize("error", [{"sd_factor": 1.5}, {"shift": 0.6}], ids=["too wide", "shifted"])
def test_other_errors_are_caught_nine_times_in_ten(error):
    assert share_that_fail(2000, 0.9, **error) > 0.9


def mean_of_four_rows(stated_sd=1.0, before_fit=lambda: None):
    """A simulation whose true noise has an sd of 1."""

    def simulate(rng):
        mean = rng.normal(0, 10, size=1)
        y = rng.normal(mean, 1, size=4)

        def fit():
            before_fit()
            return bw.Model(prior_sd=[10]).fit(np.ones(4), y, noise_sd=stated_sd)

        return fit, {"w": mean}

    return simulate


def test_fits_with_understated_errors_fail():
    assert_calibrated(mean_of_four_rows())
    with pytest.raises(AssertionError, match="miscalibrated"):
        assert_calibrated(mean_of_four_rows(stated_sd=0.7))


def test_a_warning_must_be_listed():
    simulate = mean_of_four_rows(before_fit=lambda: warnings.warn(bw.FitWarning("Poor draws."), stacklevel=1))
    assert_calibrated(simulate, 2, {0: {"Poor draws."}, 1: {"Poor draws."}})
    with pytest.raises(AssertionError, match="Poor draws"):
        assert_calibrated(simulate, 2, {0: {"Poor draws."}})


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refused_run_is_not_dropped(refusal):
    def refuse():
        raise refusal("This cannot be done.")

    with pytest.raises(AssertionError, match="run 0 was refused"):
        assert_calibrated(mean_of_four_rows(before_fit=refuse))
