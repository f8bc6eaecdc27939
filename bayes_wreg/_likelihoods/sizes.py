"""The hyperparameters that size the noise: `scale`, `extra_sd`, `relative_sd` and `scale_slope`."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import is_learned
from bayes_wreg._priors.parameter import Parameter, or_one

_FARTHEST_WITH_SLOPE = 650.0
"""In the log of a scale. A slope on a covariate far from zero, such as a year, is offset by an extreme scale."""
_LARGE_RELATIVE_SD = 0.3


def size_parameters(noise: Noise, data: Observations | Summaries, alone: bool) -> tuple[Parameter, ...]:
    """Those that are learned. `alone` says that no term keeps the rows' covariance invertible without the noise."""
    stated = data.noise
    parameters = []
    for name in ("scale", "extra_sd", "relative_sd"):
        prior = getattr(noise, name)
        if not is_learned(prior):
            continue
        vanishes_at_zero = name == "scale" and alone and not noise._adds_variance and _has_spare_measurements(data)
        parameter = Parameter.of(
            name,
            (prior,) * len(stated.labels) or prior,
            _unit(name, data),
            "noise_group",
            stated.labels,
            levels_off_at_zero=not vanishes_at_zero,
            sd_power=1,
            of_noise=True,
            farthest=_FARTHEST_WITH_SLOPE if noise._has_slope else Parameter.farthest,
        )
        parameters.append(parameter)

    slopes = noise._slopes(stated)
    if stated.covariates is not None and is_learned(slopes):
        unit = [1 / or_one(column.std() or abs(column[0])) for column in stated.covariates.T]
        names = stated.covariate_names
        parameters.append(Parameter.of("scale_slope", slopes, unit, "noise_covariate", names, signed=True))
    return tuple(parameters)


def _unit(name: str, data: Observations | Summaries) -> Any:
    """Where a search starts: at a noise as large as the scatter of y."""
    if name == "relative_sd":
        return _LARGE_RELATIVE_SD
    if isinstance(data, Summaries):
        return [or_one(np.sqrt(group.gram.hi[-1, -1] / group.n_rows)) for group in data.groups]
    scatter = or_one(data.y.std() or abs(data.y[0]))
    return scatter / or_one(np.sqrt(data.noise.row_variance.mean())) if name == "scale" else scatter


def _has_spare_measurements(data: Observations | Summaries) -> bool:
    """Only rows at face value, and more than can be fitted exactly, take the likelihood to zero with the noise."""
    stated = data.noise
    if (stated.limits is None and stated.input_errors is None) or stated.at_face_value.all():
        return True
    groups = np.zeros(data.n_rows, int) if stated.groups is None else stated.groups
    return bool(np.bincount(groups, stated.at_face_value).min() > len(data.design.coef_names))
