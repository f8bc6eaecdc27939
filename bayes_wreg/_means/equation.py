"""An equation whose columns depend on learned parameters θ: the mean is X(θ)w + rest(θ)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, Rows, listed
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.families import is_learned
from bayes_wreg._priors.parameter import Values, own_name
from bayes_wreg._priors.ranges import Shape
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query
from bayes_wreg._terms.term import Term

if TYPE_CHECKING:
    from bayes_wreg._data.formula.equation import EquationDesign


class Columns:
    """The equation at M rows, for values of θ with any leading axes (…). Each result is NaN where it is undefined."""

    def __init__(self, design: EquationDesign, known: Array, values: Values) -> None:
        self._design, self._rows = design, known[:, 0]
        own = {name: np.asarray(values[name])[..., None] for name in design.learned}
        self._at, self._shape = design.at(known, own), (*own[design.learned[0]].shape[:-1], len(known))

    @np.errstate(all="ignore")
    def table(self) -> Array:
        """(…, D + 1, M): each column, and then the rest."""
        table = np.moveaxis(np.empty((len(self._design.parts), *self._shape)), 0, -2)
        for at, part in enumerate(self._design.parts):
            table[..., at, :] = self._at.value(part)
        return table

    @np.errstate(all="ignore")
    def slopes(self, weights: Array) -> Array:
        """(…, K, M): the derivative by each parameter of a sum over `table`, with `weights` that broadcast to it."""
        slopes = np.zeros((*self._shape[:-1], len(self._design.learned), self._shape[-1]))
        for index, name in enumerate(self._design.learned):
            for at, part in enumerate(self._design.parts):
                if (slope := self._at.slope(part, name)) is not None:
                    slopes[..., index, :] += weights[..., at, :] * slope
        return slopes

    def mean(self, w: Array) -> Array:
        """(…, M), at the coefficients w (…, D)."""
        table = self.table()
        return self.finite((w[..., None, :] @ table[..., :-1, :])[..., 0, :] + table[..., -1, :])

    def mean_slopes(self, w: Array) -> Array:
        """Those of the mean, at the coefficients w (…, D)."""
        return self.slopes(np.concatenate([w, np.ones((*w.shape[:-1], 1))], axis=-1)[..., None])

    def finite(self, values: Array) -> Array:
        """`values` (…, M), if they are."""
        if not np.isfinite(np.sum(values)) and (bad := ~np.isfinite(values).reshape(-1, len(self._rows))).any():
            raise InputError(
                "The equation is NaN or infinite in ",
                Rows(self._rows[bad.any(axis=0)].astype(int)),
                f" at values of {listed(self._design.learned)} that the fit allows.",
                cure="Remove those rows, or narrow the ranges.",
                argument="X",
            )
        return values


@dataclass(frozen=True, eq=False)
class Equation(Term):
    """The whole mean of such a model. `fitted` is its `inputs` at the rows `data`, and `prior` that of w."""

    name = "curve"
    title = "An equation with learned parameters"
    latents_predict = True
    is_random = False

    design: EquationDesign
    data: Observations
    prior: Coefficients
    has_extra: bool
    parameters: tuple[Shape, ...]

    @classmethod
    def on(cls, model: Description, data: Observations) -> Equation:
        design: Any = data.design
        parameters = tuple(Shape.under(name, model._learned[name]) for name in design.learned)
        prior = model._layout(design)
        taken = [name for name, value in vars(model._noise).items() if is_learned(value)]
        if both := [name for name in (*taken, *(term.name for term in prior.learned)) if name in design.learned]:
            fault = f" has {listed(both)}, which is also a learned value of the noise or the prior."
            raise InputError(Argument("parameters"), fault, cure="Rename the parameter.")
        return cls(design, data, prior, model._noise._has_extra, parameters)

    @cached_property
    def fitted(self) -> Array:
        return self.design.known(self.data.inputs, self.data.rows)

    def inputs(self, data: Observations) -> Array:
        return self.fitted if data is self.data else self.design.known(data.inputs, data.rows)

    def columns(self, values: Values, inputs: Array | None = None) -> Columns:
        return Columns(self.design, self.fitted if inputs is None else inputs, values)

    @cached_property
    def reference(self) -> Precision:
        """G₀ of Jeffreys' prior on the flat coefficients, whose density is det(XᵀG₀X)^½ over their columns."""
        stated = self.data.noise.covariance
        floor = float(np.median(stated.diagonal)) if self.has_extra else 0.0
        try:
            precision = stated.precision(1.0, floor**0.5)
            if np.isfinite(precision.diagonal).all():
                return precision
        except np.linalg.LinAlgError:
            pass
        return Diagonal(np.ones(self.data.n_rows))

    @cached_property
    def trades(self) -> list[tuple[Array, bool]]:
        """For two terms that can trade places: their parameters' positions (2, S), and whether all priors allow it."""
        prior, found = self.prior, {}
        sharing = np.zeros(len(prior.mean), int)
        for at, term in enumerate(prior.learned, 1):
            sharing[term.columns] = at
        for first, second, order in self.design.trades():
            pair = np.array([[self.design.learned.index(name) for name in names] for names in (first, second)])
            kept = [(each, each[np.ix_(*[order] * each.ndim)]) for each in (prior.mean, prior.values, sharing)]
            alike = all(self.parameters[i].priors == self.parameters[j].priors for i, j in pair.T)
            found[frozenset(pair.ravel().tolist())] = pair, alike and all(np.array_equal(*each) for each in kept)
        return list(found.values())

    @cached_property
    def families(self) -> list[Array]:
        """Each set of T terms that nothing tells apart, as their parameters' positions (T, S)."""
        families: list[list[list[int]]] = []
        for first, second in (pair.tolist() for pair, alike in self.trades if alike):
            taken = {at for family in families for term in family for at in term}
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

    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        raise InputError(
            f"{self.title} cannot be written in PyMC with its coefficients integrated out.",
            cure="Use to_pymc(marginalize=False).",
            argument="marginalize",
        )

    def pullback(self, values: Values, data: Observations, by: Any) -> dict[str, Array]:
        return dict(zip(self.design.learned, self.columns(values).slopes(by.by_table).sum(axis=-1), strict=True))

    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        return []

    def with_latents(self, query: Query, curve: Query) -> Query:
        return query

    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        """`drawn` must hold the parameters too."""
        w = drawn.get(own_name("w", self.parameters), so_far[:, :0])
        return self.columns(drawn, self.inputs(data)).mean(w)

    def tangent(self, centre: Values, values: Values, w: Array, mean_w: Array, data: Observations) -> Array:
        columns = self.columns(centre, self.inputs(data))
        steps = np.column_stack([values[name] - centre[name] for name in self.design.learned])
        return columns.mean(w) + steps @ columns.mean_slopes(mean_w)
