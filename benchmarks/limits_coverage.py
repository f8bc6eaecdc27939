"""How often the default 95% intervals hold the truth, when 85 to 90% of 80 rows are limits. The target is 88%.

`limits_coverage.py [COUNT]` runs COUNT simulations in place of 200.
"""

import sys

import numpy as np
from measure import print_table
from simulations import print_messages, run_all

import bayes_wreg as bw

ROWS = 80
FEWEST_LIMITS = 68
MOST_LIMITS = 72
MODEL = bw.Model("log(y) ~ 1", noise=bw.Noise(scale=bw.Auto()))


def simulate(seed):
    """Whether the intervals hold the mean and the sd of log y."""
    rng = np.random.default_rng(seed)
    mean = rng.uniform(-3, 3)
    sd = rng.uniform(0.5, 1.5)
    y = rng.lognormal(mean, sd, ROWS)

    # The limit is the lowest measured value. That fixes the number of limits, and leaves the likelihood as usual.
    limit = np.sort(y)[rng.integers(FEWEST_LIMITS, MOST_LIMITS + 1)]
    post = MODEL.fit({"y": y.clip(limit)}, below=y < limit, rng=rng, progress=False)

    intervals = {mean: post.coef["Intercept"].interval(), sd: post.hyper["scale"].interval()}
    return [bool(lower < truth < upper) for truth, (lower, upper) in intervals.items()]


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    outcomes = run_all(simulate, count)

    # A refused fit has no interval, so it counts as a miss.
    coverage = np.mean([outcome.result or [False, False] for outcome in outcomes], axis=0)
    row = {
        "simulations": count,
        "mean covered": f"{coverage[0]:.1%}",
        "noise covered": f"{coverage[1]:.1%}",
        "refused": sum(outcome.refusal is not None for outcome in outcomes),
        "warned": sum(bool(outcome.warnings) for outcome in outcomes),
        "CPU seconds": round(sum(outcome.seconds for outcome in outcomes)),
    }
    print_table(list(row), [row.values()])
    print_messages("limits", outcomes)
