"""A group term means in an equation what it means in a formula."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._cli import main

rng = np.random.default_rng(0)
RUN = np.arange(72) % 6
TABLE = pd.DataFrame({"x": rng.uniform(-1, 2, 72), "run": RUN, "lab": np.array([*"pqrstu"])[RUN]})
TABLE["kind"] = rng.choice(["hot", "cold"], 72)
TABLE["the day"] = rng.integers(3, size=72)
TABLE["y"] = 8 + 2 * np.exp(-TABLE.x / 2) + rng.normal(size=6)[RUN] + rng.normal(0, 0.3, 72)


def fit_both(groups, table=TABLE):
    equation = bw.Model(f"y = base + {groups} + a * exp(-x / tau)", parameters={"tau": 2}, group_sd=0.7)
    formula = bw.Model(f"y ~ exp(-x / 2) + {groups}", group_sd=0.7)
    return equation.fit(table, noise_sd=0.3, rng=0), formula.fit(table, noise_sd=0.3, rng=0)


def assert_same(first, second):
    assert_allclose(first.mean, second.mean, rtol=1e-9)
    assert_allclose(first.sd, second.sd, rtol=1e-9)


@pytest.mark.parametrize(
    "groups",
    [
        "(1 | lab)",
        "(1|run)",
        "(x | lab)",
        "(x || lab)",
        "(center(x) | lab)",
        "(0 + I(x > 1) | lab)",
        "(1 | lab:kind)",
        "(1 | lab/kind)",
        "(1 | lab) + (1 | `the day`)",
    ],
)
def test_an_equation_equals_its_formula(groups, tmp_path):
    equation, formula = fit_both(groups)
    equation.save(tmp_path / "fit.nc")
    for post in (equation, bw.load(tmp_path / "fit.nc")):
        assert_same(post.coef, formula.coef)
        assert list(post.effects) == list(formula.effects)
        assert_same(post.predict(TABLE[:5]), formula.predict(TABLE[:5]))
        assert_same(post.predict({"x": [0.5]}, effects=False), formula.predict({"x": [0.5]}, effects=False))


def test_new_levels_and_updates():
    equation, formula = fit_both("(1 | lab)", TABLE[TABLE.lab != "u"])
    new = TABLE[TABLE.lab == "u"]
    with pytest.raises(bw.InputError, match="never saw"):
        equation.predict(new)
    assert_same(equation.predict(new, new_levels=True), formula.predict(new, new_levels=True))
    assert_same(equation.update(new, noise_sd=0.3).coef, fit_both("(1 | lab)")[1].coef)


@pytest.mark.parametrize(
    ("equation", "formula"),
    [
        ("y = (1 | lab)", "y ~ 0 + (1 | lab)"),
        ("y = (1 | lab) - x + a", "y ~ offset(-x) + (1 | lab)"),
        ("log(y) / 2 = a + (b * x + (1 | lab))", "I(log(y) / 2) ~ x + (1 | lab)"),
    ],
)
def test_a_group_term_may_be_any_summand(equation, formula):
    fits = [bw.Model(text, group_sd=0.7).fit(TABLE, noise_sd=5) for text in (equation, formula)]
    assert_same(*(post.predict(TABLE) for post in fits))


@pytest.mark.parametrize(
    "term",
    [
        "+ c * (1 | lab)",
        "+ c * (x | run)",
        "+ (1 + x | lab) / 2",
        "- (1 | run)",
        "- (x + (1 | run))",
        "+ exp(1 | run)",
        "+ exp(x + (1 | run))",
        "+ c * (x || lab)",
        "+ 1 | run",
    ],
)
def test_a_group_term_that_is_not_added(term):
    with pytest.raises(bw.InputError, match="can only be added"):
        bw.Model(f"y = a + b * x {term}").fit(TABLE, noise_sd=1)


@pytest.mark.parametrize("term", ["(a | lab)", "(0 + exp(-x / tau) | lab)", "(1 | a)"])
def test_a_group_term_that_names_an_unknown(term):
    with pytest.raises(bw.InputError, match="is an unknown of the equation"):
        bw.Model(f"y = a * exp(-x / tau) + {term}", parameters={"tau": 2}).fit(TABLE, noise_sd=1)


@pytest.mark.parametrize("term", ["((x > 1) | (x < 0))", "((x > 1) | low)", "1 * (high | low)"])
def test_the_logical_or_keeps_its_meaning(term):
    table = TABLE.assign(high=TABLE.x > 1, low=TABLE.x < 0)
    post = bw.Model(f"y = a + {term}").fit(table, noise_sd=5)
    assert_allclose(post.coef.mean, [np.mean(table.y - (table.high | table.low))])


def test_a_fit_saved_with_a_logical_or_keeps_it():
    post = bw.load(Path(__file__).parent / "v2_logical_or.nc")  # y = a + (u | v), where a is 2.
    assert_allclose(post.predict({"u": [0, 1, 0], "v": [0, 0, 1]}).mean, [2, 3, 3])


def test_the_command_line(tmp_path, capsys):
    data, saved = str(tmp_path / "data.csv"), str(tmp_path / "fit.nc")
    TABLE.to_csv(data, index=False)
    predictions = []
    for text in ("y = a + b * x + (1 | lab)", "y ~ x + (1 | lab)"):
        assert main(["fit", data, text, "--sd", "0.5", "--reml", "--save", saved]) == 0
        capsys.readouterr()
        assert main(["predict", saved, data]) == 0
        predictions.append(pd.read_csv(io.StringIO(capsys.readouterr().out))["mean"])
    assert_allclose(*predictions, rtol=1e-6)
