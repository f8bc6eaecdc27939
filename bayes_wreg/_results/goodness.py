"""Are the error bars believable? χ² = 2F(μ) has N − q degrees of freedom under the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from bayes_wreg._common import EPS, Array, for_stdout, frozen
from bayes_wreg._data.noise import EXTRA_SD, SCALE
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import FitWarning, Piece, Rows, warn
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.conflicts import prior_conflict
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo import leave_each_out
from bayes_wreg._results.model_checks import follows_every_row
from bayes_wreg._results.sampled_chi2 import sampled_chi2
from bayes_wreg._results.studentized import with_extremes_refitted

FLAGGED = 0.01
"""A χ² in either tail of this size is flagged."""
_TESTS_ERRORS = ContextVar("tests_errors", default=True)
_MANY_ROWS = 10_000
"""From here on, a further pass over the rows for their residuals would be a fair share of a fit's time."""


def residual_scores(fit: Fit) -> Array:
    """The normal score of each row given the others, under any noise."""
    rows = fit.rows("z").rows
    left_out = leave_each_out(fit)
    if left_out.is_alone.any():
        warn("z is NaN for ", Rows(rows[left_out.is_alone]), ": the other rows leave a flat coefficient unidentified.")
    if left_out.unreliable.any():
        warn("z is NaN for ", Rows(rows[left_out.unreliable]), ": leaving it out changes the fit too much to follow.")
    return frozen(with_extremes_refitted(fit, left_out.z))


def _has_an_effect_for_every_row(fit: Fit) -> bool:
    """Whether effects with a learned sd can fit each row exactly, and so are extra scatter by another name."""
    problem = fit.problem
    prior = problem.coefficients
    n_rows = problem.data.n_rows
    if prior.learned and np.count_nonzero(prior.flat) + sum(len(term.columns) for term in prior.learned) >= n_rows:
        return True
    if not isinstance(problem.data, Observations):
        return False
    return any(
        np.bincount(grouping.codes).max() <= len(grouping.names)
        for grouping in problem.data.groupings
        if f"group_sd.{grouping.name}" in problem.entries
    )


def _why_untested(fit: Fit, dof: int) -> str | None:
    """Why χ² has no p-value, if it has none. Whatever is learned from the residuals brings χ² near its dof."""
    if fit.problem.likelihood.is_learned:
        return (
            "The noise was learned from these residuals, so χ² cannot test its size and there is no p-value. z can "
            "still show outliers, trends, and groups whose scatter differs."
        )
    if dof <= 0:
        return "There are no spare rows to test the errors with."
    if _has_an_effect_for_every_row(fit):
        return (
            "Each row has an effect of its own, whose sd was learned from these residuals, so χ² cannot test the "
            "stated errors and there is no p-value."
        )
    if follows_every_row(fit):
        return "The learned kernel follows every row, so nothing is left to test the errors with."
    return None


def _surely_fits(fit: Fit) -> bool:
    """Whether the Gram matrix alone shows that χ² is not too large, whatever its rounding."""
    prior = fit.problem.coefficients
    if fit.problem.data.n_rows < _MANY_ROWS or not fit.problem.is_linear or fit.problem.parameters:
        return False
    if fit.solver.form != "primal" or (gram := fit.central.gram) is None:
        return False
    mean = fit.central.mean(COEFFICIENTS)
    residual = np.r_[-mean, 1.0]
    rounding = 100 * EPS * (np.abs(residual) @ np.sqrt(gram.diagonal())) ** 2
    largest = residual @ gram @ residual + rounding + np.sum(prior.fixed.root(mean - prior.mean) ** 2)
    return bool(chdtrc(fit.problem.dof, largest) > FLAGGED)


@contextmanager
def testing_errors(are_stated: bool) -> Iterator[None]:
    """For a front end that passes an sd of 1 in place of errors that were not stated. χ² then says nothing of them."""
    token = _TESTS_ERRORS.set(are_stated)
    try:
        yield
    finally:
        _TESTS_ERRORS.reset(token)


def warn_of_misfit(fit: Fit) -> None:
    """Of rows that scatter more than their stated errors allow, which makes every sd too small."""
    if not _TESTS_ERRORS.get() or fit.problem.likelihood.is_learned:
        return
    if fit.problem.is_gaussian and (_surely_fits(fit) or not chdtrc(fit.problem.dof, fit.central.chi2) < FLAGGED):
        return
    goodness = GoodnessOfFit._of(fit)
    warning = goodness._warning() if goodness.p_value < FLAGGED else None
    if warning is not None:
        warn(*warning._fault, cure=warning._cure)


@dataclass(frozen=True, eq=False, repr=False)
class GoodnessOfFit:
    """The result of `Posterior.goodness_of_fit`.

    Attributes
    ----------
    chi2
        The weighted squared residuals plus the prior's penalty, with the hyperparameters at their mode. With limits,
        Student-t noise or errors in x, it comes from the residuals' normal scores over the draws.
    dof
        The number of rows, less the number of coefficients with a flat prior. Over draws, it is an effective
        number, in which a limit counts only as far as the curve comes near it.
    p_value
        The chance of a larger χ². It is NaN where χ² is near `dof` by construction: if the noise was learned, or an
        sd for effects of which each row has its own, or a kernel that follows every row.
    """

    chi2: float
    dof: int
    p_value: float
    _fit: Fit = field(repr=False)
    _is_due_to_outliers: bool = False

    @classmethod
    def _of(cls, fit: Fit) -> GoodnessOfFit:
        problem = fit.problem
        problem.data.verify()
        is_due_to_outliers = False
        if problem.is_gaussian:
            chi2 = fit.central.chi2
            dof = problem.dof
        else:
            sampled = sampled_chi2(fit)
            chi2 = sampled.chi2
            dof = sampled.dof
            is_due_to_outliers = problem.likelihood.allows_outliers and not sampled.is_bulk_too_wide(FLAGGED)
        return cls(chi2, dof, np.nan if _why_untested(fit, dof) else float(chdtrc(dof, chi2)), fit, is_due_to_outliers)

    @cached_property
    @shows_progress("Scoring the residuals")
    def z(self) -> Array:
        """Each row's residual from the fit to the other rows, over its sd: standard normal under the model.

        Where variances were optimised, the few most extreme rows have them optimised again without the row, as in R's
        `rstudent`. A gross outlier would otherwise hide in the scatter that it causes.
        """
        return residual_scores(self._fit)

    @property
    def _figures(self) -> str:
        figures = f"χ² = {self.chi2:{',.0f' if 1e3 <= self.chi2 < 1e12 else '.4g'}} on {self.dof:,} degrees of freedom"
        if np.isnan(self.p_value):
            return figures
        if self.p_value > 0.99:
            return f"{figures} (p > 0.99)"
        return f"{figures} (p = {self.p_value:.2g})" if self.p_value > 1e-300 else f"{figures} (p < 1e-300)"

    def _warning(self) -> FitWarning | None:
        """What a bad χ² means and how to cure it; None if it is not bad."""
        cure: tuple[Piece, ...]
        if not np.isnan(self.p_value) and (conflict := prior_conflict(self._fit)):
            return FitWarning(f"{self._figures}. {conflict}", cure="Check the prior's mean and units, or widen it.")
        if self.p_value < FLAGGED and not self._is_due_to_outliers:
            fault = (
                "the data scatter more than their errors allow, or conflict with the model or its prior, so these sds "
                "are too small."
            )
            cure = ("Learn extra scatter with ", EXTRA_SD, ", or a factor with ", SCALE, ".")
        elif self.p_value > 1 - FLAGGED:
            fault = "the data scatter less than stated, so the errors or the prior may be too wide."
            cure = ("Learn a factor on the errors with ", SCALE, ".")
        else:
            return None
        return FitWarning(f"{self._figures}: {fault}", cure=cure)

    @shows_progress("Testing the fit")
    def __repr__(self) -> str:
        return for_stdout(self._text())

    def _text(self) -> str:
        if np.isnan(self.p_value):
            return f"{self._figures}. {_why_untested(self._fit, self.dof)}"
        if warning := self._warning():
            return str(warning)
        if self.p_value < FLAGGED:
            return f"{self._figures}: some rows lie further out than even these tails allow. row_weight shows which."
        has_learned_sd = any(not parameter.in_mean for parameter in self._fit.problem.parameters)
        left = " that the learned terms leave" if has_learned_sd else ""
        return f"{self._figures}: the scatter{left} is consistent with the stated errors."
