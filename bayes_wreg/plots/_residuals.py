"""The standardised leave-one-out residuals."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri, stdtrit

from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._drawing import COLOURS, MOST_POINTS, axes, bin_means, caption, density, legend, marker_size
from bayes_wreg.plots._inputs import MOST_COLOURS, Axis, Inputs
from bayes_wreg.plots._limits import draw_limits


def residuals(post: Posterior[Any], *, ax: Axes | None = None, x: str | int | None = None) -> Axes:
    """Draw `goodness_of_fit().z`: each row's residual from the fit to the other rows, over its sd.

    Under the model these are standard normal. Rows are coloured by `noise_group`, or else by a category among the
    inputs, and the legend gives each colour's root mean square, which should be near 1.
    Under Student-t noise, each residual from the fitted curve is drawn over its scale. A limit is an arrow from where
    a measurement at it would lie, or from the edge if it is easily met.

    Parameters
    ----------
    post
        The fit.
    ax
        Where to draw; by default a new figure.
    x
        The name or position of the input to plot along. The default is that of `fit`, except that noise groups too
        many to colour go along the axis.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    Under the model 95% lie between the dashed lines, which under Student-t noise are t's. With stated noise the title
    gives χ² and its p-value.
    """
    inputs = Inputs(post, "bw.plots.residuals")
    axis, groups = inputs.axis(x), inputs.noise_groups
    if groups is not None and len(groups.levels) > MOST_COLOURS:
        axis, groups = Axis.of(groups) if x is None else axis, None
    colours = groups or inputs.colours(axis)
    view, position = inputs.view, axis.position
    if view.is_gaussian:
        goodness = post.goodness_of_fit()
        z, limit, meaning = goodness.z, ndtri(0.975), "leave-one-out residual, in sds"
        title = goodness._figures if np.isfinite(goodness.p_value) else ""
    elif not inputs.data.noise.at_face_value.all():
        z, limit, meaning, title = view.residual_scores(), ndtri(0.975), "leave-one-out residual, in sds", ""
    else:
        z = (inputs.data.response - view.centre(view.fitted(effects=True))) / view.noise_spread()
        dof = view.medians().get("dof", post.model.noise.dof)
        limit, meaning = stdtrit(dof, 0.975), f"residual, in {view.spread}s"
        title = f"Student-t noise on {dof:.3g} degrees of freedom"
    z = np.where(z * inputs.limits < -3.3, -3.3 * inputs.limits, z)  # A limit that is easily met stays at the edge.
    known = np.isfinite(z) & (inputs.limits == 0)

    ax = axes(ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.axhline(-limit, color="0.3", linewidth=0.8, linestyle="--", label="95% of rows should lie between")
    ax.axhline(limit, color="0.3", linewidth=0.8, linestyle="--")
    if crowded := len(z) > MOST_POINTS:
        density(ax, position[known], z[known])
    parts = (
        list(colours.coloured()) if colours else [(np.isfinite(z), {"color": COLOURS[0], "marker": "o"}, "all rows")]
    )
    for index, (members, look, name) in enumerate(parts):
        draw_limits(ax, position, z, inputs.limits * members, look["color"])
        if not (rows := members & known).any():
            continue
        label = f"{name}: rms {np.sqrt(np.mean(z[rows] ** 2)):.2f}" if view.is_gaussian else name
        if crowded:
            at, mean, square = bin_means(axis.bins[rows], np.ones(rows.sum()), position[rows], z[rows], z[rows] ** 2)
            spread = np.sqrt((square - mean**2).clip(0))
            aside = (index - (len(parts) - 1) / 2) * np.ptp(position) / (40 * len(parts))
            style: dict[str, Any] = {**look, "markersize": 3, "elinewidth": 1.2}
            ax.errorbar(at + aside, mean, spread, linestyle="", label=f"{label}; mean ± sd in bins", **style)
        else:
            ax.plot(position[rows], z[rows], linestyle="", markersize=marker_size(len(z)), label=label, **look)
    reach = max(3.5, 1.1 * limit, 1.1 * np.abs(z[np.isfinite(z)]).max(initial=0))
    ax.set(ylim=(-reach, reach), ylabel=meaning)
    axis.label(ax)
    caption(ax, title)
    legend(ax)
    return ax
