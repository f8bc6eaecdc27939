"""A kernel and any random effects at one point, divided into low-rank columns and the rest."""

from __future__ import annotations

from functools import cached_property, reduce
from itertools import compress
from operator import add

import numpy as np

from bayes_wreg._common import Array, require_memory
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.query import Query
from bayes_wreg._structures.kernel_matrices import kernel_matrix, singular_root
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._terms.random_effects import Groups
from bayes_wreg.kernels import Kernel

MOST_REMEMBERED = 150
"""On up to so many rows, to build the terms costs more than to factor them, so they are kept for a while."""
_ALWAYS_SHORT = 64
_NEVER_SHORT = 1000
"""Between these numbers of features, a feature map is short if it has fewer than there are rows."""


def split_kernel(kernel: Kernel, shape: tuple[int, ...]) -> tuple[list[Kernel], Kernel | None]:
    """The summands whose feature maps are short for inputs of this shape, and the sum of the rest."""
    longest = max(_ALWAYS_SHORT, min(shape[0], _NEVER_SHORT))
    finite: list[Kernel] = []
    rest: list[Kernel] = []
    for summand in kernel._summands():
        (finite if summand._n_features(shape[1]) <= longest else rest).append(summand)
    return finite, reduce(add, rest) if rest else None


class KernelTerms:
    """The low-rank columns are the features of the `finite` summands, and then the effects. `rest` may be None."""

    def __init__(self, kernel: Kernel, groups: Groups | None, inputs: Array, values: Values) -> None:
        self.kernel = kernel
        self.finite, self.rest = split_kernel(kernel, inputs.shape)
        self.groups = groups
        self.inputs = inputs
        self.values = values

    def features(self, inputs: Array) -> Array:
        """Of the finite summands."""
        return np.hstack([np.empty((len(inputs), 0)), *(summand._features(inputs) for summand in self.finite)])

    @cached_property
    def fitted_columns(self) -> Array:
        """The low-rank columns at the fitted rows."""
        features = self.features(self.inputs)
        if self.groups is None:
            return features
        return np.hstack([features, self.groups.columns(self.values, self.groups.fitted).dense()])

    def lower_matrix(self) -> Array:
        """K of the rest, on and below the diagonal, to be overwritten."""
        assert self.rest is not None
        if len(self.inputs) <= MOST_REMEMBERED:
            return self._matrix.copy("F")
        return kernel_matrix(self.rest, self.inputs, self.inputs, lower=True)

    @cached_property
    def _matrix(self) -> Array:
        assert self.rest is not None
        return kernel_matrix(self.rest, self.inputs, self.inputs)

    @cached_property
    def root(self) -> Array:
        """Of K, to draw the rest from."""
        n_rows = len(self.inputs)
        require_memory(4.0 * n_rows**2, f"Drawing a kernel's curve at {n_rows:,} rows", "Fit fewer rows for it.")
        return singular_root(self._matrix)

    def process_inputs(self, query: Query) -> Array:
        """Those of the query's last values, which are the ones that include the process."""
        return query.inputs[Process.name].points if Process.name in query.inputs else self.inputs[:0]

    def asked(self, query: Query, summands: list[Kernel]) -> list[bool]:
        """Whether the query includes each of some summands."""
        marks = query.inputs[Process.name].asked if len(self.process_inputs(query)) else ()
        asked = list(compress(self.kernel._summands(), marks))
        return [any(summand is other for other in asked) for summand in summands]

    def rest_asked(self, query: Query) -> Kernel | None:
        """As much of the rest as the query includes."""
        summands = [] if self.rest is None else self.rest._summands()
        asked = list(compress(summands, self.asked(query, summands)))
        return reduce(add, asked) if asked else None

    def columns(self, query: Query, size: int) -> tuple[Array, Array]:
        """For a query of `size` values: the low-rank columns, and further ones for levels that the fit never saw."""
        inputs = self.process_inputs(query)
        features = np.empty((size, 0))
        if self.finite:
            widths = [int(summand._n_features(inputs.shape[1])) for summand in self.finite]
            is_asked = np.repeat(self.asked(query, self.finite), widths)
            features = np.pad(self.features(inputs) * is_asked, ((size - len(inputs), 0), (0, 0)))
        if self.groups is None:
            return features, np.empty((size, 0))
        seen, unseen = np.hsplit(self.groups.matrix(self.values, query, size), [self.groups.n_effects])
        return np.hstack([features, seen]), unseen
