"""Workbooks give the text file's answer, or a message with the cause."""

import zipfile

import openpyxl
import pytest

FIT = ("y ~ x + lab", "--sd", "sd", "--json")


@pytest.fixture
def book(table):
    book = openpyxl.Workbook()
    for row in [list(table), *table.to_numpy().tolist()]:
        book.active.append(row)
    return book


@pytest.fixture
def fit(run, book, tmp_path):
    def fit(*flags, edit=("", "")):
        book.save(tmp_path / "saved.xlsx")
        with zipfile.ZipFile(tmp_path / "saved.xlsx") as old, zipfile.ZipFile(tmp_path / "data.XLSX", "w") as new:
            assert edit[0] in old.read("xl/worksheets/sheet1.xml").decode()
            for name in old.namelist():
                new.writestr(name, old.read(name).decode().replace(*edit))
        return run("fit", tmp_path / "data.XLSX", *FIT, *flags)

    return fit


@pytest.fixture
def clean(run, csv):
    return run("fit", csv, *FIT).json()


def test_same_answer(fit, book, clean):
    assert fit().json() == fit("--decimal", ",").json() == clean
    assert fit(edit=('ref="A1:D25"', 'ref="A1:D9"')).json() == clean
    book.active["B2"] = f" {book.active['B2'].value} "
    book.active.insert_rows(1, 2)
    book.active.insert_cols(1)
    assert fit().json() == clean
    book.active["A1"] = "Results"
    assert fit().json() == clean and fit().err == ""
    assert fit("--skip-rows", 2).json() == clean


def test_sheets(fit, book, clean):
    notes = book.create_sheet("Notes", 0)
    assert "is empty. For another sheet, pass --sheet with one of 'Sheet'" in fit().err
    notes.append(["Read me"])
    assert "--sheet with one of 'Sheet'" in fit().err
    assert "Its sheets are 'Notes', 'Sheet'" in fit("--sheet", "March").err
    assert fit("--sheet", "Sheet").json() == clean
    notes.sheet_state, book.active = "hidden", 1
    assert fit().json() == clean


def test_formulas_need_their_values(fit, book, clean):
    value, book.active["C3"] = book.active["C3"].value, "=1+1"
    result = fit("--drop-missing")
    assert result.status == 2 and "without a stored value in row 3 of the sheet" in result.err
    assert fit(edit=("<f>1+1</f>", f"<f>1+1</f><v>{value}</v>")).json() == clean


def test_an_error_cell_is_named_by_the_sheets_row(fit, book):
    book.active["C7"] = "#DIV/0!"
    assert "text in row 7 of the sheet: '#DIV/0!'" in fit().err


def test_a_file_that_is_no_workbook(run, csv):
    result = run("fit", csv.rename(csv.with_suffix(".xlsx")), *FIT)
    assert result.status == 2 and "cannot be read as a workbook" in result.err


def test_predict(run, fit, csv, tmp_path):
    fit("--save", tmp_path / "model.nc")
    from_book, from_text = (run("predict", tmp_path / "model.nc", file) for file in (tmp_path / "data.XLSX", csv))
    curves = [[line.split(",")[4:] for line in result.out.splitlines()] for result in (from_book, from_text)]
    assert curves[0] == curves[1] and len(curves[0]) == 25
