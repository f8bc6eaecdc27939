"""All that plots, the command line and the estimator may know of a fit beyond its public members."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._parts.bind import require_summable
from bayes_wreg._posterior import Posterior
from bayes_wreg._results import report
from bayes_wreg._results.distribution import Distribution


class View:
    """Made by `view`.

    Attributes
    ----------
    design
        The map from inputs to columns, with the names of the inputs and the response.
    heading
        One line that says what was fitted, and how.
    noise_is_learned
        Whether the size of the noise is.
    spread
        What `noise_spread` is called: "sd", unless the noise has heavier tails.
    is_linear
        Whether the curve is the design matrix times `coef`, plus any offset.
    """

    def __init__(self, post: Posterior[Any]) -> None:
        self._post, self._fit = post, post._fit
        problem = self._fit.problem
        self.design, self.heading, self.is_linear = problem.data.design, report.heading(self._fit), not problem.terms
        self.noise_is_learned, self.spread = problem.likelihood.is_learned, problem.likelihood.spread

    def rows(self, what: str) -> Observations:
        """The rows that were fitted. A fit from summaries refuses, in the name of `what`."""
        return self._fit.rows(what)

    def require_gaussian(self, what: str) -> None:
        """Refuse, in the name of `what`, a fit whose noise is not Gaussian."""
        self._fit.problem.likelihood.require_gaussian(what)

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
        return {each.name: each.labels for each in self._fit.problem.parameters if each.labels is not None}

    def noise_spread(self) -> Array:
        """Each row's, with the hyperparameters at their posterior medians."""
        problem, learned = self._fit.problem, self._fit.learned
        if learned.is_single:
            return np.sqrt(problem.likelihood.variance(problem.split(learned.centre)))
        with quietly():
            medians = {name: value.interval(1e-6).mean(axis=-1) for name, value in self._post.hyper.items()}
        return np.sqrt(problem.likelihood.variance(medians))

    @staticmethod
    def centre(distribution: Distribution) -> Array:
        """Its mean, also where the tails are too heavy for one to exist."""
        return distribution._mean


def view(post: Posterior[Any]) -> View:
    """The view of a posterior."""
    return View(post)
