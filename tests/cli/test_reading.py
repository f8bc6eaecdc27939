"""Files as people save them give the clean file's answer, or a message with the cause."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose

FIT = ("y ~ x + lab", "--sd", "sd", "--json")


def semicolons(text):
    return text.replace(",", ";")


def european(text):
    return semicolons(text).replace(".", ",")


def rewritten(csv, change):
    changed = change(csv.read_text(encoding="utf-8"))
    csv.write_bytes(changed if isinstance(changed, bytes) else changed.encode())
    return csv


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (lambda text: "\ufeff" + text, []),
        (lambda text: text.replace("\n", "\r\n"), []),
        (lambda text: "\n,,,\n" + text.replace("\n", "\n\n,,,\n , , , \n"), []),
        (lambda text: " " + text.replace(",", " , ").replace("\n", " \n "), []),
        (lambda text: text.replace("\n", ",,\n"), []),
        (european, ["--sep", ";", "--decimal", ","]),
        (european, ["--decimal", ","]),
        (semicolons, []),
        (european, []),
        (lambda text: european(text).replace(";", "\t"), []),
        (lambda text: text.replace(",", "\t"), []),
        (lambda text: text.replace(",", "|"), []),
        (lambda text: text.replace(",", "   "), []),
        (lambda text: text.replace(",", " \t"), ["--sep", r"\s+"]),
        (lambda text: text.replace(",", "::"), ["--sep", "::"]),
        (lambda text: text.replace("\n", "\r"), []),
        (lambda text: text.replace("Oslo", "Oslo\0\0", 1), []),
        (lambda text: text.replace("lab,x,y,sd", "LAB,X,Y,SD"), []),
        (lambda text: text.replace("\n", ",\n").replace("sd,", "sd"), []),
        (lambda text: text.replace("\n", ",a;b;c;d;e;f\n").replace("sd,a;b;c;d;e;f", "sd,note"), []),
        (lambda text: text.replace("\n", ',"one, two\nthree"\n'), []),
        (lambda text: text.replace("\n", ',5" pipe\n'), []),
        (lambda text: semicolons(text).replace("\n", ";\n").replace(";\n", ";" + "a" * 200_000 + "!\n", 2), []),
        (lambda text: "# Run 7\n# lab, x, y and sd, by hand\n" + text, []),
        (lambda text: "# lab, x, y, sd\n" + semicolons(text), []),
        (lambda text: "# " + text, []),
        (lambda text: "#," + text.replace("\n", "\n1,").removesuffix("1,"), []),
        (
            lambda text: text + "Oslo,-999.0,1,1\nOslo,1,--,1\n?,1,1,1\n",
            ["--na", "-999", "--na", "--", "--na=?", "--drop-missing"],
        ),
        (lambda text: text + "Oslo,1\nSource: us\n", ["--drop-missing"]),
        (lambda text: text.replace(",", "\t"), ["--sep", r"\t"]),
        (lambda text: "Results\n\n" + text, ["--skip-rows", 2]),
        (lambda text: text.encode("cp1252"), ["--encoding", "cp1252"]),
        (lambda text: text.encode("utf-16"), ["--encoding", "utf-16"]),
        (lambda text: text + "Oslo,,1,1\nOslo,1,NA,1\n,1,1,1\n", ["--drop-missing"]),
    ],
)
def test_same_answer(run, csv, change, flags):
    clean = run("fit", csv, *FIT).json()
    assert run("fit", rewritten(csv, change), *FIT, *flags).json() == clean


def test_tsv_means_tabs(run, csv, table):
    table.to_csv(csv.with_suffix(".TSV"), sep="\t", index=False)
    assert run("fit", csv.with_suffix(".TSV"), *FIT).json() == run("fit", csv, *FIT).json()


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (semicolons, ["--sep", ","], "semicolons: pass --sep ';'"),
        (lambda text: "lab;x;y;sd\na;1;1,250;1\nb;2;2,500;1\n", [], "--decimal ','"),
        (lambda text: european(text) + "Oslo;1;1.5;1\n", [], "--decimal ','"),
        (semicolons, ["--sep", ";", "--decimal", ","], "--decimal '.'"),
        (lambda text: "Results\n" + text + text, [], "The header seems to be repeated"),
        (lambda text: text.encode("cp1252"), [], "--encoding"),
        (lambda text: text, ["--encoding", "klingon"], "unknown"),
        (lambda text: text + "Total,100,200,9\n", [], "'Total'"),
        (lambda text: text + "Mean,5,11,0.6\nSD,3,6,0.2\n", [], "'Mean'"),
        (lambda text: text + "Average,5,11,0.6\nStd. Dev.,3,6,0.2\nCV%,60,55,33\nn,24,24,24\n", [], "'Average'"),
        (lambda text: text + "Grand total:,100,200,9\nSource: us,,,\n", ["--drop-missing"], "total"),
        (
            lambda text: text + "Oslo,<0.5,1,1\n",
            ["--drop-missing"],
            "data row 25 (counting from 1, below the header): '<0.5'",
        ),
        (lambda text: text + ",,,\nOslo,1,,1\n", [], "data row 26"),
        (lambda text: text + "Oslo,1,,1\n", [], "--drop-missing"),
        (lambda text: text + "Oslo,1,1,-1\n", [], "--sd (column 'sd') is negative"),
        (lambda text: text + "Oslo,1,5,1,1\n", [], "line 26 has 5 fields"),
        (lambda text: text + '"Oslo,1,1,1\n', [], "quote"),
        (lambda text: text.replace("lab,x", "labs,x"), [], "Did you mean 'labs'"),
        (
            lambda text: text.replace("lab,x", "LAB,x,Lab").replace("\n", ",1\n").replace("sd,1", "sd"),
            [],
            "more than one",
        ),
        (lambda text: "# lab,x,y,sd\n" + text.replace("x,y,sd", "y,x,err"), [], "no column 'sd'"),
        (lambda text: text.replace("ö", "o").encode("utf-16-le"), [], "--encoding"),
        (lambda text: text + "Oslo,1,1\n", [], "line 26 has 3 fields"),
        (lambda text: text.replace("lab,x", "y,x"), [], "more than one column called 'y'"),
        (lambda text: text.partition("\n")[0], [], "no rows"),
        (lambda text: "", [], "is empty"),
    ],
)
def test_one_message_with_the_cause(run, csv, change, flags, cause):
    result = run("fit", rewritten(csv, change), *FIT, *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_labels_that_look_like_something_else(run, csv):
    rewritten(csv, lambda text: text.replace("Rome", "total").replace("Oslo", "None").replace("Köln", "NA"))
    result = run("fit", csv, *FIT, "--drop-missing", "--as-written")
    assert list(result.json()["coef"]) == ["Intercept", "x", "lab[T.None]", "lab[T.total]"]


def test_names_with_spaces_accents_and_brackets(run, csv):
    clean = run("fit", csv, "y ~ x", "--sd", "sd", "--json").json()
    rewritten(csv, lambda text: text.replace("x,y,sd", "Tempe\u0301rature [°C],mass (kg),± mass"))
    named = run("fit", csv, "`mass (kg)` ~ `Température [°C]`", "--sd", "± mass", "--json").json()
    assert named["coef"]["Température [°C]"] == clean["coef"]["x"]


FIVE = ["0,1,1", "1,3,1", "2,2,1", "3,6,1", "4,7,1"]


@pytest.fixture
def five(run, tmp_path):
    """Fit some lines that hold the five rows, whose line is 0.8 + 1.5 x."""

    def five(lines, *flags, formula="y ~ x", name="five.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return run("fit", tmp_path / name, formula, *(flags or ("--sd", "sd")), "--json")

    return five


def means(result):
    assert result.status == 0, result.err
    return [entry["mean"] for entry in result.json()["coef"].values()]


def test_a_compressed_file(run, csv):
    csv.with_suffix(".csv.gz").write_bytes(gzip.compress(csv.read_bytes()))
    assert run("fit", csv.with_suffix(".csv.gz"), *FIT).json() == run("fit", csv, *FIT).json()
    csv.with_suffix(".csv.gz").write_bytes(gzip.compress(csv.read_bytes())[:-20])
    assert "cannot be unpacked" in run("fit", csv.with_suffix(".csv.gz"), *FIT).err


@pytest.mark.parametrize("title", ["Results\n", "Results,,,\n", "# a\nResults\n\n", "sep=;\n", ",Inputs,Outputs,\n"])
@pytest.mark.parametrize("change", [str, semicolons, european])
def test_a_title_is_left_out(run, csv, title, change):
    clean = run("fit", csv, *FIT).json()
    result = run("fit", rewritten(csv, lambda text: change(title + text)), *FIT)
    assert result.json() == clean and result.err == ""


def test_one_column(five):
    assert_allclose(means(five(["dose mg", "1", "2", "6"], "--sd", 1, formula="`dose mg` ~ 1")), [3])
    assert_allclose(means(five(["y", "1,5", "2,5"], "--sd", "0,5", "--decimal", ",", formula="y ~ 1")), [2])
    assert "line 2 has 2 fields" in five(["y", "1,5", "2,5"], "--sd", 1, formula="y ~ 1").err


def test_case_decides_only_where_it_is_no_guess(five):
    assert_allclose(means(five(["x,y,sd,X", *(f"{row},9" for row in FIVE)])), [0.8, 1.5])
    assert "no column 'Y'" in five(["x,y,sd", *FIVE], formula="y ~ Y").err
    assert "no column 'Ab'" in five(["ab,y,sd", *FIVE], formula="y ~ Ab + aB").err


@pytest.mark.parametrize("flags", [(), ("--sd", "sd", "--drop-missing")])
def test_a_short_line_is_named(five, flags):
    result = five(["x,y,sd,temp", "0,1,1,20", "", "1,3,1,20", "2,1,20", "3,6,1,20"], *flags)
    assert result.status == 2 and "line 5 has 3 fields, but the header has 4" in result.err


@pytest.mark.parametrize("notes", [["a", '"', '"', "b", "c"], ['"', "a", "b", '"', "c"], ['"big', "a", "b", "c", '5"']])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_lone_quotes_swallow_no_row(five, notes, separator):
    lines = ["x,y,sd,note", *(f"{row},{note}" for row, note in zip(FIVE, notes, strict=True))]
    result = five([line.replace(",", separator) for line in lines])
    assert result.status == 2 and f'quote (") on line {2 + (notes[0] == "a")}' in result.err


def test_a_row_switched_off_by_a_hash(five):
    rows = [f"r{number},{row}" for number, row in enumerate(FIVE)]
    result = five(["id,x,y,sd", *rows[:2], "#" + rows[2], *rows[3:]])
    assert result.status == 2 and "A '#' at the start of data row 3 " in result.err
    assert five(["id,x,y,sd", *("#" + row for row in rows)]).err == ""
    assert "does not switch a row off" in five(["x,y,sd", *FIVE, "#5,9,1"]).err
    result = five(["x,y,sd", *FIVE[:2], "# after lunch", *FIVE[2:]])
    assert_allclose(means(result), [0.8, 1.5])
    assert result.err == ""


@pytest.mark.parametrize(("delimiter", "flags"), [(" ", []), (" ", ["--sep", " "]), (",", []), ("\t", [])])
def test_numpy_savetxt(run, tmp_path, delimiter, flags):
    rows = np.column_stack([range(5), [1, 3, 2, 6, 7], np.ones(5), np.arange(5) + 20])
    np.savetxt(tmp_path / "a.txt", rows, delimiter=delimiter, header="Run 7\n" + delimiter.join(["x", "y", "sd", "t"]))
    assert_allclose(means(run("fit", tmp_path / "a.txt", "y ~ x", "--sd", "sd", "--json", *flags)), [0.8, 1.5])


@pytest.mark.parametrize("units", ["s,m,m", "[1/s],(10^3 kg),", ",°C,-"])
def test_a_row_of_units_is_left_out(five, units):
    result = five(["x,y,sd", units, *FIVE])
    assert_allclose(means(result), [0.8, 1.5])
    assert result.err == ""


@pytest.mark.parametrize("first", ["1,n.d.,1", "<1,<0.5,", "1 s,2 m,1 m"])
def test_a_faulty_first_row_is_not_units(five, first):
    assert "has text in data row 1 " in five(["x,y,sd", first, *FIVE]).err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["1.1", "1.10", "1.2"], [1, 2, 6]), (["1", "1.0", "2"], [1.5, 6]), (["1000", "1E3", "x"], [1, 2, 6])],
)
def test_labels_that_are_equal_as_numbers(five, labels, expected):
    lines = ["lab,y,sd", *(f"{label},{y},1" for label, y in zip(labels, [1, 2, 6], strict=True))]
    result = five(lines, "--sd", "sd", *["--as-written"] * ("1.10" in labels), formula="y ~ 0 + C(lab)")
    assert_allclose(means(result), expected)


def test_a_far_row_is_named_with_its_cure(five):
    lines = ["x,y,sd", "9,,1", *FIVE[:2], "2.5,-999,1", *FIVE[2:]]
    flag = five(lines, "--sd", "sd", "--drop-missing", "--as-written").err
    assert "χ²" in flag and "The farthest is data row 4 " in flag and "--na" in flag
    assert_allclose(means(five(lines, "--sd", "sd", "--na", "-999", "--drop-missing")), [0.8, 1.5])


@pytest.mark.parametrize(("row", "column"), [("2.5,-999,1", "y"), ("9999,4,1", "x")])
def test_a_code_is_named_where_learned_noise_hides_it(five, row, column):
    error = five(["x,y,sd", *FIVE, row], "--learn", "scale").err
    assert f"error: Column {column!r} has" in error and "data row 6 " in error and "pass --na" in error


def line_through(five, cells, *flags):
    """The command's fit of these four readings at x = 0…3."""
    return five(["x;y", *(f"{x};{cell}" for x, cell in enumerate(cells))], "--sd", 1000000, *flags)


@pytest.mark.parametrize(
    ("separator", "decimal"),
    [(",", "."), (".", ","), (" ", ","), (" ", "."), ("\u00a0", ","), ("\u202f", ","), ("'", "."), ("’", ".")],
)
@pytest.mark.parametrize("values", [(-1250.5, 12.25, 3500.75, 1234567.5), (1250.5, 2250.25, 3500.75, 4000.5)])
def test_thousands_separators(five, separator, decimal, values):
    cells = [f"{value:,}".translate({ord(","): separator, ord("."): decimal}) for value in values]
    assert line_through(five, cells).json() == line_through(five, values).json()


def test_one_plain_case_settles_the_separator_of_its_column(five):
    found = line_through(five, ["1,250", "7", "-9,999.0", "2,000,000"], "--na", -9999, "--drop-missing")
    assert found.json() == line_through(five, [1250, 7, "", 2000000], "--drop-missing").json()


@pytest.mark.parametrize(
    "cells",
    [
        ["1,250", "2,500", "3.5", "4"],
        ["1,250.5", "2,5", "3", "4"],
        ["1,250.5", "1.250,5", "3", "4"],
        ["12,50.5", "2", "3", "4"],
        ["0,250.5", "2", "3", "4"],
        ["1 25", "2", "3", "4"],
        ["1 250", "2,500", "3.5", "4"],
    ],
)
def test_doubtful_separators_are_refused(five, cells):
    found = line_through(five, cells)
    assert found.status == 2 and "Column 'y' should hold numbers" in found.err
