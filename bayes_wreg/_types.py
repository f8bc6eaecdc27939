"""The types that public signatures share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike


class Frame(Protocol):
    """A pandas, polars, Arrow or Dask table."""

    @property
    def columns(self) -> object: ...


Inputs: TypeAlias = ArrayLike | Frame | Mapping[str, ArrayLike]
"""An array of inputs, or a table."""
PerRow: TypeAlias = ArrayLike | str | Sequence[str] | None
"""One value for all rows, a value for each, or the names of columns."""
Form: TypeAlias = Literal["auto", "primal", "dual"]
Method: TypeAlias = Literal["auto", "nuts", "optimize", "reml"]
Missing: TypeAlias = Literal["raise", "drop"]
