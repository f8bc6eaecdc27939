"""`Posterior`: the result of a fit. Each member delegates to the module that does the work."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, Seed, frozen, require_memory
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import NoRowsError, concatenate, observe, observe_new
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError
from bayes_wreg._fitting import Options, fit_data, is_lazy
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.mixture import Mixture
from bayes_wreg._inference.problem import Problem, choose_form
from bayes_wreg._parts.coefficients import ByName
from bayes_wreg._results import report
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.evidence import log_evidence
from bayes_wreg._results.goodness import GoodnessOfFit
from bayes_wreg._results.hyper import Integrated, hyper_distributions
from bayes_wreg._results.predictive import Predictive, draw_errors
from bayes_wreg._stats import SufficientStats

if TYPE_CHECKING:
    from bayes_wreg._model import Model
    from bayes_wreg._results.check import Check


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The posterior of a fit: a Gaussian, or a mixture of them over the learned values. Made by `Model.fit`.

    Attributes:
        model: The model, with each `Auto()` resolved.
    """

    model: Model
    _problem: Problem
    _learned: Learned
    _saw_data: bool = False
    """Whether the priors came from `Auto()`."""

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self._problem, self._learned)

    @property
    def form(self) -> str:
        """The form used: "primal" or "dual"."""
        return self._problem.form

    @property
    def n_rows(self) -> int:
        """How many rows counted."""
        return self._problem.data.n_rows

    @property
    def rows(self) -> Array:
        """The positions in the input of the rows that counted. Every per-row result covers just these."""
        return frozen(self._rows("rows", verify=False).rows)

    @property
    def coef_names(self) -> list[str]:
        """The name of each coefficient."""
        return list(self._problem.data.design.coef_names)

    @property
    def noise_groups(self) -> list[Any]:
        """The sorted labels of `noise_group`, which per-group values follow."""
        return list(self._problem.data.noise.labels)

    @cached_property
    def coef(self) -> Distribution:
        """The distribution of w."""
        if not self.coef_names:
            raise NoCoefficientsError(
                "This kernel model has no linear part, so it has no coef. Use predict for the curve, or dual_coef."
            )
        return Predictive(self._mixture)

    @cached_property
    def hyper(self) -> Mapping[str, Distribution]:
        """The distribution of each learned value, by name."""
        return ByName(hyper_distributions(self._problem.spec, self._learned))

    @property
    def row_weight(self) -> Array:
        """The mean multiplier on each row's precision under Student-t noise. Under Gaussian noise it is 1."""
        weights = self._learned.row_weight
        return frozen(np.ones(len(self.rows)) if weights is None else weights)

    def predict(self, X: Any) -> Distribution:
        """The distribution of the curve at new inputs, without measurement noise or `extra_sd`."""
        return Predictive(self._mixture, observe_new(self._problem.data.design.source(X, response=False)))

    def predict_observed(
        self,
        X: Any,
        *,
        noise_sd: Any = None,
        noise_var: Any = None,
        noise_precision: Any = None,
        noise_cov: Any = None,
        noise_group: Any = None,
        noise_covariates: Any = None,
    ) -> Distribution:
        """The distribution of new measurements, whose noise is stated as in `fit` and independent of the old.

        `noise_sd=0` leaves only `extra_sd`: a new study's true effect.
        """
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        data = self._problem.data
        return Predictive(self._mixture, observe_new(data.design.source(X, response=False), noise, data.noise), True)

    @property
    def log_evidence(self) -> float:
        """log p(y). Raises `InputError` if any prior is flat."""
        return log_evidence(self._mixture, self._saw_data)

    @cached_property
    def dual_coef(self) -> Array:
        """a = G(y − Xμ), one per row. For a kernel model these are the weights u of its columns k(·, xₙ)."""
        return frozen(self._gaussian("dual_coef").average(lambda solution: solution.dual_coef))

    @cached_property
    def leverage(self) -> Array:
        """The hat matrix's diagonal: how far each fitted value follows its own measurement."""
        return frozen(self._gaussian("leverage").average(lambda solution: solution.leverage()))

    @property
    def effective_dof(self) -> float:
        """The hat matrix's trace: how many coefficients the data determine."""
        return float(self.leverage.sum())

    def hat_matrix(self) -> Array:
        """The N×N matrix X Σ Xᵀ G, which takes y − Xm₀ to the fitted values less Xm₀."""
        require_memory(2.0 * self.n_rows**2, f"The hat matrix of {self.n_rows:,} rows", "Use leverage, its diagonal.")
        return self._gaussian("hat_matrix").average(lambda solution: solution.hat_matrix())

    def summary(self, prob: float = 0.95) -> Any:
        """A DataFrame of `mean`, `sd`, `lower` and `upper` for each coefficient and learned value."""
        return report.summary(self, prob)

    def to_datatree(
        self, *, draws: int = 1000, chains: int = 4, rng: Seed = None, groups: Sequence[str] | str | None = None
    ) -> Any:
        """Draws as an `xarray.DataTree`, for ArviZ.

        `groups` picks from posterior, log_likelihood, posterior_predictive, observed_data and prior.
        """
        from bayes_wreg._results.export import to_datatree

        return to_datatree(self, draws, chains, rng, groups)

    def check(self, *, trace: Any = None, draws: int = 1000, chains: int = 4, rng: Seed = None) -> Check:
        """Set the primal, the dual, the MAP and PyMC's draws side by side. Without `trace`, PyMC is run afresh."""
        from bayes_wreg._results.check import check

        return check(self, trace=trace, draws=draws, chains=chains, rng=rng)

    def loo(self) -> Any:
        """Leave-one-out cross-validation as ArviZ's ELPD result, which `az.compare` takes. Exact for fixed values."""
        from bayes_wreg._results.loo import loo

        return loo(self._gaussian("loo"))

    def goodness_of_fit(self) -> GoodnessOfFit:
        """Are the error bars believable? Gives `chi2`, `dof`, `p_value`, and the leave-one-out residuals `z`."""
        self._require_gaussian("goodness_of_fit")
        return GoodnessOfFit.of(self._mixture)

    def invert(
        self,
        y: Any,
        *,
        bounds: tuple[float, float],
        noise_sd: Any = None,
        noise_var: Any = None,
        noise_precision: Any = None,
        noise_group: Any = None,
    ) -> Distribution:
        """The distribution of the x behind each new reading `y`, under a flat prior within `bounds`."""
        from bayes_wreg._results.invert import invert

        noise = noise_arguments(noise_sd, noise_var, noise_precision, None, noise_group, None)
        return invert(self._mixture, self.model.formula is not None, y, bounds, noise)

    def update(
        self,
        X: Any,
        y: Any = None,
        *,
        noise_sd: Any = None,
        noise_var: Any = None,
        noise_precision: Any = None,
        noise_cov: Any = None,
        noise_group: Any = None,
        noise_covariates: Any = None,
        form: str = "auto",
        method: str | None = None,
        missing: str = "raise",
        rng: Seed = None,
        draws: int = 1000,
        chains: int = 4,
        progress: bool | None = None,
    ) -> Posterior:
        """The posterior of the old and new rows together, with this fit's priors, knots and levels.

        It takes the arguments of `fit`. By default, values that were optimised are optimised again.
        """
        method = method or ("optimize" if self._learned.method == "optimize" else "auto")
        options = Options.checked(form, method, rng, draws, chains, progress)
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        model, old = self.model, self._problem.data
        old.verify()
        if not isinstance(old, Observations) or isinstance(X, SufficientStats) or is_lazy(X):
            before = model._reduce(old) if isinstance(old, Observations) else SufficientStats(model, old)
            return fit_data(model, model._summaries_of(X, y, noise, missing, progress, before), options, self._saw_data)
        source = old.design.source(X, y, response=True)
        try:
            both = concatenate(old, observe(source, model._noise, noise, missing))
        except NoRowsError as empty:
            both = replace(old, n_given=old.n_given + source.n_rows, n_missing=old.n_missing + empty.n_missing)
        return fit_data(model, both, options, self._saw_data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one NetCDF file, which `bw.load` reads back."""
        from bayes_wreg._storage import save

        save(self, path)

    def __repr__(self) -> str:
        return report.text(self)

    def _repr_html_(self) -> str:
        return report.html(self)

    def _rows(self, what: str, verify: bool = True) -> Observations:
        """The rows, for something called `what` that needs them."""
        data = self._problem.data
        if not isinstance(data, Observations):
            raise InputError(f"{what} needs the rows, and a fit from summaries does not keep them. Fit rows in memory.")
        if verify:
            data.verify()
        return data

    def _require_gaussian(self, what: str) -> None:
        if self._problem.spec.noise.dof is not None:
            raise InputError(
                f"{what} has no closed form under Student-t noise. row_weight shows which rows were discounted, and "
                "az.loo(post.to_datatree()) estimates leave-one-out from draws."
            )

    def _gaussian(self, what: str) -> Mixture:
        self._require_gaussian(what)
        self._rows(what)
        return self._mixture

    def _curve(self) -> Distribution:
        """The curve at the training inputs."""
        return Predictive(self._mixture, self._rows("The curve at the training inputs"))

    def _in_form(self, form: str) -> Posterior:
        """The same posterior with every component solved in `form`."""
        spec, data = self._problem.spec, self._problem.data
        problem = Problem(spec, data, choose_form(spec, data, form))
        other = replace(self, _problem=problem)
        other.__dict__["_mixture"] = Mixture(problem, self._learned, exact=form == "dual")
        return other

    def _monte_carlo_error(self, distribution: Distribution) -> tuple[Array, Array]:
        """The standard errors of one of this posterior's means and sds: zero unless the fit is made of draws."""
        errors = (np.zeros(distribution._size),) * 2
        if self._learned.chains and isinstance(distribution, Predictive):
            errors = distribution._monte_carlo_error()
        elif self._learned.chains and isinstance(distribution, Integrated):
            points = distribution._points
            errors = draw_errors(points, (points - distribution._mean) ** 2, distribution._sd, self._learned.chains)
        return errors[0].reshape(distribution._shape), errors[1].reshape(distribution._shape)


class NoCoefficientsError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr(post, "coef")` answers."""
