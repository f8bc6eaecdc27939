"""A model laid out over its data: the prior, the noise, the kernel, and the values to be learned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import InputError
from bayes_wreg._parts.coefficients import CoefPrior
from bayes_wreg._parts.noise import Noise, full_covariance, row_variance
from bayes_wreg._parts.priors import Prior, is_learned
from bayes_wreg.kernels import _Kernel

Values = Mapping[str, Any]
"""Learned values by their names in `hyper`. Each has its `Unknown`'s shape, after any leading batch axes."""


@dataclass(frozen=True)
class Unknown:
    """One learned value, or one vector of them.

    Attributes:
        name: Its name in `hyper`.
        kind: The argument it stands for, such as "prior_sd", "scale" or "lengthscale".
        priors: One prior per entry.
        dim, labels: The name of its axis, and a label per entry; None for a scalar.
    """

    name: str
    kind: str
    priors: tuple[Prior, ...]
    dim: str | None = None
    labels: tuple[Any, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.labels is None else (len(self.labels),)

    @property
    def positive(self) -> tuple[bool, ...]:
        """Whether each entry is confined to positive values."""
        return tuple(self.kind != "scale_slope" or prior._positive for prior in self.priors)

    @property
    def entry_names(self) -> list[str]:
        return [self.name] if self.labels is None else [f"{self.name}[{label}]" for label in self.labels]


def _filled(given: Sequence[Any], learned: Any) -> tuple[Any, ...]:
    """A list of numbers and priors, with the entries of `learned` in place of the priors."""
    places = np.cumsum([isinstance(entry, Prior) for entry in given]) - 1
    return tuple(
        learned[..., int(place)] if isinstance(entry, Prior) else entry
        for entry, place in zip(given, places, strict=True)
    )


@dataclass(frozen=True, eq=False)
class Specification:
    """Everything about a fit but its rows. No `Auto()` is left, and the kernel's columns are positions.

    Its methods take learned values as NumPy arrays or, with `xp=pytensor.tensor`, as tensors.
    """

    prior: CoefPrior
    noise: Noise
    kernel: _Kernel | None = None
    group_labels: tuple[Any, ...] = ()
    covariate_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self._slopes) != len(self.covariate_names):
            raise InputError(
                f"scale_slope has {len(self._slopes)} entries, but noise_covariates has {len(self.covariate_names)} "
                "columns. Give one entry per column, or a single one for all."
            )

    @property
    def _slopes(self) -> tuple[Any, ...]:
        slope = self.noise.scale_slope
        return slope if isinstance(slope, tuple) and self.covariate_names else (slope,) * len(self.covariate_names)

    @cached_property
    def unknowns(self) -> tuple[Unknown, ...]:
        found = [
            Unknown(term.name, "prior_sd" if term.is_sd else "prior_precision", (term.prior,))
            for term in self.prior.learned
        ]

        def add(name: str, given: Any, dim: str = "", labels: Sequence[Any] = ()) -> None:
            kind = name.rpartition(".")[2]
            if isinstance(given, Prior):
                found.append(Unknown(name, kind, (given,)))
            elif is_learned(given):
                places = [index for index, entry in enumerate(given) if isinstance(entry, Prior)]
                found.append(
                    Unknown(name, kind, tuple(given[i] for i in places), dim, tuple(labels[i] for i in places))
                )

        for name in ("scale", "extra_sd"):
            given = getattr(self.noise, name)
            add(name, (given,) * len(self.group_labels) or given, "noise_group", self.group_labels)
        add("scale_slope", self._slopes, "noise_covariate", self.covariate_names)
        add("dof", self.noise.dof)
        if self.kernel is not None:
            for name, index, _, given in self.kernel._arguments():
                add(name, given, f"{name}_input", self.kernel._leaves()[index].columns)
        return tuple(found)

    def noise_terms(self, values: Values, stated: StatedNoise, xp: Any = np) -> tuple[Any, Any]:
        """The factor on each row's stated sd, and its extra sd. Both broadcast to (…, N)."""

        def per_row(name: str) -> Any:
            if name not in values:
                return getattr(self.noise, name)
            return values[name][..., None] if stated.groups is None else values[name][..., stated.groups]

        factor = per_row("scale")
        if stated.covariates is not None:
            slopes = _filled(self._slopes, values.get("scale_slope"))
            slope = xp.stack([entry + 0 * sum(slopes) for entry in slopes], axis=-1)
            factor = factor * xp.exp(slope @ stated.covariates.T)
        return factor, per_row("extra_sd")

    def noise_variance(self, values: Values, stated: StatedNoise, xp: Any = np) -> Any:
        """Each row's variance (…, N); for a full matrix the N×N covariance, with no batch axes."""
        factor, extra_sd = self.noise_terms(values, stated, xp)
        if stated.is_full:
            return full_covariance(stated.variance, factor, extra_sd, xp)
        return row_variance(stated.variance, factor, extra_sd)

    def dof(self, values: Values) -> Any:
        """The Student-t degrees of freedom, or None for Gaussian noise."""
        return values.get("dof", self.noise.dof)

    def kernel_at(self, values: Values) -> _Kernel:
        """The kernel at one set of learned values. Evaluate it with `._matrix(A, B, xp)`."""
        assert self.kernel is not None
        return self.kernel._bound(
            {
                name: _filled(given, values[name]) if isinstance(given, tuple) else values[name]
                for name, _, _, given in self.kernel._arguments()
                if name in values
            }
        )

    def split(self, points: Array) -> dict[str, Array]:
        """Points (…, K), whose entries follow `unknowns`, as values by name."""
        values, start = {}, 0
        for unknown in self.unknowns:
            values[unknown.name] = points[..., start : start + len(unknown.priors)].reshape(
                points.shape[:-1] + unknown.shape
            )
            start += len(unknown.priors)
        return values

    def join(self, values: Values, batch: tuple[int, ...]) -> Array:
        """The inverse of `split`, for values with the leading axes `batch`."""
        parts = [np.reshape(values[unknown.name], (*batch, len(unknown.priors))) for unknown in self.unknowns]
        return np.concatenate([np.empty((*batch, 0)), *parts], axis=-1)

    @property
    def entry_names(self) -> list[str]:
        """A name for each of the K entries of a point."""
        return [name for unknown in self.unknowns for name in unknown.entry_names]
