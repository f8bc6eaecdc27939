"""The curve taken apart, into the summands of its mean and of its terms."""

from __future__ import annotations

import numpy as np

from bayes_wreg._data.records import Observations
from bayes_wreg._problem.query import Query
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.printing.answers import Components, captioned, inputs_of


def components(fit: Fit, rows: Observations) -> dict[str, Distribution]:
    """The result of `Posterior.components`."""
    problem = fit.problem
    queries = dict(problem.mean.components(rows))
    no_columns = np.broadcast_to(0.0, rows.X.shape)
    for term in problem.terms:
        for name, inputs in term.components(rows).items():
            queries[f"{name} (term)" if name in queries else name] = Query(no_columns, {term.name: inputs})
    return Components(
        (name, captioned(Predictive(fit, query, rows), fit, f"Component {name}", inputs_of(rows)))
        for name, query in queries.items()
    )
