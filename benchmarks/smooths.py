"""Smooths beside mgcv's `bam`, and serial noise as the subjects grow tenfold. Each runs from the table to the summary.

Arguments name the jobs to run: smooths, serial. The first needs Rscript with mgcv, which conda-forge has as r-mgcv.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table, race

import bayes_wreg as bw

INPUTS = ["a", "b", "c", "d"]
REPEATS = 5
# Starting R and reading the table are not timed. bam gets the same bases, and whichever number of threads is quicker.
BAM = """
suppressMessages(library(mgcv)); given <- commandArgs(TRUE); table <- read.csv(given[1])
formula <- reformulate(sprintf('s(%s, bs = "cr", k = 20)', c("a", "b", "c", "d")), "y")
for (discrete in c(FALSE, TRUE)) {
  seconds <- sapply(1:2, function(threads) median(replicate(as.integer(given[2]), system.time(
    found <<- summary(bam(formula, data = table, discrete = discrete, nthreads = threads)))[["elapsed"]])))
  cat(min(seconds), sum(found$edf) + 1, "")
}
"""


def additive(n_rows=100_000):
    rng = np.random.default_rng(0)
    a, b, c, d = columns = rng.uniform(size=(4, n_rows))
    y = 2 * np.sin(np.pi * a) + np.exp(2 * b) + np.sin(9 * c) + 0.3 * d**2 + rng.normal(0, 2, n_rows)
    return pd.DataFrame({**dict(zip(INPUTS, columns, strict=True)), "y": y})


def smooths():
    if not (rscript := shutil.which("Rscript")):
        print("Skipped: Rscript is not on PATH.\n")
        return
    table = additive()
    model = bw.Model("y ~ " + " + ".join(f"s({name})" for name in INPUTS))
    jobs = {name: lambda name=name: model.fit(table, method=name, rng=0).summary() for name in ("auto", "reml")}
    seconds, _ = race(jobs, REPEATS)

    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False)
        (script := Path(folder, "fit.R")).write_text(BAM)
        done = subprocess.run([rscript, script, path, str(REPEATS)], capture_output=True, text=True, check=True)
    bam, bam_dof, discrete, _ = map(float, done.stdout.split())

    rows = [("full Bayes", seconds["auto"], "bam", bam), ("REML", seconds["reml"], "bam(discrete=TRUE)", discrete)]
    print_table(
        ["four smooths on 100,000 rows", "ours, s", "peer", "its s", "ours over theirs"],
        [[name, f"{ours:.2f}", peer, f"{theirs:.2f}", f"{ours / theirs:.2f}"] for name, ours, peer, theirs in rows],
    )
    print(f"Effective degrees of freedom: {model.fit(table, method='reml').effective_dof:.3f}; bam's {bam_dof:.3f}.\n")


def longitudinal(n_subjects):
    """Ten visits each, at times of the subject's own."""
    rng = np.random.default_rng(0)
    t = np.arange(10) + rng.uniform(-0.3, 0.3, (n_subjects, 10))
    covariances = 1 + np.exp(-np.abs(t[:, :, None] - t[:, None]) / 2) + 0.25 * np.eye(10)
    y = 0.3 * t + np.vecdot(np.linalg.cholesky(covariances), rng.normal(size=(n_subjects, 1, 10)))
    return pd.DataFrame({"subject": np.repeat(np.arange(n_subjects), 10), "t": t.ravel(), "y": y.ravel()})


def serial():
    kernel = bw.kernels.Matern12(bw.Auto(), bw.Auto(), columns="t", by="subject")
    model = bw.Model("y ~ t + (1 | subject)", kernel=kernel)

    def seconds(table, method):
        start = time.perf_counter()
        model.fit(table, method=method, rng=0, progress=False).summary()
        return time.perf_counter() - start

    seconds(longitudinal(50), "reml")  # It loads the compiled loops.
    tables = [longitudinal(count) for count in (1000, 10_000)]
    rows = []
    for method in ("reml", "auto"):
        few, many = (seconds(table, method) for table in tables)
        rows.append([method, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"])
    print_table(["method", "1,000 subjects, s", "10,000 subjects, s", "ratio"], rows)


if __name__ == "__main__":
    for job in sys.argv[1:] or ["smooths", "serial"]:
        {"smooths": smooths, "serial": serial}[job]()
