"""A text file as rows of fields."""

from __future__ import annotations

import argparse
import csv
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator

from pandas.io.common import get_handle

from bayes_wreg._cli.names import matches
from bayes_wreg._errors import InputError

SPACES = (" ", r"\s+")


def read_rows(options: argparse.Namespace, wanted: Collection[str]) -> tuple[dict[int, list[str]], str]:
    """The fields of each line that is not empty, by its line number; and the separator."""
    path = options.file
    try:
        with get_handle(path, "r", encoding=options.encoding, compression="infer") as file:
            lines = list(file.handle)[options.skip_rows :]
    except UnicodeError:
        raise InputError(
            f"{path} is not text in the encoding {options.encoding}.",
            cure="Pass its own, such as --encoding cp1252 (Excel on Windows) or --encoding utf-16, or save it as CSV "
            "UTF-8 or .xlsx.",
        ) from None
    except LookupError:
        raise InputError(f"--encoding {options.encoding} is unknown.", cure="Try utf-8, cp1252 or utf-16.") from None
    except (ValueError, EOFError, ImportError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be unpacked ({error}).", cure="Give the table itself.") from None
    lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
    limit = csv.field_size_limit(2**31 - 1)
    try:
        separator = options.sep or _separator(lines, options, wanted)
        return dict(_records(lines, separator, options)), separator
    finally:
        csv.field_size_limit(limit)


def _fields(lines: list[str], separator: str) -> Iterator[list[str]]:
    if separator in SPACES:
        return csv.reader((line.replace("\t", " ").strip() for line in lines), delimiter=" ", skipinitialspace=True)
    if len(separator) > 1:
        return (re.split(separator, line.strip()) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(lines: list[str], options: argparse.Namespace, wanted: Collection[str]) -> str:
    """The usual one where that gives the columns, and otherwise the detector's."""
    usual = "\t" if ".tsv" in map(str.lower, options.file.suffixes) else ";" if options.decimal == "," else ","
    head = [line for line in lines[:1000] if line.lstrip()[:1] not in "#"][:30] or lines[:30]
    if any(len(matches(fields, wanted)) == len(wanted) for fields in _fields(head, usual)):
        return usual
    from clevercsv import Detector

    # The detector refuses a NUL, and its time grows with the square of a cell's length.
    sample = "\n".join(line.rstrip("\r\n").replace("\0", "")[:400] for line in head)
    dialect = Detector().detect(sample, delimiters=",;\t|")
    return (dialect and dialect.delimiter) or (" " if len(wanted) > 1 else usual)


def _records(lines: list[str], separator: str, options: argparse.Namespace) -> Iterator[tuple[int, list[str]]]:
    reader, start = _fields([*lines, "\n"], separator), 0  # Only a quote that stays open takes in the last line.
    for fields in reader:
        stop, number = getattr(reader, "line_num", start + 1), options.skip_rows + start + 1
        if stop - start > 1 and (stop > len(lines) or _are_rows(lines[start:stop], separator, len(fields))):
            raise InputError(
                f'In {options.file}, a quote (") on line {number} takes in the rows below it.',
                cure='Remove it or close it. Inside quotes, a quote is written twice: "5"" pipe".',
            )
        if len(fields) > 1 or (fields and fields[0].strip()):
            yield number, fields
        start = stop


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether lines that quotes join would be rows by themselves, as those of a note with line breaks would not."""
    split = (line.split(None if separator in SPACES else separator) for line in lines)
    return (
        sum(len(row) >= width and any(re.fullmatch(r"[-+.,eE\s]*\d[-+.,eE\d\s]*", x) for x in row) for row in split) > 1
    )
