"""What the user must be told about the fit of an equation.

The result may depend on a bound of a parameter's range, or on the edge of where the equation is defined. Exchangeable
terms have been labelled by a convention. And there may be several solutions, which no mean and sd describe.
"""

from __future__ import annotations

from typing import cast

import numpy as np

from bayes_wreg._common import COMPLEX_STEP, Array
from bayes_wreg._errors import listed, mark_unsound, warn
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.modes import Mode, separate_modes
from bayes_wreg._means.equation import SEPARATE_THE_RANGES
from bayes_wreg._priors.ranges import Range

_NEAR_BOUND_IN_SDS = 0.2
_MOST_MASS_NEAR_BOUND = 0.02
"""With this much mass so near a bound, the density there is a quarter of a normal's peak."""
_MOST_VARIANCE_NEAR_BOUND = 0.1
"""Even a faint tail makes the result depend on the bound, if it holds this share of the variance there."""
_SOLUTIONS_SHOWN = 3
_MOST_NAMES_SHOWN = 8


def require_computable(density: EquationMarginal) -> None:
    """Mark the fit as unsound if it was the range of float64 that stopped the last search."""
    if density.edge == "out of range":
        mark_unsound(
            f"The best values of {listed(density.solver.equation.design.learned)} lie at the edge of where the "
            "equation can be computed, so a better fit may lie beyond. There, its columns are too large or small "
            "for float64.",
            cure="Measure an input that lies far from zero from near the data, as in exp(-(t - 2000) / tau).",
            argument="formula",
        )


def review_estimate(density: EquationMarginal, theta: Array, standard_errors: Array, solutions: Array) -> None:
    """Issue the warnings for a least-squares estimate. `solutions` (B, K) are the θ that fit about as well."""
    for axis, name, prior in _ranges(density):
        # The level is the position within the range, from 0 to 1. A complex step carries the error to that scale.
        stepped = prior._level(theta[axis] + 1j * COMPLEX_STEP * standard_errors[axis])
        level = stepped.real
        margin = stepped.imag / COMPLEX_STEP + 1e-9  # An estimate on the bound counts even if its error is zero.
        _warn_of_bounds(name, prior, at_lower=level < margin, at_upper=1 - level < margin)

    _warn_of_undefined_edge(density)
    _warn_of_labelling(density)
    _warn_of_solutions(density, solutions, "The estimate is one of them, and its error bars ignore the rest.")


def review_posterior(density: EquationMarginal, modes: list[Mode], learned: Learned) -> None:
    """Issue the warnings for a posterior that has been integrated or sampled."""
    for axis, name, prior in _ranges(density):
        values = learned.points[:, density.n_others + axis]
        levels = prior._level(values)
        at_lower = _presses_on_bound(levels, values, learned.weights)
        at_upper = _presses_on_bound(1 - levels, values, learned.weights)
        _warn_of_bounds(name, prior, at_lower, at_upper)

    _warn_of_undefined_edge(density)
    _warn_of_labelling(density)
    if density(density.space.coordinates(learned.centre[None]))[0] > modes[0].log_density + 1:
        return  # Quadrature has come upon a better mode than any of these.
    centres = np.array([mode.u for mode in separate_modes(density, modes)])
    solutions = density.space.natural(centres)[:, density.n_others :]
    if not density.solver.problem.is_conjugate:  # These are the modes of a stand-in, whose noise may be far smaller.
        theta = learned.points[:, density.n_others :]
        is_apart = (np.abs(solutions - solutions[0]) > theta.std(axis=0)).any(axis=1)
        solutions = solutions[np.r_[0, np.flatnonzero(is_apart)]]
    consequence = "The posterior holds them all, so its means and sds mix them: do not use those as estimates."
    _warn_of_solutions(density, solutions, consequence)


def _ranges(density: EquationMarginal) -> list[tuple[int, str, Range]]:
    """The position in θ, the name and the prior of each parameter whose prior is a range."""
    entries = zip(density.space.names[density.n_others :], density.space.priors[density.n_others :], strict=True)
    return [(axis, name, cast(Range, prior)) for axis, (name, prior) in enumerate(entries) if prior._bounded]


def _presses_on_bound(distances: Array, values: Array, weights: Array) -> bool:
    """Whether the weighted points close to a bound hold much of the mass, or much of the variance of the values."""
    sd_of_distance = np.sqrt(weights @ (distances - weights @ distances) ** 2)
    is_near = distances < _NEAR_BOUND_IN_SDS * sd_of_distance
    variance_terms = weights * (values - weights @ values) ** 2
    holds_mass = is_near @ weights > _MOST_MASS_NEAR_BOUND
    holds_variance = is_near @ variance_terms > _MOST_VARIANCE_NEAR_BOUND * variance_terms.sum()
    # One mode among several may be near the bound by that measure, and yet end well short of it.
    reaches_bound = (distances < _NEAR_BOUND_IN_SDS * sd_of_distance / 4) @ weights > is_near @ weights / 50
    return bool((holds_mass or holds_variance) and reaches_bound)


def _warn_of_bounds(name: str, prior: Range, at_lower: bool, at_upper: bool) -> None:
    bounds = {}
    if at_lower:
        bounds["lower"] = f"{prior.lower:g}"
    if at_upper:
        bounds["upper"] = f"{prior.upper:g}"
    if bounds:
        warn(
            f"The posterior of {name!r} presses against the {' and the '.join(bounds)} bound of its range, "
            f"{' and '.join(bounds.values())}, so the result depends on that choice.",
            cure="Widen the range, unless the bound is real. If that does not help, the data do not limit it.",
            argument="parameters",
        )


def _warn_of_undefined_edge(density: EquationMarginal) -> None:
    if density.edge == "undefined":
        warn(
            f"The best values of {listed(density.solver.equation.design.learned)} lie at the edge of where the "
            "equation is defined, so the result depends on that edge.",
            cure="Check that the equation suits the rows near that edge.",
            argument="formula",
        )


def _warn_of_labelling(density: EquationMarginal) -> None:
    names = np.array(density.space.names)
    for family, key in zip(density.families, density.sort_keys, strict=True):
        warn(
            f"The terms with {' and with '.join(listed(term) for term in names[family])} can trade places, so they are "
            f"labelled such that {' < '.join(names[family[:, key]])}.",
            cure=SEPARATE_THE_RANGES,
            argument="parameters",
        )


def _warn_of_solutions(density: EquationMarginal, solutions: Array, consequence: str) -> None:
    """Warn if there are several `solutions` (B, K) for θ, and say if they arise from two terms trading places."""
    if len(solutions) < 2:
        return
    names = np.array(density.space.names)[density.n_others :]
    shown = np.arange(len(names))
    if len(names) > _MOST_NAMES_SHOWN:  # Of parameters by level, those that differ most between the solutions.
        spreads = np.ptp(solutions[:_SOLUTIONS_SHOWN], axis=0) / np.abs(solutions).max(axis=0)
        shown = np.sort(np.argsort(-spreads)[:_SOLUTIONS_SHOWN])
    examples = [
        ", ".join(f"{name} = {value:.4g}" for name, value in zip(names[shown], solution[shown], strict=True))
        for solution in solutions[:_SOLUTIONS_SHOWN]
    ]
    exchanged = [
        pair
        for pair, _ in density.solver.equation.trades
        if any(_is_exchange(solution, solutions[0], pair) for solution in solutions)
    ]
    warn(
        f"{len(solutions):,} separate solutions fit about equally well, such as {'; and '.join(examples)}. ",
        *(f"The terms with {listed(names[a])} and with {listed(names[b])} trade places. " for a, b in exchanged),
        consequence,
        cure=SEPARATE_THE_RANGES if exchanged else "Narrow the ranges to the one that is meant.",
        argument="parameters",
    )


def _is_exchange(solution: Array, best: Array, pair: Array) -> bool:
    """Whether a solution is much nearer to the best one once the two terms at the positions `pair` (2, S) swap."""
    distance = np.abs(solution[pair] - best[pair]).sum()
    distance_if_swapped = np.abs(solution[pair] - best[pair[::-1]]).sum()
    return bool(distance_if_swapped < distance / 2)
