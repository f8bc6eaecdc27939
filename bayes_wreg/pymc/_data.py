"""A problem's rows as `pm.Data`, so that ``pm.set_data`` can replace them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import Likelihood
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._unknowns import tensor


@dataclass(frozen=True, eq=False)
class HeldRows:
    """Each member adds its data to the current model.

    An equation, a smooth, a random term, noise that correlates, a limit or an error in x is tied to the fitted rows.
    All is then constant, since to replace only some of it would give a wrong model without a word.
    """

    problem: Problem

    @property
    def _is_tied(self) -> bool:
        stated = self.problem.rows.noise
        is_plain = self.problem.is_linear and not self.problem.data.design.smooths
        return not is_plain or not (stated.covariance.uncorrelated & stated.at_face_value).all()

    def _held(self, name: str, values: Array, *dims: str | None) -> Any:
        return values if self._is_tied else pm.Data(name, values, dims=("obs", *dims))

    def X(self) -> Any:
        return tensor(self._held("X", self.problem.rows.dense_X, "coef"))

    def offset(self) -> Any:
        offset = self.problem.rows.offset
        if isinstance(offset, np.ndarray):
            return tensor(self._held("offset", offset))
        return pt.zeros(self.problem.rows.n_rows if self._is_tied else 1, dtype="float64")

    def y(self, values: Array) -> Any:
        return self._held("y_data", values)

    def likelihood(self) -> Likelihood:
        likelihood = self.problem.likelihood
        stated = self.problem.rows.noise
        if self._is_tied:
            return likelihood
        values = np.ones(1) if stated.argument is None else self._held(stated.argument, stated.values)
        groups = None if stated.groups is None else self._held("noise_group_index", stated.groups)
        covariates = None if stated.covariates is None else self._held("noise_covariates", stated.covariates, None)
        return likelihood.of(replace(stated, values=values, groups=groups, covariates=covariates))
