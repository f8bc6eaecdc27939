"""A description of what is shown, and its two renderings. Neither adds a word, so they cannot disagree."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from bayes_wreg._common import for_stdout

_WIDTH = 100
"""Sentences are wrapped at this many characters."""
_LONGEST_CELL = 60
"""A longer label loses its middle."""
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What would break a line, steer a terminal, reverse the text that follows, or fail to encode."""
_WHOLE_PART = re.compile(r"-?\d+")
_TABLE_STYLE = "width: auto; margin: 0 0 1em; white-space: nowrap; font-variant-numeric: tabular-nums"


class Column(NamedTuple):
    """A column of numbers is set to the right, and any other to the left."""

    header: str
    cells: Sequence[str]
    holds_numbers: bool = False


@dataclass(frozen=True)
class Printout:
    """From top to bottom: `alerts`, the `heading`, a table of `columns`, `notes`, and a `footer` in small print."""

    heading: str
    columns: Sequence[Column] = ()
    notes: Sequence[str] = ()
    footer: Sequence[str] = ()
    alerts: Sequence[str] = ()

    @property
    def _has_rows(self) -> bool:
        return any(column.cells for column in self.columns)

    def text(self) -> str:
        """For a terminal."""
        lines = [_wrapped(sentence) for sentence in (*self.alerts, self.heading)]
        if self._has_rows:
            lines += ["  ".join(row).rstrip() for row in zip(*map(_padded, self.columns), strict=True)]
        if self.notes or self.footer:
            lines += ["", *map(_wrapped, (*self.notes, *self.footer))]
        return "\n".join(lines)

    def html(self) -> str:
        """For a notebook. It sets no colour, and takes the page's style for a pandas table."""
        parts = [f"<p><strong>{_escaped(sentence)}</strong></p>" for sentence in (*self.alerts, self.heading)]
        if self._has_rows:
            parts.append(_html_table(self.columns))
        parts += [f"<p>{_escaped(note)}</p>" for note in self.notes]
        if self.footer:
            parts.append(f"<p><small>{'<br>'.join(map(_escaped, self.footer))}</small></p>")

        # These classes keep MathJax from reading the dollar signs in users' labels as formulas.
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"


def shortened(text: str, length: int) -> str:
    """`text`, without its middle if it is longer than `length`."""
    return text if len(text) <= length else f"{text[: length * 2 // 3]}...{text[3 - length // 3 :]}"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _wrapped(sentence: str) -> str:
    return textwrap.fill(for_stdout(_printable(sentence)), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _cells(column: Column) -> list[str]:
    """The header and then the cells, each on one line of a bearable length."""
    return [shortened(_printable(cell), _LONGEST_CELL) for cell in (column.header, *column.cells)]


def _padded(column: Column) -> list[str]:
    """The header and the cells, all of one width on the screen."""
    from rich.cells import cell_len

    texts = [for_stdout(cell) + " " * count for cell, count in zip(_cells(column), _spaces_after(column), strict=True)]
    width = max(map(cell_len, texts))
    spaces = [" " * (width - cell_len(text)) for text in texts]
    return [space + text if column.holds_numbers else text + space for space, text in zip(spaces, texts, strict=True)]


def _spaces_after(column: Column) -> list[int]:
    """For the header and each cell: the spaces after it that make the decimal points of a column of numbers line up."""
    numbers = column.cells if column.holds_numbers else ()
    tails = {number: len(number) - whole.end() for number in numbers if (whole := _WHOLE_PART.match(number))}
    longest = max(tails.values(), default=0)
    return [0, *(longest - tails.get(cell, longest) for cell in column.cells)]


def _escaped(text: str) -> str:
    return escape(_printable(text), quote=False)


def _html_cells(column: Column, is_first: bool) -> list[str]:
    """The header and the cells. Those of the first column head their rows, unless they are numbers."""
    side = "right" if column.holds_numbers else "left"
    tags = ["th", *["th" if is_first and not column.holds_numbers else "td"] * len(column.cells)]
    return [
        f'<{tag} style="text-align: {side}; padding: 0.25em {1 + count}ch 0.25em 1ch">{_escaped(cell)}</{tag}>'
        for tag, cell, count in zip(tags, _cells(column), _spaces_after(column), strict=True)
    ]


def _html_table(columns: Sequence[Column]) -> str:
    cells = (_html_cells(column, is_first=not position) for position, column in enumerate(columns))
    head, *rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
    lines = [f'<table class="dataframe" style="{_TABLE_STYLE}">', f"<thead>{head}</thead>", "<tbody>", *rows]
    return "\n".join([*lines, "</tbody>", "</table>"])
