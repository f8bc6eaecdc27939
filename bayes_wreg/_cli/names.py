"""Which of a file's columns a name in a formula or an option means."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable, Sequence

from bayes_wreg._errors import InputError, listed, near_miss


class Exact(str):
    """A name whose case matters, as in an equation."""


def column_key(name: str) -> str:
    """A column's name as headers and arguments are compared."""
    return unicodedata.normalize("NFC", name).strip()


def matches(header: Sequence[str], wanted: Iterable[str]) -> dict[str, list[int]]:
    """The columns of each name that has any. Case is ignored only where no spelling is exact, on either side."""
    keys, names = [column_key(title) for title in header], {name: column_key(name) for name in wanted}
    if keys and keys[0] not in names.values():
        keys[0] = keys[0].lstrip("# ")
    spare = [None if key in names.values() else key.casefold() for key in keys]
    folded = [key.casefold() for key in names.values() if key not in keys]
    found = {}
    for name, key in names.items():
        among, sought = (
            (keys, key)
            if key in keys or folded.count(key.casefold()) > 1 or isinstance(name, Exact)
            else (spare, key.casefold())
        )
        found[name] = [position for position, title in enumerate(among) if title == sought]
    return {name: positions for name, positions in found.items() if positions}


def locate(
    file: object, header: Sequence[str], wanted: Collection[str], optional: Collection[str], hint: str = ""
) -> dict[str, int]:
    """The one column of each name. Those that are `optional` may be absent."""
    found = matches(header, wanted)
    for name in wanted:
        if name not in found and name not in optional:
            fault = f"{file} has no column {name!r}. Its columns are {listed(header, 20)}."
            raise InputError(fault, cure=near_miss(name, header).strip() or hint)
        if len(found.get(name, ())) > 1:
            raise InputError(f"{file} has more than one column called {name!r}.", cure="Give each its own name.")
    return {name: position for name, (position,) in found.items()}
