"""The term that `(x | g)` adds: effects for each level of a grouping, drawn from N(0, diag(sd) · corr · diag(sd))."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed, warn
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.correlations import (
    LKJ,
    Correlations,
    correlation_factor,
    correlation_root,
    correlations_of,
    pairs,
)
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.group_arguments import entry_for, sds_for
from bayes_wreg._priors.parameter import Parameter, Values, filled, or_one, trace_labels
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query, Sensitivity
from bayes_wreg._terms.group_checks import check_groupings, far_slopes
from bayes_wreg._terms.term import Term

_FARTHEST_START = 15.0
"""In atanh of a correlation. Much beyond this, float64 cannot tell the correlation from ±1."""
_SINGULAR = 1e3
"""Effects whose correlations have a factor of a larger condition number correlate perfectly, to about six digits."""


class ByEffects(Protocol):
    @property
    def effect_moments(self) -> list[Array]:
        """For each grouping, the sum over its levels of E[uuᵀ], where the effects are `Effects.root` times u."""


@dataclass(frozen=True, eq=False)
class Loadings:
    """M values in terms of effects: by grouping, a level (M,) and weights on its effects (M, k). The rest weigh 0."""

    size: int
    parts: Mapping[str, tuple[Array, Array]]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: Any) -> Loadings:
        parts = {name: (codes[rows], weights[rows]) for name, (codes, weights) in self.parts.items()}
        return Loadings(len(np.broadcast_to(False, self.size)[rows]), parts)

    def padded(self, before: int, after: int) -> Loadings:
        """Among further values in which no effect takes part."""
        parts = {
            name: (np.pad(codes, (before, after)), np.pad(weights, ((before, after), (0, 0))))
            for name, (codes, weights) in self.parts.items()
        }
        return Loadings(before + self.size + after, parts)

    def combined(self, A: Array) -> Sums:
        return Sums(A, self)


@dataclass(frozen=True, eq=False)
class Sums:
    """`A` times the values of `loadings`."""

    A: Array
    loadings: Loadings

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, rows: Any) -> Sums:
        return Sums(self.A[rows], self.loadings)

    def combined(self, A: Array) -> Sums:
        return Sums(A @ self.A, self.loadings)


@dataclass(frozen=True, eq=False)
class Effects:
    """One grouping's prior. `given` has a number or a prior for each column's sd; `sd` and `corr` are learned."""

    grouping: Grouping
    given: tuple[Any, ...]
    sd: Parameter | None
    corr: Correlations | None

    @classmethod
    def on(cls, grouping: Grouping, sds: tuple[Any, ...], corr_prior: LKJ, size: float) -> Effects:
        """`size` is that of the effects where a search starts.

        It starts where they are independent at the centre of the rows, however far that is from 0.
        """
        name = grouping.name
        root = np.diag([size / 2 / or_one(spread) for spread in grouping.spreads])
        for block in grouping.blocks:
            if grouping.intercept in block:
                root[grouping.intercept, block] -= (grouping.centres * root.diagonal())[block]

        sd = None
        if is_learned(sds):
            unit = np.linalg.norm(root, axis=1)
            sd = Parameter.of(f"group_sd.{name}", sds, unit, _axis(name, "sd"), grouping.names, sd_power=1)

        corr = None
        if entries := pairs(grouping.blocks):
            corr = Correlations(
                f"group_corr.{name}",
                (corr_prior,) * len(entries),
                np.ones(len(entries)),
                _axis(name, "pair"),
                tuple(f"{grouping.names[i]}, {grouping.names[j]}" for i, j in entries),
                signed=True,
                levels_off_at_zero=False,
                blocks=grouping.blocks,
            )
            start = corr.coordinates(correlations_of(root, grouping.blocks))
            corr = replace(corr, origin=np.nan_to_num(start).clip(-_FARTHEST_START, _FARTHEST_START))
        return cls(grouping, sds, sd, corr)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in (self.sd, self.corr) if parameter is not None)

    def sds(self, values: Values, xp: Any = np) -> Any:
        """(…, k)."""
        if self.sd is None:
            return np.array(self.given)
        learned = values[self.sd.name]
        return xp.stack([entry + 0 * learned[..., 0] for entry in filled(self.given, learned)], axis=-1)

    def _correlation_root(self, values: Values) -> Array:
        if self.corr is None:
            return np.eye(len(self.given))
        return correlation_root(values[self.corr.name], self.grouping.blocks)

    def root(self, values: Values) -> Array:
        """Λ (…, k, k), with ΛΛᵀ the covariance of one level's effects."""
        return self.sds(values)[..., None] * self._correlation_root(values)

    def covariance(self, values: Values, xp: Any) -> Any:
        """(k, k), at one point."""
        sd, corr = self.sds(values, xp), np.eye(len(self.given))
        if self.corr is not None:
            for at, (i, j) in enumerate(pairs(self.grouping.blocks)):
                both = np.zeros((len(self.given),) * 2)
                both[i, j] = both[j, i] = 1
                corr = corr + values[self.corr.name][at] * both
        return sd[:, None] * corr * sd[None, :]

    def pullback(self, values: Values, moments: Array) -> dict[str, Array]:
        """The log marginal's derivative by ΛΛᵀ is ½ Λ⁻ᵀ Σ(E[uuᵀ] − I) Λ⁻¹."""
        identity, root, gradient = np.eye(len(self.given)), self._correlation_root(values), {}
        inverse = np.linalg.inv(root)
        half = inverse.mT @ (moments - self.grouping.n_levels * identity)
        if self.sd is not None:
            learned = [isinstance(entry, Prior) for entry in self.given]
            gradient[self.sd.name] = (half * root).sum(axis=-1)[..., learned] / values[self.sd.name]
        if self.corr is not None:
            rows, columns = np.transpose(pairs(self.grouping.blocks))
            gradient[self.corr.name] = (half @ inverse)[..., rows, columns]
        return gradient

    @property
    def trace_name(self) -> str:
        return f"effects.{self.grouping.name}".replace("/", "_")

    @property
    def axes(self) -> dict[str, list[Any]]:
        name, grouping = self.grouping.name, self.grouping
        return {_axis(name, "level"): trace_labels(grouping.levels), _axis(name, "column"): list(grouping.names)}

    def query(self, n_coefs: int) -> Query:
        """Its effects, level after level."""
        count, k = self.grouping.n_levels, len(self.given)
        parts = {self.grouping.name: (np.repeat(np.arange(count), k), np.tile(np.eye(k), (count, 1)))}
        return Query(np.broadcast_to(0.0, (count * k, n_coefs)), {Groups.name: Loadings(count * k, parts)})

    def warn_of_boundary(self, estimate: Values) -> None:
        grouping = self.grouping
        sds = self.sds(estimate)
        vanished = [name for name, sd, prior in zip(grouping.names, sds, self.given, strict=True) if sd == 0 != prior]
        if vanished:
            fault = f"the sd of {listed(vanished)} is 0"
        elif self._correlates_perfectly(estimate):
            fault = "its effects correlate perfectly"
        else:
            return
        warn(
            f"The estimate for the grouping {grouping.name!r} lies on the boundary: {fault}. That is a singular fit, "
            "whose errors leave out variation that the data cannot rule out.",
            cure=(
                "Use ",
                Argument("integrate", 'method="auto"'),
                ", which integrates over it, or a simpler group term.",
            ),
            argument="group_sd",
        )

    def _correlates_perfectly(self, estimate: Values) -> bool:
        """Slopes on an input far from zero correlate with the intercept almost perfectly, so the test is centred."""
        root = self.root(estimate)
        for block in self.grouping.blocks:
            varying = [column for column in block if root[column].any()]
            if len(varying) > 1:
                centred = np.linalg.qr(self.grouping.matrix[:, varying], mode="r") @ root[varying]
                if np.linalg.cond(correlation_factor(centred)) > _SINGULAR:
                    return True
        return False

    def centred(self, size: float) -> tuple[Effects, Array]:
        """The same model over centred columns, and the matrix that takes their effects back to these.

        Only a block with a slope far from zero changes, and only if its covariance is learned whole.
        """
        grouping = self.grouping
        far = set(far_slopes(grouping))
        back = np.eye(len(self.given))
        for block in grouping.blocks:
            if far & set(block) and all(isinstance(self.given[column], Prior) for column in block):
                back[np.ix_(block, block)] = np.linalg.inv(_centring(grouping.matrix[:, block]))
        if self.corr is None or np.array_equal(back, np.eye(len(back))):
            return self, back
        centred = replace(grouping, matrix=grouping.matrix @ back)
        return Effects.on(centred, self.given, LKJ(self.corr.eta), size), back


def _centring(columns: Array) -> Array:
    """The unit upper triangle R with `columns` = QR, for orthogonal Q. After an intercept, Q's columns are centred."""
    triangle = np.asarray(np.linalg.qr(columns, mode="r"))
    return triangle / triangle.diagonal()[:, None]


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
    if is_learned((noise.scale, noise.extra_sd)) or not 0 < data.X.shape[1] <= 200:
        return or_one(data.y.std() or abs(data.y[0]))
    some = slice(None, None, 1 + data.n_rows // 2000)
    X, y = data.dense_X[some], data.y[some]
    X = X / np.abs(X).max(axis=0).clip(1e-300)
    left = y - X @ np.linalg.lstsq(X, y)[0]
    return or_one(np.sqrt(np.mean(left**2) + np.median(data.noise.row_variance[some])))


def _axis(grouping: str, what: str) -> str:
    return f"{grouping}_{what}".replace("/", "_")


@dataclass(frozen=True, eq=False)
class Groups(Term):
    """All the groupings of a formula."""

    name = "groups"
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
            effects.append(Effects.on(grouping, sds_for(model.group_sd, grouping), corr_prior, size))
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
        check_groupings(data, flat, self.noise, [prior.given for prior in self.effects], integrated)

    def review(self, estimate: Values) -> None:
        for prior in self.effects:
            prior.warn_of_boundary(estimate)

    def in_new_levels(self, data: Observations) -> Loadings:
        both = zip((each.grouping for each in self.effects), data.groupings, strict=True)
        return Loadings(
            data.n_rows, {own.name: (np.full(data.n_rows, own.n_levels), given.matrix) for own, given in both}
        )

    def inputs(self, data: Observations) -> Loadings:
        parts = {}
        for own, given in zip((each.grouping for each in self.effects), data.groupings, strict=False):
            codes = own.codes if given is own else own.locate(given, data.rows, data.new_levels)
            parts[own.name] = (codes, given.matrix)
        return Loadings(data.n_rows, parts)

    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        total = 0.0
        for each in self.effects:
            codes, Z = each.grouping.codes, each.grouping.matrix
            total = total + xp.dot(xp.dot(Z, each.covariance(values, xp)), Z.T) * (codes[:, None] == codes)
        return total

    def level_variance(self, values: Values) -> Array:
        """The diagonal of `covariance`."""
        return np.sum(np.hstack([each.grouping.matrix @ each.root(values) for each in self.effects]) ** 2, axis=1)

    def pullback(self, values: Values, data: Observations, by: Sensitivity) -> dict[str, Array]:
        both = zip(self.effects, cast(ByEffects, by).effect_moments, strict=True)
        return {name: part for each, moments in both for name, part in each.pullback(values, moments).items()}

    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        return [
            Latent(
                each.trace_name,
                each.axes,
                [
                    f"{each.trace_name}[{level}, {name}]"
                    for level in each.grouping.levels
                    for name in each.grouping.names
                ],
                each.query(curve.X.shape[1]),
            )
            for each in self.effects
        ]

    def with_latents(self, query: Query, curve: Query) -> Query:
        before, own = query.matrix(curve.X.shape[1]), [each.query(0).inputs[self.name] for each in self.effects]
        total, done, parts = sum(map(len, own)), 0, {}
        for loadings in own:
            parts.update(loadings.padded(done, total - done - len(loadings)).parts)
            done += len(loadings)
        return Query(np.pad(before, ((0, total), (0, 0))), {self.name: Loadings(total, parts)})

    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        for each, (codes, matrix) in zip(self.effects, self.inputs(data).parts.values(), strict=True):
            effects = drawn[each.trace_name].reshape(len(so_far), -1, len(each.given))
            for column, z in enumerate(matrix.T):
                so_far = so_far + effects[:, codes, column] * z
        return so_far
