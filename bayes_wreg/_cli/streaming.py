"""Fitting Parquet from summaries of its pieces, in memory that does not grow with the rows.

`--learn scale` works in pieces too. Without `--reml` it reads the table twice: its prior takes the sd of y from all
the rows, and the size of the stated errors from an even sample of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._cli import parquet
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes, telling_rows
from bayes_wreg._cli.names import stated_errors
from bayes_wreg._data.formula import TableSource
from bayes_wreg._errors import quietly
from bayes_wreg._model import Model
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import Auto, HalfNormal
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import Progress


def fit(model: Model, source: parquet.Source, data: dict[str, Any], how: dict[str, Any], say: Messages) -> Posterior:
    """`data` holds the arguments of `summarize`, and `how` those of `fit`."""

    def pieces(description: str) -> Iterator[pd.DataFrame]:
        samples = []
        with Progress(description, None, source.n_rows) as bar:
            for piece in source.pieces():
                say.rows = piece.index
                samples.append(telling_rows(piece, source.uses))
                yield piece
                bar.advance(len(piece))
        sample = pd.concat(samples)
        say.rows = sample.index
        refuse_codes(sample, source.uses, source.options)

    if model.noise == Noise(scale=Auto()):
        prior = _scale_prior(str(model.formula), pieces("Sizing the prior"), data, 1 + source.n_rows // parquet.PIECE)
        model = replace(model, noise=Noise(scale=prior))
    return model.fit(reduce(add, (model.summarize(piece, **data) for piece in pieces("Rows"))), **how)


def _scale_prior(formula: str, pieces: Iterator[pd.DataFrame], data: dict[str, Any], step: int) -> HalfNormal:
    """What `Auto()` makes of every `step`-th row, with y stretched to its sd over all the rows."""
    argument = next((name for name in ("noise_sd", "noise_var", "noise_precision") if name in data), "noise_sd")
    given, moments, samples = data.get(argument, 1.0), [], []
    for piece in pieces:
        stated = stated_errors(piece, given)
        # The other rows count for nothing, or the second pass refuses them.
        if len(rows := np.flatnonzero(piece.notna().all(axis=1) & (stated > 0) & (stated < np.inf))):
            y: Any = TableSource(formula, piece, in_pieces=True).build(rows)[2]
            moments.append((len(y), y.mean(), y.var()))
            picked = np.union1d(np.arange(0, len(y), step), [y.argmin(), y.argmax()])
            samples.append((y[picked], stated[rows[picked]]))
    if not samples:
        return HalfNormal(1.0)
    (count, mean, variance), (y, stated) = np.transpose(moments), np.hstack(samples)
    sd = np.sqrt(np.average(variance + (mean - np.average(mean, weights=count)) ** 2, weights=count))
    sample: dict[str, Any] = {"X": np.ones(len(y)), "y": y * (sd / y.std() if np.ptp(y) else 1)}
    sample |= {argument: stated} if argument in data else {}
    with quietly():
        resolved: Any = Model(noise=Noise(scale=Auto())).fit(**sample, method="optimize").model.noise
    return resolved.scale
