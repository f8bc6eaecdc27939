"""Every mean, in every structure and under every weighting of the rows, gives the numbers of one dense Gaussian."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, sparse, special

import bayes_wreg as bw
from bayes_wreg._data.imperfect import imperfections
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import observe, observe_new
from bayes_wreg._data.records import StatedNoise
from bayes_wreg._inference.learned import Learned
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, Completed
from bayes_wreg._likelihoods.student_t import StudentT
from bayes_wreg._problem.bind import bind
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._solvers import plan
from bayes_wreg._solvers.given_slopes import GivenSlopes
from bayes_wreg._structures import levels
from tests.solvers import dense_oracle as dense

N = 24
N_NEW = 6
LEARNED = bw.LogNormal(0, 1)
IS_LIMIT = np.arange(N) % 5 == 1


def simulated_columns():
    """The fitted rows and then the new ones, in no order. Batches nest in labs, and days cross both."""
    rng = np.random.default_rng(0)
    size = N + N_NEW
    columns = {name: rng.normal(size=size) for name in ("x", "z", "v")}
    columns |= {name: rng.uniform(0.2, 0.6, size) for name in ("sd", "x_sd", "v_sd")}
    columns["x_sd"][2] = 0.0
    columns["1"] = np.ones(size)

    # Two fitted rows share a time. New rows lie before, after and on the fitted times, and two of them coincide.
    t = rng.uniform(0.2, 3, N)
    t[7] = t[3]
    columns["t"] = np.r_[t, 0.0, 3.5, t[5], 1.1, 1.1, 2.0]

    # New rows meet seen and unseen levels in each combination, and some share an unseen level.
    columns["lab"] = np.r_[rng.permutation(np.repeat([0, 1, 2, 3], [9, 8, 6, 1])), 0, 1, 7, 7, 8, 2]
    columns["batch"] = 10 * columns["lab"] + np.r_[rng.integers(2, size=N), 0, 5, 0, 1, 0, 1]
    columns["day"] = np.r_[rng.integers(3, size=N), 0, 9, 1, 9, 2, 1]
    columns["y"] = 1 + 2 * np.exp(-columns["t"]) + columns["x"] + 0.4 * columns["lab"] + 0.5 * rng.normal(size=size)
    return columns


COLUMNS = simulated_columns()
FITTED = {name: column[:N] for name, column in COLUMNS.items()}
CORRELATIONS = {
    "diagonal": np.eye(N),
    "blocks": 0.6 * np.eye(N) + 0.4 * (FITTED["batch"][:, None] == FITTED["batch"]),
    "dense": 0.5 ** np.abs(np.arange(N)[:, None] - np.arange(N)),
}

# The means, with the prior sd of each coefficient. The last one that is finite may be learned.

EQUATION = "y = base + size * exp(-t / tau) + x / tau"
MEANS = {
    "linear": {"Intercept": np.inf, "x": 2.0},
    "equation": {"base": 3.0, "size": 2.0},
    "half-flat equation": {"base": 3.0, "size": np.inf},
    "flat equation": {"base": np.inf, "size": np.inf},
}
NOISY_MEANS = {
    "errors in x": {"Intercept": np.inf, "z": 1.5, "x": 2.0},
    "errors in two inputs": {"Intercept": 3.0, "z": 1.5, "x": 2.0, "v": np.inf},
}
PRIOR_MEAN = 0.7

# The structures.

GROUPINGS = {"lab": ["1", "z"], "batch": ["1"], "day": ["1"]}
NESTED = ("lab", "batch")
CROSSED = ("lab", "day")
MATERN = bw.kernels.Matern32(LEARNED, LEARNED, columns="t")
KERNELS = {
    None: None,
    "Matérn": MATERN,
    "finite": bw.kernels.Polynomial(2, offset=LEARNED, amplitude=LEARNED, columns="t"),
    "sum": MATERN + bw.kernels.Linear(LEARNED, columns="t"),
}


@dataclass(frozen=True)
class Layout:
    """How the rows covary, and the class of the structure that must be chosen for that."""

    structure: str
    noise: str = "diagonal"
    kernel: str | None = None
    groupings: tuple[str, ...] = ()
    has_sparse_whitener: bool = False


LAYOUTS = {
    "diagonal": Layout("PrimalForm"),
    "sparse blocks": Layout("PrimalForm", noise="blocks"),
    "dense noise": Layout("PrimalForm", noise="dense"),
    "dense kernel": Layout("DenseKernel", kernel="Matérn"),
    "dense kernel and noise": Layout("DenseKernel", noise="dense", kernel="sum"),
    "finite kernel": Layout("DenseKernel", kernel="finite"),
    "Kalman": Layout("Series", kernel="Matérn"),
    "nested": Layout("Levels", groupings=NESTED),
    "crossed": Layout("Levels", groupings=CROSSED),
    "nested in blocks": Layout("Levels", noise="blocks", groupings=NESTED),
    "sparse crossed": Layout("Levels", groupings=CROSSED, has_sparse_whitener=True),
    "sparse nested in blocks": Layout("Levels", noise="blocks", groupings=NESTED, has_sparse_whitener=True),
    "levels and dense kernel": Layout("DenseKernel", kernel="sum", groupings=CROSSED),
    "levels and finite kernel": Layout("DenseKernel", kernel="finite", groupings=NESTED),
    "levels and Kalman": Layout("Series", kernel="sum", groupings=CROSSED),
}

# The weightings. Under the last two the rows have unknowns, which only independent rows can have.

NOISES = {
    "stated": bw.Noise(),
    "learned": bw.Noise(scale=LEARNED, extra_sd=LEARNED),
    "scale alone": bw.Noise(scale=LEARNED),
    "multipliers": bw.Noise(dof=4),
    "shifts": bw.Noise(scale=LEARNED, extra_sd=LEARNED, dof=LEARNED),
}
WITH_UNKNOWNS = ("multipliers", "shifts")
WITH_LEARNED_PRIOR = ("learned", "shifts")


def table(rows):
    return pd.DataFrame(COLUMNS).drop(columns="1")[rows]


@cache
def bound_problem(mean, layout, weighting):
    prior_sd = dict((MEANS | NOISY_MEANS)[mean])
    proper = [name for name, sd in prior_sd.items() if np.isfinite(sd)]
    if proper and weighting in WITH_LEARNED_PRIOR:
        prior_sd[proper[-1]] = LEARNED

    is_equation = "base" in prior_sd
    formula = EQUATION if is_equation else "y ~ " + " + ".join(list(prior_sd)[1:])
    formula += "".join(f" + ({' + '.join(GROUPINGS[name])} | {name})" for name in layout.groupings)
    model = bw.Model(
        formula,
        prior_sd={name: prior_sd[name] for name in proper} or None,
        prior_mean=dict.fromkeys(proper, PRIOR_MEAN) or 0.0,
        kernel=KERNELS[layout.kernel],
        noise=NOISES[weighting],
        parameters={"tau": LEARNED} if is_equation else None,
        **({"group_sd": LEARNED} if layout.groupings else {}),
    )

    matrix = stated_covariance(layout)
    noise_cov = {"diagonal": None, "blocks": sparse.csr_array(matrix), "dense": matrix}[layout.noise]
    noise = noise_arguments("sd" if noise_cov is None else None, None, None, noise_cov, None, None)
    input_sd = {name: f"{name}_sd" for name in list(prior_sd)[2:]} or None
    noise |= imperfections(input_sd, None, IS_LIMIT if weighting == "shifts" else None, None)
    return bind(model, observe(model._source(table(slice(N)), None), model._noise, noise, "raise"))


def stated_covariance(layout):
    return np.outer(FITTED["sd"], FITTED["sd"]) * CORRELATIONS[layout.noise]


def some_points(problem):
    """Three points. The last two differ only in the mean's parameters, so that they can share a factor."""
    points = np.random.default_rng(1).uniform(0.3, 1.4, (3, len(problem.entry_names)))
    for parameter in problem.parameters:
        entries = problem.entries[parameter.name]
        if "corr" in parameter.name or parameter.name == "slope":
            points[:, entries] -= 0.85
        if parameter not in problem.mean.parameters:
            points[2, entries] = points[1, entries]
    return points


def some_unknowns(weighting):
    """For three chains. The multipliers are exact in float32, in which draws keep them."""
    rng = np.random.default_rng(2)
    multipliers = rng.gamma(2, 0.5, (3, N)).astype(np.float32).astype(float)
    if weighting == "shifts":
        return Completed(multipliers, -rng.exponential(size=(3, N)) * IS_LIMIT)
    return Completed(multipliers) if weighting == "multipliers" else None


class Case:
    """A solver, with some points and rows' unknowns to put to it, and the oracle's answers."""

    def __init__(self, mean, layout, weighting):
        self.prior_sd = (MEANS | NOISY_MEANS)[mean]
        self.layout = layout
        self.problem = bound_problem(mean, layout, weighting)
        self.solver = plan.plan(self.problem)
        self.points = some_points(self.problem)
        self.completed = some_unknowns(weighting)
        self.is_equation = "base" in self.prior_sd

    def hyper(self, chain):
        return {"scale": 1.0, "extra_sd": 0.0} | self.problem.split(self.points[chain])

    def prior(self, hyper):
        """Each coefficient's mean and precision."""
        precision = np.array([hyper.get(f"prior_sd.{name}", sd) ** -2.0 for name, sd in self.prior_sd.items()])
        return PRIOR_MEAN * (precision != 0), precision

    def rows(self, hyper, completed):
        """The measurements, and their noise's covariance."""
        multipliers = 1.0 if completed is None else completed.multipliers
        shifts = 0.0 if completed is None or completed.shifts is None else completed.shifts
        return FITTED["y"] + shifts, dense.noise_covariance(stated_covariance(self.layout), hyper, multipliers)

    def unknowns(self, chain):
        return None if self.completed is None else self.completed[chain]

    def oracle(self, hyper, completed=None):
        y, noise = self.rows(hyper, completed)
        prior_mean, prior_precision = self.prior(hyper)
        return dense.Regression(
            COLUMNS,
            y,
            hyper,
            prior_mean=prior_mean,
            prior_precision=prior_precision,
            is_equation=self.is_equation,
            groupings={name: GROUPINGS[name] for name in self.layout.groupings},
            kernel=self.layout.kernel,
            noise=noise,
        )

    def oracle_of(self, chain):
        return self.oracle(self.hyper(chain), self.unknowns(chain))

    def log_marginal(self, hyper, completed=None):
        """Jeffreys' prior goes by the stated errors, with their median variance added where there is an extra sd."""
        oracle = self.oracle(hyper, completed)
        if not self.is_equation:
            return oracle.log_marginal
        floor = np.median(FITTED["sd"] ** 2) if "extra_sd" in self.problem.entries else 0.0
        return oracle.log_marginal + oracle.log_jeffreys(stated_covariance(self.layout) + floor * np.eye(N))

    def conditioned(self, chains=slice(None)):
        return self.solver.conditional(self.points[0]).given(self.completed[chains])(self.points[chains])


class NoisyCase(Case):
    """With errors in x. A point ends with the change in the attenuated slopes from the fit at face value."""

    def __init__(self, mean, layout, weighting):
        super().__init__(mean, layout, weighting)
        inputs = list(self.prior_sd)[2:]
        self.inputs = inputs
        self.exact = np.column_stack([FITTED["1"], FITTED["z"]])
        self.measured = np.array([FITTED[name] for name in inputs])
        self.error_variance = np.array([FITTED[f"{name}_sd"] ** 2 for name in inputs])

        y, noise = self.rows(self.hyper(0), None)
        at_face_value = dense.Linear(np.zeros(N), np.hstack([self.exact, self.measured.T]), np.eye(N))
        self.face_value_slopes = dense.Gaussian(*self.prior(self.hyper(0)), noise, at_face_value, y).w[2:]

        self.solver = GivenSlopes(self.solver, self.points[0], self.problem.mean)
        self.problem = self.solver.problem
        self.points = some_points(self.problem)

    def scatter(self, hyper):
        return dense.covariance_of([hyper[f"input_scatter.{name}"] for name in self.inputs], hyper.get("input_corr", 0))

    def to_slopes(self, hyper):
        """The matrix that undoes the attenuation by a typical row's errors."""
        scatter = self.scatter(hyper)
        return np.linalg.solve(scatter, scatter + np.diag(np.median(self.error_variance, axis=1)))

    def slopes(self, hyper):
        return self.to_slopes(hyper) @ (self.face_value_slopes + hyper["slope"])

    def oracle(self, hyper, completed=None):
        y, noise = self.rows(hyper, completed)
        mean, precision = self.prior(hyper)
        inputs = (self.measured, self.error_variance, self.exact)
        return dense.ErrorsInX(y, *inputs, self.slopes(hyper), self.scatter(hyper), mean[:2], precision[:2], noise)

    def log_marginal(self, hyper, completed=None):
        """With the slopes' prior, and the Jacobian of the map to them."""
        mean, precision = (part[2:] for part in self.prior(hyper))
        is_proper = precision != 0
        log_prior = dense.log_normal((self.slopes(hyper) - mean)[is_proper], np.diag(1 / precision[is_proper]))
        return self.oracle(hyper, completed).log_marginal + log_prior + dense.logdet(self.to_slopes(hyper))


@pytest.fixture
def case(request, monkeypatch):
    mean, name, weighting = request.param
    layout = LAYOUTS[name]
    if layout.structure == "Series":
        monkeypatch.setattr(plan, "MOST_DENSE_LEARNED", 0)
    if layout.has_sparse_whitener:
        monkeypatch.setattr(levels, "_MOST_DENSE_WORK", 0)

    case = (NoisyCase if mean in NOISY_MEANS else Case)(mean, layout, weighting)
    structure = case.solver.structure
    assert type(structure).__name__ == layout.structure
    if layout.structure == "Levels":
        values = case.problem.split(case.points[0])
        whitener = structure.whitener(values, case.problem.likelihood.precision(values))
        assert sparse.issparse(whitener.whitened) == layout.has_sparse_whitener
    return case


def exists(mean, name, weighting):
    """Whether the package fits this combination, and takes a path for it that no other takes."""
    layout = LAYOUTS[name]
    if mean in NOISY_MEANS:
        return name == "diagonal"
    if weighting in WITH_UNKNOWNS and layout.noise != "diagonal":
        return False
    if weighting == "scale alone" and layout.kernel:
        return False
    if mean == "half-flat equation":
        return name in ("diagonal", "dense noise", "crossed", "levels and Kalman")
    return mean != "linear" or not layout.has_sparse_whitener


def over(means=MEANS, layouts=LAYOUTS, weightings=NOISES):
    combinations = [parts for parts in product(means, layouts, weightings) if exists(*parts)]
    return pytest.mark.parametrize("case", combinations, ids=", ".join, indirect=True)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-8, equal_nan=False)


# The marginal likelihood.


@over()
def test_log_marginal_and_its_gradient_with_the_rows_at_face_value(case):
    expected = [case.log_marginal(case.hyper(chain)) for chain in range(3)]
    assert_close(case.solver.log_marginal(case.points), expected)
    assert_close(case.solver.solve(case.points[1]).log_marginal, expected[1])

    if case.problem.parameters:
        log_marginal, gradient = case.solver.gradient(case.points[:2])
        by_name = [dense.gradient(case.log_marginal, case.hyper(1), name) for name in case.problem.entries]
        assert_close(log_marginal, expected[:2])
        assert_close(gradient[1], np.concatenate(by_name))


@over(weightings=WITH_UNKNOWNS)
def test_log_marginal_given_the_rows_unknowns(case):
    """The second call gives each chain another's point, so nothing that is remembered of the first may be reused."""
    at = case.solver.conditional(case.points[0]).given(case.completed)
    for order in ([0, 1, 2], [1, 2, 0]):
        expected = [case.log_marginal(case.hyper(point), case.completed[chain]) for chain, point in enumerate(order)]
        assert_close(at(case.points[order]).log_marginal, expected)
    assert_close(case.solver.solve_rows(case.points[1], case.completed[0]).log_marginal, expected[0])


@over(NOISY_MEANS)
def test_log_marginal_with_errors_in_x_up_to_one_constant(case):
    differences = case.solver.log_marginal(case.points) - [case.log_marginal(case.hyper(chain)) for chain in range(3)]
    if case.completed is not None:
        expected = [case.log_marginal(case.hyper(chain), case.completed[chain]) for chain in range(3)]
        differences = np.r_[differences, case.conditioned().log_marginal - expected]
    assert np.ptp(differences) < 1e-8


# Predictions.


def queries(case):
    """The coefficients, the curve at new rows, each grouping's effects, and all the variables of a trace."""
    problem = case.problem
    new_rows = replace(observe_new(problem.data.design.source(table(slice(N, None)), response=False)), new_levels=True)
    effects = [effects.latent.query for effects in problem.effects.values()]
    return [COEFFICIENTS, problem.query(new_rows), *effects, problem.latent_query]


def answers(case, chain):
    """The oracle's mean and covariance for each of `queries`."""
    oracle = case.oracle_of(chain)
    latents = [oracle.coefficients, *oracle.effects] + ([oracle.curve] if case.layout.kernel else [])
    asked = [oracle.coefficients, oracle.new_curve, *oracle.effects, dense.stacked(latents)]
    return [oracle.moments(values) for values in asked]


def as_learned(case):
    """The three points, as a sampler keeps its draws."""
    fields = {}
    if case.completed is not None:
        rng = np.random.default_rng(3)
        model = case.solver.conditional(case.points[0])
        conditioned = model.given(case.completed)(case.points)
        coordinates = conditioned.draw(np.ones(1), rng).coordinates[0]
        fields = model.kept(case.points, model.record(conditioned, case.completed, coordinates), rng)
    return Learned("gibbs", case.points, np.full(3, 1 / 3), case.points[0], 1, **fields)


@over()
def test_predictions_at_one_point_and_in_a_batch(case):
    solution = case.solver.solve_rows(case.points[0], case.unknowns(0))
    learned = as_learned(case)
    chains = np.array([2, 0])
    weights = np.array([0.3, 0.7])

    for query, *moments in zip(queries(case), *(answers(case, chain) for chain in chains), strict=True):
        means, covariances = map(np.array, zip(*moments, strict=True))
        variances = covariances.diagonal(axis1=1, axis2=2)
        assert_close(solution.mean(query), means[1])
        assert_close(solution.variance(query), variances[1])
        assert_close(solution.covariance(query), covariances[1])

        answered = []
        for positions, gaussians in case.solver.components(learned, chains, query):
            assert_close(gaussians.mean(), means[positions])
            assert_close(gaussians.variance(), variances[positions])
            assert_close(
                gaussians.covariance(weights[positions]), np.tensordot(weights[positions], covariances[positions], 1)
            )
            answered += list(positions)
        assert sorted(answered) == [0, 1]


@over(layouts=[name for name, layout in LAYOUTS.items() if not layout.has_sparse_whitener])
def test_leaving_out_rows_and_levels_is_refitting_without_them(case):
    solution = case.solver.solve_rows(case.points[0], case.unknowns(0))
    oracle = case.oracle_of(0)

    residuals, variances = zip(*(oracle.left_out(is_out) for is_out in np.eye(N, dtype=bool)), strict=True)
    assert_close(solution.leave_one_out(), [np.ravel(residuals), np.ravel(variances)])

    for name in case.layout.groupings:
        labels, codes = np.unique(FITTED[name], return_inverse=True)
        members = [FITTED[name] == label for label in labels]
        given_others = [dense.log_normal(*oracle.left_out(rows)) for rows in members]
        given_all = [oracle.log_density_of_repeat(rows) for rows in members]
        assert_close(solution.leave_levels_out(codes, name), [given_others, given_all])


# Draws of the curve, given the rows' unknowns.

MOST_STANDARD_ERRORS = 6.0
"""A normal strays this far once in 5·10⁸ times, and the tests below compare fewer than 10⁵ numbers."""


def assert_drawn_from(draws, mean, covariance):
    """Each mean and covariance of the draws is within its sampling error."""
    variance = covariance.diagonal()
    departures = draws - mean
    assert np.max(np.abs(departures.mean(axis=0)) / np.sqrt(variance / len(draws))) < MOST_STANDARD_ERRORS

    standard_error = np.sqrt((np.outer(variance, variance) + covariance**2) / len(draws))
    assert np.max(np.abs(departures.T @ departures / len(draws) - covariance) / standard_error) < MOST_STANDARD_ERRORS


def stated_residuals(oracle):
    """y as it was stated, less the curve."""
    return oracle.curve.times(-np.eye(N)).plus(FITTED["y"])


@over(MEANS | NOISY_MEANS, weightings=WITH_UNKNOWNS)
def test_a_draw_with_no_spread_is_the_mean(case):
    drawn = case.conditioned().draw(np.zeros(1), np.random.default_rng(4))
    for chain in range(3):
        oracle = case.oracle_of(chain)
        assert_close(drawn.residuals[0, chain], oracle.moments(stated_residuals(oracle))[0])
        for term, expected in zip(drawn.local_terms(), oracle.local_terms, strict=True):
            assert_close(term.values[chain], oracle.moments(expected)[0])

    model = case.solver.conditional(case.points[0])
    if model.is_explicit:
        assert_close(model.residuals(case.points, drawn.coordinates[0]), drawn.residuals[0])


@over(NOISY_MEANS, weightings=WITH_UNKNOWNS)
def test_the_coefficients_mean_with_errors_in_x(case):
    coordinates = case.conditioned().draw(np.zeros(1), np.random.default_rng(4)).coordinates[0]
    w = case.solver.plain.frame.coefficients(coordinates[:, : len(case.prior_sd)])
    assert_close(w, [np.r_[case.oracle_of(chain).w[:2], case.slopes(case.hyper(chain))] for chain in range(3)])


@over(["linear", "flat equation", *NOISY_MEANS], weightings=["shifts"])
def test_draws_have_the_posterior_covariance(case):
    drawn = case.conditioned([0, 1]).draw(np.ones(2000), np.random.default_rng(5))
    for chain in range(2):
        oracle = case.oracle_of(chain)
        assert_drawn_from(drawn.residuals[:, chain], *oracle.moments(stated_residuals(oracle)))


@pytest.mark.parametrize(
    "case",
    [
        ("linear", "nested", "shifts"),
        ("linear", "crossed", "multipliers"),
        ("linear", "levels and Kalman", "shifts"),
        ("equation", "crossed", "shifts"),
        ("flat equation", "levels and dense kernel", "multipliers"),
        ("errors in two inputs", "diagonal", "shifts"),
    ],
    ids=", ".join,
    indirect=True,
)
def test_local_terms_are_drawn_jointly_with_the_curve_and_redrawn_from_their_prior(case):
    """Only a first draw has local terms, so there are many chains in the same state."""
    rng = np.random.default_rng(6)
    drawn = case.conditioned(np.ones(1000, int)).draw(np.ones(1), rng)
    terms = drawn.local_terms()
    oracle = case.oracle_of(1)

    together = np.hstack([drawn.residuals[0], *(term.values for term in terms)])
    assert_drawn_from(together, *oracle.moments(dense.stacked([stated_residuals(oracle), *oracle.local_terms])))

    for term, expected in zip(terms, oracle.local_terms, strict=True):
        covariance = oracle.prior_covariance(expected)
        assert np.array_equal(term.codes[:, None] == term.codes, np.abs(covariance) > 1e-12)
        assert_drawn_from(term.redraw(rng), np.zeros(N), covariance)


# Student-t noise plus a Gaussian, as errors in x give.


def log_normal_density(residual, variance):
    return -(residual**2 / variance + math.log(2 * math.pi * variance)) / 2


def log_normal_cdf(residual, variance):
    return special.log_ndtr(residual / math.sqrt(variance))


def log_mixture_by_quadrature(log_term, dof, residual, added):
    """The log of the mean of a term with the variance (1 − added)/λ + added, over λ ~ Gamma(ν/2, ν/2)."""
    half = dof / 2

    def log_integrand(log_multiplier):
        multiplier = math.exp(log_multiplier)
        log_prior = half * (math.log(half) + log_multiplier - multiplier) - math.lgamma(half)
        return log_prior + log_term(residual, (1 - added) / multiplier + added)

    # It may have two narrow peaks: the bulk of the prior, and the multiplier that explains the residual alone.
    explains_alone = math.log((1 - added) / (1 + residual**2 / dof))
    width = min(2.0, 12 / math.sqrt(half))
    breaks = [peak + step for peak in (explains_alone, 0.0) for step in (-width, 0, width)]
    top = max(map(log_integrand, [*breaks, *np.linspace(explains_alone - 1, 1, 50)]))
    area, _ = integrate.quad(lambda u: math.exp(log_integrand(u) - top), -200, 8, points=breaks, limit=200)
    return top + math.log(area)


@pytest.mark.parametrize("dof", [0.5, 1, 2, 4, 10, 30, 300, 1e5])
@pytest.mark.parametrize(("method", "log_term"), [("log_density", log_normal_density), ("log_cdf", log_normal_cdf)])
def test_student_t_with_added_variance_is_the_integral_over_its_multiplier(dof, method, log_term):
    """The two variances add up to 1, so `added` is a share and a residual is in sds."""
    outliers = [-1000] if dof < 1000 else []
    grid = list(product([*outliers, -30, -10, -6, -3, -1, 0, 2, 10], [1e-6, 0.1, 0.5, 0.9, 0.999]))
    residuals, added = np.transpose(grid)
    likelihood = StudentT(bw.Noise(dof=dof), StatedNoise("noise_var", 1 - added), ())

    actual = getattr(likelihood, method)({ADDED_VARIANCE: added[None]}, residuals[None])[0]
    assert_allclose(actual, [log_mixture_by_quadrature(log_term, dof, *entry) for entry in grid], rtol=0, atol=1e-4)
