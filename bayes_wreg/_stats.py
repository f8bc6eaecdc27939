"""`SufficientStats`, and how rows in memory, in Dask or already summarised become them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import add
from typing import Any, Literal

from bayes_wreg._data.arrays import ArrayDesign
from bayes_wreg._data.observe import NoRowsError, observe
from bayes_wreg._data.records import Design, Observations, RangeError, Source, is_lazy
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import states_errors
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._priors.families import is_learned
from bayes_wreg._problem.auto import has_auto
from bayes_wreg._problem.bind import require_summable
from bayes_wreg._problem.description import Description


@dataclass(frozen=True, eq=False, repr=False)
class SufficientStats:
    """All that a model needs of some rows, in a size that does not grow with their number.

    Made by `Model.summarize`, added with ``+`` or `sum` in any order, and fitted by `Model.fit`.

    Notes
    -----
    It is immutable and can be pickled.

    Summaries are held and solved in double-double arithmetic, so that a hard problem keeps ten digits or more of its
    mean and sds in any number of pieces. A large piece is summed at float64 speed when its columns are well
    conditioned: the inverse of their Gram matrix, scaled to a unit diagonal, has a 1-norm of at most 1,000. Other
    pieces take many times longer, and so do those whose fitted values exceed their residuals a thousandfold. For
    speed, subtract a round number from columns such as timestamps, and from a y with a large offset.

    Examples
    --------
    >>> model = bw.Model()
    >>> stats = model.summarize([1, 2], [2, 4], noise_sd=1) + model.summarize([3], [6], noise_sd=1)
    >>> stats.n_rows, model.fit(stats).coef.mean
    (3, array([2.]))
    """

    _model: Description
    _summaries: Summaries | None
    """The sums over the rows, or None if no row counted."""
    _n_unused: tuple[int, int] = (0, 0)
    """A piece in which no row counted has no summary. This counts such pieces' rows, and their missing ones."""

    @property
    def n_rows(self) -> int:
        """How many rows counted."""
        return 0 if self._summaries is None else self._summaries.n_rows

    @property
    def _n_given(self) -> int:
        """How many rows were passed in, whether or not they counted."""
        n_unused_rows, _ = self._n_unused
        return n_unused_rows + (0 if self._summaries is None else self._summaries.n_given)

    def __add__(self, other: SufficientStats | Literal[0]) -> SufficientStats:
        if isinstance(other, int) and other == 0:  # `sum` starts from 0.
            return self
        if not isinstance(other, SufficientStats):
            return NotImplemented
        self._require_model(other._model)

        if self._summaries is None or other._summaries is None:
            summaries = self._summaries or other._summaries
        else:
            summaries = self._summaries + other._summaries
        n_rows, n_missing = map(add, self._n_unused, other._n_unused)
        return SufficientStats(self._model, summaries, (n_rows, n_missing))

    __radd__ = __add__

    def _for_resized(self, model: Description, as_written: Description) -> SufficientStats:
        """These summaries as those of `model`, if their own model differs from it only in what each `Auto()` became.

        A summary does not depend on the prior of a learned value. `as_written` is `model` with its `Auto()` in place.
        """
        are_stated = self._summaries is not None and self._summaries.noise.argument is not None
        maker = self._model._for_errors(are_stated)
        if has_auto(as_written._noise.scale) and is_learned(maker._noise.scale):
            maker = replace(maker, noise=replace(maker._noise, scale=model._noise.scale))
        if has_auto(as_written._prior) and maker._spelling == model._spelling:
            maker = replace(maker, **{str(model._spelling): model._prior})
        return replace(self, _model=model) if maker == model else self

    def _require_model(self, model: Description) -> None:
        """Refuse another model than this one's. A pickled copy has the same identity, even if it compares unequal."""
        if vars(model)["_identity"] != vars(self._model)["_identity"] and model != self._model:
            raise InputError(
                "Summaries belong to the model that made them, and these models differ: "
                f"{self._model!r} and {model!r}.",
                cure="Summarize every piece with the model that you fit.",
            )

    def __repr__(self) -> str:
        return f"SufficientStats({self.n_rows:,} rows of {self._model!r})"


def stats_of(model: Description, data: Observations | Summaries) -> SufficientStats:
    """The statistics of data that have been read and checked, as rows or as summaries."""
    require_summable(model)
    if isinstance(data, Observations):
        if not data.noise.at_face_value.all():
            fault = "A fit with limits or errors in x needs the rows, and summaries do not keep them."
            raise InputError(fault, cure="Fit all the rows in memory.")
        if isinstance(data.design, ArrayDesign):
            data.design.require_row_by_row()
        model._layout(data.design)  # A prior that does not suit the columns is refused with the first piece.
        data = Normal(model._noise, data.noise, ()).summarize(data)
    return SufficientStats(model, data)


@dataclass(frozen=True)
class Summarizer:
    """Summarises pieces for one model. With `design`, their rows are expanded as an earlier fit's were."""

    model: Description
    missing: str
    design: Design | None = None

    def source(self, X: Any, y: Any) -> Source:
        """What turns this piece's columns into a design matrix and a response."""
        if self.design is None:
            return self.model._source(X, y, in_pieces=True)
        return self.design.source(X, y, response=True)

    def __call__(self, X: Any, y: Any, noise: dict[str, Any], progress: bool | None = None) -> SufficientStats:
        """Summarise one piece, in memory or in Dask. `noise` holds the arguments that state its errors."""
        require_summable(self.model)
        noise_model = self.model._for_errors(states_errors(noise))._noise
        if is_lazy(X):
            from bayes_wreg._dask import summarize_partitions

            stats = summarize_partitions(self, X, y, noise, progress)
            return replace(stats, _model=self.model)  # A worker in another process returns a copy of the model.

        source = self.source(X, y)
        try:
            return stats_of(self.model, observe(source, noise_model, noise, self.missing, thorough=False))
        except NoRowsError as empty:
            return SufficientStats(self.model, None, (source.n_rows, empty.n_missing))
        except RangeError:
            # Some sum is not finite. The thorough check, which was skipped for speed, can name the rows at fault.
            observe(source, noise_model, noise, self.missing)
            raise

    def total(
        self, X: Any, y: Any, noise: dict[str, Any], progress: bool | None, before: SufficientStats | None = None
    ) -> Summaries:
        """The summaries of whatever `fit` was given, with those from `before` added."""
        if not isinstance(X, SufficientStats):
            X = self(X, y, noise, progress)
        elif y is not None or any(value is not None for value in noise.values()):
            raise InputError(
                "Summaries already hold y and the noise.", cure="Give those to summarize, and only stats to fit."
            )
        X._require_model(self.model)

        stats = X if before is None else before + X
        total = stats._summaries
        if total is None:
            raise InputError("There are no rows to fit: every piece was empty, or had only rows that do not count.")
        if hasattr(total.design, "require_compared_labels"):
            total.design.require_compared_labels()
        _, n_unused_missing = stats._n_unused
        return replace(total, n_given=stats._n_given, n_missing=total.n_missing + n_unused_missing)
