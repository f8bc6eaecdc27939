"""Which labels are the same, and which are too alike to be taken as different unless the user declares them.

Labels are the same if they differ only by outer, doubled or zero-width spaces or by Unicode form, or are the same date
or time, or the same decimal in float32 and float64. They are alike if they differ only by case, a final full stop, a
variant character or rounding.
"""

from __future__ import annotations

import datetime
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Piece, Rows, listed
from bayes_wreg._numbers import foreign

MISSING_MARKS = frozenset(
    {"", ".", "NA", "na", "N/A", "N/a", "n/a", "N.A.", "n.a.", "#N/A", "#NA", "<NA>"}
    | {"NaN", "nan", "NAN", "NaT", "NULL", "Null", "null", r"\N"}
)
"""What programs and people write for a missing label. "Na" is sodium, and "None" is often a treatment."""

DECLARE = "make the column a pandas.Categorical or a polars.Enum"
"""How a user says that labels are meant as they are written."""

_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?")
_ZERO_WIDTH_SPACE = re.compile("[\u200b\u2060\ufeff]")
_SPACES = re.compile(" {2,}")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
"""Also soft hyphens, joiners and marks of direction, which some scripts need."""
_SURE_DIGITS = 14
"""A few steps of float64 arithmetic leave this many digits of a number as they should be."""


def tidy(label: Any) -> Any:
    """Text without outer spaces, and with an accent from macOS spelled as one from Windows is."""
    return unicodedata.normalize("NFC", label).strip() if isinstance(label, str) else label


def _as_decimal(label: float) -> float:
    """The decimal that a fraction stands for if it has been through float32, as 0.1 for 0.10000000149011612."""
    if label.is_integer() or float(np.float32(label)) != label:
        return label
    return float(str(np.float32(label)))


def identity(label: Any) -> Any:
    """What is equal for labels that are the same. A formula keeps its dates as text, so text may be a date too."""
    if isinstance(label, float):
        return _as_decimal(label)
    if isinstance(label, str):
        label = tidy(_SPACES.sub(" ", _ZERO_WIDTH_SPACE.sub("", label)))
    if isinstance(label, str | datetime.date) and _ISO_TIME.fullmatch(str(label)):
        with suppress(ValueError):  # A code such as 2020-45-01 is no date.
            return datetime.datetime.fromisoformat(str(label))
    return label


def likeness(label: Any) -> Any:
    """What is equal for labels that are alike."""
    if isinstance(label, str):
        words = unicodedata.normalize("NFKC", _INVISIBLE.sub("", label)).split()
        return " ".join(words).rstrip(".").casefold()
    if isinstance(label, float) and not label.is_integer():
        return float(f"{_as_decimal(label):.{_SURE_DIGITS}g}")
    return label


def respelled(labels: list[Any], known: Collection[Any] = ()) -> list[Any]:
    """Each label as the same one among `known` is spelled. Other labels that are the same get one tidy spelling.

    An exact match comes first, since a saved fit may hold "a" and "a " as two levels.
    """
    exact = set(known)
    if exact.issuperset(labels):
        return labels

    spellings = {identity(label): label for label in known}
    for time, label in list(spellings.items()):
        if isinstance(time, datetime.datetime):  # A date or time without a zone is in the zone of the fit.
            spellings.setdefault(time.replace(tzinfo=None), label)
    return [label if label in exact else spellings.setdefault(identity(label), tidy(label)) for label in labels]


def is_declared(column: Any) -> bool:
    """Whether a column's type says that its labels are meant: a Categorical, an Enum or an Arrow dictionary."""
    view = foreign(column, "X")
    if view is None:
        return str(getattr(column, "dtype", "")) == "category"
    return type(view.dtype).__name__ in ("Categorical", "Enum")


def require_unambiguous(
    labels: Iterable[Any],
    subject: Piece,
    *,
    known: Collection[Any] = (),
    rows_with: Callable[[list[Any]], Array] | None = None,
    declare: str = DECLARE,
    argument: str = "X",
) -> None:
    """Refuse a label that marks a missing value, and labels that are alike. Those in `known` are accepted already.

    `subject` names the labels' source in a message, and `rows_with` finds the rows that have any of some labels.
    """
    accepted = set(known)
    new_labels = [label for label in labels if label not in accepted]

    def where(culprits: list[Any]) -> tuple[Piece, ...]:
        return () if rows_with is None else (" in ", Rows(rows_with(culprits)))

    marks = [label for label in new_labels if label in MISSING_MARKS]
    if marks:
        fault = (f" has the label {listed(marks)}", *where(marks), ", which usually marks a missing value.")
        cure = f"If it is missing, put None in its place. If it is meant, {declare}."
        raise InputError(subject, *fault, cure=cure, argument=argument)

    first_spelling = {likeness(label): label for label in known}
    pairs = [(first_spelling.setdefault(likeness(label), label), label) for label in new_labels]
    pairs = [(first, label) for first, label in pairs if first != label]
    if not pairs:
        return

    is_text = isinstance(pairs[0][1], str)
    difference = "case, a full stop or a variant character" if is_text else "rounding"
    shown = "; ".join(f"{first!r} and {label!r}" for first, label in pairs[:5])
    culprits = [label for pair in pairs for label in pair]
    fault = (f" has labels that differ only by {difference}: {shown}", *where(culprits), ".")
    cure = f"If they are the same, {'spell them alike' if is_text else 'round them'}. If they differ, {declare}."
    raise InputError(subject, *fault, cure=cure, argument=argument)
