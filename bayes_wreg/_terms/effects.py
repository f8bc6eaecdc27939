"""The prior of one grouping's random effects: each level's are N(0, diag(sd) · corr · diag(sd))."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array, level_sums
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import Argument, listed, warn
from bayes_wreg._priors.correlations import (
    LKJ,
    Correlations,
    correlation_factor,
    correlation_root,
    correlations_of,
    pairs,
)
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.group_arguments import axis_name, sd_name
from bayes_wreg._priors.parameter import Parameter, Values, filled, or_one
from bayes_wreg._terms.group_checks import far_slopes

GROUPS = "groups"
"""The key of the random effects among a query's inputs."""

_FARTHEST_START = 15.0
"""In atanh of a correlation. Much beyond this, float64 cannot tell the correlation from ±1."""
_SINGULAR = 1e3
"""Effects whose correlations have a factor of a larger condition number correlate perfectly, to about six digits."""


@dataclass(frozen=True, eq=False)
class Effects:
    """One grouping's prior. `sd_priors` has a number or a prior for each column's sd; `sd` and `corr` are learned."""

    grouping: Grouping
    sd_priors: tuple[Any, ...]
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
            sd = Parameter.of(sd_name(name), sds, unit, axis_name(name, "sd"), grouping.names, sd_power=1)

        corr = None
        if entries := pairs(grouping.blocks):
            corr = Correlations(
                f"group_corr.{name}",
                (corr_prior,) * len(entries),
                np.ones(len(entries)),
                axis_name(name, "pair"),
                tuple(f"{grouping.names[i]}, {grouping.names[j]}" for i, j in entries),
                signed=True,
                levels_off_at_zero=False,
                blocks=grouping.blocks,
            )
            start = corr.coordinates(correlations_of(root, grouping.blocks))
            corr = replace(corr, origin=np.nan_to_num(start).clip(-_FARTHEST_START, _FARTHEST_START))
        return cls(grouping, sds, sd, corr)

    @property
    def size(self) -> int:
        """k, the number of effects in a level."""
        return len(self.sd_priors)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in (self.sd, self.corr) if parameter is not None)

    def sds(self, values: Values, xp: Any = np) -> Any:
        """(…, k)."""
        if self.sd is None:
            return np.array(self.sd_priors)
        learned = values[self.sd.name]
        return xp.stack([entry + 0 * learned[..., 0] for entry in filled(self.sd_priors, learned)], axis=-1)

    def _correlation_root(self, values: Values) -> Array:
        if self.corr is None:
            return np.eye(self.size)
        return correlation_root(values[self.corr.name], self.grouping.blocks)

    def root(self, values: Values) -> Array:
        """Λ (…, k, k), with ΛΛᵀ the covariance of one level's effects."""
        return self.sds(values)[..., None] * self._correlation_root(values)

    def covariance(self, values: Values, xp: Any) -> Any:
        """(k, k), at one point."""
        sd = self.sds(values, xp)
        corr = np.eye(self.size)
        if self.corr is not None:
            for at, (i, j) in enumerate(pairs(self.grouping.blocks)):
                both = np.zeros((self.size,) * 2)
                both[i, j] = both[j, i] = 1
                corr = corr + values[self.corr.name][at] * both
        return sd[:, None] * corr * sd[None, :]

    def pullback(self, values: Values, moments: Array) -> dict[str, Array]:
        """The log marginal's derivative by ΛΛᵀ is ½ Λ⁻ᵀ Σ(E[uuᵀ] − I) Λ⁻¹."""
        root = self._correlation_root(values)
        inverse = np.linalg.inv(root)
        half = inverse.mT @ (moments - self.grouping.n_levels * np.eye(self.size))

        gradient = {}
        if self.sd is not None:
            learned = [isinstance(entry, Prior) for entry in self.sd_priors]
            sds = values[self.sd.name]  # Those of pooled unknowns come after its own.
            gradient[self.sd.name] = np.zeros(sds.shape)
            gradient[self.sd.name][..., : self.sd.size] = (half * root).sum(axis=-1)[..., learned] / sds[
                ..., : self.sd.size
            ]
        if self.corr is not None:
            rows, columns = np.transpose(pairs(self.grouping.blocks))
            gradient[self.corr.name] = (half @ inverse)[..., rows, columns]
        return gradient

    @property
    def trace_name(self) -> str:
        return f"effects.{self.grouping.name}".replace("/", "_")

    def at_rows(self, effects: Array) -> Array:
        """(…, N): what the effects (…, levels, k) add to the fitted rows."""
        return np.vecdot(effects[..., self.grouping.codes, :], self.grouping.matrix)

    def draw(self, values: Values, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """(*shape, N): `at_rows` for draws from the prior. A batch of values lies along the last axis of `shape`."""
        return self.at_rows(rng.standard_normal((*shape, self.grouping.n_levels, self.size)) @ self.root(values).mT)

    def covariance_times(self, values: Values, vectors: Array) -> Array:
        """The covariance that these effects give the fitted rows, times vectors (B, N), for a batch of values."""
        grouping = self.grouping
        sums = np.stack(
            [level_sums(grouping.codes, vectors * z, grouping.n_levels) for z in grouping.matrix.T], axis=-1
        )
        root = self.root(values)
        return self.at_rows(sums @ root @ root.mT)

    def warn_of_boundary(self, estimate: Values) -> None:
        grouping = self.grouping
        sds = self.sds(estimate)
        vanished = [
            name for name, sd, prior in zip(grouping.names, sds, self.sd_priors, strict=True) if sd == 0 != prior
        ]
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
        back = np.eye(self.size)
        for block in grouping.blocks:
            if far & set(block) and all(isinstance(self.sd_priors[column], Prior) for column in block):
                back[np.ix_(block, block)] = np.linalg.inv(_centring(grouping.matrix[:, block]))
        if self.corr is None or np.array_equal(back, np.eye(len(back))):
            return self, back
        centred = replace(grouping, matrix=grouping.matrix @ back)
        return Effects.on(centred, self.sd_priors, LKJ(self.corr.eta), size), back


def _centring(columns: Array) -> Array:
    """The unit upper triangle R with `columns` = QR, for orthogonal Q. After an intercept, Q's columns are centred."""
    triangle = np.asarray(np.linalg.qr(columns, mode="r"))
    return triangle / triangle.diagonal()[:, None]
