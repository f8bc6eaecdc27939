"""Numba, for loops that cannot be vectorised. It is imported at the first call, and what it compiles is cached."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def _cache_name(function: Callable[..., Any], numba_version: str) -> str:
    """A name for the function's cache files that changes whenever Numba would take them to be out of date.

    Numba writes its index before the machine code, and reuses file names. So after an upgrade, a write that fails
    would leave the new index pointing at the old version's code.
    """
    source = os.stat(function.__code__.co_filename)
    stamp = f"{source.st_mtime_ns} {source.st_size} {numba_version}"
    return f"{function.__name__}_{hashlib.sha256(stamp.encode()).hexdigest()[:12]}"


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function that calls no other compiled one.

    Numba reads and writes its cache before it runs anything. Where it cannot, each process compiles for itself.
    """
    caches = True

    @cache
    def dispatcher(with_cache: bool) -> Any:
        import numba

        try:
            function.__qualname__ = _cache_name(function, numba.__version__)
            return numba.njit(function, cache=with_cache, **_OPTIONS)
        except (RuntimeError, OSError):  # No folder for the cache can be written, or the source is no file.
            return numba.njit(function, **_OPTIONS)

    @wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        nonlocal caches
        try:
            try:
                return dispatcher(caches)(*arguments, **named)
            except (EOFError, pickle.UnpicklingError):  # A file of the cache is empty or cut short.
                dispatcher(caches).recompile()  # This empties the index.
                return dispatcher(caches)(*arguments, **named)
        except OSError:  # The disk is full, or the cache is another user's.
            caches = False
            return dispatcher(caches)(*arguments, **named)

    return call
