"""Awkward problems against dense grids, and proof that this comparison can fail."""

import warnings

import numpy as np
import pytest

import bayes_wreg as bw
from tests.audit import assert_agrees_with_grid, noise_comparison
from tests.audit.reference import UnresolvedError
from tests.outcomes import REFUSALS, distort

QUICK_SEEDS = [*range(10), 390]
SLOW_SEEDS = range(10, 40)

SOUND_SEED = 2
"""A problem for which nothing is listed as expected."""
CONFLICTED_SEED = 8
"""One that is expected to warn of its prior, which must excuse nothing else."""

either_seed = pytest.mark.parametrize("seed", [SOUND_SEED, CONFLICTED_SEED])


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_awkward_problems_against_dense_grids(seed):
    assert_agrees_with_grid(seed)


@either_seed
@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize(("owner", "method"), [(bw.Model, "fit"), (bw.Posterior, "loo")])
def test_an_unlisted_refusal_fails(owner, method, refusal, seed, monkeypatch):
    def refuse(*arguments, **options):
        raise refusal("This cannot be done.")

    monkeypatch.setattr(owner, method, refuse)
    with pytest.raises(AssertionError, match=f"{method} refused"):
        assert_agrees_with_grid(seed)


@either_seed
def test_an_unlisted_warning_fails(seed, monkeypatch):
    fit = bw.Model.fit

    def warn_and_fit(*arguments, **options):
        warnings.warn(bw.FitWarning("These draws are poor."), stacklevel=1)
        return fit(*arguments, **options)

    monkeypatch.setattr(bw.Model, "fit", warn_and_fit)
    with pytest.raises(AssertionError, match="fit warns: These draws are poor"):
        assert_agrees_with_grid(seed)


def test_a_listed_warning_that_is_not_given_fails(monkeypatch):
    fit = bw.Model.fit

    def fit_silently(*arguments, **options):
        with warnings.catch_warnings(action="ignore"):
            return fit(*arguments, **options)

    monkeypatch.setattr(bw.Model, "fit", fit_silently)
    with pytest.raises(AssertionError, match=r"gave \[\]"):
        assert_agrees_with_grid(CONFLICTED_SEED)


@either_seed
@pytest.mark.parametrize("moment", ["mean", "sd"])
def test_an_unlisted_nan_fails(moment, seed, monkeypatch):
    distort(monkeypatch, moment, np.nan)
    with pytest.raises(AssertionError, match=f"NaN: {moment} of coefficient 0"):
        assert_agrees_with_grid(seed)


@either_seed
@pytest.mark.parametrize("moment", ["mean", "sd"])
def test_an_error_of_five_percent_fails(moment, seed, monkeypatch):
    distort(monkeypatch, moment, 1.05)
    with pytest.raises(AssertionError, match=f"{moment} of .*, not "):
        assert_agrees_with_grid(seed)


def test_an_unlisted_grid_that_does_not_settle_fails(monkeypatch):
    def never_settle(*arguments):
        raise UnresolvedError

    monkeypatch.setattr(noise_comparison, "posterior", never_settle)
    with pytest.raises(AssertionError, match="oracle did not settle"):
        assert_agrees_with_grid(SOUND_SEED)
