"""The design matrix of a formula, against formulaic's own materializer and against plain NumPy."""

import json
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_wreg as bw
from bayes_wreg._data.formula.first_fit import TableSource
from bayes_wreg._data.formula.parse import check_formula
from bayes_wreg._data.observe import observe, observe_new
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise


def read(formula, table, missing="raise", **options):
    return observe(TableSource(formula, table, **options), Noise(), {"noise_sd": 1.0}, missing)


def new_matrix(data, table):
    return observe_new(data.design.source(table, response=False)).X


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=60),
            "x": rng.uniform(1, 5, 60),
            "z": rng.normal(size=60),
            "n": rng.integers(1, 4, 60),
            "flag": rng.random(60) < 0.5,
            "a": rng.choice(["u", "v", "w"], 60),
            "b": rng.choice(["p", "q"], 60),
            "mass (kg)": rng.uniform(1, 2, 60),
        }
    )


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x + z - 1",
        "a",
        "0 + a + b",
        "a * b * x",
        "a:b",
        "x:a + x:b",
        "a / x",
        "x + b %in% a",
        "(x + z + a)**2",
        "C(n) + flag",
        "C(a, Treatment('v')):x + x",
        "C(a, contr.treatment(base='w'))",
        "C(a, Sum) * C(n, Helmert)",
        "C(a, Diff) + C(n, contr.poly)",
        "C(a, levels=['w', 'u', 'v'])",
        "C(x > 3)",
        "log(x) + np.sqrt(x) + I(x**2) + {x / z} + np.sin(2 * np.pi * x)",
        "center(x) * scale(z) + standardize(n) + I(center(z) ** 2)",
        "poly(x, 3) + poly(z, 2, raw=True)",
        "bs(x, df=5):b",
        "bs(x, df=6, include_intercept=True)",
        "0 + bs(x, knots=[2, 3], degree=2, lower_bound=0, upper_bound=6, include_intercept=True)",
        "cr(x, df=4, constraints='center') + cc(z, df=4, lower_bound=-3, upper_bound=3)",
        "`mass (kg)` + log(`mass (kg)`):a",
    ],
)
def test_columns_and_names_equal_formulaics_also_for_one_new_row(table, terms):
    expected = formulaic.model_matrix(terms, table)
    data = read(f"y ~ {terms}", table)
    assert data.design.coef_names == tuple(expected.columns)
    assert_allclose(data.X, expected.to_numpy(dtype=float), atol=1e-13)
    assert_allclose(new_matrix(data, table.drop(columns="y").iloc[[7]]), data.X[[7]], atol=1e-13)
    assert new_matrix(data, table.iloc[:0]).shape == (0, data.X.shape[1])
    assert json.loads(json.dumps(data.design.state)) == data.design.state


def test_functions_that_formulaic_lacks_or_gets_wrong(table):
    x, big = table["x"].to_numpy(), np.arange(60) * 10**6
    data = read(
        "log(x) ~ 0 + exp10(z) + where(z > 0, x, -1) + I(big**4) + I((a == 'u') & (z < 0))", table.assign(big=big)
    )
    columns = [10 ** table["z"], np.where(table["z"] > 0, x, -1), big.astype(float) ** 4]
    assert_allclose(data.X, np.column_stack([*columns, (table["a"] == "u") & (table["z"] < 0)]))
    assert_allclose(data.y, np.log(x))


@pytest.mark.parametrize("name", ["yield", "µg", "Sepal.Length", "C", "scale", "`it's`", "`T [°C]`", "`a:b`", "`x`"])
def test_awkward_column_names(name):
    data = read(f"y ~ 0 + {name} + exp({name})", {"y": [1, 2], name.strip("`"): [3, 4]})
    assert data.design.coef_names == (name.strip("`"), f"exp({name})")
    assert_allclose(data.X, [[3, np.exp(3)], [4, np.exp(4)]])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + z", "one response"),
        ("~ x", "one response"),
        ("y ~", "then the terms"),
        ("y + z ~ x", "one response"),
        ("y - z ~ x", "one response"),
        ("C(y) ~ x", "one column of numbers"),
        ("y ~ x + y", "both sides"),
        ("y ~ x +", "cannot be read"),
        ("y ~ log(x", "cannot be read"),
        ("y ~ body mass", "backticks"),
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"power as \*\*"),
        ("y ~ .", "Name the columns"),
        ("y ~ 2:x", "number 2"),
        ("y ~ I(x - np.mean(x))", "other rows"),
        ("y ~ I(x / x.max())", "other rows"),
        ("y ~ lag(x)", "other rows"),
        ("y ~ bs(x, knots=z)", "an option"),
        ("y ~ bs(x, 3, df=4)", "write it as"),
        ("y ~ bs(x, _state=1)", "write it as"),
        ("y ~ log(bs(x, 4))", "several columns"),
        ("y ~ log(x, z)", "1 argument"),
        ("y ~ log('x')", "backticks"),
        ("y ~ sqr(x)", "Did you mean 'sqrt'"),
        ("y ~ np.load('file')", "calls only"),
        ("y ~ I(x.__class__)", "cannot hold"),
        ("y ~ x[0]", "cannot hold"),
        ("y ~ I([v for v in x])", "cannot"),
        (3, "must be text"),
    ],
)
def test_refused_formulas(formula, message):
    with pytest.raises(InputError, match=message) as caught:
        check_formula(formula)
    assert caught.value.argument == "formula" and caught.value.cure


def test_a_formula_runs_no_code(tmp_path):
    path = tmp_path / "made"
    for call in (f"open({str(path)!r}, 'w')", f"np.save({str(path)!r}, 1)"):
        for formula in (f"y ~ {call}", f"{call} ~ x", f"Q({call}) ~ x", f"y ~ C(a, levels={call})"):
            with pytest.raises(InputError):
                check_formula(formula)
    assert not list(tmp_path.iterdir())


def test_every_kind_of_table_gives_the_same_rows(table):
    formula = "y ~ x * a + C(n) + flag"
    expected = read(formula, table)
    others = [
        pl.from_pandas(table),
        pl.from_pandas(table).with_columns(pl.col("a").cast(pl.Categorical)),
        pa.table(table),
        pa.record_batch(table),
        {name: pa.array(column) for name, column in table.items()},
        pl.from_pandas(table).to_dict(),
        table.to_dict("list"),
        table.convert_dtypes(),
        table.convert_dtypes(dtype_backend="pyarrow"),
        table.astype(object),
        table.set_index(np.zeros(60)).assign(unused=np.nan, when=pd.Timestamp("2020-01-01")),
    ]
    for other in others:
        data = read(formula, other)
        assert_array_equal(data.X, expected.X)
        assert_array_equal(data.y, expected.y)
    broadcast = new_matrix(read("y ~ x + b", table), {"x": [1, 2], "b": "q"})
    assert_array_equal(broadcast, [[1, 1, 1], [1, 2, 1]])


def test_inputs_are_a_copy(table):
    data = read("y ~ x + a", table.set_index(table.index[::-1]))
    columns = {"y": np.ones(3), "x": np.arange(3.0)}
    from_arrays = read("y ~ x", columns)
    columns["x"][:] = columns["y"][:] = 9
    assert list(data.inputs) == ["x", "a"] and data.inputs.index.equals(pd.RangeIndex(60))
    assert_array_equal(from_arrays.inputs["x"], [0, 1, 2])
    assert_array_equal(from_arrays.y, 1)


def test_missing_values_are_named_or_dropped_before_anything_is_learned(table):
    table.loc[3, "x"], table.loc[5, "a"] = np.nan, None
    table.loc[3, "a"] = "only here"
    with pytest.raises(InputError, match=r"'x' has missing values \(NaN\) in row 3.*'a' has missing.* row 5"):
        read("y ~ center(x) + a", table)
    data = read("y ~ center(x) + a", table, missing="drop")
    assert data.n_missing == 2
    assert_allclose(data.X, formulaic.model_matrix("center(x) + a", table.drop(index=[3, 5])))


@pytest.mark.parametrize("term", ["log(z)", "I(log(z) > 0)", "center(sqrt(z))", "C(sqrt(z))", "I(1 / (z + 1))"])
def test_a_transform_that_makes_nan_names_the_input_row(term):
    with pytest.raises(InputError, match=r"NaN or infinite in row 2 "):
        read(f"y ~ {term}", {"y": [np.nan, 1, 2, 3], "z": [1, 2, -1, 3]}, missing="drop")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["1", "2.5", "n/a", "4"], r"text in row 2 .*'n/a'"),
        ([1, 2.5, "<0.5", 4], r"text in row 2 .*'<0.5'"),
        (["1,5", "2,5", "3,5", "4"], "decimal point"),
        (["1", "2", "3", "4"], r"numbers as text.*C\(x\)"),
        (pd.date_range("2020-01-01", periods=4), "Make it a number"),
        (pd.date_range("2020-01-01", periods=4).date, "Make it a number"),
        (["2020-01-01", "2020-01-02", "2020-01-03", "2020-01-04"], "dates and times a number"),
        ([1j, 2, 3, 4], "complex"),
        ([1, 2, 3], "has 3 values"),
        ([1, 2, np.inf, 4], "infinite values in row 2"),
        (np.ones((4, 2)), "1-D"),
        ([[1], [2], [3], [4]], "one number or one label"),
    ],
)
def test_faulty_columns(column, message):
    with pytest.raises(InputError, match=message):
        read("y ~ x", {"y": [1, 2, 3, 4], "x": column})


@pytest.mark.parametrize(
    ("formula", "noise_sd", "argument", "rows"),
    [
        ("y ~ log(x)", 1, "formula", [1, 3]),
        ("y ~ bs(x, lower_bound=0, upper_bound=9)", 1, "formula", [1, 3]),
        ("y ~ C(x, levels=[1, 2, -1])", 1, "X", [3]),
        ("y ~ text", 1, "X", [2]),
        ("y ~ x", "text", "noise_sd", [2]),
        ("y ~ x", "absent", "noise_sd", []),
        ("y ~ absent", 1, "formula", []),
    ],
)
def test_an_error_carries_its_argument_rows_and_cure(formula, noise_sd, argument, rows):
    table = {"y": [np.nan, 1, 2, 3], "x": [1, -1, 2, -2], "text": ["1", "2", "<3", "4"]}
    with pytest.raises(InputError) as caught:
        observe(TableSource(formula, table), Noise(), {"noise_sd": noise_sd}, "drop")
    assert (caught.value.argument, caught.value.rows) == (argument, rows)
    assert caught.value.cure and str(caught.value).endswith(caught.value.cure)


def test_labels(table):
    assert read("y ~ x", {"y": [1, 2], "x": ["01", "02"]}).design.coef_names[1] == "x[T.02]"
    ordered = pd.Categorical(table["a"], ["w", "absent", "u", "v"])
    assert read("y ~ a", table.assign(a=ordered)).design.coef_names == ("Intercept", "a[T.u]", "a[T.v]")
    assert read("y ~ a", table.assign(a=pd.cut(table["x"], [0, 3, 6]))).design.coef_names[1] == "a[T.(3, 6]]"
    accented = read("y ~ 0 + a", {"y": [1, 2], "a": ["Köln", "Oslo"]})
    assert_array_equal(new_matrix(accented, {"a": "Ko\u0308ln"}), [[1, 0]])
    with pytest.raises(InputError, match="differ only by case"):
        read("y ~ a", {"y": [1, 2, 3], "a": ["north", "North ", "south"]})


def test_faults_of_new_tables(table):
    data = read("y ~ a + bs(x, df=4)", table)
    for new, message in [
        ({"a": ["u", "U"], "x": 2}, r"'U' in row 1 .*never saw.*Did you mean 'u'"),
        ({"a": "u", "X": 2}, r"needs the column 'x'.*Did you mean 'X'"),
        ({"a": "u", "x": [2, 9]}, r"outside that in row 1 .*extrapolation"),
        ({"a": "u", "x": "two"}, "should hold numbers"),
        (np.ones(3), "takes a table"),
        ({"a": pd.Series(["u"], [1]), "x": pd.Series([2], [0])}, "different pandas indexes"),
    ]:
        with pytest.raises(InputError, match=message):
            new_matrix(data, new)


@pytest.mark.parametrize(
    "term", ["poly(n, 3)", "bs(x, knots=[9])", "scale(one)", "bs(x, df=2)", "C(a, Treatment('t'))"]
)
def test_transforms_that_the_data_cannot_support(table, term):
    with pytest.raises(InputError, match=term.partition("(")[0]):
        read(f"y ~ {term}", table.assign(one=0.1))


@pytest.mark.parametrize(
    ("terms", "keys", "names"),
    [
        ("C(b)", ["b"], "Intercept C(b)[p] C(b)[q]"),
        ("x * b", ["b", "b:x"], "Intercept x b[p] b[q] x:b[p] x:b[q]"),
        ("0 + b + a", ["b"], "b[p] b[q] a[u] a[v] a[w]"),
        ("x:b + x:a", ["x:b"], "Intercept x:b[p] x:b[q] x:a[u] x:a[v] x:a[w]"),
        ("b * a", ["b"], "Intercept b[p] b[q] a[T.v] a[T.w] b[T.q]:a[T.v] b[T.q]:a[T.w]"),
        ("x + x:b", ["x"], "Intercept x x:b[T.q]"),
    ],
)
def test_a_term_with_a_learned_prior_keeps_every_level(table, terms, keys, names):
    data = read(f"y ~ {terms}", table, every_level=keys)
    assert data.design.coef_names == tuple(names.split())
    assert all(key in data.design.terms for key in keys)


def test_terms_are_found_by_natural_keys(table):
    terms = read("y ~ C(n) + bs(x, df=4) + `mass (kg)`:b", table).design.terms
    assert terms["n"] == terms["C(n)"] == (1, 2)
    assert terms["bs(x,df=4)"] == (3, 4, 5, 6)
    assert terms["b:`mass (kg)`"] == terms["b:mass (kg)"] == terms["mass (kg):b"] == (7, 8)
    assert "x" not in terms and "C(n)[T.2]" not in terms and "" not in terms


def test_kernel_columns_count_as_used(table):
    data = read("y ~ 0", table, kernel_columns=("z", "n"))
    assert data.X.shape == (60, 0)
    assert_array_equal(data.kernel_inputs, table[["z", "n"]])
    with pytest.raises(InputError, match="kernel needs the column 'n'"):
        new_matrix(data, table[["z"]])
    with pytest.raises(InputError, match="no coefficients"):
        read("y ~ 0", table)


def test_pieces_make_the_same_columns_whatever_rows_they_hold(table):
    formula = (
        "y ~ a + C(n, levels=[1, 2, 3]) + C(z > 0) + cr(x, knots=[3], lower_bound=0, upper_bound=6) + scale(z, 1, 2)"
    )
    typed = table.astype({"a": pd.CategoricalDtype(["u", "v", "w"])})
    whole = read(formula, typed)
    enum = pl.from_pandas(table).with_columns(pl.col("a").cast(pl.Enum(["u", "v", "w"])))
    for piece in (typed.iloc[:0], typed.iloc[:1], enum[:2]):
        design, inputs, _ = TableSource(formula, piece, in_pieces=True).build(None)
        design = pickle.loads(pickle.dumps(design))
        assert design.signature == whole.design.signature
        assert_array_equal(design.matrix(inputs), whole.X[: len(piece)])
    assert read("y ~ center(x)", table).design.signature != read("y ~ center(x)", table[1:]).design.signature


@pytest.mark.parametrize(
    "formula",
    ["y ~ a", "y ~ C(n)", "y ~ center(x)", "scale(y) ~ x", "y ~ poly(x, 2)", "y ~ bs(x, df=5)", "y ~ cr(x, knots=[2])"],
)
def test_pieces_refuse_what_depends_on_the_data(table, formula):
    for piece in (table, table.iloc[:0], pl.from_pandas(table).with_columns(pl.col("a").cast(pl.Categorical))):
        with pytest.raises(InputError, match=r"piece.*(Write|List them)"):
            TableSource(formula, piece, in_pieces=True).build(None)


def test_raw_powers_take_a_prior_by_name():
    x = np.arange(6.0)
    table = {"x": x, "y": np.cos(x)}
    by_name = bw.Model("y ~ 0 + poly(x, 2, raw=True)", prior_sd={"poly(x, 2, raw=True)": 0.1}).fit(table, noise_sd=1)
    X = np.column_stack([x, x**2])
    assert by_name.coef.mean == pytest.approx(np.linalg.solve(X.T @ X + 100 * np.eye(2), X.T @ table["y"]))
