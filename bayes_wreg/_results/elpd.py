"""ArviZ's leave-one-out result. This module imports ArviZ, so import it on first use."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from arviz_stats import utils
from numpy.typing import ArrayLike

from bayes_wreg._common import Array

_Base: Any = getattr(utils, "ELPDDataLOO", utils.ELPDData)


class ELPD(_Base):
    """The expected log predictive density. It differs from ArviZ's result only in the first line that it prints."""

    heading = ""

    def __str__(self) -> str:
        return "\n".join([self.heading, *super().__str__().splitlines()[1:]])

    __repr__ = __str__


def elpd(rows: ArrayLike, left_out: Array, fitted: Array, how: str, axis: str = "obs", **fields: Any) -> Any:
    """ArviZ's result, from each row's log density given the other rows (`left_out`) and given all (`fitted`).

    `how` describes the method in the heading. `fields` go to ArviZ, and any array among them has a value per row.
    Along any `axis` but "obs", the rows are a grouping's levels.
    """
    fields["elpd_i"] = left_out
    if _Base is utils.ELPDData:  # This version of ArviZ has one class for every kind of score.
        fields["kind"] = "loo"
    by_row = {
        name: xr.DataArray(value, coords={axis: rows}, dims=axis, name="y")
        for name, value in fields.items()
        if isinstance(value, np.ndarray)
    }
    result = ELPD(
        elpd=float(left_out.sum()),
        se=float(np.sqrt(len(left_out) * left_out.var())),
        p=float(fitted.sum() - left_out.sum()),
        n_data_points=len(left_out),
        scale="log",
        **(fields | by_row),
    )

    unit = "row" if axis == "obs" else "level"
    if len(left_out) != 1:
        unit += "s"
    result.heading = f"Leave-one-out of {len(left_out):,} {unit}: {how}."
    return result
