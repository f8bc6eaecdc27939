"""Evaluating the factors of a formula on a table, and learning or reusing their training state."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, count, require_memory
from bayes_wreg._data.formula_library import contrast_coding, transform
from bayes_wreg._data.formula_safety import (
    ARITHMETIC,
    BASES,
    ELEMENTWISE,
    TESTS,
    TRANSFORMS,
    Call,
    Column,
    Constant,
    Expression,
    compares_labels,
    formula_error,
    is_offset,
)
from bayes_wreg._data.labels import DECLARE, identity, likeness, require_unambiguous, respelled, tidy
from bayes_wreg._errors import InputError, Rows, listed, near_miss

ALIKE = "alike"
"""The state of a comparison such as `lab == "AA"`: the labels, such as "Aa", that were declared to differ from it."""
LABEL_FOUND = "label_found"
"""Also in that state: whether any row, in any piece, has its label."""


def absent_label_error(comparison: str, suggestion: str = "") -> InputError:
    cure = "Check its spelling. If it is right, list it among the categories of a pandas.Categorical."
    return formula_error(f"No row has the label in {comparison}.{suggestion}", cure=cure)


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
    contrasts: tuple[Any, ...]
    levelled: bool = True

    def coded(self, baseline: bool) -> Coded:
        if baseline and len(self.levels) < 2:
            return Coded([], self.codes.__eq__)
        names, coding = contrast_coding(self.name, self.levels, self.contrasts, baseline)
        return Coded(names, lambda index: coding[:, index].toarray()[:, 0][self.codes])


def cure_for_pieces(call: Call) -> str | None:
    """What to write instead of a transform that learns from the rows; None if it learns nothing."""
    options = call.options
    if call.function == "poly":
        return None if options.get("raw") else "poly(x, 3, raw=True), with x shifted and scaled by numbers of your own"
    if call.function in BASES:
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
    label columns whose categories were only read off their rows. Only where `is_first_fit` is the
    formula held against the rows: a prediction or an update may lack a label.
    """

    inputs: pd.DataFrame
    rows: Array | None
    state: dict[str, Any]
    in_pieces: bool = False
    unlisted: Collection[str] = ()
    is_first_fit: bool = False

    def factor(self, name: str, expression: Expression) -> Numbers | Categories:
        if isinstance(expression, Column) and self.inputs[expression.name].dtype == "category":
            return self._categories(name, expression, {})
        if isinstance(expression, Call) and expression.function == "C":
            return self._categories(name, expression.arguments[0], expression.options)
        if not isinstance(expression, Call) or expression.function not in BASES:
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
        values = self.floats(expression)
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

    def floats(self, expression: Expression) -> Array:
        return np.asarray(self._value(expression), dtype=np.float64)

    def _value(self, expression: Expression) -> Any:
        if isinstance(expression, Constant):
            return expression.value
        if isinstance(expression, Column):
            return self.inputs[expression.name].array
        if expression.function in TRANSFORMS:
            return self._transformed(expression)
        if is_offset(expression):
            return self._value(expression.arguments[0])
        if compares_labels(expression):
            return self._compared(expression)
        values = [self.floats(argument) for argument in expression.arguments]
        with np.errstate(all="ignore"):
            result = (ELEMENTWISE | ARITHMETIC | TESTS)[expression.function](*values)
        if expression.function in TESTS:
            # A comparison with NaN is False, which would hide it.
            for value in values:
                result = np.where(np.isnan(value), np.nan, result) if np.isnan(value).any() else result
        return result

    def _compared(self, call: Call) -> Array:
        """The rows on which `lab == "north"` or `lab != "north"` holds."""
        column = next(part for part in call.arguments if isinstance(part, Column))
        text = next(part.value for part in call.arguments if isinstance(part, Constant))
        values = self._value(column)
        if len(values) and not isinstance(values[0], str):
            raise formula_error(f"{call.text} compares numbers with text.", cure="Leave the quotes out.")
        labels = pd.Categorical(values)
        categories = labels.categories.tolist()

        if self.is_first_fit or call.text in self.state:
            matches = [identity(label) == identity(text) for label in categories]
            self._require_clear_comparison(call, column.name, text, labels, matches)
        else:  # A fit saved before 0.3 has no such state, and its rows were compared with their outer spaces.
            matches = [unicodedata.normalize("NFC", label) == text for label in categories]
        equal = np.array(matches, dtype=bool)[labels.codes]
        return equal == (call.function == "Eq")

    def _require_clear_comparison(
        self, call: Call, column: str, text: str, labels: pd.Categorical, matches: list[bool]
    ) -> None:
        """Refuse a comparison with a label that the table lacks, and a label that only just fails to match."""
        categories = labels.categories.tolist()
        if self.is_first_fit and not self.in_pieces and not any(matches):
            raise absent_label_error(call.text, near_miss(text, categories))

        others = [tidy(label) for label, is_match in zip(categories, matches, strict=True) if not is_match]
        alike = [label for label in others if likeness(label) == likeness(text)]
        if self.is_first_fit:
            declared = [] if self.in_pieces and column in self.unlisted else alike
            self.state[call.text] = {ALIKE: declared, LABEL_FOUND: any(matches)}
        unexpected = [label for label in alike if label not in self.state[call.text][ALIKE]]
        if unexpected and (mask := np.isin([*map(tidy, categories)], unexpected)[labels.codes]).any():
            raise InputError(
                f"Column {column!r} has {listed(unexpected)} in ",
                self._named(mask),
                f", which differs only by case or a full stop from the label in {call.text}.",
                cure=f"If they are the same, spell them alike. If they differ, {DECLARE} that lists both, for the fit.",
                argument="X",
            )

    def _transformed(self, call: Call) -> Any:
        argument = call.arguments[0]
        x = self.finite(getattr(argument, "text", call.text), argument)
        learned, options = self.state.get(call.text), call.options
        if learned is None and self.in_pieces and (cure := cure_for_pieces(call)):
            fault = f"{call.text} depends on the data, which no single piece of them can settle."
            raise formula_error(fault, cure=f"Write {cure}.")
        try:
            degree = count(options.get("degree", 1), "degree", at_least=int(call.function == "poly"))
            width = degree if options.get("df") is None else max(degree, count(options["df"], "df"))
            require_memory(3.0 * width * (len(x) + width), call.text, "Use fewer columns.")
        except (InputError, OverflowError) as error:
            raise formula_error(f"{call.text} cannot be computed: {error}", cure="Change its options.") from None
        if learned is None and call.function == "cc" and None in map(options.get, ("lower_bound", "upper_bound")):
            raise formula_error(
                f"{call.text} needs its period, which the data cannot give: it would join the largest x to the least.",
                cure="Give lower_bound and upper_bound one period apart, such as 0.5 and 12.5 for months.",
            )
        result, state = transform(call, x, learned, self._named)
        self.state.setdefault(call.text, state)
        return result

    def _categories(self, name: str, expression: Expression, options: Any) -> Categories:
        values = self._value(expression)
        if isinstance(expression, Call):
            self.require_finite(expression.text, values)
        labels = values if isinstance(values, pd.Categorical) else pd.Categorical(np.asarray(values))
        if name not in self.state:
            self.state[name] = {"levels": self._levels(name, expression, values, labels, options.get("levels"))}
        levels = self.state[name]["levels"]
        position = {level: index for index, level in enumerate(levels)}
        found = labels.categories.tolist()
        places = [position.get(label, -1) for label in respelled(found, levels)]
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
        contrasts = options.get("contrasts", ("treatment",))
        contrasts = (contrasts[0], *respelled(list(contrasts[1:]), levels))
        if contrasts[1:] and contrasts[1] not in levels:
            raise formula_error(
                f"The baseline of {name} is not among its levels.", cure=f"Name one of {listed(levels, 20)}."
            )
        return Categories(name, codes, levels, contrasts)

    def _levels(self, name: str, expression: Expression, values: Any, labels: pd.Categorical, given: Any) -> list[Any]:
        if given is not None:
            usable = isinstance(given, list) and given and all(isinstance(one, str | int | float) for one in given)
            if not usable or len(set(map(identity, given))) < len(given):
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
        if given is None and isinstance(expression, Call):
            require_unambiguous(levels, name, declare="list them, as in C(…, levels=[…])", argument="formula")
        return levels
