"""The search for a model whose mean is an equation with parameters θ.

The coefficients integrate out exactly, so only θ and the other hyperparameters are searched. Every mode that holds mass
is kept, and the posterior is then integrated or sampled as for any other model. Each step has a file:

    equation_density      the marginal density, with exchangeable terms in order
    variable_projection   local least squares over θ
    equation_starts       least squares from all over the priors, which gives the optimiser its starts
    least_squares         the estimate of method="optimize"
    ridges                proposals that follow a curved posterior
    equation_warnings     what the user must be told of bounds, edges and several solutions
"""

from __future__ import annotations

from typing import cast

import numpy as np

from bayes_wreg._errors import InputError
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.poles import with_poles
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.equation_starts import find_minima, starts_at_minima
from bayes_wreg._inference.search.equation_warnings import require_computable, review_posterior
from bayes_wreg._inference.search.least_squares import least_squares_estimate
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import Mode, modes_from, without_negligible
from bayes_wreg._inference.search.ridges import along_ridges
from bayes_wreg._inference.tails import Tails
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.solver import Solver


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

    def centres(self, rng: np.random.Generator) -> list[Mode]:
        return along_ridges(self.density, self.modes, rng)

    def with_poles(self, tails: Tails, learned: Learned) -> Tails:
        return with_poles(self.density.solver, self.density.progress, tails, learned)

    def review(self, learned: Learned) -> None:
        review_posterior(self.density, self.modes, learned)


def find_equation_modes(density: EquationMarginal) -> list[Mode]:
    """The modes that matter, highest first, climbed from the least-squares minima."""
    # Where the best θ depends on the other hyperparameters, it is sought again once they have been estimated.
    n_passes = 2 if density.theta_depends_on_others else 1

    modes: list[Mode] = []
    others = density.first_guess_at_others()
    for _ in range(n_passes):
        other_values = density.values_of_others(others)
        minima = find_minima(density, other_values)
        modes = modes_from(density, starts_at_minima(density, minima, others), known=modes)
        if not modes:
            # If the data have a fault that no value can mend, solving raises the error that names it.
            density.solver.solve(density.projected_cost(other_values).points(minima.u)[0])
            raise InputError("The equation has no slope at its best fit.", cure="Narrow the ranges of its parameters.")
        others = modes[0].u[: density.n_others]

    require_computable(density)
    return without_negligible(modes)
