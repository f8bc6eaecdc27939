"""One table, saved as text and as a workbook in the ways that users save it.

Each way is listed with its outcome: the result of weighted least squares and no message, or a refusal that names the
cause. Where an option is the cure, the same file is then read with it.
"""

import csv
import gzip
import io
import re
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from openpyxl.styles import Font

FIT = ("y ~ x + lab", "--sd", "sd", "--json")
CLEAN = None


@pytest.fixture
def table(table):
    return table.sort_values("lab", ignore_index=True)


def assert_clean(result, table):
    assert (result.status, result.err) == (0, "")
    design = np.column_stack([np.ones(24), table["x"], table["lab"] == "Oslo", table["lab"] == "Rome"])
    expected = np.linalg.lstsq(design / table[["sd"]].to_numpy(), table["y"] / table["sd"])[0]
    assert result.json()["n_rows"] == 24
    assert_allclose([row["mean"] for row in result.json()["coef"].values()], expected, rtol=1e-9)


def assert_outcome(run, path, table, cause, cure=None):
    result = run("fit", path, *FIT)
    if cause is CLEAN:
        assert_clean(result, table)
    else:
        assert (result.status, result.out) == (2, "")
        assert cause in result.err
    if cure:
        assert cure[0] in result.err
        assert_clean(run("fit", path, *FIT, *cure), table)


def text(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def under_header(table, lines, **options):
    return text(table, **options).replace("\n", f"\n{lines}\n", 1)


def as_r_writes(table, **options):
    numbered = table.set_axis([str(row) for row in range(1, 25)])
    return text(numbered, sep=" ", index=True, quoting=csv.QUOTE_NONNUMERIC, **options)


def header_sorted_in(table):
    header, *rows = text(table).splitlines()
    return "\n".join([*rows[:8], header, *rows[8:]])


TEXTS = {
    "plain": (text, CLEAN),
    "Excel's CSV UTF-8": (lambda table: "\ufeff" + text(table, lineterminator="\r\n"), CLEAN),
    "a mark before a quote": (lambda table: "\ufeff" + text(table, quoting=csv.QUOTE_ALL), CLEAN),
    "German Excel": (lambda table: text(table, sep=";", decimal=","), CLEAN),
    "German Sheets": (lambda table: text(table, decimal=","), "decimal comma", ["--decimal", ","]),
    "Excel on Windows": (lambda table: text(table).encode("cp1252"), "encoding", ["--encoding", "cp1252"]),
    "Unicode text": (lambda table: text(table, sep="\t").encode("utf-16"), "encoding", ["--encoding", "utf-16"]),
    "colons": (lambda table: text(table, sep=":"), "no column", ["--sep", ":"]),
    "pandas' index": (lambda table: text(table, index=True), CLEAN),
    "aligned columns": (lambda table: table.to_string(index=False), CLEAN),
    "a title that mentions the names": (lambda table: "Plot of y against x\nBy,sd\n\n" + text(table), CLEAN),
    "sixty lines of settings": (lambda table: "Gain setting: 7 dB\n" * 60 + text(table), CLEAN),
    "units": (lambda table: under_header(table, ",hours,Volts,Volts"), CLEAN),
    "units and Avg": (lambda table: '"TOA5","site"\n' + under_header(table, '"","s","mV","mV"\n"","","Avg",""'), CLEAN),
    "units that start with a digit": (lambda table: under_header(table.assign(n=3), ",s,m,m,1000 t"), CLEAN),
    "a rule of dashes": (lambda table: under_header(table, "---,---,---,---"), CLEAN),
    "one long rule": (lambda table: under_header(table, "-" * 30, sep="\t"), CLEAN),
    "psql's rule": (lambda table: under_header(table, "----+----+----+----", sep="|"), CLEAN),
    "a comment among the rows": (lambda table: text(table).replace("\nRome", "\n# after lunch,,,\nRome", 1), CLEAN),
    "write.table": (lambda table: as_r_writes(table, index_label=False), "row.names = FALSE"),
    "write.table with col.names = NA": (as_r_writes, CLEAN),
    "a first row of ND": (lambda table: under_header(table, "Köln,ND,ND,ND"), "text in data row 1 "),
    "a first row of NA": (lambda table: under_header(table, "Köln,NA,NA,NA"), "data row 1 ", ["--drop-missing"]),
    "a first row of errors": (lambda table: under_header(table, "Köln,#REF!,#DIV/0!,#DIV/0!"), "text in data row 1 "),
    "a first row of remarks": (lambda table: under_header(table, "Köln,spilt,spilt,"), "text in data row 1 "),
    "a first row of inf": (lambda table: under_header(table, "Bern,inf,inf,"), "data row 1 "),
    "two headers": (lambda table: "sd,y,x,lab\n" + text(table), "could each be the header", ["--skip-rows", 1]),
    "two files joined": (lambda table: text(table) * 2, "header seems to be repeated"),
    "sorted with its header": (header_sorted_in, "line 8 looks like a row"),
    "a total": (lambda table: text(table) + "Total,1,2,3\n", "total"),
    "a row switched off": (lambda table: text(table) + "#Rome,1,2,3\n", "'#' at the start of data row 25 "),
    "a code": (lambda table: text(table) + "Rome,1,-999,1\n", "-999 in data row 25", ["--na", -999, "--drop-missing"]),
}


@pytest.mark.parametrize("way", TEXTS)
def test_text(run, table, tmp_path, way):
    write, *outcome = TEXTS[way]
    content = write(table)
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_outcome(run, tmp_path / "a.csv", table, *outcome)


def edited(change, *, stored=None):
    """A way to save: pandas writes the sheet, `change` edits it, and `stored` rewrites the XML."""

    def save(table, path):
        table.to_excel(path, index=False)
        book = openpyxl.load_workbook(path)
        change(book.active)
        book.save(saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, (stored or str)(old.read(name).decode()))

    return save


def with_title_and_units(sheet):
    sheet.insert_rows(2)
    sheet["B2"], sheet["C2"], sheet["D2"] = "s", "mg", "mg"
    sheet.insert_rows(1, 2)
    sheet["A1"] = "Results"
    sheet.merge_cells("A1:D1")
    sheet.merge_cells("A3:A4")


def with_formulas(sheet):
    for (cell,) in sheet["B2:B25"]:
        cell.value = f"={cell.value}"


def results(value):
    """Store this result for each formula. openpyxl, like XlsxWriter, sets fullCalcOnLoad."""
    return lambda xml: re.sub(r"<f>(.*?)</f>(<v ?/>|<v></v>)", rf"<f>\1</f><v>{value}</v>", xml)


def as_text(sheet):
    for (cell,) in sheet["C2:C25"]:
        cell.value = str(cell.value)


def styled(place):
    return edited(lambda sheet: setattr(sheet[place], "font", Font(bold=True)))


BOOKS = {
    "plain": (lambda table, path: table.to_excel(path, index=False), CLEAN),
    "away from the corner": (lambda table, path: table.to_excel(path, startrow=3, startcol=2), CLEAN),
    "a MultiIndex": (lambda table, path: table.set_index(["lab", "x"]).to_excel(path), CLEAN),
    "a title, units and a merged name": (edited(with_title_and_units), CLEAN),
    "numbers as text": (edited(as_text), CLEAN),
    "a style in the last column": (styled("XFD1"), CLEAN),
    "a style in the last row": (styled("A1048576"), CLEAN),
    "formulas with results": (edited(with_formulas, stored=results(r"\1")), CLEAN),
    "openpyxl's formulas": (edited(with_formulas), "without a stored value in rows 2, 3"),
    "XlsxWriter's formulas": (edited(with_formulas, stored=results(0)), "without a stored value in rows 2, 3"),
    "a merged response": (edited(lambda sheet: sheet.merge_cells("C2:C4")), "merged with the one above in rows 3, 4 "),
    "a limit by format": (
        edited(lambda sheet: setattr(sheet["C5"], "number_format", '"<"0.0')),
        "format shows in row 5",
    ),
    "a format with a condition": (edited(lambda sheet: setattr(sheet["C5"], "number_format", "[<1]0.00;0")), CLEAN),
    "a total": (edited(lambda sheet: sheet.append(["Total", 1, 2, 3])), "'Total', in row 26 of the sheet"),
    "notes first": (edited(lambda sheet: sheet.parent.create_sheet("Notes", 0)), "is empty", ["--sheet", "Sheet1"]),
}


@pytest.mark.parametrize("way", BOOKS)
def test_workbook(run, table, tmp_path, way):
    save, *outcome = BOOKS[way]
    save(table, tmp_path / "a.xlsx")
    assert_outcome(run, tmp_path / "a.xlsx", table, *outcome)


def test_formulas_that_were_computed_may_all_give_zero(run, table, tmp_path):
    def computed(xml):
        return results(0)(xml).replace('fullCalcOnLoad="1"', "")

    edited(with_formulas, stored=computed)(table, tmp_path / "a.xlsx")
    result = run("fit", tmp_path / "a.xlsx", "I(y - x) ~ 1", "--sd", 10, "--json")
    assert_allclose(result.json()["coef"]["Intercept"]["mean"], table["y"].mean())


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("first", "is_units"),
    [("mg/L", True), ("(Volts)", True), ("ND", False), ("n/d", False), ("<LOD", False), ("cloudy", False)],
)
def test_the_first_cell_of_a_lone_column(run, tmp_path, suffix, first, is_units):
    table = pd.DataFrame({"y": [first, 1, 2, 6]})
    (table.to_csv if suffix == ".csv" else table.to_excel)(tmp_path / f"a{suffix}", index=False)
    result = run("fit", tmp_path / f"a{suffix}", "y ~ 1", "--sd", 2, "--drop-missing", "--json")
    if is_units:
        assert_allclose(result.json()["coef"]["Intercept"]["mean"], 3)
    else:
        assert result.status == 2 and repr(first) in result.err


def test_a_label_may_be_spelled_as_a_name_of_the_model(run, tmp_path):
    (tmp_path / "a.csv").write_text("y,passed\n1,Y\n2,N\n6,Y\n")
    result = run("fit", tmp_path / "a.csv", "y ~ 1", "--sd", 2, "--json")
    assert_allclose(result.json()["coef"]["Intercept"]["mean"], 3)


@pytest.mark.parametrize(
    "damage", [lambda packed: packed[:150], lambda packed: gzip.compress(b"no archive"), lambda packed: b"x,y"]
)
def test_a_damaged_archive(run, table, tmp_path, damage):
    table.to_csv(tmp_path / "a.csv", index=False)
    with tarfile.open(path := tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.csv", "a.csv")
    assert_clean(run("fit", path, *FIT), table)

    path.write_bytes(damage(path.read_bytes()))
    assert_outcome(run, path, table, "cannot be unpacked")
