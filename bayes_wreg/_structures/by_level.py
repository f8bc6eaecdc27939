"""A kernel with `by`: C has one small dense block for each level, so that all costs O(N).

Random effects whose levels lie within those blocks join them. Any others stay low-rank columns, as beside any kernel.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.blocks import Blocks, FactoredBlocks, Layout, NotFactoredError
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._structures.by_level_solution import ByLevelSolution, Pairs
from bayes_wreg._structures.dense import DenseKernel, not_definite
from bayes_wreg._structures.kernel_terms import KernelTerms
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups

_FEWEST_FOR_THREADS = 6000


def lie_within(groups: Groups, codes: Array) -> bool:
    """Whether all the rows of each level of each grouping have one of these codes."""
    for grouping in (prior.grouping for prior in groups.effects):
        code_of_level = np.empty(grouping.n_levels, codes.dtype)
        code_of_level[grouping.codes] = codes
        if (code_of_level[grouping.codes] != codes).any():
            return False
    return True


class ByLevel(DenseKernel):
    """`by` is the column of the inputs that holds each row's level. `within` are the effects that join the blocks."""

    def __init__(self, process: Process, groups: Groups | None, by: int) -> None:
        self.by = by
        codes = process.fitted[:, by].astype(np.intp)
        self.within = groups if groups is not None and lie_within(groups, codes) else None
        super().__init__(process, groups, process.fitted)
        self.groups = None if self.within else groups

        cure = "A Matern kernel on one input, without group terms of many levels, has no such limit."
        self.layout = Layout(codes, "A kernel whose by", cure)
        self.suits_threads = len(codes) >= _FEWEST_FOR_THREADS

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.layout, self.inputs, self.by, self.within)

    def base(self, terms: KernelTerms, G: Precision) -> FactoredBlocks:
        assert terms.rest is not None
        entries = self.pairs.of_kernel(terms.rest) + self.pairs.of_effects(terms.values)
        entries = entries[self.pairs.kinds]
        entries[self.layout.diagonal] += 1 / G.diagonal
        try:
            return FactoredBlocks(self.layout, entries)
        except NotFactoredError as error:
            raise not_definite(error.row) from None

    def solve(self, problem: Problem, values: Values) -> ByLevelSolution:
        terms = self.terms(values)
        G = problem.likelihood.precision(values)
        return ByLevelSolution(problem, values, terms, G, self.base(terms, G), self.pairs)

    def _draw_rest(self, terms: KernelTerms, size: int, rng: np.random.Generator) -> Array:
        assert terms.rest is not None
        return Blocks.draw_from(self.layout, self.pairs.of_kernel(terms.rest)[self.pairs.kinds], size, rng)
