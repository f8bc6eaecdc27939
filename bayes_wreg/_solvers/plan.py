"""The one place that looks at a problem's parts, and chooses its structure and its solver."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import choice, require_memory
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._means.equation import Equation
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.diagonal import DiagonalSolver
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.gram import GramSolver
from bayes_wreg._solvers.levels import LevelsSolver
from bayes_wreg._solvers.narrowed import Narrowed, Narrowing
from bayes_wreg._solvers.one_scale import OneScaleSolver, has_one_scale
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._solvers.summaries import Strata, SummariesSolver
from bayes_wreg._structures.by_level import ByLevel, lie_within
from bayes_wreg._structures.dense import DenseKernel
from bayes_wreg._structures.kalman import Series
from bayes_wreg._structures.kernel_matrices import require_kernel_memory
from bayes_wreg._structures.kernel_terms import split_kernel
from bayes_wreg._structures.levels import Levels
from bayes_wreg._structures.noise_only import DualForm, PrimalForm
from bayes_wreg._structures.structure import Structure
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.kernels import Kernel

MOST_DENSE = 1000
MOST_DENSE_LEARNED = 150
"""Up to so many rows of a series, the dense structure is done before Numba has loaded: once, and thousands of times."""
_MOST_LOW_RANK_WORK = 2e9
"""In rows times effects squared, beside a kernel. Thousands of such points already take a quarter of an hour."""
_FILTER_WORK = 200.0
_BLOCK_SPEED = 2.0
"""In units of one effect squared, a row costs the filter the first of these, and a block its size squared over this."""
_FEWEST_SUMMARISED = 2000
"""From so many rows on, even the exact solves go by the strata's summaries."""
_FEWEST_WIDE = 100
"""With fewer columns, the primal form is cheap however few the rows."""
_FORM = Argument("form", 'form="dual"')
_USE_PRIMAL = 'Use form="primal".'


def plan(problem: Problem, form: str = "auto", *, pointwise: bool = False) -> Solver:
    """The solver for `problem`. Raises where `form` does not apply, or cannot fit in memory.

    With `pointwise`, every point is solved in that form itself, instead of in a reduced one.
    """
    choice(form, "form", ("auto", "primal", "dual"))
    if isinstance(problem.data, Summaries):
        if form == "dual":
            raise InputError(_FORM, " needs the rows, and summaries do not keep them.", cure=_USE_PRIMAL)
        if problem.parameters and not has_one_scale(problem):
            return _diagonal(problem)
        summarised = SummariesSolver(problem, Strata.of_groups(problem))
        return OneScaleSolver(summarised) if problem.parameters else summarised

    structure = _structure(problem, form)
    if isinstance(problem.mean, Equation):
        return EquationSolver(problem, structure, problem.mean)
    if isinstance(structure, Levels):
        return LevelsSolver(problem, structure)
    if not problem.is_gaussian:
        return GramSolver(problem, structure) if problem.terms else _diagonal(problem)

    exact = Solver(problem, structure)
    if pointwise or not problem.parameters:
        return exact
    if problem.terms:
        return GramSolver(problem, structure)
    if has_one_scale(problem) and structure.form == "primal":
        return OneScaleSolver(exact)
    if _is_wide(problem) and problem.coefficients.values.ndim == 1:
        narrowing = Narrowing(problem)
        narrow_form = PrimalForm() if len(narrowing.problem.coefficients.mean) else DualForm()
        return Narrowed(exact, narrowing, _fastest(Solver(narrowing.problem, narrow_form)))
    return _fastest(exact)


# The structure.


def _structure(problem: Problem, form: str) -> Structure:
    groups = next((term for term in problem.terms if isinstance(term, Groups)), None)
    process = next((term for term in problem.terms if isinstance(term, Process)), None)
    if process is not None:
        return _with_kernel(problem, process, groups, form)
    if groups is None:
        return _noise_only(problem, form)
    if form == "dual":
        raise InputError(_FORM, " does not apply to group terms, which are solved by blocks.", cure=_USE_PRIMAL)
    return Levels(groups)


def _is_solved_once(problem: Problem) -> bool:
    return problem.is_gaussian and not problem.parameters


def _with_kernel(problem: Problem, process: Process, groups: Groups | None, form: str) -> Structure:
    data = problem.rows
    _, rest = split_kernel(process.kernel, process.fitted.shape)
    if rest is not None and form == "primal":
        fault = "This kernel has no short feature map, so it has no primal form."
        raise InputError(fault, cure='Use form="dual".', argument="form")

    is_long = data.n_rows > (MOST_DENSE if _is_solved_once(problem) else MOST_DENSE_LEARNED)
    structure: DenseKernel | None = None
    if rest is not None and is_long and _is_independent(problem):
        structure = _in_linear_time(problem, process, groups, rest)
    if structure is None:
        structure = DenseKernel(process, groups, process.fitted, "dual" if form == "auto" else form)
        if rest is not None:  # Each chain holds a few factors.
            require_kernel_memory(data.n_rows, 2.0 if problem.is_gaussian else 32.0)

    if structure.groups is not None:
        _require_few_effects(problem, structure.groups.n_effects)
    return structure


def _in_linear_time(problem: Problem, process: Process, groups: Groups | None, rest: Kernel) -> DenseKernel | None:
    """A block for each level or a filter, whichever does less work for a row; or None if neither suits the kernel."""
    by = rest._level_input()
    is_series = rest._series_input() is not None
    if by is None:
        return Series(process, groups, rest) if is_series else None

    codes = process.fitted[:, by].astype(np.intp)
    work_in_blocks = np.sum(np.bincount(codes) ** 3.0) / len(codes) / _BLOCK_SPEED
    spared_effects = groups.n_effects if groups is not None and lie_within(groups, codes) else 0
    if is_series and _FILTER_WORK + spared_effects**2 < work_in_blocks:
        return Series(process, groups, rest)
    return ByLevel(process, groups, by)


def _require_few_effects(problem: Problem, n_effects: int) -> None:
    """Beside a kernel the effects are dense columns: it ties all levels together, and so undoes their sparsity."""
    n_rows = problem.data.n_rows
    what = f"A kernel beside {n_effects:,} random effects on {n_rows:,} rows"
    cure = "Give the kernel that grouping as its by, write s(x) in place of the kernel, or use fewer levels."
    require_memory(6.0 * (n_rows + n_effects) * n_effects, what, cure)
    if not _is_solved_once(problem) and n_rows * n_effects**2 > _MOST_LOW_RANK_WORK:
        raise InputError(f"{what} would take too long to learn.", cure=cure, argument="kernel")


def _suits_dual(problem: Problem) -> bool:
    """Whether the dual applies and is the cheaper. Flat coefficients cost it a second system, and further solves."""
    if not problem.is_gaussian or not problem.mean.has_fixed_columns:
        return False
    n_flat = int(np.count_nonzero(problem.coefficients.flat))
    if n_flat:
        return _is_wide(problem) and n_flat <= problem.data.n_rows
    return len(problem.coefficients.mean) > problem.data.n_rows


def _noise_only(problem: Problem, form: str) -> Structure:
    """The primal or the dual."""
    n_rows = problem.data.n_rows
    names = problem.data.design.coef_names
    if form == "primal" or (form == "auto" and not _suits_dual(problem)):
        cure = 'Use form="dual", with a prior on the coefficients.' if n_rows < len(names) else "Use fewer columns."
        require_memory(6.0 * len(names) ** 2, f"The primal form with {len(names):,} coefficients", cure)
        return PrimalForm()

    if not problem.mean.has_fixed_columns:
        raise InputError(_FORM, " does not apply to an equation with parameters.", cure=_USE_PRIMAL)
    if not problem.is_gaussian:
        fault = f"{problem.non_gaussian_part} is sampled in the primal form only."
        raise InputError(fault, cure=_USE_PRIMAL, argument="form")
    cure = f'Use form="primal", which solves a {len(names):,}×{len(names):,} system.'
    require_memory(6.0 * n_rows**2, f"The dual form with {n_rows:,} rows", cure)
    return DualForm()


# The solver of a linear model with hyperparameters.


def _is_independent(problem: Problem) -> bool:
    return isinstance(problem.data.noise.covariance, Independent)


def _is_wide(problem: Problem) -> bool:
    return len(problem.coefficients.mean) > max(2 * problem.data.n_rows, _FEWEST_WIDE)


def _fastest(exact: Solver) -> Solver:
    if _is_wide(exact.problem) or not _is_independent(exact.problem):
        return exact
    return _diagonal(exact.problem, exact if exact.form == "dual" else None)


def _diagonal(problem: Problem, exact: Solver | None = None) -> DiagonalSolver:
    strata = Strata.of_groups(problem) if problem.likelihood.noise._only_scale_varies else Strata.of_equals(problem)
    primal = Solver(problem, PrimalForm())
    if strata is not None and (isinstance(problem.data, Summaries) or problem.data.n_rows > _FEWEST_SUMMARISED):
        primal = SummariesSolver(problem, strata)
    return DiagonalSolver(exact or primal, primal, strata)
