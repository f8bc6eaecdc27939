"""The user's own functions, which `Model(functions=…)` names and a formula calls.

Such a function is written for one value of the parameters: it takes an array for whatever differs from row to row, and
a float for anything else. So it is called once for each point of a batch, and for each level of an unknown by level.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError

_FIRST_STEP = 1e-6
"""Of a central difference, as a share of the argument."""
_BEST_CHANGE = 1e-5
_CHANGES = (1e-8, 1e-3)
"""The share of its range by which the function should change over that step; and the least and the most that will do.
An argument's own size says little of that, where it is a date."""
_MOST_RESIZINGS = 3
_LEAST_STEP = 1e-13
_SHOWN_VALUES = 3


class WithFunctions(str):
    """The text of a formula, with the user's own `functions` that it may call."""

    functions: Mapping[str, Callable[..., Any]]

    @classmethod
    def of(cls, text: str, functions: Mapping[str, Callable[..., Any]] | None) -> str:
        """The plain text, if there are no functions."""
        if not functions:
            return text
        bound = cls(text)
        bound.functions = functions
        return bound

    def parsed(self, parse: Callable[..., Any]) -> Any:
        """What `parse` makes of the text and the functions. It is kept, as that of a plain text is."""
        if "_parsed" not in vars(self):
            self._parsed = parse(str(self), tuple(self.functions.items()))
        return self._parsed


@dataclass(frozen=True)
class OwnFunction:
    """A function under its name in the formula."""

    name: str
    function: Callable[..., Any]

    def value(
        self, arguments: Sequence[Any], are_floats: Sequence[bool], row_sets: Callable[[], Sequence[Array]]
    ) -> Array:
        """The values (…, M), for arguments that broadcast to that shape.

        An argument marked in `are_floats` is the same within each of the `row_sets`, which divide the rows.
        """
        shape = np.broadcast_shapes((1,), *map(np.shape, arguments))
        differs = any(is_float and np.shape(a)[-1:] > (1,) for a, is_float in zip(arguments, are_floats, strict=True))
        arrays = [np.broadcast_to(argument, shape) for argument in arguments]

        every_set: Sequence[Any] = row_sets() if differs else [slice(None)]

        values = np.empty(shape)
        for point in np.ndindex(shape[:-1]) if values.size else ():
            for rows in every_set:
                at_rows = (array[point][rows] for array in arrays)
                passed = [
                    float(a[0]) if is_float else a.copy() for a, is_float in zip(at_rows, are_floats, strict=True)
                ]
                values[point][rows] = self._call(passed)
        return values

    def _call(self, arguments: list[Any]) -> Array:
        try:
            result = np.asarray(self.function(*arguments))
        except Exception as error:
            fault = f"raised {type(error).__name__}: {str(error).rstrip('.')}."
            raise self._error(
                arguments, fault, "Mend it, or narrow the ranges. It may give NaN where it is undefined."
            ) from error

        shape = np.broadcast_shapes(*map(np.shape, arguments))
        if result.dtype.kind not in "fiub":
            raise self._error(arguments, f"gave values of the type {result.dtype}.", "Return real numbers.")
        if result.shape != shape:
            raise self._error(
                arguments, f"gave the shape {result.shape}, and not {shape}.", "Return one value per row."
            )
        return result

    def _error(self, arguments: list[Any], fault: str, cure: str) -> InputError:
        shown = ", ".join(map(_shown, arguments))
        return InputError(f"The call {self.name}({shown}) {fault}", cure=cure, argument="functions")


def _shown(argument: Any) -> str:
    if isinstance(argument, float):
        return f"{argument:.6g}"
    first = ", ".join(f"{value:.6g}" for value in argument[:_SHOWN_VALUES])
    return f"[{first}, … {len(argument):,} rows]" if len(argument) > _SHOWN_VALUES else f"[{first}]"


def difference_quotient(function: Callable[[Any], Array], argument: Any, value: Array) -> Array:
    """The derivative of a function that has this `value` (…, M) at `argument`. Each point has a step of its own."""
    argument = np.atleast_1d(argument)
    size = np.abs(argument).max(axis=-1, keepdims=True)
    step = _FIRST_STEP * np.where(size > 0, size, 1.0)
    extent = np.nan_to_num(np.abs(value)).max(axis=-1, keepdims=True) + 1e-300

    for resizings_left in reversed(range(_MOST_RESIZINGS + 1)):
        # No step crosses zero, where a width or a rate would lose its meaning.
        is_one_sided = step > np.abs(argument) / 2
        above = argument + np.where(is_one_sided & (argument < 0), 0.0, step)
        below = argument - np.where(is_one_sided & (argument >= 0), 0.0, step)
        difference = function(above) - function(below)

        change = np.nan_to_num(np.abs(difference)).max(axis=-1, keepdims=True) / extent
        is_amiss = (change > _CHANGES[1]) | ((change < _CHANGES[0]) & (step < _FIRST_STEP * np.maximum(size, 1.0)))
        if not (resizings_left and is_amiss.any()):
            break
        resized = step * (_BEST_CHANGE / (change + 1e-300)).clip(1e-4, 1e3)
        step = np.where(is_amiss, np.maximum(resized, _LEAST_STEP * size), step)
    return difference / (above - below)
