"""Each solver's gradient of the log marginal, against central differences of the log marginal itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._data.observe import observe
from bayes_wreg._problem.bind import bind
from bayes_wreg._solvers.plan import plan

PRIOR = bw.LogNormal(0, 1)
EVERY = bw.Noise(scale=PRIOR, extra_sd=PRIOR, scale_slope=[bw.Normal(0, 1), 0.1])
SCALE, EXTRA = bw.Noise(scale=PRIOR), bw.Noise(extra_sd=PRIOR)
NAMED = {"prior_sd": {"x0": 2.0, "x1": PRIOR}, "prior_mean": 0.3}
FINITE = bw.kernels.Polynomial(2, PRIOR, PRIOR) + bw.kernels.Constant(PRIOR)
CASES = {
    "DiagonalSolver, by row": ((30, 3), {**NAMED, "noise": EVERY}, "auto"),
    "DiagonalSolver, by group": ((30, 3), {"prior_precision": PRIOR, "noise": SCALE}, "auto"),
    "DiagonalSolver, from summaries": ((2500, 3), {**NAMED, "noise": SCALE}, "auto"),
    "DiagonalSolver, by equal errors": ((2500, 3), {**NAMED, "noise": EXTRA}, "auto"),
    "DiagonalSolver, dual": ((8, 12), {"prior_sd": PRIOR, "prior_mean": 0.3, "noise": EVERY}, "dual"),
    "Narrowed": ((8, 150), {"prior_sd": PRIOR, "prior_mean": 0.3, "noise": EVERY}, "auto"),
    "Solver, primal, full matrix": ((20, 3), {**NAMED, "noise": EVERY}, "auto"),
    "Solver, dual, full matrix": ((8, 12), {"prior_precision": PRIOR, "noise": EVERY}, "dual"),
    "Solver, dual, flat, full matrix": ((8, 3), {**NAMED, "noise": EVERY}, "dual"),
    "GramSolver, finite": ((20, 2), {**NAMED, "basis": np.sin, "kernel": FINITE, "noise": EVERY}, "auto"),
    "GramSolver, full matrix": ((20, 2), {"kernel": bw.kernels.RBF([PRIOR, PRIOR], PRIOR), "noise": EVERY}, "auto"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_log_marginal(case):
    (n, d), arguments, form = CASES[case]
    rng, model = np.random.default_rng(0), bw.Model(**arguments)
    sd = rng.choice([0.5, 1.0, 2.0], n)
    noise = {"noise_cov": np.diag(sd**2) + 0.2} if "full" in case else {"noise_sd": sd}
    noise["noise_group"] = np.arange(n) % 2
    noise["noise_covariates"] = rng.normal(size=(n, 2)) if model.noise is EVERY else None
    data = observe(model._source(rng.normal(size=(n, d)), rng.normal(size=n)), model.noise, noise)
    solver = plan(bind(model, data), form)
    assert type(solver).__name__ == case.split(",")[0]
    points = rng.uniform(0.5, 1.5, (2, len(solver.problem.entry_names)))
    steps = 1e-5 * np.eye(points.shape[1])
    expected = [(solver.log_marginal(point + steps) - solver.log_marginal(point - steps)) / 2e-5 for point in points]
    for each in (solver, getattr(solver, "exact", solver)):
        log_marginal, gradient = each.gradient(points)
        assert_allclose(log_marginal, solver.log_marginal(points), rtol=1e-11)
        assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)
