"""NUTS, set up alike on PyMC 5 and 6."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr

from bayes_wreg._errors import ignoring
from bayes_wreg._nutpie import run
from bayes_wreg._progress import Progress
from bayes_wreg.pymc._compile import PYMC_5, interpreted, one_thread_at_a_time

# nutpie renamed this setting between the releases that go with PyMC 5 and 6.
LOW_RANK: dict[str, Any] = {"low_rank_modified_mass_matrix": True} if PYMC_5 else {"adaptation": "low_rank"}

_WARM_UP = 1000
_TARGET_ACCEPTANCES = (0.85, 0.97, 0.995)
"""One for each attempt. A higher rate of acceptance means smaller steps, and so fewer divergences."""
_LONG_TRAJECTORY = 300
"""More leapfrog steps than this in an average draw show that a diagonal mass matrix does not suit the posterior."""


def compiled(model: pm.Model, start: Mapping[str, Any] | None = None) -> Any:
    """The model compiled for nutpie. Its density goes through Numba; its starting point needs no compiler.

    Chains begin at the values in `start` where there is one, and otherwise scattered about the priors' centres.
    """
    settings = {}
    if start:
        # A hyperparameter whose prior is flat in its logarithm is sampled as `log_{name}`.
        free = {variable.name for variable in model.free_RVs}
        logs = {f"log_{name}": np.log(value) for name, value in start.items() if f"log_{name}" in free}
        points = {name: value for name, value in {**logs, **start}.items() if name in free}
        settings = {"initial_points": points, "jitter_rvs": set()}

    # PyTensor leaves a loop over more than 32 arrays in several parts, and warns. The density is the same.
    with Progress("Compiling the model"), interpreted(), ignoring("Loop fusion failed"):
        return nutpie.compile_pymc_model(model, **settings)


@one_thread_at_a_time()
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
    program = compiled(model, start)
    adaptation = {} if curved else LOW_RANK
    for target_accept in _TARGET_ACCEPTANCES:
        with Progress("Sampling with NUTS", show=progress or None):
            trace = run(
                program,
                draws=draws,
                tune=_WARM_UP,
                chains=chains,
                seed=int(rng.integers(1, 2**31)),
                target_accept=target_accept,
                progress_bar=False,  # nutpie's own bar would write over the line, and stay afterwards.
                **adaptation,
            )
        if not adaptation and trace["sample_stats"]["n_steps"].mean() > _LONG_TRAJECTORY:
            adaptation = LOW_RANK
        elif not trace["sample_stats"]["diverging"].any():
            break

    names = [variable.name for variable in model.free_RVs + model.deterministics]
    trace["posterior"] = trace["posterior"].to_dataset()[names]
    return trace
