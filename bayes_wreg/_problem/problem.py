"""A model laid out over its data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.likelihood import Likelihood
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.parameter import Parameter, Values, own_name
from bayes_wreg._problem.query import COEFFICIENTS, Latent, Query, Sensitivity
from bayes_wreg._terms.term import Term


@dataclass(frozen=True, eq=False)
class Problem:
    """y = Xw + the further terms + noise. A point holds the K hyperparameters, in the order of `parameters`."""

    data: Observations | Summaries
    coefficients: Coefficients
    terms: tuple[Term, ...]
    likelihood: Likelihood

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return sum((term.parameters for term in self.terms), self.coefficients.parameters + self.likelihood.parameters)

    @cached_property
    def entries(self) -> dict[str, slice]:
        """Where each parameter lies in a point."""
        ends = accumulate(parameter.size for parameter in self.parameters)
        return {each.name: slice(end - each.size, end) for each, end in zip(self.parameters, ends, strict=True)}

    @property
    def entry_names(self) -> list[str]:
        return [name for parameter in self.parameters for name in parameter.entry_names]

    def split(self, points: Array) -> dict[str, Array]:
        """Points (…, K) as values by name."""
        return {
            each.name: points[..., self.entries[each.name]].reshape(points.shape[:-1] + each.shape)
            for each in self.parameters
        }

    def join(self, values: Values, batch: tuple[int, ...]) -> Array:
        """The inverse of `split`, for values with the leading axes `batch`."""
        parts = [np.reshape(values[each.name], (*batch, each.size)) for each in self.parameters]
        return np.concatenate([np.empty((*batch, 0)), *parts], axis=-1)

    @property
    def rows(self) -> Observations:
        return self.require_rows("This")

    def require_rows(self, what: str) -> Observations:
        """The rows, for something called `what` that needs them."""
        if not isinstance(self.data, Observations):
            raise InputError(
                f"{what} needs the rows, and a fit from summaries does not keep them.", cure="Fit rows in memory."
            )
        return self.data

    @property
    def dof(self) -> int:
        """The rows, less the coefficients with a flat prior and an equation's parameters."""
        n_parameters = sum(each.in_mean for each in self.parameters)
        return self.data.n_rows - int(np.count_nonzero(self.coefficients.flat)) - n_parameters

    def query(self, data: Observations) -> Query:
        """The mean at some rows."""
        return Query(data.X, {term.name: term.inputs(data) for term in self.terms}, data.offset)

    def size(self, query: Query) -> int:
        return len(self.coefficients.mean if query.X is None else query.X)

    @property
    def w_name(self) -> str:
        """What a trace calls the coefficients."""
        return own_name("w", self.parameters)

    @cached_property
    def latents(self) -> list[Latent]:
        """The Gaussian variables of a trace, `w` first."""
        names = self.data.design.coef_names
        found = [Latent(self.w_name, {"coef": names}, names, COEFFICIENTS)] if names else []
        return found + [latent for term in self.terms for latent in term.latents(self.rows, self.query(self.rows))]

    @property
    def latent_query(self) -> Query:
        """All of `latents`, one after another."""
        query = COEFFICIENTS
        for term in self.terms:
            query = term.with_latents(query, self.query(self.rows))
        return query

    def gradient(self, points: Array, by: Sensitivity, likelihood: Likelihood | None = None) -> Array:
        """The log marginal's gradient (…, K). `likelihood` is the one whose rows `by` refers to, if not the data's."""
        values = self.split(points)
        parts = self.coefficients.pullback(values, by)
        if self.likelihood.is_learned:
            parts |= (likelihood or self.likelihood).pullback(values, by)
        for term in self.terms:
            parts |= term.pullback(values, self.rows, by)
        # What the Gaussian density does not depend on, such as a Student-t's ν, has no derivative.
        return self.join({name: parts.get(name, 0 * value) for name, value in values.items()}, points.shape[:-1])
