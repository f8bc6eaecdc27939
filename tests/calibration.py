"""Simulation-based calibration: where the truth is drawn from the prior, its posterior cdf is uniform.

The cdf's normal score is then standard normal, and if the posterior is too narrow by a factor, the scores are too wide
by it. So each unknown's sum of squared scores is compared with χ², which sees the width, and its cdfs with the uniform
by Kolmogorov and Smirnov's test, which sees a shift. Bonferroni's bound covers the unknowns however they correlate.

Set BAYES_WREG_SBC to a number of simulations for a longer run.
"""

import os

import numpy as np
from scipy import stats

from tests.outcomes import BY_CHANCE, REFUSALS, recorded_warnings, warning_kind

RUNS = 100
"""Enough to catch, nine times in ten, one unknown among five whose sd is 30% too small."""

LONG_RUNS = 250
"""Those of benchmarks/calibration.py: enough to catch as often one unknown among eight whose sd is 20% too small."""

WIDTH_LEVEL = 0.002
SHIFT_LEVEL = 0.001
"""The chances that a right posterior fails each of the two tests."""

SAMPLING = {"chains": 16, "draws": 100}
"""Gibbs chains move together, so many short ones cost the least."""

LEAST_TAIL = 0.5 / (SAMPLING["chains"] * SAMPLING["draws"])
"""The tail probability of a truth that lies beyond all the draws."""


def squared_scores(cdfs):
    return stats.norm.ppf(np.clip(cdfs, LEAST_TAIL, 1 - LEAST_TAIL)) ** 2


def is_miscalibrated(cdfs):
    """For each unknown, whether its cdfs at the truth, (..., runs, unknowns), fail either test. A NaN fails."""
    runs, unknowns = cdfs.shape[-2:]

    least, most = stats.chi2(runs).interval(1 - WIDTH_LEVEL / unknowns)
    sum_of_squares = squared_scores(cdfs).sum(axis=-2)
    has_right_width = (least < sum_of_squares) & (sum_of_squares < most)

    midpoints = (np.arange(runs)[:, None] + 0.5) / runs
    distance = np.abs(np.sort(cdfs, axis=-2) - midpoints).max(axis=-2) + 0.5 / runs
    has_right_place = distance < stats.kstwo(runs).isf(SHIFT_LEVEL / unknowns)

    return ~(has_right_width & has_right_place)


def cdfs_at_truth(post, truth):
    """`truth` holds the coefficients as "w", and each hyperparameter by its name."""
    distributions = {"w": post.coef, **post.hyper}
    return np.hstack([distributions[name].cdf(value) for name, value in truth.items()])


def run_once(simulate, run):
    """The cdfs at the truth, and the kinds of refusal and warning. A refused fit counts with what posterior it has."""
    fit, truth = simulate(np.random.default_rng(run))
    events = set()
    with recorded_warnings() as messages:
        try:
            post = fit()
        except REFUSALS as refusal:
            post = getattr(refusal, "posterior", None)
            assert post is not None, f"run {run} was refused, and left no posterior: {refusal}"
            events.add("refused")
        cdfs = cdfs_at_truth(post, truth)

    return cdfs, events | {warning_kind(message) for message in messages}


def assert_calibrated(simulate, runs=RUNS, expected_events=None):
    """`simulate(rng)` gives a function that fits its data, and the truth. No run is left out of the sample.

    `expected_events` lists, by run, the kinds of each refusal and warning. It covers only the first `runs`, so those
    of a longer run are printed.
    """
    results = [run_once(simulate, run) for run in range(max(runs, int(os.environ.get("BAYES_WREG_SBC", 0))))]
    cdfs = np.array([cdf for cdf, _ in results])
    events = {run: kinds - BY_CHANCE for run, (_, kinds) in enumerate(results) if kinds - BY_CHANCE}
    print(f"rms scores: {np.sqrt(squared_scores(cdfs).mean(axis=0)).round(2)}; events: {events}")

    listable_events = {run: kinds for run, kinds in events.items() if run < runs}
    assert listable_events == (expected_events or {}), f"the runs gave {listable_events}"
    assert not is_miscalibrated(cdfs).any(), f"unknowns {np.flatnonzero(is_miscalibrated(cdfs))} are miscalibrated"
    assert sum(bool(kinds & BY_CHANCE) for _, kinds in results) <= 0.05 * len(results), "a right model warns too often"
