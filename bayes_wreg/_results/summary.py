"""The summary table of a posterior."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import probability
from bayes_wreg._results.diagnostics import row_names
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit


def summary(fit: Fit, parts: list[Distribution], prob: float) -> Any:
    """The result of `Posterior.summary`, with a row for each entry of each of `parts`."""
    import pandas as pd

    probability(prob)
    rows = [np.column_stack([part.mean.ravel(), part.sd.ravel(), part.interval(prob).reshape(-1, 2)]) for part in parts]
    index = row_names(fit)
    table = pd.DataFrame(np.vstack([np.empty((0, 4)), *rows]), index=index, columns=["mean", "sd", "lower", "upper"])
    table.attrs.update(n_rows=fit.problem.data.n_rows, n_dropped=fit.problem.data.n_missing)
    return table
