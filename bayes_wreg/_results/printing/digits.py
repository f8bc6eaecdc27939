"""How many digits a number is shown with. A *place* is the power of ten of the last digit: −2 for 3.14."""

from __future__ import annotations

import math
from collections.abc import Sequence

_SD_DIGITS = 3
_QUANTILE_DIGITS = 2
_PLAIN_DIGITS = 5
"""For a number that has no uncertainty to go by."""
_INPUT_DIGITS = 6
_MOST_TYPED_DIGITS = 12
_FLOAT_DIGITS = 15
"""All the digits that float64 is sure of."""
_MOST_ERROR_IN_LAST_DIGIT = 3
"""A digit is not shown if its Monte Carlo error is more units than this."""
_END_ERROR_WITHOUT_SD = 0.03
"""Where there is no sd, the Monte Carlo error of an interval's end is taken as this share of its half-width."""

_MOST_DECIMALS = 6
_SMALL = 1e-3
_MOST_FILLING_ZEROS = 3
"""An exponent is written for a `_SMALL` number with more decimals, and for one that would end in more zeros."""


def _first_place(value: float) -> int:
    """That of the first digit, once the value is rounded: 0.99999 counts as 1."""
    return int(f"{value:.{_SD_DIGITS - 1}e}".partition("e")[2])


def last_place(sd: float, interval_length: float, monte_carlo_error: float) -> int | None:
    """That of a row: its sd's third digit, or an earlier one if draws do not fix that. None without a spread."""
    spread = sd
    if math.isnan(sd):  # The interval stands in for it, and the errors of the moments say nothing of its ends.
        spread = interval_length / 2
        monte_carlo_error = _END_ERROR_WITHOUT_SD * spread if monte_carlo_error else 0.0
    if not 0 < spread < math.inf:
        return None

    place = _first_place(spread) - _SD_DIGITS + 1
    if 0 < monte_carlo_error < math.inf:
        place = max(place, math.ceil(math.log10(monte_carlo_error / _MOST_ERROR_IN_LAST_DIGIT)))
    return min(place, _first_place(spread))


def to_place(value: float, place: int | None) -> str:
    """A number that ends at this place, with an exponent only where it would be hard to read without."""
    if place is None or not math.isfinite(value):
        return f"{value:z.{_PLAIN_DIGITS}g}"
    if value:
        place = max(place, _first_place(value) - _FLOAT_DIGITS + 1)

    rounded = round(value, -place)
    is_tiny = place < -_MOST_DECIMALS and abs(rounded) < _SMALL
    if not is_tiny and place <= _MOST_FILLING_ZEROS:
        return f"{rounded:z.{max(0, -place)}f}"
    if not rounded:
        return "0"
    exponent = int(f"{rounded:.{_FLOAT_DIGITS - 1}e}".partition("e")[2])
    return f"{rounded:.{exponent - place}e}"


def quantile_text(value: float, place: int | None) -> str:
    """As `to_place`, but with at least two digits, so that a small positive sd does not seem to reach 0."""
    if place is not None and value and math.isfinite(value):
        place = min(place, _first_place(value) - _QUANTILE_DIGITS + 1)
    return to_place(value, place)


def _as_typed(value: float) -> str | None:
    """The number in full, if it is so short that someone may have typed it."""
    text = f"{value:z.{_MOST_TYPED_DIGITS}g}"
    return text if float(text) == value else None


def distinct(values: Sequence[float]) -> list[str]:
    """Inputs as they were typed, or else with all the digits before the point, and enough to tell them apart."""
    whole_digits = max((_first_place(value) + 1 for value in values if math.isfinite(value)), default=0)
    fewest = max(_INPUT_DIGITS, whole_digits) if whole_digits <= _FLOAT_DIGITS else _INPUT_DIGITS
    n_distinct = len({f"{value:z.{_FLOAT_DIGITS}g}" for value in values})
    for digits in range(fewest, _FLOAT_DIGITS + 1):
        texts = [_as_typed(value) or f"{value:z.{digits}g}" for value in values]
        if len(set(texts)) >= n_distinct:
            break
    return texts


def brief(value: float) -> str:
    """An argument of a prior: as it was typed, or to three digits if it was computed."""
    rounded = float(f"{value:.{_SD_DIGITS}g}")
    return _as_typed(value) or f"{rounded:zg}"
