"""The posterior of a function of the coefficients and the learned values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array, Seed, count, generator, require_memory
from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import Column, names_in, with_constant
from bayes_wreg._data.formula.functions import PI
from bayes_wreg._data.formula.linearity import linear_form
from bayes_wreg._data.formula.translate import parse_expression
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._numbers import floats
from bayes_wreg._results.distribution import Distribution, Estimate
from bayes_wreg._results.draws import Draws
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import hyper_distributions, values_at
from bayes_wreg._results.joint import gaussian_names
from bayes_wreg._results.predictive import Predictive

_EXPRESSION = Argument("expression")
_FEWEST_DRAWS = 100
_FAR_TAIL = 2e-3
"""A few draws of Student's t land very far out, so this share of them may fall where the function is undefined."""
_Function = Callable[[dict[str, Array]], Any]


def _require_known(fit: Fit, name: str) -> None:
    """Refuse a name that is not exactly one row of the summary."""
    problem = fit.problem
    coefs = problem.data.design.coef_names
    learned = problem.entry_names
    if name in coefs and name in (*learned, *problem.entries):
        fault = f" has {name!r}, which is both a coefficient and a learned value."
        raise InputError(_EXPRESSION, fault, cure="Rename the column, and fit again.")

    known = problem.shown_names
    if name not in known:
        fault = f" has {name!r}, which is none of the fit's {listed(known, 20)}."
        cure = f"{near_miss(name, known)} A name with brackets, spaces or signs goes in `backticks`."
        raise InputError(_EXPRESSION, fault, cure=cure.strip())


class _Values(dict[str, Array]):
    """Joint draws by name: of the coefficients `coefs`, of each learned value, and of each entry of one."""

    def __init__(self, fit: Fit, coefs: Sequence[str], points: Array, w: Array) -> None:
        problem = fit.problem
        hyper = problem.split(points) | dict(zip(problem.entry_names, points.T, strict=True))
        ambiguous = hyper.keys() & problem.data.design.coef_names
        by_name = hyper | dict(zip(coefs, w.T, strict=True))
        super().__init__({name: draws for name, draws in by_name.items() if name not in ambiguous})
        self._fit = fit

    def __missing__(self, name: str) -> Any:
        _require_known(self._fit, name)


def derive(fit: Fit, expression: str | _Function, draws: int, rng: Seed) -> Distribution:
    """The posterior of an expression, or of a function, of the coefficients and the learned values."""
    draws = count(draws, "draws", _FEWEST_DRAWS)
    random = generator(rng)
    if callable(expression):
        return _from_draws(expression, fit, gaussian_names(fit), draws, random)
    if not isinstance(expression, str):
        fault = f" must be text such as '-Intercept / x', or a function, not {type(expression).__name__}."
        raise InputError(_EXPRESSION, fault)
    return _from_text(expression, fit, draws, random)


def _from_text(expression: str, fit: Fit, size: int, rng: np.random.Generator) -> Distribution:
    """Exact if the text is linear in the coefficients or names one learned value, and otherwise from draws."""
    coefs = gaussian_names(fit)
    parsed = Column(expression) if expression in (*coefs, *fit.problem.entry_names) else parse_expression(expression)
    names = [name for name in names_in(parsed) if name != PI or name in fit.problem.shown_names]
    if not names:
        raise InputError(_EXPRESSION, " names no coefficient or learned value.", cure="Write it like '-Intercept / x'.")
    for name in names:
        _require_known(fit, name)

    used_coefs = [name for name in names if name in coefs]
    if PI not in names:
        parsed = with_constant(parsed, PI, np.pi)
    form = linear_form(parsed, used_coefs)  # A factor on each coefficient, and then a constant.
    if form is not None and np.isfinite(form).all():
        query = Predictive(fit).query_of(used_coefs).combined(form[None, :-1], form[-1])
        return Predictive(fit, query)._alone(expression)
    if isinstance(parsed, Column) and parsed.name in fit.problem.entries:
        return hyper_distributions(fit)[parsed.name]

    result = _from_draws(partial(evaluate, parsed), fit, used_coefs, size, rng)
    if fit.learned.is_single and not used_coefs:  # Only optimised values enter, so every draw is the same.
        result = Estimate(result._sample(1, rng))
    return result._alone(expression)


def _from_draws(function: _Function, fit: Fit, coefs: list[str], size: int, rng: np.random.Generator) -> Distribution:
    """The function of joint draws of the coefficients `coefs` and of all learned values."""
    require_memory(3.0 * size * len(coefs), f"{size:,} draws of {len(coefs):,} coefficients", "Ask for fewer draws.")
    learned = fit.learned
    components = fit.choose(size, rng)
    points = values_at(learned, components, rng) if learned.estimate is None else np.tile(learned.estimate, (size, 1))
    query = Predictive(fit).query_of(coefs)
    w = fit.draw(query, components, rng) if coefs else np.empty((size, 0))

    draws = _evaluated(function, _Values(fit, coefs, points, w), size)
    if n_undefined := np.count_nonzero(~_is_finite(draws)):
        raise InputError(
            _EXPRESSION,
            f" is NaN or infinite in {n_undefined:,} of {size:,} draws, as the log of a negative number is.",
            cure="Say what it should be there, as with where, maximum or abs.",
        )
    if fit.student_dof is None or not coefs:
        return Draws(draws)

    # An optimised scale is itself uncertain, so the quantiles come from the same draws widened into Student's t.
    mean = fit.mean(query)
    widened = _evaluated(function, _Values(fit, coefs, points, mean + fit.widening(size, rng) * (w - mean)), size)
    if np.mean(~_is_finite(widened)) > _FAR_TAIL:
        fault = f" is NaN or infinite within the reach of Student's t on {fit.student_dof} degrees of freedom."
        raise InputError(_EXPRESSION, fault, cure="Say what it should be there, as with where, maximum or abs.")
    return Draws(draws, widened[_is_finite(widened)])


def _is_finite(draws: Array) -> Array:
    """Whether each draw is finite in all its entries."""
    return np.all(np.isfinite(draws.reshape(len(draws), -1)), axis=1)


def _evaluated(function: _Function, values: _Values, size: int) -> Array:
    with np.errstate(all="ignore"):
        draws = floats(function(values), "The function's result")
    if draws.shape[:1] != (size,) or draws.ndim > 2:
        fault = f" gave shape {draws.shape} for {size:,} draws."
        raise InputError(_EXPRESSION, fault, cure=f"Return shape ({size},), or ({size}, M) for M quantities.")
    return draws
