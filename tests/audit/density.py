"""The posterior density of a `Regression`, in plain NumPy. It shares no code with the package.

Given a few unknowns, y is normal with a mean offset + Xw and a covariance C, so the coefficients w, the groups' effects
and a kernel's curve integrate out exactly. Those unknowns are the coordinates:

- the learned values;
- with errors in x, the slope;
- under Student-t noise, a multiplier on each row's precision;
- for each limit, how far beyond it the measurement lies, as in the simulator of Geweke, Hajivassiliou and Keane.

The last axis of every array runs over the points.
"""

from numbers import Real

import numpy as np
from scipy import special

from tests.audit.regression import CORRELATION, PREDICTIONS, SCATTER, column_of, grouping_of
from tests.audit.unknowns import Slope, logistic_log_density, multiplier_log_prior, multiplier_width, unknown_under

KERNELS = {
    "Matern12": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 / 3 * r**2) * np.exp(-(5**0.5) * r),
    "RBF": lambda r: np.exp(-(r**2) / 2),
}
"""The correlation at a distance of r lengthscales."""

CURVES = [f"curve {index}" for index in range(PREDICTIONS)]
CHUNK = 1024
"""So many points' covariance matrices fit in the processor's cache."""
LOST_IN_ROUNDING = 1e-12
"""A row with less than this share of its variance left has under four digits. Such a point is given no mass."""
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


class Density:
    """Called on coordinates (K, points), it gives the log density, and the mean and variance of each of `names`."""

    def __init__(self, problem, settings, ignores_faint_poles=True):
        self.problem = problem
        self.n_rows = len(problem.y)
        self.has_heavy_tails = "dof" in settings
        self.has_input_errors = problem.input_sd is not None

        # The measured rows come first, so that they identify the flat coefficients before any limit needs them.
        order = np.argsort(problem.side != 0, kind="stable")
        self.y, self.side = problem.y[order], problem.side[order]
        self.stated_sd = np.ones(self.n_rows) if problem.stated_sd is None else problem.stated_sd[order]
        self.input_sd = problem.input_sd[order] if self.has_input_errors else None
        with_predictions = np.r_[order, self.n_rows + np.arange(PREDICTIONS)]
        self.inputs = {name: column[with_predictions] for name, column in problem.inputs.items()}

        self.fixed = {name: setting for name, setting in settings.items() if isinstance(setting, Real)}
        self.unknowns = {
            name: unknown_under(prior, problem.mean.features.get(name, 1))
            for name, prior in settings.items()
            if name not in self.fixed
        }
        self.coefficients = list(problem.mean.coefficients)
        if self.has_input_errors:
            self.coefficients.remove("x")
            self.unknowns["x"] = Slope(self.y.std() / problem.x.std(), problem.prior_sd.get("x"))

        self.n_multipliers = self.n_rows if self.has_heavy_tails else 0
        self.n_limits = np.count_nonzero(self.side)
        self.size = len(self.unknowns) + self.n_multipliers + self.n_limits
        self.names = [*self.coefficients, *CURVES, *self.unknowns]

        self.has_jeffreys_prior = bool(problem.mean.parameters) and not problem.prior_sd
        is_linear = np.array([name not in self.unknowns for name in self.names])
        self.may_have_pole = is_linear & (self.has_jeffreys_prior and ignores_faint_poles)

    def __call__(self, u):
        own, log_multipliers, depths = np.split(u, np.cumsum([len(self.unknowns), self.n_multipliers]))
        learned = {name: unknown.value(row) for (name, unknown), row in zip(self.unknowns.items(), own, strict=True)}
        values = {name: np.full(u.shape[1], number) for name, number in self.fixed.items()} | learned

        log_prior = sum(unknown.log_prior(row) for unknown, row in zip(self.unknowns.values(), own, strict=True))
        log_prior = log_prior + logistic_log_density(depths).sum(axis=0)
        if "dof" in learned:
            width = multiplier_width(learned["dof"])
            log_multipliers = width * log_multipliers
            log_prior += self.n_rows * np.log(width)
        if self.has_heavy_tails:
            log_prior += multiplier_log_prior(log_multipliers, values["dof"]).sum(axis=0)

        chunks = []
        for start in range(0, u.shape[1], CHUNK):
            part = slice(start, start + CHUNK)
            chunk_values = {name: value[part] for name, value in values.items()}
            chunks.append(self.given(chunk_values, np.exp(log_multipliers[:, part]), depths[:, part]))
        log_likelihood, means, variances = (np.concatenate(each, axis=-1) for each in zip(*chunks, strict=True))

        log_density = log_prior + log_likelihood
        means = np.vstack([means, *learned.values()])
        variances = np.vstack([variances, np.zeros_like(own)])
        is_known = np.isfinite(log_density + (means**2 + variances).sum(axis=0))
        return np.where(is_known, log_density, -np.inf), np.where(is_known, means, 0), np.where(is_known, variances, 0)

    def given(self, values, multipliers, depths):
        """The log marginal likelihood, and the means and variances of the coefficients and the predictions."""
        n_points = depths.shape[1]
        rows = np.arange(self.n_rows)
        X = self.columns(values, n_points)
        offset = np.zeros((len(X), n_points))
        C = np.zeros((len(X), len(X), n_points))
        log_factor = self.log_jeffreys(X[rows]) if self.has_jeffreys_prior else 0.0

        variance = (values.get("scale", 1.0) * self.stated_sd[:, None]) ** 2 + values.get("extra_sd", 0.0) ** 2
        C[rows, rows] = variance / multipliers if self.has_heavy_tails else variance
        if self.problem.kernel:
            C += self.kernel_covariance(values)
        if self.problem.group_terms:
            C += self.group_covariance(values)
        if self.has_input_errors:
            log_factor += self.add_input_errors(values, offset, C)

        prior_sd = [self.problem.prior_sd.get(name) for name in self.coefficients]
        log_likelihood, means, variances = condition(X, offset, C, prior_sd, self.y, self.side, depths)
        return log_likelihood + log_factor, means, variances

    def columns(self, values, n_points):
        """(rows and predictions, coefficients, points)."""
        x = self.inputs["x"][:, None]
        columns = self.problem.mean.columns(x, **{name: values[name] for name in self.problem.mean.parameters})
        return np.stack(
            [np.broadcast_to(column, (len(x), n_points)) for column in columns[: len(self.coefficients)]], 1
        )

    def log_jeffreys(self, X):
        """The prior of an equation's flat coefficients: det(XᵀG₀X)^½, with the G₀ of docs/reference/equations.md."""
        variance = self.stated_sd**2
        if "extra_sd" in self.unknowns:
            variance = variance + np.median(variance)

        triangle = Triangle([None] * X.shape[1], X.shape[2])
        for row, sd in zip(X, np.sqrt(variance), strict=True):
            triangle.absorb(row / sd, np.zeros(X.shape[2]))
        return triangle.log_determinant()

    def kernel_covariance(self, values):
        x = self.inputs["x"]
        first, second = np.triu_indices(len(x))
        distances = np.abs(x[first] - x[second])[:, None] / values["kernel.lengthscale"]

        covariance = np.empty((len(x), len(x), distances.shape[1]))
        covariance[first, second] = values["kernel.amplitude"] ** 2 * KERNELS[self.problem.kernel](distances)
        covariance[second, first] = covariance[first, second]
        return covariance

    def group_covariance(self, values):
        """A sum of fixed patterns, each times a variance or a covariance of the effects."""
        z = self.inputs["z"]
        columns = {"Intercept": np.ones(len(z)), "z": z}

        def same_level(grouping):
            return self.inputs[grouping][:, None] == self.inputs[grouping]

        patterns, sizes = [], []
        for name in values:
            if name.startswith("group_sd."):
                column = columns[column_of(name)]
                patterns.append(same_level(grouping_of(name)) * np.outer(column, column))
                sizes.append(values[name] ** 2)
        if CORRELATION in values:
            patterns.append(same_level("g") * (z[:, None] + z))
            sizes.append(values[CORRELATION] * values["group_sd.g[Intercept]"] * values["group_sd.g[z]"])
        return np.tensordot(np.array(patterns), np.array(sizes), axes=(0, 0))

    def add_input_errors(self, values, offset, C):
        """Add the slope times the true x to the `offset` and to `C`, and return the log likelihood of the measured x.

        The true values come from a normal population, whose mean has a flat prior. Given the measured values they are
        jointly normal, and each is shrunk toward that mean.
        """
        rows = np.arange(self.n_rows)
        slope = values["x"]
        x = self.inputs["x"][rows, None]
        error_variance = self.input_sd[:, None] ** 2

        precision = 1 / (values[SCATTER] ** 2 + error_variance)
        mean_variance = 1 / precision.sum(axis=0)
        departure = x - mean_variance * (precision * x).sum(axis=0)
        shrinkage = error_variance * precision

        offset += slope * self.inputs["x"][:, None]
        offset[rows] -= slope * shrinkage * departure
        C[rows, rows] += slope**2 * shrinkage * values[SCATTER] ** 2
        C[: self.n_rows, : self.n_rows] += slope**2 * mean_variance * shrinkage[:, None] * shrinkage
        return (np.log(mean_variance) + (np.log(precision) - precision * departure**2).sum(axis=0)) / 2


class Triangle:
    """What is known of the coefficients: Rw ~ N(z, I), with R upper triangular.

    Givens rotations take in one row at a time, which stays accurate however unequal or collinear the rows are.
    """

    def __init__(self, prior_sd, n_points):
        self.size = len(prior_sd)
        self.table = np.zeros((self.size, self.size + 1, n_points))  # [R z]
        for j, sd in enumerate(prior_sd):
            self.table[j, j] = 0.0 if sd is None else 1 / sd

    def absorb(self, x, y):
        """Take in y ~ N(xᵀw, 1), and return the standardised residual of y given the earlier rows."""
        row = np.vstack([x, y])
        for j, known in enumerate(self.table):
            length = np.sqrt(known[j] ** 2 + row[j] ** 2)
            is_empty = length == 0
            cos = (known[j] + is_empty) / (length + is_empty)
            sin = row[j] / (length + is_empty)
            known[j:], row[j:] = cos * known[j:] + sin * row[j:], cos * row[j:] - sin * known[j:]
        return row[-1]

    def moments(self, x):
        """The mean and the variance of xᵀw."""
        solved = []
        for j in range(self.size):
            solved.append((x[j] - sum(self.table[i, j] * solved[i] for i in range(j))) / self.table[j, j])
        solved = np.array(solved)
        return (solved * self.table[:, -1]).sum(axis=0), (solved**2).sum(axis=0)

    def log_determinant(self):
        return sum(np.log(self.table[j, j]) for j in range(self.size))


def condition(X, offset, C, prior_sd, y, side, depths):
    """Take in the rows of y ~ N(offset + Xw, C) one by one. The rows beyond y are the predictions.

    It returns the log marginal likelihood, and the means and variances of the coefficients and the predictions.
    """
    n_rows, n_points = len(y), X.shape[2]
    triangle = Triangle(prior_sd, n_points)
    log_likelihood = -sum(np.log(sd) for sd in prior_sd if sd is not None)
    root = np.zeros((len(X), n_rows, n_points))  # The Cholesky factor of C.
    white_X = np.zeros_like(X[:n_rows])
    white_y = np.zeros((n_rows, n_points))
    depths = iter(depths)

    def given_earlier_rows(n, count):
        """Row n's columns and offset, given the first `count` rows."""
        weights = root[n, :count]
        columns = X[n] - np.einsum("kb,kdb->db", weights, white_X[:count])
        return columns, offset[n] + np.einsum("kb,kb->b", weights, white_y[:count])

    for n in range(n_rows):
        covariances = C[n:, n] - np.einsum("mkb,kb->mb", root[n:, :n], root[n, :n])
        sd = np.sqrt(np.where(covariances[0] > LOST_IN_ROUNDING * C[n, n], covariances[0], np.nan))
        root[n:, n] = covariances / sd

        columns, centre = given_earlier_rows(n, n)
        white_X[n] = columns / sd
        white_y[n] = (y[n] - centre) / sd

        if side[n] == 0:
            residual = triangle.absorb(white_X[n], white_y[n])
            log_likelihood = log_likelihood - residual**2 / 2 - np.log(sd) - LOG_ROOT_TWO_PI
        else:
            mean, variance = triangle.moments(white_X[n])
            spread = np.sqrt(1 + variance)
            log_probability = special.log_ndtr(side[n] * (mean - white_y[n]) / spread)
            score = special.ndtri_exp(log_probability + special.log_expit(next(depths)))
            white_y[n] = mean - side[n] * spread * score
            triangle.absorb(white_X[n], white_y[n])
            # To absorb the row multiplies the triangle's determinant by `spread`, which is no part of a probability.
            log_likelihood = log_likelihood + log_probability + np.log(spread)

    moments = [triangle.moments(unit[:, None]) for unit in np.eye(triangle.size)]
    for n in range(n_rows, len(X)):
        columns, centre = given_earlier_rows(n, n_rows)
        mean, variance = triangle.moments(columns)
        moments.append((centre + mean, variance + C[n, n] - (root[n] ** 2).sum(axis=0)))

    means, variances = np.array(moments).swapaxes(0, 1)
    return log_likelihood - triangle.log_determinant(), means, variances
