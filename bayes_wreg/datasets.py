"""Two small tables for the demo, the docs and first experiments."""

from __future__ import annotations

import numpy as np
import pandas as pd

from bayes_wreg._errors import Argument, InputError

__all__ = ["bcg", "two_crews"]

_TRUE_CURVE = np.polynomial.Polynomial([0.1, 1, 2.5, -2, -3.5, 2])
_CREWS = (("expert", 10, 0.01), ("apprentice", 30, 2.0))
"""Each crew's name, its number of readings, and their sd."""

_BCG = (
    (44, -0.889311333920205, 0.570600354892951),
    (55, -1.58538865720143, 0.441113501718258),
    (42, -1.34807314829969, 0.644490469571091),
    (52, -1.44155119002131, 0.141456819921302),
    (13, -0.217547322211296, 0.226296646395016),
    (44, -0.786115585818864, 0.0831000508778951),
    (19, -1.62089822359839, 0.472247019654243),
    (13, 0.0119523335238405, 0.0629410779842364),
    (27, -0.469417648738149, 0.237558856840255),
    (42, -1.37134480347278, 0.270231000466321),
    (18, -0.339358828338391, 0.111410116109623),
    (33, 0.445913400571379, 0.729729981020482),
    (33, -0.0173139482168798, 0.267216503390016),
)
"""Each trial's latitude, its log risk ratio, and the standard error of that."""


def two_crews(seed: int = 1) -> pd.DataFrame:
    """Simulated readings of one curve: 10 by an expert (sd 0.01), then 30 by an apprentice (sd 2).

    The curve is 0.1 + x + 2.5x² − 2x³ − 3.5x⁴ + 2x⁵, and x is uniform on (−1, 1).

    Parameters
    ----------
    seed
        For `numpy.random.RandomState`, whose stream is the same in every version of NumPy.

    Returns
    -------
    pandas.DataFrame
        The columns `x`, `y`, `sd` (the true sd of each reading) and `crew` ("expert" or "apprentice").
    """
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise InputError(
            Argument("seed"), f" must be a whole number from 0 to 2**32 - 1, such as seed=1, not {seed!r}."
        )
    state = np.random.RandomState(seed)
    crews = []
    for crew, n_rows, sd in _CREWS:
        x = 2 * state.rand(n_rows) - 1
        y = _TRUE_CURVE(x) + state.normal(0, sd, n_rows)
        crews.append(pd.DataFrame({"x": x, "y": y, "sd": sd, "crew": crew}))
    return pd.concat(crews, ignore_index=True)


def bcg() -> pd.DataFrame:
    """Thirteen trials of the BCG vaccine against tuberculosis, from Colditz et al. (1994), by way of R's metadat.

    Returns
    -------
    pandas.DataFrame
        The columns `ablat`, the trial's distance from the equator in degrees; `y`, the log of the risk ratio of the
        vaccinated to the unvaccinated (below zero, the vaccine protects); and `sd`, the standard error of `y`.
    """
    return pd.DataFrame(_BCG, columns=["ablat", "y", "sd"])
