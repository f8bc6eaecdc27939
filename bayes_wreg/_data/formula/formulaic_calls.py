"""All that is taken from formulaic. Much of it is internal there, so a new release of it can break only this file.

formulaic evaluates the factors of a formula as Python. Only its tokenizer may therefore see a user's words, and all
else here is given stand-in names or plain numbers.
"""

from __future__ import annotations

from collections.abc import Mapping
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
from bayes_wreg._data.formula.expression import formula_error

Term = tuple[str, ...]
"""The names of the factors that multiply each other. The intercept has none."""

Block = tuple[tuple[str, bool], ...]
"""Columns made by multiplying factors. With each factor comes whether it leaves out a baseline."""

FORMULAIC_ERRORS = (FormulaicError,)

# The time to code a term grows threefold with each category in it, and tenfold if its lower terms are absent.
_MAX_CROSSED_WITH_LOWER_TERMS = 11
_MAX_CROSSED_ALONE = 8


class OutsideBoundsError(ValueError):
    """The input of a spline lies outside its bounds."""


def tokens(text: str) -> list[tuple[str, str]]:
    """Each token, with its kind: "name", "python", "value", "operator" or "context" (a bracket)."""
    return [(token.token, token.kind.value) for token in tokenize(text)]


def postfix(skeleton: str) -> list[tuple[str, int]]:
    """Words and operators, each after its operands and with their number. The first is the implied 1; 0 becomes -1."""
    backwards = []
    waiting = [DefaultFormulaParser().get_ast(skeleton)]
    while waiting:
        node = waiting.pop()
        operands = getattr(node, "args", ())
        backwards.append((node.operator.symbol if operands else node.token, len(operands)))
        waiting += operands
    return backwards[::-1]


@lru_cache(maxsize=256)
def full_rank(terms: tuple[Term, ...], summing_to_one: frozenset[str]) -> dict[Term, list[Block]]:
    """The coding without redundant columns, read off formulaic's model matrix for a made-up table of two rows."""
    _require_few_categories(terms, summing_to_one)
    factors = dict.fromkeys(name for term in terms for name in term)
    stand_ins = {name: f"f{index}" for index, name in enumerate(factors)}
    names = {stand_in: name for name, stand_in in stand_ins.items()}

    columns = {stand_ins[name]: pd.Categorical([0, 1]) if name in summing_to_one else [0, 1] for name in factors}
    written = [":".join(stand_ins[name] for name in term) or "1" for term in terms]
    matrix = formulaic.Formula(written, _ordering="none").get_model_matrix(pd.DataFrame(columns))
    return {
        term: [tuple((names[part.factor.expr], part.reduced) for part in block.factors) for block in coded.scoped_terms]
        for term, coded in zip(terms, matrix.model_spec.structure, strict=True)
    }


def _require_few_categories(terms: tuple[Term, ...], categories: frozenset[str]) -> None:
    present = set(map(frozenset, terms))
    for term in present:
        crossed = term & categories
        has_lower_terms = all(term - {name} in present for name in crossed)
        if len(crossed) > (_MAX_CROSSED_WITH_LOWER_TERMS if has_lower_terms else _MAX_CROSSED_ALONE):
            fault = f"The formula crosses {len(crossed)} categories in one term, which is too many to expand."
            raise formula_error(fault, cure="Join their labels into one column.")


def contrast_coding(
    name: str, levels: list[Any], contrasts: tuple[Any, ...], without_baseline: bool
) -> tuple[list[str], Any]:
    """The names of a categorical factor's columns, and their sparse matrix with a row for each level."""
    kind, *baseline = contrasts
    coding = getattr(ContrastsRegistry, kind)(*baseline)
    pattern = coding.get_factor_format(levels, without_baseline)
    fields = coding.get_coding_column_names(levels, without_baseline)
    names = [pattern.format(name=name, field=field) for field in fields]
    return names, coding.get_coding_matrix(levels, without_baseline, sparse=True).tocsc()


def apply_transform(name: str, x: Array, options: Mapping[str, Any], state: dict[str, Any]) -> Any:
    """A transform of x. If `state` is empty, it is learned from x and filled in."""
    if isinstance(state.get("constraints"), list):
        state["constraints"] = np.array(state["constraints"])
    if options.get("knots") is not None:
        options = {**options, "knots": sorted(map(float, options["knots"]))}
    try:
        with np.errstate(all="ignore"):
            result = TRANSFORMS[name](x, **options, _state=state)
    except ValueError as error:
        if "extend beyond" in str(error):
            raise OutsideBoundsError from None
        raise
    return getattr(result, "__wrapped__", result)


def as_json(state: Any) -> Any:
    """A transform's state in JSON's types. formulaic keeps some lists as dicts by position."""
    if not isinstance(state, dict):
        return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
    if all(isinstance(key, int) for key in state):
        return [as_json(state[key]) for key in sorted(state)]
    return {key: as_json(entry) for key, entry in state.items()}
