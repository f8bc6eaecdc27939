"""The posterior of each model in `test_feature_pairs.py`, by importance sampling. It shares no code with the package.

Every unknown is a coordinate, the coefficients and the groups' effects too, so the density is just the priors times
the likelihood. Only the true values of x, and a kernel's curve beside Gaussian rows, are integrated out. The points are
Sobol's, which gives means and sds to a few thousandths of an sd.

Throughout, `values` holds each unknown by name as (points, entries), and a value that all points share has one point.
"""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from scipy import linalg, optimize, special, stats

POINTS = 2**13
PILOT_POINTS = 2**10
PROPOSAL = stats.t(6)
"""Of each coordinate. Its tails are heavier than any posterior's here, also with a row left out."""

POSITIVE = {"prior_precision", "scale", "extra_sd", "input_scatter.x"}
"""The unknowns whose coordinate is their logarithm."""
CURVE_COORDINATES = 5
"""The leading eigenvectors that stand for a kernel's curve where it cannot be integrated out."""


@cache
def standard_points(count, dimensions):
    """Points of the proposal before it is moved and scaled, and their log densities."""
    points = PROPOSAL.ppf(stats.qmc.Sobol(dimensions, seed=0).random(count))
    return points, PROPOSAL.logpdf(points).sum(axis=1)


def normal_logpdf(residuals, covariance):
    """For residuals (points, N), and a covariance (points, N, N)."""
    root = np.linalg.cholesky(covariance)
    if len(root) == 1:
        white = linalg.solve_triangular(root[0], residuals.T, lower=True).T
    else:
        white = np.linalg.solve(root, residuals[..., None])[..., 0]
    log_determinant = 2 * np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1)
    return -((white**2).sum(axis=1) + log_determinant + white.shape[1] * np.log(2 * np.pi)) / 2


def maximum(log_density, start):
    """The result of BFGS on a function of (points, coordinates), whose gradient takes one call."""
    step = 1e-5
    offsets = step * np.vstack([np.zeros(len(start)), np.eye(len(start)), -np.eye(len(start))])

    def cost_and_gradient(point):
        cost = -log_density(point + offsets)
        above, below = np.split(cost[1:], 2)
        return cost[0], (above - below) / (2 * step)

    return optimize.minimize(cost_and_gradient, start, jac=True, method="BFGS")


@dataclass(frozen=True)
class Regression:
    """y = (w₀ +) w x, or w (x − x0) if "x0" is learned; plus any groups' effects, a kernel's curve, and noise."""

    x: np.ndarray
    y: np.ndarray
    group: np.ndarray
    """0 or 1 for each row."""
    stated_covariance: np.ndarray
    prior_covariance: np.ndarray
    """Of w, which has an intercept if this is 2×2. A learned "prior_precision" divides it."""
    priors: dict = field(default_factory=dict)
    """A SciPy distribution for each learned value."""
    fixed: dict = field(default_factory=dict)
    noise_by_group: bool = False
    kernel: object = None
    """A function of the distances between inputs."""
    group_sd: float = 0.0
    dof: float | None = None
    input_sd: float = 0.0
    below: np.ndarray | bool = False

    def twice(self):
        """With each row measured again, independently."""
        rows = {name: np.tile(getattr(self, name), 2) for name in ("x", "y", "group")}
        below = np.tile(self.below, 2) if np.any(self.below) else False
        return replace(self, **rows, below=below, stated_covariance=np.kron(np.eye(2), self.stated_covariance))

    @property
    def learned_sizes(self):
        per_group = ("scale", "extra_sd") if self.noise_by_group else ()
        return {name: 2 if name in per_group else 1 for name in self.priors}

    @property
    def sizes(self):
        """The number of entries in each unknown."""
        sizes = {"w": len(self.prior_covariance), **self.learned_sizes}
        if self.group_sd:
            sizes["effects"] = 2
        if self.input_sd:
            sizes["input_mean"] = 1
        if self.has_explicit_curve:
            sizes["curve"] = CURVE_COORDINATES
        return sizes

    @property
    def has_explicit_curve(self):
        return bool(self.kernel) and (self.dof is not None or np.any(self.below))

    @cached_property
    def curve_basis(self):
        """(rows, coordinates): it takes standard normal coordinates to the kernel's curve at the rows."""
        variances, vectors = np.linalg.eigh(self.kernel_covariance(self.x))
        assert variances[:-CURVE_COORDINATES].sum() < 1e-3 * variances.sum()
        return vectors[:, -CURVE_COORDINATES:] * np.sqrt(variances[-CURVE_COORDINATES:])

    def values_at(self, coordinates, sizes):
        blocks = np.split(coordinates, np.cumsum(list(sizes.values()))[:-1], axis=1)
        values = {name: np.exp(block) if name in POSITIVE else block for name, block in zip(sizes, blocks, strict=True)}
        if {"w", "x0"} <= values.keys():
            # The coordinate is the product w x0, which is nearly normal where x0 has the long tail of a ratio.
            values["x0"] = values["x0"] / values["w"]
        return self.fixed | values

    def design(self, values, x):
        """(points, rows, coefficients)."""
        slope_column = (x - values.get("x0", np.zeros((1, 1))))[..., None]
        if len(self.prior_covariance) == 1:
            return slope_column
        return np.concatenate([np.ones_like(slope_column), slope_column], axis=2)

    def linear_part(self, values, x, group):
        """(points, rows)."""
        line = (self.design(values, x) * values["w"][:, None]).sum(axis=2)
        return line + values["effects"][:, group] if self.group_sd else line

    def noise_factors(self, values, x, group):
        """The factor on each row's stated sd, and its extra sd: (points, rows) each."""
        entry = group if self.noise_by_group else np.zeros_like(group)
        scale = values["scale"][:, entry] if "scale" in values else np.ones((1, len(x)))
        extra_sd = values["extra_sd"][:, entry] if "extra_sd" in values else np.zeros((1, len(x)))
        return scale * np.exp(values.get("scale_slope", 0.0) * x), extra_sd

    def noise_sd(self, values, x, group, stated_sd):
        factor, extra_sd = self.noise_factors(values, x, group)
        return np.hypot(factor * stated_sd, extra_sd)

    def noise_covariance(self, values):
        factor, extra_sd = self.noise_factors(values, self.x, self.group)
        scaled = factor[:, :, None] * self.stated_covariance * factor[:, None]
        return scaled + extra_sd[:, None] ** 2 * np.eye(len(self.x))

    def kernel_covariance(self, x):
        """Between the kernel's curve at `x` and at the rows."""
        return self.kernel(x[:, None] - self.x) if self.kernel else np.zeros((len(x), len(self.x)))

    def residual_covariance(self, values):
        return self.noise_covariance(values) + self.kernel_covariance(self.x)

    def coefficient_covariance(self, values):
        return self.prior_covariance / values.get("prior_precision", np.ones((1, 1)))[..., None]

    def marginal_covariance(self, values):
        """Of y, given the learned values alone. It holds for Gaussian noise and exact rows."""
        X = self.design(values, self.x)
        from_groups = self.group_sd**2 * (self.group[:, None] == self.group)
        from_coefficients = X @ self.coefficient_covariance(values) @ X.transpose(0, 2, 1)
        return from_coefficients + from_groups + self.residual_covariance(values)

    @property
    def stated_sd(self):
        return np.sqrt(self.stated_covariance.diagonal())

    @property
    def has_independent_rows(self):
        return (self.has_explicit_curve or not self.kernel) and np.count_nonzero(self.stated_covariance) == len(self.x)

    @property
    def unit_noise(self):
        return stats.norm() if self.dof is None else stats.t(self.dof)

    def standardised_residuals(self, values):
        """Of each row given the unknowns and the other rows, and the sds that they were divided by."""
        residuals = self.y - self.linear_part(values, self.x, self.group)
        if not self.has_independent_rows:
            precision = np.linalg.inv(self.residual_covariance(values))
            sd = precision.diagonal(axis1=1, axis2=2) ** -0.5
            return (precision @ residuals[..., None])[..., 0] * sd, sd

        sd = self.noise_sd(values, self.x, self.group, self.stated_sd)
        if self.has_explicit_curve:
            residuals = residuals - values["curve"] @ self.curve_basis.T
        if self.input_sd:
            shift, added_sd = self.from_true_inputs(values)
            residuals = residuals + shift
            sd = np.hypot(sd, added_sd)
        return residuals / sd, sd

    def from_true_inputs(self, values):
        """The mean and sd of what errors in x add to the residuals.

        Given its measurement, a true x is normal, and nearer to the population's mean.
        """
        reliability = 1 / (1 + (self.input_sd / values["input_scatter.x"]) ** 2)
        slope = values["w"][:, -1:]
        return slope * (1 - reliability) * (self.x - values["input_mean"]), slope * self.input_sd * np.sqrt(reliability)

    def convolved_log_likelihoods(self, values):
        """For Student-t noise beside errors in x, by Gauss-Hermite quadrature over each true x."""
        shift, added_sd = self.from_true_inputs(values)
        residuals = self.y - self.linear_part(values, self.x, self.group) + shift
        sd = self.noise_sd(values, self.x, self.group, self.stated_sd)
        nodes, weights = special.roots_hermitenorm(9)
        log_densities = self.unit_noise.logpdf((residuals + nodes[:, None, None] * added_sd) / sd) - np.log(sd)
        return special.logsumexp(log_densities, axis=0, b=weights[:, None, None] / weights.sum())

    def row_log_likelihoods(self, values):
        """Of each row given the unknowns and the other rows. A limit counts by its probability."""
        if self.input_sd and self.dof is not None:
            return self.convolved_log_likelihoods(values)
        residuals, sd = self.standardised_residuals(values)
        noise = self.unit_noise
        log_likelihoods = noise.logpdf(residuals) - np.log(sd)
        if np.any(self.below):
            log_likelihoods[:, self.below] = noise.logcdf(residuals[:, self.below])
        return log_likelihoods

    def log_likelihood(self, values):
        if self.has_independent_rows:
            return self.row_log_likelihoods(values).sum(axis=1)
        return normal_logpdf(self.y - self.linear_part(values, self.x, self.group), self.residual_covariance(values))

    def log_hyperprior(self, values):
        return sum(prior.logpdf(values[name]).sum(axis=1) for name, prior in self.priors.items())

    def log_jacobian(self, values):
        return sum(np.log(values[name]).sum(axis=1) for name in POSITIVE & self.priors.keys())

    def log_joint(self, coordinates):
        values = self.values_at(coordinates, self.sizes)
        total = self.log_hyperprior(values) + self.log_jacobian(values) + self.log_likelihood(values)
        total += normal_logpdf(values["w"], self.coefficient_covariance(values))

        if "x0" in values:
            total -= np.log(np.abs(values["w"][:, 0]))  # The Jacobian of the product w x0.
        if self.has_explicit_curve:
            total += stats.norm.logpdf(values["curve"]).sum(axis=1)
        if self.group_sd:
            total += stats.norm.logpdf(values["effects"], scale=self.group_sd).sum(axis=1)
        if self.input_sd:
            measured_scatter = np.hypot(values["input_scatter.x"], self.input_sd)
            total += stats.norm.logpdf(self.x, values["input_mean"], measured_scatter).sum(axis=1)
        return total

    def marginal_mode(self, on_log_scale):
        """The most probable learned values, with w and the effects integrated out."""
        if not self.priors:
            return self.fixed

        def log_density(coordinates):
            values = self.values_at(coordinates, self.learned_sizes)
            log_prior = self.log_hyperprior(values) + (self.log_jacobian(values) if on_log_scale else 0)
            return log_prior + normal_logpdf(np.tile(self.y, (len(coordinates), 1)), self.marginal_covariance(values))

        start = np.zeros(sum(self.learned_sizes.values()))
        return self.values_at(maximum(log_density, start).x[None], self.learned_sizes)

    def optimised(self):
        """With the learned values fixed at their mode, on the scale on which their priors are stated."""
        return replace(self, priors={}, fixed=self.marginal_mode(on_log_scale=False))


def linearised_equation(regression):
    """The estimates and sds of w, `scale` and x0 under "optimize", for independent rows of w (x − x0).

    The equation is the line −w x0 + w x, whose tangent at the best fit has the columns x − x0 and −w. A flat x0 is a
    flat intercept, so the tangent has the marginal likelihood of the line, up to a constant.
    """
    flat_variance = 1e6
    line_prior = np.diag([flat_variance, regression.prior_covariance.item()])
    line = replace(regression, prior_covariance=line_prior, priors={"scale": regression.priors["scale"]}).optimised()

    X = line.design(line.fixed, line.x)[0]
    weighted_X = X / line.noise_sd(line.fixed, line.x, line.group, line.stated_sd).T ** 2
    covariance = np.linalg.inv(X.T @ weighted_X + np.linalg.inv(line_prior))
    intercept, slope = covariance @ weighted_X.T @ line.y

    x0_gradient = np.array([-1 / slope, intercept / slope**2])
    estimates = {"w": slope, "scale": line.fixed["scale"].item(), "x0": -intercept / slope}
    sds = {"w": np.sqrt(covariance[1, 1]), "scale": np.nan, "x0": np.sqrt(x0_gradient @ covariance @ x0_gradient)}
    return estimates, sds


class Oracle:
    """Weighted points of a regression's posterior, and the answer that they give to each question."""

    def __init__(self, regression):
        self.regression = regression
        dimensions = sum(regression.sizes.values())

        laplace = maximum(regression.log_joint, np.full(dimensions, 0.1))
        centre = laplace.x
        covariance = laplace.hess_inv

        for count in (PILOT_POINTS, PILOT_POINTS, POINTS):
            root = np.linalg.cholesky(covariance)
            standard, log_proposal = standard_points(count, dimensions)
            coordinates = centre + standard @ root.T
            log_weights = regression.log_joint(coordinates) - log_proposal + np.log(root.diagonal()).sum()

            self.weights = special.softmax(log_weights)
            centre = self.weights @ coordinates
            covariance = np.atleast_2d(np.cov(coordinates.T, aweights=self.weights))

        assert 1 / (self.weights @ self.weights) > POINTS / 3, "the oracle's own proposal is poor"
        self.values = regression.values_at(coordinates, regression.sizes)
        self.log_evidence = special.logsumexp(log_weights) - np.log(POINTS)

    def moments(self, name):
        """The mean, sd and kurtosis of each entry of an unknown."""
        mean = self.weights @ self.values[name]
        squares = (self.values[name] - mean) ** 2
        variance = self.weights @ squares
        return mean, np.sqrt(variance), self.weights @ squares**2 / variance**2

    def curve(self, x, group):
        """At each point, the mean and variance of the curve at `x`. Only a kernel leaves any variance."""
        regression = self.regression
        mean = regression.linear_part(self.values, x, group)
        if not regression.kernel:
            return mean, 0.0

        cross = regression.kernel_covariance(x)
        gain = cross @ np.linalg.inv(regression.residual_covariance(self.values))
        residuals = regression.y - regression.linear_part(self.values, regression.x, regression.group)
        return mean + (gain @ residuals[..., None])[..., 0], regression.kernel(0) - (gain * cross).sum(axis=2)

    def curve_moments(self, x, group):
        return self.mixture_moments(*self.curve(x, group))

    def mixture_moments(self, means, variances):
        mean = self.weights @ means
        return mean, np.sqrt(self.weights @ (variances + (means - mean) ** 2))

    def measurements(self, x, group, stated_sd):
        """At each point, the centre and the scale of the unit noise for new measurements."""
        mean, variance = self.curve(x, group)
        return mean, np.sqrt(variance + self.regression.noise_sd(self.values, x, group, stated_sd) ** 2)

    def measurement_moments(self, x, group, stated_sd):
        centre, scale = self.measurements(x, group, stated_sd)
        return self.mixture_moments(centre, scale**2 * self.regression.unit_noise.var())

    def measurement_cdf(self, y, x, group, stated_sd):
        centre, scale = self.measurements(x, group, stated_sd)
        return self.weights @ self.regression.unit_noise.cdf((y - centre) / scale)

    def inverse_moments(self, reading, bounds, stated_sd):
        """The mean and sd of the x behind a reading in group 0, on a grid whose step is below that sd."""
        x = np.linspace(*bounds, 111)
        centre, scale = self.measurements(x, np.zeros(len(x), int), stated_sd)
        density = self.weights @ (self.regression.unit_noise.pdf((reading - centre) / scale) / scale)
        mean = np.average(x, weights=density)
        return mean, np.sqrt(np.average((x - mean) ** 2, weights=density))

    @cached_property
    def _weights_without_each_row(self):
        """(points, rows), which sum to 1 / p(row | the other rows)."""
        return self.weights[:, None] * np.exp(-self.regression.row_log_likelihoods(self.values))

    def loo(self):
        return -np.log(self._weights_without_each_row.sum(axis=0))

    def loo_scores(self):
        """The normal score of each row given the others."""
        residuals, _ = self.regression.standardised_residuals(self.values)
        cdfs = self.regression.unit_noise.cdf(residuals)
        return special.ndtri(np.average(cdfs, axis=0, weights=self._weights_without_each_row))

    def leverage(self):
        """The residuals are the noise's covariance times the inverse of y's, times y."""
        regression = self.regression
        precision = np.linalg.inv(regression.marginal_covariance(self.values))
        leverages = 1 - (regression.noise_covariance(self.values) * precision).sum(axis=2)
        return (self.weights[:, None] * leverages).sum(axis=0)

    def squared_score_moments(self):
        """The posterior mean and variance of Σz², for the rows' normal scores. A limit's is drawn from below it."""
        residuals, _ = self.regression.standardised_residuals(self.values)
        cdfs = self.regression.unit_noise.cdf(residuals)
        shares = stats.qmc.Sobol(cdfs.shape[1], seed=1).random(POINTS)
        shares = np.random.default_rng(0).permutation(shares)
        totals = (special.ndtri(np.where(self.regression.below, shares * cdfs, cdfs)) ** 2).sum(axis=1)
        mean = self.weights @ totals
        return mean, self.weights @ (totals - mean) ** 2

    def chi2(self):
        regression = self.regression
        covariance = regression.marginal_covariance(regression.marginal_mode(on_log_scale=True))[0]
        return regression.y @ np.linalg.solve(covariance, regression.y)
