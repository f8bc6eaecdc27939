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
from bayes_wreg._results.smooths import dof_lines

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
"""A longer table is shown with its middle left out."""
_WIDTH = 110
_SHOWN_PROBABILITY = 0.95
_SD_DIGITS = 4
"""An sd has at most this many digits, and a mean is shown to about the same decimal place."""
_END_ERROR_WITHOUT_SD = 0.03
"""Where there is no sd, the Monte Carlo error of an interval's end is taken as this share of its length."""

Errors = Mapping[str, Sequence[float]]
"""By row of a summary, the Monte Carlo errors of its mean and of its sd."""


def summary(fit: Fit, parts: list[Distribution], prob: float) -> Any:
    """The result of `Posterior.summary`, with a row for each entry of each of `parts`."""
    import pandas as pd

    probability(prob)
    rows = [np.column_stack([part.mean.ravel(), part.sd.ravel(), part.interval(prob).reshape(-1, 2)]) for part in parts]
    index = row_names(fit)
    table = pd.DataFrame(np.vstack([np.empty((0, 4)), *rows]), index=index, columns=["mean", "sd", "lower", "upper"])
    table.attrs.update(n_rows=fit.problem.data.n_rows, n_dropped=fit.problem.data.n_missing)
    return table


def monte_carlo_errors(fit: Fit, parts: list[Distribution]) -> Errors:
    """The errors of the summary's rows. There are none unless the fit was sampled."""
    if not fit.learned.chains:
        return {}
    with np.errstate(all="ignore"):
        errors = np.hstack([part._monte_carlo_error() for part in parts])
    return dict(zip(row_names(fit), np.nan_to_num(errors.T).tolist(), strict=True))


def _row_count(fit: Fit) -> str:
    """How many rows were fitted, and why any others were not."""
    data = fit.problem.data
    left_out = []
    if data.n_missing:
        left_out.append(f"{data.n_missing:,} dropped for missing values")
    if n_weightless := data.n_given - data.n_rows - data.n_missing:
        left_out.append(f"{n_weightless:,} with zero precision")

    fitted = f"{data.n_rows:,} {'row' if data.n_rows == 1 else 'rows'}"
    return f"{fitted} ({', '.join(left_out)})" if left_out else fitted


def heading(fit: Fit) -> str:
    """One line that says what was fitted, and how."""
    data = fit.problem.data
    rows = _row_count(fit)
    subject = fit.model.formula or data.design.response_name
    terms = "".join(term.describe() for term in fit.problem.terms)
    method = "optimised and linearised" if fit.linearised else _METHODS[fit.learned.method]
    parts = fit.problem.mean.describe() + fit.problem.likelihood.describe()
    return f"Posterior of {subject}{terms}: {rows}, {fit.solver.form} form, {parts}{method}"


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
    from bayes_wreg._data.formula.expression import Column, names_in

    formula = fit.model._parsed
    response = formula.factors[formula.response]
    return [] if isinstance(response, Column) else list(names_in(response))


def notes(fit: Fit) -> list[str]:
    """The lines below the table: how much each smooth bends, and what the intervals allow for."""
    return [*dof_lines(fit), *_interval_notes(fit)]


def _interval_notes(fit: Fit) -> list[str]:
    if fit.student_dof is not None:
        return [f"The intervals are Student's t on {fit.student_dof:,} degrees of freedom."]
    if fit.learned.is_single and any(not parameter.in_mean for parameter in fit.problem.parameters):
        return ["The variances were plugged in, so the intervals are normal and leave out their uncertainty."]
    return []


def chi2_warning(fit: Fit) -> FitWarning | None:
    """What χ² says against the stated errors, unless the fit has already warned of it."""
    if fit.problem.likelihood.is_learned or fit.notices.failures or not fit.problem.is_gaussian:
        return None
    with contextlib.suppress(InputError):  # A large X has changed.
        warning = GoodnessOfFit._of(fit)._warning()
        if warning and not any(message.startswith("χ²") for message in fit.notices.warnings):
            return warning
    return None


def _above(fit: Fit) -> list[str]:
    """The lines above the table, the first of which is set as a heading."""
    unsound = [f"UNSOUND: do not report these numbers. {failure}" for failure in fit.notices.failures]
    return [*unsound, heading(fit), *roles(fit)]


def _below(fit: Fit) -> list[str]:
    """The paragraphs below the table."""
    paragraphs = [*notes(fit), *(f"Warning: {message}" for message in fit.notices.warnings)]
    if warning := chi2_warning(fit):
        paragraphs.append(str(warning))
    return paragraphs


def _rounded(value: float, error: float, fewest_digits: int, most_digits: int) -> str:
    """A number with no digit that its Monte Carlo error would change by more than about 1."""
    if not (error > 0 and 0 < abs(value) < np.inf):
        return f"{value:.{most_digits}g}"

    first_place = np.floor(np.log10(abs(value)))
    last_place = np.ceil(np.log10(error / 1.5))
    digits = int(np.clip(first_place - last_place + 1, fewest_digits, most_digits))
    if 1e-4 <= abs(value) < 10.0 ** max(digits, 4):
        return np.format_float_positional(value, digits, unique=False, fractional=False).rstrip(".")
    return f"{value:.{digits - 1}e}"


def _formatted_row(row: Any, errors: Errors) -> Any:
    """A row of a summary as text, with the digits that its sd warrants and its draws allow."""
    mean = row.iloc[0]
    sd = row.iloc[1]
    digits = 6
    if sd > 0 and 0 < abs(mean) < np.inf:
        digits = int(np.clip(np.log10(abs(mean) / sd) + _SD_DIGITS, _SD_DIGITS, 16))

    mean_error, sd_error = errors.get(row.name, (0.0, 0.0))
    if sd > 0 or not mean_error:
        end_error = np.hypot(mean_error, 2 * sd_error)  # An end is about two sds from the mean.
    else:
        end_error = _END_ERROR_WITHOUT_SD * np.ptp(row.iloc[2:4])

    texts = [_rounded(mean, mean_error, 1, digits), _rounded(sd, sd_error, 1, _SD_DIGITS)]
    texts += [_rounded(end, end_error, 2, digits) for end in row.iloc[2:]]
    return type(row)(texts, row.index)


def shown(table: Any, errors: Errors) -> Any:
    """A summary as it is displayed: a table of texts, cut short if it is long."""
    table = table.rename(columns={"lower": "lower 95%", "upper": "upper 95%"})
    if len(table) <= _MOST_ROWS:
        return table.apply(_formatted_row, axis=1, errors=errors)

    # One row more than the first half is kept, to hold the ellipsis.
    half = _MOST_ROWS // 2
    ends = table.iloc[np.r_[: half + 1, -half:0]].apply(_formatted_row, axis=1, errors=errors)
    ends.iloc[half] = "…"
    ends.index = [*ends.index[:half], f"({len(table) - _MOST_ROWS:,} more)", *ends.index[-half:]]
    return ends


def text(fit: Fit, parts: list[Distribution]) -> str:
    """What printing a posterior shows."""
    table = shown(summary(fit, parts, _SHOWN_PROBABILITY), monte_carlo_errors(fit, parts))
    lines = _above(fit)
    if len(table):
        lines.append(table.to_string())
    lines += [textwrap.fill(paragraph, _WIDTH) for paragraph in _below(fit)]
    return for_stdout("\n".join(lines))


def html(fit: Fit, parts: list[Distribution]) -> str:
    """What a notebook shows of a posterior."""
    table = shown(summary(fit, parts, _SHOWN_PROBABILITY), monte_carlo_errors(fit, parts))
    first, *rest = map(escape, _above(fit))
    body = f"<p><b>{first}</b></p>" + "".join(f"<p>{line}</p>" for line in rest)
    if len(table):
        body += table.to_html()
    body += "".join(f"<p>{escape(paragraph)}</p>" for paragraph in _below(fit))
    # The classes keep MathJax from reading dollar signs in users' names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
