"""The plot of a `Check`: each method's answer, side by side."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.check import Check
from bayes_wreg.plots._drawing import COLOURS, axes, caption, plain

_MOST_ROWS = 20


class _Method(NamedTuple):
    """A way to compute the posterior, and its columns in the check's table."""

    name: str
    mean_column: str
    sd_column: str | None
    marker: str


_METHODS = (
    _Method("primal", "primal_mean", "primal_sd", "o"),
    _Method("dual", "dual_mean", "dual_sd", "s"),
    _Method("MAP", "map", None, "D"),
    _Method("MCMC", "mcmc_mean", "mcmc_sd", "^"),
)


@shows_progress("Plotting")
def check(check: Check, *, ax: Axes | None = None) -> Axes:
    """Draw each quantity's mean ± 1 sd by the primal, the dual, the MAP and PyMC's draws.

    All are measured from the closed form's mean in units of its sd, so bars that agree run from −1 to 1. The margin
    gives `z_mean` and `z_sd`, in red beyond the limit. Of more than 20 quantities, those furthest off are shown.

    Parameters
    ----------
    check
        The result of `Posterior.check`.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    The title gives the check's status and its first reason. Correlations are judged but not drawn.
    """
    if not isinstance(check, Check):
        raise InputError(f"bw.plots.check takes the Check that post.check() returns, not {type(check).__name__}.")

    largest_z = check.table[["z_mean", "z_sd"]].abs().fillna(np.inf).max(axis=1).to_numpy()
    shown = np.sort(np.argsort(-largest_z, kind="stable")[:_MOST_ROWS])
    table = check.table.iloc[shown]

    ax = axes(ax, height=2.2 + 0.4 * len(table))
    _draw_methods(ax, table)
    ax.set_yticks(np.arange(len(table)), [plain(name, 32) for name in table.index])
    legend_room = 0.12 * (len(table) + 4)  # About an eighth of the axis, which is in rows of the table.
    ax.set(ylim=(len(table) - 0.5, -0.5 - legend_room), xlabel="mean ± 1 sd, in sds of the closed form")
    _write_z_scores(ax, table, largest_z[shown] > check._limit)

    title = f"Check: {check.status}"
    if len(table) < len(check.table):
        title += f" (the {len(table)} furthest off, of {len(check.table):,})"
    caption(ax, title, *check._remarks[:1])
    ax.legend(ncols=4, loc="upper center", fontsize="small", frameon=False)
    return ax


def _reference(table: pd.DataFrame, moment: str) -> pd.Series:
    """The closed form's "mean" or "sd" of each quantity. That of the draws stands in where it does not exist."""
    return table[[f"primal_{moment}", f"dual_{moment}", f"mcmc_{moment}"]].bfill(axis=1).iloc[:, 0]


def _draw_methods(ax: Axes, table: pd.DataFrame) -> None:
    centre = _reference(table, "mean")
    unit = _reference(table, "sd")
    unit = unit.where(unit > 0, 1.0)

    for guide in (-1, 0, 1):
        ax.axvline(guide, color="0.85", linewidth=0.8, zorder=0)
    for index, method in enumerate(_METHODS):
        if table[method.mean_column].isna().all():
            continue
        mean = (table[method.mean_column] - centre) / unit
        sd = None if method.sd_column is None else table[method.sd_column] / unit
        heights = np.arange(len(table)) + 0.17 * (index - 1.5)
        style: dict[str, Any] = {"color": COLOURS[index], "markersize": 4, "elinewidth": 1.3, "label": method.name}
        ax.errorbar(mean, heights, xerr=sd, fmt=method.marker, **style)


def _write_z_scores(ax: Axes, table: pd.DataFrame, is_beyond_limit: Array) -> None:
    margin = ax.secondary_yaxis("right")
    texts = [f"{row.z_mean:+.1f}, {row.z_sd:+.1f}" for row in table.itertuples()]
    margin.set_ticks(np.arange(len(table)), texts, fontsize="small")
    margin.set_ylabel("z of the draws' mean, and of their sd", fontsize="small")
    for label, is_beyond in zip(margin.get_yticklabels(), is_beyond_limit, strict=True):
        if is_beyond:
            label.set(color="crimson", fontweight="bold")
