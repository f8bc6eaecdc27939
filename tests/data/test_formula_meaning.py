"""A formula is fitted as it was meant, or the user is told what to write: operators, offsets and limits."""

import ast
import itertools
import re
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import bayes_wreg as bw
from bayes_wreg._data.formula.first_fit import TableSource
from bayes_wreg._data.formula.parse import parse

x, z, w = np.array([[1, 2, 3, 4, 5, 7, 8], [2, 1, 5, 3, 9, 4, 4], [3, 1, 1, 2, 6, 5, 7]], dtype=float)
y = np.array([1.0, 3, 2, 6, 7, 5, 9])
g = np.array(list("ababaab"))
TABLE = pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "g": g, "flag": g == "a", "x (m)": x})


def fit(formula, table=TABLE):
    return bw.Model(formula).fit(table, noise_sd=1)


def least_squares(*columns, y=y):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y)[0]


@pytest.mark.parametrize(
    ("terms", "cure", "meant"),
    [
        ("1/x", "I(1/x)", 1 / x),
        ("1/log(x + 1)", "I(1/log(x + 1))", 1 / np.log(x + 1)),
        ("1/{x + z}", "I(1/(x + z))", 1 / (x + z)),
        ("1/`x (m)`", "I(1/`x (m)`)", 1 / x),
        ("1/(x + z)", "I(1/(x + z))", 1 / (x + z)),
        ("w + 1/x", "I(1/x)", 1 / x),
        ("1:x", "I(1*x)", x),
        ("x*x", "I(x**2)", x**2),
        ("x + x:x", "I(x**2)", x**2),
        ("x*x*x", "I(x*x*x)", x**3),
        ("x:z:x", "I(x*z*x)", x * z * x),
        ("(x)**2", "I(x**2)", x**2),
        ("(x - 3)^2", "I((x - 3)**2)", (x - 3) ** 2),
        ("(x - z)**2", "I((x - z)**2)", (x - z) ** 2),
        ("x %in% x", "I(x*x)", x**2),
        ("x-z", "I(x - z)", x - z),
        ("w + x - z", "I(x - z)", x - z),
        ("z + x-z", "I(x - z)", x - z),
        ("x - 273.15", "I(x - 273.15)", x - 273.15),
        ("-x", "I(-x)", -x),
        ("z:(x - 1)", "I(x - 1)", x - 1),
        ("x/z", "I(x/z)", x / z),
        ("(x + w)/z", "I((x + w)/z)", (x + w) / z),
    ],
)
def test_an_operator_that_is_not_arithmetic_is_refused_with_a_cure_that_works(terms, cure, meant):
    with pytest.raises(bw.InputError) as caught:
        fit(f"y ~ {terms}")
    assert caught.value.argument == "formula" and cure in caught.value.cure
    assert_allclose(fit(f"y ~ {cure}").coef.mean, least_squares(meant))


@pytest.mark.parametrize(
    ("terms", "message", "cured", "columns"),
    [
        ("x-z", "backticks", "I(x - z)", [x - z]),
        ("z*(x - 1)", r"I\(x - 1\)", "z*I(x - 1)", [z, x - 1, z * (x - 1)]),
        ("z + (0 + x)", "outside the brackets", "z + x", [z, x]),
        ("I(x > 3 & flag)", r"\(x > 3\) & flag", "I((x > 3) & flag)", [(x > 3) & (g == "a")]),
        ("I(x > z & flag)", "z & flag is worked out", "I((x > z) & flag)", [(x > z) & (g == "a")]),
        ("I(flag & x > z)", "Bracket each", "I((flag & (x > z)) == 1)", [(x > z) & (g == "a")]),
        ("I(g == 'A')", "No row has the label.*Did you mean 'a'", "I(g == 'a')", [g == "a"]),
    ],
)
def test_other_refusals_and_their_cures(terms, message, cured, columns):
    with pytest.raises(bw.InputError, match=message):
        fit(f"y ~ {terms}")
    assert_allclose(fit(f"y ~ {cured}").coef.mean, least_squares(*columns))


@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("x + x", [x]),
        ("x:z + z:x", [x * z]),
        ("x*z", [x, z, x * z]),
        ("x + z + x*z", [x, z, x * z]),
        ("x*z + x", [x, z, x * z]),
        ("x*z - x:z", [x, z]),
        ("1 + x + 1", [x]),
        ("0 + x - 1 + 1", [x]),
        ("(1 + x):z", [z, x * z]),
        ("(x + z)**2", [x, z, x * z]),
        ("g/x", [g == "b", x * (g == "a"), x * (g == "b")]),
        ("flag/x", [g == "a", x * (g == "a")]),
    ],
)
def test_ordinary_formulas_are_not_refused(terms, columns):
    assert_allclose(fit(f"y ~ {terms}").coef.mean, least_squares(*columns))


def _joined(parts):
    operator = st.sampled_from([" + ", " + ", " - ", "*", ":", "/", " %in% "])
    return st.tuples(parts, operator, parts).map("".join) | st.builds(
        "({}){}".format, parts, st.sampled_from(["", "**2", "^3"])
    )


@settings(max_examples=200)
@given(st.recursive(st.sampled_from("abcde"), _joined, max_leaves=6), st.sampled_from(["", "0 + ", "1 + "]))
def test_terms_and_their_order_are_formulaics(terms, start):
    try:
        expected = formulaic.Formula(f"y ~ {start}{terms}").rhs
    except TypeError:  # It cannot nest within no terms.
        reject()
    assert [":".join(term) or "1" for term in parse(f"y ~ {start}{terms}").terms] == list(map(str, expected))


@pytest.mark.parametrize(
    ("formula", "cure"),
    [
        ("2*y ~ x", "I(2*y)"),
        ("1/y ~ x", "I(1/y)"),
        ("y - z ~ x", "I(y - z)"),
        ("y^2 ~ x", "I(y**2)"),
        ("y ~ 2*x + 3", "I(2*x)"),
        ("y ~ x/100", "I(x/100)"),
        ("y ~ x/(1 + z)", "I(x/(1 + z))"),
        ("y ~ x**0.5", "I(x**0.5)"),
        ("y ~ x^-1", "I(x**-1)"),
        ("y ~ 10**x", "I(10**x)"),
        ("y ~ (x + 1)**2", "I((x + 1)**2)"),
    ],
)
def test_arithmetic_that_is_refused_names_its_cure(formula, cure):
    with pytest.raises(bw.InputError) as caught:
        bw.Model(formula)
    assert cure in caught.value.cure


def test_a_cyclic_spline_asks_for_its_period():
    months = {"month": np.arange(1, 13), "y": np.arange(12.0) ** 2}
    for spline in ("cc(month, df=4)", "cc(month, df=4, lower_bound=0)"):
        with pytest.raises(bw.InputError, match=r"needs its period.*lower_bound and upper_bound"):
            fit(f"y ~ 0 + {spline}", months)
    post = fit("y ~ 0 + cc(month, df=4, lower_bound=0.5, upper_bound=12.5)", months)
    january, december, next_january = post.predict({"month": [1, 12, 13]}).mean
    assert next_january == pytest.approx(january) and abs(december - january) > 1


@pytest.mark.parametrize("n", [3, 1001])
@pytest.mark.parametrize(
    "term",
    [
        "center(c)",
        "I(center(c)**2)",
        "scale(near)",
        "poly(near, 1)",
        "I(near - 0.3)",
        "sin(2 * np.pi * t)",
        "log(c * 3 / near)",
    ],
)
def test_a_column_of_rounding_error_is_refused(term, n):
    t = np.arange(n)
    table = {"y": t % 5, "t": t, "c": np.full(n, 0.1), "near": np.where(t % 2, 0.3, 0.1 + 0.2)}
    with pytest.raises(bw.InputError, match="only rounding error"):
        fit(f"y ~ 0 + {term}", table)
    with pytest.raises(bw.InputError, match="only rounding error"):
        bw.Model(f"y ~ 0 + {term}", prior_sd=1).fit(table, noise_sd=1)


def test_small_columns_are_not_rounding_error():
    late = np.r_[np.zeros(200), 0.25]
    assert_allclose(fit("y ~ 0 + sin(2 * np.pi * t)", {"t": np.arange(201) + late, "y": 8 * late}).coef.mean, 2)
    assert_allclose(fit("y ~ I(x * 1e-30)").coef.mean, least_squares(x) * [1, 1e30])
    assert_allclose(fit("y ~ center(x)", TABLE.assign(x=x + 1e14)).coef.mean[1], least_squares(x)[1])
    assert_allclose(fit("y ~ I(x == 3) + floor(z)").coef.mean, least_squares(x == 3, z))


def offset(formula, table=TABLE, rows=None):
    design, inputs, _ = TableSource(formula, table).build(rows)
    return design, design.offset(inputs, rows)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("x", 0.0),
        ("x + offset(z)", z),
        ("offset(-2 * log(z)) + x + offset(w / x)", w / x - 2 * np.log(z)),
        ("x + offset(where(g == 'a', z, 0))", z * (g == "a")),
        ("x + offset(273.15)", np.full(7, 273.15)),
        ("x + offset(center(z))", z - z.mean()),
    ],
)
def test_offsets_add_up_and_have_no_coefficient(terms, expected):
    design, values = offset(f"y ~ {terms}")
    assert design.coef_names == ("Intercept", "x") and np.shape(values) == np.shape(expected)
    assert_allclose(values, expected)
    _, new, _ = design.source(TABLE[2:4].drop(columns="y"), response=False).build(None)
    assert_allclose(design.offset(new), np.broadcast_to(expected, 7)[2:4])


def test_an_offsets_columns_are_inputs():
    design, _ = offset("y ~ x + offset(z)")
    assert design.input_names == ("x", "z") and design.signature != offset("y ~ x + offset(w)")[0].signature
    with pytest.raises(bw.InputError, match="needs the column 'z'"):
        design.source({"x": 1}, response=False)
    with pytest.raises(bw.InputError, match="should hold numbers"):
        offset("y ~ x + offset(g)")
    for terms, rows in [("offset(log(z - 2))", [1]), ("offset(z * 1.9e307) + offset(w * 1e307)", [4])]:
        with pytest.raises(bw.InputError, match="NaN or infinite") as caught:
            offset(f"y ~ x + {terms}", rows=np.arange(1, 7))
        assert caught.value.rows == rows
    assert offset("y ~ offset", TABLE.assign(offset=z))[0].coef_names == ("Intercept", "offset")


@pytest.mark.parametrize(
    "formula",
    [
        *("offset(y) ~ x", "y - offset(z) ~ x", "y ~ x:offset(z)", "y ~ g*offset(z)", "y ~ (x + offset(z))**2"),
        *("y ~ x - offset(z)", "y ~ x + 2*offset(z)", "y ~ log(offset(z))", "y ~ offset(z) + offset(z)"),
    ],
)
def test_an_offset_is_only_ever_added(formula):
    with pytest.raises(bw.InputError, match=r"[Aa]n offset .*offset\("):
        bw.Model(formula)


@pytest.mark.parametrize("power", [8, 10**9])
def test_all_the_interactions_of_eight_terms(power):
    table = dict(zip("abcdefghy", np.random.default_rng(0).normal(size=(9, 4)), strict=True))
    design, inputs, _ = TableSource(f"y ~ ({' + '.join('abcdefgh')})**{power}", table).build(None)
    subsets = [subset for size in range(1, 9) for subset in itertools.combinations("abcdefgh", size)]
    assert design.coef_names == ("Intercept", *map(":".join, subsets))
    assert_array_equal(design.matrix(inputs)[:, 1:].T, [np.prod([table[name] for name in s], axis=0) for s in subsets])


def test_a_formula_too_large_to_expand():
    names = [f"x{index}" for index in range(40)]
    for terms in (f"({' + '.join(names)})**40", "*".join(names)):
        with pytest.raises(bw.InputError, match="10,000 terms"):
            bw.Model(f"y ~ {terms}")
    with pytest.raises(bw.InputError, match="crosses 12 categories"):
        fit(f"y ~ {':'.join(names[:12])}", {"y": y} | dict.fromkeys(names, g))


@pytest.mark.parametrize(
    "terms",
    ["x + " * 1500, "x " * 3000, "I(" + "x+" * 3000 + "x)", "x + " + "9" * 6000, "q" * 6000, "q" * 6000 + "(x)"],
    ids=range(6),
)
def test_a_long_formula_gets_a_short_message(terms):
    with pytest.raises(bw.InputError) as caught:
        fit(f"y ~ {terms}")
    assert len(str(caught.value)) < 600


def test_one_file_imports_formulaic():
    importers = {
        file.name
        for file in Path(bw.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\bformulaic\b", ast.unparse(node))
    }
    assert importers == {"formulaic_calls.py"}
