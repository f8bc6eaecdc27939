"""The Gibbs sampler. Given its rows' unknowns, any model is linear and Gaussian, and is solved by its own solver.

One sweep, which advances all chains together, is:

1. the `moves` that suit the model, with the rows' unknowns integrated out;
2. those unknowns, given the curve: a multiplier for heavy tails, and a measurement behind each limit;
3. the hyperparameters given them, with the curve integrated out;
4. the curve.

A draw is kept as the Gaussian that step 4 draws from, so that every result is averaged over Gaussians, not points.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._errors import InputError
from bayes_wreg._inference.convergence import chain_fault
from bayes_wreg._inference.gibbs.behind_limits import JumpBehindLimits, MoveBehindLimits, Stretch
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.gibbs.mode_jump import MOST_ROWS, JumpBetweenModes
from bayes_wreg._inference.gibbs.moves import Jump, Move, MoveHyperparameters, MoveLevels, MoveNoise, RandomWalk, State
from bayes_wreg._inference.gibbs.unreached import (
    missed_mode,
    without_moments_behind_limits,
    without_moments_of_far_modes,
    without_unreached_sds,
)
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.proposal import Proposal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.trusted_rows import JointMode, find_joint_modes
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._solvers.conditional import ONE_DRAW, Conditioned

_WARM_UP = 400
_ADAPT_AFTER = (100, 250)
"""The sweeps after which the moves learn from the last two thirds of the warm-up so far."""
_THINNINGS = (2, 12)
_THINNINGS_BEHIND_LIMITS = (2, 7)
_LATENT_THINNINGS = (1, 2, 6)
"""The sweeps for each draw: at first, and then each time that proves too few. A sweep does more where an equation
has limits, and more still with latent terms."""
_MOST_RUNS = 32
"""Where several states cost hardly more than one, the chains are joined from up to so many shorter runs."""
_STARTING_MASS = 16.0
"""Chains start only in modes whose log mass is within this of the heaviest's. A lighter one may set a variance, but no
chain belongs there, and its noise may be too small to compute with."""
_STARTING_MASS_BESIDE_TERMS = 3.0
"""The same beside a latent term, where a chain may never leave its mode."""
_FEW_SPARE_ROWS = 10
"""With more measured rows than this beyond the coefficients, they hold the curve and the noise without the limits."""
_WATCHED_ROWS = 5
"""The rows whose curve varies most are diagnosed too, where it is more than the hyperparameters and w."""


def _too_unequal() -> InputError:
    return InputError(
        "In sampling, the rows' precisions became too unequal for float64.",
        cure="Remove any row that holds a "
        "missing-value code, use a larger dof, or keep a learned noise from zero with a prior such as bw.LogNormal.",
    )


@dataclass(frozen=True)
class _Sweep:
    """The state that a sweep ends in, and the Gaussians from which its curves were drawn."""

    state: State
    completed: Completed
    conditioned: Conditioned


class Gibbs:
    """`face_value_modes` are those of `density`, which takes the rows at face value. `count` draws will be kept."""

    def __init__(self, density: Marginal, face_value_modes: list[Mode], count: int) -> None:
        self.density = density
        self.space = density.space
        self.problem = density.solver.problem

        model = density.solver.conditional(self.space.natural(face_value_modes[0].u))
        what = f"{self.problem.non_gaussian_part} on {self.problem.data.n_rows:,} rows"
        require_memory(2.0 * count * model.record_size, what, "Use fewer draws, rows or columns.")
        self.search = find_joint_modes(Joint(density, model), face_value_modes)
        self.joint = self.search.joint
        self.modes = self.search.modes
        if not self.modes:
            raise _too_unequal()

        self.model = self.joint.model
        if not self.model.is_explicit:
            self.modes = self._modes_within(_STARTING_MASS_BESIDE_TERMS)
        is_small = self.model.is_cheap and self.problem.data.n_rows <= MOST_ROWS
        can_jump = is_small and self.space.size and self.problem.mean.has_exact_inputs
        self.mode_jump = JumpBetweenModes(self.joint, self.search.modes) if can_jump else None
        self.moves = self._moves()
        self.move_hyperparameters = self._hyperparameter_move()

    def _modes_within(self, log_ratio: float) -> list[JointMode]:
        return [mode for mode in self.modes if mode.log_mass >= self.modes[0].log_mass - log_ratio]

    # The moves that suit the model.

    @property
    def _has_equation_and_limits(self) -> bool:
        return len(self.problem.likelihood.limited) > 0 and self.problem.mean.has_plain_parameters

    @property
    def _is_held_by_limits(self) -> bool:
        """Whether the curve is linear, and its measured rows are too few to hold it by themselves."""
        n_limits = len(self.problem.likelihood.limited)
        n_spare = self.problem.data.n_rows - n_limits - len(self.problem.coefficients.mean)
        return n_limits > 0 and n_spare <= _FEW_SPARE_ROWS and self.problem.is_linear and self.model.is_explicit

    def _moves(self) -> list[Move]:
        """In this order: the levels need the latest draw's effects, and the last move leaves w behind."""
        likelihood = self.problem.likelihood
        has_limits = len(likelihood.limited) > 0
        moves: list[Move] = []
        if not self.model.is_explicit:
            moves.append(MoveLevels(self.joint))
        elif len(self.modes) > 1 or has_limits:
            is_skewed = has_limits or not self.problem.mean.has_fixed_columns
            moves.append(Jump(self.joint, self._joint_proposal(), adapts=is_skewed))
        if self.mode_jump is not None:
            moves.append(self.mode_jump)
        if self._is_held_by_limits and self.space.of_noise.any():
            moves.append(Stretch(self.joint))
        if likelihood.parameters:
            entries = np.flatnonzero(self.joint.of_likelihood)
            moves.append(MoveNoise(self.joint, RandomWalk(entries, self.modes[0].root_of(entries))))
        if self._has_equation_and_limits:
            moves.append(JumpBehindLimits(self.joint, self.modes[0]))
        if has_limits:
            moves.append(MoveBehindLimits(self.joint))
        return moves

    def _hyperparameter_move(self) -> MoveHyperparameters | None:
        """The size of the noise is among them where the curve can take the noise's place, and so holds it fast."""
        of_likelihood = self.joint.of_likelihood
        is_moved = ~of_likelihood if self.model.is_explicit else ~of_likelihood | self.space.of_noise
        entries = np.flatnonzero(is_moved)
        if not len(entries):
            return None
        centres = np.array([mode.u[entries] for mode in self.modes])
        roots = np.array([mode.root_of(entries) for mode in self.modes])
        proposal = Proposal.of(np.array([mode.log_mass for mode in self.modes]), centres, roots)
        return MoveHyperparameters(self.joint, RandomWalk(entries, roots[0]), proposal, self._across_aliases())

    def _across_aliases(self) -> Proposal | None:
        """A proposal for all but the likelihood's entries, where an equation has several modes or a jump."""
        search = self.search.given_rows
        if search is None or (len(search.modes) == 1 and not search.density.has_jumps):
            return None
        centres, _ = search.centres(np.random.default_rng(0))
        return Proposal.at_modes(centres)

    def _joint_proposal(self) -> Proposal:
        """Of u and w together, around each mode."""
        centres = np.array([np.r_[mode.u, mode.coordinates] for mode in self.modes])
        others = np.arange(centres.shape[1] - len(self.modes[0].location))
        roots = np.array([block_diag(mode.root_of(others), mode.location_root) for mode in self.modes])
        return Proposal.of(np.array([mode.log_mass for mode in self.modes]), centres, roots)

    # Sweeps.

    def _draw_curves(
        self, u: Array, completed: Completed, conditioned: Conditioned, rng: np.random.Generator
    ) -> _Sweep:
        drawn = conditioned.draw(ONE_DRAW, rng)
        return _Sweep(State(u, drawn.coordinates[0], drawn.residuals[0], drawn.local_terms), completed, conditioned)

    def _sweep(self, state: State, rng: np.random.Generator) -> _Sweep:
        for move in self.moves:
            state = move(state, rng)
        completed = self.joint.completed(state.u, state.residuals, rng)
        posteriors = self.model.given(completed)
        u = state.u if self.move_hyperparameters is None else self.move_hyperparameters(state.u, posteriors, rng)
        self.density.progress.advance()
        return self._draw_curves(u, completed, posteriors(self.space.natural(u)), rng)

    def _start(self, n_chains: int, rng: np.random.Generator) -> State:
        """The chains start in different modes, so that R-hat shows a failure to move between them."""
        likely = self._modes_within(_STARTING_MASS)
        modes = [likely[chain % len(likely)] for chain in range(n_chains)]
        u = np.array([mode.u for mode in modes])
        completed = self.joint.completed(u, np.array([mode.residuals for mode in modes]), None)
        return self._draw_curves(u, completed, self.model.given(completed)(self.space.natural(u)), rng).state

    def _warm_up(self, state: State, rng: np.random.Generator) -> tuple[State, Array]:
        """The last state, and the rows that are worth watching."""
        moves: list[Any] = [*self.moves, *filter(None, [self.move_hyperparameters])]
        history = []
        sums = np.zeros((2, self.problem.data.n_rows))
        for sweep in range(1, _WARM_UP + 1):
            state = self._sweep(state, rng).state
            history.append(State(state.u, state.coordinates, np.empty(0)))
            if sweep in _ADAPT_AFTER:
                if not np.isfinite(state.residuals).all():
                    raise _too_unequal()
                for move in moves:
                    move.adapt([*history[sweep // 3 : -1], state], rng)
            if sweep > _ADAPT_AFTER[-1]:
                sums += [state.residuals.mean(axis=0), (state.residuals**2).mean(axis=0)]
        for move in moves:
            move.is_tuning = False

        mean, mean_square = sums / (_WARM_UP - _ADAPT_AFTER[-1])
        n_watched = 0 if self.model.is_explicit else _WATCHED_ROWS
        return state, np.argsort(mean**2 - mean_square)[:n_watched]

    @property
    def _thinnings(self) -> tuple[int, ...]:
        if not self.model.is_explicit:
            return _LATENT_THINNINGS
        return _THINNINGS_BEHIND_LIMITS if self._has_equation_and_limits else _THINNINGS

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, Fault | None]:
        """Draws, and why they cannot be trusted if thinning did not mend that."""
        runs = math.gcd(draws, max(1, _MOST_RUNS // chains)) if self.model.is_cheap else 1
        state, watched_rows = self._warm_up(self._start(chains * runs, rng), rng)
        for thinning in self._thinnings:
            kept = _Kept(self, chains * runs, draws // runs)
            for draw in range(draws // runs):
                for _ in range(thinning):
                    sweep = self._sweep(state, rng)
                    state = sweep.state
                kept.put((slice(None), draw), sweep, watched=state.residuals[:, watched_rows])
            watched = np.concatenate([kept.arrays[name] for name in ("u", "w", "watched")], axis=2)
            fault = chain_fault(watched, self._watched_names(kept.arrays["w"].shape[2], watched_rows))
            if fault is None:
                break
        learned, missed = kept.learned("gibbs", chains, rng)
        return learned, fault or missed

    def _watched_names(self, n_coordinates: int, rows: Array) -> list[str]:
        """The coordinates of w may mix the coefficients, so they are blamed together."""
        curves = [f"the curve at row {row}" for row in self.problem.rows.rows[rows]]
        return [*self.space.names, *["the coefficients"] * n_coordinates, *curves]

    def from_draws(
        self, points: Array, drawn: dict[str, Array], chains: int, rng: np.random.Generator
    ) -> tuple[Learned, Fault | None]:
        """Gaussians for PyMC's draws of the hyperparameters and of its variables; and any mode that they miss."""
        data = self.problem.rows
        u = self.space.coordinates(self.density.relabelled(points))
        kept = _Kept(self, 1, len(u))
        for part in slices(len(u), 2**16 // data.n_rows if self.density.solver.batched else 4):
            curve = self.problem.curve(points[part], {name: array[part] for name, array in drawn.items()}, data)
            completed = self.joint.completed(u[part], data.response - curve, rng)
            conditioned = self.model.given(completed)(self.space.natural(u[part]))
            kept.put((0, part), self._draw_curves(u[part], completed, conditioned, rng))
        return kept.learned("nuts", chains, rng)


class _Kept:
    """What is kept of the draws, as arrays whose first axes are the run and the draw."""

    def __init__(self, sampler: Gibbs, n_runs: int, n_draws: int) -> None:
        self.sampler = sampler
        self.shape = (n_runs, n_draws)
        self.arrays: dict[str, Array] = {}
        self.total_weight = np.zeros(sampler.problem.data.n_rows)

    def put(self, where: tuple[int | slice, int | slice], sweep: _Sweep, **further: Array) -> None:
        state = sweep.state
        record = self.sampler.model.record(sweep.conditioned, sweep.completed, state.coordinates)
        for name, array in {**record, **further, "u": state.u, "w": state.coordinates}.items():
            if name not in self.arrays:
                self.arrays[name] = np.empty((*self.shape, *array.shape[1:]), array.dtype)
            self.arrays[name][where] = array

        problem = self.sampler.problem
        shifts = sweep.completed.shifts
        residuals = state.residuals if shifts is None else state.residuals + shifts
        values = problem.split(self.sampler.space.natural(state.u))
        self.total_weight += problem.likelihood.row_weights(values, residuals).sum(axis=0)

    def learned(self, method: str, chains: int, rng: np.random.Generator) -> tuple[Learned, Fault | None]:
        """The posterior, and any mode that it lacks."""
        sampler = self.sampler
        count = math.prod(self.shape)
        records = {name: array.reshape(count, *array.shape[2:]) for name, array in self.arrays.items()}
        records.pop("watched", None)
        u = records.pop("u")
        states = np.hstack([u, records.pop("w")])
        points = sampler.space.natural(u)

        fields = sampler.model.kept(points, records, rng)
        is_finite = all(np.isfinite(array).all() for array in (states, self.total_weight, *fields.values()))
        if not (is_finite and np.all(fields.get("multipliers", 1.0) > 0)):
            raise _too_unequal()

        centre = sampler.space.natural(sampler.modes[0].u)
        learned = Learned(method, points, np.full(count, 1 / count), centre, chains, **fields)
        learned = replace(learned, row_weight=self.total_weight / count)
        if not sampler.model.is_explicit:
            coordinates = states[:, u.shape[1] :]
            learned = without_moments_of_far_modes(learned, sampler.space, sampler.search.modes, coordinates)
            fault = None
        else:
            learned = without_unreached_sds(learned, sampler.joint, sampler.modes, states)
            fault = missed_mode(sampler.modes, states)
        if sampler.mode_jump is not None and sampler.mode_jump.far is not None:
            learned = sampler.mode_jump.far.beside(learned)
        return without_moments_behind_limits(learned, sampler.problem, sampler.space), fault
