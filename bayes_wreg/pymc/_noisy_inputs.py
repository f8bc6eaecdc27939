"""Errors in x in the joint model, where each row's true inputs are variables."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._means.noisy_equation import NoisyEquation
from bayes_wreg._means.noisy_inputs import NoisyInputs
from bayes_wreg._means.population import CORRELATION, Population
from bayes_wreg._priors.parameter import Values
from bayes_wreg.pymc._equation import with_equation
from bayes_wreg.pymc._unknowns import tensor


def _log_population(z: list[Any], sd: list[Any], values: Values) -> Any:
    """Of standardised departures, each given those before it. This compiles and runs far faster than `pm.MvNormal`."""
    count = len(z)
    covariance: dict[tuple[int, int], Any] = {(k, k): 1.0 for k in range(count)}
    for index, pair in enumerate(combinations(range(count), 2)):
        covariance[pair] = values[CORRELATION][index]

    total = 0
    for k in range(count):
        total += (pm.logp(pm.Normal.dist(0.0, pt.sqrt(tensor(covariance[k, k]))), z[k]) - pt.log(sd[k])).sum()
        for i in range(k + 1, count):
            slope = covariance[k, i] / covariance[k, k]
            z[i] = z[i] - slope * z[k]
            covariance |= {(i, j): covariance[i, j] - slope * covariance[k, j] for j in range(i, count)}
    return total


def _errors(population: Population, values: Values) -> Any:
    """x − ξ, (P, N). That is x's sd times `input_error`, so an exact input is no special case."""
    axes = {"noisy_input": population.names, "input_basis": np.arange(population.basis.shape[1])}
    pm.modelcontext(None).add_coords(axes)

    size = np.sqrt(np.mean(population.left**2 + population.variance, axis=1, keepdims=True))
    true_mean = pm.Deterministic("input_mean", pm.Flat("input_mean_raw", dims=tuple(axes)) * size, dims=tuple(axes))
    errors = np.sqrt(population.variance) * pm.Normal("input_error", dims=("noisy_input", "obs"))

    departures = population.left - errors - pt.dot(true_mean, population.basis.T)
    sd = [values[f"input_scatter.{name}"] for name in population.names]
    pm.Potential("input_population", _log_population([departures[k] / sd[k] for k in range(len(sd))], sd, values))
    return errors


def _with_coupled_error(population: Population, values: Values, errors: Any, curve: Any) -> Any:
    """The curve, plus the part of y's error that goes with the errors in x."""
    return curve + pt.sum(population.coupling(values, xp=pt) * errors, axis=0)


def with_true_inputs(mean: NoisyInputs, values: Values, w: Any, curve: Any) -> Any:
    """A linear curve at the true inputs."""
    population = mean.population
    errors = _errors(population, values)
    return _with_coupled_error(population, values, errors, curve - pt.dot(w[population.columns], errors))


def with_equation_at_true_inputs(mean: NoisyEquation, values: dict[str, Any], w: Any, curve: Any) -> Any:
    """An equation at the true inputs. That is also put among the `values`, for any relative noise to follow."""
    population = mean.population
    errors = _errors(population, values)
    true_inputs = {name: mean.data.inputs[name].to_numpy(float) - errors[k] for k, name in enumerate(population.names)}
    values[MEAN] = with_equation(mean, values, w, curve, true_inputs)
    return _with_coupled_error(population, values, errors, values[MEAN])
