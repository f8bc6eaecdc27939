"""A progress bar that appears only once the work has proved long."""

from __future__ import annotations

import sys
import time
from importlib.util import find_spec
from typing import Any

_PATIENCE = 2.0
"""The seconds after which work counts as long."""


def _can_show() -> bool:
    if "ipykernel" in sys.modules:  # Without ipywidgets, rich prints a warning in place of the bar.
        return find_spec("ipywidgets") is not None
    return sys.stderr is not None and sys.stderr.isatty()


class Progress:
    """A context in which `advance` counts the steps of some work, of which there are `total` if that is known.

    If `show` is True the bar appears at once, and if False never. If None it appears after two seconds, provided that
    there is a terminal or a notebook to show it.
    """

    def __init__(self, description: str, show: bool | None = None, total: int | None = None) -> None:
        self.description = description
        self.total = total
        self.done = 0
        self.wanted = _can_show() if show is None else show
        self._due = time.monotonic() + (0.0 if show else _PATIENCE)
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        if self._bar is None and self.wanted and time.monotonic() >= self._due:
            self._start()
        if self._bar is not None:
            self._bar.update(self._task, completed=self.done)

    def _start(self) -> None:
        from rich import console, progress

        columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
        self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        self._task = self._bar.add_task(self.description, total=self.total)
        self._bar.start()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
