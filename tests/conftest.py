"""Fixtures that all tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside answers beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "references").is_dir():
        reason = "the outside answers in ../shared are absent"
        pytest.fail(reason) if os.environ.get("BAYES_WREG_NEED_SHARED") else pytest.skip(reason)
    return folder
