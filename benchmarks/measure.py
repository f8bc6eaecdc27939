"""Timing, memory and tables, shared by the benchmarks."""

import itertools
import time
import tracemalloc

import numpy as np


def race(jobs, repeats, pause=0.2):
    """Each job's median seconds and its result, with the jobs interleaved.

    The pause lets the previous job's BLAS threads stop spinning, which would otherwise slow whichever job came next.
    """
    results = {name: job() for name, job in jobs.items()}
    seconds = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            time.sleep(pause)
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(times)) for name, times in seconds.items()}, results


def peak_bytes(job):
    """The most memory that NumPy and Python hold at once during `job`, beyond what they held before."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
