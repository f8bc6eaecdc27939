"""Small, awkward problems for each part of a model, and for each pair of parts.

They have gaps in x, inputs far from zero, weak signals, few and unbalanced levels, outliers and many limits. Each is
fitted with the model that it was drawn from, apart from the outliers.
"""

import numpy as np

import bayes_wreg as bw
from tests.audit import equations
from tests.audit.density import KERNELS
from tests.audit.noise_problems import random_prior
from tests.audit.regression import CORRELATION, PREDICTIONS, SCATTER, Regression
from tests.audit.unknowns import distribution_of

PARTS = GROUPS, KERNEL, EQUATION, LIMITS, STUDENT, ERRORS_IN_X = (
    "groups",
    "kernel",
    "equation",
    "limits",
    "Student-t",
    "errors in x",
)

FEWEST_ROWS, MOST_ROWS = 6, 14
"""Few rows leave a posterior far from normal, and keep the oracles quick."""
ORIGINS = [0, 0, 0, 2, 200, 10_000]
"""In spans of x. A decade of calendar years lies 200 spans from zero, and a season of Julian dates 10,000."""
SIGNALS = [0.5, 2, 5, 20, 100]
"""The size of the mean, in typical errors."""
TERM_SIZES = [0.1, 1, 3, 10]
"""The sd of the groups' effects, or of a kernel's curve, in typical errors."""
PRIOR_DECADES = 1.5
"""How far a prior may lie from the truth. The noise problems go further, with fewer learned values."""


def generate(parts, seed):
    rng = np.random.default_rng([22, seed])
    n_rows = int(rng.integers(FEWEST_ROWS, MOST_ROWS + 1))
    unit = 10 ** rng.uniform(-2, 2)  # The typical error of y.
    span = float(10 ** rng.uniform(-1, 2))
    origin = span * int(rng.choice(ORIGINS))

    place = np.r_[places(rng, n_rows), rng.uniform(0, 1), rng.uniform(1, 1.3)]  # One prediction is beyond the rows.
    inputs = {"x": origin + span * place, "z": (place - place.mean()) / place.std()}
    problem = Regression(inputs, choose_mean(rng, parts)(rng, origin, span), side=np.zeros(n_rows, int))

    signal = unit * rng.choice(SIGNALS)
    curve, coefficient_sizes = draw_mean(rng, problem, signal, origin, span)
    problem.y = curve + draw_noise(rng, problem, unit, has_heavy_tails=STUDENT in parts)

    if GROUPS in parts:
        problem.y += draw_effects(rng, problem, unit * rng.choice(TERM_SIZES))
    if KERNEL in parts:
        problem.y += draw_process(rng, problem, unit * rng.choice(TERM_SIZES), span)
    if ERRORS_IN_X in parts:
        blur_inputs(rng, problem)
    if LIMITS in parts:
        censor(rng, problem)

    choose_coefficient_priors(rng, problem, coefficient_sizes)
    return problem


def places(rng, n_rows):
    """Between 0 and 1: scattered, or in two or three short runs with gaps between them."""
    n_runs = rng.choice([1, 1, 2, 3])
    if n_runs == 1:
        return rng.uniform(0, 1, n_rows)

    length = rng.choice([0.03, 0.1, 0.25])
    starts = (1 - length) * np.array([0, 1, rng.uniform(0.2, 0.8)])
    return starts[np.arange(n_rows) % n_runs] + rng.uniform(0, length, n_rows)


def choose_mean(rng, parts):
    if EQUATION in parts:
        return equations.EQUATIONS[rng.integers(len(equations.EQUATIONS))]
    return equations.line if ERRORS_IN_X in parts or rng.random() < 0.6 else equations.constant


def learned(rng, size):
    """A prior for a positive value: the default half of the time."""
    return bw.Auto() if rng.random() < 0.5 else random_prior(rng, size, decades=PRIOR_DECADES)


def mostly_learned(rng, size):
    return learned(rng, size) if rng.random() < 0.75 else float(size)


def draw_mean(rng, problem, signal, origin, span):
    """The mean at the rows, and the size that each coefficient could be expected to have."""
    mean = problem.mean
    problem.settings |= mean.parameters
    truth = {name: distribution_of(prior).ppf(rng.uniform(0.05, 0.95)) for name, prior in mean.parameters.items()}
    draws = rng.normal(size=len(mean.coefficients))

    if "x" in mean.coefficients:
        curve = signal * (draws[0] + draws[1] * (problem.x - origin) / span)
        return curve, [signal * (1 + origin / span), signal / span]

    whole_span = origin + span * np.linspace(0, 1, 101)
    sizes = [signal / np.abs(column).max() for column in mean.columns(whole_span, **truth)]
    terms = [
        draw * size * column for draw, size, column in zip(draws, sizes, mean.columns(problem.x, **truth), strict=True)
    ]
    return sum(terms), sizes


def draw_noise(rng, problem, unit, has_heavy_tails):
    n_rows = len(problem.x)
    problem.stated_sd = unit * 10 ** (rng.choice([0, 0.5, 1, 2]) * rng.uniform(-0.5, 0.5, n_rows))
    sd = problem.stated_sd

    errors_are = rng.choice(["right", "relative", "too small", "not stated"], p=[0.4, 0.2, 0.2, 0.2])
    if errors_are == "relative":
        problem.settings["scale"] = learned(rng, 1.0)
        sd = sd * rng.choice([0.5, 1, 3])
    elif errors_are == "too small":
        problem.settings["extra_sd"] = learned(rng, unit)
        sd = np.hypot(sd, unit * rng.choice([0, 1, 3]))
    elif errors_are == "not stated":
        problem.settings["scale"] = learned(rng, unit)
        problem.stated_sd, sd = None, np.full(n_rows, unit)

    noise = rng.normal(size=n_rows)
    if has_heavy_tails:
        problem.settings["dof"] = bw.Auto() if rng.random() < 0.25 else float(rng.choice([1, 2, 4, 4, 10]))
        outliers = rng.choice(n_rows, rng.integers(3), replace=False)
        noise[outliers] = rng.choice([-1, 1], len(outliers)) * 10 ** rng.uniform(0.5, 2, len(outliers))
    return sd * noise


def labels(rng, n_rows, n_levels):
    """Every level has a row, and the other rows fall unevenly. The predictions are for the first levels."""
    others = rng.choice(n_levels, n_rows - n_levels, p=rng.dirichlet(np.full(n_levels, 2.0)))
    return np.r_[rng.permutation(np.r_[np.arange(n_levels), others]), np.arange(PREDICTIONS)]


def draw_effects(rng, problem, size):
    n_rows = len(problem.x)
    terms = str(rng.choice(["(1 | g)", "(z | g)", "(z || g)", "(1 | g) + (1 | h)"], p=[0.55, 0.15, 0.15, 0.15]))
    problem.group_terms = f" + {terms}"

    def effects_on(grouping):
        return size * rng.normal(size=n_rows)[problem.inputs[grouping][:n_rows]]

    problem.inputs["g"] = labels(rng, n_rows, int(rng.integers(2, 6)))
    problem.settings["group_sd.g[Intercept]"] = learned(rng, size)
    effects = effects_on("g")

    if "z" in terms:
        problem.settings["group_sd.g[z]"] = learned(rng, size)
        effects += effects_on("g") * problem.inputs["z"][:n_rows]
    if terms == "(z | g)":
        problem.settings[CORRELATION] = bw.LKJ(float(rng.choice([1, 2])))
    if "h" in terms:
        problem.inputs["h"] = labels(rng, n_rows, int(rng.integers(2, 4)))
        problem.settings["group_sd.h[Intercept]"] = mostly_learned(rng, size)
        effects += effects_on("h")
    return effects


def draw_process(rng, problem, amplitude, span):
    problem.kernel = str(rng.choice(list(KERNELS)))
    lengthscale = span * rng.choice([0.05, 0.2, 1])
    problem.settings["kernel.lengthscale"] = mostly_learned(rng, lengthscale)
    problem.settings["kernel.amplitude"] = mostly_learned(rng, amplitude)

    correlations = KERNELS[problem.kernel](np.abs(problem.x[:, None] - problem.x) / lengthscale)
    # A Cholesky factor is the same on every machine, where eigenvectors may change sign. The nugget lets it exist.
    root = np.linalg.cholesky(correlations + 1e-8 * np.eye(len(problem.x)))
    return amplitude * root @ rng.normal(size=len(problem.x))


def blur_inputs(rng, problem):
    """The errors run from slight to as large as the spread of x, and one time in five a row is exact."""
    n_rows = len(problem.x)
    problem.input_sd = problem.x.std() * rng.choice([0.05, 0.3, 0.3, 1]) * rng.uniform(0.5, 1.5, n_rows)
    if rng.random() < 0.2:
        problem.input_sd[0] = 0.0

    problem.inputs["x"][:n_rows] += problem.input_sd * rng.normal(size=n_rows)
    problem.settings[SCATTER] = bw.LogNormal(np.log(problem.x.std()), 1.0)  # As in docs/reference/imperfect-rows.md.


def censor(rng, problem):
    """Up to three quarters of the rows lie beyond an instrument's range: below it, above it, or both."""
    share = rng.choice([0.2, 0.5, 0.75])
    share_below = share * rng.choice([1, 1, 0.5, 0])
    lowest, highest = np.quantile(problem.y, [share_below, 1 - (share - share_below)])

    problem.side = (problem.y > highest).astype(int) - (problem.y < lowest)
    problem.y = problem.y.clip(lowest, highest)


def choose_coefficient_priors(rng, problem, sizes):
    """Mostly flat, which is the default. Limits cannot bound a flat coefficient, so it needs measured rows."""
    has_rows_to_spare = np.sum(problem.side == 0) > len(sizes)
    if not has_rows_to_spare or rng.random() < 0.35:
        width = rng.choice([2, 10])
        problem.prior_sd = {name: width * size for name, size in zip(problem.mean.coefficients, sizes, strict=True)}
