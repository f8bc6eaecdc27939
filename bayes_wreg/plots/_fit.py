"""The plot of the measurements with the fitted curves and their bands."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from bayes_wreg._common import Array, probability
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg._types import Inputs as Table
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._bands import draw_curve, draw_outer_band
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._curves import Curve, Section
from bayes_wreg.plots._drawing import COLOURS, INK, LINES, MOST_POINTS, keys_of, plain
from bayes_wreg.plots._fitted_curves import FittedCurves, PredictionBand
from bayes_wreg.plots._grid import inputs_in, read_grid
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._panels import Panels
from bayes_wreg.plots._points import Points
from bayes_wreg.plots._split import Split

_MOST_NAMED = 3
"""The y axis names at most this many of the inputs that are held."""
_TITLE_WIDTH = 45
_OFF_SCALE = 10
"""A curve that spans this many times its range at the rows, as at a pole, runs off the plot."""


@shows_progress("Plotting")
def fit(
    post: Posterior[Any],
    *,
    ax: Axes | None = None,
    x: str | int | ArrayLike | None = None,
    prob: float = 0.95,
    observed: bool = False,
    by: str | Sequence[Hashable] | None = None,
    residuals: bool = False,
    grid: Table | None = None,
    xscale: Literal["auto", "linear", "log"] = "auto",
) -> Axes:
    """Draw the measurements with their error bars, and the fitted curve with its credible interval.

    Each condition, which is a combination of the categories, has its own rows and curve. So have a few groups. With
    many groups the curves are the population's, and each subject's rows are joined. A limit is an arrow.

    Parameters
    ----------
    post
        The fit.
    ax
        Where to draw; by default a new figure. It is divided if there are several panels.
    x
        The name or position of the input to plot along; by default the first number that varies. Or the rows'
        dates, if an input counts the time to them.
    prob
        The probability that a band holds at each x.
    observed
        Whether to add the prediction interval of new measurements, which shows any learned noise.
    by
        The name of an input or of the noise groups, or a label for each row. Each level gets its own rows and curve.
        Up to 8 share the axes. With more, up to 100, or if a condition varies within them, each has a panel.
    residuals
        Whether to add a panel below, of y less the fitted value, which includes any effects.
    grid
        The x at which to draw the curve, as for a forecast. A table may also give other inputs at each x.
    xscale
        "auto" is logarithmic for a dilution series, and shows any dates. A dose of zero stands left of a break.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel. Its `figure` holds them all.

    Notes
    -----
    The line is the curve's posterior mean, and the band is `post.predict(x).interval(prob)`, so most points may lie
    outside it. Under REML that is a confidence interval. A transformed response is drawn as transformed.

    Other numeric inputs are held at their median, and categories that would make over 60 curves at their commonest
    level. Each point is then moved to those values along the fitted surface, so that its distance from the curve is
    still its residual, and the y axis says so. Its bar leaves out the uncertainty of the move.

    A bar is one stated sd, times the median of any `scale`, and leaves out `extra_sd`. An input with errors has bars
    too, or ellipses if its errors correlate with those of y. Bars that dwarf the rest of the plot run off its edge.
    Student-t rows whose `row_weight` is below 0.5 are ringed. Up to 8 noise groups get a colour each, if the colours
    are free. Over 2,000 rows are drawn as a density, with dots for those that lie apart.

    New measurements have the median stated sd, and are in a new level of any grouping that has no curves of its own.
    Noise covariates follow the axis as they do in the rows; if they are unrelated to it, they are those of the row
    with the median noise. Where the rows allow neither, there is no prediction interval, and a warning says so.

    The axis also shows dates if the table's index holds them. On such an axis, `grid` may be dates too.
    With no input that varies, the rows are drawn in order. A category as `x` gets a slot for each level.

    Each column of an array is an input of its own. If you build the columns x and x² by hand, the plot holds one
    while it moves the other. Use a basis or a formula to see the parabola.

    Examples
    --------
    >>> post = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.Auto())).fit(bw.datasets.bcg(), noise_sd="sd")
    >>> bw.plots.fit(post, observed=True).get_xlabel()
    'ablat'
    >>> len(bw.plots.fit(post, residuals=True, grid=np.linspace(0, 70, 50)).figure.axes)
    2
    """
    prob = probability(prob)
    inputs = Inputs(post, "bw.plots.fit")
    levels = None if by is None else inputs.levels_by(by, "by")
    axis, table = _axis_and_grid(inputs, x, levels, grid)
    axis = axis.scaled(xscale, None if table is None else table[axis.name].to_numpy())

    split = _split(inputs, axis, levels, table)
    section = Section(inputs, axis, split.keeping(lambda colours: _sets_an_input(inputs, colours)), table)
    fitted = FittedCurves(section)
    curves, y = _curves_and_rows(fitted, prob, observed)
    bands = fitted.prediction_bands(curves, prob) if observed else []

    split = split.with_noise_colours(inputs.noise_groups)
    panels = Panels.of(ax, len(split.panels) if split.panels else 1, strips=residuals)
    points = Points(inputs, section.row_axis, y, crowding=len(panels.main))
    _draw_panels(panels, split, fitted, points, curves, bands, prob)
    _ignore_extremes(panels.main[0], points, curves, may_have_pole=grid is None)
    if residuals:
        _draw_residuals(panels, split, replace(points, y=inputs.residuals))

    axis.set_up(*panels.main, *panels.strips)
    panels.label_shared_axes(axis.title, _response_title(inputs, fitted.moved))
    panels.add_legend(_keys(panels, split, section, points))
    return panels.main[0]


def _axis_and_grid(inputs: Inputs, x: Any, by: Categories | None, grid: Any) -> tuple[Axis, pd.DataFrame | None]:
    candidates = inputs_in(grid, inputs) or inputs.varying
    axis = inputs.axis(x, [name for name in candidates if by is None or name != by.name])
    if by is not None and by.name == axis.name:
        raise InputError(Argument("by"), f" and x are both {by.name!r}.", cure="Leave one of them out.")
    if grid is None:
        return axis, None

    if not axis.is_numeric:
        fault = f" gives numbers along the axis, but that shows {'the rows' if axis.name is None else 'levels'}."
        raise InputError(Argument("grid"), fault, cure="Leave it out, or choose a numeric input as x.")
    table = read_grid(grid, inputs, axis, "grid")
    if axis.name not in table:
        raise InputError(Argument("grid"), f" has no column {axis.name!r}, which is the x.", cure="Add it.")
    return axis, table


def _split(inputs: Inputs, axis: Axis, by: Categories | None, grid: pd.DataFrame | None) -> Split:
    """A category that changes along one run of the grid, as the month does in a forecast, does not divide the rows."""
    is_one_run = grid is not None and grid[axis.name].is_unique
    following = inputs_in(grid, inputs) if is_one_run else []
    return Split.of(inputs, axis, [name for name in inputs.varying if name not in following], by)


def _sets_an_input(inputs: Inputs, levels: Categories) -> bool:
    """Whether the levels differ in their curves. Noise groups, for one, do not."""
    return any(levels.settles(inputs.table[name]) for name in inputs.varying)


def _curves_and_rows(fitted: FittedCurves, prob: float, observed: bool) -> tuple[list[Curve], Array]:
    section = fitted.section
    noise_follows_rows = observed and section.inputs.data.noise.covariates is not None
    try:
        curves = section.curves(fitted.predict, prob, through_rows=noise_follows_rows)
        y = fitted.adjusted_y()
    except InputError as reason:
        how = " with the other inputs held" if fitted.moved else ""
        cure = "Choose another x, or give a grid." if section.grid is None else "Change the grid."
        raise InputError(
            f"The curve cannot be drawn along {section.axis.name!r}{how}: {reason} (Those rows are the plot's own.)",
            cure=cure,
        ) from None
    if not curves:
        raise InputError(Argument("grid"), " has none of the levels that were fitted.", cure="Check its labels.")
    return curves, y


def _draw_panels(
    panels: Panels,
    split: Split,
    fitted: FittedCurves,
    points: Points,
    curves: list[Curve],
    bands: list[PredictionBand],
    prob: float,
) -> None:
    inputs = fitted.inputs
    axis = points.axis
    subsets = split.subsets()
    curve_name = inputs.curve_name if fitted.effects else "population curve"
    if axis.categories is not None:
        curve_name = "estimate"
    if split.unnamed is not None:
        curve_name += f" for each {plain(split.unnamed.name, 30)}"
    labels = (curve_name, inputs.interval_name(prob) + (fitted.for_new_level if fitted.effects else ""))
    plain_colour = COLOURS[0] if split.colours is None else INK

    for index, ax in enumerate(panels.main):
        curves_here = [curve for curve in curves if curve.subset.panel == index]
        for curve in curves_here:
            draw_curve(ax, axis, curve, curve.subset.colour or plain_colour, labels, len(curves_here))

        for band in bands:
            if band.curve in curves_here:
                look = _look_of_band(band, inputs, split, plain_colour)
                draw_outer_band(ax, axis, band.curve.position, band.interval, look, len(curves_here))

        subsets_here = [subset for subset in subsets if subset.panel == index]
        points.draw(ax, subsets_here, curves_here)
        if fitted.unshown:
            points.join_subjects(ax, subsets_here)
        if split.panels is not None:
            ax.set_title(plain(split.panels.title(index), 100 // panels.n_columns), fontsize="small", pad=3)


def _look_of_band(band: PredictionBand, inputs: Inputs, split: Split, plain_colour: str) -> dict[str, Any]:
    """A band has the colour of its curve, or else of its noise group."""
    groups = inputs.noise_groups
    colour = band.curve.subset.colour or plain_colour
    if groups is not None and split.colours is not None and np.array_equal(split.colours.codes, groups.codes):
        colour = COLOURS[band.noise_group]
    return {"color": colour, "linestyle": LINES[1 + band.noise_group % (len(LINES) - 1)], "label": band.label}


def _draw_residuals(panels: Panels, split: Split, points: Points) -> None:
    subsets = split.subsets()
    for index, ax in enumerate(panels.strips):
        ax.axhline(0, color="0.4", linewidth=0.8, zorder=1)
        points.draw(ax, [subset for subset in subsets if subset.panel == index])

    _ignore_extremes(panels.strips[0], points, [], may_have_pole=False)
    half_range = 1.1 * np.abs(panels.strips[0].get_ylim()).max()
    panels.strips[0].set_ylim(-half_range, half_range)


def _response_title(inputs: Inputs, moved: dict[str, Any]) -> str:
    title = plain(inputs.data.design.response_name)
    if not moved:
        return title
    if len(moved) > _MOST_NAMED:
        return f"{title}, adjusted for {len(moved):,} other inputs"
    values = (f"{value:.4g}" if isinstance(value, float | np.floating) else value for value in moved.values())
    held = ", ".join(f"{plain(name, 20)} = {plain(value, 20)}" for name, value in zip(moved, values, strict=True))
    return textwrap.fill(f"{title}, adjusted to {held}", _TITLE_WIDTH, break_long_words=False)


def _keys(panels: Panels, split: Split, section: Section, points: Points) -> list[Any]:
    """The legend: the rows or their levels, and then all else. What every level has is shown in grey."""
    levels = split.legend_keys(with_lines=section.split.colours is not None and section.axis.categories is None)
    if levels and points.bar_name:
        levels.append(Line2D([], [], color=INK, marker="|", markersize=9, linestyle="", label=points.bar_name))
    is_coloured = section.split.colours is not None or split.unnamed is not None
    return levels + keys_of(panels.main, leave_out={subset.label for subset in split.subsets()}, grey=is_coloured)


def _ignore_extremes(ax: Axes, points: Points, curves: list[Curve], may_have_pole: bool) -> None:
    """Let a pole, or the bars of a few nearly worthless rows, run off the plot rather than flatten the rest."""
    axis = points.axis
    values = np.concatenate([points.y, *(curve.band.ravel() for curve in curves)])
    has_pole = False
    if axis.is_numeric and may_have_pole:
        at_rows = [np.interp(axis.position[c.subset.rows], c.position, edge) for c in curves for edge in c.band.T]
        near_rows = np.concatenate([points.y, *at_rows])
        has_pole = any(np.ptp(curve.mean) > _OFF_SCALE * np.ptp(near_rows) for curve in curves)
        values = near_rows if has_pole else values

    sd = points.inputs.scaled_sd
    extent = np.ptp(values) if sd is None else max(np.ptp(values), 2 * np.median(sd))
    has_huge_bars = sd is not None and len(sd) <= MOST_POINTS and sd.max() > 2 * extent
    if has_pole or has_huge_bars:
        ax.set_ylim(values.min() - extent / 2, values.max() + extent / 2)
