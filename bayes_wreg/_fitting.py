"""A fit from checked data: what `fit` and `update` share."""

from __future__ import annotations

from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Notices, mark_unsound
from bayes_wreg._infer import Options, infer
from bayes_wreg._problem import auto
from bayes_wreg._problem.bind import bind
from bayes_wreg._problem.description import Described
from bayes_wreg._problem.reml import with_flat_priors
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.goodness import warn_of_misfit
from bayes_wreg._results.model_checks import check_model
from bayes_wreg._solvers.plan import plan


def under_method(model: Described, options: Options) -> Described:
    """The model that this method fits."""
    return with_flat_priors(model) if options.method == "reml" else model


def fit_data(
    model: Described, data: Observations | Summaries, options: Options, notices: Notices, saw_data: bool = False
) -> tuple[Described, Fit]:
    """The model with `Auto()` resolved, and its fit.

    `notices` are being recorded for this fit. `saw_data` says that the priors came from an earlier `Auto()`.
    """
    resolved = auto.resolved(model, data)
    problem = bind(resolved, data)
    solver = plan(problem, options.form)
    for term in problem.terms:
        term.require_learnable(problem.rows, problem.coefficients.flat, not options.is_optimised)

    fit = Fit(resolved, solver, infer(solver, options), saw_data or resolved is not model, notices)
    for message in solver.rounding_faults(fit.central):
        mark_unsound(message)

    if not notices.failures:  # A verdict on the model would rest on numbers that are unsound.
        check_model(fit)
        warn_of_misfit(fit)
    return resolved, fit
