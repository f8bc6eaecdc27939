"""The questions that any fit answers, put to one with groups, against dense algebra."""

import io
import json
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

import bayes_wreg as bw
from bayes_wreg._cli import main

FORMULA, SDS = "y ~ x + (z || a) + (1 | c)", {"a": [0.8, 0.5], "c": 0.6}
A, C, EXTRA = [*"pqrst", "u", "v"], [0, 1, 2, 3, 9], 0.2
"""The last two levels of `a`, and the last of `c`, are never fitted."""
PRIOR = np.diag(np.r_[3, 2, np.tile(SDS["a"], len(A)), [SDS["c"]] * len(C)] ** 2)
NEW = pd.DataFrame({"a": list("puuvq"), "c": [9, 9, 1, 0, 2], "x": [1.0, 2, 3, 4, 5], "z": [0.5, -1, 2, 0, 1]})


def design(rows, effects=True):
    a = np.equal.outer(rows["a"].to_numpy(str), A)[:, :, None] * np.c_[np.ones(len(rows)), rows["z"]][:, None]
    Z = np.c_[a.reshape(len(rows), -1), np.equal.outer(rows["c"].to_numpy(), C)]
    return np.c_[np.ones(len(rows)), rows["x"], effects * Z]


def dense(table):
    X, variance = design(table), table["sd"].to_numpy() ** 2 + EXTRA**2
    cov = np.linalg.inv(X.T / variance @ X + np.linalg.inv(PRIOR))
    return cov @ (X.T / variance @ table["y"]), cov


def model(**given):
    return bw.Model(FORMULA, group_sd=SDS, prior_sd={"Intercept": 3, "x": 2}, noise=bw.Noise(extra_sd=EXTRA), **given)


def agree(found, mean, cov):
    assert_allclose(found.mean.ravel(), mean, atol=1e-10)
    assert_allclose(found.cov.reshape(cov.shape), cov, atol=1e-10)
    ends = mean[:, None] + np.outer(np.sqrt(cov.diagonal()), stats.norm.ppf([0.025, 0.975]))
    assert_allclose(found.to_frame()[["lower", "upper"]], ends, atol=1e-9)
    draws = found.sample(20_000, rng=0).reshape(20_000, -1)
    assert_allclose(np.cov(draws.T), cov, atol=0.05 * cov.max())


@pytest.fixture
def post(table):
    return model().fit(table, noise_sd="sd")


@pytest.fixture(autouse=True)
def _close():
    yield
    plt.close("all")


def test_effects_by_label_and_combined(table, post):
    (mean, cov), effects = dense(table), post.effects["a"]
    unit = np.eye(len(mean))
    for found, rows in [
        (effects["r"], unit[[6, 7]]),
        (effects["r", "z"], unit[[7]]),
        (effects[["t", "p"], "Intercept"], unit[[10, 2]]),
        (effects[:, "z"].linear({"q": 1, "s": -1}), unit[[5]] - unit[[9]]),
        (effects[:, 0].linear(np.tri(5))[1:].linear([1, 0, 0, -1]), -unit[None, 6:12:2].sum(axis=1)),
        (post.effects["c"]["2"], unit[[18]]),
    ]:
        agree(found, rows @ mean, rows @ cov @ rows.T)
    assert effects.to_frame().loc[("r", "z"), "mean"] == pytest.approx(mean[7])


def test_a_label_that_is_an_integer_is_written_as_text(table):
    effects = model().fit(table.assign(c=table["c"] + 1), noise_sd="sd").effects["c"]
    assert_allclose([effects["3", 0].mean, effects[3, 0].mean], effects.mean[2:, 0])
    with pytest.raises(bw.InputError, match='For the label, write "4"'):
        effects[4]


@pytest.mark.parametrize("effects", [True, False])
@pytest.mark.parametrize("observed", [True, False])
def test_parts_and_sums_of_predictions(table, post, effects, observed):
    (mean, cov), X, flags = dense(table), design(NEW, effects), {"effects": effects, "new_levels": True}
    found = post.predict_observed(NEW, noise_sd=0.3, **flags) if observed else post.predict(NEW, **flags)
    mean, cov = X @ mean, X @ cov @ X.T + observed * (0.3**2 + EXTRA**2) * np.eye(5)
    B, unit = np.random.default_rng(0).normal(size=(3, 5)), np.eye(5)
    for part, rows in [
        (found, unit),
        (found[3], unit[[3]]),
        (found[[2, 1, 1, 0]], unit[[2, 1, 1, 0]]),
        (found.linear(B), B),
        (found.linear(B)[::2].linear([1, 2]), B[[0]] + 2 * B[[2]]),
        (found[1:3].linear([1, -1]), unit[[1]] - unit[[2]]),
    ]:
        agree(part, rows @ mean, rows @ cov @ rows.T)


def test_sums_over_a_mixture_with_correlated_and_nested_effects(table):
    post = bw.Model("y ~ x + (x | a) + (1 | a:b)").fit(table, noise_sd="sd", rng=0, draws=200)
    new, B = NEW.assign(b=[0, 1, 2, 1, 7]), np.random.default_rng(0).normal(size=(2, 5))
    for whole in (post.predict(new, new_levels=True), post.predict_observed(new, noise_sd=1, new_levels=True)):
        assert_allclose(whole.linear(B).mean, B @ whole.mean)
        assert_allclose(whole.linear(B).cov, B @ whole.cov @ B.T)
        assert_allclose(whole.linear(B).sd ** 2, np.diag(B @ whole.cov @ B.T))
        assert_allclose(whole.linear([0, 1, 0, 0, 0]).interval(), whole.interval()[1])


def test_a_few_of_many_effects_need_little_memory():
    count, y = 5000, np.random.default_rng(0).normal(size=10_000)
    post = bw.Model("y ~ 1 + (1 | g)", group_sd=1).fit({"g": np.arange(2 * count) // 2, "y": y}, noise_sd=1)
    effects = post.effects["g"][:, 0]
    effects[:2].cov, effects[:2].linear([1, 1]).sd
    tracemalloc.start()
    cov, sd = effects[[3, 70]].cov, effects.linear(np.full(count, 1 / count)).sd
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count**2 / 4
    assert_allclose(cov, np.eye(2) / 3 + 2 / 3 / count)
    assert_allclose(sd**2, 1 / count)  # The intercept is flat, so the rows say nothing of their mean.


@pytest.mark.parametrize("tied", [False, True])
def test_true_values_hold_the_effects(table, tied):
    X, S = design(table), np.diag(table["sd"] ** 2) + tied * np.kron(np.eye(24), [[0, 0.05], [0.05, 0]])
    post = model().fit(table, **({"noise_cov": sparse.csr_array(S)} if tied else {"noise_sd": "sd"}))
    K = X @ PRIOR @ X.T + EXTRA**2 * np.eye(len(X))
    gain = linalg.solve(K + S, K).T
    agree(post.true_values[:4], (gain @ table["y"])[:4], (gain @ S)[:4, :4])


def test_derive_and_heterogeneity(table, post):
    mean, cov = dense(table)
    agree(post.derive("Intercept + 2 * x"), np.array([mean[:2] @ [1, 2]]), np.array([[[1, 2] @ cov[:2, :2] @ [1, 2]]]))
    learned = bw.Model("y ~ x + (1 | a)").fit(table, noise_sd="sd")
    found = learned.derive("`group_sd.a[Intercept]` ** 2", rng=0).quantile(0.5)
    assert_allclose(found, learned.hyper["group_sd.a"].quantile(0.5) ** 2, rtol=0.02)
    with pytest.raises(bw.InputError, match="random slopes"):
        post.heterogeneity()


def test_invert_within_a_level(table, post):
    (mean, cov), grid = dense(table), np.linspace(-3, 9, 4001)
    found = post.invert([3.0, 4.0], bounds=(-3, 9), noise_sd=0.3, given={"a": ["p", "s"], "c": 2, "z": 0.5})
    for at, (y, a) in enumerate([(3.0, "p"), (4.0, "s")]):
        X = design(pd.DataFrame({"x": grid, "a": a, "c": 2, "z": 0.5}))
        density = stats.norm.pdf(y, X @ mean, np.sqrt(np.sum(X @ cov * X, axis=1) + 0.3**2 + EXTRA**2))
        assert found.mean[at] == pytest.approx(np.average(grid, weights=density), abs=1e-5)
    with pytest.raises(bw.InputError, match=r"'u' in the readings, which the fit never saw.*level that was fitted"):
        post.invert(3, bounds=(-3, 9), noise_sd=0.3, given={"a": "u", "c": 2, "z": 0})
    with pytest.raises(bw.InputError, match="'c' is a category"):
        post.invert(3, bounds=(0, 3), noise_sd=0.3, given={"a": "p", "x": 2, "z": 0})


def test_compare_and_loo(table, post):
    X, y = design(table), table["y"].to_numpy()
    P = np.linalg.inv(X @ PRIOR @ X.T + np.diag(table["sd"] ** 2 + EXTRA**2))
    plain = bw.Model("y ~ x").fit(table, noise_sd="sd")
    found = bw.compare({"groups": post, "plain": plain}).loc["groups", "elpd"]
    assert found == pytest.approx(stats.norm.logpdf(P @ y / P.diagonal(), 0, P.diagonal() ** -0.5).sum())
    assert str(post.loo(by="a")).startswith("Leave-one-out of 5 levels: exact.")
    gap = model().fit(table.assign(a=table["a"].mask(table.index == 3)), noise_sd="sd", missing="drop")
    with pytest.raises(bw.InputError, match="only one of them has row 3"):
        bw.compare({"groups": gap, "plain": plain})


def test_exported_predictions_go_with_the_posteriors_draws(table, post):
    tree = post.to_datatree(draws=20, rng=0, names="formula", predictions=table[5:9])
    assert_allclose(tree["predictions"]["mu"], tree["posterior"]["mu"][..., 5:9], atol=1e-12)
    assert list(tree["constant_data"]["a"].values) == list(table["a"])
    with pytest.raises(bw.InputError, match=r"never saw.*post.predict\(table, new_levels=True\)"):
        post.to_datatree(predictions=NEW)


def test_a_term_named_as_an_axis_of_the_effects(table):
    post = bw.Model("y ~ (1 | c) + c_level", group_sd=1).fit(table.assign(c_level=table["x"]), noise_sd="sd")
    tree = post.to_datatree(draws=5, names="formula")
    assert set(tree["posterior"].data_vars) == {"Intercept", "c_level_", "effects.c", "mu"}
    assert next(iter(tree["constant_data"].data_vars)) == "c_level"


def test_the_prior_predictive(table, post):
    y = post.to_datatree(draws=10_000, rng=0, groups="prior_predictive")["prior_predictive"]["y"].values
    X = design(table)
    root = np.linalg.cholesky(X @ PRIOR @ X.T + np.diag(table["sd"] ** 2 + EXTRA**2))
    assert_allclose(np.cov(linalg.solve(root, y.reshape(-1, len(X)).T)), np.eye(len(X)), atol=0.03)

    rows = {"g": np.arange(60_000) % 2, "y": np.zeros(60_000)}  # An N×N matrix would take 29 GB.
    large = bw.Model("y ~ 0 + (1 | g)", group_sd=1).fit(rows, noise_sd=0.1)
    y = large.to_datatree(draws=2, chains=1, rng=0, groups="prior_predictive")["prior_predictive"]["y"].values
    assert_allclose(y[..., ::2].std(axis=-1), 0.1, rtol=0.03)


def test_pymc_holds_no_data_that_could_part_from_the_levels(table):
    assert not model().to_pymc(table, noise_sd="sd").data_vars


def test_one_row_per_level_warns_once_and_twin_groupings_do(table):
    with pytest.warns(bw.FitWarning, match=r"cannot tell 'scale', 'group_sd.i\[Intercept\]' apart") as caught:
        bw.Model("y ~ x + (1 | i)", noise=bw.Noise(scale=bw.Auto())).fit(table.assign(i=table.index))
    assert len(caught) == 1
    with pytest.warns(bw.FitWarning, match=r"'group_sd.a\[Intercept\]', 'group_sd.d\[Intercept\]' apart"):
        bw.Model("y ~ x + (1 | a) + (1 | d)").fit(table.assign(d=table["a"]), noise_sd="sd")


@pytest.mark.parametrize("extra", [0.0, EXTRA])
def test_a_multilevel_meta_analysis_is_pooled(table, extra):
    post = bw.Model("y ~ 1 + (1 | c)", group_sd=0.6, noise=bw.Noise(extra_sd=extra)).fit(table, noise_sd="sd")
    V = np.diag(table["sd"] ** 2 + extra**2) + 0.36 * np.equal.outer(*[table["c"].to_numpy()] * 2)
    weights, z = np.linalg.inv(V).sum(axis=0), stats.norm.ppf([0.025, 0.975])
    pooled, variance = weights @ table["y"] / weights.sum(), 1 / weights.sum()
    ax = bw.plots.forest(post, true_values=True)
    assert [each.get_text() for each in ax.get_yticklabels()[-2:]] == ["Pooled estimate", "Prediction interval"]
    assert_allclose(ax.patches[0].get_xy()[[0, 2], 0], pooled + z * np.sqrt(variance))
    assert_allclose(ax.lines[0].get_xdata(), post.true_values.mean)
    assert_allclose(ax.lines[-1].get_xdata(), pooled + z * np.sqrt(variance + 0.36 + extra**2))
    ax = bw.plots.funnel(post)
    assert_allclose(ax.lines[0].get_xdata(), table["y"])
    assert_allclose([line.get_xdata()[0] for line in ax.lines[-2:]], pooled + z * np.sqrt(0.36 + extra**2))


def test_plots_about_the_populations_curve(table, post):
    mean, cov = dense(table)
    assert_allclose(bw.plots.funnel(post).lines[0].get_xdata(), table["y"] - design(table, False) @ mean)
    ax = bw.plots.fit(post, x="x", observed=True)
    z = np.quantile(table["z"], 0.5, method="lower")
    X = design(pd.DataFrame({"x": ax.lines[0].get_xdata(), "a": "u", "c": 9, "z": z}))
    sd = np.sqrt(np.sum(X @ cov * X, axis=1) + EXTRA**2 + table["sd"].median() ** 2)
    assert_allclose(ax.lines[2].get_ydata(), X @ mean + stats.norm.ppf(0.975) * sd)
    for given, fault in [({"by": "b"}, "no grouping"), ({"by": "a", "labels": "x"}, "is for the rows")]:
        with pytest.raises(bw.InputError, match=fault):
            bw.plots.forest(post, **given)


@pytest.mark.parametrize("g", ["a", "c"])
def test_derive_and_invert_on_the_command_line(table, tmp_path, monkeypatch, capsys, g):
    monkeypatch.chdir(tmp_path)
    table.to_csv("rows.csv", index=False)
    flags = ["--sd", "sd", "--reml", "--derive", "Intercept + 2 * x", "--json", "--save", "fit.nc"]
    assert main(["fit", "rows.csv", f"y ~ x + (1 | {g})", *flags]) == 0
    post = bw.Model(f"y ~ x + (1 | {g})", group_sd=bw.Flat()).fit(table, noise_sd="sd", method="optimize")
    derived = json.loads(capsys.readouterr().out)["derived"]
    assert derived["Intercept + 2 * x"]["sd"] == pytest.approx(post.coef.linear([1, 2]).sd)
    (readings := table[[g, "y"]][:3]).to_csv("readings.csv", index=False)
    assert main(["invert", "fit.nc", "readings.csv", "--bounds", "-20:20", "--sd", "0.3"]) == 0
    expected = post.invert(readings["y"], bounds=(-20, 20), noise_sd=0.3, given=readings)
    assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out))["mean"], expected.mean)
