"""From a model's arguments to its parts. A new mean, term or likelihood is chosen here, in one line."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import EPS
from bayes_wreg._data.imperfect import INPUT_SD
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._likelihoods import student_t
from bayes_wreg._likelihoods.censored import Censored
from bayes_wreg._likelihoods.likelihood import Likelihood, require_independent
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._likelihoods.over_inputs import OverInputs
from bayes_wreg._likelihoods.sizes import size_parameters
from bayes_wreg._means.equation import Equation
from bayes_wreg._means.mean import LINEAR, Mean
from bayes_wreg._means.noisy_equation import NoisyEquation
from bayes_wreg._means.noisy_inputs import NoisyInputs
from bayes_wreg._priors.parameter import or_one
from bayes_wreg._problem import auto
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg._terms.term import Term


def bind(model: Description, data: Observations | Summaries) -> Problem:
    """The problem of a model without `Auto()`."""
    if isinstance(data, Summaries):
        return Problem(data, model._layout(data.design).on(data), (), _likelihood(model, data, ()))
    mean = _mean(model, data)
    terms = tuple(kind.on(model, data) for kind in _term_kinds(model))
    likelihood = _likelihood(model, data, terms)
    if isinstance(mean, NoisyEquation):
        likelihood = OverInputs.around(likelihood)
    if isinstance(mean, Equation):
        return Problem(data, mean.prior.on(data), terms, likelihood, mean, mean.pools, mean.pooled_sds)
    return Problem(data, model._layout(data.design).on(data), terms, likelihood, mean)


def _mean(model: Description, data: Observations) -> Mean:
    equation = None if data.design.has_fixed_columns else Equation.on(model, data)
    errors = data.noise.input_errors
    if errors is None or not errors.sd.any():
        return equation or LINEAR
    for kind in _term_kinds(model):
        raise InputError(f"{kind.title} cannot be combined with ", INPUT_SD, ".", cure="Leave one of them out.")
    if equation is not None:
        return NoisyEquation.around(equation, model._noise)
    if model._noise.relative_sd != 0:
        cure = "Write the model as an equation, such as 'y = a + b * x'."
        raise InputError("In a formula, relative_sd cannot be combined with ", INPUT_SD, ".", cure=cure)
    return NoisyInputs.on(data, model._noise)


def _term_kinds(model: Description) -> list[type[Term]]:
    """A process comes last, since its variable in a trace holds the whole curve."""
    kinds: list[type[Term]] = []
    if model._has_group_terms:
        kinds.append(Groups)
    if model.kernel is not None:
        kinds.append(Process)
    return kinds


def _likelihood(model: Description, data: Observations | Summaries, terms: tuple[Term, ...]) -> Likelihood:
    noise = model._noise
    sizes = size_parameters(noise, data, alone=not any(term.is_full_rank for term in terms))
    inner: Likelihood = (
        Normal(noise, data.noise, sizes) if noise.dof is None else student_t.StudentT.on(noise, data.noise, sizes)
    )
    if terms and not noise._adds_variance and isinstance(data, Observations):
        inner = _with_exact_rows(inner, data, terms[-1])
    if inner.follows_mean and isinstance(data, Observations):
        require_independent(inner.title, data.noise)
        if any(term.is_full_rank for term in terms):
            cure = "Use a spline in place of the kernel, or fit log(y)."
            raise InputError(f"{inner.title} cannot be combined with a kernel.", cure=cure, argument="relative_sd")
        readings = np.abs(data.response)
        inner = inner.with_plugged_in(np.maximum(readings, readings.min(where=readings > 0, initial=readings.max())))
    return Censored.wrapping(inner)


def _with_exact_rows(likelihood: Likelihood, data: Observations, process: Term) -> Likelihood:
    """Give any rows with no error a variance that is lost in rounding beside a kernel's, so that it has an inverse."""
    if not isinstance(process, Process) or not (is_exact := data.noise.row_variance == 0).any():
        return likelihood
    if likelihood.allows_outliers or data.noise.limits is not None:
        fault = ", which Student-t noise and limits cannot take."
        raise InputError("The stated error is zero in ", Rows(data.rows[is_exact]), fault, cure="State their errors.")
    process.require_invertible(is_exact, data.rows)
    return likelihood.with_plugged_in(0.0, is_exact * EPS * or_one(np.diff(np.sort(data.y)).mean()) ** 2)


def _beyond_linear(model: Description) -> list[str]:
    """The titles of the parts that make the curve more than a design matrix times w."""
    equation = [Equation.title] if model._has_varying_columns else []
    return equation + [kind.title for kind in _term_kinds(model)]


def require_summable(model: Description) -> None:
    """Raise unless summaries hold all that this model needs."""
    for name in model._smooth_keys:
        raise InputError(f"{name} needs the rows, and summaries do not keep them.", cure="Fit all the rows in memory.")
    if auto.has_auto((model._prior, model.kernel, replace(model._noise, scale=1.0))):
        raise InputError(
            "Auto() takes its scale from the rows, and summaries keep enough of them only for scale.",
            cure="State the prior, such as bw.HalfNormal(1).",
        )
    need_rows = _beyond_linear(model)
    if hasattr(model.basis, "_centers"):
        need_rows.append(Process.title)
    if model.functions:
        need_rows.append("A function of your own")
    if model._noise.dof is not None:
        need_rows.append(student_t.TITLE)
    if model._noise.relative_sd != 0:
        need_rows.append("Noise(relative_sd=…)")
    if not model._noise._only_scale_varies:
        need_rows.append("Learning extra_sd or scale_slope, or a scale beside an extra_sd,")
    if need_rows:
        raise InputError(
            f"{need_rows[0]} needs the rows, and summaries do not keep them.", cure="Fit all the rows in memory."
        )
