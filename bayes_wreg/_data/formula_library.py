"""All that is taken from formulaic. Much of it is internal there, so a new release of it can break only this file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.transforms import TRANSFORMS, ContrastsRegistry

from bayes_wreg._common import Array
from bayes_wreg._data.formula_safety import Call, formula_error
from bayes_wreg._errors import Rows

Term = tuple[str, ...]
"""The names of the factors that multiply each other. The intercept has none."""

Block = tuple[tuple[str, bool], ...]
"""Columns made by multiplying factors. With each factor comes whether it leaves out a baseline."""

UNREADABLE = (FormulaicError, SyntaxError, ValueError, TypeError, IndexError, RecursionError, MemoryError)


def tokens(text: str) -> list[tuple[str, str]]:
    """Each token, with its kind: "name", "python", "value", "operator" or "context" (a bracket)."""
    return [(token.token, token.kind.value) for token in tokenize(text)]


def postfix(terms: str) -> list[tuple[str, int]]:
    """Words and operators, each after its operands and with their number. The first is the implied 1; 0 becomes -1."""
    found, waiting = [], [DefaultFormulaParser().get_ast(terms)]
    while waiting:
        operands = getattr(node := waiting.pop(), "args", ())
        found.append((node.operator.symbol if operands else node.token, len(operands)))
        waiting += operands
    return found[::-1]


@lru_cache(maxsize=256)
def full_rank(terms: tuple[Term, ...], levelled: frozenset[str]) -> dict[Term, list[Block]]:
    """The coding without redundant columns, read off a table of two rows."""
    present = set(map(frozenset, terms))
    for term in present:  # The time grows threefold with each category, and tenfold without the lower terms.
        if len(crossed := term & levelled) > (11 if all(term - {name} in present for name in crossed) else 8):
            fault = f"The formula crosses {len(crossed)} categories in one term, which is too many to expand."
            raise formula_error(fault, cure="Join their labels into one column.")
    alias = {name: f"f{index}" for index, name in enumerate(dict.fromkeys(name for term in terms for name in term))}
    names = {short: name for name, short in alias.items()}
    table = pd.DataFrame(
        {short: pd.Categorical([0, 1]) if name in levelled else [0, 1] for name, short in alias.items()}
    )
    written = [":".join(alias[name] for name in term) or "1" for term in terms]
    structure = formulaic.Formula(written, _ordering="none").get_model_matrix(table).model_spec.structure
    return {
        term: [tuple((names[part.factor.expr], part.reduced) for part in block.factors) for block in coded.scoped_terms]
        for term, coded in zip(terms, structure, strict=True)
    }


def contrast_coding(name: str, levels: list[Any], contrasts: tuple[Any, ...], baseline: bool) -> tuple[list[str], Any]:
    """The names of a categorical factor's columns, and their sparse matrix with a row for each level."""
    coding = getattr(ContrastsRegistry, contrasts[0])(*contrasts[1:])
    pattern = coding.get_factor_format(levels, baseline)
    names = [pattern.format(name=name, field=field) for field in coding.get_coding_column_names(levels, baseline)]
    return names, coding.get_coding_matrix(levels, baseline, sparse=True).tocsc()


def transform(
    call: Call, x: Array, learned: Mapping[str, Any] | None, named: Callable[[Array], Rows]
) -> tuple[Any, dict[str, Any]]:
    """A transform of x, and its training state, which is learned from x unless given. `named` names a mask's rows."""
    state, options = dict(learned or {}), dict(call.options)
    if isinstance(state.get("constraints"), list):
        state["constraints"] = np.array(state["constraints"])
    try:
        if options.get("knots") is not None:
            options["knots"] = sorted(map(float, options["knots"]))
        with np.errstate(all="ignore"):
            result = TRANSFORMS[call.function](x, **options, _state=state)
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        if "extend beyond" not in str(error):
            raise formula_error(f"{call.text} cannot be computed: {error}", cure="Change its options.") from None
        low, high = bounds(state)
        fault = f"{call.text} is defined from {low:g} to {high:g}, but its input is outside that in "
        cure = "Fit with a wider lower_bound and upper_bound, or with extrapolation='extend' or 'clip'."
        raise formula_error(fault, named((x < low) | (x > high)), ".", cure=cure) from None
    if learned is None:
        _require_support(call, x, state)
    return getattr(result, "__wrapped__", result), _plain(state)


def bounds(state: Mapping[str, Any]) -> tuple[float, float]:
    """The ends of a spline."""
    return state["lower_bound"], state["upper_bound"]


def _require_support(call: Call, x: Array, state: dict[str, Any]) -> None:
    """Refuse what formulaic would turn into meaningless columns."""
    if "alpha" in state and len(pd.unique(x)) <= len(state["alpha"]):
        raise formula_error(f"{call.text} needs more distinct values than its degree.", cure="Lower the degree.")
    if isinstance(state.get("scale"), np.floating) and np.ptp(x) == 0:
        raise formula_error(f"{call.text} divides by an sd of zero, since every row has one value.", cure="Remove it.")
    if "knots" in state:
        low, high = bounds(state)
        if np.any(np.diff(state["knots"]) < 0) or low >= high:
            fault = f"{call.text} needs its knots inside a range, which here is {low:g} to {high:g}."
            raise formula_error(fault, cure="Move the knots, or give lower_bound and upper_bound.")


def _plain(state: Any) -> Any:
    """A transform's state in JSON's types. formulaic keeps some lists as dicts by position."""
    if isinstance(state, dict):
        if all(isinstance(key, int) for key in state):
            return [_plain(state[key]) for key in sorted(state)]
        return {key: _plain(entry) for key, entry in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
