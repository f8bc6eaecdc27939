"""What each further summand of the mean answers for itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query, Sensitivity


class Term(ABC):
    """A Gaussian summand of the mean, beside the coefficients."""

    name: ClassVar[str]
    title: ClassVar[str]
    """How a sentence that starts with it names it."""
    is_full_rank: ClassVar[bool] = False
    """Whether it keeps the rows' covariance invertible as the noise goes to zero."""
    latents_predict: ClassVar[bool] = False
    """Whether `curve` also takes rows other than the fitted ones."""
    has_levels: ClassVar[bool] = False
    """Whether it sets rows apart from the population's curve by their labels."""
    is_random: ClassVar[bool] = True
    """Whether it is still uncertain given w and its parameters."""

    parameters: tuple[Parameter, ...]

    @classmethod
    @abstractmethod
    def on(cls, model: Description, data: Observations) -> Term:
        """The term of this model, on these rows."""

    @property
    def is_rough(self) -> bool:
        """Whether its curves have no slope anywhere, as serially correlated noise has none."""
        return False

    def describe(self) -> str:
        """What the heading of a fit adds to its formula."""
        return ""

    def require_learnable(self, data: Observations, flat: Array, integrated: bool) -> None:
        """Before inference, refuse or warn of what these rows cannot tell. `flat` masks the coefficients."""
        return

    def review(self, estimate: Values) -> None:
        """Warn of what is doubtful in optimised values."""
        return

    def require_checkable(self) -> None:
        """Refuse to be checked, if the fit is by design not the posterior of the plain PyMC model."""
        return

    @abstractmethod
    def inputs(self, data: Observations) -> Any:
        """What it reads of some rows: its entry in a `Query`."""

    def in_new_levels(self, data: Observations) -> Any:
        """As `inputs`, with all rows in one unseen level of each grouping, whatever their labels."""
        return self.inputs(data)

    def level_variance(self, values: Values) -> Array | float:
        """The variance by which the fitted rows' levels scatter about the population's curve."""
        return 0.0

    @abstractmethod
    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        """Its N×N prior covariance at the rows, as an array or a tensor."""

    def nearest_correlations(self, values: Values, data: Observations) -> Array:
        """If it `is_full_rank`: each row's highest prior correlation with any other, or that of a fair sample."""
        raise NotImplementedError

    @abstractmethod
    def pullback(self, values: Values, data: Observations, by: Sensitivity) -> dict[str, Array]:
        """The derivative of the log marginal by each of its parameters."""

    @abstractmethod
    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        """Its variables in a trace. `curve` asks for the whole mean at the fitted rows."""

    @abstractmethod
    def with_latents(self, query: Query, curve: Query) -> Query:
        """`query`, followed by the entries of `latents`."""

    @abstractmethod
    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        """Draws (B, N) of the mean at the fitted rows, from draws of its latents and of the terms before it."""

    def tangent(self, centre: Values, values: Values, w: Array, mean_w: Array, data: Observations) -> Array:
        """If its parameters are `in_mean`: the mean (B, M) at some rows, linearised about `centre` and `mean_w`."""
        raise NotImplementedError
