"""What group terms mean, and what is refused or warned of."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import bayes_wreg as bw
from bayes_wreg._errors import quietly

SCALE = bw.Noise(scale=bw.Auto())


def fixed(formula, rows, **given):
    return bw.Model(formula, group_sd=0.7).fit(rows, **(given or {"noise_sd": "sd"}))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x + (x || a)", "x + (1 | a) + (0 + x | a)"),
        ("x + (1 | a/b)", "(1 | a) + x + (1 | b:a)"),
        ("(1 | c)", "1 + (1 | C(c))"),
        ("x + (x - 1 | a)", "x + (0 + x | a)"),
        ("(1 | a) - 1", "0 + (1 | a)"),
        ("0 + (1 | a) + x", "(1 | a) + x + 0"),
        ("I((x > 3) | (z > 0)) + (1 | a)", "{(z > 0) | (x > 3)} + (1|a)"),
    ],
)
def test_spellings_of_one_model(table, one, other):
    assert_allclose(*(fixed(f"y ~ {each}", table).predict(table).cov for each in (one, other)), atol=1e-12)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x | a", "brackets of its own"),
        ("x:(1 | a)", "brackets of its own"),
        ("x - (1 | a)", "brackets of its own"),
        ("(1 | a | b)", "brackets of its own"),
        ("(0 | a)", "at least one effect"),
        ("(1 | )", "at least one effect"),
        ("(1 | log(x))", "made of columns"),
        ("(1 | a) + (x | a)", "twice"),
        ("(offset(z) | a)", "offset"),
        ("(1 | y)", "both sides"),
    ],
)
def test_formulas_that_are_refused(terms, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(f"y ~ {terms}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_sd": {"A": 1}}, "Did you mean 'a'"),
        ({"group_sd": -1}, "at least 0"),
        ({"group_sd": [1, 2, 3]}, "3 entries"),
        ({"group_sd": bw.LKJ(1)}, "prior on correlations"),
        ({"group_sd": bw.LogFlat()}, "improper"),
        ({"group_corr": 0.5}, "must be a bw.LKJ"),
        ({"formula": "y ~ x", "group_sd": 1}, "no group term"),
    ],
)
def test_arguments_that_are_refused(table, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(**{"formula": "y ~ (x | a)", **arguments}).fit(table, noise_sd="sd")


def test_lkj_is_no_prior_on_a_slope_of_the_noise():
    with pytest.raises(bw.InputError, match="scale_slope"):
        bw.Noise(scale_slope=bw.LKJ(1))


def test_names_and_automatic_priors(table):
    model = bw.Model("y ~ x + (x + crew | a) + (1 | a:b)", group_sd={"a:b": 0.2}, group_corr=bw.LKJ(3))
    post = model.fit(table, noise_sd="sd", rng=0)
    x = table["x"]
    y = 2 * np.sqrt(np.polyfit(x, table["y"], 1, full=True)[1][0] / (len(x) - 2))
    reach = 1 + x.mean() / x.std(ddof=0) + (table["crew"] == "night").mean()
    assert_allclose([each.sigma for each in post.model.group_sd["a"]], [y * reach, y / x.std(ddof=0), y])
    assert {name: each.mean.shape for name, each in post.hyper.items()} == {"group_sd.a": (3,), "group_corr.a": (3,)}
    assert post.summary().index[-1] == "group_corr.a[x, crew[T.night]]" and len(post.summary()) == 8
    assert post.effects["a"].interval().shape == (5, 3, 2) and post.levels["a:b"][0] == "p:0"
    assert "c" not in post.effects
    with pytest.raises(bw.InputError, match="no grouping 'c'"):
        post.loo(by="c")


def test_the_prior_on_correlations_is_lkj(table):
    """Where the sds are zero the data say nothing, and each entry of a k×k matrix is Beta(η − 1 + k/2) on (−1, 1)."""
    model = bw.Model("y ~ (x + z | a)", group_sd=0, group_corr=bw.LKJ(2), prior_sd=[9.0])
    with pytest.warns(bw.FitWarning, match="say nothing of 'group_corr.a'"):
        post = model.fit(table, noise_sd=3, rng=0)
    assert_allclose(post.hyper["group_corr.a"].sd, stats.beta(2.5, 2.5, scale=2).std(), rtol=0.06)
    assert_allclose(post.log_evidence, bw.Model("y ~ 1", prior_sd=[9.0]).fit(table, noise_sd=3).log_evidence, atol=0.04)


def test_levels_are_those_that_occur_in_the_order_of_categories(table):
    expected = fixed("y ~ (1 | a)", table).effects["a"].mean
    ordered = fixed("y ~ (1 | a)", table.astype({"a": pd.CategoricalDtype(list("ztsrqp"))}))
    assert ordered.levels["a"] == list("tsrqp")
    assert_allclose(ordered.effects["a"].mean[::-1], expected)
    assert_allclose(fixed("y ~ (1 | a)", pl.from_pandas(table)).effects["a"].mean, expected)
    codes = pd.factorize(table["a"], sort=True)[0]
    for labels in (2**60 + codes, codes / 10, pd.Timestamp("2020") + pd.to_timedelta(codes, "D"), codes.astype(str)):
        post = fixed("y ~ (1 | a)", rows := table.assign(a=labels))
        assert_allclose(post.predict(rows).mean, post.coef.mean + expected[codes, 0])


def test_missing_and_unseen_labels(table):
    gappy = table.assign(c=table["c"].mask(table.index == 3))
    with pytest.raises(bw.InputError, match="missing") as error:
        fixed("y ~ (1 | c)", gappy)
    assert error.value.rows == [3]
    post = fixed("y ~ (1 | c) + (1 | a)", gappy, noise_sd="sd", missing="drop")
    assert_allclose(post.predict(table).mean, fixed("y ~ (1 | c) + (1 | a)", table.drop(3)).predict(table).mean)
    with pytest.raises(bw.InputError, match=r"never saw.*new_levels=True") as error:
        post.predict({"c": [0, 7], "a": "p"})
    assert error.value.rows == [1]
    for twin in ({"c": ["0"], "a": "p"}, {"c": [0], "a": "P "}):
        with pytest.raises(bw.InputError, match="only by type, case"):
            post.predict(twin, new_levels=True)
    assert_allclose(post.predict({"c": ["new"], "a": "new"}, new_levels=True).sd ** 2, post.coef.sd**2 + 2 * 0.7**2)
    assert_allclose(post.predict({}, effects=False).mean, post.coef.mean)
    assert post.predict(table[:0]).sd.shape == (0,)


def test_levels_that_cannot_tell_an_sd(table):
    with pytest.raises(bw.InputError, match="just one level"):
        bw.Model("y ~ (1 | a)").fit(table.assign(a="p"), noise_sd="sd")
    with pytest.warns(bw.FitWarning, match="cannot tell 'scale'"):
        bw.Model("y ~ (1 | a)", noise=SCALE).fit(table.assign(a=table.index))
    with pytest.raises(bw.InputError, match="too few for Flat"):
        bw.Model("y ~ (1 | crew)", group_sd=bw.Flat()).fit(table, noise_sd="sd")
    with pytest.raises(bw.InputError, match="no estimate"):
        bw.Model("y ~ a + (1 | a)", group_sd=bw.Flat()).fit(table, noise_sd="sd", method="optimize")
    with pytest.warns(bw.FitWarning, match="just its prior"):
        bw.Model("y ~ a + (1 | a)").fit(table, noise_sd="sd")


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_no_scatter_within_the_groups(table, method):
    with pytest.raises(bw.InputError, match="perfectly"), quietly():  # The search also warns that it did not settle.
        bw.Model("y ~ (1 | c)", noise=SCALE).fit(table.assign(y=table["c"] ** 2), method=method)


def test_two_levels_cannot_read_alike():
    with pytest.raises(bw.InputError, match="both read 'p:q:r'"):
        fixed("y ~ (1 | a:b)", {"y": [1, 2], "a": ["p:q", "p"], "b": ["r", "q:r"]}, noise_sd=1)


def test_a_row_per_level_is_extra_sd():
    table, prior = bw.datasets.bcg().reset_index(names="study"), bw.HalfNormal(1)
    post = bw.Model("y ~ ablat + (1 | study)", group_sd=prior).fit(table, noise_sd="sd")
    plain = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=prior)).fit(table, noise_sd="sd")
    assert_allclose(post.summary(), plain.summary(), rtol=1e-4)
    assert_allclose(post.loo(by="study").elpd_i, plain.loo().elpd_i, atol=1e-3)


def test_a_perfect_correlation_is_on_the_boundary(table):
    rows = table.assign(y=table["c"] * (1 + table["z"]))
    with pytest.warns(bw.FitWarning, match="boundary: its effects correlate perfectly"):
        post = bw.Model("y ~ z + (z | c)", group_sd=bw.Flat()).fit(rows, noise_sd="sd", method="optimize")
    assert_allclose(post.hyper["group_corr.c"].mean, 1, atol=1e-6)


def test_a_huge_crossed_block_is_refused_before_it_is_allocated():
    rng, n = np.random.default_rng(0), 400_000
    rows = {"a": rng.integers(n, size=n), "b": rng.integers(n // 2, size=n), "y": rng.normal(size=n)}
    tracemalloc.start()
    with pytest.raises(bw.InputError, match=r"crossed grouping 'b'.*GB"):
        fixed("y ~ (1 | a) + (1 | b)", rows, noise_sd=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8


def test_a_prior_that_was_meant_as_a_group_term():
    rows = {"y": [1, 2, 4, 3, 0, 1], "lab": [1, 1, 2, 2, 3, 3]}
    with pytest.raises(bw.InputError, match=r"one slope.*\(1 \| lab\).*C\(lab\)"):
        bw.Model("y ~ lab", prior_sd={"lab": bw.HalfNormal(1)}).fit(rows, noise_sd=1)
    with pytest.warns(bw.FitWarning, match=r"baseline 'a'.*\(1 \| lab\).*C\(lab\)"):
        bw.Model("y ~ lab", prior_sd={"lab": 1.5}).fit(rows | {"lab": list("aabbcc")}, noise_sd=1)
    for formula, key, prior in [
        ("C(lab)", "lab", bw.HalfNormal(1)),
        ("I(lab)", "I(lab)", bw.HalfNormal(1)),
        ("C(lab, Treatment(1))", "lab", 1.5),
        ("0 + C(lab)", "lab", 1.5),
    ]:
        assert np.isfinite(bw.Model(f"y ~ {formula}", prior_sd={key: prior}).fit(rows, noise_sd=1).coef.sd).all()


@pytest.mark.parametrize(
    ("entries", "message", "rows"),
    [
        ({(1, 2): 0.5}, "not symmetric", [1, 2]),
        ({(1, 3): 2, (3, 1): 2}, "not positive definite", [3]),
        ({(2, 2): 0}, "not positive definite", [2]),
        ({(2, 2): -1}, "not positive definite", [2]),
        ({(0, 3): np.inf, (3, 0): np.inf}, "infinite", [0, 3]),
        ({(0, 3): np.nan}, "missing", [0, 3]),
    ],
)
def test_a_bad_sparse_covariance(entries, message, rows):
    matrix = sparse.eye_array(4, format="lil")
    for at, value in entries.items():
        matrix[at] = value
    with pytest.raises(bw.InputError, match=message) as error:
        bw.Model().fit(np.ones(4), np.arange(4), noise_cov=matrix)
    assert error.value.rows == rows


@pytest.mark.parametrize(
    "arguments", [{}, {"kernel": bw.kernels.RBF(1, columns="x")}, {"noise": bw.Noise(extra_sd=bw.LogNormal())}]
)
@pytest.mark.parametrize("form", ["auto", "dual"])
def test_a_sparse_covariance_without_groups_is_the_dense_one(table, arguments, form):
    same = table["c"].to_numpy()[:, None] == table["c"].to_numpy()
    C = np.outer(table["sd"], table["sd"]) * (same + 4 * np.eye(len(table)))
    C[2, 2], C[5, 5] = np.inf, np.nan
    model = bw.Model("y ~ x", prior_sd=[3.0, 3.0], **arguments)

    def results(form_of):
        post = model.fit(table, noise_cov=form_of(C), missing="drop", form=form, method="optimize")
        new = post.predict_observed(table[6:], noise_cov=form_of(C[6:, 6:]))
        more = post.update(table[:3], noise_sd="sd")
        return post.coef.cov, post.log_evidence, post.loo().elpd, post.leverage, new.cov, more.coef.mean

    for found, expected in zip(results(sparse.csc_array), results(np.asarray), strict=True):
        assert_allclose(found, expected, rtol=1e-7)


def test_many_small_blocks_are_never_dense():
    rng, n = np.random.default_rng(0), 60_000
    block = np.array([[1, 0.8], [0.8, 1]])
    y = rng.multivariate_normal([2, 2], block + 0.25 * np.eye(2), n // 2).ravel()
    C = sparse.kron(sparse.eye_array(n // 2), block)
    post = bw.Model(noise=bw.Noise(extra_sd=0.5)).fit(np.ones(n), y, noise_cov=C)
    assert_allclose([post.coef.mean[0], post.coef.sd[0]], [y.mean(), np.sqrt(2.05 / n)])
    draws = post.predict_observed(np.ones(n), noise_cov=C).sample(1, rng=0)
    assert_allclose(np.cov(draws.reshape(-1, 2).T), block + 0.25 * np.eye(2), atol=0.05)


@pytest.mark.parametrize("fault", ["ensure_cache_path", "_save_index"])
def test_numba_is_imported_late_and_needs_no_cache(tmp_path, fault):
    (tmp_path / "loops.py").write_text(f"""
import sys
from bayes_wreg._linalg.jit import compiled

@compiled
def double(x):
    return 2 * x

assert "numba" not in sys.modules
from numba.core import caching

def refuse(*_):
    raise OSError("Read-only file system")

for kind in vars(caching).values():
    if isinstance(kind, type) and {fault!r} in vars(kind):
        setattr(kind, {fault!r}, refuse)
print(double(2), double(1.5))
""")
    done = subprocess.run([sys.executable, tmp_path / "loops.py"], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["4", "3.0"], done.stderr
    assert not list(tmp_path.rglob("*.nbi"))
