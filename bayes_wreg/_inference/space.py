"""The coordinates in which learned values are searched and integrated: the logarithm of each positive one."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.problem import Problem
from bayes_wreg._inference.summaries import Summaries
from bayes_wreg._parts.auto import coefficient_size, input_spread, unit_sd
from bayes_wreg._parts.coefficients import LearnedTerm
from bayes_wreg._parts.priors import Prior
from bayes_wreg._parts.specification import Unknown
from bayes_wreg.kernels import _Leaf


def _or_one(size: float) -> float:
    return float(size) if 0 < size < np.inf else 1.0


class Space:
    """K entries. A positive value is exp(u); a slope is u over its covariate's sd, so that a unit step is modest."""

    def __init__(self, problem: Problem) -> None:
        self.problem, unknowns = problem, problem.spec.unknowns
        self.names = problem.spec.entry_names
        self.priors = [prior for unknown in unknowns for prior in unknown.priors]
        self.kinds = np.array([unknown.kind for unknown in unknowns for _ in unknown.priors], dtype=str)
        self.positive = np.array([flag for unknown in unknowns for flag in unknown.positive], dtype=bool)
        self.size = len(self.priors)
        self._by_prior: dict[Prior, list[int]] = {}
        for index, prior in enumerate(self.priors):
            self._by_prior.setdefault(prior, []).append(index)
        self.unit = np.array([size for unknown in unknowns for size in self._sizes(unknown)])
        """For each entry, a size that the data suggest."""

    def natural(self, u: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.unit * np.where(self.positive, np.exp(u), u)

    def coordinates(self, points: Array) -> Array:
        scaled = points / self.unit
        return np.where(self.positive, np.log(np.where(self.positive, scaled, 1.0)), scaled)

    def log_prior(self, u: Array, jacobian: bool) -> Array:
        """The prior density (B,) of u, or without `jacobian` that of the values as they are stated."""
        points = self.natural(u)
        with np.errstate(all="ignore"):
            total = sum(
                (prior._log_density(points[:, entries]).sum(axis=1) for prior, entries in self._by_prior.items()),
                np.zeros(len(u)),
            )
        return total + (u @ self.positive + np.log(self.unit).sum()) if jacobian else total

    def typical(self) -> Array:
        """The coordinates of each prior's bulk, or 0 for an improper one."""
        bulk = [prior._typical() for prior in self.priors]
        neutral = self.natural(np.zeros(self.size))
        return self.coordinates(np.array([n if b is None else b for b, n in zip(bulk, neutral, strict=True)]))

    def _sizes(self, unknown: Unknown) -> list[float]:
        spec, data = self.problem.spec, self.problem.data
        if unknown.kind == "scale_slope":
            assert data.noise.covariates is not None and unknown.labels is not None
            columns = [data.noise.covariates[:, spec.covariate_names.index(name)] for name in unknown.labels]
            return [1 / _or_one(column.std() or abs(column[0])) for column in columns]
        if unknown.kind in ("prior_sd", "prior_precision"):
            size = self._term_size(next(term for term in spec.prior.learned if term.name == unknown.name))
            return [size if unknown.kind == "prior_sd" else size**-2]
        if unknown.kind in ("dof", "offset", "period") and (bulk := unknown.priors[0]._typical()) is not None:
            return [bulk]
        if isinstance(data, Summaries):
            return [_or_one(np.sqrt(group.gram.hi[-1, -1] / group.n_rows)) for group in data.groups]
        if unknown.kind in ("lengthscale", "period"):
            leaf = self._leaf(unknown)
            if unknown.kind == "lengthscale" and hasattr(leaf, "period"):
                return [1.0] * len(unknown.priors)
            inputs = [leaf.columns] if unknown.labels is None else [[column] for column in unknown.labels]
            return [_or_one(input_spread(data.kernel_inputs[:, list(columns)]) / 2) for columns in inputs]
        spread = _or_one(data.y.std() or abs(data.y[0]))
        if unknown.kind == "amplitude":
            spread /= _or_one(unit_sd(self._leaf(unknown), data.kernel_inputs))
        if unknown.kind == "scale":
            spread /= _or_one(np.sqrt(data.noise.row_variance.mean()))
        return [{"dof": 5.0, "offset": 1.0}.get(unknown.kind, spread)] * len(unknown.priors)

    def _leaf(self, unknown: Unknown) -> _Leaf:
        kernel = self.problem.spec.kernel
        assert kernel is not None
        return next(kernel._leaves()[index] for name, index, *_ in kernel._arguments() if name == unknown.name)

    def _term_size(self, term: LearnedTerm) -> float:
        data = self.problem.data
        if not isinstance(data, Summaries):
            return _or_one(coefficient_size(term, self.problem.spec.prior, data))
        diagonal = np.sum([group.gram.hi.diagonal() for group in data.groups], axis=0)
        return _or_one(np.sqrt(diagonal[-1] / _or_one(diagonal[term.columns].sum())))
