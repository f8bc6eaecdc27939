"""The plot of the measurements with the fitted curve and its band. `_curves.py` computes what is drawn here."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._common import Array, probability
from bayes_wreg._errors import InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg.plots._curves import Curve, Section
from bayes_wreg.plots._drawing import (
    COLOURS,
    LINES,
    MOST_POINTS,
    axes,
    bin_means,
    caption,
    density,
    legend,
    marker_size,
    plain,
)
from bayes_wreg.plots._inputs import MOST_COLOURS, Axis, Categories, Inputs, Subset
from bayes_wreg.plots._limits import draw_limits
from bayes_wreg.plots._vertices import refined

_DISCOUNTED = 0.5
"""A row whose Student-t weight is below this is ringed."""
_MOST_NAMED = 4
"""The title names at most this many of the inputs that are held."""
_FEW_POINTS = 300
"""Fewer points than this are drawn over the curve. More would hide it, so they go under it."""
_MOST_BINS = 200
_BIN_TOLERANCE = 0.02
"""Within a bin of rows the curve is straight to this share of its range, so that their mean should lie on it."""
_OFF_SCALE = 10
"""A curve that spans this many times its range at the rows, as at a pole, runs off the plot."""


@shows_progress("Plotting")
def fit(
    post: Posterior[Any],
    *,
    ax: Axes | None = None,
    x: str | int | None = None,
    prob: float = 0.95,
    observed: bool = False,
) -> Axes:
    """Draw the measurements with bars of one stated sd times any `scale`, the curve's posterior mean, and its band.

    With several inputs, a category of few levels gets a curve for each. The others are held at their median or
    commonest level, and each point is moved to those values along the fitted surface, so that its distance from the
    curve is still its residual. The title says so. An input with errors gets bars too, and a limit is an arrow.

    Parameters
    ----------
    post
        The fit.
    ax
        Where to draw; by default a new figure.
    x
        The name or position of the input to plot along; by default the first number that varies.
    prob
        The probability that a band holds at each x.
    observed
        Whether to add the band of new measurements, which shows any learned noise. They have the median stated sd,
        and about the population's curve they are of new levels. Noise covariates follow the axis as they do in the
        rows; if they are unrelated to it, they are those of the row with the median noise. Where the rows allow
        neither, there is no such band, and the title says so.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    The line is the curve's posterior mean, and the band is `post.predict(x).interval(prob)`, so most points may lie
    outside it. Student-t rows whose `row_weight` is below 0.5 are ringed. A transformed response is drawn as
    transformed.

    Up to 8 noise groups get a colour each, unless a category among the inputs has the colours. Bars that dwarf the
    rest of the plot run off its edge. A learned `scale` is taken at its median, and the bars leave out `extra_sd`.
    Over 2,000 rows are drawn as a density, with dots for those that lie apart.

    With no input that varies, the rows are drawn in order. A category as `x` gets a slot for each level. A point that
    was moved is no longer a raw measurement, and its bar leaves out the uncertainty of the move.

    Each column of an array is an input of its own. If you build the columns x and x² by hand, the plot holds one
    while it moves the other. Use a basis or a formula to see the parabola.

    Examples
    --------
    >>> post = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.Auto())).fit(bw.datasets.bcg(), noise_sd="sd")
    >>> bw.plots.fit(post, observed=True).get_xlabel()
    'ablat'
    """
    prob = probability(prob)
    inputs = Inputs(post, "bw.plots.fit")
    axis = inputs.axis(x)
    section = Section(post, inputs, axis)
    try:
        curves = section.curves(prob, observed)
        y = section.adjusted_y()
    except InputError as reason:
        how = " with the other inputs held" if section.moved else ""
        raise InputError(
            f"The curve cannot be drawn along {axis.name!r}{how}: {reason} "
            "(Those rows are the plot's own.) Choose another x, or draw post.predict at inputs of your own."
        ) from None

    colours = section.split
    groups = inputs.noise_groups
    if colours is None and groups and len(groups.levels) <= MOST_COLOURS:
        colours = groups

    ax = axes(ax)
    has_every_band = _draw_curves(ax, section, curves, colours, prob, observed)
    _draw_rows(ax, inputs, axis, y, post.row_weight, colours, curves)
    _ignore_extremes(ax, axis, y, inputs.scaled_sd, curves)

    axis.label(ax)
    ax.set_ylabel(plain(inputs.data.design.response_name) + (", adjusted" if section.moved else ""))
    remarks = _remarks(section, curves, has_every_band)
    if remarks:
        caption(ax, *remarks)
    legend(ax)
    return ax


def _remarks(section: Section, curves: list[Curve], has_every_band: bool) -> list[str]:
    """What the title must say for the plot to be read rightly."""
    remarks = []
    if section.moved:
        remarks.append(f"Curve and points are adjusted to {_described(section.moved)}.")
    if not all(curve.is_resolved for curve in curves):
        remarks.append("The curve varies too fast to be drawn in full; draw post.predict over a shorter range.")
    if not has_every_band:
        remarks.append("The noise varies with more than this axis, so new measurements have no one band.")
    if not section.effects:
        remarks.append("The curve is the population's; the points keep their groups' effects.")
    return remarks


def _described(moved: dict[str, Any]) -> str:
    if len(moved) > _MOST_NAMED:
        return f"the median or commonest level of the {len(moved):,} other inputs"
    return ", ".join(
        f"{name} = {value:.5g}" if isinstance(value, float | np.floating) else f"{name} = {value}"
        for name, value in moved.items()
    )


def _draw_curves(
    ax: Axes, section: Section, curves: list[Curve], colours: Categories | None, prob: float, observed: bool
) -> bool:
    """Draw each curve, and if `observed` its bands of new measurements. Returns False if one of those is missing."""
    split = section.split
    colours_are_noise_groups = colours is not None and split is None
    has_every_band = True

    for index, curve in enumerate(curves):
        is_first = index == 0
        colour = "k" if colours_are_noise_groups else COLOURS[index]
        label = f"posterior mean and {100 * prob:.10g}% band" if is_first else "the same"
        if split:
            label += f" for {plain(split.levels[index], 30)}"
        _draw_curve(ax, curve, section.axis, colour, LINES[index], label)
        if not observed:
            continue

        for band in section.observed_bands(curve, prob):
            if band.interval is None:
                has_every_band = False
                continue
            band_colour = COLOURS[band.noise_group] if colours_are_noise_groups else colour
            line = LINES[(band.noise_group + 1) % len(LINES)]
            _draw_outer_band(ax, curve, band.interval, section.axis, band_colour, line, band.label if is_first else "")
    return has_every_band


def _draw_outer_band(ax: Axes, curve: Curve, band: Array, axis: Axis, colour: str, line: Any, label: str) -> None:
    style: dict[str, Any] = {"color": colour, "linewidth": 0.9, "linestyle": line, "zorder": 1.5}
    if axis.categories is None:
        ax.fill_between(curve.position, *band.T, color=colour, alpha=0.06, linewidth=0, zorder=0.4)
        ax.plot(curve.position, band, label=[label, ""], **style)
    else:
        ax.vlines(curve.position, *band.T, label=label, **style)


def _draw_curve(ax: Axes, curve: Curve, axis: Axis, colour: str, line: Any, label: str) -> None:
    if axis.categories is None:
        ax.fill_between(curve.position, *curve.band.T, color=colour, alpha=0.2, linewidth=0, zorder=2.5)
        ax.plot(curve.position, curve.mean, color=colour, linestyle=line, linewidth=1.5, label=label, zorder=2.6)
    else:
        width = min(7.0, 100 / len(curve.position))
        ax.vlines(curve.position, *curve.band.T, color=colour, alpha=0.35, linewidth=width, zorder=2.5)
        ax.plot(curve.position, curve.mean, "D", color=colour, markersize=max(width, 2), label=label, zorder=2.6)


def _draw_rows(
    ax: Axes, inputs: Inputs, axis: Axis, y: Array, row_weight: Array, colours: Categories | None, curves: list[Curve]
) -> None:
    """Draw the limits as arrows and the other rows as points, and ring the rows that count for little."""
    all_rows = Subset(np.ones(len(y), bool), {"color": "0.15", "marker": "o"}, "data")
    subsets = colours.subsets() if colours else [all_rows]
    for subset in subsets:
        draw_limits(ax, axis.position, y, np.where(subset.rows, inputs.limits, 0), subset.look["color"])

    is_measured = inputs.limits == 0
    measured = [subset._replace(rows=subset.rows & is_measured) for subset in subsets]
    if len(y) > MOST_POINTS:
        density(ax, axis.position[is_measured], y[is_measured])
        _draw_bin_means(ax, inputs, axis, y, row_weight, measured, curves)
    else:
        _draw_points(ax, inputs, axis, y, measured)

    discounted = row_weight < _DISCOUNTED
    if discounted.any():
        label = f"discounted: row_weight below {_DISCOUNTED}"
        ring: dict[str, Any] = {"markersize": 2.2 * marker_size(len(y)), "fillstyle": "none", "color": "crimson"}
        ax.plot(axis.position[discounted], y[discounted], "o", label=label, rasterized=len(y) > MOST_POINTS, **ring)


def _draw_points(ax: Axes, inputs: Inputs, axis: Axis, y: Array, subsets: list[Subset]) -> None:
    """Draw each row, with bars for any stated errors in y and in x."""
    size = marker_size(len(y))
    y_sd = inputs.scaled_sd
    x_sd = inputs.input_sd(axis.name)
    suffix = "" if y_sd is None and x_sd is None else f" ± 1 {inputs.sd_name}"

    for rows, look, label in subsets:
        style = {**look, "linestyle": "", "markersize": size, "elinewidth": size / 5, "label": label + suffix}
        y_bars = None if y_sd is None else y_sd[rows]
        x_bars = None if x_sd is None else x_sd[rows]
        points, _, bar_sets = ax.errorbar(axis.position[rows], y[rows], y_bars, x_bars, **style)
        for bars in bar_sets:
            bars.set_alpha(size / 8)
        points.set_zorder(2.7 if len(y) < _FEW_POINTS else 2.1)


def _draw_bin_means(
    ax: Axes, inputs: Inputs, axis: Axis, y: Array, row_weight: Array, subsets: list[Subset], curves: list[Curve]
) -> None:
    """Mark the precision-weighted mean of each subset in each bin."""
    bins = _bins(axis, curves)
    if bins is None:
        return
    sd = np.broadcast_to(inputs.view.noise_spread(), len(y))
    relative_precision = row_weight * (sd.min() / sd) ** 2

    for rows, look, label in subsets:
        means = bin_means(bins[rows], relative_precision[rows], axis.position[rows], y[rows])
        ax.plot(*means, linestyle="", markersize=3.5, label=f"{label}, weighted means in bins", zorder=2.7, **look)


def _bins(axis: Axis, curves: list[Curve]) -> Array | None:
    """Each row's bin, cut finer where a curve bends. None if they would be too many to tell apart."""
    if axis.name is None or axis.categories is not None:
        return axis.bins

    def drawn(at: Array) -> Array:
        return np.array([np.interp(at, curve.position, curve.mean) for curve in curves])

    vertices = np.concatenate([curve.position for curve in curves])
    edges, _ = refined(axis.bin_edges, drawn, vertices, _BIN_TOLERANCE)
    return np.digitize(axis.position, edges[1:-1]) if len(edges) <= _MOST_BINS else None


def _ignore_extremes(ax: Axes, axis: Axis, y: Array, sd: Array | None, curves: list[Curve]) -> None:
    """Let a pole, or the bars of a few nearly worthless rows, run off the plot rather than flatten the rest."""
    values = np.concatenate([y, *(curve.band.ravel() for curve in curves)])
    has_pole = False
    if axis.name is not None and axis.categories is None:
        at_rows = [np.interp(axis.position, curve.position, edge) for curve in curves for edge in curve.band.T]
        near_rows = np.concatenate([y, *at_rows])
        has_pole = any(np.ptp(curve.mean) > _OFF_SCALE * np.ptp(near_rows) for curve in curves)
        values = near_rows if has_pole else values

    extent = np.ptp(values) if sd is None else max(np.ptp(values), 2 * np.median(sd))
    has_huge_bars = sd is not None and len(sd) <= MOST_POINTS and sd.max() > 2 * extent
    if has_pole or has_huge_bars:
        ax.set_ylim(values.min() - extent / 2, values.max() + extent / 2)
