"""The funnel plot of a meta-analysis."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg.plots._drawing import COLOURS, INK, MOST_POINTS, axes, density, legend, marker_size, plain
from bayes_wreg.plots._inputs import Inputs

_Z_95 = float(ndtri(0.975))
_SAMPLED_ROWS = 200
"""The funnel's slope is the median over at most this many rows."""


@shows_progress("Plotting")
def funnel(post: Posterior[Any], *, ax: Axes | None = None) -> Axes:
    """Draw each row against its stated sd, the most precise at the top. A lopsided cloud suggests missing studies.

    Any `scale` multiplies the stated sds. With moderators, the residuals from the population's curve are drawn.

    Parameters
    ----------
    post
        A fit with stated errors.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    inputs = Inputs(post, "bw.plots.funnel")
    inputs.require_face_value("bw.plots.funnel")
    sd = inputs.scaled_sd
    if sd is None:
        fault = "A funnel plot sets rows against their stated errors, and this fit has none."
        raise InputError(fault, cure="Fit with noise_sd, or use bw.plots.residuals.", argument="noise_sd")

    x = inputs.data.response
    name = inputs.data.design.response_name
    fitted = inputs.view.mean(inputs.view.fitted())
    centre = fitted[0]
    if inputs.has_moderators:
        x = x - fitted
        name = f"residual of {name}"
        centre = 0.0

    ax = axes(ax)
    if len(x) > MOST_POINTS:
        density(ax, x, sd)
    else:
        ax.plot(x, sd, "o", color=INK, markersize=marker_size(len(x)), label="observed", zorder=3)

    largest_sd = 1.08 * sd.max() or 1.0
    _draw_funnel(ax, inputs, sd, centre, np.linspace(0, largest_sd, 100))

    ax.set(
        ylim=(largest_sd, 0), xlabel=plain(name), ylabel="standard error" + (", rescaled" if inputs.is_rescaled else "")
    )
    legend(ax)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= largest_sd])  # None in the legend's room.
    return ax


def _draw_funnel(ax: Axes, inputs: Inputs, sd: Array, centre: float, sd_grid: Array) -> None:
    """Shade where 95% of rows should lie under their errors alone, and outline that with any further scatter."""
    slope, label = _funnel_slope(inputs, sd)
    half_width = slope * sd_grid
    ax.fill_betweenx(sd_grid, centre - half_width, centre + half_width, color="0.9", linewidth=0, zorder=0, label=label)
    ax.plot(
        [centre, centre],
        sd_grid[[0, -1]],
        ":",
        color="0.3",
        linewidth=1,
        label=None if inputs.has_moderators else "pooled estimate",
    )

    further_variance = inputs.view.further_variance()
    if further_variance:
        half_width = _Z_95 * np.sqrt(sd_grid**2 + further_variance)
        for edge, label in ((centre - half_width, "95% region with heterogeneity"), (centre + half_width, "")):
            ax.plot(edge, sd_grid, "--", color=COLOURS[0], linewidth=1.2, label=label)


def _funnel_slope(inputs: Inputs, sd: Array) -> tuple[float, str]:
    """The half-width of the 95% interval of a row's error, in units of its `sd`; and the funnel's label.

    It is 1.96 for normal noise of known scale. Rows whose scales are learned apart may differ in it.
    """
    rows = np.flatnonzero(sd > 0)
    rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    slopes = inputs.view.stated_errors(rows).quantile(0.975) / sd[rows] if len(rows) else np.array([_Z_95])
    share = "95%" if np.allclose(slopes, slopes[0], rtol=0.01) else "about 95%"
    return float(np.median(slopes)), f"{share} region from sampling error"
