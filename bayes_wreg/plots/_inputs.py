"""A fit's inputs as the plots use them: one along the axis, and perhaps a category to colour by."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayes_wreg._common import Array
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import Argument, InputError, listed, near_miss
from bayes_wreg._posterior import Posterior
from bayes_wreg._view import view
from bayes_wreg.plots._drawing import COLOURS, MARKERS, plain

MOST_COLOURS = 8
_MOST_TICKS = 40
_BINS = 30
_MOST_LEVEL_CHARACTERS = 60
"""Tick labels with more characters than this in all are written upright."""
_GOLDEN_RATIO = 0.6180339887
"""Its multiples, modulo 1, fill the unit interval evenly however many there are."""
_SAMPLED_ROWS = 100_000
"""A typical value is taken from about this many rows."""


class Subset(NamedTuple):
    """Rows that are drawn alike: their mask, Matplotlib's colour and marker for them, and their label."""

    rows: Array
    look: dict[str, Any]
    label: str


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical column. `codes` holds each row's position among the `levels`."""

    name: str
    codes: Array
    levels: Sequence[Any]

    def subsets(self) -> list[Subset]:
        """The rows of each level, with a colour and a marker of their own."""
        return [
            Subset(
                rows=self.codes == code,
                look={"color": COLOURS[code], "marker": MARKERS[code]},
                label=f"{plain(self.name)} = {plain(level, 30)}",
            )
            for code, level in enumerate(self.levels)
        ]


@dataclass(frozen=True, eq=False)
class Axis:
    """Where each row goes from left to right. `name` is None for the row's number; `categories` get a slot each."""

    name: str | None
    position: Array
    categories: Categories | None = None

    @classmethod
    def of(cls, categories: Categories) -> Axis:
        """An axis with a slot for each level. Its rows are jittered, without random numbers, left of its tick."""
        rank_in_level = pd.Series(categories.codes).groupby(categories.codes).cumcount().to_numpy()
        jitter = rank_in_level * _GOLDEN_RATIO % 1
        return cls(categories.name, categories.codes + 0.3 * jitter - 0.35, categories)

    @property
    def bin_edges(self) -> Array:
        return np.linspace(self.position.min(), self.position.max(), _BINS + 1)

    @cached_property
    def bins(self) -> Array:
        """Each row's bin: its level, or one of equal parts of the axis."""
        if self.categories is not None:
            return self.categories.codes
        return np.digitize(self.position, self.bin_edges[1:-1])

    def label(self, ax: Axes) -> None:
        ax.set_xlabel("row" if self.name is None else plain(self.name))
        if self.name is None:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        elif self.categories is not None:
            levels = self.categories.levels
            ticks = range(0, len(levels), math.ceil(len(levels) / _MOST_TICKS))
            labels = [plain(levels[tick], 24) for tick in ticks]
            is_crowded = len(labels) * (1 + max(map(len, labels))) > _MOST_LEVEL_CHARACTERS
            ax.set_xticks(ticks, labels, rotation=90 if is_crowded else 0)
            ax.set_xlim(-0.7, len(levels) - 0.4)


class Inputs:
    """The fitted rows of `post`, as a plot needs them. `what` names that plot in any refusal.

    Attributes:
        table: The inputs, with a column for each of `names`.
        varying: The names of the inputs that are not constant.
    """

    def __init__(self, post: Posterior, what: str) -> None:
        if not isinstance(post, Posterior):
            raise InputError(f"{what} takes the Posterior that Model.fit returns, not {type(post).__name__}.")
        self.view = view(post)
        self.data = self.view.rows(what)
        self.formula = getattr(self.view.design, "formula", None)
        self.names = list(self.data.design.input_names)
        if self.formula is None:
            self.table = pd.DataFrame(np.asarray(self.data.inputs), columns=self.names, copy=False)
        else:
            self.table = self.data.inputs
        self.varying = [name for name, column in self.table.items() if (column != column.iloc[0]).any()]

    @property
    def has_moderators(self) -> bool:
        """Whether the population's curve differs from row to row."""
        return not set(self.varying).isdisjoint(self.data.design.population.input_names)

    @property
    def stated_sd(self) -> Array | None:
        return np.sqrt(self.data.noise.row_variance) if self.view.states_noise else None

    @cached_property
    def scaled_sd(self) -> Array | None:
        """The stated sds times the model's factor on them."""
        stated_sd = self.stated_sd
        return None if stated_sd is None else stated_sd * self.view.error_factor()

    @cached_property
    def sd_name(self) -> str:
        """What `scaled_sd` is called."""
        if not self.view.states_noise or (self.view.error_factor() == 1).all():
            return "stated sd"
        return "stated sd \N{MULTIPLICATION SIGN} scale"

    @cached_property
    def limits(self) -> Array:
        """−1 or 1 where the measurement lies below or above its y, and otherwise 0."""
        return np.zeros(self.data.n_rows, int) if self.data.noise.limits is None else self.data.noise.limits

    def input_sd(self, name: str | None) -> Array | None:
        """The stated errors of the input `name`, if it has any."""
        errors = self.data.noise.input_errors
        return errors.sd[:, errors.names.index(name)] if errors and name in errors.names else None

    def require_face_value(self, what: str) -> None:
        """Refuse a fit with limits or errors in x, for a plot that cannot show them."""
        if not self.data.noise.at_face_value.all():
            fault = f"{what} takes each row at face value, so it cannot show limits or errors in x."
            raise InputError(fault, cure="Use bw.plots.fit or bw.plots.residuals.")

    def as_fitted(self, table: pd.DataFrame) -> Any:
        """A table of inputs in the form that the fit took them."""
        return table.to_numpy(dtype=np.float64) if self.formula is None else table

    def is_category(self, name: str) -> bool:
        as_label = self.formula is not None and "label" in parse(self.formula).uses(response=False).get(name, ())
        return as_label or self.table[name].dtype in ("category", "bool")

    def categories(self, name: str) -> Categories:
        codes, levels = pd.factorize(self.table[name], sort=True)
        return Categories(name, codes, levels.tolist())

    def typical(self, name: str) -> Any:
        """The commonest level or the median: always a value that some row has."""
        column = self.table[name].iloc[:: max(1, len(self.table) // _SAMPLED_ROWS)]
        return column.mode().iloc[0] if self.is_category(name) else np.quantile(column, 0.5, method="lower")

    def axis(self, x: Any) -> Axis:
        """Along the input `x`; by default the first that varies, numbers before categories, or else the row."""
        name = min(self.varying, key=self.is_category, default=None) if x is None else self._named(x)
        if name is None:
            return Axis(None, self.data.rows)
        if self.is_category(name) or name not in self.varying:
            return Axis.of(self.categories(name))
        return Axis(name, self.table[name].to_numpy(dtype=np.float64))

    def colours(self, axis: Axis) -> Categories | None:
        """The first other input that is a category with few enough levels to tell apart."""
        others = (self.categories(name) for name in self.varying if name != axis.name and self.is_category(name))
        return next((category for category in others if len(category.levels) <= MOST_COLOURS), None)

    @property
    def noise_groups(self) -> Categories | None:
        noise = self.data.noise
        if noise.groups is None:
            return None
        return Categories(noise.columns.get("noise_group", "group"), noise.groups, noise.labels)

    def _named(self, x: Any) -> str:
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
        raise InputError(
            Argument("x"),
            f" must be the name or position of one of the inputs {listed(self.names)}, not {described}.{hint}",
        )
