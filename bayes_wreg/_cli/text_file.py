"""A text file as rows of fields."""

from __future__ import annotations

import argparse
import csv
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator

from pandas.io.common import get_handle

from bayes_wreg._cli.names import matches
from bayes_wreg._errors import InputError

SPACES = (" ", r"\s+")

_ARCHIVE_ERRORS = (
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
    *(ValueError, EOFError, ImportError, RuntimeError, AssertionError, OSError),
)
"""What pandas and the decompressors raise for an archive that is damaged, encrypted, or not of one file."""
_SAMPLE_LINES = 100
"""Enough for the rows to outweigh the notes that an instrument writes above them."""
_SAMPLE_WIDTH = 400
"""The detector's time grows with the square of a cell's length."""
_LONGEST_FIELD = 2**31 - 1
"""The largest limit on a field's length that the csv module accepts on every platform."""


def read_rows(options: argparse.Namespace, names: Collection[str]) -> dict[int, list[str]]:
    """The fields of each line, by its line number. Sets `options.sep`, if the user did not."""
    lines = _lines(options)[options.skip_rows :]
    usual_limit = csv.field_size_limit(_LONGEST_FIELD)
    try:
        options.sep = options.sep or _separator(lines, options.decimal, names)
        return dict(_records(lines, options))
    finally:
        csv.field_size_limit(usual_limit)


def _lines(options: argparse.Namespace) -> list[str]:
    """The lines of the file, which is unpacked if its suffix is that of an archive."""
    path = options.file
    try:
        with get_handle(path, "r", encoding=options.encoding, compression="infer") as file:
            return list(file.handle)
    except UnicodeError:
        raise InputError(
            f"{path} is not text in the encoding {options.encoding.removesuffix('-sig')}.",
            cure="Pass its own, such as --encoding cp1252 (Excel on Windows) or --encoding utf-16, or save it as CSV "
            "UTF-8 or .xlsx.",
        ) from None
    except _ARCHIVE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # The system's own message says what is wrong.
            raise
        reason = str(error).partition("\n")[0].rstrip(":") or "it holds no file"
        raise InputError(f"{path} cannot be unpacked ({reason}).", cure="Give the table itself.") from None


def _separator(lines: list[str], decimal: str, names: Collection[str]) -> str:
    """Comma, semicolon, tab or bar, as CleverCSV finds. A table with none of them is split at spaces."""
    from clevercsv import Detector

    uncommented = [line for line in lines[: 10 * _SAMPLE_LINES] if not line.lstrip().startswith("#")] or lines
    head = [line.rstrip("\r\n")[:_SAMPLE_WIDTH] for line in uncommented[:_SAMPLE_LINES]]
    sample = "\n".join(head).replace("\0", "")  # The detector refuses a NUL.
    sample = re.sub(rf"(?<=\d)[{decimal}](?=\d)", ".", sample)  # A stated decimal comma separates nothing.
    dialect = Detector().detect(sample, delimiters=",;\t|")

    if dialect and dialect.delimiter:
        return dialect.delimiter

    # The cells of a single column may hold spaces, so it gets a separator that does not occur.
    has_one_column = any(matches([line.strip('"')], names) for line in head)
    return ";" if has_one_column else " "


def _fields(lines: list[str], separator: str) -> Iterator[list[str]]:
    if separator in SPACES:
        return csv.reader((line.replace("\t", " ").strip() for line in lines), delimiter=" ", skipinitialspace=True)
    if len(separator) > 1:
        return (re.split(separator, line.strip()) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _records(lines: list[str], options: argparse.Namespace) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line. Raises where a stray quote would join rows."""
    reader = _fields([*lines, "\n"], options.sep)  # Only a quote that stays open takes in the added line.
    start = 0
    for fields in reader:
        stop = getattr(reader, "line_num", start + 1)
        number = options.skip_rows + start + 1
        joins_lines = stop - start > 1
        is_never_closed = stop > len(lines)
        if joins_lines and (is_never_closed or _are_rows(lines[start:stop], options.sep, len(fields))):
            raise InputError(
                f'In {options.file}, a quote (") on line {number} takes in the rows below it.',
                cure='Remove it or close it. Inside quotes, a quote is written twice: "5"" pipe".',
            )
        if len(fields) > 1 or (fields and fields[0].strip()):
            yield number, fields
        start = stop


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether several of the lines inside one pair of quotes look like rows of numbers, unlike those of a long note."""
    number = re.compile(r"[-+.,eE\s]*\d[-+.,eE\d\s]*")
    split_lines = (line.split(None if separator in SPACES else separator) for line in lines)
    return sum(len(fields) >= width and any(map(number.fullmatch, fields)) for fields in split_lines) > 1
