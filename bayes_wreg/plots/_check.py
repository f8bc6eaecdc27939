"""The plot of a `Check`: each posterior's density over PyMC's draws, with the MAP marked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from scipy.ndimage import gaussian_filter1d

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.check import Check
from bayes_wreg._results.distribution import Distribution
from bayes_wreg.plots._drawing import COLOURS, INK, caption, keys_of, plain
from bayes_wreg.plots._panels import Panels

_MOST_PANELS = 12
_BINS = 40
_STEPS_PER_BIN = 5
"""The density is drawn on a grid that is this much finer than the histogram."""
_TAIL = 0.001
"""The share of the posterior that may lie beyond each end of an axis."""
_FARTHEST = 5.0
"""A heavy tail is cut off this many interquartile ranges from the median, so that the bulk can be seen."""
_SMOOTHING = 0.2
"""The bandwidth for a posterior that is itself made of draws, in interquartile ranges. It suits a few thousand."""
_PRECISE = 300
"""A value that is this many times the width of its axis would have ticks too long to fit."""
_MOST_COLUMNS = 3
"""More would leave no room for a name such as `group_corr.g[Intercept, x]`."""


@dataclass(frozen=True)
class _Panel:
    """One row of the check's table. The fit's `density` is that between successive `edges`."""

    name: str
    draws: Array
    edges: Array
    density: Array
    mean: float
    map: float
    is_off: bool


@shows_progress("Plotting")
def check(check: Check, *, names: str | Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw each posterior's density, in its own units, over a histogram of PyMC's draws, and mark the MAP.

    Parameters
    ----------
    check
        The result of `Posterior.check`.
    names
        The rows of `check.table` to draw, a panel each. By default they are any that fail, the learned values and the
        coefficients, up to 12 in all.
    ax
        The axes to divide into panels; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel. Its `figure` holds them all.

    Notes
    -----
    With several learned values, the MAP is the mode of their joint density, and need not lie at the peak of each one's
    own. A check that did not pass says so above the first panel, and a panel whose draws differ from the fit is marked.
    """
    if not isinstance(check, Check):
        raise InputError(f"bw.plots.check takes the Check that post.check() returns, not {type(check).__name__}.")
    rows = check._leading_rows(_MOST_PANELS) if names is None else _rows_named(check, names)
    by_row = dict(_panels(check, rows))

    n_columns = 2 if len(rows) == 4 else min(len(rows), _MOST_COLUMNS)
    panels = Panels.of(ax, len(rows), n_columns=n_columns, shared=False)
    for panel_ax, row in zip(panels.main, rows, strict=True):
        _draw(panel_ax, by_row[row])
    for panel_ax in panels.main[::n_columns]:
        panel_ax.set_ylabel("density")

    if check.status != "pass":
        caption(panels.main[0], f"Check: {check.status}")
    panels.add_legend(keys_of(panels.main))
    return panels.main[0]


def _rows_named(check: Check, names: str | Sequence[str]) -> Array:
    known = list(check.table.index)
    names = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not names:
        raise InputError(Argument("names"), " is empty.", cure=f"Choose from {listed(known)}.")
    for name in names:
        if name not in known:
            fault = f" has {name!r}, which is no row of check.table.{near_miss(name, known)}"
            raise InputError(Argument("names"), fault, cure=f"Choose from {listed(known)}.")
    return np.array([known.index(name) for name in names])


# The numbers.


def _panels(check: Check, rows: Array) -> Iterator[tuple[int, _Panel]]:
    """Each of `rows` with its panel. The entries of one variable are computed together."""
    compared = check._compared
    first = 0
    for variable, distribution, all_draws in zip(
        compared.variables, compared.distributions, compared.draws, strict=True
    ):
        own_rows = np.unique(rows[(rows >= first) & (rows < first + len(variable.rows))])
        entries = own_rows - first
        first += len(variable.rows)
        if not len(entries):
            continue

        draws = all_draws[..., entries].reshape(-1, len(entries))
        modes = check.table["map"].to_numpy()[own_rows]
        is_drawn = compared.is_made_of_draws and not variable.is_gaussian
        edges, densities = _densities(distribution._take(entries), draws, modes, smooth=is_drawn)
        for column, row in enumerate(own_rows):
            curve = (edges[:, column], densities[:, column])
            marks = (compared.mean[row], modes[column], check._is_off[row])
            yield row, _Panel(compared.rows[row], draws[:, column], *curve, *marks)


def _densities(posterior: Distribution, draws: Array, modes: Array, smooth: bool) -> tuple[Array, Array]:
    """Edges (F + 1, M) that span the posterior, the draws and the mode; and the density (F, M) between them."""
    levels = [_TAIL, 0.25, 0.5, 0.75, 1 - _TAIL]
    low, lower_quartile, median, upper_quartile, high = posterior.quantile(levels).T
    spread = upper_quartile - lower_quartile
    low = np.maximum(low, median - _FARTHEST * spread)
    high = np.minimum(high, median + _FARTHEST * spread)

    # Draws that disagree with the fit must show too.
    must_show = np.vstack([low, high, modes, *np.quantile(draws, [0.1, 0.9], axis=0)])
    low = np.nanmin(must_show, axis=0)
    high = np.nanmax(must_show, axis=0)
    padding = np.where(high > low, 0.0, np.maximum(np.abs(low), 1.0) / 2)  # For a value that is known exactly.

    edges = np.linspace(low - padding, high + padding, _BINS * _STEPS_PER_BIN + 1)
    steps = edges[1] - edges[0]
    densities = np.diff(posterior.cdf(edges), axis=0) / steps
    if smooth:
        bandwidths = np.maximum(_SMOOTHING * spread / steps, 1.0)
        densities = np.column_stack(list(map(gaussian_filter1d, densities.T, bandwidths)))
    return edges, densities


# The drawing.


def _draw(ax: Axes, panel: _Panel) -> None:
    bins = panel.edges[::_STEPS_PER_BIN]
    counts, _ = np.histogram(panel.draws, bins)
    histogram = counts / len(panel.draws) / np.diff(bins)
    ax.stairs(histogram, bins, fill=True, color="0.82", label="MCMC draws")

    centres = (panel.edges[1:] + panel.edges[:-1]) / 2
    ax.plot(centres, panel.density, color=COLOURS[0], linewidth=1.6, label="posterior density")

    heights = [0, max(histogram.max(), panel.density.max())]
    if bins[0] <= panel.mean <= bins[-1]:
        ax.plot([panel.mean] * 2, heights, color=INK, linewidth=1.0, label="posterior mean")
    elif np.isfinite(panel.mean):  # A heavy tail has drawn it far from the bulk.
        ax.text(1, 0.5, f"mean {panel.mean:.4g}", transform=ax.transAxes, ha="right", fontsize="small")
    if np.isfinite(panel.map):
        ax.plot([panel.map] * 2, heights, color=COLOURS[1], linewidth=1.6, linestyle=(0, (3, 2)), label="MAP")
    if panel.is_off:
        ax.text(1, 1, "draws differ", transform=ax.transAxes, ha="right", va="top", color="crimson", fontsize="small")

    ax.margins(x=0.04, y=0.15)
    ax.use_sticky_edges = False
    ax.set_ylim(bottom=0)
    ax.set_yticks([])
    ax.spines[["left", "right", "top"]].set_visible(False)
    _label_axis(ax, panel)


def _label_axis(ax: Axes, panel: _Panel) -> None:
    """The ticks of a precise value count from an offset, which needs a line of its own above the name."""
    has_offset = abs(panel.edges[0]) > _PRECISE * np.ptp(panel.edges)
    formatter = ScalarFormatter(useOffset=bool(has_offset), useMathText=True)
    formatter.set_powerlimits((-3, 5))
    ax.xaxis.set_major_formatter(formatter)
    ax.xaxis.set_major_locator(MaxNLocator(3 if has_offset else "auto", steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    ax.tick_params(labelsize="small")
    ax.xaxis.get_offset_text().set_fontsize("small")
    ax.set_xlabel(plain(panel.name, 32), labelpad=16 if has_offset else 3)
