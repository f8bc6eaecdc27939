"""How much the size of `Auto()` matters where the data say little: the same fits with priors half and twice as wide."""

import warnings

import numpy as np
from measure import print_table

import bayes_wreg as bw

REPEATS = 20


def levels(count, rng):
    """Six rows in each level, with effects as large as the noise. The result fits for a factor on the prior."""
    level = np.repeat(np.arange(count), 6)
    table = {"g": level, "y": rng.normal(size=count)[level] + rng.normal(size=len(level))}
    auto = bw.Model("y ~ 1 + (1 | g)").fit(table).model

    def fit(factor):
        wider = bw.HalfNormal(factor * auto.group_sd["g"][0].sigma)
        return bw.Model(auto.formula, noise=auto.noise, group_sd=wider).fit(table)[
            ["Intercept", "group_sd.g[Intercept]"]
        ]

    return fit


def limits(count, rng):
    """80 rows, of which all but `count` are limits."""
    y = np.sort(rng.normal(size=80))
    limit = y[-count - 1 : -count + 1].mean()
    table = {"y": np.maximum(y, limit), "low": y < limit}
    auto = bw.Model("y ~ 1").fit(table, below="low", draws=100, rng=0).model

    def fit(factor):
        noise = bw.Noise(scale=bw.HalfNormal(factor * auto.noise.scale.sigma))
        return bw.Model("y ~ 1", noise=noise).fit(table, below="low", rng=0)[["Intercept", "scale"]]

    return fit


def ratios(problem, count):
    """The median, over data sets, of the width of the mean's interval and of the sd's upper end, beside `Auto()`'s."""
    by_set = []
    for seed in range(REPEATS):
        fit = problem(count, np.random.default_rng(seed))
        intervals = np.array([fit(factor).interval() for factor in (1, 0.5, 2)])
        sizes = np.array([np.diff(intervals[:, 0]).ravel(), intervals[:, 1, 1]])
        by_set.append(sizes[:, 1:] / sizes[:, :1])
    return [f"{half:.2f} to {twice:.2f}" for half, twice in np.median(by_set, axis=0)]


if __name__ == "__main__":
    warnings.simplefilter("ignore", bw.FitWarning)
    rows = [[f"{count} levels", *ratios(levels, count)] for count in (3, 5, 10, 30)]
    rows += [[f"{count} of 80 rows measured", *ratios(limits, count)] for count in (4, 8)]
    print_table(["data", "width of the mean's interval", "upper end of the sd's interval"], rows)
