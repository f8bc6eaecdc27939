"""What could be read in two ways is refused, and the cure that the message names gives the right numbers."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import bayes_wreg as bw
from bayes_wreg._cli import parquet

FIVE = pd.DataFrame({"x": [0.0, 1, 2, 3, 4], "y": [1.0, 3, 2, 6, 7]})
FORMATS = pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])


@pytest.fixture
def fit(run, tmp_path, monkeypatch):
    """Save a table and fit it. Parquet is streamed, where it can be, in pieces of two rows."""
    monkeypatch.setattr(parquet, "PIECE", 2)

    def fit(table, formula, *flags, suffix=".csv"):
        path = tmp_path / f"a{suffix}"
        {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[suffix](path, index=False)
        return run("fit", path, formula, *flags, "--json")

    return fit


def means(result):
    assert result.status == 0, result.err
    return [row["mean"] for row in result.json()["coef"].values()]


def assert_refused(result, *words):
    assert (result.status, result.out) == (2, "")
    for word in words:
        assert word in result.err


def line(table, sd=None):
    return np.polyfit(table["x"], table["y"], 1, w=None if sd is None else 1 / sd)[::-1]


@FORMATS
def test_two_errors_are_refused_and_their_combination_is_read(fit, suffix):
    table = FIVE.assign(stat=[1.0, 2, 1, 3, 1], sys=[2.0, 1, 1, 1, 4])
    assert_refused(fit(table, "y ~ x", "--sd", "stat", "--sd", "sys", suffix=suffix), '--sd "hypot(stat, sys)"')
    for flags in (("--sd", "hypot(stat, sys)"), ("--var", "stat**2 + sys**2")):
        result = fit(table, "y ~ x", *flags, suffix=suffix)
        assert_allclose(means(result), line(table, np.hypot(table["stat"], table["sys"])))


@pytest.mark.parametrize("flags", [("--group", "a", "--group=b"), ("--decimal", ".", "--decimal", ",")])
def test_any_option_with_two_values(fit, flags):
    assert_refused(fit(FIVE, "y ~ x", "--sd", 1, *flags), f"{flags[0]} was given twice")


@FORMATS
@pytest.mark.parametrize("learn", [[], ["--learn", "scale"]])
def test_an_error_that_reads_the_response(fit, suffix, learn):
    table = FIVE.assign(ERR=[0.5, 1, 1, 2, 1])
    result = fit(table, "log(y) ~ x", "--sd", "err / y", *learn, suffix=suffix)
    assert_allclose(means(result), line(table.assign(y=np.log(table["y"])), table["ERR"] / table["y"]))


@FORMATS
def test_a_column_comes_before_an_expression(fit, suffix):
    table = FIVE.assign(**{"a-b": [1.0, 2, 1, 3, 1], "a": "text"})
    assert_allclose(means(fit(table, "y ~ x", "--sd", "a-b", suffix=suffix)), line(table, table["a-b"]))


def test_an_expression_as_the_error_of_a_reading(run, fit, tmp_path):
    fit(FIVE, "y ~ x", "--sd", 1, "--save", tmp_path / "a.nc")
    (tmp_path / "new.csv").write_text("y,stat,sys,both\n3,0.3,0.4,0.5\n4,1.2,0.5,1.3\n")
    arguments = ("invert", tmp_path / "a.nc", tmp_path / "new.csv", "--bounds", "-9:9", "--sd")
    combined, stated = (pd.read_csv(io.StringIO(run(*arguments, sd).out)) for sd in ("hypot(stat, sys)", "both"))
    assert_allclose(combined[["mean", "sd"]], stated[["mean", "sd"]])


@pytest.mark.parametrize(("error", "words"), [("er / y", "no column 'er'"), ("hypto(x, y)", "Did you mean 'hypot'")])
def test_a_faulty_expression(fit, error, words):
    assert_refused(fit(FIVE.assign(err=1), "y ~ x", "--sd", error), words)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("code", [-999, -99.99, 9999, -999.25, -32768, 9.99999999e37, -9.9e37, 9.96921e36])
def test_a_far_code(fit, suffix, code):
    table = pd.concat([FIVE, pd.DataFrame({"x": [2.5], "y": [code]})])
    assert_refused(
        fit(table, "y ~ x", "--sd", 1, suffix=suffix), f"--na {code} --drop-missing", "row 6 ", "--as-written"
    )
    assert_allclose(means(fit(table, "y ~ x", "--sd", 1, "--na", code, "--drop-missing", suffix=suffix)), [0.8, 1.5])
    assert_allclose(means(fit(table, "y ~ x", "--sd", 1, "--as-written", suffix=suffix)), line(table))


@pytest.mark.parametrize("values", [[-999, 0, 800, 2500, 9000], [-9999, -999, -3, 1, 2], [99, 0, 1, 0, 1]])
def test_codes_that_a_wide_column_or_another_code_would_hide(fit, values):
    assert_refused(fit(FIVE.assign(x=values), "y ~ x", "--sd", 1), f"'x' has {values[0]} in data row 1 ")


@pytest.mark.parametrize(
    "values",
    [
        [1013, 1012, 1013, 1014, 999],
        [100, 100, 100, 100, 99],
        [98.1, 98.2, 98.1, 98.3, 99.9],
        [-60, -62, -61, -63, -99],
        [-99, 50, 120, 200, 340],
        [0.1, 1, 10, 100, 999],
        [1, 2, 3, 4, 1000],
        [2e35, 3e36, 1e36, 8e36, 9.9e37],
    ],
)
def test_real_values_that_are_spelled_as_codes(fit, values):
    assert_allclose(means(fit(FIVE.assign(y=values), "y ~ 1", "--sd", 1)), np.mean(values))


def test_a_code_among_the_inputs_of_a_prediction(run, fit, tmp_path):
    fit(FIVE, "y ~ x", "--sd", 1, "--save", tmp_path / "a.nc")
    (tmp_path / "new.csv").write_text("x\n1\n2\n-999\n3\n")
    assert_refused(run("predict", tmp_path / "a.nc", tmp_path / "new.csv"), "-999 in data row 3 ")
    assert "-999,-1497.7" in run("predict", tmp_path / "a.nc", tmp_path / "new.csv", "--as-written").out


@FORMATS
@pytest.mark.parametrize("labels", [("North", "north"), ("north", "north."), ("EU", "NA")])
def test_labels_in_doubt(fit, suffix, labels):
    table = FIVE.assign(lab=[labels[0]] * 3 + [labels[1]] * 2)
    result = fit(table, "y ~ 0 + lab", "--sd", 1, suffix=suffix)
    assert_refused(result, repr(labels[1]), "pass --as-written")
    assert "pandas" not in result.err and "None" not in result.err
    assert_allclose(means(fit(table, "y ~ 0 + lab", "--sd", 1, "--as-written", suffix=suffix)), [2, 6.5])


@FORMATS
def test_a_label_that_marks_a_missing_value(fit, suffix):
    table = FIVE.assign(lab=["EU", "EU", "US", "US", "NA"])
    assert_refused(fit(table, "y ~ 0 + lab", "--sd", 1, suffix=suffix), "--na NA --drop-missing")
    assert_allclose(means(fit(table, "y ~ 0 + lab", "--sd", 1, "--na", "NA", "--drop-missing", suffix=suffix)), [2, 4])
    listed = "y ~ 0 + C(lab, levels=['EU', 'US', 'NA'])"
    assert_allclose(means(fit(table, listed, "--sd", 1, suffix=suffix)), [2, 4, 7])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_noise_groups_in_doubt(fit, table, suffix):
    table = table.assign(lab=["AA"] * 12 + ["Aa"] * 12)
    flags = ("--learn", "scale", "--group", "lab", "--reml")
    assert_refused(fit(table, "y ~ x", *flags, suffix=suffix), "--group has labels", "pass --as-written")
    assert fit(table, "y ~ x", *flags, "--as-written", suffix=suffix).json()["hyper"]["scale"]["labels"] == ["AA", "Aa"]


def test_labels_that_are_equal_as_numbers(fit):
    table = FIVE.assign(lab=["1.1"] * 3 + ["1.10"] * 2)
    assert_refused(fit(table, "y ~ 0 + C(lab)", "--sd", 1), "equal as numbers", "--as-written")
    assert_allclose(means(fit(table, "y ~ 0 + C(lab)", "--sd", 1, "--as-written")), [2, 6.5])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_row_that_starts_with_a_hash(fit, suffix):
    table = FIVE.assign(id=["a", "#1", "b", "c", "d"])[["id", "x", "y"]]
    assert_refused(fit(table, "y ~ x", "--sd", 1, suffix=suffix), "'#'", "--as-written")
    assert_allclose(means(fit(table, "y ~ x", "--sd", 1, "--as-written", suffix=suffix)), [0.8, 1.5])
    assert_allclose(means(fit(table.replace("#1", "#N/A"), "y ~ x", "--sd", 1, suffix=suffix)), [0.8, 1.5])


@FORMATS
def test_limits_in_a_column_of_their_own(fit, suffix, monkeypatch):
    table = FIVE.assign(flag=["<", None, "=", None, ">"])
    assert_refused(fit(table, "y ~ x", "--sd", 1, "--limits", suffix=suffix), "found no < or >", "--limit-column")

    def plain_fit(model, table, below, above, **arguments):
        limits.extend([table[below].tolist(), table[above].tolist()])
        return real_fit(model, table, **arguments)

    limits = []
    real_fit = bw.Model.fit
    monkeypatch.setattr(bw.Model, "fit", plain_fit)
    assert_allclose(means(fit(table, "y ~ x", "--sd", 1, "--limit-column", "flag", suffix=suffix)), [0.8, 1.5])
    assert limits == [[True, False, False, False, False], [False, False, False, False, True]]


def test_a_limit_column_gives_the_posterior_of_a_grid(fit):
    grid = np.linspace(-10, 15, 2001)
    density = norm.cdf(1, grid, 2) * norm.pdf([[3], [2], [6], [7]], grid, 2).prod(axis=0)
    result = fit(FIVE.assign(flag=["<", "", "", "", ""]), "y ~ 1", "--sd", 2, "--limit-column", "flag")
    assert_allclose(means(result), np.average(grid, weights=density), atol=0.05)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"flag": ["<", "U", "", "", ""]}, "'U' in data row 2 "),
        ({"flag": ""}, "found no < or > in column 'flag'"),
        ({"flag": ["<", "", "", "", ""], "y": [None, 3, 2, 6, 7]}, "limit without a value in data row 1 "),
        ({"flag": ["<", "", "", "", ""], "y": [">1", 3, 2, 6, 7]}, "both < and > in data row 1 "),
    ],
)
def test_a_faulty_limit_column(fit, columns, words):
    assert_refused(fit(FIVE.assign(**columns), "y ~ x", "--sd", 1, "--limit-column", "flag", "--drop-missing"), words)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("word", ["ND", "BDL", "n.d.", "not detected"])
def test_a_limit_needs_its_value(fit, suffix, word):
    result = fit(FIVE.assign(y=[word, "<3", "2", "6", "7"]), "y ~ 1", "--sd", 1, "--limits", suffix=suffix)
    assert_refused(result, "data row 1 ", "Write each limit with its value")
    assert "--drop-missing" not in result.err


@pytest.mark.parametrize("code", [99.99, 9.999])
def test_a_code_as_the_error_of_a_limit(fit, code):
    table = FIVE.assign(y=["<1", "3", "2", "6", "7"], sd=[code, 1, 1.1, 0.9, 1])
    result = fit(table, "y ~ x", "--sd", "sd", "--limits")
    assert_refused(result, f"'sd' has {code} in data row 1 ", "the error that a measurement near the limit")


@pytest.mark.parametrize("code", [-9998, -7999, 6999, -888, 65535, 9998, -997, 88888, 32767])
def test_a_rarer_code(fit, code):
    table = pd.concat([FIVE, pd.DataFrame({"x": [2.5], "y": [code]})])
    assert_refused(fit(table, "y ~ x", "--sd", 1), f"--na {code} --drop-missing", "row 6 ")
    assert_allclose(means(fit(table, "y ~ x", "--sd", 1, "--na", code, "--drop-missing")), [0.8, 1.5])


@pytest.mark.parametrize(
    "values", [[20, 25, 30, 1999, 2999, 3999], [-1999, 0, 800, 2500, 9000], [700, 650, 888, 720], [1, 10, 100, 888]]
)
def test_real_values_that_are_spelled_as_rarer_codes(fit, values):
    assert_allclose(means(fit(pd.DataFrame({"y": values}), "y ~ 1", "--sd", 1)), np.mean(values))


def test_a_row_that_is_far_out_in_x_may_be_far_out_in_y(fit):
    table = pd.DataFrame({"x": [1, 2, 3, 10], "y": [1, 4, 9, 99]})
    assert_allclose(means(fit(table, "y ~ x", "--sd", 10)), line(table))
    assert_refused(fit(table.assign(y=[1, 4, 9, 9999]), "y ~ x", "--sd", 10), "has 9999")
    assert_refused(fit(table.assign(x=[1, 3, 4, 2]), "y ~ x", "--sd", 10), "has 99")


@pytest.mark.parametrize("separator", [";", "\t"])
def test_points_that_may_separate_thousands(run, tmp_path, separator):
    def fit(cells, *flags):
        lines = [f"x{separator}y", *(f"{x}{separator}{y}" for x, y in enumerate(cells))]
        (tmp_path / "a.csv").write_text("\n".join(lines))
        return run("fit", tmp_path / "a.csv", "y ~ 1", "--sd", 1000, "--json", *flags)

    cells = ["950", "1.250", "2.100", "2.900"]
    assert_refused(fit(cells), "'1.250'", "thousands", "--decimal '.'")
    assert_allclose(means(fit(cells, "--decimal", ".")), 956.25 / 4)
    assert_allclose(means(fit([cell.replace(".", "") for cell in cells])), 1800)
    assert_allclose(means(fit(["0.950", *cells[1:]])), 1.8)
    assert fit(cells[1:]).status == (2 if separator == ";" else 0)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("label", "rows"),
    [
        ("Total", [0]),
        ("Mean", [0]),
        ("Total", [2]),
        ("Subtotal", [1, 3]),
        ("Sub-total A", [2]),
        ("All", [4]),
        ("Median", [4]),
    ],
)
def test_a_summary_row_anywhere(fit, suffix, label, rows):
    table = FIVE.assign(site=[label if row in rows else f"site {row}" for row in range(5)])
    assert_refused(fit(table, "y ~ x", "--sd", 1, suffix=suffix), f"labelled {label!r}")
    assert_allclose(means(fit(table.drop(rows), "y ~ x", "--sd", 1, suffix=suffix)), line(table.drop(rows)))


@pytest.mark.parametrize(
    ("labels", "flags"),
    [("total free total free free", []), ("Win Spr Sum Aut ALL", []), ("Total a b c d", ["--as-written"])],
)
def test_labels_that_are_no_summaries(fit, labels, flags):
    assert_allclose(means(fit(FIVE.assign(kind=labels.split()), "y ~ x", "--sd", 1, *flags)), [0.8, 1.5])
