"""Choosing and running the method for the hyperparameters. The first rung that suits the problem is taken.

1. With no hyperparameter, the closed form is the posterior.
2. One or two are integrated by quadrature.
3. More are sampled from a proposal that is fitted by importance weights.
   Where the coefficients do not integrate out, as under relative noise, they are sampled with them.
4. Where the rows have unknowns of their own, the Gibbs sampler draws those too.
5. Where the third rung fails and a gradient can help, NUTS runs on the same density.

On request, PyMC's NUTS takes the place of them all. Each rung limits its work by a count of evaluations, and not by the
clock, so that a busy machine gets the same result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import FitError, InputError, listed, mark_unsound, quietly
from bayes_wreg._inference.direct_sampler import DirectSampler
from bayes_wreg._inference.gibbs.sampler import Gibbs
from bayes_wreg._inference.importance import sample
from bayes_wreg._inference.input_errors import WithSlopes
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.nuts import from_nuts_draws, nuts_fault, sample_by_nuts
from bayes_wreg._inference.quadrature import integrate
from bayes_wreg._inference.search.equation import EquationSearch, SearchByLevel
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.tails import Tails, measure_tails, orders_for_draws
from bayes_wreg._problem.propriety import require_integrable
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.solver import Solver

LEAST_DRAWS = 100
"""Shorter chains could not be diagnosed."""
_MOST_FOR_QUADRATURE = 2


@dataclass(frozen=True)
class NutsDraws:
    """The points (B, K), chain after chain; any Gaussian variables by name, each (B, size); and the divergences."""

    points: Array
    drawn: dict[str, Array]
    n_divergences: int


@dataclass(frozen=True)
class Run:
    """How to draw. `nuts` runs PyMC, where the rows are at hand, and starts an equation at the point `mode`."""

    draws: int
    chains: int
    rng: np.random.Generator
    progress: bool | None
    nuts: Callable[[Run], NutsDraws] | None
    mode: Array | None = None


def _search_for(solver: Solver) -> type[ModeSearch]:
    if not any(parameter.in_mean for parameter in solver.problem.parameters):
        return ModeSearch
    return EquationSearch if solver.problem.mean.has_plain_parameters else SearchByLevel


def learn(solver: Solver, method: str, run: Run) -> Learned:
    """`method` is "auto", "nuts" or "optimize"."""
    problem = solver.problem
    if problem.is_gaussian and not problem.parameters:
        return Learned()
    _require_method(solver, method, run)

    with Progress("Learning", run.progress) as progress:
        if method == "optimize":
            return _search_for(solver).estimate(solver, progress)
        search = _search_for(solver)(solver, progress)
        tails = _centred_tails(search)
        learned = _integrate(search, tails, method, replace(run, draws=max(run.draws, LEAST_DRAWS)))

        # Heavy tails, and poles of an equation, leave a posterior only the moments below some order.
        orders = tails.orders
        if learned.chains:
            orders = orders_for_draws(search.density, search.modes, tails, len(learned.weights))
        if learned.orders is not None:  # The sampler may know of further mass that its draws do not reach.
            orders = np.minimum(orders, learned.orders)
        tails = search.with_poles(tails, learned)
        learned = search.with_outskirts(learned)
    return replace(learned, orders=orders, probes=tails.probes, probe_orders=tails.probe_orders)


def _require_method(solver: Solver, method: str, run: Run) -> None:
    problem = solver.problem
    if method != "optimize":
        require_integrable(problem)
    elif not problem.is_gaussian:
        fault = f"{problem.non_gaussian_part} has no marginal density in closed form to optimize."
        raise InputError(fault, cure='Use method="auto".', argument="method")
    if method == "nuts" and run.nuts is None:
        fault = 'method="nuts" needs the rows, and summaries do not keep them.'
        raise InputError(fault, cure='Use method="auto".', argument="method")


def _centred_tails(search: ModeSearch) -> Tails:
    """To measure the tails moves the solver's centre, so it is put back."""
    tails = measure_tails(search.density, search.modes)
    search.density.centre_on(search.modes[0].u)
    return tails


def optimised(solver: Solver) -> Learned:
    """What `learn` gives under "optimize"."""
    with Progress("Refitting", None) as progress:
        return _search_for(solver).estimate(solver, progress)


def refitted(solver: Solver) -> Learned | None:
    """What `learn` would find under Gaussian noise, with its evidence; or None where it would fail or need NUTS."""
    require_integrable(solver.problem)
    rng = np.random.default_rng(0)
    with Progress("Refitting", None) as progress, quietly() as notices:
        try:
            search = _search_for(solver)(solver, progress)
        except FitError:
            return None
        rule = _quadrature(search, _centred_tails(search))
        if rule is None:
            learned, fault = _by_importance(search, Run(1000, 4, rng, None, None))
            is_sound = fault is None and search.modes[0].converged
        else:
            learned, is_cut_short = rule
            is_sound = not is_cut_short
    return learned if is_sound and not notices.failures else None


def log_integral(solver: Solver) -> float:
    """The `log_evidence` of `refitted`, or NaN."""
    learned = refitted(solver)
    return np.nan if learned is None else learned.log_evidence


def _quadrature(search: ModeSearch, tails: Tails) -> tuple[Learned, bool] | None:
    """The rule and whether it was cut short, if one applies."""
    if search.density.space.size > _MOST_FOR_QUADRATURE or search.density.has_jumps:
        return None
    return integrate(search.density, search.modes, tails)


def _integrate(search: ModeSearch, tails: Tails, method: str, run: Run) -> Learned:
    """Take the first rung that suits, and mark the fit as unsound if its result cannot be trusted."""
    density = search.density
    space = density.space
    run = replace(run, mode=space.natural(search.modes[0].u))
    if not density.solver.problem.is_gaussian:
        learned, fault = _with_row_unknowns(search, method, run)
    elif method == "nuts":
        assert run.nuts is not None
        nuts = run.nuts(run)
        learned, fault = from_nuts_draws(density, search.modes, nuts.points, nuts.n_divergences, run.chains, run.rng)
    elif (rule := _quadrature(search, tails)) is not None:
        learned, is_cut_short = rule
        if is_cut_short:
            _mark_cut_off(space.names)
        search.review(learned)
        return learned
    else:
        learned, fault = _by_importance(search, run)
        if fault is not None and search.gradient_can_help(learned):
            learned, fault = sample_by_nuts(density, search.modes, run.draws, run.chains, run.rng) or (learned, fault)

    if fault is None and density.solver.problem.is_gaussian and not search.modes[0].converged:
        widest = space.names[search.modes[0].sds.argmax()]
        fault = Fault("the search for the mode did not settle, so mass may lie where it cannot be computed", [widest])
    if fault is not None:
        _mark_untrusted(fault, search.unneeded_term(learned))
        return learned
    is_extreme = space.is_extreme(space.coordinates(learned.points)).any(axis=0)
    if is_extreme.any():
        _mark_cut_off(np.array(space.names)[is_extreme])
    search.review(learned)
    return learned


def _by_importance(search: ModeSearch, run: Run) -> tuple[Learned, Fault | None]:
    """Where the search could not cover the posterior the fit fails in any case, so its draws are not worked at."""
    centres, fault = search.centres(run.rng)
    learned, sampling_fault = sample(search.density, centres, run.draws, run.chains, run.rng, persists=fault is None)
    return learned, fault or sampling_fault


def _mark_untrusted(fault: Fault, unneeded_term: str | None) -> None:
    """Say where the trouble shows, and what to try."""
    where = f" The trouble is with {listed(fault.unknowns, 3)}." if fault.unknowns else ""
    message = f"The draws of this fit cannot be trusted: {fault.reason}.{where}"
    if unneeded_term is None:
        cure = "Give it a narrower prior, fix it at a value, or use more draws." if where else "Use more draws."
        mark_unsound(message, cure=cure)
        return
    mark_unsound(
        f"The data do not need {unneeded_term}, so they leave it free to be almost anything. {message}",
        cure='Leave that term out. To compare the two models, fit each with method="reml", and pass them to '
        'bw.compare({"with": larger, "without": smaller}).',
    )


def _mark_cut_off(names: Iterable[str]) -> None:
    mark_unsound(
        f"The posterior of {listed(names)} reaches values too extreme to compute, and is cut off there.",
        cure="Use a prior with lighter tails, such as bw.LogNormal or bw.Auto().",
    )


@np.errstate(all="ignore")
def _with_row_unknowns(search: ModeSearch, method: str, run: Run) -> tuple[Learned, Fault | None]:
    """Draws under limits, heavy tails, relative noise or errors in x, and any reason not to trust them."""
    density = search.density
    modes = search.modes
    problem = density.solver.problem
    at_mode = problem.given_parameters(problem.split(density.space.natural(modes[0].u)))
    problem.likelihood.require_bounded(at_mode.rows, problem.coefficients.flat)
    problem.mean.require_proper(problem.rows, problem.coefficients.flat)

    sampler: Gibbs | WithSlopes | DirectSampler
    if problem.is_conjugate:
        sampler = (Gibbs if problem.mean.has_exact_inputs else WithSlopes)(density, modes, run.draws * run.chains)
    else:
        sampler = DirectSampler(search, partial(type(search), progress=density.progress), run.draws * run.chains)
    if method != "nuts":
        return sampler.sample(run.draws, run.chains, run.rng)

    assert run.nuts is not None
    nuts = run.nuts(run)
    u = density.space.coordinates(density.relabelled(nuts.points))
    watched = np.hstack([u, *(nuts.drawn[latent.name] for latent in problem.latents)])
    names = [*density.space.names, *(name for latent in problem.latents for name in latent.entry_names)]
    fault = nuts_fault(watched.reshape(run.chains, run.draws, -1), names, nuts.n_divergences)
    learned, missed = sampler.from_draws(nuts.points, nuts.drawn, run.chains, run.rng)
    return learned, fault or missed
