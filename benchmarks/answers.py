"""The cost of questions put to a fit, in CPU seconds. Arguments: any number of readings, then any jobs."""

import sys
import time

import numpy as np
from measure import print_table

import bayes_wreg as bw

RNG = np.random.default_rng(0)
X = np.linspace(0, 10, 100)
TABLE = {"x": X, "y": X - 0.02 * X**2 + RNG.normal(0, 0.03, 100)}
READINGS = int(sys.argv.pop(1)) if sys.argv[1:2] and sys.argv[1].isdigit() else 10_000


def invert(noise, **stated):
    post = bw.Model("y ~ x + I(x**2)", noise=noise).fit(TABLE, **stated)
    y = RNG.uniform(1, 7, READINGS)

    def job():
        x = post.invert(y, bounds=(0, 10), **stated)
        return x.mean, x.sd, x.interval()

    return job


def student():
    post = bw.Model("y ~ x + I(x**2)", noise=bw.Noise(scale=bw.Auto(), dof=4)).fit(TABLE, rng=1)
    return lambda: post.predict_observed({"x": np.linspace(0, 10, 1000)}).interval()


JOBS = {
    "invert": lambda: invert(None, noise_sd=0.03),
    "invert-learned": lambda: invert(bw.Noise(scale=bw.Auto())),
    "student-interval": student,
}


def seconds(job):
    start = time.process_time()
    job()
    return time.process_time() - start


if __name__ == "__main__":
    jobs = {name: JOBS[name]() for name in sys.argv[1:] or JOBS}
    print_table(["job", "seconds"], [(name, f"{min(seconds(job), seconds(job)):.2f}") for name, job in jobs.items()])
