"""The printout of a fit."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import numpy as np

from bayes_wreg._errors import FitWarning, InputError, quietly
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.goodness import GoodnessOfFit
from bayes_wreg._results.printing.printout import Printout, shortened
from bayes_wreg._results.printing.priors import footer
from bayes_wreg._results.printing.rows import Row, columns_of, notes_on, rows_of, shown_positions, with_gaps
from bayes_wreg._results.smooths import dof_lines

_LONGEST_FORMULA = 160
_MOST_INPUTS_NAMED = 4
_MEANINGS = {
    "extra_sd": "sd beyond the stated errors",
    "relative_sd": "sd of the noise, as a share of the mean",
    "scale": "factor on the stated errors",
    "scale_slope": "slope of the log noise sd",
    "dof": "degrees of freedom of the noise",
    "input_scatter": "scatter of the true input",
}
"""What some hyperparameters are, whose names hardly say it."""


# The heading.


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def subject(fit: Fit) -> str:
    """The model, in the user's words."""
    design = fit.problem.data.design
    terms = "".join(term.describe() for term in fit.problem.terms)
    if fit.model.formula is not None:
        return shortened(" ".join(fit.model.formula.split()), _LONGEST_FORMULA) + terms

    names = design.input_names
    inputs = ", ".join(map(str, names)) if len(names) <= _MOST_INPUTS_NAMED else f"{len(names):,} inputs"
    if (basis := fit.model.basis) is not None:
        inputs = f"{getattr(basis, '__name__', type(basis).__name__)}({inputs})"
    return f"{design.response_name} on {inputs}{terms}"


def _row_count(fit: Fit) -> str:
    """How many rows were fitted, and why any others were not."""
    data = fit.problem.data
    left_out = []
    if data.n_missing:
        left_out.append(f"{data.n_missing:,} dropped for missing values")
    if n_weightless := data.n_given - data.n_rows - data.n_missing:
        left_out.append(f"{n_weightless:,} with zero precision")

    fitted = _counted(data.n_rows, "row")
    return f"{fitted} ({', '.join(left_out)})" if left_out else fitted


def _heading(fit: Fit) -> str:
    problem = fit.problem
    levels = "".join(f"{_counted(len(group.levels), 'level')} of {name}, " for name, group in problem.effects.items())
    facts = f"{_row_count(fit)}, {levels}{problem.mean.describe()}{problem.likelihood.describe()}"
    return f"Posterior of {subject(fit)}: {facts.removesuffix(', ')}"


# The table.


def _rows_as_written(fit: Fit) -> list[Sequence[int]]:
    """The summary's rows of each term of a formula, or of each unknown of an equation, in the order written."""
    design = fit.problem.data.design
    parsed = fit.model._parsed
    if parsed is None:
        return [range(design.n_shown)]
    if not parsed.is_equation:
        return cast(Any, design.terms).as_written()

    from bayes_wreg._data.formula.expression import names_in
    from bayes_wreg._data.formula.parse import RIGHT

    parameters = {parameter.name for parameter in fit.problem.parameters if parameter.in_mean}
    rows = {**design.terms, **{name: rows for name, rows in _hyper_rows(fit).items() if name in parameters}}
    return [rows[name] for name in names_in(parsed.factors[RIGHT]) if name in rows]


def _hyper_rows(fit: Fit) -> dict[str, range]:
    """The summary's rows of each hyperparameter."""
    rows = {}
    first = fit.problem.data.design.n_shown
    for parameter in fit.problem.parameters:
        if parameter.is_shown:
            rows[parameter.name] = range(first, first + parameter.size)
            first += parameter.size
    return rows


def _meaning(fit: Fit, name: str) -> str:
    """Of a hyperparameter that is no unknown of an equation."""
    if any(shared.name == name and shared.of_smooth and shared.is_sd for shared in fit.problem.coefficients.learned):
        return "rms size of the smooth's bend"

    if name in ("scale", "extra_sd") and fit.problem.data.noise.argument is None:
        noise = fit.model._noise
        spread = f"{fit.problem.likelihood.spread} of the noise"
        if np.count_nonzero([noise._unstated_sd, noise._has_extra, noise.relative_sd != 0]) > 1:
            return f"part of the {spread}"
        return f"{spread} at covariates of 0" if noise._has_slope else spread
    return _MEANINGS.get(name.partition(".")[0], "")


def _runs(fit: Fit) -> list[tuple[Sequence[int], str]]:
    """The summary's rows as they are printed, in runs that each have a meaning: the mean, other terms, the noise."""
    of_mean = _rows_as_written(fit)
    in_mean = {row for rows in of_mean for row in rows}
    of_noise = [parameter.name for parameter in fit.problem.likelihood.parameters]

    hyper = _hyper_rows(fit)
    others = sorted((name for name, rows in hyper.items() if rows[0] not in in_mean), key=of_noise.__contains__)
    return [*((rows, "") for rows in of_mean), *((hyper[name], _meaning(fit, name)) for name in others)]


def table_rows(fit: Fit, parts: Sequence[Distribution], first: int = 0) -> list[Row]:
    """The summary as it is printed, from its row `first` on. `parts` are the distributions of those rows."""
    names = fit.problem.shown_names
    order = [(row, run, meaning) for run, (rows, meaning) in enumerate(_runs(fit)) for row in rows if row >= first]
    by_run = [run for _, run, _ in order]
    is_coefficient = [row < fit.problem.data.design.n_shown for row, _, _ in order]
    positions = shown_positions(len(order), by_run, is_coefficient)
    shown = [order[position] for position in positions]

    # Each distribution is asked once, for all its entries that are shown.
    starts = list(accumulate((part._size for part in parts), initial=first))
    rows_by_part = defaultdict(list)
    for row in sorted(row for row, _, _ in shown):
        rows_by_part[bisect_right(starts, row) - 1].append(row)
    printed: dict[int, Row] = {}
    for part, rows in rows_by_part.items():
        entries = rows_of(parts[part], [row - starts[part] for row in rows], [(names[row],) for row in rows])
        printed.update(zip(rows, entries, strict=True))

    def explained(row: Row, meaning: str) -> Row:
        return row._replace(remarks=(meaning, *row.remarks)) if meaning else row

    return with_gaps([explained(printed[row], meaning) for row, _, meaning in shown], positions)


# The notes.


def alerts(fit: Fit) -> list[str]:
    """What comes before anything else."""
    return [f"UNSOUND: do not report these numbers. {failure}" for failure in fit.notices.failures]


def warning_notes(fit: Fit) -> list[str]:
    """The warnings that the fit gave."""
    return [f"Warning: {message}" for message in fit.notices.warnings]


def interval_notes(fit: Fit) -> list[str]:
    """What the intervals allow for, where variances were optimised."""
    if fit.student_dof is not None:
        return [f"The intervals are Student's t on {_degrees(fit.student_dof)}."]
    if fit.learned.is_single and any(not parameter.in_mean for parameter in fit.problem.parameters):
        return ["The variances were plugged in, so the intervals are normal and leave out their uncertainty."]
    return []


def _degrees(count: int) -> str:
    return f"{_counted(count, 'degree')} of freedom"


def transformed_response_notes(fit: Fit) -> list[str]:
    data = fit.problem.data
    if fit.model.formula is None or data.noise.argument is None:
        return []
    from bayes_wreg._data.formula.expression import Column, names_in

    formula = fit.model._parsed
    response = formula.factors[formula.response]
    if isinstance(response, Column):
        return []
    return [f"The stated errors are those of {data.design.response_name}, not of {' and '.join(names_in(response))}."]


def _may_test_errors(fit: Fit) -> bool:
    return not (fit.problem.likelihood.is_learned or fit.notices.failures)


def _has_warned_of_chi2(fit: Fit) -> bool:
    return any(message.startswith("χ²") for message in fit.notices.warnings)


def unsaid_chi2_warning(fit: Fit) -> FitWarning | None:
    """What χ² says against the stated errors, unless the fit has already warned of it."""
    if not _may_test_errors(fit) or not fit.problem.is_gaussian or _has_warned_of_chi2(fit):
        return None
    return GoodnessOfFit._of(fit)._warning()


def _chi2_notes(fit: Fit, with_warnings: bool) -> list[str]:
    """χ², where it tests the stated errors and no warning gives it already."""
    if not _may_test_errors(fit) or (with_warnings and _has_warned_of_chi2(fit)):
        return []
    if with_warnings and (warning := unsaid_chi2_warning(fit)):
        return [str(warning)]
    goodness = GoodnessOfFit._of(fit)
    if np.isnan(goodness.p_value):
        return []
    if fit.problem.likelihood.allows_outliers:
        return [f"{goodness._figures}. It sums the residuals' normal scores, in which an outlier counts for less."]
    return [f"{goodness._figures}."]


def printout_of_fit(
    fit: Fit, parts: Sequence[Distribution], derived: Mapping[str, Distribution] | None = None, warnings: bool = True
) -> Printout:
    """What printing a posterior shows. The command line adds `derived` rows, and words the `warnings` itself."""
    roles = fit.problem.data.design.roles
    small_print = [*([f"The equation's {roles}."] if roles else []), *footer(fit)]
    frame = Printout(_heading(fit), footer=small_print, alerts=alerts(fit))

    rows: list[Row] = []
    try:
        rows += table_rows(fit, parts)
        for text, quantity in (derived or {}).items():
            rows += rows_of(quantity, [0], [(text,)])
        notes = notes_on(rows)
    except InputError as error:  # A large X has changed, or memory is short.
        notes = [f"The numbers cannot be shown. {error}"]

    with suppress(InputError), quietly(), np.errstate(all="ignore"):
        notes += dof_lines(fit)
        notes += _chi2_notes(fit, warnings)
    notes += [*transformed_response_notes(fit), *interval_notes(fit), *(warning_notes(fit) if warnings else [])]
    return replace(frame, columns=columns_of(rows), notes=notes)
