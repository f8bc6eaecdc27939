"""A scikit-learn estimator."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._model import Model
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import is_learned
from bayes_wreg._posterior import Posterior
from bayes_wreg.basis import _WithIntercept

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'bayes_wreg.sklearn needs scikit-learn 1.6 or later. In the project\'s folder, run: pip install ".[sklearn]"'
    ) from error

__all__ = ["BayesianWeightedRegressor"]


class BayesianWeightedRegressor(RegressorMixin, BaseEstimator):
    """Bayesian linear regression in which `sample_weight` is each row's noise precision, 1/sd².

    With `prior_precision=a` and the default noise, the mean equals `Ridge(alpha=a)` under the same `sample_weight`.

    Args:
        prior_precision: Of the coefficients: a number, a vector or matrix over the features, a dict by feature name,
            or a prior object, which learns one value for all. The intercept's prior is flat.
        fit_intercept: Whether to add an intercept.
        noise: A `bw.Noise`, saying how the sds 1/√sample_weight become variances.
        random_state: A seed, for models that need draws.

    Attributes:
        coef_: (n_features,) posterior means.
        intercept_: Its posterior mean, or 0.0.
        posterior_: The `Posterior`. Its features are x0, x1, … unless X names them.
    """

    posterior_: Posterior

    def __init__(
        self,
        prior_precision: Any = 1.0,
        *,
        fit_intercept: bool = True,
        noise: Noise | None = None,
        random_state: Any = None,
    ) -> None:
        self.prior_precision = prior_precision
        self.fit_intercept = fit_intercept
        self.noise = noise
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit X (n_samples, n_features) and y (n_samples,). Without `sample_weight`, every precision is 1."""
        if self.__sklearn_is_fitted__():
            del self.posterior_  # If this fit fails, the old one no longer matches the features.
        data, precision = self._rows(X, y, sample_weight, reset=True)
        posterior = self._model().fit(*data, noise_precision=precision, rng=self._rng())
        return self._keep(posterior, weighted=sample_weight is not None)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those already seen. The priors stay those of the first call.

        Only a summary of the rows is kept, unless the noise needs them: a learned `extra_sd`, or `dof`.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        data, precision = self._rows(X, y, sample_weight, reset=False)
        model = self.posterior_.model
        try:
            model._require_summable()
        except InputError:
            posterior = self.posterior_.update(*data, noise_precision=precision, rng=self._rng())
        else:
            posterior = self.posterior_.update(model.summarize(*data, noise_precision=precision), rng=self._rng())
        return self._keep(posterior, weighted=self._weighted and sample_weight is not None)

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The curve's mean and, if asked, its sd: the intercept's uncertainty included, measurement noise not."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        noise = self.posterior_.model._noise
        if return_std and not (self._weighted or is_learned(noise.scale) or is_learned(noise.extra_sd)):
            raise InputError(
                "return_std needs the size of the noise, and the fit only assumed an sd of 1. Fit every row with "
                "sample_weight=1 / sd**2, or learn it with noise=bw.Noise(scale=bw.Auto())."
            )
        curve = self.posterior_.predict(X)
        return (np.array(curve.mean), np.array(curve.sd)) if return_std else np.array(curve.mean)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _rows(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> tuple[tuple[Any, Array], Array]:
        """(X, y) and the precisions. X keeps its feature names, unless one of them is the intercept's."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, reset=reset)
        precision = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        names = list(getattr(self, "feature_names_in_", ()))
        return (pd.DataFrame(X, columns=names, copy=False) if names and "Intercept" not in names else X, y), precision

    def _model(self) -> Model:
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise InputError(f"fit_intercept must be True or False, not {self.fit_intercept!r}.")
        prior = Model(prior_precision=self.prior_precision).prior_precision
        if isinstance(prior, float):
            # As a vector it is taken as meant: a search over strong penalties does not warn at each.
            prior = np.full(self.n_features_in_, prior)
        if isinstance(prior, np.ndarray):
            if len(prior) != self.n_features_in_:
                raise InputError(
                    f"prior_precision is for {len(prior)} coefficients, but X has {self.n_features_in_} features. "
                    "Give an entry for each feature, and none for the intercept."
                )
            prior = np.pad(prior, (int(self.fit_intercept), 0))
        return Model(basis=_WithIntercept() if self.fit_intercept else None, prior_precision=prior, noise=self.noise)

    def _rng(self) -> Any:
        state = self.random_state
        return state.randint(2**31) if isinstance(state, np.random.RandomState) else state

    def _keep(self, posterior: Posterior, weighted: bool) -> Self:
        mean = np.array(posterior.coef.mean)
        self.posterior_, self._weighted = posterior, weighted
        self.coef_ = mean[-self.n_features_in_ :]
        self.intercept_ = float(mean[0]) if len(mean) > len(self.coef_) else 0.0
        return self
