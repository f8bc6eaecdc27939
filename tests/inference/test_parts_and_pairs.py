"""Awkward problems of each part and each pair against oracles, and proof that this comparison can fail."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import bayes_wreg as bw
from tests.audit import examination, grid, importance, kinds, sinusoids
from tests.audit.density import Density
from tests.audit.examination import examine, examine_fit
from tests.audit.expected import assert_agrees_with_oracle
from tests.audit.kinds import problem_of
from tests.audit.regression import Regression
from tests.audit.report import UNSETTLED

QUICK_SEEDS = {
    "groups": 1000,
    "kernel": 1219,
    "equation": 802,
    "limits": 803,
    "Student-t": 204,
    "errors in x": 241,
    "groups + kernel": 1842,
    "groups + equation": 243,
    "groups + limits": 1026,
    "groups + Student-t": 645,
    "kernel + equation": 846,
    "kernel + limits": 847,
    "kernel + Student-t": 1630,
    "equation + limits": 813,
    "equation + Student-t": 214,
    "limits + Student-t": 1415,
    "limits + errors in x": 434,
    "Student-t + errors in x": 635,
}
"""For speed, each has about the fewest learned values and rows of its kind, among the first 2,000 seeds."""
THREE_VALUES = 55
"""An equation that takes the importance sampler."""
NEAR_RUNS = 11
"""A sinusoid whose two runs lie close together, so that it has few aliases."""
SLOW_SEEDS = [*range(6), *range(18, 24), *range(56, 65), 9, 14, 15, 25, 26, 27, 33, 40, 54, 459, 654]


def slow_if_a_pair_is_sampled(kind, seed):
    is_slow = (
        " + " in kind
        and any(part in kind for part in ("limits", "Student-t", "equation"))
        and kind != "groups + Student-t"
    )
    return pytest.param(kind, seed, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("kind", "seed"), [slow_if_a_pair_is_sampled(*case) for case in [*QUICK_SEEDS.items(), ("equation", THREE_VALUES)]]
)
def test_each_part_and_pair_against_its_oracle(kind, seed):
    assert problem_of(seed)[0] == kind
    assert_agrees_with_oracle(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SLOW_SEEDS)
def test_further_problems_against_their_oracles(seed):
    assert_agrees_with_oracle(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(35, id="a steep line explains an outlier by its error in x"),
        pytest.param(1035, id="a search runs off to where χ² is all rounding"),
        pytest.param(1038, id="the determinant makes a mode that least squares lacks"),
        pytest.param(20054, id="a phase that wraps round flips the signs of the coefficients"),
        pytest.param(20231, id="a peak behind limits may be tall if it is narrow"),
        pytest.param(20432, id="a proposal's axes differ in length by more than its covariance can hold"),
        pytest.param(20449, id="the coefficients have another spread at the end of a parameter's range"),
        pytest.param(30010, id="Gaussians that fill in along the other values are no endless ridge"),
        pytest.param(30646, id="a narrow peak in a gap holds most of its coefficient's variance"),
        pytest.param(31048, id="a kernel explains an outlier at face value"),
        pytest.param(31610, id="a faint plateau holds much of a parameter's variance"),
        pytest.param(40443, id="faint aliases hold much of a prediction's variance"),
        pytest.param(41046, id="a parameter's faint tail holds some of a coefficient's variance"),
        pytest.param(31012, id="a kernel and heavy tails each explain an outlier about as well"),
        pytest.param(31809, id="a group's effect and heavy tails do so"),
        pytest.param(60244, id="limits on one side leave a group's sd the tail of its prior"),
        pytest.param(61859, id="the noise explains all on a plateau that no ridge leads to"),
        pytest.param(60804, id="a faint plateau of Gaussian noise holds much of the variance of dof"),
        pytest.param(62309, id="a very precise row that is wrong is explained by a vast scale"),
        pytest.param(62235, id="errors in x leave faint mass on far steeper lines"),
        pytest.param(64003, id="no draw around a light mode has any density"),
        pytest.param(62007, id="a group's sd beside an equation has nodes too far out for the blocked factor"),
    ],
)
def test_problems_with_a_misleading_mode(seed):
    assert examine_fit(problem_of(seed)[1], seed).verdict == "right"


@pytest.mark.parametrize("seed", [66413, 67631])
def test_too_few_measured_rows_do_not_hold_an_equations_flat_coefficients(seed):
    with pytest.raises(bw.InputError, match=r"4 unknowns, and only [34] of the rows are not limits.*prior_sd"):
        problem_of(seed)[1].fit(seed)


def test_a_long_run_has_thirty_problems_of_each_part_and_pair():
    per_cycle = Counter(" + ".join(parts) for parts in kinds.PARTS_BY_PLACE)
    assert per_cycle.keys() == QUICK_SEEDS.keys()
    assert min(per_cycle.values()) * (2000 // kinds.CYCLE) >= 30


def with_settings(**settings):
    return lambda problem: replace(problem, settings=problem.settings | settings)


def with_factor(field, factor):
    return lambda problem: replace(problem, **{field: factor * getattr(problem, field)})


def fit_instead(monkeypatch, change, only_default_fit=False):
    """Make the package fit a changed problem, while the oracle keeps the right one."""
    fit = Regression.fit

    def fit_changed(problem, seed, **options):
        return fit(problem if options and only_default_fit else change(problem), seed, **options)

    monkeypatch.setattr(Regression, "fit", fit_changed)


SLIGHT_CHANGES = {
    "groups": with_factor("stated_sd", 1.05),
    "kernel": lambda problem: replace(problem, kernel="Matern52"),
    "equation": with_factor("stated_sd", 1.05),
    "limits": with_factor("stated_sd", 1.1),
    "Student-t": with_settings(dof=3.0),
    "errors in x": with_factor("input_sd", 1.2),
}


@pytest.mark.parametrize(
    "kind",
    ["groups", "kernel", "equation", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("limits", "Student-t"))],
)
def test_a_fit_of_a_slightly_different_model_is_flagged(kind, monkeypatch):
    seed = QUICK_SEEDS[kind]
    fit_instead(monkeypatch, SLIGHT_CHANGES[kind])
    assert examine_fit(problem_of(seed)[1], seed).verdict == "off"


@pytest.mark.slow
@pytest.mark.parametrize(("only_default_fit", "verdict"), [(True, "right"), (False, "off")])
def test_a_sampled_fit_is_off_only_if_a_longer_run_is_flagged_too(only_default_fit, verdict, monkeypatch):
    seed = QUICK_SEEDS["errors in x"]
    fit_instead(monkeypatch, SLIGHT_CHANGES["errors in x"], only_default_fit)
    report = examine(problem_of(seed)[1], seed)
    assert report.first_faults
    assert report.verdict == verdict


@pytest.mark.slow
def test_a_longer_run_that_is_refused_clears_nothing(monkeypatch):
    seed = QUICK_SEEDS["errors in x"]
    fit_instead(monkeypatch, SLIGHT_CHANGES["errors in x"])
    monkeypatch.setattr(examination, "MORE_DRAWS", -1)
    assert examine(problem_of(seed)[1], seed).verdict == "off"


def test_an_oracle_with_too_few_points_says_that_it_did_not_settle(monkeypatch):
    seed = QUICK_SEEDS["errors in x"]
    monkeypatch.setattr(grid, "MOST_COORDINATES", 0)
    for name, value in {"PILOT_POINTS": 64, "FIRST_POINTS": 32, "ROUNDS": 1}.items():
        monkeypatch.setattr(importance, name, value)
    assert examine_fit(problem_of(seed)[1], seed).verdict == UNSETTLED


@pytest.mark.slow
@pytest.mark.parametrize("seed", [241, 662], ids=["errors in x", "a sinusoid with three modes"])
@np.errstate(all="ignore")
def test_the_two_oracles_agree_within_their_own_errors(seed):
    problem = problem_of(seed)[1]
    density = Density(problem, problem.settings)
    is_wanted = np.ones((2, len(density.names)), bool)

    *_, on_grid = islice(grid.references(density, is_wanted, fine=False), 3)
    *_, sampled = islice(importance.references(density, is_wanted, fine=False, seed=0), 3)
    assert (on_grid.errors < 0.002 * on_grid.moments[1]).all()
    assert (sampled.errors < 0.02 * on_grid.moments[1]).all()
    assert (np.abs(sampled.moments - on_grid.moments) < 4 * sampled.errors + on_grid.errors).all()


@pytest.mark.parametrize(("factor", "is_right"), [(1.0, True), (2.0, False)])
@pytest.mark.filterwarnings("ignore:.*(separate solutions|presses against):bayes_wreg.FitWarning")
def test_a_sinusoid_against_a_fine_grid(factor, is_right):
    """With the wrong noise, the aliases have the wrong weights."""
    table, sd = sinusoids.generate(NEAR_RUNS)
    post = sinusoids.fit(table, factor * sd, seed=0)
    assert (sinusoids.cdf_difference(post, table, sd) <= sinusoids.TARGET) == is_right
