"""An equation whose columns depend on learned parameters θ: the mean is X(θ)w + rest(θ)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import solve_triangular

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._linalg.orthogonal import log_determinant, orthogonalize
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._means.columns import IN_CACHE, Columns, times_root
from bayes_wreg._means.mean import Mean
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.families import is_learned
from bayes_wreg._priors.parameter import Values
from bayes_wreg._priors.ranges import Shape
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Query

if TYPE_CHECKING:
    from bayes_wreg._data.formula.equation import EquationDesign


@dataclass(frozen=True, eq=False)
class Equation(Mean):
    """`data` are the fitted rows, and `prior` is that of w. A design matrix of such a model holds zeros.

    The flat coefficients have Jeffreys' prior, whose density is det(XᵀG₀X)^½ over their columns. Under a constant
    density, values of θ that make a column small would win by that alone.
    """

    name = "equation"
    title = "An equation with learned parameters"
    has_fixed_columns = False

    design: EquationDesign
    data: Observations
    prior: Coefficients
    has_extra_sd: bool
    parameters: tuple[Shape, ...]

    @classmethod
    def on(cls, model: Description, data: Observations) -> Equation:
        """The equation of this model, on these rows."""
        design: Any = data.design
        prior = model._layout(design)

        taken = [name for name, value in vars(model._noise).items() if is_learned(value)]
        taken += [term.name for term in prior.learned]
        clashes = [name for name in taken if name in design.learned]
        if clashes:
            fault = f" has {listed(clashes)}, which is also a learned value of the noise or the prior."
            raise InputError(Argument("parameters"), fault, cure="Rename the parameter.")

        parameters = tuple(Shape.under(name, model._learned[name]) for name in design.learned)
        return cls(design, data, prior, model._noise._has_extra, parameters)

    @cached_property
    def fitted(self) -> Array:
        """What the equation reads of the fitted rows."""
        return self.design.known(self.data.inputs, self.data.rows)

    def inputs(self, data: Observations) -> dict[str, Any]:
        return {self.name: self.fitted if data is self.data else self.design.known(data.inputs, data.rows)}

    def columns(self, values: Values, inputs: Array | None = None) -> Columns:
        """The equation at some `inputs`, or else at the fitted rows."""
        return Columns(self.design, self.fitted if inputs is None else inputs, values)

    def table(self, values: Values, data: Observations) -> tuple[Array, Array]:
        columns = self.columns(values)
        table = columns.finite(columns.table())
        return table[:-1].T, data.y - table[-1]

    def typical_columns(self, data: Observations) -> Array:
        middle = {parameter.name: parameter.values(np.zeros(1))[0] for parameter in self.parameters}
        return np.nan_to_num(self.columns(middle).table()[:-1].T, posinf=0.0, neginf=0.0)

    def locate(self, query: Query, values: Values) -> tuple[Array, Array]:
        """A query's columns (…, M, D) and its offset (…, M), at values of θ with any leading axes."""
        X = query.matrix(len(self.prior.mean))
        if self.name not in query.inputs:
            return X, np.zeros(len(X))
        columns = self.columns(values, query.inputs[self.name])
        table = columns.finite(columns.table())
        if table.shape[-1] < len(X):
            table = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(len(X) - table.shape[-1], 0)])
            return X + table[..., :-1, :].mT, table[..., -1, :]
        return table[..., :-1, :].mT, table[..., -1, :]

    def query_columns(self, query: Query, values: Values, n_coefs: int) -> Array:
        return self.locate(query, values)[0]

    def at(self, values: Values, w: Array, data: Observations) -> Array:
        return self.columns(values, self.inputs(data)[self.name]).mean(w)

    def tangent(self, centre: Values, values: Values, w: Array, mean_w: Array, data: Observations) -> Array:
        columns = self.columns(centre, self.inputs(data)[self.name])
        steps = np.column_stack([values[name] - centre[name] for name in self.design.learned])
        return columns.mean(w) + steps @ columns.mean_slopes(mean_w)

    # Jeffreys' prior.

    @cached_property
    def reference(self) -> Precision:
        """G₀: the precision of the stated errors, with a floor under them if `extra_sd` may be their whole size."""
        stated = self.data.noise.covariance
        floor = float(np.median(stated.diagonal)) if self.has_extra_sd else 0.0
        try:
            precision = stated.precision(1.0, floor**0.5)
            if np.isfinite(precision.diagonal).all():
                return precision
        except np.linalg.LinAlgError:
            pass
        return Diagonal(np.ones(self.data.n_rows))

    def log_jeffreys(self, table: Array) -> Array | float:
        """(B,): the log density, from the equation's tables (B, D + 1, N)."""
        return log_determinant(self._flat_basis(table)[1]) / 2 if self.prior.flat.any() else 0.0

    def log_jeffreys_at(self, X: Array) -> float:
        """The same from the columns X of one point, however nearly dependent."""
        triangle = np.asarray(np.linalg.qr(self.reference.root(X[:, self.prior.flat]), mode="r"))
        return float(np.log(np.abs(triangle.diagonal())).sum())

    def jeffreys_by_columns(self, X: Array) -> Array:
        """(D, N): the derivative of the log density by the columns X of one point."""
        by_columns = np.zeros(X.T.shape)
        if self.prior.flat.any():
            basis, triangle = np.linalg.qr(self.reference.root(X[:, self.prior.flat]))
            weighted = self.reference.root_transposed(basis).T
            by_columns[self.prior.flat] = solve_triangular(triangle, weighted, check_finite=False)
        return by_columns

    def _flat_basis(self, table: Array) -> tuple[Array, Array]:
        """The QR factors of the flat columns under G₀: an orthonormal basis (B, F, N), and a triangle."""
        basis = times_root(self.reference, table[:, np.flatnonzero(self.prior.flat)])
        return basis, orthogonalize(basis, basis.shape[1])

    def _tables(self, values: Values) -> Iterator[Array]:
        count = len(values[self.design.learned[0]])
        for part in slices(count, IN_CACHE // ((len(self.prior.mean) + 1) * self.data.n_rows)):
            yield self.columns({name: values[name][part] for name in self.design.learned}).table()

    @np.errstate(all="ignore")
    def log_flat_prior(self, values: Values) -> Array | float:
        if not self.prior.flat.any():
            return 0.0
        return np.hstack([self.log_jeffreys(table) for table in self._tables(values)])

    @np.errstate(all="ignore")
    def log_flat_prior_without_rows(self, values: Values) -> Array | float:
        """Leaving a row out multiplies the determinant by one less the row's leverage."""
        if not self.prior.flat.any():
            return 0.0
        changes = []
        for table in self._tables(values):
            basis = self._flat_basis(table)[0]
            weighted = self.reference.root_transposed(basis.reshape(-1, basis.shape[-1]).T).T.reshape(basis.shape)
            leverage = np.sum(weighted**2, axis=1) / self.reference.diagonal
            changes.append(np.log(np.maximum(1 - leverage, EPS)) / 2)
        return np.concatenate(changes)

    # Summands that can trade places, as the two of a·exp(−t/τ₁) + b·exp(−t/τ₂) can.

    @cached_property
    def trades(self) -> list[tuple[Array, bool]]:
        """For each two such summands: their parameters' positions (2, S), and whether all their priors are alike."""
        shared_sd = np.zeros(len(self.prior.mean), int)
        for number, term in enumerate(self.prior.learned, 1):
            shared_sd[term.columns] = number
        coefficient_priors = (self.prior.mean, self.prior.values, shared_sd)

        trades = {}
        for first, second, order in self.design.trades():
            pair = np.array([[self.design.learned.index(name) for name in names] for names in (first, second)])
            is_alike = all(self.parameters[i].priors == self.parameters[j].priors for i, j in pair.T)
            is_alike &= all(np.array_equal(part, part[np.ix_(*[order] * part.ndim)]) for part in coefficient_priors)
            trades[frozenset(pair.ravel().tolist())] = pair, is_alike
        return list(trades.values())

    @cached_property
    def families(self) -> list[Array]:
        """Each set of T summands that nothing tells apart, as their parameters' positions (T, S)."""
        families: list[list[list[int]]] = []
        for first, second in (pair.tolist() for pair, is_alike in self.trades if is_alike):
            taken = {position for family in families for summand in family for position in summand}
            if taken.isdisjoint(first + second):
                families.append([first, second])
            elif taken.isdisjoint(second):
                next((family for family in families if first in family), []).append(second)
        return [np.array(family) for family in families]

    def require_checkable(self) -> None:
        if self.families:
            names = listed(np.array(self.design.learned)[self.families[0].ravel()])
            fault = f"check cannot match its draws to the fit, since the terms with {names} can trade places."
            raise InputError(fault, cure="Give them ranges that do not overlap.", argument="parameters")
