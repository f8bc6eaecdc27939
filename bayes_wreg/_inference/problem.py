"""A specification with its data: the choice of form, and the exact solution at any learned values."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from bayes_wreg._common import Array, choice, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, listed
from bayes_wreg._inference.summaries import Summaries, only_scale_varies, row_precision, summarize_rows
from bayes_wreg._linalg.precision import Diagonal, Full, Precision
from bayes_wreg._parts.specification import Specification
from bayes_wreg._solvers.base import RowSolution, Solution, matrix_doubts
from bayes_wreg._solvers.dual import Dual
from bayes_wreg._solvers.kernel import KernelSolution, require_kernel_memory, split_kernel
from bayes_wreg._solvers.primal import Primal
from bayes_wreg._solvers.sufficient import Sufficient


def choose_form(spec: Specification, data: Observations | Summaries, form: str) -> str:
    """The form to use. Raises where it does not apply or cannot fit in memory."""
    choice(form, "form", ("auto", "primal", "dual"))
    n_rows, names, flat = data.n_rows, data.design.coef_names, spec.prior.flat
    if isinstance(data, Summaries):
        if form == "dual":
            raise InputError('form="dual" needs the rows, and summaries do not keep them. Use form="primal".')
        return "primal"
    if spec.kernel is not None:
        finite = split_kernel(spec.kernel, data.kernel_inputs.shape)[1] is None
        if form == "primal" and not finite:
            raise InputError('This kernel has no short feature map, so it has no primal form. Use form="dual".')
        if not finite:
            require_kernel_memory(n_rows)
        return "dual" if form == "auto" else form
    if form == "auto":
        form = "dual" if len(names) > n_rows and not flat.any() and spec.noise.dof is None else "primal"
    if form == "primal":
        cure = 'Use form="dual", with a prior on every coefficient.' if n_rows < len(names) else "Use fewer columns."
        require_memory(6.0 * len(names) ** 2, f"The primal form with {len(names):,} coefficients", cure)
    elif flat.any():
        raise InputError(
            f'form="dual" needs an invertible prior precision, but the prior is flat on '
            f'{listed([names[j] for j in np.flatnonzero(flat)])}. Give them a prior, or use form="primal".'
        )
    elif spec.noise.dof is not None:
        raise InputError('Student-t noise is sampled in the primal form only. Use form="primal".')
    else:
        cure = f'Use form="primal", which solves a {len(names):,}×{len(names):,} system.'
        require_memory(6.0 * n_rows**2, f"The dual form with {n_rows:,} rows", cure)
    return form


@dataclass(frozen=True, eq=False)
class Problem:
    """`form` is "primal" or "dual". A point is a vector of learned values, in the order of `spec.unknowns`."""

    spec: Specification
    data: Observations | Summaries
    form: str
    cache: dict[str, Any] = field(default_factory=dict, repr=False)
    """Reductions of the rows that inference and the posterior both use."""

    @property
    def rows(self) -> Observations:
        assert isinstance(self.data, Observations)
        return self.data

    @property
    def dof(self) -> int:
        """N − q."""
        return self.data.n_rows - int(np.count_nonzero(self.spec.prior.flat))

    @cached_property
    def summaries(self) -> Summaries | None:
        """The data by group, if that is all that the posterior depends on."""
        if isinstance(self.data, Summaries):
            return self.data
        if self.spec.kernel is not None or self.data.noise.is_full or not only_scale_varies(self.spec.noise):
            return None
        return summarize_rows(self.spec, self.data)

    def noise_precision(self, point: Array) -> Precision:
        """G. Student-t noise counts as Gaussian here."""
        stated, noise, values = self.rows.noise, self.spec.noise, self.spec.split(point)
        if not stated.is_full:
            return Diagonal(row_precision(self.spec, stated, values))
        try:
            if stated.argument == "noise_precision" and noise.scale == 1 and not (noise._has_extra or noise._has_slope):
                return Full.of(stated.values)
            return Full(np.asfortranarray(np.linalg.cholesky(self.spec.noise_variance(values, stated))), inverted=True)
        except np.linalg.LinAlgError:
            raise InputError(
                "The noise covariance is singular in float64, even with extra_sd added. Use a larger extra_sd."
            ) from None

    @cached_property
    def _fixed_prior(self) -> Precision:
        prior = self.spec.prior
        return Diagonal(prior.values) if prior.values.ndim == 1 else Full.of(prior.values, prior.is_covariance)

    def prior_precision(self, point: Array) -> Precision:
        """H."""
        prior = self.spec.prior
        return Diagonal(prior.precision(self.spec.split(point))) if prior.learned else self._fixed_prior

    def solve_rows(self, point: Array) -> RowSolution:
        data, mean, names = self.rows, self.spec.prior.mean, self.data.design.coef_names
        G, H = self.noise_precision(point), self.prior_precision(point)
        if self.spec.kernel is not None:
            kernel = self.spec.kernel_at(self.spec.split(point))
            return KernelSolution(kernel, data.kernel_inputs, data.X, data.y, G, H, mean, names)
        if self.form == "dual":
            return Dual(np.asarray(data.X), data.y, G, H, mean)
        return Primal(data.X, data.y, G, H, mean, names)

    def solve_summaries(self, point: Array) -> Sufficient:
        assert self.summaries is not None
        groups = self.summaries.groups
        if (scale := self.spec.split(point).get("scale")) is not None:
            groups = tuple(group.scaled(float(each**-2)) for group, each in zip(groups, scale.ravel(), strict=True))
        total = reduce(lambda a, b: a + b, groups)
        return Sufficient(total, self.prior_precision(point), self.spec.prior.mean, self.data.design.coef_names)

    def solve(self, point: Array) -> Solution:
        """The exact solution, from summaries where there are many to compute and the rows are not needed."""
        many = len(point) > 0 and self.form == "primal" and self.data.n_rows > 2000
        if isinstance(self.data, Summaries) or (many and self.summaries is not None):
            return self.solve_summaries(point)
        return self.solve_rows(point)

    def matrix_doubts(self, point: Array) -> list[str]:
        """Warnings about a full G or H that is nearly singular."""
        matrices = {"prior": self._fixed_prior} if self.spec.prior.values.ndim == 2 else {}
        if self.data.noise.is_full:
            matrices["noise"] = self.noise_precision(point)
        return matrix_doubts(**matrices)
