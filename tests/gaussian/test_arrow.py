"""The QR factors with local coefficients, against the dense table that has a column for each level."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayes_wreg._gaussian.arrow import Arrow, Locality, Pairs

N_POINTS = 2
ROWS_BY_LEVEL = [4, 9, 5, 7]
N_LEVELS = len(ROWS_BY_LEVEL)

pytestmark = pytest.mark.parametrize(("n_local", "n_shared"), [(1, 2), (3, 1), (2, 0)])


def spread(local, codes):
    """(M, k · levels), from local columns (k, M)."""
    return np.hstack([column[:, None] * (codes[:, None] == np.arange(N_LEVELS)) for column in local])


@pytest.fixture
def case(n_local, n_shared):
    """The arrow, its rows' levels, and each point's dense X and y."""
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(np.arange(N_LEVELS), ROWS_BY_LEVEL))
    tables = rng.normal(1, 1, (N_POINTS, n_local + n_shared + 1, len(codes)))
    dense = [(np.hstack([spread(table[:n_local], codes), table[n_local:-1].T]), table[-1]) for table in tables]
    return Arrow(tables.copy(), Locality(n_local, codes, N_LEVELS)), codes, dense


def test_the_least_squares_fit(case):
    arrow, codes, dense = case
    local, shared = arrow.mean()
    vectors = np.random.default_rng(1).normal(size=(N_POINTS, 3, len(codes)))
    left = arrow.residuals_of(vectors)
    for point, (X, y) in enumerate(dense):
        w, (chi2,), *_ = np.linalg.lstsq(X, y)
        assert_allclose(np.r_[local[point].ravel(), shared[point]], w, rtol=1e-10)
        assert_allclose([arrow.chi2[point], arrow.logdet[point]], [chi2, np.linalg.slogdet(X.T @ X)[1]], rtol=1e-11)
        assert_allclose(left[point], vectors[point] - vectors[point] @ X @ np.linalg.pinv(X), atol=1e-12)


def test_the_solved_rows_are_those_of_the_pseudoinverse(case, n_local):
    arrow, codes, dense = case
    for solved, (X, _) in zip(arrow.solved_rows(), dense, strict=True):
        of_local, of_shared = np.split(np.linalg.pinv(X), [n_local * N_LEVELS])
        in_own_level = of_local.reshape(n_local, N_LEVELS, -1)[:, codes, np.arange(len(codes))]
        assert_allclose(solved, np.vstack([in_own_level, of_shared]), atol=1e-12)


def test_the_posterior_of_values_that_meet_two_levels_one_or_none(case, n_local, n_shared):
    arrow, _, dense = case
    rng = np.random.default_rng(2)
    pairs = Pairs(positions=np.array([0, 0, 1, 3]), codes=np.array([1, 2, 1, 3]), size=4)
    local, shared, origin = rng.normal(size=(n_local, 4)), rng.normal(size=(n_shared, 4)), rng.normal(size=4)
    A = np.hstack([(pairs.positions == np.arange(4)[:, None]) @ spread(local, pairs.codes), shared.T])
    means = np.array([origin + A @ np.linalg.lstsq(X, y)[0] for X, y in dense])
    covariances = np.array([A @ np.linalg.solve(X.T @ X, A.T) for X, _ in dense])

    gaussians = arrow.gaussians(local, pairs, shared, origin)
    assert_allclose(gaussians.mean(), means, rtol=1e-10)
    assert_allclose(gaussians.variance(), covariances.diagonal(axis1=1, axis2=2), atol=1e-12)
    assert_allclose(gaussians.covariance(np.array([0.3, 0.7])), np.average(covariances, 0, [0.3, 0.7]), atol=1e-12)

    count = 20_000
    departures = gaussians.draw(np.ones(count, int), rng) - means[1]
    sds = np.sqrt(covariances[1].diagonal()) + 1e-12
    errors = (departures.T @ departures / count - covariances[1]) / np.outer(sds, sds)
    assert np.abs(errors).max() < 5 * np.sqrt(2 / count)
