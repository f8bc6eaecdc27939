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
    """M values to be described: offset + X @ w, plus an equation and each term at their own inputs.

    X is None for the coefficients themselves. After their columns, it may have one for each entry of an equation's θ.
    `inputs` holds, by the part's name, something whose rows can be sliced.
    Where it has fewer than M rows, they are the last ones. Solvers leave `offset` to their caller.
    """

    X: Any = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    offset: Array | float = 0.0

    def matrix(self, n_coefs: int) -> Array:
        """X, as an (M, D) array."""
        return np.eye(n_coefs) if self.X is None else np.asarray(self.X, dtype=np.float64)

    def take(self, rows: slice | Array) -> Query:
        """Some rows of a query of the curve."""
        offset = self.offset[rows] if isinstance(self.offset, np.ndarray) else self.offset
        return Query(self.X[rows], {name: inputs[rows] for name, inputs in self.inputs.items()}, offset)

    def followed_by(self, other: Query, n_coefs: int) -> Query:
        """These values and then the other query's. Any inputs of this one must be the loadings of a group term."""
        width = max(query.matrix(n_coefs).shape[1] for query in (self, other))
        first, second = (
            np.pad(X, ((0, 0), (0, width - X.shape[1]))) for X in (self.matrix(n_coefs), other.matrix(n_coefs))
        )
        inputs = dict(other.inputs)
        for name, earlier in self.inputs.items():
            inputs[name] = earlier.followed_by(other.inputs.get(name, type(earlier)(len(second), {})))
        offset = np.r_[np.broadcast_to(self.offset, len(first)), np.broadcast_to(other.offset, len(second))]
        return Query(np.vstack([first, second]), inputs, offset)

    @property
    def is_combinable(self) -> bool:
        return all(isinstance(inputs, Combinable) for inputs in self.inputs.values())

    def combined(self, A: Array, constant: float = 0.0) -> Query:
        """A times the values, plus a constant, of a query that `is_combinable`."""
        X = A if self.X is None else A @ self.matrix(0)
        inputs = {name: entry.combined(A) for name, entry in self.inputs.items()}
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
