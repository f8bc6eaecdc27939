"""The printout of the fits of many levels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from bayes_wreg._data.groupings import label_text
from bayes_wreg._errors import listed
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.printing.fit import interval_notes, subject, table_rows, transformed_response_notes
from bayes_wreg._results.printing.printout import Printout
from bayes_wreg._results.printing.rows import MOST_ROWS, Row, columns_of, notes_on

_LEVELS_AT_EACH_END = 2
_MOST_MESSAGES = 3
"""So many errors are given in full, and as many warnings. The summary holds them all."""


def _messages(kind: str, by: str, by_level: Mapping[Hashable, str]) -> list[str]:
    labels = list(by_level)
    notes = [f"{kind} for {by} {listed([label])}: {by_level[label]}" for label in labels[:_MOST_MESSAGES]]
    if others := labels[_MOST_MESSAGES:]:
        notes.append(f"{kind}s for {by} {listed(others)} are in summary(), under note.")
    return notes


def _shared_notes(fits: Sequence[Fit]) -> list[str]:
    """What each fit would say of its errors and its intervals, said once."""
    if not fits:
        return []
    intervals = interval_notes(fits[0])
    if len({fit.student_dof for fit in fits}) > 1:
        intervals = ["The intervals are Student's t, on the degrees of freedom of each fit."]
    return [*transformed_response_notes(fits[0]), *intervals]


def printout_of_fits(
    by: Sequence[str],
    fits: Mapping[Hashable, tuple[Fit, Sequence[Distribution]]],
    errors: Mapping[Hashable, str],
    warnings: Mapping[Hashable, str],
) -> Printout:
    """What printing `Fits` shows. Each level in `fits` has its fit, and the distributions that its summary lists."""

    def rows_of_levels(labels: Sequence[Hashable]) -> list[Row]:
        rows = []
        for label in labels:
            keys = tuple(map(label_text, label if isinstance(label, tuple) and len(by) > 1 else (label,)))
            for row in table_rows(*fits[label]):
                rows.append(row._replace(labels=keys + row.labels))
                keys = ("",) * len(by)  # A level is named on its first row.
        return rows

    labels = list(fits)
    n_rows = sum(part._size for _, parts in fits.values() for part in parts)
    n_left_out = len(labels) - 2 * _LEVELS_AT_EACH_END
    if n_rows > MOST_ROWS and n_left_out > 1:
        gap = Row(("...", *[""] * len(by)), remarks=(f"({n_left_out:,} more fits)",))
        rows = [*rows_of_levels(labels[:_LEVELS_AT_EACH_END]), gap, *rows_of_levels(labels[-_LEVELS_AT_EACH_END:])]
    else:
        rows = rows_of_levels(labels)

    heading = f"{len(fits):,} {'fit' if len(fits) == 1 else 'fits'}"
    if fits:
        heading += f" of {subject(fits[labels[0]][0])}"
    columns = " and ".join(map(str, by))
    heading += f", by {columns}"
    if errors:
        heading += f"; {len(errors):,} more failed"

    notes = [
        *notes_on(rows),
        *_shared_notes([fit for fit, _ in fits.values()]),
        *_messages("Error", columns, errors),
        *_messages("Warning", columns, warnings),
    ]
    return Printout(heading, columns_of(rows, [*map(str, by), ""]), notes)
