"""The pictures of a meta-analysis: the forest and the funnel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._results.distribution import Distribution
from bayes_wreg.plots._covariates import of_typical_row
from bayes_wreg.plots._drawing import COLOURS, MOST_POINTS, axes, density, legend, marker_size, plain
from bayes_wreg.plots._effects import draw_effects
from bayes_wreg.plots._inputs import Inputs

_Z = float(ndtri(0.975))
_MOST_ROWS = 200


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
    y = inputs.data.response
    place = np.arange(len(y))
    fitted = inputs.view.fitted()
    summaries = [] if inputs.has_moderators else list(_summaries(inputs, fitted))
    truth = post.true_values if inputs.view.has_true_values else None
    ax = axes(ax, height=1.4 + (0.27 + 0.12 * (truth is not None and not summaries)) * (len(y) + len(summaries) + 1))

    others = [(truth, "o", COLOURS[0], "true value"), (None if summaries else fitted, "D", COLOURS[1], "fitted value")]
    shown = [each for each in others if each[0] is not None]
    row = place - 0.14 * len(shown)
    weight = inputs.view.noise_spread() ** -2.0
    ends = np.full((len(y), 2), np.nan)
    label = "measured"
    if inputs.view.states_noise:
        ends = y[:, None] + inputs.view.stated_errors(place).interval()
        label += f", with 95% interval from {inputs.sd_name}"
    ax.hlines(row, *ends.T, color="0.15", linewidth=1)
    ax.scatter(y, row, 6 + 36 * weight / weight.max(), "0.15", marker="s", label=label, zorder=3)
    for step, (values, marker, colour, label) in enumerate(shown, 1):
        assert values is not None
        ax.hlines(row + 0.29 * step, *values.interval().T, color=colour, linewidth=1)
        style: dict[str, Any] = {"color": colour, "markerfacecolor": "w", "markersize": 3.5, "label": label}
        ax.plot(inputs.view.centre(values), row + 0.29 * step, marker, **style)

    figures, below = list(np.column_stack([y, ends])), len(y) + 0.5 + np.arange(len(summaries))
    for at, (name, value) in zip(below, summaries, strict=True):
        centre, (low, high) = float(inputs.view.centre(value)[0]), value.interval().ravel()
        if name == "pooled":
            ax.fill([low, centre, high, centre], at + np.array([0, -0.35, 0, 0.35]), color=COLOURS[0], linewidth=0)
            ax.vlines(centre, -0.6, at, color="0.5", linewidth=0.8, linestyle=":", zorder=0)
        else:
            ax.plot([low, high], [at, at], "|-", color=COLOURS[0], linewidth=1.5)
        figures.append(np.array([centre, low, high]))
    if ax.get_xlim()[0] < 0 < ax.get_xlim()[1]:
        ax.vlines(0, -0.6, len(figures) + 0.5, color="0.75", linewidth=0.8, zorder=0)
    for at in place[::2]:
        ax.axhspan(at - 0.5, at + 0.5, color="0.96", linewidth=0, zorder=-1)
    ticks = np.r_[place, below]
    ax.set_yticks(ticks, [plain(name, 32) for name in (*names, *(name for name, _ in summaries))])
    ax.set(ylim=(ticks[-1] + 0.7, -0.7), xlabel=plain(inputs.data.design.response_name))
    margin = ax.secondary_yaxis("right")
    margin.set_ticks(ticks, _written(np.array(figures)), fontsize="small")
    for side in (ax, margin):
        side.tick_params(axis="y", length=0, labelsize="small")
    legend(ax)
    return ax


def _labels(inputs: Inputs, labels: Any) -> list[Any]:
    data = inputs.data
    if labels is None:
        return data.labels or [f"row {row}" for row in data.rows]
    if isinstance(labels, str):
        if labels not in inputs.names:
            fault = f" is {labels!r}, but the fit keeps only its inputs: {listed(inputs.names) or 'none'}."
            cure = f"{near_miss(labels, inputs.names)} Pass the column itself, as table[{labels!r}]."
            raise InputError(Argument("labels"), fault, cure=cure.strip())
        return inputs.table[labels].tolist()
    if isinstance(labels, pd.Series) and labels.index.is_unique and data.index is not None:
        own = data.index[data.rows]
        labels = labels.loc[own] if own.isin(labels.index).all() else labels
    given = list(labels) if np.iterable(labels) else [labels]
    if len(given) not in (data.n_given, data.n_rows):
        fault = f" has {len(given):,} entries, but the fit was given {data.n_given:,} rows."
        raise InputError(Argument("labels"), fault, cure="Give one for each.")
    return given if len(given) == data.n_rows else [given[row] for row in data.rows]


def _summaries(inputs: Inputs, fitted: Distribution) -> Iterator[tuple[str, Distribution]]:
    """The pooled value, and where rows scatter about it, that of a new row without a stated error."""
    yield "pooled", fitted[:1]
    noise, groups, grouped = inputs.data.noise, inputs.noise_groups, inputs.data.design.grouping_columns
    if not (inputs.view.has_extra_sd or noise.argument is None or grouped) or not grouped >= set(inputs.varying):
        return
    given: dict[str, Any] = {"noise_sd": None if noise.argument is None else 0.0}
    if noise.covariates is not None:
        given["noise_covariates"] = of_typical_row(noise.covariates, inputs.view.error_factor())
    for level in groups.levels if groups else [None]:
        given["noise_group"] = [level] if groups else None
        new = inputs.view.in_new_levels(inputs.like_given(inputs.table[:1]), given)
        yield "a new row" + (f" of {level}" if groups else ""), new


def _written(figures: Array) -> list[str]:
    """Each line's value and interval, to the digits that the narrowest warrants."""
    widths = figures[:, 2] - figures[:, 1]
    narrowest = min(widths[widths > 0], default=np.ptp(figures[:, 0]) or 1.0)
    digits, largest = 1 - int(np.floor(np.log10(narrowest))), np.nanmax(np.abs(figures))
    plainly = digits <= 6 and largest < 1e7
    spec = f"z.{max(digits, 0)}f" if plainly else f".{max(1, digits + int(np.log10(largest or 1.0) // 1))}e"
    texts = [[format(number, spec).replace("-", "−").replace("e−", "e-") for number in line] for line in figures]
    return [value if low == "nan" else f"{value} [{low}, {high}]" for value, low, high in texts]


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
    if (sd := inputs.scaled_sd) is None:
        fault = "A funnel plot sets rows against their stated errors, and this fit has none."
        raise InputError(fault, cure="Fit with noise_sd, or use bw.plots.residuals.", argument="noise_sd")

    x = inputs.data.response
    name = inputs.data.design.response_name
    fitted = inputs.view.centre(inputs.view.fitted())
    centre = fitted[0]
    if inputs.has_moderators:
        x = x - fitted
        name = f"residual of {name}"
        centre = 0.0

    ax = axes(ax)
    if len(x) > MOST_POINTS:
        density(ax, x, sd)
    else:
        ax.plot(x, sd, "o", color="0.15", markersize=marker_size(len(x)), label="rows", zorder=3)

    levels = np.linspace(0, 1.08 * sd.max() or 1.0, 100)
    slope, label = _funnel_slope(inputs, sd)
    ax.fill_betweenx(
        levels, centre - slope * levels, centre + slope * levels, color="0.9", linewidth=0, zorder=0, label=label
    )
    ax.plot([centre] * 2, levels[[0, -1]], ":", color="0.3", linewidth=1)
    if further_variance := inputs.view.further_variance():
        spread = np.sqrt(levels**2 + further_variance)
        for side, label in ((-_Z, "95% with the estimated scatter"), (_Z, "")):
            ax.plot(centre + side * spread, levels, "--", color=COLOURS[0], linewidth=1.2, label=label)

    ax.set(ylim=(levels[-1], 0), xlabel=plain(name), ylabel=inputs.sd_name)
    legend(ax)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= levels[-1]])
    return ax


def _funnel_slope(inputs: Inputs, sd: Array) -> tuple[float, str]:
    """How many of its `sd` hold 95% of a row's error, and a label. Rows differ in it if they differ in their scales."""
    rows = np.flatnonzero(sd > 0)
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    slopes = inputs.view.stated_errors(rows).quantile(0.975) / sd[rows] if len(rows) else np.array([_Z])
    share = "95%" if np.allclose(slopes, slopes[0], rtol=0.01) else "about 95%"
    return float(np.median(slopes)), f"{share} under {inputs.sd_name}"
