"""The measurements, the fitted curve and its band."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import Array, probability, slices
from bayes_wreg._errors import InputError
from bayes_wreg._posterior import Posterior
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

_DISCOUNTED = 0.5
_MOST_NAMED = 4
_MOST_VERTICES = 50_000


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
    """Draw the measurements with bars of one stated sd, the curve's posterior mean, and its band.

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
        and about the population's curve they are of new levels.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    The line is the curve's posterior mean, and the band is `post.predict(x).interval(prob)`, so most points may lie
    outside it. Student-t rows whose `row_weight` is below 0.5 are ringed. A transformed response is drawn as
    transformed.

    Up to 8 noise groups get a colour each, unless a category among the inputs has the colours. Bars that dwarf the
    rest of the plot run off its edge.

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
    prob, inputs = probability(prob), Inputs(post, "bw.plots.fit")
    axis = inputs.axis(x)
    split = inputs.colours(axis) if axis.categories is None else None
    shown = (axis.name, split and split.name)
    effects = inputs.view.design.grouping_columns <= set(shown)
    read = inputs.names if effects else inputs.view.design.population.input_names
    split = split if split and split.name in read else None
    shown = (axis.name, split and split.name)
    held = {name: inputs.typical(name) for name in inputs.names if name not in shown}
    moved = {name: value for name, value in held.items() if name in inputs.varying and name in read}
    levels = [{}] if split is None else [{split.name: level} for level in split.levels]
    try:
        curves = [_curve(post, inputs, axis, held | level, prob, effects) for level in levels]
        y = inputs.data.response + (_shift(post, inputs, moved, effects) if moved else 0)
    except InputError as reason:
        raise InputError(
            f"The curve cannot be drawn along {axis.name!r}{' with the other inputs held' if moved else ''}: {reason} "
            "(Those rows are the plot's own.) Choose another x, or draw post.predict at inputs of your own."
        ) from None
    groups = inputs.noise_groups
    colours = split or (groups if groups and len(groups.levels) <= MOST_COLOURS else None)

    ax = axes(ax)
    for index, curve in enumerate(curves):
        colour = "k" if colours and not split else COLOURS[index]
        label = f"posterior mean and {100 * prob:.10g}% band" if index == 0 else ""
        label = f"{label or 'the same'} for {plain(split.levels[index], 30)}" if split else label
        _draw_curve(ax, curve, axis, colour, LINES[index], label)
        own = np.ones(len(y), bool) if split is None else split.codes == index
        for group, band, label in _new_measurements(post, inputs, axis, curve, own, prob) if observed else ():
            shade = COLOURS[group] if colours and colours is groups else colour
            _draw_outer_band(ax, curve, band, axis, shade, LINES[(group + 1) % len(LINES)], label if index == 0 else "")
    _draw_rows(ax, inputs, axis, y, post.row_weight, colours)
    if (sd := inputs.stated_sd) is not None:
        _ignore_huge_bars(ax, np.concatenate([y, *(curve.band.ravel() for curve in curves)]), sd)
    axis.label(ax)
    ax.set_ylabel(plain(inputs.data.design.response_name) + (", adjusted" if moved else ""))
    remarks = [f"Curve and points are adjusted to {_described(moved)}."] if moved else []
    if not all(curve.is_resolved for curve in curves):
        remarks.append("The curve varies too fast to be drawn in full; draw post.predict over a shorter range.")
    if remarks := remarks + ["The curve is the population's; the points keep their groups' effects."] * (not effects):
        caption(ax, *remarks)
    legend(ax)
    return ax


def _curve(post: Posterior, inputs: Inputs, axis: Axis, held: dict[str, Any], prob: float, effects: bool) -> _Curve:
    def table(along: Any) -> Any:
        columns = held if axis.name is None else held | {axis.name: along}
        return inputs.like_given(pd.DataFrame(columns, index=pd.RangeIndex(len(along)))[inputs.names])

    is_resolved = True
    if axis.name is None:
        position = np.array([axis.position.min() - 0.5, axis.position.max() + 0.5])
    elif axis.categories is not None:
        position = np.arange(len(axis.categories.levels)) + 0.1
    else:
        position, is_resolved = _grid(
            axis.position, lambda at: inputs.view.centre(post.predict(table(at), effects=effects))
        )
    given = table(position if axis.categories is None else axis.categories.levels)
    curve = post.predict(given, effects=effects)
    return _Curve(position, inputs.view.centre(curve), curve.interval(prob), given, effects, is_resolved)


def _grid(x: Array, mean: Callable[[Array], Array]) -> tuple[Array, bool]:
    """Points over the range of `x` between which straight lines follow `mean`, and whether enough were allowed."""
    # The quantiles keep the curve smooth where the rows crowd, as they do before a logarithmic axis is set.
    crowded, size = np.quantile(x, np.linspace(0, 1, 150), method="nearest"), 250
    while True:
        grid = np.union1d(np.linspace(x.min(), x.max(), size), crowded)
        # A golden section, since a period that divides the step could also divide half of it.
        probes = grid[:-1] + 0.381966 * np.diff(grid)
        try:
            on_grid, between = np.split(mean(np.r_[grid, probes]), [len(grid)])
        except InputError:
            return grid, True  # The caller's own prediction says which of its rows are at fault, if any.
        tolerance = 0.02 * np.ptp(on_grid) + 1e-9 * np.abs(on_grid).max()
        # A few misses are steps or poles, which no grid resolves.
        is_resolved = bool(np.mean(np.abs(between - np.interp(probes, grid, on_grid)) > tolerance) < 0.02)
        if is_resolved or size == _MOST_VERTICES:
            return grid, is_resolved
        size = min(3 * size, _MOST_VERTICES)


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
    post: Posterior[Any], inputs: Inputs, axis: Axis, curve: _Curve, own: Array, prob: float
) -> Iterator[tuple[int, Array, str]]:
    """For each noise group among the rows `own` (of very many, the commonest): its code, its band and a label."""
    noise, sd, groups, count = inputs.data.noise, inputs.stated_sd, inputs.noise_groups, len(curve.position)
    codes = groups.codes if groups else np.zeros(len(own), int)
    present = np.unique(codes[own])
    for code in map(int, present if len(present) <= MOST_COLOURS else [np.bincount(codes[own]).argmax()]):
        given: dict[str, Any] = {}
        label = f"{100 * prob:.10g}% of new measurements"
        if groups:
            given["noise_group"], label = [groups.levels[code]] * count, f"{label} in {plain(groups.levels[code], 30)}"
        if sd is not None:
            given["noise_sd"] = np.median(sd[codes == code])
            label += f" with stated sd {given['noise_sd']:.2g}"
        label += "" if curve.effects else ", in new levels"
        if noise.covariates is not None:
            given["noise_covariates"] = np.column_stack([_along(each, axis, curve) for each in noise.covariates.T])
        new = (
            post.predict_observed(curve.inputs, **given)
            if curve.effects
            else inputs.view.in_new_levels(curve.inputs, given)
        )
        yield code, new.interval(prob), label


def _along(covariate: Array, axis: Axis, curve: _Curve) -> Array:
    """A noise covariate along the curve: it follows the axis if it only rises or falls with it, or else is held."""
    order = np.argsort(axis.position)
    steps = np.diff(covariate[order])
    if axis.name is not None and ((steps >= 0).all() or (steps <= 0).all()):
        return np.interp(curve.position, axis.position[order], covariate[order])
    return np.full(len(curve.position), np.median(covariate))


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


def _draw_rows(ax: Axes, inputs: Inputs, axis: Axis, y: Array, row_weight: Array, colours: Categories | None) -> None:
    style: dict[str, Any]
    x, size, sd = axis.position, marker_size(len(y)), inputs.stated_sd
    parts = list(colours.coloured()) if colours else [(np.ones(len(y), bool), {"color": "0.15", "marker": "o"}, "data")]
    for rows, look, _ in parts:
        draw_limits(ax, x, y, inputs.limits * rows, look["color"])
    measured, x_sd = inputs.limits == 0, inputs.input_sd(axis.name)
    parts = [(rows & measured, look, label) for rows, look, label in parts]
    if len(y) > MOST_POINTS:
        density(ax, x[measured], y[measured])
        spread = np.broadcast_to(inputs.view.noise_spread(), len(y))
        precision = row_weight * (spread.min() / spread) ** 2
        for rows, look, label in parts:
            means = bin_means(axis.bins[rows], precision[rows], x[rows], y[rows])
            ax.plot(*means, linestyle="", markersize=3.5, label=f"{label}, weighted means in bins", zorder=2.7, **look)
    else:
        for rows, look, label in parts:
            label += "" if sd is None and x_sd is None else " ± 1 stated sd"
            style = {**look, "linestyle": "", "markersize": size, "elinewidth": size / 5, "label": label}
            tall, wide = (None if each is None else each[rows] for each in (sd, x_sd))
            points, _, bars = ax.errorbar(x[rows], y[rows], tall, wide, **style)
            for part in bars:
                part.set_alpha(size / 8)
            points.set_zorder(2.7 if len(y) < 300 else 2.1)
    if (discounted := row_weight < _DISCOUNTED).any():
        label = f"discounted: row_weight below {_DISCOUNTED}"
        style = {"markersize": 2.2 * size, "fillstyle": "none", "rasterized": len(y) > MOST_POINTS}
        ax.plot(x[discounted], y[discounted], "o", color="crimson", label=label, **style)


def _ignore_huge_bars(ax: Axes, values: Array, sd: Array) -> None:
    """Let the bars of a few nearly worthless rows run off the plot, so that they do not flatten the rest."""
    reach = max(np.ptp(values), 2 * np.median(sd))
    if len(sd) <= MOST_POINTS and sd.max() > 2 * reach:
        ax.set_ylim(values.min() - reach / 2, values.max() + reach / 2)
