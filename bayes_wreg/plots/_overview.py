"""The one figure that shows most of a fit, for the command line, which has no options to choose another."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from bayes_wreg._posterior import Posterior
from bayes_wreg.plots._drawing import WIDTH
from bayes_wreg.plots._fit import fit
from bayes_wreg.plots._inputs import Inputs
from bayes_wreg.plots._panels import height_for
from bayes_wreg.plots._split import Split


def overview(post: Posterior[Any]) -> Figure:
    """Each level's rows and curve above its residuals, with the prediction interval if the noise was learned.

    With two categories, such as drugs in several runs, the second has a panel for each level.
    """
    inputs = Inputs(post, "--plot")
    second = Split.of(inputs, inputs.axis(None), inputs.varying).shapes
    by = second.name if second is not None and second.name in inputs.names else None
    n_panels = len(second) if second is not None and by else 1

    figure = Figure(figsize=(WIDTH, height_for(n_panels, strips=True)), layout="constrained")
    fit(post, ax=figure.subplots(), by=by, observed=inputs.view.noise_is_learned, residuals=True)
    return figure
