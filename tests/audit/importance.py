"""The oracle for many coordinates: adaptive importance sampling on Sobol's points.

The proposal has three components, and each round fits them afresh to the points so far.

- One follows the posterior, tilted toward the far points that hold its variances.
- One follows a flattened posterior, in which rival modes and faint, far mass are not rare.
- One covers the prior, which bounds the weights wherever the other two have missed something.

The errors are those of independent points, which Sobol's points better.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from tests.audit.reference import Reference, mixture_moments, weights_by_quantity
from tests.audit.unknowns import logistic_log_density

PILOT_POINTS = 2**12
MOST_PILOT_ROUNDS = 30
FIRST_POINTS, MOST_POINTS = 2**14, 2**17
"""Of a round that counts. Each has twice as many as the last, up to the most."""
ROUNDS = 5
FINE_FACTOR = 4
"""A finer run has so many times the points, in the pilot too."""

SHARES = np.array([12, 3, 1]) / 16
"""Of the points: for the posterior, the flattened posterior and the prior."""
FLATTENING = 0.4
"""The power of the likelihood in the flattened posterior. It brings a mode that is 15 nats down to 6 nats down."""
LEAST_EFFECTIVE_SHARE = 0.05
"""Weights are tempered until this share of the pilot's points counts, so that the proposal narrows by safe steps."""
LEAST_EFFECTIVE_POINTS = 500
"""With fewer, the estimate of an error is itself unreliable."""

FITTED_POINTS = 4096
"""So many points are resampled to fit a component."""
CLUSTERS = 5
EM_STEPS = 6
DOF = 8
"""Of each cluster's Student-t."""
TAIL_LEVELS = np.array([0.002, 0.01, 0.03])
KNOTS, KNOTS_PER_FEATURE = 12, 6


def effective_size(weights):
    return weights.sum() ** 2 / (weights @ weights)


def tempered(log_weights, least_size):
    """The weights, to the highest power up to 1 that leaves them an effective size of `least_size`."""
    log_weights = log_weights - log_weights.max()
    power = 1.0
    while effective_size(weights := np.exp(power * log_weights)) < least_size and power > 1e-30:
        power *= 0.7
    return weights / weights.sum()


class NormalScores:
    """A piecewise linear map of one coordinate that makes a sample of it about standard normal.

    It takes out skewness, and closes the gaps between the teeth of a comb.
    """

    def __init__(self, sample, features):
        count = max(KNOTS, KNOTS_PER_FEATURE * features)
        levels = np.unique(np.r_[TAIL_LEVELS, np.arange(1, count) / count, 1 - TAIL_LEVELS].round(6))
        knots, distinct = np.unique(np.quantile(sample, levels), return_index=True)
        scores = special.ndtri(levels[distinct])

        # Beyond the knots, each tail keeps the slope of its last two segments.
        reach = 1e6
        lower = knots[0] - reach * (knots[2] - knots[0]) / (scores[2] - scores[0])
        upper = knots[-1] + reach * (knots[-1] - knots[-3]) / (scores[-1] - scores[-3])
        self.knots = np.r_[lower, knots, upper]
        self.scores = np.r_[scores[0] - reach, scores, scores[-1] + reach]
        self.log_slopes = np.log(np.diff(self.scores) / np.diff(self.knots))

    def forward(self, u):
        """The scores, and the log of their derivative."""
        segment = np.searchsorted(self.knots[1:-1], u)
        return np.interp(u, self.knots, self.scores), self.log_slopes[segment]

    def backward(self, scores):
        return np.interp(scores, self.scores, self.knots)


class Fitted:
    """A mixture of Student-t's in the normal scores of the coordinates, fitted to weighted points by a few EM steps."""

    def __init__(self, u, weights, features, rng):
        positions = (rng.random() + np.arange(FITTED_POINTS)) / FITTED_POINTS
        sample = u[:, np.searchsorted(np.cumsum(weights), positions).clip(max=len(weights) - 1)]
        self.maps = [NormalScores(row, count) for row, count in zip(sample, features, strict=True)]
        scores = self.scores(sample)[0]

        # A cluster's covariance needs about 20 points for each coordinate.
        size = min(effective_size(weights), FITTED_POINTS)
        count = int(np.clip(size / (20 * len(u)), 1, CLUSTERS))
        seeds = scores[:, rng.choice(FITTED_POINTS, count, replace=False)]
        memberships = special.softmax(seeds.T @ scores - (seeds**2).sum(axis=0)[:, None] / 2, axis=0)
        for _ in range(EM_STEPS):
            self.fit_clusters(scores, memberships, size)
            memberships = special.softmax(self.cluster_log_densities(scores), axis=0)

    def scores(self, u):
        scores, log_slopes = zip(*(each.forward(row) for each, row in zip(self.maps, u, strict=True)), strict=True)
        return np.array(scores), sum(log_slopes)

    def fit_clusters(self, scores, memberships, size):
        """Each covariance is shrunk toward the identity by a point's worth, and toward its diagonal by a few more."""
        dimensions = len(scores)
        memberships = memberships + 1e-9
        self.shares = memberships.sum(axis=1) / memberships.sum()
        self.centres, self.roots = [], []
        for membership, points in zip(memberships, size * self.shares, strict=True):
            weights = membership / membership.sum()
            centre = scores @ weights
            deviations = scores - centre[:, None]
            covariance = (deviations * weights) @ deviations.T
            total = points * covariance + dimensions * np.diag(covariance.diagonal()) + np.eye(dimensions)
            self.centres.append(centre)
            self.roots.append(np.linalg.cholesky(total / (points + dimensions + 1)))

    def cluster_log_densities(self, scores):
        dimensions = len(scores)
        constant = special.gammaln((DOF + dimensions) / 2) - special.gammaln(DOF / 2)
        constant -= dimensions / 2 * np.log(DOF * np.pi)

        table = []
        for share, centre, root in zip(self.shares, self.centres, self.roots, strict=True):
            white = np.linalg.inv(root) @ (scores - centre[:, None])
            log_kernel = -(DOF + dimensions) / 2 * np.log1p(np.einsum("kb,kb->b", white, white) / DOF)
            table.append(np.log(share) - np.log(root.diagonal()).sum() + constant + log_kernel)
        return np.array(table)

    def log_density(self, u):
        scores, log_slope = self.scores(u)
        return log_sum(self.cluster_log_densities(scores)) + log_slope

    def draw(self, uniforms, rng):
        count = uniforms.shape[1]
        scores = special.ndtri(uniforms) * np.sqrt(DOF / rng.chisquare(DOF, count))
        clusters = rng.choice(len(self.shares), count, p=self.shares)
        for index, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            scores[:, clusters == index] = centre[:, None] + root @ scores[:, clusters == index]
        return np.array([each.backward(row) for each, row in zip(self.maps, scores, strict=True)])


class Cover:
    """The standard logistic distribution of every coordinate, which covers its prior."""

    def log_density(self, u):
        return logistic_log_density(u).sum(axis=0)

    def draw(self, uniforms, rng):
        return special.logit(uniforms)


def log_sum(table):
    largest = table.max(axis=0)
    return largest + np.log(np.exp(table - largest).sum(axis=0))


@dataclass(frozen=True)
class Points:
    u: np.ndarray
    log_weights: np.ndarray
    flattened_log_weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def __add__(self, other):
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Points(*(np.concatenate(pair, axis=-1) for pair in pairs))

    @property
    def weights(self):
        return special.softmax(self.log_weights)


class Sampler:
    def __init__(self, density, is_wanted, rng):
        self.density, self.is_wanted, self.rng = density, is_wanted, rng
        self.components = [Cover()] * len(SHARES)
        self.features = [unknown.features for unknown in density.unknowns.values()]
        self.features += [1] * (density.size - len(self.features))

    def draw(self, count):
        uniforms = stats.qmc.Sobol(self.density.size, rng=self.rng).random(count).T.clip(1e-12)
        blocks = np.split(uniforms, (count * np.cumsum(SHARES[:-1])).astype(int), axis=1)
        u = np.hstack([each.draw(block, self.rng) for each, block in zip(self.components, blocks, strict=True)])

        log_densities = np.array([each.log_density(u) for each in self.components])
        log_proposal = log_sum(log_densities + np.log(SHARES)[:, None])
        log_posterior, means, variances = self.density(u)
        log_flattened = FLATTENING * log_posterior + (1 - FLATTENING) * log_densities[-1]
        return Points(u, log_posterior - log_proposal, log_flattened - log_proposal, means, variances)

    def adapt(self, points, least_size):
        """The best proposal for a variance has each point in proportion to its share of that variance."""
        weights = tempered(points.log_weights, least_size)
        table = weights_by_quantity(weights, points.means, points.variances, self.density.may_have_pole)
        shares = mixture_moments(table, points.means, points.variances)[1][self.is_wanted[1]]
        tilted = weights + np.nan_to_num(shares).sum(axis=0) / max(len(shares), 1)

        for index, log_weights in enumerate([np.log(tilted), points.flattened_log_weights]):
            self.components[index] = Fitted(points.u, tempered(log_weights, least_size), self.features, self.rng)

    def reference(self, points):
        weights = points.weights
        table = weights_by_quantity(weights, points.means, points.variances, self.density.may_have_pole)
        moments, shares = mixture_moments(table, points.means, points.variances)

        mean_errors = np.linalg.norm(table * (points.means - moments[0][:, None]), axis=1)
        sd_errors = moments[1] / 2 * np.linalg.norm(shares - table, axis=1)
        is_reliable = effective_size(weights) >= LEAST_EFFECTIVE_POINTS
        return Reference(moments, np.where(is_reliable, [mean_errors, sd_errors], np.inf))


def references(density, is_wanted, fine, seed):
    """Ever better references for the moments that `is_wanted` (2, M) marks. A `fine` run has more, and new, points."""
    factor = FINE_FACTOR if fine else 1
    sampler = Sampler(density, is_wanted, np.random.default_rng([seed, factor]))
    pilot_points = factor * PILOT_POINTS
    least_size = LEAST_EFFECTIVE_SHARE * pilot_points

    # The pilot ends once two rounds have needed no tempering.
    latest = sampler.draw(FINE_FACTOR * pilot_points)
    recent, good_rounds = latest, 0
    for _ in range(MOST_PILOT_ROUNDS):
        sampler.adapt(recent, least_size)
        previous, latest = latest, sampler.draw(pilot_points)
        good_rounds += effective_size(latest.weights) > least_size
        recent = previous + latest if good_rounds != 1 else latest
        if good_rounds == 2:
            break

    # The last two rounds count. Any far mass that an earlier one met has since been adapted to.
    for index in range(ROUNDS):
        sampler.adapt(recent, least_size)
        previous, latest = latest, sampler.draw(factor * min(FIRST_POINTS * 2**index, MOST_POINTS))
        recent = previous + latest
        yield sampler.reference(recent)
