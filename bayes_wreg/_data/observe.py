"""From the arguments of `fit`, `update` or a prediction to one `Observations` record, with rows kept whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array, choice
from bayes_wreg._data.imperfect import GivenImperfections, joined
from bayes_wreg._data.noise import GivenNoise, joined_labels
from bayes_wreg._data.records import Design, Observations, Source, StatedNoise
from bayes_wreg._errors import Argument, InputError, Piece, Pieces, Rows, listed


class NoRowsError(InputError):
    """No row is left to fit. A piece of a larger data set may be empty, so this has its own type."""

    n_missing = 0


class NoiseModel(Protocol):
    """What reading asks of a noise model."""

    @property
    def _has_extra(self) -> bool:
        """Whether it adds a variance of its own, so that a stated error may be zero."""

    @property
    def _unstated_sd(self) -> float:
        """What stands for the sd of a row that states none."""

    def _require_use(self, given: GivenNoise) -> None:
        """Raise where the noise arguments and the noise model do not need each other."""


def observe(
    source: Source, noise: NoiseModel, arguments: Mapping[str, Any], missing: str = "raise", *, thorough: bool = True
) -> Observations:
    """The rows to fit. `arguments` holds the noise arguments by name; `thorough` is that of `Source.faults`."""
    choice(missing, "missing", ("raise", "drop"))
    given, imperfect = GivenNoise(source, arguments), GivenImperfections(source, arguments)
    noise._require_use(given)
    _require_same_index({**source.indexes, **given.indexes, **imperfect.indexes})
    gaps, infinite = source.faults(thorough or missing == "drop")
    gaps, infinite = {**gaps, **given.missing, **imperfect.missing}, {**infinite, **given.infinite}

    counted = ~given.weightless()
    n_counted = int(np.count_nonzero(counted))
    if missing == "raise":
        cure = ("Fill them in, or pass ", Argument("missing", 'missing="drop"'), " to leave those rows out.")
        _refuse(gaps, counted, "missing values (NaN)", cure)
    else:
        imperfect.require_errors_of_limits(gaps, given.missing, counted)
        for mask in gaps.values():
            counted &= ~mask
    _refuse(infinite, counted, "infinite values", "Correct or remove those rows.")
    kept = np.arange(source.n_rows) if counted.all() else np.flatnonzero(counted)
    if not len(kept):
        why = "every row is missing a value or has zero precision" if source.n_rows else "the data are empty"
        error = NoRowsError(f"There are no rows to fit: {why}.", cure="Give at least one complete row.")
        error.n_missing = n_counted
        raise error

    rows = None if len(kept) == source.n_rows else kept
    stated = given.take(rows, zero_allowed=noise._has_extra)
    if stated.argument is None:
        stated = replace(stated, values=noise._unstated_sd * stated.values)
    design, inputs, y = source.build(rows)
    assert y is not None
    X = design.matrix(inputs, kept)
    y = y - offset if np.ndim(offset := design.offset(inputs, kept)) else y
    index = next(iter(source.indexes.values()), None)
    data = Observations(design, inputs, X, y, stated, kept, source.n_rows, n_counted - len(kept), index=index)
    return imperfect.added_to(replace(data, undeclared=source.undeclared))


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


def observe_at(
    design: Design,
    X: Any,
    effects: bool,
    new_levels: bool,
    arguments: Mapping[str, Any] | None = None,
    training: StatedNoise | None = None,
) -> Observations:
    """`observe_new` for the arguments of `predict`."""
    for name, flag in (("effects", effects), ("new_levels", new_levels)):
        if not isinstance(flag, bool | np.bool_):
            raise InputError(Argument(name), f" must be True or False, not {flag!r}.")
    design = design if effects else design.population
    return replace(observe_new(design.source(X, response=False), arguments, training), new_levels=bool(new_levels))


def matched_noise(new: StatedNoise, training: StatedNoise) -> StatedNoise:
    """The noise of new rows with its covariates in the fit's order. Raises unless it states what the fit stated."""
    if training.argument is not None and new.argument is None:
        raise InputError(
            "The new rows need their own noise, as the fit had:",
            cure="give noise_sd, noise_var, noise_precision or noise_cov. For the curve without measurement noise, "
            "use predict.",
            argument=training.argument,
        )
    if training.argument is None and training.values.all() and new.argument is not None and new.row_variance.any():
        raise InputError(
            "The fit stated no errors, so its scale is the noise of a row, in the units of y. It cannot multiply ",
            Argument(new.argument),
            ".",
            cure="Leave that out, or fit again with the errors of the fitted rows.",
        )
    for argument, had, has in (
        ("noise_group", training.groups, new.groups),
        ("noise_covariates", training.covariates, new.covariates),
    ):
        if had is not None and has is None:
            raise InputError(f"The fit had {argument}, so the new rows need {argument} too.", argument=argument)
        if had is None and has is not None:
            raise InputError(
                f"The fit had no {argument}, so nothing was learned for it.", cure="Leave it out.", argument=argument
            )
    if len(new.covariate_names) != len(training.covariate_names):
        raise InputError(
            Argument("noise_covariates"),
            f" has {len(new.covariate_names)} columns, but the fit had {len(training.covariate_names)}.",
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
            Argument("noise_covariates"),
            f" has the columns {listed(names)}, but the fit had {listed(known)}.",
            cure="Rename them.",
        )
    return replace(new, covariates=new.covariates[:, [names.index(name) for name in known]], covariate_names=known)


def concatenate(old: Observations, new: Observations) -> Observations:
    """Two sets of rows of one design as one. The noise of the new rows is independent of the old."""
    first, second = old.noise, matched_noise(new.noise, old.noise)
    if first.argument is None and second.argument is not None:
        raise InputError("The fit stated no errors, so the new rows cannot.", cure=f"Leave {second.argument} out.")
    stated = joined(first.followed_by(second), first, second)
    if first.groups is not None:
        labels, second_labels = joined_labels(first, second)
        position = {label: index for index, label in enumerate(labels)}
        codes = [
            np.array([position[label] for label in first.labels])[first.groups],
            np.array([position[label] for label in second_labels])[second.groups],
        ]
        stated = replace(stated, groups=np.concatenate(codes), labels=labels)
    if first.covariates is not None and second.covariates is not None:
        stated = replace(stated, covariates=np.concatenate([first.covariates, second.covariates]))
    inputs = old.design.stack(old.inputs, new.inputs)
    for name in new.undeclared:
        from bayes_wreg._data.formula.table_reader import require_clear_labels

        require_clear_labels(inputs[name].iloc[old.n_rows :], new.rows, known=old.inputs[name].unique().tolist())
    return Observations(
        old.design,
        inputs,
        inputs if old.X is old.inputs else np.concatenate([old.dense_X, new.dense_X]),
        np.concatenate([old.y, new.y]),
        stated,
        np.concatenate([old.rows, old.n_given + new.rows]),
        old.n_given + new.n_given,
        old.n_missing + new.n_missing,
        index=None if old.index is None or new.index is None else old.index.append(new.index),
    )


def _refuse(masks: Mapping[Any, Array], counted: Array, fault: str, cure: Pieces) -> None:
    """`masks` are keyed by how a message names the input: an argument, or a column."""
    pieces: list[Piece] = []
    for name, mask in masks.items():
        if (bad := mask & counted).any():
            named = Argument(name) if isinstance(name, str) and name.isidentifier() else name
            pieces += [named, f" has {fault} in ", Rows(bad), "; "]
    if pieces:
        raise InputError(*pieces[:-1], ".", cure=cure)


def _require_same_index(indexes: Mapping[str, Any]) -> None:
    names = list(indexes)
    for name in names[1:]:
        if not indexes[name].equals(indexes[names[0]]):
            raise InputError(
                f"{names[0]} and {name} have different pandas indexes, so their rows may not match.",
                cure="Align them, for example with .loc, or pass .to_numpy() to match rows by position.",
            )
