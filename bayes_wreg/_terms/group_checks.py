"""Checks, before a fit, that the rows can identify its random effects. A saved fit is never held to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed, warn
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import Flat, is_learned
from bayes_wreg._terms.identification import IN_SPAN, orthonormal_basis, unidentified_variances

_FAR = 10.0
"""Beyond this many sds from zero, a slope's input makes the intercepts at zero a far extrapolation."""


def check_groupings(
    data: Observations, flat: Array, noise: Noise, group_sds: Sequence[Sequence[Any]], integrated: bool
) -> None:
    """Refuse, or warn of, random effects whose variances the rows cannot determine.

    `flat` masks the coefficients with a flat prior. `group_sds` has a number or a prior for each column of each
    grouping. `integrated` says whether the hyperparameters will be integrated over, as opposed to optimised.
    """
    for grouping, sds in zip(data.groupings, group_sds, strict=True):
        _check_single_level(grouping, sds)
        _check_far_slopes(grouping, integrated)
        if integrated:
            _require_proper_posterior(grouping, sds, data, flat)
    _check_identified(unidentified_variances(data, flat, noise, group_sds), integrated)


def _check_single_level(grouping: Grouping, sds: Sequence[Any]) -> None:
    """A grouping with one level has no variance to learn. With a stated sd it is harmless, and gets a warning."""
    if grouping.n_levels > 1:
        return
    fault = (
        f"The grouping {grouping.name!r} has just one level, {grouping.levels[0]!r}, so nothing varies between levels."
    )
    if is_learned(tuple(sds)):
        raise InputError(fault, cure="Remove its term, or add rows from other levels.", argument="formula")
    warn(fault, cure="Its effect only widens the coefficients' errors.", argument="formula")


def _intercept_columns(grouping: Grouping) -> list[int]:
    """The intercept, and the indicators of categories, each of which is the intercept of some rows."""
    return [column for column, z in enumerate(grouping.matrix.T) if ((z == 0) | (z == 1)).all()]


def _sds_from_zero(grouping: Grouping, column: int) -> float:
    """How far a column's mean is from zero. In an interaction, the rows of other categories do not count."""
    z = grouping.matrix[:, column]
    if ":" in grouping.names[column] and z.any():
        z = z[z != 0]
    return abs(z.mean()) / z.std() if np.ptp(z) else 0.0


def far_slopes(grouping: Grouping) -> list[int]:
    """The columns whose input lies far from zero, in a grouping that also has intercepts."""
    if len(grouping.names) == 1:
        return []
    intercepts = _intercept_columns(grouping)
    if not intercepts:
        return []
    slopes = [column for column in range(len(grouping.names)) if column not in intercepts]
    return [column for column in slopes if _sds_from_zero(grouping, column) > _FAR]


def centring_cure(grouping: Grouping, columns: Sequence[int]) -> str:
    """The advice to centre the numeric inputs of these columns. A factor that ends in "]" is a category's level."""
    factors = [factor for column in columns for factor in grouping.names[column].split(":")]
    inputs = dict.fromkeys(factor for factor in factors if not factor.endswith("]"))
    calls = " and ".join(f"center({name})" for name in inputs or ["x"])
    return f"Write {calls} throughout the formula, or subtract a typical value."


def _distances(grouping: Grouping, columns: Sequence[int]) -> str:
    distances = " and ".join(
        f"{grouping.names[column]!r} lies {_sds_from_zero(grouping, column):,.0f} sds" for column in columns
    )
    return f"{distances} from zero, where the intercepts of {grouping.name!r} apply."


def _check_far_slopes(grouping: Grouping, integrated: bool) -> None:
    """Refuse, or warn of, a random slope on an input that lies far from zero, as a year does.

    At r sds from zero, a slope's correlation with the intercept is within about 1/r² of ±1. The likelihood of
    correlated effects does not depend on where zero is, but the prior on that correlation does. For uncorrelated
    effects, the model itself does.
    """
    far = far_slopes(grouping)
    if not far:
        return
    intercepts = set(_intercept_columns(grouping))
    correlated = [column for block in grouping.blocks if intercepts & set(block) for column in block if column in far]
    uncorrelated = [column for column in far if column not in correlated]

    if correlated and integrated:
        raise InputError(
            f"{_distances(grouping, correlated)} Intercepts so far from the rows correlate almost perfectly with the "
            "slopes, which the prior all but rules out, so the slopes' errors would be wrong.",
            cure=centring_cure(grouping, correlated),
            argument="formula",
        )
    if uncorrelated:
        warn(
            f"{_distances(grouping, uncorrelated)} This model makes intercepts and slopes independent there, far from "
            "the rows, which leaves the slopes almost no room to differ.",
            cure=centring_cure(grouping, uncorrelated),
            argument="formula",
        )


def _require_proper_posterior(grouping: Grouping, sds: Sequence[Any], data: Observations, flat: Array) -> None:
    """Refuse `Flat()` on the sd of a random effect that has too few levels.

    With m levels beyond those that the flat coefficients absorb, the likelihood falls off as sd⁻ᵐ. Its integral is
    finite only if m > 1.
    """
    for name, z, prior in zip(grouping.names, grouping.matrix.T, sds, strict=True):
        if not isinstance(prior, Flat):
            continue
        level_norms = np.sqrt(np.bincount(grouping.codes, z**2))
        n_spare = np.count_nonzero(level_norms)
        if n_spare > np.count_nonzero(flat) + 1:
            continue

        if flat.any() and n_spare:
            # The coefficients absorb one level for each direction that their columns share with the levels' columns.
            basis = orthonormal_basis(data.dense_X[:, flat])
            overlap = np.array([np.bincount(grouping.codes, z * x) for x in basis.T])
            cosines = np.linalg.svd(overlap[:, level_norms > 0] / level_norms[level_norms > 0], compute_uv=False)
            n_spare -= np.count_nonzero(cosines > IN_SPAN)

        if n_spare <= 1:
            raise InputError(
                f"The grouping {grouping.name!r} has {grouping.n_levels} levels, which beside the coefficients leave "
                f"{n_spare} to tell the sd of {name!r}: too few for Flat(), under which the posterior is improper.",
                cure=("Give ", Argument("group_sd"), " a proper prior, such as bw.Auto(), or remove the term."),
                argument="group_sd",
            )


def _check_identified(names: Sequence[str], integrated: bool) -> None:
    """Refuse to optimise the parameters `names`, which lie on a ridge of the likelihood, where any point is arbitrary.

    An integral over the ridge is right, and gets only a warning.
    """
    if not names:
        return
    if len(names) == 1:
        fault = (
            f"These rows say nothing of {listed(names)}: the coefficients absorb its effects, or no level shows them."
        )
        cure = "Remove it from the group term, or remove the ordinary term that repeats it."
        consequence = "Its posterior is just its prior."
    else:
        fault = (
            f"These rows cannot tell {listed(names)} apart: different values of them fit equally well. That happens "
            "where levels have no more rows than effects, where a slope's input is constant within each level, or "
            "where two terms split the rows alike."
        )
        cure = "Simplify or remove a group term, or state the noise or one of the sds as a number."
        consequence = "Little but their priors separates them."

    if not integrated:
        raise InputError(f"{fault} So there is no estimate.", cure=cure, argument="formula")
    # Every kind of fit is warned of this pair, with or without groups.
    if list(names) != ["scale", "extra_sd"]:
        warn(f"{fault} {consequence}", cure=cure, argument="formula")
