"""The marginal density of a model whose mean is an equation with parameters θ.

Terms such as the two in a·exp(−t/τ₁) + b·exp(−t/τ₂) are exchangeable if their priors are the same. The posterior then
has one copy of each mode for every way to label the terms, and its means would say nothing. This density keeps the one
labelling in which the terms are in order, and gives it the mass of all.
"""

from __future__ import annotations

import math
from itertools import combinations
from typing import Literal

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.equation_cells import Cells
from bayes_wreg._inference.search.variable_projection import ProjectedCost
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver

Edge = Literal["undefined", "out of range"]
"""Why the cost cannot be computed beyond some θ: the equation is undefined there, or too large or small for float64."""


class EquationMarginal(Marginal):
    """A point holds the other hyperparameters, such as those of the noise, and then θ.

    Attributes:
        n_others: How many entries come before θ.
        families: For each set of T exchangeable terms with S parameters each, their positions (T, S) in a point.
        sort_keys: For each family, which of the S parameters puts its terms in order.
        edge: The edge that the best θ of the last search lies beside, if any.
        cells: Those of the last search, if it found the equation discontinuous.
    """

    solver: EquationSolver
    is_smooth = False

    def __init__(self, solver: EquationSolver, jacobian: bool, progress: Progress) -> None:
        super().__init__(solver, jacobian, progress)
        self.n_others = self.space.size - solver.equation.design.n_theta
        self.families = [self.n_others + family for family in solver.equation.families]
        self.sort_keys = [0] * len(self.families)
        self.edge: Edge | None = None
        self.cells: Cells | None = None
        self._log_n_labellings = sum(math.lgamma(len(family) + 1) for family in self.families)

    @property
    def has_jumps(self) -> bool:  # type: ignore[override]
        return self.cells is not None

    @property
    def theta_depends_on_others(self) -> bool:
        """Whether the best θ moves with the other hyperparameters. It does not if they only scale all the noise."""
        return self.n_others > 0 and not self.solver.is_least_squares

    def __call__(self, u: Array) -> Array:
        if not self.families:
            return super().__call__(u)
        is_in_order = (self.relabelled(u) == u).all(axis=1)
        return np.where(is_in_order, super().__call__(u) + self._log_n_labellings, -np.inf)

    def with_gradient(self, u: Array) -> tuple[Array, Array]:
        """The log density and its gradient. The order of the terms is ignored, so that a climb meets no wall."""
        log_density, gradient = super().with_gradient(u) if self.cells is None else self._smoothed(u, self.cells)
        return log_density + self._log_n_labellings, gradient

    def _smoothed(self, u: Array, cells: Cells) -> tuple[Array, Array]:
        """A staircase cannot be climbed. So along its axes a Gaussian stands for it: as wide, and on its top step."""
        axes = self.n_others + cells.axes
        on_top_step = u.copy()
        on_top_step[:, axes] = cells.best[cells.axes]
        log_density, gradient = super().with_gradient(on_top_step)

        _, sds = cells.mean_and_sd
        scores = (u - on_top_step)[:, axes] / sds
        gradient[:, axes] = -scores / sds
        return log_density - np.sum(scores**2, axis=1) / 2, gradient

    def relabelled(self, points: Array) -> Array:
        """Points or their coordinates, with the exchangeable terms put in order."""
        points = points.copy()
        for family, key in zip(self.families, self.sort_keys, strict=True):
            order = np.argsort(points[:, family[:, key]], axis=1, kind="stable")
            points[:, family] = np.take_along_axis(points[:, family], order[..., None], axis=1)
        return points

    def choose_sort_keys(self, u: Array, sds: Array) -> None:
        """Order each family by the parameter that best separates its terms, at θ's coordinates u with these sds."""
        for index, family in enumerate(self.solver.equation.families):
            gaps_in_sds = [np.abs(u[a] - u[b]) / np.hypot(sds[a], sds[b]) for a, b in combinations(family, 2)]
            self.sort_keys[index] = int(np.min(gaps_in_sds, axis=0).argmax())

    def first_guess_at_others(self) -> Array:
        """Coordinates of the other hyperparameters: the noise as large as y's scatter, and the rest at their priors."""
        return np.where(self.space.of_noise, 0.0, self.space.typical())[: self.n_others]

    def values_of_others(self, u: Array) -> Array:
        """The values of the other hyperparameters, from their coordinates."""
        padded = np.r_[u, np.zeros(self.space.size - len(u))]
        return self.space.natural(padded)[: self.n_others]

    def projected_cost(self, others: Array, profile_noise: bool | None = None) -> ProjectedCost:
        """The least-squares cost of θ, given the others' values. By default, noise that is learned is profiled."""
        if profile_noise is None:
            profile_noise = self.solver.problem.likelihood.is_learned
        return ProjectedCost(self.solver, others, self.progress, jacobian=self.jacobian, profile_noise=profile_noise)
