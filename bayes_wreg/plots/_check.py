"""The computations of a `Check`, side by side."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._errors import InputError
from bayes_wreg._results.check import Check
from bayes_wreg.plots._drawing import COLOURS, axes, caption, plain

_MOST_ROWS = 20
_METHODS = (("primal", "primal_mean", "o"), ("dual", "dual_mean", "s"), ("MAP", "map", "D"), ("MCMC", "mcmc_mean", "^"))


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
    The title gives the verdict and its first reason. Correlations are judged but not drawn.
    """
    if not isinstance(check, Check):
        raise InputError(f"bw.plots.check takes the Check that post.check() returns, not {type(check).__name__}.")
    worst = check.table[["z_mean", "z_sd"]].abs().fillna(np.inf).max(axis=1).to_numpy()
    shown = np.sort(np.argsort(-worst, kind="stable")[:_MOST_ROWS])
    table, place = check.table.iloc[shown], np.arange(len(shown))
    # The draws stand in for a moment that does not exist.
    centre, unit = (table[[f"primal_{m}", f"dual_{m}", f"mcmc_{m}"]].bfill(axis=1).iloc[:, 0] for m in ("mean", "sd"))
    unit = unit.where(unit > 0, 1.0)

    ax = axes(ax, height=2.2 + 0.4 * len(table))
    for guide in (-1, 0, 1):
        ax.axvline(guide, color="0.85", linewidth=0.8, zorder=0)
    for index, (name, column, marker) in enumerate(_METHODS):
        if table[column].notna().any():
            sd = None if column == "map" else table[column.replace("mean", "sd")] / unit
            style: dict[str, Any] = {"color": COLOURS[index], "markersize": 4, "elinewidth": 1.3, "label": name}
            ax.errorbar((table[column] - centre) / unit, place + 0.17 * (index - 1.5), xerr=sd, fmt=marker, **style)
    ax.set_yticks(place, [plain(name, 32) for name in table.index])
    ax.set(ylim=(len(table) - 0.5, -0.5 - 0.12 * (len(table) + 4)), xlabel="mean ± 1 sd, in sds of the closed form")
    margin = ax.secondary_yaxis("right")
    margin.set_ticks(place, [f"{row.z_mean:+.1f}, {row.z_sd:+.1f}" for row in table.itertuples()], fontsize="small")
    margin.set_ylabel("z of the draws' mean, and of their sd", fontsize="small")
    for label, z in zip(margin.get_yticklabels(), worst[shown], strict=True):
        if z > check._limit:
            label.set(color="crimson", fontweight="bold")
    some = f" (the {len(table)} furthest off, of {len(worst):,})" if len(table) < len(worst) else ""
    caption(ax, f"Check: {check.status}{some}", *check._remarks[:1])
    ax.legend(ncols=4, loc="upper center", fontsize="small", frameon=False)
    return ax
