"""A formula's arithmetic on its own, over any named numbers. As in a formula, nothing is run as Python."""

from __future__ import annotations

import ast
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula_library import UNREADABLE
from bayes_wreg._data.formula_safety import (
    ELEMENTWISE,
    Call,
    Column,
    Constant,
    Expression,
    Translator,
    column_uses,
    compares_labels,
)
from bayes_wreg._data.formula_syntax import _Mask, _require_shallow
from bayes_wreg._data.formula_values import Evaluator
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError, near_miss

_BACKTICKS = "Put a name in backticks if it has brackets, spaces or signs, as in `lab[T.b]`."
_TAKES = "it takes names, numbers, arithmetic, comparisons, and functions such as log and exp"


class _Arithmetic(Translator):
    """Without the transforms and the labels, which need a table."""

    def refuse(self, node: ast.AST, why: str, cure: str) -> InputError:
        why, cure = _TAKES if "columns" in why else why, _BACKTICKS if "column" in cure else cure
        return InputError(
            f"The expression cannot hold {brief(self.text(node))}: {why}.", cure=cure, argument="expression"
        )

    def _applied(self, node: ast.expr, function: str, operands: list[ast.expr]) -> Call:
        call = super()._applied(node, function, operands)
        if compares_labels(call):
            raise self.refuse(node, _TAKES, _BACKTICKS)
        return call

    def _call(self, node: ast.Call, outermost: bool) -> Expression:
        if (name := self.text(node.func).removeprefix("np.")) not in (*ELEMENTWISE, "I", "Q"):
            cure = near_miss(name, ELEMENTWISE).strip() or _BACKTICKS
            raise self.refuse(node, f"it calls only {', '.join(ELEMENTWISE)}", cure)
        return super()._call(node, outermost)


def parse_expression(text: str) -> Expression:
    """The expression that `text` states. Each name in it is a `Column`."""
    try:
        mask = _Mask(text)
        node = ast.parse(mask.text.strip(), mode="eval").body
        _require_shallow(node)
        reader = _Arithmetic(mask.meanings, mask.spell)
        expression = reader.expression(node)
    except InputError:
        raise
    except UNREADABLE:
        raise InputError(
            f"The expression {brief(text)!r} cannot be read.", cure=_BACKTICKS, argument="expression"
        ) from None
    if isinstance(expression, Constant) and isinstance(expression.value, str):
        raise reader.refuse(node, _TAKES, _BACKTICKS)
    for doubt in reader.doubts:
        raise InputError(doubt.fault, cure=doubt.cure, argument="expression")
    return expression


def names_in(expression: Expression) -> list[str]:
    """In order of first appearance."""
    return list(dict.fromkeys(name for name, _ in column_uses(expression, "number")))


def evaluate(expression: Expression, values: Mapping[str, Array]) -> Array:
    """Entry by entry, for a vector under each name. NaN where it is undefined."""
    return Evaluator(pd.DataFrame({name: values[name] for name in names_in(expression)}), None, {}).floats(expression)


def linear_form(expression: Expression, names: list[str]) -> Array | None:
    """The factor on each of `names` and then the constant, if the expression is linear in them and has no others."""
    form = np.zeros(len(names) + 1)
    if not names_in(expression):
        form[-1] = evaluate(expression, {})
        return form
    if isinstance(expression, Column) and expression.name in names:
        form[names.index(expression.name)] = 1
        return form
    if not isinstance(expression, Call):
        return None
    parts = [part for argument in expression.arguments if (part := linear_form(argument, names)) is not None]
    if len(parts) < len(expression.arguments):
        return None
    first, last, function = parts[0], parts[-1], expression.function
    with np.errstate(all="ignore"):
        if function in ("Add", "Sub", "UAdd", "USub"):
            return (len(parts) - 1) * first + (last if function.endswith("Add") else -last)
        if function in ("Mult", "Div") and not last[:-1].any():
            return first * last[-1] if function == "Mult" else first / last[-1]
        return last * first[-1] if function == "Mult" and not first[:-1].any() else None
