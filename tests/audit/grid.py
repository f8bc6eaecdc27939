"""The oracle for one or two coordinates: the trapezoid rule on a dense grid.

The grid is cropped to where the posterior and its moments have mass. Then each axis is doubled until the grid agrees
with every second node of itself.
"""

import numpy as np
from scipy import special

from tests.audit.reference import Reference, mixture_moments, weights_by_quantity
from tests.audit.unknowns import Bounded, logistic_log_density

MOST_COORDINATES = 2
MOST_NODES = 150_000
"""Beyond this, importance sampling is quicker."""
FIRST_STEPS = {1: 2048, 2: 64}
"""On each axis, by the number of axes."""
STEPS_PER_FEATURE = 32
"""With so many, no alias of a sinusoid falls between two nodes unseen."""
STEPS_PER_TURN = 4
"""With fewer, a grid and every second node of it can alias a turning coefficient alike, and agree on a wrong mean."""
FARTHEST = 40.0
"""The reach of an unbounded coordinate, which is at least 8 decades on each side of its prior's median."""
EDGE = 1e-9
"""The share of a range that is left out at each end, where an equation may be undefined."""
NEGLIGIBLE_NATS = 25
NEGLIGIBLE_SHARE = 1e-9
"""Of a variance, at one node."""
MASS_TOLERANCE = 0.01
"""If every second node gives an integral that differs by more, the grid's estimate of its own error is worthless."""


class Grid:
    """An axis runs evenly over a bounded unknown's prior cdf, or over any other unknown's coordinate."""

    def __init__(self, density, box, steps):
        self.density = density
        self.axes = [np.linspace(*ends, count + 1) for ends, count in zip(box, steps, strict=True)]
        self.shape = tuple(len(axis) for axis in self.axes)

        coordinates, log_widths = [], []
        for axis, unknown in zip(self.axes, density.unknowns.values(), strict=True):
            is_bounded = isinstance(unknown, Bounded)
            u = special.logit(axis) if is_bounded else axis
            log_width = -logistic_log_density(u) if is_bounded else np.zeros(len(u))
            log_width[[0, -1]] -= np.log(2)
            coordinates.append(u)
            log_widths.append(log_width)

        nodes = np.array([each.ravel() for each in np.meshgrid(*coordinates, indexing="ij")])
        log_density, self.means, self.variances = density(nodes)
        self.log_mass = log_density.reshape(self.shape) + sum(np.meshgrid(*log_widths, indexing="ij"))
        self.weights = special.softmax(self.log_mass)
        self.moments, self.shares = self.integrate(self.weights.ravel())

    def integrate(self, weights):
        table = weights_by_quantity(weights / weights.sum(), self.means, self.variances, self.density.may_have_pole)
        return mixture_moments(table, self.means, self.variances)

    def errors_along(self, axis):
        """How much each moment changes on leaving out every second node of this axis."""
        weights = self.weights.copy()
        weights.swapaxes(0, axis)[1::2] = 0
        if not abs(2 * weights.sum() - 1) < MASS_TOLERANCE:
            return np.full(self.moments.shape, np.inf)
        return np.abs(self.integrate(weights.ravel())[0] - self.moments)

    def hidden_peaks(self):
        """The log mass, raised at each local maximum by twice as much as a parabola could rise between the nodes."""
        raised = self.log_mass.copy()
        for axis in range(len(self.axes)):
            along = self.log_mass.swapaxes(0, axis)
            falls = along[1:-1] - np.array([along[:-2], along[2:]])
            is_maximum = ((falls >= 0) & np.isfinite(falls)).all(axis=0)
            raised.swapaxes(0, axis)[1:-1] += np.where(is_maximum, falls.sum(axis=0) / 4, 0)
        return raised

    def box_that_matters(self, is_wanted):
        matters = self.hidden_peaks() > self.log_mass.max() - NEGLIGIBLE_NATS
        matters |= (self.shares[is_wanted[1]] > NEGLIGIBLE_SHARE).any(axis=0).reshape(self.shape)

        where = np.argwhere(matters)
        first = np.maximum(where.min(axis=0) - 2, 0)
        last = np.minimum(where.max(axis=0) + 2, np.array(self.shape) - 1)
        return np.array([axis[[start, end]] for axis, start, end in zip(self.axes, first, last, strict=True)])


def first_steps(density):
    turns = density.problem.mean.turns
    return np.array(
        [
            max(FIRST_STEPS[density.size], STEPS_PER_FEATURE * unknown.features, STEPS_PER_TURN * turns.get(name, 0))
            for name, unknown in density.unknowns.items()
        ]
    )


def suits(density):
    return 0 < density.size == len(density.unknowns) <= MOST_COORDINATES and first_steps(density).prod() <= MOST_NODES


def references(density, is_wanted, fine):
    """Ever better references for the moments that `is_wanted` (2, M) marks. `fine` starts from a denser grid."""
    unknowns = density.unknowns.values()
    box = np.array([(EDGE, 1 - EDGE) if isinstance(each, Bounded) else (-FARTHEST, FARTHEST) for each in unknowns])
    steps = first_steps(density) * (3 if fine else 1)

    while True:
        grid = Grid(density, box, steps)
        cropped = grid.box_that_matters(is_wanted)
        if (np.ptp(cropped, axis=1) > np.ptp(box, axis=1) / 2).all():
            break
        box = cropped

    while True:
        errors = np.array([grid.errors_along(axis) for axis in range(density.size)])
        yield Reference(grid.moments, errors.sum(axis=0))

        worst = np.where(is_wanted, errors / grid.moments[1], 0).max(axis=(1, 2))
        steps = np.where(worst < worst.max() / 4, steps, 2 * steps)
        if steps.prod() > MOST_NODES:
            return
        grid = Grid(density, box, steps)
