"""The mean of the rows, X(θ)w + offset(θ), which is linear in the coefficients w given its parameters θ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._problem.query import Query


@dataclass(frozen=True)
class NewEffects:
    """The Gaussian effects of levels that the fit never saw, which are added to the posterior of `query`.

    For each pooled unknown, `codes` (M,) number the new levels from 0, and are negative in the other rows. `loadings`
    gives each one's sd in each row (…, M), at some values of the hyperparameters.
    """

    query: Query
    codes: list[Array]
    loadings: Callable[[Values], list[Array]]


class Mean:
    """The linear mean, whose columns are the design matrix. Any other kind overrides what differs."""

    title: ClassVar[str] = "A linear mean"
    """How a sentence that starts with it names it."""
    has_fixed_columns: ClassVar[bool] = True
    """Whether the design matrix serves at every value of the parameters."""
    has_exact_inputs: ClassVar[bool] = True

    parameters: tuple[Parameter, ...] = ()

    @property
    def has_plain_parameters(self) -> bool:
        """Whether it has parameters θ, and none by level, so that all of their range can be searched at once."""
        return False

    def require_learnable(self) -> None:
        """Before inference, refuse what the rows cannot tell."""
        return

    def describe(self) -> str:
        """What the heading of a fit says of it after the rows, with a comma at the end."""
        return ""

    def inputs(self, data: Observations) -> dict[str, Any]:
        """What it reads of some rows beside their X: its entries in a `Query`."""
        return {}

    def components(self, data: Observations) -> Iterator[tuple[str, Query]]:
        """Each of its summands at some rows, by name."""
        for name, X, offset in data.design.component_columns(data.inputs, data.rows, data.X):
            yield name, Query(X, {}, offset)

    def in_new_levels(self, data: Observations) -> dict[str, Any]:
        """As `inputs`, with all rows in one unseen level of each pooled unknown, whatever their labels."""
        return self.inputs(data)

    def new_effects(self, query: Query, mean_w: Array | None) -> NewEffects | None:
        """Those of a query, if it has any. With `mean_w`, the mean is linearised about those coefficients."""
        return None

    def tables(self, values: Values, data: Observations) -> Array:
        """`table` for a batch of values, as (…, D + 1, N). It is NaN where the mean is undefined."""
        return np.vstack([data.dense_X.T, data.y])

    def table(self, values: Values, data: Observations) -> tuple[Any, Array]:
        """At one point: the columns X(θ), and y − offset(θ), at the fitted rows."""
        return data.X, data.y

    def typical_columns(self, data: Observations) -> Any:
        """X at some middling θ, for a check that comes before the search."""
        return data.X

    def query_columns(self, query: Query, values: Values, n_coefs: int) -> Array:
        """(M, D): a query's X(θ), at one point."""
        return query.matrix(n_coefs)

    def at(self, values: Values, w: Array, data: Observations) -> Array:
        """(B, M): the mean at some rows, for B draws of the parameters and of w."""
        # The first draw's terms may cancel, and so take double-double. The others differ from it by little.
        first = times(data.X, Double(w[0]), w.size > 0).hi
        changes = times(data.X, Double((w - w[0]).T), precise=False).hi.T
        return first + changes + data.offset

    def tangent(self, centre: Values, values: Values, w: Array, mean_w: Array, data: Observations) -> Array:
        """As `at`, but linearised in the parameters about `centre` and `mean_w`."""
        return self.at(values, w, data)

    def given_inputs(
        self, values: Values, w: Array, population_mean: Array | None, rows: slice = slice(None), fineness: int = 0
    ) -> tuple[Values, Array | float]:
        """For draws at some fitted rows, given the inputs as measured: `values` for the likelihood, and y's shift."""
        return values, 0.0

    def log_flat_prior(self, values: Values) -> Array | float:
        """(B,): the log density of the flat coefficients."""
        return 0.0

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        """The order below which the `flat` coefficients have moments."""
        return np.inf

    def require_proper(self, data: Observations, flat: Array) -> None:
        """Refuse `flat` coefficients whose posterior has infinite mass."""
        return

    def require_checkable(self) -> None:
        """Refuse to be checked, if the fit is by design not the posterior of the plain PyMC model."""
        return


LINEAR = Mean()
