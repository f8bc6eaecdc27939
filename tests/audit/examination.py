"""Fit one problem with the default settings, and judge the fit."""

import time
from copy import deepcopy

import numpy as np

from tests.audit.noise_comparison import compare_with_grid
from tests.audit.noise_problems import Case
from tests.audit.part_comparison import compare_with_oracle
from tests.audit.reference import UnresolvedError
from tests.audit.report import UNSETTLED, Report

MORE_DRAWS = 10_000
"""Ten times the default. Chance flags some sampled fits, but hardly ever the same problem twice."""


def examine(problem, seed):
    """The report on the default fit. A sampled fit that is flagged is off only if a longer run is flagged too."""
    report = examine_fit(problem, seed)
    report.first_faults = report.faults
    if report.faults and report.is_sampled:
        rerun = examine_fit(problem, seed, draws=MORE_DRAWS)
        # A rerun that gives no verdict clears nothing.
        if rerun.verdict in ("right", "off"):
            report.faults = rerun.faults
    return report


@np.errstate(all="ignore")
def examine_fit(problem, seed, **options):
    """Where the fit and the oracle disagree, a finer oracle decides."""
    fit_report = Report()
    start = time.process_time()
    post, _ = fit_report.ask("fit", lambda: problem.fit(seed, **options))
    fit_report.seconds = time.process_time() - start
    if post is None:
        return fit_report

    compare = compare_with_grid if isinstance(problem, Case) else compare_with_oracle
    for fine in (False, True):
        report = deepcopy(fit_report)
        try:
            compare(report, problem, post, seed, fine)
        except UnresolvedError:
            report.events.add(UNSETTLED)
        if not report.faults and UNSETTLED not in report.events:
            break
    return report
