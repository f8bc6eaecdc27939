"""A fit from checked data: what `fit` and `update` share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Notices, mark_unsound, quietly
from bayes_wreg._infer import Options, infer
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.search.least_squares import least_squares_point, population_residuals, rough_fit
from bayes_wreg._priors.group_arguments import entry_for
from bayes_wreg._problem import auto
from bayes_wreg._problem.bind import bind
from bayes_wreg._problem.description import Described, Description
from bayes_wreg._problem.reml import with_flat_priors
from bayes_wreg._problem.scatter import FittedCurve
from bayes_wreg._progress import Progress
from bayes_wreg._results.conflicts import refuse_outgrown_priors
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.goodness import warn_of_misfit
from bayes_wreg._results.model_checks import check_model
from bayes_wreg._results.own_functions import require_independent_rows
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver

_FEW_SPARE_ROWS = 30
"""With more rows to spare than this, even a far too wide prior on the noise widens an interval by under 2%."""


def under_method(model: Described, options: Options) -> Described:
    """The model that this method fits."""
    return with_flat_priors(model) if options.method == "reml" else model


def without_auto(model: Described, data: Observations | Summaries) -> Described:
    """The model with each `Auto()` resolved.

    An equation is first fitted by least squares if it has few rows to spare, whose residuals then size the priors; or
    if it pools a coefficient, whose units its column then gives.
    """
    if not auto.has_auto(model):
        return model
    rough = auto.resolved(model, data)
    if data.design.has_fixed_columns or not isinstance(data, Observations):
        return rough

    pooled = {name: grouping for grouping, names in data.design.pooled.items() for name in names}
    sizes_effects = any(
        auto.has_auto(entry_for(model.group_sd, "group_sd", grouping))
        for name, grouping in pooled.items()
        if name not in model._learned
    )
    design: Any = data.design
    n_unknowns = design.n_shown + sum(slot.size for slot in design.parameter_slots if not slot.holds_effects)
    has_few_rows = 0 < data.n_rows - n_unknowns <= _FEW_SPARE_ROWS * max(1, len(data.noise.labels))
    sizes_noise = has_few_rows and auto.has_auto((model._noise.scale, model._noise.extra_sd))
    if not (sizes_noise or sizes_effects):
        return rough

    problem = bind(rough, data)
    problem.mean.require_learnable()
    solver = cast(EquationSolver, plan(problem, "auto"))
    with quietly(), Progress("Sizing the priors") as progress:  # The fit itself will report any fault.
        point = rough_fit(solver, progress) if pooled or not model._learned else least_squares_point(solver, progress)
    curve = (
        FittedCurve(data.rows, population_residuals(solver, point), n_unknowns) if data.n_rows > n_unknowns else None
    )
    return auto.resolved(model, data, curve, solver.equation.coefficient_sizes(problem.split(point)))


def fit_data(
    model: Described, data: Observations | Summaries, options: Options, notices: Notices
) -> tuple[Described, Fit]:
    """The model with `Auto()` resolved, and its fit. `notices` are being recorded for this fit."""
    model._require_prior_mean_counts(data.design)
    resolved = without_auto(model, data)
    as_written = None if resolved is model else model
    fit = Fit(resolved, *_solve(resolved, data, options), as_written is not None, notices, as_written)
    _review(fit)
    return resolved, fit


def refit(earlier: Fit, data: Observations | Summaries, options: Options, notices: Notices) -> Fit:
    """The fit of an earlier fit's model to more `data`, from all of which each `Auto()` is sized again.

    Summaries cannot size the prior on the coefficients, and a file before format 3 does not say which of its priors
    were `Auto()`. Those priors are kept, and the fit is refused if one of them holds it back.
    """
    written = under_method(earlier.as_written or earlier.model, options)
    keeps_all_priors = earlier.saw_data and earlier.as_written is None
    keeps_coefficient_prior = isinstance(data, Summaries) and auto.has_auto(written._prior)

    model = written
    if keeps_coefficient_prior:
        model = replace(written, **{str(written._spelling): earlier.model._prior})
    resolved = without_auto(model, data)

    as_written = written if auto.has_auto(written) else None
    saw_data = keeps_all_priors or as_written is not None
    fit = Fit(resolved, *_solve(resolved, data, options), saw_data, notices, as_written)
    if keeps_all_priors or keeps_coefficient_prior:
        refuse_outgrown_priors(fit, include_noise=keeps_all_priors)
    _review(fit)
    return fit


def _solve(model: Description, data: Observations | Summaries, options: Options) -> tuple[Solver, Learned]:
    """The solver for a model without `Auto()`, and the outcome of inference."""
    problem = bind(model, data)
    solver = plan(problem, options.form)
    problem.require_learnable(integrated=not options.is_optimised)
    return solver, infer(solver, options)


def _review(fit: Fit) -> None:
    """Mark a fit whose numbers are unsound, or else warn if its model may not suit the data."""
    for message in fit.solver.rounding_faults(fit.central):
        mark_unsound(message)

    require_independent_rows(fit)
    if not fit.notices.failures:  # A verdict on the model would rest on numbers that are unsound.
        check_model(fit)
        warn_of_misfit(fit)
