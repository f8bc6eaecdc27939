"""Where the mass of the hyperparameters lies. A model whose density needs a search of its own has a subclass."""

from __future__ import annotations

import numpy as np

from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, find_modes, separate_modes
from bayes_wreg._inference.search.random_effects import over_centred_slopes
from bayes_wreg._inference.search.unneeded import unneeded_random_term
from bayes_wreg._inference.tails import Tails
from bayes_wreg._problem.propriety import require_scatter
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.solver import Solver

_MANY_UNKNOWNS = 10
"""With fewer, a slow gradient cannot repay its cost: a shape that defeats the proposals is hard for NUTS too."""


class ModeSearch:
    """The marginal `density`, and its `modes` that matter, best first."""

    def __init__(self, solver: Solver, progress: Progress, jacobian: bool = True) -> None:
        self.density, self.modes = self._search(solver, progress, jacobian)
        require_scatter(solver.problem, self.density.space.natural(self.modes[0].u))

    @staticmethod
    def _search(solver: Solver, progress: Progress, jacobian: bool) -> tuple[Marginal, list[Mode]]:
        density = Marginal(solver, jacobian, progress)
        if not density.space.size:
            return density, [Mode(np.empty(0), 0.0, np.empty((0, 0)), True)]
        return density, find_modes(density)

    @classmethod
    def estimate(cls, solver: Solver, progress: Progress) -> Learned:
        """The result of `method="optimize"`."""
        if not solver.problem.parameters:
            return Learned()
        return over_centred_slopes(solver, lambda solver: cls(solver, progress, jacobian=False)._best())

    def _best(self) -> tuple[Marginal, Mode]:
        return self.density, self.modes[0]

    def centres(self, rng: np.random.Generator) -> tuple[list[Mode], Fault | None]:
        """The local Gaussians that a sampler should propose from; and why they do not cover the mass, if so."""
        return self.modes, None

    def gradient_can_help(self, learned: Learned) -> bool:
        """Whether NUTS may reach a posterior that these draws did not. It stays in the mode where it starts."""
        is_worth_it = self._has_quick_gradient or self.density.space.size >= _MANY_UNKNOWNS
        return is_worth_it and len(separate_modes(self.density, self.modes)) == 1

    @property
    def _has_quick_gradient(self) -> bool:
        return self.density.solver.batched

    def with_outskirts(self, learned: Learned) -> Learned:
        """Draws, with any places which they seldom visit, and on which a moment may rest."""
        return learned

    def unneeded_term(self, learned: Learned) -> str | None:
        """A term that the data do not need, as a message names it; or None."""
        return unneeded_random_term(self.density, learned)

    def with_poles(self, tails: Tails, learned: Learned) -> Tails:
        """`tails`, with any points at which the coefficients grow without bound."""
        return tails

    def review(self, learned: Learned) -> None:
        """Warn of what the user should know of the integrated posterior."""
        return
