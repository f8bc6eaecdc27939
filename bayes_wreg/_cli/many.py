"""`bayes-wreg fit --by`: a separate fit for each level of a column, written as CSV."""

from __future__ import annotations

import argparse
import sys

import pandas as pd

from bayes_wreg._cli.cells import harmless
from bayes_wreg._cli.messages import Messages
from bayes_wreg._errors import InputError, listed
from bayes_wreg._many import Fits

_OF_ONE_FIT = ("derive", "check", "json", "plot", "save")


def require_compatible(options: argparse.Namespace) -> None:
    """Refuse the options that suit only one fit."""
    for name in (name for name in _OF_ONE_FIT if options.by and getattr(options, name)):
        cure = "Leave it out, or fit that level's rows alone."
        raise InputError(f"--by writes one table of many fits, so it cannot take --{name}.", cure=cure)


def write(fits: Fits, messages: Messages) -> bool:
    """Print the summary as CSV. False if any level failed."""
    table = fits._table(0.95, messages.spell)
    labels = table.index.to_frame(index=False).astype(str).apply(harmless, decimal=".")
    names = harmless(pd.Series([*table.index.names, *table.columns], dtype=str), ".")
    results = table.reset_index(drop=True).assign(note=harmless(pd.Series(table["note"].to_numpy(), dtype=str), "."))
    pd.concat([labels, results], axis=1).to_csv(sys.stdout, header=list(names), index=False, lineterminator="\n")

    if fits.failed:
        messages.warnings.append(f"The fit failed for {listed(fits.failed)}. The column note says why.")
    return not fits.failed
