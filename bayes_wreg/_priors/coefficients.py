"""The linear part: the Gaussian prior of the coefficients, laid out over a design's columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Design, Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._linalg.precision import Diagonal, Full, Precision
from bayes_wreg._priors.arguments import Labelled
from bayes_wreg._priors.families import Prior
from bayes_wreg._priors.parameter import Parameter, Values, or_one
from bayes_wreg._problem.query import Sensitivity


@dataclass(frozen=True, eq=False)
class SharedPrior:
    """Columns that share one learned prior sd or precision.

    `name` is its name in `hyper`, and `key` its key in the user's dict, if there was one.
    """

    name: str
    key: str | None
    columns: Array
    prior: Prior
    is_sd: bool

    def precision(self, values: Values) -> Any:
        return values[self.name] ** -2 if self.is_sd else values[self.name]


@dataclass(frozen=True, eq=False)
class Coefficients:
    """N(mean, H⁻¹) over the D coefficients.

    Attributes:
        values: H's diagonal (D,), or a (D, D) matrix: H itself, or its inverse if `is_covariance`.
            Zeros are flat coefficients. A learned column holds 1.
        is_scalar: Whether one fixed number covers all the columns, as in ridge regression.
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

    def diagonal(self, values: Values) -> Any:
        """H's diagonal (…, D) at learned `values` of shape (…), which may be tensors."""
        result = self.values
        for term in self.learned:
            inside = np.zeros(len(self.mean))
            inside[term.columns] = 1
            result = result * (1 - inside) + inside * term.precision(values)[..., None]
        return result

    @cached_property
    def fixed(self) -> Precision:
        """H, with 1 in each learned column."""
        return Diagonal(self.values) if self.values.ndim == 1 else Full.of(self.values, self.is_covariance)

    def precision(self, values: Values) -> Precision:
        """H at one point."""
        return Diagonal(self.diagonal(values)) if self.learned else self.fixed

    def pullback(self, values: Values, by: Sensitivity) -> dict[str, Array]:
        return {
            term.name: by.by_log_precision[..., term.columns].sum(axis=-1)
            * (-2 if term.is_sd else 1)
            / values[term.name]
            for term in self.learned
        }

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        """(size, D) draws from the prior, for a batch of `size` points."""
        z = rng.standard_normal((size, len(self.mean)))
        if not self.learned:
            return self.mean + self.fixed.inverse().root_transposed(z.T).T
        with np.errstate(all="ignore"):
            return self.mean + z / np.sqrt(self.diagonal(values))

    def column_size(self, term: SharedPrior, data: Observations) -> float:
        """The rms length of a row over a term's columns, which are centred if the formula's intercept is flat."""
        step = max(1, data.n_rows // 10_000)
        columns = np.asarray(data.X[::step], dtype=np.float64)[:, term.columns]
        if data.design.intercept is not None and self.flat[data.design.intercept]:
            columns = columns - columns.mean(axis=0)
        with np.errstate(over="ignore"):
            return float(np.sqrt(np.sum(columns**2) / len(columns)))

    def typical_size(self, term: SharedPrior, data: Observations | Summaries) -> float:
        """The coefficient size at which a term's columns, together, would explain all of y."""
        if isinstance(data, Summaries):
            diagonal = np.sum([group.gram.hi.diagonal() for group in data.groups], axis=0)
            return float(np.sqrt(diagonal[-1] / or_one(diagonal[term.columns].sum())))
        step = max(1, data.n_rows // 10_000)
        left = data.y[::step] - np.asarray(data.X[::step], dtype=np.float64) @ self.mean
        if data.design.intercept is not None and self.flat[data.design.intercept]:
            left = left - left.mean()
        with np.errstate(all="ignore"):
            return float(np.sqrt(np.mean(left**2)) / self.column_size(term, data))

    def on(self, data: Observations | Summaries) -> Coefficients:
        """With a parameter for each learned prior."""

        def parameter(term: SharedPrior) -> Parameter:
            sd_power, is_precision = 1 if term.is_sd else -2, not term.is_sd
            return Parameter.of(
                term.name,
                term.prior,
                or_one(self.typical_size(term, data)) ** sd_power,
                sd_power=sd_power,
                levels_off_at_infinity=is_precision,
                may_be_infinite=is_precision,
                reach=partial(_reach, data),
            )

        return replace(self, parameters=tuple(map(parameter, self.learned)))


def _reach(data: Observations | Summaries) -> float:
    """The log of how far coefficients may have to exceed their plain size, as columns differ in size or cancel."""
    if isinstance(data, Summaries):
        gram = np.sum([group.gram.hi[:-1, :-1] for group in data.groups], axis=0)
        sizes = np.sqrt(gram.diagonal())
        used = np.flatnonzero(sizes)
        singular = np.sqrt(np.abs(np.linalg.eigvalsh((gram / np.outer(sizes, sizes).clip(1e-300))[np.ix_(used, used)])))
    else:
        X = np.asarray(data.X[:: max(1, data.n_rows // max(1000, 4 * data.X.shape[1]))], dtype=np.float64)
        sizes = np.linalg.norm(X, axis=0)
        used = np.flatnonzero(sizes)
        some = used[:: max(1, len(used) // (4 * len(X)))]
        singular = np.linalg.svd(X[:, some] / sizes[some], compute_uv=False)
    if not len(used):
        return 0.0
    return float(np.log(sizes.max() / sizes[used].min() / singular[singular > 1e-13].min()))


def lay_out(argument: str | None, given: Any, mean: Any, design: Design) -> Coefficients:
    """The prior over a design's columns, from checked arguments. `argument` names the spelling of `given`."""
    size = len(design.coef_names)
    if isinstance(mean, Labelled):
        mean = mean.in_order(design.coef_names, "prior_mean")
    if argument and isinstance(given, Labelled):
        given = given.in_order(design.coef_names, argument)
    centre = _vector(mean, "prior_mean", design, 0.0)
    if argument is None:
        return Coefficients(centre, np.zeros(size))
    if isinstance(given, np.ndarray) and given.ndim == 2:
        _require_size(len(given), argument, design)
        return Coefficients(centre, given, is_covariance=argument == "prior_cov")

    is_sd = argument == "prior_sd"
    learned = []
    if isinstance(given, Prior):
        columns = np.array([index for index in range(size) if index != design.intercept], dtype=int)
        if not len(columns):
            raise InputError(
                Argument(argument), " is learned, but the only coefficient is the intercept, which it leaves flat."
            )
        learned.append(SharedPrior(argument, None, columns, given, is_sd))
    elif isinstance(given, Mapping):
        for key, entry in given.items():
            if isinstance(entry, Prior):
                learned.append(SharedPrior(f"{argument}.{key}", key, _columns(key, argument, design), entry, is_sd))
    flat = np.inf if is_sd else 0.0
    values = _vector(given, argument, design, flat)
    if isinstance(given, float | Prior) and design.intercept is not None:
        values[design.intercept] = flat
    precision = values**-2.0 if is_sd else values
    return Coefficients(
        centre, precision, learned=tuple(learned), is_scalar=isinstance(given, float) and bool(precision.any())
    )


def _vector(given: Any, argument: str, design: Design, absent: float) -> Array:
    size = len(design.coef_names)
    if isinstance(given, float | Prior):
        return np.full(size, 1.0 if isinstance(given, Prior) else given)
    if not isinstance(given, Mapping):
        _require_size(len(given), argument, design)
        return np.array(given)
    vector = np.full(size, absent)
    owner: dict[int, str] = {}
    for key, entry in given.items():
        columns = _columns(key, argument, design)
        if np.ndim(entry) and len(entry) != len(columns):
            raise InputError(
                f"{argument}[{key!r}] has {len(entry)} entries, but {key!r} has {len(columns)} columns.",
                argument=argument,
            )
        for column in columns:
            if owner.setdefault(column, key) != key:
                raise InputError(
                    Argument(argument),
                    f" covers {design.coef_names[column]!r} twice, under {owner[column]!r} and {key!r}.",
                    cure="Keep one of them.",
                )
        vector[columns] = 1.0 if isinstance(entry, Prior) else entry
    return vector


def _columns(key: str, argument: str, design: Design) -> Array:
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
