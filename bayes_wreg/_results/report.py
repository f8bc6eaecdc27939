"""The summary table of a posterior, and its display as text and in notebooks."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from bayes_wreg._common import probability
from bayes_wreg._errors import InputError
from bayes_wreg._results.diagnostics import row_names
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.goodness import GoodnessOfFit

_METHODS = {
    "fixed": "exact",
    "optimize": "learned values optimised and plugged in",
    "quadrature": "learned values integrated by quadrature",
    "lattice": "learned values integrated by quadrature",
    "sampler": "learned values sampled",
    "nuts": "sampled by NUTS",
    "gibbs": "sampled",
}
_MOST_ROWS = 60
Errors = Mapping[str, Sequence[float]]
"""By row of a summary, the Monte Carlo errors of its mean and of its sd."""


def summary(fit: Fit, parts: list[Distribution], prob: float) -> Any:
    import pandas as pd

    probability(prob)
    rows = [np.column_stack([part.mean.ravel(), part.sd.ravel(), part.interval(prob).reshape(-1, 2)]) for part in parts]
    index = row_names(fit)
    table = pd.DataFrame(np.vstack([np.empty((0, 4)), *rows]), index=index, columns=["mean", "sd", "lower", "upper"])
    table.attrs.update(n_rows=fit.problem.data.n_rows, n_dropped=fit.problem.data.n_missing)
    return table


def monte_carlo_errors(fit: Fit, parts: list[Distribution]) -> Errors:
    if not fit.learned.chains:
        return {}
    with np.errstate(all="ignore"):
        errors = np.hstack([part._monte_carlo_error() for part in parts])
    return dict(zip(row_names(fit), np.nan_to_num(errors.T).tolist(), strict=True))


def heading(fit: Fit) -> str:
    data = fit.problem.data
    left_out = [
        f"{count:,} {why}"
        for count, why in (
            (data.n_missing, "dropped for missing values"),
            (data.n_given - data.n_rows - data.n_missing, "with zero precision"),
        )
        if count
    ]
    rows = f"{data.n_rows:,} {'row' if data.n_rows == 1 else 'rows'}" + (
        f" ({', '.join(left_out)})" if left_out else ""
    )
    subject = fit.model.formula or data.design.response_name
    terms = "".join(term.describe() for term in fit.problem.terms)
    method = "optimised and linearised" if fit.linearised else _METHODS[fit.learned.method]
    return f"Posterior of {subject}{terms}: {rows}, {fit.solver.form} form, {fit.problem.likelihood.describe()}{method}"


def roles(fit: Fit) -> list[str]:
    """For an equation, a line that says what each name in it was taken for."""
    return [found] if (found := fit.problem.data.design.roles) else []


def _flag(fit: Fit) -> str | None:
    if not fit.problem.likelihood.is_learned:
        with contextlib.suppress(InputError):  # The noise has no χ², or a large X has changed.
            return GoodnessOfFit._of(fit)._flag()
    return None


def _held(value: float, most: int, error: float, fewest: int) -> str:
    """With at most `most` significant digits, and none that its Monte Carlo error would change by more than about 1."""
    if not (error > 0 and 0 < abs(value) < np.inf):
        return f"{value:.{most}g}"
    digits = int(np.clip(np.floor(np.log10(abs(value))) - np.ceil(np.log10(error / 1.5)) + 1, fewest, most))
    rounded = np.format_float_positional(value, digits, unique=False, fractional=False).rstrip(".")
    return rounded if 1e-4 <= abs(value) < 10.0 ** max(digits, 4) else f"{value:.{digits - 1}e}"


def formatted(table: Any, errors: Errors) -> Any:
    """A summary as text, each row with the digits that its sd warrants and its draws allow."""

    def row(values: Any) -> Any:
        mean, sd = values.iloc[0], values.iloc[1]
        digits = int(np.clip(np.log10(abs(mean) / sd) + 4, 4, 16)) if sd > 0 and 0 < abs(mean) < np.inf else 6
        of_mean, of_sd = errors.get(values.name, (0.0, 0.0))
        # An end is about two sds from the mean. Where there is no sd, its error is a share of the interval.
        of_end = np.hypot(of_mean, 2 * of_sd) if sd > 0 or not of_mean else 0.03 * np.ptp(values.iloc[2:4])
        cells = [_held(mean, digits, of_mean, 1), _held(sd, 4, of_sd, 1)]
        return type(values)([*cells, *(_held(end, digits, of_end, 2) for end in values.iloc[2:])], values.index)

    if len(table) <= _MOST_ROWS:
        return table.apply(row, axis=1)
    shown = table.iloc[np.r_[: _MOST_ROWS // 2 + 1, -_MOST_ROWS // 2 : 0]].apply(row, axis=1)
    shown.iloc[_MOST_ROWS // 2] = "…"
    shown.index = [
        *shown.index[: _MOST_ROWS // 2],
        f"({len(table) - _MOST_ROWS:,} more)",
        *shown.index[-_MOST_ROWS // 2 :],
    ]
    return shown


def shown(summary: Any, errors: Errors) -> Any:
    return formatted(summary, errors).rename(columns={"lower": "lower 95%", "upper": "upper 95%"})


def text(fit: Fit, parts: list[Distribution]) -> str:
    table, flag = shown(summary(fit, parts, 0.95), monte_carlo_errors(fit, parts)), _flag(fit)
    return "\n".join(
        [heading(fit), *roles(fit), *([table.to_string()] if len(table) else []), *textwrap.wrap(flag or "", 110)]
    )


def html(fit: Fit, parts: list[Distribution]) -> str:
    table, flag = shown(summary(fit, parts, 0.95), monte_carlo_errors(fit, parts)), _flag(fit)
    body = "".join(f"<p>{escape(line)}</p>" for line in roles(fit))
    body += (table.to_html() if len(table) else "") + (f"<p>{escape(flag)}</p>" if flag else "")
    # The classes keep MathJax from reading dollar signs in users' names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(heading(fit))}</b></p>{body}</div>'
