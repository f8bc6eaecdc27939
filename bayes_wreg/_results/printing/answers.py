"""The captions of a fit's answers, and the printouts of the mappings that hold several of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from bayes_wreg._data.records import Observations
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._progress import shows_progress
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.printing.caption import Caption, Inputs
from bayes_wreg._results.printing.fit import alerts, interval_notes, subject, table_rows, warning_notes
from bayes_wreg._results.printing.printout import Printout
from bayes_wreg._results.printing.rows import columns_of, notes_on

Answer = TypeVar("Answer", bound=Distribution)


def captioned(answer: Answer, fit: Fit, heading: str, inputs: Inputs | None = None, axes: Sequence[str] = ()) -> Answer:
    """Say what a newly made distribution is of."""
    notes = (*interval_notes(fit), *warning_notes(fit))
    answer._caption = Caption(heading, inputs, tuple(axes), notes, tuple(alerts(fit)))
    return answer


def inputs_of(rows: Observations) -> Inputs:
    """Those that a prediction at these rows reads."""
    return Inputs(rows.design.input_names, rows.inputs)


def prediction(answer: Answer, fit: Fit, rows: Observations, observed: bool = False) -> Answer:
    """Caption the curve at some rows, or new measurements there."""
    response = rows.design.response_name
    whose = "" if rows.design.has_effects else " in the population"
    if observed:
        heading = f"New measurements of {response}{whose}, with their noise (prediction intervals)"
    else:
        heading = f"Predicted mean of {response}{whose}, without noise (credible intervals)"
    return captioned(answer, fit, heading, inputs_of(rows))


class PrintsAsTables:
    """For a mapping of distributions, in place of a dict's one long line."""

    def _printouts(self: Any) -> list[Printout]:
        """Those of the values. What they all say, such as a warning, is said once."""
        printouts = [value._printout for value in self.values()]
        if not printouts:
            return []
        notes = dict.fromkeys(note for printout in printouts for note in printout.notes)
        bare = [replace(printout, notes=(), alerts=()) for printout in printouts]
        bare[0] = replace(bare[0], alerts=printouts[0].alerts)
        bare[-1] = replace(bare[-1], notes=list(notes))
        return bare

    @shows_progress("Summarising")
    def __repr__(self) -> str:
        return "\n\n".join(printout.text() for printout in self._printouts()) or "{}"

    @shows_progress("Summarising")
    def _repr_html_(self) -> str | None:
        return "\n".join(printout.html() for printout in self._printouts()) or None


class Components(PrintsAsTables, dict[str, Distribution]):
    """The result of `Posterior.components`."""


class Hyperparameters(PrintsAsTables, ByName):
    """The result of `Posterior.hyper`, which prints as those rows of the fit's own table."""

    def __init__(self, fit: Fit, distributions: Mapping[str, Distribution]) -> None:
        super().__init__({name: captioned(value, fit, f"Posterior of {name}") for name, value in distributions.items()})
        self._fit = fit

    def _printouts(self) -> list[Printout]:
        if not self:
            return []
        caption = next(iter(self.values()))._caption
        rows = table_rows(self._fit, list(self.values()), first=self._fit.problem.data.design.n_shown)
        heading = f"Learned values of {subject(self._fit)}"
        return [Printout(heading, columns_of(rows), [*notes_on(rows), *caption.notes], alerts=caption.alerts)]
