"""What `bayes-wreg fit` shows: the table or JSON, the verdict on χ², and the plot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from bayes_wreg._cli.messages import printable
from bayes_wreg._errors import InputError, warn
from bayes_wreg._posterior import Posterior
from bayes_wreg._results import report
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._view import view


def show(post: Posterior, check: Any, *, as_json: bool) -> None:
    """Print the result, and warn of a bad χ²."""
    goodness = post.goodness_of_fit()
    if as_json:
        print(json.dumps(_record(post, check), allow_nan=False))
    else:
        table = report.shown(post.summary())
        lines = [view(post).heading, table.to_string()]
        lines += [] if np.isnan(goodness.p_value) else [goodness._figures]
        print(printable("\n".join(lines if check is None else [*lines, "", str(check)])))
    if flag := goodness._flag(extra_sd="--learn extra-sd", scale="--learn scale"):
        warn(flag)


def _numbers(distribution: Distribution) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those are null."""
    lower, upper = np.moveaxis(distribution.interval(), -1, 0)
    columns = {"mean": distribution.mean, "sd": distribution.sd, "lower": lower, "upper": upper}
    return {key: np.where(np.isfinite(values), values, np.array(None)).tolist() for key, values in columns.items()}


def _record(post: Posterior, check: Any) -> dict[str, Any]:
    columns = _numbers(post.coef)
    coef = {name: {key: values[index] for key, values in columns.items()} for index, name in enumerate(post.coef_names)}
    groups = {"labels": [label if isinstance(label, int | float) else str(label) for label in post.noise_groups]}
    hyper = {name: _numbers(value) | (groups if post.noise_groups else {}) for name, value in post.hyper.items()}
    return {"n_rows": post.n_rows, "coef": coef, "hyper": hyper, "check": check and check.status}


def require_picture(path: Path) -> None:
    """Raise unless Matplotlib can write a file of this name."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path} needs the suffix of a picture, such as .png, .svg or .pdf.")


def draw(post: Posterior, path: Path) -> None:
    """Draw the data and the curve."""
    from matplotlib.figure import Figure

    from bayes_wreg import plots

    figure = Figure(figsize=(8, 5), layout="constrained")
    plots.fit(post, ax=figure.subplots())
    figure.savefig(path, dpi=150)
