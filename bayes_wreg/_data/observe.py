"""From the arguments of `fit`, `update` or a prediction to one `Observations` record, with rows kept whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import Array, choice
from bayes_wreg._data.noise import GivenNoise, sorted_labels, warn_of_lookalikes
from bayes_wreg._data.records import Observations, Source, StatedNoise
from bayes_wreg._errors import InputError, listed, name_rows
from bayes_wreg._parts.noise import Noise
from bayes_wreg._parts.priors import is_learned


class NoRowsError(InputError):
    """No row is left to fit. A piece of a larger data set may be empty, so this has its own type."""

    n_missing = 0


def observe(
    source: Source, noise: Noise, arguments: Mapping[str, Any], missing: str = "raise", *, thorough: bool = True
) -> Observations:
    """The rows to fit. `arguments` holds the noise arguments by name; `thorough` is that of `Source.faults`."""
    choice(missing, "missing", ("raise", "drop"))
    given = GivenNoise(source, arguments)
    _require_use(noise, given)
    _require_same_index({**source.indexes, **given.indexes})
    gaps, infinite = source.faults(thorough or missing == "drop")
    gaps, infinite = {**gaps, **given.missing}, {**infinite, **given.infinite}

    counted = ~given.weightless()
    n_counted = int(np.count_nonzero(counted))
    if missing == "raise":
        _refuse(gaps, counted, "missing values (NaN)", 'Fill them in, or pass missing="drop" to leave those rows out.')
    else:
        for mask in gaps.values():
            counted &= ~mask
    _refuse(infinite, counted, "infinite values", "Correct or remove those rows.")
    kept = np.arange(source.n_rows) if counted.all() else np.flatnonzero(counted)
    if not len(kept):
        why = "every row is missing a value or has zero precision" if source.n_rows else "the data are empty"
        error = NoRowsError(f"There are no rows to fit: {why}. Give at least one complete row.")
        error.n_missing = n_counted
        raise error

    rows = None if len(kept) == source.n_rows else kept
    stated = given.take(rows, zero_allowed=noise._has_extra)
    design, inputs, y = source.build(rows)
    assert y is not None
    X = design.matrix(inputs, kept)
    return Observations(design, inputs, X, y, stated, kept, source.n_rows, n_counted - len(kept))


def observe_new(
    source: Source, arguments: Mapping[str, Any] | None = None, training: StatedNoise | None = None
) -> Observations:
    """The rows to predict at. With `training`, the noise `arguments` must be of the kinds that the fit had."""
    given = GivenNoise(source, arguments or {})
    _require_same_index({**source.indexes, **given.indexes})
    gaps, infinite = source.faults(True)
    every = np.ones(source.n_rows, bool)
    _refuse({**gaps, **given.missing}, every, "missing values (NaN)", "Fill them in, or remove those rows.")
    _refuse({**infinite, **given.infinite}, every, "infinite values", "Correct or remove those rows.")
    stated = given.take(None, zero_allowed=True, training=training)
    if training is not None:
        stated = matched_noise(stated, training)
    design, inputs, _ = source.build(None)
    rows = np.arange(source.n_rows)
    return Observations(design, inputs, design.matrix(inputs, rows), np.empty(0), stated, rows, source.n_rows)


def matched_noise(new: StatedNoise, training: StatedNoise) -> StatedNoise:
    """The noise of new rows with its covariates in the fit's order. Raises unless it states what the fit stated."""
    if training.argument is not None and new.argument is None:
        raise InputError(
            "The new rows need their own noise, as the fit had: give noise_sd, noise_var, noise_precision or "
            "noise_cov. For the curve without measurement noise, use predict."
        )
    for argument, had, has in (
        ("noise_group", training.groups, new.groups),
        ("noise_covariates", training.covariates, new.covariates),
    ):
        if had is not None and has is None:
            raise InputError(f"The fit had {argument}, so the new rows need {argument} too.")
        if had is None and has is not None:
            raise InputError(f"The fit had no {argument}, so nothing was learned for it. Leave it out.")
    if len(new.covariate_names) != len(training.covariate_names):
        raise InputError(
            f"noise_covariates has {len(new.covariate_names)} columns, but the fit had {len(training.covariate_names)}."
        )
    names, known = new.covariate_names, training.covariate_names
    if (
        new.covariates is None
        or len(names) == 1
        or names == known
        or tuple(map(str, range(len(names)))) in (names, known)
    ):
        return new
    if sorted(names) != sorted(known):
        raise InputError(
            f"noise_covariates has the columns {listed(names)}, but the fit had {listed(known)}. Rename them."
        )
    return replace(new, covariates=new.covariates[:, [names.index(name) for name in known]], covariate_names=known)


def concatenate(old: Observations, new: Observations) -> Observations:
    """Two sets of rows of one design as one. The noise of the new rows is independent of the old."""
    first, second = old.noise, matched_noise(new.noise, old.noise)
    if first.argument is None and second.argument is not None:
        raise InputError(f"The fit stated no noise, so its scale is in the units of y. Leave {second.argument} out.")
    if first.is_full or second.is_full:
        blocks = [part.variance if part.is_full else np.diag(part.variance) for part in (first, second)]
        stated = replace(first, argument="noise_cov", values=block_diag(*blocks))
    elif first.argument == second.argument:
        stated = replace(first, values=np.concatenate([first.values, second.values]))
    else:
        stated = replace(first, argument="noise_var", values=np.concatenate([first.variance, second.variance]))
    if first.groups is not None:
        labels = sorted_labels(first.labels + second.labels)
        if labels not in (first.labels, second.labels):
            warn_of_lookalikes(labels, "noise_group")
        codes = [np.array([labels.index(label) for label in part.labels])[part.groups] for part in (first, second)]
        stated = replace(stated, groups=np.concatenate(codes), labels=labels)
    if first.covariates is not None and second.covariates is not None:
        stated = replace(stated, covariates=np.concatenate([first.covariates, second.covariates]))
    inputs = old.design.stack(old.inputs, new.inputs)
    return Observations(
        old.design,
        inputs,
        inputs if old.X is old.inputs else np.concatenate([old.dense_X, new.dense_X]),
        np.concatenate([old.y, new.y]),
        stated,
        np.concatenate([old.rows, old.n_given + new.rows]),
        old.n_given + new.n_given,
        old.n_missing + new.n_missing,
    )


def _refuse(masks: Mapping[str, Array], counted: Array, fault: str, cure: str) -> None:
    found = [f"{name} has {fault} in {name_rows(bad)}" for name, mask in masks.items() if (bad := mask & counted).any()]
    if found:
        raise InputError(f"{'; '.join(found)}. {cure}")


def _require_same_index(indexes: Mapping[str, Any]) -> None:
    names = list(indexes)
    for name in names[1:]:
        if not indexes[name].equals(indexes[names[0]]):
            raise InputError(
                f"{names[0]} and {name} have different pandas indexes, so their rows may not match. Align them, "
                "for example with .loc, or pass .to_numpy() to match rows by position."
            )


def _require_use(noise: Noise, given: GivenNoise) -> None:
    """Raise where the noise arguments and the noise model do not need each other."""
    if given.argument is None and not is_learned(noise.scale):
        raise InputError(
            "No noise was stated. Give one of noise_sd, noise_var, noise_precision or noise_cov, "
            "or learn it with Model(noise=bw.Noise(scale=bw.Auto()))."
        )
    if given.codes is not None and not (is_learned(noise.scale) or is_learned(noise.extra_sd)):
        raise InputError(
            "noise_group was given, but nothing is learned per group. "
            "Use bw.Noise(scale=bw.Auto()) or bw.Noise(extra_sd=bw.Auto()), or leave noise_group out."
        )
    if given.covariates is not None and not noise._has_slope:
        raise InputError(
            "noise_covariates was given, but nothing is learned for it. "
            "Use bw.Noise(scale_slope=bw.Auto()), or leave noise_covariates out."
        )
    if given.covariates is None and noise._has_slope:
        raise InputError(
            "The model has a scale_slope, so it needs noise_covariates: the numbers the noise varies with."
        )
    if noise.dof is not None and given.values.ndim == 2:
        raise InputError(
            f"Student-t noise (dof) treats rows as independent, so it cannot take a full matrix as {given.argument}. "
            "Give one error per row, or leave dof out."
        )
