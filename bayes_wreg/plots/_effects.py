"""A grouping's effects, level by level."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._view import view
from bayes_wreg.plots._drawing import MOST_POINTS, axes, plain

_MOST_LABELS = 60


def draw_effects(post: Posterior, by: str, ax: Axes | None = None) -> Axes:
    """Draw each level's mean and 95% interval, sorted by the first column.

    Columns differ in their units, so each gets a panel of its own inside `ax`, among its `child_axes`.
    """
    if not isinstance(by, str):
        raise InputError(Argument("by"), f" must be the name of a grouping, not a {type(by).__name__}.")
    if by not in post.levels:
        fault = f" is {by!r}, which is no grouping of this fit: it has {listed(post.levels) or 'none'}."
        raise InputError(
            Argument("by"), fault, cure=near_miss(by, post.levels).strip() or "Leave it out to draw the rows."
        )
    effects, levels, seen = post.effects[by], post.levels[by], view(post)
    names = next(each.names for each in seen.rows("A plot of effects").groupings if each.name == by)
    mean = seen.centre(effects).reshape(len(levels), -1)
    order = np.argsort(mean[:, 0], kind="stable")
    # Beyond what the eye can tell apart, evenly spaced ranks show the same picture. Both extremes are among them.
    ranks = np.unique(np.linspace(0, len(order) - 1, MOST_POINTS).round().astype(int))
    mean, band, labelled = mean[order[ranks]], effects.interval()[order[ranks]], len(levels) <= _MOST_LABELS

    ax = axes(ax, max(2.5, 1.2 + 0.2 * len(levels)) if labelled else 4.5)
    ax.set_ylim(-0.7 - 0.01 * len(levels), 1.01 * len(levels) - 0.3)
    ax.set_ylabel(plain(by) + ("" if labelled else f": {len(levels):,} levels, by rank"))
    if labelled:
        ax.set_yticks(ranks, [plain(levels[level], 30) for level in order], fontsize="small")
    panels = [ax]
    if len(names) > 1:
        step = 1.03 / len(names)
        panels = [ax.inset_axes((at * step, 0, step - 0.03, 1), sharey=ax) for at in range(len(names))]
        ax.set(xticks=[], frame_on=False)
    for column, (panel, name) in enumerate(zip(panels, names, strict=True)):
        panel.axvline(0, color="0.3", linewidth=0.8)
        panel.hlines(ranks, *band[:, column].T, color="C0", linewidth=1.5 if labelled else 0.5, alpha=0.6)
        panel.plot(mean[:, column], ranks, "o", color="C0" if labelled else "k", markersize=4 if labelled else 1)
        panel.set_xlabel(f"effect on {plain(name, 30)}")
        panel.tick_params(labelleft=panel is ax, left=panel is ax)
    ax.set_title("Posterior means and 95% intervals", fontsize="small")
    return ax
