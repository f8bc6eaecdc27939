"""The package's errors and its warning, and the wording that its messages share."""

from __future__ import annotations

import copy
import difflib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self, TypeAlias

import numpy as np

_SHOWN = 8
"""A message lists this many rows or names, and counts the rest."""


@dataclass(frozen=True)
class Argument:
    """A mention of an argument in a message. `text` is how Python spells it there, if not by its bare name."""

    name: str
    text: str | None = None

    def __str__(self) -> str:
        return self.name if self.text is None else self.text


@dataclass(frozen=True, eq=False)
class Rows:
    """A mention of rows in a message, given as a mask or as positions."""

    positions: Any

    def __post_init__(self) -> None:
        rows = np.atleast_1d(self.positions)
        object.__setattr__(self, "positions", np.flatnonzero(rows) if rows.dtype == bool else rows)

    def __str__(self) -> str:
        noun = "row" if len(self.positions) == 1 else "rows"
        return f"{noun} {listed(self.positions)} (counting from 0)"


Piece: TypeAlias = str | Argument | Rows
Pieces: TypeAlias = Piece | tuple[Piece, ...]


class _Message(Exception):
    """A fault and its cure, kept in pieces so that each front end can spell arguments and rows in its own way."""

    def __init__(self, *fault: Piece, cure: Pieces = (), argument: str | None = None) -> None:
        self._fault = fault
        self._cure = cure if isinstance(cure, tuple) else (cure,)
        self._argument = argument
        super().__init__(self._worded(str))

    def _worded(self, spell: Callable[[Piece], str]) -> str:
        """The whole message, with each piece turned into text by `spell`."""
        fault = "".join(map(spell, self._fault))
        cure = "".join(map(spell, self._cure))
        return f"{fault} {cure}" if fault and cure else fault or cure

    def _among(self, rows: Any) -> Self:
        """The same message, for an input that was these `rows` of a larger one."""

        def renumbered(pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
            return tuple(Rows(rows[piece.positions]) if isinstance(piece, Rows) else piece for piece in pieces)

        other = copy.copy(self)
        _Message.__init__(other, *renumbered(self._fault), cure=renumbered(self._cure), argument=self._argument)
        return other

    def _is_like(self, other: _Message) -> bool:
        """Whether they say the same, though perhaps of other rows."""

        def without_rows(piece: Piece) -> str:
            return "" if isinstance(piece, Rows) else str(piece)

        return self._worded(without_rows) == other._worded(without_rows)

    @property
    def argument(self) -> str | None:
        """The name of the argument at fault, or None if no one argument is."""
        mentioned = (piece.name for piece in self._fault if isinstance(piece, Argument))
        return self._argument or next(mentioned, None)

    @property
    def rows(self) -> list[int]:
        """The positions in the input, from 0, of all the rows at fault. The message shows only the first few."""
        return sorted({int(row) for piece in self._fault if isinstance(piece, Rows) for row in piece.positions})

    @property
    def _without_cure(self) -> str:
        return "".join(map(str, self._fault))

    @property
    def cure(self) -> str:
        """What to do about it: the end of the message."""
        return "".join(map(str, self._cure))


class InputError(_Message, ValueError):
    """Bad input. The message names the argument, the rows and the cure, and so do its attributes.

    Examples
    --------
    >>> try:
    ...     bw.Model().fit([1, 2, 3], [2, 4, 6], noise_sd=[1, -1, 1])
    ... except bw.InputError as error:
    ...     print(error.argument, error.rows)
    noise_sd [1]
    """

    __module__ = "bayes_wreg"


class FitError(_Message, RuntimeError):
    """The computation did not reach the posterior, even after trying harder. The message gives the cause and the cure.

    Attributes
    ----------
    posterior : Posterior or None
        What there is, for diagnosis. It prints as unsound, and its numbers must not be reported.

    Notes
    -----
    It also has the attributes of `InputError`.
    """

    __module__ = "bayes_wreg"
    posterior: Any = None


class FitWarning(_Message, UserWarning):
    """The model may not suit the data, or one number does not exist and is NaN. It has the attributes of `InputError`.

    The numbers that come with it are right for the model as it was written.
    """

    __module__ = "bayes_wreg"


@dataclass
class Notices:
    """What one fit has to tell its user: the messages of its warnings, and the reasons why it is unsound."""

    warnings: list[str] = field(default_factory=list)
    failures: list[FitError] = field(default_factory=list)
    is_quiet: bool = False
    issued: list[FitWarning] = field(default_factory=list)
    """The same warnings in their pieces, which a file does not keep."""


_NOTICES: ContextVar[Notices | None] = ContextVar("notices", default=None)


@contextmanager
def recording(*, quiet: bool = False) -> Iterator[Notices]:
    """Collect this thread's warnings and failures. `warnings.catch_warnings` would change every thread's filters."""
    outer = _NOTICES.get()
    notices = Notices(is_quiet=quiet or (outer is not None and outer.is_quiet))
    token = _NOTICES.set(notices)
    try:
        yield notices
    finally:
        _NOTICES.reset(token)


def quietly() -> AbstractContextManager[Notices]:
    """Collect them without showing the warnings, for work that the user did not ask for by name."""
    return recording(quiet=True)


@contextmanager
def ignoring(message: str) -> Iterator[None]:
    """Ignore a library's warnings whose text starts with the regular expression `message`.

    One filter is put first, and that one is taken out again. `warnings.catch_warnings` would restore the whole list,
    and so undo what another thread did to it meanwhile.
    """
    filters: Any = warnings.filters
    ignore = ("ignore", re.compile(message), Warning, None, 0)
    filters.insert(0, ignore)
    try:
        yield
    finally:
        with suppress(ValueError):  # The filters were reset meanwhile.
            filters.remove(ignore)


def warn(*fault: Piece, cure: Pieces = (), argument: str | None = None) -> None:
    """Issue a FitWarning that points at the caller's own line."""
    warning = FitWarning(*fault, cure=cure, argument=argument)
    notices = _NOTICES.get()
    if notices is not None:
        if str(warning) not in notices.warnings:
            notices.warnings.append(str(warning))
            notices.issued.append(warning)
        if notices.is_quiet:
            return
    warnings.warn(warning, stacklevel=_level_of_users_code())


def _level_of_users_code() -> int:
    """The `stacklevel` that takes a warning from this function's caller out to the first frame outside the package."""
    package = os.path.dirname(__file__) + os.sep
    functools_file = os.path.join(os.path.dirname(os.__file__), "functools.py")  # A cached property passes through it.

    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith((package, functools_file)):
        frame = frame.f_back
        level += 1
    return level


def mark_unsound(*fault: Piece, cure: Pieces = (), argument: str | None = None) -> None:
    """Note that the computation has not reached the posterior.

    A fit goes on to its end, so that the `FitError` which it then raises can hold what there is. Outside a fit, the
    error is raised at once.
    """
    error = FitError(*fault, cure=cure, argument=argument)
    notices = _NOTICES.get()
    if notices is None:
        raise error
    notices.failures.append(error)


def listed(items: Iterable[Any], limit: int = _SHOWN) -> str:
    """The first few items, and how many more there are."""
    items = items if isinstance(items, Sequence | np.ndarray) else list(items)
    shown = ", ".join(repr(item.item() if isinstance(item, np.generic) else item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def near_miss(name: Any, known: Iterable[Any]) -> str:
    """A sentence that suggests the known name closest to `name`, or nothing."""
    by_spelling = {str(option).strip().casefold(): option for option in known}
    closest = difflib.get_close_matches(str(name).strip().casefold(), by_spelling, n=1)
    return f" Did you mean {by_spelling[closest[0]]!r}?" if closest else ""
