"""Matplotlib pictures of a fit, of its residuals, of a meta-analysis and of a check. Each returns its axes."""

from bayes_wreg.plots._check import check
from bayes_wreg.plots._fit import fit
from bayes_wreg.plots._residuals import residuals
from bayes_wreg.plots._studies import forest, funnel

__all__ = ["check", "fit", "forest", "funnel", "residuals"]
