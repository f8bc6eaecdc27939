"""Small, awkward problems against dense grids, and the coverage of small meta-analyses.

`audit.py problems [FIRST LAST]` or `audit.py coverage` runs just that job.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from measure import print_table

import bayes_wreg as bw

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.audit import KINDS, examine, generate

EVENT_WIDTH = 60
"""How much of a warning names its row of the table."""


def verdict(report):
    if report.faults:
        return "off"
    if "fit refused" in report.events:
        return "refused"
    return "grid did not settle" if "grid unresolved" in report.events else "right"


def against_grids(seeds):
    """Count each problem under one verdict, and under each kind of event that it has."""
    counts = {kind: Counter() for kind in KINDS}
    seconds = Counter()
    for seed in seeds:
        kind = generate(seed).kind
        start = time.process_time()
        report = examine(seed)
        seconds[kind] += time.process_time() - start

        # The rows and the quantities that an event names differ from problem to problem.
        events = {event[:EVENT_WIDTH] if " warns: " in event else event.partition(":")[0] for event in report.events}
        counts[kind].update({"problems", verdict(report), *events})
        if verdict(report) != "right":
            print(seed, kind, verdict(report), sorted(report.events), *report.faults[:3], flush=True)

    total = sum(counts.values(), Counter())
    rows = [[name, *(counts[kind][name] for kind in KINDS), count] for name, count in total.most_common()]
    print_table(["outcome", *KINDS, "all"], [*rows, ["CPU seconds", *(round(seconds[kind]) for kind in KINDS), ""]])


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
    job, *ends = sys.argv[1:] or ["all"]
    if job != "coverage":
        against_grids(range(*map(int, ends or [1000, 3000])))
    if job != "problems":
        print_table(["studies", "mean", "extra_sd"], [coverage(studies) for studies in (2, 3, 5)])
