"""The standardised leave-one-out residuals."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._drawing import MOST_POINTS, axes, bin_means, caption, density, marker_size
from bayes_wreg.plots._inputs import MOST_COLOURS, Axis, Inputs


def residuals(post: Posterior, *, ax: Axes | None = None, x: str | int | None = None) -> Axes:
    """Draw `goodness_of_fit().z`: each row's residual from the fit to the other rows, over its sd.

    Under the model these are standard normal. Rows are coloured by `noise_group`, or else by a category among the
    inputs, and the legend gives each colour's root mean square, which should be near 1.

    Args:
        ax: Where to draw; by default a new figure.
        x: The name or position of the input to plot along. The default is that of `fit`, except that noise groups too
            many to colour go along the axis.
    """
    inputs = Inputs(post, "bw.plots.residuals")
    inputs.view.require_gaussian("bw.plots.residuals")
    axis, groups = inputs.axis(x), inputs.noise_groups
    if groups is not None and len(groups.levels) > MOST_COLOURS:
        axis, groups = Axis.of(groups) if x is None else axis, None
    colours = groups or inputs.colours(axis)
    goodness = post.goodness_of_fit()
    z, position = goodness.z, axis.position
    known = np.isfinite(z)

    ax = axes(ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.axhline(ndtri(0.025), color="0.3", linewidth=0.8, linestyle="--", label="95% of rows should lie between")
    ax.axhline(ndtri(0.975), color="0.3", linewidth=0.8, linestyle="--")
    if crowded := len(z) > MOST_POINTS:
        density(ax, position[known], z[known])
    parts = list(colours.coloured()) if colours else [(known, "C0", "all rows")]
    for index, (members, colour, name) in enumerate(parts):
        if not (rows := members & known).any():
            continue
        label = f"{name}: rms {np.sqrt(np.mean(z[rows] ** 2)):.2f}"
        if crowded:
            at, mean, square = bin_means(axis.bins[rows], np.ones(rows.sum()), position[rows], z[rows], z[rows] ** 2)
            spread = np.sqrt((square - mean**2).clip(0))
            aside = (index - (len(parts) - 1) / 2) * np.ptp(position) / (40 * len(parts))
            style: dict[str, Any] = {"color": colour, "markersize": 3, "elinewidth": 1.2}
            ax.errorbar(at + aside, mean, spread, fmt="o", label=f"{label}; mean ± sd in bins", **style)
        else:
            ax.plot(position[rows], z[rows], "o", color=colour, markersize=marker_size(len(z)), label=label)
    reach = max(3.5, 1.1 * np.abs(z[known]).max(initial=0))
    legend_room = 0.14 * (1 + crowded + len(parts)) * reach
    ax.set(ylim=(-reach, reach + legend_room), ylabel="leave-one-out residual, in sds")
    axis.label(ax)
    caption(ax, goodness._figures if np.isfinite(goodness.p_value) else "")
    ax.legend(fontsize="small")
    return ax
