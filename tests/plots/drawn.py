"""What a figure shows, read back from its artists."""

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection


def curves(ax):
    """The x and y of each line that joins several points, in the order drawn."""
    lines = [line for line in ax.lines if line.get_linestyle() != "None" and len(line.get_xdata()) > 2]
    return [line.get_xydata().T for line in lines]


def bands(ax):
    """The lower and upper edge (M, 2) of each shaded band, from left to right."""
    outlines = [shade.get_paths()[0].vertices for shade in ax.collections if isinstance(shade, PolyCollection)]
    return [pd.DataFrame(outline).groupby(0)[1].agg(["min", "max"]).to_numpy() for outline in outlines]


def points(ax):
    """The x and y of each set of rows."""
    return [container[0].get_xydata().T for container in ax.containers]


def legend(ax):
    """The entries of the axes' legend, or else of their figure's, as they read."""
    box = ax.get_legend() or ax.figure.legends[0]
    return [as_read(text.get_text()) for text in box.get_texts()]


def as_read(text):
    return text.replace("\\$", "$").replace("\N{ZERO WIDTH SPACE}", "")


def covers_data(ax):
    """Whether the legend lies over any point or curve of any panel."""
    ax.figure.draw_without_rendering()
    box = (ax.get_legend() or ax.figure.legends[0]).get_window_extent()
    lines = [line for panel in ax.figure.axes for line in panel.lines if len(line.get_xdata())]
    return box.count_contains(np.vstack([line.get_transform().transform(line.get_xydata()) for line in lines])) > 0
