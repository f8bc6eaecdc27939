"""`Model`: the description of a regression, and the ways to bring data to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np

from bayes_wreg._common import Seed
from bayes_wreg._data.arrays import ArraySource
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import NoRowsError, observe
from bayes_wreg._data.records import Design, Observations, Source
from bayes_wreg._errors import InputError
from bayes_wreg._fitting import Options, fit_data, is_lazy
from bayes_wreg._inference.problem import Problem, choose_form
from bayes_wreg._inference.summaries import Summaries, only_scale_varies, summarize_rows
from bayes_wreg._parts import auto
from bayes_wreg._parts.coefficients import CoefPrior, checked_argument, lay_out
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import Prior
from bayes_wreg._parts.specification import Specification
from bayes_wreg._posterior import Posterior
from bayes_wreg._solvers.base import RangeError
from bayes_wreg._stats import SufficientStats
from bayes_wreg.basis import KernelColumns
from bayes_wreg.kernels import Constant, _as_kernel

_PRIOR_SPELLINGS = ("prior_precision", "prior_sd", "prior_cov")


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return frozenset((name, _comparable(entry)) for name, entry in value.items())
    return value


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """y | w ~ N(Xw, G⁻¹) with w ~ N(m₀, H⁻¹). A number is fixed; a prior object is learned.

    Attributes:
        formula: Such as "y ~ x + lab". Without one, `fit` takes arrays and adds no intercept.
        basis: A callable from inputs to the design matrix, such as `bw.basis.Polynomial(3)`.
        prior_precision, prior_sd, prior_cov: At most one; none is a flat prior. A number, a vector, a matrix (not for
            `prior_sd`), a prior object, or a dict by coefficient or term name. With a formula, a number or a prior
            object leaves the intercept flat.
        prior_mean: m₀: a number, a vector or a dict.
        kernel: Adds a Gaussian process to the linear part.
        noise: A `Noise`, saying how stated errors become variances.
    """

    formula: str | None = None
    _: KW_ONLY
    basis: Callable[..., Any] | None = None
    prior_precision: Any = None
    prior_sd: Any = None
    prior_cov: Any = None
    prior_mean: Any = 0.0
    kernel: Any = None
    noise: Noise | None = None

    def __post_init__(self) -> None:
        # A lambda that comes back from another process is a new object, but its model is still this one.
        self.__dict__["_identity"] = os.urandom(16)
        spelled = [name for name in _PRIOR_SPELLINGS if getattr(self, name) is not None]
        if len(spelled) > 1:
            raise InputError(f"{' and '.join(spelled)} were given together. State the prior in just one way.")
        for name in (*spelled, "prior_mean"):
            object.__setattr__(self, name, checked_argument(getattr(self, name), name))
        if self.noise is not None and not isinstance(self.noise, Noise):
            raise InputError(
                f"noise must be a bw.Noise, such as bw.Noise(scale=bw.Auto()), not {self.noise!r}. "
                "Known errors go to fit, as noise_sd."
            )
        if self.basis is not None and (isinstance(self.basis, type) or not callable(self.basis)):
            raise InputError(f"basis must be a callable, such as bw.basis.Polynomial(3), not {self.basis!r}.")
        if self.kernel is not None:
            _as_kernel(self.kernel)
            if self._noise.dof is not None:
                raise InputError("Student-t noise (dof) cannot be used with a kernel. Use a basis or a spline formula.")
        if self.formula is not None:
            self._check_formula()
        elif not self._is_linear and (spelled or np.any(self.prior_mean != 0)):
            raise InputError(
                f"{(*spelled, 'prior_mean')[0]} was given, but a kernel on arrays has no linear part unless there is a "
                "basis. Add one, such as basis=bw.basis.Polynomial(1), or set the kernel's amplitude instead."
            )

    def _check_formula(self) -> None:
        if not isinstance(self.formula, str):
            raise InputError(f'formula must be text, such as "y ~ x", not {self.formula!r}. Name other arguments.')
        if self.basis is not None:
            raise InputError("formula and basis were given together. Write the basis in the formula, or use arrays.")
        from bayes_wreg._data.formula import check_formula

        check_formula(self.formula)
        for leaf in [] if self.kernel is None else _as_kernel(self.kernel)._leaves():
            named = leaf.columns is not None and all(isinstance(column, str) for column in leaf.columns)
            if not named and not (isinstance(leaf, Constant) and leaf.columns is None) and hasattr(leaf, "amplitude"):
                raise InputError(f"With a formula, {leaf!r} needs its inputs by name, such as columns=['x'].")
        if self.kernel is not None and not self._kernel_columns and not isinstance(self.kernel, Constant):
            raise InputError("With a formula, a kernel needs its inputs by name: bw.kernels.RBF(1, columns=['x']).")

    def fit(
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
        method: str = "auto",
        missing: str = "raise",
        rng: Seed = None,
        draws: int = 1000,
        chains: int = 4,
        progress: bool | None = None,
    ) -> Posterior:
        """The posterior given `fit(X, y)`, `fit(table)` with a formula, or `fit(stats)`.

        Args:
            X: Inputs (N,) or (N, P); a table; `SufficientStats`; or a Dask array or frame.
            y: (N,) measurements, for a model without a formula.
            noise_sd, noise_var, noise_precision, noise_cov: At most one: a number, a value per row or a column name.
                The last two take an N×N matrix. A row with zero precision counts for nothing.
            noise_group: A label per row. A learned scale or extra_sd then has one value per label.
            noise_covariates: Numbers per row, with which the noise varies through `scale_slope`.
            form: "primal" (a D×D system), "dual" (N×N), or "auto" for the cheaper.
            method: "auto" integrates over learned values, "nuts" does so with PyMC, "optimize" plugs in their mode.
            missing: "drop" leaves out each row with a NaN in anything used.
            rng, draws, chains, progress: Where draws are needed.
        """
        options = Options.checked(form, method, rng, draws, chains, progress)
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        if isinstance(X, SufficientStats) or is_lazy(X):
            return fit_data(self, self._summaries_of(X, y, noise, missing, progress), options)
        source = self._source(X, y)
        try:
            return fit_data(self, observe(source, self._noise, noise, missing, thorough=False), options)
        except RangeError:
            observe(source, self._noise, noise, missing)  # A large X is searched for NaN only now, to name the rows.
            raise

    def summarize(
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
        missing: str = "raise",
    ) -> SufficientStats:
        """Reduce rows to a small summary that adds to others. It takes the data as `fit` does."""
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        return self._summarize(X, y, noise, missing)

    def to_pymc(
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
        missing: str = "raise",
        marginalize: bool = False,
    ) -> Any:
        """The model as a plain `pm.Model` with variables `w` and `y`; with `marginalize`, w is integrated out."""
        if isinstance(X, SufficientStats) or is_lazy(X):
            raise InputError("to_pymc needs the rows in memory. Pass arrays or a table.")
        noise = noise_arguments(noise_sd, noise_var, noise_precision, noise_cov, noise_group, noise_covariates)
        data = observe(self._source(X, y), self._noise, noise, missing)
        spec = self._resolved(data)._specify(data)
        if marginalize:
            from bayes_wreg.pymc._marginal import marginal_model

            return marginal_model(spec, data)
        from bayes_wreg.pymc._explicit import joint_model

        return joint_model(spec, data)

    @property
    def _noise(self) -> Noise:
        return _PLAIN_NOISE if self.noise is None else self.noise

    @property
    def _is_linear(self) -> bool:
        return self.kernel is None or self.basis is not None or self.formula is not None

    @property
    def _spelling(self) -> str | None:
        return next((name for name in _PRIOR_SPELLINGS if getattr(self, name) is not None), None)

    @property
    def _prior(self) -> Any:
        return self._spelling and getattr(self, self._spelling)

    @property
    def _kernel_columns(self) -> tuple[str, ...]:
        leaves = [] if self.kernel is None else _as_kernel(self.kernel)._leaves()
        return tuple(dict.fromkeys(column for leaf in leaves for column in leaf.columns or ()))

    @property
    def _has_auto(self) -> bool:
        return auto.has_auto((self._prior, self.noise, self.kernel))

    def _source(self, X: Any, y: Any, in_pieces: bool = False) -> Source:
        if self.formula is None:
            return ArraySource(X, y, self.basis, self._is_linear)
        if y is not None:
            raise InputError("A model with a formula takes one table, which holds the response too. Leave y out.")
        from bayes_wreg._data.formula import TableSource

        by_name = self._prior if isinstance(self._prior, Mapping) else {}
        shared = frozenset(key for key, entry in by_name.items() if isinstance(entry, Prior))
        return TableSource(
            self.formula, X, every_level=shared, kernel_columns=self._kernel_columns, in_pieces=in_pieces
        )

    def _layout(self, design: Design) -> CoefPrior:
        return lay_out(self._spelling, self._prior, self.prior_mean, design)

    def _resolved(self, data: Observations | Summaries) -> Model:
        """This model with each `Auto()` replaced by the prior that it stands for on these data."""
        if not self._has_auto:
            return self
        assert isinstance(data, Observations)
        changes: dict[str, Any] = {}
        if self._spelling and auto.has_auto(self._prior):
            changes[self._spelling] = auto.resolve_prior(self._prior, self._layout(data.design), data)
        if auto.has_auto(self.noise):
            self._specify(data)  # The number of slopes must be right before each is given a prior.
            changes["noise"] = auto.resolve_noise(self._noise, data)
        if auto.has_auto(self.kernel):
            changes["kernel"] = auto.resolve_kernel(self.kernel, data)
        return replace(self, **changes)

    def _specify(self, data: Observations | Summaries) -> Specification:
        kernel = None
        if self.kernel is not None:
            assert isinstance(data, Observations)
            kernel = _as_kernel(self.kernel)._located(data.design.kernel_names)
            kernel._require_valid(data.kernel_inputs)
        stated = data.noise
        return Specification(self._layout(data.design), self._noise, kernel, stated.labels, stated.covariate_names)

    def _problem(self, data: Observations | Summaries, form: str) -> Problem:
        """The problem for a model without `Auto()`."""
        spec = self._specify(data)
        return Problem(spec, data, choose_form(spec, data, form))

    def _require_summable(self) -> None:
        """Raise unless summaries hold all that this model needs."""
        if self._has_auto:
            raise InputError(
                "Auto() takes its scale from the data, and nothing may be learned from one piece alone. "
                "State the prior, such as bw.HalfNormal(1), or use bw.LogFlat() for scale."
            )
        for needs_rows, what in (
            (self.kernel is not None or isinstance(self.basis, KernelColumns), "A kernel"),
            (self._noise.dof is not None, "Student-t noise (dof)"),
            (not only_scale_varies(self._noise), "Learning extra_sd or scale_slope, or a scale beside an extra_sd,"),
        ):
            if needs_rows:
                raise InputError(f"{what} needs the rows, and summaries do not keep them. Fit all the rows in memory.")

    def _reduce(self, data: Observations) -> SufficientStats:
        self._require_summable()
        if data.noise.is_full:
            raise InputError(
                f"A full matrix as {data.noise.argument} ties rows together, so they cannot be summarized."
            )
        return SufficientStats(self, summarize_rows(self._specify(data), data))

    def _summarize(
        self,
        X: Any,
        y: Any,
        noise: dict[str, Any],
        missing: str,
        progress: bool | None = None,
        design: Design | None = None,
    ) -> SufficientStats:
        """With `design`, the rows are expanded as an earlier fit's were."""
        self._require_summable()
        if is_lazy(X):
            from bayes_wreg._dask import summarize_partitions

            return summarize_partitions(self, X, y, noise, missing, progress, design)
        source = self._source(X, y, in_pieces=True) if design is None else design.source(X, y, response=True)
        try:
            return self._reduce(observe(source, self._noise, noise, missing, thorough=False))
        except NoRowsError as empty:
            return SufficientStats(self, None, (source.n_rows, empty.n_missing))
        except RangeError:
            observe(source, self._noise, noise, missing)
            raise

    def _summaries_of(
        self,
        X: Any,
        y: Any,
        noise: dict[str, Any],
        missing: str,
        progress: bool | None,
        before: SufficientStats | None = None,
    ) -> Summaries:
        """The summaries of whatever `fit` was given, with those from `before` added."""
        if not isinstance(X, SufficientStats):
            design = None if before is None or before._summaries is None else before._summaries.design
            X = self._summarize(X, y, noise, missing, progress, design)
        elif y is not None or any(value is not None for value in noise.values()):
            raise InputError("Summaries already hold y and the noise. Give those to summarize, and only stats to fit.")
        X._require_model(self)
        stats = X if before is None else before + X
        if (total := stats._summaries) is None:
            raise InputError("There are no rows to fit: every piece was empty, or had only rows that do not count.")
        return replace(
            total, n_given=total.n_given + stats._n_unused[0], n_missing=total.n_missing + stats._n_unused[1]
        )

    def _key(self) -> tuple[Any, ...]:
        return tuple(_comparable(self._noise if f.name == "noise" else getattr(self, f.name)) for f in fields(self))

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Model) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        shown = [] if self.formula is None else [repr(self.formula)]
        with np.printoptions(threshold=12):
            for field in fields(self)[1:]:
                value = getattr(self, field.name)
                if value is not None and not (field.name == "prior_mean" and isinstance(value, float) and value == 0):
                    shown.append(f"{field.name}={value!r}")
        return f"Model({', '.join(shown)})"


_PLAIN_NOISE = Noise()
