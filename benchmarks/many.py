"""Many small fits by `fit_each`, from the table to the summary, beside a loop over statsmodels and over our own `fit`.

The processes are started within the time, as they are for a user.
"""

import time

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from joblib.externals.loky import get_reusable_executor
from measure import print_table

import bayes_wreg as bw

WIDTH = bw.LogUniform(0.1, 3)
TWO_PEAKS = bw.Model(
    "y = base + a1 * gaussian(x, c1, sd1) + a2 * gaussian(x, c2, sd2)",
    parameters={"c1": bw.Uniform(0, 5), "c2": bw.Uniform(5, 10), "sd1": WIDTH, "sd2": WIDTH},
)


def seconds(job):
    get_reusable_executor().shutdown()
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def lines(count=2000):
    rng = np.random.default_rng(0)
    x = np.tile(np.arange(12.0), count)
    table = pd.DataFrame({"level": np.repeat(np.arange(count), 12), "x": x, "y": x + rng.normal(size=len(x))})

    def by_statsmodels():
        fits = (smf.ols("y ~ x", rows).fit() for _, rows in table.groupby("level"))
        return [(fit.params, fit.bse, fit.conf_int()) for fit in fits]

    ours = seconds(lambda: bw.Model("y ~ x").fit_each(table, by="level").summary())
    return f"{count:,} lines of 12 rows, full posteriors", ours, "a loop over statsmodels", seconds(by_statsmodels)


def spectrum(rng):
    x = np.linspace(0, 10, 250)
    return x, 0.5 + 3 * np.exp(-((x - 4) ** 2) / 0.5) + 2 * np.exp(-((x - 6) ** 2) / 1.3) + rng.normal(0, 0.1, len(x))


def spectra(count=500):
    rng = np.random.default_rng(0)
    x, y = np.hstack([spectrum(rng) for _ in range(count)])
    table = pd.DataFrame({"level": np.repeat(np.arange(count), 250), "x": x, "y": y})
    ours = seconds(lambda: TWO_PEAKS.fit_each(table, by="level", method="reml").summary())
    loop = seconds(lambda: [TWO_PEAKS.fit(rows, method="reml").summary() for _, rows in table.groupby("level")])
    return f"{count:,} spectra of two peaks, optimised", ours, "a loop over fit", loop


if __name__ == "__main__":
    results = [lines(), spectra()]
    rows = [(job, f"{ours:.1f}", peer, f"{theirs:.1f}", f"{theirs / ours:.2f}") for job, ours, peer, theirs in results]
    print_table(["job", "fit_each, s", "peer", "its s", "theirs over ours"], rows)
