"""`Posterior`: the result of a fit. Each member passes its question on to a file of `_results`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from bayes_wreg._common import Array, Seed, frozen, require_memory
from bayes_wreg._data.concatenate import concatenate
from bayes_wreg._data.imperfect import imperfections, require_perfect
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import NoRowsError, observe, observe_at
from bayes_wreg._data.records import Observations, is_lazy
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, recording
from bayes_wreg._fitting import refit
from bayes_wreg._infer import Options
from bayes_wreg._problem.description import Described
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.check import Check, check
from bayes_wreg._results.components import components
from bayes_wreg._results.diagnostics import diagnostics
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.effects import effects_of, levels_of
from bayes_wreg._results.evidence import log_evidence
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.goodness import GoodnessOfFit
from bayes_wreg._results.heterogeneity import Heterogeneity, heterogeneity
from bayes_wreg._results.hyper import hyper_distributions
from bayes_wreg._results.invert import invert
from bayes_wreg._results.joint import entries_named
from bayes_wreg._results.level_loo import loo_by
from bayes_wreg._results.loo import loo
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.printing.answers import Hyperparameters, captioned, inputs_of, prediction
from bayes_wreg._results.printing.fit import printout_of_fit, subject
from bayes_wreg._results.printing.printout import Printout
from bayes_wreg._results.summary import summary
from bayes_wreg._results.true_values import true_values
from bayes_wreg._stats import SufficientStats, Summarizer, stats_of
from bayes_wreg._types import Form, Inputs, Method, Missing, PerRow

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from arviz_stats.utils import ELPDData


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Generic[Described]):
    """The posterior of a fit: a Gaussian, or a mixture of Gaussians over the hyperparameters. Made by `Model.fit`.

    Attributes
    ----------
    model : Model
        The model, with each `Auto` resolved.

    Notes
    -----
    ``post["tau"]`` and ``post[["a", "tau"]]`` give any rows of `summary` as one `Distribution`.

    Where one optimised `scale` is the only variance that was learned, intervals, quantiles and draws are Student's t on
    the rows less all the unknowns, and `sd` is the classical standard error.

    With integrated values, `dual_coef`, `leverage` and `hat_matrix` are posterior means.

    Examples
    --------
    >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
    >>> post.coef_names, post.coef.sd.round(3)
    (['Intercept', 'x'], array([0.775, 0.316]))
    """

    model: Described
    _fit: Fit

    __iter__ = None

    @shows_progress("Selecting")
    def __getitem__(self, names: str | Sequence[str]) -> Distribution:
        """The posterior of one row of `summary`, or the joint posterior of several, by their printed names.

        Examples
        --------
        >>> model = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.HalfNormal(1)))
        >>> post = model.fit(bw.datasets.bcg(), noise_sd="sd")
        >>> post[["ablat", "extra_sd"]].mean.round(3)
        array([-0.029,  0.365])
        """
        entries = entries_named(self._fit, self._parts(), names)
        return captioned(entries, self._fit, f"From the posterior of {subject(self._fit)}")

    @property
    def warnings(self) -> list[str]:
        """The message of each `FitWarning` of the fit. They print with the fit, and are saved with it."""
        return list(self._fit.notices.warnings)

    @property
    def form(self) -> str:
        """The form of the linear algebra: "primal" or "dual"."""
        return self._fit.solver.form

    @property
    def n_rows(self) -> int:
        """How many rows counted."""
        return self._fit.problem.data.n_rows

    @property
    def rows(self) -> Array:
        """The positions in the input of the rows that counted. Every per-row result covers just these."""
        return frozen(self._fit.problem.require_rows("rows").rows)

    @property
    def coef_names(self) -> list[str]:
        """The name of each coefficient."""
        design = self._fit.problem.data.design
        return list(design.coef_names[: design.n_shown])

    @property
    def noise_groups(self) -> list[Hashable]:
        """The sorted labels of `noise_group`, which per-group hyperparameters follow."""
        return list(self._fit.problem.data.noise.labels)

    @cached_property
    def coef(self) -> Distribution:
        """The marginal posterior of the coefficients w, shape (D,). It is empty where there are none."""
        return captioned(Predictive.of_coefficients(self._fit), self._fit, f"Coefficients of {subject(self._fit)}")

    @cached_property
    @shows_progress("Describing the hyperparameters")
    def hyper(self) -> Mapping[str, Distribution]:
        """The marginal posterior of each hyperparameter, by name. Under "optimize" it holds the estimate alone.

        Notes
        -----
        The names are "prior_precision" or "prior_sd" ("prior_sd.lab" for a term), "scale", "extra_sd", "relative_sd",
        "scale_slope", "dof", "group_sd.g", "group_corr.g", "kernel.lengthscale", "input_scatter.x", "input_corr", and
        an equation's parameters. An optimised value has NaN for its sd and intervals, but those of an equation's
        parameters are linearised.
        """
        return Hyperparameters(self._fit, hyper_distributions(self._fit))

    @cached_property
    @shows_progress("Describing the effects")
    def effects(self) -> Mapping[str, Distribution]:
        """By grouping, the posterior of its effects, shape (levels, columns): each level's departure from `coef`."""
        return effects_of(self._fit)

    @property
    def levels(self) -> Mapping[str, list[Hashable]]:
        """By grouping, the sorted labels that `effects` follows."""
        return levels_of(self._fit)

    @property
    def row_weight(self) -> Array:
        """The posterior mean of the multiplier on each row's precision under Student-t noise, and otherwise ones."""
        weights = self._fit.learned.row_weight
        return frozen(np.ones(len(self.rows)) if weights is None else weights)

    @shows_progress("Predicting")
    def predict(self, X: Inputs, *, effects: bool = True, new_levels: bool = False) -> Distribution:
        """The posterior of the curve at new inputs, without measurement noise or `extra_sd`.

        Parameters
        ----------
        X
            M rows of inputs, in the form that `fit` took. A table needs no response.
        effects
            False gives the population's curve, which needs no grouping column.
        new_levels
            Whether a label that the fit never saw gets an effect from the prior, shared by its rows. If X has no
            column for a grouping, all its rows are in one new level.

        Returns
        -------
        Distribution
            Joint over the M rows.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.predict({"x": [2]}).interval().round(2)
        array([[2.92, 4.68]])
        """
        rows = observe_at(self._fit.problem.data.design, X, effects, new_levels)
        return prediction(Predictive.at(self._fit, rows), self._fit, rows)

    @shows_progress("Predicting")
    def predict_observed(
        self,
        X: Inputs,
        *,
        noise_sd: PerRow = None,
        noise_var: PerRow = None,
        noise_precision: PerRow = None,
        noise_cov: PerRow = None,
        noise_group: PerRow = None,
        noise_covariates: PerRow = None,
        effects: bool = True,
        new_levels: bool = False,
    ) -> Distribution:
        """The posterior predictive distribution of new measurements, whose noise is independent of the old.

        Parameters
        ----------
        X, effects, new_levels
            As in `predict`.
        noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates
            The new rows' noise, in the kinds of argument that the fit had. ``noise_sd=0`` leaves only `extra_sd`: a
            new study's true effect.

        Returns
        -------
        Distribution

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.predict_observed({"x": [2]}, noise_sd=1).interval().round(2)
        array([[1.65, 5.95]])
        """
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        data = self._fit.problem.data
        rows = observe_at(data.design, X, effects, new_levels, noise, data.noise)
        return prediction(Predictive.at(self._fit, rows, observed=True), self._fit, rows, observed=True)

    @shows_progress("Deriving")
    def derive(
        self, expression: str | Callable[[dict[str, Array]], ArrayLike], *, draws: int = 100_000, rng: Seed = None
    ) -> Distribution:
        """The posterior of a function of the coefficients and the learned values.

        Parameters
        ----------
        expression
            A formula's arithmetic on the names in `summary`, with backticks around those that need them. Or a
            function of a dict of their draws, which returns (draws,) or (draws, M).
        draws, rng
            The number of draws, and their seed. Text that is linear in the coefficients needs none, and is exact.

        Returns
        -------
        Distribution
            A moment that heavy tails rule out is NaN, with a warning. Optimised values are taken as exact.

        Notes
        -----
        Text that is linear in the coefficients is exact. The rest is drawn, and a moment that the draws cannot give
        is NaN, with a warning: the mean where the tail's Pareto k is above 0.7, the sd above 0.35, and either where
        one draw dominates. That is usual for a ratio whose denominator may be near zero; report its median and
        interval.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.derive("Intercept + 2 * x")
        Derived from the posterior of y ~ x
                            mean     sd  lower 95%  upper 95%
        Intercept + 2 * x  3.800  0.447      2.923      4.677
        >>> print(post.derive("-Intercept / x", rng=1).quantile(0.5).round(1))
        -0.5
        """
        from bayes_wreg._results.derive import derive

        derived = derive(self._fit, expression, draws, rng)
        return captioned(derived, self._fit, f"Derived from the posterior of {subject(self._fit)}")

    @cached_property
    @shows_progress("Estimating the true values")
    def true_values(self) -> Distribution:
        """Each row without its stated error: the curve plus its share of `extra_sd`. These are metafor's `blup`."""
        rows = self._fit.rows("true_values")
        heading = f"True values of {rows.design.response_name}, without the stated errors"
        return captioned(true_values(self._fit), self._fit, heading, inputs_of(rows))

    @shows_progress("Taking the curve apart")
    def components(self, X: Inputs | None = None) -> dict[str, Distribution]:
        """Take the curve apart into its summands, such as a trend and a season, or each of several peaks.

        Parameters
        ----------
        X
            M rows of inputs, as for `predict`. By default they are the fitted rows.

        Returns
        -------
        dict
            For each summand of the mean, as written, its `Distribution` at those rows. Their means add up to that of
            `predict`. Each summand of a kernel is one, under its name in `hyper`.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> {name: part.mean.round(1) for name, part in post.components({"x": [2, 4]}).items()}
        {'Intercept': array([0.8, 0.8]), 'x': array([3., 6.])}
        """
        design = self._fit.problem.data.design
        return components(self._fit, self._fit.rows("components") if X is None else observe_at(design, X, True, False))

    @shows_progress("Measuring the heterogeneity")
    def heterogeneity(self) -> Heterogeneity:
        """Measure how far the rows differ beyond their stated errors, with one `extra_sd` or groups of intercepts.

        Returns
        -------
        Heterogeneity
            Cochran's `q` with its `dof` and `p_value`; `i2`, the `Distribution` of I² from 0 to 1; and its `shares`.

        Notes
        -----
        I² is τ² / (τ² + (N − D) / tr P), where τ² is the sum of the squares of `extra_sd` and each `group_sd`, and
        P = G − GX(XᵀGX)⁻¹XᵀG for the stated precision G.

        Examples
        --------
        >>> model = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=bw.Flat()))
        >>> model.fit(bw.datasets.bcg(), noise_sd="sd", method="optimize").heterogeneity()
        Q = 152.23 on 12 degrees of freedom (p = 2e-26); I² = 92.2%
        """
        return heterogeneity(self._fit)

    @property
    @shows_progress("Computing the evidence")
    def log_evidence(self) -> float:
        """The log marginal likelihood log p(y), with optimised values plugged in. It raises if any prior is flat."""
        return log_evidence(self._fit)

    @cached_property
    @shows_progress("Computing the dual coefficients")
    def dual_coef(self) -> Array:
        """a = G(y − Xμ), one per row. For a kernel model these are the weights of its columns k(·, xₙ)."""
        return frozen(self._fit.average("dual_coef", lambda solution: solution.dual_coef))

    @cached_property
    @shows_progress("Computing the leverages")
    def leverage(self) -> Array:
        """The hat matrix's diagonal: how far each fitted value follows its own measurement."""
        return frozen(self._fit.average("leverage", lambda solution: solution.leverage()))

    @property
    def effective_dof(self) -> float:
        """The hat matrix's trace: the effective number of parameters."""
        return float(self.leverage.sum())

    @shows_progress("Computing the hat matrix")
    def hat_matrix(self) -> Array:
        """The matrix XΣXᵀG, which takes y − Xm₀ to the fitted values less Xm₀.

        Returns
        -------
        numpy.ndarray
            (N, N), averaged over the hyperparameters.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.hat_matrix().diagonal()
        array([0.6, 0.3, 0.2, 0.3, 0.6])
        """
        require_memory(2.0 * self.n_rows**2, f"The hat matrix of {self.n_rows:,} rows", "Use leverage, its diagonal.")
        return self._fit.average("hat_matrix", lambda solution: solution.hat_matrix())

    @shows_progress("Summarising")
    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Tabulate each coefficient and hyperparameter.

        Parameters
        ----------
        prob
            The probability that each equal-tailed credible interval holds.

        Returns
        -------
        pandas.DataFrame
            The columns `mean`, `sd`, `lower` and `upper`. Its `attrs` hold `n_rows` and `n_dropped`.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.summary().round(2)
                   mean    sd  lower  upper
        Intercept   0.8  0.77  -0.72   2.32
        x           1.5  0.32   0.88   2.12
        """
        return summary(self._fit, self._parts(), prob)

    @shows_progress("Diagnosing the draws")
    def diagnostics(self) -> pd.DataFrame:
        """Tabulate how well each row of `summary` was sampled.

        Returns
        -------
        pandas.DataFrame
            The bulk effective sample size `ess`, the rank-normalised `r_hat`, and `mcse`, the Monte Carlo error of the
            mean. They are NaN, NaN and 0 where nothing was drawn.

        Examples
        --------
        >>> model = bw.Model("y ~ x", noise=bw.Noise(dof=4))
        >>> post = model.fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1, rng=1)
        >>> bool((post.diagnostics()["r_hat"] < 1.01).all())
        True
        """
        return diagnostics(self._fit, self._parts())

    @shows_progress("Exporting")
    def to_datatree(
        self,
        *,
        draws: int = 1000,
        chains: int = 4,
        rng: Seed = None,
        groups: Sequence[str] | str | None = None,
        predictions: Inputs | None = None,
        names: Literal["plain", "formula"] = "plain",
    ) -> xr.DataTree:
        """Export draws for ArviZ.

        Parameters
        ----------
        draws, chains, rng
            The draws per chain, the number of chains, and the seed.
        groups
            Some of "posterior", "log_likelihood", "posterior_predictive", "observed_data", "constant_data",
            "log_prior", "prior" and "prior_predictive". By default, all that the fit has but the last.
        predictions
            New inputs, as in `predict`. The group "predictions" holds the curve there as `mu`, and new measurements
            too if their noise is known: none was stated, or these inputs have the fit's noise columns.
        names
            "plain" gives `w` and `y`. "formula" gives a variable per term, the curve `mu`, the response's name, and
            the table's index.

        Returns
        -------
        xarray.DataTree

        Notes
        -----
        "prior" needs proper priors. With a full noise matrix, the log likelihood of a row is conditional on the
        others.

        With a kernel, a draw of the predictions shares only its learned values with the same draw of the posterior. A
        saved file does not keep the table's index, so a loaded fit labels rows by position.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> tree = post.to_datatree(draws=500, rng=1, predictions={"x": [5, 6]})
        >>> dict(tree["posterior"]["w"].sizes)
        {'chain': 4, 'draw': 500, 'coef': 2}
        >>> tree["predictions"]["mu"].mean(["chain", "draw"]).values.round()
        array([ 8., 10.])
        """
        from bayes_wreg._results.export import to_datatree

        return to_datatree(self._fit, draws, chains, rng, groups, predictions, names)

    @shows_progress("Checking")
    def check(self, *, trace: xr.DataTree | None = None, draws: int = 1000, chains: int = 4, rng: Seed = None) -> Check:
        """Set the primal, the dual, the MAP estimate and PyMC's draws side by side.

        Parameters
        ----------
        trace
            The result of ``pm.sample`` on the same model. Without it, NUTS is run afresh.
        draws, chains, rng
            For that run.

        Returns
        -------
        Check

        Notes
        -----
        `trace=` takes an `InferenceData` or a `DataTree` from any sampler. It needs the coefficients as `w` (or
        `y_coef`, from `recover_coef`), a kernel's curve as `f`, and each integrated value under its name in `hyper`.
        Labelled axes are matched by label.

        With learned values:

        - The MAP is the estimate of `method="optimize"`, which optimisers on the PyMC model confirm. `Check` says which
          mode that is.
        - Under `method="optimize"` they are held at their estimates, so the check covers the coefficients given those
          values.
        - Otherwise PyMC samples them with the coefficients. Where the fit is itself made of draws, z counts both
          sides' error.
        - A quantity with a kurtosis above 5, or with no mean or sd, is compared after an asinh transform about its
          median. The printout names these; their other columns stay on the original scale.
        - Correlations are compared within each variable, such as among the coefficients, and not between variables.

        The fresh run uses nutpie with a low-rank mass matrix. A run that diverges is repeated with smaller steps, at
        most twice. The joint model can still be too hard for NUTS, above all with a learned kernel and precise data.
        The status is then `"inconclusive"`, which says nothing against the fit.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.check(rng=1).status
        'pass'
        """
        return check(self._fit, trace=trace, draws=draws, chains=chains, rng=rng)

    @shows_progress("Cross-validating")
    def loo(self, *, by: str | None = None) -> ELPDData:
        """Leave-one-out cross-validation, exact given the hyperparameters; under Student-t noise, by PSIS.

        Parameters
        ----------
        by
            A grouping, to leave out a whole level at a time. It needs Gaussian noise, and no limits.

        Returns
        -------
        arviz_stats.utils.ELPDData
            The expected log predictive density, in all and by row. ``az.compare`` takes it.

        Notes
        -----
        With integrated values, the mixture is reweighted for each row. Student-t noise, limits and errors in x take
        ArviZ's Pareto-smoothed importance sampling. Either way, a row whose absence changes the posterior too much is
        fitted again, for up to 50 rows. A score that still cannot be had is NaN, with a warning, and so is the total.
        `loo` raises for a row that alone identifies a flat coefficient.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> round(post.loo().elpd, 1)
        -8.8
        """
        return loo(self._fit) if by is None else loo_by(self._fit, by)

    @shows_progress("Testing the fit")
    def goodness_of_fit(self) -> GoodnessOfFit:
        """Test whether the error bars are believable.

        Returns
        -------
        GoodnessOfFit
            χ², its degrees of freedom and p-value, and the standardised leave-one-out residuals.

        Notes
        -----
        χ² is the weighted squared residuals plus the prior's penalty. It has N − q degrees of freedom, where q counts
        the coefficients with a flat prior, and its p-value is uniform under the model. A fit warns of a p-value
        under 0.01, and printing it also flags one over 0.99. `z` holds each row's residual from the fit to the other
        rows, over its sd.

        Learned noise is fitted to these same residuals, so χ² is near its degrees of freedom by construction and
        `p_value` is NaN. `z` can still show outliers, trends and groups whose scatter differs. With integrated
        values, χ² is taken at their mode, and `z` is the normal score of the row's leave-one-out tail probability.
        A limit has the `z` of a measurement at it, which is only a bound.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> test = post.goodness_of_fit()
        >>> print(f"{test.chi2:.1f} on {test.dof} degrees of freedom, p = {test.p_value:.2f}")
        4.3 on 3 degrees of freedom, p = 0.23
        """
        return GoodnessOfFit._of(self._fit)

    @shows_progress("Inverting")
    def invert(
        self,
        y: ArrayLike,
        *,
        bounds: tuple[float, float],
        x: str | None = None,
        given: Mapping[str, ArrayLike] | pd.DataFrame | None = None,
        noise_sd: ArrayLike | None = None,
        noise_var: ArrayLike | None = None,
        noise_precision: ArrayLike | None = None,
        noise_group: ArrayLike | None = None,
    ) -> Distribution:
        """Inverse prediction: the posterior of the x behind each new reading.

        Parameters
        ----------
        y
            One reading, or a list of them.
        bounds
            The range of x, within which its prior is flat.
        x, given
            With several inputs: the name of the one sought, and the others, as one value or one per reading.
        noise_sd, noise_var, noise_precision, noise_group
            The readings' noise, as in `predict_observed`.

        Returns
        -------
        Distribution
            Shaped as `y`. The readings are inverted one by one.

        Notes
        -----
        Where several separate x explain a reading, a warning names them, and the mean, the sd and any quantile between
        them are NaN. Where no x within `bounds` brings the curve within 4 sds of the reading, or its density is too
        ragged to follow, everything is NaN, with a warning. A reading that only presses on a bound, as a blank does,
        keeps its numbers, with a warning.

        Several readings are inverted one by one, so they have no joint `cov` or `sample`. A fit with noise covariates
        is refused.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> print(post.invert(3.8, bounds=(-10, 14), noise_sd=1).quantile(0.5).round(2))
        2.0
        """
        noise = noise_arguments(noise_sd, noise_var, noise_precision, None, noise_group, None)
        return invert(self._fit, y, bounds, noise, x, given)

    @shows_progress("Updating")
    def update(
        self,
        X: Inputs | SufficientStats,
        y: ArrayLike | None = None,
        *,
        noise_sd: PerRow = None,
        noise_var: PerRow = None,
        noise_precision: PerRow = None,
        noise_cov: PerRow = None,
        noise_group: PerRow = None,
        noise_covariates: PerRow = None,
        input_sd: Mapping[str, PerRow] | None = None,
        error_corr: Mapping[str, PerRow] | None = None,
        below: PerRow = None,
        above: PerRow = None,
        form: Form = "auto",
        method: Method | None = None,
        missing: Missing = "raise",
        rng: Seed = None,
        draws: int = 1000,
        chains: int = 4,
        progress: bool | None = None,
    ) -> Posterior[Described]:
        """The posterior of the old and new rows together, with this fit's knots and levels.

        Each `Auto()` is sized again from all the rows.

        Parameters
        ----------
        X, y, noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates
            The new rows, as in `Model.fit`.
        input_sd, error_corr, below, above
            Their errors in x and their limits, as in `Model.fit`.
        form, method, missing, rng, draws, chains, progress
            As in `Model.fit`. By default, hyperparameters that were optimised are optimised again.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> first = bw.Model("y ~ x").fit({"x": [0, 1, 2], "y": [1, 3, 2]}, noise_sd=1)
        >>> first.update({"x": [3, 4], "y": [6, 7]}, noise_sd=1).coef.mean
        array([0.8, 1.5])
        """
        if not method:
            method = "optimize" if self._fit.learned.method == "optimize" else "auto"
        options = Options(form, method, rng, draws, chains, progress)
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        noise |= imperfections(input_sd, error_corr, below, above)
        old = self._fit.problem.data
        old.verify()

        both: Observations | Summaries
        with recording() as notices:
            if not isinstance(old, Observations) or isinstance(X, SufficientStats) or is_lazy(X):
                # Either side is known only by its summaries, so both are summed.
                require_perfect(noise)
                if isinstance(X, SufficientStats) and self._fit.as_written is not None:
                    X = X._for_resized(self.model, self._fit.as_written)
                summarizer = Summarizer(self.model, missing, old.design)
                both = summarizer.total(X, y, noise, progress, stats_of(self.model, old))
            else:
                source = old.design.source(X, y, response=True)
                try:
                    both = concatenate(
                        old, observe(source, self.model._noise, noise, missing, may_be_exact=self.model._has_kernel)
                    )
                except NoRowsError as empty:  # No new row counts, so only the tallies of rows left out change.
                    both = replace(old, n_given=old.n_given + source.n_rows, n_missing=old.n_missing + empty.n_missing)
            fit = refit(self._fit, both, options, notices)
            return sound_posterior(cast(Described, fit.model), fit)

    @shows_progress("Saving")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the posterior to one NetCDF file, which `load` reads back.

        Parameters
        ----------
        path
            The file. One that is already there stays whole until the new one is complete.

        Raises
        ------
        InputError
            If the model holds a callable of your own, since a file holds no code.

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.save("line.nc")
        >>> bw.load("line.nc").coef.mean
        array([0.8, 1.5])
        """
        from bayes_wreg._storage import write

        write(self._fit, path)

    def _parts(self) -> list[Distribution]:
        """The distributions that `summary` lists, in its order."""
        coefficients = [self.coef] if self.coef_names else []
        return [*coefficients, *self.hyper.values()]

    @cached_property
    def _printout(self) -> Printout:
        """It is kept, since a notebook asks for both the text and the HTML."""
        return printout_of_fit(self._fit, self._parts())

    @shows_progress("Summarising")
    def __repr__(self) -> str:
        return self._printout.text()

    @shows_progress("Summarising")
    def _repr_html_(self) -> str:
        return self._printout.html()


def sound_posterior(model: Described, fit: Fit) -> Posterior[Described]:
    """The posterior of a new fit. If the computation did not reach it, it goes into the `FitError` that is raised."""
    posterior = Posterior(model, fit)
    for failure in fit.notices.failures:
        error = copy.copy(failure)  # The fit keeps the original, which must not refer back to it.
        error.posterior = posterior
        raise error
    return posterior


@shows_progress("Comparing")
def compare(fits: Mapping[str, Posterior[Any]]) -> pd.DataFrame:
    """Rank fits of the same rows by leave-one-out cross-validation.

    Parameters
    ----------
    fits
        Two or more posteriors, by name. A response that a formula transforms is scored in its column's own units.

    Returns
    -------
    pandas.DataFrame
        ArviZ's table, best first, with stacking weights. A score that cannot be had is NaN and is marked in `warning`,
        and the weights are then NaN too.

    Raises
    ------
    InputError
        If the fits differ in their rows or measurements.

    Examples
    --------
    >>> table = {"x": [0, 1, 2, 3, 4], "y": [10, 21, 29, 41, 50]}
    >>> line, growth = bw.Model("y ~ x").fit(table, noise_sd=1), bw.Model("log(y) ~ x").fit(table, noise_sd=0.2)
    >>> bw.compare({"growth": growth, "line": line})["elpd"].round(2).to_dict()
    {'line': -7.89, 'growth': -16.63}
    """
    from bayes_wreg._results import compare

    if not isinstance(fits, Mapping) or len(fits) < 2 or not all(isinstance(post, Posterior) for post in fits.values()):
        cure = "Write bw.compare({'line': first, 'curve': second}), with the results of Model.fit."
        raise InputError(Argument("fits"), " must be a dict of two or more posteriors.", cure=cure)
    return compare.compare({name: post._fit for name, post in fits.items()})
