import pytest

from bayes_wreg._solvers import plan as series


@pytest.fixture
def solved_by(monkeypatch):
    """Call it with "filter" or "dense" to send fits of any size that way."""

    def choose(way):
        for name in ("MOST_DENSE", "MOST_DENSE_LEARNED"):
            monkeypatch.setattr(series, name, 0 if way == "filter" else 10**9)

    return choose
