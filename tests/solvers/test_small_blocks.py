"""Small blocks that are factored together, against the dense covariance of all the rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._solvers.covariances import CovarianceSource, SmallBlocks

A = bw.Auto()
K = bw.kernels
MODELS = {
    "serial": ("y ~ t + (t | id)", K.Matern12(A, A, columns="t", by="id"), 9),
    "not stationary": ("y ~ t", K.Linear(1, columns="t") * K.RBF(A, A, columns="t", by="id"), 9),
    "subjects in sites": ("y ~ t + (1 | site)", K.Matern32(A, A, columns="t", by="id"), 3),
    "one block": ("y ~ t + (1 | id)", K.RBF(A, A, columns="t"), 1),
}


def visits(counts, seed=0):
    """Subjects with unequal numbers of visits, in rows that are shuffled."""
    rng = np.random.default_rng(seed)
    subject = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    t = rng.uniform(0, 5, len(subject))
    y = t + rng.normal(size=len(counts))[subject] + np.sin(t + subject) + rng.normal(0, 0.3, len(t))
    return pd.DataFrame({"id": subject, "site": subject % 3, "t": t, "y": y})


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
@pytest.mark.parametrize("name", MODELS)
def test_blocks_act_as_the_dense_covariance(name):
    formula, kernel, n_blocks = MODELS[name]
    fit = (
        bw.Model(formula, kernel=kernel).fit(visits([1, 2, 3, 3, 4, 4, 5, 2, 6]), noise_sd=0.3, method="optimize")._fit
    )
    problem = fit.problem
    rng = np.random.default_rng(1)
    points = rng.uniform(0.3, 0.9, (8, len(fit.learned.centre)))
    blocks = CovarianceSource(problem, fit.solver.structure)(points)
    assert isinstance(blocks, SmallBlocks) and len(problem.blocks.rows) == n_blocks

    def of_terms(point, terms):
        return sum(term.covariance(problem.split(point), problem.rows) for term in terms)

    C = np.array([of_terms(point, problem.terms) + 0.09 * np.eye(30) for point in points])
    tables = rng.normal(size=(8, 2, 30))
    solved = np.linalg.solve(C, tables.mT).mT
    whitened, logdet = blocks.whiten(tables)
    assert_allclose(logdet, -np.linalg.slogdet(C)[1], rtol=1e-10)
    assert_allclose(whitened @ whitened.mT, tables @ solved.mT, rtol=1e-9)
    assert_allclose(blocks.solve(tables.swapaxes(0, 1)), solved.swapaxes(0, 1), atol=1e-10)

    of_kernel = of_terms(points[0], [term for term in problem.terms if not term.has_levels])
    draws = blocks.draw_process(4000, rng)[:, 0]
    sds = np.sqrt(of_kernel.diagonal())
    assert_allclose((draws.T @ draws / 4000 - of_kernel) / np.outer(sds, sds), 0, atol=0.11)  # Five standard errors.


@pytest.mark.slow
def test_a_limit_does_not_turn_serial_noise_white():
    """One limit that is easily met says nothing, so the posterior is the exact one of the other rows."""
    table = visits([8] * 14)
    model = bw.Model(
        "y ~ t + (1 | id)",
        group_sd=bw.HalfNormal(2),
        kernel=K.Matern12(bw.LogNormal(1, 1), bw.HalfNormal(1), columns="t", by="id"),
        noise=bw.Noise(scale=bw.HalfNormal(1)),
    )
    exact = model.fit(table[1:], rng=0).summary()
    table.loc[0, "y"] += 10
    limited = model.fit(table, below=table.index == 0, rng=0)
    bulk = ["Intercept", "t", "scale", "kernel.amplitude"]
    assert_allclose((limited.summary() - exact)["mean"][bulk] / exact["sd"][bulk], 0, atol=0.2)
    assert exact.loc["scale", "lower"] < limited._fit.learned.centre[0] < exact.loc["scale", "upper"]
