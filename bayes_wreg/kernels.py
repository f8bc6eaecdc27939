"""Kernels: positive semi-definite functions k(x, x′). `kernel(A, B)` is the matrix; `+` and `*` combine them.

`amplitude` is an sd. `columns` picks the inputs that a kernel sees, by position or name. `by` gives each level of a
column a curve of its own.
"""

# A kernel is a tree of sums and products, whose leaves are the named kernels. A new leaf needs only `_covariance`. It
# is fitted faster if it also has `_features`, a finite basis, or `_drift`, a state-space form. Each formula is written
# once, over an array namespace `xp`: NumPy (real, or complex for derivatives) or `pytensor.tensor`.

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bayes_wreg._common import Array, count
from bayes_wreg._data.matrices import require_semidefinite
from bayes_wreg._data.row_by_row import depends_on_other_rows
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._numbers import as_columns, floats
from bayes_wreg._priors.families import Prior, is_learned, is_list, positive_parameter
from bayes_wreg._types import Inputs

__all__ = [
    "RBF",
    "Constant",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Oscillator",
    "Periodic",
    "Polynomial",
]

KernelLike: TypeAlias = "Kernel | Callable[[Array, Array], ArrayLike]"
Lengths: TypeAlias = float | Prior | Sequence[float | Prior]

_CONTINUOUS_ARGUMENTS = ("period", "quality", "lengthscale", "offset", "amplitude")
"""The arguments that can be learned, in the order in which they become hyperparameters."""

_DIAGONAL_BLOCK_ROWS = 32
"""The diagonal is read from blocks of about this many rows: few wasted entries, and not too many calls."""

_MOST_ROWS_CHECKED = 1000
"""A user's kernel is checked on at most this many rows, since the check costs N³."""

_NEARLY_CRITICAL = 0.01
_SERIES_TERMS = 6
"""Where an oscillator's |Ωr|² is below that, this many terms of its Taylor series are exact to rounding."""


class _KernelArgument(NamedTuple):
    """One continuous argument of one leaf."""

    name: str
    """Its name among the hyperparameters, such as "kernel.0.lengthscale"."""
    leaf_number: int
    argument: str
    """Its name in the leaf's own signature, such as "lengthscale"."""
    value: Any


class Kernel:
    """The base of all kernels: the prior covariance k(x, x′) of a Gaussian process.

    ``+`` and ``*`` combine kernels. A `Prior` in place of a number makes that argument a hyperparameter.

    Examples
    --------
    >>> kernel = bw.kernels.Matern12(lengthscale=1) + bw.kernels.Constant(2)
    >>> kernel([0, 1]).round(3)
    array([[5.   , 4.368],
           [4.368, 5.   ]])
    """

    def __call__(self, A: Inputs, B: Inputs | None = None) -> Array:
        """Evaluate the kernel between two sets of inputs.

        Parameters
        ----------
        A, B
            Inputs (N, P) and (M, P), where a 1-D array is one input. By default B is A.

        Returns
        -------
        ndarray
            The N×M matrix of k.
        """
        learned = self._learned()
        if learned:
            raise InputError(
                f"This kernel has priors for {listed(learned)}.", cure="Give numbers to evaluate it.", argument="kernel"
            )
        left = as_columns(floats(A, "A"), "A")
        right = left if B is None else as_columns(floats(B, "B"), "B")
        if left.shape[1] != right.shape[1]:
            raise InputError(
                Argument("A"),
                f" has {left.shape[1]} columns and B has {right.shape[1]}.",
                cure="They must be the same inputs.",
            )
        names = list(getattr(A, "columns", [None] * left.shape[1]))
        return self._located(names)._matrix(left, right, np)

    def __add__(self, other: KernelLike) -> Kernel:
        return _Sum((self, _as_kernel(other)))

    def __radd__(self, other: KernelLike) -> Kernel:
        return _Sum((_as_kernel(other), self))

    def __mul__(self, other: KernelLike) -> Kernel:
        return _Product((self, _as_kernel(other)))

    def __rmul__(self, other: KernelLike) -> Kernel:
        return _Product((_as_kernel(other), self))

    def _outline(self) -> str:
        """Its kinds and their inputs, without any other arguments."""
        raise NotImplementedError

    def _matrix(self, A: Array, B: Array, xp: Any) -> Any:
        """k between each row of A and each row of B, computed with the array namespace `xp`."""
        raise NotImplementedError

    def _paired(self, A: Array, B: Array) -> Array:
        """k between each row of A and the same row of B."""
        blocks = (np.array_split(rows, len(A) // _DIAGONAL_BLOCK_ROWS + 1) for rows in (A, B))
        return np.concatenate([self._matrix(a, b, np).diagonal(0, -2, -1) for a, b in zip(*blocks, strict=True)], -1)

    def _diagonal(self, A: Array) -> Array:
        """k(x, x) for each row."""
        return self._paired(A, A)

    def _n_features(self, n_inputs: int) -> float:
        """The length of the feature map φ with k(x, x′) = φ(x)ᵀφ(x′). It is infinite for most kernels."""
        return math.inf

    def _features(self, A: Array) -> Array:
        """φ(x) for each row, where it is finite."""
        raise NotImplementedError

    def _series_input(self) -> int | None:
        """The position of the input that serves as time, if every summand has a state-space form on that one input."""
        return None

    def _level_input(self) -> Any:
        """The input between whose levels it is zero, if there is one."""
        raise NotImplementedError

    def _level_columns(self) -> tuple[Any, ...]:
        """Every `by` in it."""
        return tuple(dict.fromkeys(leaf.by for leaf in self._leaves() if leaf.by is not None))

    def _summands(self) -> list[Kernel]:
        """The kernels that add up to this one."""
        return [self]

    def _leaves(self) -> list[_Leaf]:
        """The named kernels in this one, from left to right."""
        raise NotImplementedError

    def _with_leaves(self, leaves: Iterator[_Leaf]) -> Kernel:
        """The same sums and products of other leaves, which are taken in the order of `_leaves`."""
        raise NotImplementedError

    def _leaf_names(self) -> list[str]:
        """How the names of each leaf's hyperparameters start."""
        n_leaves = len(self._leaves())
        return [f"kernel.{number}" for number in range(n_leaves)] if n_leaves > 1 else ["kernel"]

    def _arguments(self) -> Iterator[_KernelArgument]:
        """Every continuous argument of every leaf, whether fixed or learned."""
        for number, (prefix, leaf) in enumerate(zip(self._leaf_names(), self._leaves(), strict=True)):
            for argument in _CONTINUOUS_ARGUMENTS:
                if hasattr(leaf, argument):
                    yield _KernelArgument(f"{prefix}.{argument}", number, argument, getattr(leaf, argument))

    def _require_valid(self, inputs: Array) -> None:
        """Refuse a user's callable that is no covariance function on these inputs."""
        for leaf in self._leaves():
            leaf._require_covariance(inputs)

    def _column_names(self) -> tuple[str, ...]:
        """The names of the inputs that it reads. Beside a formula there are no positions, so each must be named."""
        for leaf in self._leaves():
            if not leaf._suits_a_formula or isinstance(leaf.by, int):
                raise InputError(
                    f"With a formula, {leaf!r} needs its inputs by name,",
                    cure="such as columns=['x'].",
                    argument="kernel",
                )
        names = tuple(dict.fromkeys(column for leaf in self._leaves() for column in leaf._columns))
        if not names and not isinstance(self, Constant):
            raise InputError(
                "With a formula, a kernel needs its inputs by name:",
                cure="bw.kernels.RBF(1, columns=['x']).",
                argument="kernel",
            )
        return names

    def _learned(self) -> list[str]:
        """The names of the arguments that have priors."""
        return [argument.name for argument in self._arguments() if is_learned(argument.value)]

    def _bound(self, values: Mapping[str, Any]) -> Kernel:
        """A copy with `values` put in by name. They are not checked, so that tensors may stand for numbers."""
        leaves = [copy.copy(leaf) for leaf in self._leaves()]
        for name, leaf_number, argument, _ in self._arguments():
            if name in values:
                object.__setattr__(leaves[leaf_number], argument, values[name])
        return self._with_leaves(iter(leaves))

    def _located(self, names: Sequence[Any], levels_follow: bool = False) -> Kernel:
        """A copy whose `columns` and `by` are positions among the inputs called `names`.

        With `levels_follow`, each of `_level_columns` has a further input after those, which holds its levels.
        """
        by = self._level_columns()
        labels = [_position(column, names) for column in by if column in names or isinstance(column, int)]
        others = [position for position in range(len(names)) if position not in labels]

        leaves = [copy.copy(leaf) for leaf in self._leaves()]
        for leaf in leaves:
            positions = tuple(_position(column, names) for column in leaf._columns or others)
            leaf._require_inputs(len(positions))
            object.__setattr__(leaf, "columns", positions)
            if leaf.by is not None:
                position = len(names) + by.index(leaf.by) if levels_follow else _position(leaf.by, names)
                object.__setattr__(leaf, "by", position)
        return self._with_leaves(iter(leaves))


def _position(column: int | str, names: Sequence[Any]) -> int:
    """Where a column, given by position or by name, is among the inputs. An input with no name has None."""
    if isinstance(column, int) and column < len(names):
        return column
    if isinstance(column, str) and column in names:
        return list(names).index(column)

    known = [name for name in names if name is not None]
    inputs = f"{listed(known)}.{near_miss(column, known)}" if known else f"{len(names)} columns without names."
    raise InputError(f"The kernel's columns include {column!r}, but the inputs are {inputs}")


def _checked_columns(columns: Any) -> tuple[int | str, ...]:
    """The `columns` argument as a tuple of names and positions."""
    entries = list(columns) if is_list(columns) or isinstance(columns, range) else [columns]
    if not entries:
        raise InputError(
            Argument("columns"), " is empty.", cure="Name at least one input, or leave it out to use all of them."
        )
    return tuple(str(entry) if isinstance(entry, str) else count(entry, "columns", 0) for entry in entries)


@dataclass(frozen=True, repr=False)
class _Leaf(Kernel):
    """A kernel that is no sum or product."""

    columns: int | str | Sequence[int | str] | None = field(default=None, kw_only=True)
    by: int | str | None = field(default=None, kw_only=True)

    _is_stationary: ClassVar[bool] = True
    """Whether it depends on the difference of its inputs alone."""

    def __post_init__(self) -> None:
        for _, _, argument, value in self._arguments():
            if argument == "lengthscale" and is_list(value):
                checked: Any = tuple(positive_parameter(entry, argument) for entry in value)
            else:
                checked = positive_parameter(value, argument, zero=argument == "offset")
            object.__setattr__(self, argument, checked)
        if self.columns is not None:
            object.__setattr__(self, "columns", _checked_columns(self.columns))
        if is_list(self.by):
            raise InputError(Argument("by"), " takes one column.", cure="Join the labels into one.")
        if self.by is not None and not isinstance(self.by, str):
            object.__setattr__(self, "by", count(self.by, "by", 0))
        if self.by is not None and self.by in self._columns:
            fault = f" is {self.by!r}, which is also among the kernel's columns."
            raise InputError(Argument("by"), fault, cure="Name the labels in by, and the numbers in columns.")

    def __repr__(self) -> str:
        names = [argument.name for argument in fields(self) if not argument.kw_only]
        names += [name for name in ("columns", "by") if getattr(self, name) is not None]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({arguments})"

    def _outline(self) -> str:
        inputs = [*map(str, self._columns), *([] if self.by is None else [f"by={self.by}"])]
        return type(self).__name__ + (f"({', '.join(inputs)})" if inputs else "")

    def _matrix(self, A: Array, B: Array, xp: Any) -> Any:
        covariance = self._covariance(A, B, xp)
        by = self._value("by")
        return covariance if by is None else covariance * (A[:, by, None] == B[:, by])

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        """`_matrix`, within one level of any `by`."""
        raise NotImplementedError

    def _paired(self, A: Array, B: Array) -> Array:
        if not self._is_stationary:
            return super()._paired(A, B)
        return self._matrix(np.zeros((1, A.shape[1])), A - B, np)[..., 0, :]

    def _n_features(self, n_inputs: int) -> float:
        return self._n_own_features(n_inputs) if self.by is None else math.inf

    def _n_own_features(self, n_inputs: int) -> float:
        """`_n_features`, within one level of any `by`."""
        return math.inf

    def _level_input(self) -> Any:
        return self.by

    def _leaves(self) -> list[_Leaf]:
        return [self]

    def _with_leaves(self, leaves: Iterator[_Leaf]) -> Kernel:
        return next(leaves)

    def _value(self, argument: str) -> Any:
        """An argument after checking and binding, when it may also be a complex number or a tensor."""
        return getattr(self, argument)

    @property
    def _columns(self) -> tuple[Any, ...]:
        """The chosen columns. None are listed if it sees them all."""
        return self._value("columns") or ()

    def _seen(self, A: Array) -> Array:
        """The columns of A that it sees."""
        return A if self.columns is None else A[:, list(self._columns)]

    @property
    def _suits_a_formula(self) -> bool:
        """Whether it can find its inputs in a table, where they have names and no positions."""
        return self.columns is not None and all(isinstance(column, str) for column in self._columns)

    def _require_inputs(self, n_inputs: int) -> None:
        """Refuse a number of inputs that does not suit its arguments."""
        lengthscale = getattr(self, "lengthscale", None)
        if isinstance(lengthscale, tuple) and len(lengthscale) != n_inputs:
            raise InputError(
                Argument("lengthscale"),
                f" has {len(lengthscale)} entries, but the kernel sees {n_inputs} inputs.",
                cure="Give one entry per input, or a single value.",
            )

    def _require_covariance(self, inputs: Array) -> None:
        """Refuse a function that is no covariance on these inputs. The named kernels are covariances on any."""


def _per_input(lengthscale: Any, n_inputs: int) -> list[Any]:
    return list(lengthscale) if isinstance(lengthscale, tuple) else [lengthscale] * n_inputs


class _Markov(_Leaf):
    """On one input, the curve is the first entry of a state that follows dx = Fx dt + noise."""

    def _drift(self) -> Array:
        """F, in a basis where the stationary covariance is amplitude² I. Then k = amplitude² · exp(Fr)₀₀."""
        raise NotImplementedError

    def _series_input(self) -> int | None:
        return self._columns[0] if len(self._columns) == 1 else None


@dataclass(frozen=True, repr=False)
class _Stationary(_Leaf):
    """amplitude² times a function of r/ℓ."""

    lengthscale: Lengths
    amplitude: float | Prior = 1.0

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        from scipy.spatial.distance import cdist

        # Differences come before any scaling or squaring, which keeps the distances between timestamps exact.
        A = self._seen(A)
        B = self._seen(B)
        if isinstance(self.lengthscale, tuple):
            squared = sum(
                cdist(A[:, [k]], B[:, [k]], "sqeuclidean") * length**-2
                for k, length in enumerate(self._value("lengthscale"))
            )
        else:
            squared = cdist(A, B, "sqeuclidean") * self._value("lengthscale") ** -2
        return self._value("amplitude") ** 2 * self._shape(squared, xp)

    def _shape(self, squared: Any, xp: Any) -> Any:
        """The correlation at (r/ℓ)² = `squared`."""
        raise NotImplementedError


def _root(squared: Any, xp: Any) -> Any:
    # The offset changes no result, and keeps the derivative finite where two inputs coincide.
    return xp.sqrt(squared + np.float64(1e-300))


class RBF(_Stationary):
    """amplitude² · exp(−r²/2ℓ²), with r the distance between two inputs: very smooth curves.

    Parameters
    ----------
    lengthscale
        ℓ, in the units of the inputs: one for all, or a list with one per input.
    amplitude
        The prior sd of the curve, in the units of y.
    columns
        The inputs that it sees, by position or name. By default all; beside a formula they must be named.
    by
        A column of labels. Each of its levels then has an independent curve, and all share the other arguments.
    """

    def _shape(self, squared: Any, xp: Any) -> Any:
        return xp.exp(-0.5 * squared)


class Matern12(_Stationary, _Markov):
    """amplitude² · exp(−r/ℓ): continuous curves with no derivative.

    Parameters
    ----------
    lengthscale, amplitude, columns, by
        As in `RBF`.
    """

    def _shape(self, squared: Any, xp: Any) -> Any:
        return xp.exp(-_root(squared, xp))

    def _drift(self) -> Array:
        return np.array([[-1.0]]) / self.lengthscale


class Matern32(_Stationary, _Markov):
    """amplitude² · (1 + t) exp(−t) with t = √3 r/ℓ: curves with one derivative.

    Parameters
    ----------
    lengthscale, amplitude, columns, by
        As in `RBF`.
    """

    def _shape(self, squared: Any, xp: Any) -> Any:
        t = _root(3 * squared, xp)
        return (1 + t) * xp.exp(-t)

    def _drift(self) -> Array:
        return math.sqrt(3) * np.array([[0, 1], [-1, -2]]) / self.lengthscale


class Matern52(_Stationary, _Markov):
    """amplitude² · (1 + t + t²/3) exp(−t) with t = √5 r/ℓ: curves with two derivatives.

    Parameters
    ----------
    lengthscale, amplitude, columns, by
        As in `RBF`.
    """

    def _shape(self, squared: Any, xp: Any) -> Any:
        t = _root(5 * squared, xp)
        return (1 + t + t * t / 3) * xp.exp(-t)

    def _drift(self) -> Array:
        # These entries give the matrix the eigenvalue −1 three times.
        a = math.sqrt(1 / 3)
        b = math.sqrt(8 / 3)
        return math.sqrt(5) * np.array([[0, a, 0], [-a, 0, b], [0, -b, -3]]) / self.lengthscale


@dataclass(frozen=True, repr=False)
class Oscillator(_Markov):
    """A damped oscillator driven by white noise, on one input: curves that keep a rhythm for a while.

    With ω = 2π/period, γ = ω/(2 quality) and Ω² = ω² − γ², it is amplitude² · exp(−γr) (cos Ωr + γ sin(Ωr)/Ω). This is
    celerite2's ``SHOTerm(rho=period, Q=quality, sigma=amplitude)``.

    Parameters
    ----------
    period
        That of the undamped oscillator, in the units of the input.
    quality
        Any number above 0. The phase is kept for about quality/π cycles. At ½ the kernel is `Matern32`, and below that
        nothing oscillates.
    amplitude, columns, by
        As in `RBF`.

    Examples
    --------
    >>> bw.kernels.Oscillator(period=4, quality=10)([0], [0, 2, 4]).round(3)
    array([[ 1.   , -0.854,  0.73 ]])
    """

    period: float | Prior
    quality: float | Prior
    amplitude: float | Prior = 1.0

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        quality = self._value("quality")
        phase = np.abs(self._seen(A) - self._seen(B).T) * (2 * np.pi / self._value("period"))  # ωr
        decay = phase / (2 * quality)  # γr
        z = decay * decay * ((2 * quality - 1) * (2 * quality + 1))  # (Ωr)², which is negative if overdamped.

        # The formula has three forms, by the sign of z. All are computed everywhere, so each gets a harmless argument
        # where it is not used: a NaN there would spoil the gradient.
        is_underdamped = z > _NEARLY_CRITICAL
        is_overdamped = z < -_NEARLY_CRITICAL
        root = xp.sqrt(xp.where(is_underdamped, z, xp.where(is_overdamped, -z, 1.0)))  # |Ωr|

        angle = xp.where(is_underdamped, root, 1.0)
        wave = xp.cos(angle) + decay * xp.sin(angle) / angle

        # Near z = 0, Taylor's series of that wave avoids dividing by the angle.
        small_z = xp.where(is_underdamped | is_overdamped, 0.0, z)
        series: Any = 0.0
        for k in reversed(range(_SERIES_TERMS)):
            series = (1 + decay / (2 * k + 1)) / np.float64(math.factorial(2 * k)) - small_z * series

        # When overdamped it is two decays. The slow one's exponent γr − |Ωr| is written so that it does not cancel.
        slow = xp.exp(-phase * phase / (decay + root))
        fast = xp.exp(-decay - root)
        overdamped = (slow + fast + (slow - fast) * decay / root) / 2

        otherwise = xp.exp(-decay) * xp.where(is_underdamped, wave, series)
        return self._value("amplitude") ** 2 * xp.where(is_overdamped, overdamped, otherwise)

    def _require_inputs(self, n_inputs: int) -> None:
        if n_inputs != 1:
            raise InputError(
                f"An Oscillator takes one input, but this one sees {n_inputs}.",
                cure="Pick one with columns=.",
                argument="kernel",
            )

    def _drift(self) -> Array:
        return 2 * np.pi * np.array([[0, 1], [-1, -1 / self._value("quality")]]) / self._value("period")


@dataclass(frozen=True, repr=False)
class Periodic(_Leaf):
    """amplitude² · exp(−2 sin²(πr/period)/ℓ²).

    With several inputs it is the product of this over them: with the Euclidean r it would be indefinite.

    Parameters
    ----------
    period
        In the units of the inputs.
    lengthscale
        ℓ, which has no unit. Below 1 the shape within a period is sharp; far above, it is a sinusoid.
    amplitude, columns, by
        As in `RBF`.
    """

    period: float | Prior
    lengthscale: Lengths
    amplitude: float | Prior = 1.0

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        A = self._seen(A)
        B = self._seen(B)
        frequency = np.pi / self._value("period")
        exponent = sum(
            (xp.sin((A[:, k, None] - B[None, :, k]) * frequency) / length) ** 2
            for k, length in enumerate(_per_input(self.lengthscale, A.shape[1]))
        )
        return self._value("amplitude") ** 2 * xp.exp(-2 * exponent)


@dataclass(frozen=True, repr=False)
class Linear(_Leaf):
    """amplitude² · xᵀx′: a plane through the origin.

    Parameters
    ----------
    amplitude
        The prior sd of each slope.
    columns, by
        As in `RBF`.
    """

    amplitude: float | Prior = 1.0
    _is_stationary = False

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        return self._value("amplitude") ** 2 * (self._seen(A) @ self._seen(B).T)

    def _n_own_features(self, n_inputs: int) -> float:
        return len(self._columns or range(n_inputs))

    def _features(self, A: Array) -> Array:
        return self._value("amplitude") * self._seen(A)


@dataclass(frozen=True, repr=False)
class Polynomial(_Leaf):
    """amplitude² · (offset + xᵀx′)^degree.

    Parameters
    ----------
    degree
        A whole number from 1.
    offset
        The weight of the lower powers. Zero leaves them out.
    amplitude, columns, by
        As in `RBF`.
    """

    degree: int
    offset: float | Prior = 1.0
    amplitude: float | Prior = 1.0
    _is_stationary = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", count(self.degree, "degree"))

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        return self._value("amplitude") ** 2 * (self._value("offset") + self._seen(A) @ self._seen(B).T) ** self.degree

    def _n_own_features(self, n_inputs: int) -> float:
        return math.comb(len(self._columns or range(n_inputs)) + self.degree, self.degree)

    def _features(self, A: Array) -> Array:
        # By the multinomial theorem there is one feature for each monomial, weighted by the root of its coefficient.
        base = np.column_stack([np.sqrt(self._value("offset")) * np.ones(len(A)), self._seen(A)])
        columns = []
        for factors in itertools.combinations_with_replacement(range(base.shape[1]), self.degree):
            ways = math.factorial(self.degree) // math.prod(map(math.factorial, Counter(factors).values()))
            columns.append(math.sqrt(ways) * base[:, list(factors)].prod(axis=1))
        return self._value("amplitude") * np.column_stack(columns)


@dataclass(frozen=True, repr=False)
class Constant(_Leaf):
    """amplitude²: a level that all rows share.

    Parameters
    ----------
    amplitude
        The prior sd of that level.
    by
        As in `RBF`.
    """

    amplitude: float | Prior

    @property
    def _suits_a_formula(self) -> bool:
        return self.columns is None or super()._suits_a_formula

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        return self._value("amplitude") ** 2 * np.ones((len(A), len(B)))

    def _n_own_features(self, n_inputs: int) -> float:
        return 1

    def _features(self, A: Array) -> Array:
        return self._value("amplitude") * np.ones((len(A), 1))


@dataclass(frozen=True, repr=False)
class _Custom(_Leaf):
    """A user's callable. It receives two 2-D arrays."""

    function: Callable[[Array, Array], Any]
    _is_stationary = False

    def __repr__(self) -> str:
        return repr(self.function)

    def _outline(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def _suits_a_formula(self) -> bool:
        return True  # It receives the inputs that the other leaves name.

    def _require_covariance(self, inputs: Array) -> None:
        evenly_spread = np.linspace(0, len(inputs) - 1, min(len(inputs), _MOST_ROWS_CHECKED)).astype(int)
        sample = inputs[evenly_spread]
        matrix = self._matrix(sample, sample, np)
        require_semidefinite(matrix, "The kernel's matrix")

        # A kernel is evaluated in blocks, and at new rows, so an entry may depend on its own two rows alone.
        if depends_on_other_rows(lambda rows: (self._matrix(rows, sample, np), None), sample, (matrix, None)):
            raise InputError(
                Argument("kernel"),
                " gives a pair of rows a result that depends on the other rows, as dividing by A.std() does.",
                cure="Work such numbers out once, outside the kernel.",
            )

    def _covariance(self, A: Array, B: Array, xp: Any) -> Any:
        if not len(A) or not len(B):
            return np.zeros((len(A), len(B)))
        matrix = floats(self.function(np.array(self._seen(A)), np.array(self._seen(B))), "The kernel's result")
        if matrix.shape != (len(A), len(B)):
            raise InputError(
                f"kernel(A, B) returned shape {matrix.shape} for A of shape {A.shape} and B of shape {B.shape}.",
                cure=f"It must return {(len(A), len(B))}: a row for each row of A, a column for each row of B.",
                argument="kernel",
            )
        if not np.isfinite(matrix).all():
            raise InputError(
                "kernel(A, B) returned NaN or infinity.", cure="It must be finite for all inputs.", argument="kernel"
            )
        return matrix


@dataclass(frozen=True, repr=False)
class _Combination(Kernel):
    """A sum or product of other kernels."""

    parts: tuple[Kernel, ...]

    def _leaves(self) -> list[_Leaf]:
        return [leaf for part in self.parts for leaf in part._leaves()]

    def _with_leaves(self, leaves: Iterator[_Leaf]) -> Kernel:
        return type(self)(tuple(part._with_leaves(leaves) for part in self.parts))


class _Sum(_Combination):
    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    def _outline(self) -> str:
        return " + ".join(part._outline() for part in self.parts)

    def _matrix(self, A: Array, B: Array, xp: Any) -> Any:
        return reduce(operator.add, (part._matrix(A, B, xp) for part in self.parts))

    def _n_features(self, n_inputs: int) -> float:
        return sum(part._n_features(n_inputs) for part in self.parts)

    def _features(self, A: Array) -> Array:
        return np.hstack([part._features(A) for part in self.parts])

    def _series_input(self) -> int | None:
        first, *others = (part._series_input() for part in self.parts)
        has_one_by = len({part._level_input() for part in self.parts}) == 1
        return first if has_one_by and all(other == first for other in others) else None

    def _level_input(self) -> Any:
        first, *others = (part._level_input() for part in self.parts)
        return first if all(other == first for other in others) else None

    def _paired(self, A: Array, B: Array) -> Array:
        return reduce(operator.add, (part._paired(A, B) for part in self.parts))

    def _summands(self) -> list[Kernel]:
        return [summand for part in self.parts for summand in part._summands()]


class _Product(_Combination):
    def __repr__(self) -> str:
        return " * ".join(f"({part!r})" if isinstance(part, _Sum) else repr(part) for part in self.parts)

    def _outline(self) -> str:
        return " * ".join(f"({part._outline()})" if isinstance(part, _Sum) else part._outline() for part in self.parts)

    def _matrix(self, A: Array, B: Array, xp: Any) -> Any:
        return reduce(operator.mul, (part._matrix(A, B, xp) for part in self.parts))

    def _paired(self, A: Array, B: Array) -> Array:
        return reduce(operator.mul, (part._paired(A, B) for part in self.parts))

    def _level_input(self) -> Any:
        return next((by for part in self.parts if (by := part._level_input()) is not None), None)

    def _n_features(self, n_inputs: int) -> float:
        return math.prod(part._n_features(n_inputs) for part in self.parts)

    def _features(self, A: Array) -> Array:
        def products(left: Array, right: Array) -> Array:
            """Every feature of one factor times every feature of the other."""
            return (left[:, :, None] * right[:, None, :]).reshape(len(A), left.shape[1] * right.shape[1])

        return reduce(products, (part._features(A) for part in self.parts))


def _as_kernel(kernel: Any) -> Kernel:
    """A kernel as it is, or a user's callable wrapped as one."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise InputError(
            "A ",
            Argument("kernel"),
            f" must be one from bw.kernels, such as bw.kernels.RBF(1.0), or a callable k(A, B), not {kernel!r}.",
            cure="To scale a kernel, set its amplitude; to add a constant, add bw.kernels.Constant.",
        )
    return _Custom(kernel)
