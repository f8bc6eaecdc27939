"""Effective samples per second with β and each group's noise learned, beside hand-written PyMC with nutpie.

Name some of the jobs `crews`, `5000`, `50000` and `million` to run just those.
"""

import subprocess
import sys
import time

import arviz_base
import arviz_stats
import numpy as np
from measure import print_table, race
from threadpoolctl import threadpool_limits

import bayes_wreg as bw

MODEL = bw.Model(prior_precision=bw.Gamma(2, 2), noise=bw.Noise(scale=bw.HalfNormal(2)))
NAMES = ["w", "prior_precision", "scale"]


def grouped(n, d):
    rng = np.random.default_rng(0)
    X, groups = rng.standard_normal((n, d)), rng.integers(4, size=n)
    return X, X @ rng.standard_normal(d) + np.array([0.3, 0.6, 1.2, 2.4])[groups] * rng.standard_normal(n), groups


def two_crews():
    data = bw.datasets.two_crews()
    return bw.basis.Polynomial(5)(data["x"]), data["y"].to_numpy(), np.unique(data["crew"], return_inverse=True)[1]


def smallest_ess(tree):
    ess = arviz_stats.ess(tree, var_names=NAMES, method="bulk")
    return min(float(ess[name].min()) for name in NAMES)


def compiled_by_hand(X, y, groups):
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        beta = pm.Gamma("prior_precision", 2, 2)
        scale = pm.HalfNormal("scale", 2, shape=len(set(groups)))
        w = pm.Normal("w", 0, tau=beta, shape=X.shape[1])
        pm.Normal("y", X @ w, scale[groups], observed=y)
    return nutpie.compile_pymc_model(model)


JOBS = {
    "crews": ("two crews, 40 × 6", two_crews, 7),
    "5000": ("5,000 × 20, four groups", lambda: grouped(5000, 20), 3),
    "50000": ("50,000 × 20, four groups", lambda: grouped(50_000, 20), 1),
}


def ours(X, y, groups, seed):
    return MODEL.fit(X, y, noise_group=groups, rng=seed).to_datatree(groups=["posterior"], rng=seed)


def nuts(compiled, adaptation, seed):
    import nutpie

    from bayes_wreg.pymc._sampling import LOW_RANK

    settings = LOW_RANK if adaptation == "low rank" else {}
    with threadpool_limits(1):
        return nutpie.sample(
            compiled, draws=1000, chains=4, seed=seed, progress_bar=False, save_warmup=False, **settings
        )


def timed(job, *arguments):
    time.sleep(0.2)
    start = time.perf_counter()
    trace = job(*arguments)
    seconds = time.perf_counter() - start
    return seconds, arviz_base.convert_to_datatree(trace)


def whole_wait(name, who):
    """The seconds from the data to the draws in a new process: imports and compiling, with any caches warm."""
    run = subprocess.run([sys.executable, __file__, "--once", name, who], capture_output=True, text=True, check=True)
    return float(run.stdout)


def once(name, who):
    data = JOBS[name][1]()
    start = time.perf_counter()
    ours(*data, 1) if who == "ours" else nuts(compiled_by_hand(*data), who, 1)
    print(time.perf_counter() - start)


def compare(name):
    label, make, seeds = JOBS[name]
    data = make()
    compiled, runs = compiled_by_hand(*data), {"ours": [], "diagonal": [], "low rank": []}
    ours(*data, 0)
    for seed in range(1, seeds + 1):
        for adaptation in ("diagonal", "low rank"):
            runs["ours"] += [timed(ours, *data, 10 * seed + len(runs["ours"]) + each) for each in range(3)]
            runs[adaptation].append(timed(nuts, compiled, adaptation, seed))
        for variable in NAMES:
            mine, theirs = (runs[who][-1][1]["posterior"][variable].values for who in ("ours", "low rank"))
            assert (np.abs(mine.mean((0, 1)) - theirs.mean((0, 1))) < 0.5 * mine.std((0, 1))).all(), variable
    rate = {who: np.median([smallest_ess(tree) / seconds for seconds, tree in each]) for who, each in runs.items()}
    better = max(("diagonal", "low rank"), key=rate.get)
    waits = whole_wait(name, "ours"), whole_wait(name, better)
    return [
        label,
        f"{1e3 * np.median([seconds for seconds, _ in runs['ours']]):.0f} ms",
        *(f"{each:,.0f}" for each in rate.values()),
        f"{rate['ours'] / rate[better]:.1f}",
        f"{waits[0]:.2f} s against {waits[1]:.1f} s",
    ]


def cost_in_fixed_fits():
    X, y, groups = grouped(1_000_000, 50)
    sd = np.array([0.3, 0.6, 1.2, 2.4])[groups]
    jobs = {
        "learned": lambda: MODEL.fit(X, y, noise_group=groups, rng=1).coef.mean,
        "fixed": lambda: bw.Model(prior_precision=1.0).fit(X, y, noise_sd=sd).coef.mean,
    }
    seconds, results = race(jobs, 5)
    np.testing.assert_allclose(results["learned"], results["fixed"], atol=1e-4)
    row = ["1,000,000 × 50, four groups", f"{seconds['learned']:.2f} s", f"{seconds['learned'] / seconds['fixed']:.1f}"]
    print_table(["job", "time", "in fixed-noise fits"], [row])


def main(names):
    if rows := [compare(name) for name in names if name in JOBS]:
        print_table(["job", "our time", "our ESS/s", "diagonal", "low rank", "ours / the better", "whole wait"], rows)
    if "million" in names:
        cost_in_fixed_fits()


if __name__ == "__main__":
    once(*sys.argv[2:]) if "--once" in sys.argv else main(sys.argv[1:] or [*JOBS, "million"])
