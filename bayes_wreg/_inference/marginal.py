"""The marginal posterior density of the hyperparameters, with all that is Gaussian integrated out."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._inference.space import Space
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.solver import Solver

_COMPLEX_STEP = 1e-20


class Marginal:
    """Call it on coordinates (B, K) for the log density. It gives NaN where float64 cannot compute that.

    With `jacobian` it is the density of the coordinates, for integrating; without, that of the values as stated.
    """

    is_smooth = True
    """Whether it has no kink or edge, which a few points could miss."""

    def __init__(self, solver: Solver, jacobian: bool, progress: Progress) -> None:
        self.solver = solver
        self.jacobian = jacobian
        self.progress = progress
        self.space = Space(solver.problem)
        self.centre_on(np.zeros(self.space.size))

    def centre_on(self, u: Array) -> None:
        """Make evaluations near u accurate and quick."""
        self.solver.centre_on(self.space.natural(u))

    def relabelled(self, points: Array) -> Array:
        """Points of another sampler, in the labelling that this density has."""
        return points

    def _batches(self, u: Array, log_prior: Array) -> list[Array]:
        """The positions worth solving, in the steps by which progress is shown. The rest of `log_prior` is blanked."""
        log_prior[np.abs(u * self.space.positive).max(axis=1, initial=0.0) > self.space.farthest] = np.nan
        live = np.flatnonzero(np.isfinite(log_prior))
        return [
            live[part] for part in slices(len(live), len(live) if self.solver.batched else self.solver.points_at_once)
        ]

    def _for_limits(self, points: Array) -> Array:
        """The solver takes each limit for a measurement, and this takes out that measurement's factor 1/sd.

        As the noise grows, a limit's likelihood levels off. With this, the density has the tails of the true one.
        """
        problem = self.solver.problem
        limited = problem.likelihood.limited
        if not len(limited):
            return np.zeros(points.shape[:-1])
        variance = problem.likelihood.variance(problem.split(points))[..., limited]
        return np.zeros(points.shape[:-1]) + np.log(variance).sum(axis=-1) / 2

    def __call__(self, u: Array) -> Array:
        points, density = self.space.with_prior(u, self.jacobian)
        with np.errstate(all="ignore"):
            for batch in self._batches(u, density):
                density[batch] += self.solver.log_marginal(points[batch]) + self._for_limits(points[batch])
                self.progress.advance(len(batch))
        return density

    def with_gradient(self, u: Array) -> tuple[Array, Array]:
        """The log density and its exact gradient (B, K)."""
        with np.errstate(all="ignore"):
            points, density, derivatives, gradient = self.space.with_derivatives(u, self.jacobian)
            for batch in self._batches(u, density):
                log_marginal, by_point = self.solver.gradient(points[batch])
                if len(self.solver.problem.likelihood.limited):
                    moved = self._for_limits(points[batch, None] * (1 + 1j * _COMPLEX_STEP * np.eye(self.space.size)))
                    log_marginal = log_marginal + self._for_limits(points[batch])
                    by_point = by_point + moved.imag / (_COMPLEX_STEP * np.where(points[batch], points[batch], 1.0))
                density[batch] += log_marginal
                gradient[batch] += (derivatives[batch] @ by_point[..., None])[..., 0]
                self.progress.advance(len(batch))
        return density, gradient
