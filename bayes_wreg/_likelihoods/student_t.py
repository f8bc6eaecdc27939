"""Student-t noise, as a Gamma(ν/2, ν/2) multiplier on each row's precision."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy.special import betaln, gammaincinv, stdtr

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.likelihood import Augmented
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values

_TAIL = 0.2
"""The share of smallest multipliers, which make the tails and so get as many components as all the rest."""
_GOLDEN = (5**0.5 - 1) / 2
_FEW_DRAWS = 1000
"""Up to this many draws, one multiplier each would leave an interval off by nearly 1% of an sd, so each gets eight."""


def _gamma_quantiles(half: Any, levels: Array) -> Array:
    return np.maximum(gammaincinv(half, levels) / half, 1e-100)


class StudentT(Augmented):
    title = "Student-t noise (dof)"
    spread = "Student-t scale"
    instead = "row_weight shows which rows were discounted, and loo() compares fits."

    @classmethod
    def on(cls, noise: Noise, data: Observations | Summaries, alone: bool) -> Self:
        if not data.noise.covariance.uncorrelated.all():
            raise InputError(
                f"{cls.title} treats rows as independent, so it cannot take a full matrix as {data.noise.argument}.",
                cure="Give one error per row, or leave dof out.",
                argument=data.noise.argument,
            )
        found = super().on(noise, data, alone)
        if not isinstance(noise.dof, Prior):
            return found
        dof = Parameter.of("dof", noise.dof, noise.dof._typical() or 5.0, levels_off_at_infinity=True)
        return replace(found, parameters=(*found.parameters, dof))

    def describe(self) -> str:
        return "Student-t noise, "

    def dof(self, values: Values) -> Any:
        return values.get("dof", self.noise.dof)

    def _per_row(self, values: Values) -> Array:
        return np.asarray(self.dof(values))[..., None]

    def log_density(self, values: Values, residuals: Array) -> Array:
        dof = self._per_row(values)
        spread = dof * self.variance(values)
        return -betaln(dof / 2, 0.5) - 0.5 * np.log(spread) - (dof + 1) / 2 * np.log1p(residuals**2 / spread)

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return np.log(np.maximum(stdtr(self._per_row(values), residuals / np.sqrt(self.variance(values))), 1e-300))

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return np.sqrt(self.variance(values)) * rng.standard_t(self._per_row(values), (size, len(self.stated.values)))

    def impute(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
        variance, dof = self.variance(values), self._per_row(values)
        shape, rate = (dof + 1) / 2, (dof + residuals**2 / variance) / 2
        return (shape / rate if rng is None else rng.gamma(shape, 1 / rate)) / variance, shape / rate

    def variance_ratio(self, values: Values) -> Array:
        dof = self._per_row(values)
        return 1 / np.where(dof > 2, 1 - 2 / dof, 1.0)

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        # D flat coefficients have a tail of order N(ν + 1) − D. With one row to spare, a small ν takes that below 2.
        return 2.0 if is_learned(self.noise.dof) and flat.any() and data.n_rows <= flat.sum() + 1 else np.inf

    def moment_order(self, values: Values) -> float:
        # A learned ν has some mass below 2, whatever its draws show.
        least = float(np.min(self.dof(values)))
        return 1.0 if least <= 1 else 2.0 if least <= 2 or is_learned(self.noise.dof) else np.inf

    def multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        # Every other draw takes a level from the tail. Within each half, evenly spaced levels go to the points on a
        # lattice, so that narrow and wide noise each meet all of them.
        half, shares, levels = np.broadcast_to(self.dof(values) / 2, size), *np.empty((2, size))
        spread = np.log(self.of(self.stated.rows_alone(slice(1))).variance(values).clip(1e-300)).sum(axis=-1)
        edges = (0, _TAIL, 1) if size > 1 else (0, 1)
        for first, (low, high) in enumerate(pairwise(edges)):
            ranked = first + 2 * np.argsort((spread + 1 / half)[first::2])
            steps = np.arange(len(ranked))
            levels[ranked[np.argsort(steps * _GOLDEN % 1)]] = low + (high - low) * (steps + 0.5) / len(steps)
            shares[ranked] = (high - low) * size / len(steps)
        return shares, _gamma_quantiles(half, levels)

    def several_multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        if size > _FEW_DRAWS:
            return super().several_multipliers(values, size)
        levels = (np.random.default_rng(0).permutation(8 * size).reshape(8, size) + 0.5) / (8 * size)
        return np.full(levels.shape, 1 / 8), _gamma_quantiles(self.dof(values) / 2, levels)
