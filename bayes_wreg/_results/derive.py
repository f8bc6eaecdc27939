"""The posterior of a function of the coefficients and the learned values."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array, Seed, count, generator, require_memory
from bayes_wreg._data.expressions import evaluate, linear_form, names_in, parse_expression
from bayes_wreg._data.formula_safety import Column
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._numbers import floats
from bayes_wreg._results.distribution import Distribution, Draws, Estimate
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import hyper_distributions, values_at
from bayes_wreg._results.predictive import Predictive

_EXPRESSION = Argument("expression")


def _require_known(fit: Fit, name: str) -> None:
    problem = fit.problem
    coefs, learned = problem.data.design.coef_names, problem.entry_names
    if name in coefs and name in (*learned, *problem.entries):
        fault = f" has {name!r}, which is both a coefficient and a learned value."
        raise InputError(_EXPRESSION, fault, cure="Rename the column, and fit again.")
    if name not in (known := [*coefs, *learned]):
        fault = f" has {name!r}, which is none of the fit's {listed(known, 20)}."
        cure = f"{near_miss(name, known)} A name with brackets, spaces or signs goes in `backticks`."
        raise InputError(_EXPRESSION, fault, cure=cure.strip())


class _Values(dict[str, Array]):
    """Joint draws by name: of the coefficients `coefs`, of each learned value, and of each entry of one."""

    def __init__(self, fit: Fit, coefs: Collection[str], size: int, rng: np.random.Generator) -> None:
        require_memory(
            3.0 * size * len(coefs), f"{size:,} draws of {len(coefs):,} coefficients", "Ask for fewer draws."
        )
        problem, learned, components = fit.problem, fit.learned, fit.choose(size, rng)
        points = (
            values_at(learned, components, rng) if learned.estimate is None else np.tile(learned.estimate, (size, 1))
        )
        w: Any = fit.draw(Predictive(fit).query_of(list(coefs)), components, rng).T if coefs else np.empty(0)
        hyper = problem.split(points) | dict(zip(problem.entry_names, points.T, strict=True))
        both = hyper.keys() & problem.data.design.coef_names
        super().__init__(pair for pair in (*hyper.items(), *zip(coefs, w, strict=True)) if pair[0] not in both)
        self._fit = fit

    def __missing__(self, name: str) -> Any:
        _require_known(self._fit, name)


def derive(fit: Fit, expression: str | Callable[[dict[str, Array]], Any], draws: int, rng: Seed) -> Distribution:
    draws, random = count(draws, "draws", 100), generator(rng)
    coefs = [*fit.problem.data.design.coef_names, *fit.linearised]
    if callable(expression):
        return _from_draws(expression, _Values(fit, coefs, draws, random), draws)
    if not isinstance(expression, str):
        fault = f" must be text such as '-Intercept / x', or a function, not {type(expression).__name__}."
        raise InputError(_EXPRESSION, fault)
    parsed = Column(expression) if expression in (*coefs, *fit.problem.entry_names) else parse_expression(expression)
    if not (names := names_in(parsed)):
        raise InputError(_EXPRESSION, " names no coefficient or learned value.", cure="Write it like '-Intercept / x'.")
    for name in names:
        _require_known(fit, name)
    used = [name for name in names if name in coefs]
    if (form := linear_form(parsed, used)) is not None and np.isfinite(form).all():
        query = Predictive(fit).query_of(used).combined(form[None, :-1], form[-1])
        return Predictive(fit, query)._alone(expression)
    if isinstance(parsed, Column) and parsed.name in fit.problem.entries:
        return hyper_distributions(fit)[parsed.name]
    result = _from_draws(partial(evaluate, parsed), _Values(fit, used, draws, random), draws)
    return (result if used or not fit.learned.is_single else Estimate(result._sample(1, random)))._alone(expression)


def _from_draws(function: Callable[[dict[str, Array]], Any], values: _Values, size: int) -> Distribution:
    with np.errstate(all="ignore"):
        draws = floats(function(values), "The function's result")
    if draws.shape[:1] != (size,) or draws.ndim > 2:
        fault = f" gave shape {draws.shape} for {size:,} draws."
        raise InputError(_EXPRESSION, fault, cure=f"Return shape ({size},), or ({size}, M) for M quantities.")
    if bad := np.count_nonzero(~np.isfinite(draws.reshape(size, -1)).all(axis=1)):
        raise InputError(
            _EXPRESSION,
            f" is NaN or infinite in {bad:,} of {size:,} draws, as the log of a negative number is.",
            cure="Say what it should be there, as with where, maximum or abs.",
        )
    return Draws(draws)
