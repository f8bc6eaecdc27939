"""The posterior of the coefficients, of the curve, and of new measurements: a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, memory_limit, slices, units_of
from bayes_wreg._data.records import Observations
from bayes_wreg._inference.tails import PROBE_GAP
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._results.distribution import Distribution, draw_errors, weighted_covariance
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.mapped import Affine, Mapped
from bayes_wreg._results.marginals import Marginals
from bayes_wreg._results.moments import curve_has_no_moment

_MOST_MOMENTS = 2**22
"""How many pairs of a component and a value have their moments held at once."""
_BYTES_PER_MOMENT = 256
"""Where each block costs a solve, blocks grow until memory has this many bytes for each such pair."""
_MARGINALS_BLOCK = 2**18
"""How many such pairs have their quantiles or densities computed at once."""
_MOST_BEFORE_SQUARING = 1e145
"""The square of this, and a variance of many times that, are within float64."""


def _picking(positions: Array, size: int) -> Query:
    """The query whose matrix holds these rows of the identity."""
    return Query((positions[:, None] == np.arange(size)).astype(float))


class Predictive(Distribution):
    """The posterior of the M values of `query`, as a mixture over the fit's B components.

    `rows` are those that the query was made from. With `observed`, their noise is added.
    """

    def __init__(
        self, fit: Fit, query: Query = COEFFICIENTS, rows: Observations | None = None, observed: bool = False
    ) -> None:
        self._fit = fit
        self._query = query
        self._rows = rows
        self._shape = (fit.problem.size(query),)
        self._noise = fit.problem.likelihood.of(rows.noise) if rows is not None and observed else None
        self._what = "the coefficients" if query.X is None else "these predictions"
        self._labels = (fit.problem.data.design.coef_names,) if query.X is None else ()
        self._points = fit.learned.points[fit.active]
        self._values = fit.problem.split(self._points)

    @classmethod
    def at(cls, fit: Fit, rows: Observations, observed: bool = False) -> Predictive:
        """The curve at some rows."""
        return cls(fit, fit.problem.query(rows), rows, observed)

    @classmethod
    def of_coefficients(cls, fit: Fit) -> Predictive:
        """Those that a summary shows."""
        design = fit.problem.data.design
        coefficients = cls(fit, fit.problem.shown_coefficients)
        coefficients._what = "the coefficients"
        coefficients._labels = (design.coef_names[: design.n_shown],)
        return coefficients

    def query_of(self, names: list[str]) -> Query:
        """The query that picks out some coefficients, or linearised parameters, by name."""
        position = {name: index for index, name in enumerate((*(self.names or ()), *self._fit.linearised))}
        return _picking(np.array([position[name] for name in names], int), len(position))

    def _rows_of(self, which: Array) -> Query:
        """The query for some of these values."""
        return _picking(which, self._size) if self._query.X is None else self._query.take(which)

    def _take(self, which: Array) -> Distribution:
        if self._noise is not None or not self._query.is_combinable or self._query.X is None:
            return super()._take(which)
        self._verify()
        return Predictive(self._fit, self._rows_of(which))

    def _one_by_one(self, which: Array) -> Distribution:
        if self._query.X is None or len(which) >= self._size:
            return super()._one_by_one(which)
        self._verify()
        entries = Predictive(self._fit, self._query.take(which))
        entries._noise = self._noise and self._noise.of(self._noise.stated.rows_alone(which))
        return entries

    def _linear(self, A: Array) -> Distribution:
        self._verify()
        fit = self._fit
        noise = self._noise
        is_combinable = self._query.is_combinable
        if is_combinable and noise is None:
            return Predictive(fit, self._query.combined(A))
        if noise is not None and not noise.is_gaussian:
            return super()._linear(A)

        ones = np.ones(self._size)
        zeros = np.zeros(self._size)

        def map_at(point: Array) -> Affine:
            """Add the noise to the curve, then apply A. A query that was combined has applied A to the curve."""
            covariance = zeros
            if noise is not None:
                covariance = noise.stated.covariance.compact(*noise.scaling(fit.problem.split(point)))
            affine = Affine(ones, zeros, covariance).then(A)
            return replace(affine, gain=np.ones(len(A))) if is_combinable else affine

        query = self._query.combined(A) if is_combinable else self._query
        return Mapped(fit, query, map_at, lambda order: self._has_no_moment_in(A, order))

    def _verify(self) -> None:
        if self._rows is not None:
            self._rows.verify()

    def _noise_variance(self, points: Array, rows: slice = slice(None), size: Array | None = None) -> Array:
        """The variance (B, M) of the noise that is added, or under heavier tails its squared scale.

        `size` is the root mean square of the curve, which relative noise follows.
        """
        shape = (len(points), len(range(self._size)[rows]))
        if self._noise is None:
            return np.broadcast_to(0.0, shape)
        noise = self._noise.of(self._noise.stated.rows_alone(rows))
        values = self._fit.problem.split(points)
        return np.broadcast_to(noise.variance(values if size is None else {**values, MEAN: size}), shape)

    @property
    def _noise_follows_mean(self) -> bool:
        return self._noise is not None and self._noise.follows_mean

    def _with_noise(self, mean: Array, variance: Array, rows: slice, as_draws: bool) -> tuple[Array, Array, Array]:
        """The curve's moments in the components, and the noise's variance.

        A curve and noise that follows it are not Gaussian together. So for quantiles, `as_draws` takes one draw of it.
        """
        if not self._noise_follows_mean:
            return mean, variance, self._noise_variance(self._points, rows)
        if as_draws:
            mean = mean + np.sqrt(variance) * np.random.default_rng(0).standard_normal((len(mean), 1))
            variance = np.zeros(mean.shape)
        return mean, variance, self._noise_variance(self._points, rows, np.sqrt(mean**2 + variance))

    @cached_property
    def _units(self) -> Array | float:
        """What the values are divided by before they are squared. That of `a` in a·exp(k·year) may be 10⁻²⁰⁰.

        They suit the value at the mode, unless other components exceed that by so much that their squares overflow.
        """
        if self._fit.learned.is_single or not self._may_be_extreme:
            return self._units_at_mode
        largest = np.abs(self._moments_in_units_at_mode[0]).max(axis=0)
        return self._units_at_mode * np.maximum(1, largest / _MOST_BEFORE_SQUARING)

    @property
    def _may_be_extreme(self) -> bool:
        """Whether the values are an equation's coefficients, which need not be of the size of the data."""
        return not (self._fit.problem.mean.has_fixed_columns or self._query.inputs)

    @cached_property
    def _units_at_mode(self) -> Array | float:
        return units_of(self._fit.central.mean(self._query)) if self._may_be_extreme else 1.0

    def _query_in(self, units: Array | float) -> Query:
        return self._query if np.all(units == 1) else self._query.combined(np.diag(1 / np.asarray(units)))

    @cached_property
    def _query_in_units(self) -> Query:
        return self._query_in(self._units)

    @cached_property
    @np.errstate(over="ignore")
    def _moments_in_units_at_mode(self) -> tuple[Array, Array]:
        self._verify()
        return self._fit.moments(self._query_in(self._units_at_mode))

    @cached_property
    def _all_moments(self) -> tuple[Array, Array]:
        """The means and variances (B, M) of the curve in each component, in `_units`."""
        if np.all(self._units == self._units_at_mode):
            return self._moments_in_units_at_mode
        return self._fit.moments(self._query_in_units)

    def _reuse_moments_of(self, other: Predictive) -> None:
        """Take over whatever moments of the curve another distribution of the same query has computed."""
        for name in vars(other).keys() & {"_units_at_mode", "_units", "_moments_in_units_at_mode", "_all_moments"}:
            vars(self)[name] = vars(other)[name]

    @property
    def _solves_again(self) -> bool:
        """Whether there are several blocks, each of which costs a solve of all the fitted rows at every point."""
        many = len(self._points) > 1 and len(self._points) * self._size > _MOST_MOMENTS
        return many and bool(self._query.inputs) and not (self._fit.solver.batched or self._noise_follows_mean)

    def _blocks(self, as_draws: bool = False) -> Iterator[tuple[Array, Array, Array]]:
        """The components' means, curve variances and noise variances, for as many values at a time as memory suits."""
        n_components = len(self._points)
        if (
            self._query.X is None
            or self._query_in_units is not self._query
            or n_components == 1
            or n_components * self._size <= _MOST_MOMENTS
        ):
            yield self._with_noise(*self._all_moments, slice(None), as_draws)
            return

        self._verify()
        block_size = _MOST_MOMENTS
        if self._solves_again:
            block_size = max(block_size, int(memory_limit()) // _BYTES_PER_MOMENT)
        for rows in slices(self._size, block_size // n_components):
            yield self._with_noise(*self._fit.moments(self._query.take(rows)), rows, as_draws)

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        """Each value's distribution, as a mixture of Gaussians.

        Heavy-tailed noise is itself such a mixture, over multipliers of its precision. Each component is repeated for
        each multiplier, with a share of its weight.
        """
        n_components = len(self._points)
        shares = multipliers = np.ones((1, n_components))
        if self._noise is not None:
            shares, multipliers = self._noise.several_multipliers(self._values, n_components)
        weights = (shares * self._fit.weights).ravel()

        start = 0
        for mean, curve_variance, noise_variance in self._blocks(as_draws=True):
            for part in slices(mean.shape[1], _MARGINALS_BLOCK // len(weights)):
                means = np.tile(mean[:, part], (len(shares), 1))
                variances = curve_variance[:, part] + noise_variance[:, part] / multipliers[..., None]
                positions = start + np.arange(part.start, part.stop)
                marginals = self._fit.marginals(weights, means, variances.reshape(len(weights), -1))
                yield positions, marginals.times(np.broadcast_to(self._units, self._size)[positions])
            start += mean.shape[1]

    @property
    def _variance_ratio(self) -> Array | float:
        """The noise's variance over its squared scale."""
        return 1.0 if self._noise is None else self._noise.variance_ratio(self._values)

    @cached_property
    @np.errstate(over="ignore")  # Far beyond the data a variance may exceed float64, and is then infinite.
    def _mean_and_sd(self) -> Array:
        """(2, M), by the law of total variance."""
        if self._solves_again:
            return self._mean_and_sd_in_one_pass()

        weights = self._fit.weights
        blocks = [np.empty((2, 0))]
        for means, curve_variance, noise_variance in self._blocks():
            mean = means[0] + weights @ (means - means[0])
            variance = weights @ (curve_variance + self._variance_ratio * noise_variance + (means - mean) ** 2)
            blocks.append(np.array([mean, np.sqrt(variance)]))
        return np.hstack(blocks) * self._units

    def _mean_and_sd_in_one_pass(self) -> Array:
        """As `_mean_and_sd`, solving each component only once."""
        self._verify()
        weights = self._fit.weights
        mean, variance = self._fit.mean_and_variance(self._query)
        if self._noise is not None:
            for rows in slices(self._size, _MOST_MOMENTS // len(weights)):
                variance[rows] += weights @ (self._variance_ratio * self._noise_variance(self._points, rows))
        return np.array([mean, np.sqrt(variance)])

    @cached_property
    def _mean(self) -> Array:
        fit = self._fit
        if fit.learned.is_single or (self._query.X is None and fit.solver.batched and fit.problem.is_linear):
            self._verify()
            return fit.mean(self._query)
        return self._mean_and_sd[0]  # Here the sds come at little further cost.

    @property
    def _sd(self) -> Array:
        return self._mean_and_sd[1]

    @cached_property
    @np.errstate(over="ignore")  # Far beyond the data a variance may exceed float64, and is then infinite.
    def _cov(self) -> Array:
        self._verify()
        weights = self._fit.weights
        covariance = self._fit.within_covariance(self._query_in_units)
        if len(weights) > 1:
            covariance += weighted_covariance(self._all_moments[0], weights)
        if self._query_in_units is not self._query:
            with np.errstate(over="ignore"):
                covariance = covariance * self._units * np.reshape(self._units, (-1, 1))

        if self._noise is not None:
            values = self._values
            if self._noise_follows_mean:
                mean, variance = self._all_moments
                values = {**values, MEAN: np.sqrt(mean**2 + variance)}
            factor, extra_sd = self._noise.scaling(values)
            per_component = np.ones((len(weights), 1))
            noise_weights = (weights[:, None] * self._variance_ratio)[:, 0]
            stated = self._noise.stated.covariance
            stated.add_mean_to(covariance, factor * per_component, extra_sd * per_component, noise_weights)
        return covariance

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._verify()
        components = self._fit.choose(size, rng)
        widening = self._fit.widening(size, rng)
        draws = self._fit.draw(self._query, components, rng, widening)
        if self._noise is None:
            return draws
        return self._fit.with_noise_added(draws, self._noise, self._fit.learned.points[components], widening, rng)

    @cached_property
    def _orders(self) -> Array:
        """For each value, the order below which its moments exist."""
        learned = self._fit.learned
        orders = np.full(self._size, np.inf)
        if self._noise is not None:
            orders[self._noise_variance(self._points[:1])[0] > 0] = self._noise.moment_order(self._values)
        if learned.probes is None or learned.probe_orders is None:
            return orders

        # The probes are two points far out in each heavy tail of the hyperparameters.
        for pair, order in zip(learned.probes, learned.probe_orders, strict=True):
            curve = np.array([self._fit.solver.solve(point).variance(self._query_in_units) for point in pair])
            near, far = curve + self._noise_variance(pair)
            # Along a tail a variance either levels off or grows as the square of the value, by exp(2·gap).
            grows = far > near * np.exp(PROBE_GAP)
            orders[grows] = np.minimum(orders[grows], order)
        return orders

    def _has_no_moment(self, order: int) -> Array | None:
        fit_in_memory = len(self._points) * self._size <= _MOST_MOMENTS
        moments = (lambda: self._all_moments) if fit_in_memory else None
        return curve_has_no_moment(self._fit, self._query_in_units, self._orders, order, moments)

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        if not self._fit.learned.chains:
            return super()._monte_carlo_error()
        mean, variance, noise_variance = self._with_noise(*self._all_moments, slice(None), as_draws=False)
        variance = variance + self._variance_ratio * noise_variance
        units = self._units
        to_variance = variance + (mean - self._mean / units) ** 2
        mean_error, sd_error = draw_errors(mean, to_variance, self._sd / units, self._fit.learned.chains)
        return mean_error * units, sd_error * units
