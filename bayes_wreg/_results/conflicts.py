"""Priors that conflict with the data. The posterior is then a compromise, right for the model but of little use."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtr, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed, warn
from bayes_wreg._inference.space import Space
from bayes_wreg._likelihoods.noise import far_covariates
from bayes_wreg._linalg.factor import plain_factor
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.families import is_learned
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._results.fit import Fit

_FAR = 5.0
"""How many of its own sds a prior must be out by to be in conflict."""
_WORST_CONDITION = 1e13
"""Beyond this, the plain normal equations give no digit of the estimate from the data alone."""
_ROUNDING = 1e-15
"""The relative error of the normal equations is about this much times their condition number."""
_FALSE_ALARMS = 1e-3
"""The share of sound priors that are said to conflict, where the noise is judged from the scatter."""
_STEP = 1e-3
"""The step of a finite difference, in the coordinates of the hyperparameters."""
_LEAST_PULL_ON_NOISE = 3.0
"""A prior on the noise whose log density has a smaller slope at the mode is in no conflict, however few the rows."""
_IMPOSSIBLY_SMALL_CHI2 = 1e-6
"""A χ² this improbably small shows that the prior holds the scale far above the scatter."""
_OUTGROWN_DROP = 2.0
"""A prior from earlier rows is outgrown where its log density has dropped by this, as a normal's has at two sds."""


@dataclass(frozen=True)
class _DataAlone:
    """The weighted least-squares estimate, with its sds, its χ², and the relative rounding error of these."""

    estimate: Array
    sd: Array
    chi2: float
    rounding: float
    y_norm: float


def _data_alone(gram: Array | None) -> _DataAlone | None:
    """Solve by the Gram matrix of [X y]. The result is None where the data alone do not identify the coefficients."""
    if gram is None or (factored := plain_factor(gram[:-1, :-1])) is None:
        return None
    _, covariance, condition = factored
    if condition > _WORST_CONDITION:
        return None
    estimate = covariance @ gram[:-1, -1]
    chi2 = max(0.0, gram[-1, -1] - estimate @ gram[:-1, -1])
    return _DataAlone(estimate, np.sqrt(covariance.diagonal()), chi2, _ROUNDING * condition, np.sqrt(gram[-1, -1]))


def _prior_sds(prior: Coefficients, is_fixed: Array) -> Array:
    """The prior sd of each coefficient whose prior `is_fixed` and proper, and infinity for the others."""
    if prior.values.ndim == 1:
        return np.where(is_fixed, prior.values**-0.5, np.inf)
    sds = np.full(len(is_fixed), np.inf)
    block = prior.values[np.ix_(is_fixed, is_fixed)]
    if prior.is_covariance:
        sds[is_fixed] = np.sqrt(block.diagonal())
    elif (factored := plain_factor(block)) is not None:
        sds[is_fixed] = np.sqrt(factored[1].diagonal())
    return sds


@np.errstate(all="ignore")
def prior_conflict(fit: Fit) -> str | None:
    """A sentence on the coefficients that the data alone put far outside their fixed prior, if there are any."""
    problem = fit.problem
    prior = problem.coefficients
    is_fixed = ~prior.flat
    for term in prior.learned:
        is_fixed[term.columns] = False
    spare_rows = problem.data.n_rows - len(prior.mean)
    # With further terms X is not the whole curve, and with limits or errors in x the data alone have no closed form.
    if not problem.is_linear or not problem.data.noise.at_face_value.all() or not is_fixed.any() or spare_rows < 0:
        return None

    gram = fit.central.gram
    if (row_weight := fit.learned.row_weight) is not None:
        table = np.column_stack([problem.rows.dense_X, problem.rows.y])
        gram = table.T * (row_weight / problem.likelihood.variance(problem.split(fit.learned.centre))) @ table
    if (alone := _data_alone(gram)) is None:
        return None

    sd = alone.sd
    allowed_sds = _FAR
    if spare_rows and (problem.likelihood.is_learned or row_weight is not None):
        # The noise may have grown to cover the conflict, so it is judged afresh from the scatter of that fit alone.
        sd = sd * np.sqrt((alone.chi2 + alone.rounding * alone.y_norm**2) / spare_rows)
        allowed_sds = -stdtrit(spare_rows, _FALSE_ALARMS / 2 / len(sd))

    prior_sd = _prior_sds(prior, is_fixed)
    excess = np.abs(alone.estimate - prior.mean) / (_FAR * prior_sd + allowed_sds * sd)
    if not excess.max() > 1:
        return None
    names = np.array(problem.data.design.coef_names)
    worst = excess.argmax()
    return (
        f"The prior and the data conflict on {listed(names[excess > 1])}: the data alone give "
        f"{listed(names[[worst]])} = {alone.estimate[worst]:.4g} ± {sd[worst]:.2g}, and the prior "
        f"{prior.mean[worst]:.4g} ± {prior_sd[worst]:.2g}."
    )


def warn_of_absorbed_conflict(fit: Fit) -> None:
    """Warn of a conflict that learned or heavy-tailed noise absorbs. Under stated Gaussian noise, χ² shows it."""
    absorbs = fit.problem.likelihood.is_learned or fit.learned.row_weight is not None
    if absorbs and (conflict := prior_conflict(fit)):
        warn(conflict, " The noise absorbs the difference.", cure="Check the prior's mean and units, or widen it.")


def warn_of_scalar_prior(fit: Fit) -> None:
    """Warn if one prior sd for all coefficients has moved some of them far from what the data alone say."""
    problem = fit.problem
    names = np.array(problem.data.design.coef_names)
    if not problem.coefficients.is_scalar or len(names) > problem.data.n_rows or fit.learned.row_weight is not None:
        return
    if fit.learned.population_mean is not None or (alone := _data_alone(fit.central.gram)) is None:
        return

    mean = fit.central.mean(COEFFICIENTS)
    sd = np.sqrt(fit.central.variance(COEFFICIENTS))
    # Rounding in the plain estimate, which is large when y dwarfs its errors, must not pass for a move.
    moved = np.abs(mean - alone.estimate) - alone.rounding * alone.y_norm * alone.sd
    # Among many coefficients, some flat-prior estimates lie this many sds from the truth by chance.
    by_chance = max(1.5, np.sqrt(2 * np.log(len(names))) + 0.3)
    is_dragged = (moved > _FAR * sd) & (moved > by_chance * alone.sd)
    if is_dragged.any():
        worst = np.argmax(is_dragged * moved / alone.sd)
        warn(
            f"The scalar prior overrules the data on {listed(names[is_dragged])}. The data alone give "
            f"{listed(names[[worst]])} = {alone.estimate[worst]:.4g} ± {alone.sd[worst]:.2g}; with the prior it is "
            f"{mean[worst]:.4g} ± {sd[worst]:.2g}. One number suits only coefficients of one size.",
            cure="Weaken or remove the prior, or, if you mean it, give it per coefficient as a vector or dict.",
        )


def _priors_at_mode(fit: Fit, space: Space) -> tuple[Array, Array]:
    """For each hyperparameter, how far its log prior at the mode is below that in its bulk, and its slope there."""
    mode = space.coordinates(fit.learned.centre)

    def log_prior(coordinates: Array) -> Array:
        return space.with_prior(coordinates)[1]

    # Each coordinate in turn is moved from the mode: to the bulk of its prior, and by a small step.
    at_mode = log_prior(mode)
    drop_from_bulk = log_prior(mode + np.diag(space.typical() - mode)) - at_mode
    slope = (log_prior(mode + _STEP * np.eye(space.size)) - at_mode) / _STEP
    return drop_from_bulk, slope


def refuse_outgrown_priors(fit: Fit, *, include_noise: bool) -> None:
    """Refuse an update in which a prior on an sd, which `Auto()` sized from the earlier rows, holds that sd back."""
    space = Space(fit.problem)
    if not space.size:
        return
    with np.errstate(all="ignore"):
        drop_from_bulk, slope = _priors_at_mode(fit, space)

    # A log sd with ν degrees of freedom has the variance 1/2ν, so a slope of √(ν/2) moves it by half of its sd.
    dof = np.where(space.of_noise, max(1, fit.problem.dof), 1)
    is_outgrown = (drop_from_bulk > _OUTGROWN_DROP) & (np.abs(slope * space.sd_power) > np.sqrt(dof / 2))
    if not include_noise:
        is_outgrown &= ~space.of_noise

    for index in np.flatnonzero(is_outgrown):
        raise InputError(
            f"The prior on {space.names[index]}, {space.priors[index]!r}, does not suit the old and new rows together. "
            "Auto() cannot size it again from summaries, or after a fit that was saved before release 0.3.0.",
            cure="Fit all the rows at once, or state a wider prior in the first fit.",
        )


def warn_of_hyperprior_conflicts(fit: Fit, space: Space) -> None:
    """Warn of a hyperparameter that the data drag far into its prior's tail, or a scale that its prior holds up."""
    problem = fit.problem
    drop_from_bulk, slope = _priors_at_mode(fit, space)

    # A prior that is merely vague also lies far from the mode, but hardly pulls on it.
    # The noise's must move it by half an sd; any other must leave what it governs several of its sds out.
    far_drop = _FAR**2 / 2
    least_pull = np.maximum(np.where(space.of_noise, _LEAST_PULL_ON_NOISE, far_drop), np.sqrt(problem.data.n_rows / 2))
    in_conflict = (np.abs(slope) > least_pull) & (drop_from_bulk > far_drop)

    if problem.likelihood.noise._only_scale_varies and problem.is_gaussian and problem.is_linear:
        is_held_up = space.of_noise & (slope > max(2.0, problem.dof / 2))
        if is_held_up.any() and chdtr(problem.dof, fit.central.chi2) < _IMPOSSIBLY_SMALL_CHI2:
            in_conflict |= is_held_up

    has_effect = [prior._proper and (prior._moves_estimate or not fit.learned.is_single) for prior in space.priors]
    for index in np.flatnonzero(in_conflict & has_effect & [owner.is_shown for owner in space.owners]):
        warn(
            f"The prior and the data conflict on {space.names[index]}: they call for far "
            f"{'less' if slope[index] > 0 else 'more'} than {space.priors[index]!r} allows, and "
            f"{fit.learned.centre[index]:.3g} is a compromise.",
            cure="Check the prior's units, or widen it.",
        )


def warn_of_far_covariates(fit: Fit) -> None:
    """Warn if the noise's covariates are far from zero, which is where a proper prior on the scale applies."""
    noise = fit.problem.likelihood.noise
    if not (is_learned(noise.scale_slope) and getattr(noise.scale, "_proper", False)):
        return
    if names := far_covariates(fit.problem.data.noise):
        warn(
            f"noise_covariates {listed(names)} lie far from zero, where scale and its prior apply, so that prior holds "
            "scale_slope near zero.",
            cure="Subtract a typical value from each.",
            argument="noise_covariates",
        )
