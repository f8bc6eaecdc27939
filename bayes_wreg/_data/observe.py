"""From the arguments of `fit`, `update` or a prediction to one `Observations` record, with rows kept whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array, choice
from bayes_wreg._data.imperfect import GivenImperfections
from bayes_wreg._data.noise import GivenNoise, matched_noise
from bayes_wreg._data.records import Design, Observations, Source, StatedNoise
from bayes_wreg._errors import Argument, InputError, Piece, Pieces, Rows


class NoRowsError(InputError):
    """No row is left to fit. A piece of a larger data set may be empty, so this has its own type."""

    n_missing = 0


class NoiseModel(Protocol):
    """What reading asks of a noise model."""

    @property
    def _adds_variance(self) -> bool:
        """Whether it adds a variance of its own, so that a stated error may be zero."""

    @property
    def _unstated_sd(self) -> float:
        """What stands for the sd of a row that states none."""

    def _require_use(self, arguments: GivenNoise) -> None:
        """Raise where the noise arguments and the noise model do not need each other."""


def observe(
    source: Source,
    noise: NoiseModel,
    arguments: Mapping[str, Any],
    missing: str = "raise",
    *,
    thorough: bool = True,
    may_be_exact: bool = False,
) -> Observations:
    """The rows to fit. `arguments` holds the noise arguments by name; `thorough` is that of `Source.faults`.

    Rows are dropped first, so that levels, knots and centres are learned only from those that count. With
    `may_be_exact`, an error may be zero though the noise adds nothing to it.
    """
    choice(missing, "missing", ("raise", "drop"))
    errors = GivenNoise(source, arguments)
    imperfections = GivenImperfections(source, arguments)
    noise._require_use(errors)
    _require_same_index({**source.indexes, **errors.indexes, **imperfections.indexes})

    kept, n_missing = _rows_that_count(source, errors, imperfections, missing == "drop", thorough)
    rows = None if len(kept) == source.n_rows else kept  # None spares a copy of all the rows.
    stated = errors.take(rows, zero_allowed=noise._adds_variance or (may_be_exact and errors.values.ndim == 1))
    if stated.argument is None:
        stated = replace(stated, values=noise._unstated_sd * stated.values)

    design, inputs, y = source.build(rows)
    assert y is not None
    X = design.matrix(inputs, kept)
    offset = design.offset(inputs, kept)
    if np.ndim(offset):
        y = y - offset

    index = next(iter(source.indexes.values()), None)
    data = Observations(
        design, inputs, X, y, stated, kept, source.n_rows, n_missing, index=index, undeclared=source.undeclared
    )
    return imperfections.added_to(data)


def _rows_that_count(
    source: Source, errors: GivenNoise, imperfections: GivenImperfections, drop_missing: bool, thorough: bool
) -> tuple[Array, int]:
    """The positions of the rows to fit, and how many were dropped for a missing value.

    A row of zero precision is left out whatever else it holds, and is not counted as missing.
    """
    missing, infinite = source.faults(thorough or drop_missing)
    missing = {**missing, **errors.missing, **imperfections.missing}
    counts = ~errors.weightless()
    n_with_weight = int(np.count_nonzero(counts))

    if drop_missing:
        imperfections.require_errors_of_limits(missing, errors.missing, counts)
        for mask in missing.values():
            counts &= ~mask
    else:
        cure = ("Fill them in, or pass ", Argument("missing", 'missing="drop"'), " to leave those rows out.")
        _refuse(missing, counts, "missing values (NaN)", cure)
    _refuse({**infinite, **errors.infinite}, counts, "infinite values", "Correct or remove those rows.")

    kept = np.arange(source.n_rows) if counts.all() else np.flatnonzero(counts)
    if not len(kept):
        why = "every row is missing a value or has zero precision" if source.n_rows else "the data are empty"
        error = NoRowsError(f"There are no rows to fit: {why}.", cure="Give at least one complete row.")
        error.n_missing = n_with_weight
        raise error
    return kept, n_with_weight - len(kept)


def observe_new(
    source: Source, arguments: Mapping[str, Any] | None = None, training: StatedNoise | None = None
) -> Observations:
    """The rows to predict at, of which none may be dropped.

    With `training`, the noise `arguments` must be of the kinds that the fit had.
    """
    errors = GivenNoise(source, arguments or {})
    _require_same_index({**source.indexes, **errors.indexes})
    missing, infinite = source.faults(True)
    every_row = np.ones(source.n_rows, bool)
    _refuse({**missing, **errors.missing}, every_row, "missing values (NaN)", "Fill them in, or remove those rows.")
    _refuse({**infinite, **errors.infinite}, every_row, "infinite values", "Correct or remove those rows.")

    stated = errors.take(None, zero_allowed=True, training=training)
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
    """The rows X of a prediction, with their random effects or, unless `effects`, for the population."""
    for name, flag in (("effects", effects), ("new_levels", new_levels)):
        if not isinstance(flag, bool | np.bool_):
            raise InputError(Argument(name), f" must be True or False, not {flag!r}.")
    design = design if effects else design.population
    source = design.source(X, response=False, may_lack_levels=bool(new_levels))
    return replace(observe_new(source, arguments, training), new_levels=bool(new_levels))


def _refuse(masks: Mapping[Any, Array], counted: Array, fault: str, cure: Pieces) -> None:
    """Raise if any mask marks a row that is `counted`. Each key is how a message names an argument or a column."""
    pieces: list[Piece] = []
    for name, mask in masks.items():
        bad = mask & counted
        if bad.any():
            named = Argument(name) if isinstance(name, str) and name.isidentifier() else name
            pieces += [named, f" has {fault} in ", Rows(bad), "; "]
    if pieces:
        raise InputError(*pieces[:-1], ".", cure=cure)


def _require_same_index(indexes: Mapping[str, Any]) -> None:
    """Rows are matched by position, so pandas objects with different indexes are probably misaligned."""
    names = list(indexes)
    for name in names[1:]:
        if not indexes[name].equals(indexes[names[0]]):
            raise InputError(
                f"{names[0]} and {name} have different pandas indexes, so their rows may not match.",
                cure="Align them, for example with .loc, or pass .to_numpy() to match rows by position.",
            )
