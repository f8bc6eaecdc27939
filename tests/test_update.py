"""An update is the batch fit, and leaves the old posterior as it was."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

import bayes_wreg as bw


@pytest.fixture(scope="module")
def table():
    """The last crew appears only in the new rows."""
    rng = np.random.default_rng(0)
    x, sd = rng.uniform(-1, 1, 60), rng.uniform(0.2, 0.6, 60)
    x[:2] = -1, 1
    lab = pd.Categorical.from_codes(np.arange(60) % 3, ["a", "b", "c"])
    y = 1 + 2 * x + 0.5 * lab.codes + np.hypot(sd, 0.5) * rng.standard_normal(60)
    return pd.DataFrame({"x": x, "y": y, "sd": sd, "lab": lab, "crew": ["old"] * 40 + ["new"] * 20})


def assert_same(post, expected, rtol=1e-10):
    assert (post.n_rows, post.noise_groups) == (expected.n_rows, expected.noise_groups)
    pd.testing.assert_frame_equal(post.summary(), expected.summary(), rtol=rtol, atol=0)


SUMMABLE = [
    (bw.Model("y ~ x + lab", prior_sd=[3, 3, 1, 1]), {}),
    (bw.Model("y ~ 0 + x + lab", prior_precision=bw.Gamma(2, 1)), {}),
    (bw.Model("y ~ 0 + x + lab", prior_sd=3, noise=bw.Noise(scale=bw.LogNormal(0, 1))), {"noise_group": "crew"}),
]


@pytest.mark.parametrize(("model", "group"), SUMMABLE)
@pytest.mark.parametrize("old_is_summary", [False, True])
@pytest.mark.parametrize("new_is_summary", [False, True])
def test_rows_and_summaries_in_any_mix(table, model, group, old_is_summary, new_is_summary):
    def give(fit, rows, as_summary):
        return fit(model.summarize(rows, noise_sd="sd", **group)) if as_summary else fit(rows, noise_sd="sd", **group)

    old = give(model.fit, table[:35], old_is_summary)
    post, batch = give(old.update, table[35:], new_is_summary), give(model.fit, table, False)
    assert_same(post, batch, rtol=1e-6 if post.hyper else 1e-11)
    assert post.log_evidence == pytest.approx(batch.log_evidence, rel=1e-8)
    assert_same(old, give(model.fit, table[:35], old_is_summary), rtol=0)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"noise": bw.Noise(extra_sd=bw.HalfNormal(1))}, {}),
        ({"noise": bw.Noise(scale_slope=bw.Normal(0, 1))}, {"noise_covariates": "x"}),
        ({"noise": bw.Noise(dof=4)}, {"rng": 1}),
        ({"kernel": bw.kernels.RBF(0.5, columns=["x"])}, {}),
    ],
)
def test_models_that_need_the_rows(table, arguments, options):
    model = bw.Model("y ~ x", **arguments)
    old = model.fit(table[:35], noise_sd="sd", **options)
    assert_same(old.update(table[35:], noise_sd="sd", **options), model.fit(table, noise_sd="sd", **options))
    with pytest.raises(bw.InputError, match="needs the rows"):
        old.update(bw.Model("y ~ x").summarize(table, noise_sd="sd"))


def test_row_by_row_from_fewer_rows_than_coefficients(table):
    model = bw.Model(basis=bw.basis.Polynomial(3), prior_sd=np.full(4, 3.0))
    x, y, sd = (table[name].to_numpy() for name in ("x", "y", "sd"))
    post = model.fit(x[:1], y[:1], noise_sd=sd[0])
    for row in range(1, 12):
        post = post.update([x[row]], [y[row]], noise_precision=sd[row] ** -2)
    batch = model.fit(x[:12], y[:12], noise_sd=sd[:12])
    assert_same(post, batch)
    assert_allclose(post.loo().elpd_i, batch.loo().elpd_i, rtol=1e-10)


def test_full_covariances_join_as_blocks(table):
    model, cov = bw.Model("y ~ x"), 0.2 * np.eye(35) + 0.1
    post = model.fit(table[:35], noise_cov=cov).update(table[35:], noise_sd="sd")
    assert_same(post, model.fit(table, noise_cov=block_diag(cov, np.diag(table.sd[35:] ** 2))))


def test_knots_and_centres_are_the_first_fits(table):
    first = table[:35]
    old = bw.Model("y ~ center(sd) + bs(x, df=4)", noise=bw.Noise(extra_sd=bw.Auto())).fit(first, noise_sd="sd")
    post = old.update(table[35:], noise_sd="sd")
    stated = bw.Model(
        f"y ~ I(sd - {first.sd.mean()}) + bs(x, knots=[{first.x.median()}], lower_bound=-1, upper_bound=1)",
        noise=bw.Noise(extra_sd=bw.Auto()),
    )
    assert_allclose(post.summary(), stated.fit(table, noise_sd="sd").summary(), rtol=1e-6)


def test_optimised_values_are_optimised_again(table):
    model = bw.Model("y ~ x", noise=bw.Noise(scale=bw.Flat()))
    post = model.fit(table[:35], method="optimize").update(table[35:])
    assert_same(post, model.fit(table, method="optimize"), rtol=1e-7)


def test_positions_continue_past_dropped_rows_and_empty_updates(table):
    model, gappy = bw.Model("y ~ x"), table.copy()
    gappy.loc[[3, 35, 50], "y"] = np.nan
    options = {"noise_sd": "sd", "missing": "drop"}
    post = model.fit(gappy[:35], **options).update(gappy[35:36], **options).update(gappy[36:], **options)
    batch = model.fit(gappy, **options)
    assert_array_equal(post.rows, batch.rows)
    assert repr(post) == repr(batch)


@pytest.mark.parametrize("from_summary", [False, True])
def test_bad_new_rows(table, from_summary):
    model = bw.Model("y ~ x + lab", noise=bw.Noise(scale=bw.LogFlat()))
    old = model.fit(model.summarize(table, noise_sd="sd")) if from_summary else model.fit(table, noise_sd="sd")
    for rows, noise, message in [
        (table.assign(lab="d"), {"noise_sd": "sd"}, "'d'.*never saw"),
        (table.drop(columns="x"), {"noise_sd": "sd"}, "needs the column 'x'"),
        (table, {}, "noise"),
        (table, {"noise_sd": "sd", "noise_group": "crew"}, "noise_group"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            old.update(rows, **noise)
    with pytest.raises(bw.InputError, match="models differ"):
        old.update(bw.Model("y ~ x + lab").summarize(table, noise_sd="sd"))


@pytest.mark.parametrize("from_summary", [False, True])
def test_new_frames_are_matched_by_name(table, from_summary):
    model, X, y = bw.Model(), table[["x", "sd"]], table.y
    old = (
        model.fit(model.summarize(X[:35], y[:35], noise_sd=1))
        if from_summary
        else model.fit(X[:35], y[:35], noise_sd=1)
    )
    assert_same(old.update(X[35:][["sd", "x"]], y[35:], noise_sd=1), model.fit(X, y, noise_sd=1))
