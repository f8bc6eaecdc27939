"""The loops over time of a state-space model: xₙ = Aₙxₙ₋₁ + N(0, Qₙ), of which yₙ measures the first entry.

There are n rows, d states and C columns of y. `states` is any tuple of length d: its length is part of its type, so the
compiler unrolls the loops over states. `steps` is [A, Q], (2, d, d, n). Results go into the arrays that come last.
The notation follows Durbin and Koopman, Time Series Analysis by State Space Methods, chapter 4.
"""

from __future__ import annotations

import math

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.jit import compiled

TERMS, _REACH = 20, 0.8
"""So many terms of Taylor's series are exact to rounding, in every entry, while a scaled gap is within reach."""


@compiled
def expand(F: Array, series: Array) -> None:
    """Taylor's coefficients of [A − I, Q], from the first power: (P, 2, d, d, TERMS), and zero on entry.

    The first axis of F (P, d, d) holds the drift, and if P is 2 its derivative by something, which is carried along.
    """
    P, d, _ = F.shape
    for k in range(TERMS):
        for p in range(P):
            for i in range(d):
                for j in range(d):
                    e, q = (0.0, 0.0) if k else (F[p, i, j], -F[p, i, j] - F[p, j, i])
                    for a in range(p + 1 if k else 0):
                        for m in range(d):
                            e += F[p - a, i, m] * series[a, 0, m, j, k - 1]
                            q += F[p - a, i, m] * series[a, 1, m, j, k - 1] + F[p - a, j, m] * series[a, 1, i, m, k - 1]
                    series[p, 0, i, j, k], series[p, 1, i, j, k] = e / (k + 1), q / (k + 1)


@compiled
def discretise(states: tuple[int, ...], series: Array, rate: float, gaps: Array, steps: Array) -> None:
    """[A − I, Q] over each gap, (P, 2, d, d, n), from the `series` in rate · gap. An infinite gap is taken as zero.

    Q = I − AAᵀ would cancel over a short gap. So each gap is halved until the series serve, and doubled back by
    A ← A², Q ← Q + AQAᵀ. A is kept as E = A − I, in which a slow decay beside a fast one is not rounded away.
    """
    d, P = len(states), len(series)
    x, halvings, moved = np.empty(len(gaps)), np.empty(len(gaps)), np.empty((P, 2, d, d))
    for n in range(len(gaps)):
        x[n], halvings[n] = min(rate * gaps[n], 1e300) if gaps[n] < np.inf else 0.0, 0.0
    halved = 1
    while halved:  # Like the next, this loop over the rows is made of vector instructions.
        halved = 0
        for n in range(len(gaps)):
            far = x[n] > _REACH
            x[n], halvings[n], halved = x[n] * (0.5 if far else 1.0), halvings[n] + far, halved + far
    for entry in range(P * 2 * d * d):
        p, which, i, j = entry // (2 * d * d), entry // (d * d) % 2, entry // d % d, entry % d
        for n in range(len(gaps)):
            total = series[p, which, i, j, TERMS - 1]
            for k in range(1, TERMS):
                total = total * x[n] + series[p, which, i, j, TERMS - 1 - k]
            steps[p, which, i, j, n] = total * x[n]
    for n in range(len(gaps)):
        for _ in range(int(halvings[n])):
            for p in range(P):  # [AE, AQ]
                for i in range(d):
                    for j in range(d):
                        e, q = steps[p, 0, i, j, n], steps[p, 1, i, j, n]
                        for m in range(d):
                            e += steps[0, 0, i, m, n] * steps[p, 0, m, j, n]
                            q += steps[0, 0, i, m, n] * steps[p, 1, m, j, n]
                            if p:
                                e += steps[1, 0, i, m, n] * steps[0, 0, m, j, n]
                                q += steps[1, 0, i, m, n] * steps[0, 1, m, j, n]
                        moved[p, 0, i, j], moved[p, 1, i, j] = e, q
            for p in range(P - 1, -1, -1):  # The derivative first, while E is still the old one.
                for i in range(d):
                    for j in range(d):
                        q = moved[p, 1, i, j]
                        for m in range(d):
                            q += moved[p, 1, i, m] * steps[0, 0, j, m, n]
                            if p:
                                q += moved[0, 1, i, m] * steps[1, 0, j, m, n]
                        steps[p, 1, i, j, n] += q
                for i in range(d):
                    for j in range(d):
                        steps[p, 0, i, j, n] += moved[p, 0, i, j]


@compiled
def forward(
    states: tuple[int, ...],
    steps: Array,
    noise: Array,
    Y: Array,
    state: Array,
    white: Array,
    ahead: Array,
    before: Array,
) -> float:
    """Kalman's filter. `state` (d, d + C) holds the covariance and the means, and is advanced in place.

    `white` (n, C) is each row's residual from the earlier ones, over its sd; the logs of those variances are summed and
    returned. A row of infinite noise is not seen. Unless they are empty, `ahead` (n, d + C) gets the first row of the
    state as the earlier rows predict it, and `before` (n, d, d + C) the whole state before each step.
    """
    d, C = len(states), Y.shape[1]
    moved, P, logdet, product = np.empty((d, d + C)), np.empty((d, d)), 0.0, 1.0
    for n in range(len(noise)):
        if len(before):
            for i in range(d):
                for c in range(d + C):
                    before[n, i, c] = state[i, c]
        for c in range(d):
            for i in range(d):
                total = steps[0, i, 0, n] * state[0, c]
                for k in range(1, d):
                    total += steps[0, i, k, n] * state[k, c]
                moved[i, c] = total
        for i in range(d):
            for j in range(i + 1):
                total = steps[1, i, j, n]
                for k in range(d):
                    total += moved[i, k] * steps[0, j, k, n]
                P[i, j] = total
        variance = P[0, 0] + noise[n]
        weight, kept = 1 / variance, 1.0
        if noise[n] != np.inf:
            kept = noise[n] * weight  # One less the first gain, with no subtraction.
            if 1e-200 < product * variance < 1e200:  # A logarithm costs as much as all the rest.
                product *= variance
            else:
                logdet, product = logdet + math.log(product) + math.log(variance), 1.0
        for i in range(d):
            state[i, 0] = state[0, i] = P[i, 0] * kept
            for j in range(1, i + 1):
                state[i, j] = state[j, i] = P[i, j] - P[i, 0] * P[j, 0] * weight
        for c in range(C):
            for i in range(d):
                total = steps[0, i, 0, n] * state[0, d + c]
                for k in range(1, d):
                    total += steps[0, i, k, n] * state[k, d + c]
                moved[i, d + c] = total
            residual = Y[n, c] - moved[0, d + c]
            white[n, c] = residual * math.sqrt(weight)
            for i in range(d):
                state[i, d + c] = moved[i, d + c] + P[i, 0] * weight * residual
        if len(ahead):
            for c in range(d + C):
                ahead[n, c] = P[c, 0] if c < d else moved[0, c]
    return logdet + math.log(product)


@compiled
def backward(
    states: tuple[int, ...],
    steps: Array,
    noise: Array,
    white: Array,
    ahead: Array,
    before: Array,
    state: Array,
    solved: Array,
    diagonal: Array,
    explained: Array,
    by_steps: Array,
) -> None:
    """The smoother, from what `forward` gave. `state` (d, d + C) holds [N r], and is taken back in place.

    With Σ the covariance of y, `solved` (n, C) is Σ⁻¹Y and `diagonal` that of Σ⁻¹. `explained` (n, d + C) is
    P₀ᵀ[N r]. Unless `before` is empty, `by_steps` gets the derivative of −½(log det Σ + tr YᵀΣ⁻¹Y) by `steps`.
    """
    d, C = len(states), white.shape[1]
    here, NA, B, gain, left = np.empty((d, d + C)), np.empty((d, d)), np.empty((d, d)), np.empty(d), np.empty(d)
    for back in range(len(noise)):
        n = len(noise) - 1 - back
        weight = 1 / (ahead[n, 0] + noise[n])
        for i in range(d):
            gain[i] = ahead[n, i] * weight
            left[i] = -gain[i]
        left[0] = noise[n] * weight if noise[n] < np.inf else 1.0
        own = corner = weight
        for c in range(d + C):
            first = later = 0.0
            for i in range(d):
                here[i, c] = state[i, c]
                first += left[i] * state[i, c]
                later += gain[i] * state[i, c]
            if c < d:
                here[0, c], own, corner = first, own + later * gain[c], corner + first * left[c]
            else:
                weighted = white[n, c - d] * math.sqrt(weight)
                here[0, c], solved[n, c - d] = first + weighted, weighted - later
        diagonal[n], here[0, 0] = own, corner
        for i in range(1, d):
            here[i, 0] = here[0, i]
        for c in range(d + C):
            total = 0.0
            for i in range(d):
                total += ahead[n, i] * here[i, c]
                earlier = 0.0
                for k in range(d):
                    earlier += steps[0, k, i, n] * here[k, c]
                state[i, c] = earlier
            explained[n, c] = total
        for i in range(d):
            for j in range(d):
                NA[i, j] = state[j, i]
        for i in range(d):
            for j in range(i + 1):
                total = 0.0
                for k in range(d):
                    total += steps[0, k, i, n] * NA[k, j]
                state[i, j] = state[j, i] = total
        if len(before):
            for i in range(d):
                for j in range(d):
                    total, by_A = -here[i, j], 0.0
                    for c in range(d, d + C):
                        total += here[i, c] * here[j, c]
                        by_A += here[i, c] * before[n, j, c]
                    B[i, j], by_steps[0, i, j, n], by_steps[1, i, j, n] = total, by_A, 0.5 * total
            for k in range(d):
                for j in range(d):
                    AP = 0.0
                    for m in range(d):
                        AP += steps[0, k, m, n] * before[n, m, j]
                    for i in range(d):
                        by_steps[0, i, j, n] += B[i, k] * AP


@compiled
def simulate(steps: Array, z: Array, x: Array, curve: Array) -> None:
    """Advance C states `x` (d, C) by standard normals z (n, d, C), which are overwritten. `curve` is (n, C)."""
    d, C = x.shape
    L = np.empty((d, d))
    for n in range(len(z)):
        for i in range(d):
            for j in range(i + 1):
                total = steps[1, i, j, n]
                for k in range(j):
                    total -= L[i, k] * L[j, k]
                if i == j:
                    # Q is zero at a tie. In a sum, a term's share of the noise may also be lost in rounding.
                    L[i, i] = math.sqrt(total) if total > 1e-15 * steps[1, i, i, n] else 0.0
                else:
                    L[i, j] = total / L[j, j] if L[j, j] else 0.0
        for i in range(d - 1, -1, -1):
            for c in range(C):
                z[n, i, c] *= L[i, i]
            for k in range(d):
                share, carried = L[i, k] if k < i else 0.0, steps[0, i, k, n]
                for c in range(C):
                    z[n, i, c] += share * z[n, k, c] + carried * x[k, c]
        for c in range(C):
            curve[n, c] = z[n, 0, c]
            for i in range(d):
                x[i, c] = z[n, i, c]
