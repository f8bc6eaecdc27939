"""Inference on an equation's parameters θ: the modes to integrate around, the least-squares estimate, and doubts.

The coefficients integrate out exactly, so only the parameters are searched: from Sobol points all over their priors,
by Levenberg–Marquardt, and then along each one's whole range. Every mode that holds mass is kept, and the posterior
is integrated or sampled as for any learned value.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import combinations
from typing import cast

import numpy as np

from bayes_wreg._common import LOG_2PI, Array
from bayes_wreg._errors import InputError, listed, mark_unsound, quietly, warn
from bayes_wreg._gaussian.linearised import tangent_problem
from bayes_wreg._inference.importance import Proposal, log_sum_exp
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.poles import with_poles
from bayes_wreg._inference.search.least_squares import Minima, Search
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.modes import Mode, climb
from bayes_wreg._inference.tails import Tails
from bayes_wreg._problem.query import Query
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.plan import plan
from bayes_wreg._solvers.solver import Solver

_MOST_MODES = 48
_MOST_ON_RIDGES, _PER_ROUND = 160, 8
_BARE = 1.5
"""The log of how far the density must exceed its Gaussians somewhere, for that place to get one of its own."""
_BEYOND_GAUSSIAN = 1.5
"""How many times further out than a Gaussian of the same height a point must lie to be on a ridge."""
_APART = "Give them ranges that do not overlap."


class EquationMarginal(Marginal):
    """Where nothing tells some terms apart, the density of one labelling, with the mass of all.

    Attributes
    ----------
    keys
        For each of the curve's `families`, the one of a term's parameters by which the terms are put in order.
    edge
        Whether the best θ that was found lies beside values at which the equation is "undefined", or at which float64
        runs "out of range"; or else None.
    """

    solver: EquationSolver
    is_smooth = False

    def __init__(self, solver: EquationSolver, jacobian: bool, progress: Progress) -> None:
        super().__init__(solver, jacobian, progress)
        self.start = self.space.size - len(solver.equation.parameters)
        self.families = [self.start + family for family in solver.equation.families]
        self.keys = [0] * len(self.families)
        self.edge: str | None = None
        self._log_labellings = sum(math.lgamma(len(family) + 1) for family in self.families)

    def relabelled(self, points: Array) -> Array:
        """Points or their coordinates, with the terms in order."""
        points = points.copy()
        for family, key in zip(self.families, self.keys, strict=True):
            order = np.argsort(points[:, family[:, key]], axis=1, kind="stable")
            points[:, family] = np.take_along_axis(points[:, family], order[..., None], axis=1)
        return points

    def __call__(self, u: Array) -> Array:
        if not self.families:
            return super().__call__(u)
        return np.where((self.relabelled(u) == u).all(axis=1), super().__call__(u) + self._log_labellings, -np.inf)

    def with_gradient(self, u: Array) -> tuple[Array, Array]:
        density, gradient = super().with_gradient(u)
        return density + self._log_labellings, gradient

    def search(self, others: Array, rescaled: bool) -> Search:
        return Search(self.solver, others, self.jacobian, rescaled, self.progress)

    @np.errstate(all="ignore")
    def minima(self, others: Array) -> Minima:
        """The distinct ones, given the other hyperparameters. Terms are ordered by what best tells them apart."""
        search = self.search(others, self.solver.problem.likelihood.is_learned)
        found = search.run()
        best, root = found.u[0], _root(found.hessian[0])
        self.edge = search.edge_among(best + 0.1 * np.vstack([root.T, -root.T]))
        if self.families:
            sd = np.linalg.norm(root, axis=1)
            for at, family in enumerate(self.solver.equation.families):
                gaps = [np.abs(best[a] - best[b]) / np.hypot(sd[a], sd[b]) for a, b in combinations(family, 2)]
                self.keys[at] = int(np.min(gaps, axis=0).argmax())
            u = np.pad(found.distinct().u, ((0, 0), (self.start, 0)))
            found = search.descend(self.relabelled(u)[:, self.start :], rounds=0)
        return found.distinct()

    def require_range(self) -> None:
        """Mark the fit as unsound if it was float64 that stopped the last search."""
        if self.edge == "out of range":
            mark_unsound(
                f"The best values of {listed(self.solver.equation.design.learned)} lie at the edge of where the "
                "equation can be computed, so a better fit may lie beyond. There, its columns are too large or small "
                "for float64.",
                cure="Measure an input that lies far from zero from near the data, as in exp(-(t - 2000) / tau).",
                argument="formula",
            )

    def first_guess(self) -> Array:
        """The coordinates of the other hyperparameters: the noise as large as y's scatter, the rest at their priors."""
        return np.where(self.space.of_noise, 0.0, self.space.typical())[: self.start]

    def others(self, u: Array) -> Array:
        """The values of the other hyperparameters, from their coordinates."""
        return self.space.natural(np.r_[u, np.zeros(self.space.size - len(u))])[: self.start]


def _root(hessian: Array) -> Array:
    curvatures, axes = np.linalg.eigh(hessian)
    return axes / np.sqrt(curvatures.clip(1e-2))


def _searched(solver: EquationSolver, progress: Progress) -> tuple[EquationMarginal, list[Mode]]:
    """The modes that matter, best first. Unless χ² alone judges θ, it is sought again under the noise first found."""
    density = EquationMarginal(solver, True, progress)
    start, modes = density.start, list[Mode]()
    others, of_noise, dof = density.first_guess(), density.space.of_noise[:start], max(1, solver.problem.dof)
    for _ in range(1 + (start > 0 and not solver.is_least_squares)):
        found = density.minima(density.others(others))
        for u, chi2, hessian in zip(found.u[:_MOST_MODES], found.chi2, found.hessian, strict=False):
            root = np.diag(np.r_[np.where(of_noise, (2 * dof) ** -0.5, 1.0), u])
            root[start:, start:] = _root(hessian)
            mode = climb(density, np.r_[others + of_noise * np.log(chi2 / dof + 1e-60) / 2, u], root, modes)
            if mode is not None and all(known.distance(mode.u) > 1 for known in modes):
                modes.append(mode)
        if not modes:
            solver.solve(np.r_[density.others(others), density.search(others, False).values(found.u[:1])[0]])
            raise InputError("The equation has no slope at its best fit.", cure="Narrow the ranges of its parameters.")
        modes.sort(key=lambda mode: -mode.log_density)
        others = modes[0].u[:start]
    density.require_range()
    heaviest = max(mode.log_mass for mode in modes)
    return density, [modes[0], *(mode for mode in modes[1:] if mode.log_mass > heaviest - 20)]


@np.errstate(all="ignore")
def _along_ridges(density: EquationMarginal, modes: list[Mode], rng: np.random.Generator) -> list[Mode]:
    """The modes, and local Gaussians that follow each ridge from them for as long as it holds mass.

    A sampler that proposes from the modes alone never sees where a ridge bends, and shows no sign of it. So draws are
    made around the newest Gaussians, and each one that is far likelier than they all make it gets a Gaussian too.
    """
    best, start, size = modes[0], density.start, density.space.size
    search = density.search(density.others(best.u[:start]), density.solver.problem.likelihood.is_learned)
    found, newest, top = list(modes), modes, max(mode.log_mass for mode in modes)

    def mixture(members: list[Mode], shares: Array) -> Proposal:
        return Proposal(shares, np.array([each.u for each in members]), np.array([each.root for each in members]))

    def log_cover(members: list[Mode], u: Array) -> Array:
        """The density as these members have it, each being as high as the density at its centre."""
        masses = np.exp([each.log_mass - top for each in members])
        return log_sum_exp(mixture(members, masses).log_terms(u)) + top + size / 2 * LOG_2PI

    while newest:
        if len(found) > len(modes) + _MOST_ON_RIDGES:
            fault = f"The posterior of {listed(density.space.names[start:])} winds too far to be followed to its ends."
            mark_unsound(fault, cure="Narrow the ranges, fix a parameter, or remove a term that the data do not need.")
            break
        u = mixture(newest, np.full(len(newest), 1 / len(newest))).draw(300 * size, rng)
        log_density, cover, newest = density(u), log_cover(found, u), []
        bare = (log_density > cover + _BARE) & (log_density > best.log_density - 7 - size)
        # Near a mode the sampler adapts by itself. On a ridge, the density stays high far beyond the mode's Gaussian.
        fall = np.maximum(best.log_density - log_density, 0.0)
        bare &= np.min([mode.distance(u) for mode in modes], axis=0) > _BEYOND_GAUSSIAN * np.sqrt(2 * fall + 1)
        u, log_density, cover = u[bare], log_density[bare], cover[bare]
        while len(newest) < _PER_ROUND and (log_density - cover > _BARE).any():
            at, root = (log_density - cover).argmax(), np.diag(np.linalg.norm(best.root, axis=1))
            root[start:, start:] = _root(search.descend(u[[at], start:], rounds=0).hessian[0])
            newest.append(Mode(u[at], log_density[at], 0.8 * root, True))
            cover = np.logaddexp(cover, log_cover(newest[-1:], u))
        found += newest
    return found


def _least_squares(solver: EquationSolver, progress: Progress) -> Learned:
    """θ at the least χ², and the other hyperparameters at the optimum for its tangent."""
    density = EquationMarginal(solver, False, progress)
    others = density.others(density.first_guess())

    def optimize_tangent(u: Array) -> Learned:
        point = np.r_[others, density.search(others, False).values(u[None])[0]]
        return ModeSearch.estimate(plan(tangent_problem(solver.at_estimate(point).given)), progress)

    found = density.minima(others)
    if len(others) and not solver.is_least_squares:
        with quietly():
            others = optimize_tangent(found.u[0]).centre
        found = density.minima(others)
    density.require_range()
    u, settled = found.u[0], False
    for turn in range(50):
        search = density.search(others, solver.is_least_squares and bool(len(others)))
        with np.errstate(all="ignore"):
            best = search.descend(u[None], 1e-18, 300)
        step, u = best.u[0] - u, best.u[0]
        if (
            settled := not len(others)
            or solver.is_least_squares
            or (turn > 0 and step @ best.hessian[0] @ step < 1e-10)
        ):
            break
        with quietly():
            others = optimize_tangent(u).centre
    if not settled:
        mark_unsound(
            "The search for the best fit did not settle.", cure="Narrow the ranges, or learn less of the noise."
        )
    u = search.polished(u)
    rest, theta = optimize_tangent(u), search.values(u[None])[0]
    point, size = np.r_[rest.centre, theta], len(solver.problem.coefficients.mean)
    sd = np.sqrt(solver.at_estimate(point).variance(Query(np.eye(size + len(u))[size:])))
    for each, value, error in zip(solver.equation.parameters, theta, sd, strict=True):
        if (prior := each.priors[0])._bounded:
            level = prior._level(value + 1e-20j * error)  # type: ignore[attr-defined]
            _warn_of_bound(each.name, prior, *(np.array([level.real, 1 - level.real]) < 1e20 * level.imag + 1e-9))
    rivals = found.take(np.flatnonzero(found.cost < found.cost[0] + 2))
    _warn_of_modes(density, search.values(rivals.u), "The estimate is one of them, and its error bars ignore the rest.")
    estimate = point if rest.estimate is None else np.r_[rest.estimate, theta]
    return replace(rest, method="optimize", points=point[None], centre=point, estimate=estimate)


def _warn_of_bound(name: str, prior: object, at_lower: bool, at_upper: bool) -> None:
    if ends := [end for end, pressed in (("lower", at_lower), ("upper", at_upper)) if pressed]:
        warn(
            f"The posterior of {name!r} presses against the {' and the '.join(ends)} bound of its range, "
            f"{' and '.join(f'{getattr(prior, end):g}' for end in ends)}, so the result depends on that choice.",
            cure="Widen the range, unless the bound is real. If that does not help, the data do not limit it.",
            argument="parameters",
        )


def _warn_of_modes(density: EquationMarginal, values: Array, consequence: str) -> None:
    """Of a search that was cut short, of terms that were put in order, and of rival `values` (B, K) of θ."""
    names, curve = np.array(density.space.names), density.solver.equation
    if density.edge == "undefined":
        warn(
            f"The best values of {listed(curve.design.learned)} lie at the edge of where the equation is defined, so "
            "the result depends on that edge.",
            cure="Check that the equation suits the rows near that edge.",
            argument="formula",
        )
    for family, key in zip(density.families, density.keys, strict=True):
        warn(
            f"The terms with {' and with '.join(listed(term) for term in names[family])} can trade places, so they are "
            f"labelled such that {' < '.join(names[family[:, key]])}.",
            cure=_APART,
            argument="parameters",
        )
    if len(values) < 2:
        return
    learned = names[density.start :]
    spelled = [", ".join(f"{name} = {x:.4g}" for name, x in zip(learned, row, strict=True)) for row in values[:3]]
    traded = [
        pair
        for pair, _ in curve.trades
        if any(
            np.abs(row[pair] - values[0][pair[::-1]]).sum() < np.abs(row - values[0])[pair].sum() / 2 for row in values
        )
    ]
    warn(
        f"{len(values)} separate solutions fit about equally well, such as {'; and '.join(spelled)}. ",
        *(f"The terms with {listed(learned[a])} and with {listed(learned[b])} trade places. " for a, b in traded),
        consequence,
        cure=_APART if traded else "Narrow the ranges to the one that is meant.",
        argument="parameters",
    )


def _review(density: EquationMarginal, modes: list[Mode], learned: Learned) -> None:
    """Warn where an integrated posterior presses against a bound, or has modes with valleys between them."""
    weights = learned.weights
    for each, values in zip(density.solver.equation.parameters, learned.points.T[density.start :], strict=True):
        if (prior := each.priors[0])._bounded:
            level, squares = prior._level(values), weights * (values - weights @ values) ** 2  # type: ignore[attr-defined]
            rims = np.array([level, 1 - level]) < 0.2 * np.sqrt(weights @ (level - weights @ level) ** 2)
            # The density there is a quarter of a normal's peak, or a faint tail holds much of the variance.
            pressed = (rims @ weights > 0.02) | (rims @ squares > 0.1 * squares.sum())
            _warn_of_bound(each.name, prior, *pressed)
    heaviest, apart = max(mode.log_mass for mode in modes), list[Mode]()
    for mode in (mode for mode in modes if mode.log_mass > heaviest - 4):
        between = (density(np.linspace(mode.u, other.u, 9)) for other in apart)
        if not any((line > mode.log_density - 2).all() for line in between):
            apart.append(mode)
    values = density.space.natural(np.array([mode.u for mode in apart]))[:, density.start :]
    consequence = "The posterior holds them all, so its means and sds mix them: do not use those as estimates."
    _warn_of_modes(density, values, consequence)


class EquationSearch(ModeSearch):
    """An equation's parameters are searched over their priors' whole range."""

    density: EquationMarginal

    @staticmethod
    def _search(solver: Solver, progress: Progress, jacobian: bool) -> tuple[Marginal, list[Mode]]:
        return _searched(cast(EquationSolver, solver), progress)

    @classmethod
    def estimate(cls, solver: Solver, progress: Progress) -> Learned:
        return _least_squares(cast(EquationSolver, solver), progress)

    def centres(self, rng: np.random.Generator) -> list[Mode]:
        return _along_ridges(self.density, self.modes, rng)

    def with_poles(self, tails: Tails, learned: Learned) -> Tails:
        return with_poles(self.density.solver, self.density.progress, tails, learned)

    def review(self, learned: Learned) -> None:
        _review(self.density, self.modes, learned)
