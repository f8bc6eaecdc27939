"""The first fit of an equation: which of its names are columns, coefficients and parameters.

Any name that is neither a parameter nor a column becomes a coefficient. A mistyped name would therefore be fitted
without complaint, and most of the checks here guard against that.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from bayes_wreg._data.formula.equation import EquationDesign
from bayes_wreg._data.formula.expression import (
    Column,
    Constant,
    Expression,
    calls,
    compares_labels,
    formula_error,
    is_test,
    names_in,
)
from bayes_wreg._data.formula.factors import values_at
from bayes_wreg._data.formula.first_fit import FirstTable
from bayes_wreg._data.formula.functions import PI, TRANSFORMS
from bayes_wreg._data.formula.group_terms import misplaced_group_error
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.linearity import linear_parts
from bayes_wreg._data.formula.parse import RIGHT, Formula, parse
from bayes_wreg._data.tables import MAX_COLUMNS_SHOWN, Table, brief
from bayes_wreg._errors import Argument, InputError, listed, near_miss

_PARAMETERS = Argument("parameters")
_CONSTANT_CURES = {"e": "For the constant, write exp(…) or np.e."}
_TYPO_SIMILARITY = 0.8
"""From this similarity on, as difflib measures it, a name of three letters or more may be a mistyped column."""


def check_equation(formula: str, parameters: Mapping[str, Any]) -> None:
    """Raise for the faults that show without a table."""
    parsed = parse(formula)
    left = names_in(parsed.factors[parsed.response])
    right = names_in(parsed.factors[RIGHT])
    _require_groups_of_columns(parsed, parameters)
    for name in parameters:
        if name in left:
            fault = f" has {name!r}, which is on the left of the equation. That side is made of columns alone."
            raise InputError(_PARAMETERS, fault, cure="Move it to the right.")
        if name not in right:
            fault = f" has {name!r}, which the equation does not use."
            raise InputError(_PARAMETERS, fault, cure=near_miss(name, right).strip() or "Remove it.")
        if name in parsed.indexes and isinstance(parameters[name], float):
            fault = f" fixes {name!r}, but the equation has {name}{parsed.indexes[name]}, which differs by level."
            raise InputError(_PARAMETERS, fault, cure="Give it a prior, or take its brackets away.")
    if set(left) <= {*right, *parsed.group_columns}:
        raise formula_error(f"The equation has {listed(left)} on both sides.", cure="Solve it for the measurement.")


class EquationSource(FirstTable):
    """The table of a first fit of an equation. Its columns settle which names are coefficients."""

    untrained: EquationDesign

    def __init__(
        self,
        formula: str,
        table: Any,
        parameters: Mapping[str, Any],
        kernel_columns: Collection[str],
        kernel_levels: tuple[str, ...],
        in_pieces: bool,
    ) -> None:
        parsed = parse(formula)
        left = names_in(parsed.factors[parsed.response])
        whole_table = Table(table, left)
        columns = whole_table.names
        _require_no_misplaced_group_term(parsed.factors[RIGHT], whole_table)

        both = [name for name in parameters if name in columns]
        if both:
            fault = f" has {listed(both)}, which is also a column of the table."
            raise InputError(_PARAMETERS, fault, cure="Rename the parameter, or drop the column.")

        _require_indexed_unknowns(parsed, whole_table)

        design = EquationDesign.of(formula, parameters, columns)
        design = replace(design, kernel_names=tuple(kernel_columns), kernel_levels=kernel_levels)
        _require_groups_of_columns(parsed, design.unknowns - {PI})
        _require_smooth_by_level(design)
        _require_transforms_of_columns(design, columns)
        _require_linear(design, columns)
        if not (design.coefficients or design.learned or kernel_columns or parsed.groups or parsed.smooths):
            cure = "A name that is a column of the table is no coefficient: rename one of them."
            raise formula_error("The equation has nothing to fit.", cure=cure)
        _require_distinct_coefficients(design, [name for name in columns if name not in left])
        super().__init__(design, table, in_pieces)

    def _learn_state(self, inputs: Inputs) -> None:
        # A part need not be finite by itself: exp(b * log(x)) is 0 at x = 0.
        for name in self.parsed.offsets:
            values_at(self.parsed.factors[name], inputs)
        inputs.state.update(self.untrained.levels_state(inputs.table))
        super()._learn_state(inputs)


def _require_indexed_unknowns(parsed: Formula, table: Table) -> None:
    for name, index in parsed.indexes.items():
        if table.has(name):
            fault = f"{name}{index} is an unknown by level, but {name!r} is also a column of the table."
            raise formula_error(fault, cure="Rename the unknown, or drop the column.")


def _require_smooth_by_level(design: EquationDesign) -> None:
    """The search for a jump is a grid, which cannot have an axis for each level."""
    if design.has_parameters_by_level and design.inside_jumps:
        raise formula_error(
            f"The equation jumps as {listed(design.inside_jumps)} changes, so its parameters cannot differ by level.",
            cure="Write a bend with maximum(t - t0, 0), and a step with erf((t - t0) / width).",
        )


def _require_no_misplaced_group_term(right: Expression, table: Table) -> None:
    """Refuse a group term that is not a summand, as in `c * (1 | g)`: arithmetic would take it for a logical or."""
    summands = [right, *(part for call in calls(right) if call.function in ("Add", "Sub") for part in call.arguments)]
    for call in calls(right):
        if call.function != "BitOr":
            continue
        effects, grouping = call.arguments
        if is_test(effects) or is_test(grouping) or isinstance(grouping, Constant):
            continue
        if isinstance(effects, Constant) or call in summands or _has_levels(grouping, table):
            raise misplaced_group_error(f"({call.text})")


def _has_levels(expression: Expression, table: Table) -> bool:
    """Whether an expression is a column that holds anything but true and false."""
    if not (isinstance(expression, Column) and table.has(expression.name)):
        return False
    return not table.column(expression.name, "formula").dropna().isin([0, 1, False, True]).all()


def _require_groups_of_columns(parsed: Formula, unknowns: Collection[str]) -> None:
    for name in parsed.group_columns:
        if name in unknowns:
            if any(index.column == name for index in parsed.indexes.values()):
                fault = f"The levels of an unknown are those of a column, but {name!r} is an unknown of the equation."
                raise formula_error(fault, cure="Put the name of a column in the brackets.")
            raise formula_error(
                f"A group term or a smooth is made of columns, but {name!r} is an unknown of the equation.",
                cure="Name the column that it multiplies: the slope of b * x varies by group with (x | g).",
            )


def _require_transforms_of_columns(design: EquationDesign, columns: Collection[str]) -> None:
    """Refuse an unknown inside a transform or a comparison of labels, which are computed once, from the table."""
    for call in calls(design.right):
        unknowns = [name for name in names_in(call) if name in design.unknowns]
        if unknowns and (call.function in TRANSFORMS or compares_labels(call)):
            fault = f"{brief(call.text)} takes columns, but the table has no {listed(unknowns)}."
            raise formula_error(fault, cure=near_miss(unknowns[0], columns).strip() or "Use arithmetic on it.")


def _require_linear(design: EquationDesign, columns: Collection[str]) -> None:
    """Refuse an equation that is not linear in its coefficients, and name those that need a prior as parameters."""
    if linear_parts(design.right, design.coefficients) is not None:
        return
    linear: list[str] = []
    nonlinear: list[str] = []
    for name in design.coefficients:
        if linear_parts(design.right, [*linear, name]) is None:
            nonlinear.append(name)
        else:
            linear.append(name)

    hints = [f" {_CONSTANT_CURES[name]}" for name in nonlinear if name in _CONSTANT_CURES]
    similar = [_similar_column(name, columns) for name in nonlinear]
    hints += [f" Or did you mean the column {column!r}?" for column in similar if column]
    example = ", ".join(f"{name!r}: bw.Uniform(lower, upper)" for name in nonlinear)
    raise formula_error(
        f"The equation is not linear in {listed(nonlinear)}, which the table has no column for.",
        f" It has {listed(list(columns), MAX_COLUMNS_SHOWN) or 'none'}.",
        cure=(
            f"Give {'each' if len(nonlinear) > 1 else 'it'} a range with ",
            Argument("parameters", f"parameters={{{example}}}"),
            ".",
            *hints,
        ),
    )


def _require_distinct_coefficients(design: EquationDesign, columns: list[str]) -> None:
    """Refuse a coefficient that is likely a mistyped column or constant."""
    used = [*names_in(design.right), *design.parsed.group_columns]
    unused = [column for column in columns if column not in used]
    for name in design.coefficients:
        # Beside a column that the equation uses, a name such as dose0 is a usual one for an unknown.
        in_other_case = [column for column in columns if column.casefold() == name.casefold()]
        column = _similar_column(name, [*in_other_case, *unused])
        if column:
            fault = f"{name!r} is no column, so it would be fitted as a coefficient."
            raise formula_error(
                fault, cure=f"Did you mean the column {column!r}? If a coefficient is meant, give it another name."
            )


def _similar_column(name: str, columns: Collection[str]) -> str | None:
    """The column of which `name` may be a mistyping. A short name must match but for case and outer spaces."""
    by_folded_name = {column.strip().casefold(): column for column in columns}
    cutoff = _TYPO_SIMILARITY if len(name) > 2 else 1
    matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=cutoff)
    return by_folded_name[matches[0]] if matches else None
