"""Every model as one dense Gaussian, by the textbook formulas. It shares no code with the package.

The unknowns are the coefficients w, whose prior may be flat, and one vector r ~ N(0, K) of all else: effects, a
kernel's curve, true inputs and the noise. Whatever is observed or asked for is offset + Xw + Ar, and generalised least
squares conditions the one on the other (Rasmussen and Williams 2006, section 2.7).

The log marginal likelihood also takes complex hyperparameters, so that a complex step gives its gradient.
"""

from dataclasses import dataclass

import numpy as np

LOG_2PI = np.log(2 * np.pi)
COMPLEX_STEP = 1e-30


def logdet(matrix):
    return np.log(np.linalg.det(matrix))


def log_normal(residuals, covariance):
    return -(residuals @ np.linalg.solve(covariance, residuals) + logdet(covariance) + len(residuals) * LOG_2PI) / 2


def block_diagonal(blocks):
    return np.block(
        [[a if i == j else np.zeros((len(a), len(b))) for j, b in enumerate(blocks)] for i, a in enumerate(blocks)]
    )


def gradient(function, hyper, name):
    """The derivative of `function(hyper)` by each entry of `hyper[name]`."""
    steps = 1j * COMPLEX_STEP * np.eye(np.size(hyper[name])).reshape(-1, *np.shape(hyper[name]))
    return np.array([function(hyper | {name: hyper[name] + step}).imag / COMPLEX_STEP for step in steps])


@dataclass(frozen=True)
class Linear:
    """The values offset + Xw + Ar."""

    offset: np.ndarray
    X: np.ndarray
    A: np.ndarray

    def __getitem__(self, rows):
        return Linear(self.offset[rows], self.X[rows], self.A[rows])

    def __add__(self, other):
        return Linear(self.offset + other.offset, self.X + other.X, self.A + other.A)

    def times(self, matrix):
        return Linear(matrix @ self.offset, matrix @ self.X, matrix @ self.A)

    def plus(self, constants):
        return Linear(self.offset + constants, self.X, self.A)


def stacked(parts):
    return Linear(*(np.concatenate([getattr(part, field) for part in parts]) for field in ("offset", "X", "A")))


class Gaussian:
    """The `observed` values are known to equal `data`. A coefficient with no prior precision has unit density."""

    def __init__(self, prior_mean, prior_precision, K, observed, data):
        self.prior_mean = prior_mean
        self.prior_precision = prior_precision
        self.K = K
        self.observed = observed
        self.data = data

        X = observed.X
        self.C = observed.A @ K @ observed.A.T
        self.w_precision = X.T @ np.linalg.solve(self.C, X) + np.diag(prior_precision)
        pull = X.T @ np.linalg.solve(self.C, data - observed.offset) + prior_precision * prior_mean
        self.w = np.linalg.solve(self.w_precision, pull)
        self.residuals = data - observed.offset - X @ self.w

    @property
    def log_marginal(self):
        """The likelihood times the prior, over the posterior, all at the posterior mean of w."""
        is_proper = self.prior_precision != 0
        log_prior = log_normal((self.w - self.prior_mean)[is_proper], np.diag(1 / self.prior_precision[is_proper]))
        log_posterior = (logdet(self.w_precision) - len(self.w) * LOG_2PI) / 2
        return log_normal(self.residuals, self.C) + log_prior - log_posterior

    def moments(self, asked):
        """The posterior mean and covariance of some values."""
        cross = asked.A @ self.K @ self.observed.A.T
        gain = np.linalg.solve(self.C, cross.T).T
        through_w = asked.X - gain @ self.observed.X
        mean = asked.offset + asked.X @ self.w + gain @ self.residuals
        given_w = asked.A @ self.K @ asked.A.T - gain @ cross.T
        return mean, given_w + through_w @ np.linalg.solve(self.w_precision, through_w.T)

    def prior_covariance(self, asked):
        """Of values in which w has no part."""
        return asked.A @ self.K @ asked.A.T

    def left_out(self, is_out):
        """Some observations' residuals from a new fit to the others, and the covariance of those residuals."""
        refit = Gaussian(self.prior_mean, self.prior_precision, self.K, self.observed[~is_out], self.data[~is_out])
        mean, covariance = refit.moments(self.observed[is_out])
        return self.data[is_out] - mean, covariance


def kernel_matrix(kind, t, hyper):
    """A quadratic, or a Matérn 3/2 kernel, or the sum of both."""
    if kind == "finite":
        return hyper["kernel.amplitude"] ** 2 * (hyper["kernel.offset"] + np.outer(t, t)) ** 2
    first = "kernel.0" if kind == "sum" else "kernel"
    distance = np.sqrt(3) * np.abs(t[:, None] - t) / hyper[f"{first}.lengthscale"]
    matern = hyper[f"{first}.amplitude"] ** 2 * (1 + distance) * np.exp(-distance)
    return matern + hyper["kernel.1.amplitude"] ** 2 * np.outer(t, t) if kind == "sum" else matern


def covariance_of(sds, correlation):
    """Of one variable, or of two with this correlation."""
    return np.outer(sds, sds) * np.where(np.eye(len(sds)), 1.0, correlation)


def noise_covariance(stated, hyper, multipliers):
    """`multipliers` are factors on the precisions of independent rows."""
    return (hyper["scale"] ** 2 * stated + hyper["extra_sd"] ** 2 * np.eye(len(stated))) / multipliers


class Regression(Gaussian):
    """A mean, any random effects and any kernel. The rows of `table` that have no `y` yet come last.

    The mean is Intercept + slope · x, or the equation base + size · exp(−t/τ) + x/τ. `groupings` gives, by the column
    that holds their labels, the columns that the effects multiply. `noise` is the covariance of the fitted rows' noise.
    """

    def __init__(self, table, y, hyper, *, prior_mean, prior_precision, is_equation, groupings, kernel, noise):
        n_rows = len(table["t"])
        n_fitted = len(y)
        ones = np.ones(n_rows)
        X = np.column_stack([ones, np.exp(-table["t"] / hyper["tau"]) if is_equation else table["x"]])
        offset = table["x"] / hyper["tau"] if is_equation else 0 * ones

        # Each part of r has a prior covariance, and a matrix that takes it to the rows.
        covariances = {"noise": noise}
        to_rows = {}
        n_seen_effects = {}
        for name, columns in groupings.items():
            labels = table[name]
            seen = sorted(set(labels[:n_fitted]))
            levels = seen + sorted(set(labels) - set(seen))
            within_level = covariance_of(hyper[f"group_sd.{name}"], hyper.get(f"group_corr.{name}", 0))
            covariances[name] = np.kron(np.eye(len(levels)), within_level)
            to_rows[name] = np.column_stack([(labels == level) * table[z] for level in levels for z in columns])
            n_seen_effects[name] = len(seen) * len(columns)
        if kernel:
            covariances["kernel"] = kernel_matrix(kernel, table["t"], hyper)
            to_rows["kernel"] = np.eye(n_rows)

        K = block_diagonal(list(covariances.values()))
        ends = np.cumsum([len(covariance) for covariance in covariances.values()])
        parts = {
            name: Linear(np.zeros(len(A)), np.zeros((len(A), 2)), A)
            for name, A in zip(covariances, np.split(np.eye(len(K)), ends[:-1]), strict=True)
        }
        terms = {name: parts[name].times(matrix) for name, matrix in to_rows.items()}
        curve = sum(terms.values(), Linear(offset, X, np.zeros((n_rows, len(K)))))

        self.coefficients = Linear(np.zeros(2), np.eye(2), np.zeros((2, len(K))))
        self.effects = [parts[name][:count] for name, count in n_seen_effects.items()]
        self.local_terms = [terms[name][:n_fitted] for name in groupings]
        self.curve = curve[:n_fitted]
        self.new_curve = curve[n_fitted:]
        self.noise_covariance = noise
        super().__init__(prior_mean, prior_precision, K, self.curve + parts["noise"], y)

    def log_jeffreys(self, reference_covariance):
        """The log of det(XᵀS⁻¹X)^½, over the flat columns."""
        X = self.curve.X[:, self.prior_precision == 0]
        return logdet(X.T @ np.linalg.solve(reference_covariance, X)) / 2

    def log_density_of_repeat(self, rows):
        """Of some rows' y, as new measurements of the curve that all the rows gave."""
        mean, covariance = self.moments(self.curve[rows])
        return log_normal(self.data[rows] - mean, covariance + self.noise_covariance[np.ix_(rows, rows)])


class ErrorsInX(Gaussian):
    """The joint Gaussian of y and P measured inputs, given their `slopes`.

    The true inputs scatter, with the covariance `scatter`, about a flat linear function of the `exact` columns.
    `measured` and `error_variance` are (P, N). The priors are those of the exact columns' coefficients.
    """

    def __init__(self, y, measured, error_variance, exact, slopes, scatter, prior_mean, prior_precision, noise):
        n_inputs, n_rows = measured.shape
        n_exact = exact.shape[1]
        size = measured.size
        identity = np.eye(n_rows)

        # w is the exact columns' coefficients and then the population's. r is the scatter, x's errors and y's noise.
        population = np.kron(scatter, identity)
        errors = np.diag(error_variance.ravel())
        K = block_diagonal([population, errors, noise])
        of_scatter, of_errors, of_noise = np.split(np.eye(len(K)), [size, 2 * size])
        population_columns = np.kron(np.eye(n_inputs + 1)[1:], exact)
        n_coefs = population_columns.shape[1]

        true_inputs = Linear(np.zeros(size), population_columns, of_scatter)
        times_slopes = np.kron(slopes, identity)
        exact_part = Linear(np.zeros(n_rows), exact @ np.eye(n_exact, n_coefs), 0 * of_noise)
        self.curve = exact_part + true_inputs.times(times_slopes)
        self.coefficients = Linear(np.zeros(n_exact), np.eye(n_exact, n_coefs), np.zeros((n_exact, len(K))))

        # The part of the curve that neither the measured inputs nor the population's mean can predict.
        unpredicted = of_scatter - population @ np.linalg.solve(population + errors, of_scatter + of_errors)
        self.local_terms = [Linear(np.zeros(size), 0 * population_columns, unpredicted).times(times_slopes)]

        x = Linear(true_inputs.offset, true_inputs.X, true_inputs.A + of_errors)
        response = Linear(self.curve.offset, self.curve.X, self.curve.A + of_noise)
        flat = np.zeros(n_coefs - n_exact)
        observed = stacked([x, response])
        super().__init__(np.r_[prior_mean, flat], np.r_[prior_precision, flat], K, observed, np.r_[measured.ravel(), y])
