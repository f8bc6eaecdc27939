"""The model written plainly in PyMC, from the user's inputs alone.

`check` is worth only as much as this is independent, so nothing here comes from a solver.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._likelihoods.censored import Censored, CensoredT
from bayes_wreg._likelihoods.likelihood import Gaussian
from bayes_wreg._likelihoods.noisy_inputs import NoisyInputs
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.pymc._coefficients import coefficients
from bayes_wreg.pymc._curve import with_curve
from bayes_wreg.pymc._data import HeldRows
from bayes_wreg.pymc._groups import with_groups
from bayes_wreg.pymc._imperfect import censored, censored_student, noisy_inputs
from bayes_wreg.pymc._likelihoods import gaussian, student
from bayes_wreg.pymc._process import with_process
from bayes_wreg.pymc._unknowns import empty_model, hyperparameters

_BUILDERS: dict[type, Callable[..., Any]] = {
    Process: with_process,
    Groups: with_groups,
    Equation: with_curve,
    Gaussian: gaussian,
    StudentT: student,
    Censored: censored,
    CensoredT: censored_student,
    NoisyInputs: noisy_inputs,
}


def joint_model(problem: Problem, fixed: Values | None = None) -> pm.Model:
    """The joint model of the hyperparameters, `w`, each term's variables, and `y`. Values in `fixed` are held there."""
    fixed, data, held = fixed or {}, problem.rows, HeldRows(problem)
    with empty_model(data) as model:
        values = hyperparameters(problem, fixed)
        curve = held.offset()
        if data.design.coef_names:
            curve = curve + pt.dot(held.X(), coefficients(problem, values, fixed))
        for term in problem.terms:
            curve = _BUILDERS[type(term)](term, data, values, fixed, curve)
        _BUILDERS[type(problem.likelihood)](held.likelihood(), values, curve, held.y(data.response))
    return model
