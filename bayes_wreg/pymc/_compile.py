"""How PyTensor graphs are given a gradient of our own, and how they are evaluated without being compiled."""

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
    """Return `value(*inputs)` as an expression whose gradient is written by hand.

    `pullback(*inputs, gradient)` takes the gradient with respect to the value, and returns that with respect to each
    input. Both functions are inlined, so the compiler sees one plain graph.
    """

    def rule(inputs: list[Any], outputs: list[Any], gradients: list[Any]) -> list[Any]:
        return pullback(*inputs, *gradients)

    placeholders = [tensor.type() for tensor in inputs]
    keyword = "lop_overrides" if PYMC_5 else "pullback"
    return OpFromGraph(placeholders, [value(*placeholders)], inline=True, **{keyword: rule})(*inputs)


@contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """For all that builds or compiles a graph, since PyTensor changes its flags as it does so."""
    with _FLAGS:
        yield


@contextmanager
def interpreted() -> Iterator[None]:
    """A context in which graphs run as Python: for a few evaluations, compiling takes far longer than it saves."""
    with one_thread_at_a_time(), pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def at_some_point(model: pm.Model, expressions: Sequence[Any]) -> list[Array]:
    """The expressions' values near the model's initial point. They may depend on its random variables."""
    with interpreted():
        point = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs), return_transformed=True)(0)
        function = model.compile_fn(
            model.replace_rvs_by_values(expressions), inputs=model.value_vars, on_unused_input="ignore"
        )
        return [np.asarray(value) for value in function(point)]
