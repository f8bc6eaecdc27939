"""A random term: a Gaussian summand of the curve, beside the mean. A model holds a list of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Latent, Query


class Term(ABC):
    """What each kind of term answers for itself."""

    name: ClassVar[str]
    """Its key among a query's inputs."""
    title: ClassVar[str]
    """How a sentence that starts with it names it."""
    is_full_rank: ClassVar[bool] = False
    """Whether it keeps the rows' covariance invertible as the noise goes to zero."""
    latents_predict: ClassVar[bool] = False
    """Whether `curve` also takes rows other than the fitted ones."""
    has_levels: ClassVar[bool] = False
    """Whether it sets rows apart from the population's curve by their labels."""

    parameters: tuple[Parameter, ...]
    effects: tuple[Any, ...]
    """The prior of each grouping's effects, if it `has_levels`."""

    @classmethod
    @abstractmethod
    def on(cls, model: Description, data: Observations) -> Term:
        """The term of this model, on these rows."""

    @property
    def is_in_population(self) -> bool:
        """Whether any of it belongs to the population's curve."""
        return not self.has_levels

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
        """Warn of optimised values that lie on a boundary."""
        return

    @abstractmethod
    def inputs(self, data: Observations) -> Any:
        """What it reads of some rows: its entry in a `Query`."""

    @abstractmethod
    def components(self, data: Observations) -> dict[str, Any]:
        """As `inputs`, for each of its summands alone, by name."""

    def in_new_levels(self, data: Observations) -> Any:
        """As `inputs`, with all rows in one unseen level of each grouping, whatever their labels."""
        return self.inputs(data)

    def level_variance(self, values: Values) -> Array | float:
        """The variance by which the fitted rows' levels scatter about the population's curve."""
        return 0.0

    @abstractmethod
    def covariance(self, values: Values, data: Observations, xp: Any = np) -> Any:
        """Its N×N prior covariance at the rows, as an array or a tensor."""

    @abstractmethod
    def covariances(self, values: Values, blocks: Array) -> Array:
        """`covariance` within blocks (L, m) of the rows, for a batch of values. It broadcasts to (B, L, m, m)."""

    @property
    @abstractmethod
    def partitions(self) -> list[Array]:
        """Codes of the fitted rows, for each of its summands: rows whose codes differ are independent in it."""

    def nearest_correlations(self, values: Values, data: Observations) -> Array:
        """If it `is_full_rank`: each row's highest prior correlation with any other, or that of a fair sample."""
        raise NotImplementedError

    @abstractmethod
    def pullback(self, values: Values, by: Any) -> dict[str, Array]:
        """The derivative of the log marginal likelihood by each of its parameters, from a solution's derivatives."""

    def latents(self, data: Observations, curve: Query) -> list[Latent]:
        """Its variables in a trace, other than `effects`. `curve` asks for the whole curve at the fitted rows."""
        return []

    @abstractmethod
    def curve(self, drawn: Mapping[str, Array], data: Observations, so_far: Array) -> Array:
        """Draws (B, N) of the curve, from draws of its latents and of the mean with the terms before it."""
