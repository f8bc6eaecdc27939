"""What an oracle gives: means and sds from weighted points, each with its own error."""

from dataclasses import dataclass

import numpy as np

NEGLIGIBLE_MASS = np.exp(-16)
"""Where an equation's column vanishes, its flat coefficient is unbounded. By docs/reference/equations.md, such a pole
does not count if it is 16 nats below the peak. So the moments of those coefficients leave out this much of their
farthest mass."""


class UnresolvedError(Exception):
    """The oracle does not agree with itself closely enough to judge a fit."""


@dataclass(frozen=True)
class Reference:
    moments: np.ndarray
    """(2, M): the means, and the sds."""
    errors: np.ndarray
    """(2, M): how far off each of those may be."""


def weights_by_quantity(weights, means, variances, may_have_pole):
    """(M, points): for each quantity, the weights of the points that count toward its moments."""
    table = np.tile(weights, (len(means), 1))
    for index in np.flatnonzero(may_have_pole):
        squares = (means[index] - means[index, weights.argmax()]) ** 2 + variances[index]
        farthest_first = np.argsort(-squares)
        table[index, farthest_first[np.cumsum(weights[farthest_first]) < NEGLIGIBLE_MASS]] = 0
    return table


def mixture_moments(weights, means, variances):
    """The means and sds (2, M) of a mixture, and each point's share (M, points) of each variance."""
    mean = (weights * means).sum(axis=1)
    squares = weights * ((means - mean[:, None]) ** 2 + variances)
    variance = squares.sum(axis=1)
    return np.array([mean, np.sqrt(variance)]), squares / variance[:, None]
