"""`Model`: a regression, and the ways to bring data to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bayes_wreg._common import Seed
from bayes_wreg._data.imperfect import imperfections, require_perfect
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import observe
from bayes_wreg._data.records import RangeError, is_lazy
from bayes_wreg._errors import InputError, recording
from bayes_wreg._fitting import fit_data, under_method, without_auto
from bayes_wreg._infer import Options
from bayes_wreg._likelihoods.noise import states_errors
from bayes_wreg._many import Fits, fit_each
from bayes_wreg._posterior import Posterior, sound_posterior
from bayes_wreg._problem.bind import bind
from bayes_wreg._problem.description import Description
from bayes_wreg._progress import shows_progress
from bayes_wreg._stats import SufficientStats, Summarizer
from bayes_wreg._types import Form, Inputs, Method, Missing, PerRow

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, eq=False, repr=False)
class Model(Description):
    """The regression y | w ~ N(Xw, G⁻¹), with the prior w ~ N(m₀, H⁻¹).

    Wherever an argument takes a number, that number is fixed. A `Prior` in its place makes it a hyperparameter.

    Parameters
    ----------
    formula
        Such as ``"y ~ x + (1 | lab)"``, or an equation such as ``"y = base + a * exp(-x / tau)"``.
        Without one, `fit` takes arrays and adds no intercept.
    basis
        A callable from inputs to the design matrix, such as ``bw.basis.Polynomial(3)``.
    prior_precision, prior_sd, prior_cov
        H, in at most one spelling; none is a flat prior. A number, a vector, a matrix (not for `prior_sd`), a `Prior`,
        or a dict by coefficient or term name. With a formula, a number or a `Prior` leaves the intercept flat.
    prior_mean
        m₀: a number, a vector or a dict.
    kernel
        Adds a Gaussian process to the linear part.
    noise
        How stated errors become variances. By default they are taken as they are, and where none are stated the
        size of the noise is learned.
    group_sd
        The sds of the effects of a term such as ``(x | lab)``: a number, a `Prior`, or a dict by grouping of these or
        of lists with one per column. The default is `Auto()`.
    group_corr
        The prior on their correlations: an `LKJ`, or a dict by grouping. The default is ``LKJ(1)``.
    parameters
        For each unknown of an equation that is not linear: a proper prior such as `LogUniform`, or a number. Any
        other name that is no column is a coefficient. ``a[run]`` is a separate unknown for each run, and
        ``a[1 | run]`` is the population's `a` plus a random effect for each run.
    functions
        Your own functions by name, for the formula to call. Each gets an array for an argument that differs from row to
        row and a float for any other, and gives a value for each row, which must not depend on the other rows.

    Raises
    ------
    InputError
        If an argument is invalid, or two contradict each other.

    Notes
    -----
    A zero precision or an infinite sd is flat. Names left out of a dict are flat, or zero for the mean. `basis`
    receives X as it was given to `fit`, 1-D or 2-D. A kernel on arrays with no `basis` has no linear part. On arrays,
    coefficients take the names of a built-in basis or of a DataFrame's columns, or else are `x0`, `x1`, ….

    One number for all coefficients, the habit of ridge regression, suits only coefficients of one size. A fit warns
    when such a prior moves a coefficient from its flat-prior estimate by more than 5 posterior sds and 1.5 flat-prior
    sds (rising to 3.3 for 100 coefficients, to allow for chance). A prior given per coefficient is taken as meant,
    and is spared this warning.

    Examples
    --------
    >>> table = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}
    >>> bw.Model("y ~ x").fit(table, noise_sd=1).coef.mean
    array([0.8, 1.5])
    """

    @shows_progress("Fitting")
    def fit(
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
        method: Method = "auto",
        missing: Missing = "raise",
        rng: Seed = None,
        draws: int = 1000,
        chains: int = 4,
        progress: bool | None = None,
    ) -> Posterior[Model]:
        """Compute the posterior: ``fit(X, y)``, ``fit(table)`` with a formula, or ``fit(stats)``.

        Parameters
        ----------
        X
            Inputs (N,) or (N, P); a table; `SufficientStats`; or a Dask array or frame.
        y
            The N measurements, for a model without a formula.
        noise_sd, noise_var, noise_precision, noise_cov
            The stated errors, in at most one spelling: a number, a value per row, a column name, or an expression of
            columns such as "hypot(stat, sys)". The last two take an N×N matrix. A row with zero precision counts for
            nothing. With none of them, the noise is learned.
        noise_group
            A label per row. A learned `scale`, `extra_sd` or `relative_sd` then has one value per label.
        noise_covariates
            Numbers per row, with which the noise varies through `scale_slope`.
        input_sd
            Errors in x: for each input that has any, its sd as a number, a value per row or a column name. 0 is exact.
            In a formula the input must be a plain term, and in an equation it may enter in any way. `coef` and
            `predict` then refer to its true value.
        error_corr
            For such an input, the correlation of each row's errors in it and in y: a number, a value per row or a
            column name.
        below, above
            A boolean per row, or a column name: the measurement is only known to lie below, or above, its y.
        form
            "primal" solves a D×D system, "dual" an N×N one, and "auto" the cheaper.
        method
            "auto" integrates over the hyperparameters, "nuts" does so with PyMC, and "optimize" plugs in their mode.
            An equation's parameters are not plugged in, but linearised. "reml" optimises with every `Auto()` flat,
            which gives the estimates of lm, nls, lme4 and metafor.
        missing
            "drop" leaves out each row with a NaN in anything used.
        rng, draws, chains
            The seed, the draws per chain and the number of chains, where the hyperparameters are sampled.
        progress
            Whether to show a line that says what the fit is doing. By default it appears after two seconds.

        Returns
        -------
        Posterior

        Raises
        ------
        InputError
            If the data are invalid, do not identify a coefficient with a flat prior, or give an improper posterior.
        FitError
            If the computation does not reach the posterior.

        Warns
        -----
        FitWarning
            If the model may not suit the data. The messages stay in `Posterior.warnings`.

        Notes
        -----
        Lists, NumPy arrays of any real type, pandas and polars all work. A 1-D X is one input. Arguments that carry a
        pandas index must carry the same one. `noise_cov` may be `scipy.sparse`. Progress shows only on a terminal or
        in a notebook.

        Inputs are never changed, and results are read-only. An X of up to 64 MB is copied. A larger one is referred
        to, and may be float32 or memory-mapped. Before a later use of its rows, such as `loo()`, the posterior
        compares about 65,000 of its entries, from evenly spaced rows, with their values at the fit, and raises if
        they differ. That catches a rescaled column or a reused buffer but can miss an edit to a few rows, so pass
        `X.copy()` if you will edit X.

        A sampled fit keeps `chains` × `draws` draws, at least 100 per chain. `to_datatree` exports them in order, and
        samples afresh if asked for more. `post.diagnostics()` gives the ESS, R-hat and Monte Carlo error, and
        printing shows only the digits that this error allows. Optimised values have no draws, and are left out of the
        export.

        Examples
        --------
        >>> model = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.HalfNormal(1)))
        >>> post = model.fit(bw.datasets.bcg(), noise_sd="sd")
        >>> post.coef.mean.round(3)
        array([ 0.239, -0.029])
        """
        options = Options(form, method, rng, draws, chains, progress)
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        noise |= imperfections(input_sd, error_corr, below, above)
        with recording() as notices:
            if isinstance(X, SufficientStats) or is_lazy(X):
                require_perfect(noise)
                summaries = Summarizer(self, missing).total(X, y, noise, progress)
                model = under_method(self._for_errors(summaries.noise.argument is not None), options)
                return sound_posterior(*fit_data(model, summaries, options, notices))

            model = under_method(self._for_errors(states_errors(noise)), options)
            source = model._source(X, y)
            try:
                rows = observe(source, model._noise, noise, missing, thorough=False, may_be_exact=model._has_kernel)
                return sound_posterior(*fit_data(model, rows, options, notices))
            except RangeError:
                # A large X was not searched for NaN. If that is the cause, a thorough reading raises with the rows.
                observe(source, model._noise, noise, missing, may_be_exact=model._has_kernel)
                raise

    @shows_progress("Fitting")
    def fit_each(self, table: Inputs, by: str | Sequence[str], *, n_jobs: int | None = -1, **arguments: Any) -> Fits:
        """Fit the model separately to each level of a column, such as each well of a plate.

        Parameters
        ----------
        table
            The rows of all the levels.
        by
            A column of labels, or a list of columns. With a list, each label is a tuple.
        n_jobs
            How many processes fit at once, as in joblib. The default takes all cores, unless the work is too short to
            repay starting them. The numbers do not depend on it.
        **arguments
            The other arguments of `fit`. A value per row is given for the whole table. Each level gets the same seed.

        Returns
        -------
        Fits
            A mapping from label to `Posterior`. A level that cannot be fitted stops no other, and is in its `failed`.
            Warnings are not issued, but noted in its `summary`.

        Raises
        ------
        InputError, FitError
            For a fault that all the levels share.

        Notes
        -----
        Under ``joblib.parallel_config(backend="dask")``, the fits run on a Dask cluster.

        Examples
        --------
        >>> table = {"well": list("AAABBB"), "x": [0, 1, 2, 0, 1, 2], "y": [1, 3, 5, 2, 3, 4]}
        >>> fits = bw.Model("y ~ x").fit_each(table, by="well", noise_sd=1)
        >>> {well: float(post["x"].mean.round(2)) for well, post in fits.items()}
        {'A': 2.0, 'B': 1.0}
        """
        arguments.pop("progress", None)  # `shows_progress` has read it.
        return fit_each(self, table, by, n_jobs, arguments)

    def _read_whole(self, table: Inputs, arguments: Mapping[str, Any]) -> None:
        """Raise what reading a table would, under these arguments of `fit`, before any fit is tried."""
        noise = {name: value for name, value in arguments.items() if value is not None}
        model = self._for_errors(states_errors(noise))
        observe(model._source(table, None), model._noise, noise, "drop", may_be_exact=model._has_kernel)

    @shows_progress("Summarising the rows")
    def summarize(
        self,
        X: Inputs,
        y: ArrayLike | None = None,
        *,
        noise_sd: PerRow = None,
        noise_var: PerRow = None,
        noise_precision: PerRow = None,
        noise_cov: PerRow = None,
        noise_group: PerRow = None,
        noise_covariates: PerRow = None,
        missing: Missing = "raise",
    ) -> SufficientStats:
        """Reduce rows to sufficient statistics, which add to those of other rows.

        Parameters
        ----------
        X, y, noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates, missing
            As in `fit`.

        Returns
        -------
        SufficientStats

        Raises
        ------
        InputError
            If the model needs the rows themselves, as a kernel or a learned `extra_sd` does.

        Examples
        --------
        >>> model = bw.Model("y ~ x")
        >>> first = model.summarize({"x": [0, 1, 2], "y": [1, 3, 2]}, noise_sd=1)
        >>> second = model.summarize({"x": [3, 4], "y": [6, 7]}, noise_sd=1)
        >>> model.fit(first + second).coef.mean
        array([0.8, 1.5])
        """
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        return Summarizer(self, missing)(X, y, noise)

    @shows_progress("Writing the model in PyMC")
    def to_pymc(
        self,
        X: Inputs,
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
        missing: Missing = "raise",
        marginalize: bool = False,
    ) -> pm.Model:
        """Write the model in PyMC, with the coefficients as `w` and the measurements as `y`.

        Parameters
        ----------
        X, y, noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates, missing
            As in `fit`, with the rows in memory.
        input_sd, error_corr, below, above
            As in `fit`.
        marginalize
            Whether to integrate w out, which leaves the hyperparameters alone to sample.

        Returns
        -------
        pymc.Model

        Notes
        -----
        The joint model is written from your inputs alone. It takes no starting point, scaling or factorisation from a
        solver, which is what makes it a fair check.

        Its variables are:

        - `w`, along `coef`: the coefficients; absent for a kernel with no linear part.
        - `f`, along `obs`: with a kernel, the curve at the training inputs, linear part included.
        - `y`, along `obs`: the observations, as `Normal`, `MvNormal` or `StudentT`.
        - each name in `hyper`: a learned value. Under `LogFlat()` the sampled variable is `log_{name}`.
        - `X`, `y_data`, `offset`, `noise_sd` (or as stated), `noise_group_index`, `noise_covariates`, along `obs`:
          `pm.Data`, where the model has them. With a kernel, group terms or a noise matrix, which are tied to the
          fitted rows, all are constants.
        - `w_raw`, `f_raw`: the variables that are sampled where `w` or `f` is non-centred.

        Coefficients with a learned prior are sampled in units of about their posterior sd given the prior's, unless an
        F test on all the rows, or on one noise group, shows that their prior sd cannot be near zero. The posterior is
        the same either way, but the joint mode that `pm.find_MAP` seeks is not. `f` is a square root of K times
        standard normal variables. The root comes from K's eigenvalues, so a singular K needs no jitter.

        The marginal model has only the learned values and `y`, a `MarginalRegression` whose noise covariance includes
        any kernel. `recover_coef` adds the coefficients as `y_coef`. `fit(method="nuts")` samples this model.
        Student-t noise has no marginal form, and is refused.

        Examples
        --------
        >>> joint = bw.Model("y ~ x").to_pymc({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> joint.coords["coef"], [variable.name for variable in joint.observed_RVs]
        (('Intercept', 'x'), ['y'])
        """
        if isinstance(X, SufficientStats) or is_lazy(X):
            raise InputError("to_pymc needs the rows in memory.", cure="Pass arrays or a table.", argument="X")
        from bayes_wreg.pymc._explicit import joint_model
        from bayes_wreg.pymc._marginal import marginal_model

        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        noise |= imperfections(input_sd, error_corr, below, above)
        model = self._for_errors(states_errors(noise))
        data = observe(
            model._source(X, y), model._noise, noise, missing, may_be_exact=model._has_kernel and not marginalize
        )
        model._require_prior_mean_counts(data.design)
        problem = bind(without_auto(model, data), data)
        problem.require_learnable(integrated=True)
        return marginal_model(problem) if marginalize else joint_model(problem)


@shows_progress("Loading")
def load(
    path: str | os.PathLike[str], functions: Mapping[str, Callable[..., ArrayLike]] | None = None
) -> Posterior[Model]:
    """Read a posterior that `Posterior.save` wrote. No code from the file is ever run.

    Parameters
    ----------
    path
        The NetCDF file, from this release or any earlier one.
    functions
        Those that the model was given as `functions`, since a file holds only their names.

    Returns
    -------
    Posterior

    Raises
    ------
    InputError
        If the file is damaged, is not a saved fit, or is of a newer format.

    Examples
    --------
    >>> bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1).save("line.nc")
    >>> bw.load("line.nc").predict({"x": [2]}).mean
    array([3.8])
    """
    from bayes_wreg._storage import read

    return Posterior(*read(path, Model, functions))
