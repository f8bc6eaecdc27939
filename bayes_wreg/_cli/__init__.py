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


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Its exit status is 0; 1 if a check did not pass; 2 for bad input; or 3 for a `FitError`."""
    try:
        options = parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # CSV is UTF-8 whatever the locale, as `fit` reads it. A terminal gets escapes for what it cannot show.
        sys.stdout.reconfigure(
            encoding="utf-8" if options.command in ("predict", "invert") else None, errors="backslashreplace"
        )
    messages = Messages()
    try:
        with warnings.catch_warnings(action="always", category=FitWarning):
            warnings.showwarning = messages.note
            passed = _run(options, messages)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError) as error:
        messages.tell(error)
        return 2
    except FitError as error:
        messages.tell(error)
        return 3
    except KeyboardInterrupt:
        return 130
    messages.tell()
    return 0 if passed else 1


def _run(options: argparse.Namespace, messages: Messages) -> bool:
    # Each command is imported only when it runs, so that --help answers at once.
    if options.command == "demo":
        from bayes_wreg import _demo

        return _demo.run(options.out)
    if options.sheet is not None and options.file.suffix.lower() not in WORKBOOKS:
        raise InputError(f"--sheet is for .xlsx files, and {options.file} is not one.", cure="Leave it out.")
    if options.command == "fit":
        from bayes_wreg._cli import fit

        return fit.run(options, messages)
    from bayes_wreg._cli import invert, predict

    (invert if options.command == "invert" else predict).run(options, messages)
    return True
