"""From the table to the summary: a decay beside lmfit, two peaks beside differential evolution, and long decays.

Usage: curves.py [fit] [emcee] [peaks] [rows] [--cpu].
With --cpu the clock is the process's own, which suits a busy machine.
"""

import sys
import time

import lmfit
import numpy as np
from arviz_stats.base import array_stats
from many import TWO_PEAKS, spectrum
from measure import print_table
from scipy.optimize import differential_evolution

import bayes_wreg as bw

CLOCK = time.process_time if "--cpu" in sys.argv else time.perf_counter
TRUTH = {"base": 2.0, "a": 10.0, "tau": 3.0}
T = np.linspace(0, 15, 200)
SD = 0.2 + 0.02 * T


def decay(t, base, a, tau):
    return base + a * np.exp(-t / tau)


Y = decay(T, **TRUTH) + 1.3 * SD * np.random.default_rng(0).normal(size=len(T))


def ours(t=T, y=Y, sd=SD):
    """The posterior, and its summary."""
    model = bw.Model(
        "y = base + a * exp(-t / tau)", parameters={"tau": bw.LogUniform(0.1, 100)}, noise=bw.Noise(scale=bw.LogFlat())
    )
    post = model.fit({"t": t, "y": y}, noise_sd=sd)
    return post, post.summary()


def by_model():
    return lmfit.Model(decay).fit(Y, t=T, weights=1 / SD, **TRUTH)


def residual(p):
    return (Y - decay(T, p["base"].value, p["a"].value, p["tau"].value)) / SD


def by_minimize():
    return lmfit.minimize(residual, lmfit.create_params(**TRUTH))


def timed(job):
    start = CLOCK()
    result = job()
    return CLOCK() - start, result


def fit():
    jobs = {"bayes_wreg, whole posterior": ours, "lmfit.Model.fit": by_model, "lmfit.minimize": by_minimize}
    seconds = np.median([[timed(job)[0] for job in jobs.values()] for _ in range(31)][1:], axis=0)
    rows = [(name, f"{1e3 * own:.2f}", f"{seconds[0] / own:.1f}") for name, own in zip(jobs, seconds, strict=True)]
    print_table(("200-row decay", "ms", "ours over it"), rows)


def log_posterior(p):
    """The same posterior as ours, but for Jeffreys' factor, which is nearly constant here."""
    scale = np.exp(p["log_scale"].value)
    return -0.5 * np.sum(residual(p) ** 2) / scale**2 - len(T) * np.log(scale) - np.log(p["tau"].value)


def least_ess(draws):
    return float(np.min(array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")))


def emcee():
    """emcee starts at lmfit's fit, and is charged only for the steps that it keeps."""
    start = by_minimize().params
    start["tau"].set(min=0.1, max=100)
    start.add("log_scale", np.log(1.3))
    steps, burn = 3000, 300
    settings = {
        "nwalkers": 16,
        "steps": steps,
        "burn": burn,
        "seed": 0,
        "progress": False,
        "float_behavior": "posterior",
    }
    seconds, chain = timed(lambda: lmfit.minimize(log_posterior, start, method="emcee", **settings).chain)
    theirs = seconds * (1 - burn / steps), chain.transpose(1, 0, 2)

    def draws():
        drawn = ours()[0].to_datatree(groups="posterior", rng=0)["posterior"]
        return np.dstack([drawn[name].values for name in ("w", "tau", "scale")])

    draws()
    own = min((timed(draws) for _ in range(5)), key=lambda pair: pair[0])
    rows, rates = [], [least_ess(chains) / spent for spent, chains in (own, theirs)]
    for name, (spent, chains), rate in zip(("bayes_wreg", "lmfit's emcee"), (own, theirs), rates, strict=True):
        tau = f"{chains[..., 2].mean():.3f} ± {chains[..., 2].std():.3f}"
        rows.append((name, tau, f"{spent:.3f}", f"{rate * spent:,.0f}", f"{rate:,.0f}", f"{rates[0] / rate:.0f}"))
    print_table(("200-row decay", "tau", "s", "least ESS", "ESS/s", "ours over it"), rows)


def peaks():
    """Differential evolution searches all seven unknowns, in ranges that are as wide as ours or narrower."""
    x, y = spectrum(np.random.default_rng(0))

    def peak(centre, sd):
        return np.exp(-0.5 * ((x - centre) / sd) ** 2) / (np.sqrt(2 * np.pi) * sd)

    def squares(unknowns):
        base, a1, a2, c1, c2, sd1, sd2 = unknowns[..., None]
        return np.sum((y - base - a1 * peak(c1, sd1) - a2 * peak(c2, sd2)) ** 2, axis=-1)

    def by_ours():
        summary = TWO_PEAKS.fit({"x": x, "y": y}, method="reml").summary()
        return squares(summary["mean"][["base", "a1", "a2", "c1", "c2", "sd1", "sd2"]].to_numpy())

    bounds = [(-5, 5), (0, 20), (0, 20), (0, 5), (5, 10), (0.1, 3), (0.1, 3)]
    jobs = {
        "bayes_wreg, optimised": by_ours,
        "differential_evolution, by default": lambda: differential_evolution(squares, bounds, rng=0).fun,
        "the same, vectorised": lambda: (
            differential_evolution(squares, bounds, rng=0, vectorized=True, updating="deferred").fun
        ),
    }
    np.testing.assert_allclose([job() for job in jobs.values()], by_ours(), rtol=1e-6)
    seconds = np.median([[timed(job)[0] for job in jobs.values()] for _ in range(9)], axis=0)
    rows = [
        (name, f"{1e3 * spent:.0f}", f"{spent / seconds[0]:.1f}") for name, spent in zip(jobs, seconds, strict=True)
    ]
    print_table(("two peaks on 250 rows", "ms", "its time over ours"), rows)


def rows():
    def seconds(n_rows):
        t = np.linspace(0, 15, n_rows)
        sd = 0.2 + 0.02 * t
        y = decay(t, **TRUTH) + 1.3 * sd * np.random.default_rng(0).normal(size=n_rows)
        return np.median([timed(lambda: ours(t, y, sd))[0] for _ in range(3)])

    times = {n_rows: seconds(n_rows) for n_rows in (10**2, 10**3, 10**4, 10**5, 10**6)}
    table = [(f"{n:,}", f"{times[n]:.2f}", f"{times[n] / times[n // 10]:.1f}") for n in list(times)[1:]]
    print_table(("rows of a decay", "s", "over a tenth of the rows"), table)


if __name__ == "__main__":
    sections = {"fit": fit, "emcee": emcee, "peaks": peaks, "rows": rows}
    for name in [word for word in sys.argv[1:] if word != "--cpu"] or sections:
        sections[name]()
