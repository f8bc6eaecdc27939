"""Fitting Parquet from summaries of its pieces, in memory that does not grow with the rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import pandas as pd

from bayes_wreg._cli import parquet
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes, telling_rows
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import Progress


def fit(model: Model, source: parquet.Source, data: dict[str, Any], how: dict[str, Any], say: Messages) -> Posterior:
    """`data` holds the arguments of `summarize`, and `how` those of `fit`."""

    def pieces() -> Iterator[pd.DataFrame]:
        samples = []
        with Progress("Rows", None, source.n_rows) as bar:
            for piece in source.pieces():
                say.rows = piece.index
                samples.append(telling_rows(piece, source.uses))
                yield piece
                bar.advance(len(piece))
        sample = pd.concat(samples)
        say.rows = sample.index
        refuse_codes(sample, source.uses, source.options)

    return model.fit(reduce(add, (model.summarize(piece, **data) for piece in pieces())), **how)
