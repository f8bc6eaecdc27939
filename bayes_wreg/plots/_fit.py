"""The measurements, the fitted curve and its band."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import Array, probability, slices
from bayes_wreg._errors import InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._covariates import along, are_unrelated, of_typical_row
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
from bayes_wreg.plots._inputs import MOST_COLOURS, Axis, Categories, Inputs
from bayes_wreg.plots._limits import draw_limits
from bayes_wreg.plots._vertices import curve_vertices, refined

_DISCOUNTED = 0.5
_MOST_NAMED = 4
_MOST_BINS = 200
_BIN_TOLERANCE = 0.02
"""Within a bin of rows the curve is straight to this share of its range, so that their mean should lie on it."""
_OFF_SCALE = 10
"""A curve that spans this many times its range at the rows, as at a pole, runs off the plot."""


@dataclass(frozen=True, eq=False)
class _Curve:
    position: Array
    mean: Array
    band: Array
    inputs: Any
    effects: bool
    is_resolved: bool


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
    split = inputs.colours(axis) if axis.categories is None else None
    effects = inputs.view.design.grouping_columns <= {axis.name, split and split.name}
    read = inputs.names if effects else inputs.view.design.population.input_names
    split = split if split and split.name in read else None
    held = {name: inputs.typical(name) for name in inputs.names if name not in (axis.name, split and split.name)}
    moved = {name: value for name, value in held.items() if name in inputs.varying and name in read}
    levels = [{}] if split is None else [{split.name: level} for level in split.levels]

    try:
        curves = [_curve(post, inputs, axis, held | level, prob, effects, observed) for level in levels]
        y = inputs.data.response + (_shift(post, inputs, moved, effects) if moved else 0)
    except InputError as reason:
        raise InputError(
            f"The curve cannot be drawn along {axis.name!r}{' with the other inputs held' if moved else ''}: {reason} "
            "(Those rows are the plot's own.) Choose another x, or draw post.predict at inputs of your own."
        ) from None
    groups = inputs.noise_groups
    colours = split or (groups if groups and len(groups.levels) <= MOST_COLOURS else None)

    ax = axes(ax)
    lacks_a_band = False
    for index, curve in enumerate(curves):
        colour = "k" if colours and not split else COLOURS[index]
        label = f"posterior mean and {100 * prob:.10g}% band" if index == 0 else ""
        label = f"{label or 'the same'} for {plain(split.levels[index], 30)}" if split else label
        _draw_curve(ax, curve, axis, colour, LINES[index], label)

        members = np.ones(len(y), bool) if split is None else split.codes == index
        for group, band, label in _new_measurements(post, inputs, axis, curve, members, prob) if observed else ():
            if band is None:
                lacks_a_band = True
                continue
            shade = COLOURS[group] if colours and colours is groups else colour
            _draw_outer_band(ax, curve, band, axis, shade, LINES[(group + 1) % len(LINES)], label if index == 0 else "")

    _draw_rows(ax, inputs, axis, y, post.row_weight, colours, curves)
    _ignore_extremes(ax, axis, y, inputs.scaled_sd, curves)
    axis.label(ax)
    ax.set_ylabel(plain(inputs.data.design.response_name) + (", adjusted" if moved else ""))

    remarks = [f"Curve and points are adjusted to {_described(moved)}."] if moved else []
    if not all(curve.is_resolved for curve in curves):
        remarks.append("The curve varies too fast to be drawn in full; draw post.predict over a shorter range.")
    if lacks_a_band:
        remarks.append("The noise varies with more than this axis, so new measurements have no one band.")
    if not effects:
        remarks.append("The curve is the population's; the points keep their groups' effects.")
    if remarks:
        caption(ax, *remarks)
    legend(ax)
    return ax


def _curve(
    post: Posterior, inputs: Inputs, axis: Axis, held: dict[str, Any], prob: float, effects: bool, observed: bool
) -> _Curve:
    def table(at: Any) -> Any:
        columns = held if axis.name is None else held | {axis.name: at}
        return inputs.like_given(pd.DataFrame(columns, index=pd.RangeIndex(len(at)))[inputs.names])

    is_resolved = True
    if axis.name is None:
        position = np.array([axis.position.min() - 0.5, axis.position.max() + 0.5])
    elif axis.categories is not None:
        position = np.arange(len(axis.categories.levels)) + 0.1
    else:
        through_rows = observed and inputs.data.noise.covariates is not None
        position, is_resolved = curve_vertices(post, axis.position, table, effects, through_rows)

    curve_inputs = table(position if axis.categories is None else axis.categories.levels)
    curve = post.predict(curve_inputs, effects=effects)
    return _Curve(position, inputs.view.centre(curve), curve.interval(prob), curve_inputs, effects, is_resolved)


def _shift(post: Posterior, inputs: Inputs, moved: dict[str, Any], effects: bool) -> Array:
    """How the fitted value of each row changes when some of its inputs are moved."""

    def fitted(table: pd.DataFrame) -> Array:
        given, design = inputs.like_given(table), inputs.view.design
        if not inputs.view.is_linear:
            return inputs.view.centre(post.predict(given, effects=effects))
        # The mean of a linear fit needs no pass over the mixture's components.
        return design.matrix(given) @ inputs.view.centre(post.coef) + design.offset(given)

    def move(table: pd.DataFrame) -> pd.DataFrame:
        constants = pd.DataFrame(moved, index=table.index).astype(table.dtypes[list(moved)].to_dict())
        return pd.concat([table.drop(columns=list(moved)), constants], axis=1)[inputs.names]

    step = 2**22 // max(len(inputs.names), len(post.coef_names))
    blocks = (inputs.table.iloc[rows] for rows in slices(post.n_rows, step))
    return np.concatenate([fitted(move(block)) - fitted(block) for block in blocks])


def _described(moved: dict[str, Any]) -> str:
    if len(moved) > _MOST_NAMED:
        return f"the median or commonest level of the {len(moved):,} other inputs"
    return ", ".join(
        f"{name} = {value:.5g}" if isinstance(value, float | np.floating) else f"{name} = {value}"
        for name, value in moved.items()
    )


def _new_measurements(
    post: Posterior[Any], inputs: Inputs, axis: Axis, curve: _Curve, members: Array, prob: float
) -> Iterator[tuple[int, Array | None, str]]:
    """For each noise group among the rows `members` (of very many, the commonest): its code, any band, and a label."""
    stated_sd = inputs.stated_sd
    groups = inputs.noise_groups
    codes = groups.codes if groups else np.zeros(len(members), int)
    present = np.unique(codes[members])

    for code in map(int, present if len(present) <= MOST_COLOURS else [np.bincount(codes[members]).argmax()]):
        noise: dict[str, Any] = {}
        label = f"{100 * prob:.10g}% of new measurements"
        if groups:
            noise["noise_group"] = [groups.levels[code]] * len(curve.position)
            label += f" in {plain(groups.levels[code], 30)}"
        if stated_sd is not None:
            noise["noise_sd"] = np.median(stated_sd[codes == code])
            label += f" with stated sd {noise['noise_sd']:.2g}"
        if not curve.effects:
            label += ", in new levels"
        if inputs.data.noise.covariates is not None:
            covariates, remark = _noise_covariates(inputs, axis, curve, members & (codes == code))
            if covariates is None:
                yield code, None, label
                continue
            noise["noise_covariates"] = covariates
            label += remark

        if curve.effects:
            yield code, post.predict_observed(curve.inputs, **noise).interval(prob), label
        else:
            yield code, inputs.view.in_new_levels(curve.inputs, noise).interval(prob), label


def _noise_covariates(inputs: Inputs, axis: Axis, curve: _Curve, rows: Array) -> tuple[Array | None, str]:
    """Those of some rows along the curve, if the rows settle them; and what the label must then say."""
    assert inputs.data.noise.covariates is not None
    covariates = inputs.data.noise.covariates[rows]
    if axis.categories is not None:
        following = along(axis.categories.codes[rows], covariates, np.arange(len(curve.position)))
        if following is not None or not are_unrelated(axis.categories.codes[rows], covariates):
            return following, ""
    elif axis.name is not None and not are_unrelated(axis.position[rows], covariates):
        return along(axis.position[rows], covariates, curve.position), ""

    typical = of_typical_row(covariates, inputs.view.error_factor()[rows])
    return typical.repeat(len(curve.position), axis=0), ", at the median noise"


def _draw_outer_band(ax: Axes, curve: _Curve, band: Array, axis: Axis, colour: str, line: Any, label: str) -> None:
    style: dict[str, Any] = {"color": colour, "linewidth": 0.9, "linestyle": line, "zorder": 1.5}
    if axis.categories is None:
        ax.fill_between(curve.position, *band.T, color=colour, alpha=0.06, linewidth=0, zorder=0.4)
        ax.plot(curve.position, band, label=[label, ""], **style)
    else:
        ax.vlines(curve.position, *band.T, label=label, **style)


def _draw_curve(ax: Axes, curve: _Curve, axis: Axis, colour: str, line: Any, label: str) -> None:
    if axis.categories is None:
        ax.fill_between(curve.position, *curve.band.T, color=colour, alpha=0.2, linewidth=0, zorder=2.5)
        ax.plot(curve.position, curve.mean, color=colour, linestyle=line, linewidth=1.5, label=label, zorder=2.6)
    else:
        width = min(7.0, 100 / len(curve.position))
        ax.vlines(curve.position, *curve.band.T, color=colour, alpha=0.35, linewidth=width, zorder=2.5)
        ax.plot(curve.position, curve.mean, "D", color=colour, markersize=max(width, 2), label=label, zorder=2.6)


def _draw_rows(
    ax: Axes, inputs: Inputs, axis: Axis, y: Array, row_weight: Array, colours: Categories | None, curves: list[_Curve]
) -> None:
    style: dict[str, Any]
    x = axis.position
    size = marker_size(len(y))
    parts = list(colours.coloured()) if colours else [(np.ones(len(y), bool), {"color": "0.15", "marker": "o"}, "data")]
    for rows, look, _ in parts:
        draw_limits(ax, x, y, inputs.limits * rows, look["color"])
    measured = inputs.limits == 0
    parts = [(rows & measured, look, label) for rows, look, label in parts]

    if len(y) > MOST_POINTS:
        density(ax, x[measured], y[measured])
        spread = np.broadcast_to(inputs.view.noise_spread(), len(y))
        precision = row_weight * (spread.min() / spread) ** 2
        if (bins := _bins(axis, curves)) is not None:
            for rows, look, label in parts:
                means = bin_means(bins[rows], precision[rows], x[rows], y[rows])
                label += ", weighted means in bins"
                ax.plot(*means, linestyle="", markersize=3.5, label=label, zorder=2.7, **look)
    else:
        y_sd = inputs.scaled_sd
        x_sd = inputs.input_sd(axis.name)
        for rows, look, label in parts:
            label += "" if y_sd is None and x_sd is None else f" ± 1 {inputs.sd_name}"
            style = {**look, "linestyle": "", "markersize": size, "elinewidth": size / 5, "label": label}
            y_bars = None if y_sd is None else y_sd[rows]
            x_bars = None if x_sd is None else x_sd[rows]
            points, _, bars = ax.errorbar(x[rows], y[rows], y_bars, x_bars, **style)
            for part in bars:
                part.set_alpha(size / 8)
            points.set_zorder(2.7 if len(y) < 300 else 2.1)

    if (discounted := row_weight < _DISCOUNTED).any():
        label = f"discounted: row_weight below {_DISCOUNTED}"
        style = {"markersize": 2.2 * size, "fillstyle": "none", "rasterized": len(y) > MOST_POINTS}
        ax.plot(x[discounted], y[discounted], "o", color="crimson", label=label, **style)


def _bins(axis: Axis, curves: list[_Curve]) -> Array | None:
    """Each row's bin, cut finer where a curve bends. None if they would be too many to tell apart."""
    if axis.name is None or axis.categories is not None:
        return axis.bins

    def drawn(at: Array) -> Array:
        return np.array([np.interp(at, curve.position, curve.mean) for curve in curves])

    vertices = np.concatenate([curve.position for curve in curves])
    edges, _ = refined(axis.bin_edges, drawn, vertices, _BIN_TOLERANCE)
    return np.digitize(axis.position, edges[1:-1]) if len(edges) <= _MOST_BINS else None


def _ignore_extremes(ax: Axes, axis: Axis, y: Array, sd: Array | None, curves: list[_Curve]) -> None:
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
