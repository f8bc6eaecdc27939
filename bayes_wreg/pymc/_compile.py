"""How PyTensor graphs are given a gradient of our own, and how they are evaluated without being compiled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.graph.rewriting.basic import in2out, node_rewriter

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


@node_rewriter([pt.add, pt.mul])
def _in_pairs(graph: Any, node: Any) -> list[Any] | None:
    """Rewrite a sum or product of many arrays as several of two."""
    return [reduce(node.op, node.inputs)] if len(node.inputs) > 2 else None


def interpreted_function(model: pm.Model, outputs: Any) -> Callable[[dict[str, Array]], Any]:
    """A function of a point of the model, which is run as Python.

    There NumPy adds or multiplies two arrays, but three would be taken entry by entry, at a hundred times the cost.
    """
    after_all_others = 100
    mode = get_mode("FAST_COMPILE").register((in2out(_in_pairs), after_all_others))
    with interpreted():
        return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore", mode=mode)


def at_some_point(model: pm.Model, expressions: Sequence[Any]) -> list[Array]:
    """The expressions' values near the model's initial point. They may depend on its random variables."""
    with interpreted():
        point = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs), return_transformed=True)(0)
        function = interpreted_function(model, model.replace_rvs_by_values(expressions))
        return [np.asarray(value) for value in function(point)]
