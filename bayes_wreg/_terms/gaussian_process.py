"""The term that a kernel adds: a Gaussian process on the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.groupings import Grouping, levels_of
from bayes_wreg._data.noise import EXTRA_SD
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values, filled, or_one
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query
from bayes_wreg._terms.periods import periods_to_try, resonances_to_try
from bayes_wreg._terms.term import Term
from bayes_wreg.kernels import Kernel, Linear, Matern12, Oscillator, Polynomial, _as_kernel, _Leaf, _position

_COMPLEX_STEP = 1e-30
_USUAL_QUALITY = 10.0
"""Of an oscillator, for the search of its period, if the quality's prior has no bulk."""
_FEWEST_SAMPLED = 50
_MOST_PAIRS = 2**24
"""The rows whose nearest correlation is found: at least so many, and more while the pairs number no more than this."""


class ByKernel(Protocol):
    """The derivatives that a solution gives this term."""

    def kernel_changes(self, kernels: Sequence[Kernel]) -> Array:
        """The imaginary part that the log marginal likelihood gains under each kernel, which has a complex step."""


def input_spread(inputs: Array) -> float:
    """The rms distance of the rows from their centre."""
    centre = inputs.mean(axis=0)
    total = sum(np.sum((inputs[rows] - centre) ** 2) for rows in slices(len(inputs), 2**14))
    return float(np.sqrt(total / len(inputs)))


def unit_sd(leaf: _Leaf, inputs: Array) -> float:
    """The rms prior sd of a kernel's curve at amplitude 1. It is 1 unless the kernel grows with its inputs."""
    if not isinstance(leaf, Linear | Polynomial):
        return 1.0
    learned = dict.fromkeys(leaf._learned(), 1.0) | {"kernel.amplitude": 1.0}
    in_one_level = replace(leaf, by=None)._bound(learned)
    return float(np.sqrt(in_one_level._diagonal(inputs[:: 1 + len(inputs) // 1000]).mean()))


def _parameter(name: str, leaf: _Leaf, argument: str, prior: Any, data: Observations) -> Parameter:
    """One learned argument of a kernel, with the value at which its search starts."""
    inputs = data.kernel_inputs

    def half_spread(columns: Any) -> float:
        return or_one(input_spread(inputs[:, list(columns)]) / 2)

    if argument == "amplitude":
        amplitude = or_one(data.y.std() or abs(data.y[0])) / or_one(unit_sd(leaf, inputs))
        return Parameter.of(name, prior, amplitude, sd_power=1)

    if argument == "period":
        period = prior._typical() or half_spread(leaf.columns)
        scan = partial(periods_to_try, name, prior, period, leaf.columns, data)
        if isinstance(leaf, Oscillator):
            quality = leaf.quality._typical() if isinstance(leaf.quality, Prior) else leaf.quality
            scan = partial(resonances_to_try, name, prior, period, leaf._columns, data, quality or _USUAL_QUALITY)
        return Parameter.of(name, prior, period, levels_off_at_infinity=True, scan=scan)

    if argument != "lengthscale":
        return Parameter.of(name, prior, prior._typical() or 1.0, levels_off_at_infinity=argument == "quality")

    lengthscale: Any
    if hasattr(leaf, "period"):
        lengthscale = 1.0  # A periodic kernel's has no units.
    elif isinstance(prior, tuple):
        lengthscale = [half_spread([column]) for column in leaf._columns]
    else:
        lengthscale = half_spread(leaf._columns)
    axis = f"{name}_input"
    return Parameter.of(
        name, prior, lengthscale, axis, leaf._columns, levels_off_at_infinity=True, may_be_infinite=True
    )


@dataclass(frozen=True, eq=False)
class ProcessInputs:
    """The process at some `points`. Of the kernel's summands, only those that are marked as `asked` count."""

    points: Array
    asked: tuple[bool, ...]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> ProcessInputs:
        return ProcessInputs(self.points[rows], self.asked)


def _beside(inputs: Array, codes: list[Array]) -> Array:
    return np.column_stack([inputs, *codes]) if codes else inputs


def _has_infinite_rank(summand: Kernel) -> bool:
    return any(leaf._n_own_features(1) == np.inf for leaf in summand._leaves())


def _levels_in(data: Observations, column: Any) -> Grouping:
    """Those of a kernel's `by`, at some rows."""
    import pandas as pd

    if isinstance(data.inputs, pd.DataFrame):
        labels = data.inputs[column]
    else:
        labels = pd.Series(data.kernel_inputs[:, _position(column, data.design.kernel_names)])
    return Grouping.of_labels(str(column), *levels_of([labels]))


@dataclass(frozen=True, eq=False)
class Process(Term):
    """`kernel` has positions for its columns; `as_written` is the kernel as the user wrote it.

    Its inputs are a design's `kernel_inputs`, followed by each row's position among the `levels` of each `by`.
    `fitted` holds those of the fitted rows.
    """

    name = "kernel"
    title = "A kernel"
    is_full_rank = True
    effects = ()

    kernel: Kernel
    as_written: Kernel
    parameters: tuple[Parameter, ...]
    levels: Mapping[Any, Grouping]
    fitted: Array

    @classmethod
    def on(cls, model: Description, data: Observations) -> Process:
        as_written = _as_kernel(model.kernel)
        kernel = as_written._located(data.design.kernel_names, levels_follow=True)
        levels = {column: _levels_in(data, column) for column in as_written._level_columns()}
        fitted = _beside(data.kernel_inputs, [grouping.codes for grouping in levels.values()])
        kernel._require_valid(fitted)
        parameters = tuple(
            _parameter(name, kernel._leaves()[index], argument, value, data)
            for name, index, argument, value in kernel._arguments()
            if is_learned(value)
        )
        return cls(kernel, as_written, parameters, levels, fitted)

    def at(self, values: Values) -> Kernel:
        """The kernel at one point."""
        arguments = {
            name: filled(stated, values[name]) if isinstance(stated, tuple) else values[name]
            for name, stated in self._stated_arguments
            if name in values
        }
        return self.kernel._bound(arguments)

    @cached_property
    def _stated_arguments(self) -> list[tuple[str, Any]]:
        return [(name, stated) for name, _, _, stated in self.kernel._arguments()]

    @property
    def is_in_population(self) -> bool:
        return not all(summand._level_columns() for summand in self.kernel._summands())

    @property
    def is_rough(self) -> bool:
        return any(isinstance(leaf, Matern12) for leaf in self.kernel._leaves())

    def describe(self) -> str:
        return f" with kernel {self.as_written._outline()}"

    def inputs(self, data: Observations) -> ProcessInputs:
        """The population's curve leaves out each summand that has a curve for each level."""
        if not data.design.has_effects:
            points = _beside(data.kernel_inputs, [np.zeros(data.n_rows)] * len(self.levels))
            return ProcessInputs(points, tuple(not summand._level_columns() for summand in self.kernel._summands()))
        codes = [
            fitted.locate(_levels_in(data, column), data.rows, data.new_levels)
            for column, fitted in self.levels.items()
        ]
        return self._with_all_summands(data, codes)

    def in_new_levels(self, data: Observations) -> ProcessInputs:
        return self._with_all_summands(data, [np.full(data.n_rows, fitted.n_levels) for fitted in self.levels.values()])

    def _with_all_summands(self, data: Observations, codes: list[Array]) -> ProcessInputs:
        return ProcessInputs(_beside(data.kernel_inputs, codes), (True,) * len(self.kernel._summands()))

    def components(self, data: Observations) -> dict[str, ProcessInputs]:
        """A summand has the name of its leaf in `hyper`, or those of its leaves if it is a product."""
        points = self.inputs(data).points
        summands = self.kernel._summands()
        leaf_names = iter(self.kernel._leaf_names())
        names = [" * ".join(next(leaf_names) for _ in summand._leaves()) for summand in summands]
        return {name: ProcessInputs(points, tuple(other == name for other in names)) for name in names}

    def require_invertible(self, is_exact: Array, rows: Array) -> None:
        """Refuse rows without noise, which `is_exact` marks, unless the kernel leaves each a variance of its own."""
        cure = ("State their errors, or add ", EXTRA_SD, ".")
        if not any(map(_has_infinite_rank, self.kernel._summands())):
            fault = ", and this kernel cannot pass through any rows that it is given."
            raise InputError("The stated error is zero in ", Rows(rows[is_exact]), fault, cure=cure)
        _, kinds, counts = np.unique(self.fitted[is_exact], axis=0, return_inverse=True, return_counts=True)
        if (counts > 1).any():
            repeated = Rows(rows[is_exact][counts[kinds.ravel()] > 1])
            raise InputError("The stated error is zero in ", repeated, ", which repeat the kernel's inputs.", cure=cure)

    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        return self.at(values)._matrix(self.fitted, self.fitted, xp)

    def covariances(self, values: Values, blocks: Array) -> Array:
        kernel = self.at({parameter.name: values[parameter.name][:, None, None] for parameter in self.parameters})
        n_blocks, size = blocks.shape
        if n_blocks == 1:
            entries = kernel._matrix(self.fitted[blocks[0]], self.fitted[blocks[0]], np)
        else:
            entries = kernel._paired(self.fitted[blocks.repeat(size)], self.fitted[np.tile(blocks, size).ravel()])
        return entries.reshape(-1, n_blocks, size, size)

    @property
    def partitions(self) -> list[Array]:
        by = self.kernel._level_input()
        return [np.zeros(len(self.fitted), np.intp) if by is None else self.fitted[:, by].astype(np.intp)]

    def nearest_correlations(self, values: Values, data: Observations) -> Array:
        kernel = self.at(values)
        inputs = self.fitted
        sd = np.sqrt(kernel._diagonal(inputs))
        n_sampled = min(len(sd), max(_FEWEST_SAMPLED, _MOST_PAIRS // len(sd)))
        sampled = np.linspace(0, len(sd) - 1, n_sampled).astype(int)

        nearest = []
        for part in slices(n_sampled, 2**18 // len(sd)):
            rows = sampled[part]
            cross = kernel._matrix(inputs[rows], inputs, np) / sd
            cross[np.arange(len(rows)), rows] = 0
            nearest.append(cross.max(axis=1) / sd[rows])
        return np.concatenate(nearest)

    def pullback(self, values: Values, by: ByKernel) -> dict[str, Array]:
        """By a complex step in each entry, which is exact to rounding, since nothing is subtracted."""
        if not self.parameters:
            return {}
        moved = []
        for parameter in self.parameters:
            value = values[parameter.name]
            steps = 1j * _COMPLEX_STEP * np.diag(value.ravel()).reshape(-1, *parameter.shape)
            moved += [self.at({**values, parameter.name: value + step}) for step in steps]

        by_log_entry = by.kernel_changes(moved) / _COMPLEX_STEP
        ends = np.cumsum([parameter.size for parameter in self.parameters])
        return {
            parameter.name: by_log.reshape(parameter.shape) / values[parameter.name]
            for parameter, by_log in zip(self.parameters, np.split(by_log_entry, ends[:-1]), strict=True)
        }

    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        rows = data.rows.tolist()
        return [Latent("f", {"obs": rows}, [f"f[{row}]" for row in rows], curve)]

    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        return drawn["f"]
