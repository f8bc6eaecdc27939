"""All that plots, the command line and the estimator may know of a fit beyond its public members."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import names_in
from bayes_wreg._data.observe import observe_at
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import FitWarning, InputError, quietly
from bayes_wreg._fitting import refit
from bayes_wreg._infer import Options
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._posterior import Posterior, sound_posterior
from bayes_wreg._problem.bind import require_summable
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._problem.reml import with_flat_priors
from bayes_wreg._results.components import components
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.goodness import residual_scores
from bayes_wreg._results.invert import Inverted
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.printing.fit import printout_of_fit, unsaid_chi2_warning
from bayes_wreg._results.stated_errors import StatedErrors
from bayes_wreg._terms.loadings import Loadings
from bayes_wreg.kernels import _as_kernel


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
    is_linear
        Whether the curve is the design matrix times the coefficients, plus any offset.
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

    def mean(self, curve: Distribution) -> Array:
        """The `centre` of a prediction, without the cost of any variance."""
        query = _query_of(curve)
        if self.is_linear and not query.inputs and not self._fit.learned.is_single:
            return query.matrix(0) @ self._mean_coefficients + query.offset
        return self._fit.mean(query)

    @cached_property
    def _mean_coefficients(self) -> Array:
        """One for each column of the design matrix, and so also those of the smooths, which `coef` leaves out."""
        return self.centre(Predictive(self._fit) if self.design.smooths else self._post.coef)

    def mean_at_mode(self, curve: Distribution) -> Array:
        """A prediction at the hyperparameters' mode: a cheap guide to the shape of its mean."""
        return self._fit.central.mean(_query_of(curve)) + _query_of(curve).offset

    def sd_at_mode(self, curve: Distribution) -> Array:
        """The sd of `mean_at_mode`."""
        return np.sqrt(self._fit.central.variance(_query_of(curve)))

    @staticmethod
    def share_moments(curve: Distribution, measurements: Distribution) -> None:
        """Spare new measurements the solves that have been made for the curve at the same rows."""
        assert isinstance(curve, Predictive) and isinstance(measurements, Predictive)
        measurements._reuse_moments_of(curve)

    def components(self, X: Any) -> dict[str, Distribution]:
        """As `Posterior.components`, where the rows may also be in levels that the fit never saw."""
        return components(self._fit, observe_at(self.design, X, True, True))

    def has_parameters(self, component: str) -> bool:
        """Whether a summand of an equation holds a learned parameter, and so is not linear in the coefficients."""
        design: Any = self.design
        if design.has_fixed_columns:
            return False
        return any(name in design.learned for part in design.components[component] for name in names_in(part))

    def sum_of(self, parts: list[Distribution]) -> Distribution:
        """The sum of some components of the mean at the same rows, none of which `has_parameters`."""
        fit = self._fit
        values = fit.problem.split(fit.learned.centre)
        n_coefs = len(fit.problem.coefficients.mean)
        X = np.sum([fit.problem.mean.query_columns(_query_of(part), values, n_coefs) for part in parts], axis=0)
        offset = sum(map(self.mean_at_mode, parts)) - X @ fit.central.mean(COEFFICIENTS)[:n_coefs]
        return Predictive(fit, Query(np.pad(X, ((0, 0), (0, len(fit.linearised)))), {}, offset))

    def level_sd_at_mode(self, curve: Distribution) -> float:
        """The sd of the average of a prediction's values, at the hyperparameters' mode."""
        return float(np.sqrt(max(self._fit.central.covariance(_query_of(curve)).mean(), 0)))

    def interval_about_level(self, curve: Distribution, prob: float) -> Array:
        """(M, 2): the interval of each of a prediction's values less their average."""
        fit = self._fit
        means, variances = np.empty((2, len(fit.active), curve._size))
        for position, mean, covariance in fit.covariances(_query_of(curve)):
            means[position] = mean - mean.mean()
            variances[position] = covariance.diagonal() - 2 * covariance.mean(axis=0) + covariance.mean()
        tails = np.tile([(1 - prob) / 2, (1 + prob) / 2], (curve._size, 1))
        return fit.marginals(fit.weights, means, variances.clip(0)).quantile(tails)

    @property
    def kernel_kinds(self) -> dict[str, str]:
        """The kind of each summand of the kernel, such as "RBF", under its name in `components`."""
        if not self._fit.model._has_kernel:
            return {}
        kernel = _as_kernel(self._fit.model.kernel)
        names = iter(kernel._leaf_names())
        summands = [summand._leaves() for summand in kernel._summands()]
        return {
            " * ".join(next(names) for _ in leaves): " * ".join(type(leaf).__name__.lstrip("_") for leaf in leaves)
            for leaves in summands
        }

    def fitted_in(self, groupings: Collection[str]) -> Distribution:
        """As `fitted`, with the effects of only these group terms' groupings."""
        rows = self.rows("The fitted values")
        query = self._fit.problem.query(replace(rows, design=self.design.population))
        inputs = dict(query.inputs)
        for name, loadings in self._fit.problem.query(rows).inputs.items():
            if isinstance(loadings, Loadings):
                inputs[name] = replace(loadings, parts={grouping: loadings.parts[grouping] for grouping in groupings})
        return Predictive(self._fit, replace(query, inputs=inputs))

    def refitted(self, rows: Array) -> Posterior[Any]:
        """The fit of the same model to only some of the rows, by the same method and with a fixed seed."""
        options = Options("auto", "optimize" if self._fit.learned.method == "optimize" else "auto", 0, 1000, 4, None)
        with quietly() as notices:  # A warning would be about a fit that the user never sees.
            fit = refit(
                replace(self._fit, as_written=None, saw_data=False), self.rows("A refit").take(rows), options, notices
            )
            return sound_posterior(fit.model, fit)

    def pooling_weights(self) -> Array | None:
        """Each row's share in the mean of all: the row sums of C⁻¹ at `medians`. None beside pooled unknowns."""
        problem = self._fit.problem
        if problem.pools:
            return None
        data = self.rows("The weights")
        values = self._values_at_medians()
        root_weight = np.sqrt(self._post.row_weight)
        noise = data.noise.covariance.dense(*problem.likelihood.scaling(values)) / np.outer(root_weight, root_weight)
        weights = np.linalg.solve(
            noise + sum(term.covariance(values, data) for term in problem.terms), np.ones(len(noise))
        )
        return weights / weights.sum()

    @cached_property
    def is_classical(self) -> bool:
        """Whether values were optimised under priors that REML accepts, so that intervals are confidence intervals."""
        if self._fit.learned.method != "optimize":
            return False
        try:
            with_flat_priors(self._fit.model)
        except InputError:
            return False
        return True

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
        return np.sqrt(likelihood.of(replace(likelihood.stated, input_errors=None)).variance(self._values_at_medians()))

    def _values_at_medians(self) -> dict[str, Array]:
        """`medians`, and the fitted values if the noise follows them."""
        follows_mean = self._fit.problem.likelihood.follows_mean
        return self.medians() | ({MEAN: self.fitted(effects=True)._mean} if follows_mean else {})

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
    def notes(inverted: Distribution) -> list[str]:
        """For a result of `invert`: what is amiss with each reading, or an empty text."""
        assert isinstance(inverted, Inverted)
        return inverted._notes


def _query_of(curve: Distribution) -> Query:
    assert isinstance(curve, Predictive)
    return curve._query


def view(post: Posterior[Any]) -> View:
    """The view of a posterior."""
    return View(post)
