"""Are the error bars believable? χ² = 2F(μ) has N − q degrees of freedom under the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from bayes_wreg._common import Array, frozen
from bayes_wreg._errors import Rows, warn
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo import leave_each_out
from bayes_wreg._results.verdicts import follows_every_row, prior_conflict

FLAGGED = 0.01
"""A χ² in either tail of this size is flagged."""


def residual_scores(fit: Fit) -> Array:
    """The normal score of each row given the others, under any noise."""
    rows, left = fit.rows("z").rows, leave_each_out(fit)
    if (alone := np.isnan(left.z)).any():
        warn("z is NaN for ", Rows(rows[alone]), ": the other rows leave a flat coefficient unidentified.")
    if left.unreliable.any():
        warn("z is only approximate for ", Rows(rows[left.unreliable]), ": leaving it out changes the fit too much.")
    return frozen(left.z)


@dataclass(frozen=True, eq=False, repr=False)
class GoodnessOfFit:
    """The result of `Posterior.goodness_of_fit`.

    Attributes
    ----------
    chi2
        The weighted squared residuals plus the prior's penalty, with the hyperparameters at their mode.
    dof
        The number of rows, less the number of coefficients with a flat prior.
    p_value
        The chance of a larger χ². NaN if the noise was learned, or a learned kernel follows every row, since χ² is
        then near `dof` by construction.
    """

    chi2: float
    dof: int
    p_value: float
    _fit: Fit = field(repr=False)

    @classmethod
    def _of(cls, fit: Fit) -> GoodnessOfFit:
        fit.problem.likelihood.require_gaussian("goodness_of_fit")
        fit.problem.data.verify()
        chi2, dof = fit.central.chi2, fit.problem.dof
        untested = fit.problem.likelihood.is_learned or not dof or follows_every_row(fit)
        return cls(chi2, dof, np.nan if untested else float(chdtrc(dof, chi2)), fit)

    @cached_property
    def z(self) -> Array:
        """Each row's residual from the fit to the other rows, over its sd: standard normal under the model."""
        return residual_scores(self._fit)

    @property
    def _figures(self) -> str:
        figures = f"χ² = {self.chi2:{',.0f' if 1e3 <= self.chi2 < 1e12 else '.4g'}} on {self.dof:,} degrees of freedom"
        if np.isnan(self.p_value):
            return figures
        return f"{figures} (p = {self.p_value:.2g})" if self.p_value > 1e-300 else f"{figures} (p < 1e-300)"

    def _flag(
        self, extra_sd: str = "bw.Noise(extra_sd=bw.Auto())", scale: str = "bw.Noise(scale=bw.Auto())"
    ) -> str | None:
        """What a bad χ² means and how to cure it, with the cures spelled as given; None if it is not bad."""
        if not np.isnan(self.p_value) and (conflict := prior_conflict(self._fit)):
            return f"{self._figures}. {conflict} Check the prior's mean and units, or widen it."
        if self.p_value < FLAGGED:
            return (
                f"{self._figures}: the data scatter more than their errors allow, or conflict with the model or its "
                f"prior, so these sds are too small. Learn extra scatter with {extra_sd}, or a factor with {scale}."
            )
        if self.p_value > 1 - FLAGGED:
            return (
                f"{self._figures}: the data scatter less than stated, so the errors or the prior may be too wide. "
                f"Learn a factor on the errors with {scale}."
            )
        return None

    def __repr__(self) -> str:
        if self._fit.problem.likelihood.is_learned:
            return (
                f"{self._figures}. The noise was learned from these residuals, so χ² cannot test its size and there is "
                "no p-value. z can still show outliers, trends, and groups whose scatter differs."
            )
        if not self.dof:
            return f"{self._figures}: there are no spare rows to test the errors with."
        if np.isnan(self.p_value):
            return f"{self._figures}. The learned kernel follows every row, so nothing is left to test the errors with."
        return self._flag() or f"{self._figures}: the scatter is consistent with the stated errors."
