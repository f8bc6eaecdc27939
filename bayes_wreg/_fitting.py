"""A fit from checked data: what `fit` and `update` share."""

from __future__ import annotations

from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import warn
from bayes_wreg._infer import Options, infer
from bayes_wreg._parts import auto
from bayes_wreg._parts.bind import bind
from bayes_wreg._parts.description import Described
from bayes_wreg._parts.doubts import warn_of_far_covariates
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.verdicts import warn_of_verdicts
from bayes_wreg._solvers.plan import plan


def fit_data(
    model: Described, data: Observations | Summaries, options: Options, saw_data: bool = False
) -> tuple[Described, Fit]:
    """The model with `Auto()` resolved, and its fit. `saw_data` says that the priors came from an earlier `Auto()`."""
    resolved = auto.resolved(model, data) if isinstance(data, Observations) else model
    problem = bind(resolved, data)
    solver = plan(problem, options.form)
    for term in problem.terms:
        term.require_learnable(problem.rows, problem.coefficients.flat, options.method != "optimize")
    fit = Fit(resolved, solver, infer(solver, options), saw_data or resolved is not model)
    for message in (doubts := solver.doubts(fit.central)):
        warn(message)
    if fit.learned.estimate is not None:
        for term in problem.terms:
            term.review(problem.split(fit.learned.estimate))
    if not doubts:  # A verdict would only repeat one, or rest on digits that are in doubt.
        warn_of_verdicts(fit)
    warn_of_far_covariates(problem)
    return resolved, fit
