"""Indexed unknowns, `a[run]`: against R's nls, SciPy, and a grid for each level."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit
from scipy.special import softmax

import bayes_wreg as bw

TAU = {"tau": bw.LogUniform(0.1, 100)}
DECAY = bw.Model("y = base + a[run] * exp(-t / tau[run])", parameters=TAU)
RUNS = list("pqrs")
NAMES = ["base", *(f"{name}[{run}]" for name in ("a", "tau") for run in RUNS)]
A_AND_TAU = np.array([[5, 3, 6, 4], [1, 2, 3, 1.5]])
SD = 0.1


def decay(t, codes, base, *by_run):
    a, tau = np.reshape(by_run, (2, -1))[:, codes]
    return base + a * np.exp(-t / tau)


@pytest.fixture(scope="module")
def runs():
    """Unbalanced, and in no order."""
    rng = np.random.default_rng(0)
    sizes = [5, 12, 7, 9]
    codes = np.repeat(np.arange(4), sizes)
    t = np.concatenate([np.linspace(0, 6, size) for size in sizes])
    y = rng.normal(decay(t, codes, 1.0, *A_AND_TAU.ravel()), SD)
    table = pd.DataFrame({"run": np.array(RUNS)[codes], "code": codes, "t": t, "y": y})
    return table.iloc[rng.permutation(len(t))].reset_index(drop=True)


def by_scipy(table):
    """The estimates and their covariance, for the runs in the table."""
    present, codes = np.unique(table["code"], return_inverse=True)
    start = np.r_[1.0, A_AND_TAU[:, present].ravel()]
    return curve_fit(lambda t, *p: decay(t, codes, *p), table["t"], table["y"], start, xtol=1e-14, ftol=1e-14)


def assert_is_least_squares(post, table, names=NAMES):
    estimate, covariance = by_scipy(table)
    assert_allclose(post[names].mean, estimate, rtol=1e-6)
    assert_allclose(post[names].sd, np.sqrt(covariance.diagonal()), rtol=1e-4)


@pytest.fixture(scope="module")
def estimated(runs):
    return DECAY.fit(runs, method="reml")


@pytest.mark.parametrize(("name", "number"), [("dnase", 0), ("puromycin", 0), ("puromycin", 1)])
def test_reml_agrees_with_nls(shared, name, number):
    reference = json.loads((shared / "combined" / f"{name}.json").read_text(encoding="utf-8"))
    nls = [fit for fit in reference["fits"] if fit["kind"] == "indexed"][number]
    parameters = {name: getattr(bw, family)(*ends) for name, (family, *ends) in nls["parameters"].items()}
    table = pd.read_csv(shared / "combined" / reference["file"])
    post = bw.Model(nls["formula"], parameters=parameters).fit(table, method="reml")

    summary = post.summary()
    estimate, sd = pd.Series(nls["estimate"]), pd.Series(nls["sd"])
    assert set(summary.index) == {"scale", *estimate.index}
    assert_allclose((summary.loc[estimate.index, "mean"] - estimate) / sd, 0, atol=1e-3)
    assert_allclose(summary.loc[sd.index, "sd"], sd, rtol=1e-3)
    assert_allclose(summary.loc["scale", "mean"], nls["scale"], rtol=1e-6)
    assert f"{nls['dof']} degrees of freedom" in repr(post)


def test_predictions_are_those_of_the_tangent_at_the_least_squares_fit(estimated, runs):
    assert_is_least_squares(estimated, runs)
    estimate, covariance = by_scipy(runs)
    t, codes = np.array([0.5, 2.0, 1.0]), np.array([3, 0, 3])
    steps = 1e-6 * np.eye(len(estimate))
    slopes = np.array([decay(t, codes, *estimate + step) - decay(t, codes, *estimate - step) for step in steps]) / 2e-6

    curve = estimated.predict({"t": t, "run": ["s", "p", "s"]})
    assert_allclose(curve.mean, decay(t, codes, *estimate), rtol=1e-6)
    assert_allclose(curve.cov, slopes.T @ covariance @ slopes, rtol=1e-3)


def on_grid(rows):
    """For one run with no base: values of tau, their weights, and a's mean and variance at each."""
    tau = np.geomspace(0.3, 10, 3001)
    columns = np.exp(-rows["t"].to_numpy() / tau[:, None]) / SD
    y = (rows["y"].to_numpy() - 1) / SD
    variance = 1 / np.sum(columns**2, axis=1)
    a = variance * (columns @ y)
    return tau, softmax(-np.sum((y - a[:, None] * columns) ** 2, axis=1) / 2), a, variance


def test_levels_that_share_nothing_each_have_their_own_posterior(runs):
    post = bw.Model("y = 1 + a[run] * exp(-t / tau[run])", parameters=TAU).fit(runs, noise_sd=SD, rng=0)
    tree = post.to_datatree(groups="posterior", rng=0)["posterior"]
    mean_tau = {}
    for run, rows in runs.groupby("run"):
        tau, weights, a, variance = on_grid(rows)
        for name, values, within in (("tau", tau, 0.0), ("a", a, variance)):
            mean = weights @ values
            sd = np.sqrt(weights @ ((values - mean) ** 2 + within))
            assert_allclose([post[f"{name}[{run}]"].mean, post[f"{name}[{run}]"].sd], [mean, sd], atol=0.07 * sd)
        mean_tau[run] = weights @ tau, weights @ (1 / tau)
        assert_allclose(tree["tau"].sel(run_level=run).mean(), weights @ tau, rtol=0.005)

    ratio = post.derive("`tau[r]` / `tau[p]`", draws=4000, rng=0)
    assert_allclose(ratio.mean, mean_tau["r"][0] * mean_tau["p"][1], rtol=0.005)


def test_each_level_finds_its_own_frequency():
    """No one value starts all the levels in the right valley."""
    rng = np.random.default_rng(0)
    truth = np.array([0.7, 4.1, 2.3, 8.6])
    codes = np.repeat(np.arange(4), 25)
    t = rng.uniform(0, 15, 100)
    table = {"t": t, "star": codes, "y": rng.normal(np.sin(truth[codes] * t + codes), 0.1)}
    model = bw.Model(
        "y = a[star] * sin(f[star] * t) + b[star] * cos(f[star] * t)", parameters={"f": bw.Uniform(0.2, 10)}
    )
    found = model.fit(table, method="reml")[[f"f[{star}]" for star in range(4)]]
    assert (np.abs(found.mean - truth) < 4 * found.sd).all()
    assert found.sd.max() < 0.02


LABELS = {
    "numbers": [10, 2, 33, 4],
    "fractions": [0.5, 1.0, -1.5, 1e6],
    "dates": list(pd.to_datetime(["2024-03-01", "2023-01-05", "2024-02-29", "2025-12-31"])),
    "signs": ["a]", "x, y", "é/ü", "1 | 2"],
}


@pytest.mark.parametrize("kind", LABELS)
def test_any_labels_keep_their_own_values_in_a_saved_fit(runs, kind, tmp_path):
    table = runs.assign(run=[LABELS[kind][code] for code in runs["code"]])
    DECAY.fit(table, method="reml").save(tmp_path / "fit.nc")
    expected = decay(runs["t"], runs["code"], *by_scipy(runs)[0])
    assert_allclose(bw.load(tmp_path / "fit.nc").predict(table[::-1]).mean, expected[::-1], rtol=1e-6)


def test_dropped_rows_take_their_level_with_them(runs):
    table = runs.copy()
    table.loc[table["run"] == "p", "y"] = np.nan
    first, second = table.index[table["run"] == "q"][:2]
    table.loc[first, "run"] = None
    table.loc[second, "t"] = np.nan
    post = DECAY.fit(table, method="reml", missing="drop")
    assert_is_least_squares(post, table.dropna(), [name for name in NAMES if "[p]" not in name])
    assert "a[p]" not in post.coef_names


def test_one_level(runs):
    table = runs[runs["run"] == "q"]
    assert_is_least_squares(DECAY.fit(table, method="reml"), table, ["base", "a[q]", "tau[q]"])


def test_an_update_may_bring_a_new_level(runs):
    is_new = (runs["run"] == "p") | (runs["t"] > 5.5)
    assert_is_least_squares(DECAY.fit(runs[~is_new], method="reml").update(runs[is_new]), runs)


@pytest.mark.parametrize(
    ("formula", "parameters", "words"),
    [
        ("y = a[run] * exp(-t / tau) + a", TAU, r"'a' as a\[run\] and as a\."),
        ("y = a * exp(-t / tau[run]) / tau[1 | run]", TAU, r"'tau' as tau\[run\] and as tau\[1 \| run\]"),
        ("y = a[run] * t + a[code]", None, r"'a' as a\[run\] and as a\[code\]"),
        ("y = a * t[run]", None, "'t' is also a column"),
        ("y = a[batch] * t", None, "needs the column 'batch'"),
        ("y = a * exp(-t / tau[run])", {"tau": 2.0}, "fixes 'tau'"),
        ("y ~ t[run]", None, "belongs on the right of an equation"),
    ],
)
def test_refusals(runs, formula, parameters, words):
    with pytest.raises(bw.InputError, match=words):
        bw.Model(formula, parameters=parameters).fit(runs)


def test_a_level_with_too_few_rows_is_named(runs):
    with pytest.raises(bw.InputError, match=r"at least 2 rows, but there are fewer in 'r'\."):
        DECAY.fit(runs[(runs["run"] != "r") | (runs["t"] == 0)])


@pytest.mark.parametrize("new_levels", [False, True])
def test_an_unseen_level_is_refused(estimated, new_levels):
    with pytest.raises(bw.InputError, match=r"'zz' in row 1 .* never saw\. a\[run\] exists only in"):
        estimated.predict({"t": [1, 1], "run": ["p", "zz"]}, new_levels=new_levels)
