"""A sinusoid that is seen in two or three short runs, whose frequency has a comb of aliases for its posterior."""

import numpy as np
from scipy import special

import bayes_wreg as bw

LOWEST, HIGHEST = 0.1, 15.0
"""The range of the frequency w."""
RUN_LENGTH, ROWS_PER_RUN = 6.0, 10
NODES_PER_ALIAS = 200
"""A tooth's sd is at least a hundredth of the distance between two, so this puts two nodes or more in each sd."""
COMPARED_POINTS = 2000
TARGET = 0.05
"""The largest difference between two cdfs that counts as right."""


def generate(seed):
    """The table, and the sd of its noise."""
    rng = np.random.default_rng([50, seed])
    last_start = rng.choice([50, 150, 400, 1000])
    starts = [0, last_start, last_start * rng.uniform(0.2, 0.8)][: rng.integers(2, 4)]
    x = np.concatenate([start + rng.uniform(0, RUN_LENGTH, ROWS_PER_RUN) for start in starts])

    sd = float(rng.choice([0.2, 0.4, 0.8]))
    y = np.sin(rng.uniform(0.5, 5) * x + rng.uniform(0, 2 * np.pi)) + rng.normal(0, sd, len(x))
    return {"x": x, "y": y}, sd


def grid_cdf(table, sd):
    """The edges of the cells of a fine grid of w, and the posterior cdf there.

    Jeffreys' prior on a and b cancels the determinant of their integral, which leaves exp(−χ²/2) at their best fit.
    """
    x, y = table["x"], table["y"]
    n_aliases = (HIGHEST - LOWEST) * np.ptp(x) / (2 * np.pi)
    edges = np.linspace(LOWEST, HIGHEST, int(NODES_PER_ALIAS * n_aliases))

    explained = []
    for w in np.array_split((edges[:-1] + edges[1:]) / 2, int(n_aliases)):
        sin, cos = np.sin(np.outer(w, x)), np.cos(np.outer(w, x))
        sin /= np.linalg.norm(sin, axis=1, keepdims=True)
        cos -= sin * (sin * cos).sum(axis=1, keepdims=True)
        explained.append((sin @ y) ** 2 + (cos @ y) ** 2 / (cos**2).sum(axis=1))
    return edges, np.r_[0, np.cumsum(special.softmax(np.concatenate(explained) / (2 * sd**2)))]


def fit(table, sd, seed):
    model = bw.Model("y = a*sin(w*x) + b*cos(w*x)", parameters={"w": bw.Uniform(LOWEST, HIGHEST)})
    return model.fit(table, noise_sd=sd, rng=seed)


def cdf_difference(post, table, sd):
    """The largest, over evenly spaced quantiles of the grid. Both cdfs rise, so none between them is much larger."""
    edges, cdf = grid_cdf(table, sd)
    nodes = np.unique(np.searchsorted(cdf, (np.arange(COMPARED_POINTS) + 0.5) / COMPARED_POINTS))
    return float(np.abs(post["w"].cdf(edges[nodes]) - cdf[nodes]).max())
