"""A PyMC model as an optimiser sees it: a function of one vector x, which holds all its unconstrained variables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars

from bayes_wreg._common import Array
from bayes_wreg.pymc._compile import interpreted, interpreted_function


class Unconstrained:
    """Call it on x for `log_density`, an expression in the model's value variables. `names` are those of `values`."""

    def __init__(self, model: pm.Model, log_density: Any, names: Sequence[str]) -> None:
        self._value_names = {variable.name: model.rvs_to_values[variable].name for variable in model.free_RVs}
        with interpreted():
            gradient = pt.grad(log_density, model.value_vars, disconnected_inputs="ignore")
            self._height = interpreted_function(model, log_density)
            self._gradient = interpreted_function(model, gradient)
            self._values = interpreted_function(model, model.replace_rvs_by_values([model[name] for name in names]))
            self._transforms = {variable.name: _transform(model, variable) for variable in model.free_RVs}
            point = model.initial_point()
        self._initial = {variable.name: point[variable.name] for variable in model.value_vars}
        self._layout = DictToArrayBijection.map(self._initial).point_map_info

    def _named(self, x: Array) -> dict[str, Array]:
        return DictToArrayBijection.rmap(RaveledVars(x, self._layout))

    def __call__(self, x: Array) -> float:
        return float(self._height(self._named(x)))

    def gradient(self, x: Array) -> Array:
        return np.concatenate(self._gradient(self._named(x)), axis=None)

    def values(self, x: Array) -> list[Array]:
        return self._values(self._named(x))

    def coordinates(self, free: Mapping[str, Array]) -> Array:
        """The x at which some free variables have these values, and the others their initial ones."""
        changed = {self._value_names[name]: self._transforms[name](value) for name, value in free.items()}
        return np.concatenate(list((self._initial | changed).values()), axis=None)

    def entries_of(self, free: Collection[str]) -> Array:
        """The mask of the entries of x that belong to some free variables."""
        chosen = {self._value_names[name] for name in free}
        return np.concatenate([np.full(np.size(value), name in chosen) for name, value in self._initial.items()])


def _transform(model: pm.Model, variable: Any) -> Any:
    """The function that takes a free variable's value to its unconstrained one."""
    transform = model.rvs_to_transforms[variable]
    if transform is None:
        return np.asarray
    value = pt.TensorType("float64", (None,) * variable.ndim)()
    return model.compile_fn(transform.forward(value, *variable.owner.inputs), inputs=[value], point_fn=False)
