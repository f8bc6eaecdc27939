"""The parts of a curve add up to it, and each is what its summand says."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg.kernels import RBF, Matern12, Matern32, Periodic

pytestmark = pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")

RNG = np.random.default_rng(0)
T = np.tile(np.linspace(0.2, 6, 10), 4)
TABLE = pd.DataFrame({"t": T, "z": RNG.normal(size=40), "g": np.repeat(list("abcd"), 10), "h": np.tile([1, 2], 20)})
TABLE["y"] = 2 + 4 * np.exp(-T / 2) + np.repeat(RNG.normal(0, 0.3, 4), 10) + RNG.normal(0, 0.1, 40)
TAU = {"parameters": {"tau": bw.LogUniform(0.5, 8)}}
DECAY = "y = base + a * exp(-t / tau)"
DECAY_NAMES = ["base", "a * exp(-t / tau)"]
LINE_NAMES = ["Intercept", "t"]
SEASON = Periodic(2, 1, 0.3, columns="t") * RBF(9, columns="t")

MODELS = {
    "terms": ("y ~ g * t + offset(z / 9)", {}, {}, ["Intercept", "g", "t", "g:t", "offset(z / 9)"]),
    "smooth": ("y ~ g + s(t, k=5, by=g)", {}, {"method": "reml"}, ["Intercept", "g", "s(t, k=5, by=g)"]),
    "groups": (
        "y ~ t + (1 + t || g) + (0 + z | g) + (1 | g:h)",
        {"group_sd": 0.5},
        {"noise_sd": 0.2},
        [*LINE_NAMES, "(1 + t || g)", "(0 + z | g)", "(1 | g:h)"],
    ),
    "kernel": (
        "y ~ 1",
        {"kernel": Matern32(3, columns="t") + SEASON},
        {},
        ["Intercept", "kernel.0", "kernel.1 * kernel.2"],
    ),
    "equation": (DECAY, TAU, {}, DECAY_NAMES),
    "linearised": (f"{DECAY} - 2 - b * z", TAU, {"method": "reml"}, [*DECAY_NAMES, "-2", "-b * z"]),
    "fixed equation": (f"{DECAY} + z / 9", {"parameters": {"tau": 2}}, {}, [*DECAY_NAMES, "z / 9"]),
    "by level": ("y = base[1 | g] + a[g] * exp(-t / tau[g])", TAU, {}, ["base[1 | g]", "a[g] * exp(-t / tau[g])"]),
    "all": (
        f"{DECAY} + s(z, k=4) + (1 | h)",
        {**TAU, "group_sd": 0.1, "kernel": Matern12(2, 0.3, columns="t", by="g")},
        {"noise_sd": 0.1, "method": "optimize"},
        [*DECAY_NAMES, "s(z, k=4)", "(1 | h)", "kernel"],
    ),
    "limits": ("y ~ t + (1 | g)", {"group_sd": 0.3}, {"below": TABLE["y"] < 2.2}, [*LINE_NAMES, "(1 | g)"]),
    "heavy tails": ("y ~ t", {"noise": bw.Noise(dof=4)}, {"noise_sd": 0.5}, LINE_NAMES),
    "errors in x": ("y ~ t", {}, {"noise_sd": 0.5, "input_sd": {"t": 0.2}}, LINE_NAMES),
    "relative": (DECAY, {**TAU, "noise": bw.Noise(relative_sd=0.1)}, {}, DECAY_NAMES),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k == "limits")) for k in MODELS])
def test_the_means_add_up_to_the_prediction(kind):
    formula, arguments, fit, names = MODELS[kind]
    post = bw.Model(formula, **arguments).fit(TABLE, **fit, draws=400, rng=0)
    new = TABLE[::7].assign(t=lambda rows: rows["t"] + 0.1)
    for rows, parts in ((TABLE, post.components()), (new, post.components(new))):
        assert list(parts) == names
        assert_allclose(sum(part.mean for part in parts.values()), post.predict(rows).mean, rtol=1e-10)


@pytest.mark.parametrize("method", ["auto", "reml"])
def test_a_summand_of_an_equation_is_what_derive_gives(method):
    post = bw.Model(DECAY, **TAU).fit(TABLE, method=method)
    parts = post.components({"t": [1.5]})
    derived = post.derive("a * exp(-1.5 / tau)", draws=100_000, rng=0)
    assert_allclose([parts["base"].mean[0], parts["base"].sd[0]], [post["base"].mean, post["base"].sd], rtol=1e-8)
    assert_allclose(parts["a * exp(-t / tau)"].sd, derived.sd, rtol=0.03)


def test_arrays_have_a_component_for_each_column():
    post = bw.Model(basis=bw.basis.Polynomial(2)).fit(T, TABLE["y"].to_numpy())
    parts = post.components([2.0])
    assert_allclose([parts[name].mean[0] for name in post.coef_names], post.coef.mean * [1, 2, 4])


def test_heterogeneity_by_level_agrees_with_metafor(shared):
    table = pd.read_csv(shared / "combined" / "schools.csv")
    (expected,) = json.loads((shared / "combined" / "schools.json").read_text())["fits"]
    model = bw.Model(expected["formula"], noise=bw.Noise(extra_sd=bw.Auto()))
    result = model.fit(table, noise_sd="sd", method="reml").heterogeneity()
    assert_allclose([result.q, result.i2.mean], [expected["q"], expected["i2"]], rtol=1e-3)
    assert {name: float(share.mean) for name, share in result.shares.items()} == pytest.approx(expected["shares"], 1e-3)


@pytest.mark.slow
def test_integrated_shares_add_up_and_a_new_study_needs_no_label():
    post = bw.Model("y ~ 1 + (1 | g)", noise=bw.Noise(extra_sd=bw.Auto())).fit(TABLE, noise_sd=1)
    result = post.heterogeneity()
    between, within = "`group_sd.g[Intercept]`**2", "extra_sd**2"
    derived = post.derive(f"{between} / ({between} + {within} + 1)", draws=100_000, rng=1)
    assert_allclose(result.shares["g"].mean, derived.mean, rtol=0.02)
    assert_allclose(sum(share.mean for share in result.shares.values()), result.i2.mean)

    labelled = post.predict_observed({"g": ["new"]}, noise_sd=0, new_levels=True)
    assert_allclose(post.predict_observed({}, noise_sd=0, new_levels=True).interval(), labelled.interval())
    with pytest.raises(bw.InputError, match="random slopes"):
        bw.Model("y ~ (t | g)").fit(TABLE, noise_sd=1, method="reml").heterogeneity()
