"""The loops over time of a state-space model: xₙ = Aₙxₙ₋₁ + N(0, Qₙ), of which yₙ measures the first entry.

There are n rows, d states and C columns of y. `states` is any tuple of length d: its length is part of its type, so the
compiler unrolls the loops over states. `steps` is [A, Q], (2, d, d, n). Results go into the arrays that come last.
Products of matrices are written out as loops, since at these sizes a call to BLAS costs more than the arithmetic.

The notation follows Durbin and Koopman, Time Series Analysis by State Space Methods, chapter 4. Given the earlier rows,
the state has mean a and covariance P. Given all the rows, it has mean a + Pr and covariance P − PNP.
"""

from __future__ import annotations

import math

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.jit import compiled

TERMS = 20
_LONGEST_GAP = 0.8
"""That many terms of Taylor's series are exact to rounding, in every entry, for a scaled gap up to this."""

_HUGE_GAP = 1e300
"""A longer scaled gap is cut to this, so that it stays finite and halving it comes to an end."""

_LEAST_PRODUCT = 1e-200
_MOST_PRODUCT = 1e200
"""A running product of variances is moved into the sum of their logarithms before it leaves these bounds."""

_ROUNDING = 1e-15
"""A pivot below this share of its diagonal entry is only rounding error."""


@compiled
def expand(F: Array, series: Array) -> None:
    """Fill `series` (P, 2, d, d, TERMS), which is zero on entry, with Taylor's coefficients of [A − I, Q] in the gap.

    They start at the first power, with F and −F − Fᵀ. Each next one follows from A′ = FA and Q′ = FQ + QFᵀ + constant.
    F is (P, d, d): the drift, and if P is 2 its derivative by some parameter, which the product rule carries along.
    """
    P, d, _ = F.shape
    for k in range(TERMS):
        for p in range(P):
            for i in range(d):
                for j in range(d):
                    if k == 0:
                        of_A = F[p, i, j]
                        of_Q = -F[p, i, j] - F[p, j, i]
                    else:
                        of_A = 0.0
                        of_Q = 0.0
                        for a in range(p + 1):
                            last_A = series[a, 0, :, :, k - 1]
                            last_Q = series[a, 1, :, :, k - 1]
                            for m in range(d):
                                of_A += F[p - a, i, m] * last_A[m, j]
                                of_Q += F[p - a, i, m] * last_Q[m, j] + F[p - a, j, m] * last_Q[i, m]
                    series[p, 0, i, j, k] = of_A / (k + 1)
                    series[p, 1, i, j, k] = of_Q / (k + 1)


@compiled
def discretise(states: tuple[int, ...], series: Array, rate: float, gaps: Array, steps: Array) -> None:
    """Fill `steps` (P, 2, d, d, n) with [A − I, Q] over each gap, from their `series` in rate · gap.

    Q = I − AAᵀ would cancel over a short gap. So each gap is halved until the series serve, and doubled back by
    A ← A², Q ← Q + AQAᵀ. A is kept as E = A − I, in which a slow decay beside a fast one is not rounded away.
    An infinite gap is taken as zero. P is as in `expand`.
    """
    d = len(states)
    P = len(series)

    # Halve the long gaps. The loops over the rows have no branches, so that they compile to vector instructions.
    x = np.empty(len(gaps))
    halvings = np.empty(len(gaps))
    for n in range(len(gaps)):
        x[n] = min(rate * gaps[n], _HUGE_GAP) if gaps[n] < np.inf else 0.0
        halvings[n] = 0.0
    n_halved = 1
    while n_halved:
        n_halved = 0
        for n in range(len(gaps)):
            is_long = x[n] > _LONGEST_GAP
            x[n] *= 0.5 if is_long else 1.0
            halvings[n] += is_long
            n_halved += is_long

    # Sum the series by Horner's rule, for one entry of E or Q at a time.
    for entry in range(P * 2 * d * d):
        p = entry // (2 * d * d)
        matrix = entry // (d * d) % 2
        i = entry // d % d
        j = entry % d
        for n in range(len(gaps)):
            total = series[p, matrix, i, j, TERMS - 1]
            for k in range(1, TERMS):
                total = total * x[n] + series[p, matrix, i, j, TERMS - 1 - k]
            steps[p, matrix, i, j, n] = total * x[n]

    # Double the gaps back: E ← E + AE and Q ← Q + (AQ)Aᵀ. The terms under `if p` are those of the product rule.
    AE = np.empty((P, d, d))
    AQ = np.empty((P, d, d))
    for n in range(len(gaps)):
        for _ in range(int(halvings[n])):
            for p in range(P):
                for i in range(d):
                    for j in range(d):
                        of_E = steps[p, 0, i, j, n]
                        of_Q = steps[p, 1, i, j, n]
                        for m in range(d):
                            of_E += steps[0, 0, i, m, n] * steps[p, 0, m, j, n]
                            of_Q += steps[0, 0, i, m, n] * steps[p, 1, m, j, n]
                            if p:
                                of_E += steps[1, 0, i, m, n] * steps[0, 0, m, j, n]
                                of_Q += steps[1, 0, i, m, n] * steps[0, 1, m, j, n]
                        AE[p, i, j] = of_E
                        AQ[p, i, j] = of_Q

            for p in range(P - 1, -1, -1):  # The derivative comes first, while E is still the old one.
                for i in range(d):
                    for j in range(d):
                        of_Q = AQ[p, i, j]
                        for m in range(d):
                            of_Q += AQ[p, i, m] * steps[0, 0, j, m, n]
                            if p:
                                of_Q += AQ[0, i, m] * steps[1, 0, j, m, n]
                        steps[p, 1, i, j, n] += of_Q
                for i in range(d):
                    for j in range(d):
                        steps[p, 0, i, j, n] += AE[p, i, j]


@compiled
def forward(
    states: tuple[int, ...],
    steps: Array,
    noise: Array,
    Y: Array,
    state: Array,
    innovations: Array,
    predicted: Array,
    previous: Array,
) -> float:
    """Kalman's filter. It returns the sum of the logs of the innovations' variances, and skips a row of infinite noise.

    Parameters
    ----------
    state
        (d, d + C): the state's covariance, beside its mean for each column of Y. It is advanced in place.
    innovations
        (n, C) receives each row's residual from the earlier ones, divided by its sd.
    predicted
        (n, d + C) receives the first row of [P a], unless it is empty.
    previous
        (n, d, d + C) receives `state` as it was before each step, unless it is empty.
    """
    d = len(states)
    C = Y.shape[1]
    moved = np.empty((d, d + C))  # A times the state.
    P = np.empty((d, d))
    logdet = 0.0
    product = 1.0

    for n in range(len(noise)):
        if len(previous):
            for i in range(d):
                for c in range(d + C):
                    previous[n, i, c] = state[i, c]

        # Predict the covariance: P = A · covariance · Aᵀ + Q, in its lower triangle.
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

        # The innovation's variance. A logarithm costs as much as all the rest, so many are multiplied first.
        variance = P[0, 0] + noise[n]
        precision = 1 / variance
        noise_share = 1.0
        if noise[n] != np.inf:
            noise_share = noise[n] * precision  # This is 1 − P₀₀/variance, with no subtraction.
            if _LEAST_PRODUCT < product * variance < _MOST_PRODUCT:
                product *= variance
            else:
                logdet = logdet + math.log(product) + math.log(variance)
                product = 1.0

        # Condition the covariance on this row.
        for i in range(d):
            state[i, 0] = state[0, i] = P[i, 0] * noise_share
            for j in range(1, i + 1):
                state[i, j] = state[j, i] = P[i, j] - P[i, 0] * P[j, 0] * precision

        # Predict each column's mean, and condition it on this row.
        for c in range(C):
            for i in range(d):
                total = steps[0, i, 0, n] * state[0, d + c]
                for k in range(1, d):
                    total += steps[0, i, k, n] * state[k, d + c]
                moved[i, d + c] = total
            residual = Y[n, c] - moved[0, d + c]
            innovations[n, c] = residual * math.sqrt(precision)
            for i in range(d):
                state[i, d + c] = moved[i, d + c] + P[i, 0] * precision * residual

        if len(predicted):
            for c in range(d + C):
                predicted[n, c] = P[c, 0] if c < d else moved[0, c]

    return logdet + math.log(product)


@compiled
def backward(
    states: tuple[int, ...],
    steps: Array,
    noise: Array,
    innovations: Array,
    predicted: Array,
    previous: Array,
    state: Array,
    solved: Array,
    diagonal: Array,
    correction: Array,
    by_steps: Array,
) -> None:
    """The smoother, which runs from the last row to the first over what `forward` gave. Σ is the covariance of y.

    Parameters
    ----------
    state
        (d, d + C) holds [N r]. It is taken back in place.
    solved, diagonal
        These receive Σ⁻¹Y, (n, C), and the diagonal of Σ⁻¹.
    correction
        (n, d + C) receives the first row of P[N r], by which this row and the later ones correct the prediction.
    by_steps
        It receives the derivative of −½(log det Σ + tr YᵀΣ⁻¹Y) by `steps`, unless `previous` is empty.
    """
    d = len(states)
    C = innovations.shape[1]
    current = np.empty((d, d + C))  # [N r] with this row taken in, before the step back.
    NA = np.empty((d, d))
    B = np.empty((d, d))
    gain = np.empty(d)
    complement = np.empty(d)  # e₀ − gain, the first column of L = I − gain·e₀ᵀ. The others are the identity's.

    for steps_back in range(len(noise)):
        n = len(noise) - 1 - steps_back
        precision = 1 / (predicted[n, 0] + noise[n])
        for i in range(d):
            gain[i] = predicted[n, i] * precision
            complement[i] = -gain[i]
        complement[0] = noise[n] * precision if noise[n] < np.inf else 1.0

        # Take in this row: N ← LᵀNL + precision·e₀e₀ᵀ, and r ← Lᵀr + precision·residual·e₀.
        inverse_diagonal = precision
        corner = precision
        for c in range(d + C):
            along_complement = 0.0
            along_gain = 0.0
            for i in range(d):
                current[i, c] = state[i, c]
                along_complement += complement[i] * state[i, c]
                along_gain += gain[i] * state[i, c]
            if c < d:
                current[0, c] = along_complement
                inverse_diagonal += along_gain * gain[c]
                corner += along_complement * complement[c]
            else:
                weighted_residual = innovations[n, c - d] * math.sqrt(precision)
                current[0, c] = along_complement + weighted_residual
                solved[n, c - d] = weighted_residual - along_gain
        diagonal[n] = inverse_diagonal
        current[0, 0] = corner
        for i in range(1, d):
            current[i, 0] = current[0, i]

        # Record the correction, and step back in time: r ← Aᵀr, and N ← AᵀNA in two products.
        for c in range(d + C):
            total = 0.0
            for i in range(d):
                total += predicted[n, i] * current[i, c]
                earlier = 0.0
                for k in range(d):
                    earlier += steps[0, k, i, n] * current[k, c]
                state[i, c] = earlier
            correction[n, c] = total
        for i in range(d):
            for j in range(d):
                NA[i, j] = state[j, i]
        for i in range(d):
            for j in range(i + 1):
                total = 0.0
                for k in range(d):
                    total += steps[0, k, i, n] * NA[k, j]
                state[i, j] = state[j, i] = total

        # With B = rrᵀ − N, the derivative by Q is B/2. That by A is r·meanᵀ + BA·covariance, of the previous state.
        if len(previous):
            for i in range(d):
                for j in range(d):
                    total = -current[i, j]
                    by_A = 0.0
                    for c in range(d, d + C):
                        total += current[i, c] * current[j, c]
                        by_A += current[i, c] * previous[n, j, c]
                    B[i, j] = total
                    by_steps[0, i, j, n] = by_A
                    by_steps[1, i, j, n] = 0.5 * total
            for k in range(d):
                for j in range(d):
                    moved = 0.0
                    for m in range(d):
                        moved += steps[0, k, m, n] * previous[n, m, j]
                    for i in range(d):
                        by_steps[0, i, j, n] += B[i, k] * moved


@compiled
def simulate(steps: Array, z: Array, x: Array, curve: Array) -> None:
    """Advance C states `x` (d, C) by x ← Ax + Lz, where LLᵀ = Q, and record their first entries in `curve` (n, C).

    z (n, d, C) holds standard normals, and is overwritten.
    """
    d, C = x.shape
    L = np.empty((d, d))
    for n in range(len(z)):
        # Cholesky's factor of Q, which may be singular. It is zero at a tie, and in a sum of kernels one term's share
        # may be lost in rounding.
        for i in range(d):
            for j in range(i + 1):
                total = steps[1, i, j, n]
                for k in range(j):
                    total -= L[i, k] * L[j, k]
                if i == j:
                    L[i, i] = math.sqrt(total) if total > _ROUNDING * steps[1, i, i, n] else 0.0
                else:
                    L[i, j] = total / L[j, j] if L[j, j] else 0.0

        # The new state replaces z from its last entry up, since each entry needs only the normals before it.
        for i in range(d - 1, -1, -1):
            for c in range(C):
                z[n, i, c] *= L[i, i]
            for k in range(d):
                L_entry = L[i, k] if k < i else 0.0
                A_entry = steps[0, i, k, n]
                for c in range(C):
                    z[n, i, c] += L_entry * z[n, k, c] + A_entry * x[k, c]

        for c in range(C):
            curve[n, c] = z[n, 0, c]
            for i in range(d):
                x[i, c] = z[n, i, c]
