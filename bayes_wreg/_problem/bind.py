"""From a model's arguments to its parts. A new term or likelihood is chosen here, in one line."""

from __future__ import annotations

from dataclasses import replace

from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._likelihoods.censored import Censored, CensoredT
from bayes_wreg._likelihoods.likelihood import Augmented, Gaussian, Likelihood
from bayes_wreg._likelihoods.noisy_inputs import NoisyInputs
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._means.equation import Equation
from bayes_wreg._problem import auto
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg._terms.term import Term


def _terms(model: Description) -> list[type[Term]]:
    if model._learned and model._groupings:
        raise InputError("A group term cannot be used with learned parameters.", cure="Fix each at a number.")
    if model._learned:
        return [Equation]
    return [Process] if model.kernel is not None else [Groups] if model._groupings else []


def _likelihood(model: Description) -> type[Likelihood]:
    return Gaussian if model._noise.dof is None else StudentT


def _with_imperfections(model: Description, data: Observations | Summaries) -> type[Likelihood]:
    """The likelihood, given any limits or errors in x."""
    plain, limits, errors = _likelihood(model), data.noise.limits, data.noise.input_errors
    noisy = errors is not None and errors.sd.any()
    if not noisy and limits is None:
        return plain
    argument = Argument("input_sd" if noisy else "below" if limits is not None and limits.min() < 0 else "above")
    if others := [term.title for term in _terms(model)] + [plain.title] * int(noisy and plain is not Gaussian):
        raise InputError(f"{others[0]} cannot be combined with ", argument, ".", cure="Leave one of them out.")
    return NoisyInputs if noisy else Censored if plain is Gaussian else CensoredT


def bind(model: Description, data: Observations | Summaries) -> Problem:
    """The problem of a model without `Auto()`."""
    kind = _with_imperfections(model, data)
    terms = tuple(term.on(model, data) for term in _terms(model) if isinstance(data, Observations))
    likelihood = kind.on(model._noise, data, alone=not any(term.is_full_rank for term in terms))
    return Problem(data, model._layout(data.design).on(data), terms, likelihood)


def require_summable(model: Description) -> None:
    """Raise unless summaries hold all that this model needs."""
    if auto.has_auto((model._prior, model.kernel, replace(model._noise, scale=1.0))):
        raise InputError(
            "Auto() takes its scale from the rows, and summaries keep enough of them only for scale.",
            cure="State the prior, such as bw.HalfNormal(1).",
        )
    need_rows = [term.title for term in _terms(model)]
    if hasattr(model.basis, "_centers"):
        need_rows.append("A kernel")
    if issubclass(likelihood := _likelihood(model), Augmented):
        need_rows.append(likelihood.title)
    if not model._noise._only_scale_varies:
        need_rows.append("Learning extra_sd or scale_slope, or a scale beside an extra_sd,")
    if need_rows:
        raise InputError(
            f"{need_rows[0]} needs the rows, and summaries do not keep them.", cure="Fit all the rows in memory."
        )
