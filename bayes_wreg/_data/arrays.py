"""Models on arrays: reading X and y, and the design that a basis makes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import RowSubset, Smooth, is_large
from bayes_wreg._data.row_by_row import Columns, depends_on_other_rows
from bayes_wreg._errors import Argument, InputError, Rows, listed, near_miss
from bayes_wreg._numbers import as_columns, floats, foreign, real_array

_X = Argument("X")
_BASIS = Argument("basis")
_RESULT = Argument("basis", "The basis's result")
_ENTRIES_AT_ONCE = 2**18
"""A large X is searched in blocks of this many entries, so that no mask is as large as X."""


def pandas_index(value: Any) -> Any:
    """The labels of the rows of a pandas Series or DataFrame, or of a DataArray that is no square matrix; else None."""
    if hasattr(value, "iloc"):
        return value.index
    is_data_array = hasattr(value, "indexes") and hasattr(value, "shape")
    if is_data_array and value.shape[:1] != value.shape[1:]:
        return value.indexes.get(value.dims[0])
    return None


def _as_frame(value: Any, argument: str | Argument) -> Any:
    """A pandas object as it is, another library's through narwhals, and None for all else."""
    return value if hasattr(value, "iloc") else foreign(value, argument)


def column_labels(value: Any, argument: str | Argument) -> list[Any] | None:
    """The labels of a frame's columns, of whatever library; None for all else."""
    labels = getattr(_as_frame(value, argument), "columns", None)
    return None if labels is None else list(labels)


def label_names(labels: list[Any] | None) -> tuple[str, ...] | None:
    """Column labels as names, unless they are only pandas' default numbers."""
    return None if labels is None or labels == list(range(len(labels))) else tuple(map(str, labels))


def _by_label(frame: Any, labels: list[Any], wanted: tuple[str, ...], argument: Argument) -> Any:
    """The columns of `frame` that the fit had, in its order."""
    by_name = {str(label): label for label in labels}
    absent = [name for name in wanted if name not in by_name]
    if absent:
        fault = f" lacks the columns {listed(absent)}, which the fit had. It has {listed(by_name)}."
        raise InputError(argument, fault, cure=near_miss(absent[0], by_name).strip() or "Add or rename them.")
    if tuple(by_name) == wanted:
        return frame
    return _as_frame(frame, argument)[[by_name[name] for name in wanted]]


@lru_cache(maxsize=4)
def _numbered(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(f"x{index}" for index in range(count))


def _name_of(vector: Any, default: str) -> str:
    """The name of a Series, if it has one."""
    name = getattr(vector, "name", None)
    return name if isinstance(name, str) and name else default


def _rows_where(test: Callable[[Array], Array], matrix: Any) -> Array:
    """The mask of rows in which any entry passes the test."""
    blocks = slices(len(matrix), _ENTRIES_AT_ONCE // max(1, matrix.shape[1]))
    return np.concatenate([np.zeros(0, bool), *(test(matrix[block]).any(axis=1) for block in blocks)])


@dataclass(frozen=True, eq=False)
class ArrayDesign:
    """The `Design` of a model without a formula.

    Attributes:
        linear: False for a kernel with no linear part.
        named: Whether `input_names` came from a frame's columns, so that new frames are matched by name. None
            for a frame with pandas' default numbers, by which a new frame with numbers is matched.
        flat_input: Whether X was 1-D, which is how a callable basis then receives it.
        centers: The training inputs of a `KernelColumns` basis.
        tied_inputs: The training inputs of a basis whose rows depend on each other, and which so holds at no others.
    """

    basis: Any
    linear: bool
    input_names: tuple[str, ...]
    named: bool | None
    flat_input: bool
    response_name: str
    coef_names: tuple[str, ...] = ()
    centers: Array | None = None
    tied_inputs: Any = None
    has_effects: bool = True

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        return {}

    @property
    def has_fixed_columns(self) -> bool:
        return True

    @property
    def n_shown(self) -> int:
        return len(self.coef_names)

    @property
    def pooled(self) -> Mapping[str, list[str]]:
        return {}

    def with_levels_in(self, inputs: Any) -> ArrayDesign:
        return self

    @property
    def intercept(self) -> int | None:
        return getattr(self.basis, "_intercept", None)

    @property
    def kinds(self) -> Mapping[str, str]:
        return dict.fromkeys(self.input_names, "number")

    @property
    def roles(self) -> str:
        return ""

    @property
    def grouping_columns(self) -> set[str]:
        return set()

    @property
    def population(self) -> ArrayDesign:
        return replace(self, has_effects=False)

    @property
    def smooths(self) -> tuple[Smooth, ...]:
        return ()

    def smooth_columns(self, inputs: Any, rows: Array | None = None) -> Array:
        return np.empty((len(inputs), 0))

    def component_columns(self, inputs: Any, rows: Array, X: Any) -> Iterator[tuple[str, Array, Array | float]]:
        for column, name in enumerate(self.coef_names):
            yield name, np.asarray(X) * (np.arange(len(self.coef_names)) == column), 0.0

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return self.input_names

    @property
    def signature(self) -> tuple[str, ...]:
        return self.coef_names

    def source(self, X: Any, y: Any = None, *, response: bool, may_lack_levels: bool = False) -> ArraySource:
        return ArraySource(X, y, self.basis, self.linear, design=self, response=response)

    def expand(self, inputs: Any) -> Any:
        """What the basis returns, unchecked."""
        if self.centers is not None:
            return self.basis._against(inputs, self.centers, self.input_names)
        copy = np.array(inputs, dtype=np.float64)  # A user's function may write to its argument.
        with np.errstate(all="ignore"):
            return self.basis(copy[:, 0] if self.flat_input else copy)

    def columns(self, inputs: Any) -> Columns:
        """What the basis returns, as a matrix and any names of its columns."""
        result = self.expand(inputs)
        return as_columns(real_array(result, _RESULT), _RESULT), label_names(column_labels(result, _RESULT))

    def require_row_by_row(self) -> None:
        """Refuse a basis whose columns would mean something else at other rows."""
        if self.tied_inputs is not None:
            raise InputError(
                _BASIS,
                " gives a row a result that depends on the other rows, as x - x.mean() does. So it cannot be used at "
                "new rows, or on data in pieces.",
                cure="Work such numbers out once, outside the basis, as in lambda x: x - 4.5; or use a formula, whose "
                "center(x) keeps the mean of the fit.",
            )

    def matrix(self, inputs: Any, rows: Array | None = None) -> Any:
        if self.basis is None:
            return inputs if self.linear else np.empty((len(inputs), 0))
        if self.tied_inputs is not None and not np.array_equal(inputs, self.tied_inputs):
            self.require_row_by_row()

        result = self.expand(inputs)
        labels = column_labels(result, _RESULT) or []
        names = label_names(labels) or _numbered(len(labels))
        if len(names) == len(self.coef_names) and names != self.coef_names:
            result = _by_label(result, labels, self.coef_names, _RESULT)
        matrix = as_columns(floats(result, _RESULT), _RESULT)

        if matrix.shape != (len(inputs), len(self.coef_names)):
            raise InputError(
                _BASIS,
                f" returned shape {matrix.shape} for {len(inputs)} rows.",
                cure="It must return a row for each row of X, and the same columns each time: "
                f"{(len(inputs), len(self.coef_names))}.",
            )
        if not np.isfinite(matrix).all():
            bad = ~np.isfinite(matrix).all(axis=1)
            fault = (" makes NaN or infinity from X in ", Rows(bad if rows is None else rows[bad]), ".")
            raise InputError(_BASIS, *fault, cure="Rescale X, or remove the rows outside the basis's domain.")
        return matrix

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        return 0.0

    def groupings(self, inputs: Any, rows: Array | None = None) -> tuple[Grouping, ...]:
        return ()

    def kernel_inputs(self, inputs: Any) -> Array:
        return np.asarray(inputs, dtype=np.float64)

    def stack(self, old: Any, new: Any) -> Array:
        return np.concatenate([np.asarray(old), np.asarray(new)])

    def with_labels_of(self, other: Any) -> ArrayDesign:
        return self


class ArraySource:
    """X and y as given: the `Source` of a model without a formula.

    Args:
        linear: False for a kernel with no linear part.
        design: The design of an earlier fit, whose columns X must have.
        response: False for a prediction, which has no y.
    """

    undeclared: tuple[str, ...] = ()

    def __init__(
        self, X: Any, y: Any, basis: Any, linear: bool, *, design: ArrayDesign | None = None, response: bool = True
    ) -> None:
        if X is None or (response and y is None):
            raise InputError(
                "A model without a formula needs both X and y: fit(X, y, ...).",
                cure="To fit a table, give Model a formula.",
                argument="X" if X is None else "y",
            )
        self.basis = basis
        self.linear = linear
        self.design = design
        self._frame = X
        indexes = {"X": pandas_index(X), "y": pandas_index(y)}
        self.indexes = {name: index for name, index in indexes.items() if index is not None}

        self._labels = column_labels(X, _X)
        self.names = label_names(self._labels)
        repeated = [name for name, times in Counter(self.names or ()).items() if times > 1]
        if repeated:
            fault = f" has more than one column called {listed(repeated)}."
            raise InputError(_X, fault, cure="Give each its own name.")

        array = real_array(X if design is None else self._training_columns(X, design), "X")
        self.flat_input = array.ndim < 2
        self.X = as_columns(array, "X")
        if not is_large(self.X):
            self.X = np.array(self.X, dtype=np.float64)
        self.n_rows = len(self.X)
        self._require_width()

        self.y = self._response(y) if response else None
        self._x_name = _name_of(X, "x")
        self._y_name = _name_of(y, "y")

    def _training_columns(self, X: Any, design: ArrayDesign) -> Any:
        """X with its columns in the order of the fit, where the labels of both allow that."""
        labels = self._labels
        wanted = design.input_names
        if labels is None:
            return X
        if design.named is None and self.names and all(isinstance(label, Real) for label in labels):
            numbers = [f"{label:g}" for label in labels]  # False and 0.0 are pandas' column 0 too.
            return _by_label(X.set_axis(numbers, axis=1), numbers, tuple(map(str, range(len(wanted)))), _X)
        if design.named and (self.names or set(wanted) <= set(map(str, labels))):
            return _by_label(X, labels, wanted, _X)
        return X

    def _require_width(self) -> None:
        n_columns = self.X.shape[1]
        if n_columns == 0:
            raise InputError(_X, " has no columns.", cure="For a plain average, give one column of ones.")
        if self.design is not None and n_columns != len(self.design.input_names):
            fault = f" has {n_columns} columns, but the fit had {len(self.design.input_names)}."
            cure = "A 1-D X is one input; write one row as [[...]]." if self.flat_input else "Give the same columns."
            raise InputError(_X, fault, cure=cure)

    def _response(self, y: Any) -> Array:
        values = floats(y, "y")
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.shape != (self.n_rows,):
            raise InputError(
                Argument("y"),
                f" must hold one value for each of the {self.n_rows} rows of X, but has shape {values.shape}.",
                cure="Check that both come from the same rows, and fit one response at a time.",
            )
        return values

    def is_expression(self, text: str) -> bool:
        return False

    def numbers(self, name: str, argument: str) -> Array:
        return floats(self.labels(name, argument), argument)

    def labels(self, name: str, argument: str) -> Any:
        if argument == "noise_covariates" and name in (self.names or ()):
            return self._frame[name]
        raise InputError(
            Argument(argument, f"{argument}={name!r}"),
            " names a column, which needs a model with a formula: without one, every column of X is an input.",
            cure=f"Pass the values themselves, such as {argument}=table[{name!r}].",
        )

    def faults(self, thorough: bool) -> tuple[dict[str, Array], dict[str, Array]]:
        missing = {}
        infinite = {}
        if is_large(self.X):
            is_design_matrix = self.basis is None and self.linear
            must_search = thorough or not is_design_matrix
        else:
            must_search = not np.isfinite(self.X).all()
        if must_search:
            missing["X"] = _rows_where(np.isnan, self.X)
            infinite["X"] = _rows_where(np.isinf, self.X)

        if self.y is not None and not np.isfinite(self.y).all():
            missing["y"] = np.isnan(self.y)
            infinite["y"] = np.isinf(self.y)
        return missing, infinite

    def build(self, rows: Array | None) -> tuple[ArrayDesign, Any, Array | None]:
        inputs: Any = self.X
        y = self.y
        if rows is not None:
            inputs = RowSubset(inputs, rows) if is_large(inputs) else inputs[rows]
            y = None if y is None else y[rows]
        return self.design or self._learn(inputs), inputs, y

    def _learn(self, inputs: Any) -> ArrayDesign:
        """The design of a first fit."""
        numbered = _numbered(inputs.shape[1])
        design = ArrayDesign(
            self.basis,
            self.linear,
            input_names=self.names or ((self._x_name,) if self.flat_input else numbered),
            named=None if self._labels and not self.names else self.names is not None,
            flat_input=self.flat_input,
            response_name=self._y_name,
            coef_names=(self.names or numbered) if self.linear else (),
        )
        if self.basis is None:
            return design

        # The package's own bases name their columns. A user's function must be run to see what it gives.
        if hasattr(self.basis, "_centers"):
            centers = self.basis._centers(inputs, design.input_names)
            return replace(design, centers=centers, coef_names=tuple(f"u{index}" for index in range(len(centers))))
        if hasattr(self.basis, "_coef_names"):
            return replace(design, coef_names=self.basis._coef_names(design.coef_names))

        matrix, names = design.columns(inputs)
        if matrix.shape[1] == 0:
            raise InputError(_BASIS, " returned no columns.", cure="It must return an N×D design matrix.")
        design = replace(design, coef_names=names or _numbered(matrix.shape[1]))
        if len(matrix) == len(inputs) and depends_on_other_rows(design.columns, inputs, (matrix, names)):
            return replace(design, tied_inputs=inputs)
        return design
