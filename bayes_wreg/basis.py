"""Bases: callables from inputs, (N,) or (N, P), to an N×D design matrix.

The coefficients are named `1`, `x`, `x^2`, … by `Polynomial`; `bump0`, … by `Gaussian`; `1`, `sin1`, `cos1`, … by
`Fourier`; and `u0`, … by `KernelColumns`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_wreg import kernels
from bayes_wreg._common import Array, count, number, require_memory
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._numbers import as_columns, floats
from bayes_wreg._types import Inputs

__all__ = ["Fourier", "Gaussian", "KernelColumns", "Polynomial"]


def _one_input(x: Any, basis: object) -> Array:
    """The values (N,) of the single input that `basis` takes."""
    columns = as_columns(floats(x, "X"), "X")
    if columns.shape[1] != 1:
        raise InputError(
            f"basis={basis!r} takes one input, but X has {columns.shape[1]} columns.",
            cure="Use a formula or a callable basis for several.",
            argument="basis",
        )
    return columns[:, 0]


@dataclass(frozen=True)
class Polynomial:
    """The columns 1, x, x², …, x^degree of one input.

    Parameters
    ----------
    degree
        The highest power, from 0.

    Examples
    --------
    >>> bw.basis.Polynomial(2)([3])
    array([[1., 3., 9.]])
    """

    degree: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", count(self.degree, "degree", 0))

    def __call__(self, x: Inputs) -> Array:
        """The N×D design matrix at the inputs `x`."""
        return _one_input(x, self)[:, None] ** np.arange(self.degree + 1)

    def _coef_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple({0: "1", 1: "x"}.get(power, f"x^{power}") for power in range(self.degree + 1))


@dataclass(frozen=True)
class Gaussian:
    """One bump exp(−r²/(2 width²)) per centre, where r is the distance to it. There is no constant column.

    Parameters
    ----------
    centers
        (D,) for one input, or (D, P) for several.
    width
        The sd of each bump, in the units of the inputs.
    """

    centers: ArrayLike
    width: float

    def __post_init__(self) -> None:
        centers = as_columns(floats(self.centers, "centers"), "centers")
        if centers.size == 0 or not np.isfinite(centers).all():
            raise InputError(Argument("centers"), " must hold at least one centre, and only finite numbers.")
        # Tuples keep the basis immutable, and let two of them be compared.
        rows = centers[:, 0].tolist() if centers.shape[1] == 1 else map(tuple, centers.tolist())
        object.__setattr__(self, "centers", tuple(rows))
        object.__setattr__(self, "width", number(self.width, "width", above=0))

    def __call__(self, x: Inputs) -> Array:
        """The N×D design matrix at the inputs `x`."""
        inputs = as_columns(floats(x, "X"), "X")
        centers = as_columns(np.array(self.centers), "centers")
        if inputs.shape[1] != centers.shape[1]:
            raise InputError(
                Argument("X"),
                f" has {inputs.shape[1]} columns, but each of the basis's centers has {centers.shape[1]}.",
                cure="Give centers as an array with a row per centre and a column per input.",
            )
        return kernels.RBF(self.width)(inputs, centers)

    def _coef_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"bump{index}" for index in range(len(np.asarray(self.centers))))


@dataclass(frozen=True)
class Fourier:
    """The columns 1, sin₁, cos₁, …, sin_order, cos_order of one input, with sinₖ = sin(2πkx/period).

    Parameters
    ----------
    period
        In the units of the input.
    order
        The number of harmonics.
    """

    period: float
    order: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "period", number(self.period, "period", above=0))
        object.__setattr__(self, "order", count(self.order, "order", 0))

    def __call__(self, x: Inputs) -> Array:
        """The N×D design matrix at the inputs `x`."""
        # fmod is exact, so the phase of a timestamp keeps all its digits.
        turns = np.fmod(_one_input(x, self), self.period) / self.period
        angles = 2 * np.pi * turns[:, None] * np.arange(1, self.order + 1)
        design = np.ones((len(turns), 2 * self.order + 1))
        design[:, 1::2] = np.sin(angles)
        design[:, 2::2] = np.cos(angles)
        return design

    def _coef_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return ("1", *(f"{wave}{k}" for k in range(1, self.order + 1) for wave in ("sin", "cos")))


@dataclass(frozen=True)
class KernelColumns:
    """One column k(·, xₙ) per training row: the coefficient view of a kernel.

    Far from the data this model's sd falls to zero. `Model(kernel=…)` returns to the prior's sd instead.

    Parameters
    ----------
    kernel
        A kernel with fixed arguments, or a callable k(A, B).
    """

    kernel: kernels.KernelLike

    def __post_init__(self) -> None:
        if kernels._as_kernel(self.kernel)._learned():
            raise InputError(
                "KernelColumns needs a kernel with fixed arguments, since its columns are built once.",
                cure="Give numbers, or learn the arguments with Model(kernel=...).",
                argument="basis",
            )

    def __call__(self, x: Inputs, centers: Inputs | None = None) -> Array:
        """k(x, centers). A fit passes its training inputs as `centers`; by default they are x itself."""
        return kernels._as_kernel(self.kernel)(x, x if centers is None else centers)

    def _centers(self, inputs: Any, names: tuple[str, ...]) -> Array:
        """The training inputs, once the kernel has been checked on them."""
        centers = np.array(inputs, dtype=np.float64)
        kernels._as_kernel(self.kernel)._located(names)._require_valid(centers)
        return centers

    def _against(self, inputs: Any, centers: Array, names: tuple[str, ...]) -> Array:
        """The design matrix at `inputs`, whose columns are called `names`, for a fit with these centres."""
        require_memory(
            3.0 * len(inputs) * len(centers),
            f"KernelColumns on {len(inputs):,} × {len(centers):,} rows",
            "Use a finite basis, such as bw.basis.Gaussian with a few hundred centres.",
        )
        return kernels._as_kernel(self.kernel)._located(names)(inputs, centers)


@dataclass(frozen=True)
class _WithIntercept:
    """A column of ones, then the inputs. As in a formula, a single prior for all columns leaves that one flat."""

    _intercept = 0
    """The position of the intercept's column."""

    def _coef_names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return ("Intercept", *inputs)

    def __call__(self, x: Array) -> Array:
        return np.column_stack([np.ones(len(x)), x])
