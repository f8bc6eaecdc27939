"""Numba, for loops that cannot be vectorised. It is imported at the first call, and what it compiles is cached."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function that calls no other compiled one.

    Numba reads and writes its cache before it runs anything. Where it cannot, each process compiles for itself.
    """
    caches = True

    @cache
    def dispatcher(with_cache: bool) -> Any:
        import numba

        try:
            return numba.njit(function, cache=with_cache, **_OPTIONS)
        except RuntimeError:  # No folder for the cache can be written.
            return numba.njit(function, **_OPTIONS)

    @wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        nonlocal caches
        try:
            return dispatcher(caches)(*arguments, **named)
        except OSError:  # The disk is full, or the cache is another user's.
            caches = False
            return dispatcher(caches)(*arguments, **named)

    return call
