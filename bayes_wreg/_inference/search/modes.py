"""The optimiser: from a list of starting points to the modes of the marginal density.

`climb` goes from one start to the mode above it, by L-BFGS on the exact gradient and then Newton's method.
`modes_from` climbs from each start of a list and keeps every mode once, and `without_negligible` drops those that do
not matter. Searches differ only in where their starts come from. `find_modes` takes them from `starts.py`, which
includes the periodogram's, and an equation takes them from variable projection, in `equation_starts.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.starts import beyond_a_valley, first_starts, further_starts
from bayes_wreg._threads import one_blas_thread

_DIFFERENCE_STEP = 1e-4
"""The step, in local sds, of the differences of the gradient that give the curvature."""
_LEAST_CURVATURE = 1e-4
_WIDEST_SD = 30.0
"""The sd that is given to a direction in which the density is flat."""
_SHARP_SD = 0.5
"""A mode is sharp if no coordinate has a larger sd than this."""
_CONVERGED = 1e-2
"""A climb has converged if the Newton decrement is below this: it is then within a tenth of an sd of the mode."""
_SHORT_STEP = 0.1
"""Over a step this short in every coordinate, the log density is close to its quadratic approximation."""
_REAL_GAIN = 0.01
"""Two climbs to the same mode end with log densities that differ by less than this."""
_NEGLIGIBLE = 20.0
"""A mode is dropped if both its log density and its log mass are this far below the best."""
_COMPARABLE_LOG_MASS = 4.0
"""A mode counts as another solution if its log mass is within this of the heaviest's."""
_VALLEY_DEPTH = 2.0
"""Two modes are separate if the log density between them falls this far below the lower."""
_SHARES_OF_WAY = np.linspace(0, 1, 9)[1:-1, None, None]
_MOST_NEWTON_STEPS = 40
_MOST_ROUNDS = 4
_MOST_STARTS_PER_ROUND = 32


@dataclass(frozen=True)
class Mode:
    """A local maximum at `u`. The Gaussian that matches the density there has the covariance `root @ root.T`."""

    u: Array
    log_density: float
    root: Array
    converged: bool

    @cached_property
    def log_mass(self) -> float:
        """Laplace's approximation to the log of the mass around the mode, less a constant that all modes share."""
        return self.log_density + float(np.linalg.slogdet(self.root)[1])

    @property
    def sds(self) -> Array:
        """The marginal sd of each coordinate under the matching Gaussian."""
        return np.linalg.norm(self.root, axis=1)

    @cached_property
    def _whitener(self) -> Array:
        return np.linalg.inv(self.root).T

    def distance(self, u: Array) -> Array:
        """The Mahalanobis distance of each point from the mode."""
        return np.linalg.norm((u - self.u) @ self._whitener, axis=-1)


@dataclass(frozen=True)
class Start:
    """Where a climb begins. A source that has already come near a mode also gives a `root` of the covariance there."""

    u: Array
    root: Array | None = None


def find_modes(density: Marginal) -> list[Mode]:
    """The modes that matter, highest first, starting from the scale of the data and the bulk of the priors."""
    # The optimiser's own tiny products would wake SciPy's BLAS threads at each step.
    is_small = density.solver.batched or density.solver.points_at_once > 1
    with one_blas_thread() if is_small else contextlib.nullcontext():
        better_start, other_start = first_starts(density)
        modes = modes_from(density, [Start(better_start)])
        if not modes:
            # If the data have a fault that no value can mend, solving raises the error that names it.
            density.solver.solve(density.space.natural(np.zeros(density.space.size)))
            raise InputError(
                "The hyperparameters cannot be evaluated at their start.",
                cure="Check the priors against the units of y.",
            )

        if modes[0].converged and not is_sharp(density, modes[0]):
            modes = _with_further_modes(density, modes[0], other_start)
        return without_negligible(modes)


def _with_further_modes(density: Marginal, first: Mode, other_start: Array) -> list[Mode]:
    """Look for other modes around the first.

    Where the noise has several parameters, each group of rows may have a better mode of its own, so the search is
    repeated around each new best mode.
    """
    has_several_noise_parameters = np.sum(density.space.of_noise) > 1
    best = _refined(density, first)
    modes = [best]
    unused_starts = [other_start]

    for _ in range(_MOST_ROUNDS):
        candidates = np.array([*unused_starts, *further_starts(density, best.u, best.distance)])
        starts = beyond_a_valley(density, candidates, best.u)[:_MOST_STARTS_PER_ROUND]
        modes = modes_from(density, map(Start, starts), known=modes)
        if modes[0] is best:
            break

        # The density cannot be centred on a perfect fit, which is refused later with a better message.
        with contextlib.suppress(InputError):
            modes[0] = _refined(density, modes[0])
        has_improved = modes[0].converged and modes[0].log_density >= best.log_density + _REAL_GAIN
        if not (has_improved and has_several_noise_parameters):
            break
        best = modes[0]
        unused_starts = []
    return modes


def _refined(density: Marginal, mode: Mode) -> Mode:
    """The same mode, found again with the density centred on it and so at its most accurate."""
    density.centre_on(mode.u)
    return climb(density, mode.u, mode.root) or mode


def modes_from(density: Marginal, starts: Iterable[Start], known: Sequence[Mode] = ()) -> list[Mode]:
    """The `known` modes and the new ones that the starts lead to, each once, highest first."""
    modes = list(known)
    highest_known = max((mode.log_density for mode in known), default=-np.inf)

    for start in starts:
        mode = climb(density, start.u, start.root, known=modes)
        if mode is None or _belongs_to_any(density, modes, mode.u, mode.log_density, margin=_REAL_GAIN):
            continue
        # A climb from afar that fails to converge has stalled on a slope. From near a mode, it has met an edge of the
        # density, and that place may hold mass.
        has_stalled = not mode.converged and start.root is None
        if not has_stalled or mode.log_density > highest_known:
            modes.append(mode)
    return sorted(modes, key=lambda mode: -mode.log_density)


def without_negligible(modes: list[Mode]) -> list[Mode]:
    """Drop the modes that are both far lower than the highest and far lighter than the heaviest."""
    least_log_density = max(mode.log_density for mode in modes) - _NEGLIGIBLE
    least_log_mass = max(mode.log_mass for mode in modes) - _NEGLIGIBLE
    return [mode for mode in modes if mode.log_density > least_log_density or mode.log_mass > least_log_mass]


def separate_modes(density: Marginal, modes: list[Mode]) -> list[Mode]:
    """Of modes that are highest first, the heavy ones that a valley parts from the nearest one that is higher."""
    least_log_mass = max(mode.log_mass for mode in modes) - _COMPARABLE_LOG_MASS
    highest, *others = (mode for mode in modes if mode.log_mass > least_log_mass)
    if not others:
        return [highest]

    u = np.array([mode.u for mode in [highest, *others]])
    nearest = [mode.distance(u[:rank]).argmin() for rank, mode in enumerate(others, 1)]
    between = u[1:] + _SHARES_OF_WAY * (u[nearest] - u[1:])
    floors = density(between.reshape(-1, u.shape[1])).reshape(between.shape[:2]).min(axis=0)
    is_joined = floors > np.array([mode.log_density for mode in others]) - _VALLEY_DEPTH
    return [highest, *compress(others, ~is_joined)]


def is_sharp(density: Marginal, mode: Mode) -> bool:
    """Whether so many rows pin this mode down that no other is sought. That search would cost most of the fit."""
    return density.solver.is_costly and mode.converged and mode.sds.max() < _SHARP_SD


def _belongs_to_any(density: Marginal, modes: Sequence[Mode], u: Array, log_density: float, margin: float) -> bool:
    """Whether u is on the slope of one of these modes: near it, and no more than `margin` above it."""
    # A mode that only centres an integral need not be told from its neighbours as finely as one that is the estimate.
    near_in_sds = 1.5 if density.jacobian else 0.01
    # However many rows sharpen the density, it has no second peak where every sd is within about 30% of the first's.
    near_in_coordinates = np.where(density.space.sd_power != 0, 0.3, 0.0)

    def is_near(mode: Mode) -> bool:
        return bool((np.abs(u - mode.u) < near_in_coordinates).all() or mode.distance(u) < near_in_sds)

    return any(log_density <= mode.log_density + margin and is_near(mode) for mode in modes)


def climb(density: Marginal, u: Array, root: Array | None = None, known: Sequence[Mode] = ()) -> Mode | None:
    """The mode above u; or None if the density cannot be evaluated at u, or if the climb leads to a `known` mode.

    Runs of L-BFGS alternate with measurements of the curvature, each of which tests for convergence and whitens the
    coordinates for the next run. Give a `root` of the local covariance if u is near the mode already.
    """
    solver = density.solver
    position: Array | None = u
    if root is None:
        root = np.eye(len(u))
        position = _run_lbfgs(density, u, root * solver.widths, known, roughly=solver.is_costly)

    # Above this curvature the differences were too wide for the peak, and it is measured again. Where that is costly,
    # allow for the curvature in the log of a noise sd, which is about twice the number of rows.
    largest_curvature = 1e4
    if solver.is_costly:
        largest_curvature += 4 * solver.problem.data.n_rows

    mode = None
    previous_log_density = -np.inf
    for _ in range(_MOST_NEWTON_STEPS):
        if position is None:
            return None
        log_density, newton = _newton_step(density, position, root)
        if newton is None:
            return Mode(position, log_density, root, converged=False) if np.isfinite(log_density) else None

        root = newton.root
        tolerance = _tolerance(density, log_density)
        mode = Mode(position, log_density, root, converged=bool(newton.decrement < max(tolerance, _CONVERGED)))
        if newton.largest_curvature > largest_curvature:
            continue
        if _is_last_step(density, newton, tolerance):
            return Mode(position + newton.step, log_density, root, converged=True)

        has_stalled = log_density <= previous_log_density + tolerance / 100
        if newton.decrement < tolerance or has_stalled or density.space.is_extreme(position).any():
            break
        previous_log_density = log_density

        if newton.decrement < _CONVERGED and newton.length < _SHORT_STEP:
            # So near the mode, one Newton step gains more than a line search can resolve.
            position = position + newton.step
        else:
            position = _run_lbfgs(density, position, root, known)
    return mode


@dataclass(frozen=True)
class _NewtonStep:
    """The step to the top of the quadratic that matches the log density, whose gradient is g and Hessian −H.

    Attributes:
        step: H⁻¹g.
        decrement: gᵀH⁻¹g, which is twice the gain that the step promises.
        root: A root of the covariance H⁻¹.
        largest_curvature: H's largest eigenvalue, in the whitened coordinates in which it was measured.
    """

    step: Array
    decrement: float
    root: Array
    largest_curvature: float

    @property
    def length(self) -> float:
        return np.abs(self.step).max()


def _newton_step(density: Marginal, u: Array, root: Array) -> tuple[float, _NewtonStep | None]:
    """The log density at u, and Newton's step if it can be computed. Differences are taken along `root`'s columns."""
    log_densities, gradients = density.with_gradient(np.vstack([u, u + _DIFFERENCE_STEP * root.T]))
    if not np.isfinite(log_densities.sum() + gradients.sum()):
        return log_densities[0], None

    # Taking absolute curvatures makes the step go uphill even at a saddle.
    hessian = (gradients[0] - gradients[1:]) @ root / _DIFFERENCE_STEP
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    curvatures = np.maximum(np.abs(curvatures), _LEAST_CURVATURE)

    new_root = root @ axes / np.sqrt(curvatures)
    whitened_gradient = gradients[0] @ new_root
    principal_axes, sds, _ = np.linalg.svd(new_root)
    return log_densities[0], _NewtonStep(
        step=new_root @ whitened_gradient,
        decrement=whitened_gradient @ whitened_gradient,
        root=principal_axes * np.minimum(sds, _WIDEST_SD),
        largest_curvature=curvatures.max(),
    )


def _tolerance(density: Marginal, log_density: float) -> float:
    """The Newton decrement at which a climb stops. An estimate needs all its digits; the centre of an integral, few."""
    rounding = 1e-14 * abs(log_density)
    return (1e-3 if density.jacobian else 1e-11) + rounding


def _is_last_step(density: Marginal, newton: _NewtonStep, tolerance: float) -> bool:
    """Whether to take this step and stop without evaluating again. It leaves an error of about its own square."""
    if density.solver.is_costly and newton.decrement < 1e-3 and newton.length < 3e-3:
        return True
    if density.jacobian:
        return 1e-8 < newton.decrement < tolerance and newton.length < _SHORT_STEP
    return 0 < newton.decrement < tolerance and newton.length < 1e-2


class _ReachedKnownMode(Exception):
    """Ends a run of L-BFGS early."""


def _run_lbfgs(
    density: Marginal, start: Array, root: Array, known: Sequence[Mode], roughly: bool = False
) -> Array | None:
    """The highest point of one run of L-BFGS over z, with u = start + root @ z. None if it leads to a known mode."""
    from scipy.optimize import fmin_l_bfgs_b

    best_u = start
    best_log_density = -np.inf

    def objective(z: Array) -> tuple[float, Array]:
        nonlocal best_u, best_log_density
        u = start + root @ z
        (log_density,), (gradient,) = density.with_gradient(u[None])
        if not np.isfinite(log_density + gradient.sum()):
            # The line search backs away from a finite value that is far worse than the best, but not from NaN.
            penalty = 1e3 + 2 * abs(best_log_density) if np.isfinite(best_log_density) else 0.0
            return penalty, np.zeros_like(z)

        if log_density > best_log_density:
            best_u = u
            best_log_density = log_density
            if _belongs_to_any(density, known, u, log_density, margin=1e-6):
                raise _ReachedKnownMode
        return -log_density, -gradient @ root

    gradient_tolerance = 0.02 if density.jacobian or roughly else 1e-5
    try:
        fmin_l_bfgs_b(objective, np.zeros(len(start)), pgtol=gradient_tolerance, factr=1e3, maxiter=200, m=20)
    except _ReachedKnownMode:
        return None
    return best_u
