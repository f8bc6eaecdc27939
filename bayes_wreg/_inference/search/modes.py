"""Finding the modes of the marginal density, by L-BFGS on its exact gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.starts import further_starts, log_densities
from bayes_wreg._threads import one_blas_thread

_STEP = 1e-4
"""Of the differences of the gradient that give the curvature, in local sds."""
_ALONG = np.r_[0, 0.003, 0.02, np.linspace(0.06, 1, 21)]
"""Where the line from a start to a mode is sampled."""
_WIDEST = 30.0
"""The sd given to a direction in which the density is flat."""
_NEGLIGIBLE = 20.0
"""A mode whose log density is this far below the best is left out."""
_MOST_ROUNDS, _MOST_CLIMBS = 4, 32


@dataclass(frozen=True)
class Mode:
    """A local maximum at `u`, and a root of the covariance of the Gaussian that matches it there."""

    u: Array
    log_density: float
    root: Array
    converged: bool

    @property
    def log_mass(self) -> float:
        return self.log_density + float(np.linalg.slogdet(self.root)[1])

    @cached_property
    def _whitener(self) -> Array:
        return np.linalg.inv(self.root).T

    def distance(self, u: Array) -> Array:
        """In local sds."""
        return np.linalg.norm((u - self.u) @ self._whitener, axis=-1)


def is_sharp(density: Marginal, mode: Mode) -> bool:
    """Whether so many rows make this mode that a search for another, which would cost most of the fit, is left out."""
    return density.solver.is_costly and mode.converged and np.linalg.norm(mode.root, axis=1).max() < 0.5


def _has_arrived(density: Marginal, u: Array, log_density: float, known: Sequence[Mode]) -> bool:
    """Whether a search at u can only end at a known mode."""
    # A mode that only seeds an integral need not be told from its neighbours as closely as one that is the answer.
    near = 1.5 if density.jacobian else 0.01
    # However many rows sharpen it, the density has no second peak within a fraction of a spread's own size.
    close = 0.3 * (density.space.sd_power != 0)
    return any(
        log_density <= mode.log_density + 1e-6 and ((np.abs(u - mode.u) < close).all() or mode.distance(u) < near)
        for mode in known
    )


def _ascend(density: Marginal, start: Array, root: Array, known: Sequence[Mode], rough: bool = False) -> Array | None:
    """One run of L-BFGS in the coordinates that `root` whitens. None if it reaches a known mode."""
    from scipy.optimize import fmin_l_bfgs_b

    best: Any = (-np.inf, start)

    def objective(z: Array) -> tuple[float, Array]:
        nonlocal best
        u = start + root @ z
        (value,), (gradient,) = density.with_gradient(u[None])
        if not np.isfinite(value + gradient.sum()):
            return 1e3 + abs(best[0]) * 2 if np.isfinite(best[0]) else 0.0, np.zeros_like(z)
        if value > best[0]:
            best = (value, u)
            if _has_arrived(density, u, value, known):
                raise StopIteration
        return -value, -gradient @ root

    try:
        tolerance = 0.02 if density.jacobian or rough else 1e-5
        fmin_l_bfgs_b(objective, np.zeros(len(start)), pgtol=tolerance, factr=1e3, maxiter=200, m=20)
    except StopIteration:
        return None
    return best[1]


def climb(density: Marginal, u: Array, root: Array | None = None, known: Sequence[Mode] = ()) -> Mode | None:
    """The mode above u. None if u cannot be evaluated, or on reaching a `known` mode.

    Each run of the optimiser ends with the curvature, which tests it and whitens the next. With `root`, u is taken to
    be near the mode already.
    """
    start: Array | None = u
    costly, sharpest = density.solver.is_costly, 1e4 + 4 * density.solver.is_costly * density.solver.problem.data.n_rows
    if root is None:
        root = np.eye(len(u))
        start = _ascend(density, u, root * density.solver.widths, known, rough=costly)
    tolerance, previous, mode = 1e-3 if density.jacobian else 1e-11, -np.inf, None
    for _ in range(40):
        if (u := start) is None:  # type: ignore[assignment]
            return None
        values, gradients = density.with_gradient(np.vstack([u, u + _STEP * root.T]))
        if not np.isfinite(values.sum() + gradients.sum()):
            return Mode(u, values[0], root, False) if np.isfinite(values[0]) else None
        hessian = (gradients[0] - gradients[1:]) @ root / _STEP
        curvature, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        curvature = np.maximum(np.abs(curvature), 1e-4)
        whiten = root @ axes / np.sqrt(curvature)
        white = gradients[0] @ whiten
        step, gain, floor = whiten @ white, white @ white, tolerance + 1e-14 * abs(values[0])
        rotation, widths, _ = np.linalg.svd(whiten)
        root = rotation * np.minimum(widths, _WIDEST)
        mode = Mode(u, values[0], root, bool(gain < max(floor, 1e-2)))
        if curvature.max() > sharpest:  # The differences were too wide for this peak, so measure again.
            continue
        if costly and gain < 1e-3 and np.abs(step).max() < 3e-3:  # This step leaves an error of about its square.
            return Mode(u + step, values[0], root, True)
        if (1e-8 * density.jacobian) < gain < floor and np.abs(step).max() < (0.1 if density.jacobian else 1e-2):
            return Mode(u + step, values[0], root, True)
        stalled, previous = values[0] <= previous + floor / 100, values[0]
        if gain < floor or stalled or density.space.is_extreme(u).any():
            break
        # So near the mode, one Newton step does more than a line search can resolve.
        start = u + step if gain < 1e-2 and np.abs(step).max() < 0.1 else _ascend(density, u, root, known)
    return mode


def _settled(density: Marginal, mode: Mode) -> Mode:
    """The mode again, with the density centred on it and so at its most accurate."""
    density.centre_on(mode.u)
    return climb(density, mode.u, mode.root) or mode


def _beyond_a_valley(density: Marginal, starts: Array, mode: Mode) -> Array:
    """The starts from which the density does not rise all the way to the mode, where one batch can tell."""
    if not density.solver.batched:
        return starts
    lines = starts[:, None] + _ALONG[:, None] * (mode.u - starts)[:, None]
    values = log_densities(density, lines.reshape(-1, len(mode.u))).reshape(len(starts), -1)
    return starts[~(values[:, 1:] >= values[:, :-1]).all(axis=1)]


def find_modes(density: Marginal) -> list[Mode]:
    """The modes that matter, best first, from the data's scale, the priors' bulk, and `further_starts`."""
    # The optimiser's own tiny products would wake SciPy's BLAS threads at each step.
    is_small = density.solver.batched or density.solver.points_at_once > 1
    with one_blas_thread() if is_small else contextlib.nullcontext():
        return _search(density)


def _search(density: Marginal) -> list[Mode]:
    space = density.space
    starts = np.vstack([np.zeros(space.size), space.typical()])
    best, other = starts[np.argsort(-log_densities(density, starts))]
    if (first := climb(density, best)) is None:
        density.solver.solve(space.natural(starts[0]))  # A fault of the data that no value can mend raises here.
        raise InputError(
            "The hyperparameters cannot be evaluated at their start.", cure="Check the priors against the units of y."
        )
    modes = [first]
    if first.converged and not is_sharp(density, first):
        modes, extra = [first := _settled(density, first)], [other]
        # Each group of rows may have a better mode of its own, so the search goes on from each new best.
        for _ in range(_MOST_ROUNDS):
            starts = np.array([*extra, *further_starts(density, first.u, first.distance)])
            for start in _beyond_a_valley(density, starts, first)[:_MOST_CLIMBS]:
                found = climb(density, start, known=modes)
                if found is not None and (found.converged or found.log_density > first.log_density):
                    modes.append(found)
            modes.sort(key=lambda mode: -mode.log_density)
            if modes[0] is first:
                break
            with contextlib.suppress(InputError):  # A perfect fit has no frame, and is refused by name later.
                modes[0] = _settled(density, modes[0])
            if not modes[0].converged or modes[0].log_density < first.log_density + 0.01 or np.sum(space.of_noise) < 2:
                break
            first, extra = modes[0], []
    return [mode for mode in modes if mode.log_density > modes[0].log_density - _NEGLIGIBLE]
