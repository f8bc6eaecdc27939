"""Matplotlib figures of a fit, its components and its residuals, of a meta-analysis, and of a check.

Each returns its axes. Where there are several panels that is the first, whose `figure` holds them all.

Each colour has its own marker or line, so a plot can be read in grey.

Names and labels from your table are shown as written, dollar signs and leading underscores included. Very long ones
are cut short. All but `check` need the rows, so they raise `InputError` on a fit from summaries or from Dask; draw
`post.predict(grid)` yourself there.

Above 2,000 rows, `fit` and `residuals` shade the density of all the rows on a logarithmic scale, so that a single
stray row still shows. In each of 30 bins, or for each level, `fit` marks the precision-weighted mean, and `residuals`
the mean ± sd.
"""

from bayes_wreg.plots._check import check
from bayes_wreg.plots._components import components
from bayes_wreg.plots._fit import fit
from bayes_wreg.plots._forest import forest
from bayes_wreg.plots._funnel import funnel
from bayes_wreg.plots._residuals import residuals

__all__ = ["check", "components", "fit", "forest", "funnel", "residuals"]
