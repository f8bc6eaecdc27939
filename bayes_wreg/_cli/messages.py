"""Telling the user: the library's messages in the command line's terms."""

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
    "expression": "--derive",
    "bounds": "--bounds",
    "new_levels": "--new-levels",
    "effects": "--no-effects",
    "integrate": "a fit without --reml",
    "parameters": "--range",
    "input_sd": "--input-sd",
    **dict.fromkeys(("below", "above"), "--limits"),
    "missing": "--drop-missing",
    "extra_sd": "--learn extra-sd",
    "scale": "--learn scale",
    "noise": "",  # Advice on the noise's prior, which no option sets.
}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a label cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _with_label_options(message: str) -> str:
    """`message` with the options that do for labels what a Categorical and None do in Python."""
    message = message.replace(DECLARE, "pass --as-written")
    if label := re.search(r"has the label '(.*?)'", message):
        return message.replace("put None in its place", f"pass --na {shlex.quote(label[1])} --drop-missing")
    return message


class Messages:
    """Words one run's errors and warnings.

    `rows` is the index of the table at hand: the file's own row numbers, named by a template that shows them.
    """

    def __init__(self) -> None:
        self.rows: Any = None
        self.warnings: list[str] = []

    def _spell(self, piece: Piece) -> str:
        if isinstance(piece, Rows) and self.rows is not None:
            numbers = self.rows[piece.positions].to_numpy()
            return self.rows.name.format(f"{'row' if len(numbers) == 1 else 'rows'} {listed(numbers)}")
        if isinstance(piece, Argument) and (names := re.findall(r"'(.*?)': bw.Uniform", str(piece))):
            return " ".join(f"--range {name}=LO:HI" for name in names)
        if isinstance(piece, Argument) and piece.name in _FLAGS:
            remark = str(piece).removeprefix(piece.name)  # Such as the column that the argument names.
            return _FLAGS[piece.name] + (remark if remark.startswith(" ") else "")
        return str(piece)

    def note(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Stands in for `warnings.showwarning`. The wording cannot wait, since `rows` may change."""
        if isinstance(message, FitWarning):
            self.warnings.append(message._worded(self._spell))

    def tell(self, error: Exception | None = None) -> None:
        """Print the error, or without one the warnings."""
        if error is None:
            lines = [f"warning: {text}" for text in dict.fromkeys(self.warnings)]
        else:
            lines = [f"error: {error._worded(self._spell) if isinstance(error, InputError | FitError) else error}"]
        for line in lines:
            print(printable(f"bayes-wreg: {_with_label_options(line)}"), file=sys.stderr)
