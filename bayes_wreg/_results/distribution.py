"""The public `Distribution`, and its simplest kinds: a plug-in estimate, and parts or combinations of another.

Each kind sets `_shape` and supplies `_mean`, `_cov`, `_marginals` and `_sample`, with its M entries in a flat vector.
The public members check their arguments, give the results their shape, and put NaN for moments that do not exist.
"""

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
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.labels import Labels, NoEntryError, matrix_over, positions
from bayes_wreg._results.marginals import Empirical, Marginals
from bayes_wreg._results.printing.caption import Caption, printout_of
from bayes_wreg._results.printing.printout import Printout

if TYPE_CHECKING:
    import pandas as pd

Key: TypeAlias = Hashable | slice | Sequence[Hashable] | Array
_DRAWS = 200_000
"""How many draws stand in for a distribution function that has no closed form."""
_MOST_DRAWS_AT_ONCE = 2**18
"""Even one number's draw may need dozens of others beside it, such as all the hyperparameters."""
_SAMPLE_BLOCK = 2**23
"""How many numbers are drawn at a time, where only a part of each draw is kept."""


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
    Coefficients of y ~ x
        mean     sd  lower 95%  upper 95%
    x  1.500  0.316      0.880      2.120
    >>> print(post.coef["Intercept"].cdf(0).round(3))
    0.151
    """

    _shape: tuple[int, ...]
    _labels: tuple[Labels, ...] = ()
    """The labels along each axis, or empty if no axis has any."""
    _what = "these values"
    """What a warning calls the entries."""
    _title: Hashable = 0
    """What one number is called in a table."""
    _caption = Caption()
    """What its printout says of it."""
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
    @shows_progress("Computing means")
    def mean(self) -> Array:
        """The mean: (M,), or 0-d for one number."""
        return self._where_it_exists(self._mean, 1)

    @property
    @shows_progress("Computing sds")
    def sd(self) -> Array:
        """The standard deviation, shaped as `mean`. It never builds `cov`."""
        return self._where_it_exists(self._sd, 2)

    @property
    @shows_progress("Computing the covariance")
    def cov(self) -> Array:
        """The covariance: (M, M), or the 0-d variance of one number."""
        require_memory(3.0 * self._size**2, f"A covariance of {self._size:,} values", "Use sd, or ask for fewer.")
        covariance = self._cov
        absent = self._warn_of_missing_moment(2)
        if absent is not None:
            covariance = np.where(absent[:, None] | absent, np.nan, covariance)
        return frozen(covariance.reshape(self._shape * 2))

    @shows_progress("Computing quantiles")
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

        def quantiles(_: Array, marginals: Marginals) -> Array:
            return marginals.quantile(np.tile(levels.ravel(), (marginals.size, 1)))

        return self._from_marginals(levels.size, quantiles).reshape(self._shape + levels.shape)

    @shows_progress("Computing probabilities")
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
            values, entry = np.broadcast_arrays(values, np.arange(self._size).reshape(self._shape))
        except ValueError:
            fault = f" has shape {values.shape}, which does not broadcast against {self._shape}."
            raise InputError(Argument("x"), fault, cure="For several values at each entry, pass x[:, None].") from None

        # Sort the values into a row for each entry, and the results back again.
        order = np.argsort(entry, axis=None, kind="stable")
        per_entry = values.size // max(1, self._size)
        by_entry = values.ravel()[order].reshape(self._size, per_entry)
        result = np.empty(values.size)
        result[order] = self._from_marginals(per_entry, lambda block, marginals: marginals.cdf(by_entry[block])).ravel()
        return result.reshape(values.shape)

    @shows_progress("Computing intervals")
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
        return self._from_marginals(2, lambda _, marginals: marginals.shortest(prob)).reshape(*self._shape, 2)

    @shows_progress("Combining")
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
        Linear combination
         mean     sd  lower 95%  upper 95%
        3.000  0.632      1.760      4.240
        """
        if len(self._shape) > 1:
            raise InputError(
                f"linear takes a vector, but these have shape {self._shape}.", cure="Index them first, as in [:, 0]."
            )
        matrix = matrix_over(A, self._size, self.names)
        result = self._linear(np.atleast_2d(matrix))
        result._caption = self._caption.of_combinations()
        if matrix.ndim == 1:
            return result._alone(0)
        return result._labelled(list(getattr(A, "index", ())) if hasattr(A, "iloc") else None)

    @shows_progress("Summarising")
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

    @shows_progress("Selecting")
    def __getitem__(self, key: Key | tuple[Key, ...]) -> Distribution:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self._shape):
            cure = "For several entries, give a list." if self._shape else "It is one number: use it as it is."
            raise NoEntryError(f"This Distribution has shape {self._shape}, so it has no entry {key!r}.", cure=cure)

        # Find the chosen positions along each axis. An axis that is indexed by a single key drops out.
        chosen = []
        shape = []
        kept_axes = []
        kept_labels: list[Labels] = []
        for axis, size in enumerate(self._shape):
            labels = self._labels[axis] if self._labels else None
            along_axis = positions(keys[axis] if axis < len(keys) else slice(None), size, labels)
            chosen.append(along_axis.ravel())
            if along_axis.ndim:
                shape.append(len(along_axis))
                kept_axes.append(axis)
                kept_labels.append(None if labels is None else [labels[position] for position in along_axis])

        flat = np.ravel_multi_index(np.ix_(*chosen), self._shape).ravel()
        result = self._take(flat)
        result._shape = tuple(shape)
        result._labels = tuple(kept_labels)
        result._what = self._what
        result._caption = self._caption.of_entries(flat, kept_axes)
        if not result._shape:
            result._title = (self.names or range(self._size))[flat[0]]
        return result

    @shows_progress("Drawing")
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
        cure = ("Ask for fewer draws with ", Argument("size"), ", or index the entries that you need first.")
        require_memory(3.0 * size * self._size, f"Making {size:,} draws of {self._size:,} values", cure)
        if not (size and self._size):
            return np.empty((size, *self._shape))

        rng = generator(rng)
        blocks = [self._sample(block.stop - block.start, rng) for block in slices(size, _MOST_DRAWS_AT_ONCE)]
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks)).reshape(size, *self._shape)

    @cached_property
    def _printout(self) -> Printout:
        """It is kept, since a notebook asks for both the text and the HTML."""
        return printout_of(self)

    @shows_progress("Summarising")
    def __repr__(self) -> str:
        return self._printout.text()

    @shows_progress("Summarising")
    def _repr_html_(self) -> str:
        return self._printout.html()

    def _alone(self, title: Hashable) -> Self:
        """Make this distribution of one value a scalar. It is changed in place, so it must be newly made."""
        self._shape = ()
        self._labels = ()
        self._title = title
        self._what = repr(title) if title else self._what
        return self

    def _labelled(self, labels: Labels) -> Self:
        """Name the entries of this vector. It is changed in place, so it must be newly made."""
        self._labels = (labels,)
        return self

    def _from_marginals(self, width: int, answer: Callable[[Array, Marginals], Array]) -> Array:
        """(M, width): the `answer` for each block of `_marginals`, and NaN for an entry that is in none."""
        result = np.full((self._size, width), np.nan)
        if result.size:
            for block, marginals in self._marginals():
                result[block] = answer(block, marginals)
        return result

    def _take(self, which: Array) -> Distribution:
        """A new distribution, of these entries."""
        return Selection(self, which)

    def _one_by_one(self, which: Array) -> Distribution:
        """These entries, at the least cost. Each has its right distribution, but they may lack their correlations."""
        return self if np.array_equal(which, np.arange(self._size)) else self._take(which)

    def _linear(self, A: Array) -> Distribution:
        """A new distribution, of the (K, M) matrix times the entries."""
        return Combination(self, A)

    def _has_no_moment_in(self, A: Array, order: int) -> Array | None:
        """`_has_no_moment` for combinations, each of which is taken to have the heaviest tails among its entries."""
        no_moment = self._has_no_moment(order)
        return None if no_moment is None else (A[:, no_moment] != 0).any(axis=1)

    def _sample_of(self, part: Callable[[Array], Array], size: int, rng: np.random.Generator) -> Array:
        """Draws of some `part` of the entries, without holding all of them."""
        counts = [block.stop - block.start for block in slices(size, _SAMPLE_BLOCK // max(1, self._size))]
        return np.vstack([part(self._sample(n_draws, rng).reshape(n_draws, -1)) for n_draws in counts])

    @property
    def _size(self) -> int:
        return math.prod(self._shape)

    def _where_it_exists(self, values: Array, order: int) -> Array:
        """Means (order 1) or sds (order 2) in the public shape, with NaN for those that do not exist."""
        absent = self._warn_of_missing_moment(order)
        return frozen((values if absent is None else np.where(absent, np.nan, values)).reshape(self._shape))

    def _warn_of_missing_moment(self, order: int) -> Array | None:
        """The mask of entries without a moment of this order, after a warning. It is None if all have one."""
        absent = self._has_no_moment(order)
        if absent is None or not absent.any():
            return None
        warn(
            f"The posterior of {self._what} has tails so heavy that its {'mean' if order == 1 else 'sd'} does not "
            "exist or cannot be had from draws, and is given as NaN.",
            cure="Use interval(), more rows, or a prior with lighter tails.",
        )
        return absent

    @property
    def _notes(self) -> list[str]:
        """For each entry, what is amiss with it, or an empty text."""
        return [""] * self._size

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
        self._values = values.ravel()
        self._shape = values.shape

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
        # An estimate may be infinite, and must not spoil a combination that gives it no weight.
        values = np.where(A == 0, 0, self._values)
        return Estimate(np.where(A == 0, 0, A * values).sum(axis=1))


class Selection(Distribution):
    """Some entries of another distribution."""

    def __init__(self, whole: Distribution, which: Array) -> None:
        self._whole = whole
        self._which = which
        self._shape = which.shape

    def _has_no_moment(self, order: int) -> Array | None:
        no_moment = self._whole._has_no_moment(order)
        return None if no_moment is None else no_moment[self._which]

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        mean_error, sd_error = self._whole._monte_carlo_error()
        return mean_error[self._which], sd_error[self._which]

    def _one_by_one(self, which: Array) -> Distribution:
        return self._whole._one_by_one(self._which[which])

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
        for block, marginals in self._whole._marginals():
            position_in_block = np.full(self._whole._size, -1)
            position_in_block[block] = np.arange(len(block))
            selected = position_in_block[self._which]
            inside = np.flatnonzero(selected >= 0)
            if len(inside):
                yield inside, marginals.take(selected[inside])

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return self._whole._sample_of(lambda draws: draws[:, self._which], size, rng)

    def _linear(self, A: Array) -> Distribution:
        wide = np.zeros((self._whole._size, len(A)))
        np.add.at(wide, self._which, A.T)
        return self._whole._linear(wide.T)


class Combination(Distribution):
    """A times another distribution that is no mixture of Gaussians. Its moments are exact, and the rest is drawn."""

    def __init__(self, whole: Distribution, A: Array) -> None:
        self._whole = whole
        self._A = A
        self._shape = A.shape[:1]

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


def weighted_covariance(points: Array, weights: Array) -> Any:
    """The covariance of weighted rows."""
    deviations = np.sqrt(weights)[:, None] * (points - weights @ points)
    return deviations.T @ deviations


def draw_errors(to_mean: Array, to_variance: Array, sd: Array, chains: int) -> tuple[Array, Array]:
    """Standard errors of a mean and an sd, from each draw's contributions (B, M) to the mean and to the variance."""
    if not chains:
        return np.zeros(len(sd)), np.zeros(len(sd))
    from arviz_stats.base import array_stats

    def error(terms: Array) -> Array:
        with np.errstate(all="ignore"):
            errors = array_stats.mcse(terms.reshape(chains, -1, terms.shape[1]), chain_axis=0, draw_axis=1)
        return np.where(np.ptp(terms, axis=0) > 0, errors, 0.0)

    # By the delta method, an sd's error is its variance's over twice the sd.
    return error(to_mean), error(to_variance) / (2 * np.maximum(sd, 1e-300))
