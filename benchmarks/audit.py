"""Small, awkward problems against oracles, sinusoids against a fine grid, and the coverage of small meta-analyses.

`audit.py problems [FIRST LAST]`, `audit.py sinusoids [FIRST LAST]` or `audit.py coverage` runs just that job, on the
seeds from FIRST up to but not including LAST. `audit.py problems 7 8` so repeats the problem of seed 7.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
from measure import print_table

import bayes_wreg as bw

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.audit import sinusoids
from tests.audit.examination import examine
from tests.audit.kinds import KINDS, problem_of
from tests.audit.report import UNSETTLED, Report

VERDICTS = ["right", "ended in an error", UNSETTLED, "off"]
SLOW_SECONDS = 30
"""No default fit should take longer."""
EVENT_WIDTH = 60
"""How much of a warning names its row of the table."""


def in_parallel(job, seeds, processes):
    """The results in the order in which they end. New processes, unlike forked ones, heed the limit on threads."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(min(processes, len(seeds))) as pool:
        yield from pool.imap_unordered(job, seeds)


def examine_seed(seed):
    """The seed, its kind, its report, and the CPU seconds of it all. A crash must not end a long run."""
    start = time.process_time()
    kind, problem = problem_of(seed)
    try:
        report = examine(problem, seed)
    except Exception:
        report = Report(events={"crashed"}, errors=[traceback.format_exc()])
    return seed, kind, report, time.process_time() - start


def print_if_amiss(seed, kind, report):
    if report.verdict == "right" and not report.first_faults and report.seconds <= SLOW_SECONDS:
        return
    print(f"seed {seed}, {kind}: {report.verdict}, after a fit of {report.seconds:.1f} s")
    cleared = [] if report.faults else [f"at first, {fault}" for fault in report.first_faults]
    for line in [*report.faults, *cleared, *report.errors, *sorted(report.events)]:
        print(f"    {line}", flush=True)


def summary_row(title, reports):
    verdicts = Counter(report.verdict for report in reports)
    flagged = sum(bool(report.first_faults) for report in reports)
    slowest = max(report.seconds for report in reports)
    return [title, len(reports), *(verdicts[verdict] for verdict in VERDICTS), flagged, f"{slowest:.1f}"]


def event_kinds(report):
    """The rows and the quantities that an event names differ from problem to problem."""
    return {event[:EVENT_WIDTH] if " warns: " in event else event.partition(":")[0] for event in report.events}


def against_oracles(seeds, processes):
    by_kind = {kind: [] for kind in KINDS}
    total_seconds = 0.0
    for seed, kind, report, seconds in in_parallel(examine_seed, seeds, processes):
        print_if_amiss(seed, kind, report)
        by_kind[kind].append(report)
        total_seconds += seconds

    reports = [report for each in by_kind.values() for report in each]
    fit_seconds = sum(report.seconds for report in reports)
    print(f"\n{total_seconds / 60:.1f} CPU minutes, of which the default fits took {fit_seconds / 60:.1f}.\n")
    print_table(["event", "problems"], Counter(kind for each in reports for kind in event_kinds(each)).most_common())

    rows = [summary_row(kind, each) for kind, each in [*by_kind.items(), ("all", reports)] if each]
    print_table(["kind of model", "problems", *VERDICTS, "flagged at first", "slowest fit, s"], rows)


def examine_sinusoid(seed):
    """The seed, the largest difference between the cdfs, or NaN if the fit is refused, and the report on the fit."""
    table, sd = sinusoids.generate(seed)
    report = Report()
    start = time.process_time()
    post, _ = report.ask("fit", lambda: sinusoids.fit(table, sd, seed))
    report.seconds = time.process_time() - start
    return seed, np.nan if post is None else sinusoids.cdf_difference(post, table, sd), report


def against_fine_grids(seeds, processes):
    differences, seconds = [], []
    for seed, difference, report in in_parallel(examine_sinusoid, seeds, processes):
        differences.append(difference)
        seconds.append(report.seconds)
        if not difference <= sinusoids.TARGET:
            print(f"seed {seed}:", *report.errors or [f"the cdfs differ by {difference:.3f}"], flush=True)

    right = np.sum(np.array(differences) <= sinusoids.TARGET)
    header = ["sinusoids", f"within {sinusoids.TARGET}", "ended in an error", "largest difference", "slowest fit, s"]
    row = [len(seeds), right, np.isnan(differences).sum(), f"{np.nanmax(differences):.4f}", f"{max(seconds):.1f}"]
    print_table(header, [row])


def coverage(studies, repeats=500):
    """How often the 95% intervals hold the mean, 0, and the scatter, which is the typical error, 1."""
    rng, model, hits = np.random.default_rng(studies), bw.Model(noise=bw.Noise(extra_sd=bw.Auto())), []
    for _ in range(repeats):
        sd = rng.uniform(0.6, 1.4, studies)
        post = model.fit(np.ones(studies), np.hypot(sd, 1) * rng.normal(size=studies), noise_sd=sd)
        ends = np.array([post.coef.interval()[0], post.hyper["extra_sd"].interval() - 1])
        hits.append(ends.prod(axis=1) < 0)
    return [studies, *(f"{share:.1%}" for share in np.mean(hits, axis=0))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=["problems", "sinusoids", "coverage"])
    parser.add_argument("ends", nargs="*", type=int, metavar="FIRST LAST")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()

    if arguments.job in (None, "problems"):
        against_oracles(range(*arguments.ends or [1000, 3000]), arguments.processes)
    if arguments.job in (None, "sinusoids"):
        against_fine_grids(range(*arguments.ends or [0, 50]), arguments.processes)
    if arguments.job in (None, "coverage"):
        print_table(["studies", "mean", "extra_sd"], [coverage(studies) for studies in (2, 3, 5)])
