"""All that plots, the command line and the estimator may know of a fit beyond its public members."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.observe import observe_at
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import FitWarning, InputError
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._posterior import Posterior
from bayes_wreg._problem.bind import require_summable
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.goodness import residual_scores
from bayes_wreg._results.invert import Inverted
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.printing.fit import printout_of_fit, unsaid_chi2_warning
from bayes_wreg._results.stated_errors import StatedErrors


class View:
    """A read-only view of a posterior, made by `view`.

    Attributes
    ----------
    design
        The map from inputs to columns, with the names of the inputs and the response.
    linearised
        The parameters of an optimised equation.
    noise_is_learned
        Whether the size of the noise is learned.
    states_noise, has_extra_sd, is_gaussian, has_true_values
        Whether errors were stated, rows scatter beyond them, the noise is Gaussian, and whether a row's true value
        is known and differs from the population's curve.
    allows_outliers
        Whether the noise has heavy tails.
    spread
        What `noise_spread` is called: "sd", unless the noise has heavier tails.
    is_linear
        Whether the curve is the design matrix times `mean_coefficients`, plus any offset.
    """

    def __init__(self, post: Posterior[Any]) -> None:
        fit = post._fit
        problem = fit.problem
        likelihood = problem.likelihood
        self._post = post
        self._fit = fit

        self.design = problem.data.design
        self.linearised = fit.linearised
        self.is_linear = problem.is_linear

        self.noise_is_learned = likelihood.is_learned
        self.spread = likelihood.spread
        self.states_noise = problem.data.noise.argument is not None
        self.has_extra_sd = likelihood.noise._adds_variance
        self.is_gaussian = problem.is_gaussian
        self.allows_outliers = likelihood.allows_outliers

        has_levels = bool(problem.effects)
        self.has_true_values = self.states_noise and (self.is_gaussian if self.has_extra_sd else has_levels)

    def rows(self, what: str) -> Observations:
        """The rows that were fitted. A fit from summaries refuses, in the name of `what`."""
        return self._fit.rows(what)

    def fitted(self, effects: bool = False) -> Distribution:
        """The population's curve at the rows that were fitted, or that with their groups' `effects`."""
        design = self.design if effects else self.design.population
        return Predictive.at(self._fit, replace(self.rows("The fitted values"), design=design))

    @cached_property
    def mean_coefficients(self) -> Array:
        """One for each column of the design matrix, and so also those of the smooths, which `coef` leaves out."""
        return self.centre(Predictive(self._fit) if self.design.smooths else self._post.coef)

    def curve_at_mode(self, X: Any, effects: bool) -> Array:
        """The curve at the hyperparameters' mode: a cheap guide to the shape of `predict`'s mean."""
        query = self._fit.problem.query(observe_at(self.design, X, effects, False))
        return self._fit.central.mean(query) + query.offset

    def sd_at_mode(self, X: Any, effects: bool) -> Array:
        """The sd of `curve_at_mode`."""
        query = self._fit.problem.query(observe_at(self.design, X, effects, False))
        return np.sqrt(self._fit.central.variance(query))

    def stated_errors(self, rows: Array) -> Distribution:
        """The errors of some fitted rows: as stated, times `scale`, and with the noise's tails."""
        return StatedErrors(self._fit, rows)

    def in_new_levels(self, X: Any, noise: dict[str, Any]) -> Distribution:
        """As `predict_observed`, in an unseen level of each grouping."""
        problem = self._fit.problem
        rows = observe_at(self.design, X, True, True, noise, problem.data.noise)
        inputs = problem.mean.in_new_levels(rows) | {term.name: term.in_new_levels(rows) for term in problem.terms}
        query = replace(problem.query(rows), inputs=inputs)
        return Predictive(self._fit, query, rows, True)

    def residual_scores(self) -> Array:
        """The normal score of each row's y given the other rows, under any noise."""
        return residual_scores(self._fit)

    @property
    def is_summable(self) -> bool:
        """Whether further rows may be added as summaries."""
        try:
            require_summable(self._fit.model)
        except InputError:
            return False
        return True

    @property
    def hyper_labels(self) -> dict[str, tuple[Any, ...]]:
        """For each hyperparameter that is a vector, what its entries belong to."""
        parameters = self._fit.problem.parameters
        return {parameter.name: parameter.labels for parameter in parameters if parameter.is_shown and parameter.labels}

    def printed(self, derived: Mapping[str, Distribution]) -> str:
        """The printed fit, with further rows, and without the warnings."""
        return printout_of_fit(self._fit, self._post._parts(), derived, warnings=False).text()

    def chi2_warning(self) -> FitWarning | None:
        """What χ² says against the stated errors, unless the fit has already warned of it."""
        return unsaid_chi2_warning(self._fit)

    def medians(self) -> dict[str, Array]:
        """The hyperparameters' posterior medians, or their optimised values."""
        if self._fit.learned.is_single:
            return self._fit.problem.split(self._fit.learned.centre)
        return {name: value.quantile(0.5) for name, value in self._post.hyper.items()}

    def noise_spread(self) -> Array:
        """Each row's sd, or its scale under heavier tails, at `medians`."""
        likelihood = self._fit.problem.likelihood
        values = self.medians() | ({MEAN: self.fitted(effects=True)._mean} if likelihood.follows_mean else {})
        return np.sqrt(likelihood.of(replace(likelihood.stated, input_errors=None)).variance(values))

    def error_factor(self) -> Array:
        """The factor on each row's stated sd, at `medians`."""
        factor = self._fit.problem.likelihood.factor(self.medians())
        return np.broadcast_to(factor, self._post.n_rows)

    def further_variance(self) -> float | None:
        """What `extra_sd` and the groups add to a row's variance at `medians`, if the same Gaussian serves all rows."""
        problem = self._fit.problem
        stated = problem.data.noise
        if not self.is_gaussian or stated.groups is not None or stated.covariates is not None:
            return None
        medians = self.medians()
        _, extra_sd = problem.likelihood.scaling(medians)
        variance = np.atleast_1d(extra_sd**2 + sum(term.level_variance(medians) for term in problem.terms))
        return float(variance[0]) if np.allclose(variance, variance[0], atol=0) else None

    @staticmethod
    def centre(distribution: Distribution) -> Array:
        """Its mean, also where the tails are too heavy for one to exist."""
        return distribution._mean

    @staticmethod
    def width(distribution: Distribution) -> Array:
        """Its sd, or a finite stand-in where the tails are too heavy for one to exist."""
        return distribution._sd

    @staticmethod
    def notes(inverted: Distribution) -> list[str]:
        """For a result of `invert`: what is amiss with each reading, or an empty text."""
        assert isinstance(inverted, Inverted)
        return inverted._notes


def view(post: Posterior[Any]) -> View:
    """The view of a posterior."""
    return View(post)
