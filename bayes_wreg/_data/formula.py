"""Models with a formula: the rows of a table, and the design that the formula makes of them."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, require_memory
from bayes_wreg._data.formula_labels import listed_levels, require_clear_labels, with_one_spelling
from bayes_wreg._data.formula_library import Term
from bayes_wreg._data.formula_rounding import is_rounding
from bayes_wreg._data.formula_safety import BASES, TESTS, Call, Column, Expression, column_uses, formula_error
from bayes_wreg._data.formula_syntax import Formula, parse
from bayes_wreg._data.formula_terms import TermColumns, blocks, find_term, term_name
from bayes_wreg._data.formula_values import ALIKE, LABEL_FOUND, Coded, Evaluator, absent_label_error
from bayes_wreg._data.groupings import Grouping, levels_of
from bayes_wreg._data.stated_errors import TAKE_EXPRESSIONS, stated_error
from bayes_wreg._data.tables import (
    Table,
    as_labels,
    as_numbers,
    column_error,
    holds_labels,
    looks_numeric,
)
from bayes_wreg._errors import Argument, InputError, listed, warn


def check_formula(formula: Any) -> None:
    """Raise unless `formula` has one response, and only the documented syntax and functions."""
    if not isinstance(formula, str):
        raise InputError(
            Argument("formula"),
            f" must be text such as 'y ~ x', not {type(formula).__name__}.",
            cure="Give Model's other arguments by name, and the data to fit.",
        )
    parse(formula)


def _products(block: list[Coded]) -> list[tuple[int, ...]]:
    """Which column of each factor goes into each column of a block. The first factor varies fastest."""
    return [picks[::-1] for picks in itertools.product(*(range(len(factor.names)) for factor in reversed(block)))]


def _column_names(term_blocks: list[list[Coded]]) -> list[str]:
    return [
        term_name(tuple(factor.names[pick] for factor, pick in zip(block, picks, strict=True)))
        for block in term_blocks
        for picks in _products(block)
    ]


def _matrix(term_blocks: list[list[Coded]], evaluator: Evaluator) -> Array:
    names = _column_names(term_blocks)
    shape = (len(evaluator.inputs), len(names))
    require_memory(
        float(shape[0]) * shape[1],
        f"The formula's matrix of {shape[0]:,} rows by {shape[1]:,} columns",
        "Check for a category with very many levels, which (1 | g) takes, or fit in pieces with Model.summarize.",
    )
    matrix = np.empty(shape, order="F")
    columns = zip(names, matrix.T, strict=True)
    for block in term_blocks:
        for picks in _products(block):
            name, column = next(columns)
            column[:] = block[0].column(picks[0]) if block else 1.0
            for factor, pick in zip(block[1:], picks[1:], strict=True):
                with np.errstate(over="ignore"):
                    column *= factor.column(pick)
                evaluator.require_finite(name, column)
    return matrix


@dataclass(frozen=True, eq=False)
class FormulaDesign:
    """The design of a model with a formula. Its fields are small, and of JSON's types.

    Attributes:
        every_level: Keys of the terms that have a column for every level.
        kinds: What each input holds: "number", "text" (labels), or "code" (labels that are numbers).
        state: The levels, knots and centres of the first fit, by the text of the factor or call that they belong to.
        has_effects: False where the formula's group terms are left out.
    """

    formula: str
    every_level: tuple[str, ...]
    kernel_names: tuple[str, ...]
    kinds: Mapping[str, str]
    state: dict[str, Any]
    has_effects: bool = True

    @property
    def _parsed(self) -> Formula:
        return parse(self.formula) if self.has_effects else replace(parse(self.formula), groups=())

    @property
    def roles(self) -> str:
        return ""

    @property
    def grouping_columns(self) -> set[str]:
        return {self._parsed.label_column(name) for group in self._parsed.groups for name in group.by}

    @property
    def population(self) -> FormulaDesign:
        """Without the group terms, and without the inputs that only they read."""
        design = replace(self, has_effects=False)
        needed = {*design._parsed.uses(response=False), *self.kernel_names}
        return replace(design, kinds={name: kind for name, kind in self.kinds.items() if name in needed})

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.kinds)

    @property
    def response_name(self) -> str:
        return self._parsed.response

    def _coded(self, evaluator: Evaluator, of_group: tuple[Term, ...] = ()) -> dict[Term, list[list[Coded]]]:
        """Each term, or each of a group term's, as blocks of factors whose columns multiply each other."""
        parsed = self._parsed
        terms = of_group or parsed.terms
        names = dict.fromkeys(name for term in terms for name in term)
        factors = {name: evaluator.factor(name, parsed.factors[name]) for name in names}
        levelled = frozenset(name for name, factor in factors.items() if factor.levelled)
        random = [term for key in self.every_level if not of_group and (term := find_term(parsed, key))]
        return {
            term: [[factors[name].coded(baseline) for name, baseline in block] for block in term_blocks]
            for term, term_blocks in blocks(terms, levelled, random).items()
        }

    @cached_property
    def _names(self) -> dict[Term, list[str]]:
        """Each term's coefficients. The state settles them, so a table without rows shows them."""
        empty = {name: pd.Series(dtype=float if kind == "number" else "category") for name, kind in self.kinds.items()}
        coded = self._coded(Evaluator(pd.DataFrame(empty), None, self.state))
        return {term: _column_names(term_blocks) for term, term_blocks in coded.items()}

    @cached_property
    def coef_names(self) -> tuple[str, ...]:
        return tuple(name for names in self._names.values() for name in names)

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        position = itertools.count()
        columns = {term: tuple(next(position) for _ in names) for term, names in self._names.items()}
        return TermColumns(self._parsed, columns)

    @property
    def intercept(self) -> int | None:
        return 0 if () in self._parsed.terms else None

    @property
    def _comparisons(self) -> dict[str, dict[str, Any]]:
        """The state of each comparison of labels, which only decides what is refused."""
        return {text: state for text, state in self.state.items() if ALIKE in state}

    @property
    def _shaping_state(self) -> dict[str, Any]:
        """The rest of the state, which shapes the columns."""
        return {text: state for text, state in self.state.items() if ALIKE not in state}

    @property
    def signature(self) -> str:
        """Equal for two designs exactly when they make the same response and the same columns."""
        made = [self.response_name, self.coef_names, self._parsed.offsets, self.kernel_names, self._shaping_state]
        return json.dumps(made, sort_keys=True)

    def with_labels_of(self, other: FormulaDesign) -> FormulaDesign:
        """The design of two pieces together, in which a comparison has found its label if it has in either."""
        found = {text: state for text, state in other._comparisons.items() if state[LABEL_FOUND] and text in self.state}
        return replace(self, state=self.state | found) if found else self

    def require_compared_labels(self) -> None:
        """Refuse a comparison whose label is in no piece of the data."""
        for text, state in self._comparisons.items():
            if not state[LABEL_FOUND]:
                raise absent_label_error(text)

    def source(self, X: Any, y: Any = None, *, response: bool) -> TableSource:
        if y is not None:
            raise InputError("A model with a formula takes y from the table.", cure="Pass it alone.", argument="y")
        return TableSource(self.formula, X, kernel_columns=self.kernel_names, design=self, response=response)

    def matrix(self, inputs: Any, rows: Array | None = None) -> Array:
        evaluator = Evaluator(inputs, rows, self.state)
        return _matrix([*itertools.chain.from_iterable(self._coded(evaluator).values())], evaluator)

    def groupings(self, inputs: Any, rows: Array | None = None) -> tuple[Grouping, ...]:
        """Each grouping, with the levels that occur in these rows."""
        parsed, evaluator, found = self._parsed, Evaluator(inputs, rows, self.state), []
        for name, groups in parsed.groupings.items():
            parts = [[*itertools.chain.from_iterable(self._coded(evaluator, one.terms).values())] for one in groups]
            ends = [0, *itertools.accumulate(len(_column_names(part)) for part in parts)]
            every = [block for part in parts for block in part]
            names, runs = tuple(_column_names(every)), tuple(itertools.starmap(range, itertools.pairwise(ends)))
            if not all(runs) or len(set(names)) < len(names):
                fault = f"A term of the grouping {name!r} makes no column, or one that another makes too."
                raise formula_error(fault, cure="Remove it.")
            codes, labels = levels_of([inputs[parsed.label_column(factor)] for factor in groups[0].by])
            found.append(Grouping(name, codes, labels, names, _matrix(every, evaluator), runs))
        return tuple(found)

    def offset(self, inputs: Any, rows: Array | None = None) -> Array | float:
        return _offset(self._parsed, Evaluator(inputs, rows, self.state))

    def kernel_inputs(self, inputs: Any) -> Array:
        return np.ascontiguousarray(inputs[list(self.kernel_names)].to_numpy(dtype=np.float64))

    def stack(self, old: Any, new: Any) -> pd.DataFrame:
        labels = [name for name, kind in self.kinds.items() if kind != "number"]
        new = new.assign(**{name: with_one_spelling(new[name], old[name].unique().tolist()) for name in labels})
        return pd.concat([old, new], ignore_index=True).astype(dict.fromkeys(labels, "category"))


def _offset(formula: Formula, evaluator: Evaluator) -> Array | float:
    """The sum of the offsets: one finite number per row, or 0.0 if there is none."""
    if not formula.offsets:
        return 0.0
    total = np.zeros(len(evaluator.inputs))
    for name in formula.offsets:
        with np.errstate(over="ignore"):
            total += evaluator.floats(formula.factors[name])
        evaluator.require_finite(name, total)
    return total


class TableSource:
    """A table as given, with the columns that a formula and its kernel read.

    Args:
        every_level: Keys of the terms that get a column for every level.
        in_pieces: Whether this is one piece of the data, from whose rows nothing may be learned.
        design: The design of an earlier fit, to be reused.
        fixed_keys: Keys of the terms whose columns all have one fixed, proper prior.
    """

    def __init__(
        self,
        formula: str,
        table: Any,
        *,
        every_level: Collection[str] = frozenset(),
        kernel_columns: Collection[str] = (),
        in_pieces: bool = False,
        design: FormulaDesign | None = None,
        response: bool = True,
        fixed_keys: Collection[str] = (),
    ) -> None:
        self.fixed_keys = fixed_keys
        self.parsed = self._parse(formula) if design is None else design._parsed
        self.design, self.response, self.in_pieces = design, response, in_pieces
        self.blank = FormulaDesign(formula, tuple(sorted(every_level)), tuple(kernel_columns), {}, {})
        self.input_names = list(dict.fromkeys([*self.parsed.uses(response=False), *kernel_columns]))
        uses = self.parsed.uses(response=response)
        for name in kernel_columns:
            uses.setdefault(name, set()).add("number")
        self.table = Table(table, uses)
        self.n_rows, self.indexes = self.table.n_rows, self.table.indexes
        self.columns = {name: self._read(name, use) for name, use in uses.items()}
        self.undeclared = tuple(name for name in self.input_names if self._is_undeclared(name, uses[name]))

    def _parse(self, formula: str) -> Formula:
        return parse(formula)

    @property
    def _only_grouping(self) -> set[str]:
        """The columns that nothing but a grouping reads."""
        parsed = self.parsed
        read = {name for each in parsed.predictors for name, _ in column_uses(parsed.factors[each], "any")}
        return {parsed.label_column(name) for group in parsed.groups for name in group.by} - read

    def _read(self, name: str, uses: set[str]) -> pd.Series:
        """A column as numbers, or as a categorical."""
        asker = "kernel" if name in self.blank.kernel_names else "formula"
        column = self.table.column(name, asker)
        if self.design is not None:
            labels = self.design.kinds.get(name, "number") != "number"
            if not self.response and uses == {"label"} and name in self._only_grouping:
                labels = holds_labels(column)  # A new level may be called "new" among numbers.
        elif "number" in uses and column.dtype == "category" and "any" in uses:
            cure = f"Make it numeric, and write C({name}) where its levels are meant."
            raise column_error(name, asker, "is categorical, but is also used as a number.", cure=cure)
        else:
            labels = "number" not in uses and holds_labels(column)
            if labels and "any" in uses and looks_numeric(column):
                quoted = name if name.isidentifier() else f"`{name}`"
                return as_numbers(column, name, cure=f" If its values are categories, write C({quoted}).")
        if not labels:
            return as_numbers(column, name)
        if self.design is not None:
            return as_labels(column, name)  # Each use matches them to the labels of the fit.

        merged = with_one_spelling(as_labels(column, name))
        if pd.api.types.infer_dtype(column) == "string":  # An outer space must not decide which level comes first.
            return merged.cat.reorder_categories(merged.cat.categories.sort_values())
        return merged

    def _is_undeclared(self, name: str, uses: set[str]) -> bool:
        """Whether a column holds labels, and neither its type nor the formula says that they are meant as written."""
        is_labels = "label" in uses or self.columns[name].dtype == "category"
        return is_labels and not self.table.declares_labels(name) and name not in listed_levels(self.parsed)

    def numbers(self, name: str, argument: str) -> Array:
        if argument not in TAKE_EXPRESSIONS or self.table.has(name):
            return self.table.floats(name, argument)

        incomplete = np.zeros(self.n_rows, bool)
        for column in self.columns.values():
            incomplete |= column.isna().to_numpy()
        return stated_error(self.table, name, argument, incomplete)

    def labels(self, name: str, argument: str) -> Any:
        return self.table.column(name, argument)

    def faults(self, thorough: bool) -> tuple[dict[str, Array], dict[str, Array]]:
        missing, infinite = {}, {}
        for name, column in self.columns.items():
            if column.dtype.kind != "f":
                missing[f"Column {name!r}"] = column.isna().to_numpy()
            elif not np.isfinite(values := column.to_numpy(dtype=np.float64, na_value=np.nan)).all():
                missing[f"Column {name!r}"], infinite[f"Column {name!r}"] = np.isnan(values), np.isinf(values)
        return missing, infinite

    def build(self, rows: Array | None) -> tuple[FormulaDesign, pd.DataFrame, Array | None]:
        index = pd.RangeIndex(self.n_rows if rows is None else len(rows))
        used = pd.DataFrame({name: _taken(column, rows) for name, column in self.columns.items()}, index, copy=False)
        if self.design is None:  # An update's labels are checked beside those of the fit.
            for name in self.undeclared:
                require_clear_labels(used[name], rows)
        design = self.design or self._learn(used, rows)
        y = None
        if self.response:
            name = self.parsed.response
            evaluator = Evaluator(used, rows, design.state, self.in_pieces, is_first_fit=self.design is None)
            y = np.array(evaluator.finite(name, self.parsed.factors[name]))
        return design, used[self.input_names], y

    def _first_evaluator(self, used: pd.DataFrame, rows: Array | None, design: FormulaDesign) -> Evaluator:
        """One that learns the design's state from these rows."""
        unlisted = {name for name, kind in design.kinds.items() if kind != "number" and not self.table.has_levels(name)}
        return Evaluator(used, rows, design.state, self.in_pieces, unlisted, is_first_fit=True)

    def _learn(self, used: pd.DataFrame, rows: Array | None) -> FormulaDesign:
        kinds = {name: _kind(used[name]) for name in self.input_names}
        design = replace(self.blank, kinds=kinds, state={})
        evaluator = self._first_evaluator(used, rows, design)
        _offset(self.parsed, evaluator)
        self._learn_factors(evaluator, kinds)
        if repeated := [name for name, times in Counter(design.coef_names).items() if times > 1]:
            raise formula_error(
                f"The formula makes two coefficients called {listed(repeated)}.", cure="Rename the column."
            )
        if not design.coef_names and not design.kernel_names and not self.parsed.groups:
            raise formula_error("The formula has no coefficients.", cure="For a plain average, write 'y ~ 1'.")
        self._require_meant_operators(used)
        self._require_more_than_rounding(design, used)
        self._require_separable_effects(design)
        self._check_priors_on_labels(design, used)
        return design

    def _learn_factors(self, evaluator: Evaluator, kinds: Mapping[str, str]) -> None:
        for name in self.parsed.predictors:
            factor = self.parsed.factors[name]
            if isinstance(factor, Call) or (isinstance(factor, Column) and kinds[factor.name] != "number"):
                evaluator.factor(name, factor)
        for name in (name for group in self.parsed.groups for name in group.by):
            if getattr(self.parsed.factors[name], "options", None):  # A grouping that lists its levels has no others.
                evaluator.factor(name, self.parsed.factors[name])

    def _require_meant_operators(self, used: pd.DataFrame) -> None:
        """Refuse an operator that was likely meant as arithmetic. Parsing cannot, since saved fits may hold one."""
        numeric = {name for name in self.parsed.predictors if _is_one_number(self.parsed.factors[name], used)}
        for doubt in self.parsed.doubts:
            if doubt.if_numbers <= numeric:
                place = "equation" if parse(self.blank.formula).is_equation else "formula"
                raise formula_error(f"In the {place}, {doubt.fault}", cure=doubt.cure)

    def _require_more_than_rounding(self, design: FormulaDesign, used: pd.DataFrame) -> None:
        if self.in_pieces:  # A term may vary in another piece.
            return
        for name in self.parsed.predictors:
            factor = self.parsed.factors[name]
            if isinstance(factor, Call) and factor.function != "C" and is_rounding(factor, used, design.state):
                fault = f"{name} is only rounding error: with exact numbers, it would be the same on every row."
                raise formula_error(fault, cure="Remove the term, or add rows on which it varies.")

    def _require_separable_effects(self, design: FormulaDesign) -> None:
        """Refuse `(f || g)` of a category, whose effects would correlate in spite of the double bar."""
        for term in (group.terms[0] for group in self.parsed.groups if group.is_split):
            if any(len(design.state.get(name, {}).get("levels", ())) > 1 for name in term):
                raise formula_error(
                    f"|| separates terms and not columns: {term_name(term)} would get an effect for each of its "
                    "categories, and these would still correlate.",
                    cure="For independent effects, write an indicator for each, such as I(f == 'b'). For what lme4 "
                    f"fits, give it a group term of its own, as in (1 | g) + (0 + {term_name(term)} | g).",
                )

    def _check_priors_on_labels(self, design: FormulaDesign, used: pd.DataFrame) -> None:
        """Tell of a prior that was likely meant to give each label an effect."""
        for key in (*design.every_level, *self.fixed_keys):
            if len(term := find_term(self.parsed, key) or ()) != 1:
                continue
            name = term[0]
            factor = self.parsed.factors[name]
            column = next(column_uses(factor, "any"))[0]
            column = column if column.isidentifier() else f"`{column}`"
            cure = f"For an effect of each label, write (1 | {column}), or C({column}) with a learned prior."
            levels = design.state.get(name, {}).get("levels", ())
            if key in self.fixed_keys:
                is_plain = "contrasts" not in getattr(factor, "options", {})
                if is_plain and 1 < len(design.terms[key]) < len(levels):
                    fault = (
                        f"The prior on {key!r} is on differences from the baseline {levels[0]!r}, which has no effect "
                        "of its own, so the answer depends on which label comes first."
                    )
                    warn(fault, cure=f"{cure} If it is meant, write C({column}, Treatment({levels[0]!r})).")
            elif factor == Column(name) and not levels and not self.in_pieces and _are_codes(used[name]):
                fault = f"{key!r} has a learned prior, but holds numbers, so it would get just one slope."
                raise formula_error(fault, cure=f"{cure} If a slope is meant, write I({column}).")


def _is_one_number(factor: Expression, used: pd.DataFrame) -> bool:
    """Whether a factor is a single column of numbers, and not categories, a test or a basis."""
    if isinstance(factor, Column):
        return used[factor.name].dtype.kind in "iuf"
    return isinstance(factor, Call) and factor.function not in ("C", *BASES, *TESTS)


def _are_codes(column: pd.Series) -> bool:
    """Whether numbers look like labels: whole, of more than two values, and each on two rows or more on average."""
    values = column.unique()
    return bool(2 < len(values) <= len(column) / 2 and (values % 1 == 0).all())


def _taken(column: pd.Series, rows: Array | None) -> Any:
    """A copy of some rows, none of them missing: a categorical, or a NumPy array."""
    values = column.array.copy() if rows is None else column.array.take(rows)
    if column.dtype == "category":
        return values
    return np.asarray(values, dtype={"i": np.int64, "u": np.uint64, "b": np.bool_}.get(column.dtype.kind, np.float64))


def _kind(column: pd.Series) -> str:
    if column.dtype != "category":
        return "number"
    return "text" if all(isinstance(label, str) for label in column.cat.categories[:1]) else "code"
