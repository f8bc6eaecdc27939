"""An equation's algebra and its solver, against differences, dense algebra and the linear model."""

import numpy as np
import pytest
from scipy import sparse, stats

import bayes_wreg as bw
from bayes_wreg._data.formula.evaluate import Evaluation
from bayes_wreg._data.formula.expression import Call, Column
from bayes_wreg._data.formula.functions import ARITHMETIC, ELEMENTWISE, TESTS
from bayes_wreg._data.observe import observe
from bayes_wreg._inference.learned import Learned
from bayes_wreg._problem.bind import bind
from bayes_wreg._solvers.plan import plan

FUNCTIONS = ELEMENTWISE | ARITHMETIC | TESTS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_its_slopes_and_its_twin_in_pymc(name):
    from bayes_wreg.pymc._equation import FUNCTIONS as TENSORS

    size = FUNCTIONS[name].n_arguments
    values = np.random.default_rng(0).uniform(0.1, 0.9, (size, 12)) + (name == "arccosh")
    values[0, :4] *= name not in ("where", "BitAnd", "BitOr", "Invert")
    call = Call(name, tuple(map(Column, "abcd"[:size])), {}, "")

    def at(values, functions=None):
        return Evaluation(dict(zip(call.arguments, values, strict=True)), functions)

    if name != "voigt":  # PyTensor has no Faddeeva function, so `check` refuses it.
        twin = at(values, TENSORS).value(call).eval(mode="FAST_COMPILE")
        assert twin == pytest.approx(at(values).value(call), rel=1e-13)
    for place in range(name == "where", size * (name not in TESTS)):
        step, slope = 1e-6 * np.eye(size)[place, :, None], at(values).slope(call, "abcd"[place])
        difference = (at(values + step).value(call) - at(values - step).value(call)) / 2e-6
        assert np.zeros(12) + (0 if slope is None else slope) == pytest.approx(difference, rel=1e-6, abs=1e-8)


T = np.linspace(0, 6, 14)
SD = 0.1 + 0.03 * T
COV = np.outer(SD, SD) * 0.5 ** np.abs(np.subtract.outer(T, T))
BLOCKS = COV * np.equal.outer(np.arange(14) // 2, np.arange(14) // 2)
Y = 1 + 3 * np.exp(-T / 2) + np.sin(0.8 * T) + SD * np.random.default_rng(0).normal(size=14)
PRIOR_COV = np.array([[4.0, 1.0], [1.0, 9.0]])
PRIORS = {
    "flat": ({}, lambda values: np.zeros((2, 2))),
    "partly flat": ({"prior_sd": {"a": 2.0}}, lambda values: np.diag([0, 0.25])),
    "full": ({"prior_cov": PRIOR_COV}, lambda values: np.linalg.inv(PRIOR_COV)),
    "learned": ({"prior_sd": {"a": bw.HalfNormal(3)}}, lambda values: np.diag([0, values["prior_sd.a"] ** -2])),
}
SCALE, EXTRA = bw.Noise(scale=bw.HalfNormal(2)), bw.Noise(extra_sd=bw.HalfNormal(1))
NOISES = {
    "stated": (None, {"noise_sd": SD}, np.diag(SD**2)),
    "fixed factor": (bw.Noise(scale=1.5), {"noise_sd": SD}, np.diag(SD**2)),
    "scale": (SCALE, {"noise_sd": SD}, np.diag(SD**2)),
    "scale by group": (SCALE, {"noise_sd": SD, "noise_group": np.arange(14) % 2}, np.diag(SD**2)),
    "extra": (EXTRA, {"noise_sd": SD}, np.diag(SD**2)),
    "full, scale": (SCALE, {"noise_cov": COV}, COV),
    "full, extra": (EXTRA, {"noise_cov": COV}, COV),
    "sparse": (SCALE, {"noise_cov": sparse.csr_array(BLOCKS)}, BLOCKS),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("prior", PRIORS)
def test_the_marginal_its_gradient_and_the_gaussians_are_those_of_dense_algebra(prior, noise):
    (arguments, precision), (how, stated, S) = PRIORS[prior], NOISES[noise]
    parameters = {"tau": bw.LogUniform(0.5, 20), "k": bw.Uniform(0.5, 1.2)}
    model = bw.Model(
        "y = base + a * exp(-t / tau) + sin(k * t)",
        parameters=parameters,
        noise=how,
        prior_mean={"a": 1.0},
        **arguments,
    )
    solver = plan(bind(model, observe(model._source({"t": T, "y": Y}, None), model._noise, stated)))

    def dense(point):
        values = solver.problem.split(point)
        X, y = np.column_stack([np.ones(14), np.exp(-T / values["tau"])]), Y - np.sin(values["k"] * T)
        factor = np.resize(values.get("scale", how.scale if how else 1.0), 14)
        C, H = S * np.outer(factor, factor) + values.get("extra_sd", 0) ** 2 * np.eye(14), precision(values)
        cov, flat = np.linalg.inv(X.T @ np.linalg.solve(C, X) + H), H.diagonal() == 0
        mean = cov @ (X.T @ np.linalg.solve(C, y) + H @ [0, 1])
        S0 = S + ("extra_sd" in values) * np.median(SD**2) * np.eye(14)
        log_prior = np.linalg.slogdet(X[:, flat].T @ np.linalg.solve(S0, X[:, flat]))[1] / 2
        if not flat.all():
            log_prior += stats.multivariate_normal.logpdf((mean - [0, 1])[~flat], cov=np.linalg.inv(H[~flat][:, ~flat]))
        log_joint = stats.multivariate_normal.logpdf(y, X @ mean, C) + log_prior
        return log_joint - stats.multivariate_normal.logpdf(mean, mean, cov), mean, cov

    size = len(solver.problem.entry_names)
    points = np.random.default_rng(1).uniform(0.6, 1.1, (3, size))
    points[1, -2:] = points[0, -2:]
    expected = [dense(point) for point in points]
    assert solver.log_marginal(points) == pytest.approx([each[0] for each in expected], rel=1e-10)
    value, gradient = solver.gradient(points[:1])
    assert value == pytest.approx(expected[0][0], rel=1e-10)
    differences = [(dense(points[0] + step)[0] - dense(points[0] - step)[0]) / 2e-6 for step in 1e-6 * np.eye(size)]
    assert gradient[0] == pytest.approx(differences, rel=1e-5, abs=1e-6)
    learned, query = Learned("sampler", points), solver.problem.latent_query
    ((_, gaussians),) = solver.components(learned, np.array([2]), query)
    assert gaussians.mean()[0] == pytest.approx(expected[2][1], rel=1e-9)
    assert gaussians.covariance(np.ones(1)) == pytest.approx(expected[2][2], rel=1e-9)


@pytest.mark.parametrize(
    ("equation", "formula"),
    [
        ("y = b0 + b1 * x", "y ~ x"),
        ("y = -(b0 * -1 - x * b1 / 2 - b1 * x / 2)", "y ~ x"),
        ("log(y) = b0 + b1 * exp(-x / tau) + 2 * x", "log(y) ~ exp(-x / 3) + offset(2 * x)"),
        ("y = where(lab == 'a', b0, b0 + b1)", "y ~ lab"),
        ("`y` = b0 + `b 1` * center(x) * (x >= 2)", "y ~ I(center(x) * (x >= 2))"),
    ],
)
def test_with_no_learned_parameter_an_equation_is_its_formula(equation, formula):
    data = {"x": [0, 1, 2, 3, 4, 5], "y": [1, 3, 2, 6, 7, 7], "lab": list("ababab")}
    model = bw.Model(equation, parameters={"tau": 3} if "tau" in equation else None)
    found, expected = (each.fit(data, noise_sd=1) for each in (model, bw.Model(formula)))
    new = {"x": [2.5, 9], "lab": ["b", "a"]}
    assert found.coef.mean == pytest.approx(expected.coef.mean, rel=1e-10)
    assert found.predict(new).interval() == pytest.approx(expected.predict(new).interval(), rel=1e-10)


def test_the_units_of_x_and_y_do_not_matter(decay, table, post):
    scaled = {"t": table["t"] * 1e-9, "counts": table["counts"] * 1e12 + 1e15, "sd": table["sd"] * 1e12}
    other = decay(parameters={"tau": bw.LogUniform(1e-10, 1e-7)}).fit(scaled, noise_sd="sd")
    assert other.hyper["tau"].interval() * 1e9 == pytest.approx(post.hyper["tau"].interval(), rel=1e-6)
    assert other.coef.sd / 1e12 == pytest.approx(post.coef.sd, rel=1e-6)


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_a_dose_of_zero_has_a_slope(method):
    dose = np.repeat([0, 0.01, 0.1, 0.3, 1, 3, 10, 100], 3)
    y = 1 + 4 / (1 + (dose / 0.8) ** 0.7) + 0.05 * np.random.default_rng(0).normal(size=24)
    parameters = {"ec50": bw.LogUniform(1e-3, 1e3), "hill": bw.Uniform(0.2, 5)}
    model = bw.Model("y = low + (high - low) / (1 + (dose / ec50)**hill)", parameters=parameters)
    at_zero, nearly = (model.fit({"dose": dose + tiny, "y": y}, noise_sd=0.05, method=method) for tiny in (0, 1e-60))
    assert at_zero.summary().to_numpy() == pytest.approx(nearly.summary().to_numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (bw.Uniform(-1, 4), stats.uniform(-1, 5)),
        (bw.LogUniform(0.1, 30), stats.loguniform(0.1, 30)),
        (bw.Normal(1, 0.3), stats.norm(1, 0.3)),
        (bw.Gamma(3, 2), stats.gamma(3, scale=0.5)),
    ],
)
def test_with_no_coefficient_the_posterior_and_evidence_are_a_plain_integral(prior, law):
    x, y = np.array([0.5, 1.0, 2.0]), np.array([0.55, 0.4, 0.1])
    post = bw.Model("y = exp(-rate * x)", parameters={"rate": prior}).fit({"x": x, "y": y}, noise_sd=0.05)
    rate = np.linspace(0.2, 3, 20_001)
    density = law.pdf(rate) * stats.norm.pdf(y, np.exp(-rate[:, None] * x), 0.05).prod(axis=1)
    weights = density / density.sum()
    assert post.log_evidence == pytest.approx(np.log(np.trapezoid(density, rate)), abs=1e-6)
    assert post.hyper["rate"].mean == pytest.approx(weights @ rate, rel=1e-6)
    ends = np.exp(-3 * np.interp([0.975, 0.025], np.cumsum(weights) - weights / 2, rate))
    assert post.predict({"x": [3.0]}).interval()[0] == pytest.approx(ends, rel=0.005)
    assert post.to_datatree(rng=0)["prior"]["rate"].values.ravel().mean() == pytest.approx(
        law.mean(), abs=law.std() / 16
    )


def test_terms_that_trade_places_are_put_in_order_and_keep_all_their_evidence():
    x = np.linspace(0, 10, 40)
    data = {"x": x, "y": 3 * np.exp(-x / 0.5) + 2 * np.exp(-x / 6) + 0.02 * np.random.default_rng(0).normal(size=40)}

    def fit(first, second):
        model = bw.Model("y = a * exp(-x / s) + exp(-x / t) * b", parameters={"s": first, "t": second}, prior_sd=5.0)
        return model.fit(data, noise_sd=0.02)

    apart = fit(bw.LogUniform(0.02, 2), bw.LogUniform(2, 200))
    with pytest.warns(bw.FitWarning, match="can trade places, so they are labelled such that s < t"):
        same = fit(bw.LogUniform(0.02, 200), bw.LogUniform(0.02, 200))
    assert same.summary().to_numpy() == pytest.approx(apart.summary().to_numpy(), rel=2e-3)
    assert same.log_evidence == pytest.approx(apart.log_evidence + np.log(2 / 4), abs=1e-3)
    with pytest.raises(bw.InputError, match="trade places"):
        same.check()
    with pytest.warns(bw.FitWarning, match="2 separate solutions.*'s' and with 't' trade places"):
        fit(bw.LogUniform(0.02, 100), bw.LogUniform(0.1, 200))


def test_every_mode_keeps_its_mass():
    x = np.linspace(0, 3, 20)
    data = {"x": x, "y": np.cos(2 * x) + 0.1 * np.random.default_rng(0).normal(size=20)}
    with pytest.warns(bw.FitWarning, match="2 separate solutions"):
        post = bw.Model("y = a * cos(k * x)", parameters={"k": bw.Normal(0.25, 1)}).fit(data, noise_sd=0.1, rng=0)
    k = post.derive("abs(k)", rng=0).mean
    assert post.hyper["k"].cdf(0) == pytest.approx(1 / (1 + np.exp(0.5 * k)), abs=0.003)
