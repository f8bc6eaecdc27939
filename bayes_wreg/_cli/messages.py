"""Errors and warnings in the command line's terms: options in place of arguments, and the file's own row numbers."""

from __future__ import annotations

import re
import shlex
import sys
from typing import Any

from bayes_wreg._data.labels import DECLARE
from bayes_wreg._errors import Argument, FitError, FitWarning, InputError, Piece, Rows, listed

_FLAGS = {
    **{f"noise_{name}": f"--{name}" for name in ("sd", "var", "precision", "group")},
    **dict.fromkeys(("prior_precision", "prior_sd"), "--prior-precision"),
    "by": "--by",
    "expression": "--derive",
    "bounds": "--bounds",
    "new_levels": "--new-levels",
    "effects": "--no-effects",
    "integrate": "a fit without --reml",
    "parameters": "--range",
    "input_sd": "--input-sd",
    "error_corr": "--error-corr",
    **dict.fromkeys(("below", "above"), "--limits"),
    "missing": "--drop-missing",
    "extra_sd": "--learn extra-sd",
    "relative_sd": "--learn relative-sd",
    "scale": "--learn scale",
    "noise": "",  # Advice on the noise's prior, which no option sets.
}
"""The option that stands for each argument of the library."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a label cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _with_label_options(message: str) -> str:
    """`message` with the options that do for labels what a Categorical and None do in Python."""
    message = message.replace(DECLARE, "pass --as-written")
    label = re.search(r"has the label '(.*?)'", message)
    if label:
        return message.replace("put None in its place", f"pass --na {shlex.quote(label[1])} --drop-missing")
    return message


def _as_option(argument: Argument) -> str:
    """The option for an argument of the library, or the argument itself if it has none."""
    text = str(argument)
    unranged_parameters = re.findall(r"'(.*?)': bw.Uniform", text)
    if unranged_parameters:
        return " ".join(f"--range {name}=LO:HI" for name in unranged_parameters)
    if argument.name not in _FLAGS:
        return text
    remark = text.removeprefix(argument.name)  # Such as the column that the argument names.
    return _FLAGS[argument.name] + (remark if remark.startswith(" ") else "")


class Messages:
    """Collects the warnings of one run, and prints them or its error.

    Attributes:
        rows: The index of the table being read. It holds the file's own row numbers, and its name is a template such as
            "{} of the sheet" that says how they are counted.
    """

    def __init__(self) -> None:
        self.rows: Any = None
        self.warnings: list[str] = []

    def spell(self, piece: Piece) -> str:
        """One piece of a message, as a user of the command line knows it."""
        if isinstance(piece, Rows) and self.rows is not None:
            numbers = self.rows[piece.positions].to_numpy()
            noun = "row" if len(numbers) == 1 else "rows"
            return self.rows.name.format(f"{noun} {listed(numbers)}")
        if isinstance(piece, Argument):
            return _as_option(piece)
        return str(piece)

    def note(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Keep a warning, in place of `warnings.showwarning`. It is worded at once, since `rows` may change."""
        if isinstance(message, FitWarning):
            self.warnings.append(message._worded(self.spell))

    def tell(self, error: Exception | None = None) -> None:
        """Print the error, or without one the warnings."""
        if error is None:
            lines = [f"warning: {text}" for text in dict.fromkeys(self.warnings)]
        elif isinstance(error, InputError | FitError):
            lines = [f"error: {error._worded(self.spell)}"]
        else:
            lines = [f"error: {error}"]
        for line in lines:
            print(printable(f"bayes-wreg: {_with_label_options(line)}"), file=sys.stderr)
