"""Summaries add, and their fit is the fit on all the rows."""

import dataclasses
import itertools
import json
import pickle

import cloudpickle
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._linalg import summary

CUTS = [slice(0, 1), slice(1, 35), slice(35, 35), slice(35, 70), slice(70, 120)]


@pytest.fixture(scope="module")
def table():
    """Sorted by lab, so that most pieces lack some."""
    rng = np.random.default_rng(0)
    code = np.repeat([0, 1, 2], 40)
    x, sd = rng.uniform(-1, 1, 120), rng.uniform(0.2, 1, 120)
    y = 1 + 2 * x + 0.5 * code + (1 + code) * sd * rng.standard_normal(120)
    lab = pd.Categorical.from_codes(code, ["c", "a", "b"])
    return pd.DataFrame({"x": x, "y": y, "sd": sd, "lab": lab, "crew": np.where(code == 0, "new", "old")})


def pieces(model, table, **noise):
    return [model.summarize(table.iloc[cut], **noise) for cut in CUTS]


def assert_same(post, expected, rtol=1e-11):
    assert (post.coef_names, post.n_rows, post.noise_groups) == (
        expected.coef_names,
        expected.n_rows,
        expected.noise_groups,
    )
    pd.testing.assert_frame_equal(post.summary(), expected.summary(), rtol=rtol, atol=0)
    assert_allclose(post.coef.cov, expected.coef.cov, rtol=rtol, atol=rtol * expected.coef.sd.min() ** 2)


def test_any_order_and_grouping_gives_the_batch_fit(table):
    model = bw.Model("y ~ x + lab", prior_sd=[3, 2, 1, 1], prior_mean={"x": 1})
    batch, parts = model.fit(table, noise_sd="sd"), pieces(model, table, noise_sd="sd")
    a, b, c, d, e = parts
    for stats in [*map(sum, itertools.islice(itertools.permutations(parts), 0, None, 13)), (e + a) + (c + (d + b))]:
        post = model.fit(stats)
        assert_same(post, batch)
        assert post.log_evidence == pytest.approx(batch.log_evidence, rel=1e-12)
    assert_allclose(post.predict(table).sd, batch.predict(table).sd, rtol=1e-11)
    new = [fit.predict_observed(table, noise_sd="sd").interval() for fit in (post, batch)]
    assert_allclose(*new, rtol=1e-10)
    assert post.goodness_of_fit().chi2 == pytest.approx(batch.goodness_of_fit().chi2, rel=1e-12)
    assert post.to_datatree(draws=5, rng=0)["posterior"]["w"].shape == (4, 5, 4)
    assert "120" in repr(post)


@pytest.mark.parametrize("method", ["auto", "optimize"])
@pytest.mark.parametrize(
    ("arguments", "group"),
    [
        ({"prior_precision": bw.Gamma(2, 1)}, None),
        ({"prior_sd": bw.HalfNormal(2), "noise": bw.Noise(scale=bw.LogNormal(0, 1))}, None),
        ({"prior_sd": 3, "noise": bw.Noise(scale=bw.LogNormal(0, 1))}, "crew"),
    ],
)
def test_learned_values_equal_the_batch_fit(table, arguments, group, method):
    model = bw.Model("y ~ 0 + x + lab", **arguments)
    batch = model.fit(table, noise_sd="sd", noise_group=group, method=method)
    post = model.fit(sum(pieces(model, table, noise_sd="sd", noise_group=group)[::-1]), method=method)
    assert_same(post, batch, rtol=1e-6)
    if method == "auto":
        assert post.log_evidence == pytest.approx(batch.log_evidence, abs=1e-6)


def test_sampled_scales_and_prior_agree_with_the_batch_fit(table):
    model = bw.Model("y ~ x + lab", prior_precision=bw.Gamma(2, 1), noise=bw.Noise(scale=bw.LogNormal(0, 1)))
    batch = model.fit(table, noise_sd="sd", noise_group="lab", rng=1).summary()
    post = model.fit(sum(pieces(model, table, noise_sd="sd", noise_group="lab")), rng=2)
    assert post.noise_groups == ["a", "b", "c"]
    # Five Monte Carlo errors of a difference, at an effective sample size of 1,000 each.
    assert (np.abs(post.summary()["mean"] - batch["mean"]) < 5 * np.sqrt(2 / 1000) * batch["sd"]).all()


def test_fixed_noise_terms_and_mixed_spellings(table):
    model = bw.Model(basis=bw.basis.Polynomial(2), prior_sd=5, noise=bw.Noise(scale=2, extra_sd=0.3, scale_slope=0.4))
    x, y, sd = (table[name].to_numpy() for name in ("x", "y", "sd"))
    spelled = itertools.cycle([("noise_sd", sd), ("noise_var", sd**2), ("noise_precision", sd**-2)])
    stats = sum(
        model.summarize(x[cut], y[cut], noise_covariates=x[cut], **{name: values[cut]})
        for cut, (name, values) in zip(CUTS, spelled, strict=False)
    )
    batch = model.fit(x, y, noise_sd=sd, noise_covariates=x)
    assert_same(model.fit(stats), batch)
    assert model.fit(stats).log_evidence == pytest.approx(batch.log_evidence, rel=1e-12)


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x, knots=[0], lower_bound=-1, upper_bound=1)",
        "cr(x, knots=[0], lower_bound=-1, upper_bound=1) - 1",
        "poly(x, 2, raw=True)",
        "scale(x, center=0.5, scale=2)",
        "x * C(crew, levels=['old', 'new'])",
        "C(x > 0)",
    ],
)
def test_formulas_that_learn_nothing(table, terms):
    model = bw.Model(f"y ~ {terms}")
    assert_same(model.fit(sum(pieces(model, table, noise_sd="sd"))), model.fit(table, noise_sd="sd"), rtol=1e-10)


def test_rows_that_do_not_count(table):
    model, gappy = bw.Model("y ~ x"), table.copy()
    gappy.loc[[0, 40], "y"], gappy.loc[50, "sd"] = np.nan, np.inf
    stats = sum(pieces(model, gappy, noise_sd="sd", missing="drop"))
    batch = model.fit(gappy, noise_sd="sd", missing="drop")
    assert stats.n_rows == 117
    assert repr(model.fit(stats)) == repr(batch)
    with pytest.raises(bw.InputError, match="no rows to fit"):
        model.fit(model.summarize(gappy[:1], noise_sd="sd", missing="drop"))


def test_immutable_small_and_sendable():
    rng, model = np.random.default_rng(0), bw.Model(prior_sd=[1, 2, 3], noise=bw.Noise(scale=bw.LogFlat()))
    X, y = rng.standard_normal((50_000, 3)), rng.standard_normal(50_000)
    few, many = (model.summarize(X[:n], y[:n], noise_group=np.arange(n) % 2) for n in (10, 50_000))
    before = pickle.dumps(many)
    assert len(before) < len(pickle.dumps(few)) + 20
    X[:], y[:] = 0, 0
    assert (pickle.loads(before) + few + many).n_rows == 100_010
    assert pickle.dumps(many) == before
    assert_same(model.fit(pickle.loads(before)), model.fit(many), rtol=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        many._summaries = None


def test_a_lambda_basis_survives_the_trip(table):
    model = bw.Model(basis=lambda x: np.column_stack([x, np.cos(x)]))
    stats = model.summarize(table.x, table.y, noise_sd=1)
    assert model.fit(stats + cloudpickle.loads(cloudpickle.dumps(stats))).n_rows == 240
    with pytest.raises(bw.InputError, match="models differ"):
        dataclasses.replace(model, basis=lambda x: np.column_stack([x, np.sin(x)])).fit(stats)


def test_unlike_summaries_do_not_add(table):
    def summary(model, *data, **noise):
        return model.summarize(*data or [table], **noise or {"noise_sd": 1})

    model, scaled = bw.Model("y ~ lab"), bw.Model("y ~ x", noise=bw.Noise(scale=bw.LogFlat()))
    curved, sloped = bw.Model(basis=lambda X: X**2), bw.Model("y ~ x", noise=bw.Noise(scale_slope=[0.1, 0.2]))
    assert (summary(model) + summary(bw.Model("y ~ lab"))).n_rows == 240
    relevelled = table.assign(lab=table.lab.cat.reorder_categories(["c", "b", "a"]))
    for first, second, message in [
        (summary(model), summary(bw.Model("y ~ lab", prior_sd=1)), "models differ"),
        (summary(model), summary(model, relevelled), "different columns or levels"),
        (summary(curved, table[["x", "sd"]], table.y), summary(curved, table[["sd", "x"]], table.y), "X has different"),
        (
            summary(sloped, noise_sd=1, noise_covariates=["x", "sd"]),
            summary(sloped, noise_sd=1, noise_covariates=["sd", "x"]),
            "noise_covariates has different",
        ),
        (summary(scaled), scaled.summarize(table), "a stated noise"),
        (scaled.summarize(table), scaled.summarize(table, noise_group="lab"), "noise_group"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            first + second
    with pytest.raises(TypeError):
        summary(model) + 1
    with pytest.raises(bw.InputError, match="models differ"):
        scaled.fit(summary(model))
    with pytest.raises(bw.InputError, match="already hold"):
        model.fit(summary(model), noise_sd=2)
    with pytest.raises(bw.InputError, match="differ only by case"):
        scaled.summarize(table, noise_group=["a"] * 120) + scaled.summarize(table, noise_group=["A"] * 120)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bw.Model("y ~ crew"), r"C\(crew, levels="),
        (bw.Model("y ~ center(x)"), "numbers of your own"),
        (bw.Model("scale(y) ~ x"), "numbers of your own"),
        (bw.Model("y ~ poly(x, 2)"), "raw=True"),
        (bw.Model("y ~ bs(x, df=5)"), "knots="),
        (bw.Model("y ~ x", prior_sd=bw.Auto()), "State the prior"),
        (bw.Model("y ~ x", noise=bw.Noise(extra_sd=bw.HalfNormal(1))), "extra_sd.*needs the rows"),
        (bw.Model("y ~ x", noise=bw.Noise(dof=4)), "Student-t.*needs the rows"),
        (bw.Model("y ~ x", kernel=bw.kernels.RBF(1, columns=["x"])), "kernel needs the rows"),
    ],
)
def test_what_a_piece_cannot_settle_is_refused(table, model, message):
    with pytest.raises(bw.InputError, match=message):
        model.summarize(table, noise_sd="sd")


def test_what_needs_the_rows_says_so(table):
    model = bw.Model("y ~ x", prior_sd=bw.HalfNormal(1))
    stats = model.summarize(table, noise_sd="sd")
    post = model.fit(stats)
    for ask in (
        post.loo,
        post.hat_matrix,
        lambda: post.leverage,
        lambda: post.dual_coef,
        lambda: post.rows,
        post.check,
        lambda: post.to_datatree(groups=["log_likelihood"]),
        lambda: model.fit(stats, form="dual"),
        lambda: model.fit(stats, method="nuts"),
        lambda: model.to_pymc(stats),
    ):
        with pytest.raises(bw.InputError, match="needs the rows"):
            ask()
    with pytest.raises(bw.InputError, match="ties rows together"):
        model.summarize(table, noise_cov=np.eye(120) + 1)


def test_dependent_columns_are_named(table):
    model = bw.Model("y ~ x + I(2 * x)")
    with pytest.raises(bw.InputError, match=r"I\(2 \* x\)"):
        model.fit(sum(pieces(model, table, noise_sd="sd")))


def digits(found, expected, scale):
    return -np.log10(max(np.max(np.abs(found - np.asarray(expected)) / scale), 1e-17))


def mean_and_sd_digits(post, mean, sd):
    return digits(post.coef.mean, mean, np.maximum(np.abs(mean), 1e-3 * sd)), digits(post.coef.sd, sd, sd)


def fit_in_pieces(model, X, y, count, **noise):
    [(name, values)] = noise.items()
    X, y, values = np.asarray(X), np.asarray(y), np.broadcast_to(values, len(y))
    parts = np.array_split(np.arange(len(y)), count or len(y))
    return model.fit(sum(model.summarize(X[rows], y[rows], **{name: values[rows]}) for rows in parts))


@pytest.mark.filterwarnings("ignore:The scalar prior overrules")
@pytest.mark.parametrize("count", [1, 3, None], ids=["whole", "three", "row by row"])
def test_hard_cases_keep_ten_digits(shared, count):
    cases = [json.loads(path.read_text()) for path in sorted((shared / "numerics").glob("*.json"))]
    cases = [case for case in cases if np.ndim(case["noise_precision"]) == 1]
    assert len(cases) >= 12
    for case in cases:
        model = bw.Model(prior_precision=case["prior_precision"], prior_mean=case["prior_mean"])
        post = fit_in_pieces(model, case["X"], case["y"], count, noise_precision=case["noise_precision"])
        expected = case["expected"]
        found = mean_and_sd_digits(post, expected["mean"], np.sqrt(np.diagonal(expected["covariance"])))
        assert min(found) >= 10, (case["name"], found)
        if (evidence := expected.get("log_evidence")) is not None:
            assert digits(post.log_evidence, evidence, max(abs(evidence), 1)) >= 10, case["name"]


@pytest.mark.parametrize("count", [1, 3, None], ids=["whole", "three", "row by row"])
def test_nist_keeps_six_digits(shared, count):
    cases = json.loads((shared / "nist" / "nist.json").read_text())
    assert len(cases) == 11
    for case in cases:
        certified = case["certified"]
        post = fit_in_pieces(bw.Model(), case["X"], case["y"], count, noise_sd=certified["residual_sd"] or 1.0)
        assert digits(post.coef.mean, certified["coef"], np.abs(certified["coef"])) >= 6, case["name"]
        if certified["residual_sd"]:
            assert digits(post.coef.sd, certified["sd"], np.abs(certified["sd"])) >= 6, case["name"]


def exact_posterior(X, y, g, precision):
    """The mean, sds and log evidence, from a Gram matrix summed in whole numbers and solved with 80 digits."""
    whole = np.vectorize(int, otypes=[object])
    columns, weights = whole(np.ldexp(np.column_stack([X, y]), 120)), whole(np.ldexp(g, 120))
    with mpmath.workdps(80):
        gram = mpmath.matrix(((columns.T * weights) @ columns).tolist()) / mpmath.mpf(2) ** 360
        size = X.shape[1]
        system, cross = gram[:size, :size] + precision * mpmath.eye(size), gram[:size, size]
        cov = system**-1
        mean = cov * cross
        twice = np.log(g / (2 * np.pi)).sum() + size * mpmath.log(precision) - mpmath.log(mpmath.det(system))
        twice -= gram[size, size] - (cross.T * mean)[0]
        sd = [float(mpmath.sqrt(cov[j, j])) for j in range(size)]
        return np.array([float(entry) for entry in mean]), np.array(sd), float(twice / 2)


@pytest.mark.parametrize("signal", [1, 9e2, 9e3, 1e8])
@pytest.mark.parametrize("kind", ["plain", "correlated", "discrete", "rare"])
def test_large_float64_pieces_keep_ten_digits(kind, signal, monkeypatch):
    """ν up to 900 and mean g·y² up to 8e7, and far beyond, with a coefficient near zero beside the large ones."""
    rng, n = np.random.default_rng(0), 30_000
    X, g = np.column_stack([np.ones(n), rng.standard_normal((n, 3))]), rng.uniform(0.5, 1.5, n)
    if kind == "correlated":
        X[:, 3] = X[:, 2] + 0.048 * X[:, 3]
    elif kind == "discrete":
        X[:, 1:], g[:] = rng.choice([0.1, 0.3, 0.7], (n, 3)), 0.7
    elif kind == "rare":
        X[:, 1] = np.isin(np.arange(n), [1, 15_001])
    y = X @ (signal * np.array([0.6, 0.3, 0.7, 0.0])) + rng.standard_normal(n) / np.sqrt(g)
    monkeypatch.delattr(summary, "precise_gram")
    post = fit_in_pieces(bw.Model(prior_precision=np.full(4, signal**-2.0)), X, y, 2, noise_precision=g)
    mean, sd, evidence = exact_posterior(X, y, g, signal**-2.0)
    assert min(mean_and_sd_digits(post, mean, sd)) >= 10
    assert digits(post.log_evidence, evidence, abs(evidence)) >= 10


@pytest.mark.parametrize("kind", ["timestamps", "perfect", "zero"])
def test_large_hard_pieces_keep_ten_digits(kind):
    rng, n = np.random.default_rng(0), 24_000
    X = np.column_stack([np.ones(n), rng.integers(0, 1000, n) + 1.7e9 * (kind == "timestamps")])
    y = {"timestamps": X[:, 1] - 1.7e9 + rng.standard_normal(n), "perfect": X @ [3, 2], "zero": np.zeros(n)}[kind]
    post = fit_in_pieces(bw.Model(prior_precision=[1e-20, 1e-20]), X, y, 2, noise_precision=0.3)
    mean, sd, evidence = exact_posterior(X, y, np.full(n, 0.3), 1e-20)
    assert min(*mean_and_sd_digits(post, mean, sd), digits(post.log_evidence, evidence, abs(evidence))) >= 10


def test_a_nan_in_a_large_unread_matrix_is_named(monkeypatch):
    monkeypatch.setattr("bayes_wreg._data.records.LARGE_BYTES", 1000)
    X = np.random.default_rng(0).standard_normal((20_000, 2))
    for row in (0, 12_345):
        gappy = X.copy()
        gappy[row, 1] = np.nan
        with pytest.raises(bw.InputError, match=f"X has missing values.*row {row} "):
            bw.Model().summarize(gappy, X[:, 0], noise_sd=1)
