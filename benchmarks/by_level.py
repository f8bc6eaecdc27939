"""Unknowns by level: a pooled model beside PyMC with nutpie, the cost of more levels, and a plate of 24 unknowns.

Usage: by_level.py [pooled] [levels] [plate]. Times are CPU seconds on one thread, and the least of two runs.
"""

import json
import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd
from measure import print_table
from threadpoolctl import threadpool_limits

N_SUBJECTS = 12
SEEDS = 2
OUR_DRAWS = (1000, 6000)
"""Per chain: the default, and as many as reach the ESS of the peer's 1,000."""
PEER_SETTINGS = [(form, adaptation) for form in ("centred", "non-centred") for adaptation in ("diagonal", "low rank")]


def cpu_seconds():
    """Those of this process, and of any compiler that it has run."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(job, *arguments):
    start = cpu_seconds()
    result = job(*arguments)
    return cpu_seconds() - start, result


def decays(n_subjects, rate_sd=0.3):
    rng = np.random.default_rng(0)
    subject, t = np.repeat(np.arange(n_subjects), 10), np.tile(np.linspace(0, 6, 10), n_subjects)
    a, k = rng.normal(10, 2, n_subjects), 0.5 * np.exp(rng.normal(0, rate_sd, n_subjects))
    return pd.DataFrame({"subject": subject, "t": t, "y": rng.normal(a[subject] * np.exp(-k[subject] * t), 0.3)})


# A pooled rate and amplitude.


def ours(table, seed, draws):
    import bayes_wreg as bw

    model = bw.Model(
        "y = a[1 | subject] * exp(-k[1 | subject] * t)",
        parameters={"k": bw.LogUniform(0.01, 10)},
        prior_sd=20,
        group_sd={"subject": [bw.HalfNormal(5), bw.HalfNormal(1)]},
        noise=bw.Noise(scale=bw.HalfNormal(1)),
    )
    post = model.fit(table, rng=seed, draws=draws)
    post.summary()
    return post


def compiled_by_hand(table, form):
    import nutpie
    import pymc as pm

    def by_subject(name, centre, sd):
        if form == "centred":
            return pm.Normal(name, centre, sd, shape=N_SUBJECTS)
        return centre + sd * pm.Normal(name, shape=N_SUBJECTS)

    subject, t = table["subject"].to_numpy(), table["t"].to_numpy()
    with pm.Model() as model:
        sds = pm.HalfNormal("group_sd.subject", np.array([5.0, 1.0]))
        a = by_subject("own_a", pm.Normal("w", 0, 20), sds[0])
        log_k = pm.Uniform("log_k", np.log(0.01), np.log(10))
        pm.Deterministic("k", pm.math.exp(log_k))
        k = pm.math.exp(by_subject("own_log_k", log_k, sds[1]))
        pm.Normal("y", a[subject] * pm.math.exp(-k[subject] * t), pm.HalfNormal("scale", 1), observed=table["y"])
    return nutpie.compile_pymc_model(model)


def nuts(compiled, adaptation, seed):
    import arviz_base
    import arviz_stats
    import nutpie

    from bayes_wreg.pymc._sampling import LOW_RANK

    settings = LOW_RANK if adaptation == "low rank" else {}
    trace = nutpie.sample(compiled, draws=1000, chains=4, seed=seed, progress_bar=False, save_warmup=False, **settings)
    tree = arviz_base.convert_to_datatree(trace)
    arviz_stats.summary(tree, kind="stats")
    return tree


def judged(tree):
    """The least bulk ESS of the population's five values, and their means and sds."""
    from arviz_stats.base import array_stats

    draws = np.dstack([tree["posterior"][name].values for name in ("w", "k", "scale", "group_sd.subject")])
    ess = array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")
    return {"ess": float(ess.min()), "mean": draws.mean(axis=(0, 1)).tolist(), "sd": draws.std(axis=(0, 1)).tolist()}


def once(seed, form, setting):
    """One whole wait, with and without the imports. `setting` is our number of draws, or the peer's mass matrix."""
    table = decays(N_SUBJECTS)
    if form == "bayes_wreg":
        importing, _ = timed(__import__, "bayes_wreg")
        seconds, post = timed(ours, table, int(seed), int(setting))
        tree = post.to_datatree(draws=int(setting), groups="posterior", rng=0)
    else:
        importing = sum(timed(__import__, name)[0] for name in ("pymc", "nutpie", "arviz_stats"))
        __import__("bayes_wreg.pymc._sampling")
        seconds, tree = timed(lambda: nuts(compiled_by_hand(table, form), setting, int(seed)))
    print(json.dumps({"with imports": importing + seconds, "without": seconds} | judged(tree)))


def in_new_processes(*settings):
    """The least times and the least ESS. The first run warms any cache of compiled code."""
    commands = [[sys.executable, __file__, "--once", str(seed), *settings] for seed in range(SEEDS)]
    runs = [json.loads(subprocess.run(each, capture_output=True, text=True, check=True).stdout) for each in commands]
    least = {name: min(run[name] for run in runs) for name in ("with imports", "without", "ess")}
    return runs[0] | least


def pooled():
    settings = [*(("bayes_wreg", str(draws)) for draws in OUR_DRAWS), *PEER_SETTINGS]
    results = {", ".join(each): in_new_processes(*each) for each in settings}
    own = results[f"bayes_wreg, {OUR_DRAWS[-1]}"]
    rows = []
    for name, result in results.items():
        assert (np.abs(np.subtract(result["mean"], own["mean"])) < 0.3 * np.array(own["sd"])).all(), name
        times = [f"{result[key]:.2f} s ({own[key] / result[key]:.2f})" for key in ("without", "with imports")]
        rows.append((name, *times, f"{result['ess']:,.0f}"))
    print_table(("12 subjects", "table to summary (ours over it)", "with imports", "least ESS"), rows)


# Our own costs.


def least_seconds(formula, table, ranges, method="auto"):
    import bayes_wreg as bw

    model = bw.Model(formula, parameters={name: bw.LogUniform(*ends) for name, ends in ranges.items()})
    return min(timed(lambda seed=seed: model.fit(table, method=method, rng=seed).summary())[0] for seed in range(SEEDS))


def levels():
    rows = []
    for amplitude in ("a[subject]", "a[1 | subject]"):
        formula = f"y = {amplitude} * exp(-k * t)"
        for method, count in (("auto", 10), ("auto", 100), ("reml", 30)):
            few, many = (least_seconds(formula, decays(n, 0.0), {"k": (0.01, 10)}, method) for n in (count, 10 * count))
            name = amplitude.replace("|", r"\|")
            rows.append((name, method, count, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}"))
    print_table(("coefficient", "method", "levels", "time", "with ten times the levels", "ratio"), rows)


def plate():
    """Shaped like R's DNase: 11 runs of 8 concentrations, in duplicate."""
    rng = np.random.default_rng(0)
    run, conc = np.repeat(np.arange(11), 16), np.tile(np.repeat(12.5 / 2.0 ** np.r_[0:7, 8], 2), 11)
    top, ec50 = rng.normal(2.4, 0.15, 11), rng.normal(4.2, 0.5, 11)
    density = rng.normal(0.03 + (top[run] - 0.03) / (1 + ec50[run] / conc), 0.025)
    table = pd.DataFrame({"run": run, "conc": conc, "density": density})
    formula = "density = bottom + (top[run] - bottom) / (1 + (ec50[run] / conc)**hill)"
    ranges = {"ec50": (0.01, 100), "hill": (0.2, 5)}
    rows = [(method, f"{least_seconds(formula, table, ranges, method):.2f} s") for method in ("auto", "reml")]
    print_table(("176 rows, 24 unknowns", "table to summary"), rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        if "--once" in sys.argv:
            once(*sys.argv[2:])
        else:
            for name in sys.argv[1:] or ("pooled", "levels", "plate"):
                {"pooled": pooled, "levels": levels, "plate": plate}[name]()
