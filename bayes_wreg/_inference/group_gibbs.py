"""Gibbs sampling where each row has an unknown of its own, beside group effects.

The sweep is that of `gibbs.py`. The effects are too many for a frame, so each draw keeps its rows' precisions instead.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._inference.gibbs import _too_unequal, _Walker
from bayes_wreg._inference.importance import chain_fault
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._structures.levels import ReweightedGroups

_WARM_UP = 400


class GroupGibbs:
    """As `Gibbs`."""

    def __init__(self, density: Marginal, mode: Mode, count: int) -> None:
        solver, self.problem = density.solver, density.solver.problem
        assert isinstance(solver, ReweightedGroups) and isinstance(self.problem.likelihood, Augmented)
        self.solver, self.likelihood, self.mode = solver, self.problem.likelihood, mode
        self.space, self.progress, self.n_rows = density.space, density.progress, self.problem.data.n_rows
        what = f"{self.likelihood.title} with groups on {self.n_rows:,} rows"
        require_memory(1.5 * count * self.n_rows, what, "Use fewer draws.")

    def _given_residuals(self, u: Array, residuals: Array) -> Array:
        points, log_prior = self.space.with_prior(u)
        return log_prior + self.likelihood.log_density(self.problem.split(points), residuals).sum(axis=1)

    def _given_precisions(self, u: Array, grams: tuple[Array, Array]) -> Array:
        points, log_prior = self.space.with_prior(u)
        return log_prior + self.solver.system.factor(points, (grams[0].copy(), grams[1]))[1]

    def _impute(self, u: Array, residuals: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Drawn precisions, the same as factors on those without unknowns, and the sum of the rows' mean weights."""
        values = self.problem.split(self.space.natural(u))
        precisions, expected = self.likelihood.impute(values, residuals, rng)
        return precisions, precisions * self.likelihood.variance(values), expected.sum(axis=0)

    def _learned(self, method: str, u: Array, multipliers: Array, total: Array, chains: int) -> Learned:
        if not (multipliers > 0).all():
            raise _too_unequal()
        points, uniform = self.space.natural(u), np.full(len(u), 1 / len(u))
        centre = self.space.natural(np.median(u, axis=0))
        return Learned(method, points, uniform, centre, chains, factors=multipliers, row_weight=total / len(u))

    def from_draws(self, u: Array, latents: Array, chains: int, rng: np.random.Generator) -> tuple[Learned, None]:
        """Components for another sampler's draws of the hyperparameters and of all `latents`."""
        problem, data = self.problem, self.problem.rows
        ends = np.cumsum([len(each.entry_names) for each in problem.latents])[:-1]
        multipliers, total = np.empty((len(u), self.n_rows), np.float32), np.zeros(self.n_rows)
        for part in slices(len(u), 2**20 // self.n_rows):
            drawn = dict(zip((each.name for each in problem.latents), np.hsplit(latents[part], ends), strict=True))
            curve = latents[part, : data.X.shape[1]] @ data.dense_X.T
            _, multipliers[part], expected = self._impute(
                u[part], data.y - problem.terms[0].curve(drawn, data, curve), rng
            )
            total += expected
        return self._learned("nuts", u, multipliers, total, chains), None

    def sample(self, draws: int, chains: int, rng: np.random.Generator) -> tuple[Learned, str | None]:
        """Draws, and why they cannot be trusted if thinning did not mend that."""
        space, system, size = self.space, self.solver.system, self.space.size
        # On a small model four states cost little more than one, so each chain is joined from the runs of four.
        joined = math.gcd(draws, 4) if self.solver.is_cheap else 1
        draws, chains = draws // joined, chains * joined
        on_noise = np.array([each in self.likelihood.parameters for each in space.owners], dtype=bool)
        widths = np.linalg.norm(self.mode.root, axis=1).clip(max=1)
        noise_walker, prior_walker = _Walker(on_noise, widths), _Walker(~on_noise, widths)
        # Outliers inflate the Gaussian fit's noise, under which the effects may have shrunk to nothing.
        u = np.tile(np.where(~space.of_noise & (space.sd_power * self.mode.u < 0), 0.0, self.mode.u), (chains, 1))
        # A precise outlier holds a chain that trusts it. Every other chain starts without, so that R-hat shows this.
        precisions = system.precisions(space.natural(u))
        precisions[1::2] = np.median(precisions)
        residuals, w = self.solver.draw_rows(space.natural(u), system.grams(u, precisions), rng)

        def sweep(tune: bool) -> tuple[Array, Array]:
            nonlocal u, residuals, w
            u = noise_walker.move(u, partial(self._given_residuals, residuals=residuals), rng, tune)
            precisions, multipliers, expected = self._impute(u, residuals, rng)
            grams = system.grams(u, precisions)
            u = prior_walker.move(u, partial(self._given_precisions, grams=grams), rng, tune)
            residuals, w = self.solver.draw_rows(space.natural(u), grams, rng)
            self.progress.advance()
            return multipliers, expected

        for _ in range(_WARM_UP):
            sweep(tune=True)
        kept, multipliers = (
            np.empty((chains, draws, size + w.shape[1])),
            np.empty((chains, draws, self.n_rows), np.float32),
        )
        for thinning in (2, 8):
            total = np.zeros(self.n_rows)
            for draw in range(draws):
                for _ in range(thinning):
                    multipliers[:, draw], expected = sweep(tune=False)
                kept[:, draw] = np.hstack([u, w])
                total += expected
            if (fault := chain_fault(kept)) is None:
                break
        u = kept.reshape(chains * draws, -1)[:, :size]
        return self._learned("gibbs", u, multipliers.reshape(len(u), -1), total, chains // joined), fault
