"""No random term: C is the noise's covariance, which is diagonal, in blocks, or dense. There are two forms."""

from __future__ import annotations

import numpy as np

from bayes_wreg._gaussian.dual import Dual
from bayes_wreg._gaussian.flat_dual import FlatDual
from bayes_wreg._gaussian.primal import Primal
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._structures.structure import Structure


class PrimalForm(Structure):
    """Solves a system over the D coefficients."""

    def solve(self, problem: Problem, values: Values) -> Primal:
        data = problem.rows
        prior = problem.coefficients
        G = problem.likelihood.precision(values)
        return Primal(data.X, data.y, G, prior.precision(values), prior.mean, data.design.coef_names)


class DualForm(Structure):
    """Solves a system over the N rows."""

    form = "dual"
    reads_rows = True

    def solve(self, problem: Problem, values: Values) -> Dual | FlatDual:
        data = problem.rows
        prior = problem.coefficients
        G = problem.likelihood.precision(values)
        H = prior.precision(values)
        if prior.flat.any():
            return FlatDual(np.asarray(data.X), data.y, G, H, prior.mean, data.design.coef_names)
        return Dual(np.asarray(data.X), data.y, G, H, prior.mean)
