"""The standardised leave-one-out residuals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from scipy.special import ndtri, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._drawing import DENSITY_BINS, MOST_POINTS, axes, bin_means, density, keys_of, legend, marker_size
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._limits import draw_limits
from bayes_wreg.plots._split import MOST_COLOURS, Split, Subset

_SMALLEST_RANGE = 3.5
"""The y axis covers at least this many sds on each side of zero."""
_EDGE = 3.3
"""A limit that is easily met is drawn no further out than this, so that it does not widen the plot."""


@dataclass(frozen=True, eq=False)
class _Residuals:
    """Each row's standardised residual `z`, the `bound` within which 95% of them should lie, and the plot's words."""

    z: Array
    bound: float
    axis_label: str
    remark: str = ""
    test: str = ""


@shows_progress("Plotting")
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
    Under the model 95% lie between the dashed lines, which under Student-t noise are t's. With stated noise the legend
    gives χ² and its p-value.
    """
    inputs = Inputs(post, "bw.plots.residuals")
    axis = inputs.axis(x).scaled("auto")
    groups = inputs.noise_groups
    if groups is not None and len(groups) > MOST_COLOURS:
        if x is None:
            axis = Axis.of(groups)
        groups = None
    axis = axis.centred()
    colours = groups or Split.of(inputs, axis, inputs.varying).colours

    scores = _standardised(post, inputs)
    z = np.where(scores.z * inputs.limits < -_EDGE, -_EDGE * inputs.limits, scores.z)

    ax = axes(ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.axhline(-scores.bound, color="0.3", linewidth=0.8, linestyle="--", label=f"expected 95% range{scores.remark}")
    ax.axhline(scores.bound, color="0.3", linewidth=0.8, linestyle="--")
    _draw_rows(ax, inputs, axis, z, Split(len(z), colours=colours).subsets())

    half_range = max(_SMALLEST_RANGE, 1.1 * scores.bound, 1.1 * np.abs(z[np.isfinite(z)]).max(initial=0))
    ax.set(ylim=(-half_range, half_range), xlabel=axis.title, ylabel=scores.axis_label)
    axis.set_up(ax)
    legend(ax, keys_of([ax]) + ([Patch(visible=False, label=scores.test)] if scores.test else []))
    return ax


def _standardised(post: Posterior[Any], inputs: Inputs) -> _Residuals:
    """The residuals that suit the fit's noise."""
    fit = inputs.view
    leave_one_out = "standardised leave-one-out residual"
    if fit.is_gaussian:
        goodness = post.goodness_of_fit()
        test = goodness._figures if np.isfinite(goodness.p_value) else ""
        return _Residuals(goodness.z, ndtri(0.975), leave_one_out, test=test)
    if not fit.allows_outliers or not inputs.data.noise.at_face_value.all():
        return _Residuals(fit.residual_scores(), ndtri(0.975), leave_one_out)

    z = inputs.residuals / fit.noise_spread()
    dof = fit.medians().get("dof", post.model.noise.dof)
    return _Residuals(z, stdtrit(dof, 0.975), "standardised residual", f" (t, {dof:.3g} df)")


def _draw_rows(ax: Axes, inputs: Inputs, axis: Axis, z: Array, subsets: list[Subset]) -> None:
    """Draw each row's residual, or for very many rows their density and their mean ± sd in bins."""
    x = axis.position
    is_measured = np.isfinite(z) & (inputs.limits == 0)
    is_crowded = len(z) > MOST_POINTS
    if is_crowded:
        density(ax, x[is_measured], z[is_measured], axis.even_steps(DENSITY_BINS[0] + 1))

    draw_limits(ax, x, z, inputs.limits, subsets, marker_size(len(z)))
    for index, subset in enumerate(subsets):
        rows = subset.rows[is_measured[subset.rows]]
        if not len(rows):
            continue
        label = subset.label or "residuals"
        if inputs.view.is_gaussian:
            label += f" (rms {np.sqrt(np.mean(z[rows] ** 2)):.2f})"

        if is_crowded:
            centres, mean, mean_square = bin_means(axis.bins[rows], np.ones(len(rows)), x[rows], z[rows], z[rows] ** 2)
            sd = np.sqrt((mean_square - mean**2).clip(0))
            # The subsets' bars are set side by side, so that none hides another.
            offset = (index - (len(subsets) - 1) / 2) * np.ptp(axis.to_screen(x)) / (40 * len(subsets))
            centres = axis.from_screen(axis.to_screen(centres) + offset)
            style: dict[str, Any] = {**subset.look, "markersize": 3, "elinewidth": 1.2}
            ax.errorbar(centres, mean, sd, linestyle="", label=f"{label}, binned mean ± sd", **style)
        else:
            ax.plot(
                x[rows],
                z[rows],
                linestyle="",
                markersize=marker_size(len(z)),
                markeredgewidth=0,
                label=label,
                **subset.look,
            )
