"""The `bayes-wreg` command. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from bayes_wreg._cli.arguments import WORKBOOKS, parser
from bayes_wreg._cli.messages import Messages
from bayes_wreg._errors import FitError, FitWarning, InputError

_SUCCESS = 0
_CHECK_NOT_PASSED = 1
_BAD_INPUT = 2
_FIT_FAILED = 3
_INTERRUPTED = 130
"""The status that shells give a program that Ctrl-C stopped."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Its exit status is 0; 1 if a check or a level failed; 2 for bad input; or 3 for a `FitError`."""
    try:
        options = parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    _set_output_encoding(options)

    messages = Messages()
    try:
        with warnings.catch_warnings(action="always", category=FitWarning):
            warnings.showwarning = messages.note
            passed = _run(options, messages)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SUCCESS
    except (InputError, OSError) as error:
        messages.tell(error)
        return _BAD_INPUT
    except FitError as error:
        messages.tell(error)
        return _FIT_FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED

    messages.tell()
    return _SUCCESS if passed else _CHECK_NOT_PASSED


def _set_output_encoding(options: argparse.Namespace) -> None:
    """Write CSV as UTF-8 whatever the locale, as `fit` reads it. A terminal gets escapes for what it cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        writes_csv = options.command in ("predict", "invert") or bool(getattr(options, "by", None))
        sys.stdout.reconfigure(encoding="utf-8" if writes_csv else None, errors="backslashreplace")


def _run(options: argparse.Namespace, messages: Messages) -> bool:
    """Run one command, and return False if a check or a level failed. Importing it here keeps --help quick."""
    if options.command == "demo":
        from bayes_wreg import _demo

        return _demo.run(options.out)
    if options.sheet is not None and options.file.suffix.lower() not in WORKBOOKS:
        raise InputError(f"--sheet is for .xlsx files, and {options.file} is not one.", cure="Leave it out.")
    if options.command == "fit":
        from bayes_wreg._cli import fit

        return fit.run(options, messages)
    from bayes_wreg._cli import invert, predict

    if options.command == "invert":
        invert.run(options, messages)
    else:
        predict.run(options, messages)
    return True
