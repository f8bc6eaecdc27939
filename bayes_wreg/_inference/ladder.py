"""Choosing and running the method for the hyperparameters.

Modes are sought from the data's scale, the priors' bulk, scattered starts, and scans of each value, with the other sds
at the mode and at their priors' bulk. Sds that can explain the same scatter are traded against each other. Periods are
screened by a periodogram as far as the prior has mass and the inputs tell them apart; a search cut short is a
`FitError` that gives its range. Student-t modes are sought from many choices of which rows to trust, "none" included,
and the chains jump between them.

For a linear model with diagonal noise, all components are solved in batches. Where only a scale per group or the
prior is learned, or the rows have at most 64 distinct combinations of error, group and covariates, the rows are
summarised once and N no longer matters. Far more columns than rows are first turned to the N directions that the rows
see. Kernels and full noise matrices take one solve per component. There, and for `loo` and the other per-row results,
draws are thinned evenly to about 1,000.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed, mark_unsound, quietly
from bayes_wreg._inference.gibbs import Gibbs
from bayes_wreg._inference.group_gibbs import GroupGibbs
from bayes_wreg._inference.importance import chain_fault, evidence_from_draws, sample
from bayes_wreg._inference.input_errors import SlopeSampler
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.limit_gibbs import LimitGibbs
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.quadrature import integrate
from bayes_wreg._inference.search.equation import EquationSearch
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.random_effects import RandomEffectsSearch
from bayes_wreg._inference.tails import Tails, measure_tails, orders_for_draws
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._problem.propriety import require_integrable
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.given_slopes import TrueInputs
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.levels import GroupSolver
from bayes_wreg._structures.limits import Completed
from bayes_wreg._structures.reweighted import Reweighted

LEAST_DRAWS = 100
"""Shorter chains could not be diagnosed."""
_SURVEYS: dict[type, type[ModeSearch]] = {EquationSolver: EquationSearch, GroupSolver: RandomEffectsSearch}
_SAMPLERS: dict[type, Any] = {Reweighted: Gibbs, Completed: LimitGibbs, TrueInputs: SlopeSampler}


@dataclass(frozen=True)
class Run:
    """How to draw.

    `nuts` runs PyMC, where the rows are at hand, and draws w too if its last argument says so. It returns the points
    (B, K), chain after chain; any draws of w; and the number of divergences. `mode` is the best point.
    """

    draws: int
    chains: int
    rng: np.random.Generator
    progress: bool | None
    nuts: Callable[[Run, bool], tuple[Array, Array | None, int]] | None
    mode: Array | None = None


def learn(solver: Solver, method: str, run: Run) -> Learned:
    """`method` is "auto", "nuts" or "optimize"."""
    problem = solver.problem
    if not problem.parameters and not isinstance(problem.likelihood, Augmented):
        return Learned()
    if method != "optimize":
        require_integrable(problem)
    elif isinstance(problem.likelihood, Augmented):
        fault = f"{problem.likelihood.title} has no marginal density in closed form to optimize."
        raise InputError(fault, cure='Use method="auto".', argument="method")
    if method == "nuts" and run.nuts is None:
        raise InputError(
            'method="nuts" needs the rows, and summaries do not keep them.',
            cure='Use method="auto".',
            argument="method",
        )
    kind = _SURVEYS.get(type(solver), ModeSearch)
    with Progress("Learning", run.progress) as progress:
        if method == "optimize":
            return kind.estimate(solver, progress)
        survey = kind(solver, progress)
        density, modes = survey.density, survey.modes
        tails = measure_tails(density, modes)
        density.centre_on(modes[0].u)
        learned = _integrate(survey, tails, method, replace(run, draws=max(run.draws, LEAST_DRAWS)))
        survey.review(learned)
        orders = orders_for_draws(density, modes, tails, len(learned.weights)) if learned.chains else tails.orders
        if learned.orders is not None:  # The sampler may know of further mass that its draws do not reach.
            orders = np.minimum(orders, learned.orders)
        tails = survey.with_poles(tails, learned)
    return replace(learned, orders=orders, probes=tails.probes, probe_orders=tails.probe_orders)


def optimised(solver: Solver) -> Learned:
    """What `learn` gives under "optimize"."""
    with Progress("Refitting", None) as progress:
        return _SURVEYS.get(type(solver), ModeSearch).estimate(solver, progress)


def log_integral(solver: Solver) -> float:
    """The `log_evidence` that `learn` would find under Gaussian noise, or NaN where it would fail or need NUTS."""
    require_integrable(solver.problem)
    with Progress("Refitting", None) as progress, quietly() as notices:
        survey, rng = _SURVEYS.get(type(solver), ModeSearch)(solver, progress), np.random.default_rng(0)
        density, modes = survey.density, survey.modes
        tails = measure_tails(density, modes)
        density.centre_on(modes[0].u)
        rule = integrate(density, modes, tails) if density.space.size <= 2 else None
        learned, fault = rule or sample(density, survey.centres(rng), 1000, 4, rng)
    return np.nan if fault or notices.failures or not (rule or modes[0].converged) else learned.log_evidence


def _integrate(survey: ModeSearch, tails: Tails, method: str, run: Run) -> Learned:
    density, modes = survey.density, survey.modes
    if isinstance(density.solver.problem.likelihood, Augmented):
        learned, fault = _with_row_unknowns(density, modes[0], method, run)
    elif method == "nuts":
        learned, fault = _nuts(density, modes, run)
    elif density.space.size <= 2 and (rule := integrate(density, modes, tails)) is not None:
        learned, is_cut_short = rule
        if is_cut_short:
            _mark_cut_off(density.space.names)
        return learned
    else:
        learned, fault = sample(density, survey.centres(run.rng), run.draws, run.chains, run.rng)
        if fault is not None and run.nuts is not None and density.solver.suits_nuts:
            learned, fault = _nuts(density, modes, run)
    if fault is None and not modes[0].converged:
        fault = "the search for the mode did not settle, so mass may lie where it cannot be computed"
    if fault is not None:
        cure = "Use more draws, or more informative priors."
        mark_unsound(f"The draws of this fit cannot be trusted: {fault}.", cure=cure)
    elif (extreme := density.space.is_extreme(density.space.coordinates(learned.points)).any(axis=0)).any():
        _mark_cut_off(np.array(density.space.names)[extreme])
    return learned


def _mark_cut_off(names: Iterable[str]) -> None:
    mark_unsound(
        f"The posterior of {listed(names)} reaches values too extreme to compute, and is cut off there.",
        cure="Use a prior with lighter tails, such as bw.LogNormal or bw.Auto().",
    )


def _run_nuts(density: Marginal, run: Run, with_w: bool) -> tuple[Array, Array, Any, str | None]:
    """The points, their coordinates, any draws of w, and why they cannot be trusted."""
    assert run.nuts is not None
    points, w, divergences = run.nuts(run, with_w)
    u = density.space.coordinates(points := density.relabelled(points))
    watched = (u if w is None else np.hstack([u, w])).reshape(run.chains, run.draws, -1)
    return points, u, w, f"NUTS had {divergences} divergences" if divergences else chain_fault(watched)


def _with_row_unknowns(density: Marginal, mode: Mode, method: str, run: Run) -> tuple[Learned, str | None]:
    with np.errstate(all="ignore"):
        gibbs = _SAMPLERS.get(type(density.solver), GroupGibbs)(density, mode, run.draws * run.chains)
        if method != "nuts" and (own := gibbs.sample(run.draws, run.chains, run.rng)) is not None:
            return own
        _, u, w, fault = _run_nuts(density, run, True)
        learned, missed = gibbs.from_draws(u, w, run.chains, run.rng)
    return learned, fault or missed


def _nuts(density: Marginal, modes: list[Mode], run: Run) -> tuple[Learned, str | None]:
    problem, space = density.solver.problem, density.space
    points, u, _, fault = _run_nuts(density, replace(run, mode=space.natural(modes[0].u)), False)
    heaviest = max(mode.log_mass for mode in modes)
    if any(mode.log_mass > heaviest - 4 and mode.distance(u).min() > 2 + np.sqrt(space.size) for mode in modes):
        fault = "the posterior has a second mode that NUTS never visited"
    learned = Learned("nuts", points, np.full(len(u), 1 / len(u)), space.natural(modes[0].u), run.chains)
    if not problem.coefficients.flat.any() and all(prior._proper for prior in space.priors):
        learned = replace(learned, **evidence_from_draws(density, u, run.rng))
    return learned, fault
