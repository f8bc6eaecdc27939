"""The modes of a posterior whose rows have unknowns. Under heavy tails, each is a choice of which rows to trust.

The Gaussian fit is drawn to a precise or distant outlier, and so is a chain that starts there. So reweighted least
squares is run from many starts, most of which leave rows out. One leaves out all, and so starts at the prior.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, islice

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._errors import FitError, InputError, quietly
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.proposal import lower_root
from bayes_wreg._inference.search.equation import EquationSearch
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.conditional import THE_MEAN, Conditioned
from bayes_wreg._solvers.plan import plan

_ROUNDS = 30
_ROUNDS_PER_STEP = 4
"""The hyperparameters are improved once in so many rounds of reweighting."""
_FIRST_STRIDES = (-64, 64, -16, 16, 8, -8, 4, -4, 2, -2, 1, -1, 0.5, -0.5)
_STRIDES = (4, -4, 1.5, -1.5, 0.5, -0.5, 0.15, -0.15)
"""The steps that are tried along each axis of the hyperparameters, in sds of the fit at face value."""
_STEPS_ACROSS = 0.01 * np.sinh(np.linspace(-9, 9, 16))
"""Where the density is summed along an axis, to measure a mode's width."""
_NEGLIGIBLE = 8.0
"""How far a mode's log mass, or its part in a variance, may lie below the heaviest's."""
_NEGLIGIBLE_BY_MASS = 16.0
"""The same beside a latent term, where a mode's part in the variance of w is not known before the chains have run."""
_DISTINCT = 9.0
"""The squared distance, in sds, beyond which two modes are not the same."""
_FOLLOWS_A_ROW = 0.7
"""With such a leverage, a row is mostly fitted by an effect of its own."""
_SHRINKING = 3.0
"""The log of the factor by which a random term is made too small for that."""
_MOST_FROM_A_SEARCH = 6
_MOST_FROM_LAST_SEARCH = 64
_HALVINGS = 3
"""An equation is fitted to each half of so many random splits, of which one lacks any single outlier."""
_SEED = 0
"""The subsets are the same in every fit, so that a fit's modes do not depend on its seed."""


@dataclass(frozen=True)
class JointMode:
    """A mode of the hyperparameters u and of w's `coordinates`, with the `residuals` of its curve.

    Attributes
    ----------
    axes
        A rough root of u's covariance.
    location, location_root
        An equation's entries of u, followed by the coordinates; and a root of their covariance. The root is known
        only where the curve is explicit.
    """

    u: Array
    coordinates: Array
    residuals: Array
    axes: Array
    log_mass: float
    location: Array
    location_root: Array

    def root_of(self, entries: Array) -> Array:
        """A root of the covariance of some entries of u."""
        return lower_root(self.axes[entries])

    @cached_property
    def _whitener(self) -> Array:
        return np.linalg.inv(self.location_root).T

    def visits(self, states: Array) -> int:
        """How many draws of (u, w) lie within it. An equation's go by θ alone, since w may follow that on any curve."""
        size = len(self.location) - len(self.coordinates) or len(self.location)
        offsets = states[:, -len(self.location) :] - self.location
        distances = squares(offsets[:, :size] @ self._whitener[:size, :size])
        return int(np.sum(distances <= _DISTINCT + 3 * size))


@dataclass(frozen=True)
class _Starts:
    """S starts: the hyperparameters (S, K), their `JointMode.axes` (S, K, K), and the rows as they are first taken."""

    u: Array
    axes: Array
    rows: Completed

    @classmethod
    def joined(cls, parts: list[_Starts]) -> _Starts:
        multipliers = np.concatenate([part.rows.multipliers for part in parts])
        shifts = [0 * part.rows.multipliers if part.rows.shifts is None else part.rows.shifts for part in parts]
        rows = Completed(multipliers, np.concatenate(shifts) if any(map(np.any, shifts)) else None)
        return cls(np.concatenate([part.u for part in parts]), np.concatenate([part.axes for part in parts]), rows)

    @classmethod
    def at(cls, u: Array, axes: Array, multipliers: Array) -> _Starts:
        return cls(np.tile(u, (len(multipliers), 1)), np.tile(axes, (len(multipliers), 1, 1)), Completed(multipliers))


@dataclass(frozen=True)
class JointSearch:
    """The `joint` density in a frame at its heaviest mode, and the `modes` that matter, heaviest first.

    `given_rows` is an equation's own search, with the rows as at that mode. It knows of every alias, however many.
    """

    joint: Joint
    modes: list[JointMode]
    given_rows: EquationSearch | None = None


def find_joint_modes(joint: Joint, face_value_modes: list[Mode]) -> JointSearch:
    starts = _first_starts(joint, face_value_modes[0])
    mean = joint.model.problem.mean
    has_equation = mean.has_plain_parameters
    if has_equation:
        u = starts.u[0]
        searches = [search_given(joint, u, Completed(row)) for row in _weightings_for_equation(joint, u)]
        further = [_equation_starts(joint, u, starts.axes[0], search, _MOST_FROM_A_SEARCH) for search in searches]
        starts = _Starts.joined([starts, *(part for parts in further for part in parts)])
    elif not mean.has_exact_inputs:
        # At face value, a steep line can explain an outlier by its error in x. So start at the plain line too.
        size = joint.density.space.size
        starts = _Starts.joined([starts, _first_starts(joint, Mode(np.zeros(size), 0.0, np.eye(size) / 2, True))])
    starts = _Starts.joined([starts, *_starts_with_small_terms(joint, starts)])
    modes = _search(joint, starts)
    if not modes:
        return JointSearch(joint, modes)

    best = modes[0]
    u = np.array([mode.u for mode in modes])
    rows = joint.completed(u, np.array([mode.residuals for mode in modes]), None)
    starts = _Starts(u, np.array([mode.axes for mode in modes]), rows)
    if has_equation:
        last = search_given(joint, best.u, rows[0])
        starts = _Starts.joined([starts, *_equation_starts(joint, best.u, best.axes, last, _MOST_FROM_LAST_SEARCH)])
        return JointSearch(joint, _search(joint, starts), last.search)
    if not joint.model.is_explicit:
        return JointSearch(joint, modes)
    joint = replace(joint, model=joint.model.moved_to(best.coordinates, np.linalg.inv(best.location_root).T))
    return JointSearch(joint, _search(joint, starts))


# Starts.


def leverages(problem: Problem, point: Array) -> Array:
    """Of each row in the mean's columns, were all rows equally precise."""
    X = problem.given_parameters(problem.split(point)).rows.dense_X
    return squares(np.linalg.qr(X)[0])


def _clipped(root: Array) -> Array:
    """With no coordinate's sd above 1, since a flat direction gives no scale."""
    return root / np.linalg.norm(root, axis=1, keepdims=True).clip(min=1)


def _variance(joint: Joint, u: Array) -> Array:
    problem = joint.model.problem
    variance = problem.likelihood.variance(problem.split(joint.density.space.natural(u)))
    return np.broadcast_to(variance, problem.data.n_rows)


def _plain_weightings(variance: Array) -> Array:
    """Multipliers that leave the rows as stated, and that make them all equally precise."""
    return np.array([np.ones(len(variance)), variance * np.median(1 / variance)])


def _first_starts(joint: Joint, mode: Mode) -> _Starts:
    space = joint.density.space
    axes = _clipped(mode.root)
    # Outliers inflate the Gaussian fit's noise, under which its learned priors may have shrunk the curve to nothing.
    u = np.where(~space.of_noise & (space.sd_power * mode.u < 0), 0.0, mode.u)
    variance = _variance(joint, u)
    no_row = 1e-12 * variance / variance.max()
    weightings = [*_plain_weightings(variance), no_row]
    if joint.model.problem.likelihood.allows_outliers:
        weightings += _subsets(joint.model.problem, space.natural(u), variance, no_row)
    parts = [_Starts.at(u, axes, np.array(weightings))]

    # Or its noise has grown to cover a conflict with the prior, which then outweighs the rows from every start.
    quiet = np.where(space.of_noise, u.clip(max=0), u)
    if quiet.sum() < u.sum() - 1:
        parts.append(_Starts.at(quiet, axes, _plain_weightings(_variance(joint, quiet))))
    return _Starts.joined(parts)


def _starts_with_small_terms(joint: Joint, starts: _Starts) -> list[_Starts]:
    """The same starts with the random terms small and of a usual shape, if those could explain an outlier.

    At face value a kernel does so by a large amplitude and a short lengthscale, from which no step leads back.
    """
    problem = joint.model.problem
    space = joint.density.space
    parameters = [parameter for term in problem.terms for parameter in term.parameters]
    if not (parameters and problem.likelihood.allows_outliers):
        return []
    if joint.density.solver.solve_rows(space.natural(starts.u[0])).leverage().max() < _FOLLOWS_A_ROW:
        return []
    small = space.typical() - _SHRINKING * space.sd_power
    return [replace(starts, u=np.where([owner in parameters for owner in space.owners], small, starts.u))]


def _subsets(problem: Problem, point: Array, variance: Array, no_row: Array) -> list[Array]:
    """Weightings without the rows of most leverage, on random halves, on just enough rows, and on precise rows."""
    n_rows = len(variance)
    n_coefs = len(problem.coefficients.mean)
    by_leverage = np.argsort(np.argsort(-leverages(problem, point)))
    without_leverage = by_leverage >= np.array([1, 1 + n_rows // 10, 1 + n_rows // 4])[:, None]
    sizes = np.repeat([max(n_coefs + 1, n_rows // 2), n_coefs + 1], [6, 14])
    at_random = np.random.default_rng(_SEED).random((len(sizes), n_rows)).argsort(axis=1) < sizes[:, None]
    equal = _plain_weightings(variance)[1]
    weightings = list(equal * np.where(np.vstack([without_leverage, at_random]), 1.0, 1e-8 / n_rows))
    if n_rows > 200:  # So many rows outweigh any few.
        return weightings

    # Any D rows can be fitted exactly, and precise ones make a mode of that. Try the most precise, in every way.
    most_precise = np.argsort(variance)[: n_coefs + (12 if n_coefs < 3 else 3)]
    for rows in islice(combinations(most_precise, n_coefs), 40):
        weightings.append(np.where(np.isin(np.arange(n_rows), rows), 1.0, no_row))
    return weightings


def _weightings_for_equation(joint: Joint, u: Array) -> list[Array]:
    """An outlier may have drawn θ to another mode altogether, which no local step leaves."""
    problem = joint.model.problem
    stated, equal = _plain_weightings(_variance(joint, u))
    if not problem.likelihood.allows_outliers:
        return [stated]
    n_rows = problem.data.n_rows
    low, high = np.quantile(problem.rows.y, [0.1, 0.9])
    trusted = [(low <= problem.rows.y) & (problem.rows.y <= high)]
    for order in np.random.default_rng(_SEED).random((_HALVINGS, n_rows)).argsort(axis=1):
        trusted += [order < n_rows // 2, order >= n_rows // 2]
    faint = np.minimum(1e-6, 1e-2 / (equal * (problem.rows.y - np.median(problem.rows.y)) ** 2 / _variance(joint, u)))
    return [stated, *(equal * np.where(rows, 1.0, faint) for rows in trusted)]


@dataclass(frozen=True)
class SearchGiven:
    """A search over all of θ's range, with the rows as in `rows`. It is None if those rows could not be searched."""

    rows: Completed
    search: EquationSearch | None


def search_given(joint: Joint, u: Array, rows: Completed) -> SearchGiven:
    """The noise is held as at u."""
    problem = joint.model.problem
    try:
        with quietly():
            reweighted = problem.given_rows(problem.split(joint.density.space.natural(u)), rows)
            return SearchGiven(rows, EquationSearch(plan(reweighted), joint.density.progress))
    except (InputError, FitError):
        return SearchGiven(rows, None)


def _equation_starts(joint: Joint, u: Array, axes: Array, searched_rows: SearchGiven, most: int) -> list[_Starts]:
    """A start at each of the highest modes of a search."""
    if searched_rows.search is None:
        return []
    rows = searched_rows.rows
    searched = np.flatnonzero(~joint.of_likelihood)
    starts = []
    for mode in searched_rows.search.modes[:most]:
        moved = u.copy()
        moved[searched] = mode.u
        moved_axes = np.diag(np.linalg.norm(axes, axis=1))
        moved_axes[np.ix_(searched, searched)] = _clipped(mode.root)
        starts.append(_Starts(joint.density.relabelled(moved[None]), moved_axes[None], rows[None]))
    return starts


# Reweighted least squares from each start.


def _improved(u: Array, axes: Array, density: Callable[[Array], Array], strides: tuple[float, ...]) -> Array:
    """Step along each of the axes (S, K, A) by each stride, wherever that raises the density."""
    if not axes.size:
        return u
    best = np.nan_to_num(density(u), nan=-np.inf)
    for stride in strides:
        for axis in axes.transpose(2, 0, 1):
            trial = u + stride * axis
            height = density(trial)
            u = np.where((height > best)[:, None], trial, u)
            best = np.fmax(height, best)
    return u


def _given_rows(joint: Joint, posteriors: Callable[[Array], Conditioned], u: Array) -> Array:
    points, log_prior = joint.with_prior(u)
    return log_prior + posteriors(points).log_marginal


def _reweighted(joint: Joint, starts: _Starts) -> list[tuple[JointMode, Array]]:
    """Where each start ends, with the working precisions of its rows."""
    problem = joint.model.problem
    space = joint.density.space
    rng = np.random.default_rng(_SEED)  # A mean takes nothing from it.
    of_likelihood = joint.of_likelihood
    noise_axes = np.tile(np.eye(space.size)[:, of_likelihood] / 4, (len(starts.u), 1, 1))

    # A kernel can follow every row, so the residuals from its mean would lead the noise's size down to nothing.
    # After one step, which gets away from any outliers, that size too is improved with the curve integrated out.
    is_absorbed = space.of_noise & any(term.is_full_rank for term in problem.terms)
    is_other = ~of_likelihood | is_absorbed
    other_axes = np.zeros((len(starts.u), space.size, np.count_nonzero(is_other)))
    if other_axes.size:
        other_axes[:, is_other] = lower_root(starts.axes[:, is_other])

    u = starts.u
    rows = starts.rows
    for round_ in range(_ROUNDS):
        is_stepping = round_ % _ROUNDS_PER_STEP == 0
        strides = _STRIDES if round_ > _ROUNDS_PER_STEP else _FIRST_STRIDES
        posteriors = joint.model.given(rows)
        if is_stepping and (round_ or not problem.mean.has_exact_inputs):
            u = _improved(u, other_axes, partial(_given_rows, joint, posteriors), strides)
        conditioned = posteriors(space.natural(u))
        mean = conditioned.draw(THE_MEAN, rng)
        residuals = mean.residuals[0]
        if round_ == _ROUNDS - 1:
            break
        if is_stepping:
            axes = noise_axes[..., ~is_absorbed[of_likelihood]] if round_ else noise_axes
            u = _improved(u, axes, partial(joint.given_residuals, residuals=residuals), strides)
        rows = joint.completed(u, residuals, None)

    variance = problem.likelihood.variance(problem.split(space.natural(u)))
    precisions = rows.multipliers / variance
    coordinates = mean.coordinates[0]
    n_theta = sum(owner.in_mean for owner in space.owners)
    locations = np.hstack([u[:, space.size - n_theta :], coordinates])
    if joint.model.is_explicit:
        roots = _location_roots(joint, posteriors, u, starts.axes[:, space.size - n_theta :])
        log_masses = joint(np.hstack([u, coordinates])) + np.log(np.abs(roots.diagonal(axis1=1, axis2=2))).sum(axis=1)
    else:  # Laplace's approximation: the working Gaussian's mass, times the true likelihood over the working one.
        roots = np.empty((len(u), 0))
        working = rows.log_density(residuals, variance)
        log_masses = conditioned.log_marginal + joint.given_residuals(u, residuals) - working
        log_masses += _log_volumes(partial(_given_rows, joint, posteriors), u, np.flatnonzero(~of_likelihood))
    ends = zip(u, coordinates, residuals, starts.axes, log_masses, locations, roots, strict=True)
    return [(JointMode(*end), row) for end, row in zip(ends, precisions, strict=True)]


def _log_volumes(density: Callable[[Array], Array], u: Array, entries: Array) -> Array:
    """The log of the product of the density's widths along these entries, through each of the points u."""
    peak = density(u)
    total = np.zeros(len(u))
    for axis in np.eye(u.shape[1])[entries]:
        # Beside a point that is not quite a peak the density may rise, but that mass belongs to another point.
        heights = np.exp(np.minimum([density(u + step * axis) - peak for step in _STEPS_ACROSS], 0.0))
        total += np.log(np.gradient(_STEPS_ACROSS) @ np.nan_to_num(heights) + np.abs(_STEPS_ACROSS).min())
    return total


def _location_roots(joint: Joint, posteriors: Callable[[Array], Conditioned], u: Array, theta_axes: Array) -> Array:
    """Roots of the covariance of (θ, w): θ has its own spread, and w follows it, with its spread given θ."""
    space = joint.density.space
    lower = posteriors(space.natural(u)).factors[:, :-1, :-1]
    is_sound = np.isfinite(lower).all(axis=(1, 2))
    n_theta = theta_axes.shape[1]
    roots = np.zeros((len(u), n_theta + lower.shape[1], n_theta + lower.shape[1]))
    roots[is_sound, n_theta:, n_theta:] = np.triu(np.linalg.inv(lower[is_sound]).mT)
    if not n_theta:
        return roots

    rng = np.random.default_rng(_SEED)
    roots[:, :n_theta, :n_theta] = lower_root(theta_axes)
    for axis in range(n_theta):
        step = np.pad(0.1 * roots[:, :n_theta, axis], ((0, 0), (space.size - n_theta, 0)))
        ahead, behind = (
            posteriors(space.natural(at)).draw(THE_MEAN, rng).coordinates[0] for at in (u + step, u - step)
        )
        roots[:, n_theta:, axis] = np.nan_to_num((ahead - behind) / 0.2)
    return roots


def _squared_distance(mode: JointMode, other: JointMode, precisions: Array) -> float:
    """Between their curves at the rows, under these precisions; or in the other's sds of location, if that is more."""
    distance = float(precisions @ (mode.residuals - other.residuals) ** 2)
    if other.location_root.size:
        return max(distance, float(squares((mode.location - other.location) @ other._whitener)))
    return distance


def _search(joint: Joint, starts: _Starts) -> list[JointMode]:
    """The distinct modes that the starts lead to, heaviest first."""
    ends = []
    for part in slices(len(starts.u), len(starts.u) if joint.density.solver.batched or joint.model.is_cheap else 4):
        ends += _reweighted(joint, _Starts(starts.u[part], starts.axes[part], starts.rows[part]))

    negligible = _NEGLIGIBLE if joint.model.is_explicit else _NEGLIGIBLE_BY_MASS
    kept: list[tuple[JointMode, Array]] = []
    for mode, precisions in sorted(
        (end for end in ends if np.isfinite(end[0].log_mass)), key=lambda end: -end[0].log_mass
    ):
        distances = [_squared_distance(mode, other, np.maximum(precisions, theirs)) for other, theirs in kept]
        if not kept:
            kept.append((mode, precisions))
        elif min(distances) > _DISTINCT:
            weight_in_variance = mode.log_mass + np.log(distances[0] / _DISTINCT)
            if weight_in_variance > kept[0][0].log_mass - negligible:
                kept.append((mode, precisions))
    return [mode for mode, _ in kept]
