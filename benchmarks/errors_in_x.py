"""Effective samples per second with errors in x, beside the joint model written by hand in PyMC and run by nutpie.

PyMC gets the best of three: centred, with each of nutpie's mass matrices, and non-centred. Its compiling is free, and
seconds are CPU time. Name some numbers of rows, such as `1000 10000`, to run just those. The low-rank mass matrix
takes many minutes on over 2,000 rows, where it is tried only with `--low-rank`.
"""

import sys
import time
from functools import partial

import arviz_base
import arviz_stats
import numpy as np
import pandas as pd
from measure import print_table
from threadpoolctl import threadpool_limits

import bayes_wreg as bw
from bayes_wreg.pymc._sampling import LOW_RANK

NAMES = ["w", "input_scatter.x"]


def table(n):
    """A slope of 2 on x and of 0 on an exact z, which correlates with the true x at 0.8."""
    rng = np.random.default_rng(0)
    z, x_sd, y_sd = rng.normal(size=n), rng.uniform(0.3, 0.9, n), rng.uniform(0.3, 0.7, n)
    x = rng.normal(0.8 * z, 0.6)
    return pd.DataFrame({"x": rng.normal(x, x_sd), "z": z, "y": rng.normal(1 + 2 * x, y_sd), "x_sd": x_sd, "sd": y_sd})


def ours(data):
    post = bw.Model("y ~ x + z").fit(data, noise_sd="sd", input_sd={"x": "x_sd"}, rng=1)
    return post.to_datatree(groups="posterior", rng=1)


def compiled_by_hand(data, centred):
    import nutpie
    import pymc as pm

    x, z, y, x_sd, sd = (data[name].to_numpy() for name in ("x", "z", "y", "x_sd", "sd"))
    with pm.Model() as model:
        w, mean = pm.Flat("w", shape=3), pm.Flat("mean", shape=2)
        scatter = pm.LogNormal("input_scatter.x", np.log(x.std()), 1)
        if centred:
            true = pm.Normal("true", mean[0] + mean[1] * z, scatter, initval=x)
        else:
            true = mean[0] + mean[1] * z + scatter * pm.Normal("raw", shape=len(x))
        pm.Normal("x", true, x_sd, observed=x)
        pm.Normal("y", w[0] + w[1] * true + w[2] * z, sd, observed=y)
    return nutpie.compile_pymc_model(model, var_names=NAMES)


def nuts(compiled, **settings):
    import nutpie

    return nutpie.sample(
        compiled, draws=1000, chains=4, cores=1, seed=1, progress_bar=False, save_warmup=False, **settings
    )


def timed(job, argument):
    """The seconds, the smallest bulk ESS, and the draws."""
    with threadpool_limits(1):
        start = time.process_time()
        trace = job(argument)
        seconds = time.process_time() - start
    tree = arviz_base.convert_to_datatree(trace)
    ess = arviz_stats.ess(tree, var_names=NAMES, method="bulk")
    return seconds, min(float(ess[name].min()) for name in NAMES), tree["posterior"]


def compare(n):
    data = table(n)
    mine, centred = timed(ours, data), compiled_by_hand(data, True)
    forms = [timed(nuts, centred), timed(nuts, compiled_by_hand(data, False))]
    if n <= 2000 or "--low-rank" in sys.argv:
        forms.append(timed(partial(nuts, **LOW_RANK), centred))
    theirs = max(forms, key=lambda run: run[1] / run[0])
    for name in NAMES:
        a, b = mine[2][name].values, theirs[2][name].values
        assert (np.abs(a.mean((0, 1)) - b.mean((0, 1))) < 0.3 * a.std((0, 1))).all(), name
    rates = [ess / seconds for seconds, ess, _ in (mine, theirs)]
    cells = [(f"{run[0]:.2f} s", f"{rate:,.0f}") for run, rate in zip((mine, theirs), rates, strict=True)]
    return [f"{n:,}", *cells[0], *cells[1], f"{rates[0] / rates[1]:.0f}"]


if __name__ == "__main__":
    ours(table(50))
    rows = [compare(int(n)) for n in [each for each in sys.argv[1:] if each.isdecimal()] or (100, 1000, 10_000)]
    print_table(["rows", "our time", "our ESS/s", "PyMC's time, compiled", "PyMC's ESS/s", "ratio"], rows)
