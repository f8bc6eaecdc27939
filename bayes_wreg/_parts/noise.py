"""How a row's stated sd becomes its variance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bayes_wreg._common import number
from bayes_wreg._parts.priors import Parameter, Prior, is_list, positive_parameter


@dataclass(frozen=True, kw_only=True)
class Noise:
    """The noise model: varianceₙ = (scale · exp(zₙᵀ scale_slope) · sₙ)² + extra_sd².

    sₙ is the row's stated sd and zₙ its `noise_covariates`. A number is fixed and a prior is learned.

    Attributes:
        scale: A factor on the stated sds. Where none are stated, sₙ = 1 and this is the noise sd itself.
        extra_sd: Scatter that the stated sds leave out, in the units of y.
        scale_slope: The change of the log sd per unit of each covariate; one entry for all, or a list.
        dof: Makes the noise Student-t, with the variance above as its squared scale.
    """

    scale: Parameter = 1.0
    extra_sd: Parameter = 0.0
    scale_slope: Any = 0.0
    dof: Parameter | None = None

    def __post_init__(self) -> None:
        def slope(value: Any) -> Parameter:
            return value if isinstance(value, Prior) else number(value, "scale_slope")

        given = self.scale_slope
        object.__setattr__(self, "scale_slope", tuple(map(slope, given)) if is_list(given) else slope(given))
        object.__setattr__(self, "scale", positive_parameter(self.scale, "scale"))
        object.__setattr__(self, "extra_sd", positive_parameter(self.extra_sd, "extra_sd", zero=True))
        if self.dof is not None:
            object.__setattr__(self, "dof", positive_parameter(self.dof, "dof"))

    @property
    def _has_extra(self) -> bool:
        return self.extra_sd != 0

    @property
    def _has_slope(self) -> bool:
        slopes = self.scale_slope if isinstance(self.scale_slope, tuple) else (self.scale_slope,)
        return any(slope != 0 for slope in slopes)


def row_variance(stated: Any, factor: Any, extra_sd: Any) -> Any:
    """Each row's variance from its stated one. NumPy arrays and PyTensor tensors both work."""
    return factor**2 * stated + extra_sd**2


def full_covariance(stated: Any, factor: Any, extra_sd: Any, xp: Any) -> Any:
    """The same for a stated N×N covariance: the factor scales rows and columns, extra_sd² joins the diagonal."""
    ones = xp.ones(stated.shape[0])
    factor = factor * ones
    return factor[:, None] * stated * factor[None, :] + xp.diag(extra_sd**2 * ones)
