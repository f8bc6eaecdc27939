"""What `bayes-wreg fit` shows: the table or JSON, the warnings about χ², and the plot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from bayes_wreg._cli.messages import printable
from bayes_wreg._errors import InputError, Piece, Rows, quietly, warn
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.goodness import FLAGGED
from bayes_wreg._view import view

_OUTLYING_Z = 4
_OUTLYING_RATIO = 1.5
"""A row is named as an outlier if its |z| exceeds `_OUTLYING_Z`, and this multiple of the median |z|."""


def show(post: Posterior, derived: dict[str, Distribution], check: Any, warnings: list[str], *, as_json: bool) -> None:
    """Print the result, and warn of what else χ² shows. `warnings` are those so far, in the command line's words."""
    goodness = post.goodness_of_fit()
    table = post.summary()  # Also for a person, who is thus warned of any moment that does not exist.
    derived_rows = {text: [float(value.mean), float(value.sd), *value.interval()] for text, value in derived.items()}

    if as_json:
        print(json.dumps(_record(post, table, derived_rows, check) | {"warnings": warnings}, allow_nan=False))
    else:
        print(view(post).printed(derived))
        if check is not None:
            print(printable(f"\n{check}"))

    chi2_warning = view(post).chi2_warning()
    if chi2_warning:
        warn(*chi2_warning._fault, cure=chi2_warning._cure)
    if goodness is not None and goodness.p_value < FLAGGED:
        outlier_warning = _outlier_warning(post, goodness)
        if outlier_warning:
            warn(*outlier_warning)


def _outlier_warning(post: Posterior, goodness: Any) -> tuple[Piece, ...]:
    """The pieces of a warning that names the worst row. There are none if no row stands out from the scatter."""
    cure = "holds a code for a missing value, name that with --na, as in --na -999 --drop-missing."
    try:
        with quietly():  # Some rows may have no z.
            z = np.nan_to_num(np.abs(goodness.z))
    except InputError:  # A fit in pieces keeps no rows.
        return (f"If a row {cure}",)
    if z.max() < max(_OUTLYING_Z, _OUTLYING_RATIO * np.median(z)):
        return ()
    return "The farthest is ", Rows(post.rows[z.argmax()]), f", {z.max():,.0f} sd from the others' fit. If it {cure}"


def _json_numbers(values: Any) -> Any:
    """An array as nested lists, with None for each NaN or infinity, since JSON has neither."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _summary_of(distribution: Distribution) -> dict[str, Any]:
    lower, upper = np.moveaxis(distribution.interval(), -1, 0)
    columns = {"mean": distribution.mean, "sd": distribution.sd, "lower": lower, "upper": upper}
    return {key: _json_numbers(values) for key, values in columns.items()}


def _record(post: Posterior, table: Any, derived: dict[str, list[float]], check: Any) -> dict[str, Any]:
    """The report for a program. "effects" and "derived" appear only if there are any."""

    def by_column(row: Any) -> dict[str, Any]:
        return dict(zip(table.columns, _json_numbers(row), strict=True))

    hyper = {name: _summary_of(distribution) for name, distribution in post.hyper.items()}
    for name, labels in view(post).hyper_labels.items():
        if name in hyper:
            hyper[name]["labels"] = _json_labels(labels)

    record = {
        "n_rows": post.n_rows,
        # The coefficients are the first rows of the summary.
        "coef": {name: by_column(row) for name, row in zip(post.coef_names, table.to_numpy(), strict=False)},
        "cov": _json_numbers(post.coef.cov),
        "hyper": hyper,
        "check": None if check is None else check.status,
    }
    if post.effects:
        record["effects"] = {
            grouping: _summary_of(effects) | {"labels": _json_labels(post.levels[grouping])}
            for grouping, effects in post.effects.items()
        }
    if derived:
        record["derived"] = {text: by_column(row) for text, row in derived.items()}
    return record


def _json_labels(labels: Any) -> list[Any]:
    return [label if isinstance(label, int | float) else str(label) for label in labels]


def require_picture(path: Path) -> None:
    """Raise unless Matplotlib can write a file of this name."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path} needs the suffix of a picture.", cure="Use .png, .svg or .pdf.")


@shows_progress("Plotting")
def draw(post: Posterior, path: Path) -> None:
    """Draw each condition's rows and curve, with the residuals below."""
    from bayes_wreg.plots._overview import overview

    overview(post).savefig(path, dpi=200)
