"""The caterpillar plot of a grouping's random effects, level by level."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._data.groupings import label_text
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._drawing import COLOURS, MOST_POINTS, axes, axes_for_lines, font_for_lines, plain
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._transformed import Transformed

_MOST_LABELS = 80
_PANEL_GAP = 0.03
"""The gap between panels, as a share of the width of the axes."""


def draw_effects(inputs: Inputs, by: str, ax: Axes | None, transform: Any) -> Axes:
    """Draw each level's mean and 95% interval, sorted by the first column.

    Columns differ in their units, so each gets a panel of its own inside `ax`, among its `child_axes`.
    """
    post = inputs.post
    _require_grouping(post, by)
    effects = post.effects[by]
    levels = post.levels[by]
    names = inputs.data.effect_names[by]

    interval = effects.interval()
    mean = inputs.view.centre(effects).reshape(len(levels), -1)
    order = np.argsort(mean[:, 0], kind="stable")
    # Beyond what the eye can tell apart, evenly spaced ranks show the same picture. Both extremes are among them.
    ranks = np.unique(np.linspace(0, len(order) - 1, MOST_POINTS).round().astype(int))
    figures = np.concatenate([mean[..., None], interval], axis=-1)[order[ranks]]
    transformed = Transformed.of(transform, figures)
    figures = transformed.figures(figures)

    is_labelled = len(levels) <= _MOST_LABELS
    ax = axes_for_lines(ax, len(levels)) if is_labelled else axes(ax)
    ax.set_ylim(-0.7 - 0.01 * len(levels), 1.01 * len(levels) - 0.3)
    if is_labelled:
        ax.set_ylabel(plain(by))
        labels = [plain(label_text(levels[level]), 30) for level in order]
        ax.set_yticks(ranks, labels, fontsize=font_for_lines(ax, len(levels)))
    else:
        ax.set_ylabel(f"{plain(by)}: {len(levels):,} levels, by rank")

    for column, (panel, name) in enumerate(zip(_panels(ax, len(names)), names, strict=True)):
        centre, low, high = figures[:, column].T
        panel.hlines(ranks, low, high, color=COLOURS[0], linewidth=1.5 if is_labelled else 0.5, alpha=0.6)
        panel.plot(centre, ranks, "o", color=COLOURS[0] if is_labelled else "k", markersize=4 if is_labelled else 1)
        transformed.set_up(panel)
        panel.set_xlabel(f"{transformed.title(f'effect on {name}')}\n({inputs.interval_name()})")
        panel.tick_params(labelleft=panel is ax, left=panel is ax)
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
