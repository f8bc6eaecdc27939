"""Walk the list in docs/features.md: every pair of features works, or is refused with an InputError."""

import re
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayes_wreg as bw

RNG = np.random.default_rng(0)
N = 20
TABLE = pd.DataFrame({"x": np.linspace(0.5, 3, N), "sd": RNG.uniform(0.3, 0.5, N), "group": ["a", "b"] * (N // 2)})
TABLE["y"] = TABLE["x"] + 1.2 * TABLE["sd"] * RNG.normal(size=N)
PRIOR = bw.LogNormal(-0.5, 0.5)

# What each feature adds to the arguments of Model, Noise and fit.
FEATURES = {
    "formula": ({"formula": "y ~ 0 + x"}, {}, {}),
    "basis": ({"basis": bw.basis.Polynomial(1)}, {}, {}),
    "kernel": ({"kernel": bw.kernels.RBF(1, 0.3, columns="x")}, {}, {}),
    "full prior": ({"prior_cov": None}, {}, {}),
    "learned prior": ({"prior_precision": PRIOR}, {}, {}),
    "full noise": ({}, {}, {"noise_sd": None, "noise_cov": np.diag(TABLE["sd"] ** 2) + 0.01}),
    "learned scale": ({}, {"scale": PRIOR}, {}),
    "extra scatter": ({}, {"extra_sd": PRIOR}, {}),
    "noise groups": ({}, {"scale": PRIOR}, {"noise_group": TABLE["group"]}),
    "covariates": ({}, {"scale_slope": bw.Normal(0, 0.2)}, {"noise_covariates": TABLE["x"]}),
    "Student-t": ({}, {"dof": 8}, {}),
    "optimize": ({}, {"scale": PRIOR}, {"method": "optimize"}),
    "dual form": ({}, {}, {"form": "dual"}),
    "summaries": ({}, {}, {}),
    "sparse noise": ({}, {}, {"noise_sd": None, "noise_cov": sparse.kron(np.eye(N // 2), [[0.2, 0.05], [0.05, 0.2]])}),
    "group terms": ({"formula": "y ~ 0 + x + (1 | group)", "group_sd": 0.3}, {}, {}),
    "equation": ({"formula": "y = a * (x - x0)", "parameters": {"x0": bw.Uniform(-4, 4)}}, {}, {}),
    "errors in x": ({}, {}, {"input_sd": {"x": 0.1}}),
    "limits": ({}, {}, {"below": np.arange(N) < 2}),
}


@cache
def fitted(*features):
    """The posterior, and its inputs, data and per-row arguments."""
    model, noise, given = {}, {}, {"noise_sd": TABLE["sd"]}
    for feature in sorted(features, key=list(FEATURES).index):
        for arguments, added in zip((model, noise, given), FEATURES[feature], strict=True):
            arguments.update(added)
    if "kernel" in model and "formula" not in model:
        model.setdefault("basis", bw.basis.Polynomial(1))
    size = 2 if "basis" in model else 1
    if "prior_cov" in model:
        model["prior_cov"] = np.eye(size) + 1
    elif "prior_precision" not in model:
        model["prior_sd"] = [2.0] * size
    options = {name: given.pop(name) for name in ("method", "form") if name in given} | {"rng": 1, "draws": 300}
    data = (TABLE,) if "formula" in model else (TABLE["x"], TABLE["y"])
    model = bw.Model(**model, noise=bw.Noise(**noise))
    options |= {name: given.pop(name) for name in ("input_sd", "below") if name in given}
    if "summaries" in features:
        return model.fit(model.summarize(*data, **given), **options), data, given
    return model.fit(*data, **given, **options), data, given


def reloaded(post, folder):
    post.save(folder / "fit.nc")
    loaded = bw.load(folder / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), post.summary(), rtol=1e-9)
    return loaded.coef.mean


def errors(post):
    return FEATURES["errors in x"][2] if "input_scatter.x" in post.hyper else {}


USES = {
    "predict_observed": lambda post, data, given, _: post.predict_observed(data[0], **given).interval(),
    "log_evidence": lambda post, *_: post.log_evidence,
    "leverage": lambda post, *_: post.leverage,
    "loo": lambda post, *_: post.loo().elpd,
    "goodness_of_fit": lambda post, *_: post.goodness_of_fit().chi2,
    "invert": lambda post, data, given, _: (
        post.invert(
            1.5,
            bounds=(-3, 8),
            given={"group": "a"},
            noise_sd=0.2,
            noise_group=["a"] if "noise_group" in given else None,
        ).mean
    ),
    "to_datatree": lambda post, *_: post.to_datatree(draws=20, rng=1)["posterior"]["w"].values,
    "update": lambda post, data, given, _: post.update(*data, **given, **errors(post), rng=1, draws=300).coef.mean,
    "save": lambda post, data, given, folder: reloaded(post, folder),
    "plots.fit": lambda post, *_: bw.plots.fit(post).get_ylim(),
    "plots.residuals": lambda post, *_: bw.plots.residuals(post).get_ylim(),
    "check": lambda post, *_: post.check(trace=post.to_datatree(draws=250, rng=1)).table["z_mean"],
}


def outcome(row, column, folder):
    try:
        result = USES[column](*fitted(row), folder) if column in USES else fitted(row, column)[0].summary()["mean"]
    except bw.InputError:
        return "no"
    finally:
        plt.close("all")
    assert np.isfinite(result).all()
    return "yes"


def documented():
    """For each feature on the page, the other features and the uses that it refuses."""
    text = (Path(__file__).parents[1] / "docs" / "features.md").read_text(encoding="utf-8")
    lines = re.findall(r"^- \*\*(.+?)\*\*.*? refuses (.*)\.$", text.replace("\n  ", " "), re.MULTILINE)
    return {name: {each.strip("`") for each in refused.split(", ")} - {"nothing"} for name, refused in lines}


def columns(feature):
    names = list(FEATURES)
    return [*names[: names.index(feature)], *USES]


def test_the_tables_are_complete():
    assert list(documented()) == list(FEATURES)
    for feature, refused in documented().items():
        assert refused - set(USES) == {other for other, theirs in documented().items() if feature in theirs}, feature


@pytest.mark.parametrize(
    "feature", [pytest.param(each, marks=[pytest.mark.slow] * (each == "limits")) for each in FEATURES]
)
def test_each_row_of_the_tables(feature, tmp_path):
    expected = {column: "no" if column in documented()[feature] else "yes" for column in columns(feature)}
    assert {column: outcome(feature, column, tmp_path) for column in expected} == expected
