"""Reading draws out of a trace, whoever made it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, listed

MIN_DRAWS = 8
"""With fewer draws in a chain, no Monte Carlo error can be estimated."""


def as_tree(trace: Any) -> Any:
    """`trace` as a DataTree with a posterior group."""
    from arviz_base import convert_to_datatree

    try:
        tree = convert_to_datatree(trace)
    except (TypeError, ValueError) as error:
        raise InputError(
            Argument("trace"), f" must be the result of pm.sample, not a {type(trace).__name__}."
        ) from error
    if "posterior" not in tree.children:
        raise InputError(Argument("trace"), " has no posterior group.", cure="Pass the result of pm.sample.")
    return tree


def draws_of(tree: Any, name: str, axes: Mapping[str, Sequence[Any]]) -> Array:
    """The (chain, draw, entry) draws of one variable, whose entries follow the labels on its `axes`."""
    posterior = tree["posterior"].to_dataset()
    # `recover_coef` stores the coefficients of the marginal model as y_coef.
    stored = "y_coef" if name == "w" and name not in posterior else name
    if stored not in posterior:
        raise InputError(
            Argument("trace"),
            f" has no variable {name!r}; it has {listed(list(posterior))}.",
            cure="Sample model.to_pymc(...), or give your variables the same names.",
        )

    variable = posterior[stored].transpose("chain", "draw", ...)
    size = math.prod(map(len, axes.values()))
    if variable.ndim > 2 + max(1, len(axes)) or np.prod(variable.shape[2:]) != size:
        raise InputError(
            f"In trace, each draw of {name!r} has shape {variable.shape[2:]}, but the fit has {size} entries.",
            cure="Pass a trace of the same model and rows.",
            argument="trace",
        )

    # An axis that has the fit's labels is put in the fit's order. Any other is taken by position.
    for dim, labels in zip(variable.dims[2:], axes.values(), strict=False):
        if set(variable[dim].values.tolist()) == set(labels):
            variable = variable.sel({dim: list(labels)})

    draws = np.asarray(variable.values, dtype=np.float64).reshape(*variable.shape[:2], size)
    if draws.shape[1] < MIN_DRAWS:
        raise InputError(
            Argument("trace"), f" has {draws.shape[1]} draws per chain, too few to judge.", cure="Draw about 1,000."
        )
    if not np.isfinite(draws).all():
        raise InputError(f"In trace, {name!r} has NaN or infinite draws.", cure="Sample again.", argument="trace")
    return draws


def divergences(tree: Any) -> int | None:
    """How many transitions diverged, if the trace says."""
    if "sample_stats" in tree.children and "diverging" in tree["sample_stats"]:
        return int(tree["sample_stats"]["diverging"].sum())
    return None
