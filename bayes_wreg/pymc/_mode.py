"""The mode of the plain PyMC model with its variances held fixed, from the gradient of its log density alone.

The posterior is then Gaussian, unless an equation has parameters. Their mode is the least-squares estimate, so it
leaves out the Jacobian of PyMC's transforms, and the potential that holds Jeffreys' prior.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg.pymc._compile import one_thread_at_a_time
from bayes_wreg.pymc._unconstrained import Unconstrained

if TYPE_CHECKING:
    import pymc as pm

_CONVERGED = 1e-4
"""The search ends at a step shorter than this, in posterior sds."""
_MOST_STEPS = 12
_NEARLY_WHITE = 0.1
"""Steps count as measured in posterior sds once the curvature's eigenvalues are this close to 1."""
_LOST_CURVATURE = 1e-12
"""This replaces a curvature that is lost in rounding, so that the next difference is taken over a far longer step."""
_SHORT_DIFFERENCE = 1e-3
"""In posterior sds: a step over which even an equation's log density is quadratic."""
_ROUNDING = 1e-7
"""A loss in the log density that is smaller than this is rounding."""


@one_thread_at_a_time()
@np.errstate(all="ignore")
def mode(model: pm.Model, names: Sequence[str], nonlinear: Mapping[str, Array]) -> dict[str, Array] | None:
    """The variables `names` at the mode, or None if the optimiser does not settle.

    `nonlinear` gives a start for each free variable in which the posterior is not Gaussian.
    """
    density = Unconstrained(model, model.logp(model.basic_RVs, jacobian=False), names)
    start = density.coordinates(nonlinear)
    is_linear = ~density.entries_of(nonlinear)

    optimum = _newton(density.gradient, start, np.eye(len(start))[:, is_linear], 1.0) if is_linear.any() else start
    if optimum is not None and nonlinear:
        height = density(optimum)
        optimum = _newton(density.gradient, optimum, np.eye(len(start)), _SHORT_DIFFERENCE)
        if optimum is not None and not density(optimum) > height - _ROUNDING:  # A kink has thrown it off.
            return None
    return None if optimum is None else dict(zip(names, density.values(optimum), strict=True))


def _newton(gradient: Callable[[Array], Array], x: Array, axes: Array, difference: float) -> Array | None:
    """Newton's method along `axes`, which each step whitens for the next, so that units and collinearity drop out.

    The curvature comes from the change in the gradient over a `difference` along each axis. Where the log density is
    quadratic, a whole sd has no truncation error.
    """
    for _ in range(_MOST_STEPS):
        slope = gradient(x)
        curvature = np.array([slope - gradient(x + difference * axis) for axis in axes.T]) @ axes / difference
        if not np.isfinite(curvature).all():
            return None
        was_white = np.abs(np.linalg.eigvalsh(curvature) - 1).max() < _NEARLY_WHITE

        # Where the curvature is the identity, Newton's step is the gradient itself.
        axes = _whitened(axes, curvature)
        step = slope @ axes
        x = x + axes @ step
        if was_white and np.linalg.norm(step) < _CONVERGED:
            return x
    return None


def _whitened(axes: Array, curvature: Array) -> Array:
    """New axes, along which the `curvature` that was measured along `axes` becomes the identity."""
    diagonal = np.diagonal(curvature)
    scales = np.sqrt(np.where(diagonal > 0, diagonal, _LOST_CURVATURE))
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2 / np.outer(scales, scales))
    rounding = len(axes) * EPS * max(eigenvalues[-1], 1)
    return (axes / scales) @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), rounding))
