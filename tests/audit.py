"""Small, awkward problems, and their posteriors on plain dense grids. The grids share no code with the package."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

import bayes_wreg as bw
from tests.outcomes import REFUSALS, recorded_warnings, warning_kind

NEW = np.array([0.3, 2.5])
"""The inputs of the predictions."""
SHARE, NATS, ERRORS = 0.02, 0.02, 4
"""The tolerances: of a posterior sd, of a log density, and in Monte Carlo errors."""
SAMPLED_NATS = 0.2
"""For a leave-one-out density from draws, which has no stated error: four errors of 400 effective draws."""
KINDS = {"independent": 0.895, "correlated": 0.04, "kernel": 0.04, "student": 0.025}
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

    def fit(self, seed):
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
        return model.fit(self.x, self.y, rng=seed, **data)


def random_prior(rng, size, improper=()):
    """Of any family, and one time in three up to three decades from `size`."""
    size *= 10 ** (rng.uniform(-3, 3) if rng.random() < 1 / 3 else rng.uniform(-0.5, 0.5))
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


class UnresolvedError(Exception):
    """The grid does not agree with every second node of itself."""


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


def rows_to_leave_out(case, seed):
    """Each takes a grid of its own. In two dimensions that is slow, so: the most precise, the farthest, and any one."""
    if len(case.priors) == 1 and case.kind != "student":
        return range(len(case.y))
    return [case.sd.argmin(), np.argmax(np.abs(case.y - np.median(case.y)) / case.sd), seed % len(case.y)]


@dataclass
class Report:
    """What became of one problem."""

    events: set = field(default_factory=set)
    """Each refusal, warning, NaN and unsettled grid, by its kind."""
    faults: list = field(default_factory=list)
    """A line on each number that differs from the grid's."""
    compared: int = 0
    """How many numbers were compared."""

    def compare(self, what, value, right, tolerance):
        self.compared += 1
        if not abs(value - right) <= tolerance:
            self.faults.append(f"{what}: {value:.6g}, not {right:.6g} ± {tolerance:.2g}")

    def ask(self, what, question):
        """The answer to `question()`, or None if it is refused, and its warnings. Both also become events."""
        answer = None
        with recorded_warnings() as messages:
            try:
                answer = question()
            except REFUSALS:
                self.events.add(f"{what} refused")

        for message in messages:
            self.events.add(f"{what} warns: {warning_kind(message)}")
        return answer, messages


def quantities(case, post):
    """The distribution of each number that `posterior` integrates, by name and in its order."""
    curve = post.predict(NEW)
    distributions = {f"coefficient {index}": post.coef[index] for index in range(case.columns)}
    distributions |= {f"curve {index}": curve[index] for index in range(len(NEW))}

    for name in case.priors:
        hyperparameter, _, index = name.rstrip("]").partition("[")
        distributions[name] = post.hyper[hyperparameter][int(index)] if index else post.hyper[hyperparameter]
    return distributions


def monte_carlo_errors(case, post):
    """The error of each mean in `quantities`, and the least effective sample size: 0 and inf if nothing was drawn."""
    diagnostics = post.diagnostics()
    coefficient_errors = diagnostics["mcse"].to_numpy()[: case.columns]
    curve_errors = np.vander(NEW, case.columns, increasing=True) @ coefficient_errors

    # A slope's row is named after its covariate.
    by_name = diagnostics["mcse"].rename(lambda name: "scale_slope[0]" if name.startswith("scale_slope") else name)
    mean_errors = [*coefficient_errors, *curve_errors, *by_name[list(case.priors)]]
    return mean_errors, diagnostics["ess"].fillna(np.inf).min()


def compare_moments(report, distributions, moments, right_moments, mean_errors, draws):
    for index, (name, distribution) in enumerate(distributions.items()):
        mean, sd = moments[:, index]
        right_mean, right_sd = right_moments[:, index]

        # Where there is no sd, the mean is judged by the width of the central 68%.
        if np.isfinite(mean):
            width = right_sd if np.isfinite(sd) else np.ptp(distribution.interval(0.68)) / 2
            report.compare(f"mean of {name}", mean, right_mean, np.fmax(SHARE * width, ERRORS * mean_errors[index]))

        if np.isfinite(sd):
            relative_error = 0.0
            if np.isfinite(draws):
                kurtosis = stats.kurtosis(distribution.sample(20_000, rng=0), fisher=False)
                relative_error = np.sqrt((kurtosis - 1) / (4 * draws))
            report.compare(f"sd of {name}", sd, right_sd, right_sd * max(SHARE, ERRORS * relative_error))


def has_evidence(case):
    """It needs proper priors, and is not computed under Student-t noise."""
    has_flat_coefficients = not (case.fixed | case.priors).keys() & {"prior_sd", "prior_precision"}
    has_improper_prior = any(isinstance(prior, bw.Flat | bw.LogFlat) for prior in case.priors.values())
    return not (has_flat_coefficients or has_improper_prior or case.kind == "student")


def compare_loo(report, case, post, seed, log_evidence, tolerance, fine):
    loo, messages = report.ask("loo", post.loo)
    if loo is None:
        return

    unreliable_rows = {row for message in messages for row in getattr(message, "rows", ())}
    report.events |= {f"loo unreliable: row {row}" for row in unreliable_rows}

    rows = np.arange(len(case.y))
    for row in sorted(set(rows_to_leave_out(case, seed)) - unreliable_rows):
        log_evidence_without = posterior(case, rows[rows != row], None, fine)[0]
        report.compare(f"loo {row}", float(loo.elpd_i[row]), log_evidence - log_evidence_without, tolerance)


def compare_with_grid(report, case, post, seed, fine):
    distributions = quantities(case, post)
    answer, _ = report.ask("summary", lambda: [[part.mean, part.sd] for part in distributions.values()])
    if answer is None:
        return

    moments = np.transpose(answer)
    for moment, index in np.argwhere(~np.isfinite(moments)):
        report.events.add(f"NaN: {('mean', 'sd')[moment]} of {list(distributions)[index]}")

    (mean_errors, draws), _ = report.ask("summary", lambda: monte_carlo_errors(case, post))
    log_evidence, *right_moments = posterior(case, np.arange(len(case.y)), np.isfinite(moments), fine)
    compare_moments(report, distributions, moments, np.array(right_moments), mean_errors, draws)

    if has_evidence(case):
        evidence, _ = report.ask("evidence", lambda: post.log_evidence)
        if evidence is not None:
            report.compare("evidence", evidence, log_evidence, max(NATS, ERRORS / np.sqrt(draws)))

    compare_loo(report, case, post, seed, log_evidence, SAMPLED_NATS if np.isfinite(draws) else NATS, fine)


def examine(seed):
    """Fit one problem, and compare it with a grid. Where the two disagree, a finer grid decides."""
    case = generate(seed)
    fit_report = Report()
    with np.errstate(all="ignore"):
        post, _ = fit_report.ask("fit", lambda: case.fit(seed))
        if post is None:
            return fit_report

        for fine in (False, True):
            report = Report(events=set(fit_report.events))
            try:
                compare_with_grid(report, case, post, seed, fine)
            except UnresolvedError:
                report.events.add("grid unresolved")
            if not report.faults and "grid unresolved" not in report.events:
                break
    return report


def without_moments(*moments):
    return {"summary warns: no moment", *(f"NaN: {moment}" for moment in moments)}


MISFIT = {"fit warns: χ² is too large"}
CONFLICT = {"fit warns: prior conflict"}
EXPECTED_EVENTS = {
    0: CONFLICT | {"fit warns: only priors tell apart"},
    1: without_moments("mean of prior_precision", "sd of prior_precision"),
    6: without_moments("sd of prior_sd"),
    8: CONFLICT,
    9: without_moments("sd of coefficient 0", "sd of curve 0", "sd of curve 1", "sd of extra_sd"),
    10: MISFIT,
    11: CONFLICT,
    12: MISFIT,
    14: CONFLICT,
    22: MISFIT,
    29: CONFLICT | MISFIT,
    34: CONFLICT,
    36: CONFLICT,
    390: CONFLICT,
    1427: CONFLICT,
    3378: CONFLICT,
    3459: CONFLICT,
    3533: CONFLICT,
    3836: CONFLICT,
    4293: CONFLICT,
}
"""By seed, every refusal, warning, NaN and unsettled grid of the problems that the tests use."""


def assert_agrees_with_grid(seed):
    """Every number is right, and the events are just those listed: no more, and no fewer."""
    report = examine(seed)
    assert report.events == EXPECTED_EVENTS.get(seed, set()), f"seed {seed} gave {sorted(report.events)}"
    assert not report.faults, report.faults
