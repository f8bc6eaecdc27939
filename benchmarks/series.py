"""Gaussian processes on long series, beside celerite2. Name the jobs to run: evidence, scaling, posterior."""

import sys
import time

import celerite2
import emcee
import numpy as np
from arviz_stats.base import array_stats
from celerite2 import terms
from measure import peak_bytes, print_table, race

import bayes_wreg as bw

# celerite2's Matérn is an approximation, whose error goes as eps². It costs the same at any eps.
KERNELS = {
    "Matern32": (bw.kernels.Matern32(20.0), terms.Matern32Term(sigma=1, rho=20, eps=1e-5)),
    "Oscillator": (bw.kernels.Oscillator(60.0, 4.0), terms.SHOTerm(sigma=1, rho=60, Q=4)),
}


def light_curve(n, extra_sd=0.0):
    """Uneven times about 1 apart, and a draw of the Matérn process with unequal errors."""
    rng = np.random.default_rng(0)
    t, sd = np.sort(rng.uniform(0, n, n)), rng.uniform(0.1, 0.5, n)
    process = celerite2.GaussianProcess(KERNELS["Matern32"][1], t, yerr=np.hypot(sd, extra_sd))
    return t, process.dot_tril(rng.standard_normal(n)), sd


def our_evidence(kernel, t, y, sd):
    return bw.Model(kernel=kernel).fit(t, y, noise_sd=sd).log_evidence


def their_evidence(term, t, y, variance):
    process = celerite2.GaussianProcess(term)
    process.compute(t, diag=variance, check_sorted=False)
    return process.log_likelihood(y)


def evidence(n=10**6):
    t, y, sd = light_curve(n)
    rows, variance = [], sd**2
    for name, (kernel, term) in KERNELS.items():
        jobs = {
            "ours": lambda kernel=kernel: our_evidence(kernel, t, y, sd),
            "peer": lambda term=term: their_evidence(term, t, y, variance),
        }
        seconds, results = race(jobs, 9)
        np.testing.assert_allclose(results["ours"], results["peer"], rtol=1e-7)
        rows.append([name, *(f"{each:.3f} s" for each in seconds.values()), f"{seconds['peer'] / seconds['ours']:.1f}"])
    print_table([f"fit and evidence, {n:,} rows", "ours", "celerite2", "celerite2 / ours"], rows)


def scaling():
    def predict(t, y, sd):
        curve = bw.Model(kernel=kernel, basis=bw.basis.Polynomial(1)).fit(t, y, noise_sd=sd).predict(t + 0.5)
        return curve.mean, curve.sd

    kernel, rows = KERNELS["Matern32"][0], []
    series = {n: light_curve(n) for n in (10**5, 10**6)}
    for name, job in {
        "fit and evidence": lambda *data: our_evidence(kernel, *data),
        "fit and predict": predict,
    }.items():
        jobs = {n: lambda job=job, data=data: job(*data) for n, data in series.items()}
        short, long = race(jobs, 7)[0].values()
        small, large = map(peak_bytes, jobs.values())
        rows.append([name, f"{long:.3f} s", f"{long / short:.1f}", f"{large / 1e6:.0f} MB", f"{large / small:.1f}"])
    print_table(["1,000,000 rows", "time", "over that of 100,000", "memory", "over that of 100,000"], rows)


def posterior(n=10_000, walkers=16, steps=1500):
    """Both have the same log-normal priors. emcee starts in the posterior, so it pays for no search and no burn-in."""
    t, y, sd = light_curve(n, extra_sd=0.2)
    centres, names = np.log([10.0, 1.0, 0.3]), ["kernel.lengthscale", "kernel.amplitude", "extra_sd"]
    length, amplitude, extra = (bw.LogNormal(each, 1.0) for each in centres)
    model = bw.Model(kernel=bw.kernels.Matern32(length, amplitude), noise=bw.Noise(extra_sd=extra))

    def log_posterior(u):
        rho, sigma, extra_sd = np.exp(u)
        term = terms.Matern32Term(sigma=sigma, rho=rho, eps=1e-5)
        return their_evidence(term, t, y, sd**2 + extra_sd**2) - 0.5 * np.sum((u - centres) ** 2)

    def least_ess(draws):
        return array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk").min()

    model.fit(t[:500], y[:500], noise_sd=sd[:500], rng=0, progress=False)  # Imports and compiles.
    start = time.perf_counter()
    post = model.fit(t, y, noise_sd=sd, rng=1, progress=False)
    seconds = time.perf_counter() - start
    points = post._fit.problem.split(post._fit.learned.points)
    ours = np.log(np.column_stack([points[name] for name in names]))
    rows = [["ours", seconds, least_ess(ours.reshape(4, -1, 3))]]

    for name, move in {"stretch": emcee.moves.StretchMove(), "differential evolution": emcee.moves.DEMove()}.items():
        sampler = emcee.EnsembleSampler(walkers, 3, log_posterior, moves=move)
        start = time.perf_counter()
        sampler.run_mcmc(np.random.default_rng(0).permutation(np.unique(ours, axis=0))[:walkers], steps)
        seconds, theirs = time.perf_counter() - start, sampler.get_chain().transpose(1, 0, 2)
        assert (np.abs(theirs.mean(axis=(0, 1)) - ours.mean(axis=0)) < 0.25 * ours.std(axis=0)).all()
        rows.append([f"celerite2 under emcee, {name}", seconds, least_ess(theirs)])
    best = rows[0][2] / rows[0][1]
    print_table(
        [f"lengthscale, amplitude and extra_sd, {n:,} rows", "time", "ESS", "ESS per second", "ours / this"],
        [[name, f"{s:.1f} s", f"{ess:.0f}", f"{ess / s:.0f}", f"{best * s / ess:.0f}"] for name, s, ess in rows],
    )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (evidence, scaling, posterior)}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
