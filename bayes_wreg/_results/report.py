"""The summary table of a posterior, and its display as text and in notebooks."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from bayes_wreg._common import for_stdout, probability
from bayes_wreg._errors import FitWarning, InputError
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
_WIDTH = 110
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
    """Lines that say what the names of an equation were taken for, and what the stated errors were."""
    data = fit.problem.data
    lines = [data.design.roles] if data.design.roles else []
    if data.noise.argument is not None and (columns := _transformed_columns(fit)):
        lines.append(f"The stated errors are those of {data.design.response_name}, not of {' and '.join(columns)}.")
    return lines


def _transformed_columns(fit: Fit) -> list[str]:
    """The columns in the response, if it is more than a plain column."""
    if fit.model.formula is None:
        return []
    from bayes_wreg._data.expressions import names_in
    from bayes_wreg._data.formula_safety import Column
    from bayes_wreg._data.formula_syntax import parse

    formula = parse(fit.model.formula)
    response = formula.factors[formula.response]
    return [] if isinstance(response, Column) else list(names_in(response))


def interval_notes(fit: Fit) -> list[str]:
    """For optimised variances, a line that says what the intervals allow for."""
    if fit.student_dof is not None:
        return [f"The intervals are Student's t on {fit.student_dof:,} degrees of freedom."]
    if fit.learned.is_single and any(not parameter.in_mean for parameter in fit.problem.parameters):
        return ["The variances were plugged in, so the intervals are normal and leave out their uncertainty."]
    return []


def chi2_verdict(fit: Fit) -> FitWarning | None:
    """What χ² says against the stated errors, unless the fit has already warned of it."""
    if fit.problem.likelihood.is_learned or fit.notices.failures:
        return None
    with contextlib.suppress(InputError):  # The noise has no χ², or a large X has changed.
        verdict = GoodnessOfFit._of(fit)._verdict()
        if verdict and not any(message.startswith("χ²") for message in fit.notices.warnings):
            return verdict
    return None


def _above(fit: Fit) -> list[str]:
    """The lines above the table, the first of which is set as a heading."""
    unsound = [f"UNSOUND: do not report these numbers. {failure}" for failure in fit.notices.failures]
    return [*unsound, heading(fit), *roles(fit)]


def _below(fit: Fit) -> list[str]:
    """The paragraphs below the table."""
    paragraphs = [*interval_notes(fit), *(f"Warning: {message}" for message in fit.notices.warnings)]
    return [*paragraphs, str(verdict)] if (verdict := chi2_verdict(fit)) else paragraphs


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
    table = shown(summary(fit, parts, 0.95), monte_carlo_errors(fit, parts))
    lines = _above(fit)
    if len(table):
        lines.append(table.to_string())
    lines += [textwrap.fill(paragraph, _WIDTH) for paragraph in _below(fit)]
    return for_stdout("\n".join(lines))


def html(fit: Fit, parts: list[Distribution]) -> str:
    table = shown(summary(fit, parts, 0.95), monte_carlo_errors(fit, parts))
    first, *rest = map(escape, _above(fit))
    body = f"<p><b>{first}</b></p>" + "".join(f"<p>{line}</p>" for line in rest)
    if len(table):
        body += table.to_html()
    body += "".join(f"<p>{escape(paragraph)}</p>" for paragraph in _below(fit))
    # The classes keep MathJax from reading dollar signs in users' names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
