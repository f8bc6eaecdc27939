"""What became of one problem, and the tolerances beyond which a result is off."""

from dataclasses import dataclass, field

import numpy as np

from tests.outcomes import REFUSALS, recorded_warnings, warning_kind

SHARE, NATS, ERRORS = 0.02, 0.02, 4
"""The tolerances: of a posterior sd, of a log density, and in Monte Carlo errors."""

MOMENTS = ("mean", "sd")
UNSETTLED = "oracle did not settle"


@dataclass
class Report:
    """What became of one problem."""

    events: set = field(default_factory=set)
    """Each refusal, warning, NaN and unsettled oracle, by its kind."""
    faults: list = field(default_factory=list)
    """A line on each number that differs from the oracle's."""
    compared: int = 0
    """How many numbers were compared."""
    errors: list = field(default_factory=list)
    """The message of each refusal."""
    is_sampled: bool = False
    first_faults: list = field(default_factory=list)
    """Those of the default fit, which a sampled fit may have by chance."""
    seconds: float = 0.0
    """The CPU time of the default fit."""

    @property
    def verdict(self):
        if self.faults:
            return "off"
        if self.errors:
            return "ended in an error"
        return UNSETTLED if UNSETTLED in self.events else "right"

    def compare(self, what, value, right, tolerance):
        self.compared += 1
        if not abs(value - right) <= tolerance:
            self.faults.append(f"{what}: {value:.6g}, not {right:.6g} ± {tolerance:.2g}")

    def ask(self, what, question):
        """The answer to `question()`, or None if it is refused, and its warnings. Both also become events."""
        answer = None
        with recorded_warnings() as messages:
            try:
                answer = question()
            except REFUSALS as refusal:
                self.events.add(f"{what} refused")
                self.errors.append(f"{what}: {type(refusal).__name__}: {refusal}")

        for message in messages:
            self.events.add(f"{what} warns: {warning_kind(message)}")
        return answer, messages

    def ask_moments(self, distributions):
        """The means and sds (2, M) of distributions by name, or None if they are refused. Each NaN is an event."""
        answer, _ = self.ask("summary", lambda: [[part.mean, part.sd] for part in distributions.values()])
        if answer is None:
            return None

        moments = np.transpose(answer)
        for moment, index in np.argwhere(~np.isfinite(moments)):
            self.events.add(f"NaN: {MOMENTS[moment]} of {list(distributions)[index]}")
        return moments
