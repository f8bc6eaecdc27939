"""The term that `(x | g)` adds: effects for each level of a grouping, drawn from N(0, diag(sd) · corr · diag(sd))."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Protocol, cast

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed, warn
from bayes_wreg._linalg.levels import is_nested
from bayes_wreg._parts.correlations import Correlations, correlation_root, pairs
from bayes_wreg._parts.description import Description
from bayes_wreg._parts.group_arguments import entry_for, sds_for
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.parameter import Parameter, Values, filled, or_one, trace_labels
from bayes_wreg._parts.priors import Flat, Prior, is_learned
from bayes_wreg._parts.query import Latent, Query, Sensitivity
from bayes_wreg._parts.term import Term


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
    def on(cls, grouping: Grouping, model: Description, size: float) -> Effects:
        """Searches start where the effects are independent at the centre of the rows, however far that is from 0."""
        name, names, given = grouping.name, grouping.names, sds_for(model.group_sd, grouping)
        root = np.diag([size / 2 / or_one(spread) for spread in grouping.spreads])
        for block in grouping.blocks:
            if grouping.intercept in block:
                root[grouping.intercept, block] -= (grouping.centres * root.diagonal())[block]
                _require_near_zero(grouping, block)
        unit, sd, corr = np.linalg.norm(root, axis=1), None, None
        if is_learned(given):
            sd = Parameter.of(f"group_sd.{name}", given, unit, _axis(name, "sd"), names, stretch=1)
        if entries := pairs(grouping.blocks):
            priors = (entry_for(model.group_corr, "group_corr", name),) * len(entries)
            labels = tuple(f"{names[i]}, {names[j]}" for i, j in entries)
            arguments = (f"group_corr.{name}", priors, np.ones(len(entries)), _axis(name, "pair"), labels)
            corr = Correlations(*arguments, signed=True, levels_off_at_zero=False, blocks=grouping.blocks)
            start = np.array([root[i] @ root[j] / (unit[i] * unit[j]) for i, j in entries])
            corr = replace(corr, origin=np.nan_to_num(corr.coordinates(start)).clip(-15, 15))
        return cls(grouping, given, sd, corr)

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

    def require_levels(self, noise: Noise) -> None:
        """Refuse, or warn of, levels that cannot tell its sd."""
        grouping, name = self.grouping, self.grouping.name
        if grouping.n_levels == 1:
            fault = (
                f"The grouping {name!r} has just one level, {grouping.levels[0]!r}, so nothing varies between levels."
            )
            if self.sd is not None:
                raise InputError(fault, cure="Remove its term, or add rows from other levels.", argument="formula")
            warn(fault, cure="Its effect only widens the coefficients' errors.", argument="formula")
        has_colons = len(grouping.labels) > 1 and any(
            ":" in str(label) for label in {*grouping.labels[0], *grouping.labels[-1]}
        )
        if has_colons and (twice := [level for level, times in Counter(grouping.levels).items() if times > 1]):
            fault = f"Two levels of the grouping {name!r} both read {listed(twice)}."
            raise InputError(fault, cure="Take the colons out of the labels.", argument="X")
        rivals = [rival for rival in ("scale", "extra_sd") if is_learned(getattr(noise, rival))]
        if grouping.n_levels == len(grouping.codes) and rivals and self.sd and grouping.intercept is not None:
            warn(
                f"The grouping {name!r} has one row per level, so its effects look like noise: little but the priors "
                "tells its sd from ",
                Argument(rivals[-1]),
                ".",
                cure="Remove its term, or state the noise.",
                argument="formula",
            )

    def require_spare_levels(self, flat: Array, integrated: bool) -> None:
        """With m levels beyond what the columns `flat` (N, ·) absorb, the likelihood falls off as sd⁻ᵐ."""
        grouping, codes = self.grouping, self.grouping.codes
        for name, z, prior in zip(grouping.names, grouping.matrix.T, self.given, strict=True):
            sizes = np.bincount(codes, z**2)
            spare = np.count_nonzero(sizes)
            if not isinstance(prior, Prior) or spare > flat.shape[1] + 1:
                continue
            if flat.shape[1]:
                basis = np.linalg.qr(flat)[0]
                overlap = np.array([np.bincount(codes, z * x) for x in basis.T]) / np.sqrt(sizes.clip(1e-300))
                spare -= np.count_nonzero(np.linalg.svd(overlap, compute_uv=False) > 1 - 1e-10)
            fault = (
                f"The grouping {grouping.name!r} has {grouping.n_levels} levels, which beside the coefficients leave "
                f"{spare} to tell the sd of {name!r}"
            )
            if isinstance(prior, Flat) and spare <= integrated:
                raise InputError(
                    f"{fault}: too few for Flat(), under which ",
                    "the posterior is improper." if integrated else "it has no estimate.",
                    cure=("Give ", Argument("group_sd"), " a proper prior, such as bw.Auto(), or remove the term."),
                    argument="group_sd",
                )
            if not spare:
                cure = "Keep the grouping either as a group term or as an ordinary one."
                warn(f"{fault}, so its posterior is just its prior.", cure=cure, argument="formula")

    def warn_of_boundary(self, estimate: Values) -> None:
        grouping, sds = self.grouping, self.sds(estimate)
        zero = [name for name, sd, given in zip(grouping.names, sds, self.given, strict=True) if sd == 0 != given]
        # Slopes on an input far from zero correlate with the intercept almost perfectly, but not at its centre.
        root = self.root(estimate)
        if grouping.intercept is not None:
            root[grouping.intercept] += grouping.centres @ root
        root = root[sds > 0] * grouping.spreads[sds > 0, None]
        if zero:
            fault = f"the sd of {listed(zero)} is 0"
        elif self.corr is not None and len(root) > 1 and np.linalg.cond(root / _norms(root)) > 1e3:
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


def _require_near_zero(grouping: Grouping, block: range) -> None:
    """At r sds from zero, a slope's correlation with the intercept is within about 1/r² of ±1."""
    for column in block:
        if abs(grouping.centres[column]) > 1e5 * grouping.spreads[column] > 0:
            name = grouping.names[column]
            raise InputError(
                f"{name!r} lies over 100,000 sds from zero, where the intercepts of {grouping.name!r} apply. They "
                "then correlate with its slopes too closely for float64.",
                cure=f"Subtract a typical value, as center({name}) does.",
                argument="formula",
            )


def _warn_of_twins(one: Grouping, other: Grouping) -> None:
    if one.n_levels == other.n_levels and set(one.names) & set(other.names) and is_nested(one.codes, other.codes):
        fault = f"The groupings {one.name!r} and {other.name!r} split the rows alike"
        warn(f"{fault}, so only the priors tell their sds apart.", cure="Keep one of them.", argument="formula")


def _size(noise: Noise, data: Observations) -> float:
    """Of the effects where a search starts: that of y, as for a learned noise; or else of what the columns leave."""
    if is_learned((noise.scale, noise.extra_sd)) or not 0 < data.X.shape[1] <= 200:
        return or_one(data.y.std() or abs(data.y[0]))
    some = slice(None, None, 1 + data.n_rows // 2000)
    X, y = data.dense_X[some], data.y[some]
    X = X / np.abs(X).max(axis=0).clip(1e-300)
    left = y - X @ np.linalg.lstsq(X, y)[0]
    return or_one(np.sqrt(np.mean(left**2) + np.median(data.noise.row_variance[some])))


def _norms(rows: Array) -> Array:
    return np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)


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

    @classmethod
    def on(cls, model: Description, data: Observations) -> Groups:
        size = _size(model._noise, data)
        effects = tuple(Effects.on(grouping, model, size) for grouping in data.groupings)
        for each in effects:
            each.require_levels(model._noise)
        for one, other in combinations((each.grouping for each in effects if each.sd), 2):
            _warn_of_twins(one, other)
        return cls(effects, tuple(part for each in effects for part in (each.sd, each.corr) if part is not None))

    def require_learnable(self, data: Observations, flat: Array, integrated: bool) -> None:
        for each in self.effects:
            if each.grouping.n_levels <= np.count_nonzero(flat) + 1 or not each.grouping.matrix.all():
                each.require_spare_levels(data.dense_X[:, flat], integrated)

    def review(self, estimate: Values) -> None:
        for each in self.effects:
            each.warn_of_boundary(estimate)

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
