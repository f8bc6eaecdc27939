"""The cost of questions put to a fit, in CPU seconds on one thread.

The first table sets four questions beside the fit itself, for each kind of model. Each should take at most the fit's
time plus a second, and is starred if it does not. The others give the memory of an export, and the time to invert
readings. Arguments: the names of any kinds, "export" or "invert". By default all are run.
"""

import copy
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from measure import peak_bytes, print_table
from threadpoolctl import threadpool_limits

import bayes_wreg as bw

SD = 0.2
ALLOWANCE = 1.0
"""The seconds by which a question may outlast the fit."""
QUICK_FIT = 3.0
"""A fit of fewer seconds is timed twice, since the first of its kind may have something to load."""
DECAY = "y = base + a * exp(-t / tau)"
TAU = {"tau": bw.LogUniform(0.2, 20)}
POOLED = "y = a[1 | subject] * exp(-k[1 | subject] * t)"
RATE = {"k": bw.LogUniform(0.01, 10)}
LEARNED = bw.Noise(scale=bw.Auto())
STUDENT = bw.Noise(scale=bw.Auto(), dof=4)
MATERN = bw.kernels.Matern32(bw.Auto(), bw.Auto(), columns="t")


# The tables.


def measured(curve, n_rows, n_subjects=1):
    """Each subject at the same times, with noise around `curve(t, effect)`. A subject's effect is standard normal."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(n_subjects), n_rows // n_subjects)
    t = np.tile(np.linspace(0, 10, n_rows // n_subjects), n_subjects)
    effect = rng.normal(size=n_subjects)[subject] if n_subjects > 1 else 0.0
    return pd.DataFrame({"subject": subject, "t": t, "y": rng.normal(curve(t, effect), SD), "sd": SD})


def line(t, effect):
    return 1 + 0.5 * t + effect


def wave(t, effect):
    return np.sin(t) + effect


def decay(t, effect):
    return 1 + 5 * np.exp(-t / 2) + effect


def decay_by_subject(t, effect):
    return (10 + 2 * effect) * np.exp(-0.3 * np.exp(0.3 * np.sin(5 * effect)) * t)


def peaks(t, _):
    return 0.5 + 3 * np.exp(-((t - 4) ** 2) / 0.5) + 2 * np.exp(-((t - 6) ** 2) / 1.3)


def with_limits(table):
    """The lowest fifth of y is known only to lie below a limit."""
    limit = table["y"].quantile(0.2)
    return table.assign(y=table["y"].clip(lower=limit), low=table["y"] < limit)


def with_outliers(table):
    """Every 25th row is off by eight sds."""
    return table.assign(y=table["y"] + 8 * SD * (table.index % 25 == 12))


def with_errors_in_t(table):
    return table.assign(t=np.random.default_rng(1).normal(table["t"], 0.1))


def kind(table, formula, fit=None, **model):
    """A table, and the function that fits it."""
    return table, partial(bw.Model(formula, **model).fit, table, noise_sd="sd", rng=0, progress=False, **fit or {})


LIMITS = {"below": "low"}
INPUT_SD = {"input_sd": {"t": 0.1}}
PEAKS = "y = base + a1 * gaussian(t, c1, sd1) + a2 * gaussian(t, c2, sd2)"
PEAK_RANGES = {"c1": bw.Uniform(0, 5), "c2": bw.Uniform(5, 10)} | dict.fromkeys(("sd1", "sd2"), bw.LogUniform(0.1, 3))
SUBJECTS = measured(decay_by_subject, 120, 12)
ONE_RATE = measured(lambda t, effect: (10 + 2 * effect) * np.exp(-0.4 * t), 48, 6)
DENSER = measured(decay_by_subject, 96, 6).drop(index=[1, 2]).reset_index(drop=True)
"""The first subject lacks two early rows, so that `loo` has one row to refit. Each costs about as much as the fit."""

KINDS = {
    "fixed": kind(measured(line, 1000), "y ~ t"),
    "scale": kind(measured(line, 1000), "y ~ t", noise=LEARNED),
    "noise-groups": kind(measured(line, 1000, 4), "y ~ t + C(subject)", {"noise_group": "subject"}, noise=LEARNED),
    "student": kind(with_outliers(measured(line, 200)), "y ~ t", noise=STUDENT),
    "limits": kind(with_limits(measured(line, 200)), "y ~ t", LIMITS, noise=LEARNED),
    "errors-in-x": kind(with_errors_in_t(measured(line, 200)), "y ~ t", INPUT_SD),
    "relative": kind(measured(line, 200), "y ~ t", noise=bw.Noise(relative_sd=bw.HalfNormal(0.1))),
    "groups": kind(measured(line, 200, 20), "y ~ t + (t | subject)", noise=LEARNED),
    "long-groups": kind(measured(line, 5000, 500), "y ~ t + (t | subject)", noise=LEARNED),
    "smooth": kind(measured(wave, 200), "y ~ s(t)", noise=LEARNED),
    "kernel": kind(measured(wave, 100), "y ~ 1", kernel=MATERN, noise=LEARNED),
    "series": kind(measured(wave, 1000), "y ~ 1", kernel=MATERN, noise=LEARNED),
    "decay": kind(measured(decay, 200), DECAY, parameters=TAU, noise=LEARNED),
    "peaks": kind(measured(peaks, 250), PEAKS, parameters=PEAK_RANGES, noise=LEARNED),
    "indexed": kind(SUBJECTS, "y = a[subject] * exp(-k[subject] * t)", parameters=RATE, noise=LEARNED),
    "pooled": kind(SUBJECTS, POOLED, parameters=RATE, noise=LEARNED),
    "decay+groups": kind(measured(decay, 120, 12), DECAY + " + (1 | subject)", parameters=TAU, noise=LEARNED),
    "decay+errors-in-x+student": kind(
        with_errors_in_t(with_outliers(measured(decay, 30))), DECAY, INPUT_SD, parameters=TAU, noise=bw.Noise(dof=4)
    ),
    "pooled-amplitude+limits": kind(with_limits(ONE_RATE), "y = a[1 | subject] * exp(-k * t)", LIMITS, parameters=RATE),
    "pooled+limits": kind(with_limits(DENSER), POOLED, LIMITS, parameters=RATE),
    "kernel+limits": kind(with_limits(measured(wave, 30)), "y ~ 1", LIMITS, kernel=MATERN),
    "kernel+student": kind(with_outliers(measured(wave, 40)), "y ~ 1", kernel=MATERN, noise=bw.Noise(dof=4)),
}


def stated_noise(post):
    has_noise_groups = "scale" in post.hyper and post.hyper["scale"].names is not None
    return {"noise_sd": "sd", "noise_group": "subject" if has_noise_groups else None}


QUESTIONS = {
    "predict": lambda post, table: post.predict(table).interval(),
    "predict_observed": lambda post, table: post.predict_observed(table, **stated_noise(post)).interval(),
    "loo": lambda post, _: post.loo(),
    "plots.fit": lambda post, _: bw.plots.fit(post, ax=Figure().subplots()),
}


# The measurements.


def timed(job, *arguments):
    start = time.process_time()
    result = job(*arguments)
    return time.process_time() - start, result


def warm_up():
    """Import and compile all that the first fits and questions would."""
    for name, method in {"student": "auto", "groups": "reml", "series": "reml"}.items():
        table, fit = KINDS[name]
        post = fit(method=method)
        for question in QUESTIONS.values():
            question(post, table)


def beside_the_fit(name):
    """Each question has its own copy of a fit that was never asked anything, so that none gains from another's work."""
    table, fit = KINDS[name]
    fit_seconds, post = timed(fit)
    if fit_seconds < QUICK_FIT:
        fit_seconds = min(fit_seconds, timed(fit)[0])
    question_seconds = [timed(question, copy.deepcopy(post), table)[0] for question in QUESTIONS.values()]

    cells = [f"{seconds:.2f}" + (r"\*" if seconds > fit_seconds + ALLOWANCE else "") for seconds in question_seconds]
    return name, len(table), f"{fit_seconds:.2f}", *cells


def export_memory():
    exported = {
        "a long decay": kind(measured(decay, 10_000), DECAY, parameters=TAU, noise=LEARNED),
        "groups": KINDS["long-groups"],
        "a series": KINDS["series"],
    }
    for name, (table, fit) in exported.items():
        post = fit()
        trees = []
        peak = peak_bytes(lambda post=post, trees=trees: trees.append(post.to_datatree(rng=0)))
        yield name, f"{len(table):,}", f"{trees[0].nbytes / 1e6:.0f}", f"{peak / trees[0].nbytes:.2f}"


def inverting(n_readings=10_000):
    table = measured(lambda t, _: 5 * t - 0.1 * t**2, 100)
    readings = np.random.default_rng(0).uniform(5, 35, n_readings)

    def invert(post):
        t = post.invert(readings, bounds=(0, 10), noise_sd=SD)
        return t.mean, t.sd, t.interval()

    for name, noise in {"stated": None, "with a learned scale": LEARNED}.items():
        _, fit = kind(table, "y ~ t + I(t**2)", noise=noise)
        yield name, f"{n_readings:,}", f"{min(timed(invert, fit())[0] for _ in range(2)):.2f}"


if __name__ == "__main__":
    chosen = sys.argv[1:] or [*KINDS, "export", "invert"]
    if unknown := set(chosen) - {*KINDS, "export", "invert"}:
        sys.exit(f"There is no {unknown.pop()}. Choose among {', '.join(KINDS)}, export and invert.")

    warnings.simplefilter("ignore", bw.FitWarning)
    with threadpool_limits(1):
        warm_up()
        if kinds := [name for name in chosen if name in KINDS]:
            print_table(["kind", "rows", "fit", *QUESTIONS], map(beside_the_fit, kinds))
        if "export" in chosen:
            print_table(["to_datatree", "rows", "result, MB", "peak over result"], export_memory())
        if "invert" in chosen:
            print_table(["invert, with noise", "readings", "seconds"], inverting())
