"""The means of the problems, each written twice: as a formula for the package, and as columns for the oracles.

Each function takes the `origin` and the `span` of x, and gives one mean, with ranges that suit those inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import bayes_wreg as bw

NEAR = 5
"""Beyond this many spans from zero, x is measured from its origin wherever exp(x / tau) would overflow."""


@dataclass(frozen=True)
class Mean:
    formula: str
    coefficients: tuple
    columns: Callable
    """From x and the parameters by name to a list with a column, or a number, for each coefficient."""
    parameters: dict = field(default_factory=dict)
    """A range for each."""
    features: dict = field(default_factory=dict)
    """For some parameters, about how many separate modes their range has room for."""
    turns: dict = field(default_factory=dict)
    """For a frequency, how often the best coefficients go round a circle over its range, if x is far from zero."""


def constant(rng, origin, span):
    return Mean("y ~ 1", ("Intercept",), lambda x: [1.0])


def line(rng, origin, span):
    return Mean("y ~ x", ("Intercept", "x"), lambda x: [1.0, x])


def zero_of(origin, span):
    return origin if origin > NEAR * span else 0.0


def decay(rng, origin, span):
    zero = zero_of(origin, span)
    return Mean(
        f"y = b + a * exp(-(x - {zero!r}) / tau)",
        ("b", "a"),
        lambda x, tau: [1.0, np.exp(-(x - zero) / tau)],
        {"tau": bw.LogUniform(span / 20, 5 * span)},
    )


def two_decays(rng, origin, span):
    """The ranges do not overlap, so the terms cannot trade places."""
    return Mean(
        f"y = a * exp(-(x - {origin!r}) / fast) + b * exp(-(x - {origin!r}) / slow)",
        ("a", "b"),
        lambda x, fast, slow: [np.exp(-(x - origin) / fast), np.exp(-(x - origin) / slow)],
        {"fast": bw.LogUniform(span / 30, span / 4), "slow": bw.LogUniform(span / 3, 10 * span)},
    )


def hyperbola(rng, origin, span):
    """Michaelis and Menten's saturation."""
    zero = zero_of(origin, span)
    return Mean(
        f"y = a * (x - {zero!r}) / (K + (x - {zero!r}))",
        ("a",),
        lambda x, K: [(x - zero) / (K + (x - zero))],
        {"K": bw.LogUniform(span / 100, 20 * span)},
    )


def rise(rng, origin, span):
    """A saturation whose column vanishes at k = 0, which half of the ranges include."""
    zero = zero_of(origin, span)
    rates = bw.Uniform(0.0, 10 / span) if rng.random() < 0.5 else bw.LogUniform(0.1 / span, 30 / span)
    return Mean(
        f"y = a * (1 - exp(-k * (x - {zero!r})))", ("a",), lambda x, k: [-np.expm1(-k * (x - zero))], {"k": rates}
    )


def logistic(rng, origin, span):
    """A saturation at both ends, such as a dose-response curve."""
    return Mean(
        "y = b + a / (1 + exp(-(x - middle) / width))",
        ("b", "a"),
        lambda x, middle, width: [1.0, 1 / (1 + np.exp(-(x - middle) / width))],
        {"middle": bw.Uniform(origin, origin + span), "width": bw.LogUniform(span / 30, span / 2)},
    )


def peak(rng, origin, span):
    return Mean(
        "y = b + a * exp(-0.5 * ((x - middle) / width)**2)",
        ("b", "a"),
        lambda x, middle, width: [1.0, np.exp(-0.5 * ((x - middle) / width) ** 2)],
        {"middle": bw.Uniform(origin, origin + span), "width": bw.LogUniform(span / 15, span / 2)},
        {"middle": 8},
    )


def peak_of_known_width(rng, origin, span):
    width = span * float(rng.choice([0.06, 0.15]))
    return Mean(
        f"y = a * exp(-0.5 * ((x - middle) / {width!r})**2)",
        ("a",),
        lambda x, middle: [np.exp(-0.5 * ((x - middle) / width) ** 2)],
        {"middle": bw.Uniform(origin, origin + span)},
        {"middle": 8},
    )


def frequencies(span, cycles):
    return bw.Uniform(np.pi / span, 2 * np.pi * cycles / span)


def sinusoid(rng, origin, span):
    """With gaps in x, its posterior is a comb of aliases."""
    cycles = int(rng.choice([3, 10, 40]))
    return Mean(
        "y = a * sin(omega * x) + b * cos(omega * x)",
        ("a", "b"),
        lambda x, omega: [np.sin(omega * x), np.cos(omega * x)],
        {"omega": frequencies(span, cycles)},
        {"omega": cycles},
        {"omega": round(cycles * origin / span)},
    )


def sinusoid_with_phase(rng, origin, span):
    """The sign of a stands for the other half of the circle of phases."""
    cycles = int(rng.choice([3, 10]))
    return Mean(
        f"y = b + a * sin(omega * (x - {origin!r}) + phase)",
        ("b", "a"),
        lambda x, omega, phase: [1.0, np.sin(omega * (x - origin) + phase)],
        {"omega": frequencies(span, cycles), "phase": bw.Uniform(0.0, np.pi)},
        {"omega": cycles},
    )


EQUATIONS = [
    *(decay, decay, two_decays),
    *(hyperbola, rise, logistic),
    *(peak, peak_of_known_width),
    *(sinusoid, sinusoid, sinusoid_with_phase),
]
"""Decays, saturations, peaks and sinusoids. The commonest in practice are listed twice."""
