"""The term that a kernel adds: a Gaussian process on the inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values, filled, or_one
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query, Sensitivity
from bayes_wreg._terms.periods import periods_to_try, resonances_to_try
from bayes_wreg._terms.term import Term
from bayes_wreg.kernels import Kernel, Linear, Matern12, Oscillator, Polynomial, _as_kernel, _Leaf


def input_spread(inputs: Array) -> float:
    """The rms distance of the rows from their centre."""
    centre = inputs.mean(axis=0)
    return float(
        np.sqrt(sum(np.sum((inputs[rows] - centre) ** 2) for rows in slices(len(inputs), 2**14)) / len(inputs))
    )


def unit_sd(leaf: _Leaf, inputs: Array) -> float:
    """The rms prior sd of a kernel's curve at amplitude 1. It is 1 unless the kernel grows with its inputs."""
    if not isinstance(leaf, Linear | Polynomial):
        return 1.0
    learned = dict.fromkeys(leaf._learned(), 1.0) | {"kernel.amplitude": 1.0}
    return float(np.sqrt(leaf._bound(learned)._diagonal(inputs[:: 1 + len(inputs) // 1000]).mean()))


def _parameter(name: str, leaf: _Leaf, argument: str, given: Any, data: Observations) -> Parameter:
    inputs = data.kernel_inputs

    def half_spread(columns: Any) -> float:
        return or_one(input_spread(inputs[:, list(columns)]) / 2)

    if argument == "amplitude":
        return Parameter.of(
            name, given, or_one(data.y.std() or abs(data.y[0])) / or_one(unit_sd(leaf, inputs)), sd_power=1
        )
    if argument == "period":
        period = given._typical() or half_spread(leaf.columns)
        scan = partial(periods_to_try, name, given, period, leaf.columns, data)
        if isinstance(leaf, Oscillator):
            quality = leaf.quality._typical() if isinstance(leaf.quality, Prior) else leaf.quality
            scan = partial(resonances_to_try, name, given, period, leaf._columns, data, quality or 10.0)
        return Parameter.of(name, given, period, levels_off_at_infinity=True, scan=scan)
    if argument != "lengthscale":
        return Parameter.of(name, given, given._typical() or 1.0, levels_off_at_infinity=argument == "quality")
    unit: Any = 1.0  # A periodic kernel's lengthscale has no units.
    if not hasattr(leaf, "period"):
        unit = (
            [half_spread([each]) for each in leaf._columns] if isinstance(given, tuple) else half_spread(leaf._columns)
        )
    return Parameter.of(
        name, given, unit, f"{name}_input", leaf._columns, levels_off_at_infinity=True, may_be_infinite=True
    )


@dataclass(frozen=True, eq=False)
class Process(Term):
    """`kernel` has positions for its columns; `given` is the kernel as the user wrote it."""

    name = "kernel"
    title = "A kernel"
    is_full_rank = True

    kernel: Kernel
    given: Kernel
    parameters: tuple[Parameter, ...]

    @classmethod
    def on(cls, model: Description, data: Observations) -> Process:
        given = _as_kernel(model.kernel)
        kernel = given._located(data.design.kernel_names)
        kernel._require_valid(data.kernel_inputs)
        parameters = tuple(
            _parameter(name, kernel._leaves()[index], argument, value, data)
            for name, index, argument, value in kernel._arguments()
            if is_learned(value)
        )
        return cls(kernel, given, parameters)

    def at(self, values: Values) -> Kernel:
        """The kernel at one point."""
        return self.kernel._bound(
            {
                name: filled(given, values[name]) if isinstance(given, tuple) else values[name]
                for name, _, _, given in self.kernel._arguments()
                if name in values
            }
        )

    @property
    def is_rough(self) -> bool:
        return any(isinstance(leaf, Matern12) for leaf in self.kernel._leaves())

    def describe(self) -> str:
        return f" with kernel {self.given!r}"

    def inputs(self, data: Observations) -> Array:
        return data.kernel_inputs

    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        return self.at(values)._matrix(data.kernel_inputs, data.kernel_inputs, xp)

    def nearest_correlations(self, values: Values, data: Observations) -> Array:
        kernel, inputs, found = self.at(values), data.kernel_inputs, []
        sd = np.sqrt(kernel._diagonal(inputs))
        chosen = np.linspace(0, len(sd) - 1, min(len(sd), max(50, 2**24 // len(sd)))).astype(int)
        for part in slices(len(chosen), 2**18 // len(sd)):
            rows = chosen[part]
            cross = kernel._matrix(inputs[rows], inputs, np) / sd
            cross[np.arange(len(rows)), rows] = 0
            found.append(cross.max(axis=1) / sd[rows])
        return np.concatenate(found)

    def pullback(self, values: Values, data: Observations, by: Sensitivity) -> dict[str, Array]:
        inputs = data.kernel_inputs
        return self.derivatives(values, lambda kernel: kernel._matrix(inputs, inputs, np), by.by_covariance)

    def derivatives(self, values: Values, matrix: Callable[[Kernel], Array], weights: Array) -> dict[str, Array]:
        """Of Σ weights ∘ matrix(kernel), by a complex step, which is exact to rounding: nothing is subtracted."""
        gradient = {}
        for parameter in self.parameters:
            value = values[parameter.name]
            steps = 1e-30j * np.diag(value.ravel()).reshape(-1, *parameter.shape)
            moved = (matrix(self.at({**values, parameter.name: value + step})) for step in steps)
            gradient[parameter.name] = 1e30 * np.array([np.vdot(weights, each.imag) for each in moved]) / value
        return gradient

    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        rows = data.rows.tolist()
        return [Latent("f", {"obs": rows}, [f"f[{row}]" for row in rows], curve)]

    def with_latents(self, query: Query, curve: Query) -> Query:
        before = query.matrix(curve.X.shape[1])
        offset = np.r_[np.zeros(len(before)), np.broadcast_to(curve.offset, len(curve.X))]
        return Query(np.vstack([before, curve.matrix(0)]), curve.inputs, offset)

    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        return drawn["f"]
