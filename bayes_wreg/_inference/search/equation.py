"""The search for a model whose mean is an equation with parameters θ.

The coefficients integrate out exactly, so only θ and the other hyperparameters are searched. Every mode that holds mass
is kept, and the posterior is then integrated or sampled as for any other model. Each step has a file:

    equation_density      the marginal density, with exchangeable terms in order
    variable_projection   local least squares over θ
    equation_scans        scans of one parameter, in steps set by how fast the columns turn
    equation_cells        a grid for the parameters that move a jump
    equation_starts       least squares from all over the priors, which gives the optimiser its starts
    equation_modes        the modes of the density, from those starts and a few others
    equation_levels       the same for parameters that differ by level, one level at a time
    least_squares         the estimate of method="optimize"
    ridges                proposals that follow a curved posterior
    unneeded              which summand the data do not need
    equation_warnings     what the user must be told of bounds, edges and several solutions
"""

from __future__ import annotations

from typing import cast

import numpy as np

from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.outskirts import with_outskirts
from bayes_wreg._inference.poles import with_poles
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.equation_levels import find_modes_by_level
from bayes_wreg._inference.search.equation_modes import find_equation_modes, gaussians_on_cells
from bayes_wreg._inference.search.equation_warnings import review_posterior
from bayes_wreg._inference.search.least_squares import least_squares_estimate
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.ridges import along_ridges
from bayes_wreg._inference.search.unneeded import unneeded_summand
from bayes_wreg._inference.tails import Tails
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.solver import Solver

_MOST_STARTS = 16
"""From so many of the best modes, the equation is fitted again without each of its terms."""


class EquationSearch(ModeSearch):
    """A search that covers the whole of the priors on an equation's parameters."""

    density: EquationMarginal

    @staticmethod
    def _search(solver: Solver, progress: Progress, jacobian: bool) -> tuple[Marginal, list[Mode]]:
        density = EquationMarginal(cast(EquationSolver, solver), True, progress)
        return density, find_equation_modes(density)

    @classmethod
    def estimate(cls, solver: Solver, progress: Progress) -> Learned:
        return least_squares_estimate(cast(EquationSolver, solver), progress)

    def centres(self, rng: np.random.Generator) -> tuple[list[Mode], Fault | None]:
        if self.density.cells is not None:
            return self.modes + gaussians_on_cells(self.density, self.density.cells, self.modes[0]), None
        return along_ridges(self.density, self.modes, rng)

    def gradient_can_help(self, learned: Learned) -> bool:
        """Nor can it feel a jump, or cross the plateau of a summand that is not needed."""
        if self.density.has_jumps or not super().gradient_can_help(learned):
            return False
        return self._unneeded_summand(learned) is None

    @property
    def _has_quick_gradient(self) -> bool:
        return self.density.solver.is_least_squares

    def with_outskirts(self, learned: Learned) -> Learned:
        return with_outskirts(self.density, self.modes, learned)

    def unneeded_term(self, learned: Learned) -> str | None:
        return self._unneeded_summand(learned) or super().unneeded_term(learned)

    def _unneeded_summand(self, learned: Learned) -> str | None:
        if self.density.solver.equation.design.indexes:
            return None
        starts = np.array([mode.u[self.density.n_others :] for mode in self.modes[:_MOST_STARTS]])
        return unneeded_summand(self.density, learned, starts)

    def with_poles(self, tails: Tails, learned: Learned) -> Tails:
        return with_poles(self.density.solver, self.density.progress, tails, learned)

    def review(self, learned: Learned) -> None:
        review_posterior(self.density, self.modes, learned)


class SearchByLevel(EquationSearch):
    """For parameters that differ by level. They are too many for ridges to be followed, or the priors to be covered."""

    @staticmethod
    def _search(solver: Solver, progress: Progress, jacobian: bool) -> tuple[Marginal, list[Mode]]:
        density = EquationMarginal(cast(EquationSolver, solver), True, progress)
        return density, find_modes_by_level(density)

    def centres(self, rng: np.random.Generator) -> tuple[list[Mode], Fault | None]:
        return self.modes, None

    @property
    def _has_quick_gradient(self) -> bool:
        return self.density.solver.has_batched_gradient

    def with_outskirts(self, learned: Learned) -> Learned:
        return learned
