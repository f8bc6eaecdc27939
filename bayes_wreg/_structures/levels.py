"""Random effects beside the noise: C = ZΛΛᵀZᵀ + G⁻¹, where each row meets one level of each grouping."""

from __future__ import annotations

from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._structures.level_solution import GroupSolution
from bayes_wreg._structures.level_system import GroupSystem
from bayes_wreg._structures.low_rank import LowRank
from bayes_wreg._structures.structure import Structure
from bayes_wreg._terms.random_effects import Groups

_MOST_DENSE_WORK = 2e7
"""In rows times effects squared. Below it, a dense product is done before a sparse one has been set up."""


class Levels(Structure):
    """Its cost is linear in the rows, and in the levels unless groupings cross."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.effects = groups.effects
        self._latest: GroupSystem | None = None

    def system(self, problem: Problem) -> GroupSystem:
        """The problem as sparse rows. The pattern of their factor is worked out once."""
        latest = self._latest
        if latest is None or latest.problem is not problem:
            latest = self._latest = GroupSystem(problem, self.groups, latest)
        return latest

    def solve(self, problem: Problem, values: Values) -> GroupSolution:
        return GroupSolution(self.system(problem), problem.join(values, ()))

    def whitener(self, values: Values, G: Precision) -> LowRank:
        columns = self.groups.columns(values, self.groups.fitted)
        if len(self.groups.fitted) * self.groups.n_effects**2 <= _MOST_DENSE_WORK:
            return LowRank(G, columns.dense())
        return LowRank(G, columns.sparse())
