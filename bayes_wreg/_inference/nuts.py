"""The last rung of the ladder: NUTS on the marginal density and its exact gradient, with nothing to compile.

Independent proposals fail as the hyperparameters grow many, since a small misfit in each multiplies up. NUTS follows
the gradient instead. It moves in coordinates z that whiten the Gaussian at the mode, so it needs only a short warm-up.
It cannot cross from one mode to another, nor feel a jump in the density.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.convergence import chain_fault
from bayes_wreg._inference.importance import evidence_from_draws
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode

_WARM_UP = 150
_START = 0.7
_TARGET_ACCEPTANCES = (0.7, 0.9)
"""One for each attempt. A run that diverges is repeated with the smaller steps that a higher rate brings."""
_DEEPEST_TREE = 5
_STEPS_PER_DRAW = 8
_AXES_PER_FURTHER_STEP = 4
"""A chain may take so many gradients for each draw, and one more for so many axes. A whitened Gaussian takes 7."""
_SLACK = 2000
"""The gradients that it may take besides, while its step size is still far off."""
_MUST_VISIT = 4.0
"""NUTS must have visited each mode whose log mass is within this of the heaviest's."""


class _Chains:
    """The functions that nutpie calls. It runs the chains one after another, so they can share one budget."""

    def __init__(self, density: Marginal, mode: Mode) -> None:
        self.density = density
        self.mode = mode
        self.steps_left = _SLACK
        self.has_given_up = False

    def log_density(self, z: Array) -> tuple[float, Array]:
        self.steps_left -= 1
        self.has_given_up |= self.steps_left < 0
        if self.has_given_up:  # An exception would crash nutpie. On a standard normal it ends in no time.
            return -float(z @ z) / 2, -z
        (log_density,), (gradient,) = self.density.with_gradient((self.mode.u + self.mode.root @ z)[None])
        if not np.isfinite(log_density + gradient.sum()):
            return -np.inf, np.zeros_like(z)
        return float(log_density), gradient @ self.mode.root

    def record(self, z: Array) -> dict[str, Array]:
        self.steps_left += _STEPS_PER_DRAW + len(z) // _AXES_PER_FURTHER_STEP
        return {"u": self.mode.u + self.mode.root @ z}

    def start(self, seed: int) -> Array:
        """Equally far from the mode along every axis, since nutpie's first scales come from the gradient there."""
        return np.random.default_rng(seed).choice([-_START, _START], len(self.mode.u))

    def run(self, draws: int, chains: int, target_accept: float, rng: np.random.Generator) -> tuple[Array, int] | None:
        """The draws (B, K), chain after chain, and how many diverged; or None if the budget ran out."""
        from nutpie.compiled_pyfunc import from_pyfunc

        from bayes_wreg import _nutpie

        size = len(self.mode.u)
        program = from_pyfunc(
            size,
            make_logp_fn=lambda: self.log_density,
            make_expand_fn=lambda *_: self.record,
            expanded_dtypes=[np.dtype(float)],
            expanded_shapes=[(size,)],
            expanded_names=["u"],
            make_initial_point_fn=self.start,
        )
        trace = _nutpie.run(
            program,
            draws=draws,
            tune=_WARM_UP,
            chains=chains,
            cores=1,  # Python would run only one chain at a time in any case.
            seed=int(rng.integers(1, 2**31)),
            target_accept=target_accept,
            maxdepth=_DEEPEST_TREE,
            progress_bar=False,
        )
        if self.has_given_up:
            return None
        return trace["posterior"]["u"].values.reshape(-1, size), int(trace["sample_stats"]["diverging"].values.sum())


def sample_by_nuts(
    density: Marginal, modes: list[Mode], draws: int, chains: int, rng: np.random.Generator
) -> tuple[Learned, Fault | None] | None:
    """Draws, and why they cannot be trusted if they cannot. None if NUTS ran through its budget of gradients."""
    for target_accept in _TARGET_ACCEPTANCES:
        result = _Chains(density, modes[0]).run(draws, chains, target_accept, rng)
        if result is None:
            return None
        u, n_divergences = result
        if not n_divergences:
            break
    return from_nuts_draws(density, modes, density.space.natural(u), n_divergences, chains, rng)


def from_nuts_draws(
    density: Marginal, modes: list[Mode], points: Array, n_divergences: int, chains: int, rng: np.random.Generator
) -> tuple[Learned, Fault | None]:
    """The posterior of a Gaussian problem from NUTS's points, ours or PyMC's; and why it cannot be trusted."""
    space = density.space
    points = density.relabelled(points)
    u = space.coordinates(points)
    fault = nuts_fault(u.reshape(chains, -1, space.size), space.names, n_divergences)

    heaviest = max(mode.log_mass for mode in modes)
    for mode in modes:
        if mode.log_mass > heaviest - _MUST_VISIT and mode.distance(u).min() > 2 + np.sqrt(space.size):
            apart = np.abs(mode.u - u.mean(axis=0)) / u.std(axis=0)
            fault = Fault("the posterior has a second mode that NUTS never visited", [space.names[apart.argmax()]])

    learned = Learned("nuts", points, np.full(len(u), 1 / len(u)), space.natural(modes[0].u), chains)
    if not density.solver.problem.coefficients.flat.any() and all(prior._proper for prior in space.priors):
        learned = replace(learned, **evidence_from_draws(density, u, rng))
    return learned, fault


def nuts_fault(draws: Array, names: list[str], n_divergences: int) -> Fault | None:
    """Why NUTS's draws (chain, draw, K) of these unknowns cannot be trusted, if they cannot."""
    fault = chain_fault(draws, names)
    if not n_divergences:
        return fault
    return Fault(f"NUTS had {n_divergences} divergences", [] if fault is None else fault.unknowns)
