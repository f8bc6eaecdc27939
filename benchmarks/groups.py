"""Multilevel models, from the table to the summary, beside lme4, mixedlm-rs and Bambi.

Arguments name the jobs to run: insteval, slopes, sleepstudy, bayes, scaling. lme4's tables come from ../shared.
"""

import functools
import importlib.util
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from measure import peak_bytes, print_table, race

import bayes_wreg as bw

SHARED = Path(__file__).resolve().parents[2] / "shared" / "multilevel"
CROSSED, SLOPES = "y ~ service + (1 | s) + (1 | d) + (1 | dept)", "y ~ x + (x | g)"
# calc.derivs=FALSE is lme4's own advice for speed. Starting R and reading the table are not timed.
LMER = """
suppressMessages(library(lme4)); given <- commandArgs(TRUE); table <- read.csv(given[1])
control <- lmerControl(calc.derivs = FALSE); invisible(summary(lmer(Reaction ~ (1 | Subject), sleepstudy)))
seconds <- system.time(found <- summary(lmer(as.formula(given[2]), table, control = control)))[["elapsed"]]
cat(seconds, format(coef(found)[, 1], digits = 12))
"""


class SkippedError(Exception):
    """A peer or a table is absent."""


def shared(name):
    if not (SHARED / name).exists():
        raise SkippedError(f"{name} is not in ../shared/multilevel")
    return pd.read_csv(SHARED / name)


def simulated(n_rows):
    """Ten rows to a group on average, in no order, and ten groups to a site."""
    rng = np.random.default_rng(0)
    g, x = rng.integers(n_rows // 10, size=n_rows), rng.normal(size=n_rows)
    effects = rng.multivariate_normal([1, 2], [[1, 0.15], [0.15, 0.25]], n_rows // 10)[g]
    y = effects[:, 0] + effects[:, 1] * x + rng.normal(size=n_rows)
    return pd.DataFrame({"g": g, "site": g // 10, "x": x, "y": y})


def reml(formula, table):
    model = bw.Model(formula, noise=bw.Noise(scale=bw.Flat()), group_sd=bw.Flat())
    return model.fit(table, method="optimize", progress=False).summary()


def lme4(formula, table):
    """Its seconds and its coefficients."""
    if not (rscript := shutil.which("Rscript")):
        raise SkippedError("Rscript is not on PATH; conda-forge has it with lme4, as r-lme4")
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False)
        (script := Path(folder, "fit.R")).write_text(LMER)
        done = subprocess.run([rscript, script, path, formula], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SkippedError(f"R failed: {' '.join(done.stderr.split())[:200]}")
    seconds, *coef = map(float, done.stdout.split())
    return seconds, np.array(coef)


@functools.cache
def lme4_on_insteval():
    return lme4(CROSSED, shared("insteval.csv.gz"))


def mixedlm(table):
    if not importlib.util.find_spec("mixedlm_rs"):
        raise SkippedError("mixedlm-rs is not installed")
    import mixedlm_rs

    def fit():
        result = mixedlm_rs.mixedlm("y ~ x", table, groups=table["g"], re_formula="~x").fit()
        result.summary()
        return np.asarray(result.fe_params)

    seconds, found = race({"peer": fit}, 3)
    return seconds["peer"], found["peer"]


def against(formula, table, peers):
    seconds, found = race({"ours": lambda: reml(formula, table)}, 3)
    rows = [["bayes_wreg", f"{seconds['ours']:.2f}", "1", ""]]
    for name, peer in peers.items():
        try:
            taken, coef = peer()
        except SkippedError as reason:
            print(f"{name} is skipped: {reason}.")
            continue
        ours = found["ours"][: len(coef)]
        apart = np.abs((coef - ours["mean"]) / ours["sd"]).max()
        rows.append([name, f"{taken:.2f}", f"{taken / seconds['ours']:.1f}", f"{apart:.0e}"])
    print_table([f"REML of {len(table):,} rows", "seconds", "over ours", "coefficients apart, in sds"], rows)


def insteval():
    against(CROSSED, shared("insteval.csv.gz"), {"lme4": lme4_on_insteval})


def slopes():
    table = simulated(10**6)
    against(SLOPES, table, {"mixedlm-rs": lambda: mixedlm(table), "lme4": lambda: lme4(SLOPES, table)})


def least_ess(posterior, names):
    draws = [posterior[name].values.reshape(*posterior[name].shape[:2], -1) for name in names]
    return float(array_stats.ess(np.concatenate(draws, axis=-1), chain_axis=0, draw_axis=1).min())


def sleepstudy():
    """Both sides draw the coefficients, the sds and every effect. Bambi has no correlation, so has less to do."""
    if not importlib.util.find_spec("bambi"):
        raise SkippedError("Bambi is not installed")
    import bambi
    import nutpie

    from bayes_wreg.pymc._sampling import LOW_RANK

    logging.getLogger("pymc").setLevel(logging.ERROR)
    table, formula = shared("sleepstudy.csv"), "Reaction ~ Days + (Days | Subject)"

    def ours():
        post = bw.Model(formula, noise=bw.Noise(scale=bw.Auto())).fit(table, rng=1, progress=False)
        post.summary()
        posterior = post.to_datatree(groups="posterior", rng=1)["posterior"]
        return posterior, list(posterior.data_vars)

    def peer(program, names, settings):
        return nutpie.sample(program, chains=4, seed=1, progress_bar=False, **settings).posterior, names

    jobs = {"bayes_wreg": ours}
    for form, noncentered in (("non-centred", True), ("centred", False)):
        model = bambi.Model(formula, table.astype({"Subject": str}), noncentered=noncentered)
        model.build()
        program = nutpie.compile_pymc_model(graph := model.backend.model)
        names = [name for name in graph.named_vars if name not in ("Reaction", "mu") and not name.endswith("_offset")]
        for mass, settings in (("diagonal", {}), ("low-rank", LOW_RANK)):
            jobs[f"Bambi, {form}, {mass}"] = functools.partial(peer, program, names, settings)
    seconds, found = race(jobs, 3)
    ess = {name: least_ess(*each) for name, each in found.items()}
    rate = {name: ess[name] / seconds[name] for name in jobs}
    rows = [[n, f"{seconds[n]:.2f}", f"{ess[n]:,.0f}", f"{rate['bayes_wreg'] / rate[n]:.1f}"] for n in jobs]
    print_table(["sleepstudy, full Bayes", "seconds", "smallest ESS", "our ESS per second over theirs"], rows)


def bayes():
    table, model = shared("insteval.csv.gz"), bw.Model(CROSSED, noise=bw.Noise(scale=bw.Auto()))
    reml("y ~ x + (1 | g)", simulated(1000))
    start = time.perf_counter()
    post = model.fit(table, draws=200, rng=1, progress=False)
    post.summary()
    seconds = time.perf_counter() - start
    posterior = post.to_datatree(draws=200, groups="posterior", rng=1)["posterior"]
    row = [f"{seconds:.1f}", f"{least_ess(posterior, ['w', *post.hyper]):.0f}"]
    try:
        row.append(f"{seconds / lme4_on_insteval()[0]:.1f}")
    except SkippedError as reason:
        row.append(f"skipped: {reason}")
    print_table(["insteval, full Bayes: seconds", "smallest ESS of the summary", "over lme4's REML"], [row])


def scaling():
    tables = {size: simulated(size) for size in (10**5, 10**6)}
    for table in tables.values():
        table["y"] += np.random.default_rng(1).normal(size=len(table))[table["site"]]
    jobs = {size: functools.partial(reml, f"{SLOPES} + (1 | site)", table) for size, table in tables.items()}
    seconds, peaks = list(race(jobs, 3)[0].values()), [peak_bytes(job) / 1e6 for job in jobs.values()]
    rows = [[what, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"] for what, (a, b) in (("seconds", seconds), ("MB", peaks))]
    print_table(["nested REML", "10⁵ rows in 10⁴ groups", "10⁶ in 10⁵", "ratio"], rows)


if __name__ == "__main__":
    JOBS = {job.__name__: job for job in (insteval, slopes, sleepstudy, bayes, scaling)}
    for chosen in sys.argv[1:] or JOBS:
        try:
            JOBS[chosen]()
        except SkippedError as why:
            print(f"{chosen} is skipped: {why}.\n")
