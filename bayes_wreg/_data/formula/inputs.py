"""Some rows of a table, with the training state under which a formula reads them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import formula_error
from bayes_wreg._errors import Rows


@dataclass(frozen=True, eq=False)
class Inputs:
    """The rows at which factors are computed.

    Attributes:
        rows: The positions by which messages name these rows, or None for 0, 1, 2, …
        state: The levels, knots and centres of the first fit, by the text of the factor or call that they belong to.
            Whatever is absent is learned from these rows, and is added to it.
        in_pieces: Whether these rows are one piece of the data. State may then follow only from the formula and
            from the types of the columns.
        unlisted: The columns of labels whose types list no categories, so that these were read off the rows.
        is_first_fit: Whether a label that the formula names must occur. A prediction or an update may lack it.
    """

    table: pd.DataFrame
    rows: Array | None
    state: dict[str, Any]
    in_pieces: bool = False
    unlisted: Collection[str] = ()
    is_first_fit: bool = False

    @property
    def n_rows(self) -> int:
        return len(self.table)

    def rows_where(self, mask: Array) -> Rows:
        """Some of these rows, for a message."""
        return Rows(mask if self.rows is None else self.rows[mask])

    def require_finite(self, name: str, values: Array) -> None:
        if not np.isfinite(values).all():
            raise formula_error(
                f"{name} is NaN or infinite in ",
                self.rows_where(~np.isfinite(values)),
                ", as the log of a negative number or a division by zero is.",
                cure="Change the formula, or remove those rows.",
            )
