"""One run of nutpie's NUTS, on a compiled PyMC model or on a density of our own."""

from __future__ import annotations

from typing import Any

import nutpie
import xarray as xr
from arviz_base import convert_to_datatree

from bayes_wreg._threads import one_blas_thread


def run(program: Any, **settings: Any) -> xr.DataTree:
    """The draws after the warm-up, with the sampler's statistics."""
    with one_blas_thread():
        # Left to block, nutpie would swallow Ctrl-C and return the draws so far.
        sampler = nutpie.sample(program, save_warmup=False, blocking=False, **settings)
        try:
            trace = sampler.wait()
        except BaseException:
            sampler.cancel()
            raise
    return convert_to_datatree(trace)
