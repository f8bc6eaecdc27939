"""The public `Distribution`, and the simple kinds of it: draws, plug-in estimates, and parts of another."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bayes_wreg._common import Array, Seed, choice, count, frozen, generator, probability, require_memory, slices
from bayes_wreg._errors import Argument, InputError, warn
from bayes_wreg._numbers import floats
from bayes_wreg._results.labels import Labels, NoEntryError, matrix_over, positions
from bayes_wreg._results.marginals import Empirical, Marginals

if TYPE_CHECKING:
    import pandas as pd

Key: TypeAlias = Hashable | slice | Sequence[Hashable] | Array
_DRAWS = 200_000
"""How many stand in for a distribution function that has no closed form."""


class Distribution(ABC):
    """The posterior of one number, or the joint posterior of several.

    Its arrays are read-only float64, computed on first use. Indexing it by position, by name, or by a list, slice or
    mask gives the `Distribution` of those entries. An integer is always a position, so the label 3 is written "3". It
    has no length, and is not iterable.

    Notes
    -----
    Quantiles of a Gaussian or a mixture need no draws. Only `linear` of learned values, or of new measurements with
    Student-t noise, takes its quantiles from 200,000 draws with a fixed seed.

    ``dist["wt"]``, ``dist[0]`` and ``dist[["a", "b"]]`` are distributions too. An integer is always a position, so
    the label 3 is ``"3"``.

    Examples
    --------
    >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
    >>> post.coef["x"]
    Distribution(mean=1.5, sd=0.316228)
    >>> print(post.coef["Intercept"].cdf(0).round(3))
    0.151
    """

    _shape: tuple[int, ...]
    _labels: tuple[Labels, ...] = ()
    """For each axis, or empty if none has any."""
    _what = "these values"
    _title: Hashable = 0
    """What one number is called in a table."""
    __iter__ = None

    @property
    def names(self) -> list[Hashable] | None:
        """The label of each entry, or None if they have none. With two axes, (row, column) pairs, row by row."""
        if all(labels is None for labels in self._labels):
            return None
        axes = [
            range(size) if labels is None else labels for size, labels in zip(self._shape, self._labels, strict=True)
        ]
        return list(axes[0] if len(axes) == 1 else itertools.product(*axes))

    @property
    def mean(self) -> Array:
        """The mean: (M,), or 0-d for one number."""
        return self._result(self._mean, 1)

    @property
    def sd(self) -> Array:
        """The standard deviation, shaped as `mean`. It never builds `cov`."""
        return self._result(self._sd, 2)

    @property
    def cov(self) -> Array:
        """The covariance: (M, M), or the 0-d variance of one number."""
        require_memory(3.0 * self._size**2, f"A covariance of {self._size:,} values", "Use sd, or ask for fewer.")
        covariance = self._cov
        if (absent := self._absent(2)) is not None:
            covariance = np.where(absent[:, None] | absent, np.nan, covariance)
        return frozen(covariance.reshape(self._shape * 2))

    def quantile(self, q: ArrayLike) -> Array:
        """The value below which each entry lies with probability `q`: exact for a Gaussian or a mixture.

        Parameters
        ----------
        q
            A probability, or a vector of them.

        Returns
        -------
        numpy.ndarray
            Shaped as `mean`, with a last axis for a vector `q`.
        """
        levels = floats(q, "q")
        if levels.ndim > 1 or not np.all((levels >= 0) & (levels <= 1)):
            raise InputError(Argument("q"), " must be a probability from 0 to 1, such as 0.5, or a vector of them.")
        result = self._by_value(levels.size, lambda _, each: each.quantile(np.tile(levels.ravel(), (each.size, 1))))
        return result.reshape(self._shape + levels.shape)

    def cdf(self, x: ArrayLike) -> Array:
        """The probability that each entry is at most `x`: exact for a Gaussian or a mixture.

        Parameters
        ----------
        x
            Values that broadcast against `mean`.

        Returns
        -------
        numpy.ndarray
            Of the broadcast shape.
        """
        values = floats(x, "x")
        if np.isnan(values).any():
            raise InputError(Argument("x"), " has missing values (NaN).", cure="Give numbers.")
        try:
            values, owner = np.broadcast_arrays(values, np.arange(self._size).reshape(self._shape))
        except ValueError:
            fault = f" has shape {values.shape}, which does not broadcast against {self._shape}."
            raise InputError(Argument("x"), fault, cure="For several values at each entry, pass x[:, None].") from None
        order, result = np.argsort(owner, axis=None, kind="stable"), np.empty(values.size)
        own = values.ravel()[order].reshape(self._size, values.size // max(1, self._size))
        result[order] = self._by_value(own.shape[1], lambda where, each: each.cdf(own[where])).ravel()
        return result.reshape(values.shape)

    def interval(self, prob: float = 0.95, *, kind: Literal["eti", "hdi"] = "eti") -> Array:
        """The credible interval of each entry.

        Parameters
        ----------
        prob
            The probability that it holds.
        kind
            "eti" leaves equal tails out. "hdi" is the shortest single interval.

        Returns
        -------
        numpy.ndarray
            Shaped as `mean`, with (lower, upper) on a last axis.
        """
        prob = probability(prob)
        if choice(kind, "kind", ("eti", "hdi")) == "eti":
            return self.quantile([(1 - prob) / 2, (1 + prob) / 2])
        return self._by_value(2, lambda _, each: each.shortest(prob)).reshape(*self._shape, 2)

    def linear(self, A: ArrayLike | Mapping[Hashable, float]) -> Distribution:
        """The distribution of A times the vector, with all its correlations.

        Parameters
        ----------
        A
            M numbers for one combination, or a (K, M) matrix for K. A dict, Series or DataFrame goes by `names`.

        Returns
        -------
        Distribution

        Examples
        --------
        >>> post = bw.Model("y ~ x").fit({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}, noise_sd=1)
        >>> post.predict({"x": [4, 2]}).linear([1, -1])
        Distribution(mean=3., sd=0.632456)
        """
        if len(self._shape) > 1:
            raise InputError(
                f"linear takes a vector, but these have shape {self._shape}.", cure="Index them first, as in [:, 0]."
            )
        matrix = matrix_over(A, self._size, self.names)
        result = self._linear(np.atleast_2d(matrix))
        if matrix.ndim == 1:
            return result._alone(0)
        return result._labelled(list(getattr(A, "index", ())) if hasattr(A, "iloc") else None)

    def to_frame(self, prob: float = 0.95) -> pd.DataFrame:
        """Tabulate each entry, as `Posterior.summary` does.

        Parameters
        ----------
        prob
            The probability that each equal-tailed interval holds.

        Returns
        -------
        pandas.DataFrame
            The columns `mean`, `sd`, `lower` and `upper`, indexed by `names`.
        """
        import pandas as pd

        table = np.column_stack([self.mean.ravel(), self.sd.ravel(), self.interval(prob).reshape(-1, 2)])
        names = self.names if self._shape else [self._title]
        return pd.DataFrame(table, None if names is None else pd.Index(names), ["mean", "sd", "lower", "upper"])

    def __getitem__(self, key: Key | tuple[Key, ...]) -> Distribution:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self._shape):
            cure = "For several entries, give a list." if self._shape else "It is one number: use it as it is."
            raise NoEntryError(f"This Distribution has shape {self._shape}, so it has no entry {key!r}.", cure=cure)
        axes = zip(self._shape, self._labels or [None] * len(self._shape), strict=True)
        chosen = [
            (positions(each, size, labels), labels)
            for each, (size, labels) in zip([*keys, *[slice(None)] * len(self._shape)], axes, strict=False)
        ]
        flat = np.ravel_multi_index(np.ix_(*(at.ravel() for at, _ in chosen)), self._shape).ravel()
        result = self._take(flat)
        result._shape, result._what = tuple(len(at) for at, _ in chosen if at.ndim), self._what
        result._labels = tuple(None if labels is None else [labels[i] for i in at] for at, labels in chosen if at.ndim)
        if not result._shape:
            result._title = (self.names or range(self._size))[flat[0]]
        return result

    def sample(self, size: int, *, rng: Seed = None) -> Array:
        """Draw all the entries jointly.

        Parameters
        ----------
        size
            The number of draws.
        rng
            A seed or a NumPy Generator.

        Returns
        -------
        numpy.ndarray
            With `size` as the first axis.
        """
        size = count(size, "size", 0)
        require_memory(3.0 * size * self._size, f"{size:,} draws of {self._size:,} values", "Ask for fewer.")
        draws = self._sample(size, generator(rng)) if size and self._size else np.empty(0)
        return draws.reshape(size, *self._shape)

    def __repr__(self) -> str:
        mean, sd = (np.array2string(each, precision=6, threshold=12) for each in (self.mean, self.sd))
        return f"Distribution(mean={mean}, sd={sd})"

    def _alone(self, title: Hashable) -> Self:
        """A new distribution of one value, as a scalar."""
        self._shape, self._labels, self._title = (), (), title
        self._what = repr(title) if title else self._what
        return self

    def _labelled(self, labels: Labels) -> Self:
        """A new distribution of a vector, with these names."""
        self._labels = (labels,)
        return self

    def _by_value(self, width: int, answer: Callable[[Array, Marginals], Array]) -> Array:
        result = np.full((self._size, width), np.nan)
        for where, marginals in self._marginals() if result.size else ():
            result[where] = answer(where, marginals)
        return result

    def _take(self, which: Array) -> Distribution:
        """A new distribution, of these entries."""
        return Selection(self, which)

    def _linear(self, A: Array) -> Distribution:
        """A new distribution, of the (K, M) matrix times the entries."""
        return Combination(self, A)

    def _has_no_moment_in(self, A: Array, order: int) -> Array | None:
        """`_has_no_moment` for combinations, each of which is taken to have the heaviest tails among its entries."""
        lacks = self._has_no_moment(order)
        return None if lacks is None else (A[:, lacks] != 0).any(axis=1)

    def _sample_of(self, part: Callable[[Array], Array], size: int, rng: np.random.Generator) -> Array:
        """Draws of some `part` of the entries, without holding all of them."""
        counts = (each.stop - each.start for each in slices(size, 2**23 // max(1, self._size)))
        return np.vstack([part(self._sample(each, rng).reshape(each, -1)) for each in counts])

    @property
    def _size(self) -> int:
        return math.prod(self._shape)

    def _result(self, values: Array, order: int) -> Array:
        absent = self._absent(order)
        return frozen((values if absent is None else np.where(absent, np.nan, values)).reshape(self._shape))

    def _absent(self, order: int) -> Array | None:
        absent = self._has_no_moment(order)
        if absent is None or not absent.any():
            return None
        warn(
            f"The posterior of {self._what} has tails so heavy that its {'mean' if order == 1 else 'sd'} does not "
            "exist or cannot be had from draws, and is given as NaN.",
            cure="Use interval(), more rows, or a prior with lighter tails.",
        )
        return absent

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        """The standard errors of the means and of the sds, (M,) each: zero unless they come from draws."""
        return np.zeros(self._size), np.zeros(self._size)

    def _has_no_moment(self, order: int) -> Array | None:
        """The mask of values without a moment of this order."""
        return None

    @property
    @abstractmethod
    def _mean(self) -> Array: ...

    @property
    @abstractmethod
    def _cov(self) -> Array: ...

    @property
    def _sd(self) -> Array:
        return np.sqrt(self._cov.diagonal())

    @abstractmethod
    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        """Blocks of entries: their positions, and their distribution functions. An entry in none has NaN."""

    @abstractmethod
    def _sample(self, size: int, rng: np.random.Generator) -> Array: ...


class Estimate(Distribution):
    """An optimised value, whose spread is not known."""

    def __init__(self, values: Array) -> None:
        self._values, self._shape = values.ravel(), values.shape

    @property
    def _mean(self) -> Array:
        return self._values

    @property
    def _cov(self) -> Array:
        return np.full((self._size,) * 2, np.nan)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        return iter(())

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return np.tile(self._values, (size, 1))

    def _linear(self, A: Array) -> Distribution:
        return Estimate(np.where(A == 0, 0, A * np.where(A == 0, 0, self._values)).sum(axis=1))


class Selection(Distribution):
    """Some entries of another distribution."""

    def __init__(self, whole: Distribution, which: Array) -> None:
        self._whole, self._which, self._shape = whole, which, which.shape

    def _has_no_moment(self, order: int) -> Array | None:
        lacks = self._whole._has_no_moment(order)
        return None if lacks is None else lacks[self._which]

    @property
    def _mean(self) -> Array:
        return self._whole._mean[self._which]

    @property
    def _sd(self) -> Array:
        return self._whole._sd[self._which]

    @property
    def _cov(self) -> Array:
        if self._size == 1:
            return np.diag(self._sd**2)
        require_memory(3.0 * self._whole._size**2, f"A covariance among {self._whole._size:,} values", "Ask for fewer.")
        return self._whole._cov[np.ix_(self._which, self._which)]

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        for where, marginals in self._whole._marginals():
            local = np.full(self._whole._size, -1)
            local[where] = np.arange(len(where))
            if len(inside := np.flatnonzero(local[self._which] >= 0)):
                yield inside, marginals.take(local[self._which[inside]])

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return self._whole._sample_of(lambda draws: draws[:, self._which], size, rng)

    def _linear(self, A: Array) -> Distribution:
        wide = np.zeros((self._whole._size, len(A)))
        np.add.at(wide, self._which, A.T)
        return self._whole._linear(wide.T)


class Combination(Distribution):
    """A times another distribution that is no mixture of Gaussians. Its moments are exact, and the rest is drawn."""

    def __init__(self, whole: Distribution, A: Array) -> None:
        self._whole, self._A, self._shape = whole, A, A.shape[:1]

    def _has_no_moment(self, order: int) -> Array | None:
        return self._whole._has_no_moment_in(self._A, order)

    @property
    def _mean(self) -> Array:
        return self._A @ self._whole._mean

    @cached_property
    def _cov(self) -> Array:
        return self._A @ self._whole._cov @ self._A.T

    @cached_property
    def _empirical(self) -> Marginals:
        return Empirical(self.sample(_DRAWS, rng=0).reshape(_DRAWS, -1))

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        yield np.arange(self._size), self._empirical

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return self._whole._sample_of(lambda draws: draws @ self._A.T, size, rng)


class Draws(Distribution):
    """Equally weighted draws, along the first axis.

    Under Student's t, the quantiles come from `widened` draws, and the moments stay those of the normal ones.
    """

    def __init__(self, draws: Array, widened: Array | None = None) -> None:
        self._shape = draws.shape[1:]
        self._draws = draws.reshape(len(draws), -1)
        self._widened = self._draws if widened is None else widened.reshape(len(widened), -1)

    @cached_property
    def _pareto_k(self) -> Array:
        """Of each value's heavier tail, whose moments exist below the order 1/k."""
        from bayes_wreg._results.pareto import pareto_k

        with np.errstate(all="ignore"):
            return np.array([pareto_k(draws) for draws in self._draws.T])

    def _has_no_moment(self, order: int) -> Array | None:
        # An average of draws settles only for k below 0.7 (Vehtari et al. 2024), and a power multiplies k. A pole
        # that few draws come near leaves k low, but gives one draw much of the variance.
        deviations = self._draws - self._mean
        squares = (deviations / np.abs(deviations).max(axis=0).clip(1e-300)) ** 2
        dominated = squares.max(axis=0) > max(0.5 / order**3, 50 / len(squares)) * squares.sum(axis=0)
        return ~(self._pareto_k * order <= 0.7) | (dominated & (self._pareto_k > 0.1))

    @cached_property
    def _mean(self) -> Array:
        return self._draws.mean(axis=0)

    @property
    def _sd(self) -> Array:
        with np.errstate(over="ignore"):  # Only with tails that leave no sd.
            return self._draws.std(axis=0)

    @property
    def _cov(self) -> Array:
        return weighted_covariance(self._draws, np.full(len(self._draws), 1 / len(self._draws)))

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        yield np.arange(self._size), Empirical(self._widened)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return rng.choice(self._widened, size, replace=size > len(self._widened))

    def _linear(self, A: Array) -> Distribution:
        return Draws(self._draws @ A.T, self._widened @ A.T)


def weighted_covariance(points: Array, weights: Array) -> Any:
    """The covariance of weighted rows."""
    deviations = np.sqrt(weights)[:, None] * (points - weights @ points)
    return deviations.T @ deviations


def draw_errors(first: Array, second: Array, sd: Array, chains: int) -> tuple[Array, Array]:
    """Standard errors of a mean and an sd, from each draw's contributions (B, M) to the mean and to the variance."""
    if not chains:
        return np.zeros(len(sd)), np.zeros(len(sd))
    from arviz_stats.base import array_stats

    def error(terms: Array) -> Array:
        with np.errstate(all="ignore"):
            errors = array_stats.mcse(terms.reshape(chains, -1, terms.shape[1]), chain_axis=0, draw_axis=1)
        return np.where(np.ptp(terms, axis=0) > 0, errors, 0.0)

    return error(first), error(second) / (2 * np.maximum(sd, 1e-300))
