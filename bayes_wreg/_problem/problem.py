"""A model laid out over its data: a mean, a list of random terms, and a row likelihood."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.likelihood import Completed, Likelihood
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._linalg.stacked import Padded
from bayes_wreg._means.mean import LINEAR, Mean
from bayes_wreg._means.pooling import Pool
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.parameter import Parameter, Values, own_name
from bayes_wreg._problem.effects import GroupingEffects, effects_by_grouping
from bayes_wreg._problem.query import COEFFICIENTS, Latent, Query, Sensitivity
from bayes_wreg._terms.term import Term

_AS_STATED = Noise()


def _changed(data: Observations, **fields: Any) -> Observations:
    """The same rows with other fields. Unlike `replace`, this keeps what has been worked out from their inputs."""
    other = copy(data)
    vars(other).update(fields)
    return other


@dataclass(frozen=True, eq=False)
class Problem:
    """y = the mean + the terms + noise.

    A point is a vector of the K hyperparameters, in the order of `parameters`. `values` are the same numbers by name.
    `pools` are an equation's pooled unknowns. They stay when θ is given, since their sds are still learned.
    A sampler may add `further` hyperparameters, for what it cannot integrate out.
    """

    data: Observations | Summaries
    coefficients: Coefficients
    terms: tuple[Term, ...]
    likelihood: Likelihood
    mean: Mean = LINEAR
    pools: Mapping[str, Pool] = field(default_factory=dict)
    pooled_sds: tuple[Parameter, ...] = ()
    further: tuple[Parameter, ...] = ()

    # The hyperparameters.

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Those of the mean come last. The sds of one grouping are one vector, whichever parts they come from."""
        parts: list[Any] = [self.coefficients, self.likelihood, *self.terms]
        by_name = {parameter.name: parameter for part in parts for parameter in part.parameters}
        for sd in self.pooled_sds:
            by_name[sd.name] = by_name[sd.name].followed_by(sd) if sd.name in by_name else sd
        return (*by_name.values(), *self.mean.parameters, *self.further)

    @cached_property
    def entries(self) -> dict[str, slice]:
        """Where each parameter lies in a point."""
        ends = accumulate(parameter.size for parameter in self.parameters)
        return {
            parameter.name: slice(end - parameter.size, end)
            for parameter, end in zip(self.parameters, ends, strict=True)
        }

    @property
    def entry_names(self) -> list[str]:
        return [name for parameter in self.parameters for name in parameter.entry_names]

    @property
    def shown_names(self) -> list[str]:
        """The rows of a summary: the coefficients, and then the hyperparameters, without any effects."""
        design = self.data.design
        hyperparameters = [
            name for parameter in self.parameters if parameter.is_shown for name in parameter.entry_names
        ]
        return [*design.coef_names[: design.n_shown], *hyperparameters]

    def split(self, points: Array) -> dict[str, Array]:
        """Points (…, K) as values by name."""
        batch = points.shape[:-1]
        return {
            parameter.name: points[..., self.entries[parameter.name]].reshape(batch + parameter.shape)
            for parameter in self.parameters
        }

    def join(self, values: Values, batch: tuple[int, ...]) -> Array:
        """The inverse of `split`, for values with the leading axes `batch`."""
        parts = [np.reshape(values[parameter.name], (*batch, parameter.size)) for parameter in self.parameters]
        return np.concatenate([np.empty((*batch, 0)), *parts], axis=-1)

    def gradient(self, points: Array, by: Sensitivity, likelihood: Likelihood | None = None) -> Array:
        """The log marginal likelihood's gradient (…, K), by the chain rule from a solver's derivatives.

        `likelihood` is the one whose rows `by` refers to, if it is not the data's.
        """
        values = self.split(points)
        parts = self.coefficients.pullback(values, by)
        for term in self.terms:
            parts |= {name: slope + parts.get(name, 0.0) for name, slope in term.pullback(values, by).items()}
        if self.likelihood.is_learned:
            parts |= (likelihood or self.likelihood).pullback(values, by)
        # What the Gaussian density does not depend on, such as a Student-t's ν, has no derivative.
        return self.join({name: parts.get(name, 0 * value) for name, value in values.items()}, points.shape[:-1])

    # What kind of problem it is.

    @property
    def is_linear(self) -> bool:
        """Whether the curve is the design matrix times w, and no more."""
        return not self.terms and self.mean.has_fixed_columns

    @property
    def is_gaussian(self) -> bool:
        """Whether the hyperparameters alone fix the closed form, so that no row has an unknown to be sampled."""
        return self.likelihood.is_gaussian and self.mean.has_exact_inputs

    @property
    def is_conjugate(self) -> bool:
        """Whether some unknowns of the rows, or the slopes, would make it linear and Gaussian if they were known."""
        return not self.likelihood.follows_mean and (self.mean.has_exact_inputs or self.mean.has_fixed_columns)

    @property
    def non_gaussian_part(self) -> str:
        """What to blame, at the start of a sentence, if it is not `is_gaussian`."""
        return self.likelihood.title if self.mean.has_exact_inputs else self.mean.title

    def require_gaussian(self, what: str, cure: str = "") -> None:
        """Refuse something called `what`, which has a closed form only if the problem `is_gaussian`."""
        if not self.is_gaussian:
            part = self.likelihood.title if self.mean.has_exact_inputs else "errors in x (input_sd)"
            raise InputError(f"{what} has no closed form under {part}.", cure=cure or self.likelihood.instead)

    @property
    def dof(self) -> int:
        """The rows, less the coefficients with a flat prior and an equation's parameters."""
        n_parameters = sum(parameter.size for parameter in self.parameters if parameter.in_mean and parameter.is_shown)
        return self.data.n_rows - int(np.count_nonzero(self.coefficients.flat)) - n_parameters

    @property
    def coefficient_order(self) -> float:
        """The order below which the coefficients have moments."""
        parts = (self.mean, self.likelihood)
        return min(part.coefficient_order(self.data, self.coefficients.flat) for part in parts)

    # The rows.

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

    @cached_property
    def blocks(self) -> Padded:
        """The sets of rows that no term ties to one another."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        rows = np.arange(self.data.n_rows)
        partitions = [rows, *(codes for term in self.terms for codes in term.partitions)]
        numberings = [np.unique(codes, return_index=True, return_inverse=True) for codes in partitions]
        first_of_level = np.concatenate([first[level] for _, first, level in numberings])
        ties = np.ones(len(first_of_level), bool), (np.tile(rows, len(partitions)), first_of_level)
        return Padded(connected_components(coo_array(ties, shape=(len(rows),) * 2), directed=False)[1])

    def require_learnable(self, integrated: bool) -> None:
        """Before inference, refuse or warn of what the rows cannot tell of the terms."""
        self.mean.require_learnable()
        for term in self.terms:
            data = _changed(self.rows, X=self.mean.typical_columns(self.rows))
            term.require_learnable(data, self.coefficients.flat, integrated)

    # The simpler problems that it becomes.

    def with_table(self, X: Any, y: Array, **fields: Any) -> Problem:
        """The problem whose mean is linear in these columns. `fields` are further changes to the rows."""
        return replace(self, data=_changed(self.rows, X=X, y=y, **fields), mean=LINEAR)

    def given_parameters(self, values: Values) -> Problem:
        """The problem with the linear mean that these values of the mean's parameters give."""
        return self if self.mean.has_fixed_columns else self.with_table(*self.mean.table(values, self.rows))

    def given_rows(self, values: Values, completed: Completed) -> Problem:
        """The problem with the stated Gaussian errors that one point's values and completed rows give."""
        precisions = completed.multipliers / self.likelihood.variance(values)
        stated = StatedNoise("noise_precision", precisions)
        y = self.rows.y if completed.shifts is None else self.rows.y + completed.shifts
        return replace(self, data=_changed(self.rows, y=y, noise=stated), likelihood=Normal(_AS_STATED, stated, ()))

    # What can be asked of its posterior.

    def query(self, data: Observations) -> Query:
        """The curve at some rows."""
        terms = (term for term in self.terms if data.design.has_effects or term.is_in_population)
        inputs = self.mean.inputs(data) | {term.name: term.inputs(data) for term in terms}
        return Query(data.X, inputs, data.offset)

    def size(self, query: Query) -> int:
        """How many values the query asks for."""
        return len(self.coefficients.mean if query.X is None else query.X)

    @property
    def w_name(self) -> str:
        """What a trace calls the coefficients."""
        return own_name("w", self.parameters)

    @cached_property
    def shown_coefficients(self) -> Query:
        """The coefficients, without the effects and smooths among them."""
        n_coefs = len(self.coefficients.mean)
        n_shown = self.data.design.n_shown
        return COEFFICIENTS if n_shown == n_coefs else Query(np.eye(n_shown, n_coefs))

    @cached_property
    def effects(self) -> dict[str, GroupingEffects]:
        """By grouping: the effects of its group terms, and those of the unknowns that are pooled over it."""
        priors = [prior for term in self.terms for prior in term.effects]
        n_theta = sum(parameter.size for parameter in self.parameters if parameter.in_mean)
        return effects_by_grouping(priors, self.pools.values(), len(self.coefficients.mean), n_theta)

    @cached_property
    def latents(self) -> list[Latent]:
        """The variables of a trace that are Gaussian at each point, `w` first."""
        design = self.data.design
        names = design.coef_names[: design.n_shown]
        latents = [Latent(self.w_name, {"coef": names}, names, self.shown_coefficients)] if names else []
        identity = np.eye(len(design.coef_names)) if design.smooths else np.empty(0)
        latents += [Latent(s.trace_name, s.axes, s.entry_names, Query(identity[s.entries])) for s in design.smooths]
        latents += [effects.latent for effects in self.effects.values()]
        for term in self.terms:
            latents += term.latents(self.rows, self.query(self.rows))
        return latents

    @property
    def latent_query(self) -> Query:
        """All of `latents`, one after another."""
        query = self.shown_coefficients
        for latent in self.latents[bool(self.data.design.n_shown) :]:
            query = query.followed_by(latent.query, len(self.coefficients.mean))
        return query

    def whole_w(self, drawn: Mapping[str, Array], count: int) -> Array:
        """(B, D): all the coefficients, from `count` draws of `latents`."""
        w = np.empty((count, len(self.coefficients.mean)))
        w[:, : self.data.design.n_shown] = drawn.get(self.w_name, 0.0)
        for smooth in self.data.design.smooths:
            w[:, smooth.entries] = drawn[smooth.trace_name]
        for pool in (pool for pool in self.pools.values() if pool.is_coefficient):
            effects = self.effects[pool.grouping]
            by_level = drawn[effects.latent.name].reshape(count, pool.slot.size, -1)
            w[:, pool.slot.entries] = by_level[..., effects.columns.index(pool.slot.name)]
        return w

    def curve(self, points: Array, drawn: Mapping[str, Array], data: Observations, centre: Any = None) -> Array:
        """Draws (B, M) of the curve, from those of the hyperparameters and of `latents`.

        `centre` is a point and a mean of w, about which to linearise the mean.
        """
        values = self.split(points)
        w = self.whole_w(drawn, len(points))
        if centre is None:
            curve = self.mean.at(values, w, data)
        else:
            curve = self.mean.tangent(self.split(centre[0]), values, w, centre[1], data)
        for term in self.terms:
            curve = term.curve(drawn, data, curve)
        return curve
