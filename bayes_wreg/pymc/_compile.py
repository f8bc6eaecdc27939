"""How graphs are differentiated, and how they are evaluated outside a sampler's inner loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.compile.builders import OpFromGraph

from bayes_wreg._common import Array

PYMC_5 = pm.__version__.startswith("5.")
_FLAGS = threading.RLock()
"""PyTensor's flags are global, so two changes that overlapped would restore each other's values for good."""


def with_gradient(value: Callable[..., Any], pullback: Callable[..., list[Any]], *inputs: Any) -> Any:
    """`value(*inputs)`, differentiated by `pullback(*inputs, gradient)`. Both dissolve into the compiled graph."""
    dummies = [tensor.type() for tensor in inputs]
    rule = {"lop_overrides" if PYMC_5 else "pullback": lambda inputs, outputs, gradients: pullback(*inputs, *gradients)}
    return OpFromGraph(dummies, [value(*dummies)], inline=True, **rule)(*inputs)


@contextmanager
def interpreted() -> Iterator[None]:
    """A context in which graphs run as Python: for a few evaluations, compiling takes far longer than it saves."""
    with _FLAGS, pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def at_some_point(model: pm.Model, expressions: Sequence[Any]) -> list[Array]:
    """The expressions' values near the model's initial point. They may depend on its random variables."""
    with interpreted():
        point = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs), return_transformed=True)(0)
        function = model.compile_fn(
            model.replace_rvs_by_values(expressions), inputs=model.value_vars, on_unused_input="ignore"
        )
        return [np.asarray(value) for value in function(point)]
