"""What passes between the parts and a solver: the values asked for, and the derivatives given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.covariance import ByCovariance


@runtime_checkable
class Combinable(Protocol):
    """A term's inputs, if they can also stand for sums of its values."""

    def combined(self, A: Array) -> Combinable: ...


@dataclass(frozen=True, eq=False)
class Query:
    """M values to be described: offset + X @ w, plus each further term's curve at its own inputs.

    X is None for the coefficients themselves. `inputs` holds, by the term's name, something whose rows can be sliced.
    Where it has fewer than M rows, they are the last ones. Solvers leave `offset` to their caller.
    """

    X: Any = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    offset: Array | float = 0.0

    def matrix(self, n_coefs: int) -> Array:
        return np.eye(n_coefs) if self.X is None else np.asarray(self.X, dtype=np.float64)

    def take(self, rows: slice | Array) -> Query:
        """Some rows of a query of the curve."""
        offset = self.offset[rows] if isinstance(self.offset, np.ndarray) else self.offset
        return Query(self.X[rows], {name: each[rows] for name, each in self.inputs.items()}, offset)

    @property
    def is_combinable(self) -> bool:
        return all(isinstance(each, Combinable) for each in self.inputs.values())

    def combined(self, A: Array, constant: float = 0.0) -> Query:
        """A times the values, plus a constant, of a query that `is_combinable`."""
        X = A if self.X is None else A @ self.matrix(0)
        inputs = {name: each.combined(A) for name, each in self.inputs.items()}
        return Query(X, inputs, A @ np.broadcast_to(self.offset, A.shape[1]) + constant)


COEFFICIENTS = Query()


@dataclass(frozen=True, eq=False)
class Latent:
    """A Gaussian variable as traces hold it: its name, its axes with their labels, and a name for each entry."""

    name: str
    axes: Mapping[str, Sequence[Any]]
    entry_names: Sequence[str]
    query: Query


class Sensitivity(ByCovariance, Protocol):
    """The derivatives of the log marginal that a solver gives, and that the parts turn into a gradient."""

    @property
    def by_log_precision(self) -> Array:
        """By the log of each coefficient's prior precision, (…, D)."""
