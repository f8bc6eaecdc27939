"""Refusals and warnings, for tests that must list each one as expected."""

import warnings
from contextlib import contextmanager

import bayes_wreg as bw

REFUSALS = (bw.InputError, bw.FitError)

MISFIT = "χ² is too large"
SERIAL = "residuals correlate"
BY_CHANCE = {MISFIT, SERIAL}
"""These are tests at a level of 1% or less, which a right model fails now and then."""

WARNING_KINDS = {
    "Neighbouring residuals": SERIAL,
    "the data scatter more than their errors allow": MISFIT,
    "conflict on": "prior conflict",
    "Only their priors": "only priors tell apart",
    "does not exist": "no moment",
    "is unreliable for": "unreliable rows",
    "presses against": "presses against a bound",
    "separate solutions": "separate modes",
}
"""A short name for a warning, by some words of its message. Any other warning goes by its whole message."""


@contextmanager
def recorded_warnings():
    """Give a list that holds, after the block, each warning that the test suite would otherwise raise as an error."""
    messages = []
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", bw.FitWarning)
        warnings.filterwarnings("always", category=RuntimeWarning, module="bayes_wreg")
        try:
            yield messages
        finally:
            messages.extend(record.message for record in records)


def warning_kind(warning):
    message = str(warning)
    return next((kind for words, kind in WARNING_KINDS.items() if words in message), message)


def distort(monkeypatch, moment, factor):
    """Make every fit give its "mean" or "sd" times a factor, to show that a test would notice."""
    right_moment = getattr(bw.Distribution, moment).fget
    monkeypatch.setattr(bw.Distribution, moment, property(lambda distribution: factor * right_moment(distribution)))
