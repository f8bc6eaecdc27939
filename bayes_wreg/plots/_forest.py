"""The forest plot of a meta-analysis."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg.plots._covariates import of_typical_row
from bayes_wreg.plots._drawing import COLOURS, axes, legend, plain
from bayes_wreg.plots._effects import draw_effects
from bayes_wreg.plots._inputs import Inputs

_MOST_ROWS = 200
_POOLED = "pooled"
_SPACING = 0.29
"""The distance between the intervals of one row, where that between rows is 1."""
_MOST_DECIMALS = 6
_LARGEST_PLAIN = 1e7
"""Figures that need more than `_MOST_DECIMALS`, or are this large, are written with an exponent."""


class _Estimate(NamedTuple):
    """A posterior for every row, which is drawn below its measurement."""

    values: Distribution
    marker: str
    colour: str
    label: str


@shows_progress("Plotting")
def forest(
    post: Posterior[Any],
    *,
    labels: Sequence[Hashable] | str | None = None,
    by: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each row with the 95% interval of its error and its true value, above the pooled estimate.

    The error is the stated one times any `scale`, with the noise's own tails.

    With moderators, each row has its fitted value instead, and nothing is pooled. A grouping is no moderator: its
    effects are part of the true values, and a new row is one of new levels.

    Parameters
    ----------
    post
        The fit.
    labels
        One for each row, or the name of an input. By default, the table's index.
    by
        A grouping, whose effects are then drawn in place of the rows.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Notes
    -----
    It draws at most 200 rows.

    Examples
    --------
    >>> post = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=bw.Auto())).fit(bw.datasets.bcg(), noise_sd="sd")
    >>> bw.plots.forest(post).get_yticklabels()[-2].get_text()
    'pooled'
    """
    inputs = Inputs(post, "bw.plots.forest")
    if by is not None:
        if labels is not None:
            fault = " names rows, but with by the levels are drawn."
            raise InputError(Argument("labels"), fault, cure="Leave it out, or relabel the grouping's column.")
        return draw_effects(post, by, ax)
    inputs.require_face_value("bw.plots.forest")
    if post.n_rows > _MOST_ROWS:
        fault = (
            f"A forest plot has a line for each row, and {post.n_rows:,} are over the {_MOST_ROWS} that can be read."
        )
        raise InputError(fault, cure="Use bw.plots.funnel, or draw a grouping with by.")

    names = _labels(inputs, labels)
    fitted = inputs.view.fitted()
    summaries = [] if inputs.has_moderators else list(_summaries(inputs, fitted))
    estimates = []
    if inputs.view.has_true_values:
        estimates.append(_Estimate(post.true_values, "o", COLOURS[0], "true value"))
    if inputs.has_moderators:
        estimates.append(_Estimate(fitted, "D", COLOURS[1], "fitted value"))

    inches_per_line = 0.39 if len(estimates) == 2 else 0.27
    ax = axes(ax, height=1.4 + inches_per_line * (post.n_rows + len(summaries) + 1))
    row_heights = np.arange(post.n_rows)
    summary_heights = post.n_rows + 0.5 + np.arange(len(summaries))

    figures = list(_draw_rows(ax, inputs, estimates))
    for height, (name, value) in zip(summary_heights, summaries, strict=True):
        figures.append(_draw_summary(ax, inputs, height, value, is_pooled=name == _POOLED))
        names.append(name)

    left, right = ax.get_xlim()
    if left < 0 < right:
        ax.vlines(0, -0.6, len(figures) + 0.5, color="0.75", linewidth=0.8, zorder=0)
    for height in row_heights[::2]:
        ax.axhspan(height - 0.5, height + 0.5, color="0.96", linewidth=0, zorder=-1)

    _label_lines(ax, np.r_[row_heights, summary_heights], names, np.array(figures))
    ax.set_xlabel(plain(inputs.data.design.response_name))
    legend(ax)
    return ax


def _draw_rows(ax: Axes, inputs: Inputs, estimates: list[_Estimate]) -> Array:
    """Draw each measurement with its estimates below it. Returns each row's y and the ends of its interval."""
    y = inputs.data.response
    rows = np.arange(len(y))
    heights = rows - 0.14 * len(estimates)  # The intervals of a row are centred on its tick.

    interval = np.full((len(y), 2), np.nan)
    label = "measured"
    if inputs.view.states_noise:
        interval = y[:, None] + inputs.view.stated_errors(rows).interval()
        label += f", with 95% interval from {inputs.sd_name}"
    weight = inputs.view.noise_spread() ** -2.0
    ax.hlines(heights, *interval.T, color="0.15", linewidth=1)
    ax.scatter(y, heights, 6 + 36 * weight / weight.max(), "0.15", marker="s", label=label, zorder=3)

    for index, estimate in enumerate(estimates, start=1):
        below = heights + _SPACING * index
        ax.hlines(below, *estimate.values.interval().T, color=estimate.colour, linewidth=1)
        style: dict[str, Any] = {"color": estimate.colour, "markerfacecolor": "w", "markersize": 3.5}
        ax.plot(inputs.view.centre(estimate.values), below, estimate.marker, label=estimate.label, **style)
    return np.column_stack([y, interval])


def _draw_summary(ax: Axes, inputs: Inputs, height: float, value: Distribution, *, is_pooled: bool) -> Array:
    """Draw the pooled value as a diamond, or a new row as a bar. Returns its mean and the ends of its interval."""
    mean = float(inputs.view.centre(value)[0])
    low, high = value.interval().ravel()
    if is_pooled:
        ax.fill([low, mean, high, mean], height + np.array([0, -0.35, 0, 0.35]), color=COLOURS[0], linewidth=0)
        ax.vlines(mean, -0.6, height, color="0.5", linewidth=0.8, linestyle=":", zorder=0)
    else:
        ax.plot([low, high], [height, height], "|-", color=COLOURS[0], linewidth=1.5)
    return np.array([mean, low, high])


def _label_lines(ax: Axes, heights: Array, names: list[Any], figures: Array) -> None:
    """Write each line's name on the left and its figures on the right, with the first line at the top."""
    ax.set_yticks(heights, [plain(name, 32) for name in names])
    ax.set_ylim(heights[-1] + 0.7, -0.7)
    margin = ax.secondary_yaxis("right")
    margin.set_ticks(heights, _written(figures), fontsize="small")
    for side in (ax, margin):
        side.tick_params(axis="y", length=0, labelsize="small")


def _labels(inputs: Inputs, labels: Any) -> list[Any]:
    """A new list with a name for each fitted row. `labels` may also cover the rows that the fit left out."""
    data = inputs.data
    if labels is None:
        return list(data.labels or [f"row {row}" for row in data.rows])
    if isinstance(labels, str):
        if labels not in inputs.names:
            fault = f" is {labels!r}, but the fit keeps only its inputs: {listed(inputs.names) or 'none'}."
            cure = f"{near_miss(labels, inputs.names)} Pass the column itself, as table[{labels!r}]."
            raise InputError(Argument("labels"), fault, cure=cure.strip())
        return inputs.table[labels].tolist()

    if isinstance(labels, pd.Series) and labels.index.is_unique and data.index is not None:
        fitted_index = data.index[data.rows]
        if fitted_index.isin(labels.index).all():
            labels = labels.loc[fitted_index]

    names = list(labels) if np.iterable(labels) else [labels]
    if len(names) not in (data.n_given, data.n_rows):
        fault = f" has {len(names):,} entries, but the fit was given {data.n_given:,} rows."
        raise InputError(Argument("labels"), fault, cure="Give one for each.")
    return names if len(names) == data.n_rows else [names[row] for row in data.rows]


def _summaries(inputs: Inputs, fitted: Distribution) -> Iterator[tuple[str, Distribution]]:
    """The named lines below the rows: the pooled value, and the prediction for a new row if rows scatter about it."""
    yield _POOLED, fitted[:1]

    stated = inputs.data.noise
    grouping_columns = inputs.data.design.grouping_columns
    rows_scatter = inputs.view.has_extra_sd or stated.argument is None or grouping_columns
    only_groupings_vary = grouping_columns >= set(inputs.varying)
    if not (rows_scatter and only_groupings_vary):
        return

    # The new row has no error of its own, so that its interval shows the scatter of the true values.
    noise: dict[str, Any] = {"noise_sd": None if stated.argument is None else 0.0}
    if stated.covariates is not None:
        noise["noise_covariates"] = of_typical_row(stated.covariates, inputs.view.error_factor())
    new_row = inputs.as_fitted(inputs.table[:1])

    groups = inputs.noise_groups
    if groups is None:
        yield "a new row", inputs.view.in_new_levels(new_row, noise | {"noise_group": None})
    else:
        for level in groups.levels:
            yield f"a new row of {level}", inputs.view.in_new_levels(new_row, noise | {"noise_group": [level]})


def _written(figures: Array) -> list[str]:
    """Each line's value and interval as text, rounded to two significant digits of the narrowest interval's width."""
    widths = figures[:, 2] - figures[:, 1]
    narrowest = min(widths[widths > 0], default=np.ptp(figures[:, 0]) or 1.0)
    decimals = 1 - int(np.floor(np.log10(narrowest)))
    largest = np.nanmax(np.abs(figures))

    if decimals <= _MOST_DECIMALS and largest < _LARGEST_PLAIN:
        spec = f"z.{max(decimals, 0)}f"
    else:
        exponent = int(np.log10(largest or 1.0) // 1)
        spec = f".{max(1, decimals + exponent)}e"
    texts = [[format(number, spec).replace("-", "−").replace("e−", "e-") for number in line] for line in figures]
    return [value if low == "nan" else f"{value} [{low}, {high}]" for value, low, high in texts]
