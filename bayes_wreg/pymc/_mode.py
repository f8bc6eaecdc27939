"""The MAP estimate of a PyMC model whose posterior is Gaussian, from the gradient of its log density alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
from pymc.blocking import DictToArrayBijection, RaveledVars

from bayes_wreg._common import EPS, Array
from bayes_wreg.pymc._compile import interpreted, one_thread_at_a_time

_CONVERGED = 1e-4
"""The search ends at a step shorter than this, in posterior sds."""
_MOST_STEPS = 12
_NEARLY_WHITE = 0.1
"""Steps count as measured in posterior sds once the curvature's eigenvalues are this close to 1."""
_LOST_CURVATURE = 1e-12
"""This replaces a curvature that is lost in rounding, so that the next difference is taken over a far longer step."""


@one_thread_at_a_time()
def mode(model: pm.Model, names: Sequence[str]) -> dict[str, Array] | None:
    """The variables `names` at the mode, or None if rounding keeps the optimiser from settling."""
    with interpreted():
        start = DictToArrayBijection.map(model.initial_point())
        gradient = model.compile_dlogp()
        outputs = model.compile_fn(
            model.replace_rvs_by_values([model[name] for name in names]), inputs=model.value_vars
        )

    def point(x: Array) -> dict[str, Array]:
        return DictToArrayBijection.rmap(RaveledVars(x, start.point_map_info))

    with np.errstate(all="ignore"):
        optimum = _newton(lambda x: gradient(point(x)), start.data)
    if optimum is None:
        return None
    return dict(zip(names, outputs(point(optimum)), strict=True))


def _newton(gradient: Callable[[Array], Array], x: Array) -> Array | None:
    """Newton's method, each step taken in axes that the previous one whitened, so that units and collinearity drop out.

    The log density is quadratic, so differences of its gradient give the curvature without truncation error.
    """
    axes = np.eye(len(x))
    for _ in range(_MOST_STEPS):
        slope = gradient(x)
        curvature = np.array([slope - gradient(x + axis) for axis in axes.T]) @ axes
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
