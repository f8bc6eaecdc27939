"""A full disk, Ctrl-C, threads and other systems: nothing is lost, swallowed or left changed."""

import errno
import os
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import bayes_wreg as bw
from bayes_wreg import _common
from bayes_wreg import _threads as threads

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, limits and signals")


@pytest.fixture
def post():
    return bw.Model().fit([1, 2, 3], [2, 4, 7], noise_sd=1)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "fit.nc").write_bytes(b"old")
    return tmp_path / "fit.nc"


@posix
def test_a_full_disk_is_an_error_and_the_old_file_stays(old):
    code = """if True:
        import gc, resource, sys, numpy as np, bayes_wreg as bw
        post = bw.Model().fit(np.arange(20_000), np.arange(20_000), noise_sd=1)
        for size in (100, 8_000, 200_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
            try:
                post.save(sys.argv[1])
            except OSError as error:
                print(error.errno, error.filename)
            gc.collect()
    """
    root = Path(bw.__file__).parents[1]
    done = subprocess.run([sys.executable, "-B", "-c", code, old], capture_output=True, text=True, cwd=root)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{errno.EFBIG} {old}\n" * 3, "")
    assert (list(old.parent.iterdir()), old.read_bytes()) == ([old], b"old")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_keeps_the_mode_also_through_a_link(post, old, mode):
    old.chmod(mode)
    (link := old.with_name("link.nc")).symlink_to(old)
    post.save(link)
    assert (stat.S_IMODE(old.stat().st_mode), link.is_symlink()) == (mode, True)
    assert_array_equal(bw.load(old).coef.mean, post.coef.mean)


def test_a_new_file_has_the_usual_mode(post, old):
    post.save(old.with_name("new.nc"))
    assert old.with_name("new.nc").stat().st_mode == old.stat().st_mode


def test_a_read_only_file_is_not_replaced(post, old):
    old.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*fit\.nc"):
        post.save(old)
    assert old.read_bytes() == b"old"


@posix
def test_only_a_plain_file_is_replaced(post, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(bw.InputError, match="must name a file"):
        post.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@posix
def test_ctrl_c_while_nutpie_samples():
    from nutpie.compiled_pyfunc import from_pyfunc

    from bayes_wreg import _nutpie

    calls = []

    def density(x):
        calls.append(None)
        if len(calls) == 3000:
            os.kill(os.getpid(), signal.SIGINT)
        return -0.5 * float(x @ x), -x

    program = from_pyfunc(1, lambda: density, lambda *_: lambda x: {"x": x}, [np.dtype(float)], [(1,)], ["x"])
    before = threadpoolctl.threadpool_info()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            _nutpie.run(program, draws=200_000, tune=100, chains=1, seed=1, progress_bar=False)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(calls) < 200_000
    assert threadpoolctl.threadpool_info() == before


def test_runs_that_overlap_restore_blas(monkeypatch):
    """The first to start is the first to end, which is what leaves separate limits at one thread."""
    import xarray as xr

    from bayes_wreg import _nutpie

    def blas():
        return {entry["num_threads"] for entry in threadpoolctl.threadpool_info() if entry["user_api"] == "blas"}

    started, finish, seen = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()], []

    def sample(index, **_):
        started[index].set()
        finish[index].wait(30)
        seen.append(blas())
        return SimpleNamespace(wait=xr.DataTree)

    monkeypatch.setattr(_nutpie.nutpie, "sample", sample)
    with ThreadPoolExecutor(2) as pool:
        before, runs = blas(), []
        for index in range(2):
            runs.append(pool.submit(_nutpie.run, index))
            started[index].wait(30)
        for index in range(2):
            finish[index].set()
            runs[index].result()
        assert blas() == before
    assert seen[0] <= {1}


@pytest.mark.parametrize(
    ("environment", "workers"),
    [({}, 6), ({"VECLIB_MAXIMUM_THREADS": "2"}, 2), ({"OMP_NUM_THREADS": "3,1"}, 3), ({"OMP_NUM_THREADS": "0"}, 6)],
)
def test_workers_under_a_blas_that_threadpoolctl_does_not_know(monkeypatch, environment, workers):
    monkeypatch.setattr(threads.one_blas_thread, "_libraries", threadpoolctl.ThreadpoolController().select(prefix=""))
    monkeypatch.setattr(threads, "os", SimpleNamespace(environ=environment, cpu_count=lambda: 6))
    shares = threads.share(len, [slice(index, index + 1) for index in range(24)])
    assert shares == [24 // workers] * workers


@pytest.mark.parametrize(("container", "gigabytes"), [(None, 64), ("max\n", 64), ("2000000000\n", 2), ("9" * 18, 64)])
def test_memory_is_the_machines_or_the_containers(monkeypatch, tmp_path, container, gigabytes):
    if container:
        (tmp_path / "limit").write_text(container)
    monkeypatch.setattr(_common, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * 10**9))
    monkeypatch.setattr(_common, "memory_limit", _common.memory_limit.__wrapped__)
    _common.require_memory(gigabytes * 1e9 / 16, "Half", "Ask for less.")
    with pytest.raises(bw.InputError, match=f"this machine has {gigabytes}.0 GB. Ask for less"):
        _common.require_memory(gigabytes * 1e9 / 8, "All", "Ask for less.")
