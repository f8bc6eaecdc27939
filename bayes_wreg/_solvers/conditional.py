"""What the Gibbs sampler asks of a solver: the linear Gaussian model that the rows' unknowns leave, for B chains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._problem.problem import Problem

ONE_DRAW = np.ones(1)
THE_MEAN = np.zeros(1)
"""The `spreads` that ask for one draw, and for the mean."""


@dataclass(frozen=True)
class LocalTerm:
    """A part of the curve that is independent between the levels in `codes`, and so can be moved level by level.

    `values` (B, N) are those that it has at the rows. `redraw` gives as many afresh, from its prior.
    """

    codes: Array
    values: Array
    redraw: Callable[[np.random.Generator], Array]


@dataclass(frozen=True)
class Drawn:
    """S draws of all that is Gaussian, in each of B chains.

    Attributes
    ----------
    coordinates
        (S, B, D): those of w, in whatever frame suits the solver.
    residuals
        (S, B, N): y as it was stated, less the curve.
    local_terms
        Gives those of the first draw.
    """

    coordinates: Array
    residuals: Array
    local_terms: Callable[[], list[LocalTerm]] = list


class Conditioned(Protocol):
    """The posteriors at B points, each given its own completed rows."""

    @property
    def log_marginal(self) -> Array:
        """(B,): of the completed rows."""

    @property
    def factors(self) -> Array:
        """The triangles of `LinearGaussian`. They are asked for only where the curve `is_explicit`."""

    def draw(self, spreads: Array, rng: np.random.Generator) -> Drawn:
        """A draw for each of the S `spreads`, which scale its departure from the mean."""


class Conditional(ABC):
    """The problem, given its rows' unknowns.

    Attributes
    ----------
    is_cheap
        Whether several chains cost hardly more than one.
    """

    is_cheap = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def given(self, completed: Completed) -> Callable[[Array], Conditioned]:
        """The posteriors, as a function of the B chains' points."""

    @property
    def is_explicit(self) -> bool:
        """Whether the hyperparameters and w fix the curve, with no random term or true input beside them."""
        return not self.problem.terms and self.problem.mean.has_exact_inputs

    def residuals(self, points: Array, coordinates: Array) -> Array:
        """(B, N), where the curve `is_explicit`."""
        raise NotImplementedError

    def log_coefficient_prior(self, points: Array, coordinates: Array) -> Array:
        """(B,), up to a constant, where the curve `is_explicit`."""
        raise NotImplementedError

    def moved_to(self, coordinates: Array, lower: Array) -> Conditional:
        """In a frame that suits the Gaussian with this mean and this root of its precision."""
        return self

    # What is kept of a draw, so that `Solver.components` can give its Gaussian again.

    @property
    def record_size(self) -> float:
        """How many float64 numbers a draw's `record` takes."""
        likelihood = self.problem.likelihood
        return len(likelihood.limited) + (self.problem.data.n_rows / 2 if likelihood.allows_outliers else 0)

    def record(self, conditioned: Conditioned, completed: Completed, coordinates: Array) -> dict[str, Array]:
        """Arrays whose first axis is the chain."""
        record = {}
        if self.problem.likelihood.allows_outliers:
            record["multipliers"] = completed.multipliers.astype(np.float32)
        if completed.shifts is not None:
            record["shifts"] = completed.shifts[:, self.problem.likelihood.limited]
        return record

    def kept(self, points: Array, records: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Any]:
        """The fields of `Learned`, from the records of all draws."""
        return dict(records)
