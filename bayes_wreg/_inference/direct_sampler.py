"""Sampling a `DirectDensity`: from a fit at face value to a stand-in, from that to the modes, and then to draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import Array, require_memory
from bayes_wreg._errors import InputError, Rows, quietly
from bayes_wreg._inference.direct import POPULATION_MEAN, SCORES, DirectDensity
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.importance import sample
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.proposal import Proposal
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import Mode, Start, modes_from, without_negligible
from bayes_wreg._inference.search.trusted_rows import find_joint_modes
from bayes_wreg._likelihoods.likelihood import MEAN, Completed
from bayes_wreg._means.noisy_equation import Grid
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver

MOST_SCORES = 100
"""Coefficients and effects. Beyond this many, independent proposals seldom succeed, and take minutes to fail."""
_STAND_INS = 2
"""Each is made from the best fit of the one before."""
_MOST_CLIMBS = 8
_MOST_UNCLIMBED = 200
_STEP_IN_SDS = 0.01
_CHECKED_POINTS = 48
_MOST_GRID_ERROR = 0.03
"""The sd, over the posterior, of the change in the log density that a finer grid over the true inputs may make."""
_ZERO = 1e-12
"""A mean with this share of the largest is zero but for rounding."""


class DirectSampler:
    """`search` is that of the problem at face value, and `search_of` makes one of the same kind for another solver."""

    def __init__(self, search: ModeSearch, search_of: Callable[[Solver], ModeSearch], count: int) -> None:
        problem = self.problem = search.density.solver.problem
        _require_few_unknowns(problem, count)

        rows = Completed(np.ones(problem.data.n_rows))
        best = search.modes[0].u
        with quietly():  # The searches are of other models.
            for _ in range(_STAND_INS):
                search = search_of(plan(self._stand_in(search, best, rows)))
                starts, rows = self._starts(search)
                best = starts[0][0]
        self.search = search
        self.starts = starts
        self.density = DirectDensity(problem, search.density, rows)

    def _stand_in(self, search: ModeSearch, u: Array, rows: Completed) -> Problem:
        """The problem in which each row's variance is as at the fit of a search at the coordinates u."""
        problem = self.problem
        solver = search.density.solver
        point = search.density.space.natural(u)
        solution = solver.solve_rows(point, None if problem.likelihood.is_normal else rows)
        curve = solution.mean(solver.problem.query(problem.rows)) + problem.rows.offset
        _require_noise(problem, curve)

        mean: Any = problem.mean
        # The readings keep the variance from vanishing where the curve happens to cross zero.
        size = np.sqrt((curve**2 + problem.rows.response**2) / 2)
        if mean.has_exact_inputs:
            return replace(problem, likelihood=problem.likelihood.with_plugged_in(size))

        values = solver.problem.split(point[None])
        added = mean.variance_from_inputs(values, solution.mean(COEFFICIENTS)[None])
        likelihood: Any = problem.likelihood
        return replace(problem, mean=mean.at_face_value, likelihood=likelihood.inner.with_plugged_in(size, added))

    def _starts(self, search: ModeSearch) -> tuple[list[tuple[Array, Array, Array | None]], Completed]:
        """Modes of a stand-in: u, a root of its covariance, and any residuals; and the rows as at the heaviest."""
        density = search.density
        if self.problem.likelihood.is_normal:
            return [(mode.u, mode.root, None) for mode in search.modes], Completed(np.ones(self.problem.data.n_rows))

        joint = Joint(density, density.solver.conditional(density.space.natural(search.modes[0].u)))
        modes = find_joint_modes(joint, search.modes).modes
        if not modes:
            raise InputError(
                "The rows' precisions became too unequal for float64.", cure="Remove any missing-value code."
            )
        rows = joint.completed(modes[0].u[None], modes[0].residuals[None], None)[0]
        return [(mode.u, mode.axes, mode.residuals) for mode in modes], rows

    def _start(self, u: Array, root: Array, residuals: Array | None) -> Start:
        density = self.density
        n_further = density.space.size - len(u)
        whole_u = np.r_[u, np.zeros(n_further)]
        if residuals is not None:
            whole_u[len(whole_u) - density.n_scores :] = density.scores_near(whole_u, residuals)
        further_sds = np.where(density.space.positive[len(u) :], (2 * self.problem.data.n_rows) ** -0.5, 1.0)
        return Start(whole_u, block_diag(root, np.diag(further_sds)) if len(u) else np.diag(further_sds))

    def _modes(self, rng: np.random.Generator) -> list[Mode]:
        """The best starts are climbed. The stand-in's other Gaussians are moved as far as the first was."""
        density = self.density
        starts = [self._start(*start) for start in self.starts[:_MOST_CLIMBS]]
        first: Any = starts[0]
        density.steps = _STEP_IN_SDS / np.linalg.norm(np.linalg.inv(first.root), axis=0)
        if self.search.density.has_jumps:  # A staircase cannot be climbed.
            modes = [Mode(first.u, density(first.u[None])[0], first.root, converged=True)]
        else:
            modes = modes_from(density, starts)
        if not modes:
            raise InputError("The posterior cannot be computed near the best fit.", cure="Narrow the ranges.")

        nearest = min(modes, key=lambda mode: mode.distance(first.u))
        size = self.search.density.space.size
        gaussians = self.search.centres(rng)[0] if self.problem.likelihood.is_normal else []
        for gaussian in gaussians[min(len(starts), len(self.search.modes)) :][:_MOST_UNCLIMBED]:
            start: Any = self._start(gaussian.u, gaussian.root, None)
            u = start.u + nearest.u - first.u
            root = block_diag(gaussian.root, np.linalg.cholesky(nearest.root[size:] @ nearest.root[size:].T))
            modes.append(Mode(u, density(u[None])[0], root, converged=True))
        modes = [mode for mode in modes if np.isfinite(mode.log_density)]
        return without_negligible(sorted(modes, key=lambda mode: -mode.log_density))

    def _is_grid_fine(self, modes: list[Mode], rng: np.random.Generator) -> bool:
        """Whether the next finer grid over the true inputs gives the same posterior."""
        density = self.density
        u, log_weights = Proposal.at_modes(modes).weigh(density, _CHECKED_POINTS, rng)
        u = u[np.argsort(-log_weights)[: _CHECKED_POINTS // 2]]
        coarse = density(u)
        density.fineness += 1
        changes = density(u) - coarse
        density.fineness -= 1
        return bool(np.nanstd(changes) < _MOST_GRID_ERROR)

    def _modes_on_fine_grid(self, rng: np.random.Generator) -> tuple[list[Mode], Fault | None]:
        density = self.density
        mean: Any = self.problem.mean
        modes = self._modes(rng)
        while not mean.has_exact_inputs and not self._is_grid_fine(modes, rng):
            if not Grid(len(mean.population.names), density.fineness + 2).is_affordable:
                reason = "the curve bends too much within the errors of its inputs, or some row lies too far from it"
                return modes, Fault(reason, list(mean.population.names))
            density.fineness += 1
            modes = self._modes(rng)
        return modes, None

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, Fault | None]:
        """Draws, and why they cannot be trusted, if they cannot."""
        density = self.density
        modes, grid_fault = self._modes_on_fine_grid(rng)
        drawn, fault = sample(density, modes, draws, chains, rng, persists=grid_fault is None)
        if fault is not None:
            names = ["the coefficients" if name.startswith(SCORES) else name for name in fault.unknowns]
            fault = Fault(fault.reason, list(dict.fromkeys(names)))

        def own(whole: Array | None) -> Any:
            """The entries that are the problem's own hyperparameters."""
            return None if whole is None else self.problem.join(density.whole.split(whole), whole.shape[:-1])

        learned = replace(drawn, **density.kept(drawn.points), centre=own(drawn.centre), orders=own(drawn.orders))
        return replace(
            learned, outskirts=own(drawn.outskirts), weighted_sds=own(drawn.weighted_sds), log_evidence=np.nan
        ), grid_fault or fault

    def from_draws(
        self, points: Array, drawn: dict[str, Array], chains: int, rng: np.random.Generator
    ) -> tuple[Learned, None]:
        """As `Gibbs.from_draws`."""
        problem = self.problem
        density = self.density
        count = len(points)
        further = {SCORES: np.zeros((count, density.n_scores)), POPULATION_MEAN: drawn.get("input_mean")}
        whole = density.whole.join(problem.split(points) | further, (count,))
        residuals = problem.rows.response - problem.curve(points, drawn, problem.rows)
        fields = density.kept(whole, (problem.whole_w(drawn, count), residuals))
        centre = np.median(points, axis=0)
        return Learned("nuts", weights=np.full(count, 1 / count), centre=centre, chains=chains, **fields), None


def _require_few_unknowns(problem: Problem, count: int) -> None:
    n_scores = len(problem.coefficients.mean) + sum(term.n_effects for term in problem.terms)  # type: ignore[attr-defined]
    what = f"{problem.non_gaussian_part} on {n_scores:,} coefficients and effects"
    if n_scores > MOST_SCORES:
        cure = "Fit fewer levels at a time."
        if problem.likelihood.follows_mean:
            cure += " For noise that grows with the mean, a response of log(y) has no such limit."
        raise InputError(f"{what} is beyond the limit of {MOST_SCORES}.", cure=cure)
    require_memory(
        3.0 * count * (problem.data.n_rows if problem.terms else (n_scores + 1) ** 2), what, "Use fewer draws."
    )


def _require_noise(problem: Problem, curve: Array) -> None:
    """Refuse rows that have no noise at all, since theirs is only relative and their mean or their reading is zero."""
    likelihood = problem.likelihood
    data = problem.rows
    if not likelihood.follows_mean:
        return
    typical = {p.name: p.values(np.zeros(p.size)).reshape(p.shape) for p in likelihood.parameters}
    is_only_relative = likelihood.variance({**typical, MEAN: np.zeros(data.n_rows)}) == 0
    is_zero = np.minimum(np.abs(curve), np.abs(data.response)) <= _ZERO * np.abs(data.response).max()
    if (is_only_relative & is_zero).any():
        raise InputError(
            "The noise is only relative, but the mean or the reading is zero in ",
            Rows(data.rows[is_only_relative & is_zero]),
            ", which would then have no error at all.",
            cure="Add a floor, as with bw.Noise(relative_sd=bw.Auto(), extra_sd=bw.Auto()), or leave those rows out.",
            argument="relative_sd",
        )
