"""One line that says what a long call is doing, on a terminal or in a notebook.

A `Progress` only notes that a step is under way. One watcher thread, for the whole process, looks at the open steps a
few times a second, and draws the line for any call that has lasted two seconds. So a step need do nothing to be shown,
and steps within steps share the line:

    Fitting: Learning 12,480 (5 s)
    Cross-validating: Refitting 3/12 (41 s)

Public functions are marked with `shows_progress`. Within them, `with Progress(...)` names a stage or counts its work.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from bayes_wreg._common import Array

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PATIENCE = 2.0
"""The seconds after which a call counts as long."""

_REFRESH = 0.25
"""The seconds between the watcher's looks: often enough for a count to seem live."""

_MANY_OPERATIONS = 3e10
"""One core takes a second or two for this many floating-point operations, as for Cholesky's factor of 4,500 rows."""

_USUAL_WIDTH = 80
"""The columns of a terminal that does not tell its size."""


class Progress:
    """A context for one step of some work. `advance` counts its parts, of which there are `total` if that is known.

    If `show` is True the line appears at once, and if None after two seconds. If it is False, neither this step nor any
    within it is shown. Without a terminal or a notebook, nothing is ever written.
    """

    def __init__(self, description: str, show: bool | None = None, total: int | None = None) -> None:
        self.description = description
        self.show = show
        self.total = total
        self.done = 0
        self.wanted = False
        self.is_open = False

    def __enter__(self) -> Progress:
        call = _watcher.calls.get(threading.get_ident())
        if call is not None and call.outermost.is_open:
            self.wanted = call.steps[-1].wanted and (self.show is None or bool(self.show))
        else:
            call = _Call(self)
            self.wanted = _screen() is not None if self.show is None else bool(self.show)

        self.call = call
        self.is_open = True
        call.steps.append(self)
        _watcher.calls[call.thread] = call
        if self.wanted and not _watcher.is_running:
            _watcher.start()
        if self.show:
            self.show_at_once()
        return self

    def advance(self, steps: int = 1) -> None:
        """Count some more parts as done."""
        self.done += steps

    def show_at_once(self) -> None:
        """Draw the line without waiting for the two seconds, if this step is to be shown at all."""
        if self.wanted:
            self.call.patience = 0.0
            _watcher.redraw()

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        self.call.steps.remove(self)  # A step within a generator may end out of turn.
        if self is self.call.outermost:
            _watcher.forget(self.call)

    def __str__(self) -> str:
        if self.total is not None:
            return f"{self.description} {self.done:,}/{self.total:,}"
        return f"{self.description} {self.done:,}" if self.done else self.description


def shows_progress(description: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Make each call of a function a step. If the function takes `progress=`, that is the step's `show`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def as_step(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
            show: Any = named.get("progress")
            step = Progress(description, show)
            try:
                with step:
                    return function(*arguments, **named)
            finally:
                step.is_open = False  # Ctrl-C can strike within `__enter__` or `__exit__`, but not before this line.

        return as_step

    return decorate


def in_lapack(size: int, right_sides: Array | None = None) -> AbstractContextManager[None]:
    """A context in which SciPy's LAPACK factors or inverts a matrix of `size` rows, or solves it for `right_sides`.

    Such a call halts Python's other threads, the watcher among them. So if it will be long, the line is drawn before.
    """
    operations = size**3 / 3 if right_sides is None else size * right_sides.size
    return nullcontext() if operations < _MANY_OPERATIONS else _announced(f"Solving {size:,} equations")


@contextmanager
def _announced(description: str) -> Iterator[None]:
    with Progress(description) as step:
        step.show_at_once()
        yield


class _Call:
    """The steps that are open in one thread, outermost first."""

    def __init__(self, outermost: Progress) -> None:
        self.outermost = outermost
        self.steps: list[Progress] = []
        self.thread = threading.get_ident()
        self.started = time.monotonic()
        self.patience = _PATIENCE

    def line(self) -> str:
        """The outermost step and one within it: the first that knows its total, or else the last. Empty until due."""
        seconds = time.monotonic() - self.started
        shown = [step for step in list(self.steps) if step.wanted]
        if seconds < self.patience or not shown or not self.outermost.is_open:
            return ""

        outer, *inner = shown
        if not inner:
            return f"{outer} ({seconds:.0f} s)"
        detail = next((step for step in inner if step.total is not None), inner[-1])
        return f"{outer}: {detail} ({seconds:.0f} s)"


class _Terminal:
    """A line that overwrites itself. The cursor rests at its start, so that a warning writes over it too.

    A live display of rich would replace `sys.stderr` and hide the cursor, which is not safe from a second thread.
    """

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._length = 0

    def draw(self, line: str) -> None:
        width = os.get_terminal_size(self._stream.fileno()).columns or _USUAL_WIDTH
        padded = line.ljust(self._length)[: width - 1]  # A line that wrapped could not be overwritten.
        self._length = len(line)
        self._stream.write(f"\r{padded}\r")
        self._stream.flush()


class _Notebook:
    """An output of the running cell that is updated in place, and emptied at the end. It needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, line: str) -> None:
        from IPython.display import display

        content = {"text/plain": line}
        if self._output is None:
            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)


def _screen() -> type[_Terminal | _Notebook] | None:
    """The kind of display that standard error leads to, if any."""
    kernel_streams = sys.modules.get("ipykernel.iostream")
    if isinstance(sys.stderr, getattr(kernel_streams, "OutStream", ())):
        return _Notebook
    try:
        return _Terminal if sys.stderr.isatty() else None
    except (AttributeError, ValueError):  # There is no standard error, or it is closed.
        return None


class _Watcher:
    """The calls that are under way, by thread, and the one line that shows the oldest of them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh, as a forked process must: it has neither its parent's threads nor its line."""
        self.calls: dict[int, _Call] = {}
        self.is_running = False
        self._lock = threading.RLock()
        self._display: _Terminal | _Notebook | None = None
        self._line = ""

    def start(self) -> None:
        """Start the watcher's thread, once in the life of the process."""
        with self._lock, suppress(RuntimeError):  # Where no thread can be had, the work goes on unseen.
            if not self.is_running:
                self.is_running = True
                threading.Thread(target=self._watch, name="bayes_wreg progress", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_REFRESH)
            self.redraw()

    def forget(self, call: _Call) -> None:
        """Take a call that has ended off the line, before anything else is printed."""
        with self._lock:
            self.calls.pop(call.thread, None)
            if self._line:
                self.redraw()

    def redraw(self) -> None:
        """Bring the line up to date, or erase it if no call is due."""
        with self._lock:
            lines = (call.line() for call in self.calls.copy().values())
            line = next(filter(None, lines), "")
            if line == self._line:
                return
            self._line = line

            if line and self._display is None and (screen := _screen()) is not None:
                self._display = screen()
            if self._display is not None:
                with suppress(OSError, ValueError):  # A terminal that has gone away must not end the work.
                    self._display.draw(line)
            if not line:
                self._display = None


_watcher = _Watcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watcher.reset)
