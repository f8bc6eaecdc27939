"""Fitting Parquet from summaries of its pieces, in memory that does not grow with the rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import pandas as pd

from bayes_wreg._cli import parquet
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes, representative_rows
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import Progress


def fit(
    model: Model,
    source: parquet.Source,
    data_arguments: dict[str, Any],
    fit_arguments: dict[str, Any],
    messages: Messages,
) -> Posterior:
    """Summarise each piece with `data_arguments`, add the summaries up, and fit their sum with `fit_arguments`."""
    with Progress("Reading rows", total=source.n_rows) as progress:
        pieces = _checked_pieces(source, messages, progress)
        summaries = reduce(add, (model.summarize(piece, **data_arguments) for piece in pieces))
    return model.fit(summaries, **fit_arguments)


def _checked_pieces(source: parquet.Source, messages: Messages, progress: Progress) -> Iterator[pd.DataFrame]:
    """Yield each piece. After the last, look for missing-value codes in a sample of them all."""
    samples = []
    for piece in source.pieces():
        messages.rows = piece.index
        samples.append(representative_rows(piece, source.uses))
        yield piece
        progress.advance(len(piece))

    sample = pd.concat(samples)
    messages.rows = sample.index
    refuse_codes(sample, source.uses, source.options)
