"""The model written plainly in PyMC, from the user's inputs alone.

`check` is worth only as much as this is independent, so nothing here comes from a solver.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._means.equation import Equation
from bayes_wreg._means.mean import Mean
from bayes_wreg._means.noisy_equation import NoisyEquation
from bayes_wreg._means.noisy_inputs import NoisyInputs
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.pymc._coefficients import coefficients
from bayes_wreg.pymc._compile import one_thread_at_a_time
from bayes_wreg.pymc._data import HeldRows
from bayes_wreg.pymc._equation import with_equation
from bayes_wreg.pymc._groups import effects, with_groups
from bayes_wreg.pymc._likelihoods import LIKELIHOODS
from bayes_wreg.pymc._noisy_inputs import with_equation_at_true_inputs, with_true_inputs
from bayes_wreg.pymc._process import with_process
from bayes_wreg.pymc._smooths import smooth_coefficients
from bayes_wreg.pymc._unknowns import empty_model, hyperparameters

_MEANS: dict[type, Callable[..., Any]] = {
    Mean: lambda mean, values, w, curve: curve,
    Equation: with_equation,
    NoisyInputs: with_true_inputs,
    NoisyEquation: with_equation_at_true_inputs,
}
"""What turns the offset plus Xw into each kind of mean."""
_TERMS: dict[type, Callable[..., Any]] = {Process: with_process, Groups: with_groups}


@one_thread_at_a_time()
def joint_model(problem: Problem, fixed: Values | None = None) -> pm.Model:
    """The joint model of the hyperparameters, `w`, each term's variables, and `y`. Values in `fixed` are held there."""
    fixed = fixed or {}
    data = problem.rows
    if problem.likelihood.has_exact_rows:
        fault = "PyMC cannot sample a curve through rows whose stated error is zero."
        raise InputError(fault, cure="State a small error, or check the fit with one.", argument="noise_sd")
    held = HeldRows(problem)
    with empty_model(data, data.design.n_shown) as model:
        values = hyperparameters(problem, fixed)
        curve = held.offset()
        w = None
        if data.design.n_shown:
            X = held.X()[:, : data.design.n_shown] if problem.mean.has_fixed_columns else None
            w = coefficients(problem, values, fixed)
            curve = curve if X is None else curve + pt.dot(X, w)
        if data.design.smooths:
            curve = curve + pt.dot(
                data.design.smooth_columns(data.inputs, data.rows), smooth_coefficients(problem, values)
            )
        values |= effects(problem, values)
        curve = _MEANS[type(problem.mean)](problem.mean, values, w, curve)
        for term in problem.terms:
            curve = _TERMS[type(term)](term, data, values, fixed, curve)
        values.setdefault(MEAN, curve)
        LIKELIHOODS[type(problem.likelihood)](held.likelihood(), values, curve, held.y(data.response))
    return model
