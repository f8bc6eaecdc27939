"""Memory, threads, and what happens when the caller changes an array."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import bayes_wreg as bw
from bayes_wreg._threads import share


@pytest.fixture(scope="module")
def tall():
    rng = np.random.default_rng(0)
    X, g = rng.normal(size=(170_000, 100)).astype(np.float32).astype(float), rng.uniform(0.5, 2, 170_000)
    y = X @ rng.normal(size=100) + rng.normal(size=len(g)) / np.sqrt(g)
    return X, y, g


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["C", "F", "float32", "memmap", "weightless rows"])
def test_a_large_design_is_never_copied(tall, layout, tmp_path):
    X, y, g = tall
    g = g * (np.arange(len(g)) > 9) if layout == "weightless rows" else g
    expected = np.linalg.solve(X.T * g @ X, X.T @ (g * y))
    if layout == "memmap":
        np.save(tmp_path / "X.npy", X)
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
    X = np.asfortranarray(X) if layout == "F" else X.astype(np.float32) if layout == "float32" else X
    with threadpool_limits(2):
        post, peak = peak_bytes(lambda: bw.Model().fit(X, y, noise_precision=g))
    assert peak < 0.15 * 8 * X.size
    assert_allclose(post.coef.mean, expected, rtol=1e-10)


def test_predict_and_loo_work_in_blocks(tall):
    X, y, g = tall
    post = bw.Model().fit(X, y, noise_precision=g)
    bw.Model().fit(np.ones(3), [1, 2, 3], noise_sd=1).loo()  # Imports are not counted.
    assert peak_bytes(lambda: (post.predict(X).sd, post.loo()))[1] < 0.2 * X.nbytes


def test_the_dual_builds_nothing_square_in_the_columns():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(5, 200_000))
    coef = bw.Model(prior_sd=1).fit(X, rng.normal(size=5), noise_sd=1).coef
    assert peak_bytes(lambda: coef.sd)[1] < 5 * X.nbytes
    with pytest.raises(bw.InputError, match=r"GB.*Use sd"):
        _ = coef.cov


def test_a_wide_fit_does_not_list_the_kinds_of_all_columns_for_each(monkeypatch):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(30, 500)), rng.normal(size=30)
    design = type(bw.Model(prior_sd=1).fit(X, y, noise_sd=1)._fit.problem.data.design)
    calls = []
    kinds = design.kinds.fget
    monkeypatch.setattr(design, "kinds", property(lambda self: calls.append(1) or kinds(self)))
    bw.Model(prior_sd=1).fit(X, y, noise_sd=1)
    assert 0 < len(calls) < 10


def test_requests_beyond_memory_are_refused():
    x = np.linspace(0, 1, 1_000_000)
    with pytest.raises(bw.InputError, match=r'1,000,000 rows needs about .* GB.*form="primal"'):
        bw.Model(prior_sd=1).fit(x, x, noise_sd=1, form="dual")
    with pytest.raises(bw.InputError, match=r"GB.*finite basis"):
        bw.Model(kernel=bw.kernels.RBF(1)).fit(x, x, noise_sd=1)
    post = bw.Model().fit(x, x, noise_sd=1)
    with pytest.raises(bw.InputError, match=r"GB.*leverage"):
        post.hat_matrix()
    with pytest.raises(bw.InputError, match=r'GB.*groups=\["posterior"\]'):
        post.to_datatree(draws=100_000)


def test_small_inputs_are_copied_and_never_changed():
    rng = np.random.default_rng(2)
    arrays = [rng.normal(size=(5, 2)), rng.normal(size=5), np.ones(5), np.ones(2)]
    before = [array.copy() for array in arrays]
    post, twin = (bw.Model(prior_sd=a[3]).fit(a[0], a[1], noise_sd=a[2]) for a in (arrays, before))
    assert all(np.array_equal(a, b) and a.flags.writeable for a, b in zip(arrays, before, strict=True))
    for array in arrays:
        array *= 7
    assert (post.loo().elpd, post.log_evidence) == (twin.loo().elpd, twin.log_evidence)
    with pytest.raises(ValueError, match="read-only"):
        post.coef.mean[0] = 0


def test_a_change_to_a_large_design_is_noticed(tall):
    X, y, g = tall[0].copy(), *tall[1:]
    post = bw.Model(prior_sd=np.ones(100)).fit(X, y, noise_precision=g)
    expected = bw.Model(prior_sd=np.ones(100)).fit(tall[0], y, noise_precision=g).coef.sd
    X[:, 3] += 1
    assert_allclose(post.coef.sd, expected)
    for use in (post.loo, lambda: post.log_evidence, lambda: post.leverage, post.goodness_of_fit):
        with pytest.raises(bw.InputError, match="X has changed"):
            use()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_values_in_a_large_design_are_named(tall, value):
    X = tall[0].copy()
    X[123_456, 7] = value
    with pytest.raises(bw.InputError, match=r"X has .* in row 123456"):
        bw.Model().fit(X, tall[1], noise_sd=1)


def test_thread_limits_are_respected_and_restored(tall):
    X, y, g = (array[:20_000] for array in tall)
    blocks = [slice(index, index + 1) for index in range(16)]
    with threadpool_limits(1):
        assert len(share(len, blocks)) == 1
    with threadpool_limits(2):
        before = threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            means = list(pool.map(lambda _: bw.Model().fit(X, y, noise_precision=g).coef.mean, range(8)))
        assert threadpool_info() == before
    assert_allclose(means, np.tile(np.linalg.solve(X.T * g @ X, X.T @ (g * y)), (8, 1)), rtol=1e-10)


def test_import_and_a_fit_load_no_heavy_library():
    heavy = [
        "pymc",
        "pytensor",
        "arviz",
        "arviz_base",
        "arviz_stats",
        "pandas",
        "matplotlib",
        "xarray",
        "formulaic",
        "sklearn",
        "dask",
    ]
    code = "import sys, bayes_wreg as bw; bw.Model().fit([1, 2], [1, 2], noise_sd=1).coef.sd; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "bayes_wreg" in loaded
    assert not set(heavy) & set(loaded)
