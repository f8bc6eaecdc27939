"""The linear part: the Gaussian prior of the coefficients, laid out over a design's columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import Array
from bayes_wreg._data.records import Design, Observations, Smooth
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._linalg.precision import Diagonal, Full, Precision
from bayes_wreg._priors.arguments import Labelled
from bayes_wreg._priors.families import Prior
from bayes_wreg._priors.parameter import Parameter, Values, or_one
from bayes_wreg._problem.query import Sensitivity

_SAMPLED_ROWS = 10_000
"""About this many evenly spaced rows measure the size of y and of the columns."""
_SAMPLED_ROWS_FOR_SVD = 1000
"""The condition number is estimated from about this many rows, or from four for each column if that is more."""
_NULL_SINGULAR_VALUE = 1e-13
"""A smaller singular value of unit columns marks an exact dependence, which asks for no large coefficients."""
_LOG_RATIO_OF_EVEN_BENDS = 9.0
"""Between k even knots, the largest bend is about k²/2 times the smallest: less than this, for up to 100 knots."""


@dataclass(frozen=True, eq=False)
class SharedPrior:
    """Columns that share one learned prior sd or precision.

    `name` is its name in `hyper`, and `key` its key in the user's dict, if there was one. The sd of a pooled
    coefficient's effects is one `entry` of that hyperparameter.
    """

    name: str
    key: str | None
    columns: Array
    prior: Prior
    is_sd: bool
    entry: int | None = None
    of_smooth: bool = False

    def value(self, values: Values) -> Any:
        """The sd or the precision itself."""
        return values[self.name] if self.entry is None else values[self.name][..., self.entry]

    def precision(self, values: Values) -> Any:
        """The prior precision of each of these columns, at the hyperparameters `values`."""
        return self.value(values) ** -2 if self.is_sd else self.value(values)


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The prior N(mean, H⁻¹) of the D coefficients.

    Attributes:
        values: H's diagonal (D,), or a (D, D) matrix: H itself, or its inverse if `is_covariance`.
            Zeros are flat coefficients. A learned column holds 1.
        learned: The sets of columns whose prior sd or precision is a hyperparameter.
        is_scalar: Whether one fixed number covers all the columns, as in ridge regression.
        parameters: The hyperparameter of each of `learned`, once `on` has sized them to some data.
    """

    mean: Array
    values: Array
    is_covariance: bool = False
    learned: tuple[SharedPrior, ...] = ()
    is_scalar: bool = False
    parameters: tuple[Parameter, ...] = ()

    @property
    def flat(self) -> Array:
        """The mask of coefficients with a flat prior."""
        return (self.values if self.values.ndim == 1 else np.diagonal(self.values)) == 0

    def first(self, count: int) -> Coefficients:
        """The prior of the first coefficients, without the effects and smooths that follow them."""
        if count == len(self.mean):
            return self
        learned = tuple(term for term in self.learned if term.columns[0] < count)
        return replace(self, mean=self.mean[:count], values=self.values[:count], learned=learned)

    def diagonal(self, values: Values) -> Any:
        """H's diagonal (…, D) at learned `values` of shape (…), which may be tensors."""
        result = self.values
        for term in self.learned:
            indicator = np.zeros(len(self.mean))
            indicator[term.columns] = 1
            result = result * (1 - indicator) + indicator * term.precision(values)[..., None]
        return result

    @cached_property
    def fixed(self) -> Precision:
        """H, with 1 in each learned column."""
        return Diagonal(self.values) if self.values.ndim == 1 else Full.of(self.values, self.is_covariance)

    def precision(self, values: Values) -> Precision:
        """H at one point."""
        return Diagonal(self.diagonal(values)) if self.learned else self.fixed

    def pullback(self, values: Values, by: Sensitivity) -> dict[str, Array]:
        """The gradient of the log marginal likelihood with respect to each learned prior sd or precision."""
        gradient: dict[str, Array] = {}
        for term in self.learned:
            # The precision is value**power, so d log(precision) / d value = power / value.
            power = -2 if term.is_sd else 1
            slope = by.by_log_precision[..., term.columns].sum(axis=-1) * power / term.value(values)
            if term.entry is None:
                gradient[term.name] = slope
            else:
                gradient.setdefault(term.name, np.zeros(values[term.name].shape))[..., term.entry] = slope
        return gradient

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """(size, D) draws from the prior, for a batch of `size` points."""
        z = rng.standard_normal((size, len(self.mean)))
        if not self.learned:
            return self.mean + self.fixed.inverse().root_transposed(z.T).T
        with np.errstate(all="ignore"):
            return self.mean + z / np.sqrt(self.diagonal(values))

    def _has_flat_intercept(self, design: Design) -> bool:
        return design.intercept is not None and bool(self.flat[design.intercept])

    def column_size(self, term: SharedPrior, data: Observations) -> float:
        """The rms length of a row over a term's columns, which are centred if the formula's intercept is flat."""
        if term.of_smooth:  # Its bends are scaled to that.
            return 1.0
        step = max(1, data.n_rows // _SAMPLED_ROWS)
        columns = np.asarray(data.X[::step], dtype=np.float64)[:, term.columns]
        if self._has_flat_intercept(data.design):
            columns = columns - columns.mean(axis=0)
        with np.errstate(over="ignore"):
            return float(np.sqrt(np.sum(columns**2) / len(columns)))

    def typical_size(self, term: SharedPrior, data: Observations | Summaries) -> float:
        """The coefficient size at which a term's columns, together, would explain all of y."""
        if isinstance(data, Summaries):
            sums_of_squares = np.sum([group.gram.hi.diagonal() for group in data.groups], axis=0)  # Of [X y].
            return float(np.sqrt(sums_of_squares[-1] / or_one(sums_of_squares[term.columns].sum())))

        step = max(1, data.n_rows // _SAMPLED_ROWS)
        residuals = data.y[::step] - np.asarray(data.X[::step], dtype=np.float64) @ self.mean
        if self._has_flat_intercept(data.design):
            residuals = residuals - residuals.mean()
        with np.errstate(all="ignore"):
            return float(np.sqrt(np.mean(residuals**2)) / self.column_size(term, data))

    def on(self, data: Observations | Summaries) -> Coefficients:
        """This prior, with a `Parameter` for each learned sd or precision, in units that suit the data."""

        def parameter(term: SharedPrior) -> Parameter:
            sd_power = 1 if term.is_sd else -2
            is_precision = not term.is_sd
            return Parameter.of(
                term.name,
                term.prior,
                or_one(self.typical_size(term, data)) ** sd_power,
                sd_power=sd_power,
                levels_off_at_infinity=is_precision,
                may_be_infinite=is_precision,
                reach=_reach(term, data),
            )

        return replace(self, parameters=tuple(parameter(term) for term in self.learned if term.entry is None))


def _reach(term: SharedPrior, data: Observations | Summaries) -> Callable[[], float] | None:
    """The `reach` of a learned prior. A smooth needs one only where its knots crowd, and its finest bends are tiny."""
    if not term.of_smooth or isinstance(data, Summaries):
        return partial(_log_condition_number, data)
    step = max(1, data.n_rows // _SAMPLED_ROWS_FOR_SVD)
    norms = np.linalg.norm(data.X[::step, term.columns], axis=0)
    norms = norms[norms > 0]
    log_ratio = float(np.ptp(np.log(norms))) if len(norms) else 0.0
    return partial(float, log_ratio) if log_ratio > _LOG_RATIO_OF_EVEN_BENDS else None


def _log_condition_number(data: Observations | Summaries) -> float:
    """Estimate the log of X's condition number, which is how far coefficients may exceed their `typical_size`.

    They do so where columns differ in size or nearly cancel. The estimate is the ratio of the largest column's norm to
    the smallest's, over the least singular value of the unit columns.
    """
    if isinstance(data, Summaries):
        gram = np.sum([group.gram.hi[:-1, :-1] for group in data.groups], axis=0)
        norms = np.sqrt(gram.diagonal())
        nonzero = np.flatnonzero(norms)
        cosines = gram / np.outer(norms, norms).clip(1e-300)
        singular_values = np.sqrt(np.abs(np.linalg.eigvalsh(cosines[np.ix_(nonzero, nonzero)])))
    else:
        step = max(1, data.n_rows // max(_SAMPLED_ROWS_FOR_SVD, 4 * data.X.shape[1]))
        X = np.asarray(data.X[::step], dtype=np.float64)
        norms = np.linalg.norm(X, axis=0)
        nonzero = np.flatnonzero(norms)
        sampled = nonzero[:: max(1, len(nonzero) // (4 * len(X)))]  # Of a wide matrix, four columns for each row.
        singular_values = np.linalg.svd(X[:, sampled] / norms[sampled], compute_uv=False)

    if not len(nonzero):
        return 0.0
    least = singular_values[singular_values > _NULL_SINGULAR_VALUE].min()
    return float(np.log(norms.max() / norms[nonzero].min() / least))


def lay_out(
    argument: str | None, spread: Any, mean: Any, design: Design, smooths: Mapping[str, str] = MappingProxyType({})
) -> Coefficients:
    """Lay the checked prior arguments of a Model out over a design's columns.

    `spread` is the value of `argument`, which is "prior_sd", "prior_precision", "prior_cov", or None for a flat prior.
    `smooths` gives the key in it of each smooth. The arguments do not cover any effects among the coefficients, which
    get a mean of 0 and a precision of 1.
    """
    n_hidden = len(design.coef_names) - design.n_shown
    if not n_hidden:
        return _lay_out(argument, spread, mean, design)

    names = design.coef_names[: design.n_shown]
    shown: Any = SimpleNamespace(coef_names=names, terms=design.terms, intercept=design.intercept)
    of_shown = {key: entry for key, entry in spread.items() if key not in smooths.values()} if smooths else spread
    prior = _lay_out(argument, of_shown, mean, shown)
    is_diagonal = prior.values.ndim == 1
    values = np.r_[prior.values, np.ones(n_hidden)] if is_diagonal else block_diag(prior.values, np.eye(n_hidden))

    prior = replace(prior, mean=np.pad(prior.mean, (0, n_hidden)), values=values)
    for smooth in design.smooths:
        prior = _with_smooth(prior, smooth, str(argument), smooths[smooth.name], spread[smooths[smooth.name]])
    return prior


def _with_smooth(prior: Coefficients, smooth: Smooth, argument: str, key: str, entry: Any) -> Coefficients:
    """Each of its curves gets a flat line, and bends whose sd or precision is `entry`."""
    if not isinstance(entry, float | Prior):
        fault = f"{argument}[{key!r}] is for the size of the whole bend, so it must be one number or one prior."
        raise InputError(fault, argument=argument)
    is_sd = argument == "prior_sd"
    values = prior.values.copy()
    learned = list(prior.learned)
    for suffix, entries in zip(smooth.suffixes, smooth.curves.values(), strict=True):
        bends = np.arange(entries.start + 1, entries.stop)
        values[entries.start] = 0.0
        if isinstance(entry, Prior):
            learned.append(SharedPrior(f"{argument}.{key}{suffix}", key, bends, entry, is_sd, of_smooth=True))
        else:
            values[bends] = entry**-2.0 if is_sd else entry
    return replace(prior, values=values, learned=tuple(learned))


def _lay_out(argument: str | None, spread: Any, mean: Any, design: Design) -> Coefficients:
    if isinstance(mean, Labelled):
        mean = mean.in_order(design.coef_names, "prior_mean")
    if argument and isinstance(spread, Labelled):
        spread = spread.in_order(design.coef_names, argument)

    means = _per_column(mean, "prior_mean", design, default=0.0)
    if argument is None:
        return Coefficients(means, np.zeros(len(design.coef_names)))
    if isinstance(spread, np.ndarray) and spread.ndim == 2:
        _require_size(len(spread), argument, design)
        return Coefficients(means, spread, is_covariance=argument == "prior_cov")

    learned = _shared_priors(spread, argument, design)
    is_sd = argument == "prior_sd"
    flat_value = np.inf if is_sd else 0.0
    values = _per_column(spread, argument, design, default=flat_value)
    if isinstance(spread, float | Prior) and design.intercept is not None:
        values[design.intercept] = flat_value  # One value for all the coefficients leaves the intercept flat.

    precision = values**-2.0 if is_sd else values
    is_scalar = isinstance(spread, float) and bool(precision.any())
    return Coefficients(means, precision, learned=learned, is_scalar=is_scalar)


def _shared_priors(spread: Any, argument: str, design: Design) -> tuple[SharedPrior, ...]:
    """The sets of columns whose prior is learned: all but the intercept, or those of each key that has a `Prior`."""
    is_sd = argument == "prior_sd"
    if isinstance(spread, Mapping):
        return tuple(
            SharedPrior(f"{argument}.{key}", key, _columns(key, argument, design), entry, is_sd)
            for key, entry in spread.items()
            if isinstance(entry, Prior)
        )
    if not isinstance(spread, Prior):
        return ()

    columns = np.array([index for index in range(len(design.coef_names)) if index != design.intercept], dtype=int)
    if not len(columns):
        raise InputError(
            Argument(argument), " is learned, but the only coefficient is the intercept, which it leaves flat."
        )
    return (SharedPrior(argument, None, columns, spread, is_sd),)


def _per_column(value: Any, argument: str, design: Design, default: float) -> Array:
    """An argument as a number for each column: 1 where it is learned, and `default` where a dict does not name it."""
    size = len(design.coef_names)
    if isinstance(value, float | Prior):
        return np.full(size, 1.0 if isinstance(value, Prior) else value)
    if not isinstance(value, Mapping):
        _require_size(len(value), argument, design)
        return np.array(value)

    vector = np.full(size, default)
    key_of_column: dict[int, str] = {}
    for key, entry in value.items():
        columns = _columns(key, argument, design)
        if np.ndim(entry) and len(entry) != len(columns):
            raise InputError(
                f"{argument}[{key!r}] has {len(entry)} entries, but {key!r} has {len(columns)} columns.",
                argument=argument,
            )
        for column in columns:
            if key_of_column.setdefault(column, key) != key:
                raise InputError(
                    Argument(argument),
                    f" covers {design.coef_names[column]!r} twice, under {key_of_column[column]!r} and {key!r}.",
                    cure="Keep one of them.",
                )
        vector[columns] = 1.0 if isinstance(entry, Prior) else entry
    return vector


def _columns(key: str, argument: str, design: Design) -> Array:
    """The positions of the columns that a dict's `key` names: all those of a term, or a single coefficient's."""
    if key in design.terms:
        return np.array(design.terms[key], dtype=int)
    if key in design.coef_names:
        return np.array([design.coef_names.index(key)])
    terms = [term for term in design.terms if term not in design.coef_names]
    raise InputError(
        f"{argument} names {key!r}, which is not in the model. The coefficients are {listed(design.coef_names, 30)}"
        + (f", and the terms {listed(terms, 30)}." if terms else ".")
        + near_miss(key, [*design.coef_names, *terms])
    )


def _require_size(size: int, argument: str, design: Design) -> None:
    if size != len(design.coef_names):
        raise InputError(
            Argument(argument),
            f" is for {size} coefficients, but the model has {len(design.coef_names)}: {listed(design.coef_names)}.",
            cure="Give an entry for each, or a dict by name.",
        )
