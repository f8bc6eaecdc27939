"""The forest plot of a meta-analysis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import label_text
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg.plots._drawing import COLOURS, INK, axes_for_lines, font_for_lines, legend
from bayes_wreg.plots._effects import draw_effects
from bayes_wreg.plots._forest_lines import Forest, Line
from bayes_wreg.plots._forest_text import write_columns
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._transformed import Transformed

_MOST_ROWS = 200
_DIAMOND = np.array([0, -0.38, 0, 0.38])
"""The heights of its corners, in lines."""
_SHIFT = 0.2
"""A measurement and its true value lie this far above and below their line."""


@shows_progress("Plotting")
def forest(
    post: Posterior[Any],
    *,
    labels: Sequence[Hashable] | str | None = None,
    by: str | None = None,
    ax: Axes | None = None,
    subgroups: Sequence[Hashable] | str | None = None,
    transform: Callable[[Any], Any] | None = None,
    true_values: bool = False,
) -> Axes:
    """Draw each row with its 95% confidence interval and its weight, above the pooled estimate.

    The pooled estimate is a diamond. If the rows scatter about it, the prediction interval of a new row's true value
    lies below. With moderators nothing is pooled over all the rows, and each has a mark at its fitted value.

    Parameters
    ----------
    post
        The fit.
    labels
        One for each row, or the name of an input. By default, the table's index, or else the rows' groups.
    by
        A grouping, whose effects are then drawn in place of the rows.
    ax
        Where to draw; by default a new figure.
    subgroups
        The name of an input, or a label for each row. Each subgroup gets a heading, and a diamond if it has one value.
    transform
        A function for the axis and the printed figures, such as `numpy.exp` for log ratios.
    true_values
        Whether to add each row's shrunken estimate, from `Posterior.true_values`.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    A row's interval is that of its stated error times any `scale`, with the noise's own tails. Its weight is its row
    sum of the inverse covariance, at the variances' medians. Under REML, the pooled estimate is the mean with those
    weights. The area of its square grows with it.

    A subgroup's diamond is the model's value for it, where the subgroups are the levels of the moderators or of a
    grouping. A model without moderators is otherwise fitted again to each subgroup alone, under the same priors. One
    with other moderators has no one value for a subgroup, so each row gets a mark in place of the diamonds.

    A transform is applied to each estimate and to the ends of its interval. An exponential gets a logarithmic axis.

    About 80 lines fit a page, and it draws at most 200 rows.

    Examples
    --------
    >>> post = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=bw.Auto())).fit(bw.datasets.bcg(), noise_sd="sd")
    >>> ax = bw.plots.forest(post, transform=np.exp)
    >>> ax.get_xscale(), ax.get_yticklabels()[-2].get_text()
    ('log', 'Pooled estimate')
    """
    inputs = Inputs(post, "bw.plots.forest")
    if by is not None:
        _refuse_row_arguments({"labels": labels, "subgroups": subgroups, "true_values": true_values or None})
        return draw_effects(inputs, by, ax, transform)

    inputs.require_face_value("bw.plots.forest")
    if post.n_rows > _MOST_ROWS:
        fault = (
            f"A forest plot has a line for each row, and {post.n_rows:,} are over the {_MOST_ROWS} that can be read."
        )
        raise InputError(fault, cure="Use bw.plots.funnel, or draw a grouping with by.")

    levels = None if subgroups is None else inputs.levels_by(subgroups, "subgroups")
    content = Forest(inputs, _names(inputs, labels), levels)
    lines = list(content.lines())
    shrunken = (
        np.column_stack([inputs.view.centre(post.true_values), post.true_values.interval()]) if true_values else None
    )
    figures = np.array([line.values for line in lines])
    transformed = Transformed.of(transform, figures)
    figures = transformed.figures(figures)

    heights = np.cumsum([1 + line.gap for line in lines]) - 1
    ax = axes_for_lines(ax, (heights[-1] + 1) * (1.4 if true_values else 1))
    ax.set_ylim(heights[-1] + 0.8, -0.7)
    font_size = font_for_lines(ax, heights[-1] + 1)

    is_row = np.array([line.kind == "row" for line in lines])
    rows = np.array([line.row for line in lines])[is_row]
    shift = _SHIFT if true_values else 0
    _draw_rows(ax, figures[is_row], heights[is_row] - shift, content.weights[rows], font_size)
    if shrunken is not None:
        _draw_true_values(ax, inputs, transformed.figures(shrunken[rows]), heights[is_row] + shift, font_size)
    if content.shows_fitted_values:
        fitted = transformed(inputs.view.mean(inputs.view.fitted())[rows])
        style: dict[str, Any] = {"color": COLOURS[1], "markerfacecolor": "none", "markersize": font_size / 2}
        ax.plot(fitted, heights[is_row], "D", label="fitted value", zorder=4, **style)
    _draw_summaries(ax, inputs, lines, figures, heights)

    transformed.set_up(ax)
    write_columns(
        ax, lines, heights, figures, "Estimate [95% CI]" if inputs.view.states_noise else "Estimate", font_size
    )
    ax.set_xlabel(transformed.title(inputs.data.design.response_name))
    ax.spines[["left", "right", "top"]].set_visible(False)
    legend(ax)
    return ax


def _refuse_row_arguments(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(
                Argument(name), " is for the rows, but with by the levels are drawn.", cure="Leave it out."
            )


def _names(inputs: Inputs, labels: Any) -> list[str]:
    """A name for each fitted row. Without labels or an index it is the row's group, numbered if that has several."""
    data = inputs.data
    labels = data.labels if labels is None else inputs.per_row(labels, "labels").tolist()
    if labels is not None:
        return list(map(label_text, labels))

    groups = inputs.subjects
    if groups is None:
        return [f"row {row}" for row in data.rows]
    names = [groups.heading(code) for code in groups.codes]
    numbers = pd.Series(groups.codes).groupby(groups.codes).cumcount() + 1
    is_repeated = np.bincount(groups.codes)[groups.codes] > 1
    return [
        f"{name} ({n})" if repeated else name for name, n, repeated in zip(names, numbers, is_repeated, strict=True)
    ]


def _draw_rows(ax: Axes, figures: Array, heights: Array, weights: Array, font_size: float) -> None:
    """Draw each measurement's interval, and a square that grows with its weight up to the height of the text."""
    relative_weight = np.nan_to_num(weights / weights.max(), nan=0.5).clip(0)
    ax.hlines(heights, *figures[:, 1:].T, color=INK, linewidth=0.9)
    label = "observed" + (", 95% confidence interval" if np.isfinite(figures).all() else "")
    areas = (0.8 * font_size) ** 2 * (0.08 + 0.92 * relative_weight)
    ax.scatter(figures[:, 0], heights, areas, INK, marker="s", linewidths=0, label=label, zorder=3)


def _draw_true_values(ax: Axes, inputs: Inputs, figures: Array, heights: Array, font_size: float) -> None:
    label = f"shrunken estimate, {inputs.interval_name()}"
    ax.hlines(heights, *figures[:, 1:].T, color=COLOURS[0], linewidth=0.9)
    ax.plot(figures[:, 0], heights, "o", color=COLOURS[0], markerfacecolor="w", markersize=0.4 * font_size, label=label)


def _draw_summaries(ax: Axes, inputs: Inputs, lines: list[Line], figures: Array, heights: Array) -> None:
    """Draw the diamonds and the prediction intervals. A dotted line rises from the overall estimate."""
    diamonds = [index for index, line in enumerate(lines) if line.kind == "diamond"]
    for index in diamonds:
        mean, low, high = figures[index]
        ax.fill([low, mean, high, mean], heights[index] + _DIAMOND, color=COLOURS[0], linewidth=0)
    if diamonds:
        ax.plot([], [], "D", color=COLOURS[0], markersize=5, label=f"pooled, {inputs.interval_name()}")
    if not inputs.has_moderators:
        ax.vlines(figures[diamonds[-1], 0], -0.6, heights[diamonds[-1]], color=COLOURS[0], linewidth=0.8, linestyle=":")

    for line, (_, low, high), height in zip(lines, figures, heights, strict=True):
        if line.kind == "prediction":
            ax.plot([low, high], [height, height], "|-", color=COLOURS[0], linewidth=1.5, markersize=5)
