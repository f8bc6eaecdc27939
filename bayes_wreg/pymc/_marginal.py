"""A model in PyMC with all that is Gaussian integrated out."""

from __future__ import annotations

import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import require_memory
from bayes_wreg._errors import InputError
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._compile import one_thread_at_a_time
from bayes_wreg.pymc._data import HeldRows
from bayes_wreg.pymc._density import Layout
from bayes_wreg.pymc._unknowns import empty_model, hyperparameters, tensor
from bayes_wreg.pymc._variable import marginal_variable, prior_root


@one_thread_at_a_time()
def marginal_model(problem: Problem) -> pm.Model:
    """The model of the hyperparameters and `y` alone."""
    data = problem.rows
    prior = problem.coefficients
    cure = "Use to_pymc(marginalize=False)."
    problem.require_gaussian("The density with the coefficients integrated out", cure)
    if not problem.mean.has_fixed_columns:
        fault = f"{problem.mean.title} cannot be written in PyMC with its coefficients integrated out."
        raise InputError(fault, cure=cure, argument="marginalize")

    held = HeldRows(problem)
    with empty_model(data, len(prior.mean)) as model:
        values = hyperparameters(problem)
        likelihood = held.likelihood()
        X = held.X() if data.design.coef_names else tensor(data.dense_X)
        noise = tensor(likelihood.stated.covariance.compact(*likelihood.scaling(values, pt), pt))
        noise = noise if noise.ndim == 2 else pt.broadcast_to(noise, X.shape[:1])
        for term in problem.terms:
            require_memory(6.0 * data.n_rows**2, f"{term.title} on {data.n_rows:,} rows in PyMC", "Use a finite basis.")
            noise = tensor(term.covariance(values, data, pt)) + (noise if noise.ndim == 2 else pt.diag(noise))
        spelling = "prior_cov" if prior.is_covariance else "prior_precision"
        root = prior_root(spelling, tensor(prior.diagonal(values)), prior.flat)
        layout = Layout(prior.flat, data.n_rows, drops_rows=False, dim="coef")
        marginal_variable("y", layout, X, noise, tensor(prior.mean), root, observed=held.y(data.y), dims="obs")
    return model
