"""A scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_wreg._common import Array, Seed
from bayes_wreg._errors import Argument, InputError, Rows
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._priors.families import Prior
from bayes_wreg._results.goodness import testing_errors
from bayes_wreg._view import view
from bayes_wreg.basis import _WithIntercept

try:
    from sklearn.base import BaseEstimator, RegressorMixin, clone
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'bayes_wreg.sklearn needs scikit-learn 1.6 or later. In the project\'s folder, run: pip install ".[sklearn]"'
    ) from error

__all__ = ["BayesianWeightedRegressor"]

_WEIGHT = Argument("sample_weight")


class _Batch(NamedTuple):
    """Rows that scikit-learn has validated, with each one's noise precision."""

    X: Any
    y: Array
    precision: Array


class BayesianWeightedRegressor(RegressorMixin, BaseEstimator):
    """Bayesian linear regression in which `sample_weight` is each row's noise precision, 1/sd².

    With `prior_precision=a` and the default noise, the mean equals `Ridge(alpha=a)` under the same `sample_weight`.

    Parameters
    ----------
    prior_precision : float, array_like, dict, prior or None, default 1.0
        Of the coefficients: a number, a vector or matrix over the features, a dict by feature name, or a prior object,
        which learns one value for all. The intercept's prior is flat.
    fit_intercept : bool, default True
        Whether to add an intercept.
    noise : Noise, optional
        How the sds 1/√sample_weight become variances.
    random_state : int, Generator or RandomState, optional
        A seed, for models that need draws.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The posterior means.
    intercept_ : float
        Its posterior mean, or 0.0.
    posterior_ : Posterior
        The whole fit. Its features are x0, x1, … unless X names them.

    Notes
    -----
    X must be dense. Each feature is a term of a formula, which costs seconds once there are thousands: fit such a
    matrix with `bw.Model().fit(X, y, ...)`.

    The estimator passes scikit-learn's estimator checks. With learned noise one fails by design, that a weight of 2
    equals a repeated row: two rows say more about the noise than one precise row does.

    In a pipeline or a search, turn on metadata routing and call ``set_fit_request(sample_weight=True)`` and
    ``set_score_request(sample_weight=True)``. Scoring a pipeline with routed weights needs scikit-learn 1.8.

    Examples
    --------
    >>> X, y, sd = np.arange(5.0)[:, None], [1, 3, 2, 6, 7], np.ones(5)
    >>> fitted = bw.sklearn.BayesianWeightedRegressor(0.0).fit(X, y, sample_weight=1 / sd**2)
    >>> np.round(fitted.predict([[2.0]], return_std=True), 3).ravel()
    array([3.8  , 0.447])
    """

    posterior_: Posterior

    def __init__(
        self,
        prior_precision: ArrayLike | Prior | Mapping[str, float | Prior] | None = 1.0,
        *,
        fit_intercept: bool = True,
        noise: Noise | None = None,
        random_state: Seed | np.random.RandomState = None,
    ) -> None:
        self.prior_precision = prior_precision
        self.fit_intercept = fit_intercept
        self.noise = noise
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit these rows, and forget any earlier ones.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)
        sample_weight : float or array_like of shape (n_samples,), optional
            Each row's 1/sd², in the units of y. The default is 1, and a row with 0 counts for nothing.

        Returns
        -------
        self
        """
        if self.__sklearn_is_fitted__():
            del self.posterior_  # If this fit fails, the old one no longer matches the features.
        batch = self._validated(X, y, sample_weight, reset=True)
        if not batch.precision.any():
            raise InputError(_WEIGHT, " is zero in every row.", cure="Give at least one row a positive weight.")

        weighted = sample_weight is not None
        with testing_errors(weighted):  # Unit weights are no claim about the noise, so they are not tested against it.
            posterior = self._model().fit(batch.X, batch.y, noise_precision=batch.precision, rng=self._rng())
        return self._keep(posterior, weighted)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add rows to those already seen.

        Only a summary of the rows is kept, unless the noise needs them: a learned `extra_sd`, or `dof`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. A batch whose weights are all zero changes nothing.

        Returns
        -------
        self

        Notes
        -----
        The first batch must be enough for a fit on its own. `Auto()` is sized as in `Posterior.update`.
        """
        is_first = not self.__sklearn_is_fitted__()
        # Validating a first batch records its features. A copy does that, in case the batch must change nothing.
        validator = clone(self) if is_first else self
        batch = validator._validated(X, y, sample_weight, reset=is_first)
        if not batch.precision.any():
            return self
        if is_first:
            return self.fit(X, y, sample_weight)

        old = self.posterior_
        weighted = self._weighted and sample_weight is not None
        with testing_errors(weighted):
            if view(old).is_summable:
                stats = old.model.summarize(batch.X, batch.y, noise_precision=batch.precision)
                posterior = old.update(stats, rng=self._rng())
            else:
                posterior = old.update(batch.X, batch.y, noise_precision=batch.precision, rng=self._rng())
        return self._keep(posterior, weighted)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The curve at new inputs.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
        return_std : bool, default False
            Whether to give the curve's sd too: the intercept's uncertainty included, measurement noise not.

        Returns
        -------
        mean, or (mean, sd) : ndarray of shape (n_samples,)

        Raises
        ------
        InputError
            If `return_std` is asked of a fit whose noise was neither stated nor learned.
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        if return_std and not (self._weighted or view(self.posterior_).noise_is_learned):
            raise InputError(
                Argument("return_std"),
                " needs the size of the noise, and the fit only assumed an sd of 1.",
                cure="Fit every row with sample_weight=1 / sd**2, or learn it with noise=bw.Noise(scale=bw.Auto()).",
            )
        curve = self.posterior_.predict(X)
        return (np.array(curve.mean), np.array(curve.sd)) if return_std else np.array(curve.mean)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _validated(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> _Batch:
        """Check the rows by scikit-learn's rules. With `reset`, their features become the estimator's."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, reset=reset)

        weight = 1.0 if sample_weight is None else sample_weight
        if np.isscalar(weight):
            weight = np.full(len(y), weight)
        precision = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if precision.shape != y.shape:
            raise InputError(_WEIGHT, f" must have shape {y.shape}, one weight per row, not {precision.shape}.")
        if (precision < 0).any():
            raise InputError(_WEIGHT, " is negative in ", Rows(precision < 0), ".", cure="Give each row's 1/sd².")

        # The coefficients take the features' names, unless one of those would clash with the intercept's.
        names = list(getattr(self, "feature_names_in_", ()))
        if names and "Intercept" not in names:
            X = pd.DataFrame(X, columns=names, copy=False)
        return _Batch(X, y, precision)

    def _model(self) -> Model:
        """The model that the parameters describe, for the features that were last validated."""
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise InputError(Argument("fit_intercept"), f" must be True or False, not {self.fit_intercept!r}.")
        prior = Model(prior_precision=self.prior_precision).prior_precision
        if isinstance(prior, float):
            # As a vector it is taken as meant: a search over strong penalties does not warn at each.
            prior = np.full(self.n_features_in_, prior)
        if isinstance(prior, np.ndarray):
            if len(prior) != self.n_features_in_:
                raise InputError(
                    Argument("prior_precision"),
                    f" is for {len(prior)} coefficients, but X has {self.n_features_in_} features.",
                    cure="Give an entry for each feature, and none for the intercept.",
                )
            if self.fit_intercept:
                prior = np.pad(prior, (1, 0))  # The intercept comes first, and a precision of 0 is a flat prior.
        return Model(basis=_WithIntercept() if self.fit_intercept else None, prior_precision=prior, noise=self.noise)

    def _rng(self) -> Any:
        """`random_state` as an `rng` argument. A legacy RandomState gives a seed, and so advances as usual."""
        state = self.random_state
        return state.randint(2**31) if isinstance(state, np.random.RandomState) else state

    def _keep(self, posterior: Posterior, weighted: bool) -> Self:
        """Set the fitted attributes. `weighted` says whether every row so far came with its own weight."""
        mean = np.array(posterior.coef.mean)
        self.posterior_ = posterior
        self._weighted = weighted
        self.coef_ = mean[-self.n_features_in_ :]
        self.intercept_ = float(mean[0]) if len(mean) > len(self.coef_) else 0.0
        return self
