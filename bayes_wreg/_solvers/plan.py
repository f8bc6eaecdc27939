"""The one place that looks at a problem's structure, and chooses its solver."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import choice, require_memory
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._gaussian.dual import DualSolver
from bayes_wreg._gaussian.primal import PrimalSolver
from bayes_wreg._gaussian.sufficient import Cells, SummariesSolver
from bayes_wreg._likelihoods.censored import Limits
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._likelihoods.noisy_inputs import NoisyInputs
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._means.equation import Equation
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.given_slopes import TrueInputs
from bayes_wreg._solvers.gram import Batched
from bayes_wreg._solvers.narrowed import Narrowed, Narrowing
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.dense import KernelSolver
from bayes_wreg._structures.kalman import SeriesSolver, is_series
from bayes_wreg._structures.levels import GroupSolver, ReweightedGroups
from bayes_wreg._structures.limits import Completed
from bayes_wreg._structures.reweighted import Reweighted
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups

_FORM = Argument("form", 'form="dual"')


def plan(problem: Problem, form: str = "auto", *, pointwise: bool = False) -> Solver:
    """The solver for `problem`. Raises where `form` does not apply, or cannot fit in memory.

    With `pointwise`, every point is solved in that form itself, instead of in a reduced one.
    """
    choice(form, "form", ("auto", "primal", "dual"))
    if isinstance(problem.data, Summaries):
        if form == "dual":
            raise InputError(_FORM, " needs the rows, and summaries do not keep them.", cure='Use form="primal".')
        return _batched(problem, Batched) if problem.parameters else SummariesSolver(problem, Cells.of_groups(problem))
    match problem.terms:
        case (Process() as process,) if form != "primal" and is_series(problem, process):
            return SeriesSolver(problem, process)
        case (Process() as process,):
            return KernelSolver(problem, process, form)
        case (Groups() as groups,):
            return _grouped(problem, groups, form)
        case (Equation() as curve,):
            if form == "dual":
                raise InputError(_FORM, " does not apply to an equation with parameters.", cure='Use form="primal".')
            return EquationSolver(problem, curve)
    exact = _linear(problem, form)
    if isinstance(problem.likelihood, Limits):
        return _batched(problem, TrueInputs if isinstance(problem.likelihood, NoisyInputs) else Completed)
    if isinstance(problem.likelihood, Augmented):
        return _batched(problem, Reweighted)
    if pointwise or not problem.parameters:
        return exact
    if _is_wide(problem) and problem.coefficients.values.ndim == 1:
        narrowing = Narrowing(problem)
        narrow = (PrimalSolver if len(narrowing.problem.coefficients.mean) else DualSolver)(narrowing.problem)
        return Narrowed(exact, narrowing, _fastest(narrow))
    return _fastest(exact)


def _grouped(problem: Problem, groups: Groups, form: str) -> Solver:
    if form == "dual":
        raise InputError(
            _FORM, " does not apply to group terms, which are solved by blocks.", cure='Use form="primal".'
        )
    return (ReweightedGroups if isinstance(problem.likelihood, Augmented) else GroupSolver)(problem, groups)


def _is_wide(problem: Problem) -> bool:
    return len(problem.coefficients.mean) > max(2 * problem.data.n_rows, 100)


def _fastest(exact: Solver) -> Solver:
    """For a linear model with hyperparameters."""
    if _is_wide(exact.problem) or not isinstance(exact.problem.data.noise.covariance, Independent):
        return exact
    return _batched(exact.problem, Batched, exact if exact.form == "dual" else None)


def _batched(problem: Problem, kind: type[Batched], exact: Solver | None = None) -> Batched:
    cells = Cells.of_groups(problem) if problem.likelihood.noise._only_scale_varies else Cells.of_equals(problem)
    many = cells is not None and (isinstance(problem.data, Summaries) or problem.data.n_rows > 2000)
    primal = SummariesSolver(problem, cells) if cells is not None and many else PrimalSolver(problem)
    return kind(exact or primal, primal, cells)


def _linear(problem: Problem, form: str) -> Solver:
    """The primal or the dual."""
    n_rows, names, flat = problem.data.n_rows, problem.data.design.coef_names, problem.coefficients.flat
    sampled = isinstance(problem.likelihood, Augmented)
    if form == "primal" or (form == "auto" and (len(names) <= n_rows or flat.any() or sampled)):
        cure = 'Use form="dual", with a prior on every coefficient.' if n_rows < len(names) else "Use fewer columns."
        require_memory(6.0 * len(names) ** 2, f"The primal form with {len(names):,} coefficients", cure)
        return PrimalSolver(problem)
    if flat.any():
        raise InputError(
            _FORM,
            f" needs an invertible prior precision, but the prior is flat on {listed(np.array(names)[flat])}.",
            cure='Give them a prior, or use form="primal".',
        )
    if sampled:
        raise InputError(
            f"{problem.likelihood.title} is sampled in the primal form only.",
            cure='Use form="primal".',
            argument="form",
        )
    cure = f'Use form="primal", which solves a {len(names):,}×{len(names):,} system.'
    require_memory(6.0 * n_rows**2, f"The dual form with {n_rows:,} rows", cure)
    return DualSolver(problem)
