"""The unknowns that an oracle integrates numerically, each as a function of one unbounded coordinate u.

Each u is scaled so that the standard logistic distribution covers its prior, which lets one sampler start on any of
them. Every class gives the `value` at u, and the `log_prior` density of u.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

DISTRIBUTIONS = {
    "HalfNormal": lambda sigma: stats.halfnorm(scale=sigma),
    "HalfCauchy": lambda beta: stats.halfcauchy(scale=beta),
    "Exponential": lambda lam: stats.expon(scale=1 / lam),
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "Gamma": lambda alpha, beta: stats.gamma(alpha, scale=1 / beta),
    "InverseGamma": lambda alpha, beta: stats.invgamma(alpha, scale=beta),
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "LogUniform": lambda lower, upper: stats.loguniform(lower, upper),
    "LKJ": lambda eta: stats.beta(eta, eta, loc=-1, scale=2),  # Of the one correlation between two effects.
}


def distribution_of(prior):
    """SciPy's version of one of the package's priors, of which only the name and the arguments are read."""
    return DISTRIBUTIONS[type(prior).__name__](**vars(prior))


def logistic_log_density(u):
    size = np.abs(u)
    return -size - 2 * np.log1p(np.exp(-size))


def unknown_under(prior, features=1):
    distribution = distribution_of(prior)
    return Bounded(distribution, features) if np.isfinite(distribution.support()[1]) else Positive(distribution)


@dataclass
class Bounded:
    """u is the logit of the prior's cdf."""

    prior: object
    features: int = 1
    """About how many separate modes the range has room for."""

    def value(self, u):
        return self.prior.ppf(special.expit(u))

    def log_prior(self, u):
        return logistic_log_density(u)


class Positive:
    """u is the logarithm, centred on the prior's median and scaled by its quartiles."""

    features = 1

    def __init__(self, prior):
        self.prior = prior
        lower, self.centre, upper = np.log(prior.ppf([0.25, 0.5, 0.75]))
        self.width = max((upper - lower) / 2, 0.5)  # The floor leaves room for data that overrule a narrow prior.

    def value(self, u):
        return np.exp(self.centre + self.width * u)

    def log_prior(self, u):
        value = self.value(u)
        return self.prior.logpdf(value) + np.log(self.width * value)


@dataclass
class Slope:
    """The slope on an input with errors. Its tails fall as a power, and sinh makes them exponential in u."""

    size: float
    prior_sd: float | None
    features = 1

    def value(self, u):
        return self.size * np.sinh(u)

    def log_prior(self, u):
        log_jacobian = np.log(self.size * np.cosh(u))
        if self.prior_sd is None:
            return log_jacobian
        return log_jacobian + stats.norm.logpdf(self.value(u), scale=self.prior_sd)


def multiplier_log_prior(u, dof):
    """Student-t noise is normal noise whose precision has a Gamma(dof/2, dof/2) multiplier. u is its logarithm."""
    half = dof / 2
    return half * (np.log(half) + u - np.exp(u)) - special.gammaln(half)


def multiplier_width(dof):
    """About the sd of a multiplier's logarithm. Unless it scales their coordinates, a learned dof makes a funnel."""
    return np.sqrt(4 / (dof + 3))
