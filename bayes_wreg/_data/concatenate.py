"""Two sets of rows as one, for an update. The noise of the new rows is independent of the old."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.imperfect import ERROR_CORR, INPUT_SD
from bayes_wreg._data.noise import matched_noise
from bayes_wreg._data.noise_groups import joined_labels
from bayes_wreg._data.records import InputErrors, Observations, StatedNoise
from bayes_wreg._errors import InputError, listed


def concatenate(old: Observations, new: Observations) -> Observations:
    """The rows of a fit, followed by new rows that were read with its design."""
    noise = _joined_noise(old.noise, matched_noise(new.noise, old.noise))

    inputs = old.design.stack(old.inputs, new.inputs)
    for name in new.undeclared:
        from bayes_wreg._data.formula.table_reader import require_clear_labels

        require_clear_labels(inputs[name].iloc[old.n_rows :], new.rows, known=old.inputs[name].unique().tolist())

    design = old.design.with_levels_in(inputs)
    if design is old.design:
        X = inputs if old.X is old.inputs else np.concatenate([old.dense_X, new.dense_X])
    else:
        X = design.matrix(inputs)

    return Observations(
        design=design,
        inputs=inputs,
        X=X,
        y=np.concatenate([old.y, new.y]),
        noise=noise,
        rows=np.concatenate([old.rows, old.n_given + new.rows]),
        n_given=old.n_given + new.n_given,
        n_missing=old.n_missing + new.n_missing,
        index=None if old.index is None or new.index is None else old.index.append(new.index),
    )


def _joined_noise(old: StatedNoise, new: StatedNoise) -> StatedNoise:
    if old.argument is None and new.argument is not None:
        raise InputError("The fit stated no errors, so the new rows cannot.", cure=f"Leave {new.argument} out.")
    noise = old.followed_by(new)
    noise = replace(noise, input_errors=_joined_input_errors(old.input_errors, new.input_errors))

    if old.limits is not None or new.limits is not None:
        noise = replace(noise, limits=np.concatenate([_limits(old), _limits(new)]))
    if old.groups is not None:
        labels, new_labels = joined_labels(old, new)
        position = {label: index for index, label in enumerate(labels)}
        old_groups = np.array([position[label] for label in old.labels])[old.groups]
        new_groups = np.array([position[label] for label in new_labels])[new.groups]
        noise = replace(noise, groups=np.concatenate([old_groups, new_groups]), labels=labels)
    if old.covariates is not None and new.covariates is not None:
        noise = replace(noise, covariates=np.concatenate([old.covariates, new.covariates]))
    return noise


def _limits(noise: StatedNoise) -> Array:
    return np.zeros(len(noise.row_variance), np.int8) if noise.limits is None else noise.limits


def _joined_input_errors(old: InputErrors | None, new: InputErrors | None) -> InputErrors | None:
    old_names = () if old is None else old.names
    new_names = () if new is None else new.names
    if old_names != new_names:
        in_fit = listed(old_names) or "none"
        fault = f" covers {listed(new_names) or 'no input'} in the new rows, but {in_fit} in the fit."
        raise InputError(INPUT_SD, fault, cure="Name the same inputs in both, with 0 where one is exact.")
    if old is None or new is None:
        return None
    corr = np.vstack([old.correlations, new.correlations])
    if old.corr is not None and new.corr is None:
        fault = " was given for the fit, but not for the new rows."
        raise InputError(ERROR_CORR, fault, cure="Give it for these too, with 0 where the errors do not correlate.")
    return replace(old, sd=np.vstack([old.sd, new.sd]), corr=corr if corr.any() else None)
