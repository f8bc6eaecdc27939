"""What the input layer hands to the rest of the package: `Observations`, with their `Design` and `StatedNoise`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping, label_text
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._linalg.blocks import Blocks
from bayes_wreg._linalg.covariance import Covariance, Dense, Independent

LARGE_BYTES = 64e6
"""Inputs above this size are referred to, not copied."""
LARGEST_SD = 1e150
"""Beyond this, an sd's square comes near the limit of float64."""

# A spot check of large inputs reads about this many entries, in at least this many rows.
_SPOT_CHECK_ENTRIES = 2**16
_SPOT_CHECK_ROWS = 8


class RangeError(InputError):
    """The products of the inputs are not finite. A large X has not been searched for NaN, which may be the cause."""

    @classmethod
    def of_products(cls) -> RangeError:
        return cls(
            "X, y and the noise are too large or too small together: their squares overflow or underflow float64.",
            cure="Change the units so that the values lie between 1e-100 and 1e100.",
        )


@dataclass(frozen=True, eq=False)
class Smooth:
    """Where the coefficients of a term `s(x)` lie: from `first` on, a line and its bends for each of any `levels`.

    `line_ends` are the values of the line's column at the first knot and the last.
    """

    name: str
    first: int
    n_knots: int
    n_distinct: int
    line_ends: tuple[float, float]
    levels: Sequence[Any] | None = None

    @property
    def width(self) -> int:
        """The columns of one curve. It sums to zero, which takes one from the knots."""
        return self.n_knots - 1

    @property
    def suffixes(self) -> list[str]:
        """What tells its curves apart in their names."""
        return [""] if self.levels is None else [f"[{label_text(level)}]" for level in self.levels]

    @property
    def curves(self) -> dict[str, slice]:
        """The coefficients of each curve, by its name."""
        starts = (self.first + code * self.width for code in range(len(self.suffixes)))
        return {self.name + end: slice(at, at + self.width) for end, at in zip(self.suffixes, starts, strict=True)}

    @property
    def entries(self) -> slice:
        return slice(self.first, self.first + self.width * len(self.suffixes))

    @property
    def entry_names(self) -> list[str]:
        columns = ["line", *(f"bend {number}" for number in range(1, self.width))]
        return [f"{curve}[{column}]" for curve in self.curves for column in columns]

    @property
    def trace_name(self) -> str:
        """Its name in a trace, where a slash would start a group."""
        return self.name.replace("/", "_")

    @property
    def axes(self) -> dict[str, list[str]]:
        """Its axis in a trace. nutpie would take a comma in that name for the start of another axis."""
        return {f"{self.trace_name}_dim".replace(",", ""): self.entry_names}


class Design(Protocol):
    """The fitted map from inputs to the design matrix. It holds the training state: knots, levels, centres.

    `inputs` is an N×P array for a model on arrays, and a pandas DataFrame of the columns used for a formula.
    """

    @property
    def coef_names(self) -> tuple[str, ...]: ...

    @property
    def has_fixed_columns(self) -> bool:
        """Whether `matrix` and `offset` are the mean. Otherwise they are zero, and it is an equation's to compute."""

    @property
    def n_shown(self) -> int:
        """How many of the coefficients a summary shows. The rest, which come last, are effects and then smooths."""

    @property
    def smooths(self) -> tuple[Smooth, ...]:
        """Where the coefficients of each term `s(x)` lie."""

    @property
    def has_effects(self) -> bool:
        """False for a `population`."""

    @property
    def pooled(self) -> Mapping[str, list[str]]:
        """An equation's pooled unknowns, under the column of their levels."""

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        """The columns of each formula term. Empty for arrays."""

    @property
    def intercept(self) -> int | None:
        """The column of the formula's own intercept, which a scalar prior leaves flat."""

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs that a prediction needs."""

    @property
    def kinds(self) -> Mapping[str, str]:
        """What each input holds: "number", "text" (labels), or "code" (labels that are numbers)."""

    @property
    def roles(self) -> str:
        """What each name was taken for. Empty where that is plain to see."""

    @property
    def grouping_columns(self) -> set[str]:
        """The inputs that label a grouping's levels."""

    @property
    def population(self) -> Design:
        """Without any group terms, and without the inputs that only they read."""

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """The columns of `kernel_inputs`."""

    @property
    def response_name(self) -> str: ...

    @property
    def signature(self) -> Any:
        """Equal for two designs of one model exactly when they make the same columns."""

    def source(self, X: Any, y: Any = None, *, response: bool, may_lack_levels: bool = False) -> Source:
        """New data for this design: with y (or the response's columns) for an update, without for a prediction.

        With `may_lack_levels`, rows without a column for some grouping are all in one new level of it.
        """

    def matrix(self, inputs: Any, rows: Array | None = None) -> Any:
        """The finite N×D design matrix. `rows` are the positions by which an error names these rows."""

    def component_columns(self, inputs: Any, rows: Array, X: Any) -> Iterator[tuple[str, Array, Array | float]]:
        """Each summand of a mean with fixed columns X: its name, and its own share of that matrix and of the offset."""

    def smooth_columns(self, inputs: Any, rows: Array | None = None) -> Array:
        """The columns of all the `smooths`."""

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        """The known part of each row's mean, (N,), or 0.0 where there is none."""

    def groupings(self, inputs: Any, rows: Array | None = None) -> tuple[Grouping, ...]:
        """The levels and columns of the random effects at these rows."""

    def kernel_inputs(self, inputs: Any) -> Array:
        """The N×P float64 inputs of the kernel."""

    def stack(self, old: Any, new: Any) -> Any:
        """Two sets of inputs, one below the other."""

    def with_levels_in(self, inputs: Any) -> Design:
        """The design in which each unknown by level has the levels that occur in these rows."""

    def with_labels_of(self, other: Any) -> Design:
        """The design of two pieces of the data together, which have the same `signature`."""


class Source(Protocol):
    """Data as the user gave them, before any row is dropped."""

    @property
    def n_rows(self) -> int: ...

    @property
    def indexes(self) -> Mapping[str, Any]:
        """The pandas index of each argument that has one."""

    @property
    def undeclared(self) -> tuple[str, ...]:
        """The columns of labels that nothing declares to be meant as written."""

    def is_expression(self, text: str) -> bool:
        """Whether a stated error that is given as text would be read as an expression, and not as a column's name."""

    def numbers(self, name: str, argument: str) -> Array:
        """The column `name`, which `argument` asked for, as float64 with NaN where missing.

        For a stated error, `name` may be an expression of columns.
        """

    def labels(self, name: str, argument: str) -> Any:
        """The column `name` as it is."""

    def faults(self, thorough: bool) -> tuple[dict[str, Array], dict[str, Array]]:
        """Masks of the rows that are missing, and of those that are infinite, by how a message names the input.

        Unless `thorough`, a large design matrix may be left unread: its Gram matrix shows what is not finite.
        """

    def build(self, rows: Array | None) -> tuple[Design, Any, Array | None]:
        """The design (learned from these rows, unless the source came from one), the inputs and y.

        `rows` are the positions to keep, or None for all. Nothing small shares memory with the caller's data.
        """


@dataclass(frozen=True, eq=False)
class InputErrors:
    """The stated errors of P inputs.

    Attributes:
        names, columns: Those inputs, and their columns in X; or for an equation, among its inputs.
        sd: (N, P) the error of each row in each.
        spread: (P,) the sd of each input's measured values over the rows.
        corr: (N, P) the correlation of each of those errors with the row's stated error in y, if any was stated.
    """

    names: tuple[str, ...]
    columns: tuple[int, ...]
    sd: Array
    spread: Array
    corr: Array | None = None

    def take(self, rows: Any) -> InputErrors:
        return replace(self, sd=self.sd[rows], corr=None if self.corr is None else self.corr[rows])

    @property
    def correlations(self) -> Array:
        """`corr`, with its zeros."""
        return np.zeros(self.sd.shape) if self.corr is None else self.corr


@dataclass(frozen=True, eq=False)
class StatedNoise:
    """The noise arguments of some rows, in the user's own spelling.

    Attributes:
        argument: "noise_sd", "noise_var", "noise_precision" or "noise_cov"; None if nothing was stated (all ones).
        values: (N,), or (N, N) for a full matrix, which as "noise_cov" may be a `csr_array`.
        groups: (N,) positions in `labels`, which are sorted.
        covariates: (N, Z), with `covariate_names`.
        columns: For each argument that was given as column names or as an expression of columns, that text.
        limits: (N,): −1 where the measurement lies below y, 1 where above, and otherwise 0. None if no row is a limit.
        input_errors: The errors in x, if any were stated.
        labels_declared: Whether `labels` came in a type that says that they are meant. A file does not keep it.
    """

    argument: str | None
    values: Array
    groups: Array | None = None
    labels: tuple[Any, ...] = ()
    covariates: Array | None = None
    covariate_names: tuple[str, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    limits: Array | None = None
    input_errors: InputErrors | None = None
    labels_declared: bool = False

    @cached_property
    def covariance(self) -> Covariance:
        """The stated errors as a covariance, in whichever form keeps them as they were given."""
        if sparse.issparse(self.values):
            return Blocks(self.values)
        values = self.values**2 if self.argument == "noise_sd" else self.values
        form = Dense if values.ndim == 2 else Independent
        return form(values, inverted=self.argument == "noise_precision")

    @property
    def row_variance(self) -> Array:
        """(N,) variances, also for a full matrix."""
        return self.covariance.diagonal

    @property
    def at_face_value(self) -> Array:
        """The mask of rows that are no limit, and have exact inputs."""
        plain = np.ones(self.values.shape[0], bool) if self.limits is None else self.limits == 0
        return plain if self.input_errors is None else plain & ~self.input_errors.sd.any(axis=1)

    def require_independent(self, reason: str, cure: str) -> None:
        """Refuse a full matrix, for something that takes rows one by one."""
        if not isinstance(self.covariance, Independent):
            raise InputError(
                "A full matrix as ", Argument(str(self.argument)), f" ties rows together, {reason}.", cure=cure
            )

    def followed_by(self, other: StatedNoise) -> StatedNoise:
        """The stated errors of two sets of rows that are independent of each other. Groups are left as they are."""
        if sparse.issparse(self.values) or sparse.issparse(other.values):
            both = sparse.block_diag([self._sparse(), other._sparse()], format="csr")
            return replace(self, argument="noise_cov", values=both)
        if max(self.values.ndim, other.values.ndim) == 2:
            return replace(
                self, argument="noise_cov", values=block_diag(self.covariance.dense(), other.covariance.dense())
            )
        if self.argument == other.argument:
            return replace(self, values=np.concatenate([self.values, other.values]))
        return replace(self, argument="noise_var", values=np.concatenate([self.row_variance, other.row_variance]))

    def _sparse(self) -> Any:
        if self.values.ndim == 1:
            return sparse.diags_array(self.row_variance)
        return sparse.csr_array(self.values if sparse.issparse(self.values) else self.covariance.dense())

    def rows_alone(self, rows: Any) -> StatedNoise:
        """Some rows, each with its own variance and without their correlations."""
        return replace(
            self,
            argument=self.argument and "noise_var",
            values=self.row_variance[rows],
            groups=None if self.groups is None else self.groups[rows],
            covariates=None if self.covariates is None else self.covariates[rows],
            limits=None if self.limits is None else self.limits[rows],
            input_errors=self.input_errors and self.input_errors.take(rows),
        )


class RowSubset:
    """Some rows of a large matrix, read on demand so that dropping a few does not copy the rest."""

    ndim = 2

    def __init__(self, matrix: Array, rows: Array) -> None:
        self.matrix = matrix
        self.rows = rows
        self.shape = (len(rows), matrix.shape[1])

    @classmethod
    def of(cls, matrix: Any, rows: Array) -> RowSubset:
        """Some rows of an array, or of another subset."""
        return cls(matrix.matrix, matrix.rows[rows]) if isinstance(matrix, RowSubset) else cls(matrix, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Array:
        chosen = self.rows[rows]
        return self.matrix.take(chosen, axis=0) if self.matrix.flags.c_contiguous else self.matrix[chosen]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype=dtype)


def is_large(matrix: Any) -> bool:
    """Whether a matrix is too large to copy, so that it may be the caller's own."""
    return isinstance(matrix, RowSubset) or (isinstance(matrix, np.ndarray) and matrix.nbytes > LARGE_BYTES)


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows that count, checked. For a prediction y is empty.

    Attributes:
        X: The N×D design matrix; D is 0 for a kernel with no linear part. A large one may be the caller's own array,
            of any real dtype, or a `RowSubset` of it: read it in blocks of rows, or through `dense_X`.
        y: The response less `offset`.
        rows: Each row's position among the `n_given` rows of the input.
        n_missing: How many rows `missing="drop"` removed. The others that are absent had zero precision.
        new_levels: Whether these rows of a prediction may have levels of a grouping that the fit never saw.
        index: The pandas index of the input, if it had one. A file does not keep it.
        undeclared: The columns of labels that nothing declares to be meant as written. A file does not keep them.
    """

    design: Design
    inputs: Any
    X: Any
    y: Array
    noise: StatedNoise
    rows: Array
    n_given: int
    n_missing: int = 0
    new_levels: bool = False
    index: Any = field(default=None, kw_only=True)
    undeclared: tuple[str, ...] = field(default=(), kw_only=True)
    _spots: Array | None = field(init=False, default=None, repr=False)

    def __post_init__(self) -> None:
        if is_large(self.inputs):
            object.__setattr__(self, "_spots", self._read_spots())

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> list[Any] | None:
        """Each row's label in `index`, if that tells the rows apart and is more than their positions."""
        index = self.index
        if index is None or len(index) != self.n_given or not index.is_unique:
            return None
        return None if np.array_equal(index, np.arange(self.n_given)) else index[self.rows].tolist()

    @property
    def dense_X(self) -> Array:
        return np.asarray(self.X, dtype=np.float64)

    @cached_property
    def offset(self) -> Array | float:
        """The known part of each row's mean, or 0.0 where there is none."""
        return self.design.offset(self.inputs, self.rows)

    @property
    def response(self) -> Array:
        """The left side of the formula: y with the offset put back."""
        return self.y + self.offset

    @cached_property
    def kernel_inputs(self) -> Array:
        return self.design.kernel_inputs(self.inputs)

    @cached_property
    def groupings(self) -> tuple[Grouping, ...]:
        """The levels and columns of the random effects."""
        return self.design.groupings(self.inputs, self.rows)

    @property
    def effect_names(self) -> dict[str, list[str]]:
        """By grouping, the columns of its effects: those of its group terms, and then the unknowns pooled over it."""
        names = {grouping.name: list(grouping.names) for grouping in self.groupings}
        return names | {column: names.get(column, []) + pooled for column, pooled in self.design.pooled.items()}

    def with_groupings(self, groupings: Sequence[Grouping]) -> Observations:
        """The same rows, with other columns for their random effects."""
        other = replace(self)
        other.__dict__["groupings"] = tuple(groupings)
        return other

    def take(self, rows: Array) -> Observations:
        """Some of the rows, under the same design."""
        noise = self.noise.rows_alone(rows)
        if self.noise.values.ndim == 2:
            matrix: Any = self.noise.values if sparse.issparse(self.noise.values) else self.noise.covariance.dense()
            noise = replace(noise, argument="noise_cov", values=matrix[np.ix_(rows, rows)])
        inputs = self.inputs.iloc[rows] if hasattr(self.inputs, "iloc") else self.inputs[rows]
        return replace(self, inputs=inputs, X=self.X[rows], y=self.y[rows], noise=noise, rows=self.rows[rows])

    def _read_spots(self) -> Array:
        """A copy of some evenly spaced rows of the inputs."""
        n_rows, n_columns = self.inputs.shape
        n_spots = min(n_rows, max(_SPOT_CHECK_ROWS, _SPOT_CHECK_ENTRIES // n_columns))
        return np.array(self.inputs[np.linspace(0, n_rows - 1, n_spots).astype(int)])

    def verify(self) -> None:
        """Raise if a spot check shows that the caller has changed a large X since the fit."""
        if self._spots is not None and not np.array_equal(self._spots, self._read_spots(), equal_nan=True):
            raise InputError(
                f"X has changed since the fit. An X of over {LARGE_BYTES / 1e6:.0f} MB is not copied, and this "
                "result needs its rows.",
                cure="Fit again, and pass X.copy() if you go on to change it.",
                argument="X",
            )


def is_lazy(data: Any) -> bool:
    """Whether `data` is a Dask array or frame."""
    return hasattr(type(data), "__dask_graph__") and not hasattr(data, "dims")
