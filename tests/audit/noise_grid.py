"""The oracle of `noise_problems.py`: plain dense grids, which share no code with the package."""

import numpy as np
from scipy import special, stats

from tests.audit.noise_problems import NEW
from tests.audit.reference import UnresolvedError

LOG_DENSITIES = {
    "HalfNormal": lambda v, sigma: stats.halfnorm.logpdf(v, scale=sigma),
    "HalfCauchy": lambda v, beta: stats.halfcauchy.logpdf(v, scale=beta),
    "Exponential": lambda v, lam: stats.expon.logpdf(v, scale=1 / lam),
    "LogNormal": lambda v, mu, sigma: stats.lognorm.logpdf(v, sigma, scale=np.exp(mu)),
    "Gamma": lambda v, alpha, beta: stats.gamma.logpdf(v, alpha, scale=1 / beta),
    "InverseGamma": lambda v, alpha, beta: stats.invgamma.logpdf(v, alpha, scale=beta),
    "Normal": stats.norm.logpdf,
    "Flat": np.zeros_like,
    "LogFlat": lambda v: -np.log(v),
}


def natural(name, u):
    return u if name == "scale_slope[0]" else np.exp(u)


def log_prior(case, grid):
    """Of the coordinates, which are logarithms but for a slope."""
    total = 0.0
    for (name, prior), u in zip(case.priors.items(), grid, strict=True):
        density = LOG_DENSITIES[type(prior).__name__](natural(name, u), *vars(prior).values())
        total = total + density + u * (name != "scale_slope[0]")
    return total


def noise(case, values):
    """The factor on each row's stated sd, and the extra sd: (N, grid) and (grid,)."""
    factor = values.get("scale", 1.0) * np.exp(case.x[:, None] * values.get("scale_slope[0]", 0.0))
    if "scale[0]" in values:
        factor = np.where(np.arange(len(case.y))[:, None] % 2, values["scale[1]"], values["scale[0]"])
    return factor, values.get("extra_sd", 0.0)


def matern(values, a, b):
    t = np.sqrt(3) * np.abs(a[:, None] - b) / np.reshape(values["kernel.lengthscale"], (-1, 1, 1))
    return np.reshape(values["kernel.amplitude"], (-1, 1, 1)) ** 2 * (1 + t) * np.exp(-t)


def gaussian(case, rows, grid):
    """At each node: the log density, and the means and variances of the coefficients and the predictions.

    Givens rotations take in one row at a time, which stays accurate however unequal the weights are.
    """
    values = case.fixed | {name: natural(name, u) for name, u in zip(case.priors, grid, strict=True)}
    size, count = case.columns, len(grid[0])
    factor, extra = noise(case, values)
    sd = (factor * case.sd[:, None] * np.ones(count))[rows]
    table = np.column_stack([np.vander(case.x, size, increasing=True), case.y])[rows]
    asked = np.vstack([np.eye(size), np.vander(NEW, size, increasing=True)]).T[..., None] * np.ones(count)
    means, variances = np.zeros((2, *asked.shape[1:]))
    if case.kind == "independent":
        sd = np.hypot(sd, extra)
        white, total = table[..., None] / sd[:, None], -np.log(sd).sum(axis=0)
    else:
        C = sd.T[:, :, None] * sd.T[:, None] * case.correlations()[np.ix_(rows, rows)]
        C = C + np.reshape(extra, (-1, 1, 1)) ** 2 * np.eye(len(rows))
        C = C + (matern(values, case.x[rows], case.x[rows]) if case.kind == "kernel" else 0)
        eigenvalues, vectors = np.linalg.eigh(C)
        eigenvalues[eigenvalues < 1e-14 * eigenvalues[:, -1:]] = np.nan
        root = vectors.transpose(0, 2, 1) / np.sqrt(eigenvalues)[..., None]
        white, total = (root @ table).transpose(1, 2, 0), -np.log(eigenvalues).sum(axis=1) / 2
        if case.kind == "kernel":
            cross = root @ matern(values, case.x[rows], NEW)
            carried = np.einsum("bnm,ndb->dmb", cross, white)
            asked[:, size:] -= carried[:-1]
            means[size:], variances[size:] = carried[-1], values["kernel.amplitude"] ** 2 - (cross**2).sum(axis=1).T
    R = np.zeros((size, size + 1, count))
    if values.keys() & {"prior_sd", "prior_precision"}:
        prior_sd = values["prior_sd"] if "prior_sd" in values else values["prior_precision"] ** -0.5
        R += np.column_stack([np.eye(size), np.full(size, case.prior_mean)])[..., None] / prior_sd
        total = total - size * np.log(np.sqrt(2 * np.pi) * prior_sd)
    for row in white:
        for j in range(size):
            length = np.hypot(R[j, j], row[j])
            cos, sin = np.where(length > 0, R[j, j] / length, 1), np.where(length > 0, row[j] / length, 0)
            R[j], row = cos * R[j] + sin * row, cos * row - sin * R[j]
            row[j] = 0
        total = total - row[-1] ** 2 / 2
    for j in range(size):
        asked[j] = (asked[j] - sum(R[i, j] * asked[i] for i in range(j))) / R[j, j]
        means, variances, total = (
            means + asked[j] * R[j, -1],
            variances + asked[j] ** 2,
            total - np.log(np.abs(R[j, j])),
        )
    return total + log_prior(case, grid) - (len(rows) - size) / 2 * np.log(2 * np.pi), means, variances


def student(case, rows, grid):
    """As `gaussian`, with the one coefficient summed over nodes that crowd around every row and the prior's mean."""
    values = case.fixed | {name: natural(name, u) for name, u in zip(case.priors, grid, strict=True)}
    factor, extra = noise(case, values)
    sd = np.hypot(factor * case.sd[:, None], extra)[rows] * np.ones(len(grid[0]))
    centres, widths = case.y[rows], sd
    if "prior_sd" in values:
        centres, widths = np.r_[centres, case.prior_mean], np.vstack([sd, np.full(sd.shape[1], values["prior_sd"])])
    # Between neighbouring centres, and beyond the outermost: the midpoint rule on the log of the distance.
    centres, steps = np.unique(centres), (np.arange(90) + 0.5)[:, None] / 90
    least, halves = widths.min(axis=0) / 4, np.diff(centres) / 2
    far = 1e4 * (widths.max(axis=0) + np.ptp(centres))
    anchors, offsets, lengths = [], [], []
    for centre, below, above in zip(centres, [far, *halves], [*halves, far], strict=True):
        for sign, end in ((-1, np.arcsinh(below / least)), (1, np.arcsinh(above / least))):
            anchors.append(np.full(steps.shape, centre))
            offsets.append(sign * least * np.sinh(end * steps))
            lengths.append(least * np.cosh(end * steps) * end / len(steps))
    anchors, offsets, log_mass = np.vstack(anchors), np.vstack(offsets), np.log(np.vstack(lengths))
    dof, w = values["dof"], anchors + offsets
    for y, spread in zip(case.y[rows], sd, strict=True):
        log_mass -= (dof + 1) / 2 * np.log1p(((anchors - y + offsets) / spread) ** 2 / dof)
        log_mass -= np.log(spread * np.sqrt(dof)) + special.betaln(dof / 2, 0.5)
    if "prior_sd" in values:
        log_mass += stats.norm.logpdf(w, case.prior_mean, values["prior_sd"])
    total = special.logsumexp(log_mass, axis=0)
    weights = np.exp(log_mass - total)
    mean = (weights * w).sum(axis=0)
    return total + log_prior(case, grid), np.tile(mean, (3, 1)), np.tile((weights * (w - mean) ** 2).sum(0), (3, 1))


def posterior(case, rows, wanted=None, fine=False):
    """The log integral, and the means and sds of the coefficients, the predictions and the hyperparameters.

    `wanted` (2, values) marks the means and sds to resolve. An even grid over 52 decades is cropped to where they have
    mass, and then doubled until it agrees with every second node of itself. The first grid can step over a thin
    ridge, and `fine` makes it ten times as dense.
    """
    size, evaluate = len(case.priors), student if case.kind == "student" else gaussian

    def on(box, count):
        axes = [np.linspace(*ends, count) for ends in box]
        grid = [each.ravel() for each in np.meshgrid(*axes, indexing="ij")]
        log_density, means, variances = evaluate(case, rows, grid)
        means = np.vstack([means, *(natural(name, u) for name, u in zip(case.priors, grid, strict=True))])
        variances = np.vstack([variances, np.zeros((size, len(grid[0])))])
        known = np.isfinite(log_density + means.sum(axis=0) + variances.sum(axis=0))
        return axes, np.where(known, log_density, -np.inf), np.where(known, means, 0), np.where(known, variances, 0)

    def integrals(log_density, means, variances):
        weights = special.softmax(log_density)
        mean = means @ weights
        return special.logsumexp(log_density), mean, np.sqrt((variances + (means - mean[:, None]) ** 2) @ weights)

    box, count = np.tile([-60.0, 60.0], (size, 1)), (120 if size == 1 else 60) * (10 if fine else 1) + 1
    for _ in range(12):
        axes, log_density, means, variances = on(box, count)
        matters = log_density > log_density.max() - 16
        squares = variances + (means - means[:, log_density.argmax(), None]) ** 2
        for power, chosen in () if wanted is None else zip((0.5, 1), wanted, strict=True):
            tilted = log_density + power * np.log(squares[chosen] + 1e-300)
            matters |= (tilted > tilted.max(axis=1, keepdims=True) - 12).any(axis=0)
        where = np.argwhere(matters.reshape((count,) * size))
        ends = np.column_stack([where.min(axis=0) - 2, where.max(axis=0) + 2]).clip(0, count - 1)
        box = np.array([axis[each] for axis, each in zip(axes, ends, strict=True)])
        if (np.ptp(ends, axis=1) > 0.6 * count).all():
            break
    for count in (
        (129, 257, 513, 2049, 16385)[: 4 if case.kind == "student" else 5] if size == 1 else (65, 129, 257, 513)
    ):
        axes, *nodes = on(box, count)
        every_second = np.arange(count**size).reshape((count,) * size)[(slice(None, None, 2),) * size].ravel()
        (total, mean, sd), coarse = integrals(*nodes), integrals(*(each[..., every_second] for each in nodes))
        changes = [abs(total - coarse[0] - size * np.log(2))]
        if wanted is not None:
            changes += [*(np.abs(mean - coarse[1]) / sd)[wanted[0]], *(np.abs(sd - coarse[2]) / sd)[wanted[1]]]
        if max(changes) < 3e-3:
            return total + np.log(np.ptp(box, axis=1) / (count - 1)).sum(), mean, sd
    raise UnresolvedError
