"""Simulation-based calibration of each sampler, long enough to catch an sd that is 20% too small nine times in ten.

`tests/calibration.py` has the method. `calibration.py WORD` runs just the samplers with that word in their name.
The exit status is 1 if any is miscalibrated.
"""

import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from measure import print_table
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.calibration import LONG_RUNS, is_miscalibrated, run_once, squared_scores
from tests.inference.test_calibration import KINDS, simulate
from tests.inference.test_sampler_calibration import (
    by_nuts,
    with_a_short_warm_up,
    with_an_equation,
    with_limits_and_student_t_beside_groups,
    with_pooled_unknowns,
    with_relative_noise,
)
from tests.likelihoods.test_calibration import with_errors_in_x, with_limits

SIMULATIONS = {
    "importance-based, six learned values": partial(simulate, KINDS["all together"]),
    "importance-based, an equation": with_an_equation,
    "importance-based, pooled unknowns": with_pooled_unknowns,
    "importance-based, relative noise": with_relative_noise,
    "errors in x": with_errors_in_x,
    "Gibbs, limits": partial(with_a_short_warm_up, with_limits),
    "Gibbs, Student-t": partial(with_a_short_warm_up, partial(simulate, KINDS["student"])),
    "Gibbs, both beside groups": partial(with_a_short_warm_up, with_limits_and_student_t_beside_groups),
    "NUTS, three learned values": by_nuts,
}


def timed_run(name, run):
    """The cdfs at the truth, the kinds of refusal and warning, and the CPU seconds."""
    start = time.process_time()
    cdfs, events = run_once(SIMULATIONS[name], run)
    return cdfs, events, time.process_time() - start


def calibrate(name, pool):
    """One row of the table. A score's rms is 1 for a right posterior, and 1.25 if its sd is 20% too small."""
    cdfs, events, seconds = zip(*pool.map(partial(timed_run, name), range(LONG_RUNS)), strict=True)
    rms_scores = np.sqrt(squared_scores(np.array(cdfs)).mean(axis=0))
    counts = Counter(kind for kinds in events for kind in kinds)
    refused = [run for run, kinds in enumerate(events) if "refused" in kinds]
    print(f"{name}: rms scores {rms_scores.round(2)}; events {dict(counts)}; refused runs {refused}", flush=True)

    return {
        "sampler": name,
        "unknowns": len(rms_scores),
        "rms scores": f"{rms_scores.min():.2f} to {rms_scores.max():.2f}",
        "miscalibrated": is_miscalibrated(np.array(cdfs)).sum(),
        "refused": len(refused),
        "CPU seconds": round(sum(seconds)),
    }


if __name__ == "__main__":
    word = sys.argv[1] if len(sys.argv) > 1 else ""
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        rows = [calibrate(name, pool) for name in SIMULATIONS if word in name]
    print_table(list(rows[0]), [row.values() for row in rows])
    sys.exit(any(row["miscalibrated"] for row in rows))
