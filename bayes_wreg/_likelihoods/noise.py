"""How a row's stated sd becomes its variance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import number
from bayes_wreg._data.noise import EXTRA_SD, SCALE, SPELLINGS, GivenNoise
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._priors.families import Prior, is_learned, is_list, positive_parameter, require_unbounded

_FAR_COVARIATE = 3.0
"""How many times its own range a covariate must lie from zero for the noise there to be a wild extrapolation."""


class NotGiven(float):
    """The default `scale`. It is 1, but a fit with no stated errors must tell it from a 1 that the user wrote."""


_DEFAULT_SCALE = NotGiven(1.0)


def states_errors(arguments: Mapping[str, Any]) -> bool:
    """Whether the noise arguments of a fit hold any errors."""
    return any(arguments.get(name) is not None for name in SPELLINGS)


def far_covariates(stated: StatedNoise) -> list[str]:
    """The names of the noise covariates that lie far from zero, as a year does."""
    if stated.covariates is None:
        return []
    is_far = np.abs(stated.covariates).min(axis=0) > _FAR_COVARIATE * np.ptp(stated.covariates, axis=0)
    return [name for name, far in zip(stated.covariate_names, is_far, strict=True) if far]


def _checked_slope(value: Any) -> float | Prior:
    """One entry of `scale_slope`: a number of either sign, or a prior for one."""
    if isinstance(value, Prior) and not value._of_correlations:
        return require_unbounded(value, "scale_slope")
    return number(value, "scale_slope")


@dataclass(frozen=True, kw_only=True)
class Noise:
    """The noise model: varianceₙ = (scale · exp(zₙᵀ scale_slope) · sₙ)² + extra_sd² + (relative_sd · μₙ)².

    sₙ is the row's stated sd, zₙ its `noise_covariates` and μₙ the model's mean. A number is fixed and a prior is
    learned.

    Where a fit states no errors, only the parts that are given here count. If none of `scale`, `extra_sd` and
    `relative_sd` is given, `scale` is learned under `Auto()`.

    Parameters
    ----------
    scale
        A factor on the stated sds. Where none are stated, sₙ = 1 and this is the noise sd itself.
    extra_sd
        Scatter that the stated sds leave out, in the units of y: a meta-analysis's τ.
    relative_sd
        Noise in proportion to the model's mean, and not to the reading: a coefficient of variation.
    scale_slope
        The change of the log sd per unit of each covariate; one entry for all, or a list.
    dof
        The degrees of freedom of Student-t noise, whose squared scale is the variance above. None is Gaussian.

    Examples
    --------
    >>> model = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=4))
    >>> model.fit({"y": [10]}, noise_sd=3).coef.sd
    array([5.])
    """

    scale: float | Prior = _DEFAULT_SCALE
    extra_sd: float | Prior = 0.0
    scale_slope: float | Prior | Sequence[float | Prior] = 0.0
    dof: float | Prior | None = None
    relative_sd: float | Prior = 0.0

    def __post_init__(self) -> None:
        slopes: Any = self.scale_slope
        slopes = tuple(map(_checked_slope, slopes)) if is_list(slopes) else _checked_slope(slopes)
        object.__setattr__(self, "scale_slope", slopes)

        if self.scale is None:  # As a saved file holds the default.
            object.__setattr__(self, "scale", _DEFAULT_SCALE)
        if not isinstance(self.scale, NotGiven):
            object.__setattr__(self, "scale", positive_parameter(self.scale, "scale"))

        for name in ("extra_sd", "relative_sd"):
            object.__setattr__(self, name, positive_parameter(getattr(self, name), name, zero=True))
        if self.dof is not None:
            object.__setattr__(self, "dof", positive_parameter(self.dof, "dof"))

    @property
    def _has_extra(self) -> bool:
        return self.extra_sd != 0

    @property
    def _adds_variance(self) -> bool:
        """Whether it has any part beside the stated errors."""
        return self._has_extra or self.relative_sd != 0

    @property
    def _has_size(self) -> bool:
        """Whether the user gave any part that sizes the noise by itself."""
        return self._adds_variance or not isinstance(self.scale, NotGiven)

    @property
    def _unstated_sd(self) -> float:
        """The sd of a row that states none: 1, for `scale` to multiply, or 0 beside the other parts alone."""
        return 0.0 if self._adds_variance and isinstance(self.scale, NotGiven) and not self._has_slope else 1.0

    @property
    def _has_slope(self) -> bool:
        slopes = self.scale_slope if isinstance(self.scale_slope, tuple) else (self.scale_slope,)
        return any(slope != 0 for slope in slopes)

    @property
    def _only_scale_varies(self) -> bool:
        """Whether the hyperparameters change the rows' variances by at most one factor for each noise group."""
        return self.relative_sd == 0 and not (
            is_learned(self.extra_sd) or is_learned(self.scale_slope) or (is_learned(self.scale) and self._has_extra)
        )

    def _slopes(self, stated: StatedNoise) -> tuple[Any, ...]:
        """The entry of `scale_slope` for each noise covariate, as a number or a prior."""
        count = len(stated.covariate_names)
        if not (isinstance(self.scale_slope, tuple) and count):
            return (self.scale_slope,) * count
        if len(self.scale_slope) != count:
            raise InputError(
                Argument("scale_slope"),
                f" has {len(self.scale_slope)} entries, but noise_covariates has {count} columns.",
                cure="Give one entry per column, or a single one for all.",
            )
        return self.scale_slope

    def _require_use(self, arguments: GivenNoise) -> None:
        """Raise if a fit's noise arguments include one that this model has no use for, or omit one that it needs."""
        if arguments.codes is not None and not is_learned((self.scale, self.extra_sd, self.relative_sd)):
            raise InputError(
                Argument("noise_group"),
                " was given, but nothing is learned per group.",
                cure=("Use ", SCALE, " or ", EXTRA_SD, ", or leave ", Argument("noise_group"), " out."),
            )
        if arguments.covariates is not None and not self._has_slope:
            raise InputError(
                Argument("noise_covariates"),
                " was given, but nothing is learned for it.",
                cure="Use bw.Noise(scale_slope=bw.Auto()), or leave noise_covariates out.",
            )
        if arguments.covariates is None and self._has_slope:
            raise InputError(
                "The model has a scale_slope, so it needs noise_covariates:",
                cure="the numbers the noise varies with.",
                argument="noise_covariates",
            )
