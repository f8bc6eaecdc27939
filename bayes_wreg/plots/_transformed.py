"""The axis of a forest plot, on which a function such as exp may undo the scale that the model was fitted on."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError
from bayes_wreg.plots._axis import label_logarithmically
from bayes_wreg.plots._drawing import plain

_TRIED_VALUES = 50


@dataclass(frozen=True)
class Transformed:
    """The user's `transform` of the values on the model's scale. None leaves them as they are."""

    function: Callable[[Any], Any] | None
    is_exponential: bool = False

    @classmethod
    def of(cls, function: Any, values: Array) -> Transformed:
        """Refuse a function that does not keep the order of these values, since intervals would then be wrong."""
        if function is None:
            return cls(None)
        if not callable(function):
            fault = f" must be a function such as numpy.exp, not {type(function).__name__}."
            raise InputError(Argument("transform"), fault)

        tried = np.linspace(np.nanmin(values), np.nanmax(values), _TRIED_VALUES)
        results = cls(function)(tried)
        steps = np.diff(results)
        if not (np.isfinite(results).all() and ((steps >= 0).all() or (steps <= 0).all())):
            fault = f" must be finite, and only rise or only fall, from {tried[0]:.3g} to {tried[-1]:.3g}."
            raise InputError(Argument("transform"), fault, cure="Give the inverse of the scale that was fitted.")

        log_steps = np.diff(np.log(results)) if (results > 0).all() else np.zeros(1)
        return cls(function, bool(log_steps[0] != 0 and np.allclose(log_steps, log_steps[0], rtol=1e-6, atol=0)))

    def __call__(self, values: Any) -> Array:
        values = np.asarray(values, dtype=np.float64)
        with np.errstate(all="ignore"):
            return np.vectorize(self._at, otypes=[float])(values)

    def _at(self, value: float) -> float:
        """One value at a time, so that a function of `math` serves too. It is NaN where that is undefined."""
        if self.function is None or np.isnan(value):
            return value
        try:
            return self.function(value)
        except (ValueError, ArithmeticError):
            return np.nan

    def figures(self, figures: Array) -> Array:
        """Estimates with their intervals, (…, 3). The lower end stays first."""
        results = self(figures)
        results[..., 1:].sort(axis=-1)
        return results

    def title(self, name: str) -> str:
        """What the transform of `name` is called."""
        if self.function is None:
            return plain(name)
        logged = re.fullmatch(r"(?:np\.)?log\(([^()]*)\)", name)
        function_name = getattr(self.function, "__name__", "")
        if logged and function_name == "exp":
            return plain(logged[1])
        return plain(f"{function_name}({name})" if function_name.isidentifier() else f"{name}, transformed")

    def set_up(self, ax: Axes) -> None:
        """Give ratios a logarithmic axis, and draw the line of no effect if it is in view. Call it after drawing."""
        if self.is_exponential:
            ax.set_xscale("log")
            ax.autoscale_view()
            label_logarithmically(ax, np.ptp(np.log10(ax.get_xlim())))
        left, right = ax.get_xlim()
        no_effect = float(self(0.0))
        if left < no_effect < right:
            heights = ax.get_ylim()  # It ends there, and so does not cross a legend that is added above.
            ax.vlines(no_effect, *heights, color="0.3", linewidth=0.8, zorder=0)
