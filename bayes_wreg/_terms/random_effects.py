"""The term that `(x | g)` adds: random effects for each level of each grouping."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy.sparse import csr_array

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, listed
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import is_learned
from bayes_wreg._priors.group_arguments import entry_for, sds_for
from bayes_wreg._priors.parameter import Parameter, Values, or_one
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Query
from bayes_wreg._terms.effects import GROUPS, Effects
from bayes_wreg._terms.group_checks import check_groupings
from bayes_wreg._terms.loadings import EffectColumns, Loadings, Sums
from bayes_wreg._terms.term import Term

_MOST_COLUMNS = 200
_MOST_ROWS = 2000
"""The largest least-squares fit that is worth making, just to size the effects where a search starts."""


class ByEffects(Protocol):
    """The derivatives that a solution gives this term."""

    @property
    def effect_moments(self) -> list[Array]:
        """For each grouping, the sum over its levels of E[uuᵀ], where the effects are `Effects.root` times u."""


def _require_distinct_levels(grouping: Grouping) -> None:
    """The labels of `a:b` are joined by a colon, so a colon within one can make two levels read alike."""
    if len(grouping.labels) == 1:
        return
    has_colons = any(":" in str(label) for label in {*grouping.labels[0], *grouping.labels[-1]})
    if has_colons and (repeated := [level for level, times in Counter(grouping.levels).items() if times > 1]):
        fault = f"Two levels of the grouping {grouping.name!r} both read {listed(repeated)}."
        raise InputError(fault, cure="Take the colons out of the labels.", argument="X")


def _size(noise: Noise, data: Observations) -> float:
    """Of the effects where a search starts: that of y, as for a learned noise; or else of what the columns leave."""
    if is_learned((noise.scale, noise.extra_sd)) or not 0 < data.X.shape[1] <= _MOST_COLUMNS:
        return or_one(data.y.std() or abs(data.y[0]))
    sample = slice(None, None, 1 + data.n_rows // _MOST_ROWS)
    y = data.y[sample]
    X = data.dense_X[sample]
    X = X / np.abs(X).max(axis=0).clip(1e-300)
    residuals = y - X @ np.linalg.lstsq(X, y)[0]
    return or_one(np.sqrt(np.mean(residuals**2) + np.median(data.noise.row_variance[sample])))


@dataclass(frozen=True, eq=False)
class Groups(Term):
    """All the groupings of a formula, with the prior of each one's `effects`."""

    name = GROUPS
    title = "A group term such as (1 | g)"
    latents_predict = True
    has_levels = True

    effects: tuple[Effects, ...]
    parameters: tuple[Parameter, ...]
    noise: Noise

    @classmethod
    def on(cls, model: Description, data: Observations) -> Groups:
        size = _size(model._noise, data)
        effects = []
        for grouping in data.groupings:
            _require_distinct_levels(grouping)
            corr_prior = entry_for(model.group_corr, "group_corr", grouping.name)
            sds = sds_for(model.group_sd, grouping.name, data.effect_names[grouping.name])
            effects.append(Effects.on(grouping, sds[: len(grouping.names)], corr_prior, size))
        return cls.of(effects, model._noise)

    @classmethod
    def of(cls, effects: Sequence[Effects], noise: Noise) -> Groups:
        return cls(tuple(effects), tuple(parameter for prior in effects for parameter in prior.parameters), noise)

    def centred(self, data: Observations) -> tuple[Groups, list[Array]]:
        """`Effects.centred`, for each grouping."""
        size = _size(self.noise, data)
        effects, backs = zip(*(prior.centred(size) for prior in self.effects), strict=True)
        return Groups.of(effects, self.noise), list(backs)

    def require_learnable(self, data: Observations, flat: Array, integrated: bool) -> None:
        check_groupings(data, flat, self.noise, [prior.sd_priors for prior in self.effects], integrated)

    def review(self, estimate: Values) -> None:
        for prior in self.effects:
            prior.warn_of_boundary(estimate)

    @cached_property
    def fitted(self) -> Loadings:
        """Its `inputs` at the fitted rows."""
        groupings = [prior.grouping for prior in self.effects]
        parts = {grouping.name: (grouping.codes, grouping.matrix) for grouping in groupings}
        return Loadings(len(groupings[0].codes), parts)

    def inputs(self, data: Observations) -> Loadings:
        """Rows without groupings ask for the population's curve."""
        parts = {}
        for prior, grouping in zip(self.effects, data.groupings, strict=False):
            fitted = prior.grouping
            codes = fitted.codes if grouping is fitted else fitted.locate(grouping, data.rows, data.new_levels)
            parts[fitted.name] = codes, grouping.matrix
        return Loadings(data.n_rows, parts)

    def components(self, data: Observations) -> dict[str, Loadings]:
        parts: dict[str, dict[str, tuple[Array, Array]]] = defaultdict(dict)
        for grouping, (name, (codes, matrix)) in zip(data.groupings, self.inputs(data).parts.items(), strict=True):
            term_of_column = np.repeat(grouping.written, [len(block) for block in grouping.blocks])
            for written in grouping.written:
                parts[written][name] = codes, matrix * (term_of_column == written)
        return {written: Loadings(data.n_rows, of_term) for written, of_term in parts.items()}

    def in_new_levels(self, data: Observations) -> Loadings:
        parts = {
            prior.grouping.name: (np.full(data.n_rows, prior.grouping.n_levels), grouping.matrix)
            for prior, grouping in zip(self.effects, data.groupings, strict=True)
        }
        return Loadings(data.n_rows, parts)

    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        total = 0.0
        for prior in self.effects:
            codes = prior.grouping.codes
            Z = prior.grouping.matrix
            total = total + xp.dot(xp.dot(Z, prior.covariance(values, xp)), Z.T) * (codes[:, None] == codes)
        return total

    def covariances(self, values: Values, blocks: Array) -> Array:
        total = np.zeros((1, 1, 1, 1))
        for prior in self.effects:
            codes = prior.grouping.codes[blocks]
            loadings = (prior.grouping.matrix @ prior.root(values))[..., blocks, :]
            total = total + (loadings @ loadings.mT) * (codes[:, :, None] == codes[:, None])
        return total

    @property
    def partitions(self) -> list[Array]:
        return [prior.grouping.codes for prior in self.effects]

    def level_variance(self, values: Values) -> Array:
        """The diagonal of `covariance`."""
        return np.sum(self.columns(values, self.fitted).entries ** 2, axis=1)

    # The term as low-rank columns ZΛ, on standardised effects u: grouping after grouping, and level after level.

    @cached_property
    def _starts(self) -> Array:
        """The first column of each grouping, and then the number of columns."""
        return np.cumsum([0, *(prior.grouping.n_levels * prior.size for prior in self.effects)])

    @property
    def n_effects(self) -> int:
        return int(self._starts[-1])

    def columns(self, values: Values, loadings: Loadings) -> EffectColumns:
        """At one point. The effects of levels that the fit never saw come after all the others."""
        index = [np.empty((len(loadings), 0), np.int64)]
        entries = [np.empty((len(loadings), 0))]
        width = self.n_effects
        for prior, start in zip(self.effects, self._starts, strict=False):
            if prior.grouping.name not in loadings.parts:
                continue
            codes, weights = loadings.parts[prior.grouping.name]
            first = start + codes * prior.size
            is_unseen = codes >= prior.grouping.n_levels
            if is_unseen.any():
                unseen, positions = np.unique(codes[is_unseen], return_inverse=True)
                first[is_unseen] = width + positions * prior.size
                width += len(unseen) * prior.size
            index.append(first[:, None] + np.arange(prior.size))
            entries.append(weights @ prior.root(values))
        return EffectColumns(np.hstack(index), np.hstack(entries), width)

    def tables(self, values: Values, count: int) -> Array:
        """(B, effects, N): `columns` at the fitted rows, in full, for a batch of `count` points."""
        n_rows = len(self.fitted)
        tables = np.zeros((count, self.n_effects, n_rows))
        for prior, start in zip(self.effects, self._starts, strict=False):
            columns = start + prior.grouping.codes[:, None] * prior.size + np.arange(prior.size)
            tables[:, columns, np.arange(n_rows)[:, None]] = prior.grouping.matrix @ prior.root(values)
        return tables

    def matrix(self, values: Values, query: Query, size: int) -> Array:
        """`columns` as a dense matrix, for a query of `size` values."""
        inputs = query.inputs.get(self.name, Loadings(0, {}))
        if isinstance(inputs, Sums):
            return inputs.A @ self.columns(values, inputs.loadings).sparse()
        return self.columns(values, inputs.as_last_of(size)).dense()

    def sparse(self, values: Values, query: Query, size: int) -> Any:
        """The same as a sparse matrix."""
        inputs = query.inputs.get(self.name, Loadings(0, {}))
        if isinstance(inputs, Sums):
            return csr_array(self.matrix(values, query, size))
        return self.columns(values, inputs.as_last_of(size)).sparse()

    def moments(self, root: Array) -> list[Array]:
        """`ByEffects.effect_moments`, from a root of the second moment of u."""
        moments = []
        for prior, rows in zip(self.effects, np.split(root, self._starts[1:-1]), strict=True):
            by_level = rows.reshape(prior.grouping.n_levels, prior.size, -1)
            moments.append(np.einsum("lic,ljc->ij", by_level, by_level))
        return moments

    def pullback(self, values: Values, by: ByEffects) -> dict[str, Array]:
        gradient: dict[str, Array] = {}
        for prior, moments in zip(self.effects, by.effect_moments, strict=True):
            gradient |= prior.pullback(values, moments)
        return gradient

    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        for prior, (codes, matrix) in zip(self.effects, self.inputs(data).parts.values(), strict=True):
            effects = drawn[prior.trace_name].reshape(len(so_far), prior.grouping.n_levels, -1)
            for column, z in enumerate(matrix.T):
                so_far = so_far + effects[:, codes, column] * z
        return so_far
