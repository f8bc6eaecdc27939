"""What `bayes-wreg fit` shows: the table or JSON, the verdict on χ², and the plot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._cli.messages import printable
from bayes_wreg._errors import InputError, Piece, Rows, quietly, warn
from bayes_wreg._posterior import Posterior
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.goodness import FLAGGED
from bayes_wreg._view import view


def show(post: Posterior, derived: dict[str, Distribution], check: Any, warnings: list[str], *, as_json: bool) -> None:
    """Print the result, and warn of what else χ² shows. `warnings` are those so far, in the command line's words."""
    goodness = post.goodness_of_fit() if view(post).is_gaussian else None
    table = post.summary()
    further = {text: [float(value.mean), float(value.sd), *value.interval()] for text, value in derived.items()}

    if as_json:
        print(json.dumps(_record(post, table, further, check) | {"warnings": warnings}, allow_nan=False))
    else:
        rows = pd.DataFrame(further.values(), list(further), table.columns, dtype=float)
        lines = [view(post).heading, *view(post).roles, view(post).shown(pd.concat([table, rows]))]
        lines += view(post).interval_notes
        if goodness is not None and not np.isnan(goodness.p_value):
            lines.append(goodness._figures)
        if check is not None:
            lines += ["", str(check)]
        print(printable("\n".join(lines)))

    if warning := view(post).chi2_warning():
        warn(*warning._fault, cure=warning._cure)
    if goodness is not None and goodness.p_value < FLAGGED and (far_row := _far_row(post, goodness)):
        warn(*far_row)


def _far_row(post: Posterior, goodness: Any) -> tuple[Piece, ...]:
    """The row to look at first, if one stands out from the scatter."""
    cure = "holds a code for a missing value, name that with --na, as in --na -999 --drop-missing."
    try:
        with quietly():  # Some rows may have no z.
            z = np.nan_to_num(np.abs(goodness.z))
    except InputError:  # A fit in pieces keeps no rows.
        return (f"If a row {cure}",)
    if z.max() < max(4, 1.5 * np.median(z)):
        return ()
    return "The farthest is ", Rows(post.rows[z.argmax()]), f", {z.max():,.0f} sd from the others' fit. If it {cure}"


def _plain(values: Any) -> Any:
    """JSON has no NaN or infinity, so those are null."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _numbers(distribution: Distribution) -> dict[str, Any]:
    lower, upper = np.moveaxis(distribution.interval(), -1, 0)
    columns = {"mean": distribution.mean, "sd": distribution.sd, "lower": lower, "upper": upper}
    return {key: _plain(values) for key, values in columns.items()}


def _record(post: Posterior, table: Any, derived: dict[str, list[float]], check: Any) -> dict[str, Any]:
    rows = zip(post.coef_names, _plain(table.to_numpy()), strict=False)
    coef = {name: dict(zip(table.columns, row, strict=True)) for name, row in rows}
    labels = {name: {"labels": _labels(each)} for name, each in view(post).hyper_labels.items()}
    hyper = {name: _numbers(value) | labels.get(name, {}) for name, value in post.hyper.items()}
    cov = _plain(post.coef.cov)
    record = {"n_rows": post.n_rows, "coef": coef, "cov": cov, "hyper": hyper, "check": check and check.status}
    further = {text: dict(zip(table.columns, _plain(row), strict=True)) for text, row in derived.items()}
    return record | _effects(post) | ({"derived": further} if further else {})


def _labels(labels: Any) -> list[Any]:
    return [label if isinstance(label, int | float) else str(label) for label in labels]


def _effects(post: Posterior) -> dict[str, Any]:
    found = {by: _numbers(each) | {"labels": _labels(post.levels[by])} for by, each in post.effects.items()}
    return {"effects": found} if found else {}


def require_picture(path: Path) -> None:
    """Raise unless Matplotlib can write a file of this name."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path} needs the suffix of a picture.", cure="Use .png, .svg or .pdf.")


def draw(post: Posterior, path: Path) -> None:
    """Draw the data and the curve."""
    from matplotlib.figure import Figure

    from bayes_wreg import plots

    figure = Figure(figsize=(8, 5), layout="constrained")
    plots.fit(post, ax=figure.subplots(), observed=view(post).noise_is_learned)
    figure.savefig(path, dpi=150)
