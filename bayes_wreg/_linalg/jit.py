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
"""Threads may run side by side; division by zero gives infinity or NaN; a·b + c may be fused, but no sum reordered."""


def _cache_name(function: Callable[..., Any], numba_version: str) -> str:
    """A name for the function's cache files that changes whenever Numba would take them to be out of date.

    Numba writes its index before the machine code, and reuses file names. So after an upgrade, a write that fails
    would leave the new index pointing at the old version's code.
    """
    source = os.stat(function.__code__.co_filename)
    stamp = f"{source.st_mtime_ns} {source.st_size} {numba_version}"
    return f"{function.__name__}_{hashlib.sha256(stamp.encode()).hexdigest()[:12]}"


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Compile a function at its first call. It must call no other compiled function.

    The machine code is cached on disk. Where the cache cannot be used, each process compiles for itself. Numba reads
    and writes it before it runs anything, so a call that fails there can safely be repeated.
    """
    use_cache = True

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
        nonlocal use_cache
        try:
            try:
                return dispatcher(use_cache)(*arguments, **named)
            except (EOFError, pickle.UnpicklingError):  # A file of the cache is empty or cut short.
                dispatcher(use_cache).recompile()  # This empties the index.
                return dispatcher(use_cache)(*arguments, **named)
        except OSError:  # The disk is full, or the cache is another user's.
            use_cache = False
            return dispatcher(use_cache)(*arguments, **named)

    return call
