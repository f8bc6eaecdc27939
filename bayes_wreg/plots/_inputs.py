"""A fit's rows as the plots use them: its inputs, their errors, and the words for its estimates."""

from __future__ import annotations

import numbers
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import Argument, InputError, Rows, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._view import view
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._categories import Categories
from bayes_wreg.plots._dates import Calendar, day_numbers

_SAMPLED_ROWS = 100_000
"""A typical value is taken from about this many rows."""


def percent(prob: float) -> str:
    return f"{100 * prob:.10g}%"


class Inputs:
    """The fitted rows of `post`, as a plot needs them. `what` names that plot in any refusal.

    Attributes:
        table: The inputs, with a column for each of `names`.
        varying: The names of the inputs that are not constant.
    """

    def __init__(self, post: Posterior[Any], what: str) -> None:
        if not isinstance(post, Posterior):
            raise InputError(f"{what} takes the Posterior that Model.fit returns, not {type(post).__name__}.")
        self.post = post
        self.view = view(post)
        self.data = self.view.rows(what)
        self.formula = getattr(self.view.design, "formula", None)
        self.names = list(self.data.design.input_names)
        if self.formula is None:
            self.table = pd.DataFrame(np.asarray(self.data.inputs), columns=self.names, copy=False)
        else:
            self.table = self.data.inputs
        self.varying = [name for name, column in self.table.items() if (column != column.iloc[0]).any()]

    # Words.

    def interval_name(self, prob: float = 0.95) -> str:
        return f"{percent(prob)} {'confidence' if self.view.is_classical else 'credible'} interval"

    @property
    def curve_name(self) -> str:
        return "fitted curve" if self.view.is_classical else "posterior mean"

    @cached_property
    def is_rescaled(self) -> bool:
        """Whether the model multiplies the stated errors."""
        return self.view.states_noise and bool((self.view.error_factor() != 1).any())

    # Errors and limits.

    @property
    def stated_sd(self) -> Array | None:
        return np.sqrt(self.data.noise.row_variance) if self.view.states_noise else None

    @cached_property
    def scaled_sd(self) -> Array | None:
        """The stated sds times the model's factor on them."""
        stated_sd = self.stated_sd
        return None if stated_sd is None else stated_sd * self.view.error_factor()

    @cached_property
    def limits(self) -> Array:
        """−1 or 1 where the measurement lies below or above its y, and otherwise 0."""
        return np.zeros(self.data.n_rows, int) if self.data.noise.limits is None else self.data.noise.limits

    def input_sd(self, name: str | None) -> Array | None:
        """The stated errors of the input `name`, if it has any."""
        errors = self.data.noise.input_errors
        return errors.sd[:, errors.names.index(name)] if errors and name in errors.names else None

    def error_corr(self, name: str | None) -> Array | None:
        """The correlation of those errors with the errors in y, if they have any."""
        errors = self.data.noise.input_errors
        if not errors or name not in errors.names:
            return None
        correlation = errors.correlations[:, errors.names.index(name)]
        return correlation if correlation.any() else None

    def require_face_value(self, what: str) -> None:
        """Refuse a fit with limits or errors in x, for a plot that cannot show them."""
        if not self.data.noise.at_face_value.all():
            fault = f"{what} takes each row at face value, so it cannot show limits or errors in x."
            raise InputError(fault, cure="Use bw.plots.fit or bw.plots.residuals.")

    @cached_property
    def residuals(self) -> Array:
        """Each row's y less its fitted value, which includes the effects of its groups."""
        return self.data.response - self.view.mean(self.view.fitted(effects=True))

    # Inputs.

    @cached_property
    def population_names(self) -> set[str]:
        """The inputs of the population's curve."""
        return set(self.data.design.population.input_names)

    @property
    def has_moderators(self) -> bool:
        """Whether the population's curve differs from row to row."""
        return not self.population_names.isdisjoint(self.varying)

    def as_fitted(self, table: pd.DataFrame) -> Any:
        """A table of inputs in the form that the fit took them."""
        return table.to_numpy(dtype=np.float64) if self.formula is None else table

    def is_category(self, name: str) -> bool:
        as_label = self.formula is not None and "label" in parse(self.formula).uses(response=False).get(name, ())
        return as_label or name in self.data.design.grouping_columns or self.table[name].dtype in ("category", "bool")

    def categories(self, name: str) -> Categories:
        return Categories.of(name, self.table[name])

    def typical(self, name: str) -> Any:
        """The commonest level or the median: always a value that some row has."""
        column = self.table[name].iloc[:: max(1, len(self.table) // _SAMPLED_ROWS)]
        return column.mode().iloc[0] if self.is_category(name) else np.quantile(column, 0.5, method="lower")

    @property
    def noise_groups(self) -> Categories | None:
        noise = self.data.noise
        if noise.groups is None:
            return None
        return Categories(noise.columns.get("noise_group", "group"), noise.groups, noise.labels)

    @cached_property
    def subjects(self) -> Categories | None:
        """The grouping with the most levels."""
        groupings = [Categories(grouping.name, grouping.codes, grouping.levels) for grouping in self.data.groupings]
        columns = [self.categories(name) for name in self.names if name in self.data.design.grouping_columns]
        return max(columns + groupings, key=len, default=None)

    # The axis.

    def axis(self, x: Any, among: list[str] | None = None) -> Axis:
        """Along the input `x`; by default the first that varies, numbers before categories, or else the row.

        That default is taken from `among`, if it is given. `x` may also be the rows' dates.
        """
        candidates = self.varying if among is None else among
        if day_numbers(x) is not None:
            return self._along_dates(self.per_row(x, "x"), candidates)
        name = min(candidates, key=self._rank_as_axis, default=None) if x is None else self.named(x)
        if name is not None and (self.is_category(name) or name not in self.varying):
            return Axis.of(self.categories(name))

        index = self.data.index
        is_dated = isinstance(index, pd.Index) and len(index) == self.data.n_given
        return self._numeric_axis(name, index[self.data.rows] if is_dated else None)

    def _numeric_axis(self, name: str | None, dates: Any) -> Axis:
        """Along an input or the rows. It shows any `dates`, if there is no input or that counts the time to them."""
        position = self.data.rows if name is None else self.table[name].to_numpy(dtype=np.float64)
        days = day_numbers(dates)
        if days is None:
            return Axis(name, position)
        title = str(dates.name or "date")
        if name is None:
            return Axis(None, days, calendar=Calendar(title))
        return Axis(name, position, calendar=Calendar.matching(title, position, days))

    def _along_dates(self, dates: pd.Series, candidates: list[str]) -> Axis:
        names: list[Any] = [name for name in candidates if not self.is_category(name)] or [None]
        for axis in (self._numeric_axis(name, dates) for name in names):
            if axis.calendar is not None:
                return axis
        fault = f" holds dates, but none of the inputs {listed(names)} counts the time to them, as in days or years."
        raise InputError(Argument("x"), fault, cure="Name the input to plot along.")

    def _rank_as_axis(self, name: str) -> tuple[bool, bool]:
        return self.is_category(name), name not in self.population_names

    def named(self, x: Any) -> str:
        """The name of the input that `x` names or numbers."""
        if isinstance(x, str) and x in self.names:
            return x
        if isinstance(x, numbers.Integral) and not isinstance(x, bool) and 0 <= int(x) < len(self.names):
            return self.names[int(x)]
        if not self.names:
            raise InputError(
                Argument("x"), " was given, but this fit has no inputs.", cure="Leave x out to plot along the rows."
            )

        described = repr(x) if np.isscalar(x) else type(x).__name__
        hint = near_miss(x, self.names) if np.isscalar(x) else ""
        if isinstance(x, str) and not hint:
            hint = f" If that column holds dates, pass it itself, as table[{x!r}]."
        raise InputError(
            Argument("x"),
            f" must be the name or position of one of the inputs {listed(self.names)}, not {described}.{hint}",
        )

    # Arguments with a label for each row.

    def per_row(self, labels: Any, argument: str) -> pd.Series:
        """A label for each fitted row, from the name of a column that the fit keeps, or from the labels themselves.

        Those may also cover the rows that the fit left out.
        """
        data = self.data
        if isinstance(labels, str):
            return self._kept_column(labels, argument)

        if isinstance(labels, pd.Series) and labels.index.is_unique and data.index is not None:
            fitted_index = data.index[data.rows]
            if fitted_index.isin(labels.index).all():
                labels = labels.loc[fitted_index]

        if not isinstance(labels, pd.Series | pd.Categorical):
            labels = pd.Series(list(labels) if np.iterable(labels) else [labels], name=getattr(labels, "name", None))
        column = pd.Series(labels)
        if len(column) not in (data.n_given, data.n_rows):
            fault = f" has {len(column):,} entries, but the fit was given {data.n_given:,} rows."
            raise InputError(Argument(argument), fault, cure="Give one for each, or the name of one column.")
        return column if len(column) == data.n_rows else column.iloc[data.rows]

    def _kept_column(self, name: str, argument: str) -> pd.Series:
        groups = self.noise_groups
        if name in self.names:
            return self.table[name]
        if groups is not None and name == groups.name:
            return pd.Series(groups.levels, name=name).iloc[groups.codes]
        fault = f" is {name!r}, but the fit keeps only its inputs: {listed(self.names) or 'none'}."
        cure = f"{near_miss(name, self.names)} Pass the column itself, as table[{name!r}]."
        raise InputError(Argument(argument), fault, cure=cure.strip())

    def levels_by(self, labels: Any, argument: str) -> Categories:
        """As `per_row`, for labels that divide the rows."""
        column = self.per_row(labels, argument)
        is_missing = column.isna().to_numpy()
        if is_missing.any():
            rows = Rows(self.data.rows[is_missing])
            raise InputError(Argument(argument), " has no label in ", rows, ".", cure='Give them one, such as "other".')
        return Categories.of("" if column.name is None else str(column.name), column)
