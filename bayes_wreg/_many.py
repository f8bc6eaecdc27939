"""`Model.fit_each`: the ordinary fit, run once for each level of a column, and the `Fits` that it gives."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, generator, probability
from bayes_wreg._errors import Argument, FitError, FitWarning, InputError, Piece, listed, near_miss, quietly
from bayes_wreg._posterior import Posterior
from bayes_wreg._progress import Progress, shows_progress
from bayes_wreg._results.printing.many import printout_of_fits
from bayes_wreg._results.printing.printout import Printout

if TYPE_CHECKING:
    import pandas as pd

_USUAL_PROBABILITY = 0.95
_COLUMNS = ["mean", "sd", "lower", "upper"]
_ALL_CORES = -1
_WORKERS_START = 3.0
"""About the seconds that new processes take to import the libraries. Less work than that is not sent to them."""
_OF_ALL_LEVELS = ("form", "method", "missing", "rng", "draws", "chains")
"""The arguments of `fit` that hold nothing for each row."""


class NoFitError(InputError, KeyError):
    """Also a KeyError, so that `in` and `get` answer."""

    __str__ = InputError.__str__


@dataclass(frozen=True, eq=False)
class _Outcome:
    """One level's posterior with its summary, or else its error. Its messages count the rows of the whole table."""

    n_rows: int
    posterior: Posterior[Any] | None
    summary: Any
    messages: Sequence[InputError | FitError | FitWarning]

    @property
    def error(self) -> Any:
        return self.messages[0] if self.posterior is None else None


class Fits(Mapping[Hashable, Posterior[Any]]):
    """The result of `Model.fit_each`: a read-only mapping from each label to its `Posterior`.

    A level whose fit failed is not in it, but in `failed`.

    Examples
    --------
    >>> table = {"well": list("AAABBBC"), "x": [0, 1, 2, 0, 1, 2, 0], "y": [1, 3, 5, 2, 3, 4, 7]}
    >>> fits = bw.Model("y ~ x").fit_each(table, by="well", noise_sd=1)
    >>> fits["A"].coef.mean.round(2), list(fits.failed)
    (array([1., 2.]), ['C'])
    """

    __module__ = "bayes_wreg"

    def __init__(self, by: str | Sequence[str], outcomes: Mapping[Hashable, _Outcome]) -> None:
        self._by = by
        self._outcomes = outcomes
        self._posteriors = {
            label: outcome.posterior for label, outcome in outcomes.items() if outcome.posterior is not None
        }

    def __getitem__(self, label: Hashable) -> Posterior[Any]:
        if label in self._posteriors:
            return self._posteriors[label]
        if label in self._outcomes:
            raise NoFitError(f"The fit of {label!r} failed: {self._outcomes[label].error}")
        raise NoFitError(f"There is no {label!r} among {listed(self._outcomes)}.{near_miss(label, self._outcomes)}")

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._posteriors)

    def __len__(self) -> int:
        return len(self._posteriors)

    @property
    def failed(self) -> dict[Hashable, InputError | FitError]:
        """The error of each level whose fit failed, by its label. The rows that it names are the whole table's."""
        return {label: outcome.error for label, outcome in self._outcomes.items() if outcome.posterior is None}

    @shows_progress("Summarising")
    def summary(self, prob: float = _USUAL_PROBABILITY) -> pd.DataFrame:
        """Every level's `Posterior.summary` in one table.

        Parameters
        ----------
        prob
            The probability within each interval.

        Returns
        -------
        pandas.DataFrame
            Indexed by label and name. After the columns of a summary come `n_rows`, and `note` with any warnings or
            the error. A level that failed has one row of NaN, with an empty name.

        Examples
        --------
        >>> table = {"well": list("AAABBB"), "x": [0, 1, 2, 0, 1, 2], "y": [1, 3, 5, 2, 3, 4]}
        >>> fits = bw.Model("y ~ x").fit_each(table, by="well", noise_sd=1)
        >>> fits.summary().xs("x", level="name")["mean"].round(2).to_dict()
        {'A': 2.0, 'B': 1.0}
        """
        return self._table(probability(prob), str)

    def _table(self, prob: float, spell: Callable[[Piece], str]) -> pd.DataFrame:
        import pandas as pd

        keys: list[tuple[Any, ...]] = []
        numbers = []
        n_rows = []
        notes = []
        for label, outcome in self._outcomes.items():
            summary = outcome.summary
            if outcome.posterior is not None and prob != _USUAL_PROBABILITY:
                with quietly():  # Its notes have said it all.
                    summary = outcome.posterior.summary(prob)
            names = [""] if summary is None else summary.index
            keys += [(label, name) if isinstance(self._by, str) else (*label, name) for name in names]  # type: ignore[misc]
            numbers.append(np.full((1, len(_COLUMNS)), np.nan) if summary is None else summary.to_numpy())
            n_rows += [outcome.n_rows] * len(names)
            notes += [" ".join(message._worded(spell) for message in outcome.messages)] * len(names)

        columns = [self._by] if isinstance(self._by, str) else self._by
        index = pd.MultiIndex.from_tuples(keys, names=[*columns, "name_" if "name" in columns else "name"])
        return pd.DataFrame(np.vstack(numbers), index, _COLUMNS).assign(n_rows=n_rows, note=notes)

    def _printout(self) -> Printout:
        fits = {label: (post._fit, post._parts()) for label, post in self.items()}
        errors = {label: str(error) for label, error in self.failed.items()}
        warnings = {label: " ".join(map(str, self._outcomes[label].messages)) for label in self}
        by = [self._by] if isinstance(self._by, str) else self._by
        return printout_of_fits(by, fits, errors, {label: text for label, text in warnings.items() if text})

    @shows_progress("Summarising")
    def __repr__(self) -> str:
        return self._printout().text()

    @shows_progress("Summarising")
    def _repr_html_(self) -> str:
        return self._printout().html()


def _outcome_of(fit: Callable[..., Posterior[Any]], rows: Array, table: Any, arguments: dict[str, Any]) -> _Outcome:
    """Fit one level, whose `rows` are these of the whole table."""
    with quietly() as notices:
        try:
            posterior = fit(table, **arguments, progress=False)
            summary = posterior.summary()
        except (InputError, FitError) as error:
            return _Outcome(len(rows), None, None, [error._among(rows)])
    warnings = [*posterior._fit.notices.issued, *notices.issued]
    return _Outcome(posterior.n_rows, posterior, summary, [warning._among(rows) for warning in warnings])


def fit_each(model: Any, table: Any, by: Any, n_jobs: int | None, arguments: dict[str, Any]) -> Fits:
    """The result of `Model.fit_each`."""
    from bayes_wreg._data.split import at_rows, require_no_precision_between, require_per_row, rows_by_level

    if model.formula is None:
        cure = "Write one, such as bw.Model('y ~ x')."
        raise InputError("fit_each takes a table, so the model needs a formula.", cure=cure, argument="formula")
    if not (n_jobs is None or (isinstance(n_jobs, int | np.integer) and n_jobs != 0)):
        raise InputError(Argument("n_jobs"), f" must be a number of processes, or -1 for all cores, not {n_jobs!r}.")

    shared = {name: arguments.pop(name) for name in _OF_ALL_LEVELS if name in arguments}
    if not isinstance(shared.get("rng"), int | np.integer | None):  # Its state would depend on the order of the fits.
        shared["rng"] = int(generator(shared["rng"]).integers(2**63))
    levels, n_rows = rows_by_level(table, by, shared.get("missing") == "drop")
    require_per_row(arguments, table, n_rows)
    require_no_precision_between(levels.values(), arguments.get("noise_precision"), n_rows)

    def task(rows: Array) -> Callable[[], _Outcome]:
        of_level = {name: at_rows(value, rows, name) for name, value in arguments.items()}
        return partial(_outcome_of, model.fit, rows, at_rows(table, rows), shared | of_level)

    outcomes: list[_Outcome] = []
    with Progress("Levels", total=len(levels)) as progress:
        for outcome in _outcomes(map(task, levels.values()), len(levels), n_jobs):
            if outcome.posterior is None and not outcomes:
                _raise_if_shared(outcome.error, partial(model._read_whole, table, arguments))
            outcomes.append(outcome)
            progress.advance()

    if all(outcome.posterior is None and outcome.error._is_like(outcomes[0].error) for outcome in outcomes):
        raise outcomes[0].error
    return Fits(by, dict(zip(levels, outcomes, strict=True)))


def _raise_if_shared(error: InputError | FitError, read_whole: Callable[[], None]) -> None:
    """Raise a level's error if it names no rows, and reading the whole table meets it too."""
    try:
        with quietly():
            read_whole()
    except InputError as of_whole:
        if not error.rows and str(of_whole) == str(error):
            raise


def _outcomes(tasks: Iterable[Callable[[], _Outcome]], count: int, n_jobs: int | None) -> Iterator[_Outcome]:
    """In order. The first fit is made here, and shows a fault that all share; the second too, to time them."""
    from joblib import Parallel, delayed

    tasks = iter(tasks)
    seconds = np.inf
    for _, first in zip(range(2), tasks, strict=False):
        started = time.perf_counter()
        outcome = first()
        if outcome.posterior is not None:
            seconds = min(seconds, time.perf_counter() - started)
        yield outcome

    is_short = n_jobs == _ALL_CORES and seconds * (count - 2) < _WORKERS_START
    if count > 2:
        yield from Parallel(1 if is_short else n_jobs, return_as="generator")(delayed(task)() for task in tasks)
