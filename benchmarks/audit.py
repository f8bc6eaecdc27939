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
from tests.audit import KINDS, audit, generate


def against_grids(seeds):
    counts, seconds = {kind: Counter() for kind in KINDS}, Counter()
    for seed in seeds:
        kind, start = generate(seed).kind, time.process_time()
        outcome, faults = audit(seed)
        counts[kind].update(["problems", *outcome])
        seconds[kind] += time.process_time() - start
        if outcome & {"off", "unreliable", "grid unresolved"}:
            print(seed, kind, sorted(outcome), *faults[:3], flush=True)
    total = sum(counts.values(), Counter())
    rows = [[name, *(each[name] for each in counts.values()), count] for name, count in total.most_common()]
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
