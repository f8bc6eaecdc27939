"""The outcome of inference, as plain arrays: with the problem, all that a posterior consists of."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from bayes_wreg._common import Array


@dataclass(frozen=True)
class Fault:
    """Why some draws cannot be trusted, as a clause; and the unknowns in which that shows, the worst first."""

    reason: str
    unknowns: list[str]


@dataclass(frozen=True, eq=False)
class Learned:
    """B weighted points, each of K hyperparameters. The posterior is the mixture of the Gaussians at them.

    Attributes:
        method: "fixed", "optimize", "quadrature", "lattice", "sampler", "nuts" or "gibbs".
        points: (B, K). Draws are in order, one chain after another.
        weights: (B,), summing to 1.
        centre: (K,) the mode.
        chains: How many chains the points form; 0 if they are not draws.
        log_evidence, evidence_error: The integral over the hyperparameters, and its Monte Carlo error.
        estimate: (K,) under "optimize". It is 0 or infinite at a boundary, where the point is just very near it.
        grid, cdf: (K, F) under quadrature: each value's marginal distribution function.
        orders: (K,) each value's moments exist below this order. See also `orders_for_draws`.
        probes, probe_orders: (P, 2, K) and (P,): for each tail too heavy for a third moment, two points far out in
            it, and the order below which moments exist for whatever grows along it.
        outskirts, outskirt_masses: (R, K) and (R,): points where draws seldom go, and their shares of the mass. They
            are no part of the mixture, but show which of its moments cannot be trusted.
        weighted_sds: (K,) from importance weights that cover the outskirts, or NaN where those do not fix it either.
        coefficient_order: The draws give the coefficients' moments only below this order.
        row_weight: (N,), where rows have unknowns: how far each is trusted. A point then does not fix its Gaussian, so
            each draw also has one of the next two.
        frame, factors: The `Frame` matrix (D, D + 1), and each draw's triangle (B, D + 1, D + 1).
        multipliers, shifts: Beside a random term, the fields of each draw's `Completed` rows: (B, N) under heavy tails,
            and (B, limits) for the limits. Under relative noise both are (B, N).
        population_mean: (B, P, Q) with errors in x: each draw's coefficients of the mean of the true inputs.
        fineness: With errors in an equation's inputs, how often the grid over their true values was refined.
    """

    method: str = "fixed"
    points: Array = field(default_factory=lambda: np.empty((1, 0)))
    weights: Array = field(default_factory=lambda: np.ones(1))
    centre: Array = field(default_factory=lambda: np.empty(0))
    chains: int = 0
    log_evidence: float = np.nan
    evidence_error: float = 0.0
    estimate: Array | None = None
    grid: Array | None = None
    cdf: Array | None = None
    orders: Array | None = None
    probes: Array | None = None
    probe_orders: Array | None = None
    outskirts: Array | None = None
    outskirt_masses: Array | None = None
    weighted_sds: Array | None = None
    frame: Array | None = None
    factors: Array | None = None
    multipliers: Array | None = None
    shifts: Array | None = None
    row_weight: Array | None = None
    population_mean: Array | None = None
    coefficient_order: float = np.inf
    fineness: int = 0

    def with_outskirts(self, points: Array, masses: Array) -> Learned:
        """With these among its `outskirts`."""
        if self.outskirts is not None and self.outskirt_masses is not None:
            points = np.vstack([self.outskirts, points])
            masses = np.r_[self.outskirt_masses, masses]
        return replace(self, outskirts=points, outskirt_masses=masses, weighted_sds=None)

    @property
    def is_single(self) -> bool:
        """Whether the posterior is one Gaussian."""
        return self.method in ("fixed", "optimize")
