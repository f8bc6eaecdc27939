"""The marginal posterior density of the hyperparameters, with all that is Gaussian integrated out."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import COMPLEX_STEP, Array, slices
from bayes_wreg._inference.space import Space
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.solver import Solver


class Marginal:
    """Call it on coordinates (B, K) for the log density. It gives NaN where float64 cannot compute that.

    With `jacobian` it is the density of the coordinates, for integrating; without, that of the values as stated.
    """

    is_smooth = True
    """Whether it has no kink or edge, which a few points could miss."""
    has_jumps = False
    """Whether it is discontinuous, so that neither quadrature nor a gradient serves."""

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
            prior = self.space.differentiated(u, self.jacobian)
            points = prior.values
            density = prior.log_prior
            by_point = np.zeros_like(u)
            for batch in self._batches(u, density):
                log_marginal, by_point[batch] = self.solver.gradient(points[batch])
                density[batch] += log_marginal
                if len(self.solver.problem.likelihood.limited):
                    density[batch] += self._for_limits(points[batch])
                    by_point[batch] += self._gradient_for_limits(points[batch])
                self.progress.advance(len(batch))
            return density, prior.pullback(by_point)

    def _gradient_for_limits(self, points: Array) -> Array:
        stepped_along_each_axis = points[:, None] * (1 + 1j * COMPLEX_STEP * np.eye(self.space.size))
        return self._for_limits(stepped_along_each_axis).imag / (COMPLEX_STEP * np.where(points, points, 1.0))


class Differenced(Marginal):
    """With a gradient by central differences, which is enough for a mode that only centres a proposal."""

    steps: Array | float = 1e-4
    """In each coordinate."""

    def with_gradient(self, u: Array) -> tuple[Array, Array]:
        steps = self.steps * np.eye(self.space.size)
        around = u[:, None] + np.vstack([0 * steps[0], steps, -steps])
        heights = self(around.reshape(-1, self.space.size)).reshape(len(u), -1)
        up, down = np.hsplit(heights[:, 1:], 2)
        return heights[:, 0], (up - down) / (2 * self.steps)
