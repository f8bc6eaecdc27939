"""What every layer needs: type names, the checks of single arguments, and the check of a request's memory."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bayes_wreg._errors import Argument, InputError, Pieces

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | None

EPS = float(np.finfo(np.float64).eps)
LOG_2PI = float(np.log(2 * np.pi))
COMPLEX_STEP = 1e-20
"""With this h, f′(x) = Im f(x + ih) / h to full precision, since nothing is subtracted."""
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
"""Where Linux states a container's memory limit, in versions 2 and 1 of its control groups."""

_BYTES_PER_FLOAT = 8.0
_USABLE_SHARE = 0.8
"""A request may take this share of the memory. The rest is left for the data, Python and the system."""

_LARGEST_PLAIN_EXPONENT = 200
"""A size between 2⁻²⁰⁰ and 2²⁰⁰ can be squared, and multiplied by a few others, without leaving float64."""

_ALWAYS_FITS = 2**20
"""So few numbers fit anywhere, which spares a small fit the wait for psutil to load."""


def number(value: Any, argument: str, *, above: float | None = None, at_least: float | None = None) -> float:
    """Check that an argument is one finite number within the given bound, and return it as a float."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
        raise InputError(Argument(argument), f" must be one finite number, not {value!r}.")
    result = float(value)
    if above is not None and result <= above:
        raise InputError(Argument(argument), f" must be above {above:g}, not {result:g}.")
    if at_least is not None and result < at_least:
        raise InputError(Argument(argument), f" must be at least {at_least:g}, not {result:g}.")
    return result


def count(value: Any, argument: str, at_least: int = 1) -> int:
    """Check that an argument is a whole number of at least `at_least`, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise InputError(Argument(argument), f" must be a whole number of at least {at_least}, not {value!r}.")
    return int(value)


def probability(value: Any) -> float:
    """Check the `prob` argument of an interval, which lies strictly between 0 and 1."""
    prob = number(value, "prob")
    if not 0 < prob < 1:
        raise InputError(Argument("prob"), f" must lie between 0 and 1, such as 0.95, not {prob:g}.")
    return prob


def choice(value: Any, argument: str, options: tuple[str, ...]) -> str:
    """Check that an argument is one of `options`, and return it."""
    if not isinstance(value, str) or value not in options:
        raise InputError(Argument(argument), f" must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def generator(rng: Any) -> np.random.Generator:
    """The Generator for an `rng` argument."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InputError(
            Argument("rng"), f" must be a non-negative integer seed or a numpy Generator, not {rng!r}."
        ) from error


def frozen(array: Any) -> Array:
    """A read-only view, so that a result cannot be changed through the array it hands out."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def for_stdout(text: str) -> str:
    """`text` with escapes for what standard output cannot encode, so that printing it cannot raise.

    On Windows, output that goes to a file is cp1252, which has no Greek letters.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if encoding.lower() != "utf-8":
        text = text.replace("χ²", "chi-squared")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def units_of(sizes: Array) -> Array:
    """1 for each size that can safely be squared, and otherwise the power of two nearest to it."""
    _, exponents = np.frexp(sizes)
    return np.ldexp(1.0, np.where(np.abs(exponents) > _LARGEST_PLAIN_EXPONENT, exponents, 0).clip(-1020, 1020))


def slices(length: int, step: int) -> Iterator[slice]:
    """Consecutive slices that cover range(length), each `step` long but for the last. A step below 1 counts as 1."""
    step = max(1, step)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


@cache
def memory_limit() -> float:
    """The bytes of memory that this process may use."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        text = path.read_text().strip() if path.exists() else ""
        if text.isdigit():  # With no limit, the file says "max".
            limits.append(int(text))
    return float(min(limits))


def require_memory(floats: float, what: str, alternative: Pieces) -> None:
    """Refuse a request whose working arrays would hold `floats` numbers, if they cannot fit, before any is allocated.

    The message starts with `what`, and ends with `alternative` as its cure.
    """
    needed = _BYTES_PER_FLOAT * floats
    if floats > _ALWAYS_FITS and needed > _USABLE_SHARE * memory_limit():
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{memory_limit() / 1e9:,.1f} GB.",
            cure=alternative,
        )


def level_sums(codes: Array, values: Array, n_levels: int) -> Array:
    """(…, levels): the sums of values (…, N) over the rows of each level."""
    rows = values.reshape(-1, len(codes))
    bins = codes + n_levels * np.arange(len(rows))[:, None]
    return np.bincount(bins.ravel(), rows.ravel(), len(rows) * n_levels).reshape(*values.shape[:-1], n_levels)
