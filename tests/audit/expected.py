"""What the tests expect of each problem that they use: right numbers, and just the events that are listed here."""

from tests.audit.examination import examine
from tests.audit.kinds import problem_of
from tests.audit.noise_problems import generate


def without_moments(*moments):
    return {"summary warns: no moment", *(f"NaN: {moment}" for moment in moments)}


MISFIT = {"fit warns: χ² is too large"}
CONFLICT = {"fit warns: prior conflict"}
EXPECTED_EVENTS = {
    0: CONFLICT | {"fit warns: only priors tell apart"},
    1: without_moments("mean of prior_precision", "sd of prior_precision"),
    6: without_moments("sd of prior_sd"),
    8: CONFLICT,
    9: without_moments("sd of coefficient 0", "sd of curve 0", "sd of curve 1", "sd of extra_sd"),
    10: MISFIT,
    11: CONFLICT,
    12: MISFIT,
    14: CONFLICT,
    22: MISFIT,
    29: CONFLICT | MISFIT,
    34: CONFLICT,
    36: CONFLICT,
    390: CONFLICT,
    1427: CONFLICT,
    3378: CONFLICT,
    3459: CONFLICT,
    3533: CONFLICT,
    3836: CONFLICT,
    4293: CONFLICT,
}
"""By the seed of `noise_problems.generate`, every refusal, warning, NaN and unsettled grid."""

AT_BOUND = {"fit warns: presses against a bound"}
SEPARATE_MODES = {"fit warns: separate modes"}
EXPECTED_OF_PARTS = {
    **dict.fromkeys([14, 20, 55, 57, 58, 64, 214, 243, 802, 813, 846], AT_BOUND),
    25: AT_BOUND | without_moments("sd of group_sd.g[Intercept]"),
    54: AT_BOUND | SEPARATE_MODES,
    434: without_moments("sd of Intercept", "sd of x", "sd of curve 0", "sd of curve 1"),
    654: AT_BOUND | SEPARATE_MODES | without_moments("sd of a", "sd of curve 0"),
}
"""The same, by the seed of `kinds.problem_of`."""


def assert_as_expected(report, events, seed):
    """Every number is right, and the events are just those listed: no more, and no fewer."""
    assert report.events == events, f"seed {seed} gave {sorted(report.events)}"
    assert not report.faults, report.faults


def assert_agrees_with_grid(seed):
    assert_as_expected(examine(generate(seed), seed), EXPECTED_EVENTS.get(seed, set()), seed)


def assert_agrees_with_oracle(seed):
    assert_as_expected(examine(problem_of(seed)[1], seed), EXPECTED_OF_PARTS.get(seed, set()), seed)
