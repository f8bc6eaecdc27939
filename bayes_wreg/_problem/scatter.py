"""How far y scatters about the fixed terms, which is what sizes each `Auto()` prior.

A prior sized from y itself would widen with a trend that the model explains in full. With few rows or few levels, the
intervals would then widen with it. So the fixed terms are fitted first, by least squares, or by maximum likelihood
where some rows are limits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, log_ndtr

from bayes_wreg._common import EPS, LOG_2PI, Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._linalg.compensated import Double, product, times
from bayes_wreg._priors.coefficients import Coefficients

_CONFIDENCE = 0.9
"""The confidence level of an sd's upper limit. A half-normal prior of that size gives 95% intervals like Student's."""
_USELESS = 30.0
"""How many times the median error a row's must be for the row to say next to nothing, and so to be left out."""
_ENOUGH_ROWS = 2000
"""A sample of so many rows, or of four for each column, fixes the fixed terms well enough to size a prior."""
_ROUNDING = 100 * EPS
"""A scatter below this share of y is no scatter."""
_WIDEST_RATIO = 1e4
"""How far the scatter behind limits may lie from that of their face values. Beyond it there is no maximum."""
_PRIOR_CONFLICT = 1e-3
"""Least-squares coefficients whose χ² under their prior has a smaller p-value are in conflict with that prior."""
_REFINEMENTS = 3
"""The normal equations lose digits, which this many rounds of iterative refinement win back."""


@dataclass(frozen=True)
class Scatter:
    """The estimated `sd` of the rows about the fixed terms, and its degrees of freedom."""

    sd: float
    dof: float

    @property
    def upper_limit(self) -> float:
        """The largest sd that the rows leave plausible. It exceeds `sd` by much only where the rows are few."""
        return self.sd * math.sqrt(self.dof / chdtri(self.dof, _CONFIDENCE))


NO_SCATTER = Scatter(0.0, 1.0)


@dataclass(frozen=True)
class FittedCurve:
    """An equation's least-squares fit: the `residuals` of the rows at the positions `rows`, and how much it fitted."""

    rows: Array
    residuals: Array
    n_unknowns: int


def useful_rows(data: Observations) -> Observations:
    """The data without the rows whose errors are so large that they must not size a prior."""
    variance = data.noise.row_variance
    if variance.max() <= _USELESS**2 * variance.min():
        return data
    largest = _USELESS**2 * np.median(variance)
    if not largest or variance.max() <= largest:
        return data
    return data.take(np.flatnonzero(variance <= largest))


def scatter_of_rows(
    data: Observations, prior: Coefficients, row_sd: Array | None = None, curve: FittedCurve | None = None
) -> Scatter:
    """The scatter about the fixed terms, in the units of y or as a factor on `row_sd`.

    An equation has no fixed columns, so its `curve` takes their place. Of several noise groups, it is that of the
    noisiest. Where the fixed terms leave no row to spare, or fit perfectly, it is the scatter about a constant.
    """
    sd = np.ones(data.n_rows) if row_sd is None else row_sd
    y = data.y - times(data.X, Double(prior.mean), precise=False).hi if prior.mean.any() else data.y
    rounding = _ROUNDING * np.abs(y / sd).max()

    if _has_columns(data):
        for columns in _choices_of_fixed(prior):
            scatter = _scatter_about(data, y, sd, columns, prior)
            if scatter is not None and scatter.sd > rounding:
                return scatter
    elif curve is not None and curve.n_unknowns < data.n_rows:
        residuals = curve.residuals[np.isin(curve.rows, data.rows)]
        scatter = _scatter_of_residuals(data, residuals / sd, curve.n_unknowns)
        if scatter.sd > rounding:
            return scatter

    about_constant = _scatter_about(data, y, sd, None, prior)
    if about_constant is None or not np.ptp(y):
        return NO_SCATTER
    return about_constant


def scatter_of_summaries(data: Summaries, prior: Coefficients) -> Scatter:
    """The scatter as a factor on the stated errors: what `scatter_of_rows` gives for the same rows."""
    gram = sum((group.gram for group in data.groups[1:]), data.groups[0].gram)

    for columns in _choices_of_fixed(prior):
        combination, rank = _least_squares(gram, columns, prior.mean)
        departure = -combination.hi[:-1] - prior.mean
        if rank < data.n_rows and _is_plausible(departure, columns, prior):
            squares = [product(group.gram, combination).hi @ combination.hi for group in data.groups]
            counts = [group.n_rows for group in data.groups]
            return _noisiest(np.maximum(squares, 0.0), np.array(counts), rank)
    return NO_SCATTER


def _least_squares(gram: Double, columns: Array, start: Array) -> tuple[Double, int]:
    """Fit the coefficients in the mask `columns` from the Gram matrix of [X y], with the others held at `start`.

    Returns the vector (−w, 1), whose product with a row [x y] is that row's residual, and the rank of those columns.
    """
    positions = np.flatnonzero(columns)
    norms = _nonzero(np.sqrt(gram.hi.diagonal()[positions]))
    normal_matrix = gram.hi[np.ix_(positions, positions)] / np.outer(norms, norms)

    combination = Double(np.r_[-start, 1.0])
    for _ in range(_REFINEMENTS):
        solution, _, rank, _ = np.linalg.lstsq(normal_matrix, product(gram, combination).hi[positions] / norms)
        step = np.zeros(len(start) + 1)
        step[positions] = solution / norms
        combination = combination - step
    return combination, int(rank)


def _has_columns(data: Observations) -> bool:
    """Whether X is known before the fit. An equation's columns are not, since they depend on its parameters."""
    return not getattr(data.design, "learned", ())


def _choices_of_fixed(prior: Coefficients) -> list[Array]:
    """The masks of the columns to fit, in the order to try: all whose prior is not learned, then only the flat ones."""
    fixed = np.ones(len(prior.mean), bool)
    for term in prior.learned:
        fixed[term.columns] = False
    return [fixed] if np.array_equal(fixed, prior.flat) else [fixed, prior.flat]


def _is_plausible(departure: Array, columns: Array, prior: Coefficients) -> bool:
    """Whether the prior lets the coefficients depart so far from its mean. If not, they would explain less."""
    n_proper = np.count_nonzero(columns & ~prior.flat)
    return not n_proper or float(np.sum(prior.fixed.root(departure) ** 2)) < chdtri(n_proper, _PRIOR_CONFLICT)


def _nonzero(sizes: Array) -> Array:
    return np.where(sizes > 0, sizes, 1.0)


def _scatter_about(
    data: Observations, y: Array, sd: Array, columns: Array | None, prior: Coefficients
) -> Scatter | None:
    """The scatter about these `columns`, or about a constant. None if they leave no estimate of it."""
    n_columns = 1 if columns is None else int(np.count_nonzero(columns))
    if n_columns >= 2 * data.n_rows:
        return None
    sample = _sample(data, max(_ENOUGH_ROWS, 4 * n_columns))
    X = np.ones((len(sample), 1)) if columns is None else np.asarray(data.X[sample], dtype=np.float64)[:, columns]
    X = X / sd[sample, None]

    norms = _nonzero(np.abs(X).max(axis=0, initial=0.0))
    basis, singular, axes = np.linalg.svd(X / norms, full_matrices=False)
    rank = int(np.count_nonzero(singular > 10 * EPS * singular.max(initial=0.0)))
    if rank >= len(sample):
        return None

    basis = basis[:, :rank]
    target = y[sample] / sd[sample]
    w = (basis.T @ target / singular[:rank]) @ axes[:rank] / norms

    if columns is None:
        residuals = (y - w[0]) / sd
    else:
        departure = np.zeros(len(columns))
        departure[columns] = w
        if not _is_plausible(departure, columns, prior):
            return None
        residuals = (y - times(data.X, Double(departure), precise=False).hi) / sd

    if data.noise.limits is not None:
        return _censored_scatter(basis, residuals[sample], data.noise.limits[sample])
    return _scatter_of_residuals(data, residuals, rank)


def _scatter_of_residuals(data: Observations, residuals: Array, rank: int) -> Scatter:
    """The scatter of the noisiest group, from the residuals of a fit that used up `rank` degrees of freedom."""
    groups = np.zeros(data.n_rows, int) if data.noise.groups is None else data.noise.groups
    with np.errstate(over="ignore"):
        return _noisiest(np.bincount(groups, residuals**2), np.bincount(groups), rank)


def _sample(data: Observations, size: int) -> Array:
    """The positions of about `size` rows. They are drawn at random, since every k-th row may share one level."""
    if data.n_rows <= size:
        return np.arange(data.n_rows)
    if data.noise.limits is not None:  # The few measured rows may be all that there is to go by.
        size = min(data.n_rows, size * data.n_rows // max(1, int(np.count_nonzero(data.noise.limits == 0))))
    return np.sort(np.random.default_rng(0).choice(data.n_rows, size, replace=False))


def _noisiest(squares: Array, counts: Array, rank: int) -> Scatter:
    """The scatter of the noisiest group, from each group's sum of squared residuals and number of rows.

    The fit used up `rank` degrees of freedom, which the groups share in proportion to their rows.
    """
    dof = counts * (1 - rank / counts.sum())
    noisiest = np.argmax(squares / np.maximum(counts, 1))
    return Scatter(math.sqrt(squares[noisiest] / dof[noisiest]), max(1.0, float(dof[noisiest])))


def _censored_scatter(basis: Array, residuals: Array, limits: Array) -> Scatter | None:
    """The maximum-likelihood sd of a censored normal, whose mean lies in the span of an orthonormal `basis`.

    In γ = mean / sd and τ = 1 / sd the log likelihood is concave (Olsen 1978, Econometrica 46, 1211), so it has at
    most one maximum.
    """
    from scipy.optimize import minimize

    measured = limits == 0
    n_measured = np.count_nonzero(measured)
    face_value_sd = float(np.sqrt(np.mean(residuals**2)))
    if not n_measured or not face_value_sd:
        return None
    table = np.column_stack([-basis * np.sqrt(len(basis)), residuals / face_value_sd])  # z is this times (γ, τ).

    def negative_log_likelihood(unknowns: Array) -> tuple[float, Array]:
        z = table @ unknowns
        log_probability = log_ndtr(-limits * z)
        hazard = np.exp(-(z**2 + LOG_2PI) / 2 - log_probability)
        value = np.where(measured, z**2 / 2, -log_probability).sum() - n_measured * np.log(unknowns[-1])
        gradient = np.where(measured, z, limits * hazard) @ table
        gradient[-1] -= n_measured / unknowns[-1]
        return value, gradient

    start = np.r_[np.zeros(basis.shape[1]), 1.0]
    bounds = [(None, None)] * basis.shape[1] + [(1 / _WIDEST_RATIO, _WIDEST_RATIO)]
    tau = minimize(
        negative_log_likelihood, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-14}
    ).x[-1]
    if not 10 / _WIDEST_RATIO < tau < _WIDEST_RATIO / 10:  # The search ran towards a bound.
        return None
    return Scatter(face_value_sd / tau, max(1, int(n_measured) - basis.shape[1]))
