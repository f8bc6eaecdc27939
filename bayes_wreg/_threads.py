"""Work on blocks of rows in one Python thread per core, with BLAS held to one thread meanwhile."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")

_LIMITS = ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
"""The environment variables by which a user limits the threads of BLAS."""

_FEWEST_BLOCKS = 6
"""Fewer blocks than this are too little work to pay for starting threads."""


def _limits_in_environment() -> list[int]:
    settings = [os.environ.get(name, "") for name in _LIMITS]
    outermost = [setting.partition(",")[0] for setting in settings]  # OpenMP takes a list, for nested regions.
    return [int(text) for text in outermost if text.isdecimal()]


def _workers(blas_threads: list[int]) -> int:
    """How many threads to use: one per core, within the user's limit on BLAS.

    `blas_threads` is what each BLAS library says of that limit. Apple's cannot be asked, so the environment is read.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = blas_threads or _limits_in_environment()
    return min([cores, *(limit for limit in limits if limit > 0)])


class _BlasLimit:
    """BLAS's thread count is global, so one caller at a time lowers it, and those who come meanwhile leave it alone.

    That caller restores it, not the last to leave: threadpoolctl 3.8 ignores a change from any other thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allowed = 0  # Zero while nobody holds the limit.
        self._libraries: Any = None

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Hold BLAS to one thread, and yield how many threads the user's own limits allow."""
        held = ExitStack()
        try:
            with self._lock:
                if self._libraries is None:
                    from threadpoolctl import ThreadpoolController

                    self._libraries = ThreadpoolController().select(user_api="blas")
                if not self._allowed:
                    held.callback(setattr, self, "_allowed", 0)
                    self._allowed = _workers([library.num_threads for library in self._libraries.lib_controllers])
                    held.enter_context(self._libraries.limit(limits=1))
                allowed = self._allowed
            yield allowed
        finally:
            with self._lock:
                held.close()


one_blas_thread = _BlasLimit()
"""The package's only limit on BLAS. A second one, in another thread, would restore this one's count for good."""


def share(work: Callable[[list[slice]], Result], blocks: list[slice]) -> list[Result]:
    """Deal `blocks` out to the threads in a fixed order, and return what `work` makes of each share."""
    if len(blocks) < _FEWEST_BLOCKS:
        return [work(blocks)]
    with one_blas_thread() as allowed:
        workers = min(allowed, len(blocks) // 2)
        with ThreadPoolExecutor(workers) as pool:
            others = [pool.submit(work, blocks[index::workers]) for index in range(1, workers)]
            first = work(blocks[::workers])  # This thread takes a share too.
            return [first, *(future.result() for future in others)]
