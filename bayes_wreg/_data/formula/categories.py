"""Labels in a formula: the levels of a categorical factor, and comparisons such as `lab == "north"`."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import Call, Column, Constant, Expression, formula_error
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.labels import DECLARE, identity, likeness, require_unambiguous, respelled, tidy
from bayes_wreg._errors import InputError, listed, near_miss

ALIKE = "alike"
"""The state of a comparison such as `lab == "AA"`: the labels, such as "Aa", that were declared to differ from it."""
LABEL_FOUND = "label_found"
"""Also in that state: whether any row, in any piece, has its label."""

_MAX_LEVELS_SHOWN = 20


def level_codes(name: str, argument: Expression, values: Any, listed_levels: Any, inputs: Inputs) -> Array:
    """Each row's position among the levels of the factor `name`. Those are learned, unless `inputs` have them.

    `values` are those of the factor's `argument`, and `listed_levels` is any option `levels` of `C`.
    """
    labels = values if isinstance(values, pd.Categorical) else pd.Categorical(np.asarray(values))
    if name not in inputs.state:
        if listed_levels is not None:
            levels = _checked_levels(name, listed_levels)
        else:
            levels = _levels_of_type(name, argument, values, inputs) if inputs.in_pieces else _levels_present(labels)
            if isinstance(argument, Call):  # A column's labels were checked as it was read.
                require_unambiguous(levels, name, declare="list them, as in C(…, levels=[…])", argument="formula")
        inputs.state[name] = {"levels": levels}

    levels = inputs.state[name]["levels"]
    position = {level: index for index, level in enumerate(levels)}
    categories = labels.categories.tolist()
    positions = [position.get(label, -1) for label in respelled(categories, levels)]
    codes = np.array(positions, dtype=np.intp)[labels.codes]

    is_unseen = codes < 0
    if is_unseen.any():
        unseen = [categories[code] for code in np.unique(labels.codes[is_unseen])]
        why = "the fit never saw" if listed_levels is None else "is not among its levels"
        raise InputError(
            f"{name} has {listed(unseen)} in ",
            inputs.rows_where(is_unseen),
            f", which {why}. The levels are {listed(levels, _MAX_LEVELS_SHOWN)}.{near_miss(unseen[0], levels)}",
            cure="Correct or remove those rows, or fit with every level listed, as in C(x, levels=[…]), and a "
            "proper prior.",
            argument="X",
        )
    return codes


def contrasts_among(name: str, levels: list[Any], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The name of a factor's coding, followed by any baseline as it is spelled among the levels."""
    kind, *baseline = options.get("contrasts", ("treatment",))
    baseline = respelled(baseline, levels)
    if baseline and baseline[0] not in levels:
        cure = f"Name one of {listed(levels, _MAX_LEVELS_SHOWN)}."
        raise formula_error(f"The baseline of {name} is not among its levels.", cure=cure)
    return (kind, *baseline)


def _checked_levels(name: str, levels: Any) -> list[Any]:
    are_labels = isinstance(levels, list) and levels and all(isinstance(level, str | int | float) for level in levels)
    if not are_labels or len(set(map(identity, levels))) < len(levels):
        fault = f"The levels of {name} must be a list of distinct labels."
        raise formula_error(fault, cure="Write them like ['a', 'b'].")
    return list(levels)


def _levels_present(labels: pd.Categorical) -> list[Any]:
    counts = np.bincount(labels.codes, minlength=len(labels.categories))
    return labels.categories[counts > 0].tolist()


def _levels_of_type(name: str, argument: Expression, values: Any, inputs: Inputs) -> list[Any]:
    """The levels that the type of `values` lists, and which are therefore the same in every piece of the data."""
    is_categorical = isinstance(values, pd.Categorical)
    if not is_categorical and pd.api.types.is_bool_dtype(values.dtype):
        return [False, True]

    column = argument.name if isinstance(argument, Column) else "x"
    if not is_categorical or column in inputs.unlisted or not len(values.categories):
        raise formula_error(
            f"The levels of {name} cannot be learned from one piece of the data, which may lack some.",
            cure=f"List them, as in C({column}, levels=[…]), or give the column a categorical type that does: "
            "pandas.CategoricalDtype([…]) or polars.Enum([…]).",
        )
    return values.categories.tolist()


def compared(call: Call, inputs: Inputs) -> Array:
    """The mask of the rows in which `lab == "north"` or `lab != "north"` holds."""
    column = next(argument.name for argument in call.arguments if isinstance(argument, Column))
    wanted = next(argument.value for argument in call.arguments if isinstance(argument, Constant))
    values = inputs.table[column].array
    if len(values) and not isinstance(values[0], str):
        raise formula_error(f"{call.text} compares numbers with text.", cure="Leave the quotes out.")
    labels = pd.Categorical(values)
    categories = labels.categories.tolist()

    if inputs.is_first_fit or call.text in inputs.state:
        matches = [identity(label) == identity(wanted) for label in categories]
        _require_clear_comparison(call, column, wanted, labels, matches, inputs)
    else:  # A fit saved before 0.3 has no such state, and its rows were compared with their outer spaces.
        matches = [unicodedata.normalize("NFC", label) == wanted for label in categories]

    is_equal = np.array(matches, dtype=bool)[labels.codes]
    return is_equal if call.function == "Eq" else ~is_equal


def absent_label_error(comparison: str, suggestion: str = "") -> InputError:
    cure = "Check its spelling. If it is right, list it among the categories of a pandas.Categorical."
    return formula_error(f"No row has the label in {comparison}.{suggestion}", cure=cure)


def _require_clear_comparison(
    call: Call, column: str, wanted: str, labels: pd.Categorical, matches: list[bool], inputs: Inputs
) -> None:
    """Refuse a comparison with a label that no row has, and a label that only just fails to match."""
    categories = labels.categories.tolist()
    if inputs.is_first_fit and not inputs.in_pieces and not any(matches):
        raise absent_label_error(call.text, near_miss(wanted, categories))

    others = [tidy(label) for label, is_match in zip(categories, matches, strict=True) if not is_match]
    alike = [label for label in others if likeness(label) == likeness(wanted)]
    if inputs.is_first_fit:
        declared = [] if inputs.in_pieces and column in inputs.unlisted else alike
        inputs.state[call.text] = {ALIKE: declared, LABEL_FOUND: any(matches)}

    unexpected = [label for label in alike if label not in inputs.state[call.text][ALIKE]]
    if not unexpected:
        return
    is_unexpected = np.isin([tidy(label) for label in categories], unexpected)[labels.codes]
    if is_unexpected.any():
        raise InputError(
            f"Column {column!r} has {listed(unexpected)} in ",
            inputs.rows_where(is_unexpected),
            f", which differs only by case or a full stop from the label in {call.text}.",
            cure=f"If they are the same, spell them alike. If they differ, {DECLARE} that lists both, for the fit.",
            argument="X",
        )
