"""The caterpillar plot of a grouping's random effects, level by level."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._view import view
from bayes_wreg.plots._drawing import MOST_POINTS, axes, plain

_MOST_LABELS = 60
_PANEL_GAP = 0.03
"""The gap between panels, as a share of the width of the axes."""


def draw_effects(post: Posterior, by: str, ax: Axes | None = None) -> Axes:
    """Draw each level's mean and 95% interval, sorted by the first column.

    Columns differ in their units, so each gets a panel of its own inside `ax`, among its `child_axes`.
    """
    _require_grouping(post, by)
    fit = view(post)
    effects = post.effects[by]
    levels = post.levels[by]
    names = fit.rows("A plot of effects").effect_names[by]

    mean = fit.centre(effects).reshape(len(levels), -1)
    order = np.argsort(mean[:, 0], kind="stable")
    # Beyond what the eye can tell apart, evenly spaced ranks show the same picture. Both extremes are among them.
    ranks = np.unique(np.linspace(0, len(order) - 1, MOST_POINTS).round().astype(int))
    mean = mean[order[ranks]]
    interval = effects.interval()[order[ranks]]

    is_labelled = len(levels) <= _MOST_LABELS
    ax = axes(ax, max(2.5, 1.2 + 0.2 * len(levels)) if is_labelled else 4.5)
    ax.set_ylim(-0.7 - 0.01 * len(levels), 1.01 * len(levels) - 0.3)
    if is_labelled:
        ax.set_ylabel(plain(by))
        ax.set_yticks(ranks, [plain(levels[level], 30) for level in order], fontsize="small")
    else:
        ax.set_ylabel(f"{plain(by)}: {len(levels):,} levels, by rank")

    for column, (panel, name) in enumerate(zip(_panels(ax, len(names)), names, strict=True)):
        panel.axvline(0, color="0.3", linewidth=0.8)
        panel.hlines(ranks, *interval[:, column].T, color="C0", linewidth=1.5 if is_labelled else 0.5, alpha=0.6)
        panel.plot(mean[:, column], ranks, "o", color="C0" if is_labelled else "k", markersize=4 if is_labelled else 1)
        panel.set_xlabel(f"effect on {plain(name, 30)}")
        panel.tick_params(labelleft=panel is ax, left=panel is ax)
    ax.set_title("Posterior means and 95% intervals", fontsize="small")
    return ax


def _require_grouping(post: Posterior, by: object) -> None:
    if not isinstance(by, str):
        raise InputError(Argument("by"), f" must be the name of a grouping, not a {type(by).__name__}.")
    if by not in post.levels:
        fault = f" is {by!r}, which is no grouping of this fit: it has {listed(post.levels) or 'none'}."
        raise InputError(
            Argument("by"), fault, cure=near_miss(by, post.levels).strip() or "Leave it out to draw the rows."
        )


def _panels(ax: Axes, count: int) -> list[Axes]:
    """Divide the axes into `count` panels side by side, which share its y axis."""
    if count == 1:
        return [ax]
    step = (1 + _PANEL_GAP) / count
    panels = [ax.inset_axes((index * step, 0, step - _PANEL_GAP, 1), sharey=ax) for index in range(count)]
    ax.set(xticks=[], frame_on=False)
    return panels
