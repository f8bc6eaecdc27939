"""A long call says what it is doing, on a real terminal and in a real notebook, and then leaves no trace.

Nothing here is timed. A step lasts until its line has been seen, and a call that must be quiet is given no patience.
"""

import inspect
import os
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_wreg as bw
from bayes_wreg import _progress
from bayes_wreg._cli import main
from bayes_wreg._progress import Progress, shows_progress

TABLE = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}
GIVE_UP = 120
"""The seconds after which a line is taken never to come."""
END = "\0"
"""Marks the end of what has been written so far."""


class Terminal:
    """A pseudo-terminal, and all that has been written to it."""

    def __init__(self):
        self.reader, writer = os.openpty()
        self.stream = os.fdopen(writer, "w")
        self.written = ""

    def wait_for(self, text):
        start = len(self.written)
        deadline = time.monotonic() + GIVE_UP
        while text not in self.written[start:]:
            assert time.monotonic() < deadline, f"{text!r} is not in {self.written!r}"
            if select.select([self.reader], [], [], 1)[0]:
                self.written += os.read(self.reader, 4096).decode()

    def everything(self):
        print(END, end="", file=self.stream, flush=True)
        self.wait_for(END)
        self.written = self.written.replace(END, "")
        return self.written

    def visible(self):
        """What is left on the screen, where a carriage return goes back to the start of the line."""
        assert "\n" not in self.everything()
        line = ""
        for text in self.written.split("\r"):
            line = text + line[len(text) :]
        return line.strip()


@pytest.fixture
def open_terminal(monkeypatch):
    """A function that makes standard error a terminal. Done in the fixture itself, pytest's capture would undo it."""
    if not hasattr(os, "openpty"):
        pytest.skip("needs a pseudo-terminal")
    terminal = Terminal()
    original = sys.stderr

    def open_terminal(patience=0.0):
        monkeypatch.setattr(_progress, "_PATIENCE", patience)
        monkeypatch.setattr(_progress, "_REFRESH", 0.005)
        sys.stderr = terminal.stream
        return terminal

    yield open_terminal
    if sys.stderr is terminal.stream:
        sys.stderr = original
    terminal.stream.close()
    os.close(terminal.reader)


def model_that(acts):
    """A model whose basis calls a function, in the midst of any fit or prediction."""

    def basis(x):
        acts()
        return np.column_stack([np.ones(len(x)), x])

    return bw.Model(basis=basis, noise=bw.Noise(scale=bw.HalfNormal(1)))


def test_a_fit_and_a_question_show_without_counting_and_then_vanish(open_terminal):
    terminal = open_terminal()
    awaited = ["Fitting ("]
    model = model_that(lambda: awaited and terminal.wait_for(awaited.pop()))

    post = model.fit(TABLE["x"], TABLE["y"], noise_sd=1)
    assert not awaited and terminal.visible() == ""

    awaited.append("Predicting (")
    post.predict([1.0])
    assert not awaited and terminal.visible() == ""


def test_steps_within_steps_share_the_line_and_show_their_count(open_terminal):
    terminal = open_terminal()
    with Progress("Outer"):
        with Progress("Learning") as learning:
            learning.advance(1200)
            terminal.wait_for("Outer: Learning 1,200 (")
        with Progress("Refitting", total=12) as refits, Progress("Learning"):
            refits.advance(3)
            terminal.wait_for("Outer: Refitting 3/12 (")
        terminal.wait_for("Outer (")
    assert (learning.done, terminal.visible()) == (1200, "")


def test_a_quick_call_writes_nothing_and_starts_no_thread(open_terminal, monkeypatch):
    terminal = open_terminal(patience=np.inf)
    model = bw.Model("y ~ x")
    model.fit(TABLE, noise_sd=1)

    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    model_that(_progress._watcher.redraw).fit(TABLE["x"], TABLE["y"], noise_sd=1).summary()
    assert terminal.everything() == ""


def test_true_shows_at_once_and_false_silences_all_within(open_terminal):
    def inner_step():
        with Progress("Inner") as step:
            step.show_at_once()

    terminal = open_terminal(patience=np.inf)
    model_that(inner_step).fit(TABLE["x"], TABLE["y"], noise_sd=1, progress=False)
    assert terminal.everything() == ""

    bw.Model("y ~ x").fit(TABLE, noise_sd=1, progress=True)
    assert "Fitting (" in terminal.everything() and terminal.visible() == ""


@pytest.mark.parametrize("progress", [None, True])
def test_nothing_is_written_to_a_pipe(monkeypatch, progress):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(_progress, "_PATIENCE", 0.0)
        patch.setattr(sys, "stderr", pipe)
        model_that(_progress._watcher.redraw).fit(TABLE["x"], TABLE["y"], noise_sd=1, progress=progress)
    with os.fdopen(reader) as pipe:
        assert pipe.read() == ""


def test_a_fit_needs_no_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert bw.Model("y ~ x").fit(TABLE, noise_sd=1, progress=True).n_rows == 5


def test_a_long_factorisation_is_announced_before_it_halts_the_watcher(open_terminal, monkeypatch):
    terminal = open_terminal(patience=np.inf)
    monkeypatch.setattr(_progress, "_MANY_OPERATIONS", 5**3 / 3)
    bw.Model(kernel=bw.kernels.RBF(1, 1)).fit(TABLE["x"], TABLE["y"], noise_sd=1)
    assert "Fitting: Solving 5 equations (" in terminal.everything() and terminal.visible() == ""


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_the_line_vanishes_on_ctrl_c_and_on_an_error(open_terminal, failure):
    def fail():
        terminal.wait_for("Fitting (")
        return signal.raise_signal(signal.SIGINT) if failure is KeyboardInterrupt else 1 / 0

    terminal = open_terminal()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        with pytest.raises(failure):
            model_that(fail).fit(TABLE["x"], TABLE["y"], noise_sd=1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert terminal.visible() == ""


def test_a_call_that_is_interrupted_as_it_ends_does_not_linger(open_terminal, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    terminal = open_terminal()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "__exit__", interrupt)
        shows_progress("First")(terminal.wait_for)("First (")
    shows_progress("Second")(terminal.wait_for)("\rSecond (")
    assert terminal.visible() == ""


def test_a_step_in_an_abandoned_generator_ends_with_its_call(open_terminal):
    def pieces():
        with Progress("Pieces", total=2):
            yield from range(2)

    terminal = open_terminal()
    with Progress("Outer"):
        next(abandoned := pieces())
        terminal.wait_for("Outer: Pieces 0/2")
    assert terminal.visible() == ""

    with Progress("Next"):
        abandoned.close()
        terminal.wait_for("Next (")


def test_threads_take_turns_on_the_line_and_one_may_be_silent(open_terminal):
    terminal = open_terminal()
    shows = {"Silent": False, "First": None, "Second": None}
    started = {name: threading.Event() for name in shows}
    finish = {name: threading.Event() for name in shows}

    def work(name):
        with Progress(name, shows[name]):
            started[name].set()
            finish[name].wait(GIVE_UP)

    with ThreadPoolExecutor(3) as pool:
        for name in shows:
            pool.submit(work, name)
            started[name].wait(GIVE_UP)
        finish["First"].set()
        terminal.wait_for("Second (")
        finish["Second"].set()
        finish["Silent"].set()
    assert terminal.visible() == "" and "Silent" not in terminal.written


def test_the_line_never_wraps(open_terminal):
    terminal = open_terminal()
    pytest.importorskip("termios").tcsetwinsize(terminal.stream, (24, 20))
    with Progress("A description that is far too long", show=True):
        pass
    assert max(map(len, terminal.everything().split("\r"))) == 19


def test_the_command_line_shows_that_it_reads(open_terminal, monkeypatch, tmp_path):
    from bayes_wreg._cli import layout

    def slow_read(*arguments):
        terminal.wait_for("Reading the file (")
        return read_lines(*arguments)

    pd.DataFrame(TABLE).to_csv(tmp_path / "rows.csv", index=False)
    read_lines = layout._read_lines
    monkeypatch.setattr(layout, "_read_lines", slow_read)
    terminal = open_terminal()
    assert main(["fit", str(tmp_path / "rows.csv"), "y ~ x", "--sd", "1"]) == 0
    assert terminal.visible() == ""


def test_every_public_call_that_computes_is_a_step():
    only_look_up = {"warnings", "form", "n_rows", "rows", "coef_names", "noise_groups", "levels", "row_weight"}
    only_look_up |= {"coef", "effective_dof", "names"}
    calls = {name: getattr(bw.plots, name) for name in bw.plots.__all__} | {"load": bw.load, "compare": bw.compare}
    for kind in (bw.Model, bw.Posterior, bw.Distribution):
        for name, member in vars(kind).items():
            function = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
            if inspect.isfunction(function) and not name.startswith("_") and name not in only_look_up:
                calls[f"{kind.__name__}.{name}"] = function
    assert [name for name, function in calls.items() if function.__code__.co_name != "as_step"] == []


FIRST_CELL = f"""
import sys, time
from pathlib import Path
sys.modules["ipywidgets"] = None
import bayes_wreg as bw

def basis(x):
    deadline = time.monotonic() + {GIVE_UP}
    while waits and not seen.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return x

seen, waits = Path("seen"), False
model = bw.Model(basis=basis)
bw._progress._PATIENCE, patience = float("inf"), bw._progress._PATIENCE
model.fit([1, 2], [1, 2], noise_sd=1)
bw._progress._PATIENCE, waits = patience, True
"""


@pytest.mark.slow
def test_a_notebook_without_widgets_shows_the_line_in_its_cell_and_empties_it(tmp_path, monkeypatch):
    """With the real two seconds. The fit in the second cell lasts until the line has reached the notebook."""
    nbclient = pytest.importorskip("nbclient")
    from nbformat.v4 import new_code_cell, new_notebook

    lines = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, cell_index):
            if message["msg_type"] == "display_data":
                lines.append((cell_index, message["content"]["data"]["text/plain"]))
                (tmp_path / "seen").touch()
            return super().process_message(message, cell, cell_index)

    monkeypatch.setenv("PYTHONPATH", str(Path(bw.__file__).parents[1]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [new_code_cell(FIRST_CELL), new_code_cell("post = model.fit([1, 2], [1, 2], noise_sd=1)")]
    notebook = Client(new_notebook(cells=cells), resources={"metadata": {"path": tmp_path}}).execute()

    [(cell_index, line)] = lines
    assert cell_index == 1 and line.startswith("Fitting (")
    assert [[output.get("data") for output in cell.outputs] for cell in notebook.cells] == [[], [{"text/plain": ""}]]
