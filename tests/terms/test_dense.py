"""Given the hyperparameters, every result is that of the model with its effects written out as columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

import bayes_wreg as bw
from bayes_wreg._errors import quietly

# Each formula's groupings, as the columns that label them and those that they multiply.
FORMULAS = {
    "(1 | a)": {"a": ["1"]},
    "(x || a)": {"a": ["1", "x"]},
    "(0 + x | c)": {"c": ["x"]},
    "(1 | a/b)": {"a": ["1"], "a:b": ["1"]},
    "(x | a/b)": {"a": ["1", "x"], "a:b": ["1", "x"]},
    "(1 | a) + (1 | c)": {"a": ["1"], "c": ["1"]},
    "(1 | a:b) + (x | c) + (z || a)": {"a:b": ["1"], "c": ["1", "x"], "a": ["1", "z"]},
    "(1 | a:b:c) + (z || a:b) + (x || a:c)": {"a:b:c": ["1"], "a:b": ["1", "z"], "a:c": ["1", "x"]},
}
SDS, PRIOR_SD, PRIOR_MEAN = [0.8, 0.35], np.array([4.0, 2.0]), np.array([0.5, -1.0])
CLOSE = {"rtol": 1e-9, "atol": 1e-10}


def labels(table, by):
    return table[by.split(":")].astype(str).agg(":".join, axis=1).to_numpy(dtype=str)


def design(table, groupings, levels):
    """[X Z], with each grouping's effects level after level."""
    table = table.assign(**{"1": 1.0})
    parts = [table[["1", "x"]].to_numpy()]
    for by, columns in groupings.items():
        parts += [table[columns].to_numpy() * (labels(table, by) == level)[:, None] for level in levels[by]]
    return np.hstack(parts)


def prior_cov(groupings, levels, hyper):
    blocks = [np.diag(PRIOR_SD**2)]
    for by, columns in groupings.items():
        sd = np.array(hyper.get(f"group_sd.{by}", SDS[: len(columns)]))
        corr = np.where(np.eye(len(sd)), 1, hyper.get(f"group_corr.{by}", 0))
        blocks += [np.outer(sd, sd) * corr] * len(levels[by])
    return linalg.block_diag(*blocks)


def noise_cov(table, ties):
    """Rows correlate within the levels of `ties`."""
    same = np.eye(len(table)) if ties is None else labels(table, ties)[:, None] == labels(table, ties)
    return np.outer(table["sd"], table["sd"]) * (0.4 * same + 0.6 * np.eye(len(table)))


@pytest.mark.parametrize(
    ("terms", "ties"),
    [
        *((terms, None) for terms in FORMULAS),
        ("(x | a/b)", "a:b:c"),
        ("(1 | a/b)", "a"),
        ("(x || a)", "c"),
        ("(1 | a) + (1 | c)", "a:b:c"),
    ],
)
def test_every_result(table, terms, ties):
    groupings, C, y = FORMULAS[terms], noise_cov(table, ties), table["y"].to_numpy()
    group_sd = {by: SDS[: len(columns)] for by, columns in groupings.items()}
    model = bw.Model(f"y ~ x + {terms}", prior_sd=PRIOR_SD, prior_mean=PRIOR_MEAN, group_sd=group_sd)
    with quietly():  # The correlations are fixed at their optimum, which may lie on the boundary.
        post = model.fit(table, noise_cov=sparse.coo_matrix(C), method="optimize")
    levels = {by: sorted(set(labels(table, by))) for by in groupings}
    assert {by: list(map(str, each)) for by, each in post.levels.items()} == levels
    A, K = design(table, groupings, levels), prior_cov(groupings, levels, {k: v.mean for k, v in post.hyper.items()})
    m = np.r_[PRIOR_MEAN, np.zeros(len(K) - 2)]
    V = A @ K @ A.T + C
    P = np.linalg.inv(V)
    a = P @ (y - A @ m)
    mean, cov = m + K @ A.T @ a, K - K @ A.T @ P @ A @ K

    at = 0
    for part in (post.coef, *post.effects.values()):
        own = slice(at, at := at + part.mean.size)
        assert_allclose(part.mean.ravel(), mean[own], **CLOSE)
        assert_allclose(part.sd.ravel() ** 2, cov.diagonal()[own], **CLOSE)
        assert_allclose(part.cov.reshape(part.mean.size, -1), cov[own, own], **CLOSE)
    assert at == len(mean)
    new = table[::5].assign(x=np.linspace(-2, 9, 10))
    B = design(new, groupings, levels)
    assert_allclose(post.predict(new).mean, B @ mean, **CLOSE)
    assert_allclose(post.predict(new).sd ** 2, np.diag(B @ cov @ B.T), **CLOSE)
    assert_allclose(post.predict_observed(new, noise_sd=2).cov, B @ cov @ B.T + 4 * np.eye(10), **CLOSE)
    assert_allclose(post.predict(new[["x"]], effects=False).cov, B[:, :2] @ cov[:2, :2] @ B[:, :2].T, **CLOSE)
    assert_allclose(post.log_evidence, stats.multivariate_normal(A @ m, V).logpdf(y), **CLOSE)
    assert_allclose(post.goodness_of_fit().chi2, a @ V @ a, **CLOSE)
    assert_allclose(post.dual_coef, a, **CLOSE)
    assert_allclose(post.hat_matrix(), np.eye(len(y)) - C @ P, **CLOSE)
    assert_allclose(post.leverage, 1 - np.diag(C @ P), **CLOSE)
    assert_allclose(post.loo().elpd_i, stats.norm.logpdf(a / P.diagonal(), scale=P.diagonal() ** -0.5), **CLOSE)

    for by in groupings:
        masks = [labels(table, by) == level for level in levels[by]]
        if any(C[mask][:, ~mask].any() for mask in masks):
            with pytest.raises(bw.InputError, match="ties rows of different levels"):
                post.loo(by=by)
            continue
        spreads = [np.linalg.inv(P[mask][:, mask]) for mask in masks]
        expected = [
            stats.multivariate_normal(cov=S).logpdf(S @ a[mask]) for S, mask in zip(spreads, masks, strict=True)
        ]
        assert_allclose(post.loo(by=by).elpd_i, expected, **CLOSE)

    # New levels are further columns, which no fitted row has.
    new = new.assign(a=["p", "u", "u", "v", "q"] * 2, c=[0, 9] * 5)
    wider = {by: sorted({*levels[by], *labels(new, by)}) for by in groupings}
    A, B = design(table, groupings, wider), design(new, groupings, wider)
    K = prior_cov(groupings, wider, {k: v.mean for k, v in post.hyper.items()})
    curve, cross = post.predict(new, new_levels=True), B @ K @ A.T
    assert_allclose(curve.mean, B[:, :2] @ PRIOR_MEAN + cross @ a, **CLOSE)
    assert_allclose(curve.cov, B @ K @ B.T - cross @ P @ cross.T, **CLOSE)
    assert_allclose(curve.sd**2, curve.cov.diagonal(), **CLOSE)
    draws = curve.sample(8000, rng=1)
    assert (np.abs(draws.mean(axis=0) - curve.mean) < 5 * curve.sd / 8000**0.5).all()
    assert (np.abs(np.cov(draws.T) - curve.cov) < 5 * np.outer(curve.sd, curve.sd) / 4000**0.5).all()


NOISES = {
    "scale": ({"scale": bw.Auto()}, {}),
    "extra_sd": ({"extra_sd": bw.Auto()}, {}),
    "by group": ({"scale": bw.Auto()}, {"noise_group": "crew"}),
    "both": ({"scale": bw.Auto(), "extra_sd": bw.Auto()}, {"noise_group": "crew"}),
    "slope": ({"scale_slope": bw.Auto()}, {"noise_covariates": "z"}),
}


@pytest.mark.parametrize("ties", [None, "a:b"])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("terms", ["", "+ (x | a/b) + (z | c)", "+ (1 | a) + (0 + x + z | a)"])
def test_the_gradient_is_that_of_the_density(table, terms, noise, ties):
    from bayes_wreg._data.observe import observe
    from bayes_wreg._inference.space import Space
    from bayes_wreg._problem import auto
    from bayes_wreg._problem.bind import bind
    from bayes_wreg._solvers.plan import plan

    model = bw.Model(f"y ~ x + z {terms}", prior_sd={"z": bw.HalfNormal(1)}, noise=bw.Noise(**NOISES[noise][0]))

    def solver(matrix):
        data = observe(model._source(table, None), model.noise, {"noise_cov": matrix, **NOISES[noise][1]})
        return plan(bind(auto.resolved(model, data), data))

    blocks, dense = (solver(form(noise_cov(table, ties))) for form in (sparse.csr_array, np.asarray))
    space = Space(blocks.problem)
    points = space.natural(np.random.default_rng(0).normal(0, 0.3, (2, space.size)))
    values, gradient = blocks.gradient(points)
    steps = 1e-6 * np.eye(space.size)
    assert_allclose(values, dense.log_marginal(points), rtol=1e-11)
    assert_allclose(gradient, dense.gradient(points)[1], rtol=1e-7, atol=1e-8)
    differences = (blocks.log_marginal(points[1] + steps) - blocks.log_marginal(points[1] - steps)) / 2e-6
    assert_allclose(gradient[1], differences, rtol=1e-5, atol=1e-5)


def test_integrating_an_sd_equals_the_dense_substitute(table):
    prior, noise = bw.HalfNormal(1), bw.Noise(scale=bw.HalfNormal(2))
    post = bw.Model("y ~ x + (1 | a)", group_sd=prior, noise=noise).fit(table, noise_sd="sd")
    dense = bw.Model("y ~ x + a", prior_sd={"a": prior}, noise=noise).fit(table, noise_sd="sd")
    assert_allclose(post.hyper["group_sd.a"].interval()[0], dense.hyper["prior_sd.a"].interval(), rtol=1e-3)
    assert_allclose(
        np.vstack([post.coef.interval(), post.effects["a"].interval()[:, 0]]), dense.coef.interval(), atol=1e-4
    )


def test_far_inputs_and_a_huge_offset_lose_nothing(table):
    def fit(rows):
        model = bw.Model("y ~ x + z + (z | a) + (1 | c)", noise=bw.Noise(scale=bw.Flat()), group_sd=bw.Flat())
        return model.fit(rows, method="optimize").predict(rows)

    table["y"] += table["z"] * table["a"].map({"p": 1, "q": -1, "r": 0, "s": 2, "t": -2})
    with pytest.raises(bw.InputError, match=r"center\(z\)"):
        fit(table.assign(z=table["z"] + 1e9))
    near, far = fit(table), fit(table.assign(z=table["z"] + 2000, y=table["y"] + 1e9))
    assert_allclose(far.mean - 1e9, near.mean, atol=1e-4)
    assert_allclose(far.sd, near.sd, rtol=1e-4)


def test_a_steep_trend_beside_stated_errors(table):
    model = bw.Model("y ~ x + (1 | a)", group_sd=bw.HalfNormal(3))
    plain, steep = (model.fit(table.assign(y=table["y"] + slope * table["x"]), noise_sd="sd") for slope in (0, 1e9))
    assert_allclose(steep.effects["a"].interval(), plain.effects["a"].interval(), atol=1e-4)


def test_an_sd_of_zero_is_the_model_without_groups(table):
    post = bw.Model("y ~ x + (1 | a)", group_sd=0).fit(table, noise_sd="sd")
    pd.testing.assert_frame_equal(post.summary(), bw.Model("y ~ x").fit(table, noise_sd="sd").summary(), rtol=1e-12)
    assert not post.effects["a"].sd.any()
