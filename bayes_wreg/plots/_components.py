"""The plot of a curve's summands: peaks over their data, or a panel for each with its partial residuals."""

from __future__ import annotations

import textwrap
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_wreg._common import probability
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._types import Inputs as Table
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._bands import draw_curve
from bayes_wreg.plots._covariates import polynomial_through
from bayes_wreg.plots._curves import Curve, Section
from bayes_wreg.plots._drawing import COLOURS, INK, LINES, axes, keys_of, legend, plain
from bayes_wreg.plots._grid import read_grid
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._panels import Panels
from bayes_wreg.plots._points import Points
from bayes_wreg.plots._split import MOST_COLOURS, Split, Subset

_MOST_COMPONENTS = 24
_TITLE_WIDTH = 24
_TRIED_ROWS = 200
"""What each component depends on is found by trying it at about this many rows."""
_ROUNDING = 1e-9
_ONLY_LEVEL = 0.9
"""A band says little of the shape if the sd of the curve's average is this share of that of a typical point."""
_MOST_JOINT = 2000
"""That is tried for up to so many points, since it needs their covariance."""
_FAR_FROM_ZERO = 0.5
"""If the gap between zero and the data is over this share of their range, the peaks stand on the baseline."""


@shows_progress("Plotting")
def components(post: Posterior[Any], X: Table | None = None, *, ax: Axes | None = None, prob: float = 0.95) -> Axes:
    """Draw each summand of the curve with its credible interval, as `Posterior.components` gives them.

    The summands of a curve in one input, such as peaks, are drawn together over the data. With smooths in a formula,
    a kernel, groups or several inputs, each summand has a panel along its own input, with its partial residuals.

    Parameters
    ----------
    post
        The fit.
    X
        A table of the inputs to draw at, as for a forecast. By default each input covers its fitted range.
    ax
        Where to draw; by default a new figure. It is divided if there are several panels.
    prob
        The probability that a band holds at each x.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel. Its `figure` holds them all.

    Notes
    -----
    Over the data, the summands that are polynomials are drawn as one baseline. The others rise from zero, or from the
    baseline's mean if the data lie far from zero.

    A partial residual is the drawn summand plus the row's residual from the whole curve. A summand that is constant,
    in the fit or over `X`, has no panel. One of several numeric inputs is drawn along the first, with the rest at their
    medians. One that differs between levels has a curve for each, or for 60 of them.

    A kernel's curve can rise as a whole while the intercept falls. Where that would hide a summand's shape, its band
    leaves out the uncertainty of its average, is green, and is called the interval "of the shape".

    Examples
    --------
    >>> post = bw.Model("y ~ s(x)").fit(bw.datasets.two_crews(), noise_sd="sd", method="reml")
    >>> bw.plots.components(post).get_ylabel()
    's(x)'
    """
    prob = probability(prob)
    inputs = Inputs(post, "bw.plots.components")
    inputs_of = _inputs_of_components(inputs)
    if not any(inputs_of.values()):
        raise InputError("No component of this fit varies from row to row.", cure="Use bw.plots.fit or forest.")

    axis = inputs.axis(None)
    grid = None if X is None else read_grid(X, inputs, axis, "X")
    if _belong_together(inputs, axis, inputs_of):
        return _draw_together(ax, _section(inputs, inputs.varying, grid), list(inputs_of), prob)

    sections = {name: _section(inputs, names, grid) for name, names in inputs_of.items() if names}
    sections = {name: section for name, section in sections.items() if _varies(section)}
    if not sections:
        raise InputError(Argument("X"), " holds every input at one value.", cure="Give a range of one of them.")
    return _draw_apart(ax, sections, inputs_of, prob)


def _component(inputs: Inputs, name: str, table: pd.DataFrame) -> Distribution:
    return inputs.view.components(inputs.as_fitted(table))[name]


def _inputs_of_components(inputs: Inputs) -> dict[str, list[str]]:
    """For each component, the inputs that it depends on: those that change it when each row gets another value."""
    fit = inputs.view
    rng = np.random.default_rng(0)
    table = inputs.table.iloc[rng.permutation(inputs.data.n_rows)[:_TRIED_ROWS]].reset_index(drop=True)
    parts = fit.components(inputs.as_fitted(table))
    if len(parts) > _MOST_COMPONENTS:
        fault = f"This fit has {len(parts):,} components, which is over the {_MOST_COMPONENTS} that can be read."
        raise InputError(fault, cure="Draw those that you want from post.components().")

    means = {name: fit.mean_at_mode(part) for name, part in parts.items()}
    inputs_of: dict[str, list[str]] = {name: [] for name in parts}
    for column in inputs.varying:
        changed = table.copy()
        changed[column] = _next_values(table[column], inputs.table[column])
        for name, part in fit.components(inputs.as_fitted(changed)).items():
            if np.abs(fit.mean_at_mode(part) - means[name]).max() > _ROUNDING * np.abs(means[name]).max():
                inputs_of[name].append(column)
    return inputs_of


def _next_values(values: pd.Series, column: pd.Series) -> Any:
    """In place of each value, the next distinct one in the column. So even a level with a single row is tried."""
    distinct = pd.Index(column.unique())
    return distinct[(distinct.get_indexer(values) + 1) % len(distinct)]


def _belong_together(inputs: Inputs, axis: Axis, inputs_of: dict[str, list[str]]) -> bool:
    """Whether the components are shapes along one axis. In an equation, a smooth is a baseline under such shapes."""
    is_equation = inputs.formula is not None and parse(inputs.formula).is_equation
    has_flexible_terms = inputs.view.kernel_kinds or (inputs.data.design.smooths and not is_equation)
    n_varying = sum(map(bool, inputs_of.values()))
    return axis.is_numeric and len(inputs.varying) == 1 and not has_flexible_terms and n_varying <= MOST_COLOURS


def _section(inputs: Inputs, names: list[str], grid: pd.DataFrame | None) -> Section:
    """For a component with the inputs `names`: along the first of them, with a curve for each level of the others."""
    if grid is not None:
        # An input that the user holds cannot be the axis, unless no other is left.
        free = [name for name in names if name not in grid or grid[name].nunique() > 1]
        numbers = [name for name in free if not inputs.is_category(name)]
        axis = inputs.axis(None, numbers or names)
        grid = grid[[name for name in names if name in grid]]
    else:
        axis = inputs.axis(None, names)

    others = [inputs.categories(name) for name in names if name != axis.name and inputs.is_category(name)]
    others.sort(key=lambda category: category.name not in inputs.population_names)
    split = Split.of_all(inputs.data.n_rows, others)
    if grid is None or axis.name not in grid:
        return Section(inputs, axis.scaled("auto"), split)
    return Section(inputs, axis.scaled("auto", grid[axis.name].to_numpy() if axis.is_numeric else None), split, grid)


def _varies(section: Section) -> bool:
    return section.grid is None or section.grid[section.axis.name].nunique() > 1


# Over the data.


def _draw_together(ax: Axes | None, section: Section, names: list[str], prob: float) -> Axes:
    inputs = section.inputs
    axis = section.axis
    (total,) = section.curves(lambda table: inputs.post.predict(inputs.as_fitted(table)), prob)
    in_baseline = _baseline_names(inputs, total)
    shapes = {
        name: section.curves(partial(_component, inputs, name), prob)[0] for name in names if name not in in_baseline
    }
    baseline = section.curves(partial(_sum_of_components, inputs, in_baseline), prob)[0] if in_baseline else None

    y = inputs.data.response
    if baseline is not None and max(y.min(), -y.max()) > _FAR_FROM_ZERO * np.ptp(y):
        shapes = {name: _standing_on(baseline, shape) for name, shape in shapes.items()}

    ax = axes(ax)
    draw_curve(ax, axis, total, INK, ("total", inputs.interval_name(prob)))
    for index, (name, shape) in enumerate(shapes.items()):
        line = LINES[1 + index % (len(LINES) - 1)]
        look = replace(shape, subset=shape.subset._replace(line=line))
        draw_curve(ax, axis, look, COLOURS[index % len(COLOURS)], (plain(name, 40), ""))
    if baseline is not None:
        name = " + ".join(in_baseline).replace("+ -", "- ")
        draw_curve(ax, axis, baseline, "0.55", (plain(name, 40), ""))
    Points(inputs, axis, y).draw(ax, [Subset(np.arange(len(y)), colour="0.45")], [total])

    axis.set_up(ax)
    ax.set(xlabel=axis.title, ylabel=plain(inputs.data.design.response_name))
    keys = keys_of([ax])
    legend(ax, sorted(keys, key=lambda key: key.get_label() == inputs.interval_name(prob)))
    return ax


def _baseline_names(inputs: Inputs, total: Curve) -> list[str]:
    """The components that are polynomials in x with linear coefficients, if some others are not."""
    fit = inputs.view
    parts = fit.components(inputs.as_fitted(total.table))
    means = {name: fit.mean_at_mode(part) for name, part in parts.items() if not fit.has_parameters(name)}
    names = [name for name, mean in means.items() if not np.ptp(mean) or polynomial_through(total.position, mean)]
    return names if len(names) < len(parts) else []


def _sum_of_components(inputs: Inputs, names: list[str], table: pd.DataFrame) -> Distribution:
    parts = inputs.view.components(inputs.as_fitted(table))
    return inputs.view.sum_of([parts[name] for name in names])


def _standing_on(baseline: Curve, shape: Curve) -> Curve:
    height = np.interp(shape.position, baseline.position, baseline.mean)
    return replace(shape, mean=shape.mean + height, band=shape.band + height[:, None])


# A panel for each.


def _draw_apart(ax: Axes | None, sections: dict[str, Section], inputs_of: dict[str, list[str]], prob: float) -> Axes:
    inputs = next(iter(sections.values())).inputs
    curves_of = {
        name: section.curves(partial(_component, inputs, name), prob, through_rows=len(section.subsets) == 1)
        for name, section in sections.items()
    }
    if not all(curves_of.values()):
        raise InputError(Argument("X"), " has none of the levels that were fitted.", cure="Check its labels.")

    share_an_axis = len({section.axis.name for section in sections.values()}) == 1
    n_columns = 1 if share_an_axis and len(sections) <= 4 else 0
    panels = Panels.of(ax, len(sections), n_columns=n_columns, shared=False)
    curve_name = "estimate" if inputs.view.is_classical else inputs.curve_name

    for panel, (name, section) in zip(panels.main, sections.items(), strict=True):
        curves = curves_of[name]
        of_shape = _band_of_shape(section, name, curves[0], prob) if len(inputs_of[name]) == 1 else None
        interval_name = inputs.interval_name(prob) + (" of the shape" if of_shape else "")
        for curve in of_shape or curves:
            colour = curve.subset.colour or COLOURS[2 if of_shape else 0]
            draw_curve(panel, section.axis, curve, colour, (curve_name, interval_name), len(curves))
        _draw_partial_residuals(panel, section, curves, len(sections))
        section.axis.set_up(panel)
        panel.set(xlabel=section.axis.title, ylabel=_title(inputs, name))

    panels.main[0].figure.align_ylabels(panels.main)
    panels.add_legend(_keys(panels, list(sections.values()), list(curves_of.values())))
    return panels.main[0]


def _band_of_shape(section: Section, name: str, curve: Curve, prob: float) -> list[Curve] | None:
    """The curve with a band that leaves out the uncertainty of its average, if that would hide its shape.

    A kernel's curve can rise as a whole while the intercept falls, so the data may say nothing of its level.
    """
    fit = section.inputs.view
    hides_shape = np.median(np.diff(curve.band)) > np.ptp(curve.mean) / 2
    if not (hides_shape and section.axis.is_numeric and len(curve.mean) <= _MOST_JOINT):
        return None
    values = _component(section.inputs, name, curve.table)
    if fit.level_sd_at_mode(values) <= _ONLY_LEVEL * np.median(fit.sd_at_mode(values)):
        return None
    return [replace(curve, band=curve.mean.mean() + fit.interval_about_level(values, prob))]


def _title(inputs: Inputs, name: str) -> str:
    """A component's name, with the kind of a kernel. A bare input's is told from that of the other axis."""
    if name in inputs.names:
        return f"effect of {plain(name, 20)}"
    kind = inputs.view.kernel_kinds.get(name)
    return textwrap.fill(plain(name) if kind is None else f"{name} ({kind})", _TITLE_WIDTH, break_long_words=False)


def _draw_partial_residuals(ax: Axes, section: Section, curves: list[Curve], n_panels: int) -> None:
    """Draw each row at its residual's distance from its drawn curve. Rows that no curve covers are left out."""
    inputs = section.inputs
    axis = section.row_axis
    y = inputs.residuals.copy()
    subsets = []
    for curve in curves:
        rows = curve.subset.rows
        x = axis.position[rows]
        if axis.categories is None:
            y[rows] += np.interp(axis.to_screen(x), axis.to_screen(curve.position), curve.mean)
            rows = rows[(x >= curve.position[0]) & (x <= curve.position[-1])]
        else:
            y[rows] += curve.mean[np.searchsorted(curve.position.round(), axis.categories.codes[rows])]
        subsets.append(curve.subset._replace(rows=rows, colour=curve.subset.colour or "0.35", label=""))
    Points(inputs, axis, y, "partial residuals", has_bars=False, crowding=n_panels**2).draw(ax, subsets, curves)


def _keys(panels: Panels, sections: list[Section], curves: list[list[Curve]]) -> list[Any]:
    """The legend for all panels. Where their colours stand for different categories, each names its own."""
    levels = {
        panel: section.split.legend_keys(np.concatenate([curve.subset.rows for curve in drawn]))
        for panel, section, drawn in zip(panels.main, sections, curves, strict=True)
        if section.split.colours is not None
    }
    keys = keys_of(panels.main, grey=bool(levels))
    if len({tuple(key.get_label() for key in of_panel) for of_panel in levels.values()}) == 1:
        return next(iter(levels.values())) + keys
    for panel, of_panel in levels.items():
        legend(panel, of_panel)
    return keys
