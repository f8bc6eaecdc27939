"""Errors in the inputs of an equation, however those enter it.

Given its measured inputs, a row's true ones are Gaussian, as `population.py` says. That Gaussian is cut into a grid of
narrow ones, within each of which the equation is taken for its tangent. A row's likelihood is then their sum, however
small the error of y is. It is exact for a straight line. The fit refines the grid until a finer one changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from bayes_wreg._common import Array, slices
from bayes_wreg._data.imperfect import INPUT_SD
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.over_inputs import TRUE_INPUTS, Nodes
from bayes_wreg._means.equation import Equation
from bayes_wreg._means.noisy_inputs import NoisyInputs, population_of
from bayes_wreg._means.population import Population
from bayes_wreg._priors.parameter import Parameter, Values

_FIRST_STEPS = {1: 0.5, 2: 0.75, 3: 1.0}
"""Between the nodes of the coarsest grid, in sds of the true inputs, by the number of inputs."""
_FIRST_EXTENT = 4.5
_REFINEMENT = 1.5
"""Each further grid divides the step by this, and reaches so many sds further."""
_MOST_NODES = 8000
_BLUR = 0.6
"""A node's own sd, in steps. Their sum then ripples by under 0.2%."""
_ENTRIES_AT_ONCE = 2**17


@dataclass(frozen=True)
class Grid:
    """A cube of nodes over `n_inputs` standard normal variables. `fineness` counts its refinements."""

    n_inputs: int
    fineness: int

    @property
    def step(self) -> float:
        return _FIRST_STEPS[self.n_inputs] / _REFINEMENT**self.fineness

    @property
    def shape(self) -> tuple[int, ...]:
        return (2 * round((_FIRST_EXTENT + _REFINEMENT * self.fineness) / self.step) + 1,) * self.n_inputs

    @property
    def is_affordable(self) -> bool:
        return bool(np.prod(self.shape) <= _MOST_NODES)

    @property
    def scores(self) -> Array:
        """(K, P)."""
        return self.step * (np.argwhere(np.ones(self.shape)) - self.shape[0] // 2)

    @property
    def log_weights(self) -> Array:
        """(K,). The nodes spread a little less than the whole, since each has a variance of its own."""
        return log_softmax(-np.sum(self.scores**2, axis=1) / (2 * (1 - (_BLUR * self.step) ** 2)))

    def blurred(self, at_nodes: Array) -> tuple[Array, Array]:
        """The mean and the variance within each node of a function, from its values (K, …) at the nodes."""
        cube = at_nodes.reshape(*self.shape, *at_nodes.shape[1:])
        mean = cube.copy()
        variance = np.zeros(cube.shape)
        for axis in range(self.n_inputs):
            inside = (*[slice(None)] * axis, slice(1, -1))
            bends = np.nan_to_num(np.diff(cube, 2, axis=axis), posinf=0.0, neginf=0.0)
            mean[inside] += _BLUR**2 / 2 * bends
            variance += _BLUR**2 * np.nan_to_num(np.gradient(cube, axis=axis), posinf=0.0, neginf=0.0) ** 2
        return mean.reshape(at_nodes.shape), variance.reshape(at_nodes.shape)


@dataclass(frozen=True, eq=False)
class NoisyEquation(Equation):
    """Its `parameters` are those of the population of true inputs, and then θ."""

    title = NoisyInputs.title
    has_exact_inputs = False

    population: Population
    of_population: tuple[Parameter, ...]

    @classmethod
    def around(cls, equation: Equation, noise: Noise) -> NoisyEquation:
        """For rows that state an error in at least one input."""
        data = equation.data
        errors = data.noise.input_errors
        assert errors is not None
        names = [name for name, sd in zip(errors.names, errors.sd.T, strict=True) if sd.any()]
        if len(names) > max(_FIRST_STEPS):
            fault = f" covers {len(names)} inputs of an equation, and the limit is {max(_FIRST_STEPS)}."
            raise InputError(INPUT_SD, fault, cure="Leave out the errors that matter least.")

        measured = data.inputs[names].to_numpy(np.float64)
        population, parameters = population_of(data, noise, measured, _exact_columns(equation, names))
        return cls(**_fields_of(equation), population=population, of_population=parameters)

    @property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return (*self.of_population, *self.theta)

    @property
    def at_face_value(self) -> Equation:
        """The equation at the measured inputs."""
        return Equation(**_fields_of(self))

    def describe(self) -> str:
        return self.population.describe()

    def given_inputs(
        self, values: Values, w: Array, population_mean: Array | None, rows: slice = slice(None), fineness: int = 0
    ) -> tuple[Values, float]:
        assert population_mean is not None
        grid = Grid(len(self.population.names), fineness)
        return {**values, TRUE_INPUTS: _NodeSource(self, values, w, population_mean, rows, grid)}, 0.0

    @np.errstate(all="ignore")
    def variance_from_inputs(self, values: Values, w: Array) -> Array:
        """(N,): about what the errors in x add to each row's variance, at one point."""
        sds = np.sqrt(self.population.variance)
        steps = np.concatenate([np.eye(len(sds)), -np.eye(len(sds))], axis=1)[..., None, None] * sds[:, None, None]
        above, below = np.split(self.at_true_inputs(values, w, steps, slice(None))[:, 0], 2)
        here = self.columns(values).unchecked_mean(w)
        coupled = self.population.coupling(values)[:, 0] * sds
        squared_changes = np.nan_to_num([above - here - coupled, here - below - coupled], posinf=0.0, neginf=0.0) ** 2
        return squared_changes.mean(axis=0).sum(axis=0)

    def at_true_inputs(self, values: Values, w: Array, steps: Array, rows: slice) -> Array:
        """(K, B, N): the curve at some rows whose inputs are moved by `steps` (P, K, B, N). It is NaN if undefined."""
        _, n_nodes, n_points, n_rows = steps.shape
        positions = np.tile(np.arange(self.data.n_rows)[rows], n_points * n_nodes)
        inputs = self.data.inputs.take(positions)
        for name, step in zip(self.population.names, steps, strict=True):
            inputs[name] = inputs[name].to_numpy() + step.swapaxes(0, 1).ravel()

        known = self.design.known(inputs, self.data.rows[positions]).reshape(n_points, n_nodes * n_rows, -1)
        return self.columns(values, known).unchecked_mean(w).reshape(n_points, n_nodes, n_rows).swapaxes(0, 1)


def _fields_of(equation: Equation) -> dict[str, Any]:
    return {field.name: getattr(equation, field.name) for field in fields(Equation)}


def _exact_columns(equation: Equation, noisy: list[str]) -> Array:
    """(N, Q): those in which the mean of the true inputs is linear: the other inputs, with an indicator for a label."""
    design = equation.design
    table = equation.data.inputs
    uses = design.population.parsed.uses(response=False)
    columns: list[Any] = [np.empty((len(table), 0))]
    for name in (name for name in design.input_names if name in uses and name not in noisy):
        column = table[name].to_numpy()
        columns.append(column[:, None] == table[name].unique().tolist() if "label" in uses[name] else column[:, None])
    return np.hstack(columns).astype(np.float64)


@dataclass(frozen=True, eq=False)
class _NodeSource:
    mean: NoisyEquation
    values: Values
    w: Array
    population_mean: Array
    rows: slice
    grid: Grid

    def __iter__(self) -> Iterator[tuple[slice, Nodes]]:
        n_rows = len(self.mean.fitted[self.rows])
        for points in slices(len(self.w), _ENTRIES_AT_ONCE // (n_rows * int(np.prod(self.grid.shape)))):
            values = {name: value[points] for name, value in self.values.items()}
            yield (
                points,
                replace(self, values=values, w=self.w[points], population_mean=self.population_mean[points])._nodes(),
            )

    @np.errstate(all="ignore")
    def _nodes(self) -> Nodes:
        population = self.mean.population
        centres, roots = population.true_given_measured(self.values, self.population_mean, self.rows)
        steps = centres[:, None] + np.einsum("ijbn,kj->ikbn", roots, self.grid.scores)
        curve = self.mean.at_true_inputs(self.values, self.w, steps, self.rows)

        # An error in y that goes with that in x moves y's expectation, though not the curve.
        expectation = curve - np.sum(population.coupling(self.values, self.rows)[:, None] * steps, axis=0)
        means, variance = self.grid.blurred(expectation)
        at_measured = self.mean.columns(self.values, self.mean.fitted[self.rows]).unchecked_mean(self.w)

        is_defined = np.isfinite(means + variance)  # The true inputs lie where the equation is defined.
        log_weights = np.where(is_defined, self.grid.log_weights[:, None, None], -np.inf)
        shifts, variance, curve = (np.where(is_defined, field, 1.0) for field in (means - at_measured, variance, curve))
        return Nodes(log_weights, shifts, variance, curve)
