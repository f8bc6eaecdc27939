"""NUTS, set up alike on PyMC 5 and 6."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from arviz_base import convert_to_datatree

from bayes_wreg._threads import one_blas_thread
from bayes_wreg.pymc._compile import PYMC_5, interpreted

# nutpie renamed this setting between the releases that go with PyMC 5 and 6.
LOW_RANK: dict[str, Any] = {"low_rank_modified_mass_matrix": True} if PYMC_5 else {"adaptation": "low_rank"}


def compiled(model: pm.Model, start: Mapping[str, Any] | None = None) -> Any:
    """The model compiled for nutpie. Its density goes through Numba; its starting point needs no compiler.

    Chains begin at the values in `start` where there is one, and otherwise scattered about the priors' centres.
    """
    free, settings = {variable.name for variable in model.free_RVs}, {}
    if start:
        logs = {f"log_{name}": np.log(value) for name, value in start.items() if f"log_{name}" in free}
        points = {name: value for name, value in {**logs, **start}.items() if name in free}
        settings = {"initial_points": points, "jitter_rvs": set()}
    with interpreted():
        return nutpie.compile_pymc_model(model, **settings)


def run(program: Any, **settings: Any) -> xr.DataTree:
    """One nutpie run of a compiled model."""
    with one_blas_thread():
        # Left to block, nutpie would swallow Ctrl-C and return the draws so far.
        sampler = nutpie.sample(program, save_warmup=False, blocking=False, **settings)
        try:
            trace = sampler.wait()
        except BaseException:
            sampler.cancel()
            raise
    return convert_to_datatree(trace)


def sample(
    model: pm.Model,
    *,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progress: bool,
    curved: bool = False,
    start: Mapping[str, Any] | None = None,
) -> xr.DataTree:
    """Draws of the model's variables. A run that diverges is repeated with smaller steps, at most twice.

    Low-rank adaptation misjudges a `curved` posterior, such as that of non-centred effects, and diverges. There it
    is taken up only once the trajectories prove too long.
    """
    program, adaptation = compiled(model, start), {} if curved else LOW_RANK
    for target_accept in (0.85, 0.97, 0.995):
        trace = run(
            program,
            draws=draws,
            tune=1000,
            chains=chains,
            seed=int(rng.integers(1, 2**31)),
            target_accept=target_accept,
            progress_bar=bool(progress),
            **adaptation,
        )
        if not adaptation and trace["sample_stats"]["n_steps"].mean() > 300:
            adaptation = LOW_RANK
        elif not trace["sample_stats"]["diverging"].any():
            break
    names = [variable.name for variable in model.free_RVs + model.deterministics]
    trace["posterior"] = trace["posterior"].to_dataset()[names]
    return trace
