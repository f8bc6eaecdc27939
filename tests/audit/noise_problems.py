"""Problems with one or two learned values, and noise that is as awkward as can be: errors over eight decades, ties,
outliers, and priors three decades off."""

from dataclasses import dataclass, field

import numpy as np

import bayes_wreg as bw

NEW = np.array([0.3, 2.5])
"""The inputs of the predictions."""
KINDS = {"independent": 0.895, "correlated": 0.04, "kernel": 0.04, "student": 0.025}
"""The share of each kind of noise."""


@dataclass
class Case:
    """y = w₀ (+ w₁x) + noise. `priors` holds a prior for each learned name, and `fixed` the other values."""

    kind: str
    x: np.ndarray
    y: np.ndarray
    sd: np.ndarray
    columns: int
    priors: dict
    fixed: dict = field(default_factory=dict)
    prior_mean: float = 0.0
    correlation: float = 0.0

    def correlations(self):
        index = np.arange(len(self.y))
        return self.correlation ** np.abs(index[:, None] - index)

    def fit(self, seed, **options):
        given, data = self.fixed | self.priors, {"noise_sd": self.sd}
        if "scale[0]" in given:
            given["scale"], data["noise_group"] = given["scale[0]"], np.arange(len(self.y)) % 2
        if "scale_slope[0]" in given:
            given["scale_slope"], data["noise_covariates"] = given["scale_slope[0]"], self.x
        if self.kind == "correlated":
            data["noise_cov"] = np.outer(self.sd, data.pop("noise_sd")) * self.correlations()
        model = {name: given[name] for name in ("prior_sd", "prior_precision") if name in given}
        if "prior_sd" in self.fixed:
            model["prior_sd"] = [given["prior_sd"]] * self.columns
        if self.kind == "kernel":
            model["kernel"] = bw.kernels.Matern32(given["kernel.lengthscale"], given["kernel.amplitude"])
        noise = bw.Noise(**{name: given[name] for name in ("scale", "extra_sd", "scale_slope", "dof") if name in given})
        model = bw.Model(basis=bw.basis.Polynomial(self.columns - 1), prior_mean=self.prior_mean, noise=noise, **model)
        return model.fit(self.x, self.y, rng=seed, **data, **options)


def random_prior(rng, size, improper=(), decades=3):
    """Of any family, and one time in three up to some `decades` from `size`."""
    size *= 10 ** (rng.uniform(-decades, decades) if rng.random() < 1 / 3 else rng.uniform(-0.5, 0.5))
    shape = float(rng.choice([0.5, 1, 2, 5, 20]))
    options = [
        bw.HalfNormal(size),
        bw.HalfCauchy(size),
        bw.Exponential(1 / size),
        bw.LogNormal(np.log(size), float(rng.choice([0.2, 1, 2]))),
        bw.Gamma(shape, shape / size),
        bw.InverseGamma(shape, shape * size),
        *improper,
    ]
    return options[rng.integers(len(options))]


def generate(seed):
    rng = np.random.default_rng([12, seed])
    kind, n = rng.choice(list(KINDS), p=list(KINDS.values())), int(rng.integers(2, 13))
    columns = 1 if kind == "student" or n < 4 else int(rng.integers(1, 3))
    unit = 10 ** rng.uniform(-3, 3)
    decades = rng.choice([0, 1, 2] if kind in ("correlated", "kernel") else [0, 1, 1, 3, 8])
    x, sd = rng.uniform(-1, 1, n), unit * 10 ** (decades * rng.uniform(-0.5, 0.5, n))
    y = unit * (rng.normal() + rng.normal() * x * (columns - 1))
    y = y + np.hypot(sd, unit * rng.choice([0, 0.3, 3])) * rng.normal(size=n)
    if rng.random() < 0.35:
        rows = rng.choice(n, rng.integers(1, 3))
        y[rows] += unit * 10 ** rng.uniform(0.5, 3) * rng.choice([-1, 1], len(rows))
    if n > 2 and rng.random() < 0.2:
        y[1] = y[0]
    if n > 4 and rng.random() < 0.15:
        x[3] = x[2]
    case = Case(str(kind), x, y, sd, columns, {}, correlation=rng.choice([-0.6, 0.5, 0.95]) * (kind == "correlated"))
    sizes = {"scale": 1.0, "extra_sd": unit}
    if kind == "kernel":
        case.fixed |= {"kernel.lengthscale": 0.5, "kernel.amplitude": unit}
        sizes |= case.fixed
    elif kind == "student":
        case.fixed["dof"] = float(rng.choice([1, 2, 4, 10]))
        sizes["dof"] = 5.0
    else:
        sizes |= {"prior_sd": unit} if rng.random() < 0.6 else {"prior_precision": unit**-2}
    # The other kinds take a solve per node, which in two dimensions can be a minute.
    count = 2 if kind == "independent" and rng.random() >= 0.65 else 1
    for name in map(str, rng.choice(list(sizes), count, replace=False)):
        improper = {"scale": [bw.Flat(), bw.LogFlat()], "extra_sd": [bw.Flat()]}.get(name, [])
        case.priors[name] = random_prior(rng, sizes[name], improper if n > 5 and count == 1 else [])
        case.fixed.pop(name, None)
    if kind == "independent" and list(case.priors) == ["scale"] and n > 3 and (draw := rng.random()) < 0.4:
        prior = random_prior(rng, 1.0)
        slope = {"scale": prior, "scale_slope[0]": bw.Normal(rng.normal(), rng.choice([0.3, 2]))}
        case.priors = slope if draw < 0.2 else {"scale[0]": prior, "scale[1]": prior}
    learns_prior = any(name.startswith("prior") for name in case.priors)
    if not learns_prior and rng.random() < 0.5:
        case.fixed["prior_sd"] = unit * 10 ** rng.uniform(-1, 2)
    if (learns_prior or "prior_sd" in case.fixed) and rng.random() < 0.3:
        case.prior_mean = unit * 10 ** rng.uniform(0, 2.5)
    return case
