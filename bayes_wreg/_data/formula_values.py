"""Evaluating the factors of a formula on a table, and learning or reusing their training state."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS as FORMULAIC
from formulaic.transforms import ContrastsRegistry

from bayes_wreg._common import Array, count, require_memory
from bayes_wreg._data.formula_safety import (
    ARITHMETIC,
    ELEMENTWISE,
    TESTS,
    TRANSFORMS,
    Call,
    Column,
    Constant,
    Expression,
    compares_labels,
    formula_error,
)
from bayes_wreg._data.noise import warn_of_lookalikes
from bayes_wreg._errors import InputError, Rows, listed, near_miss

_SPLINES = ("bs", "cr", "cs", "cc")


@dataclass(frozen=True)
class Coded:
    """The columns of one factor: their names, and a function that makes the one at a position."""

    names: Sequence[str]
    column: Callable[[int], Array]


@dataclass(frozen=True, eq=False)
class Numbers:
    """A factor of one or more numeric columns. It is `levelled` if they sum to one."""

    names: Sequence[str]
    columns: Sequence[Array]
    levelled: bool = False

    def coded(self, baseline: bool) -> Coded:
        return Coded(self.names[baseline:], self.columns[baseline:].__getitem__)


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical factor: each row's position among `levels`."""

    name: str
    codes: Array
    levels: list[Any]
    contrasts: Any
    levelled: bool = True

    def coded(self, baseline: bool) -> Coded:
        if baseline and len(self.levels) < 2:
            return Coded([], self.codes.__eq__)
        pattern = self.contrasts.get_factor_format(self.levels, baseline)
        fields = self.contrasts.get_coding_column_names(self.levels, baseline)
        coding = self.contrasts.get_coding_matrix(self.levels, baseline, sparse=True).tocsc()
        names = [pattern.format(name=self.name, field=field) for field in fields]
        return Coded(names, lambda index: coding[:, index].toarray()[:, 0][self.codes])


def _composed(label: Any) -> Any:
    """One spelling for text that looks the same, as an accent from macOS and one from Windows do."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _plain(state: Any) -> Any:
    """A transform's state in JSON's types. formulaic keeps some lists as dicts by position."""
    if isinstance(state, dict):
        if all(isinstance(key, int) for key in state):
            return [_plain(state[key]) for key in sorted(state)]
        return {key: _plain(entry) for key, entry in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _cure_for_pieces(call: Call) -> str | None:
    """What to write instead of a transform that learns from the rows; None if it learns nothing."""
    options = call.options
    if call.function == "poly":
        return None if options.get("raw") else "poly(x, 3, raw=True), with x shifted and scaled by numbers of your own"
    if call.function in _SPLINES:
        bounded = None not in (options.get("lower_bound"), options.get("upper_bound"))
        if bounded and options.get("df") is None and options.get("constraints") != "center":
            return None
        return f"{call.function}(x, knots=[…], lower_bound=…, upper_bound=…), without df or a centring constraint"
    learns = any(options.get(name, True) is True for name in TRANSFORMS[call.function][:2])
    return "I((x - 10) / 2), with numbers of your own" if learns or call.function == "center" else None


@dataclass(frozen=True, eq=False)
class Evaluator:
    """The values of factors on `inputs`, whose rows messages call `rows`.

    `state` holds each transform's training state by its text. What is absent is learned and added to it; under
    `in_pieces` that is refused, unless it follows from the formula or the dtypes alone. `unlisted` are the
    label columns whose categories were only read off their rows.
    """

    inputs: pd.DataFrame
    rows: Array | None
    state: dict[str, Any]
    in_pieces: bool = False
    unlisted: Collection[str] = ()

    def factor(self, name: str, expression: Expression) -> Numbers | Categories:
        if isinstance(expression, Column) and self.inputs[expression.name].dtype == "category":
            return self._categories(name, expression, {})
        if isinstance(expression, Call) and expression.function == "C":
            return self._categories(name, expression.arguments[0], expression.options)
        if not isinstance(expression, Call) or expression.function not in ("poly", *_SPLINES):
            return Numbers([name], [self.finite(name, expression)])
        result = self._transformed(expression)
        raw = expression.options.get("raw")  # formulaic numbers raw powers from 0, and its names are kept.
        fields = result if isinstance(result, dict) else dict(enumerate(result.T, start=0 if raw else 1))
        for column in fields.values():
            self.require_finite(name, column)
        levelled = bool(expression.options.get("include_intercept"))
        return Numbers([f"{name}[{field}]" for field in fields], list(fields.values()), levelled)

    def finite(self, name: str, expression: Expression) -> Array:
        """One finite float64 number per row."""
        values = self._floats(expression)
        self.require_finite(name, values)
        return values

    def require_finite(self, name: str, values: Array) -> None:
        if not np.isfinite(values).all():
            raise formula_error(
                f"{name} is NaN or infinite in ",
                self._named(~np.isfinite(values)),
                ", as the log of a negative number or a division by zero is.",
                cure="Change the formula, or remove those rows.",
            )

    def _named(self, mask: Array) -> Rows:
        return Rows(mask if self.rows is None else self.rows[mask])

    def _floats(self, expression: Expression) -> Array:
        return np.asarray(self._value(expression), dtype=np.float64)

    def _value(self, expression: Expression) -> Any:
        if isinstance(expression, Constant):
            return expression.value
        if isinstance(expression, Column):
            return self.inputs[expression.name].array
        if expression.function in TRANSFORMS:
            return self._transformed(expression)
        if compares_labels(expression):
            return self._compared(expression)
        values = [self._floats(argument) for argument in expression.arguments]
        with np.errstate(all="ignore"):
            result = (ELEMENTWISE | ARITHMETIC | TESTS)[expression.function](*values)
        if expression.function in TESTS:
            # A comparison with NaN is False, which would hide it.
            for value in values:
                result = np.where(np.isnan(value), np.nan, result) if np.isnan(value).any() else result
        return result

    def _compared(self, call: Call) -> Array:
        labels, text = map(self._value, sorted(call.arguments, key=lambda part: isinstance(part, Constant)))
        if len(labels) and not isinstance(labels[0], str):
            raise formula_error(f"{call.text} compares numbers with text.", cure="Leave the quotes out.")
        return np.asarray(labels == text) == (call.function == "Eq")

    def _transformed(self, call: Call) -> Any:
        argument = call.arguments[0]
        x = self.finite(getattr(argument, "text", call.text), argument)
        learning = call.text not in self.state
        if learning and self.in_pieces and (cure := _cure_for_pieces(call)):
            raise formula_error(
                f"{call.text} depends on the data, which no single piece of them can settle.", cure=f"Write {cure}."
            )
        state, options = dict(self.state.get(call.text, {})), dict(call.options)
        if isinstance(state.get("constraints"), list):
            state["constraints"] = np.array(state["constraints"])
        try:
            degree = count(options.get("degree", 1), "degree", at_least=int(call.function == "poly"))
            width = degree if options.get("df") is None else max(degree, count(options["df"], "df"))
            require_memory(3.0 * width * (len(x) + width), call.text, "Use fewer columns.")
            if options.get("knots") is not None:
                options["knots"] = sorted(map(float, options["knots"]))
            with np.errstate(all="ignore"):
                result = FORMULAIC[call.function](x, **options, _state=state)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise self._failure(call, x, state, error) from None
        if learning:
            self._require_support(call, x, state)
            self.state[call.text] = _plain(state)
        return getattr(result, "__wrapped__", result)

    def _require_support(self, call: Call, x: Array, state: dict[str, Any]) -> None:
        """Refuse what formulaic would turn into meaningless columns."""
        if "alpha" in state and len(pd.unique(x)) <= len(state["alpha"]):
            raise formula_error(f"{call.text} needs more distinct values than its degree.", cure="Lower the degree.")
        if isinstance(state.get("scale"), np.floating) and np.ptp(x) == 0:
            raise formula_error(
                f"{call.text} divides by an sd of zero, since every row has one value.", cure="Remove the term."
            )
        if "knots" in state and (np.any(np.diff(state["knots"]) < 0) or state["lower_bound"] >= state["upper_bound"]):
            raise formula_error(
                f"{call.text} needs its knots inside a range, which here is {state['lower_bound']:g} to "
                f"{state['upper_bound']:g}.",
                cure="Move the knots, or give lower_bound and upper_bound.",
            )

    def _failure(self, call: Call, x: Array, state: dict[str, Any], error: Exception) -> InputError:
        if "extend beyond" not in str(error):
            return formula_error(f"{call.text} cannot be computed: {error}", cure="Change its options.")
        low, high = state["lower_bound"], state["upper_bound"]
        return formula_error(
            f"{call.text} is defined from {low:g} to {high:g}, but its input is outside that in ",
            self._named((x < low) | (x > high)),
            ".",
            cure="Fit with a wider lower_bound and upper_bound, or with extrapolation='extend' or 'clip'.",
        )

    def _categories(self, name: str, expression: Expression, options: Any) -> Categories:
        values = self._value(expression)
        if isinstance(expression, Call):
            self.require_finite(expression.text, values)
        labels = values if isinstance(values, pd.Categorical) else pd.Categorical(np.asarray(values))
        if name not in self.state:
            self.state[name] = {"levels": self._levels(name, expression, values, labels, options.get("levels"))}
        levels = self.state[name]["levels"]
        position = {level: index for index, level in enumerate(levels)}
        composed = {_composed(level): index for level, index in position.items()}
        found = labels.categories.tolist()
        places = [position.get(label, composed.get(_composed(label), -1)) for label in found]
        codes = np.array(places, dtype=np.intp)[labels.codes]
        if (unseen := codes < 0).any():
            strangers = [found[code] for code in np.unique(labels.codes[unseen])]
            origin = "the fit never saw" if options.get("levels") is None else "is not among its levels"
            raise InputError(
                f"{name} has {listed(strangers)} in ",
                self._named(unseen),
                f", which {origin}. The levels are {listed(levels, 20)}.{near_miss(strangers[0], levels)}",
                cure="Correct or remove those rows, or fit with every level listed, as in C(x, levels=[…]), and a "
                "proper prior.",
                argument="X",
            )
        coding, *base = options.get("contrasts", ("treatment",))
        if base and base[0] not in levels:
            raise formula_error(
                f"The baseline of {name} is not among its levels.", cure=f"Name one of {listed(levels, 20)}."
            )
        return Categories(name, codes, levels, getattr(ContrastsRegistry, coding)(*base))

    def _levels(self, name: str, expression: Expression, values: Any, labels: pd.Categorical, given: Any) -> list[Any]:
        if given is not None:
            usable = isinstance(given, list) and given and all(isinstance(one, str | int | float) for one in given)
            if not usable or len(set(given)) < len(given):
                raise formula_error(
                    f"The levels of {name} must be a list of distinct labels.", cure="Write them like ['a', 'b']."
                )
            levels = list(given)
        elif not self.in_pieces:
            levels = labels.categories[np.bincount(labels.codes, minlength=len(labels.categories)) > 0].tolist()
        elif pd.api.types.is_bool_dtype(values.dtype) and values is not labels:
            levels = [False, True]
        else:
            column = expression.name if isinstance(expression, Column) else "x"
            if values is not labels or column in self.unlisted or not len(labels.categories):
                raise formula_error(
                    f"The levels of {name} cannot be learned from one piece of the data, which may lack some.",
                    cure=f"List them, as in C({column}, levels=[…]), or give the column a categorical type that does: "
                    "pandas.CategoricalDtype([…]) or polars.Enum([…]).",
                )
            levels = labels.categories.tolist()
        warn_of_lookalikes(levels, name)
        return levels
