"""A stale or damaged cache of compiled code is compiled again."""

import errno
import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

SOURCE = "from bayes_wreg._linalg.jit import compiled\n\n@compiled\ndef times(x):\n    return {} * x\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "loops.py"
    path.write_text(SOURCE.format(2))
    assert run(path) == 2
    return path


def run(path):
    """As in a new process: nothing is compiled yet."""
    return runpy.run_path(str(path), run_name=__name__.replace(".", "_"))["times"](1.0)


def test_an_upgrade_and_a_full_disk_leave_no_old_code(source, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source.write_text(SOURCE.format(30))
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", full_disk)
        assert run(source) == 30
    assert run(source) == 30


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_a_file_that_is_cut_short_is_written_again(source, pattern, size):
    (file,) = source.parent.rglob(pattern)
    file.write_bytes(file.read_bytes()[:size])
    assert run(source) == 2
    assert file.stat().st_size > size
