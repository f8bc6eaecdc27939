"""A function of the user's own must give each row a value that does not depend on the other rows.

Otherwise a prediction would change with the rows that it is asked at. The usual culprit is a convolution on the
rows' own grid. So the curve is computed again on some of the rows, and compared.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._results.fit import Fit

_MOST_CHANGE = 0.01
"""In noise sds."""
_FINGERPRINT_ROWS = 50
_SAME = 1e-6
"""In sds of the response. It leaves room for another machine's rounding."""
_CURE = (
    "Compute each row's value from that row alone. A convolution or an integral must use a grid of its own, and "
    "interpolate to the rows."
)


def require_independent_rows(fit: Fit) -> None:
    """Refuse a fit whose own functions give some rows other values when the rest are left out or reordered."""
    names = fit.model._parsed.own_functions if fit.model.functions else []
    if not names:
        return
    data = fit.problem.rows
    noise_sd = np.sqrt(
        np.broadcast_to(fit.problem.likelihood.variance(fit.problem.split(fit.learned.centre)), data.n_rows)
    )
    whole = _curve(fit, data, np.arange(data.n_rows))

    subject = f"The value that {listed(names)} gives a row depends on the other rows"
    for rows in _subsets(data.n_rows):
        try:
            changes = np.abs(_curve(fit, data, rows) - whole[rows]) / noise_sd[rows]
        except InputError as error:
            fault = f"{subject}: on {len(rows):,} of them, it fails. "
            raise InputError(fault, *error._fault, cure=_CURE, argument="functions") from error
        if changes.max() > _MOST_CHANGE:
            raise InputError(
                f"{subject}: with {len(rows):,} of them, the curve moves by up to {changes.max():.2g} noise sds in ",
                Rows(np.sort(data.rows[rows[changes > _MOST_CHANGE]])),
                ".",
                cure=_CURE,
                argument="functions",
            )


def fingerprint(fit: Fit) -> Array:
    """The curve at the mode in a few rows, by which a file knows its functions again. It is empty without any."""
    if not (fit.model.functions and fit.model._parsed.own_functions):
        return np.empty(0)
    data = fit.problem.rows
    return _curve(fit, data, np.arange(0, data.n_rows, 1 + data.n_rows // _FINGERPRINT_ROWS))


def require_same_functions(fit: Fit, saved: Array) -> None:
    """Refuse functions that do not give the `fingerprint` which was saved with this fit."""
    if len(saved) and not np.allclose(fingerprint(fit), saved, rtol=0, atol=_SAME * fit.problem.rows.response.std()):
        raise InputError(
            f"With this {listed(fit.model._parsed.own_functions)}, the curve is not the one that was saved.",
            cure="Give the function that the fit had, or fit again.",
            argument="functions",
        )


def _subsets(n_rows: int) -> list[Array]:
    """A shuffled half of the rows, the first and the last third, and one row alone."""
    third = max(1, n_rows // 3)
    shuffled = np.random.default_rng(0).permutation(n_rows)
    return [shuffled[: max(1, n_rows // 2)], np.arange(third), np.arange(n_rows - third, n_rows), shuffled[:1]]


def _curve(fit: Fit, data: Observations, rows: Array) -> Array:
    """At the mode, as a prediction at just these rows would compute it."""
    some = data.take(rows)
    query = fit.problem.query(replace(some, X=some.design.matrix(some.inputs, some.rows)))
    return fit.central.mean(query) + query.offset
