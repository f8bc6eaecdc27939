"""Gibbs sampling where each row has an unknown of its own, with all chains moving together.

One sweep draws the likelihood's parameters given w with the rows' unknowns integrated out, then those unknowns, then
the prior's parameters given them with w integrated out, then w. Where several modes matter, it also proposes a jump.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.frame import draw_coordinates
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.importance import Proposal, chain_fault, log_sum_exp
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.trusted_rows import Basin, find_basins, log_density, log_joint, unreached_variance
from bayes_wreg._inference.tails import FOR_DRAWS
from bayes_wreg._structures.reweighted import Reweighted

_WARM_UP = 600


def _too_unequal() -> InputError:
    return InputError(
        "In sampling, the rows' precisions became too unequal for float64.",
        cure="Remove any row that holds a "
        "missing-value code, use a larger dof, or keep a learned noise from zero with a prior such as bw.LogNormal.",
    )


class _Walker:
    """Random-walk Metropolis on some entries, which tunes its step during the warm-up."""

    def __init__(self, entries: Array, widths: Array) -> None:
        self.entries = np.flatnonzero(entries)
        self.root = np.diag(widths[self.entries])
        self.stride = 1.0
        self.history: list[Array] = []

    def move(self, u: Array, density: Callable[[Array], Array], rng: np.random.Generator, tune: bool) -> Array:
        size = len(self.entries)
        if not size:
            return u
        current = density(u)
        for _ in range(size + 1):
            trial = u.copy()
            trial[:, self.entries] += self.stride * rng.standard_normal((len(u), size)) @ self.root.T
            found = density(trial)
            accepted = found + rng.exponential(size=len(u)) > current
            u, current = np.where(accepted[:, None], trial, u), np.where(accepted, found, current)
            if tune:
                self.stride *= np.exp(0.1 * (accepted.mean() - 0.3))
        if tune:
            self.history.append(u[:, self.entries])
            if len(self.history) in (150, 350):
                recent = np.concatenate(self.history[len(self.history) // 3 :])
                self.root = np.linalg.cholesky(np.cov(recent.T) + 1e-3 * self.stride**2 * self.root @ self.root.T)
                self.stride = 2 / np.sqrt(size)
        return u


class Gibbs:
    """Turns draws into components. `mode` is the Gaussian fit's, and `count` the number of draws to be kept."""

    thinnings = (2, 12)
    """The sweeps per draw, at first and then if that proves too few."""

    def __init__(self, density: Marginal, mode: Mode, count: int) -> None:
        self.space, self.progress = density.space, density.progress
        solver, problem = density.solver, density.solver.problem
        assert isinstance(solver, Reweighted)
        size = len(problem.coefficients.mean)
        what = f"{problem.likelihood.title} with {size:,} coefficients"
        require_memory(2.0 * count * (size + 1) ** 2, what, "Use fewer draws or columns.")
        self.on_noise = np.array([each in problem.likelihood.parameters for each in self.space.owners], dtype=bool)
        self.widths = np.linalg.norm(mode.root, axis=1).clip(max=1)
        self.model, self.basins = find_basins(solver.conditionals(self.space.natural(mode.u)), self.space, mode.u)
        if not self.basins:
            raise _too_unequal()

    def _learned(self, method: str, u: Array, factors: Array, row_weight: Array, chains: int) -> Learned:
        if not np.isfinite(factors).all():
            raise _too_unequal()
        natural, uniform = self.space.natural, np.full(len(u), 1 / len(u))
        parts = {"frame": self.model.frame.matrix, "factors": factors, "row_weight": row_weight}
        return Learned(method, natural(u), uniform, natural(self.basins[0].u), chains, **parts)  # type: ignore[arg-type]

    @staticmethod
    def _visits(basin: Basin, coordinates: Array) -> int:
        """How many draws lie within a mode."""
        return int(np.sum(squares((coordinates - basin.coordinates) @ basin.lower) <= 9 + 3 * len(basin.lower)))

    def _missed(self, coordinates: Array) -> str | None:
        """A fault, if the draws lack a mode that holds some of the mass."""
        for basin in self.basins:
            share = np.exp(basin.log_mass - self.basins[0].log_mass)
            if share > 0.05 and not self._visits(basin, coordinates):
                return "the chains never visited a mode in which other rows are the outliers"
        return None

    def _has_rare_far_mode(self, coordinates: Array) -> bool:
        """However light a mode is, it may lie far enough away to set an sd, and be too rare to be drawn."""
        for basin in self.basins[1:]:
            share = np.exp(basin.log_mass - self.basins[0].log_mass)
            variance = share * (basin.coordinates - coordinates.mean(axis=0)) ** 2
            if self._visits(basin, coordinates) < 10 and (variance > 0.04 * coordinates.var(axis=0)).any():
                return True
        return False

    def _has_unreached_tails(self, u: Array) -> bool:
        """Many rows make light tails, and what a lone row identifies is known to have that row's."""
        model = self.model
        if model.data.rows.size > 100 or model.likelihood.moment_order(model.problem.split(self.space.natural(u))) > 2:
            return False
        return model.leverage().max() < 1 - 1e-9 and unreached_variance(model, self.space, self.basins[0], u) > 0.15

    def _without_unreached_sds(self, learned: Learned, u: Array, coordinates: Array) -> Learned:
        """The draws still give intervals where an sd rests on mass that they do not reach. That sd is then NaN."""
        if self._has_rare_far_mode(coordinates):
            return replace(learned, coefficient_order=2.0, orders=np.full(self.space.size, 2 * FOR_DRAWS))
        return replace(learned, coefficient_order=2.0) if self._has_unreached_tails(u) else learned

    def from_draws(self, u: Array, w: Array, chains: int, rng: np.random.Generator) -> tuple[Learned, str | None]:
        """Components for another sampler's draws of the hyperparameters and w, and any mode that they missed."""
        model, coordinates = self.model, self.model.coordinates(w)
        factors, total = [], np.zeros(len(model.data.rows))
        for part in slices(len(u), 2**20 // len(total)):
            points = self.space.natural(u[part])
            forms, expected = model.impute(points, model.residuals(coordinates[part]), rng)
            factors.append(model.factor(points, forms)[0])
            total += expected.sum(axis=0)
        learned = self._learned("nuts", u, np.concatenate(factors), total / len(u), chains)
        return self._without_unreached_sds(learned, u, coordinates), self._missed(coordinates)

    def _proposal(self) -> Proposal:
        """Of u and w together, around each mode."""
        basins = self.basins
        return Proposal.of(
            np.array([basin.log_mass for basin in basins]),
            np.array([np.r_[basin.u, basin.coordinates] for basin in basins]),
            np.array([block_diag(np.diag(self.widths), np.linalg.inv(basin.lower).T) for basin in basins]),
        )

    @property
    def _jumps(self) -> bool:
        return len(self.basins) > 1

    def _adapted(self, proposal: Proposal, states: Array, rng: np.random.Generator) -> Proposal:
        """The proposal for the rest of the run, given the states of the warm-up so far."""
        return proposal

    def _jump(self, proposal: Proposal, state: Array, rng: np.random.Generator) -> Array:
        both = np.vstack([state, proposal.draw(len(state), rng)])
        weights = log_joint(self.model, self.space, *np.hsplit(both, [self.space.size])) - log_sum_exp(
            proposal.log_terms(both)
        )
        (old, new), (old_weight, new_weight) = np.split(both, 2), np.split(weights, 2)
        return np.where((new_weight + rng.exponential(size=len(state)) > old_weight)[:, None], new, old)

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, str | None]:
        """Draws, and why they cannot be trusted if thinning did not mend that."""
        model, space, proposal, split = self.model, self.space, self._proposal(), [self.space.size]
        noise_walker, prior_walker = _Walker(self.on_noise, self.widths), _Walker(~self.on_noise, self.widths)
        # The chains start in different modes, so that R-hat shows a failure to move between them.
        which = np.arange(chains) % len(self.basins)
        state = (
            proposal.centres[which]
            + (proposal.roots[which] @ rng.standard_normal((chains, proposal.roots.shape[1], 1)))[..., 0]
        )

        def given_unknowns(u: Array, forms: Array) -> Array:
            points, log_prior = space.with_prior(u)
            return log_prior + model.factor(points, forms)[1]

        def sweep(tune: bool) -> tuple[Array, Array]:
            nonlocal state
            u, coordinates = np.hsplit(self._jump(proposal, state, rng) if self._jumps else state, split)
            residuals = model.residuals(coordinates)
            u = noise_walker.move(u, lambda trial: log_density(model, space, trial, residuals), rng, tune)
            forms, expected = model.impute(space.natural(u), residuals, rng)
            u = prior_walker.move(u, lambda trial: given_unknowns(trial, forms), rng, tune)
            factors = model.factor(space.natural(u), forms)[0]
            state = np.hstack([u, draw_coordinates(factors, rng)])
            self.progress.advance()
            return factors, expected

        states = []
        for step in range(_WARM_UP):
            sweep(tune=True)
            states.append(state)
            if step == 2 * _WARM_UP // 3:
                proposal = self._adapted(proposal, np.concatenate(states[step // 3 :]), rng)
        n_rows, size = model.data.rows.shape
        kept, kept_factors = np.empty((chains, draws, state.shape[1])), np.empty((chains, draws, size, size))
        for thinning in self.thinnings:
            total = np.zeros(n_rows)
            for draw in range(draws):
                for _ in range(thinning):
                    kept_factors[:, draw], expected = sweep(tune=False)
                kept[:, draw] = state
                total += expected.sum(axis=0)
            if (fault := chain_fault(kept)) is None:
                break
        u, coordinates = np.hsplit(kept.reshape(chains * draws, -1), split)
        learned = self._learned("gibbs", u, kept_factors.reshape(-1, size, size), total / len(u), chains)
        return self._without_unreached_sds(learned, u, coordinates), fault or self._missed(coordinates)
