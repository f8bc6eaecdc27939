"""Curves with their bands, or in the slots of a category, estimates with their intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._common import Array
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._curves import Curve
from bayes_wreg.plots._drawing import once

_FEW_CURVES = 3
"""Where more curves than this share the axes, their lines and bands grow fainter."""


def _strength(n_curves: int) -> float:
    """From 1 for a few curves down to 0.4 for many."""
    return float(np.clip(np.sqrt(_FEW_CURVES / n_curves), 0.4, 1))


def _shade(alpha: float, n_curves: int) -> float:
    """The opacity of a band. Many bands are together no darker than a few."""
    return alpha * float(np.clip(_FEW_CURVES / n_curves, 0.15, 1))


def draw_curve(ax: Axes, axis: Axis, curve: Curve, colour: Any, labels: tuple[str, str], n_curves: int = 1) -> None:
    """Draw a mean and its band, which have these `labels`, as one of `n_curves` on the axes."""
    mean_label, band_label = (once(ax, label) for label in labels)
    strength = _strength(n_curves)
    x = curve.position
    if axis.categories is None:
        line: dict[str, Any] = {"linestyle": curve.subset.line, "linewidth": 1.6 * strength}
        ax.plot(x, curve.mean, color=colour, label=mean_label, zorder=2.6, **line)
        ax.fill_between(
            x, *curve.band.T, color=colour, alpha=_shade(0.22, n_curves), linewidth=0, label=band_label, zorder=2
        )
    else:
        width = min(6.0, 100 / (len(axis.categories) * n_curves))
        ax.plot(x, curve.mean, "D", color=colour, markersize=max(width, 2), label=mean_label, zorder=2.6)
        ax.vlines(x, *curve.band.T, color=colour, alpha=0.35, linewidth=width, label=band_label, zorder=2)


def draw_outer_band(ax: Axes, axis: Axis, x: Array, band: Array, look: dict[str, Any], n_curves: int) -> None:
    """Draw a prediction interval, with the color, linestyle and label in `look`."""
    is_crowded = n_curves > _FEW_CURVES  # Dashes would then be taken for the curves' own lines.
    label = once(ax, look["label"])
    style: dict[str, Any] = {"color": look["color"], "linewidth": 0.8, "zorder": 1.5}
    if axis.categories is None:
        style |= {"linewidth": 0.3, "alpha": 0.5} if is_crowded else {"linestyle": look["linestyle"]}
        ax.plot(x, band, label=[label, ""], **style)
        ax.fill_between(x, *band.T, color=look["color"], alpha=_shade(0.06, n_curves), linewidth=0, zorder=0.4)
    else:
        ax.vlines(x, *band.T, label=label, **style)
