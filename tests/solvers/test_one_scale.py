"""The solver for one learned scale against the plain one, and how often an equation's parameters are solved."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.one_scale import OneScaleSolver
from bayes_wreg._solvers.projection import Projection
from bayes_wreg._solvers.remembered import RememberedTriangles
from tests.oracle import random_covariance

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(9), RNG.normal(size=(9, 2))])
Y = RNG.normal(size=9)
MODEL = bw.Model(noise=bw.Noise(scale=bw.LogFlat()))
ERRORS = {
    "none": {},
    "by row": {"noise_sd": RNG.uniform(0.5, 2, 9)},
    "matrix": {"noise_cov": random_covariance(RNG, 9)},
}


@pytest.mark.parametrize("unit", [1e-100, 1.0, 1e100])
@pytest.mark.parametrize("errors", ERRORS)
def test_one_solve_gives_what_a_solve_at_each_scale_gives(errors, unit):
    fit = MODEL.fit(X, unit * Y, **ERRORS[errors])._fit
    assert isinstance(fit.solver, OneScaleSolver)
    exact = fit.solver.exact
    which = np.arange(0, len(fit.learned.points), 7)
    points = fit.learned.points[which]
    for quick, slow in zip(fit.solver.gradient(points), exact.gradient(points), strict=True):
        assert_allclose(quick, slow, rtol=1e-9)

    query = Query(X[:4] + 1)
    solutions = [exact.solve(point) for point in points]
    ((_, components),) = fit.solver.components(fit.learned, which, query)
    assert_allclose(components.mean(), [solution.mean(query) for solution in solutions], rtol=1e-10)
    assert_allclose(components.variance(), [solution.variance(query) for solution in solutions], rtol=1e-10)
    left_out = np.array(fit.solver.leave_one_out(fit.learned))[:, which].swapaxes(0, 1)
    assert_allclose(left_out, [solution.leave_one_out() for solution in solutions], rtol=1e-10)


def test_its_draws_are_students_t():
    coef = MODEL.fit(X, Y).coef
    estimate, (residual_squares,), *_ = np.linalg.lstsq(X, Y)
    errors = np.sqrt(residual_squares / 6 * np.diag(np.linalg.inv(X.T @ X)))
    for scores in ((coef.sample(20_000, rng=0) - estimate) / errors).T:
        assert stats.kstest(scores, stats.t(6).cdf).pvalue > 1e-3


def test_remembered_triangles_are_solved_once():
    solved = []

    def solve(thetas):
        solved.extend(thetas.tolist())
        return thetas.sum(axis=1).reshape(-1, 1, 1)

    remembered = RememberedTriangles(1)
    assert remembered.at(np.array([[1.0, 2], [2, 5], [1, 2]]), solve).ravel().tolist() == [3, 7, 3]
    assert remembered.at(np.array([[0.0, 1], [2, 5]]), solve).ravel().tolist() == [1, 7]
    assert solved == [[1, 2], [2, 5], [0, 1]]


def test_the_summary_of_a_decay_solves_nothing_again(monkeypatch):
    t = np.linspace(0, 10, 50)
    table = {"t": t, "y": 2 * np.exp(-t / 3) + np.random.default_rng(0).normal(0, 0.05, 50)}
    post = bw.Model("y = a * exp(-t / tau)", parameters={"tau": bw.LogUniform(0.1, 100)}).fit(table)
    monkeypatch.setattr(Projection, "__init__", lambda *_: pytest.fail("A point was solved again."))
    assert post.summary().loc["a", "mean"] == pytest.approx(2, abs=0.1)
