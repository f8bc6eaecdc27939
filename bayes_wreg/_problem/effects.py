"""The effects of one grouping as the user sees them: a table with a row for each level.

Its columns come from three places. Those of a group term belong to that term, a pooled coefficient's are further
coefficients, and a pooled parameter's are further hyperparameters.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._means.pooling import Pool
from bayes_wreg._priors.group_arguments import axis_name
from bayes_wreg._priors.parameter import trace_labels
from bayes_wreg._problem.query import Latent, Query
from bayes_wreg._terms.effects import GROUPS, Effects
from bayes_wreg._terms.loadings import Loadings


@dataclass(frozen=True, eq=False)
class GroupingEffects:
    """`prior` is that of the grouping's group terms, if it has any. w has `n_coefs` entries, and θ has `n_theta`."""

    name: str
    prior: Effects | None
    pools: list[Pool]
    n_coefs: int
    n_theta: int

    @property
    def levels(self) -> list[Any]:
        return list(self.pools[0].slot.levels if self.prior is None else self.prior.grouping.levels)

    @property
    def columns(self) -> list[str]:
        of_terms = () if self.prior is None else self.prior.grouping.names
        return [*of_terms, *(pool.slot.name for pool in self.pools)]

    @cached_property
    def latent(self) -> Latent:
        """Its variable in a trace."""
        axes = {axis_name(self.name, "level"): trace_labels(self.levels), axis_name(self.name, "column"): self.columns}
        variable = f"effects.{self.name}".replace("/", "_")
        names = [f"{variable}[{level}, {column}]" for level in self.levels for column in self.columns]
        return Latent(variable, axes, names, self._query())

    def _query(self) -> Query:
        """Of the table's entries, level after level."""
        n_levels = len(self.levels)
        n_columns = len(self.columns)
        n_of_terms = n_columns - len(self.pools)

        inputs = {}
        if self.prior is not None:
            weights = np.tile(np.eye(n_columns, n_of_terms), (n_levels, 1))
            inputs[GROUPS] = Loadings(len(weights), {self.name: (np.repeat(np.arange(n_levels), n_columns), weights)})
        if not self.pools:
            return Query(np.broadcast_to(0.0, (n_levels * n_columns, self.n_coefs)), inputs)

        has_parameters = not all(pool.is_coefficient for pool in self.pools)
        X = np.zeros((n_levels, n_columns, self.n_coefs + (self.n_theta if has_parameters else 0)))
        for column, pool in enumerate(self.pools, n_of_terms):
            first = pool.slot.first + (0 if pool.is_coefficient else self.n_coefs)
            X[np.arange(n_levels), column, first + np.arange(n_levels)] = 1.0
        return Query(X.reshape(n_levels * n_columns, -1), inputs)


def effects_by_grouping(
    priors: Sequence[Effects], pools: Collection[Pool], n_coefs: int, n_theta: int
) -> dict[str, GroupingEffects]:
    """The groupings of the group terms, and then any others."""
    of_terms = {prior.grouping.name: prior for prior in priors}
    return {
        name: GroupingEffects(
            name, of_terms.get(name), [pool for pool in pools if pool.grouping == name], n_coefs, n_theta
        )
        for name in dict.fromkeys([*of_terms, *(pool.grouping for pool in pools)])
    }
